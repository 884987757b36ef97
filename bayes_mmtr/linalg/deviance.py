"""The marginal likelihood of residuals r_i ~ N(0, τ² Λ_i), and its gradient for compiled code."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from bayes_mmtr.linalg.backend import Array, get_namespace
from bayes_mmtr.linalg.factorization import (
    GroupFactorization,
    InterleavedMatrices,
    absorb_isotropic_terms,
    compute_loadings,
)
from bayes_mmtr.linalg.factors import (
    MAX_DENSE_ENTRIES,
    DiagonalFactor,
    KroneckerFactor,
    RelativeCovariance,
    multiply_exactly,
    multiply_kronecker,
)
from bayes_mmtr.linalg.layout import Blocks, Bucket, Layout

MAX_INTERLEAVED_ROWS = 12  # per group
MIN_SKIPPED_RANK = 20  # columns of a dense factor, from which skipping zero ones repays its compilation
MAX_DENSE_IMAGE_RANK = 8  # columns of L1 ⊗ ⋯ ⊗ Ld up to which one product with an image is faster than one per axis
MIN_WIDE_DESIGN = 50  # columns, from which the product with the design takes most of a gradient's time
MIN_SINGLE_PRECISION_COLUMNS = 50  # from which float32 gains more than correcting its proposals costs


def compute_deviance(row_count: Array, variance: Array, log_determinant: Array, squares: Array) -> Array:
    """Return −2 log p(r) = N log(2πτ²) + log det Λ + rᵀΛ⁻¹r / τ², given τ² and the `squares` rᵀΛ⁻¹r."""
    return row_count * get_namespace(variance).log(2 * np.pi * variance) + log_determinant + squares / variance


def _evaluate_groups(U: Array, residuals: Array, interleaved: bool) -> tuple[Array, Array, Array]:
    """Return log det Λ + eᵀΛ⁻¹e (n,), and half its gradients in U (n, m, R) and in the `residuals` e (n, m, 1)."""
    wrap: Callable[[Array], Any] = InterleavedMatrices if interleaved else lambda array: array
    factorization = GroupFactorization(wrap(U))
    mean = factorization.compute_effect_means(wrap(residuals))
    remainder = wrap(residuals) - factorization.U @ mean
    # ‖e − Uμ‖² + ‖μ‖² is the quadratic form without its cancellation.
    outputs = remainder.mT @ remainder, mean.mT @ mean, factorization.gain - remainder @ mean.mT, remainder
    first, second, *gradients = (output.data if interleaved else output for output in outputs)
    return factorization.log_determinant + (first + second).ravel(), gradients[0], gradients[1]


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def compute_group_deviances(U: Array, residuals: Array, interleaved: bool = False) -> Array:
    """Return log det Λ_i + e_iᵀΛ_i⁻¹e_i (n,), for U (n, m, R) and e = r / τ (n, m, 1), or their transposes."""
    return _evaluate_groups(U, residuals, interleaved)[0]


@compute_group_deviances.defjvp
def _(interleaved: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    deviances, *gradients = _evaluate_groups(*primals, interleaved)
    axes = (0, 1) if interleaved else (1, 2)
    return deviances, 2 * sum((g * tangent).sum(axis=axes) for g, tangent in zip(gradients, tangents, strict=True))


@jax.custom_vjp
def _multiply_transposed(matrix: Array, design: Array, transposed: Array) -> Array:
    """Return (design @ matrix)ᵀ. With both layouts of the constant design, neither pass needs a transpose."""
    return multiply_exactly(matrix.T.astype(design.dtype), transposed).astype(matrix.dtype)


_multiply_transposed.defvjp(
    lambda matrix, design, transposed: (_multiply_transposed(matrix, design, transposed), design),
    lambda design, cotangent: (
        jax.lax.optimization_barrier(multiply_exactly(cotangent.astype(design.dtype), design)).T.astype(
            cotangent.dtype
        ),
        None,
        None,
    ),
)


def _compute_transposed_loadings(bucket: Bucket, covariance: RelativeCovariance) -> Array:
    """Return Uᵀ (R, m, n), from the bucket's `transposed_designs`."""
    blocks = []
    for factor in covariance.values():
        design, transposed = (array[0] for array in bucket.transposed_designs[factor.columns])
        if isinstance(factor, DiagonalFactor):
            blocks.append(factor.scales[:, None] * transposed)
        else:
            blocks.append(_multiply_transposed(multiply_kronecker(factor.matrices), design, transposed))
    return jnp.concatenate(blocks).reshape(-1, *bucket.rows.shape[::-1])


def _cache_gradient(function: Callable[..., Array]) -> Callable[..., Array]:
    """Make a scalar `function` compute its gradient along with its value, so that a loop stores nothing else."""

    def compute_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        leaves, structure = jax.tree.flatten(primals)
        active = {k: t for k, t in enumerate(jax.tree.leaves(tangents)) if not isinstance(t, SymbolicZero)}

        def evaluate(values: dict[int, Array]) -> Array:
            return function(*jax.tree.unflatten(structure, [values.get(k, leaf) for k, leaf in enumerate(leaves)]))

        value, gradient = jax.value_and_grad(evaluate)({k: leaves[k] for k in active})
        return value, sum((gradient[k] * tangent).sum() for k, tangent in active.items())

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(compute_jvp, symbolic_zeros=True)
    return wrapped


