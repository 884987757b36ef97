"""A new prior: whole rows and columns of B are near zero, as when only some electrodes and frequencies matter."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayes_mmtr import BayesianMMTR, simulate
from bayes_mmtr.model import GaussianPrior


class RowColumnSparse(GaussianPrior):
    """An entry's prior SD is its row's scale times its column's, and each of those is half-Cauchy."""

    name = "row-column sparse"

    def get_priors(self) -> Mapping[str, dist.Distribution]:
        sizes = {"row_scales": self.shape[0], "column_scales": self.shape[1]}
        return {name: dist.HalfCauchy(np.ones(size)).to_event(1) for name, size in sizes.items()}

    def build_conditional(self, parameters: Mapping[str, Any]) -> Any:
        return jnp.outer(parameters["row_scales"], parameters["column_scales"])


def simulate_data(random_state: int = 0) -> tuple[dict[str, Any], np.ndarray]:
    """Return the arguments of `fit` and the true B, which has two rows and three columns that are not zero."""
    data = simulate(64, 6, shape=(6, 6), ranks=0, density=0, intercept_variance=0.5, random_state=random_state)
    B = np.zeros((6, 6))
    B[np.ix_([1, 4], [0, 2, 3])] = [[0.5, -0.3, 0.4], [-0.4, 0.3, 0.5]]
    return {"X": data.X, "y": data.y + np.tensordot(data.X, B), "groups": data.groups}, B


if __name__ == "__main__":
    print(BayesianMMTR(prior=RowColumnSparse()).fit(**simulate_data()[0]).summary())
