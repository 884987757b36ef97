"""Selecting the family and the terms that "auto" may add: each must lower the score by `SELECTION_MARGIN`.

Slopes and misspecified noise can each pass for the other, so a model's score is that of its best ranks.
"""

from collections.abc import Hashable, Iterator
from functools import partial

import numpy as np

from bayes_mmtr.inference.map.estimate import Candidate, Estimate, PenaltyGrids
from bayes_mmtr.inference.map.ranks import MIN_TAU_FRACTION, FitsByRank, RankSelector
from bayes_mmtr.inference.map.replication import contradicts_slopes
from bayes_mmtr.inference.map.score import SELECTION_MARGIN, count_slope_parameters
from bayes_mmtr.inference.map.screening import (
    SCORE_TEST_THRESHOLD,
    compute_group_effect_score,
    estimate_solver_cost,
    passes_score_test,
)
from bayes_mmtr.inference.map.skewness import find_skewed_scale_column
from bayes_mmtr.inference.map.stepwise import search_stepwise
from bayes_mmtr.model.component import Component
from bayes_mmtr.model.families import Family
from bayes_mmtr.model.scale_mixture import ScaleMixture
from bayes_mmtr.model.terms import (
    FactorSlopes,
    IsotropicSlopes,
    RandomTerm,
    RowIntercept,
    SerialCorrelation,
    SerialEffect,
    TimeEffect,
)
from bayes_mmtr.preprocessing.problem import Problem
from bayes_mmtr.preprocessing.ties import MAX_TIED_FRACTION
from bayes_mmtr.preprocessing.training import NOISELESS_FACTOR

DECISIVE_LOSS = 10 * SELECTION_MARGIN  # of removing a term with nothing refitted, past which no refit is tried
# A term is not tried if it takes the solver's multiplications past its limit, and to `MAX_COST_GROWTH` times as many.
# Cluster-robust variances can stand in for all of these but a time effect.
MAX_SOLVER_COSTS: dict[type, float] = {FactorSlopes: 1e9, RowIntercept: 1e9, SerialEffect: 1e9, TimeEffect: 3e10}
MAX_COST_GROWTH = 4.0


def _is_slopes(component: Component) -> bool:
    return isinstance(component, RandomTerm) and component.is_group_slopes


def _search_ranks(selector: RankSelector, fits: FitsByRank) -> FitsByRank:
    return selector.search_ranks(fits, fits.without_slopes)


def _fit_neighbor(selector: RankSelector, fits: FitsByRank, component: Component, is_present: bool) -> FitsByRank:
    """Fit rank 0 and the best ranks so far, with or without `component`. If the slopes weaken, search again."""
    start, best = fits.without_slopes.estimate.with_component(component, is_present), fits.best
    baseline = selector.fit_without_slopes(start, start.model.level_terms != best.estimate.model.level_terms)
    starts, model = [baseline], baseline.estimate.model
    if best.estimate.slopes and not (is_present and _is_slopes(component)):
        names = [name for term in model.level_terms for name in (term.name, *term.get_shape_priors())]
        of_levels = {name: baseline.estimate.parameters[name] for name in names}
        starts.append(
            selector.refit_variances(
                best._replace(estimate=best.estimate.with_component(component, is_present).with_parameters(of_levels))
            )
        )
    neighbor = selector.refit_on_support(starts, baseline)
    if not (
        best.estimate.slopes
        or (is_present and _is_slopes(component))
        or compute_group_effect_score(selector, neighbor.without_slopes.estimate) > SCORE_TEST_THRESHOLD
    ):
        return neighbor  # with no sign of slopes, they are sought only once, after the last addition
    if not is_present:
        return _search_ranks(selector, neighbor)
    if neighbor.best.score > neighbor.without_slopes.score - SELECTION_MARGIN:  # the old components stood in for it
        searched = selector.search_ranks(selector.collect(neighbor.without_slopes), baseline)
        return selector.collect(*neighbor.fits.values(), *searched.fits.values())
    return neighbor


