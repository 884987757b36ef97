"""The default strategy: select the terms, then the ranks and the entries, and then try the penalties around them."""

from typing import NamedTuple

import numpy as np

from bayes_mmtr.inference.map.aecm import compute_column_rates
from bayes_mmtr.inference.map.entries import DENSE_MARGIN, MAX_ALTERNATIONS, MIN_TAU_RATIO
from bayes_mmtr.inference.map.estimate import INTERCEPT, Candidate, PenaltyGrids, ProgressCallback, find_best_candidate
from bayes_mmtr.inference.map.fitter import COARSE, COARSE_DEVIANCE_TOLERANCE, EXACT, FINE, ModeFitter, StoppingCriteria
from bayes_mmtr.inference.map.rank_posterior import compute_rank_posterior
from bayes_mmtr.inference.map.ranks import FitsByRank, RankSelector
from bayes_mmtr.inference.map.score import SELECTION_MARGIN
from bayes_mmtr.inference.map.selection import select_components
from bayes_mmtr.preprocessing.problem import Problem

LAMBDA_L_MULTIPLIERS = 4.0 ** np.arange(5)
LAMBDA_L_PRIOR_POWER = 2.0  # its prior falls as this power of it, so a heavy penalty needs evidence
MIN_THETA = 1e-6  # θ approaches a boundary mode geometrically, and never arrives
LIKELIHOOD_TOLERANCE = 1e-8  # of the deviance, in a maximum likelihood fit. Its rounding hides much less
APPROXIMATE_LIKELIHOOD_TOLERANCE = 1e-2  # the same where reweighting makes it an approximation
MAX_LIKELIHOOD_ALTERNATIONS = 30


def _alternate_with_variances(selector: RankSelector, current: Candidate) -> Candidate:
    """Alternate the support with the parameters that AECM holds, since each moves the other."""
    # Serial correlation and the random intercept trade off along a valley that is too flat for a coarse search.
    tol = FINE.tol if current.estimate.model.serial_process else COARSE_DEVIANCE_TOLERANCE
    for _ in range(MAX_ALTERNATIONS):
        previous, refitted = current, selector.refit(current.penalties, current.estimate, COARSE)
        current = selector.refit_variances(current._replace(estimate=refitted), inclusive=False, tol=tol)
        if np.array_equal(previous.estimate.beta != 0, current.estimate.beta != 0):
            break
    return current


def select_ranks_and_entries(selector: RankSelector, fits: FitsByRank) -> Candidate:
    """Choose rank 0 only if its probability is at least 0.5, and repeat the search if a new support lowers τ."""
    for _ in range(MAX_ALTERNATIONS):
        fits = selector.refine_ranks(fits) if selector.is_penalized else fits
        posterior, with_slopes = (
            compute_rank_posterior(selector, fits),
            [fit for fit in fits.fits.values() if fit.estimate.slopes],
        )
        chosen = (
            find_best_candidate(with_slopes)
            if with_slopes and posterior.probabilities[0] < 0.5
            else fits.without_slopes
        )
        if chosen is not fits.best and selector.could_interpolate(chosen.estimate):
            chosen = fits.best
        needs_alternation = chosen.estimate.has_variance_parameters and selector.is_penalized
        best = selector.iterate_support_selection(
            _alternate_with_variances(selector, chosen) if needs_alternation else chosen, EXACT
        )
        if not selector.is_penalized or best.estimate.tau > MIN_TAU_RATIO * chosen.estimate.tau:
            break
        entries = selector.select_entries(best.estimate, selector.light_penalty, inclusive=True)
        fits = selector.search_ranks(
            selector.refit_on_support([fits.without_slopes, *[best] * bool(best.estimate.slopes)], entries), entries
        )
    return Candidate(best.penalties._replace(lambda_l=selector.light_penalty), best.estimate, best.score, posterior)


