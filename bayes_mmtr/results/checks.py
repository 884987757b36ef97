"""Tests of the model's assumptions on the residuals of a fit.

Each draw of the residuals gives a z-score, and the test statistic is the mean over the draws.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import fdtrc, ndtr, ndtri

from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.model.families import StudentT
from bayes_mmtr.model.terms import GROUPS, MATRIX
from bayes_mmtr.preprocessing.arrays import Axis, flatten_rows, get_entry_names
from bayes_mmtr.preprocessing.factors import GroupingFactor
from bayes_mmtr.preprocessing.labels import format_truncated
from bayes_mmtr.preprocessing.scaling import compute_column_statistics
from bayes_mmtr.preprocessing.schema import Rows
from bayes_mmtr.preprocessing.shared_matrices import find_shared_matrix_factor
from bayes_mmtr.preprocessing.times import compute_row_numbers, is_sorted_by_response
from bayes_mmtr.results.predictor import Predictor
from bayes_mmtr.results.residuals import draw_residuals

SIGNIFICANCE_LEVEL = 0.01  # the maximum false-positive rate of each check
MIN_ROWS = 20
MIN_VARIANCE_FRACTION = 0.4  # a few dozen draws cannot estimate a smaller fraction of a z-score's variance
MAX_DRAWS, MIN_DRAWS, MAX_RESIDUAL_VALUES = 50, 2, 200_000  # the last limits draws × rows
MAX_EFFECTIVE_ROWS = 10_000  # no model is exact, so violations that are undetectable with this many rows are ignored
MAX_LISTED_ENTRIES = 5  # in the advice of a check
WINSORIZATION_LIMIT = 3.0  # residuals are clipped to this, so that outliers fail only the check of tails


class Check(NamedTuple):
    """The result of testing one model assumption."""

    name: str
    measure: str  # a description of the statistic
    statistic: float
    p_value: float
    advice: str  # shown if the check fails

    @property
    def holds(self) -> bool:
        return not self.p_value < SIGNIFICANCE_LEVEL


def _standardize(values: np.ndarray) -> np.ndarray:
    """Return `values` with zero mean and unit variance along the last axis. A constant vector becomes 0."""
    centred = values - values.mean(axis=-1, keepdims=True)
    sds = centred.std(axis=-1, keepdims=True)
    return centred / np.where(sds > 1e-9 * np.abs(values).max(axis=-1, keepdims=True), sds, np.inf)


def _combine_bonferroni(checks: list[Check]) -> Iterator[Check]:
    """Yield the most significant of `checks` with a Bonferroni-adjusted p-value, or nothing if there are none."""
    if checks:
        most_significant = min(checks, key=lambda check: check.p_value)
        yield most_significant._replace(p_value=min(most_significant.p_value * len(checks), 1.0))


def _pool_z_scores(scores: np.ndarray) -> float:
    """Combine the z-scores (D,) of the draws into one, correcting for the missing information (Louis 1982)."""
    return scores.mean() / np.sqrt(max(1 - scores.var(), MIN_VARIANCE_FRACTION))


def _test_intraclass_correlation(values: np.ndarray, codes: np.ndarray) -> tuple[float, float] | None:
    """Return the intraclass correlation of standardised `values` (D, N) within `codes`, and its F-test p-value."""
    level_sizes, row_count = np.bincount(codes), len(codes)
    if not 1 < (level_count := len(level_sizes)) < row_count - 1:
        return None
    explained = np.array([np.bincount(codes, row) ** 2 @ (1 / level_sizes) for row in values])
    f_statistics = (
        explained / (level_count - 1) / np.maximum((row_count - explained) / (row_count - level_count), 1e-12)
    )
    scores = -ndtri(np.clip(fdtrc(level_count - 1, row_count - level_count, f_statistics), 1e-300, 1 - 1e-15))
    excess, effective_level_size = (
        f_statistics.mean() - 1,
        (row_count - level_sizes @ level_sizes / row_count) / (level_count - 1),
    )
    return excess / (excess + effective_level_size), ndtr(-_pool_z_scores(scores))


class _ResidualChecker:
    """The residual draws of one fit, with a method for each check."""

    def __init__(self, predictor: Predictor, rows: Rows) -> None:
        self.predictor, self.rows, self.model, self.row_count = predictor, rows, predictor.model, len(rows.y)
        self.residual_draws = draw_residuals(
            predictor, rows, int(np.clip(MAX_RESIDUAL_VALUES // self.row_count, MIN_DRAWS, MAX_DRAWS))
        )
        self.scores = _standardize(
            np.clip(_standardize(self.residual_draws.scores), -WINSORIZATION_LIMIT, WINSORIZATION_LIMIT)
        )
        self.eta, self.groups = _standardize(self.residual_draws.eta), predictor.find_codes(rows)[GROUPS]
        self.time = (
            rows.time
            if rows.time is not None or is_sorted_by_response(rows.y, self.groups)
            else compute_row_numbers(self.groups)
        )

    def test_correlation(self, first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
        """Return the correlation of the standardised `first` and `second` (D, N), and its two-sided p-value."""
        correlations = np.mean(first * second, axis=1)
        return correlations.mean(), 2 * ndtr(-abs(_pool_z_scores(correlations * np.sqrt(self.row_count))))

    def check_tails(self) -> Iterator[Check]:
        if isinstance(self.model.family, StudentT):  # the t distribution only has to accommodate the largest residual
            max_residual = np.abs(self.residual_draws.scores).max(axis=1).mean()
            advice = "A residual is too large even for the Student t family. Look for errors in y, or transform it."
            yield Check(
                "tails",
                "largest residual, as a z-score",
                max_residual,
                2 * self.row_count * ndtr(-max_residual),
                advice,
            )
            return
        advice = "Some residuals are too large for the normal family. Look for errors in y, or use family='student'."
        excess_kurtosis = np.mean(np.square(_standardize(self.residual_draws.scores) ** 2)) - 3
        score = _pool_z_scores(stats.kurtosistest(self.residual_draws.scores, axis=1).statistic)
        yield Check("tails", "excess kurtosis", excess_kurtosis, ndtr(-score), advice)

    def check_heteroscedasticity(self) -> Iterator[Check]:
        magnitudes, name = _standardize(np.abs(self.scores)), "uneven noise"
        advice = "The residual variance depends on the mean. Transform y, pass sample_weight, or use a count family."
        checks = [
            Check(name, "correlation of |residual| with the fit", *self.test_correlation(magnitudes, self.eta), advice)
        ]
        if icc_test := _test_intraclass_correlation(magnitudes, self.groups):
            advice = "The residual variance differs between groups. Fit with group_noise=True."
            checks.append(Check(name, "correlation of |residual| within a group", *icc_test, advice))
        return _combine_bonferroni(checks)

    def check_overdispersion(self) -> Iterator[Check]:
        if not (family := self.model.family).has_free_variance(self.rows.get_or_default("trials")):
            return
        subject = "counts" if family.is_discrete else "responses"
        advice = f"The {subject} vary more than this family allows. {family.dispersion_advice}"
        variances = np.mean(self.residual_draws.scores**2, axis=1)
        score = _pool_z_scores(
            (np.cbrt(variances) - 1) * np.sqrt(4.5 * self.row_count)
        )  # a χ²'s cube root is nearly normal
        yield Check("overdispersion", "variance of the residuals (expected: 1)", variances.mean(), ndtr(-score), advice)

    def check_serial_correlation(self) -> Iterator[Check]:
        if self.time is None:
            return
        order = np.lexsort((self.time, self.groups))
        is_consecutive = (np.diff(self.groups[order]) == 0) & (np.diff(self.time[order]) > 0)
        if not is_consecutive.any():
            return
        correlations = np.mean(
            self.scores[:, order[1:][is_consecutive]] * self.scores[:, order[:-1][is_consecutive]], axis=1
        )
        advice = "The residuals are autocorrelated within groups, so intervals may be too narrow. " + (
            "Add the trend to covariates, or each group's time periods to clusters."
            if self.model.serial_process
            else "Fit with serial=True, and pass time if the rows are not evenly spaced."
        )
        p_value = ndtr(-_pool_z_scores(correlations * np.sqrt(is_consecutive.sum())))
        yield Check("serial correlation", "correlation of neighbouring residuals", correlations.mean(), p_value, advice)

    def check_shared_shocks(self) -> Iterator[Check]:
        checks, name = [], "shared shocks"
        matrix_factor = MATRIX not in self.model.factor_names and find_shared_matrix_factor(self.rows.X, [self.groups])
        if isinstance(matrix_factor, GroupingFactor) and (
            icc_test := _test_intraclass_correlation(self.scores, matrix_factor.codes)
        ):
            advice = "Rows with the same X have correlated residuals. Fit with shared_matrix=True."
            checks.append(Check(name, "correlation of residuals with one matrix", *icc_test, advice))
        if self.time is not None and (
            icc_test := _test_intraclass_correlation(self.scores, np.unique(self.time, return_inverse=True)[1])
        ):
            time_description = "row number" if self.rows.time is None else "time"
            advice = (
                f"Residuals of different groups are correlated at the same {time_description}. "
                "Add that to clusters, as in clusters={'time': time}."
            )
            checks.append(Check(name, "correlation of residuals at one time", *icc_test, advice))
        return _combine_bonferroni(checks)

    def check_curvature(self) -> Iterator[Check]:
        """Test the residuals against the squared fitted values and each squared entry, net of the linear term."""
        quadratic_term = _standardize(self.eta**2 - self.eta * np.mean(self.eta**3, axis=1, keepdims=True))
        advice = "The residuals are nonlinear in the fitted values. Transform y or X, or choose another family."
        statistic_name = "correlation of the residuals with a square"
        checks = [Check("curvature", statistic_name, *self.test_correlation(self.scores, quadratic_term), advice)]
        (centre, sds, _), mean_residuals = compute_column_statistics(self.rows.X, True), self.scores.mean(axis=0)
        sums = np.zeros((4, len(sds)))
        for chunk in iterate_chunks(self.row_count, sums.shape[1]):
            x = (flatten_rows(self.rows.X[chunk]) - centre) / np.where(sds, sds, np.inf)
            square = x * x
            sums += [
                mean_residuals[chunk] @ x,
                mean_residuals[chunk] @ square,
                (square * x).sum(axis=0),
                (square * square).sum(axis=0),
            ]
        linear_covariance, quadratic_covariance, skewness, fourth_moment = sums / self.row_count
        # The square of an entry with only two values is linear in the entry, so it cannot be tested.
        if len(testable_entries := np.flatnonzero((variances := fourth_moment - skewness**2 - 1) > 1e-6)):
            correlations = (quadratic_covariance - skewness * linear_covariance)[testable_entries] / np.sqrt(
                variances[testable_entries]
            )
            max_index = np.abs(correlations).argmax()
            entry = get_entry_names(self.predictor.schema.x_axes, [testable_entries[max_index]])[0]
            advice = f"The residuals are nonlinear in X[{entry}]. Transform it, or add its square to covariates."
            p_value = 2 * len(testable_entries) * ndtr(-abs(correlations[max_index]) * np.sqrt(self.row_count))
            checks.append(Check("curvature", statistic_name, correlations[max_index], p_value, advice))
        return _combine_bonferroni(checks)


def _check_within_and_between(axes: tuple[Axis, ...], scores: np.ndarray) -> Iterator[Check]:
    if not len(testable_entries := np.flatnonzero(np.isfinite(scores))):
        return
    order = testable_entries[np.argsort(-np.abs(scores[testable_entries]), kind="stable")]
    p_values = 2 * len(testable_entries) * ndtr(-np.abs(scores[order]))
    names = get_entry_names(axes, order[p_values < SIGNIFICANCE_LEVEL])
    advice = (
        f"For {format_truncated([f'X[{name}]' for name in names], MAX_LISTED_ENTRIES)}, the slope between groups "
        "differs from the slope within groups, and B is a weighted average of the two. Estimate them separately with "
        f"covariates=bayes_mmtr.group_means(X, groups, {names[:MAX_LISTED_ENTRIES]})."
    )
    yield Check("within and between", "largest z-score of a difference in slope", scores[order[0]], p_values[0], advice)


def run_checks(predictor: Predictor, rows: Rows, confounding: np.ndarray) -> tuple[Check, ...]:
    """Return the checks that apply to the fit of the training `rows`.

    `confounding` (P,) contains each entry's z-score for the difference between its between- and within-group slopes.
    """
    if len(rows.y) < MIN_ROWS or not predictor.model.family.has_cdf:
        return ()
    checker, z_multiplier = _ResidualChecker(predictor, rows), np.sqrt(min(MAX_EFFECTIVE_ROWS / len(rows.y), 1))
    checks = (
        [*checker.check_overdispersion()]
        if not predictor.model.family.has_residual_scale
        else [*checker.check_tails(), *checker.check_heteroscedasticity()]
    )
    checks += [*checker.check_serial_correlation(), *checker.check_shared_shocks(), *checker.check_curvature()]
    checks = [
        check._replace(p_value=ndtr(z_multiplier * ndtri(check.p_value))) if check.p_value < 0.5 else check
        for check in checks
    ]
    checks += _check_within_and_between(predictor.schema.x_axes, confounding)
    return tuple(
        check._replace(statistic=float(check.statistic), p_value=min(float(check.p_value), 1.0)) for check in checks
    )


def build_check_table(checks: tuple[Check, ...]) -> pd.DataFrame:
    records = [
        (check.name, check.statistic, check.measure, check.p_value, check.holds, "" if check.holds else check.advice)
        for check in checks
    ]
    table = pd.DataFrame(records, columns=["check", "statistic", "measure", "p_value", "holds", "advice"])
    return table.astype({"holds": bool}).set_index("check")


def describe_failures(checks: tuple[Check, ...]) -> list[str]:
    return [f"The check of {check.name} fails. {check.advice}" for check in checks if not check.holds]
