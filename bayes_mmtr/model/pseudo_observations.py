"""The Gaussian model that approximates a family's likelihood, given a normal distribution of each row's η."""

from typing import NamedTuple

import numpy as np
from scipy.special import roots_hermitenorm

from bayes_mmtr.model.component import Parameters
from bayes_mmtr.model.data import Observations
from bayes_mmtr.model.families.base import Family, compute_pseudo_observations

NODES, NODE_WEIGHTS = roots_hermitenorm(12)


def build_quadrature(means: np.ndarray, variances: np.ndarray, at_mode: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return values of η (nodes, N), and the weights (nodes,) with which to average over them."""
    if at_mode or not variances.any():
        return means[None], np.ones(1)
    return means + NODES[:, None] * np.sqrt(variances), NODE_WEIGHTS / NODE_WEIGHTS.sum()


class PseudoObservations(NamedTuple):
    """Each array is (N,), and none includes the offset."""

    eta: np.ndarray
    variances: np.ndarray  # of η
    response: np.ndarray
    weights: np.ndarray
    deviances: np.ndarray  # what the Gaussian model's deviance lacks
    is_laplace: bool = False
    shift: np.ndarray | None = None  # δ, the part of `response` that is the gradient of the Laplace determinant

    @classmethod
    def from_moments(
        cls,
        family: Family,
        parameters: Parameters,
        observations: Observations,
        eta: np.ndarray,
        variances: np.ndarray,
        is_laplace: bool = False,
    ) -> PseudoObservations:
        """Match the family's mean gradient and curvature over η's distribution.

        At a fixed point, the deviance is then the variational bound on the family's (Opper and Archambeau 2009). The
        Laplace approximation matches both at the mode η instead, and shifts the response by its determinant's gradient.
        """
        y, trials, offset, row_weights = observations
        nodes, node_weights = build_quadrature(eta + offset, variances, is_laplace)
        gradient, curvature, third = row_weights * (
            node_weights @ np.array(family.compute_derivatives(y, nodes, parameters, trials))
        )
        response, weights = compute_pseudo_observations(eta, gradient, curvature, bounded=not is_laplace)
        shift = -variances * third / 2 / weights if is_laplace and variances.any() else None
        deviances = -2 * row_weights * (node_weights @ family.compute_log_density(y, nodes, parameters, trials))
        deviances += np.log(weights / (2 * np.pi)) - gradient**2 / weights - weights * variances * (not is_laplace)
        return cls(
            eta, variances, response if shift is None else response + shift, weights, deviances, is_laplace, shift
        )
