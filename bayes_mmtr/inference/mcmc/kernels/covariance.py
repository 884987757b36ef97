"""The steps for τ and the groups' covariance, with the groups' effects integrated out."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from bayes_mmtr.inference.mcmc.kernels.base import WALK_VARIATES, Kernel, KernelInfo, StepContext
from bayes_mmtr.inference.mcmc.target import ChainState, Position, Target
from bayes_mmtr.inference.mcmc.trajectory import (
    MAX_TREE_DEPTH,
    TREE_VARIATES,
    TrajectorySettings,
    sample_nuts_trajectory,
)
from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.linalg.compression import compress_blocks, is_compressible
from bayes_mmtr.linalg.deviance import prepare_for_gradients
from bayes_mmtr.linalg.layout import Blocks
from bayes_mmtr.model.terms.kronecker import rotation
from bayes_mmtr.model.terms.kronecker.jumps import JumpVariates, propose_jump
from bayes_mmtr.model.terms.kronecker.prior import GATE_POWER
from bayes_mmtr.montecarlo.metropolis import compute_acceptance_probability, sample_random_walk, select_state
from bayes_mmtr.montecarlo.stream import VariateCounts, sum_variate_counts

JUMPS_PER_AXIS = 4


def _get_gaussian_residuals(context: StepContext, state: ChainState) -> tuple[Blocks, Array]:
    """Return whitened, compressed blocks, and their residuals of everything but the groups' effects."""
    target, model = context.target, context.model
    if state.latent is None or (target.data and target.data.compression):
        blocks = (
            target.data.compression.blocks.merge_buckets()
            if target.data and target.data.compression
            else target.row_blocks
        )
        return blocks, blocks.compute_residuals(state.beta)
    assert target.data is not None
    if context.held_predictor:
        residuals, whitening = context.held_predictor
    else:
        conditional = context.get_conditional(state)
        residuals = conditional.data.blocks.compute_residuals(state.beta) - target.data.levels.multiply(
            state.latent.level_effects
        )
        whitening = conditional.whitening
    blocks = whitening.whiten_blocks(target.data.blocks._replace(rows=residuals[:, None]))
    if model.isotropic_design or any(map(is_compressible, blocks.layout.buckets)):
        blocks = compress_blocks(blocks, model.isotropic_design).blocks.merge_buckets()
    return blocks, blocks.rows[:, 0]


def _build_log_weight(context: StepContext, state: ChainState) -> Callable[[Position], Array] | None:
    """Return the pseudo-observations' log importance weight as a function of the position, if there are any."""
    if (latent := state.latent) is None or (noncentered := latent.noncentered) is None or context.held_predictor:
        return None
    residuals = context.get_conditional(state).compute_residuals(state.beta, latent.level_effects)
    return lambda position: context.build_conditional(state._replace(position=position)).sum_log_weights(
        residuals, noncentered, state.auxiliary
    )


def _list_factor_shapes(target: Target) -> list[tuple[int, int]]:
    sizes = target.model.slopes.shape if target.model.slopes else ()
    return [(size, len(axis.probabilities)) for size, axis in zip(sizes, target.axes, strict=True)]


class RotationKernel(Kernel):
    """Resamples what the likelihood cannot see of each factor L_k. Its acceptance rate is that of a new rotation."""

    name = "rotation"

    def count_variates(self, target: Target) -> VariateCounts:
        return sum_variate_counts(*(rotation.count_rotation_variates(*shape) for shape in _list_factor_shapes(target)))

    def update_position(self, context: StepContext, state: ChainState) -> tuple[ChainState, KernelInfo]:
        term = context.model.slopes
        assert term is not None
        position, has_slopes, rates = dict(state.position), term.compute_ratio(state.position[term.gate_site]) > 0, []
        for axis in term.list_axes():
            w, gate = position[axis.columns], position[axis.gate]
            position[axis.columns], position[axis.gate], rate = rotation.resample_rotation_and_scale(
                w, gate, axis.probabilities, has_slopes, context.stream
            )
            rates.append(rate)
        return state._replace(position=position), KernelInfo(jnp.array(rates, dtype=float).mean())


