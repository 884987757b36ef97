"""AECM (Hultman and Srivastava 2025): a scaled lasso for β and τ, then an E step and a group lasso for each L_k."""

from math import prod

import numpy as np
from scipy.linalg import block_diag, lapack

from bayes_mmtr.inference.map.acceleration import AndersonAcceleration
from bayes_mmtr.inference.map.estimate import INTERCEPT, SLOPES, Estimate, Penalties, build_covariance
from bayes_mmtr.inference.map.expectation import ExpectedSquares, compute_expected_squares
from bayes_mmtr.inference.map.working_model import WhitenedRegression, WorkingLinearModel
from bayes_mmtr.linalg.lasso import solve_group_lasso
from bayes_mmtr.linalg.solver import MarginalSolver
from bayes_mmtr.model.component import Parameters

MAX_STALLED_ITERATIONS = 25
MIN_WORKING_SET = 128  # columns


def compute_column_rates(shape: tuple[int, ...], lambda_l: float) -> np.ndarray:
    """Return w_k / τ² (d,), the rates of the group Laplace priors on the factors' columns."""
    return lambda_l * np.sqrt(shape)


def compute_column_penalty(slopes: tuple[np.ndarray, ...], lambda_l: float) -> float:
    """Return Σ_k rate_k Σ_s ‖l_s‖, with each factor at the rotation that minimises it."""
    sizes = [lapack.dgesdd(L, compute_uv=False)[1].sum() for L in slopes]
    return float(compute_column_rates(tuple(map(len, slopes)), lambda_l) @ sizes)


