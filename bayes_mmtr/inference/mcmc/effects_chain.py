"""The random effects and the pointwise likelihoods, for given draws of the parameters. The main chains keep neither.

With normal noise one sweep is an exact draw. Otherwise the sweeps form a chain of their own that follows the draws. It
takes as many sweeps for each as its measured autocorrelation calls for, and reports if that is not enough.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import ceil, prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayes_mmtr.inference.effects import add_level_effects, compute_group_effects
from bayes_mmtr.inference.mcmc.chains import get_batch_size
from bayes_mmtr.inference.mcmc.conditional import (
    ConditionalGaussian,
    count_group_variates,
    count_level_variates,
    freeze_pseudo_observations,
    initialize_latent_state,
    list_scalar_level_terms,
)
from bayes_mmtr.inference.mcmc.pointwise import (
    MIN_LEVEL_SD,
    LevelEffects,
    compute_pointwise_log_likelihoods,
    find_nested_columns,
)
from bayes_mmtr.inference.mcmc.target import LatentState
from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.linalg.factorization import locate_terms
from bayes_mmtr.model.data import ModelData
from bayes_mmtr.model.draws import ParameterDraws, RandomEffects
from bayes_mmtr.model.model import Model
from bayes_mmtr.montecarlo.stream import RandomBuffer, RandomStream, sum_variate_counts
from bayes_mmtr.preprocessing.standardized import StandardizedData
from bayes_mmtr.runtime.compiling import compile_function

BURN_IN_ROUNDS, BURN_IN_SWEEPS = 4, 25  # pseudo-observations are refitted after each round
MIN_SWEEPS, MAX_SWEEPS = 2, 16  # for each draw, where one is not exact
TARGET_AUTOCORRELATION, MAX_AUTOCORRELATION = 0.25, 0.5  # of the latent variables, from one draw to the next


class EffectsDiagnostics(NamedTuple):
    sweeps_per_draw: int = 1
    autocorrelation: float = 0.0  # from one draw to the next
    solver_residual: float = 0.0  # the largest, over its tolerance

    def describe_problems(self) -> list[str]:
        subject = "The chain that draws the random effects has not converged"
        if not self.solver_residual <= 1:
            return [
                f"{subject}: its solver stopped at {self.solver_residual:.3g} times its tolerance. "
                "Merge levels of clusters."
            ]
        return [
            f"{subject}: after {self.sweeps_per_draw} sweeps for each draw, its autocorrelation is "
            f"{self.autocorrelation:.2f}. Known groups' intervals and leave-one-out scores are rough."
        ] * (not self.autocorrelation <= MAX_AUTOCORRELATION)


class _SweepInput(NamedTuple):
    draw: ParameterDraws  # with the groups' terms only
    level_scales: Array  # (q,) over τ
    known_effects: Array  # (N,) or (1,) what is not to be drawn
    is_kept: Array  # whether the sweep's output is used
    buffer: RandomBuffer


class _Effects(NamedTuple):
    latent_means: Array  # (n, R); under pseudo-observations, the draw
    latent: Array  # (n, R)
    level_means: Array  # (q,)
    level_effects: Array  # (q,)
    log_scales: Array  # (n,) or None


@partial(compile_function, static_argnames="by")
def _run_sweeps(
    model: Model, data: ModelData, nested: Array, latent: LatentState, inputs: _SweepInput, by: str | None
) -> Any:
    """Return the last state, and for each sweep its output, the variables to monitor, and the solver's residual.

    The output is the `_Effects`, or the log likelihoods `by` "row" or "group".
    `latent.level_effects` are deviations from their mean in the Gaussian model.
    """

    def sweep(latent: LatentState, inputs: _SweepInput) -> tuple[LatentState, Any]:
        (beta, tau, covariance, auxiliary), stream, groups = inputs.draw, RandomStream(inputs.buffer), data.groups
        conditional, noncentered = (
            ConditionalGaussian(model, data, tau, covariance, auxiliary, latent.mixtures),
            latent.noncentered,
        )
        residuals = (
            conditional.compute_residuals(beta)
            - conditional.whitening.apply(inputs.known_effects + jnp.zeros(len(groups))) / tau
        )
        mean, deviation, solver_residual = latent.level_effects, latent.level_effects, jnp.zeros(())
        if model.level_terms:
            separately = (inputs.is_kept & (by is None)) | (noncentered is not None)
            mean, deviation, solver_residual = conditional.draw_level_effects(
                tau * inputs.level_scales, auxiliary, residuals, stream, separately
            )
            residuals -= conditional.whiten_level_effects(mean)
            if noncentered is not None:
                deviation, _ = conditional.update_level_deviation(
                    residuals, latent.level_effects, deviation, noncentered, auxiliary, stream
                )
            if noncentered is not None and list_scalar_level_terms(model):
                remainder = residuals - conditional.whiten_level_effects(deviation)
                sds = jnp.maximum(inputs.level_scales, MIN_LEVEL_SD)
                effects, noncentered = conditional.update_single_levels(
                    sds, mean + deviation, remainder, noncentered, auxiliary, stream
                )
                deviation = effects - mean
        remainder, latent, solver = (
            residuals - conditional.whiten_level_effects(deviation),
            latent._replace(level_effects=deviation),
            conditional.solver,
        )
        if noncentered is None:
            noise = solver.compute_noise(remainder, variates := conditional.draw_noncentered(stream))
        else:
            variates, noise, _ = conditional.update_noncentered(remainder, noncentered, auxiliary, stream)
            latent = conditional.accumulate_moments(noise, latent._replace(noncentered=variates), auxiliary)
        if by:
            prior = model.build_level_whitening(data.levels, auxiliary)
            effects = LevelEffects(mean + deviation, inputs.level_scales, prior, nested)
            output = jax.lax.cond(
                inputs.is_kept,
                lambda: compute_pointwise_log_likelihoods(
                    conditional, auxiliary, latent.mixtures, remainder, noise, effects, by
                ),
                lambda: jnp.zeros(len(groups) if by == "row" else data.group_count),
            )
        else:
            drawn = tau * solver.draw_effects(remainder, solver.orient_variates(variates), variates.noise)
            means = (
                (tau * solver.compute_effect_means(residuals, data.group_count), mean)
                if noncentered is None
                else (drawn, mean + deviation)
            )
            output = _Effects(
                means[0],
                drawn,
                means[1],
                mean + deviation,
                model.group_variance and latent.mixtures[model.group_variance.name],
            )
        squares, mixtures = noise**2, dict(latent.mixtures)
        for mixture in model.scale_mixtures:
            squares /= mixture.compute_precisions(mixtures[mixture.name], groups)
            mixtures[mixture.name] = mixture.update_latent(squares, groups, mixtures[mixture.name], auxiliary, stream)
            squares *= mixture.compute_precisions(mixtures[mixture.name], groups)
        monitored = [*mixtures.values(), *([deviation, variates.noise] if noncentered is not None else [])]
        return latent._replace(mixtures=mixtures), (output, monitored, solver_residual)

    return jax.lax.scan(sweep, latent, inputs)


class AutocorrelationEstimator:
    """The lag-1 autocorrelation of a block of variables, from running sums over a series of their values."""

    def __init__(self) -> None:
        self.count = 0
        self.first: Array = None
        self.last: Array = None
        self.sums: Array = 0.0  # (3, variables) of the deviations from `first`, their squares, and the squared steps

    def add_values(self, series: np.ndarray) -> None:
        """Append `series` (length, variables)."""
        if not self.count:
            self.first = self.last = series[0]
        deviations, steps = series - self.first, np.diff(series, axis=0, prepend=self.last[None])
        self.sums += np.array([values.sum(axis=0) for values in (deviations, deviations**2, steps**2)])
        self.count, self.last = self.count + len(series), series[-1]

    def compute_estimate(self) -> float:
        """Return the mean over the variables of 1 − E[step²] / (2 · variance). A variable that never changed has 1."""
        if self.count < 2 or not self.sums.size:
            return 0.0
        totals, squares, squared_steps = self.sums
        return float(np.mean(1 - squared_steps / np.maximum(2 * (squares - totals**2 / self.count), 1e-300)))


def _add_blocks(estimators: dict[int, AutocorrelationEstimator], blocks: list[np.ndarray]) -> None:
    for index, series in enumerate(blocks):
        estimators.setdefault(index, AutocorrelationEstimator()).add_values(series)


def _compute_max_autocorrelation(estimators: dict[int, AutocorrelationEstimator]) -> float:
    return float(np.max([estimator.compute_estimate() for estimator in estimators.values()], initial=0.0))


class EffectsChain:
    """For the rows in `data`, under `draws`. `known_effects` (D, N), in the user's order, are not to be drawn."""

    def __init__(
        self,
        model: Model,
        data: StandardizedData,
        draws: ParameterDraws,
        rng: np.random.Generator,
        known_effects: np.ndarray | None = None,
    ) -> None:
        self.model, self.source, self.draws, self.rng = (
            replace(model, coefficient_prior=None, residual_scale=None),
            data,
            draws,
            rng,
        )
        self.known_effects = (
            np.zeros((len(draws.tau), 1)) if known_effects is None else known_effects[:, data.get_order(model).rows]
        )
        self.group_draws = draws._replace(
            covariance={t.name: draws.covariance[t.name] for t in model.group_terms if t.name in draws.covariance}
        )
        self.diagnostics = EffectsDiagnostics()

    def _get_level_scales(self, index: np.ndarray) -> np.ndarray:
        scales = [np.zeros((len(index), 0))]
        for term, count in zip(self.model.level_terms, self.source.count_levels(self.model), strict=True):
            own = self.draws.covariance[term.name].scales[index]  # type: ignore[union-attr]
            scales.append(np.tile(np.broadcast_to(own, (len(index), prod(term.shape))), count))
        return np.hstack(scales)

    def _iterate(self, by: str | None) -> Iterator[tuple[np.ndarray, Any]]:
        """Yield indices of draws, with what their last sweeps gave."""
        model, source, count = self.model, self.source, len(self.draws.tau)
        data = freeze_pseudo_observations(
            model,
            source.to_model_data(model, source.initialize_weighting(model, model.family.get_initial_parameters())),
        )
        latent, batch_size = initialize_latent_state(model, data, {}), get_batch_size(data.blocks)
        nested = find_nested_columns(model, source, data.levels) if by else np.zeros((data.group_count, 0), dtype=int)
        of_mixtures = (mixture.count_variates(len(data.groups), data.group_count) for mixture in model.scale_mixtures)
        of_groups = (
            count_level_variates(model, data) if latent.noncentered is None else count_group_variates(model, data)
        )
        variate_counts = sum_variate_counts(
            *[count_level_variates(model, data)] * bool(model.level_terms), of_groups, *of_mixtures
        )

        def run_batch(data: ModelData, index: np.ndarray, is_kept: np.ndarray) -> tuple[Any, list[np.ndarray]]:
            nonlocal latent
            buffer = RandomBuffer.from_generator(self.rng, variate_counts, batch_size)
            inputs = _SweepInput(
                self.group_draws.select(index),
                self._get_level_scales(index),
                self.known_effects[index],
                is_kept,
                buffer,
            )
            latent, (output, monitored, residuals) = jax.tree.map(
                np.asarray, _run_sweeps(model, data, nested, latent, inputs, by=by)
            )
            self.diagnostics = self.diagnostics._replace(
                solver_residual=float(np.max([self.diagnostics.solver_residual, *residuals]))
            )
            return output, monitored

        of_sweeps, of_draws = dict[int, AutocorrelationEstimator](), dict[int, AutocorrelationEstimator]()
        for round_index in range(BURN_IN_ROUNDS * model.is_reweighted):
            for index in [self.rng.integers(count, size=batch_size) for _ in range(0, BURN_IN_SWEEPS, batch_size)]:
                monitored = run_batch(data, index, np.zeros(batch_size, bool))[1]
                if round_index >= BURN_IN_ROUNDS // 2:
                    _add_blocks(of_sweeps, monitored)
            if latent.moments is not None:
                data = freeze_pseudo_observations(model, data, latent.moments)
                latent = latent._replace(moments=0 * latent.moments)
        if of_sweeps:  # so few sweeps underestimate a high autocorrelation, so the kept draws give the reported one
            autocorrelation = np.clip(np.nan_to_num(_compute_max_autocorrelation(of_sweeps), nan=1.0), 1e-3, 0.999)
            sweeps = ceil(np.log(TARGET_AUTOCORRELATION) / np.log(autocorrelation))
            self.diagnostics = self.diagnostics._replace(sweeps_per_draw=int(np.clip(sweeps, MIN_SWEEPS, MAX_SWEEPS)))
        data, sweeps = jax.device_put(data), self.diagnostics.sweeps_per_draw
        for start in range(0, count * sweeps, batch_size):
            index, step = np.divmod(np.arange(start, start + batch_size), sweeps)
            is_kept = (step == sweeps - 1) & (
                index < count
            )  # a last, short batch repeats a draw, so that one shape serves all
            output, monitored = run_batch(data, np.minimum(index, count - 1), is_kept)
            if is_kept.any():
                _add_blocks(of_draws, [series[is_kept] for series in monitored])
                yield index[is_kept], jax.tree.map(lambda values, is_kept=is_kept: values[is_kept], output)
        self.diagnostics = self.diagnostics._replace(autocorrelation=_compute_max_autocorrelation(of_draws))

    def draw_effects(self) -> RandomEffects:
        """Return the effects' means over the draws, and one draw of them for each."""
        model, source, draws = self.model, self.source, self.draws
        if model.has_constant_rows and not self.known_effects.any():
            whitening = model.build_whitening(source.observations.weights[source.index], None, {})
            blocks = source.compress(source.build_reader(source.index, whitening), Model(model.family))
            return compute_group_effects(model, blocks, source.groups.max() + 1, draws, self.rng)
        columns, sums, kept = locate_terms(self.group_draws.covariance), dict[str, Array](), []
        for index, effects in self._iterate(None):
            for name, factor in self.group_draws.select(index).covariance.items():
                sums[name] = sums.get(name, 0) + factor.compute_effects(effects.latent_means[..., columns[name]]).sum(
                    axis=0
                )
            kept.append(effects._replace(latent_means=None, latent=effects.latent.astype(np.float32)))
        _, latent, level_means, level_effects, log_scales = jax.tree.map(lambda *values: np.concatenate(values), *kept)
        means = {name: total / len(draws.tau) for name, total in sums.items()}
        of_groups = RandomEffects(
            means, {name: np.ascontiguousarray(latent[..., own]) for name, own in columns.items()}, log_scales
        )
        return add_level_effects(
            of_groups, model, source.count_levels(model), draws, level_means.mean(axis=0), level_effects
        )

    def compute_log_likelihoods(self, by: str) -> np.ndarray:
        """Return (D, N) `by` "row", in the user's order, or (D, n) by "group"."""
        values = np.empty(
            (len(self.draws.tau), len(self.source.index) if by == "row" else self.source.groups.max() + 1)
        )
        columns = self.source.get_order(self.model).rows if by == "row" else np.arange(values.shape[1])
        for index, output in self._iterate(by):
            values[index[:, None], columns] = output
        return values
