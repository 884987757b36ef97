"""Preconditioned conjugate gradients that report their residual, which JAX's own do not."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from bayes_mmtr.linalg.backend import Array

MAX_ITERATIONS_PER_UNKNOWN = 10


def solve_conjugate_gradient(
    multiply: Callable[[Array], Array],
    values: Array,
    tolerance: Array,
    precondition: Callable[[Array], Array] = lambda residual: residual,
) -> tuple[Array, Array]:
    """Solve A x = `values` for a positive definite A. `precondition` applies an approximation to A⁻¹.

    Returns x, and the norm of its residual over `tolerance`. A ratio above 1, or NaN, means that the solver failed.
    """

    def is_unfinished(state: tuple[Array, ...]) -> Array:
        return (jnp.linalg.norm(state[1]) > tolerance) & (state[4] < MAX_ITERATIONS_PER_UNKNOWN * len(values))

    def iterate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, direction, squares, count = state
        product = multiply(direction)
        step = squares / (direction @ product)
        residual = residual - step * product
        new_squares = residual @ (preconditioned := precondition(residual))
        return (
            solution + step * direction,
            residual,
            preconditioned + new_squares / squares * direction,
            new_squares,
            count + 1,
        )

    direction = precondition(values)
    start: tuple[Array, ...] = jnp.zeros_like(values), values, direction, values @ direction, 0
    solution, residual, *_ = jax.lax.while_loop(is_unfinished, iterate, start)
    return solution, jnp.linalg.norm(residual) / jnp.maximum(tolerance, 1e-300)
