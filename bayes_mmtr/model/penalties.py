"""The priors whose mode is the penalised estimate. Calling one runs its NumPyro sites."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.model.distributions import GroupLaplace
from bayes_mmtr.model.marginal_normal import Effects


class CoefficientPenalty(NamedTuple):
    """β = [unpenalised terms, vec B]: Laplace for the lasso, normal for the ridge, and flat where both are 0."""

    rates: Array  # (K + P,) Nλ_B w_j / τ̂
    precisions: Array = 0.0  # (K + P,) κ / τ̂²

    def __call__(self) -> jax.Array:
        beta = numpyro.sample("beta", dist.ImproperUniform(constraints.real, (), self.rates.shape))
        numpyro.factor("lasso", -(self.rates * jnp.abs(beta)).sum())
        numpyro.factor("ridge", -(self.precisions * beta**2).sum() / 2)
        return jnp.asarray(beta)


class CovariancePenalty(NamedTuple):
    """Group Laplace columns, a flat θ, and the power prior p(τ) ∝ τ^ν, which vanishes at zero."""

    rates: Array  # (d,) w_k / τ̂²
    shapes: tuple[tuple[int, int], ...]  # (Q_k, S_k)
    guard: Array  # ν
    random_intercept: bool
    diffuse: Array = None  # ψ, which is held

    def __call__(self) -> tuple[Array, Effects]:
        tau = numpyro.sample("tau", dist.ImproperUniform(constraints.positive, (), ()))
        numpyro.factor("guard", self.guard * jnp.log(tau))
        factors = tuple(
            numpyro.sample(f"L{k + 1}", GroupLaplace(self.rates[k], *shape)) for k, shape in enumerate(self.shapes)
        )
        flat = dist.ImproperUniform(constraints.real, (), ())
        return tau, Effects(factors, numpyro.sample("theta", flat) if self.random_intercept else 0.0, self.diffuse)
