"""Poisson counts, with a log link."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import stats

from bayes_mmtr.linalg.backend import Array, get_namespace
from bayes_mmtr.model.component import Parameters
from bayes_mmtr.model.families.counts import CountFamily


class Poisson(CountFamily):
    name = "poisson"
    dispersion_advice = "Fit with family='negative-binomial'."

    def build_distribution(self, eta: Array, parameters: Parameters, trials: Array) -> dist.Distribution:
        return dist.Poisson(jnp.exp(eta))

    def get_scipy_distribution(self, eta: Array, parameters: Parameters, trials: Array) -> tuple[Any, ...]:
        return stats.poisson, np.exp(eta)

    def compute_log_kernel(self, y: Array, eta: Array, parameters: Parameters, trials: Array) -> Array:
        return y * eta - jnp.exp(eta)

    def compute_derivatives(self, y: Array, eta: Array, parameters: Parameters, trials: Array) -> tuple[Array, ...]:
        mean = get_namespace(eta).exp(eta)
        return mean - y, mean, mean

    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, parameters: Parameters, trials: Array
    ) -> np.ndarray:
        return rng.poisson(np.exp(eta))

    def describe(self, estimates: Mapping[str, Any]) -> str:
        return "Poisson counts, with a log link."
