"""`Kernel`: one Markov step that leaves the posterior invariant. A draw applies a list of them in turn."""

from typing import Any, NamedTuple

import jax

from bayes_mmtr.inference.mcmc.conditional import ConditionalGaussian
from bayes_mmtr.inference.mcmc.target import ChainState, Target
from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.linalg.whitening import WhiteningOperator
from bayes_mmtr.model.component import Component
from bayes_mmtr.montecarlo.stream import RandomStream, VariateCounts

WALK_VARIATES = 48  # uniform ones for each parameter of a random walk, of up to 15 steps


class KernelInfo(NamedTuple):
    acceptance_rate: Array = 1.0  # 1 for a Gibbs step
    solver_residual: Array = 0.0  # an iterative solver's residual over its tolerance; above 1, it failed
    statistics: dict[str, Array] | None = None  # anything else to record


class HeldPredictor(NamedTuple):
    """The sum of the groups' and the rows' effects. Given that, the rows' effects are a Gaussian model's residuals."""

    values: Array  # (N,)
    whitening: WhiteningOperator


class StepContext:
    """What the kernels of one draw share while it is traced."""

    def __init__(self, target: Target, stream: RandomStream) -> None:
        self.target, self.model, self.stream, self._cache = target, target.model, stream, dict[Any, Any]()
        self.held_predictor: HeldPredictor | None = None

    def build_conditional(self, state: ChainState) -> ConditionalGaussian:
        target = self.target
        assert target.data is not None and state.latent is not None
        tau, covariance, _ = target.evaluate_covariance(state.position)
        return ConditionalGaussian(
            target.model, target.data, tau, covariance, state.auxiliary, state.latent.mixtures, target.augmentation
        )

    def get_conditional(self, state: ChainState) -> ConditionalGaussian:
        """Return `build_conditional`, cached for each covariance. Do not call it in a compiled loop."""
        assert state.latent is not None
        leaves = jax.tree.leaves((state.position, state.latent.mixtures, state.auxiliary.get("rho")))
        if (key := tuple(map(id, leaves))) not in self._cache:
            self._cache[key] = leaves, self.build_conditional(state)  # holding the leaves keeps their identities unique
        return self._cache[key][1]


class Kernel(Component):
    def count_variates(self, target: Target) -> VariateCounts:
        raise NotImplementedError

    def update_position(self, context: StepContext, state: ChainState) -> tuple[ChainState, KernelInfo]:
        raise NotImplementedError
