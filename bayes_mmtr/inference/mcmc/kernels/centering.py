"""A pair of steps between which η is held, so that the groups' covariance moves with the rows' effects integrated out.

Large effects of single rows would otherwise hold it in place: they absorb whatever the groups' terms leave. This is for
a family without a residual scale, whose likelihood depends on η alone.
"""

import jax.numpy as jnp

from bayes_mmtr.inference.mcmc.conditional import count_noncentered_variates
from bayes_mmtr.inference.mcmc.kernels.base import HeldPredictor, Kernel, KernelInfo, StepContext
from bayes_mmtr.inference.mcmc.target import ChainState, Target
from bayes_mmtr.linalg.solver import MarginalSolver
from bayes_mmtr.linalg.whitening import WhiteningOperator
from bayes_mmtr.montecarlo.stream import VariateCounts


class HoldPredictorKernel(Kernel):
    name = "hold_predictor"

    def count_variates(self, target: Target) -> VariateCounts:
        assert target.data is not None
        return VariateCounts(0, 2 * count_noncentered_variates(target.model, target.data))

    def update_position(self, context: StepContext, state: ChainState) -> tuple[ChainState, KernelInfo]:
        conditional, latent, columns = context.get_conditional(state), state.latent, context.target.row_columns
        assert latent is not None
        residuals, levels = conditional.compute_residuals(state.beta, latent.level_effects), conditional.data.levels
        noise = conditional.solver.compute_noise(
            residuals, latent.noncentered or conditional.draw_noncentered(context.stream)
        )
        prior = context.model.build_level_whitening(levels, state.auxiliary)
        sds = context.model.compute_level_sds(state.auxiliary)[levels.terms]
        whitening = WhiteningOperator(*(None if band is None else (band / sds)[columns] for band in prior))
        values = (residuals - noise) / conditional.whitening.diagonal + latent.level_effects[columns]
        context.held_predictor = HeldPredictor(values, whitening)
        return state, KernelInfo()


class ReleasePredictorKernel(HoldPredictorKernel):
    """Splits the held sum into new effects of the groups and of the rows."""

    name = "release_predictor"

    def update_position(self, context: StepContext, state: ChainState) -> tuple[ChainState, KernelInfo]:
        conditional, latent, held = context.get_conditional(state), state.latent, context.held_predictor
        assert latent is not None and held is not None
        context.held_predictor, data, covariance = None, conditional.data, conditional.solver.covariance
        solver, variates = (
            MarginalSolver(data.blocks.layout, covariance, held.whitening),
            conditional.draw_noncentered(context.stream),
        )
        of_groups = solver.draw_effects(
            held.whitening.apply(held.values), solver.orient_variates(variates), variates.noise
        )
        of_rows = held.values - conditional.solver.multiply_effects(of_groups) / conditional.whitening.diagonal
        latent = latent._replace(
            level_effects=jnp.asarray(latent.level_effects).at[context.target.row_columns].set(of_rows)
        )
        if latent.noncentered is not None:
            residuals = conditional.compute_residuals(state.beta, latent.level_effects)
            noncentered = conditional.solver.match_effects(
                conditional.draw_noncentered(context.stream), residuals, of_groups
            )
            latent = latent._replace(noncentered=noncentered)
        return state._replace(latent=latent), KernelInfo()