def evaluate_penalty_grid(selector: RankSelector, chosen: Candidate) -> list[Candidate]:
    """Fit every pair of penalties at the chosen ranks. λ_L rises, since a column that is dropped never returns."""
    penalties, estimate, given = chosen.penalties, chosen.estimate, selector.grids.lambda_l
    lambda_b = None if penalties.ridge else selector.build_lambda_grid(selector.whiten(estimate), penalties.weights)
    default = selector.light_penalty * LAMBDA_L_MULTIPLIERS[: len(LAMBDA_L_MULTIPLIERS) if estimate.slopes else 1]
    candidates, rank_posterior = list[Candidate](), chosen.rank_posterior if given is None else None
    for lambda_l in map(float, np.unique(default if given is None else given)):
        estimate = selector.refit(penalties := penalties._replace(lambda_l=lambda_l), estimate, FINE)
        if given is None and candidates and not estimate.slopes:
            break
        whitened, cost = selector.whiten(estimate), selector.compute_slope_cost(estimate)
        if given is None and candidates:
            cost += 2 * LAMBDA_L_PRIOR_POWER * np.log(lambda_l / selector.light_penalty)
            cost += SELECTION_MARGIN * (
                estimate.get_ranks(1) != chosen.estimate.get_ranks(1)
            )  # those were compared already
        path = (
            [selector.fit_dense(whitened, lambda_l)]
            if lambda_b is None
            else selector.fit_lasso_path(whitened, penalties, lambda_b)
        )
        candidates += [fit._replace(score=fit.score + cost, rank_posterior=rank_posterior) for fit in path]
        # The score gains about in proportion to λ_L, so after a small loss the next step can still win.
        if (
            given is None
            and find_best_candidate(path).score + cost > find_best_candidate(candidates).score + DENSE_MARGIN
        ):
            break
    return candidates


class DefaultSearch(NamedTuple):
    """A `Strategy`."""

    max_iter: int
    tol: float

    def search(
        self, problem: Problem, grids: PenaltyGrids, n_jobs: int | None, on_fit: ProgressCallback
    ) -> tuple[Problem, list[Candidate]]:
        selector = RankSelector(problem, grids, on_fit)
        chosen = select_ranks_and_entries(selector, select_components(selector))
        return selector.problem.with_selected_model(chosen.estimate.model), evaluate_penalty_grid(selector, chosen)

    def finalize(self, problem: Problem, grids: PenaltyGrids, chosen: Candidate) -> Candidate:
        """Take the chosen candidate to its fixed point. With no penalties, a family gets the Laplace approximation."""
        fitter, criteria, estimate = (
            ModeFitter(problem, grids),
            StoppingCriteria(self.max_iter, self.tol, is_final=True),
            chosen.estimate,
        )
        if (pseudo := estimate.weighting.pseudo_observations) and not fitter.is_penalized:
            estimate = estimate._replace(
                weighting=estimate.weighting._replace(pseudo_observations=pseudo._replace(is_laplace=True))
            )
        estimate = fitter.refit(chosen.penalties, estimate, criteria)
        tolerance = APPROXIMATE_LIKELIHOOD_TOLERANCE if estimate.model.is_reweighted else LIKELIHOOD_TOLERANCE
        for _ in range(
            MAX_LIKELIHOOD_ALTERNATIONS if estimate.has_variance_parameters and not fitter.is_penalized else 0
        ):
            previous, adjusted = (
                estimate.nll,
                fitter.optimize_variances(chosen._replace(estimate=estimate), LIKELIHOOD_TOLERANCE),
            )
            estimate = fitter.refit(chosen.penalties, adjusted, criteria)
            if not estimate.iteration_count or abs(previous - estimate.nll) < tolerance:
                break
        if estimate.parameters.get(INTERCEPT, np.inf) <= MIN_THETA:
            estimate = estimate.with_parameters({INTERCEPT: 0.0})
        return chosen._replace(estimate=estimate)

    def compute_factor_rates(self, problem: Problem, chosen: Candidate) -> np.ndarray:
        return compute_column_rates(problem.z_shape, chosen.penalties.lambda_l)
