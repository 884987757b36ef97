"""The steps for the random effects that are not integrated out, and for the parameters that depend on them."""

import jax
import jax.numpy as jnp

from bayes_mmtr.inference.mcmc.conditional import count_group_variates, count_level_variates, list_scalar_level_terms
from bayes_mmtr.inference.mcmc.kernels.base import WALK_VARIATES, Kernel, KernelInfo, StepContext
from bayes_mmtr.inference.mcmc.target import ChainState, Target
from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.linalg.whitening import WhiteningOperator
from bayes_mmtr.model.component import Parameters, ParameterTransform
from bayes_mmtr.montecarlo.metropolis import sample_random_walk
from bayes_mmtr.montecarlo.stream import VariateCounts


class LevelEffectsKernel(Kernel):
    """Draws all level effects u at once, with the groups' effects integrated out."""

    name = "level_effects"

    def count_variates(self, target: Target) -> VariateCounts:
        assert target.data is not None
        return count_level_variates(target.model, target.data)

    def update_position(self, context: StepContext, state: ChainState) -> tuple[ChainState, KernelInfo]:
        conditional, latent, rate = context.get_conditional(state), state.latent, 1.0
        assert latent is not None
        sds, residuals = (
            context.model.compute_level_sds(state.auxiliary)[conditional.data.levels.terms],
            conditional.compute_residuals(state.beta),
        )
        mean, deviation, residual = conditional.draw_level_effects(
            sds, state.auxiliary, residuals, context.stream, latent.noncentered is not None
        )
        if latent.noncentered is not None:
            residuals -= conditional.whiten_level_effects(mean)
            current = latent.level_effects - mean
            deviation, rate = conditional.update_level_deviation(
                residuals, current, deviation, latent.noncentered, state.auxiliary, context.stream
            )
        effects, noncentered = mean + deviation, latent.noncentered
        if noncentered is not None and list_scalar_level_terms(context.model):
            residuals -= conditional.whiten_level_effects(deviation)
            effects, noncentered = conditional.update_single_levels(
                sds, effects, residuals, noncentered, state.auxiliary, context.stream
            )
        latent = latent._replace(level_effects=effects, noncentered=noncentered)
        return state._replace(latent=latent), KernelInfo(rate, residual)


class LevelScaleKernel(Kernel):
    """Moves each σ with u held, which suits levels with many rows, and then with u / σ held (Yu and Meng 2011)."""

    name = "level_scales"

    def count_variates(self, target: Target) -> VariateCounts:
        return VariateCounts(2 * WALK_VARIATES * len(target.model.level_terms))

    def update_position(self, context: StepContext, state: ChainState) -> tuple[ChainState, KernelInfo]:
        conditional, latent, terms, stream = (
            context.get_conditional(state),
            state.latent,
            context.model.level_terms,
            context.stream,
        )
        assert latent is not None
        transform = ParameterTransform({term.sd_site: term.get_sd_prior() for term in terms})  # the logs of the SDs
        term_index, norms = conditional.data.levels.terms, jnp.array([term.design_norm for term in terms])
        is_member = term_index == jnp.arange(len(terms))[:, None]
        innovations = context.model.build_level_whitening(conditional.data.levels, state.auxiliary).apply(
            latent.level_effects
        )
        counts, squares = is_member.sum(axis=1), norms**2 * (is_member @ innovations**2)

        def compute_centered_density(logs: Array) -> Array:
            return transform.compute_log_prior(logs) - counts @ logs - squares @ jnp.exp(-2 * logs) / 2

        logs, rate = sample_random_walk(
            compute_centered_density, transform.unconstrain(state.auxiliary), counts**-0.5, 3 * counts**-0.5, 10, stream
        )
        standardized, residuals = (
            latent.level_effects * jnp.exp(-logs)[term_index],
            conditional.compute_residuals(state.beta),
        )
        columns = jax.vmap(conditional.whiten_level_effects)(is_member * standardized)
        solved = jax.vmap(conditional.solver.solve)(columns)
        scores, curvature = solved @ residuals, solved @ columns.T

        def compute_noncentered_density(logs: Array) -> Array:
            return transform.compute_log_prior(logs) + jnp.exp(logs) @ (scores - curvature @ jnp.exp(logs) / 2)

        proposed, _ = sample_random_walk(compute_noncentered_density, logs, len(residuals) ** -0.5, 3.0, 12, stream)
        if (noncentered := latent.noncentered) is not None:
            before, after = (
                conditional.sum_log_weights(residuals - jnp.exp(at) @ columns, noncentered, state.auxiliary)
                for at in (logs, proposed)
            )
            proposed = jnp.where(jnp.log(stream.draw_uniform()) < after - before, proposed, logs)
        latent = latent._replace(level_effects=standardized * jnp.exp(proposed)[term_index])
        return state._replace(auxiliary=state.auxiliary | transform.constrain(proposed), latent=latent), KernelInfo(
            rate
        )


