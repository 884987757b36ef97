"""The regression behind intervals and tests: every entry is in it, and the variances are estimated again beside them.

A selected model's variances are too small wherever an entry was picked for fitting the groups or levels by chance.
So each random term may grow to its size of highest restricted likelihood, with its shape held. None may shrink: with
every entry in, few degrees of freedom may be left to say so. The uncertainty of those sizes gives each estimated
variance its own degrees of freedom (Satterthwaite 1946).
"""

from dataclasses import replace
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, lapack

from bayes_mmtr.inference.map.cluster_robust import ClusterCovariance, compute_cluster_covariances
from bayes_mmtr.inference.map.estimate import INTERCEPT, SLOPES, Estimate, Penalties
from bayes_mmtr.inference.map.ridge import fit_ridge
from bayes_mmtr.inference.map.variances import compute_effect_information
from bayes_mmtr.inference.map.working_model import WhitenedRegression, WorkingLinearModel
from bayes_mmtr.linalg.backend import build_indicators
from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.linalg.deviance import compute_deviance
from bayes_mmtr.linalg.factors import INTERCEPT_COLUMNS
from bayes_mmtr.linalg.lasso import compute_sum_of_squares
from bayes_mmtr.model.families import StudentT
from bayes_mmtr.preprocessing.problem import Problem
from bayes_mmtr.preprocessing.standardized import StandardizedData

MAX_UNPENALIZED_TERMS_PER_ROW = 0.5  # up to which no term needs a prior
MAX_STORED_TERMS = 600  # a fit stores covariances of at most this many terms, each of which takes 3 MB
JITTER = 1e-11  # of the Gram matrix's diagonal, so that collinear terms get a vast variance and not an error
COLLINEARITY_TOLERANCE = 1e-8  # a column is redundant if the others leave less than this fraction of its variance
POSTPONED_SCALE = 0.01
DIFFERENCE_STEP = 0.05  # in a log variance
DEVIANCE_TOLERANCE = 0.01  # twice the deviance that one more step would gain
MAX_SCORING_STEPS = 8
MAX_OMITTED_VARIANCE = 0.1  # of the noise's: what the entries that were left out may add to a typical prediction's
FIXED_EFFECT_RATIO = 1e6  # times its variance, a random intercept is as good as a free one for each group
MIN_SLOPE_VARIANCE = 0.1  # of the fitted slopes' variance: about where they are lost in the noise


class GlsSolution(NamedTuple):
    """Generalised least squares under one set of variances."""

    gram: np.ndarray  # (C + 1, C + 1) of the whitened [W, X, y], with the priors' precisions added
    root: np.ndarray  # (C, C) its lower Cholesky factor, without y
    beta: np.ndarray  # (C,)
    noise: float  # τ²
    deviance: float  # restricted


class SatterthwaiteApproximation(NamedTuple):
    """How well the variances are known."""

    step_covariance: np.ndarray  # (k, k) half the covariance of the terms' log variances, in difference steps
    noise_freedom: float

    def compute_freedom(self, variances: np.ndarray) -> np.ndarray:
        """Return the degrees of freedom (…) of `variances` (1 + k, …): at the estimate, and then after each step."""
        logs = np.log(np.maximum(variances, 1e-300))
        changes = logs[1:] - logs[0]
        return 1 / np.clip(
            np.einsum("i...,ij,j...->...", changes, self.step_covariance, changes) + 1 / self.noise_freedom, 1e-9, 1
        )


class GlsRefit(NamedTuple):
    solutions: list[GlsSolution]  # at the estimate, and then after a step in each term's variance
    roots: np.ndarray  # (1 + k, C, C) of β's covariance under each
    precisions: np.ndarray  # (C,) of the priors, over 1 / τ²; 0 for a term with none
    freedom: SatterthwaiteApproximation
    fitted_gram: np.ndarray  # (C + 1, C + 1) under the fit's own variances and ridge
    confounding: np.ndarray  # (C,) z-scores for each term's slope between groups less that within; NaN if it lacks one
    shrinks: bool  # whether the priors affect estimable contrasts
    clusters: tuple[ClusterCovariance, ...] = ()

    @property
    def beta(self) -> np.ndarray:
        return self.solutions[0].beta

    def compute_data_shares(self) -> np.ndarray:
        """Return the fraction (C,) of each term's precision that its own prior did not give."""
        return np.maximum(1 - self.precisions * (self.roots[0] ** 2).sum(axis=0) / self.solutions[0].noise, JITTER)

    def compute_error_root(self, estimate: Estimate, row_count: float) -> np.ndarray:
        """Return a root (C, C) of the covariance of a fit's errors in β. The entries that it left out may not be zero.

        They get the variance that least squares gives them, unless they are so many that most of them must be zero.
        """
        order, kept = np.argsort(estimate.beta == 0, kind="stable"), estimate.support_size
        root = estimate.tau * _invert_root(_factorize(self.fitted_gram[np.ix_(order, order)]))
        if not self.shrinks:
            root[kept:] *= np.sqrt(
                min(MAX_OMITTED_VARIANCE * max(row_count - len(order), 0) / max(len(order) - kept, 1), 1)
            )
        return root[:, np.argsort(order)]


