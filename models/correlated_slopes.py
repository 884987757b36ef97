"""A new random term: an intercept and a covariate's slope that are correlated, as in lme4's (1 + day | subject)."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd

from bayes_mmtr import MMTR, simulate
from bayes_mmtr.model import RandomTerm

TRUE_COVARIANCE = np.array([[1.0, 0.15], [0.15, 0.09]])  # of the intercept at the mean day, and the slope


class CorrelatedSlopes(RandomTerm):
    """Effects of two columns, with any covariance. The estimators fit its overall size."""

    def get_priors(self) -> Mapping[str, dist.Distribution]:
        return {"fraction": dist.Beta(2.0, 2.0), "correlation": dist.Uniform(-1.0, 1.0)}

    def build_covariance_factor(self, parameters: Mapping[str, Any]) -> Any:
        fraction, correlation = parameters["fraction"], parameters["correlation"]  # the first column's, of the variance
        correlation_root = jnp.array([[1.0, 0.0], [correlation, jnp.sqrt(1 - correlation**2)]])
        return jnp.sqrt(2 * jnp.array([[fraction], [1 - fraction]])) * correlation_root


def simulate_data(random_state: int = 0) -> tuple[dict[str, Any], np.ndarray]:
    """Return the arguments of `fit` and the true B."""
    data, day = simulate(100, 8, shape=(3, 4), ranks=0, random_state=random_state), np.tile(np.arange(8.0), 100)
    effects = np.random.default_rng(random_state + 1).multivariate_normal([0, 0.5], TRUE_COVARIANCE, 100)[data.groups]
    y = data.y + effects[:, 0] + effects[:, 1] * (day - day.mean())
    return {"X": data.X, "y": y, "groups": data.groups, "covariates": pd.DataFrame({"day": day})}, data.truth.coef


if __name__ == "__main__":
    fit = MMTR(terms=[CorrelatedSlopes("growth", ("intercept", "day"))], random_intercept=False)
    print(fit.fit(**simulate_data()[0]).summary(), fit.term_covariances_["growth"], sep="\n\n")
