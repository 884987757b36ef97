"""Taking one model to its mode: AECM, the rows' weights, and the other covariance parameters."""

from collections.abc import Callable, Iterable
from math import ceil
from typing import NamedTuple

import numpy as np

from bayes_mmtr.inference.map.aecm import compute_column_penalty, fit_aecm, fit_along_direction
from bayes_mmtr.inference.map.estimate import INTERCEPT, Candidate, Estimate, Penalties, PenaltyGrids, ProgressCallback
from bayes_mmtr.inference.map.reweighting import ConditionalResiduals, compute_conditional_residuals, update_weighting
from bayes_mmtr.inference.map.score import compute_slope_cost, fit_slab, score_sparse_mean
from bayes_mmtr.inference.map.variances import optimize_variances
from bayes_mmtr.inference.map.working_model import WhitenedRegression, WorkingLinearModel
from bayes_mmtr.linalg.factors import Columns
from bayes_mmtr.model.component import ParameterTransform
from bayes_mmtr.preprocessing.problem import Problem


class StoppingCriteria(NamedTuple):
    max_iter: int
    tol: float
    is_final: bool = False  # whether the fit must end at a true mode


COARSE, FINE = StoppingCriteria(40, 1e-3), StoppingCriteria(100, 1e-4)
EXACT = StoppingCriteria(300, 1e-8)  # for the fit that sets the final adaptive weights
COARSE_DEVIANCE_TOLERANCE = 0.05
MAX_FREE_ENTRIES = 225  # of B, that an intermediate fit moves one by one
ITERATIONS_PER_REWEIGHTING = 8
NLL_PER_MOVEMENT = 100  # about how far the nll moves for a relative move of the covariance


class ModeFitter:
    """Fits to one data set. `on_fit` is called after each."""

    def __init__(self, problem: Problem, grids: PenaltyGrids, on_fit: ProgressCallback = lambda: None) -> None:
        self.problem, self.grids, self.on_fit = problem, grids, on_fit
        self.is_penalized = grids.lambda_l is None or bool(grids.lambda_l.any())
        self._recent: list[WorkingLinearModel] = []
        self._recent_residuals: list[tuple[Estimate, ConditionalResiduals]] = []

    def get_working_model(self, estimate: Estimate) -> WorkingLinearModel:
        """Return the rows of `estimate`. The last few are cached, since building them takes a pass over the data."""
        cached = next((working for working in self._recent if working.has_rows_of(estimate)), None)
        working = cached or WorkingLinearModel.from_estimate(self.problem, estimate)
        self._recent = [working, *[other for other in self._recent if other is not working][:2]]
        return working

    def get_conditional_residuals(self, estimate: Estimate) -> ConditionalResiduals:
        """Return the rows' residuals. The last two are cached, since every score test reads them."""
        if not any(estimate is known for known, _ in self._recent_residuals):
            residuals = compute_conditional_residuals(self.problem.data, self.get_working_model(estimate), estimate)
            self._recent_residuals = [(estimate, residuals), *self._recent_residuals[:1]]
        return next(residuals for known, residuals in self._recent_residuals if known is estimate)

    def set_group_designs(self, columns: Iterable[Columns]) -> None:
        if (problem := self.problem.with_group_designs(columns)) is not self.problem:
            self.problem, self._recent = problem, []

    def whiten(self, estimate: Estimate) -> WhitenedRegression:
        return self.get_working_model(estimate).whiten(estimate.parameters)

    def compute_slope_cost(self, estimate: Estimate) -> float:
        return compute_slope_cost(self.whiten(estimate), estimate)

    def score_mean(self, estimate: Estimate, entries: Candidate) -> float:
        """Return the score under the covariance of `estimate`, as if that were known, with the support of `entries`."""
        whitened, K = self.whiten(estimate), self.problem.unpenalized_count
        return score_sparse_mean(whitened, K, fit_slab(whitened, K, entries.estimate.beta, entries.penalties))

    def score(self, estimate: Estimate, entries: Candidate) -> float:
        return self.score_mean(estimate, entries) + self.compute_slope_cost(estimate)

    def refit(self, penalties: Penalties, start: Estimate, criteria: StoppingCriteria) -> Estimate:
        """Run AECM from `start`. θ = 0 is a fixed point, so a random intercept restarts above it."""
        model, restarted = start.model, start
        if INTERCEPT in start.parameters:
            restarted = start.with_parameters(
                {INTERCEPT: max(start.parameters[INTERCEPT], 0.1 / self.problem.context.row_scale)}
            )
        is_approximate = penalties.ridge and len(start.beta) > MAX_FREE_ENTRIES and not criteria.is_final
        fit = fit_along_direction if is_approximate else fit_aecm
        if model.is_reweighted:
            estimate = self._refit_with_reweighting(fit, penalties, restarted, criteria)
        elif model.level_terms and not (self.is_penalized or model.slopes):  # `optimize_variances` moves all there is
            estimate = self.whiten(start).solve_coefficients(penalties, start.beta)
        else:
            estimate = fit(
                self.get_working_model(start),
                penalties,
                start.beta,
                restarted.parameters,
                criteria.max_iter,
                criteria.tol,
            )
        self.on_fit()
        return estimate

    def _refit_with_reweighting(
        self, fit: Callable[..., Estimate], penalties: Penalties, estimate: Estimate, criteria: StoppingCriteria
    ) -> Estimate:
        """New weights move AECM's fixed point, so it is only approached as closely as they have converged."""
        max_iter, tol = (
            ITERATIONS_PER_REWEIGHTING * (3 if criteria.is_final else 1),
            max(criteria.tol, 1e-7 if criteria.is_final else 1e-5),
        )
        movement, nll, count = np.inf, np.inf, 0
        for _ in range(ceil(criteria.max_iter / 4)):
            estimate = update_weighting(self.problem, self.get_working_model(estimate), estimate, penalties)
            inner_tol = np.clip(movement / (NLL_PER_MOVEMENT if criteria.is_final else 1), tol, 10 * COARSE.tol)
            estimate = fit(
                self.get_working_model(estimate), penalties, estimate.beta, estimate.parameters, max_iter, inner_tol
            )
            movement, nll, count = (
                abs(estimate.nll - nll) / NLL_PER_MOVEMENT,
                estimate.nll,
                count + estimate.iteration_count,
            )
            if movement < tol or (criteria.is_final and count >= criteria.max_iter):
                break
        return estimate._replace(iteration_count=count, converged=movement < tol)

    def optimize_variances(
        self, current: Candidate, tol: float = COARSE_DEVIANCE_TOLERANCE, hold_levels: bool = False
    ) -> Estimate:
        """Fit the parameters that AECM holds: by the score, or with no penalties by maximum likelihood."""
        shapes = ParameterTransform(
            {
                site: prior
                for term in current.estimate.model.group_terms
                for site, prior in term.get_shape_priors().items()
            }
        )

        def compute_deviance(estimate: Estimate) -> float:
            if self.is_penalized:
                penalty = compute_column_penalty(estimate.slopes, current.penalties.lambda_l)
                return self.score_mean(estimate, current) + 2 * (
                    penalty - float(shapes.compute_log_prior(shapes.unconstrain(estimate.parameters)))
                )
            whitened = self.whiten(estimate)
            squares = whitened.minimize_squares(np.flatnonzero(estimate.beta), current.penalties)
            return whitened.compute_profile_deviance(squares, whitened.row_count)

        diagonal = self.get_working_model(current.estimate).whitening.diagonal
        return optimize_variances(
            self.problem, current.estimate, float(diagonal @ diagonal), compute_deviance, tol, hold_levels
        )