class LevelCorrelationKernel(Kernel):
    """Moves each autoregressive term's ρ and σ together with u held, and then with u's innovations over σ held."""

    name = "level_correlations"

    def count_variates(self, target: Target) -> VariateCounts:
        return VariateCounts(2 * WALK_VARIATES * len(target.model.autoregressive_terms))

    def update_position(self, context: StepContext, state: ChainState) -> tuple[ChainState, KernelInfo]:
        conditional, latent, model, stream = context.get_conditional(state), state.latent, context.model, context.stream
        assert latent is not None
        levels, terms = conditional.data.levels, model.autoregressive_terms
        transform = ParameterTransform(
            {site: prior for term in terms for site, prior in term.get_shape_priors().items()}
        )
        scale_transform = ParameterTransform({term.sd_site: term.get_sd_prior() for term in terms})
        residuals, fraction = conditional.compute_residuals(state.beta), stream.draw_uniform()

        def build_prior(point: Array, origin: Parameters) -> tuple[Parameters, WhiteningOperator, Array, Array]:
            """σ follows ρ part of the way to the same innovation variance, which is a shear of unit Jacobian."""
            moved = origin | transform.constrain(point)
            for term in terms:
                ratio = (1 - origin[term.rho_site] ** 2) / (1 - moved[term.rho_site] ** 2)
                moved[term.sd_site] = origin[term.sd_site] * ratio ** (fraction / 2)
            log_prior = transform.compute_log_prior(point) + scale_transform.compute_log_prior(
                scale_transform.unconstrain(moved)
            )
            return (
                moved,
                model.build_level_whitening(levels, moved),
                model.compute_level_sds(moved)[levels.terms],
                log_prior,
            )

        def compute_centered_density(point: Array) -> Array:
            _, prior, sds, log_prior = build_prior(point, state.auxiliary)
            deviances = prior.apply(latent.level_effects / sds) ** 2 + prior.log_determinants + 2 * jnp.log(sds)
            return log_prior - deviances.sum() / 2

        step = 4 / len(levels.terms) ** 0.5
        point, rate = sample_random_walk(
            compute_centered_density, transform.unconstrain(state.auxiliary), step, 2.0, 12, stream
        )
        auxiliary, prior, sds, _ = build_prior(point, state.auxiliary)
        innovations = prior.apply(latent.level_effects / sds)

        def build_effects(point: Array) -> tuple[Parameters, Array, Array]:
            moved, prior, sds, log_prior = build_prior(point, auxiliary)
            return moved, sds * prior.solve(innovations), log_prior

        def compute_noncentered_density(point: Array) -> Array:
            _, effects, log_prior = build_effects(point)
            remainder = residuals - conditional.whiten_level_effects(effects)
            log_density = log_prior - remainder @ conditional.solver.solve(remainder) / 2
            if latent.noncentered is None:
                return log_density
            return log_density + conditional.sum_log_weights(remainder, latent.noncentered, auxiliary)

        auxiliary, effects, _ = build_effects(
            sample_random_walk(compute_noncentered_density, point, step, 2.0, 4, stream)[0]
        )
        return state._replace(auxiliary=auxiliary, latent=latent._replace(level_effects=effects)), KernelInfo(rate)


class GroupEffectsKernel(Kernel):
    """Moves the groups' noncentred effects under pseudo-observations, and records the moments that refit those."""

    name = "group_effects"

    def count_variates(self, target: Target) -> VariateCounts:
        assert target.data is not None
        return count_group_variates(target.model, target.data)

    def update_position(self, context: StepContext, state: ChainState) -> tuple[ChainState, KernelInfo]:
        conditional, latent = context.get_conditional(state), state.latent
        assert latent is not None and latent.noncentered is not None
        residuals = conditional.compute_residuals(state.beta, latent.level_effects)
        noncentered, noise, rate = conditional.update_noncentered(
            residuals, latent.noncentered, state.auxiliary, context.stream
        )
        latent = conditional.accumulate_moments(noise, latent._replace(noncentered=noncentered), state.auxiliary)
        return state._replace(latent=latent), KernelInfo(rate)


class FamilyKernel(Kernel):
    """Moves the family's parameters by a random walk, given η."""

    name = "family"

    def count_variates(self, target: Target) -> VariateCounts:
        return VariateCounts(WALK_VARIATES * ParameterTransform(target.model.family.get_priors()).size)

    def update_position(self, context: StepContext, state: ChainState) -> tuple[ChainState, KernelInfo]:
        conditional, latent, transform = (
            context.get_conditional(state),
            state.latent,
            ParameterTransform(context.model.family.get_priors()),
        )
        assert latent is not None and latent.noncentered is not None
        residuals = conditional.compute_residuals(state.beta, latent.level_effects)
        eta = conditional.compute_eta(conditional.solver.compute_noise(residuals, latent.noncentered))

        def compute_log_density(point: Array) -> Array:
            return conditional.compute_log_densities(
                eta, transform.constrain(point)
            ).sum() + transform.compute_log_prior(point)

        start, step_count = transform.unconstrain(state.auxiliary), min(5 * transform.size, 15)
        point, rate = sample_random_walk(
            compute_log_density, start, 2 / len(eta) ** 0.5, 3.0, step_count, context.stream
        )
        return state._replace(auxiliary=state.auxiliary | transform.constrain(point)), KernelInfo(rate)
