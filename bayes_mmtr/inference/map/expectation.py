"""AECM's E step: the expected squared error as a quadratic in one factor L_k and the random intercept's θ."""

from typing import NamedTuple

import numpy as np

from bayes_mmtr.inference.map.estimate import INTERCEPT, SLOPES
from bayes_mmtr.linalg.backend import Array, get_namespace
from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.linalg.factorization import GroupFactorization, absorb_isotropic_terms, locate_terms
from bayes_mmtr.linalg.factors import INTERCEPT_COLUMNS, MATRIX_COLUMNS, RelativeCovariance, project_axes
from bayes_mmtr.linalg.layout import PADDING_INDEX, Bucket


class ExpectedSquares(NamedTuple):
    """½ lᵀHl − gᵀl + θ crossᵀl + ½ θ² theta_curvature − θ theta_score, for l = vec L_k. A missing term leaves zeros."""

    H: Array = 0.0  # (S, Q, S, Q)
    g: Array = 0.0  # (S, Q)
    cross: Array = 0.0  # (S, Q)
    theta_curvature: Array = 0.0
    theta_score: Array = 0.0
    fiber_moment: Array = 0.0  # (S, S) Σ E[c cᵀ] / τ² over the fibres c of the C_i along this axis
    intercept_moment: Array = 0.0  # Σ E[c_i0²] / τ²
    group_count: Array = 0.0


def unfold_effects(array: Array, slopes: tuple[Array, ...], axis: int) -> Array:
    """Reshape the last axis of `array`, vec C, to (S_k, the product of the other ranks)."""
    leading, ranks = array.shape[:-1], [L.shape[1] for L in slopes]
    before = int(np.prod(ranks[:axis]))
    return array.reshape(*leading, before, ranks[axis], -1).swapaxes(-3, -2).reshape(*leading, ranks[axis], -1)


def project_other_axes(design: Array, slopes: tuple[Array, ...], axis: int) -> Array:
    """Return T (n, m, Q_k, the product of the other ranks): Z times every factor but that of `axis`."""
    projected = project_axes(design, slopes, axis).reshape(*design.shape[:2], -1)
    return unfold_effects(projected, tuple(L.T if k == axis else L for k, L in enumerate(slopes)), axis)


def _compute_curvature(T: Array, second: Array) -> Array:
    """Return H[s, a, u, b] = Σ T_ij[a, t] T_ij[b, v] Γ_i[s, t, u, v]."""
    (n, m, Q, others), S = T.shape, second.shape[1]
    total: Array = 0.0
    for chunk in iterate_chunks(n, (Q * others) ** 2) if get_namespace(T) is np else [slice(None)]:
        rows = T[chunk].swapaxes(2, 3).reshape(-1, m, others * Q)
        outer = (rows.mT @ rows).reshape(-1, others, Q, others, Q).swapaxes(2, 3).reshape(-1, Q * Q)
        total = total + second[chunk].transpose(1, 3, 0, 2, 4).reshape(S * S, -1) @ outer
    return total.reshape(S, S, Q, Q).swapaxes(1, 2)


def compute_expected_squares(
    bucket: Bucket,
    factorization: GroupFactorization,
    covariance: RelativeCovariance,
    residuals: Array,
    tau: Array,
    axis: int,
    residual_covariance: Array = None,
) -> ExpectedSquares:
    """Return one bucket's share, given its `residuals` (n, m) and any covariance of theirs over τ² (n, m, m).

    Terms other than the Kronecker slopes and the intercept are held.
    """
    xp, U = get_namespace(residuals, factorization.U), factorization.U
    columns = locate_terms(absorb_isotropic_terms(bucket, covariance)[0])
    mean = factorization.compute_effect_means(residuals := factorization.scale_rows(residuals[..., None]))
    second = tau**2 * factorization.effect_covariance + mean * mean.mT  # Γ = E[c cᵀ] (n, R, R)
    joint = residuals * mean.mT  # E[r cᵀ] (n, m, R)
    if residual_covariance is not None:
        extra = tau**2 * factorization.scale_rows(factorization.scale_rows(residual_covariance).mT) @ factorization.gain
        joint, second = joint + extra, second + factorization.gain.mT @ extra
    for held in (own for name, own in columns.items() if name not in (SLOPES, INTERCEPT)):
        joint = joint - U[..., held] @ second[:, held]
    is_group = (bucket.rows[:, 0] != PADDING_INDEX) * 1.0
    moments = (is_group @ second.reshape(len(U), -1)).reshape(second.shape[1:]) / tau**2
    squares = ExpectedSquares(group_count=is_group.sum())
    if INTERCEPT in columns:
        ones, j = factorization.scale_rows(bucket.designs[INTERCEPT_COLUMNS]), columns[INTERCEPT].start
        curvature, score = (ones**2).sum(axis=(1, 2)) @ second[:, j, j], xp.vdot(ones, joint[..., j])
        squares = squares._replace(theta_curvature=curvature, theta_score=score, intercept_moment=moments[j, j])
    if SLOPES not in columns:
        return squares
    own, slopes = columns[SLOPES], covariance[SLOPES].matrices  # type: ignore[union-attr]
    T = project_other_axes(bucket.designs[MATRIX_COLUMNS], slopes, axis)
    T = factorization.scale_rows(T.reshape(*U.shape[:2], -1)).reshape(T.shape)

    def unfold_twice(matrices: Array) -> Array:
        """Reshape (…, R, R) to (…, S, others, S, others)."""
        half = unfold_effects(matrices[..., own, own], slopes, axis)
        return unfold_effects(xp.moveaxis(half, -3, -1), slopes, axis)

    def contract(products: Array) -> Array:
        """Return Σ_ij products_ij[s, t] T_ij[a, t] (S, Q), for `products` (n, m, R)."""
        return xp.tensordot(unfold_effects(products[..., own], slopes, axis), T, ((0, 1, 3), (0, 1, 3)))

    return squares._replace(
        H=_compute_curvature(T, unfold_twice(second)),
        g=contract(joint),
        cross=contract(ones * second[:, None, j]) if INTERCEPT in columns else 0.0,
        fiber_moment=unfold_twice(moments).trace(axis1=1, axis2=3),
    )
