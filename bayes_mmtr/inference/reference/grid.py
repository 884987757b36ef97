"""The paper's start, its EBIC, and its grid of penalties."""

from itertools import product
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed

from bayes_mmtr.inference.map.aecm import compute_column_rates
from bayes_mmtr.inference.map.default_search import DefaultSearch
from bayes_mmtr.inference.map.estimate import (
    SLOPES,
    Candidate,
    Estimate,
    Penalties,
    PenaltyGrids,
    ProgressCallback,
    find_best_candidate,
)
from bayes_mmtr.inference.map.expectation import compute_expected_squares
from bayes_mmtr.inference.map.score import compute_log_binomial
from bayes_mmtr.inference.map.working_model import WorkingLinearModel
from bayes_mmtr.inference.reference.aecm import fit_reference
from bayes_mmtr.preprocessing.problem import Problem
from bayes_mmtr.runtime import float64

LAMBDA_B_GRID = np.geomspace(1e-4, 0.04, 10)
LAMBDA_L_GRID = np.geomspace(1e-4, 1.0, 10)
MIN_TAU2 = 1e-8  # the EBIC is undefined below this


def draw_polar_factor(rng: np.random.Generator, row_count: int, column_count: int) -> np.ndarray:
    """Return the polar factor UVᵀ of a Gaussian matrix."""
    left, _, right = np.linalg.svd(rng.standard_normal((row_count, column_count)), full_matrices=False)
    return left @ right


def compute_ebic(problem: Problem, working: WorkingLinearModel, estimate: Estimate, entry_count: int) -> float:
    """Return the EBIC after one unpenalised step on the selected model, or NaN where it is undefined."""
    whitened, support, beta = working.whiten(estimate.parameters), np.flatnonzero(estimate.beta), 0 * estimate.beta
    beta[support] = np.linalg.lstsq(whitened.gram[np.ix_(support, support)], whitened.gram[support, -1], rcond=None)[0]
    tau2 = whitened.estimate_variance(whitened.gram[-1, -1] - beta @ whitened.gram[:-1, -1], whitened.row_count)
    if min(tau2, estimate.tau**2) < MIN_TAU2:
        return np.nan
    residuals, slopes = whitened.compute_residuals(beta), list(estimate.slopes)
    for axis, L in enumerate(slopes):
        solver = whitened.solver
        pairs = zip(solver.buckets, solver.factorizations, strict=True)
        shares = [
            compute_expected_squares(b, f, solver.covariance, b.gather(residuals), np.sqrt(tau2), axis)
            for b, f in pairs
        ]
        H, g = sum(share.H for share in shares), sum(share.g for share in shares)
        slopes[axis] = (
            np.linalg.lstsq(np.reshape(H, (L.size, L.size)), np.ravel(g), rcond=None)[0].reshape(L.shape[::-1]).T
        )
        whitened = working.whiten(estimate.parameters | {SLOPES: tuple(slopes)})
    other_count = np.dot(problem.z_shape, np.maximum(estimate.get_ranks(len(problem.z_shape)), 1)) + 1
    size = np.count_nonzero(estimate.beta[problem.unpenalized_count :]) + other_count
    nll = whitened.compute_nll(beta, float(np.sqrt(tau2)))
    return float(
        2 * nll + size * np.log(problem.group_count) + 2 * compute_log_binomial(entry_count + other_count, size)
    )


class ReferenceGrid(NamedTuple):
    """The paper's `Strategy`: every pair of penalties, from the same initial factors."""

    slopes: tuple[np.ndarray, ...]
    max_iter: int
    tol: float
    entry_count: int  # P, counting entries that the model leaves out

    @float64
    def _fit_pair(self, problem: Problem, start: Estimate, lambda_b: float, lambda_l: float) -> Candidate:
        working, penalties = (
            WorkingLinearModel.from_estimate(problem, start),
            Penalties(float(lambda_b), float(lambda_l), problem.entry_mask),
        )
        estimate = fit_reference(working, penalties, start, self.slopes, self.max_iter, self.tol)
        return Candidate(penalties, estimate, compute_ebic(problem, working, estimate, self.entry_count))

    def search(
        self, problem: Problem, grids: PenaltyGrids, n_jobs: int | None, on_fit: ProgressCallback
    ) -> tuple[Problem, list[Candidate]]:
        start = Estimate.from_problem(problem)
        if (
            not problem.model.has_constant_rows
        ):  # the paper has no step for weights or ρ, so the default search sets them
            start = find_best_candidate(
                DefaultSearch(self.max_iter, self.tol).search(problem, PenaltyGrids(), n_jobs, on_fit)[1]
            ).estimate
        lambda_b = LAMBDA_B_GRID if grids.lambda_b is None else grids.lambda_b
        first, *others = product(lambda_b, LAMBDA_L_GRID if grids.lambda_l is None else grids.lambda_l)
        candidates = [self._fit_pair(problem, start, *first)]  # alone, so that the code is compiled once
        tasks = (delayed(self._fit_pair)(problem, start, *pair) for pair in others)
        for candidate in (
            Parallel(1 if problem.blocks.is_sharded else n_jobs, prefer="threads", return_as="generator")(tasks)
            if others
            else ()
        ):
            candidates.append(candidate)
            on_fit()
        return problem, candidates

    def finalize(self, problem: Problem, grids: PenaltyGrids, chosen: Candidate) -> Candidate:
        return chosen

    def compute_factor_rates(self, problem: Problem, chosen: Candidate) -> np.ndarray:
        sizes = np.multiply(problem.z_shape, np.maximum(chosen.estimate.get_ranks(len(problem.z_shape)), 1))
        return compute_column_rates(problem.z_shape, chosen.penalties.lambda_l) * sizes / chosen.estimate.tau**2
