"""Directions in which the likelihood is constant: the overall scale of each w_k, its closed columns, and its rotations.

A Hamiltonian trajectory would spend most of its steps on them, so exact moves that need no likelihood resample them.
"""

import jax
import jax.numpy as jnp

from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.model.distributions import compute_column_norms
from bayes_mmtr.model.terms.kronecker.prior import (
    GATE_POWER,
    apply_gate,
    compute_column_gates,
    compute_gated_log_density,
    compute_rank_gate,
    compute_rank_position,
    get_column_prior,
)
from bayes_mmtr.montecarlo.stream import RandomStream, VariateCounts

LOG_SCALE_SD = 0.15  # of log ‖gated w‖ while sampling
LENGTH_NOISE_SD = 0.25  # of the noisy reading that sets a gate's step size
CANDIDATE_COUNT = 16


def compute_scale_log_ratio(w: Array, gate: Array, probabilities: Array) -> Array:
    """Return the log density ratio that holds ‖gated w‖ near 1, and leaves the distribution of all else unchanged.

    The factor is scaled to unit norm, so under the prior its posterior is a cone, whose tip a trajectory cannot enter.
    """
    prior, log_scale = get_column_prior(*w.shape), jnp.log((apply_gate(w, gate, probabilities) ** 2).sum()) / 2
    return prior.compute_direction_log_density(w, w.shape[1]) - prior.log_prob(w) - (log_scale / LOG_SCALE_SD) ** 2 / 2


def compute_log_length(w: Array) -> Array:
    """Return a smooth log of the longest column's length. The longer it is, the more a change in the gate matters."""
    return jnp.log((((w**2).sum(axis=0)) ** 2).sum()) / 4


def count_rotation_variates(row_count: int, column_count: int) -> VariateCounts:
    return VariateCounts(2 * CANDIDATE_COUNT + 1, (2 * row_count + CANDIDATE_COUNT + 2) * column_count + 2)


def resample_rotation_and_scale(
    w: Array, gate: Array, probabilities: Array, has_slopes: Array, stream: RandomStream
) -> tuple[Array, Array, Array]:
    """Return a new w and gate with the same Σ_k and rank, or a prior draw without slopes, and whether they rotated.

    It picks by prior density among the current point and candidates whose open columns are reflected and whose last
    gate is redrawn. Reaching the candidates through a common midpoint makes that exact (Tjelmeland 2004).
    """
    (row_count, column_count), position = w.shape, compute_rank_position(gate, probabilities)
    rank, L = jnp.ceil(position), w * compute_column_gates(position, column_count)
    is_open, is_last = jnp.arange(column_count) < rank, jnp.arange(column_count) == rank - 1
    log_scale, coin = stream.draw_normal(2)
    prior_draw = get_column_prior(*w.shape).transform_variates(stream.draw_normal(2 * row_count + 1, column_count))

    # Half the time the last column is held: if it is faint, a reflection that mixes it in would be rejected.
    normals = stream.draw_normal(CANDIDATE_COUNT + 1, column_count) * (is_open & ~(is_last & (coin > 0)))
    normals /= jnp.sqrt(jnp.maximum((normals**2).sum(axis=1, keepdims=True), 1e-300))
    midpoint = L - 2 * jnp.outer(L @ normals[0], normals[0])
    candidates = jnp.concatenate([L[None], midpoint - 2 * (normals[1:] @ midpoint.T)[:, :, None] * normals[1:, None]])
    openings = jnp.append(position - rank + 1, uniform := stream.draw_uniform(CANDIDATE_COUNT))
    positions = jnp.maximum(rank - 1 + openings, 1.0)
    candidates /= jnp.where(is_last, (positions - rank + 1)[:, None] ** GATE_POWER, 1.0)[:, None]
    densities = jax.vmap(compute_gated_log_density, (0, 0, None))(candidates, positions, probabilities)
    chosen = jnp.argmax(stream.draw_gumbel(CANDIDATE_COUNT + 1) + densities)

    totals = (compute_column_norms(prior_draw) * is_open).sum(), compute_column_norms(candidates[chosen]).sum()
    w = jnp.where(has_slopes & is_open, candidates[chosen] * totals[0] / totals[1], prior_draw)
    gate = compute_rank_gate(jnp.where(rank > 1, positions[chosen], uniform[0]), probabilities)
    gate = jnp.where(has_slopes, gate, compute_rank_gate(uniform[0], jnp.ones(1)))
    return w * jnp.exp(LOG_SCALE_SD * log_scale) / jnp.linalg.norm(apply_gate(w, gate, probabilities)), gate, chosen > 0
