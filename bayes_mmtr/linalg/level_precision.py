"""The sparse precision of the level effects without the groups' effects. Shapes vary, so this is NumPy only."""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import splu

from bayes_mmtr.linalg.backend import build_indicators
from bayes_mmtr.linalg.incidence import GroupBatch, Incidence
from bayes_mmtr.linalg.whitening import WhiteningOperator

SOLVE_WIDTH = 16  # SuperLU strides across its right-hand sides, so more at once miss the cache


def factorize_sparse_precision(matrix: sparse.coo_array | sparse.csr_array) -> sparse.linalg.SuperLU:
    """Return the LU factorisation of a positive definite `matrix`, with a symmetric ordering and diagonal pivots."""
    return splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})


def scatter_columns(batch: GroupBatch, values: np.ndarray, level_count: int) -> np.ndarray:
    """Return the sums (q, c) of `values` (g, t, c) by the level columns of `batch`."""
    return build_indicators(batch.columns.ravel(), level_count) @ values.reshape(batch.columns.size, -1)


class LevelPrecision:
    """A = Q + ΘDᵀDΘ, the precision of the standardised level effects if the groups had no effects. Q is PᵀP."""

    def __init__(self, incidence: Incidence, scales: np.ndarray, prior: WhiteningOperator) -> None:
        self.incidence, self.scales, self.prior = incidence, scales, prior

    @cached_property
    def matrix(self) -> sparse.coo_array:
        """A. An entry may be stored twice, and is then their sum."""
        gram, (diagonal, lower) = self.incidence.gram, self.prior.compute_precision_bands()
        index, linked = np.arange(len(diagonal)), np.flatnonzero(lower)
        values = gram.data * self.scales[gram.row] * self.scales[gram.col], diagonal, lower[linked], lower[linked]
        rows, columns = (gram.row, index, linked, linked - 1), (gram.col, index, linked - 1, linked)
        return sparse.coo_array((np.concatenate(values), (np.concatenate(rows), np.concatenate(columns))), gram.shape)

    @cached_property
    def factorization(self) -> sparse.linalg.SuperLU:
        return factorize_sparse_precision(self.matrix)

    @cached_property
    def log_determinant(self) -> float:
        return float(np.log(np.abs(self.factorization.U.diagonal())).sum())

    def solve(self, values: np.ndarray) -> np.ndarray:
        """Return A⁻¹ values (q, c)."""
        solved = np.empty(values.shape, order="F")
        for start in range(0, values.shape[1], SOLVE_WIDTH):
            solved[:, start : start + SOLVE_WIDTH] = self.factorization.solve(values[:, start : start + SOLVE_WIDTH])
        return solved

    @cached_property
    def within_groups(self) -> LevelPrecision:
        """This precision without the rows' share in the terms that link groups."""
        return LevelPrecision(self.incidence, self.scales * (self.incidence.owners >= 0), self.prior)

    def stack_transposed(self, batches: list[GroupBatch], matrices: list[np.ndarray]) -> np.ndarray:
        """Return ΘDᵀ times the `matrices` (g, m, c) of each batch, summed over the groups (q, c)."""
        total = np.zeros((len(self.scales), max(matrix.shape[2] for matrix in matrices)))
        for batch, matrix in zip(batches, matrices, strict=True):
            total[:, : matrix.shape[2]] += scatter_columns(batch, batch.design.mT @ matrix, len(total))
        return self.scales[:, None] * total

    @cached_property
    def covariances(self) -> dict[int, np.ndarray]:
        """DΘ A⁻¹ ΘDᵀ (g, m, m) for the groups of each batch, by the batch's `id`."""
        covariances, is_separable = {}, not self.scales[self.incidence.owners < 0].any()  # then one solve serves all
        for batch in self.incidence.batches:
            (count, m, _), design = batch.design.shape, batch.design * self.scales[batch.columns][:, None]
            covariances[id(batch)] = np.empty((count, m, m))
            for index in [slice(None)] if is_separable else np.arange(count)[:, None]:
                selected = batch._replace(columns=batch.columns[index])
                solved = self.solve(scatter_columns(selected, design[index].mT, len(self.scales)))
                covariances[id(batch)][index] = design[index] @ solved[selected.columns]
        return covariances

    def compute_marginal_variances(self) -> np.ndarray:
        """Return the variance over τ² (q,) of each level effect, if the groups' and other terms' effects were known."""
        diagonal, lower = self.prior.compute_precision_bands()
        diagonal = diagonal + self.scales**2 * self.incidence.gram.diagonal()
        if not lower.any():
            return self.scales**2 / diagonal
        forward, backward = (lapack.dpttrf(diagonal[::step], lower[1:][::step])[0][::step] for step in (1, -1))
        return self.scales**2 / (forward + backward - diagonal)

    def draw_errors(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return draws (q, count) from N(0, A⁻¹)."""
        design = self.incidence.design
        scores = np.array([self.scales * (design.T @ rng.standard_normal(design.shape[0])) for _ in range(count)])
        return self.solve((scores + self.prior.apply_transpose(rng.standard_normal(scores.shape))).T)
