"""The Gaussian model of all rows under one set of parameters and weights, and the moves of the effects within it.

A family without a residual scale is sampled exactly around frozen pseudo-observations. The groups' effects are held in
noncentred form, so they follow the parameters as they would in that Gaussian model. Any of its reversible moves is
then a proposal, and only the approximation's error, a log importance weight, decides whether it is accepted.
"""

from dataclasses import replace
from math import prod

import jax
import jax.numpy as jnp
import numpy as np

from bayes_mmtr.inference.mcmc.target import AUGMENTATION, LatentState
from bayes_mmtr.linalg.backend import Array, multiply_leading_axes
from bayes_mmtr.linalg.compression import compress_blocks
from bayes_mmtr.linalg.factors import RelativeCovariance
from bayes_mmtr.linalg.solver import MarginalSolver, NoncenteredEffects
from bayes_mmtr.model.component import Parameters
from bayes_mmtr.model.data import ModelData
from bayes_mmtr.model.families.base import Augmentation, compute_pseudo_observations
from bayes_mmtr.model.model import Model
from bayes_mmtr.montecarlo.metropolis import MAX_SLICE_SHRINKS, sample_elliptical_slice
from bayes_mmtr.montecarlo.stream import RandomStream, VariateCounts

NONCENTERED_STEP_COUNT = 3
SINGLE_LEVEL_SWEEPS = 4
RANDOM_WALK_SCALE = 2.4  # conditional SDs: the most efficient step in one dimension


def count_effect_variates(model: Model) -> int:
    """Return the width of `NoncenteredEffects.effects`."""
    return max(sum(prod(term.shape) for term in model.group_terms), 1)


def count_noncentered_variates(model: Model, data: ModelData) -> int:
    return data.group_count * count_effect_variates(model) + len(data.groups)


def list_scalar_level_terms(model: Model) -> list[int]:
    """Return the indices of the level terms that `update_single_levels` moves: those with one effect in each row."""
    return [
        k for k, term in enumerate(model.level_terms) if prod(term.shape) == 1 and not model.family.has_residual_scale
    ]


def count_level_variates(model: Model, data: ModelData) -> VariateCounts:
    of_steps = 2 * SINGLE_LEVEL_SWEEPS * len(list_scalar_level_terms(model)) * (level_count := len(data.levels.terms))
    return VariateCounts(
        MAX_SLICE_SHRINKS + 2 + of_steps, count_noncentered_variates(model, data) + level_count + of_steps
    )


def count_group_variates(model: Model, data: ModelData) -> VariateCounts:
    return VariateCounts(
        2 * (NONCENTERED_STEP_COUNT + 1) * data.group_count,
        NONCENTERED_STEP_COUNT * count_noncentered_variates(model, data),
    )


def initialize_latent_state(model: Model, data: ModelData, precisions: dict[str, np.ndarray]) -> LatentState:
    """Return zero effects, and the latent variables of the scale mixtures for any `precisions` (N,) that are known."""
    row_count = len(data.groups)
    mixtures = {
        each.name: each.initialize_latent(precisions.get(each.name, np.ones(row_count)), data.groups)
        for each in model.scale_mixtures
    }
    if model.family.has_residual_scale:
        return LatentState(np.zeros(len(data.levels.terms)), mixtures, None, None)
    noncentered = NoncenteredEffects(np.zeros((data.group_count, count_effect_variates(model))), np.zeros(row_count))
    return LatentState(np.zeros(len(data.levels.terms)), mixtures, noncentered, np.zeros((4, row_count)))


def freeze_pseudo_observations(model: Model, data: ModelData, moments: np.ndarray | None = None) -> ModelData:
    """Return `data` compressed once, with pseudo-observations that match the mean gradient and curvature in `moments`.

    Level effects need the whole rows at each step of their solver, so with them nothing is compressed.
    """
    if moments is not None:
        response, weights = compute_pseudo_observations(*moments[1:] / moments[0])
        data = replace(
            data,
            blocks=data.blocks._replace(rows=np.column_stack([data.blocks.rows[:, :-1], response])),
            weights=weights,
        )
    if model.family.has_residual_scale or model.level_terms:
        return data
    whitened = model.build_whitening(data.weights, data.gaps, {}).whiten_blocks(data.blocks)
    return replace(data, compression=compress_blocks(whitened, model.isotropic_design))


