"""The prior of the Kronecker slopes: their size σ/τ, their ranks, and the gated columns of each factor L_k.

A standard normal gate gives each axis a position ρ, and column s is multiplied by clip(ρ − s, 0, 1)^p. So every draw
has the exact rank ⌈ρ⌉, although all parameters are continuous.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri

from bayes_mmtr.linalg.backend import Array, get_namespace
from bayes_mmtr.model.distributions import GroupLaplace, compute_positive_power

GATE_POWER = 0.75  # p: a lower one separates ranks more sharply, and a higher one moves between them more easily
DEFAULT_SLOPE_SCALE = 2.0  # the median of σ/τ
LOMAX_MEDIAN = 2**0.5 - 1  # at shape 2. Shape 1 leaves so much mass near τ = 0 that short groups diverge
RANK_ZERO_PROBABILITY = 0.25
SLOPE_PRIOR_ODDS = (1 - RANK_ZERO_PROBABILITY) / RANK_ZERO_PROBABILITY  # of any slopes against none
RANK_DECAY = 1 / 3  # the prior odds of each rank against the one below: a faint extra column costs the data little


def compute_size_quantile(tail_probability: Array) -> Array:
    """Return σ/τ over its median, given slopes. Its square has a Lomax distribution of shape 2."""
    return compute_positive_power((tail_probability**-0.5 - 1) / LOMAX_MEDIAN, 0.5)


def compute_size_tail_probability(size: Array) -> Array:
    """Invert `compute_size_quantile`."""
    return (1 + LOMAX_MEDIAN * size**2) ** -2


def compute_log_size_density(size: float) -> float:
    """Return the density of the log of `size`."""
    tail = compute_size_tail_probability(size)
    return 4 * tail * (1 - tail**0.5)


def compute_default_rank_probability(rank: Array) -> Array:
    """Return the default probability of an axis's `rank`, given slopes and no maximum rank."""
    return (1 - RANK_DECAY) * RANK_DECAY ** (rank - 1.0)


def compute_rank_probabilities(rank_prior: Any, max_ranks: tuple[int, ...]) -> tuple[float, tuple[np.ndarray, ...]]:
    """Return the probability of rank 0, and for each axis those of the ranks 1..S_k given slopes."""
    if not any(max_ranks):
        return 1.0, ()
    if rank_prior is None:
        zero, weights = RANK_ZERO_PROBABILITY, compute_default_rank_probability(np.arange(1, max(max_ranks) + 1))
    else:
        given = np.pad(np.asarray(rank_prior, dtype=np.float64), (0, max(max_ranks)))
        zero, weights = given[0] / given.sum(), given[1:]
    if not all(weights[:rank].any() for rank in max_ranks):
        raise ValueError(f"rank_prior gives no probability to the ranks from 1 up to max_rank={max_ranks}.")
    return float(zero), tuple(weights[:rank] / weights[:rank].sum() for rank in max_ranks)


def compute_rank_position(gate: Array, probabilities: Array) -> Array:
    """Return ρ ∈ [1, S] for a standard normal `gate`, such that ⌈ρ⌉ = s with probability `probabilities[s − 1]`.

    The first column is always fully open: a factor is scaled to unit norm, so its gate would cancel.
    """
    below = jnp.cumsum(probabilities) - probabilities
    return jnp.maximum(jnp.clip((ndtr(gate) - below) / jnp.maximum(probabilities, 1e-100), 0, 1).sum(), 1.0)


def compute_rank_gate(position: Array, probabilities: Array) -> Array:
    """Return the gate for a `position` in (0, S]. All those up to 1 give the same ρ."""
    quantile = (probabilities * jnp.clip(position - jnp.arange(len(probabilities)), 0, 1)).sum()
    return ndtri(jnp.clip(quantile, 1e-15, 1 - 1e-15))


def compute_column_gates(position: Array, column_count: int) -> Array:
    """Return clip(ρ − s, 0, 1)^p (S,)."""
    return compute_positive_power(get_namespace(position).minimum(position - np.arange(column_count), 1.0), GATE_POWER)


def apply_gate(w: Array, gate: Array, probabilities: Array) -> Array:
    """Return the gated columns of `w` (Q, S)."""
    return w * compute_column_gates(compute_rank_position(gate, probabilities), w.shape[1])


def get_column_prior(row_count: int, column_count: int) -> GroupLaplace:
    """Return the prior of the ungated columns w."""
    return GroupLaplace(row_count, row_count, column_count)


def compute_gated_log_density(w: Array, position: Array, probabilities: Array) -> Array:
    """Return the log prior density of ρ and the open, gated columns, with their common scale integrated out."""
    rank = jnp.ceil(position)
    log_jacobian = -len(w) * GATE_POWER * jnp.log(position - rank + 1)
    density = get_column_prior(*w.shape).compute_direction_log_density(w, rank)
    return density + jnp.log(jnp.asarray(probabilities)[rank.astype(int) - 1]) + log_jacobian
