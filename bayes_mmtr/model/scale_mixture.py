"""The interface of a component that gives each row's noise a learned precision."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.model.component import Component, Parameters
from bayes_mmtr.montecarlo.stream import RandomStream, VariateCounts


class RowWeights(NamedTuple):
    """Variational precisions of the rows' noise."""

    precisions: np.ndarray  # (N,)
    deviances: np.ndarray  # (N,) what they add to the variational bound on the deviance


class MixtureUpdate(NamedTuple):
    latent: Array
    parameters: Parameters  # this component's own
    log_scale: Array  # the change in log τ that goes with them
    acceptance_rate: Array


class ScaleMixture(Component):
    """Normal noise whose precisions are latent variables. Given them, the model is Gaussian.

    In every method, `squares` (N,) are the rows' squared noise over τ², under all precisions but this component's, and
    `groups` (N,) are the rows' group indices.
    """

    setting = ""  # the argument that requests this component, for messages

    def compute_score_statistic(self, squares: np.ndarray, freedoms: np.ndarray, groups: np.ndarray) -> float:
        """Return a z-score for adding this component, given each row's residual degrees of freedom (N,)."""
        raise NotImplementedError

    def fit_weights(
        self, squares: np.ndarray, groups: np.ndarray, parameters: Parameters, hold_parameters: bool
    ) -> tuple[RowWeights, Parameters]:
        """Take one variational step from expected `squares`. `parameters` lacks this component's at the first step."""
        raise NotImplementedError

    def count_variates(self, row_count: int, group_count: int) -> VariateCounts:
        raise NotImplementedError

    def initialize_latent(self, precisions: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return the latent variables that give these `precisions` (N,)."""
        raise NotImplementedError

    def compute_precisions(self, latent: Array, groups: Array) -> Array:
        """Return each row's precision (N,)."""
        raise NotImplementedError

    def update_latent(
        self, squares: Array, groups: Array, latent: Array, parameters: Parameters, stream: RandomStream
    ) -> Array:
        """Take a Markov step of the latent variables, with the parameters held."""
        raise NotImplementedError

    def update_state(
        self,
        squares: Array,
        groups: Array,
        latent: Array,
        parameters: Parameters,
        compute_scale_log_prior: Callable[[Array], Array],
        stream: RandomStream,
    ) -> MixtureUpdate:
        """Take a Markov step of the latent variables, the parameters and τ, which would otherwise hold each other.

        `compute_scale_log_prior` gives the log prior density of a change in log τ.
        """
        raise NotImplementedError
