"""Negative binomial counts of variance μ + μ² / size, with a log link."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special, stats

from bayes_mmtr.linalg.backend import Array, get_namespace
from bayes_mmtr.model.component import Parameters
from bayes_mmtr.model.families.counts import (
    MAX_LOGIT,
    CountFamily,
    compute_logistic_derivatives,
    compute_logistic_kernel,
)


def _get_size(parameters: Parameters) -> Array:
    return parameters["overdispersion"] ** -2


class NegativeBinomial(CountFamily):
    """Its parameter `overdispersion` is 1 / √size, which is 0 for the Poisson."""

    name = "negative-binomial"
    parameter_bounds = (-6.0, 2.5)

    def get_priors(self) -> Mapping[str, dist.Distribution]:
        return {"overdispersion": dist.HalfNormal(1.0)}

    def summarize_parameters(self, parameters: Parameters) -> Parameters:
        return {"dispersion": _get_size(parameters)}

    def restore_parameters(self, summary: Mapping[str, Any]) -> Parameters:
        return {"overdispersion": summary["dispersion"] ** -0.5}

    def build_distribution(self, eta: Array, parameters: Parameters, trials: Array) -> dist.Distribution:
        return dist.NegativeBinomialLogits(size := _get_size(parameters), eta - jnp.log(size))

    def get_scipy_distribution(self, eta: Array, parameters: Parameters, trials: Array) -> tuple[Any, ...]:
        return stats.nbinom, (size := _get_size(parameters)), special.expit(np.minimum(np.log(size) - eta, MAX_LOGIT))

    def compute_log_kernel(self, y: Array, eta: Array, parameters: Parameters, trials: Array) -> Array:
        return compute_logistic_kernel(y, eta - jnp.log(size := _get_size(parameters)), y + size)

    def compute_derivatives(self, y: Array, eta: Array, parameters: Parameters, trials: Array) -> tuple[Array, ...]:
        size = _get_size(parameters)
        return compute_logistic_derivatives(y, eta - get_namespace(size).log(size), y + size)

    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, parameters: Parameters, trials: Array
    ) -> np.ndarray:
        return rng.poisson(np.exp(eta) * rng.gamma(size := _get_size(parameters), 1 / size, eta.shape))

    def describe(self, estimates: Mapping[str, Any]) -> str:
        return f"Negative binomial counts of size {estimates['dispersion']:.3g}, with a log link."
