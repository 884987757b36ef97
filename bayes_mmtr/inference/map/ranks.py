"""Selecting the ranks of the Kronecker slopes, for one set of other terms.

A zero column is a local mode at every λ_L > 0, so each choice of ranks has a mode of its own, and is fitted under a
light λ_L.
"""

from collections.abc import Hashable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from bayes_mmtr.inference.map.entries import MAX_ALTERNATIONS, EntrySelector
from bayes_mmtr.inference.map.estimate import SLOPES, Candidate, Estimate, find_best_candidate
from bayes_mmtr.inference.map.fitter import COARSE
from bayes_mmtr.inference.map.information import add_columns
from bayes_mmtr.inference.map.score import SELECTION_MARGIN, count_slope_parameters
from bayes_mmtr.inference.map.stepwise import search_stepwise
from bayes_mmtr.model.terms.kronecker import Ranks
from bayes_mmtr.model.terms.kronecker.prior import DEFAULT_SLOPE_SCALE

SIZE_STEP = 0.75  # of the slopes' size, in the search for the likeliest
MIN_TAU_FRACTION = 0.01  # of τ at the start, below which it has collapsed
RANK_DEVIANCE_TOLERANCE = 0.5  # a smaller gain cannot tell one choice of ranks from another
MAX_RIDGE_RATIO = 1.5  # a ridge penalty that would change by this factor has distorted τ


class FitsByRank(NamedTuple):
    """The best fit at each choice of ranks, with scores that can be compared."""

    fits: dict[Ranks, Candidate]
    visited: frozenset[Hashable] = frozenset()  # the ranks that a fit started at; it may end at lower ones

    @property
    def best(self) -> Candidate:
        return find_best_candidate(self.fits.values())

    @property
    def without_slopes(self) -> Candidate:
        return self.fits[min(self.fits)]

    def add(self, ranks: Ranks, fit: Candidate) -> FitsByRank:
        return self._replace(fits=self.fits | {ranks: find_best_candidate([fit, self.fits.get(ranks, fit)])})