def _minimize_penalty(slopes: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    """Return the factors of this covariance that have the least penalty: orthogonal columns, and equal w_k Σ‖l_s‖."""
    rotated, sizes = [], []
    for L in slopes:
        vectors, values, *_ = lapack.dgesdd(L, full_matrices=False)
        # A column's sign is arbitrary. Fixing it keeps the factors from depending on the order of the rows.
        signs = np.where(vectors.max(axis=0) >= -vectors.min(axis=0), 1.0, -1.0)
        rotated.append((vectors * (signs * values))[:, values > 1e-12 * values[0]])
        sizes.append(len(L) ** 0.5 * values.sum())
    return tuple(L * (prod(sizes) ** (1 / len(sizes)) / size) for L, size in zip(rotated, sizes, strict=True))


def update_covariance(whitened: WhitenedRegression, estimate: Estimate, lambda_l: float) -> Parameters:
    """Take one cycle for each axis, in which θ moves too. If one factor vanishes, all do.

    Each cycle folds the latent effects' estimated covariance into L_k and θ (parameter expansion: Liu, Rubin and Wu
    1998). That changes nothing at a mode, but without it EM is slow when groups are long or the noise is small.
    """
    parameters, solver, tau = dict(estimate.parameters), whitened.solver, estimate.tau
    residuals, covariances = whitened.compute_residuals(estimate.beta), whitened.compute_residual_covariances()
    for axis in range(len(estimate.slopes) or 1):
        if axis:
            solver = MarginalSolver(solver.layout, build_covariance(estimate.model.group_terms, parameters))
        shares = [
            compute_expected_squares(
                bucket,
                factorization,
                solver.covariance,
                bucket.gather(residuals),
                tau,
                axis,
                covariances and covariances[k],
            )
            for k, (bucket, factorization) in enumerate(
                zip(solver.buckets, solver.absorbed_factorizations, strict=True)
            )
        ]
        squares, columns = ExpectedSquares(*map(sum, zip(*shares, strict=True))), np.zeros(())
        if slopes := parameters[SLOPES]:
            rate = compute_column_rates((len(slopes[axis]),), lambda_l)[0]
            columns = solve_group_lasso(
                squares.H, squares.g - parameters.get(INTERCEPT, 0.0) * squares.cross, rate * tau**2, slopes[axis].T
            )
            kept = np.flatnonzero(norms := np.sqrt(np.vecdot(columns, columns)))
            fiber_count = squares.group_count * prod(L.shape[1] for L in slopes) / len(columns)
            root = np.linalg.cholesky(squares.fiber_moment[np.ix_(kept, kept)])
            L = (columns[kept].T / np.sqrt(fiber_count + rate * norms[kept])) @ root
            parameters[SLOPES] = (*slopes[:axis], L, *slopes[axis + 1 :]) if len(kept) else ()
        if INTERCEPT in parameters:
            theta = (squares.theta_score - np.sum(squares.cross * columns)) / squares.theta_curvature
            parameters[INTERCEPT] = abs(theta) * np.sqrt(squares.intercept_moment / squares.group_count)
    return parameters | {SLOPES: _minimize_penalty(parameters[SLOPES])}


def _iterate(
    working: WorkingLinearModel, penalties: Penalties, beta: np.ndarray, start: Parameters, max_iter: int, tol: float
) -> Estimate:
    """Anderson acceleration proposes each next covariance, and is overruled where that raises the objective."""

    def compute_objective(estimate: Estimate, tau: float) -> float:
        """Return the negative log posterior under the penalty priors, with the lasso's rates taken at `tau`."""
        on_b = whitened.row_count * penalties.lambda_b / tau * (penalties.weights @ np.abs(estimate.beta))
        on_b += penalties.compute_ridge_squares(estimate.beta) / (2 * estimate.tau**2)
        on_covariance = compute_column_penalty(estimate.slopes, penalties.lambda_l) - penalties.tau_power * np.log(
            estimate.tau
        )
        return estimate.nll + on_b + on_covariance

    def solve_coefficients(parameters: Parameters, beta: np.ndarray) -> tuple[WhitenedRegression, Estimate]:
        whitened = working.whiten(parameters)
        return whitened, whitened.solve_coefficients(penalties, beta)

    (whitened, fit), acceleration = solve_coefficients(start, beta), AndersonAcceleration()
    smallest, stalled_count = np.inf, 0
    for iteration in range(1, max_iter + 1):
        try:
            with np.errstate(invalid="raise", divide="raise", over="raise"):
                updated = update_covariance(whitened, fit, penalties.lambda_l)
                proposed, movement = acceleration.propose(fit.parameters, updated)
                smallest, stalled_count = (movement, 0) if movement < smallest else (smallest, stalled_count + 1)
                # Where variances differ by many orders of magnitude, rounding keeps the steps from shrinking to `tol`.
                converged = movement < tol or (movement < tol**0.5 and stalled_count >= MAX_STALLED_ITERATIONS)
                if converged or iteration == max_iter:
                    return solve_coefficients(updated, fit.beta)[1]._replace(
                        iteration_count=iteration, converged=converged
                    )
                whitened, candidate = solve_coefficients(proposed, fit.beta)
                if (
                    proposed is not updated
                    and not compute_objective(candidate, fit.tau) <= compute_objective(fit, fit.tau) + 1e-9
                ):
                    acceleration.reset_history()
                    whitened, candidate = solve_coefficients(updated, fit.beta)
        except np.linalg.LinAlgError, FloatingPointError:  # τ has all but vanished, so Λ is singular to rounding
            return fit._replace(iteration_count=iteration, converged=False)
        fit = candidate
    return fit._replace(converged=False)


def fit_aecm(
    working: WorkingLinearModel, penalties: Penalties, beta: np.ndarray, start: Parameters, max_iter: int, tol: float
) -> Estimate:
    """Iterate until one iteration moves the covariance by less than `tol`, relatively.

    With many columns and a sparse B, it iterates on a working set of them, and again if the lasso then selects others.
    """
    count = 0
    while not penalties.ridge and 1.5 * (size := max(MIN_WORKING_SET, int(1.5 * np.count_nonzero(beta)))) < len(beta):
        used = np.sort(np.argsort(np.where(beta != 0, -1.0, penalties.weights), kind="stable")[:size])
        reduced, beta = working.transform_columns(lambda rows, used=used: rows[:, np.append(used, -1)]), beta.copy()  # type: ignore[misc]
        estimate = _iterate(
            reduced, penalties._replace(weights=penalties.weights[used]), beta[used], start, max_iter - count, tol
        )
        beta[used], start, count = estimate.beta, estimate.parameters, count + estimate.iteration_count
        full = working.whiten(start).solve_coefficients(penalties, beta)
        beta, is_complete = full.beta, not np.delete(full.beta, used).any()
        if is_complete or count >= max_iter:
            return full._replace(iteration_count=count, converged=estimate.converged and is_complete)
    estimate = _iterate(working, penalties, beta, start, max_iter - count, tol)
    return estimate._replace(iteration_count=count + estimate.iteration_count)


def fit_along_direction(
    working: WorkingLinearModel, penalties: Penalties, beta: np.ndarray, start: Parameters, max_iter: int, tol: float
) -> Estimate:
    """Approximate `fit_aecm` for a large dense B at a fraction of the cost: until the last step, B is only scaled."""
    is_free = penalties.weights == 0
    basis = block_diag(np.column_stack([np.eye(len(beta))[:, is_free], beta * ~is_free]), 1.0)
    ridge = penalties.compute_ridge_squares(beta)
    reduced = penalties._replace(weights=np.append(penalties.weights[is_free], 1.0), ridge=ridge, structure=None)
    estimate = _iterate(
        working.transform_columns(lambda rows: rows @ basis),
        reduced,
        np.append(beta[is_free], 1.0),
        start,
        max_iter,
        tol,
    )
    return (
        working.whiten(estimate.parameters)
        .solve_coefficients(penalties, beta)
        ._replace(iteration_count=estimate.iteration_count, converged=False)
    )
