"""Score tests that say whether an optional family or term is worth fitting."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from bayes_mmtr.inference.map.estimate import Candidate, Estimate
from bayes_mmtr.inference.map.information import compute_variance_score
from bayes_mmtr.inference.map.ranks import FitsByRank, RankSelector
from bayes_mmtr.linalg.backend import build_indicators
from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.linalg.factors import MATRIX_COLUMNS
from bayes_mmtr.linalg.schur import MAX_DENSE_SIZE, estimate_elimination_costs
from bayes_mmtr.model.component import Component
from bayes_mmtr.model.scale_mixture import ScaleMixture
from bayes_mmtr.model.terms import MATRIX, FactorSlopes, IsotropicSlopes, RandomTerm, SerialCorrelation, SerialEffect
from bayes_mmtr.model.terms.kronecker import FIRST_RANK
from bayes_mmtr.preprocessing.problem import Problem

SCORE_TEST_THRESHOLD = 2.0  # standard errors
PROBE_SIZE = 3.0  # standard errors. A step of this size lowers the deviance if the z-score is over about half of it


def compute_group_effect_score(selector: RankSelector, estimate: Estimate) -> float:
    """Return the z-score for isotropic effects of the groups on Z."""
    whitened, problem = selector.whiten(estimate), selector.problem
    effect_count = problem.group_count * prod(problem.context.design_shapes[MATRIX_COLUMNS])
    if MATRIX_COLUMNS not in problem.data.group_designs or (
        whitened.levels and min(int(np.sum(whitened.levels.incidence.owners < 0)), effect_count) > MAX_DENSE_SIZE
    ):
        return 0.0  # the level effects could not be integrated out beside them
    tau = np.sqrt(whitened.estimate_variance(whitened.compute_squares(estimate.beta), whitened.row_count))
    return compute_variance_score(whitened.solver, whitened.compute_residuals(estimate.beta) / tau, MATRIX_COLUMNS)


def _compute_mixture_score(selector: RankSelector, estimate: Estimate, mixture: ScaleMixture) -> float:
    data = selector.problem.data
    residuals, leverages = (values[data.index] for values in selector.get_conditional_residuals(estimate))
    freedoms = np.maximum(1 - leverages, 1e-6)
    squares = residuals**2 * freedoms.sum() / max(residuals @ residuals, 1e-300)
    return mixture.compute_score_statistic(squares, freedoms, data.groups[data.index])


def _compute_slope_score(selector: RankSelector, estimate: Estimate, term: FactorSlopes) -> float:
    """Return a z-score for the agreement of the rows' scores within each level, from the rows themselves.

    It needs no compression of the rows for the term's design, so many covariates can be tested.
    """
    data, whitening = selector.problem.data, selector.get_working_model(estimate).whitening
    index, width = data.get_order(estimate.model).rows, prod(term.shape)
    codes = data.get_codes(term.factor)[index]
    indicators = build_indicators(codes)
    chunks, sizes = list(iterate_chunks(len(index), width)), np.bincount(codes)
    means = sum(indicators[:, chunk] @ data.read_design(term.columns, index[chunk]) for chunk in chunks)
    means /= np.maximum(sizes, 1)[:, None]
    read_design = whitening.wrap_reader(lambda rows: data.read_design(term.columns, index[rows]) - means[codes[rows]])
    residuals = selector.get_conditional_residuals(estimate).values[index]
    sums, squares, gram = np.zeros(means.shape), np.zeros(len(sizes)), np.zeros((width, width))
    for chunk in chunks:
        scores = read_design(np.arange(chunk.start, chunk.stop)) * residuals[chunk, None]
        sums, gram = sums + indicators[:, chunk] @ scores, gram + scores.T @ scores
        squares += indicators[:, chunk] @ np.vecdot(scores, scores)
    # The fixed effect takes one level's share of the scores. The variance is that of the products of different rows.
    excess = np.vdot(sums, sums) * len(sizes) / (len(sizes) - 1) - squares.sum()
    variance = 2 * squares**2 @ (1 - 1 / np.maximum(sizes, 1)) * np.vdot(gram, gram) / max(squares.sum() ** 2, 1e-300)
    return float(excess / np.sqrt(max(variance, 1e-300)))


def _compute_white_noise_score(selector: RankSelector, estimate: Estimate) -> float:
    """Return a z-score for white noise beside AR(1) residuals, which anticorrelates neighbouring innovations."""
    if (rho := estimate.parameters.get("rho", 0.0)) <= 0:
        return 0.0
    index, gaps = selector.problem.data.get_order(estimate.model)
    residuals = selector.get_conditional_residuals(estimate).values[index]
    products = (residuals * np.roll(residuals, 1))[gaps > 0]
    return float(-products.sum() / max(rho * np.linalg.norm(products), 1e-300))


def _improves_with_small_step(selector: RankSelector, fit: Candidate, component: Component) -> bool:
    """Test serial correlation, or an intercept of another factor than `groups`, by one step of the score."""
    problem, estimate = selector.problem, fit.estimate
    if isinstance(component, SerialCorrelation | SerialEffect):
        size = min(PROBE_SIZE / np.sqrt(problem.row_count - problem.group_count), 0.5)
        signs = (1, -1) if isinstance(component, SerialCorrelation) and component.is_evenly_spaced else (1,)
        # A serial effect correlates the pseudo-observations' residuals, and those are far cheaper to whiten.
        component, steps = SerialCorrelation(component.gap), [{"rho": sign * size} for sign in signs]
    else:
        assert isinstance(component, RandomTerm)
        index, weights = (
            problem.data.get_order(estimate.model).rows,
            selector.get_working_model(estimate).whitening.diagonal,
        )
        sizes = np.bincount(problem.data.get_codes(component.factor)[index], weights**2)
        if component.factor == MATRIX and len(sizes) <= 2 * problem.coefficient_count:
            return True  # B could have absorbed what the levels share
        steps = [{component.name: np.sqrt(PROBE_SIZE * np.sqrt(2 / np.sum(sizes**2)))}]
    origin, extended = selector.score_mean(estimate, fit), estimate.with_component(component, True)
    return any(selector.score_mean(extended.with_parameters(step), fit) < origin for step in steps)


def _get_score_function(component: Component) -> Callable[[RankSelector, Estimate], float] | None:
    match component:
        case IsotropicSlopes():
            return compute_group_effect_score
        case FactorSlopes():
            return partial(_compute_slope_score, term=component)
        case ScaleMixture():
            return partial(_compute_mixture_score, mixture=component)
        case SerialEffect(has_noise=True):
            return _compute_white_noise_score
    return None


def passes_score_test(selector: RankSelector, fits: FitsByRank, component: Component) -> bool:
    """Return whether a test asks for `component` beside the best slopes, or gains more without them than they do."""
    best, baseline, ranks = fits.best, fits.without_slopes, selector.get_ranks(fits.best)
    if isinstance(component, IsotropicSlopes) and (
        min(ranks) > FIRST_RANK or (min(ranks) > 1 and 2 * prod(ranks) >= prod(component.shape))
    ):
        return True  # so many components hide it from a score test
    if (compute_score := _get_score_function(component)) is None:
        return _improves_with_small_step(selector, best, component)
    if compute_score(selector, best.estimate) > SCORE_TEST_THRESHOLD:
        return True
    return best is not baseline and bool(
        compute_score(selector, baseline.estimate) > SCORE_TEST_THRESHOLD + np.sqrt(baseline.score - best.score)
    )


def estimate_solver_cost(problem: Problem, estimate: Estimate) -> float:
    """Return about how many multiplications it takes to integrate out the level effects of `estimate`."""
    model = estimate.model
    if not (shared_count := int(np.sum((owners := problem.data.find_owners(model)) < 0))):
        return 0.0
    rank = sum(prod(estimate.get_ranks(1) if term is model.slopes else term.shape) for term in model.group_terms)
    return min(estimate_elimination_costs(np.array([len(owners)]), shared_count, problem.group_count * max(rank, 1)))
