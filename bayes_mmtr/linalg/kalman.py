"""Deviances with an effect for each row integrated out, in time linear in a group's length. This is JAX only.

Whitened rows are v_j = a_j s_j + √d_j ε_j + U_j c, where s is a standardised AR(1) process. The Kalman filter F maps
the first two terms to independent standard normal values, which leaves Λ = I + (FU)(FU)ᵀ for `GroupFactorization`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bayes_mmtr.linalg.backend import Array, gather_rows, scatter_rows
from bayes_mmtr.linalg.deviance import compute_group_deviances
from bayes_mmtr.linalg.factorization import GroupFactorization
from bayes_mmtr.linalg.layout import PADDING_INDEX, Bucket


class RowProcess(NamedTuple):
    """Each array is (N,)."""

    ranks: Array  # the rows' order in time
    loadings: Array  # a
    correlations: Array  # of s with its previous value; 0 for a group's first row
    variances: Array  # d − 1, of independent effects


def _scan_rows(step: Callable[..., tuple[Array, Array]], *arrays: Array, reverse: bool = False) -> Array:
    """Run `step(carry, *values)` along the rows of `arrays` (n, m, …), from a carry of zeros like the first one's."""
    inputs = [array.swapaxes(0, 1) for array in arrays]
    outputs = jax.lax.scan(lambda carry, values: step(carry, *values), 0 * inputs[0][0], inputs, reverse=reverse)[1]
    return outputs.swapaxes(0, 1)


class KalmanFilter:
    """F, for groups whose `loadings` a, `correlations` and noise `variances` d are (n, m, 1), in order of time."""

    def __init__(self, loadings: Array, correlations: Array, variances: Array) -> None:
        def step(previous: Array, a: Array, phi: Array, d: Array) -> tuple[Array, Array]:
            predicted = phi**2 * previous + 1 - phi**2
            return predicted * d / (a**2 * predicted + d), predicted

        predicted = _scan_rows(step, loadings, correlations, variances)  # the variance of s, given the earlier rows
        self.variances = loadings**2 * predicted + variances  # of the innovations
        self.coefficients = loadings, correlations, loadings * predicted / self.variances

    def apply(self, values: Array) -> Array:
        """Return F values (n, m, c)."""

        def step(mean: Array, value: Array, a: Array, phi: Array, gain: Array) -> tuple[Array, Array]:
            innovation = value - a * phi * mean
            return phi * mean + gain * innovation, innovation

        return _scan_rows(step, values, *self.coefficients) / jnp.sqrt(self.variances)

    def apply_transpose(self, values: Array) -> Array:
        """Return Fᵀ values (n, m, c)."""

        def step(later: Array, value: Array, a: Array, phi: Array, gain: Array) -> tuple[Array, Array]:
            total = value + gain * later
            return phi * (later - a * total), total

        return _scan_rows(step, values / jnp.sqrt(self.variances), *self.coefficients, reverse=True)

    def compute_precisions(self) -> Array:
        """Return the diagonal (n, m, 1) of FᵀF (de Jong 1989)."""

        def step(later: Array, own: Array, a: Array, phi: Array, gain: Array) -> tuple[Array, Array]:
            return phi**2 * (a**2 * own + (1 - a * gain) ** 2 * later), own + gain**2 * later

        return _scan_rows(step, 1 / self.variances, *self.coefficients, reverse=True)


class FilteredSolver(NamedTuple):
    """`MarginalSolver`'s deviances, for independent noise and a `process`. `loadings` are U (n, m, R) by bucket."""

    buckets: tuple[Bucket, ...]
    loadings: list[Array]
    process: RowProcess

    def _iterate_buckets(self, residuals: Array) -> Iterator[tuple[Bucket, KalmanFilter, Array, Array]]:
        """Yield each bucket with its rows in order of time, its filter, FU, and the filtered `residuals` (n, m, 1)."""
        for bucket, U in zip(self.buckets, self.loadings, strict=True):
            ranks = jnp.where(bucket.rows == PADDING_INDEX, PADDING_INDEX, bucket.gather(self.process.ranks))
            order = jnp.argsort(ranks, axis=1)
            rows = jnp.take_along_axis(bucket.rows, order, 1)
            a, phi, variances, values = (gather_rows(each, rows)[..., None] for each in (*self.process[1:], residuals))
            kalman = KalmanFilter(a, phi, 1 + variances)
            filtered = kalman.apply(jnp.concatenate([jnp.take_along_axis(U, order[..., None], 1), values], axis=2))
            yield bucket._replace(rows=rows), kalman, filtered[..., :-1], filtered[..., -1:]

    def compute_group_deviances(self, residuals: Array, group_count: int) -> Array:
        deviances = jnp.zeros(group_count)
        for bucket, kalman, U, values in self._iterate_buckets(residuals):
            of_bucket = compute_group_deviances(U, values) + jnp.log(kalman.variances).sum(axis=(1, 2))
            deviances = scatter_rows(deviances, bucket.members, of_bucket)
        return deviances

    def compute_row_deviances(self, residuals: Array) -> Array:
        """Return those of the whitened rows (N,), each given the group's other rows."""
        deviances = jnp.zeros_like(residuals)
        for bucket, kalman, U, values in self._iterate_buckets(residuals):
            factorization, rank = GroupFactorization(U), U.shape[2]
            columns = kalman.apply_transpose(jnp.concatenate([U, factorization.gain, factorization.solve(values)], 2))
            precisions = kalman.compute_precisions()[..., 0] - jnp.vecdot(columns[..., :rank], columns[..., rank:-1])
            deviances = scatter_rows(deviances, bucket.rows, columns[..., -1] ** 2 / precisions - jnp.log(precisions))
        return deviances