class RankJumpKernel(Kernel):
    """Proposes jumps in each axis by turns. A `RotationKernel` must follow it.

    The costly importance weight is only computed for jumps that the Gaussian model accepts (Christen and Fox 2005).
    """

    name = "rank_jumps"

    def count_variates(self, target: Target) -> VariateCounts:
        count, shapes = 1 + JUMPS_PER_AXIS * len(target.axes), _list_factor_shapes(target)
        return VariateCounts(count * (2 + 3 * len(shapes)), count * sum(rows + columns**2 for rows, columns in shapes))

    def update_position(self, context: StepContext, state: ChainState) -> tuple[ChainState, KernelInfo]:
        target, (blocks, residuals), compute_log_weight = (
            context.target,
            _get_gaussian_residuals(context, state),
            _build_log_weight(context, state),
        )
        layout, axes, count = prepare_for_gradients(blocks, False), target.axes, 1 + JUMPS_PER_AXIS * len(target.axes)

        def try_jump(
            current: tuple[Position, Array, Array], inputs: tuple[Array, Array, list[JumpVariates]]
        ) -> tuple[tuple, Array]:
            (position, log_likelihood, log_weight), (turn, thresholds, variates) = current, inputs

            def propose_in_axis(k: int) -> tuple[Position, Array]:
                w, gate, log_ratio = propose_jump(
                    position[axes[k].columns], position[axes[k].gate], axes[k].probabilities, variates[k]
                )
                return position | {axes[k].columns: w, axes[k].gate: gate}, log_ratio

            branches = [partial(propose_in_axis, k) for k in range(len(axes))]
            proposed, log_ratio = jax.lax.switch(turn + 1, [lambda: (position, jnp.zeros(())), *branches])
            new_log_likelihood, new_log_weight = target.compute_log_marginal(layout, residuals, proposed), log_weight
            accepted = jnp.log(thresholds[0]) < log_ratio + new_log_likelihood - log_likelihood
            if compute_log_weight is not None:
                new_log_weight = jax.lax.cond(accepted, compute_log_weight, lambda _: log_weight, proposed)
                accepted &= jnp.log(thresholds[1]) < new_log_weight - log_weight
            return select_state(accepted, (proposed, new_log_likelihood, new_log_weight), current), accepted

        # A first turn for no axis evaluates the likelihood at the start, so that it is compiled only once.
        turns, lowest = np.append(-1, np.arange(count - 1) % len(axes)), jnp.array(-jnp.inf, float)
        variates = [JumpVariates.from_stream(context.stream, count, *shape) for shape in _list_factor_shapes(target)]
        (position, *_), accepted = jax.lax.scan(
            try_jump, (state.position, lowest, lowest), (turns, context.stream.draw_uniform(count, 2), variates)
        )
        return state._replace(position=position), KernelInfo(accepted[1:].mean(dtype=float))


class ScaleKernel(Kernel):
    """A random walk on the terms' sizes, with η held. Slopes that the data rule out shorten a trajectory's steps."""

    name = "scales"

    def count_variates(self, target: Target) -> VariateCounts:
        return VariateCounts(WALK_VARIATES * len(target.scale_sites))

    def update_position(self, context: StepContext, state: ChainState) -> tuple[ChainState, KernelInfo]:
        target, (blocks, residuals) = context.target, _get_gaussian_residuals(context, state)

        def build_position(point: Array) -> Position:
            return state.position | dict(zip(target.scale_sites, point, strict=True))

        def compute_log_density(point: Array) -> Array:
            position = build_position(point)
            return target.compute_scale_log_prior(position) + target.compute_log_marginal(
                blocks.layout, residuals, position
            )

        start = jnp.stack([state.position[site] for site in target.scale_sites])
        point, rate = sample_random_walk(
            compute_log_density, start, blocks.layout.row_count**-0.5, 1.5, 6, context.stream
        )
        return state._replace(position=build_position(point)), KernelInfo(rate)


