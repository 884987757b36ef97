"""Normal noise, which is also the base of the other families of the form y = η + τ · noise."""

import numpy as np
import numpyro.distributions as dist

from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.model.component import Parameters
from bayes_mmtr.model.families.base import Family


class Normal(Family):
    """`build_distribution` reads each row's scale from `parameters["scale"]`. The other methods use a scale of 1."""

    name = "normal"
    link = "identity"
    has_residual_scale = True
    is_discrete = False
    has_cdf = True

    def build_distribution(self, eta: Array, parameters: Parameters, trials: Array) -> dist.Distribution:
        return dist.Normal(eta, parameters["scale"])

    def find_invalid_responses(self, y: np.ndarray, trials: np.ndarray) -> dict[str, np.ndarray]:
        return {}

    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, parameters: Parameters, trials: Array
    ) -> np.ndarray:
        return eta + rng.standard_normal(eta.shape)

    def compute_noise_variance(self, parameters: Parameters) -> Array:
        return 1.0

    def compute_normal_scores(self, noise: np.ndarray, parameters: Parameters) -> np.ndarray:
        """Return the standard normal values with the same distribution function as `noise`."""
        return noise
