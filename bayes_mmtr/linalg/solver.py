"""`MarginalSolver`: everything that estimation, sampling and prediction need of the groups' covariance Λ."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from bayes_mmtr.linalg.backend import Array, gather_rows, get_namespace, scatter_rows
from bayes_mmtr.linalg.compression import Compression
from bayes_mmtr.linalg.deviance import compute_group_deviances
from bayes_mmtr.linalg.factorization import GroupFactorization, compute_loadings, factorize_bucket
from bayes_mmtr.linalg.factors import RelativeCovariance
from bayes_mmtr.linalg.layout import Layout
from bayes_mmtr.linalg.whitening import WhiteningOperator

MIN_ROWS_PER_EFFECT = 3  # from which a Gram matrix is faster to update than to compute afresh


class NoncenteredEffects(NamedTuple):
    """Standard normal values that determine a draw of the groups' effects given their rows (Matheron's rule).

    They act through symmetric roots of the covariances, so rotating a factor does not change the draw.
    """

    effects: Array  # (n, q) a value for each design column of each term
    noise: Array  # (N,)


def _compute_bucket_gram(factorization: GroupFactorization, columns: Array) -> Array:
    """Return Σ_i D_iᵀΛ_i⁻¹D_i (c, c), for a bucket's `columns` D (n, m, c)."""
    columns = factorization.scale_rows(columns)
    return columns.reshape(-1, columns.shape[2]).T @ factorization.solve(columns).reshape(-1, columns.shape[2])