class ConditionalGaussian:
    """Residuals and noise are whitened and over τ. `auxiliary` holds the parameters of the family and the residuals."""

    def __init__(
        self,
        model: Model,
        data: ModelData,
        tau: Array,
        covariance: RelativeCovariance,
        auxiliary: Parameters,
        mixtures: dict[str, Array],
        augmentation: Augmentation | None = None,
    ) -> None:
        self.precisions: Array = prod(
            each.compute_precisions(mixtures[each.name], data.groups) for each in model.scale_mixtures
        )
        if augmentation:
            self.precisions = mixtures[AUGMENTATION]
            response = augmentation.compute_response(data.observations.y, self.precisions) - data.observations.offset
            data = replace(
                data, blocks=data.blocks._replace(rows=jnp.asarray(data.blocks.rows).at[:, -1].set(response))
            )
        self.model, self.data, self.tau = model, data, tau
        self.whitening = model.build_whitening(data.weights, data.gaps, auxiliary, self.precisions)
        self.solver = MarginalSolver(data.blocks.layout, covariance, self.whitening, data.compression)
        self.solver.factorizations  # noqa: B018  # now, since a value first computed in a compiled loop cannot leave it

    def whiten_level_effects(self, effects: Array) -> Array:
        return self.whitening.apply(self.data.levels.multiply(effects)) / self.tau

    def compute_residuals(self, beta: Array, level_effects: Array = None) -> Array:
        residuals = self.data.blocks.compute_residuals(beta)
        return (
            self.whitening.apply(
                residuals if level_effects is None else residuals - self.data.levels.multiply(level_effects)
            )
            / self.tau
        )

    def draw_noncentered(self, stream: RandomStream, *count: int) -> NoncenteredEffects:
        effects = stream.draw_normal(*count, self.data.group_count, count_effect_variates(self.model))
        return NoncenteredEffects(effects, stream.draw_normal(*count, len(self.data.groups)))

    def compute_eta(self, noise: Array) -> Array:
        """Return η (N,) without the offset, from what the effects leave of the pseudo-observations."""
        return self.data.blocks.rows[:, -1] - noise / self.whitening.diagonal

    def compute_log_kernels(self, eta: Array, auxiliary: Parameters) -> Array:
        y, trials, offset, weights = self.data.observations
        return weights * self.model.family.compute_log_kernel(y, eta + offset, auxiliary, trials)

    def compute_log_densities(self, eta: Array, auxiliary: Parameters) -> Array:
        y, trials, offset, weights = self.data.observations
        return weights * self.model.family.build_distribution(eta + offset, auxiliary, trials).log_prob(y)

    def compute_log_weights(self, noise: Array, auxiliary: Parameters) -> Array:
        """Return the family's log likelihood less the pseudo-observations' (N,), up to a constant."""
        return self.compute_log_kernels(self.compute_eta(noise), auxiliary) + noise**2 / 2

    def sum_log_weights(self, residuals: Array, noncentered: NoncenteredEffects, auxiliary: Parameters) -> Array:
        return self.compute_log_weights(self.solver.compute_noise(residuals, noncentered), auxiliary).sum()

    def accumulate_moments(self, noise: Array, latent: LatentState, auxiliary: Parameters) -> LatentState:
        (y, trials, offset, weights), eta = self.data.observations, self.compute_eta(noise)
        gradient, curvature, _ = self.model.family.compute_derivatives(y, eta + offset, auxiliary, trials)
        return latent._replace(
            moments=latent.moments + jnp.stack([jnp.ones_like(eta), eta, weights * gradient, weights * curvature])
        )

    def draw_level_effects(
        self, sds: Array, auxiliary: Parameters, residuals: Array, stream: RandomStream, separately: Array
    ) -> tuple[Array, Array, Array]:
        """Return the Gaussian model's mean of u (q,), a draw about that mean, and the solver's residual.

        `residuals` include u. Unless `separately`, it returns zero and the sum of the two, at a third of the cost.
        """
        perturbation, variates = (
            self.solver.compute_prior_residuals(self.draw_noncentered(stream)),
            stream.draw_normal(len(sds)),
        )

        prior = self.model.build_level_whitening(self.data.levels, auxiliary)

        def solve(arguments: tuple[Array, Array]) -> tuple[Array, Array]:
            effects, residual = self.data.levels.solve_effects(self.solver, prior, sds / self.tau, *arguments)
            return sds * effects, residual

        if separately is False:
            return 0.0, *solve((residuals + perturbation, variates))
        sides = jnp.stack([separately * residuals, perturbation + ~jnp.asarray(separately) * residuals])
        (mean, deviation), solver_residuals = jax.lax.map(solve, (sides, jnp.stack([0 * variates, variates])))
        return mean, deviation, solver_residuals.max()

    def update_level_deviation(
        self,
        residuals: Array,
        deviation: Array,
        fresh: Array,
        noncentered: NoncenteredEffects,
        auxiliary: Parameters,
        stream: RandomStream,
    ) -> tuple[Array, Array]:
        """Move u's `deviation` from its Gaussian mean, which `residuals` exclude, and return whether it moved."""

        def compute_log_weight(deviation: Array) -> Array:
            return self.sum_log_weights(residuals - self.whiten_level_effects(deviation), noncentered, auxiliary)

        return sample_elliptical_slice(compute_log_weight, deviation, fresh, stream)

    def update_single_levels(
        self,
        sds: Array,
        effects: Array,
        residuals: Array,
        noncentered: NoncenteredEffects,
        auxiliary: Parameters,
        stream: RandomStream,
    ) -> tuple[Array, NoncenteredEffects]:
        """Move the level `effects` that `residuals` exclude one by one, under the family's own likelihood.

        With an effect for each row, the pseudo-observations' error allows only short steps in all of them at once. Here
        the even levels of a term move, and then the odd ones, which are independent given those. The groups' effects
        are held, so their noncentred values are shifted to match.
        """
        levels, prior = self.data.levels, self.model.build_level_whitening(self.data.levels, auxiliary)
        eta, diagonal = (
            self.compute_eta(self.solver.compute_noise(residuals, noncentered)),
            prior.compute_precision_bands()[0],
        )
        indicators = levels._replace(values=1.0 * (levels.values != 0))
        precisions = diagonal / sds**2 + levels._replace(values=levels.values**2).multiply_transpose(self.data.weights)
        masks = jnp.stack(
            [
                (levels.terms == k) & (jnp.arange(len(sds)) % 2 == parity)
                for k in list_scalar_level_terms(self.model)
                for parity in (0, 1)
            ]
            * SINGLE_LEVEL_SWEEPS
        )

        def take_step(state: tuple[Array, Array, Array], inputs: tuple[Array, Array, Array]) -> tuple[tuple, None]:
            (current, eta, kernels), (mask, normal, threshold) = state, inputs
            steps = mask * RANDOM_WALK_SCALE * normal / jnp.sqrt(precisions)
            proposed = self.compute_log_kernels(eta + levels.multiply(steps), auxiliary)
            of_prior = steps / sds * (prior.apply_transpose(prior.apply(current / sds)) + diagonal * steps / sds / 2)
            steps *= jnp.log(threshold) < indicators.multiply_transpose(proposed - kernels) - of_prior
            change = levels.multiply(steps)
            return (current + steps, eta + change, jnp.where(change != 0, proposed, kernels)), None

        start = effects, eta, self.compute_log_kernels(eta, auxiliary)
        inputs = masks, stream.draw_normal(*masks.shape), stream.draw_uniform(*masks.shape)
        moved = jax.lax.scan(take_step, start, inputs)[0][0]
        latent = self.solver.draw_effects(residuals, self.solver.orient_variates(noncentered), noncentered.noise)
        return moved, self.solver.match_effects(
            noncentered, residuals + self.whiten_level_effects(effects - moved), latent
        )

    def update_noncentered(
        self, residuals: Array, current: NoncenteredEffects, auxiliary: Parameters, stream: RandomStream
    ) -> tuple[NoncenteredEffects, Array, Array]:
        """Move each group's effects by Crank–Nicolson steps. Also return the noise and the acceptance rate."""
        groups, n, count = self.data.groups, self.data.group_count, NONCENTERED_STEP_COUNT + 1
        draws = jax.tree.map(
            lambda held, fresh: jnp.vstack([held[None], fresh]), current, self.draw_noncentered(stream, count - 1)
        )
        # The noise is linear in the noncentred values, so the steps only need to move the weights of their mixture.
        noises, center = (
            jax.vmap(self.solver.compute_noise, (None, 0))(0 * residuals, draws),
            self.solver.solve(residuals),
        )

        def compute_noise(weights: Array) -> Array:
            return center + (weights[:, groups] * noises).sum(axis=0)

        def take_step(
            state: tuple[Array, Array], variates: tuple[Array, Array, Array]
        ) -> tuple[tuple[Array, Array], Array]:
            (weights, log_weights), (fresh, angle, threshold) = state, variates
            proposed = jnp.cos(angle) * weights + jnp.sin(angle) * fresh[:, None]
            proposed_log_weights = self.data.sum_by_group(self.compute_log_weights(compute_noise(proposed), auxiliary))
            accepted = jnp.log(threshold) < proposed_log_weights - log_weights
            return (
                jnp.where(accepted, proposed, weights),
                jnp.where(accepted, proposed_log_weights, log_weights),
            ), accepted.mean(dtype=float)

        # The first step only evaluates the weights, the second is an independence proposal, and the rest are shorter.
        angles, thresholds = stream.draw_uniform(2, count, n)
        angles, start = (
            angles.at[0].set(0).at[1].set(1) * jnp.pi / 2,
            (jnp.outer(jnp.eye(count)[0], jnp.ones(n)), jnp.full(n, -jnp.inf)),
        )
        (weights, _), rates = jax.lax.scan(take_step, start, (jnp.eye(count), angles, thresholds))
        moved = NoncenteredEffects(
            multiply_leading_axes(weights, draws.effects).sum(axis=0), (weights[:, groups] * draws.noise).sum(axis=0)
        )
        return moved, compute_noise(weights), rates[1:].mean()
