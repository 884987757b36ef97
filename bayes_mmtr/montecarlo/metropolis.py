"""General Markov steps for parameters that are cheap to update on their own. None needs tuning."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.montecarlo.stream import RandomStream

MAX_SLICE_SHRINKS = 30


def select_state[State](accepted: Array, proposed: State, current: State) -> State:
    return jax.tree.map(lambda *pair: jnp.where(accepted, *pair), proposed, current)


def compute_acceptance_probability(log_ratio: Array) -> Array:
    return jnp.exp(jnp.minimum(jnp.nan_to_num(log_ratio, nan=-jnp.inf), 0))


def sample_random_walk(
    log_density: Callable[[Array], Array],
    start: Array,
    min_step: Array,
    max_step: Array,
    step_count: int,
    stream: RandomStream,
) -> tuple[jax.Array, jax.Array]:
    """Return the end of a random-walk Metropolis chain and its acceptance rate. Step sizes are log-uniform.

    If `log_density` gives a value for each element, the elements move independently. It takes 3 (`step_count` + 1)
    uniform variates for each element.
    """
    signs, sizes, thresholds = stream.draw_uniform(3, step_count + 1, *jnp.shape(start))
    steps = (2 * signs - 1) * max_step * (min_step / max_step) ** sizes

    def take_step(state: tuple[Array, Array], variates: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        (value, density), (step, threshold) = state, variates
        proposed = log_density(value + step)
        accepted = jnp.log(threshold if proposed.ndim else threshold.ravel()[0]) < proposed - density
        return (jnp.where(accepted, value + step, value), jnp.where(accepted, proposed, density)), accepted.mean(
            dtype=float
        )

    # A first step of size zero evaluates the density at the start, so that it is compiled only once.
    lowest = jnp.full_like(jax.eval_shape(log_density, start), -jnp.inf)
    (end, _), rates = jax.lax.scan(take_step, (start, lowest), (steps.at[0].set(0), thresholds))
    return end, rates[1:].mean()


def sample_elliptical_slice(
    log_ratio: Callable[[Array], Array], current: Array, fresh: Array, stream: RandomStream
) -> tuple[jax.Array, jax.Array]:
    """Take one step of elliptical slice sampling (Murray, Adams and MacKay 2010), and return whether it moved.

    The target is a centred normal distribution, from which `fresh` is a draw, times exp(`log_ratio`).
    """
    uniform = stream.draw_uniform(MAX_SLICE_SHRINKS + 2)
    threshold, first = log_ratio(current) + jnp.log(uniform[-1]), 2 * jnp.pi * uniform[-2]

    def evaluate_at(angle: Array) -> Array:
        return current * jnp.cos(angle) + fresh * jnp.sin(angle)

    def is_rejected(state: tuple[Array, ...]) -> Array:
        return ~(log_ratio(evaluate_at(state[0])) > threshold) & (state[3] < MAX_SLICE_SHRINKS)

    def shrink_bracket(state: tuple[Array, ...]) -> tuple[Array, ...]:
        angle, count = state[0], state[3]
        low: Array = jnp.where(angle < 0, angle, state[1])
        high: Array = jnp.where(angle < 0, state[2], angle)
        return low + (high - low) * uniform[count], low, high, count + 1

    start: tuple[Array, ...] = (first, first - 2 * jnp.pi, first, 0)
    angle, _, _, count = jax.lax.while_loop(is_rejected, shrink_bracket, start)
    has_moved = jnp.asarray(count < MAX_SLICE_SHRINKS)
    return jnp.asarray(jnp.where(has_moved, evaluate_at(angle), current)), has_moved * 1.0
