"""Reversible jumps (Green 1995) that add a weakest component to a factor, or drop its weakest.

A trajectory changes a rank only by passing through a gate, where the curvature can be very high for long groups. A jump
needs no gradient, and leaves the other components as they are.
"""

from typing import NamedTuple

import jax.numpy as jnp

from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.model.distributions import compute_log_sphere_area
from bayes_mmtr.model.terms.kronecker.prior import (
    compute_column_gates,
    compute_gated_log_density,
    compute_rank_gate,
    compute_rank_position,
)
from bayes_mmtr.montecarlo.stream import RandomStream

BIRTH_POWER = 1.5  # a new singular value is the smallest of the others times a uniform variate to this power


class JumpVariates(NamedTuple):
    direction: Array  # (…, Q) normal
    rotation: Array  # (…, S, S) normal
    uniform: Array  # (…, 3)

    @classmethod
    def from_stream(cls, stream: RandomStream, count: int, row_count: int, column_count: int) -> JumpVariates:
        direction, rotation = (
            stream.draw_normal(count, row_count),
            stream.draw_normal(count, column_count, column_count),
        )
        return cls(direction, rotation, stream.draw_uniform(count, 3))


def _build_rotation(normal: Array, mask: Array) -> Array:
    """Return a uniformly distributed rotation of the columns in `mask` (S,)."""
    orthogonal, upper = jnp.linalg.qr(jnp.where(mask[:, None] & mask, normal, jnp.eye(len(mask))))
    return orthogonal * jnp.sign(jnp.diag(upper))


def propose_jump(w: Array, gate: Array, probabilities: Array, variates: JumpVariates) -> tuple[Array, Array, Array]:
    """Return a new w and gate, and their log acceptance ratio before the likelihood. Resample the scale next."""
    (row_count, column_count), probabilities, index = w.shape, jnp.asarray(probabilities), jnp.arange(w.shape[1])
    position, is_birth = compute_rank_position(gate, probabilities), variates.uniform[0] < 0.5
    rank = jnp.ceil(position).astype(int)
    new_rank = jnp.clip(jnp.where(is_birth, rank + 1, rank - 1), 1, column_count)
    lower = jnp.minimum(rank, new_rank)
    vectors, values, _ = jnp.linalg.svd(w * compute_column_gates(position, column_count), full_matrices=False)
    fraction = jnp.where(is_birth, variates.uniform[1] ** BIRTH_POWER, values[lower] / values[lower - 1])
    kept, weakest = vectors * (index < lower), fraction * values[lower - 1]
    direction = variates.direction - kept @ (variates.direction @ kept)
    L = kept * values + jnp.outer(direction / jnp.linalg.norm(direction), weakest * is_birth * (index == lower))

    unclipped = new_rank - 1 + variates.uniform[2]
    new_position, is_open = jnp.maximum(unclipped, 1.0), index < new_rank
    gates = jnp.where(is_open, compute_column_gates(new_position, column_count), 1.0)
    new_w = L @ _build_rotation(variates.rotation, is_open) / gates

    # This is the volume that a birth adds, in singular values and vectors, over the density of its proposal.
    volume = (row_count - lower - 1) * jnp.log(weakest) - jnp.log(2.0)
    volume += compute_log_sphere_area(row_count - lower) + compute_log_sphere_area(lower + 1)
    volume += jnp.where(index < lower, jnp.log(values - weakest**2 / values), 0.0).sum()
    volume += jnp.log(BIRTH_POWER * values[lower - 1]) + (1 - 1 / BIRTH_POWER) * jnp.log(fraction)
    log_ratio = compute_gated_log_density(new_w, new_position, probabilities) - compute_gated_log_density(
        w, position, probabilities
    )
    is_possible = (new_rank != rank) & (probabilities[new_rank - 1] > 0)
    log_ratio = jnp.where(is_possible, log_ratio + jnp.where(is_birth, volume, -volume), -jnp.inf)
    return (
        jnp.where(is_possible, new_w, w),
        jnp.where(is_possible, compute_rank_gate(unclipped, probabilities), gate),
        log_ratio,
    )
