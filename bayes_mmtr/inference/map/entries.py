"""Selecting the entries of B: a lasso path or a ridge, under one covariance or in turn with it."""

from functools import cached_property

import numpy as np

from bayes_mmtr.inference.map.estimate import INTERCEPT, SLOPES, Candidate, Estimate, Penalties, find_best_candidate
from bayes_mmtr.inference.map.fitter import (
    COARSE,
    COARSE_DEVIANCE_TOLERANCE,
    MAX_FREE_ENTRIES,
    ModeFitter,
    StoppingCriteria,
)
from bayes_mmtr.inference.map.information import compute_noise_fraction
from bayes_mmtr.inference.map.ridge import Ridge, compute_adaptive_weights, fit_ridge, fit_structure
from bayes_mmtr.inference.map.score import (
    MAX_TERMS_PER_ROW,
    SELECTION_MARGIN,
    fit_slab,
    score_dense_mean,
    score_sparse_mean,
)
from bayes_mmtr.inference.map.working_model import WhitenedRegression
from bayes_mmtr.model.priors import GaussianPrior
from bayes_mmtr.model.terms import ROW

LAMBDA_B_RATIO = 1.5
MIN_THRESHOLD = 0.1  # Nλ_B, about the squared z-score that an entry must pass
DENSE_MARGIN = 4.0  # what a dense B must gain over a sparse one. From there on it has the smaller error in simulations
MIN_TAU_RATIO = 0.9  # a new support that leaves more than this fraction of τ has found no large entry
MAX_ALTERNATIONS = 4
MIN_ROWS_PER_ENTRY = 4  # of an inclusive support, which also has at most `MAX_FREE_ENTRIES`


