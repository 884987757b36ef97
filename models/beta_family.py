"""A new family: proportions strictly between 0 and 1, with a logit link."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from scipy.special import expit

from bayes_mmtr import MMTR, simulate
from bayes_mmtr.model import Family


class Beta(Family):
    """y has mean μ = logistic(η) and variance μ(1 − μ) / (1 + precision)."""

    name = "beta"
    link = "logit"

    def get_priors(self) -> Mapping[str, dist.Distribution]:
        return {"precision": dist.LogNormal(2.0, 1.0)}

    def build_distribution(self, eta: Any, parameters: Mapping[str, Any], trials: Any) -> dist.Distribution:
        return dist.Beta(*(parameters["precision"] * jax.nn.sigmoid(sign * eta) for sign in (1, -1)))


def simulate_data(random_state: int = 0) -> tuple[dict[str, Any], np.ndarray]:
    """Return the arguments of `fit` and the true B. The true precision is 20."""
    data = simulate(40, 10, shape=(3, 4), ranks=0, coef_size=0.04, intercept_variance=0.2, random_state=random_state)
    mean = expit(data.truth.eta)
    y = np.random.default_rng(random_state + 1).beta(20 * mean, 20 * (1 - mean))
    return {"X": data.X, "y": y, "groups": data.groups}, data.truth.coef


if __name__ == "__main__":
    print(MMTR(family=Beta()).fit(**simulate_data()[0]).summary())