class MarginalSolver:
    """Λ = I + UUᵀ for the rows of `layout`, factorised group by group on first use.

    Args:
        layout: The rows. They are whitened already, unless `whitening` or `compression` is given.
        covariance: The factors of the groups' terms.
        whitening: T, to apply to the loadings.
        compression: The whitened and compressed form of the same rows, on which to factorise.
    """

    def __init__(
        self,
        layout: Layout,
        covariance: RelativeCovariance,
        whitening: WhiteningOperator | None = None,
        compression: Compression | None = None,
    ) -> None:
        self.layout, self.buckets, self.covariance = layout, layout.buckets, covariance
        self.whitening, self.compression = whitening, compression
        self.bases = compression.bases if compression else (None,) * len(layout.buckets)

    @cached_property
    def factorizations(self) -> list[GroupFactorization]:
        """One for each bucket, with a column of U for every latent effect."""
        if self.compression:
            buckets = self.compression.blocks.layout.buckets
            return [GroupFactorization(compute_loadings(bucket, self.covariance)) for bucket in buckets]
        loadings = [compute_loadings(bucket, self.covariance) for bucket in self.buckets]
        if self.whitening:
            loadings = [self.whitening.gather(b).apply(U) for b, U in zip(self.buckets, loadings, strict=True)]
        return list(map(GroupFactorization, loadings))

    @cached_property
    def absorbed_factorizations(self) -> list[GroupFactorization]:
        """The same for whitened rows, with isotropic terms absorbed into the noise where the layout allows it."""
        if not self.buckets[0].squared_norms:
            return self.factorizations
        return [factorize_bucket(bucket, self.covariance) for bucket in self.buckets]

    @property
    def log_determinant(self) -> Array:
        return sum(factorization.log_determinant.sum() for factorization in self.absorbed_factorizations)

    def compute_gram(self, columns: list[Array], pooled_gram: Array, total_gram: Array = None) -> Array:
        """Return DᵀΛ⁻¹D (c, c), for `columns` D (n, m, c) by bucket and the Gram matrix of the pooled rows.

        Given `total_gram` = DᵀD, long groups only subtract what their effects explain.
        """
        pairs = list(zip(self.absorbed_factorizations, columns, strict=True))
        is_long = all(f.U.shape[1] > MIN_ROWS_PER_EFFECT * f.U.shape[2] and f.row_scales is None for f, _ in pairs)
        if total_gram is not None and is_long:
            gram = total_gram
            for factorization, block in pairs:
                scores = factorization.U.mT @ block
                means = factorization.effect_covariance @ scores
                gram = gram - scores.reshape(-1, block.shape[2]).T @ means.reshape(-1, block.shape[2])
        else:
            gram = pooled_gram + sum(_compute_bucket_gram(*pair) for pair in pairs)
        return (gram + gram.T) / 2

    def _compute_bucket_means(self, values: Array, latent: Array = None) -> list[Array]:
        """Return μ (n, R, 1) by bucket for `values` (N,), under a prior whose mean is `latent` (groups, R), or 0."""
        means = []
        for bucket, basis, factorization in zip(self.buckets, self.bases, self.factorizations, strict=True):
            block = bucket.gather(values)[..., None]
            block = block if basis is None else basis.mT @ block
            if latent is None:
                means.append(factorization.compute_effect_means(block))
            else:
                means.append(factorization.condition_effects(block, gather_rows(latent, bucket.members)[..., None]))
        return means

    def _multiply_loadings(self, latents: list[Array]) -> Array:
        """Return Uc (N,), for latent effects c (n, R, 1) by bucket."""
        values = np.zeros(self.layout.shape.response_size)
        for bucket, basis, factorization, latent in zip(
            self.buckets, self.bases, self.factorizations, latents, strict=True
        ):
            block = factorization.U @ latent
            values = scatter_rows(values, bucket.rows, (block if basis is None else basis @ block)[..., 0])
        return values

    def solve(self, values: Array) -> Array:
        """Return Λ⁻¹ values (N,)."""
        return values - self._multiply_loadings(self._compute_bucket_means(values))

    def compute_effect_means(self, residuals: Array, group_count: int, latent: Array = None) -> Array:
        """Return the conditional means μ (groups, R), given `residuals` (N,) and any prior means `latent`."""
        means = np.zeros((group_count, self.factorizations[0].U.shape[2]))
        for bucket, mean in zip(self.buckets, self._compute_bucket_means(residuals, latent), strict=True):
            means = scatter_rows(means, bucket.members, mean[..., 0])
        return means

    def draw_effects(self, residuals: Array, prior_latent: Array, noise: Array) -> Array:
        """Return a conditional draw of the latent effects (groups, R), from a prior draw of them and of the `noise`."""
        return self.compute_effect_means(residuals - noise, len(prior_latent), prior_latent)

    def draw_residuals(self, draw_normal: Callable[..., Array]) -> Array:
        """Return a draw (N,) from N(0, Λ), given a source of standard normal arrays."""
        latents = [draw_normal(len(each.U), each.U.shape[2], 1) for each in self.factorizations]
        return draw_normal(self.layout.shape.response_size) + self._multiply_loadings(latents)

    def orient_variates(self, noncentered: NoncenteredEffects) -> Array:
        """Return the prior draw of the latent effects (groups, R) that `noncentered` determines."""
        blocks, end = [], 0
        for _, factor in sorted(self.covariance.items()):
            width = self.buckets[0].designs[factor.columns].shape[2]
            blocks.append(factor.orient_variates(noncentered.effects[:, end : (end := end + width)]))
        return get_namespace(*blocks).concatenate(blocks, axis=1) if blocks else noncentered.effects

    def multiply_effects(self, latent: Array) -> Array:
        """Return Uc (N,), for the `latent` effects c (groups, R)."""
        return self._multiply_loadings([gather_rows(latent, bucket.members)[..., None] for bucket in self.buckets])

    def match_effects(self, noncentered: NoncenteredEffects, residuals: Array, latent: Array) -> NoncenteredEffects:
        """Return the values nearest to `noncentered` that determine the `latent` effects, given these `residuals`."""
        change = latent - self.draw_effects(residuals, self.orient_variates(noncentered), noncentered.noise)
        transpose = jax.linear_transpose(
            lambda effects: self.orient_variates(noncentered._replace(effects=effects)), noncentered.effects
        )
        return NoncenteredEffects(
            noncentered.effects + transpose(change)[0], noncentered.noise - self.multiply_effects(change)
        )

    def compute_prior_residuals(self, noncentered: NoncenteredEffects) -> Array:
        """Return the draw (N,) from N(0, Λ) that `noncentered` determines."""
        return noncentered.noise + self.multiply_effects(self.orient_variates(noncentered))

    def compute_noise(self, residuals: Array, noncentered: NoncenteredEffects) -> Array:
        """Return what the conditional draw of the effects leaves of `residuals` (N,). Both are over τ."""
        latent = self.orient_variates(noncentered)
        means = self._compute_bucket_means(residuals - noncentered.noise, latent)
        return residuals - self._multiply_loadings(means)

    def list_loadings(self, extra_columns: Array) -> list[Array]:
        """Return U for each bucket's uncompressed rows, followed by any `extra_columns` (N, T)."""
        loadings = [
            f.U if basis is None else basis @ f.U for basis, f in zip(self.bases, self.factorizations, strict=True)
        ]
        if extra_columns is None:
            return loadings
        pairs = zip(self.buckets, loadings, strict=True)
        return [get_namespace(U).concatenate([U, bucket.gather(extra_columns)], axis=2) for bucket, U in pairs]

    def compute_group_deviances(self, residuals: Array, group_count: int, extra_columns: Array = None) -> Array:
        """Return log det Λ_i + e_iᵀΛ_i⁻¹e_i (groups,), for whitened `residuals` e (N,) over τ."""
        deviances = np.zeros(group_count)
        for bucket, U in zip(self.buckets, self.list_loadings(extra_columns), strict=True):
            deviances = scatter_rows(
                deviances, bucket.members, compute_group_deviances(U, bucket.gather(residuals)[..., None])
            )
        return deviances

    def compute_row_deviances(self, residuals: Array, extra_columns: Array = None) -> Array:
        """Return −2 log p(e_ij | the group's other rows) (N,), less log 2πτ², for whitened `residuals` over τ.

        That distribution is normal, and its precision is a diagonal entry of TᵀΛ⁻¹T.
        """
        xp, whitening = get_namespace(residuals), self.whitening
        assert whitening is not None
        solved = diagonal = superdiagonal = xp.zeros_like(residuals)  # the last two are those of Λ⁻¹
        for bucket, U in zip(self.buckets, self.list_loadings(extra_columns), strict=True):
            factorization = GroupFactorization(U)
            solved = scatter_rows(solved, bucket.rows, factorization.solve(bucket.gather(residuals)[..., None])[..., 0])
            diagonal = scatter_rows(diagonal, bucket.rows, 1 - (factorization.gain * U).sum(axis=2))
            superdiagonal = scatter_rows(
                superdiagonal, bucket.rows, -(factorization.gain * xp.roll(U, -1, 1)).sum(axis=2)
            )
        own, following = whitening.diagonal, whitening.superdiagonal
        precisions = own * (own * diagonal - 2 * following * superdiagonal) + following**2 * xp.roll(diagonal, -1)
        return whitening.apply_transpose(solved) ** 2 / precisions - xp.log(precisions)


@jax.jit
def compute_gram_in_chunks(layout: Layout, covariance: RelativeCovariance, columns: Array) -> tuple[Array, Array]:
    """Return DᵀΛ⁻¹D (c, c) for `columns` D (rows, c), and log det Λ, as compiled code that fits the cache."""

    def compute_chunk(bucket: Array, block: Array) -> tuple[Array, Array]:
        factorization = factorize_bucket(bucket, covariance)
        return _compute_bucket_gram(factorization, block), factorization.log_determinant.sum()

    pooled, (gram, log_determinant) = columns[layout.pooled], layout.sum_over_chunks(compute_chunk, columns)
    return pooled.T @ pooled + (gram + gram.T) / 2, log_determinant