class HamiltonianKernel(Kernel):
    """One NUTS trajectory, whose leaves are up to `steps_per_leaf` leapfrog steps apart.

    At `max_depth` 1 it is Hamiltonian Monte Carlo with a random path length. Under pseudo-observations or in single
    precision the trajectory is a proposal, which a Metropolis step corrects to the exact posterior.
    """

    name = "covariance"
    traced_fields = ("mass_root", "max_depth", "steps_per_leaf", "target_acceptance", "gate_speed")

    def __init__(self, mass_root: Array, target_acceptance: float, single_precision: bool = False) -> None:
        self.mass_root = mass_root  # (size, size) a square root of the inverse mass matrix
        self.max_depth, self.steps_per_leaf = np.int64(MAX_TREE_DEPTH), np.int64(1)
        self.target_acceptance, self.single_precision = np.float64(target_acceptance), single_precision
        self.gate_speed = np.float64(1)  # a multiplier of the steps in the rank gates

    def count_variates(self, target: Target) -> VariateCounts:
        return VariateCounts(TREE_VARIATES + 2, len(self.mass_root) + len(target.axes))

    def update_position(self, context: StepContext, state: ChainState) -> tuple[ChainState, KernelInfo]:
        target, stream, position = context.target, context.stream, state.position
        (blocks, residuals), compute_log_weight = (
            _get_gaussian_residuals(context, state),
            _build_log_weight(context, state),
        )
        # A gate's speed follows a noisy reading of its columns' length. With that reading in the target, this is exact.
        readings, speeds = {}, jax.tree.map(jnp.ones_like, position)
        for axis in target.axes:
            readings[axis.columns] = (
                rotation.compute_log_length(position[axis.columns]) + rotation.LENGTH_NOISE_SD * stream.draw_normal()
            )
            speeds[axis.gate] = self.gate_speed * jnp.exp(-readings[axis.columns] / GATE_POWER)
        root, (origin, unravel) = ravel_pytree(speeds)[0][:, None] * self.mass_root, ravel_pytree(position)
        layout = prepare_for_gradients(blocks, self.single_precision)

        def compute_potential_energy(offset: Array, layout: Array = layout) -> Array:
            point = unravel(origin + root @ offset)
            errors = (rotation.compute_log_length(point[name]) - reading for name, reading in readings.items())
            return (
                target.compute_potential_energy(layout, residuals, point)
                + sum((error / rotation.LENGTH_NOISE_SD) ** 2 for error in errors) / 2
            )

        # A path of one length could match a period of the motion, and go nowhere.
        step_count = jnp.ceil(self.steps_per_leaf * (0.5 + stream.draw_uniform() / 2)).astype(int)
        settings = TrajectorySettings(jnp.exp(state.step_size.log_step), step_count, self.max_depth)
        offset, potential_change, statistics = sample_nuts_trajectory(
            compute_potential_energy, len(origin), settings, stream
        )
        proposed, rate = unravel(origin + root @ offset), statistics["acceptance_rate"]
        if compute_log_weight is not None or self.single_precision:

            def compute_exact_part(offset: Array) -> Array:
                log_weight = compute_log_weight(unravel(origin + root @ offset)) if compute_log_weight else 0.0
                return log_weight - (compute_potential_energy(offset, blocks.layout) if self.single_precision else 0.0)

            before, after = jax.lax.map(compute_exact_part, jnp.stack([0 * offset, offset]))
            statistics["correction_rate"] = compute_acceptance_probability(
                after - before + self.single_precision * potential_change
            )
            proposed, rate = (
                select_state(stream.draw_uniform() < statistics["correction_rate"], proposed, position),
                rate * statistics["correction_rate"],
            )
        return state._replace(position=proposed), KernelInfo(rate, 0.0, statistics)
