"""The curvature of the likelihood in the covariance around a fit, and the directions in which it would grow."""

import numpy as np

from bayes_mmtr.inference.map.estimate import INTERCEPT, SLOPES
from bayes_mmtr.inference.map.expectation import project_other_axes, unfold_effects
from bayes_mmtr.linalg.factorization import absorb_isotropic_terms, locate_terms
from bayes_mmtr.linalg.factors import INTERCEPT_COLUMNS, MATRIX_COLUMNS, Columns
from bayes_mmtr.linalg.solver import MarginalSolver


def compute_average_information(
    solver: MarginalSolver, residuals: np.ndarray, tau: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return ½ (∂V a)ᵀV⁻¹(∂V a) for [vec L_1, …, θ, log τ], with a = V⁻¹r (Gilmour, Thompson and Cullis 1995).

    Also return the scores (S1, …, Sd): how fast the deviance falls with the log of each latent slope's variance.
    """
    slopes = solver.covariance[SLOPES].matrices if SLOPES in solver.covariance else ()  # type: ignore[union-attr]
    gram, scores = np.zeros((sum(L.size for L in slopes) + 2,) * 2), np.zeros([L.shape[1] for L in slopes])
    for bucket, factorization in zip(solver.buckets, solver.absorbed_factorizations, strict=True):
        columns, (n, m) = locate_terms(absorb_isotropic_terms(bucket, solver.covariance)[0]), bucket.rows.shape
        values = factorization.scale_rows(bucket.gather(residuals)[..., None])
        mean, solved, variates = factorization.compute_effect_means(values)[..., 0], factorization.solve(values), []
        for axis in range(len(slopes)):
            U, own_mean = factorization.U[..., columns[SLOPES]], mean[:, columns[SLOPES]]
            T = project_other_axes(bucket.designs[MATRIX_COLUMNS], slopes, axis)
            T, (Q, others) = factorization.scale_rows(T.reshape(n, m, -1)), T.shape[2:]
            through_mean = T.reshape(n, -1, others) @ unfold_effects(own_mean, slopes, axis).mT
            through_solved = (
                unfold_effects(U, slopes, axis).reshape(n, -1, others) @ (solved.mT @ T).reshape(n, Q, others).mT
            )
            variates.append(
                (through_mean.reshape(n, m, Q, -1) + through_solved.reshape(n, m, -1, Q).mT).reshape(n, m, -1)
            )
        if slopes:
            explained = (U * factorization.gain[..., columns[SLOPES]]).sum(axis=(0, 1))
            scores += ((own_mean**2).sum(axis=0) / tau**2 - explained).reshape(scores.shape)
        ones = factorization.scale_rows(bucket.designs[INTERCEPT_COLUMNS])
        of_theta = 2 * ones * (mean[:, None, columns[INTERCEPT]] if INTERCEPT in columns else 0.0)
        stacked = np.concatenate([*variates, of_theta, 2 * values], axis=2)
        gram += stacked.reshape(n * m, -1).T @ factorization.solve(stacked).reshape(n * m, -1)
    gram[-1, -1] += 4 * (residuals[solver.layout.pooled] ** 2).sum()
    return (gram + gram.T) / (4 * tau**2), scores


def add_columns(
    solver: MarginalSolver,
    residuals: np.ndarray,
    slopes: tuple[np.ndarray, ...],
    ranks: tuple[int, ...],
    first_size: float,
) -> tuple[np.ndarray, ...]:
    """Return `slopes` (Q_k, fewer columns) extended to `ranks`, along the likelihood's steepest ascent directions.

    New columns are half as long as the shortest so far, or else make a factor of `first_size`. `residuals` are over τ.
    """
    extended, others = list(slopes), tuple(L if L.size else np.eye(len(L)) for L in slopes)
    for axis, L in enumerate(slopes):
        if (count := ranks[axis] - L.shape[1]) <= 0:
            continue
        gradient = np.zeros((len(L), len(L)))
        for bucket, factorization in zip(solver.buckets, solver.absorbed_factorizations, strict=True):
            T = project_other_axes(bucket.designs[MATRIX_COLUMNS], others, axis).mT
            rows = factorization.scale_rows(T.reshape(*bucket.rows.shape, -1))
            scores = (
                factorization.solve(factorization.scale_rows(bucket.gather(residuals)[..., None])).mT @ rows
            ).reshape(-1, len(L))
            gradient += scores.T @ scores - rows.reshape(-1, len(L)).T @ factorization.solve(rows).reshape(-1, len(L))
        complement = np.linalg.svd(L)[0][:, L.shape[1] :]
        directions = complement @ np.linalg.eigh(complement.T @ gradient @ complement)[1][:, ::-1][:, :count]
        length = np.linalg.norm(L, axis=0).min() / 2 if L.size else first_size / np.sqrt(count)
        extended[axis] = np.hstack([L, length * directions])
    return tuple(extended)


def compute_variance_score(solver: MarginalSolver, residuals: np.ndarray, columns: Columns) -> float:
    """Return the z-score for isotropic effects of the design `columns`, allowing for fitting τ.

    Whitened, the `residuals` have a mean square of 1.
    """
    observed = expected = squares = 0.0
    for bucket, factorization in zip(solver.buckets, solver.factorizations, strict=True):
        design = bucket.designs[columns]
        weighted = factorization.solve(design @ design.mT)
        observed += ((factorization.solve(bucket.gather(residuals)[..., None]).mT @ design) ** 2).sum()
        expected, squares = expected + np.einsum("ijj->", weighted), squares + np.vdot(weighted, weighted.mT)
    return float(
        (observed - expected) / np.sqrt(2 * max(squares - expected**2 / float(solver.layout.row_count), 1e-300))
    )


def compute_noise_fraction(solver: MarginalSolver) -> float:
    """Return tr Λ⁻² / tr Λ⁻¹: the fraction of its degree of freedom that a coefficient takes from the noise."""
    first = second = float(solver.layout.row_count)
    for factorization in solver.factorizations:
        U, gain = factorization.U, factorization.gain
        hat = U @ gain.mT if factorization.is_short else U.mT @ gain
        trace = np.einsum("ijj->", hat)
        first, second = first - trace, second - 2 * trace + np.vdot(hat, hat.mT)
    return float(np.clip(second / max(first, 1e-300), 0, 1))
