"""Tests that a region of B is zero, given the other entries. Regions along the axes are tested during the fit.

No statistic has power against every alternative, so three are combined (Simes 1986): the sum of squared scores, for a
weak effect shared by correlated entries (Goeman, van de Geer and van Houwelingen 2006); the Wald statistic, for
differences between such entries; and the most significant single entry. Where a cluster-robust variance contradicts the
model's along the direction that a statistic found, the statistic is divided by their ratio (Rao and Scott 1981).
"""

from collections.abc import Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import brentq
from scipy.special import ndtr, stdtr

from bayes_mmtr.inference.map.cluster_robust import ClusterCovariance, compare_variances
from bayes_mmtr.inference.map.gls_refit import MAX_STORED_TERMS, GlsRefit, SatterthwaiteApproximation
from bayes_mmtr.preprocessing.scaling import Scaling

COLLINEARITY_THRESHOLD = 0.8  # an entry is flagged if the others explain more than this fraction of its variance


def format_axes_key(axes: tuple[int, ...]) -> str:
    """Return the key in `JointTests.p_values` for the regions along `axes`."""
    return "by" + "".join(f" {axis}" for axis in sorted(axes))


def get_region_indices(shape: tuple[int, ...], axes: tuple[int, ...]) -> np.ndarray:
    """Return the indices (L, P / L) into vec B for each of the L combinations of the labels of `axes`."""
    indices = np.moveaxis(np.arange(prod(shape)).reshape(shape), axes, range(len(axes)))
    return indices.reshape(prod(shape[axis] for axis in axes), -1)


def compute_quadratic_form_tail(statistic: float, weights: np.ndarray, df: float) -> float:
    """Return P(Σ weights·χ²₁ > statistic · χ²_df / df), by the saddlepoint approximation (Kuonen 1999)."""
    if statistic <= 1e-9 * weights.max():
        return 1.0
    multiplicities = np.append(np.ones(len(weights)), df := min(df, 1e6))
    values = np.append(weights, -statistic / df) / weights.max()
    search_bound = 0.5 * (1 - 1e-12)
    if multiplicities @ (values / (1 - 2 * search_bound * values)) <= 0:
        return 0.0
    saddlepoint = brentq(
        lambda t: multiplicities @ (values / (1 - 2 * t * values)), search_bound / values[-1], search_bound, maxiter=500
    )
    signed_root = np.sign(saddlepoint) * np.sqrt(max(multiplicities @ np.log1p(-2 * saddlepoint * values), 0))
    if abs(signed_root) < 1e-3:  # at the mean the formula is 0 / 0
        return 0.5
    standardised = saddlepoint * np.sqrt(2 * multiplicities @ (values / (1 - 2 * saddlepoint * values)) ** 2)
    return float(ndtr(-signed_root - np.log(standardised / signed_root) / signed_root))


def combine_simes(p_values: np.ndarray) -> np.ndarray:
    """Combine the `p_values` along the last axis into one, by the Simes method."""
    count = p_values.shape[-1]
    return (np.sort(p_values) * count / np.arange(1, count + 1)).min(axis=-1)


