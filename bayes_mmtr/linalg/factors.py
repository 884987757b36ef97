"""Relative covariance factors: a term's effects are τ F c for standard normal c, and its loadings are U = D F.

D (rows, q) is the term's design, which the factor's `columns` name. A factor of several draws has a leading axis.
"""

from dataclasses import dataclass, field, replace
from functools import partial, reduce
from math import prod

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from bayes_mmtr.linalg.backend import Array, get_namespace, multiply_leading_axes

type Columns = tuple[str, ...]
type Factor = KroneckerFactor | DiagonalFactor
type RelativeCovariance = dict[str, Factor]  # by the term's name

INTERCEPT_COLUMNS: Columns = ("intercept",)  # a column of ones
MATRIX_COLUMNS: Columns = ("X",)  # the entries of Z
MAX_DENSE_ENTRIES = 150  # rows of a Kronecker product up to which forming it is faster than a product per axis

multiply_exactly = partial(jnp.dot, precision="highest")  # a GPU's default for float32 keeps only three digits


@jax.custom_jvp
def _multiply_tall(tall: Array, narrow: Array) -> jax.Array:
    """Return `tall @ narrow`. Its gradient in `narrow` runs along the rows of `tall`, which is faster for images."""
    return multiply_exactly(tall, narrow)


@partial(_multiply_tall.defjvp, symbolic_zeros=True)
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[jax.Array, jax.Array]:
    (tall, narrow), (tall_tangent, narrow_tangent), terms = primals, tangents, []
    if not isinstance(tall_tangent, SymbolicZero):
        terms.append(multiply_exactly(tall_tangent, narrow))
    if not isinstance(narrow_tangent, SymbolicZero):
        barrier = jax.lax.optimization_barrier  # XLA would otherwise cancel the transposes
        terms.append(barrier(jnp.inner(barrier(narrow_tangent.T), tall, precision="highest")).T)
    return multiply_exactly(tall, narrow), reduce(jnp.add, terms)


def project_axes(design: Array, matrices: tuple[Array, ...], skipped_axis: int | None = None) -> Array:
    """Return Z ×_1 L_1ᵀ ⋯ ×_d L_dᵀ (…, S1, …, Sd), for vec Z (…, Q). The `skipped_axis` keeps its Q_k entries."""
    xp, first_axis = get_namespace(design, *matrices), design.ndim - 1
    array = design.reshape(*design.shape[:-1], *map(len, matrices))
    for axis, L in reversed(list(enumerate(matrices))):
        if axis != skipped_axis:
            swapped = array.swapaxes(first_axis + axis, -1)
            rows = swapped.reshape(-1, len(L))
            product = _multiply_tall(rows, L.astype(rows.dtype)) if xp is jnp else rows @ L
            array = product.reshape(*swapped.shape[:-1], L.shape[1]).swapaxes(first_axis + axis, -1)
    return array


def multiply_axes(vectors: Array, matrices: tuple[Array, ...]) -> Array:
    """Multiply vectorised arrays (D or 1, n, a1⋯ad) by one matrix (D, a_k, b_k) per axis, giving (D, n, b1⋯bd)."""
    count, product = vectors.shape[1], vectors.swapaxes(1, 2)
    for matrix in matrices:  # each step multiplies the leading axis and moves it to the end
        product = product.reshape(len(product), matrix.shape[1], -1).swapaxes(1, 2) @ matrix
    return product.reshape(len(product), count, -1)


def multiply_kronecker(matrices: tuple[Array, ...]) -> Array:
    """Return L1 ⊗ ⋯ ⊗ Ld. It is several times faster than `numpy.kron` for small matrices."""
    return reduce(lambda A, B: (A[:, None, :, None] * B[:, None]).reshape(len(A) * len(B), -1), matrices)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KroneckerFactor:
    """F = L1 ⊗ ⋯ ⊗ Ld. With one matrix it is any dense factor."""

    columns: Columns = field(metadata={"static": True})
    matrices: tuple[Array, ...]  # L_k (…, Q_k, S_k)

    @property
    def rank(self) -> int:
        return prod(L.shape[-1] for L in self.matrices)

    def scale(self, multiplier: Array) -> KroneckerFactor:
        """Return this factor times `multiplier`: a scalar, or one value for each draw."""
        first = multiply_leading_axes(get_namespace(multiplier).asarray(multiplier), self.matrices[0])
        return replace(self, matrices=(first, *self.matrices[1:]))

    def scale_rows(self, weights: tuple[Array, ...]) -> KroneckerFactor:
        """Return the factor for a design that lacks these multipliers (Q_k,) along its axes."""
        if len(weights) != len(self.matrices):
            weights = (multiply_kronecker(tuple(w[:, None] for w in weights))[:, 0],)
        return replace(self, matrices=tuple(L * w[:, None] for L, w in zip(self.matrices, weights, strict=True)))

    def compute_loadings(self, design: Array) -> Array:
        """Return U = D F (…, r), for the design D (…, q) and a single draw."""
        if design.shape[-1] <= MAX_DENSE_ENTRIES:
            loadings = design.reshape(-1, design.shape[-1]) @ multiply_kronecker(self.matrices)
        else:
            loadings = project_axes(design, self.matrices)
        return loadings.reshape(*design.shape[:-1], self.rank)

    def compute_effects(self, latent: Array) -> Array:
        """Return F c (D, n, q), for latent effects c (D, n, r)."""
        return multiply_axes(latent, tuple(L.mT for L in self.matrices))

    def compute_draw_loadings(self, design: Array) -> Array:
        """Return U = D F (D, N, r), for the design (N, q) and several draws."""
        return multiply_axes(design[None], self.matrices)

    def compute_variances(self, design: Array) -> Array:
        """Return the variance over τ² (D, N) that the term adds to rows of a new level, for their design (N, q)."""
        loadings = self.compute_draw_loadings(design)
        return get_namespace(loadings).vecdot(loadings, loadings)

    def orient_variates(self, variates: Array) -> Array:
        """Map standard normal `variates` (n, q) to latent effects (n, r) such that rotating L_k leaves F c alone."""
        xp = get_namespace(*self.matrices)
        polar_factors = tuple(left @ right for left, _, right in (xp.linalg.svd(L, False) for L in self.matrices))
        return project_axes(variates, polar_factors).reshape(len(variates), -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DiagonalFactor:
    """F = diag(scales): independent effects. Its methods are those of `KroneckerFactor`."""

    columns: Columns = field(metadata={"static": True})
    scales: Array  # (…, q), or (…, 1) for one scale that all columns share
    rank: int = field(default=1, metadata={"static": True})  # q

    def scale(self, multiplier: Array) -> DiagonalFactor:
        return replace(self, scales=multiply_leading_axes(get_namespace(multiplier).asarray(multiplier), self.scales))

    def scale_rows(self, weights: tuple[Array, ...]) -> DiagonalFactor:
        return replace(self, scales=self.scales * multiply_kronecker(tuple(w[:, None] for w in weights))[:, 0])

    def compute_loadings(self, design: Array) -> Array:
        return self.scales * design

    def compute_effects(self, latent: Array) -> Array:
        return self.scales[:, None] * latent

    def compute_draw_loadings(self, design: Array) -> Array:
        return self.scales[:, None] * design

    def compute_variances(self, design: Array) -> Array:
        squares = self.scales**2
        return get_namespace(squares).broadcast_to(squares, (len(squares), self.rank)) @ design.T**2

    def orient_variates(self, variates: Array) -> Array:
        return variates
