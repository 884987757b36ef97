"""A Gibbs scan over which entries of B are non-zero, with their values integrated out."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.model.priors.regression import factorize_submatrix


def sample_inclusion(
    augmented: Array, included: Array, log_odds: Array, uniform: Array, reverse: Array
) -> tuple[Array, Array]:
    """Return the new mask of included entries, and each one's conditional probability.

    `augmented` (C + 1, C + 1) holds the posterior precision, bordered by the score. Sweeping it on the included
    entries (Goodnight 1979) gives every entry's Bayes factor at once, so only a change costs anything.
    """
    size = len(included)
    order = jnp.where(reverse, jnp.arange(size)[::-1], jnp.arange(size))
    is_swept = jnp.append(included, False)
    border = jnp.where(is_swept[:, None], jnp.where(is_swept, -jnp.eye(size + 1), augmented), 0)[:-1]
    swept = jnp.where(is_swept[:, None] | is_swept, 0, augmented)
    swept -= border.T @ cho_solve((factorize_submatrix(augmented[:-1, :-1], included), True), border)

    def apply_next_change(state: tuple[Array, ...]) -> tuple[Array, ...]:
        start, swept, included, probabilities = state
        pivots = jnp.abs(jnp.diag(swept)[:-1])
        log_bayes_factors = (jnp.where(included, 1, -1) * jnp.log(pivots) + swept[:-1, -1] ** 2 / pivots) / 2
        conditional = jax.nn.sigmoid(log_odds + log_bayes_factors)
        step = jnp.where((order >= start) & ((uniform < conditional) != included), order, size).min()
        j = jnp.where(reverse & (step < size), size - 1 - step, step)
        is_pivot = jnp.arange(size + 1) == j
        row = jnp.where(is_pivot, -jnp.sign(swept[j, j]), swept[j])
        swept = jnp.where(is_pivot[:, None] | is_pivot, 0, swept) - row[:, None] * (row / swept[j, j])
        return step + 1, swept, included ^ is_pivot[:-1], jnp.where(order >= start, conditional, probabilities)

    state = jax.lax.while_loop(lambda state: state[0] < size, apply_next_change, (0, swept, included, uniform))
    return state[2], state[3]
