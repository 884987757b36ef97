"""The steps for the structure of the residuals: their learned precisions, and their serial correlation."""

import jax.numpy as jnp

from bayes_mmtr.inference.mcmc.conditional import count_noncentered_variates
from bayes_mmtr.inference.mcmc.kernels.base import WALK_VARIATES, Kernel, KernelInfo, StepContext
from bayes_mmtr.inference.mcmc.target import ChainState, Position, Target
from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.model.component import Parameters, ParameterTransform
from bayes_mmtr.montecarlo.metropolis import sample_random_walk
from bayes_mmtr.montecarlo.stream import VariateCounts, sum_variate_counts


class ScaleMixtureKernel(Kernel):
    """Draws the noise once, and lets each scale mixture take its own step, in which τ moves too."""

    name = "scale_mixtures"

    def count_variates(self, target: Target) -> VariateCounts:
        data = target.data
        assert data is not None
        counts = (mixture.count_variates(len(data.groups), data.group_count) for mixture in target.model.scale_mixtures)
        return sum_variate_counts(VariateCounts(0, count_noncentered_variates(target.model, data)), *counts)

    def update_position(self, context: StepContext, state: ChainState) -> tuple[ChainState, KernelInfo]:
        conditional, latent, rates = context.get_conditional(state), state.latent, list[Array]()
        assert latent is not None
        residuals, groups = conditional.compute_residuals(state.beta, latent.level_effects), conditional.data.groups
        squares = conditional.solver.compute_noise(residuals, conditional.draw_noncentered(context.stream)) ** 2
        position, auxiliary, mixtures = state.position, state.auxiliary, dict(latent.mixtures)
        for mixture in context.model.scale_mixtures:

            def compute_scale_log_prior(log_scale: Array, position: Position = position) -> Array:
                return context.target.rescale_noise(position, log_scale)[1]

            squares /= mixture.compute_precisions(mixtures[mixture.name], groups)
            update = mixture.update_state(
                squares, groups, mixtures[mixture.name], auxiliary, compute_scale_log_prior, context.stream
            )
            squares *= mixture.compute_precisions(update.latent, groups) * jnp.exp(-2 * update.log_scale)
            position, auxiliary = (
                context.target.rescale_noise(position, update.log_scale)[0],
                auxiliary | update.parameters,
            )
            mixtures[mixture.name], rates = update.latent, [*rates, update.acceptance_rate]
        return state._replace(
            position=position, auxiliary=auxiliary, latent=latent._replace(mixtures=mixtures)
        ), KernelInfo(jnp.array(rates).min())


class SerialCorrelationKernel(Kernel):
    """Moves ρ with the groups' effects integrated out. τ follows it part of the way to the same innovation variance."""

    name = "serial_correlation"

    def count_variates(self, target: Target) -> VariateCounts:
        return VariateCounts(WALK_VARIATES)

    def update_position(self, context: StepContext, state: ChainState) -> tuple[ChainState, KernelInfo]:
        target, model, conditional = context.target, context.model, context.get_conditional(state)
        assert model.serial is not None and state.latent is not None
        data, transform, fraction = (
            conditional.data,
            ParameterTransform(model.serial.get_priors()),
            context.stream.draw_uniform(),
        )
        residuals = data.blocks.compute_residuals(state.beta) - data.levels.multiply(state.latent.level_effects)

        def evaluate_at(point: Array) -> tuple[Position, Parameters, Array]:
            parameters = transform.constrain(point)
            log_scale = (
                fraction * (jnp.log1p(-(state.auxiliary["rho"] ** 2)) - jnp.log1p(-(parameters["rho"] ** 2))) / 2
            )
            position, log_prior = target.rescale_noise(state.position, log_scale)
            return position, parameters, log_prior + transform.compute_log_prior(point)

        def compute_log_density(point: Array) -> Array:
            position, parameters, log_prior = evaluate_at(point)
            whitening = model.build_whitening(data.weights, data.gaps, parameters, conditional.precisions)
            rows, layout = whitening.whiten_blocks(data.blocks._replace(rows=residuals))
            return (
                log_prior + target.compute_log_marginal(layout, rows, position) - whitening.log_determinants.sum() / 2
            )

        step = 10 / len(residuals) ** 0.5
        point, rate = sample_random_walk(
            compute_log_density, transform.unconstrain(state.auxiliary), step, 4 * step, 2, context.stream
        )
        position, parameters, _ = evaluate_at(point)
        return state._replace(position=position, auxiliary=state.auxiliary | parameters), KernelInfo(rate)
