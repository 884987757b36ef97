"""Random variates for compiled code. NumPy generates them, since each call of JAX's generators is slow to compile."""

from functools import reduce
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayes_mmtr.linalg.backend import Array

GAMMA_ATTEMPTS = 6  # each succeeds at least 95% of the time
POLYA_GAMMA_ATTEMPTS = 14  # each succeeds at least 76% of the time


class VariateCounts(NamedTuple):
    """An upper bound on the variates that one step takes."""

    uniform: int = 0
    normal: int = 0


def sum_variate_counts(*counts: VariateCounts) -> VariateCounts:
    return VariateCounts(sum(count.uniform for count in counts), sum(count.normal for count in counts))


class RandomBuffer(NamedTuple):
    uniform: Array  # (…, count)
    normal: Array  # (…, count)

    @classmethod
    def from_generator(cls, rng: np.random.Generator, counts: VariateCounts, *shape: int) -> RandomBuffer:
        return cls(rng.random((*shape, counts.uniform)), rng.standard_normal((*shape, counts.normal)))


class RandomStream:
    """Returns each variate of one step's buffer once, at trace time. Draw before a loop, never inside it."""

    def __init__(self, buffer: RandomBuffer) -> None:
        self._buffers, self._offsets = buffer._asdict(), dict.fromkeys(buffer._fields, 0)

    def _take(self, kind: str, shape: tuple[int, ...]) -> jax.Array:
        start, end = self._offsets[kind], self._offsets[kind] + prod(shape)
        if end > len(self._buffers[kind]):
            raise ValueError(
                f"A step needs over {end} {kind} variates, but count_variates gave {len(self._buffers[kind])}."
            )
        self._offsets[kind] = end
        return jnp.reshape(self._buffers[kind][start:end], shape)

    def draw_uniform(self, *shape: int) -> jax.Array:
        return self._take("uniform", shape)

    def draw_normal(self, *shape: int) -> jax.Array:
        return self._take("normal", shape)

    def draw_gumbel(self, *shape: int) -> jax.Array:
        return -jnp.log(-jnp.log(self.draw_uniform(*shape)))

    def draw_gamma(self, concentration: Array, count: int) -> jax.Array:
        """Return `count` draws of rate 1, for a `concentration` of at least 1 (Marsaglia and Tsang 2000)."""
        normal, center = self.draw_normal(GAMMA_ATTEMPTS, count), concentration - 1 / 3
        cubes = jnp.maximum(1 + normal / jnp.sqrt(9 * center), 1e-100) ** 3
        log_ratios = normal**2 / 2 + center * (1 - cubes + jnp.log(cubes))
        accepted = jnp.log(self.draw_uniform(GAMMA_ATTEMPTS, count)) < log_ratios
        return center * reduce(
            lambda other, k: jnp.where(accepted[k], cubes[k], other), range(GAMMA_ATTEMPTS), jnp.ones(count)
        )

    def draw_polya_gamma(self, tilts: Array) -> jax.Array:
        """Return a draw from PG(1, tilt) for each of `tilts`, by rejection (Devroye 2009).

        The density has two series, whose first terms bound it: an exponential and an inverse Gaussian.
        """
        half, (uniform, thresholds) = jnp.abs(tilts) / 2, self.draw_uniform(2, POLYA_GAMMA_ATTEMPTS, len(tilts))
        is_steep, mean = half > 0.6, 1 / jnp.maximum(half, 0.6)
        squares = mean * self.draw_normal(POLYA_GAMMA_ATTEMPTS, len(tilts)) ** 2 / 2
        ratio = 1 + squares + jnp.sqrt(squares * (squares + 2))
        inverse_gaussian = mean * jnp.where(uniform * (1 + ratio) < ratio, 1 / ratio, ratio)
        x = jnp.where(is_steep, inverse_gaussian, -2 * jnp.log1p(-uniform) / (jnp.pi**2 / 4 + half**2))
        left, right = 1.5 * jnp.log(2 / jnp.pi / x) - 0.5 / x, -(jnp.pi**2) * x / 8
        decay = jnp.exp(-2 * jnp.maximum(2 / x, jnp.pi**2 * x / 2))
        density = (1 - 3 * decay + 5 * decay**3) * jnp.exp(jnp.minimum(left, right) - jnp.where(is_steep, left, right))
        return jnp.take_along_axis(x, (thresholds < density).argmax(axis=0)[None], axis=0)[0] / 4
