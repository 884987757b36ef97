"""Draws of the parameters and of the random effects, as results keep them."""

from typing import Any, NamedTuple

import jax
import numpy as np

from bayes_mmtr.linalg.factors import RelativeCovariance
from bayes_mmtr.model.component import Parameters


class ParameterDraws(NamedTuple):
    """D draws of the parameters that all groups share. A point estimate is one draw."""

    beta: np.ndarray  # (D, C)
    tau: np.ndarray  # (D,)
    covariance: RelativeCovariance  # a factor for each random term, with a leading axis of draws
    auxiliary: Parameters  # (D, …) the parameters of the family and the residuals, and the terms' shapes

    @classmethod
    def from_point(
        cls, beta: np.ndarray, tau: float, covariance: RelativeCovariance, auxiliary: Parameters
    ) -> ParameterDraws:
        return jax.tree.map(lambda value: np.asarray(value)[None], cls(beta, np.asarray(tau), covariance, auxiliary))

    def select(self, index: Any) -> ParameterDraws:
        return jax.tree.map(lambda values: values[index], self)


class RandomEffects(NamedTuple):
    """The conditional distribution of each term's effects, by its name. It has a draw for each of the parameters'."""

    means: dict[str, np.ndarray]  # (levels, q)
    latent: dict[str, np.ndarray]  # (D, levels, r) draws of τc, which the term's factor maps to effects
    log_scales: np.ndarray | None = None  # (D, n) log s_i, with group-specific residual variances