class RankSelector(EntrySelector):
    @property
    def light_penalty(self) -> float:
        """The λ_L under which slopes as large as the noise cost about a half in log density."""
        shape = self.problem.z_shape
        return self.is_penalized * self.problem.context.entry_scale ** (1 / len(shape)) / np.sqrt(shape).sum() / 2

    def get_ranks(self, fit: Candidate) -> Ranks:
        return fit.estimate.get_ranks(len(self.problem.z_shape))

    def collect(self, *fits: Candidate) -> FitsByRank:
        collected = FitsByRank({})
        for fit in fits:
            collected = collected.add(self.get_ranks(fit), fit)
        return collected

    def _score_ranks(self, estimate: Estimate, entries: Candidate) -> float:
        """A mode overstates its slopes, so they are scored at their likeliest size."""
        best, row_count = self.score(estimate, entries), self.problem.row_count
        freedom = row_count - min(entries.estimate.support_size, row_count / 2)
        while estimate.slopes:
            whitened = self.whiten(
                estimate.with_parameters({SLOPES: (SIZE_STEP * estimate.slopes[0], *estimate.slopes[1:])})
            )
            tau = np.sqrt(whitened.estimate_variance(whitened.compute_squares(estimate.beta), freedom))
            score = self.score(estimate := whitened.build_estimate(estimate.beta, float(tau)), entries)
            if not score < best - 1:
                return min(best, score)
            best = score
        return best

    def could_interpolate(self, estimate: Estimate) -> bool:
        """Return whether B and the factors could fit exactly all the rows that the groups' own effects leave."""
        data, effect_count = self.problem.data, prod(estimate.get_ranks(1))
        remaining = (np.bincount(data.groups[data.index]) - effect_count).clip(0).sum()
        return bool(0 < remaining < estimate.support_size + count_slope_parameters(estimate.slopes) - 1)

    def _could_fit_untied_rows(self, estimate: Estimate) -> bool:
        """Return whether the slopes of `estimate` could fit a mostly tied, continuous response exactly."""
        if not (estimate.model.family.has_residual_scale and estimate.slopes):
            return False
        return self.problem.ties.allow_exact_slopes(
            prod(estimate.get_ranks(1)), count_slope_parameters(estimate.slopes)
        )

    def fit_at_ranks(self, start: Candidate, entries: Candidate) -> Candidate:
        """Return the mode near `start`, scored on the support of `entries`. A column may vanish on the way."""
        penalties, estimate = start.penalties._replace(lambda_l=self.light_penalty), start.estimate
        if penalties.ridge:
            penalties = self.fit_dense(self.whiten(estimate), self.light_penalty).penalties
        model = estimate.model
        can_imitate_slopes = model.serial or any(
            term.is_group_slopes and term.name != SLOPES for term in model.group_terms
        )
        for _ in range(MAX_ALTERNATIONS):
            estimate = self.refit(penalties, estimate, COARSE)
            has_collapsed = not estimate.tau > MIN_TAU_FRACTION * start.estimate.tau and self.could_interpolate(
                estimate
            )
            if has_collapsed or self._could_fit_untied_rows(estimate):
                return Candidate(penalties, start.estimate, np.inf)  # the likelihood is unbounded there
            if can_imitate_slopes:
                adjusted = self.optimize_variances(
                    Candidate(penalties, estimate), RANK_DEVIANCE_TOLERANCE, hold_levels=True
                )
                estimate = estimate if adjusted is estimate else self.refit(penalties, adjusted, COARSE)
            if not (previous := penalties.ridge):
                break
            penalties = self.fit_dense(self.whiten(estimate), self.light_penalty).penalties
            if 1 / MAX_RIDGE_RATIO < penalties.ridge / previous < MAX_RIDGE_RATIO:
                break
        return Candidate(penalties, estimate, self._score_ranks(estimate, entries))

    def resize_slopes(self, current: Candidate, ranks: Ranks) -> Candidate:
        """Return a start with these `ranks`: the weakest columns dropped, or new ones added along the gradient."""
        estimate = current.estimate
        slopes = estimate.slopes or tuple(np.zeros((size, 0)) for size in self.problem.z_shape)
        slopes = tuple(L[:, :rank] for L, rank in zip(slopes, ranks, strict=True))
        if any(L.shape[1] < rank for L, rank in zip(slopes, ranks, strict=True)):
            first_size = (DEFAULT_SLOPE_SCALE / self.problem.context.entry_scale) ** (1 / len(ranks))
            residuals = self.whiten(estimate).compute_residuals(estimate.beta) / estimate.tau
            slopes = add_columns(self.whiten(estimate).solver, residuals, slopes, ranks, first_size)
        return Candidate(current.penalties, estimate.with_parameters({SLOPES: slopes}))

    def search_ranks(self, fits: FitsByRank, entries: Candidate, by_axis: bool = False) -> FitsByRank:
        """Return `fits` with every neighbour that the Kronecker term lists, scored on the support of `entries`."""
        model = fits.without_slopes.estimate.model
        if (term := model.slopes) is None or not any(max_ranks := self.problem.max_ranks):
            return fits
        descend = len(fits.fits) == 1 and not model.isotropic_design  # isotropic slopes take up all but the strongest

        def list_moves(state: FitsByRank) -> Iterator[tuple[Ranks, tuple[Ranks, Ranks]]]:
            scores = {ranks: np.nan_to_num(fit.score, nan=np.inf, posinf=np.inf) for ranks, fit in state.fits.items()}
            neighbors = term.list_neighbors(scores, max_ranks, SELECTION_MARGIN, descend, by_axis)
            return ((ranks, (start, ranks)) for start, ranks in neighbors if ranks not in state.fits)

        def apply_move(state: FitsByRank, move: tuple[Ranks, Ranks]) -> FitsByRank:
            fit = self.fit_at_ranks(self.resize_slopes(state.fits[move[0]], move[1]), entries)
            return state.add(self.get_ranks(fit), fit)

        return search_stepwise(fits, list_moves, apply_move, visited := set(fits.visited))._replace(
            visited=frozenset(visited)
        )

    def refit_on_support(self, fits: list[Candidate], entries: Candidate) -> FitsByRank:
        starts = [entries._replace(estimate=fit.estimate._replace(beta=entries.estimate.beta)) for fit in fits]
        return self.collect(*(self.fit_at_ranks(start, entries) for start in starts))

    def fit_initial_ranks(self) -> FitsByRank:
        """With no penalties there is only the fit at the maximum ranks."""
        first = self.fit_without_slopes()
        if self.is_penalized:
            return self.search_ranks(self.collect(first._replace(score=self.score(first.estimate, first))), first)
        if any(max_ranks := self.problem.max_ranks):
            first = self.refit_variances(
                self.iterate_support_selection(self.resize_slopes(first, max_ranks), COARSE, inclusive=True)
            )
        return self.collect(first)

    def refine_ranks(self, fits: FitsByRank) -> FitsByRank:
        """Search again on the selected support, axis by axis, under maximum ranks that grow when they are reached.

        Whether there are slopes at all stays as it was found, where no entry that was left out could pass for them.
        """
        baseline, best = fits.without_slopes, fits.best
        if best is baseline:
            return fits
        entries = self.select_entries(best.estimate, self.light_penalty)
        if not np.array_equal(entries.estimate.beta != 0, baseline.estimate.beta != 0):
            fits = self.refit_on_support([best], entries)
            fits = FitsByRank(
                fits.fits
                | {self.get_ranks(baseline): baseline._replace(score=fits.best.score + baseline.score - best.score)}
            )
        while True:
            fits, max_ranks = self.search_ranks(fits, entries, by_axis=True), self.problem.max_ranks
            if (
                grown := self.problem.grow_max_ranks(np.equal(self.get_ranks(fits.best), max_ranks).tolist())
            ) == max_ranks:
                return fits
            self.problem = self.problem.with_max_ranks(grown)