def _compute_removal_loss(selector: RankSelector, fit: Candidate, component: Component) -> float:
    """Return the rise in the score from removing `component` with nothing refitted, which bounds its worth."""
    return selector.score_mean(fit.estimate.with_component(component, False), fit) - selector.score_mean(
        fit.estimate, fit
    )


def _exceeds_margin(selector: RankSelector, without: FitsByRank, having: FitsByRank, component: Component) -> bool:
    """Return whether `component` is worth having, with each best fit on its own selected support.

    A term that replaces all the Kronecker components does not widen the model, so it need only beat those.
    """

    def score_on_own_support(fit: Candidate) -> Candidate:
        selected = selector.select_entries(fit.estimate, 0.0)
        return selected._replace(score=selected.score + selector.compute_slope_cost(fit.estimate))

    old, new = without.best, score_on_own_support(having.best)
    if _compute_removal_loss(selector, new, component) < SELECTION_MARGIN:  # any gain came from further iterations
        return False
    threshold = score_on_own_support(old).score + 2 * count_slope_parameters(old.estimate.slopes) * _is_slopes(
        component
    )
    if not new.estimate.slopes:
        return new.score < min(threshold, score_on_own_support(without.without_slopes).score - SELECTION_MARGIN)
    return new.score < threshold - SELECTION_MARGIN


def _collapses_onto_ties(problem: Problem, without: FitsByRank, having: FitsByRank) -> bool:
    """Return whether a term all but removes the noise of a mostly tied response, by fitting its few other values."""
    before, after = (
        fit.estimate.tau * np.sqrt(1 - fit.estimate.parameters.get("rho", 0.0) ** 2)
        for fit in (without.without_slopes, having.best)
    )
    return problem.ties.fraction > MAX_TIED_FRACTION and not after > MIN_TAU_FRACTION * before


def _is_too_costly(problem: Problem, estimate: Estimate, component: Component) -> bool:
    if type(component) not in MAX_SOLVER_COSTS:
        return False
    before, after = (
        estimate_solver_cost(problem, each) for each in (estimate, estimate.with_component(component, True))
    )
    return after > max(MAX_SOLVER_COSTS[type(component)], MAX_COST_GROWTH * before)


def _apply_move(selector: RankSelector, fits: FitsByRank, move: tuple[Component, bool]) -> FitsByRank:
    """Return the better of `fits` and the model with a component added or removed."""
    component, is_addition = move
    if is_addition:
        if not passes_score_test(selector, fits, component):
            return fits
        if isinstance(component, RandomTerm) and _is_too_costly(selector.problem, fits.best.estimate, component):
            selector.problem = selector.problem._replace(skipped=(*selector.problem.skipped, component))
            return fits
        extended = fits.best.estimate.model.with_component(component)
        selector.set_group_designs(term.columns for term in extended.group_terms)
        neighbor = _fit_neighbor(selector, fits, component, True)
        if _collapses_onto_ties(selector.problem, fits, neighbor) or not _exceeds_margin(
            selector, fits, neighbor, component
        ):
            return fits
        return _search_ranks(selector, neighbor) if len(neighbor.fits) > 1 else neighbor
    fits = _search_ranks(selector, fits) if len(fits.fits) == 1 else fits
    if _compute_removal_loss(selector, fits.best, component) >= DECISIVE_LOSS:
        return fits
    neighbor = _fit_neighbor(selector, fits, component, False)
    if _exceeds_margin(selector, neighbor, fits, component):
        return fits
    return _search_ranks(selector, neighbor) if len(neighbor.fits) == 1 else neighbor


