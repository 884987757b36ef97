"""Whitening of observations with unequal precisions and AR(1) residuals. Rows are in order of group and time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from bayes_mmtr.linalg.backend import Array, get_namespace, multiply_leading_axes
from bayes_mmtr.linalg.layout import Blocks, Bucket


def compute_lag_correlations(gaps: Array, rho: Array) -> Array:
    """Return each row's correlation ρ^gap with the row before it. A gap of 0 marks a group's first row.

    For a negative ρ this is the real part of that power, which is ρ^gap at whole gaps.
    """
    xp = get_namespace(gaps, rho)
    sizes = xp.exp(gaps * xp.log(xp.maximum(xp.abs(rho), 1e-300)))  # XLA's power is ten times slower
    return xp.where(gaps > 0, sizes, 0.0) * xp.where(rho < 0, xp.cos(np.pi * gaps), 1.0)


class WhiteningOperator(NamedTuple):
    """The lower bidiagonal matrix T that maps residuals to independent innovations of equal variance."""

    diagonal: Array  # (N,)
    subdiagonal: Array  # (N,) the negated entries, 0 for a group's first row; None for independent rows
    log_determinants: Array  # (N,) what the known weights and the correlations add to each row's deviance

    @classmethod
    def from_precisions(cls, weights: Array, precisions: Array = 1.0, correlations: Array = None) -> WhiteningOperator:
        """Build T for rows of known `weights`, whose innovations have `precisions`. Rows run along the last axis."""
        xp = get_namespace(weights, precisions, correlations)
        if correlations is None:
            return cls(xp.sqrt(weights * precisions), None, -xp.log(weights))
        scale, roots = xp.sqrt(precisions / (1 - correlations**2)), xp.sqrt(weights)
        subdiagonal = scale * correlations * xp.roll(roots, 1, -1)
        return cls(scale * roots, subdiagonal, xp.log((1 - correlations**2) / weights))

    def apply(self, values: Array) -> Array:
        """Return T values. The leading axes of `values` are those of `diagonal`."""
        scaled = multiply_leading_axes(self.diagonal, values)
        if self.subdiagonal is None:
            return scaled
        previous = get_namespace(values).roll(values, 1, self.diagonal.ndim - 1)
        return scaled - multiply_leading_axes(self.subdiagonal, previous)

    @property
    def superdiagonal(self) -> Array:
        """The negated entries (N,) of Tᵀ above its diagonal."""
        return 0.0 if self.subdiagonal is None else get_namespace(self.subdiagonal).roll(self.subdiagonal, -1)

    def apply_transpose(self, values: Array) -> Array:
        """Return Tᵀ values (…, N)."""
        return self.diagonal * values - self.superdiagonal * get_namespace(values).roll(values, -1, -1)

    def compute_precision_bands(self) -> tuple[Array, Array]:
        """Return the diagonal (N,) of the tridiagonal TᵀT, and each row's entry (N,) to the left of it."""
        lower = 0 * self.diagonal if self.subdiagonal is None else -self.diagonal * self.subdiagonal
        return self.diagonal**2 + self.superdiagonal**2, lower

    def solve(self, innovations: Array) -> Array:
        """Return the residuals (…, N) that have these `innovations`. In JAX there are no leading axes."""
        residuals = innovations / self.diagonal
        if self.subdiagonal is None:
            return residuals
        ratios = self.subdiagonal / self.diagonal
        if get_namespace(residuals) is not np:
            return jax.lax.scan(lambda last, row: (row[0] + row[1] * last,) * 2, 0.0, (residuals, ratios))[1]
        for row in np.flatnonzero(np.atleast_2d(ratios).any(axis=0)):
            residuals[..., row] += ratios[..., row] * residuals[..., row - 1]
        return residuals

    def wrap_reader(self, read_rows: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
        """Return a reader of whitened rows by index. The indices of one group must be consecutive."""

        def read_whitened(indices: np.ndarray) -> np.ndarray:
            extended = np.append(indices[0] - 1, indices)
            selected = WhiteningOperator(*(None if values is None else values[extended] for values in self))
            return selected.apply(read_rows(extended))[1:]

        return read_rows if self.subdiagonal is None and (self.diagonal == 1).all() else read_whitened

    def gather(self, bucket: Bucket) -> WhiteningOperator:
        """Return the operator for arrays (n, m, …) of `bucket`."""
        return WhiteningOperator(*(None if values is None else bucket.gather(values) for values in self))

    def whiten_blocks(self, blocks: Blocks) -> Blocks:
        """Return the whitened form of uncompressed `blocks`."""
        buckets = []
        for bucket in blocks.layout.buckets:
            apply = self.gather(bucket).apply
            buckets.append(bucket._replace(designs={key: apply(design) for key, design in bucket.designs.items()}))
        return blocks._replace(rows=self.apply(blocks.rows)).with_buckets(tuple(buckets))