@_cache_gradient
def _compute_bucket_deviance(bucket: Bucket, covariance: RelativeCovariance, residuals: Array) -> Array:
    covariance, row_scales = absorb_isotropic_terms(bucket, covariance)
    interleaved = bucket.transposed_designs is not None and bool(covariance)
    U = (_compute_transposed_loadings if interleaved else compute_loadings)(bucket, covariance)
    scales = jnp.ones_like(residuals) if row_scales is None else row_scales
    residuals, scales = (values[..., None].T if interleaved else values[..., None] for values in (residuals, scales))
    return compute_group_deviances(scales * U, scales * residuals, interleaved).sum() - 2 * jnp.log(scales).sum()


def _compact_columns(factor: KroneckerFactor, ranks: list[Array], width: int) -> KroneckerFactor:
    """Return `width` columns of the dense L1 ⊗ ⋯ ⊗ Ld: first those within each matrix's rank, and then zeros."""
    index, dense = jnp.arange(width), jnp.ones((1, width))
    for L, rank in zip(factor.matrices, ranks, strict=True):
        index, column = jnp.divmod(index, rank)
        dense = (dense[:, None] * (L @ (jnp.arange(L.shape[1])[:, None] == column))).reshape(-1, width)
    return replace(factor, matrices=(dense * (index == 0),))


def _skip_zero_columns(function: Callable[[RelativeCovariance], Array], covariance: RelativeCovariance) -> Array:
    """Return `function(covariance)`, by a narrower branch when the widest factor's trailing columns are zero."""
    name, factor = max(covariance.items(), key=lambda item: item[1].rank * isinstance(item[1], KroneckerFactor))
    if not isinstance(factor, KroneckerFactor) or factor.rank < MIN_SKIPPED_RANK:
        return function(covariance)
    entry_count = np.prod([len(L) for L in factor.matrices])
    ranks = [jnp.maximum((L.any(axis=0) * np.arange(1, L.shape[1] + 1)).max(), 1) for L in factor.matrices]
    widths = [factor.rank // 2, *[2 * factor.rank // 3] * int(entry_count >= MIN_WIDE_DESIGN)]
    widths = [MAX_DENSE_IMAGE_RANK] if entry_count > MAX_DENSE_ENTRIES else widths
    branches = [
        lambda width=width: function(covariance | {name: _compact_columns(factor, ranks, width)}) for width in widths
    ]
    return jax.lax.switch((jnp.stack(ranks).prod() > np.array(widths)).sum(), [*branches, lambda: function(covariance)])


@partial(jax.jit, static_argnames="skip_zero_columns")
def compute_log_likelihood(
    layout: Layout, residuals: Array, tau: Array, covariance: RelativeCovariance, skip_zero_columns: bool = False
) -> jax.Array:
    """Return the log density of `residuals` (rows,), with the groups' effects integrated out."""
    standardized = residuals / tau

    def sum_deviances(covariance: RelativeCovariance) -> Array:
        return layout.sum_over_chunks(lambda bucket, e: _compute_bucket_deviance(bucket, covariance, e), standardized)

    total = (
        _skip_zero_columns(sum_deviances, covariance) if skip_zero_columns and covariance else sum_deviances(covariance)
    )
    return -compute_deviance(layout.row_count, tau**2, total, (residuals[layout.pooled] ** 2).sum()) / 2


def prepare_for_gradients(blocks: Blocks, single_precision: bool) -> Layout:
    """Return the layout of `blocks` in the form that is fastest for many gradients.

    With `single_precision`, wide designs are rounded to float32. The result is then only fit for making proposals.
    """

    def round_design(design: Array) -> Array:
        return (
            design.astype(jnp.float32)
            if single_precision and design.shape[2] >= MIN_SINGLE_PRECISION_COLUMNS
            else design
        )

    def prepare_bucket(bucket: Bucket) -> Bucket:
        designs, m = jax.tree.map(round_design, bucket.designs), bucket.rows.shape[1]
        if m > MAX_INTERLEAVED_ROWS or any(design.shape[2] > MAX_DENSE_ENTRIES for design in designs.values()):
            return bucket._replace(designs=designs)
        transposed = {}
        for columns, design in designs.items():
            chunks = design.reshape(bucket.count_chunks(), -1, *design.shape[1:]).swapaxes(1, 2)
            rows = chunks.reshape(len(chunks), -1, design.shape[2])
            transposed[columns] = rows, rows.mT
        return bucket._replace(transposed_designs=transposed)

    return blocks.layout._replace(buckets=tuple(map(prepare_bucket, blocks.layout.buckets)))
