"""All that prediction needs from a fit, in the user's units."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.linalg.factors import INTERCEPT_COLUMNS, MATRIX_COLUMNS, Columns, KroneckerFactor
from bayes_mmtr.model.draws import ParameterDraws, RandomEffects
from bayes_mmtr.model.families import Normal
from bayes_mmtr.model.model import Model
from bayes_mmtr.model.terms import GROUPS, MATRIX, ROW, TIME, Autoregression, KroneckerSlopes, RandomTerm, TimeEffect
from bayes_mmtr.model.terms.serial import TICKS_PER_GAP
from bayes_mmtr.preprocessing.designs import DesignScaling
from bayes_mmtr.preprocessing.labels import find_label_indices
from bayes_mmtr.preprocessing.scaling import build_full_design
from bayes_mmtr.preprocessing.schema import Rows, Schema
from bayes_mmtr.preprocessing.shared_matrices import MatrixNeighborhoods, compute_matrix_digests
from bayes_mmtr.preprocessing.standardized import StandardizedData
from bayes_mmtr.preprocessing.times import compute_row_ranks, contains_dates, read_date_labels
from bayes_mmtr.preprocessing.training import Training, list_group_designs
from bayes_mmtr.results.forecasts import Forecast, Neighbors, States, compute_forecast, find_neighbors
from bayes_mmtr.results.predictive_distributions import (
    DENSITY_NODE_COUNT,
    LinkPredictive,
    LocationScalePredictive,
    Mixture,
    NormalPredictive,
    PredictiveDistribution,
    get_normal_scores,
)

type LevelCodes = dict[str, np.ndarray]  # (N,) by factor: each row's index among the known levels, or −1

MIN_DRAWS, MAX_DRAWS = 50, 400
MAX_LATENT_VALUES = 10_000_000  # with many groups, fewer draws of their effects are kept
MAX_VECTORIZED_COLUMNS = 4  # a wider design is multiplied one level at a time


def choose_draw_count(training: Training, model: Model, ranks: tuple[int, ...]) -> int:
    """Return how many draws to keep for intervals."""
    factors, size = training.specification.grouping_factors, 1
    for term in model.random_terms:
        labels = training.labels if term.factor == GROUPS else factors[term.factor].labels
        size += len(labels) * prod(ranks if term is model.slopes else term.shape)
    return int(np.clip(MAX_LATENT_VALUES // size, MIN_DRAWS, MAX_DRAWS))


@dataclass(frozen=True)
class Predictor:
    """Factors and effects refer to the designs that `DesignScaling.read_centered` gives."""

    schema: Schema
    model: Model  # without priors on β and τ
    designs: dict[Columns, DesignScaling]
    levels: dict[str, pd.Index]  # the labels of `GROUPS` and of every other factor; digests for shared matrices
    beta: np.ndarray  # (1 + K + P,) the estimate of [intercept, covariates, vec B]
    draws: ParameterDraws
    point: ParameterDraws | None  # a penalised fit, as one draw; None where the estimate is the draws' mean
    effects: RandomEffects
    noise_mean: float = 0.0  # of skewed noise, which a Student t does not have
    default_weight: float = 1.0  # for new rows without `sample_weight`; it gives the fit's mean noise variance
    last_states: States | None = None  # of each group's serial process, if the fit had `time`
    neighborhoods: MatrixNeighborhoods | None = None  # of shared matrices that are only nearly equal
    last_times: np.ndarray | None = None  # (n,) of each group's training rows, if the fit had `time`

    @property
    def groups(self) -> pd.Index:
        return self.levels[GROUPS]

    @property
    def z_design(self) -> DesignScaling:
        return self.designs[MATRIX_COLUMNS]

    @property
    def terms(self) -> list[RandomTerm]:
        """The random terms, without Kronecker slopes whose rank is 0 in every draw."""
        return [term for term in self.model.random_terms if term.name in self.draws.covariance]

    def get_labels(self, rows: Rows, factor: str) -> pd.Index | None:
        if factor == MATRIX:
            if not self.neighborhoods:
                return compute_matrix_digests(rows.X)
            labels = self.neighborhoods.find_levels(rows.X).astype(np.int64)
            if (is_new := labels < 0).any():
                labels[is_new] = compute_matrix_digests(rows.X[is_new])
            return pd.Index(labels)
        return rows.groups if factor == GROUPS else rows.clusters.get(factor)

    def find_codes(self, rows: Rows) -> LevelCodes:
        """The effects of rows and of times are not looked up, but forecast."""
        codes = dict.fromkeys(self.levels, np.full(len(rows.X), -1))
        for name, known in self.levels.items():
            if (labels := self.get_labels(rows, name)) is not None:
                argument = "groups" if name == GROUPS else f"clusters[{name!r}]"
                codes[name] = (
                    known.get_indexer(labels) if name == MATRIX else find_label_indices(labels, known, argument)
                )
        return codes

    def find_training_codes(self, rows: Rows) -> LevelCodes:
        """Return the codes of the fit's own `rows`, whose row and time effects are known."""
        codes = self.find_codes(rows)
        if ROW in codes:
            codes[ROW] = compute_row_ranks(codes[GROUPS], rows.time)
        if (ticks := self.compute_ticks(rows)) is not None:
            codes[TIME] = self.levels[TIME].get_indexer(pd.Index(ticks))
        return codes

    def compute_ticks(self, rows: Rows, index: np.ndarray | slice = slice(None)) -> np.ndarray | None:
        """Return the rows' times on the scale of the time effect, if there is one and they have times."""
        if (term := self.model.find_term(TimeEffect)) is None:
            return None
        if term.source is None:
            return None if rows.time is None else term.compute_ticks(rows.time[index])
        time = read_date_labels(rows.clusters[term.source][index]) if term.source in rows.clusters else None
        return None if time is None else term.compute_ticks(time)

    def validate_time(self, time: Any) -> None:
        """Raise ValueError if a forecast would compare dates with plain numbers."""
        is_used = self.last_states or (TIME in self.levels and "time" in self.schema.needs)
        if time is not None and is_used and contains_dates(time) != self.schema.has_dates:
            raise ValueError(f"time must hold {'dates' if self.schema.has_dates else 'plain numbers'}, as in the fit.")

    def list_forecasts(
        self, rows: Rows, index: np.ndarray, codes: LevelCodes
    ) -> Iterator[tuple[Autoregression, Forecast]]:
        """Yield each process that the rows' times say something of, with its forecast at the rows in `index`.

        A group's process is only forecast after its last row. Up to then it counts as a fresh draw.
        """
        term: Any = self.model.serial_process
        if self.last_states and rows.time is not None:
            groups = codes[GROUPS][index]
            gaps = (rows.time[index] - self.last_states.times[groups]) / term.gap
            if (is_later := (groups >= 0) & (gaps > 0)).any():
                last = Neighbors(groups, np.where(is_later, gaps, np.inf))
                forecast = compute_forecast(term, self.draws.auxiliary, self.last_states, last)
                scales = self.get_weights(rows, index) ** -0.5 if term is self.model.serial else 1.0
                yield term, forecast._replace(means=scales * forecast.means, draws=scales * forecast.draws)
        if (ticks := self.compute_ticks(rows, index)) is not None and (codes[TIME][index] < 0).all():
            term = self.model.find_term(TimeEffect)
            states = self.get_states(term.name, self.levels[TIME].to_numpy(), slice(None))
            yield (
                term,
                compute_forecast(
                    term, self.draws.auxiliary, states, *find_neighbors(states.times, ticks, TICKS_PER_GAP)
                ),
            )

    def get_states(self, name: str, times: np.ndarray, levels: np.ndarray | slice) -> States:
        """Return the effects of an autoregressive term at these `levels`."""
        return States(times, self.effects.means[name][levels, 0], self.draw_effects(name, levels)[..., 0])

    def get_weights(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        return np.full(len(index), self.default_weight) if rows.weights is None else rows.weights[index]

    def build_data(self, rows: Rows, codes: LevelCodes) -> StandardizedData:
        """Return `rows` as the estimators take them, but in the user's units. Every group's code must be known."""
        return StandardizedData.from_rows(
            rows,
            lambda index: np.column_stack(
                [build_full_design(rows, index), rows.y[index] - rows.get_or_default("offset")[index]]
            ),
            lambda columns, index: self.designs[columns].read_centered(rows, index),
            list_group_designs(self.model.terms, self.designs),
            codes[GROUPS],
            {name: codes[name] for name in self.model.factor_names},
            self.levels.get(TIME, ()),
            self.model.serial_process.gap if self.model.serial_process else None,
        )

    def sum_effects(self, rows: Rows, index: np.ndarray, codes: LevelCodes, terms: list[RandomTerm]) -> Mixture:
        """Return the sum of `terms` at the rows in `index`. Its `errors` are the draws, and not yet centred."""
        means, (draws, variances) = np.zeros(len(index)), np.zeros((2, len(self.draws.tau), len(index)))
        for term in terms:
            factor, own = self.draws.covariance[term.name], codes[term.factor][index]
            design, is_known = self.designs[term.columns].read_centered(rows, index), own >= 0
            if is_known.any():
                means[is_known] += self._multiply_means(term, design[is_known], own[is_known])
                draws[:, is_known] += self._multiply_draws(term, design[is_known], own[is_known])
            if not is_known.all():
                variances[:, ~is_known] += self.draws.tau[:, None] ** 2 * factor.compute_variances(design[~is_known])
        return Mixture(means, draws, variances, np.zeros(1))

    def draw_effects(self, name: str, levels: np.ndarray | slice) -> np.ndarray:
        """Return the stored draws (D, levels, q) of the effects of the term with this `name`."""
        return self.draws.covariance[name].compute_effects(self.effects.latent[name][:, levels].astype(np.float64))

    def _multiply_draws(self, term: RandomTerm, design: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return what the draws of `term` add (D, N) to rows with this `design` and these known `codes`."""
        if design.shape[1] <= MAX_VECTORIZED_COLUMNS:
            return np.einsum("dnq,nq->dn", self.draw_effects(term.name, codes), design)
        values, order = np.empty((len(self.draws.tau), len(codes))), np.argsort(codes, kind="stable")
        levels, starts = np.unique(codes[order], return_index=True)
        for level, rows in zip(levels, np.split(order, starts[1:]), strict=True):
            values[:, rows] = self.draw_effects(term.name, slice(level, level + 1))[:, 0] @ design[rows].T
        return values

    def _multiply_means(self, term: RandomTerm, design: np.ndarray, codes: np.ndarray) -> np.ndarray:
        return np.vecdot(self.effects.means[term.name][codes], design)

    def build_mixture(self, rows: Rows, index: np.ndarray, codes: LevelCodes) -> Mixture:
        """Return the distribution of η, and the noise's scale, at the rows in `index`."""
        draws, design, effects = (
            self.draws,
            build_full_design(rows, index),
            self.sum_effects(rows, index, codes, self.terms),
        )
        noise = draws.tau[:, None] ** 2 / self.get_weights(rows, index) * self.model.family.has_residual_scale
        if term := self.model.group_variance:
            assert self.effects.log_scales is not None
            groups, of_new = (
                codes[GROUPS][index],
                term.transform_variates(get_normal_scores(len(noise))[:, None], draws.auxiliary),
            )
            noise *= np.exp(2 * np.where(groups < 0, of_new, self.effects.log_scales[:, groups]))
        center, values, unobserved = (
            design @ self.beta + effects.center,
            draws.beta @ design.T + effects.errors,
            effects.unobserved,
        )
        for process, forecast in self.list_forecasts(rows, index, codes):
            center, values = center + forecast.means, values + forecast.draws
            if process is self.model.serial:
                noise *= 1 - forecast.explained
            else:
                variances = draws.tau[:, None] ** 2 * draws.covariance[process.name].compute_variances(np.ones((1, 1)))
                unobserved = np.maximum(unobserved - variances * forecast.explained, 0)
        mixture = Mixture(center + rows.get_or_default("offset")[index], values - center, unobserved, noise)
        return mixture if self.model.family.has_residual_scale or self.point is None else mixture.contract_wald_errors()

    def _build_distribution(self, mixture: Mixture, trials: np.ndarray) -> PredictiveDistribution:
        if type(family := self.model.family) is Normal:
            return NormalPredictive(mixture)
        parameters = {name: np.median(self.draws.auxiliary[name], axis=0) for name in family.parameter_names}
        if family.has_residual_scale:
            return LocationScalePredictive(mixture, family, parameters, self.noise_mean)
        return LinkPredictive(mixture, family, parameters, trials)

    def _map_distributions(
        self,
        rows: Rows,
        codes: LevelCodes,
        width: int,
        function: Callable[[PredictiveDistribution, np.ndarray], np.ndarray],
    ) -> np.ndarray:
        """Return `function(distribution, index)` (N, width), computed in chunks that fit in memory."""
        order, values = np.argsort(codes[GROUPS], kind="stable"), np.empty((len(rows.X), width))
        rank = sum(factor.rank for factor in self.draws.covariance.values() if isinstance(factor, KroneckerFactor))
        per_row = len(self.draws.tau) * max((rank + 2) // 4 * bool((codes[GROUPS] < 0).any()), 1)
        per_row = max(per_row, len(self.beta), len(self.z_design.center), DENSITY_NODE_COUNT * self.model.is_reweighted)
        for chunk in iterate_chunks(len(order), per_row):
            index = order[chunk]
            distribution = self._build_distribution(
                self.build_mixture(rows, index, codes), rows.get_or_default("trials")[index]
            )
            values[index] = function(distribution, index).T.reshape(-1, width)
        return values

    def _resolve_levels(self, rows: Rows, population: bool) -> tuple[Rows, LevelCodes]:
        """Return `rows` and their codes. For the `population`, every level and time is new."""
        if not population:
            return rows, self.find_codes(rows)
        return replace(rows, time=None, clusters={}), dict.fromkeys(self.levels, np.full(len(rows.X), -1))

    def compute_linear_predictor(self, rows: Rows, population: bool = False) -> np.ndarray:
        """Return η (N,), with 0 for each effect that is neither known nor forecast."""
        (rows, codes), eta = self._resolve_levels(rows, population), rows.get_or_default("offset").astype(np.float64)
        for chunk in iterate_chunks(len(eta), max(len(self.beta), len(self.z_design.center), len(self.draws.tau))):
            forecasts = self.list_forecasts(rows, np.arange(chunk.start, chunk.stop), codes)
            eta[chunk] += build_full_design(rows, chunk) @ self.beta + sum(each.means for _, each in forecasts)
            for term in self.terms:
                if len(index := chunk.start + np.flatnonzero(codes[term.factor][chunk] >= 0)):
                    eta[index] += self._multiply_means(
                        term, self.designs[term.columns].read_centered(rows, index), codes[term.factor][index]
                    )
        return eta

    def predict_mean(self, rows: Rows, population: bool = False) -> np.ndarray:
        """Return the mean of y, over the effects that are not known."""
        if self.model.family.has_residual_scale:
            return self.compute_linear_predictor(rows, population) + self.noise_mean
        return self._map_distributions(*self._resolve_levels(rows, population), 1, lambda each, _: each.compute_mean())[
            :, 0
        ]

    def predict_interval(self, rows: Rows, level: float, of: str) -> np.ndarray:
        if of == "observation" and not self.model.family.has_cdf:
            raise ValueError(
                f"Intervals of an observation need a cdf, which the {self.model.family.name} family lacks."
            )
        return self._map_distributions(
            rows,
            self.find_codes(rows),
            2,
            lambda each, _: (each.compute_mean_bounds if of == "mean" else each.compute_bounds)(level),
        )

    def compute_log_density(self, rows: Rows) -> np.ndarray:
        return self._map_distributions(
            rows, self.find_codes(rows), 1, lambda each, index: each.compute_log_density(rows.y[index])
        )[:, 0]


def _drop_zero_columns(draws: ParameterDraws, effects: RandomEffects) -> tuple[ParameterDraws, RandomEffects]:
    """Leave out the columns of the Kronecker slopes that are zero in every draw."""
    if not isinstance(factor := draws.covariance.get(name := KroneckerSlopes.name), KroneckerFactor):
        return draws, effects
    masks: list[Any] = [L.any(axis=(0, 1)) if L.any() else np.arange(L.shape[2]) == 0 for L in factor.matrices]
    kept = np.arange(factor.rank).reshape([len(mask) for mask in masks])[np.ix_(*masks)].ravel()
    factor = replace(
        factor,
        matrices=tuple(np.ascontiguousarray(L[..., mask]) for L, mask in zip(factor.matrices, masks, strict=True)),
    )
    latent = effects.latent | {name: effects.latent[name].take(kept, axis=2)}
    return draws._replace(covariance=draws.covariance | {name: factor}), effects._replace(latent=latent)


def _find_last_times(predictor: Predictor, rows: Rows) -> np.ndarray | None:
    if rows.time is None or rows.groups is None:
        return None
    return pd.Series(rows.time).groupby(find_label_indices(rows.groups, predictor.groups, "groups")).max().to_numpy()


def find_last_states(predictor: Predictor, rows: Rows) -> States | None:
    """Return the serial process at the last row of each group in `rows`, whose effects `predictor` holds."""
    if (term := predictor.model.serial_process) is None or rows.time is None:
        return None
    codes = predictor.find_training_codes(rows)
    ranks = np.cumsum(np.unique(codes[GROUPS], return_counts=True)[1]) - 1
    last = np.argsort(compute_row_ranks(codes[GROUPS], rows.time))[ranks]
    if term is not predictor.model.serial:
        return predictor.get_states(term.name, rows.time[last], ranks)
    mixture = replace(predictor, last_states=None).build_mixture(rows, last, codes)
    residuals, scales = rows.y[last] - mixture.center, np.sqrt(predictor.get_weights(rows, last))
    return States(rows.time[last], scales * residuals, scales * (residuals - mixture.errors))


def build_predictor(
    training: Training, model: Model, draws: ParameterDraws, point: ParameterDraws | None, effects: RandomEffects
) -> Predictor:
    """From draws, and perhaps a point estimate, on the standardised scale."""
    designs, factors = training.designs, training.specification.grouping_factors
    (draws, effects), weights = _drop_zero_columns(draws, effects), training.rows.get_or_default("weights")

    def unscale(draws: ParameterDraws) -> ParameterDraws:
        covariance = {
            name: factor.scale_rows(designs[factor.columns].weights) for name, factor in draws.covariance.items()
        }
        return draws._replace(
            beta=np.ascontiguousarray(training.scaling.unscale_coefficients(draws.beta)), covariance=covariance
        )

    means = {name: mean * designs[draws.covariance[name].columns].flat_weights for name, mean in effects.means.items()}
    used = {MATRIX_COLUMNS, INTERCEPT_COLUMNS, *(term.columns for term in model.random_terms)}
    predictor = Predictor(
        schema=training.schema,
        model=Model(model.family, model.terms),
        designs={columns: design for columns, design in designs.items() if columns in used},
        levels={GROUPS: training.labels} | {name: factors[name].labels for name in model.factor_names},
        beta=training.scaling.unscale_coefficients((point or draws).beta.mean(axis=0)),
        draws=unscale(draws),
        point=point and unscale(point),
        effects=effects._replace(means=means),
        default_weight=float(1 / np.mean(1 / weights)) if model.family.has_residual_scale else 1.0,
        neighborhoods=factors[MATRIX].neighborhoods if MATRIX in model.factor_names else None,
    )
    return replace(
        predictor,
        last_states=find_last_states(predictor, training.rows),
        last_times=_find_last_times(predictor, training.rows),
    )
