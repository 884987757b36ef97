"""A new prior: B changes smoothly along its second axis, as over time, frequency or position."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayes_mmtr import MMTR, simulate
from bayes_mmtr.model import GaussianPrior


class SmoothRows(GaussianPrior):
    """Each row of B is a Matérn 3/2 Gaussian process. The rows share a length scale, in steps along the axis."""

    name = "smooth rows"

    def get_priors(self) -> Mapping[str, dist.Distribution]:
        return {"length_scale": dist.LogNormal(np.log(self.shape[1] / 4), 0.7)}

    def build_conditional(self, parameters: Mapping[str, Any]) -> Any:
        steps = np.arange(self.shape[1])
        distances = np.sqrt(3) * np.abs(steps[:, None] - steps) / parameters["length_scale"]
        return jnp.kron(np.eye(self.shape[0]), jnp.linalg.cholesky((1 + distances) * jnp.exp(-distances)))


def simulate_data(random_state: int = 0) -> tuple[dict[str, Any], np.ndarray]:
    """Return the arguments of `fit` and the true B, whose rows are a sine wave and a bump."""
    data = simulate(64, 6, shape=(2, 20), ranks=0, density=0, intercept_variance=0.5, random_state=random_state)
    B = 0.15 * np.array([np.sin(np.arange(20) / 4), np.exp(-(((np.arange(20) - 12) / 5) ** 2))])
    return {"X": data.X, "y": data.y + np.tensordot(data.X, B), "groups": data.groups}, B


if __name__ == "__main__":
    print(MMTR(penalty=SmoothRows()).fit(**simulate_data()[0]).summary())