def _exclude_learned_weights(selector: RankSelector, fits: FitsByRank) -> tuple[FitsByRank, list[Component]]:
    """Record any skewed noise in the problem, and return the fits and the optional components that it leaves.

    Under a normal likelihood, noise whose scale depends on X passes for random slopes. So those stay in the model only
    if a Student t fit shows a sign of them too.
    """
    problem, estimate = selector.problem, fits.best.estimate
    is_requested, data = isinstance(problem.model.family, ScaleMixture), problem.data
    mixtures = [component for component in problem.optional if isinstance(component, ScaleMixture)]
    others = [component for component in problem.optional if component not in mixtures]
    if not (is_requested or any(passes_score_test(selector, fits, mixture) for mixture in mixtures)):
        return fits, others
    residuals = selector.get_conditional_residuals(estimate).values
    residuals = residuals / np.sqrt(estimate.weighting.compute_precisions(excluded="group_noise"))
    column = find_skewed_scale_column(data, residuals[data.index], problem.coefficient_count)
    selector.problem = problem._replace(skewed_column=column)
    if column is None or is_requested:
        return fits, list(problem.optional)
    robust_family = next((mixture for mixture in mixtures if isinstance(mixture, Family)), None)
    if robust_family and any(problem.max_ranks) and not problem.model.isotropic_design:
        robust = _fit_neighbor(selector, fits, robust_family, True).best.estimate
        if not robust.slopes and compute_group_effect_score(selector, robust) <= SCORE_TEST_THRESHOLD:
            selector.problem = selector.problem.without_slopes()._replace(excludes_slopes=True)
            return selector.collect(fits.without_slopes), [
                component for component in others if not _is_slopes(component)
            ]
    return fits, others


def select_components(selector: RankSelector) -> FitsByRank:
    """Return the fits by rank under the selected family and terms."""
    fits = selector.fit_initial_ranks()
    if (
        fits.best.estimate.tau**2 < NOISELESS_FACTOR * selector.problem.data.noise_floor
    ):  # there is no noise to judge by
        return fits
    fits, optional = _exclude_learned_weights(selector, fits)
    fits = _search_components(selector, fits, optional)
    if any(map(_is_slopes, optional)) and contradicts_slopes(selector, fits):
        selector.problem = selector.problem.without_slopes()._replace(has_transient_slopes=True)
        start = fits.without_slopes.estimate.with_component(IsotropicSlopes(), False)
        baseline = selector.fit_without_slopes(start)
        fits = selector.collect(baseline._replace(score=selector.score(baseline.estimate, baseline)))
        remaining = [each for each in optional if not (_is_slopes(each) or each in selector.problem.skipped)]
        fits = _search_components(selector, fits, remaining)
    return fits


def _search_components(selector: RankSelector, fits: FitsByRank, optional: list[Component]) -> FitsByRank:
    def list_moves(state: FitsByRank) -> Iterator[tuple[Hashable, tuple[Component, bool]]]:
        """List the additions, and then the removals: a later term, or higher ranks, may explain what one did."""
        names = state.best.estimate.model.names
        moves = [
            (each, is_addition)
            for is_addition in (True, False)
            for each in optional
            if (each.name in names) != is_addition
            and not (each.name == SerialCorrelation.name and SerialEffect.name in names)
        ]
        return (((component.name, is_addition), (component, is_addition)) for component, is_addition in moves)

    fits = search_stepwise(fits, list_moves, partial(_apply_move, selector), set())
    selector.set_group_designs(term.columns for term in fits.best.estimate.model.group_terms)
    return fits


def prefers_counts(normal: Problem, counts: Problem) -> bool:
    """Return whether whole numbers spread more where they are larger, and the model of `counts` fits them far better.

    An offset means something else under each link and can hide that trend, so with one the likelihoods alone decide.
    """
    selectors = [RankSelector(problem, PenaltyGrids(penalty="auto")) for problem in (normal, counts)]
    estimate, (y, _, offset, weights) = selectors[0].fit_without_slopes().estimate, normal.data.observations
    residuals = estimate.tau * selectors[0].get_conditional_residuals(estimate).values
    fitted, sizes = y - residuals / np.sqrt(weights), np.abs(residuals)
    trend = (fitted - fitted.mean()) @ (sizes - sizes.mean())
    if not offset.any() and trend <= SCORE_TEST_THRESHOLD * np.sqrt(len(y)) * fitted.std() * sizes.std():
        return False
    return 2 * (estimate.nll - selectors[1].fit_without_slopes().estimate.nll) >= SELECTION_MARGIN
