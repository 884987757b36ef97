"""The factorisation of Λ_i = I + U_i U_iᵀ for a bucket of groups, on which every solve and likelihood rests.

A group has m rows and R latent effects. If m ≤ R the m×m matrix Λ_i is inverted, and otherwise M_i = (I + U_iᵀU_i)⁻¹.
"""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayes_mmtr.linalg.backend import Array, get_namespace, invert_by_sweeping, invert_positive_definite
from bayes_mmtr.linalg.factors import DiagonalFactor, RelativeCovariance
from bayes_mmtr.linalg.layout import Bucket


class InterleavedMatrices:
    """A batch of small matrices (n, a, b) that is stored as (b, a, n), so that each operation is one long vector.

    XLA runs `GroupFactorization` about twice as fast on these, for groups of up to a dozen rows.
    """

    def __init__(self, data: Array) -> None:
        self.data, self.shape = data, data.shape[::-1]

    @property
    def mT(self) -> InterleavedMatrices:
        return InterleavedMatrices(self.data.swapaxes(0, 1))

    def __matmul__(self, other: InterleavedMatrices) -> InterleavedMatrices:
        products = self.data[:, None] * other.mT.data[:, :, None]
        total = products.sum(axis=0) if len(products) > other.shape[2] else sum(products)  # a short sum fuses unrolled
        return InterleavedMatrices(jax.lax.optimization_barrier(total))  # XLA would recompute it for each use

    def __sub__(self, other: InterleavedMatrices) -> InterleavedMatrices:
        return InterleavedMatrices(self.data - other.data)


def _invert_with_identity(products: Any) -> tuple[Any, Array]:
    """Return the inverses and log determinants of I + `products` (n, k, k)."""
    if isinstance(products, InterleavedMatrices):
        inverses, log_determinants = invert_by_sweeping(products.data + jnp.eye(products.shape[1])[..., None])
        return InterleavedMatrices(inverses), log_determinants
    return invert_positive_definite(products + np.eye(products.shape[1]))


class GroupFactorization:
    """Λ = I + UUᵀ for each group, from its loadings U (n, m, R).

    If the rows have a diagonal noise covariance D other than I, `row_scales` (n, m) is D^(−1/2), and U includes it.
    Values must then pass through `scale_rows` first, and `log_determinant` includes log det D.
    """

    def __init__(self, U: Any, row_scales: Array = None) -> None:
        self.U, self.row_scales, self.is_short = U, row_scales, U.shape[1] <= U.shape[2]
        self.inverse, self.log_determinant = _invert_with_identity(U @ U.mT if self.is_short else U.mT @ U)
        if row_scales is not None:
            self.log_determinant -= 2 * get_namespace(row_scales).log(row_scales).sum(axis=1)

    def scale_rows(self, values: Array) -> Array:
        """Return `values` (n, m, c) times D^(−1/2)."""
        return values if self.row_scales is None else self.row_scales[..., None] * values

    @cached_property
    def gain(self) -> Any:
        """Λ⁻¹U = UM (n, m, R)."""
        return self.inverse @ self.U if self.is_short else self.U @ self.inverse

    @cached_property
    def effect_covariance(self) -> Array:
        """M (n, R, R): the latent effects' conditional covariance over τ²."""
        return np.eye(self.U.shape[2]) - self.U.mT @ self.gain if self.is_short else self.inverse

    def compute_effect_means(self, values: Any) -> Any:
        """Return the latent effects' conditional means μ = UᵀΛ⁻¹ values (n, R, c), for `values` (n, m, c)."""
        return self.U.mT @ (self.inverse @ values) if self.is_short else self.inverse @ (self.U.mT @ values)

    def condition_effects(self, values: Array, prior_latent: Array) -> Array:
        """Return conditional draws (n, R, c) from prior draws, given `values` less a draw of the noise (Matheron)."""
        return prior_latent + self.compute_effect_means(values - self.U @ prior_latent)

    def solve(self, values: Any) -> Any:
        """Return Λ⁻¹ values (n, m, c)."""
        return self.inverse @ values if self.is_short else values - self.U @ self.compute_effect_means(values)


def compute_loadings(bucket: Bucket, covariance: RelativeCovariance) -> Array:
    """Return U (n, m, R), with the terms in the order of their names. With no terms it is a column of zeros."""
    blocks = [factor.compute_loadings(bucket.designs[factor.columns]) for _, factor in sorted(covariance.items())]
    if len(blocks) < 2:
        return blocks[0] if blocks else np.zeros((*bucket.rows.shape, 1))
    return get_namespace(*blocks).concatenate(blocks, axis=2)


def locate_terms(covariance: RelativeCovariance) -> dict[str, slice]:
    """Return each term's columns of U."""
    end = 0
    return {name: slice(end, end := end + factor.rank) for name, factor in sorted(covariance.items())}


def absorb_isotropic_terms(bucket: Bucket, covariance: RelativeCovariance) -> tuple[RelativeCovariance, Array]:
    """Return the terms that need columns in U, and the row scales (n, m) that stand for the others, or None.

    Where DDᵀ is diagonal, a term ψI on the design D only adds ψ² diag(DDᵀ) to the rows' noise variances.
    """
    remaining, variances = dict(covariance), None
    for name, factor in covariance.items():
        is_isotropic = isinstance(factor, DiagonalFactor) and factor.scales.size == 1
        if is_isotropic and factor.columns in (norms := bucket.squared_norms or {}):
            scales: Array = remaining.pop(name).scales  # type: ignore[union-attr]
            variances = (1 if variances is None else variances) + scales**2 * norms[factor.columns]
    return remaining, None if variances is None else 1 / get_namespace(variances).sqrt(variances)


def factorize_bucket(bucket: Bucket, covariance: RelativeCovariance) -> GroupFactorization:
    """Return the factorisation with isotropic terms absorbed into the noise where `bucket` allows it."""
    remaining, row_scales = absorb_isotropic_terms(bucket, covariance)
    U = compute_loadings(bucket, remaining)
    return GroupFactorization(U if row_scales is None else row_scales[..., None] * U, row_scales)
