"""The paper's model with its random effects integrated out, as pieces for NumPyro models of your own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.linalg.deviance import compute_log_likelihood
from bayes_mmtr.linalg.factors import (
    INTERCEPT_COLUMNS,
    MATRIX_COLUMNS,
    DiagonalFactor,
    KroneckerFactor,
    RelativeCovariance,
)
from bayes_mmtr.linalg.layout import Blocks, Layout, build_layout
from bayes_mmtr.linalg.solver import MarginalSolver
from bayes_mmtr.model.families import Normal
from bayes_mmtr.model.model import Model
from bayes_mmtr.model.terms import GroupIntercept, IsotropicSlopes, KroneckerSlopes, RandomTerm


class Effects(NamedTuple):
    """The covariance of the groups' effects, relative to τ²."""

    factors: tuple[Array, ...]  # L_k (Q_k, S_k); none means no random slopes
    theta: Array  # θ, the random intercept's SD over τ
    diffuse: Array = None  # ψ, the isotropic slopes' SD over τ

    def to_covariance(self, z_shape: tuple[int, ...]) -> RelativeCovariance:
        covariance: RelativeCovariance = {
            GroupIntercept.name: DiagonalFactor(INTERCEPT_COLUMNS, jnp.atleast_1d(self.theta))
        }
        if self.factors:
            covariance[KroneckerSlopes.name] = KroneckerFactor(MATRIX_COLUMNS, tuple(self.factors))
        if self.diffuse is not None:
            covariance[IsotropicSlopes.name] = DiagonalFactor(
                MATRIX_COLUMNS, jnp.atleast_1d(self.diffuse), prod(z_shape)
            )
        return covariance


def arrange(Z: ArrayLike, groups: ArrayLike) -> Layout:
    """Return the layout of rows with covariates Z (N, Q1, …, Qd) and group labels (N,), for `MarginalNormal`."""
    covariates, (codes, _) = np.asarray(Z, dtype=np.float64), pd.factorize(np.asarray(groups), sort=True)
    if len(codes) != len(covariates) or (codes < 0).any():
        raise ValueError(f"groups needs one label, not missing, for each of the {len(covariates)} rows of Z.")
    designs = {MATRIX_COLUMNS: covariates.reshape(len(codes), -1), INTERCEPT_COLUMNS: np.ones((len(codes), 1))}
    return build_layout(designs, codes, covariates.shape[1:])