class EntrySelector(ModeFitter):
    """Its scores leave out the cost of the slopes, which is the same for every support."""

    @cached_property
    def _dense_settings(self) -> set[tuple]:
        """The covariance structures under which the lasso lost so clearly that its path is not worth repeating."""
        return set()

    def build_lambda_grid(self, whitened: WhitenedRegression, weights: np.ndarray) -> np.ndarray:
        """Return values of λ_B, from one that selects nearly everything up to one that selects nothing."""
        if self.grids.lambda_b is not None:
            return self.grids.lambda_b
        beta, K = np.zeros(len(weights)), self.problem.unpenalized_count
        beta[:K] = whitened.regress_on_unpenalized(K)[:, -1]
        scores = np.abs(whitened.gram[:-1] @ np.append(-beta, 1.0))[weights > 0]
        tau = np.sqrt(whitened.estimate_variance(whitened.compute_squares(beta), whitened.row_count))
        largest = (scores / weights[weights > 0]).max(initial=0) / tau
        count = np.ceil(np.log(max(largest / MIN_THRESHOLD, 1.0)) / np.log(LAMBDA_B_RATIO))
        return MIN_THRESHOLD / whitened.row_count * LAMBDA_B_RATIO ** np.arange(count + 1)

    def fit_lasso_path(self, whitened: WhitenedRegression, penalties: Penalties, grid: np.ndarray) -> list[Candidate]:
        """A grid from the data ends before the fit interpolates, or once the score is rising far past its best."""
        path, beta, slab, K = list[Candidate](), np.zeros(len(penalties.weights)), None, self.problem.unpenalized_count
        for lambda_b in np.sort(grid)[::-1]:
            estimate = whitened.solve_coefficients(penalties := penalties._replace(lambda_b=float(lambda_b)), beta)
            if slab is None or not np.array_equal(estimate.beta != 0, beta != 0):
                slab = fit_slab(whitened, K, estimate.beta, penalties)
            beta, size = estimate.beta, estimate.support_size
            score = score_sparse_mean(whitened, K, slab, beta) if size < whitened.row_count - 1 else np.inf
            best = find_best_candidate(path := [*path, Candidate(penalties, estimate, score)])
            is_rising = len(path) > 1 and score > max(best.score, path[-2].score) + SELECTION_MARGIN
            is_far_past_best = is_rising and size > max(MAX_FREE_ENTRIES, 2 * best.estimate.support_size)
            if self.grids.lambda_b is None and (size > MAX_TERMS_PER_ROW * whitened.row_count or is_far_past_best):
                break
        return path

    def _with_tau_power(
        self, penalties: Penalties, whitened: WhitenedRegression, term_count: float, ridge_freedom: float = 0.0
    ) -> Penalties:
        """Like REML, the power prior gives back to τ the degrees of freedom that the mean took from the noise.

        The ridge's own sum of squares already gives back its `ridge_freedom`.
        """
        if not self.is_penalized or whitened.has_unit_scale:
            return penalties
        fraction = compute_noise_fraction(whitened.solver) if whitened.parameters[SLOPES] else 1.0
        return penalties._replace(tau_power=float(term_count - (1 - fraction) * (term_count + ridge_freedom)))

    def fit_dense(self, whitened: WhitenedRegression, lambda_l: float, ridge: Ridge | None = None) -> Candidate:
        """Return every entry of B, under the ridge penalty that the marginal likelihood favours."""
        K, prior = self.problem.unpenalized_count, self.grids.penalty
        structure = (
            fit_structure(whitened, K, prior.with_context(self.problem.context))
            if isinstance(prior, GaussianPrior)
            else None
        )
        ridge = ridge or fit_ridge(whitened, K, structure)
        penalties = Penalties(0.0, lambda_l, self.problem.entry_mask, ridge=ridge.penalty, structure=ridge.structure)
        penalties = self._with_tau_power(penalties, whitened, K + 1.0, ridge.freedom)
        return Candidate(
            penalties, whitened.solve_coefficients(penalties, ridge.beta), score_dense_mean(whitened, K, ridge)
        )

    def select_entries(self, fitted: Estimate, lambda_l: float, inclusive: bool = False) -> Candidate:
        """Return new adaptive weights and λ_B, or else a ridge penalty, under the covariance of `fitted`.

        An `inclusive` support keeps as many more entries as the rows allow. Random slopes would absorb an entry that
        is left out while they are fitted, and it would never return.
        """
        whitened, K, penalty = self.whiten(fitted), self.problem.unpenalized_count, self.grids.penalty
        max_size = min(whitened.row_count / MIN_ROWS_PER_ENTRY, MAX_FREE_ENTRIES)
        may_be_dense = inclusive and self.is_penalized and self.grids.lambda_b is None and len(fitted.beta) > K
        setting = fitted.model.factor_names, bool(fitted.model.serial), fitted.nll < np.inf, bool(fitted.slopes)
        if (
            penalty not in ("auto", "lasso")
            or setting in self._dense_settings
            or (may_be_dense and len(fitted.beta) <= max_size)
        ):
            return self.fit_dense(whitened, lambda_l)
        weights = compute_adaptive_weights(ridge := fit_ridge(whitened, K), K, fitted.beta)
        path = self.fit_lasso_path(
            whitened, Penalties(0.0, lambda_l, weights), self.build_lambda_grid(whitened, weights)
        )
        best, dense_score = find_best_candidate(path), score_dense_mean(whitened, K, ridge)
        if penalty == "auto" and dense_score < best.score - 10 * SELECTION_MARGIN:
            self._dense_settings.add(setting)
        gain = best.score - dense_score + SELECTION_MARGIN  # no random term is at stake here
        if (penalty == "auto" and gain > DENSE_MARGIN) or (may_be_dense and gain > -SELECTION_MARGIN):
            return self.fit_dense(whitened, lambda_l, ridge)
        if inclusive:
            best = min(
                [best, *(each for each in path if each.estimate.support_size <= max_size)],
                key=lambda each: each.penalties.lambda_b,
            )
        penalties = self._with_tau_power(
            best.penalties, whitened, min(best.estimate.support_size + 1, whitened.row_count / 2)
        )
        return Candidate(penalties, whitened.solve_coefficients(penalties, best.estimate.beta), best.score)

    def iterate_support_selection(
        self, current: Candidate, criteria: StoppingCriteria, inclusive: bool = False
    ) -> Candidate:
        """Alternate AECM with a new support, while entries that were hidden in the noise keep appearing."""
        for _ in range(MAX_ALTERNATIONS):
            estimate = self.refit(current.penalties, current.estimate, criteria)
            current = self.select_entries(estimate, current.penalties.lambda_l, inclusive)
            if current.estimate.tau > MIN_TAU_RATIO * estimate.tau:
                break
        return current

    def refit_variances(
        self, current: Candidate, inclusive: bool = True, tol: float = COARSE_DEVIANCE_TOLERANCE
    ) -> Candidate:
        """Fit the parameters that AECM holds, if there are any, and select the entries again.

        They are fitted beside a strict support, since an inclusive one could absorb all that the levels share.
        """
        if not current.estimate.has_variance_parameters:
            return current
        lambda_l = current.penalties.lambda_l
        return self.select_entries(
            self.optimize_variances(self.select_entries(current.estimate, lambda_l), tol), lambda_l, inclusive
        )

    def fit_without_slopes(self, start: Estimate | None = None, has_new_levels: bool = True) -> Candidate:
        """Return a first fit. Slopes would be invisible until a large random intercept is accounted for."""
        first = self.select_entries(start or Estimate.from_problem(self.problem), 0.0, inclusive=True)
        if INTERCEPT in first.estimate.parameters or first.estimate.model.is_reweighted:
            first = self.iterate_support_selection(first, COARSE, inclusive=True)
        if not first.estimate.has_variance_parameters:
            return first
        if not self.is_penalized:
            return self.select_entries(self.optimize_variances(first), 0.0)
        starts = [first]
        if has_new_levels and set(first.estimate.model.factor_names) - {ROW}:
            # Where X is constant within levels, either B or the levels could explain them.
            without_entries = first.estimate._replace(beta=first.estimate.beta * (1 - self.problem.entry_mask))
            starts.append(Candidate(first.penalties._replace(ridge=0.0, structure=None), without_entries))
        ends = [
            self.refit_variances(each._replace(estimate=self.optimize_variances(each)), inclusive=False)
            for each in starts
        ]
        return self.select_entries(find_best_candidate(ends).estimate, 0.0, inclusive=True)
