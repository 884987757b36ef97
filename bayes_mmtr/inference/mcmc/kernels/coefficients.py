"""The step for β, with the groups' effects integrated out."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from numpyro import handlers

from bayes_mmtr.inference.mcmc.kernels.base import Kernel, KernelInfo, StepContext
from bayes_mmtr.inference.mcmc.target import ChainState, Position, Target
from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.linalg.deviance import compute_deviance
from bayes_mmtr.linalg.layout import Blocks
from bayes_mmtr.linalg.solver import MarginalSolver, compute_gram_in_chunks
from bayes_mmtr.model.priors.regression import CoefficientDraw, GramOperator
from bayes_mmtr.montecarlo.metropolis import compute_acceptance_probability, select_state
from bayes_mmtr.montecarlo.stream import VariateCounts, sum_variate_counts

AMPLE_ROWS_PER_COLUMN = 4  # from which β does not hold the variances in place
MAX_CHEAP_COLUMNS, MAX_CHEAP_ROWS = 64, 2000  # past either, a second Gram matrix costs more than it helps


def _draw_from_gram(
    context: StepContext, state: ChainState, blocks: Blocks, extra_rows: Array, is_proposal: bool
) -> tuple[CoefficientDraw, Position]:
    """Draw β, after a random-walk move of the variances, which β would hold in place where rows are few.

    `extra_rows` (q, C + 1) are whitened already. As a proposal the step is reversible, and moves only β.
    """
    target, stream, position, prior = context.target, context.stream, state.position, context.model.coefficient_prior
    assert prior is not None
    # Each variance takes a step of a size between what N rows would allow and what none would.
    (signs, exponents), threshold = stream.draw_uniform(2, len(target.scale_sites)), stream.draw_uniform()
    steps = 2.5 * (2 * signs - 1) * blocks.layout.row_count ** (-(exponents**2) / 2)
    pairs = {name: position[name] + jnp.append(0.0, step) for name, step in zip(target.scale_sites, steps, strict=True)}
    row_count, column_count = blocks.rows.shape
    is_costly = column_count > MAX_CHEAP_COLUMNS or (row_count > MAX_CHEAP_ROWS and target.data is not None)
    if is_proposal or (is_costly and row_count > AMPLE_ROWS_PER_COLUMN * column_count):
        pairs = {}

    def evaluate_at(scales: Position) -> tuple[Array, Array]:
        tau, covariance, _ = target.evaluate_covariance(position | scales)
        gram, log_determinant = compute_gram_in_chunks(blocks.layout, covariance, blocks.rows)
        deviance = compute_deviance(blocks.layout.row_count, tau**2, log_determinant, 0.0)
        return gram / tau**2 + extra_rows.T @ extra_rows, target.compute_scale_log_prior(
            position | scales
        ) - deviance / 2

    grams, log_weights = (
        jax.lax.map(evaluate_at, pairs) if pairs else jax.tree.map(lambda value: value[None], evaluate_at({}))
    )
    log_threshold = jnp.log(threshold) + log_weights[0] - log_weights[-1]
    drawn = prior.update_state(
        grams, log_threshold, state.beta, state.prior_state, stream, is_proposal & (threshold < 0.5)
    )
    return drawn, position | {name: values[drawn.gram_index] for name, values in pairs.items()}


def _draw_from_products(
    context: StepContext,
    state: ChainState,
    tau: Array,
    solver: MarginalSolver,
    multiply_rows: Callable[[Array], Array],
    extra_rows: Array,
) -> CoefficientDraw:
    """Draw β without forming the Gram matrix, which is costly for images. `multiply_rows` is v → [W, X, y] v."""
    stream, prior = context.stream, context.model.coefficient_prior
    assert prior is not None
    transposed = jax.linear_transpose(multiply_rows, extra_rows.sum(axis=0))

    def project(values: Array, extra_values: Array) -> Array:
        return transposed(solver.solve(values) / tau)[0] + extra_values @ extra_rows

    noise = project(solver.draw_residuals(stream.draw_normal), stream.draw_normal(len(extra_rows)))
    operator = GramOperator(lambda v: project(multiply_rows(v) / tau, extra_rows @ v), noise)
    return prior.update_state(
        context.target.gram[None] / tau**2, 0.0, state.beta, state.prior_state, stream, operator=operator
    )


class CoefficientKernel(Kernel):
    """Level effects move along with β to compensate for it. Where X is constant within a level, they would hold B."""

    name = "coefficients"

    def count_variates(self, target: Target) -> VariateCounts:
        assert target.model.coefficient_prior is not None
        layout, level_count = target.row_blocks.layout, len(target.data.levels.terms) if target.data else 0
        normal_count = 0
        if target.gram is not None:
            covariance = jax.eval_shape(handlers.seed(target.model.sample_covariance, 0))[1]
            rank = max(sum(factor.rank for factor in covariance.values()), 1)
            normal_count = (
                layout.shape.response_size + rank * sum(len(bucket.members) for bucket in layout.buckets) + level_count
            )
        return sum_variate_counts(
            VariateCounts(2 * len(target.scale_sites) + 2, normal_count),
            target.model.coefficient_prior.count_variates(),
        )

    def _update_with_constant_rows(
        self, context: StepContext, state: ChainState, blocks: Blocks
    ) -> tuple[CoefficientDraw, Position]:
        if context.target.gram is None:
            return _draw_from_gram(context, state, blocks, blocks.rows[:0], False)
        tau, covariance, _ = context.target.evaluate_covariance(state.position)
        solver = MarginalSolver(blocks.layout, covariance)
        return _draw_from_products(
            context, state, tau, solver, lambda v: blocks.rows @ v, blocks.rows[:0]
        ), state.position

    def update_position(self, context: StepContext, state: ChainState) -> tuple[ChainState, KernelInfo]:
        target, latent = context.target, state.latent
        if latent is None:
            drawn, position = self._update_with_constant_rows(context, state, target.row_blocks)
            moved = state._replace(beta=drawn.beta, prior_state=drawn.state, position=position)
            return moved, KernelInfo(1.0, drawn.solver_residual, {"inclusion": drawn.inclusion})
        conditional, position = context.get_conditional(state), state.position
        data, shifts = conditional.data, conditional.data.blocks.rows[:0]
        compensation, extra_rows = shifts[:, :-1], shifts
        if target.centering is not None:
            sds = context.model.compute_level_sds(state.auxiliary)[data.levels.terms]
            compensation = target.centering.evaluate_at(sds)
            shifts = jnp.column_stack([compensation, latent.level_effects + compensation @ state.beta])
            extra_rows = context.model.build_level_whitening(data.levels, state.auxiliary).apply(shifts / sds[:, None])

        def combine_rows(combine: Callable[[Array], Array]) -> Array:
            return combine(data.blocks.rows) - (data.levels.multiply(combine(shifts)) if len(shifts) else 0)

        if target.gram is not None:

            def multiply_rows(vector: Array) -> Array:
                return conditional.whitening.apply(combine_rows(lambda rows: rows @ vector))

            drawn = _draw_from_products(context, state, conditional.tau, conditional.solver, multiply_rows, extra_rows)
        else:
            centered = data.blocks._replace(rows=combine_rows(lambda rows: rows))
            blocks = (
                data.compression.blocks.merge_buckets()
                if data.compression
                else conditional.whitening.whiten_blocks(centered)
            )
            drawn, position = _draw_from_gram(context, state, blocks, extra_rows, latent.noncentered is not None)
        current = state.beta, state.prior_state, latent.level_effects
        proposed, rate, inclusion = (
            (drawn.beta, drawn.state, latent.level_effects + compensation @ (state.beta - drawn.beta)),
            1.0,
            drawn.inclusion,
        )
        if latent.noncentered is not None:
            before, after = (
                conditional.sum_log_weights(
                    conditional.compute_residuals(beta, effects), latent.noncentered, state.auxiliary
                )
                for beta, _, effects in (current, proposed)
            )
            proposed = select_state(
                context.stream.draw_uniform() < (rate := compute_acceptance_probability(after - before)),
                proposed,
                current,
            )
            inclusion = (proposed[0] != 0) * 1.0
        moved = state._replace(
            beta=proposed[0],
            prior_state=proposed[1],
            position=position,
            latent=latent._replace(level_effects=proposed[2]),
        )
        return moved, KernelInfo(rate, drawn.solver_residual, {"inclusion": inclusion})
