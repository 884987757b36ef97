"""The few array operations that NumPy and JAX spell differently. Each follows the type of its arguments."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy import sparse
from scipy.linalg import lapack

type Array = Any  # a NumPy array, or a JAX array or tracer

MAX_SWEEP_SIZE = 26  # the matrix size up to which XLA's elementwise elimination over a batch is faster than LAPACK


def get_namespace(*arrays: Array) -> ModuleType:
    """Return `jax.numpy` if any of `arrays` belongs to JAX, and otherwise `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def multiply_leading_axes(scales: Array, values: Array) -> Array:
    """Multiply `values` by `scales`, whose shape is the leading part of theirs."""
    return scales.reshape(scales.shape + (1,) * (values.ndim - scales.ndim)) * values


def gather_rows(values: Array, index: Array) -> Array:
    """Return `values[index]`, with zeros where `index` is out of range."""
    if get_namespace(values, index) is jnp:
        return jnp.asarray(values).at[index].get(mode="fill", fill_value=0)
    gathered = values.take(index, axis=0, mode="clip")
    gathered[index >= len(values)] = 0
    return gathered


def scatter_rows(array: Array, index: Array, values: Array) -> Array:
    """Return a copy of `array` with `values` at `index`. Indices that are out of range are skipped."""
    if get_namespace(array, index, values) is jnp:
        return jnp.asarray(array).at[index].set(values, mode="drop")
    array, is_valid = array.copy(), np.less(index, len(array))
    array[np.asarray(index)[is_valid]] = np.asarray(values)[is_valid]
    return array


def sum_by_index(values: Array, index: Array, size: int) -> Array:
    """Return the sums (size,) of `values` by `index`, which has their shape. Indices out of range are skipped."""
    if get_namespace(values, index) is jnp:
        return jnp.zeros(size).at[index].add(values, mode="drop")
    return np.bincount(index.ravel(), np.broadcast_to(values, index.shape).ravel(), size)[:size]


def build_indicators(codes: np.ndarray, size: int | None = None) -> sparse.csc_array:
    """Return the matrix (size, N) that sums rows by their `codes` (N,). By default it ends at the largest code."""
    shape = None if size is None else (size, len(codes))
    return sparse.csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)), shape)


def while_loop[State](
    xp: ModuleType, condition: Callable[[State], Array], body: Callable[[State], State], state: State
) -> State:
    """Apply `body` to `state` while `condition` holds: as a compiled loop if `xp` is JAX's namespace."""
    if xp is jnp:
        return jax.lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def solve_submatrix(matrix: Array, mask: Array, values: Array, jitter: float) -> Array:
    """Solve with the rows and columns of a positive semidefinite `matrix` in `mask`, for `values` (k, c).

    The diagonal is raised by the fraction `jitter`. The solution is zero outside `mask`, and zero altogether if the
    submatrix is indefinite, so a descent method that calls this takes no step.
    """
    if get_namespace(matrix, mask, values) is jnp:
        diagonal = jnp.where(jnp.diag(matrix) > 0, jnp.diag(matrix), 1.0)
        padded = jnp.where(mask[:, None] & mask, matrix, 0) + jnp.diag(jnp.where(mask, jitter, 1.0) * diagonal)
        return jnp.nan_to_num(cho_solve(cho_factor(padded, lower=True), values * mask[:, None]))
    solution, index = np.zeros(values.shape), mask.nonzero()[0]
    if len(index):
        submatrix = matrix.take(index, 0).take(index, 1)
        submatrix.flat[:: len(index) + 1] *= 1 + jitter
        _, solved, failure = lapack.dposv(submatrix.T, values[index], lower=True, overwrite_a=True)
        solution[index] = 0.0 if failure else solved
    return solution


def invert_by_sweeping(matrices: Array) -> tuple[jax.Array, jax.Array]:
    """Return the inverses (k, k, n) and log determinants (n,) of positive definite `matrices` (k, k, n)."""

    def sweep_pivot(swept: Array, j: Array) -> tuple[Array, Array]:
        is_pivot = (jnp.arange(len(swept)) == j)[:, None]
        pivot, row = swept[j, j], jnp.where(is_pivot, -1.0, swept[j])
        return jnp.where(is_pivot[:, None] | is_pivot[None], 0.0, swept) - row[:, None] * (row / pivot), pivot

    swept, pivots = jax.lax.scan(sweep_pivot, matrices, jnp.arange(len(matrices)))
    return -swept, jnp.log(pivots).sum(axis=0)


def invert_positive_definite(matrices: Array) -> tuple[Array, Array]:
    """Return the inverses (n, k, k) and log determinants (n,) of positive definite `matrices` (n, k, k)."""
    size = matrices.shape[-1]
    if get_namespace(matrices) is np:
        if size == 1:
            return 1 / matrices, np.log(matrices[:, 0, 0])
        root: Array = np.linalg.cholesky(matrices)
        half: Array = _invert_lower_triangular(root)
    elif size <= MAX_SWEEP_SIZE:
        inverses, log_determinants = invert_by_sweeping(jnp.moveaxis(matrices, 0, -1))
        return jnp.moveaxis(inverses, -1, 0), log_determinants
    else:
        root = jax.lax.linalg.cholesky(matrices, symmetrize_input=False)
        half = solve_triangular(root, jnp.broadcast_to(jnp.eye(size), root.shape), lower=True)
    return half.mT @ half, 2 * get_namespace(root).log(root.diagonal(axis1=1, axis2=2)).sum(axis=1)


def _invert_lower_triangular(roots: np.ndarray) -> np.ndarray:
    """Forward substitution over a whole batch (n, k, k), which LAPACK would take one matrix at a time."""
    inverses, reciprocals = np.zeros_like(roots), 1 / roots.diagonal(axis1=1, axis2=2)
    scaled = roots * -reciprocals[:, :, None]
    for j in range(roots.shape[-1]):
        inverses[:, j, :j] = np.vecmat(scaled[:, j, :j], inverses[:, :j, :j])
        inverses[:, j, j] = reciprocals[:, j]
    return inverses
