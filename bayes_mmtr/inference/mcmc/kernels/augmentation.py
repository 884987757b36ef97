"""The weights of an exact data augmentation.

A few binary rows leave a group's effects far from normal, so frozen pseudo-observations would have nearly all their
proposals rejected there.
"""

import jax.numpy as jnp

from bayes_mmtr.inference.mcmc.conditional import count_noncentered_variates
from bayes_mmtr.inference.mcmc.kernels.base import WALK_VARIATES, Kernel, KernelInfo, StepContext
from bayes_mmtr.inference.mcmc.target import AUGMENTATION, ChainState, Target
from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.montecarlo.metropolis import sample_random_walk
from bayes_mmtr.montecarlo.stream import VariateCounts, sum_variate_counts


class AugmentationKernel(Kernel):
    """Multiplies β and the groups' effects by one factor with the weights integrated out, and then draws new weights.

    If the effects can separate successes from failures, y barely constrains that factor, but the old weights would.
    """

    name = "augmentation"

    def count_variates(self, target: Target) -> VariateCounts:
        assert target.data is not None and target.augmentation is not None
        own = VariateCounts(WALK_VARIATES, count_noncentered_variates(target.model, target.data))
        return sum_variate_counts(own, target.augmentation.count_variates(len(target.data.groups)))

    def update_position(self, context: StepContext, state: ChainState) -> tuple[ChainState, KernelInfo]:
        target, conditional, prior, latent = (
            context.target,
            context.get_conditional(state),
            context.model.coefficient_prior,
            state.latent,
        )
        assert target.augmentation is not None and prior is not None and latent is not None
        of_levels = conditional.data.levels.multiply(latent.level_effects)
        residuals = conditional.compute_residuals(state.beta, latent.level_effects)
        eta = (
            conditional.compute_eta(
                conditional.solver.compute_noise(residuals, conditional.draw_noncentered(context.stream))
            )
            - of_levels
        )

        def compute_log_density(log_factor: Array) -> Array:
            log_prior = (
                prior.rescale(state.beta, state.prior_state, log_factor)[1]
                + target.rescale_noise(state.position, -log_factor)[1]
            )
            return (
                log_prior
                + conditional.compute_log_kernels(jnp.exp(log_factor) * eta + of_levels, state.auxiliary).sum()
            )

        log_factor, rate = sample_random_walk(
            compute_log_density, jnp.zeros(()), 2 / len(eta) ** 0.5, 1.0, 4, context.stream
        )
        weights = target.augmentation.draw_weights(
            jnp.exp(log_factor) * eta + of_levels + conditional.data.observations.offset, context.stream
        )
        moved = state._replace(
            beta=jnp.exp(log_factor) * state.beta,
            prior_state=prior.rescale(state.beta, state.prior_state, log_factor)[0],
            position=target.rescale_noise(state.position, -log_factor)[0],
            latent=latent._replace(mixtures={AUGMENTATION: weights}),
        )
        return moved, KernelInfo(rate)