class MarginalNormal(Distribution):
    """The distribution of all N responses, y_ij = mean_ij + ⟨Z_ij, A_i⟩ + a_i + e_ij, with A_i and a_i integrated out.

    Use it with 64-bit JAX: `numpyro.enable_x64()`, or `with jax.enable_x64(True)`.

    Args:
        mean: (N,) the fixed part, such as ⟨X_ij, B⟩, or a batch of them (…, N).
        tau: τ, the SD of e_ij.
        factors: L_k (Q_k, S_k) for each axis, with Cov(vec A_i) = τ² L_dL_dᵀ ⊗ ⋯ ⊗ L_1L_1ᵀ. Empty for no slopes.
        layout: `arrange(Z, groups)`.
        theta: θ, the SD of the random intercept a_i over τ.
        diffuse: ψ, if each entry of A_i also has an independent part of SD ψτ.
    """

    arg_constraints = {"mean_": constraints.real_vector, "tau": constraints.positive}  # noqa: RUF012
    support = constraints.real_vector
    pytree_data_fields = ("mean_", "tau", "covariance", "layout")

    def __init__(
        self,
        mean: Array,
        tau: Array,
        factors: Sequence[Array],
        layout: Layout,
        theta: Array = 0.0,
        *,
        diffuse: Array = None,
        validate_args: bool | None = None,
    ) -> None:
        shape, size = layout.shape.z_shape, layout.shape.response_size
        if len(factors) and tuple(len(L) for L in factors) != shape:
            raise ValueError(f"factors must have {shape} rows, like Z, but have {tuple(len(L) for L in factors)}.")
        if jnp.ndim(mean) < 1 or jnp.shape(mean)[-1] != size:
            raise ValueError(f"mean needs a value for each of the layout's {size} rows, last in its shape.")
        if jnp.ndim(tau) or jnp.ndim(theta) or any(jnp.ndim(L) != 2 for L in factors):
            raise ValueError("tau and theta must be numbers, and each factor a matrix. Only mean can be a batch.")
        self.mean_, self.tau, self.layout = mean, tau, layout
        self.covariance = Effects(tuple(factors), theta, diffuse).to_covariance(shape)
        super().__init__(jnp.shape(mean)[:-1], jnp.shape(mean)[-1:], validate_args=validate_args)

    @property
    def mean(self) -> Array:
        return self.mean_

    def log_prob(self, value: Array, intermediates: list[Array] | None = None) -> jax.Array:
        def evaluate(residuals: Array) -> jax.Array:
            return compute_log_likelihood(self.layout, residuals, self.tau, self.covariance)

        if jnp.shape(value)[-1:] != self.event_shape:
            raise ValueError(f"y has shape {jnp.shape(value)}, but the layout has {self.event_shape[0]} rows.")
        return jnp.vectorize(evaluate, signature="(n)->()")(value - self.mean_)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        def draw_residuals(key: Array) -> Array:
            keys = iter(jax.random.split(key, 1 + len(self.layout.buckets)))
            return MarginalSolver(self.layout, self.covariance).draw_residuals(
                lambda *shape: jax.random.normal(next(keys), shape)
            )

        shape = self.shape(sample_shape)
        return self.mean_ + self.tau * jax.vmap(draw_residuals)(jax.random.split(key, prod(shape[:-1]))).reshape(shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CovariancePrior:
    """`BayesianMMTR`'s prior on τ, the slopes and the random intercept. Calling it runs its sites."""

    residual_scale: Array | None  # the median of the total SD; None holds τ at 1, as for counts
    slope_scale: Array  # the median of σ/τ given slopes
    intercept_scale: Array | None  # θ = intercept_scale · sinh|a normal|; None for no random intercept
    rank_zero: Array  # the probability of no random slopes
    rank_probabilities: tuple[Array, ...]  # (S_k,) of ranks 1..S_k given slopes; none means no random slopes
    shape: tuple[int, ...] = field(metadata={"static": True})  # (Q1, …, Qd)
    z_scale: Array = 1.0  # the root mean square of Z's entries
    diffuse_scale: Array | None = None  # as `intercept_scale`, for isotropic slopes

    def __call__(self) -> tuple[Array, Effects]:
        ranks = {"zero_probability": self.rank_zero, "rank_probabilities": self.rank_probabilities}
        terms: list[RandomTerm] = [
            KroneckerSlopes().replace(
                prior_scale=self.slope_scale if self.rank_probabilities else None, design_norm=self.z_scale, **ranks
            ),
            GroupIntercept().replace(prior_scale=self.intercept_scale),
            IsotropicSlopes().replace(
                prior_scale=self.diffuse_scale, design_norm=self.z_scale * prod(self.shape) ** 0.5
            ),
        ]
        present = tuple(term.replace(shape=self.shape) for term in terms if term.prior_scale is not None)
        tau, covariance = Model(Normal(), present, residual_scale=self.residual_scale).sample_covariance()
        slopes, theta, diffuse = (jax.tree.leaves(covariance.get(term.name)) for term in terms)
        return tau, Effects(tuple(slopes), theta[0][0] if theta else 0.0, diffuse[0][0] if diffuse else None)


def mmtr_model(
    blocks: Blocks, coefficient_prior: Callable[[], Array], covariance_prior: Callable[[], tuple[Array, Effects]]
) -> None:
    """Run mixed model trace regression, under priors that return β (K + P,) and (τ, the effects' covariance)."""
    beta = coefficient_prior()
    tau, effects = covariance_prior()
    mean = blocks.rows @ jnp.append(beta, 0.0)
    likelihood = MarginalNormal(mean, tau, effects.factors, blocks.layout, effects.theta, diffuse=effects.diffuse)
    numpyro.sample("y", likelihood, obs=blocks.rows[:, -1])