class GlsEstimate(NamedTuple):
    """The full-model generalised least squares estimate on the model's scale, with the inputs of its tests."""

    beta: np.ndarray  # (C,)
    roots: np.ndarray  # (1 + k, C, C) of its covariance: at the estimate, then with each of k variances perturbed
    noise_variances: np.ndarray  # τ² (1 + k,) for each of `roots`
    prior_precisions: np.ndarray  # (C,) in units of 1 / τ²
    freedom: SatterthwaiteApproximation
    term_freedoms: np.ndarray  # (C,) each term's degrees of freedom
    term_p_values: np.ndarray  # (C,)
    entry_columns: np.ndarray  # (P,) each entry's column of the model, or C for a constant entry
    clusters: tuple[ClusterCovariance, ...] = ()

    @classmethod
    def from_gls_refit(cls, gls_refit: GlsRefit, entry_columns: np.ndarray) -> GlsEstimate:
        variances = (gls_refit.roots**2).sum(axis=1)
        robust = compare_variances(
            gls_refit.clusters, sparse.eye_array(len(gls_refit.beta), format="csr"), variances[0]
        )
        term_dfs = gls_refit.freedom.compute_freedom(variances)
        p_values = 2 * stdtr(
            np.minimum(term_dfs, robust.freedoms),
            -np.abs(gls_refit.beta) / np.sqrt(robust.ratios * variances[0] * gls_refit.compute_data_shares()),
        )
        noise_variances = np.array([solution.noise for solution in gls_refit.solutions])
        return cls(
            gls_refit.beta,
            gls_refit.roots,
            noise_variances,
            gls_refit.precisions,
            gls_refit.freedom,
            term_dfs,
            p_values,
            entry_columns,
            gls_refit.clusters,
        )

    def compute_precisions(self, columns: np.ndarray, grams: Sequence[np.ndarray] = ()) -> np.ndarray:
        """Return the precisions (1 + k, s, s) of `columns` in units of 1 / τ², with the other terms integrated out.

        If `columns` covers most terms, the Gram matrices `grams` (C + 1, C + 1) are faster and more accurate.
        """
        other_columns = np.setdiff1d(np.arange(len(self.beta)), columns)
        if len(columns) < len(other_columns) or not grams:
            roots = self.roots[..., columns]
            return np.linalg.inv(roots.mT @ roots) * self.noise_variances[:, None, None]
        schur_complements = []
        for gram in grams:
            cross, norms = gram[np.ix_(other_columns, columns)], np.sqrt(gram.diagonal()[other_columns, None])
            inverse = np.linalg.pinv(
                gram[np.ix_(other_columns, other_columns)] / norms / norms.T, 1e-12, hermitian=True
            )
            schur_complements.append(gram[np.ix_(columns, columns)] - (cross / norms).T @ inverse @ (cross / norms))
        return np.array(schur_complements)

    def test_entries(self, entries: np.ndarray, grams: Sequence[np.ndarray] = ()) -> float:
        """Return the p-value for the `entries` of vec B all being zero."""
        columns = np.unique(self.entry_columns[entries])
        if len(columns := columns[columns < len(self.beta)]) < 2:
            return float(self.term_p_values[columns].min(initial=1))
        precisions, priors = self.compute_precisions(columns, grams), self.prior_precisions[columns]
        scores = precisions[0] @ self.beta[columns] / np.sqrt(self.noise_variances[0])
        information = precisions - np.diag(priors)
        values, vectors = np.linalg.eigh(information[0])
        if not (is_estimable := values > 1e-9 * precisions[0].diagonal().max()).any():
            return 1.0
        values, squares = values[is_estimable], (scores @ vectors[:, is_estimable]) ** 2
        df = float(self.freedom.compute_freedom(self.noise_variances / np.trace(information, axis1=1, axis2=2)))
        regularized_values, wald_df = values + priors.max(), min(df, np.median(self.term_freedoms[columns]))
        directions = np.zeros((2, len(self.beta)))  # each statistic is a multiple of one contrast at this estimate
        directions[:, columns] = precisions[0] @ scores, scores
        ratios, freedoms, _ = compare_variances(
            self.clusters, directions, ((directions @ self.roots[0].T) ** 2).sum(axis=1)
        )
        p_values = (
            compute_quadratic_form_tail(squares.sum() / ratios[0], values, min(df, freedoms[0])),
            compute_quadratic_form_tail(
                (squares / regularized_values).sum() / ratios[1], values / regularized_values, min(wald_df, freedoms[1])
            ),
            combine_simes(self.term_p_values[columns]),
        )
        return float(combine_simes(np.array(p_values)))

    def compute_explained_fractions(self, columns: np.ndarray, grams: Sequence[np.ndarray]) -> np.ndarray:
        """Return each of `columns`' R² on the others: jointly, or on the most correlated one under a prior."""
        precision = self.compute_precisions(columns, grams)[0]
        multiple_r_squared = 1 - self.noise_variances[0] / precision.diagonal() / (self.roots[0][:, columns] ** 2).sum(
            axis=0
        )
        information = np.maximum(precision.diagonal() - self.prior_precisions[columns], 1e-150)
        np.fill_diagonal(precision, 0)
        return np.maximum(multiple_r_squared, (precision**2 / information).max(axis=1, initial=0) / information)


class JointTests(NamedTuple):
    """The p-values of the regions along the axes, and the estimate that is needed to test other regions."""

    p_values: dict[str, np.ndarray]  # keyed by `format_axes_key`; one for each combination of the axes' labels
    tangled: np.ndarray  # (P,) whether each entry is nearly collinear with the others
    estimate: GlsEstimate | None = None  # tests other windows; None above `MAX_STORED_TERMS` and before format 4
    model_p_value: float = 1.0  # for all of B without the cluster-robust variances, if there are any


def compute_joint_tests(gls_refit: GlsRefit, scaling: Scaling) -> JointTests:
    """Test all of B, and the regions along every subset of its axes."""
    shape, column_count, grams = (
        scaling.x_sizes.shape,
        len(gls_refit.beta),
        [solution.gram for solution in gls_refit.solutions],
    )
    source, p_values = scaling.source[-prod(shape) :], {}
    estimate = GlsEstimate.from_gls_refit(gls_refit, source)
    for axis_count in range(len(shape)):
        for axes in combinations(range(len(shape)), axis_count):
            p_values[format_axes_key(axes)] = np.array(
                [estimate.test_entries(entries, grams) for entries in get_region_indices(shape, axes)]
            )
    p_values[format_axes_key(tuple(range(len(shape))))] = np.append(estimate.term_p_values, 1.0)[source]
    explained, entries = np.zeros(column_count + 1), np.arange(scaling.n_unpenalised, column_count)
    explained[entries] = estimate.compute_explained_fractions(entries, grams) if len(entries) else 0
    tests = JointTests(
        p_values, explained[source] > COLLINEARITY_THRESHOLD, estimate if column_count <= MAX_STORED_TERMS else None
    )
    if not gls_refit.clusters:
        return tests
    of_model = GlsEstimate.from_gls_refit(gls_refit._replace(clusters=()), source)
    return tests._replace(model_p_value=of_model.test_entries(np.arange(len(source)), grams))
