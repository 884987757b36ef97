"""Exact elimination of the level effects, by factorising S = Q + ΘDᵀΛ⁻¹DΘ. Shapes vary, so this is NumPy only.

With many groups, S is formed and factorised one connected component at a time. With few groups and many levels, or
with levels that each belong to one group, it is a sparse matrix less one of low rank, which alone is dense.
"""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import cholesky, lapack, solve_triangular

from bayes_mmtr.linalg.backend import invert_positive_definite
from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.linalg.incidence import GroupBatch
from bayes_mmtr.linalg.level_precision import LevelPrecision, scatter_columns
from bayes_mmtr.linalg.solver import MarginalSolver

MAX_DENSE_SIZE = 8000
SCATTER_COST = 150  # of adding one value to S, in multiplications
SPARSE_SOLVE_COST = 500  # of a sparse solve for one level, likewise


def _multiply_transposed(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return leftᵀ right for each group. BLAS is slow where a single row makes that an outer product."""
    return left.mT * right if left.shape[1] == 1 else left.mT @ right


def estimate_elimination_costs(component_sizes: np.ndarray, shared_count: int, effect_count: int) -> tuple[float, ...]:
    """Return about how many multiplications the dense, the Woodbury and the nested factorisation take.

    `shared_count` of the level effects link groups, and the groups have `effect_count` effects.
    """
    level_count = float(component_sizes.sum())
    return (
        float((component_sizes**3.0).sum()),
        level_count * effect_count * (3 * effect_count + SPARSE_SOLVE_COST) + float(effect_count) ** 3,
        level_count * shared_count * (3 * shared_count + SPARSE_SOLVE_COST) if shared_count < level_count else np.inf,
    )


class _DenseFactorization:
    """S as a Cholesky factor for each connected component. `hats` are I − Λ⁻¹ (n, m, m) by bucket."""

    def __init__(self, precision: LevelPrecision, hats: list[np.ndarray]) -> None:
        incidence, scales = precision.incidence, precision.scales
        self.components, matrix = (components := incidence.components), precision.matrix
        entries = components.row_offsets[matrix.row] + components.column_offsets[matrix.col]
        flat = np.bincount(entries, matrix.data, components.ends[-1])
        for batch in incidence.batches:
            design = batch.design * scales[batch.columns][:, None]
            explained = _multiply_transposed(design, hats[batch.bucket][batch.group_index] @ design)
            np.subtract.at(flat, components.locate_entries(batch.columns).ravel(), explained.ravel())
        self.roots = [
            cholesky(block.T, True, overwrite_a=True, check_finite=False) for block in components.split_blocks(flat)
        ]
        self.log_determinant = float(2 * np.log(np.concatenate([root.diagonal() for root in self.roots])).sum())

    def solve(self, values: np.ndarray) -> np.ndarray:
        """Return S⁻¹ values (q, c)."""
        solved = np.empty_like(values)
        for members, root in zip(self.components.members, self.roots, strict=True):
            solved[members] = lapack.dpotrs(root, values[members], lower=True)[0]
        return solved

    @cached_property
    def _inverse(self) -> np.ndarray:
        triangles = [lapack.dpotri(root, lower=True)[0] for root in self.roots]
        return np.concatenate([(triangle + np.tril(triangle, -1).T).ravel() for triangle in triangles])

    def compute_covariances(self, batch: GroupBatch, design: np.ndarray) -> np.ndarray:
        """Return design S⁻¹ designᵀ (g, m, m), for the scaled `design` of `batch`."""
        return design @ self._inverse[self.components.locate_entries(batch.columns)] @ design.mT

    def draw_errors(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return draws (q, count) from N(0, S⁻¹)."""
        draws = rng.standard_normal((len(self.components.row_offsets), count))
        for members, root in zip(self.components.members, self.roots, strict=True):
            draws[members] = lapack.dtrtrs(root, draws[members], lower=True, trans=1)[0]
        return draws


class _WoodburyFactorization:
    """S⁻¹ = A⁻¹ + WT⁻¹Wᵀ, with W = A⁻¹B, B = ΘDᵀU and T = I + UᵀU − BᵀW. Its methods are `_DenseFactorization`'s."""

    def __init__(self, precision: LevelPrecision, loadings: list[np.ndarray]) -> None:
        self.precision, batches, R = precision, precision.incidence.batches, loadings[0].shape[2]
        by_batch = [loadings[batch.bucket][batch.group_index] for batch in batches]
        n = sum(map(len, by_batch))
        B, start = np.zeros((n, len(precision.scales), R)), 0
        for batch, U in zip(batches, by_batch, strict=True):
            index = start + np.arange(len(U))[:, None]
            B[index, batch.columns[:, :0:-1]] = (batch.design.mT @ U)[:, :0:-1]
            B[index, batch.columns[:, :1]] = batch.design[:, None, :, 0] @ U  # last, so that it overwrites the padding
            start += len(U)
        columns = (B.mT * precision.scales).reshape(n * R, -1).T
        inner = np.concatenate([np.eye(R) + U.mT @ U for U in by_batch])
        self.W = precision.solve(columns)
        T = -columns.T @ self.W
        T.reshape(n, R, n, R)[np.arange(n), :, np.arange(n)] += inner
        self.root = cholesky(T, lower=True, check_finite=False)
        self.log_determinant = float(
            precision.log_determinant + 2 * np.log(self.root.diagonal()).sum() - np.linalg.slogdet(inner)[1].sum()
        )

    def _solve_root(self, values: np.ndarray, transpose: int = 0) -> np.ndarray:
        return solve_triangular(self.root, values, transpose, lower=True, check_finite=False)

    def solve(self, values: np.ndarray) -> np.ndarray:
        return self.precision.solve(values) + self.W @ self._solve_root(self._solve_root(self.W.T @ values), 1)

    def compute_covariances(self, batch: GroupBatch, design: np.ndarray) -> np.ndarray:
        products = np.concatenate(
            [local @ self.W[columns] for columns, local in zip(batch.columns, design, strict=True)]
        )
        half = self._solve_root(products.T).T.reshape(*design.shape[:2], len(self.root))
        return self.precision.covariances[id(batch)] + half @ half.mT

    def draw_errors(self, rng: np.random.Generator, count: int) -> np.ndarray:
        of_groups = self.W @ self._solve_root(rng.standard_normal((len(self.root), count)), 1)
        return self.precision.draw_errors(rng, count) + of_groups


class _NestedFactorization:
    """The same where most levels belong to one group. Its methods are `_DenseFactorization`'s.

    Among those levels T is block diagonal, so all groups share W's columns. The levels that link groups come last.
    """

    def __init__(self, precision: LevelPrecision, loadings: list[np.ndarray], hats: list[np.ndarray]) -> None:
        self.precision, incidence = (nested := precision.within_groups), precision.incidence
        by_batch, R = [loadings[batch.bucket][batch.group_index] for batch in incidence.batches], loadings[0].shape[2]
        # With array types for W, owners and roots, mypy takes minutes to resolve the overloads in `self.half`.
        W: Any = nested.solve(nested.stack_transposed(incidence.batches, by_batch))
        owners: Any = np.maximum(incidence.owners, 0)
        self.log_determinant, self.is_nested = nested.log_determinant, incidence.owners[:, None] >= 0
        roots: Any = np.zeros(
            (max(owners.max(), *(incidence.get_groups(batch).max() for batch in incidence.batches)) + 1, R, R)
        )  # of T⁻¹
        for batch, U in zip(incidence.batches, by_batch, strict=True):
            inner, design = np.eye(R) + U.mT @ U, batch.design * nested.scales[batch.columns][:, None]
            inverses, log_determinants = invert_positive_definite(inner - U.mT @ (design @ W[batch.columns]))
            roots[incidence.get_groups(batch)] = np.linalg.cholesky(inverses)
            self.log_determinant += float((log_determinants - np.linalg.slogdet(inner)[1]).sum())
        self.half = np.concatenate([np.vecmat(W[rows], roots[owners[rows]]) for rows in iterate_chunks(len(W), R**2)])
        columns, starts = R * owners[:, None] + np.arange(R), R * np.arange(len(W) + 1)
        self.root = sparse.csr_array((self.half.ravel(), columns.ravel(), starts))  # of what T adds to A⁻¹
        self.shared_root = np.zeros((len(W), 0))  # of what the shared levels add to S⁻¹
        if not self.is_nested.all():
            self._eliminate_shared_levels(precision, hats)

    def _eliminate_shared_levels(self, precision: LevelPrecision, hats: list[np.ndarray]) -> None:
        batches, shared = precision.incidence.batches, np.flatnonzero(~self.is_nested)
        basis = (np.arange(len(self.is_nested))[:, None] == shared) * 1.0
        scaled = precision.scales[:, None] * basis
        explained = [hats[b.bucket][b.group_index] @ (b.design @ scaled[b.columns]) for b in batches]
        columns = precision.matrix @ basis - precision.stack_transposed(batches, explained)  # of S
        basis -= self.solve(columns)
        root = cholesky(columns.T @ basis, lower=True, check_finite=False)
        self.shared_root = solve_triangular(root, basis.T, lower=True, check_finite=False).T
        # The nested precision holds the shared levels' prior, which their Schur complement replaces.
        self.log_determinant += float(
            2 * np.log(root.diagonal()).sum() + precision.prior.log_determinants[shared].sum()
        )

    def solve(self, values: np.ndarray) -> np.ndarray:
        of_nested = self.precision.solve(values * self.is_nested) + self.root @ (self.root.T @ values)
        return of_nested + self.shared_root @ (self.shared_root.T @ values)

    def compute_covariances(self, batch: GroupBatch, design: np.ndarray) -> np.ndarray:
        half = design @ np.concatenate([self.half[batch.columns], self.shared_root[batch.columns]], axis=2)
        return self.precision.covariances[id(batch)] + half @ half.mT

    def draw_errors(self, rng: np.random.Generator, count: int) -> np.ndarray:
        of_roots = (root @ rng.standard_normal((root.shape[1], count)) for root in (self.root, self.shared_root))
        return sum(of_roots, self.precision.draw_errors(rng, count) * self.is_nested)


def _factorize_schur_complement(
    precision: LevelPrecision, loadings: list[np.ndarray], hats: list[np.ndarray]
) -> _DenseFactorization | _WoodburyFactorization | _NestedFactorization:
    """Return the cheapest factorisation of S."""
    if not (shared_count := int(np.sum((incidence := precision.incidence).owners < 0))):
        return _NestedFactorization(precision, loadings, hats)
    sizes = incidence.components.sizes
    effect_count = loadings[0].shape[2] * sum(len(batch.group_index) for batch in incidence.batches)
    dense_cost, woodbury_cost, nested_cost = estimate_elimination_costs(sizes, shared_count, effect_count)
    dense_cost += SCATTER_COST * sum(batch.columns.size * batch.columns.shape[1] for batch in incidence.batches)
    if nested_cost < min(dense_cost, woodbury_cost) and shared_count * sizes.sum() <= MAX_DENSE_SIZE**2:
        return _NestedFactorization(precision, loadings, hats)
    if min(effect_count, sizes.max()) > MAX_DENSE_SIZE:
        raise MemoryError(
            f"{sizes.max():,} levels of clusters, shared matrices, rows or times are linked by groups with "
            f"{effect_count:,} effects, and one of the two must be at most {MAX_DENSE_SIZE:,}. Reduce max_rank or "
            "merge levels. shared_matrix=False leaves the matrices out, though B's intervals may then be too narrow."
        )
    if woodbury_cost < dense_cost:
        return _WoodburyFactorization(precision, loadings)
    return _DenseFactorization(precision, hats)


class SchurComplement:
    """The level effects, integrated out under the groups' covariance in `solver`.

    `columns` (n, m, c) by bucket are those of the regression, and `products` (q, c) is Dᵀ times them.
    """

    def __init__(
        self, precision: LevelPrecision, solver: MarginalSolver, columns: list[np.ndarray], products: np.ndarray
    ) -> None:
        self.incidence, self.scales = (incidence := precision.incidence), precision.scales
        self.precision, hats = precision, [each.gain @ each.U.mT for each in solver.factorizations]
        self.factorization = _factorize_schur_complement(precision, [each.U for each in solver.factorizations], hats)
        self.log_determinant = self.factorization.log_determinant + float(precision.prior.log_determinants.sum())
        if not np.isfinite(self.log_determinant):  # LAPACK does not report NaN as a failure
            raise np.linalg.LinAlgError("The level effects' precision matrix is not finite.")
        scores = products.copy()  # becomes DᵀΛ⁻¹ columns
        for batch in incidence.batches:
            explained = _multiply_transposed(
                batch.design, hats[batch.bucket][batch.group_index] @ columns[batch.bucket][batch.group_index]
            )
            scores -= scatter_columns(batch, explained, len(scores))
        self.effects = self.scales[:, None] * self.factorization.solve(self.scales[:, None] * scores)  # (q, c)
        self.explained_gram = (scores.T @ self.effects + self.effects.T @ scores) / 2  # (c, c)

    def compute_effect_means(self, beta: np.ndarray) -> np.ndarray:
        """Return the conditional means of the level effects (…, q), given β (…, C)."""
        return self.effects[:, -1] - beta @ self.effects[:, :-1].T

    def compute_residual_covariances(self) -> list[np.ndarray]:
        """Return by bucket the covariance over τ² (n, m, m) that the level effects leave in each group's residuals."""
        covariances = [np.zeros((*bucket.rows.shape, bucket.rows.shape[1])) for bucket in self.incidence.layout.buckets]
        for batch in self.incidence.batches:
            design = batch.design * self.scales[batch.columns][:, None]
            covariances[batch.bucket][batch.group_index] = self.factorization.compute_covariances(batch, design)
        return covariances
