"""The effects of grouping factors other than `groups`: sparse columns D, each with a normal prior of scale θ.

Their standardised effects have the prior precision Q = PᵀP, where P is the identity but for autoregressive terms. With
the groups' effects integrated out, that becomes S = Q + ΘDᵀΛ⁻¹DΘ, a Schur
complement. A draw only needs solves with S, which are iterative here. `schur.py` factorises it for its determinant.
"""

from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from bayes_mmtr.linalg.backend import Array, gather_rows, get_namespace, multiply_leading_axes, sum_by_index
from bayes_mmtr.linalg.conjugate_gradient import solve_conjugate_gradient
from bayes_mmtr.linalg.solver import MarginalSolver
from bayes_mmtr.linalg.whitening import WhiteningOperator

MEAN_TOLERANCE = 1e-8  # relative
DRAW_TOLERANCE = 0.01  # of a draw's whole error, in its own SDs


class LevelDesign(NamedTuple):
    """D (N, q): a column for each level and design column of each term, with K stored entries in a row."""

    index: Array  # (N, K) each entry's column; q for none
    values: Array  # (N, K)
    terms: Array  # (q,) each column's term
    gaps: Array  # (q,) for an autoregressive term, the time since the previous level; 0 where a series starts

    def multiply(self, effects: Array) -> Array:
        """Return D effects (N, …), for `effects` (q, …)."""
        if not len(self.terms):
            return np.zeros(len(self.index))
        return multiply_leading_axes(self.values, gather_rows(effects, self.index)).sum(axis=1)

    def multiply_transpose(self, values: Array) -> Array:
        """Return Dᵀ values (q,), for `values` (N,)."""
        return sum_by_index(self.values * values[:, None], self.index, len(self.terms))

    def to_sparse(self, whitening: WhiteningOperator) -> sparse.csr_array:
        """Return TD."""
        rows, entries = np.nonzero(self.index < len(self.terms))
        shape = len(self.index), len(self.terms)
        design = sparse.csr_array((self.values[rows, entries], (rows, self.index[rows, entries])), shape)
        subdiagonal = np.zeros(shape[0]) if whitening.subdiagonal is None else whitening.subdiagonal
        return (sparse.diags_array([whitening.diagonal, -subdiagonal[1:]], offsets=[0, -1]) @ design).tocsr()

    def solve_effects(
        self, solver: MarginalSolver, prior: WhiteningOperator, scales: Array, residuals: Array, variates: Array
    ) -> tuple[Array, Array]:
        """Return the conditional means (q,) of the standardised effects, and the solver's residual over its tolerance.

        `prior` is P, `scales` (q,) are θ, and `residuals` are whitened and over τ. Standard normal `variates` (q,),
        with a draw from N(0, Λ) added to the residuals, make the result a draw (Nishimura and Suchard 2023).
        """
        xp, whitening = get_namespace(residuals), solver.whitening
        assert whitening is not None

        def compute_scores(values: Array) -> Array:
            return scales * self.multiply_transpose(whitening.apply_transpose(solver.solve(values)))

        def multiply_precision(effects: Array) -> Array:
            return prior.apply_transpose(prior.apply(effects)) + compute_scores(
                whitening.apply(self.multiply(scales * effects))
            )

        diagonal, lower = prior.compute_precision_bands()
        min_eigenvalue = (diagonal + lower + xp.roll(lower, -1)).min()  # a lower bound, by Gershgorin's theorem
        squared = self._replace(values=self.values**2)
        diagonal += scales**2 * squared.multiply_transpose(whitening.compute_precision_bands()[0])

        def precondition(values: Array) -> Array:
            if prior.subdiagonal is None:
                return values / diagonal
            return jax.lax.linalg.tridiagonal_solve(lower, diagonal, xp.roll(lower, -1), values[:, None])[:, 0]

        scores = prior.apply_transpose(variates) + compute_scores(residuals)
        of_draw = DRAW_TOLERANCE * xp.sqrt(xp.maximum(min_eigenvalue, 0)) * variates.any()
        tolerance = xp.maximum(MEAN_TOLERANCE * xp.linalg.norm(scores), of_draw)
        return solve_conjugate_gradient(multiply_precision, scores, tolerance, precondition)
