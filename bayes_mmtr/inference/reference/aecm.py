"""The paper's AECM iteration and stopping rule. It is compiled, since its grid takes some ten thousand iterations.

Shapes never change: a dropped column is a zero column, and stays zero.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayes_mmtr.inference.map.estimate import SLOPES, Estimate, Penalties
from bayes_mmtr.inference.map.expectation import compute_expected_squares
from bayes_mmtr.inference.map.working_model import WorkingLinearModel
from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.linalg.deviance import compute_deviance
from bayes_mmtr.linalg.factorization import factorize_bucket
from bayes_mmtr.linalg.factors import MATRIX_COLUMNS, KroneckerFactor, RelativeCovariance
from bayes_mmtr.linalg.lasso import compute_sum_of_squares, solve_group_lasso, solve_scaled_lasso
from bayes_mmtr.linalg.layout import Blocks, Bucket
from bayes_mmtr.linalg.solver import compute_gram_in_chunks
from bayes_mmtr.runtime.compiling import compile_function

MIN_SINGULAR_VALUE = 1e-6  # the R package drops those up to this
VALUES_PER_CALL = 2_000_000  # of data, times iterations: compiled code cannot be interrupted


class _State(NamedTuple):
    slopes: tuple[Array, ...]
    gram: Array
    beta: Array
    tau: Array
    nll: Array
    iteration_count: Array
    has_stopped: Array


def _to_covariance(slopes: tuple[Array, ...]) -> RelativeCovariance:
    return {SLOPES: KroneckerFactor(MATRIX_COLUMNS, slopes)}


def _count_columns(slopes: tuple[Array, ...]) -> Array:
    return jnp.stack([(L != 0).any(axis=0).sum() for L in slopes])


def _balance_factors(slopes: tuple[Array, ...]) -> tuple[Array, ...]:
    """Drop small singular values, and give every Σ_k the same largest diagonal entry."""
    peaks, balanced = jnp.stack([(L**2).sum(axis=1).max() for L in slopes]), []
    for L, peak, column_count in zip(slopes, peaks, _count_columns(slopes), strict=True):
        unit = L / jnp.sqrt(jnp.where(peak > 0, peak, 1.0))
        vectors, values, _ = jnp.linalg.svd(unit, full_matrices=False)
        signs, kept = jnp.where(vectors.max(axis=0) >= -vectors.min(axis=0), 1.0, -1.0), values > MIN_SINGULAR_VALUE
        reduced = jnp.where(kept.sum() < column_count, vectors * signs * values * kept, unit)
        balanced.append(reduced * peaks.prod() ** (0.5 / len(slopes)))
    return tuple(balanced)


@partial(compile_function, static_argnames="has_unit_scale")
def _iterate(
    blocks: Blocks, thresholds: Array, lambda_l: Array, tol: Array, last: Array, start: _State, has_unit_scale: bool
) -> _State:
    """Take the iterations up to number `last`, or until the fit stops."""
    layout, sizes = blocks.layout, np.array([len(L) for L in start.slopes])

    def take_step(state: _State) -> _State:
        beta, tau = solve_scaled_lasso(state.gram, layout.row_count, thresholds, state.beta, has_unit_scale)
        slopes, weights = state.slopes, lambda_l * sizes**1.5 * _count_columns(state.slopes)
        for axis in range(len(slopes)):

            def compute_quadratic(
                bucket: Bucket, residuals: Array, axis: int = axis, slopes: tuple = slopes
            ) -> tuple[Array, ...]:
                covariance = _to_covariance(slopes)
                return compute_expected_squares(
                    bucket, factorize_bucket(bucket, covariance), covariance, residuals, tau, axis
                )[:2]

            H, g = layout.sum_over_chunks(compute_quadratic, blocks.compute_residuals(beta))
            slopes = (*slopes[:axis], solve_group_lasso(H, g, weights[axis], slopes[axis].T).T, *slopes[axis + 1 :])
        gram, log_determinant = compute_gram_in_chunks(
            layout, _to_covariance(slopes := _balance_factors(slopes)), blocks.rows
        )
        nll = compute_deviance(layout.row_count, tau**2, log_determinant, compute_sum_of_squares(gram, beta)) / 2
        has_stopped = ~_count_columns(slopes).any() | (jnp.abs(nll - state.nll) < tol)
        return _State(slopes, gram, beta, tau, nll, state.iteration_count + 1, has_stopped)

    return jax.lax.while_loop(lambda state: (state.iteration_count < last) & ~state.has_stopped, take_step, start)


def drop_zero_columns(slopes: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    return tuple(L[:, L.any(axis=0)] for L in slopes) if all(L.any() for L in slopes) else ()


def _halve_columns(slopes: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    """Drop half of the columns if so many are zero. A long fit then gains more than another compilation costs."""
    pairs = [(L, -(-L.shape[1] // 2)) for L in slopes]
    if any(L.any(axis=0).sum() > half for L, half in pairs):
        return slopes
    return tuple(L[:, np.argsort(~L.any(axis=0), kind="stable")[:half]] for L, half in pairs)


def fit_reference(
    working: WorkingLinearModel,
    penalties: Penalties,
    start: Estimate,
    slopes: tuple[np.ndarray, ...],
    max_iter: int,
    tol: float,
) -> Estimate:
    """Iterate from `slopes` as the R package does, until the nll changes by less than `tol` or a factor is zero."""
    whitened = working.whiten(start.parameters | {SLOPES: drop_zero_columns(slopes)})
    if not whitened.parameters[SLOPES]:
        return whitened.solve_coefficients(penalties, 0 * start.beta)._replace(iteration_count=1)
    state, blocks = (
        _State(slopes, whitened.gram, 0 * start.beta, 1.0, np.inf, 0, False),
        working.blocks.put_on_devices(),
    )
    thresholds = whitened.row_count * penalties.lambda_b * penalties.weights
    while state.iteration_count < max_iter and not state.has_stopped:
        last = min(max_iter, int(state.iteration_count) + 1 + VALUES_PER_CALL // blocks.rows.size)
        arguments = jax.tree.map(np.asarray, (thresholds, penalties.lambda_l, float(tol), last, state))
        state = jax.tree.map(np.asarray, _iterate(blocks, *arguments, has_unit_scale=whitened.has_unit_scale))
        state = state._replace(slopes=_halve_columns(state.slopes)) if not state.has_stopped else state
    whitened = working.whiten(start.parameters | {SLOPES: drop_zero_columns(state.slopes)})
    # A fit that stopped ends on one more lasso.
    estimate = (
        whitened.solve_coefficients(penalties, state.beta)
        if state.has_stopped
        else whitened.build_estimate(state.beta, float(state.tau))
    )
    return estimate._replace(iteration_count=int(state.iteration_count), converged=bool(state.has_stopped))
