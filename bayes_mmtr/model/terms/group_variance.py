"""Group-specific residual variances: group i's noise has the scale τ s_i, with log s_i ~ N(0, κ²)."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayes_mmtr.linalg.backend import Array, get_namespace, sum_by_index
from bayes_mmtr.model.component import Parameters, ParameterTransform
from bayes_mmtr.model.scale_mixture import MixtureUpdate, RowWeights, ScaleMixture
from bayes_mmtr.montecarlo.metropolis import sample_random_walk
from bayes_mmtr.montecarlo.stream import RandomStream, VariateCounts

MIN_SPREAD = 1e-3  # κ


def _build_log_likelihood(squares: Array, groups: Array, group_count: int) -> Callable[[Array], Array]:
    """Return the groups' log likelihoods (n,) as a function of log s_i."""
    sizes, sums = (sum_by_index(values, groups, group_count) for values in (jnp.ones(()), squares))
    return lambda log_scales: -sizes * log_scales - sums * jnp.exp(-2 * log_scales) / 2


class GroupVariance(ScaleMixture):
    """Its parameter `noise_spread` is κ, and its latent variables are the log s_i."""

    name = "group_noise"
    setting = "group_noise=True"

    def get_priors(self) -> Mapping[str, dist.Distribution]:
        return {"noise_spread": dist.HalfNormal(0.5)}

    def describe(self, estimates: Mapping[str, Any]) -> str:
        low, high = estimates["scale_range"]
        return (
            "Group-specific residual variances: "
            f"the noise's scale runs from {low:.2g} to {high:.2g} times the typical one."
        )

    def transform_variates(self, normal: Array, parameters: Parameters) -> Array:
        """Return prior draws of log s_i (…, n), from standard normal variates."""
        return get_namespace(normal).asarray(parameters["noise_spread"])[..., None] * normal

    def compute_score_statistic(self, squares: np.ndarray, freedoms: np.ndarray, groups: np.ndarray) -> float:
        scores, variances = np.bincount(groups, squares - freedoms), np.bincount(groups, 2 * freedoms)
        return np.sum(scores**2 - variances) / np.sqrt(2 * np.sum(variances**2))

    def fit_weights(
        self, squares: np.ndarray, groups: np.ndarray, parameters: Parameters, hold_parameters: bool
    ) -> tuple[RowWeights, Parameters]:
        """Each log s_i gets a normal approximation. Unless the parameters are held, their mean is left to τ."""
        groups = np.unique(groups, return_inverse=True)[1]
        sizes, sums = np.bincount(groups), np.bincount(groups, squares)
        means, variances = np.log((sums + sums.sum() / sizes.sum()) / (sizes + 1)) / 2, 1 / (2 * sizes + 1)
        for _ in range(100):
            centered = means if hold_parameters else means - means.mean()
            prior_variance = (
                parameters["noise_spread"] ** 2
                if hold_parameters
                else max(np.mean(centered**2 + variances), MIN_SPREAD**2)
            )
            scaled = sums * np.exp(2 * (variances - means))
            variances = 1 / (2 * scaled + 1 / prior_variance)
            means = means + np.clip(variances * (scaled - sizes - centered / prior_variance), -1, 1)
        means = means if hold_parameters else means - means.mean()
        divergences = (means**2 + variances) / prior_variance - 1 - np.log(variances / prior_variance)
        weights = RowWeights(np.exp(2 * (variances - means))[groups], (2 * means + divergences / sizes)[groups])
        return weights, {"noise_spread": np.sqrt(prior_variance)}

    def draw_approximate_latent(
        self, precisions: np.ndarray, groups: np.ndarray, parameters: Parameters, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return `count` draws of log s_i (count, n) from the approximation behind these variational `precisions`."""
        variances = 1 / (2 * np.bincount(groups) + parameters["noise_spread"] ** -2)
        means = variances + self.initialize_latent(precisions, groups)
        return means + np.sqrt(variances) * rng.standard_normal((count, len(means)))

    def count_variates(self, row_count: int, group_count: int) -> VariateCounts:
        return VariateCounts(64 + 21 * group_count)

    def initialize_latent(self, precisions: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return -np.log(np.bincount(groups, precisions) / np.bincount(groups)) / 2

    def compute_precisions(self, latent: Array, groups: Array) -> Array:
        return get_namespace(latent, groups).exp(-2 * latent)[..., groups]

    def update_latent(
        self, squares: Array, groups: Array, latent: Array, parameters: Parameters, stream: RandomStream
    ) -> Array:
        compute_log_likelihood, spread = _build_log_likelihood(squares, groups, len(latent)), parameters["noise_spread"]
        step = 2 / jnp.sqrt(spread**-2 + 2 * sum_by_index(jnp.ones(()), groups, len(latent)))
        return sample_random_walk(
            lambda logs: compute_log_likelihood(logs) - (logs / spread) ** 2 / 2, latent, step, 2 * step, 6, stream
        )[0]

    def update_state(
        self,
        squares: Array,
        groups: Array,
        latent: Array,
        parameters: Parameters,
        compute_scale_log_prior: Callable[[Array], Array],
        stream: RandomStream,
    ) -> MixtureUpdate:
        """τ takes over part of the scales' mean. κ moves with log s_i held, and then with log s_i / κ held."""
        latent, spread = self.update_latent(squares, groups, latent, parameters, stream), parameters["noise_spread"]
        n, compute_log_prior = len(latent), ParameterTransform(self.get_priors()).compute_log_prior

        def compute_shift_density(shift: Array) -> Array:
            return compute_scale_log_prior(shift) - (((latent - shift) / spread) ** 2).sum() / 2

        step = 2 * spread / np.sqrt(n)
        shift, _ = sample_random_walk(compute_shift_density, jnp.zeros(()), step, 2 * step, 4, stream)
        shifted, compute_log_likelihood = (
            latent - shift,
            _build_log_likelihood(squares * jnp.exp(-2 * shift), groups, n),
        )

        def compute_centered_density(log_spread: Array) -> Array:
            return (
                compute_log_prior(log_spread[None]) - n * log_spread - (shifted**2).sum() * jnp.exp(-2 * log_spread) / 2
            )

        log_spread, rate = sample_random_walk(
            compute_centered_density, jnp.log(spread), 1 / np.sqrt(n), 3 / np.sqrt(n), 6, stream
        )
        standardized = shifted * jnp.exp(-log_spread)

        def compute_noncentered_density(log_spread: Array) -> Array:
            return (
                compute_log_prior(log_spread[None]) + compute_log_likelihood(standardized * jnp.exp(log_spread)).sum()
            )

        spread = jnp.exp(
            sample_random_walk(compute_noncentered_density, log_spread, 2 / np.sqrt(len(squares)), 3.0, 8, stream)[0]
        )
        return MixtureUpdate(standardized * spread, {"noise_spread": spread}, shift, rate)