def _invert_root(root: np.ndarray) -> np.ndarray:
    inverse, failure = lapack.dtrtri(root, lower=True) if root.size else (root, 0)
    if failure:
        raise np.linalg.LinAlgError(f"The GLS refit's Cholesky factor is singular: diagonal entry {failure - 1} is 0.")
    return inverse


def _factorize(gram: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor of a Gram matrix, or of the nearest one that rounding has not made indefinite.

    A direction with no information then has a vast variance, and no correlation is lost.
    """
    if not np.isfinite(gram).all():  # LAPACK does not report NaN as a failure
        raise np.linalg.LinAlgError("The GLS refit's Gram matrix is not finite.")
    root, failure = lapack.dpotrf(gram + np.diag(JITTER * np.diag(gram)), lower=True)
    if not failure:
        return root
    sizes = np.sqrt(np.abs(np.diag(gram))) + 1e-150
    values, vectors = np.linalg.eigh(gram / np.outer(sizes, sizes))
    return sizes[:, None] * np.linalg.cholesky(
        (vectors * np.maximum(values, max(JITTER * values[-1], -values[0]))) @ vectors.T
    )


def _find_redundant_columns(gram: np.ndarray, preferred: np.ndarray) -> np.ndarray:
    """Return a mask (C,) of the columns that the others span, with as few `preferred` ones in it as possible."""
    redundant = np.ones(len(gram), dtype=bool)
    if gram.size:  # pivoting takes the largest remaining diagonal entry, so scaling the others down postpones them
        scales = np.where(preferred, 1.0, POSTPONED_SCALE) / np.sqrt(np.maximum(gram.diagonal(), 1e-300))
        _, pivots, rank, _ = lapack.dpstrf(gram * np.outer(scales, scales), COLLINEARITY_TOLERANCE * POSTPONED_SCALE**2)
        redundant[pivots[:rank] - 1] = False
    return redundant


def _count_distinct_matrices(problem: Problem) -> int:
    """Count the distinct rows of X, by a random projection of each."""
    data, size = problem.data, problem.coefficient_count
    direction = np.append(np.random.default_rng(0).standard_normal(size) * problem.entry_mask, 0)
    projections = [
        (data.read_columns(data.index[chunk]) * direction).sum(axis=1)
        for chunk in iterate_chunks(len(data.index), size)
    ]
    return len(np.unique(np.concatenate(projections)))


def _choose_priors(
    problem: Problem, whitened: WhitenedRegression, selected: np.ndarray, ridge: float
) -> tuple[np.ndarray, bool]:
    """Return the precisions (C,) of normal priors, and whether they shrink any estimable contrast.

    With ample rows, only the columns that are exact combinations of others get a prior, which changes no estimable
    contrast. With few rows, or more entries than distinct matrices, every entry gets the `ridge`, or those that are
    not `selected` get the marginal likelihood's.
    """
    is_free = (problem.entry_mask == 0) | selected
    redundant = _find_redundant_columns(whitened.gram[:-1, :-1], is_free)
    rank = np.count_nonzero(~redundant)
    shrinks = rank > MAX_UNPENALIZED_TERMS_PER_ROW * whitened.row_count or (
        redundant.any() and rank >= _count_distinct_matrices(problem)
    )
    if is_free.all() or not (shrinks or redundant.any()):
        return np.zeros(len(is_free)), False
    order = np.append(np.argsort(~is_free, kind="stable"), -1)
    precision = (
        ridge or fit_ridge(whitened._replace(gram=whitened.gram[np.ix_(order, order)]), int(is_free.sum())).penalty
    )
    return precision * (~is_free & (shrinks | redundant)), bool(shrinks)


def _add_group_means(data: StandardizedData, working: WorkingLinearModel) -> WorkingLinearModel:
    """Return `working` with the unweighted group means of [W, X] as C more columns, ahead of its own.

    Means under pseudo-observations' weights would not do: the weights follow each group's effect, and so would they.
    """
    groups, rows = data.groups[data.index], working.blocks.rows
    indicators = build_indicators(groups)
    sums = sum(
        indicators[:, chunk] @ data.read_columns(data.index[chunk])[:, :-1]
        for chunk in iterate_chunks(len(groups), rows.shape[1])
    )
    means, columns = sums / np.maximum(np.bincount(groups), 1)[:, None], np.zeros_like(rows[:, :-1])
    for bucket in working.blocks.layout.buckets:
        group, row = np.nonzero(bucket.rows < len(rows))
        columns[bucket.rows[group, row]] = bucket.designs[INTERCEPT_COLUMNS][group, row] * means[bucket.members[group]]
    products = (
        (indicators * working.whitening.diagonal @ working.incidence.design).T @ means
        if working.incidence
        else columns[:0]
    )
    blocks = working.blocks._replace(rows=np.hstack([columns, rows]))
    return replace(working, blocks=blocks, level_products=np.hstack([products, working.level_products]))


class _RestrictedLikelihood:
    """The restricted deviance in the logs of the terms' variances over τ², each added to what noise alone would give.

    All the groups' slopes on Z share one multiplier.
    """

    def __init__(self, problem: Problem, working: WorkingLinearModel, estimate: Estimate) -> None:
        model, family = estimate.model, estimate.model.family
        self.data, self.estimate = problem.data, estimate
        self.has_known_noise = isinstance(family, StudentT) or not family.has_residual_scale
        if isinstance(family, StudentT):  # weights that were learned carry less information than known ones would
            weights = estimate.weighting.mixtures[family.name]
            weights = weights._replace(
                precisions=weights.precisions * family.compute_information_ratios(estimate.parameters)[0]
            )
            weighting = estimate.weighting._replace(mixtures=estimate.weighting.mixtures | {family.name: weights})
            working = WorkingLinearModel.from_estimate(problem, estimate._replace(weighting=weighting))
        self.working, total_weight = working, float(np.sum(working.whitening.diagonal**2))
        self.slope_terms = [term.name for term in estimate.slope_terms]
        terms = [term for term in model.random_terms if not term.is_group_slopes]
        self.names = [SLOPES] * bool(self.slope_terms) + [term.name for term in terms]
        self.floors = np.array(
            [MIN_SLOPE_VARIANCE] * bool(self.slope_terms)
            + [1 / compute_effect_information(problem, term, total_weight) for term in terms]
        )
        self.start = np.log(
            np.array([1.0 if name == SLOPES else estimate.parameters[name] ** 2 for name in self.names]) + self.floors
        )
        self.precisions = np.zeros(len(estimate.beta))

    @property
    def freedom(self) -> float:
        return max(len(self.data.index) - float(np.sum(self.precisions == 0)), 1.0)

    def whiten(self, logs: np.ndarray, working: WorkingLinearModel | None = None) -> WhitenedRegression:
        sds, fitted = (
            dict(zip(self.names, np.sqrt(np.maximum(np.exp(logs) - self.floors, 0)), strict=True)),
            self.estimate.parameters,
        )
        multiplier = sds.pop(SLOPES, 1.0)
        for name in self.slope_terms:
            sds[name] = (
                (multiplier * fitted[name][0], *fitted[name][1:]) if name == SLOPES else multiplier * fitted[name]
            )
        return (working or self.working).whiten(fitted | sds)

    def solve(self, whitened: WhitenedRegression) -> GlsSolution:
        gram = whitened.gram + np.diag(np.append(self.precisions, 0))
        root = _factorize(gram[:-1, :-1])
        beta = cho_solve((root, True), gram[:-1, -1]) if root.size else np.zeros(0)
        squares = compute_sum_of_squares(gram, beta)
        noise = float(self.estimate.tau**2 if self.has_known_noise else squares / self.freedom)
        deviance = compute_deviance(
            self.freedom, noise, whitened.log_determinant + 2 * np.log(root.diagonal()).sum(), squares
        )
        return GlsSolution(gram, root, beta, noise, deviance)

    def evaluate_at(self, logs: np.ndarray) -> GlsSolution:
        return self.solve(self.whiten(logs))

    def differentiate(self, logs: np.ndarray, here: GlsSolution) -> tuple[list[GlsSolution], np.ndarray, np.ndarray]:
        """Return the solutions after each step, the gradient, and the Fisher information of the log variances."""
        steps = DIFFERENCE_STEP * np.eye(len(logs))
        stepped, curvature = [self.evaluate_at(logs + step) for step in steps], np.zeros(steps.shape)
        rises = np.array([each.deviance - here.deviance for each in stepped])
        for i, j in combinations_with_replacement(range(len(logs)), 2):
            both = self.evaluate_at(logs + steps[i] + steps[j]).deviance - here.deviance
            curvature[i, j] = curvature[j, i] = (both - rises[i] - rises[j]) / DIFFERENCE_STEP**2
        curvature *= np.exp(DIFFERENCE_STEP)  # it was measured one step up, and falls as 1 / variance
        gradient = (rises - curvature.diagonal() * (DIFFERENCE_STEP + np.expm1(-DIFFERENCE_STEP))) / DIFFERENCE_STEP
        # For ν(x + s·exp(−x)), the deviance of a variance with ν degrees of freedom, these two add up to ν.
        values, vectors = np.linalg.eigh(curvature + np.diag(gradient))
        return stepped, gradient, (vectors * np.maximum(values, 1)) @ vectors.T

    def test_confounding(self, logs: np.ndarray, here: GlsSolution, root: np.ndarray) -> np.ndarray:
        """Return z-scores for adding each term's group means (Mundlak 1978). `root` is that of β's covariance."""
        scores = np.full(C := len(here.beta), np.nan)
        if INTERCEPT not in self.names:
            return scores
        if (
            self.estimate.model.family.has_residual_scale
        ):  # the means hold what a free intercept for each group would remove
            within = self.whiten(logs + np.log(FIXED_EFFECT_RATIO) * (np.array(self.names) == INTERCEPT)).gram
            between = (here.gram - within - np.diag(np.append(self.precisions, 0)))[:-1]
            squares = between.diagonal()
        else:
            gram = self.whiten(logs, _add_group_means(self.data, self.working)).gram
            squares, between = gram.diagonal()[:C], gram[:C, C:]
        variances = here.noise * squares - ((root @ between[:, :-1].T) ** 2).sum(axis=0)
        is_testable = variances > 100 / FIXED_EFFECT_RATIO * here.noise * here.gram.diagonal()[:-1]
        scores[is_testable] = between[is_testable] @ np.append(-here.beta, 1) / np.sqrt(variances[is_testable])
        return scores

    def take_scoring_step(
        self, logs: np.ndarray, here: GlsSolution, gradient: np.ndarray, information: np.ndarray
    ) -> tuple[np.ndarray, GlsSolution] | None:
        """Take a step of Fisher scoring, shortened until it gains. Return None if it has converged."""
        change, is_free = np.zeros(len(logs)), (logs > self.start + 1e-9) | (gradient < 0)
        change[is_free] = -np.linalg.solve(information[np.ix_(is_free, is_free)], gradient[is_free])
        for length in (1.0, 0.5, 0.1) if -gradient @ change > DEVIANCE_TOLERANCE else ():
            moved = np.maximum(logs + length * np.log(np.maximum(1 + change, 0.1)), self.start)
            if (solution := self.evaluate_at(moved)).deviance < here.deviance:
                return moved, solution
        return None


def refit_gls(
    problem: Problem,
    working: WorkingLinearModel,
    estimate: Estimate,
    selected: np.ndarray,
    penalties: Penalties,
    refit_variances: bool = True,
) -> GlsRefit:
    """Refit from an `estimate` in which the terms `selected` (C,) are clearly not zero."""
    likelihood = _RestrictedLikelihood(problem, working, estimate)
    first = likelihood.whiten(logs := likelihood.start)
    likelihood.precisions, shrinks = _choose_priors(
        problem, first, selected, penalties.ridge * (penalties.structure is None)
    )
    here = likelihood.solve(first)
    fitted_gram = first.add_ridge(penalties) if penalties.ridge else here.gram
    for remaining in reversed(range(MAX_SCORING_STEPS if refit_variances else 1)):
        stepped, gradient, information = likelihood.differentiate(logs, here)
        if not remaining or (moved := likelihood.take_scoring_step(logs, here, gradient, information)) is None:
            break
        logs, here = moved
    scale = 1.0 if refit_variances else estimate.tau**2 / here.noise
    solutions = [each._replace(noise=each.noise * scale) for each in (here, *stepped)]
    roots = np.array([np.sqrt(each.noise) * _invert_root(each.root) for each in solutions])
    noise_freedom = likelihood.freedom if estimate.model.family.has_residual_scale else np.inf
    return GlsRefit(
        solutions=solutions,
        roots=roots,
        precisions=likelihood.precisions,
        freedom=SatterthwaiteApproximation(np.linalg.inv(information) / DIFFERENCE_STEP**2, noise_freedom),
        fitted_gram=fitted_gram,
        confounding=likelihood.test_confounding(logs, solutions[0], roots[0]),
        shrinks=shrinks,
        clusters=()
        if shrinks or not problem.is_automatic or len(here.beta) > MAX_STORED_TERMS
        else compute_cluster_covariances(
            problem.data, likelihood.whiten(logs, working), here.beta, roots[0] / solutions[0].noise ** 0.5
        ),
    )
