"""From a rough point estimate to the target, its data-dependent default prior scales, and the chains' starts."""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from bayes_mmtr.inference.map.estimate import INTERCEPT, SLOPES, Estimate, PenaltyGrids
from bayes_mmtr.inference.map.ranks import RankSelector
from bayes_mmtr.inference.map.score import MAX_TERMS_PER_ROW
from bayes_mmtr.inference.map.selection import select_components
from bayes_mmtr.inference.map.working_model import WorkingLinearModel
from bayes_mmtr.inference.mcmc.conditional import freeze_pseudo_observations, initialize_latent_state
from bayes_mmtr.inference.mcmc.kernels import HamiltonianKernel
from bayes_mmtr.inference.mcmc.kernels.coefficients import AMPLE_ROWS_PER_COLUMN
from bayes_mmtr.inference.mcmc.target import AUGMENTATION, CenteringTransform, ChainState, LatentState, Target
from bayes_mmtr.linalg.compression import is_compressible
from bayes_mmtr.linalg.deviance import MIN_SINGLE_PRECISION_COLUMNS
from bayes_mmtr.model.component import ParameterTransform
from bayes_mmtr.model.data import ModelData
from bayes_mmtr.model.model import Model
from bayes_mmtr.model.priors import PRIORS, CoefficientPrior
from bayes_mmtr.model.terms import RandomTerm, SerialEffect
from bayes_mmtr.preprocessing.problem import Problem

MIN_INITIAL_SD = 0.05  # over τ, of a term of another factor, since the log of 0 cannot move
MIN_INITIAL_UNCONSTRAINED = -3.0  # likewise for the other auxiliary parameters
MIN_COMPONENT_SHARE = 0.05  # a column with less of its factor's variance may be noise
MAX_GRAM_COLUMNS = 300  # past it, conjugate gradients draw β faster than its Gram matrix can be formed
FIXED_WIDTH = 100.0  # the unpenalised terms' prior SD, in units of y's size
LINK_FIXED_WIDTH = 10.0  # the same on a link's scale, beyond their size in the rough fit
MAX_SINGLE_PRECISION_LEVERAGE = 1e4  # √N σ/τ, up to which rounding to float32 rejects few trajectories


class PriorSettings(NamedTuple):
    """The settings of those names in `BayesianMMTR`. A scale of None is taken from the data."""

    prior: str | CoefficientPrior
    rank_prior: Any
    coef_scale: Any
    fixed_scale: Any
    residual_scale: Any
    slope_scale: float
    intercept_scale: float
    cluster_scale: Any = None

    @property
    def coefficient_prior(self) -> CoefficientPrior:
        return PRIORS[self.prior] if isinstance(self.prior, str) else self.prior

    def get_scales(self) -> dict[str, float]:
        return {
            name: float(value)
            for name, value in self._asdict().items()
            if name.endswith("_scale") and value is not None
        }


def fit_rough_estimate(problem: Problem) -> tuple[Problem, Estimate]:
    """Select the model, with every entry of B in if the rows allow: one that is left out would inflate τ's prior."""
    has_ample_rows = problem.unpenalized_count < problem.coefficient_count <= MAX_TERMS_PER_ROW * problem.row_count
    selector = RankSelector(problem, PenaltyGrids(penalty="ridge" if has_ample_rows else "auto"))
    estimate = select_components(selector).best.estimate
    problem = selector.problem.with_selected_model(estimate.model)
    return problem, estimate._replace(model=problem.model)


def _compute_ratio(term: RandomTerm, rough: Estimate) -> float:
    """Return the SD over τ that `term` adds to a typical row."""
    size = (
        prod(map(np.linalg.norm, rough.slopes)) * bool(rough.slopes)
        if term.name == SLOPES
        else rough.parameters[term.name]
    )
    return float(size * term.design_norm)


def _count_clear_components(rough: Estimate, axis_count: int) -> list[int]:
    squares = [(L**2).sum(axis=0) for L in rough.slopes]
    return [max(1, int((columns > MIN_COMPONENT_SHARE * columns.sum()).sum())) for columns in squares] or [
        1
    ] * axis_count


def fill_default_scales(problem: Problem, rough: Estimate, settings: PriorSettings) -> PriorSettings:
    (rows, _), row_count, K, model = problem.blocks, problem.row_count, problem.unpenalized_count, rough.model
    if problem.coefficient_count >= row_count and settings.prior == "laplace":  # it alone would explain all the noise
        settings = settings._replace(prior="spike-slab")
    terms, y = rows[:, :K], rows[:, -1]
    unit = settings.coefficient_prior.relative_width / (np.linalg.norm(rows[:, K:-1]) or 1.0)
    if not model.family.has_residual_scale:
        scales = {
            "cluster_scale": 1.0,
            "fixed_scale": LINK_FIXED_WIDTH + np.abs(rough.beta[:K]).max(initial=0),
            "coef_scale": unit * row_count**0.5,
        }
    else:
        if model.has_constant_rows:
            residuals = WorkingLinearModel.from_estimate(problem, rough).blocks.compute_residuals(rough.beta)
            total = np.linalg.norm(residuals) / np.sqrt(
                max(row_count - rough.support_size, (1 - MAX_TERMS_PER_ROW) * row_count)
            )
        else:  # the residuals would hold the level effects, and any outliers
            ratios = [
                _compute_ratio(term, rough) * (problem.context.row_scale if term.name == INTERCEPT else 1)
                for term in model.group_terms
            ]
            total = rough.tau * np.linalg.norm([1, *ratios])
        scales = {
            "fixed_scale": FIXED_WIDTH * np.linalg.norm(y) / row_count**0.5,
            "coef_scale": unit * np.linalg.norm(y - terms @ np.linalg.lstsq(terms, y, rcond=None)[0]),
            "residual_scale": total,
            "cluster_scale": np.linalg.norm(
                [
                    total / problem.context.row_scale,
                    *(rough.tau * _compute_ratio(term, rough) for term in model.level_terms),
                ]
            ),
        }
    missing = [
        name for name in scales if getattr(settings, name) is None and (name != "cluster_scale" or model.level_terms)
    ]
    return settings._replace(**{name: float(scales[name]) for name in missing})  # type: ignore[arg-type]


def build_bayesian_model(problem: Problem, settings: PriorSettings) -> Model:
    """Return the model with all its priors, once every scale in `settings` is set."""
    scales, K = settings.get_scales(), problem.unpenalized_count
    of_terms: dict[str, Any] = {
        name: scales[name] for name in ("slope_scale", "intercept_scale", "cluster_scale") if name in scales
    }
    model = problem.model.with_context(context := problem.context._replace(rank_prior=settings.rank_prior, **of_terms))
    prior = settings.coefficient_prior.with_context(context)
    prior = prior.replace(fixed_scales=np.full(K, scales["fixed_scale"]), coef_scale=np.float64(scales["coef_scale"]))
    residual_scale = np.float64(scales["residual_scale"]) if model.family.has_residual_scale else None
    return replace(model, coefficient_prior=prior, residual_scale=residual_scale)


def _has_dominant_row_effects(model: Model, rough: Estimate) -> bool:
    """Return whether the rows' effects add more to the variance of a long group's mean than the family's noise does."""
    if not (model.row_term and model.group_terms and (pseudo := rough.weighting.pseudo_observations)):
        return False
    rho = rough.parameters.get(SerialEffect.rho_site, 0.0)
    return bool(rough.parameters[model.row_term.name] ** 2 * pseudo.weights.mean() * (1 + rho) > 1 - rho)


def find_row_columns(model: Model, data: ModelData) -> np.ndarray:
    """Return each row's column (N,) of the level design in `model.row_term`."""
    return data.levels.index[:, data.levels.terms[data.levels.index[0]] == model.level_terms.index(model.row_term)][
        :, 0
    ]


def build_target(problem: Problem, rough: Estimate, settings: PriorSettings) -> tuple[Target, LatentState | None]:
    """Return the target, and the latent values that `rough` implies."""
    model, data, prior = build_bayesian_model(problem, settings), problem.data, settings.coefficient_prior
    ranks = _count_clear_components(rough, len(problem.z_shape))
    effect_count = sum(prod(ranks if term.name == SLOPES else term.shape) for term in model.group_terms)
    working = WorkingLinearModel.from_estimate(problem, rough)
    target = Target(
        model, working.blocks, None, np.float64(min(1.0, problem.group_count * effect_count / problem.row_count))
    )
    row_count, column_count = working.blocks.rows.shape
    if (
        MAX_GRAM_COLUMNS < column_count < row_count / AMPLE_ROWS_PER_COLUMN
        and prior.accepts_gram_operator
        and model.family.has_residual_scale
    ):
        target = target._replace(gram=working.whiten(rough.parameters).gram)
    if model.has_constant_rows:
        return target, None

    rows, index = data.to_model_data(model, rough.weighting), data.get_order(model).rows
    latent = initialize_latent_state(
        model, rows, {name: weights.precisions[index] for name, weights in rough.weighting.mixtures.items()}
    )
    long_row_count = sum(
        (bucket.rows < len(index)).sum() for bucket in rows.blocks.layout.buckets if is_compressible(bucket)
    )
    augmentation = model.family.get_augmentation(rows.observations.trials, rows.observations.weights)
    if augmentation and 2 * long_row_count < len(index):  # most rows are in groups that are too short to look normal
        latent = LatentState(
            latent.level_effects, {AUGMENTATION: np.full(len(index), augmentation.initial_weight)}, None, None
        )
        target = target._replace(
            blocks=None, data=replace(rows, weights=np.ones(len(index))), augmentation=augmentation
        )
    else:
        target = target._replace(blocks=None, data=freeze_pseudo_observations(model, rows))
    if _has_dominant_row_effects(model, rough):
        target = target._replace(row_columns=find_row_columns(model, rows))
    sds = {term.name: max(rough.parameters[term.name], MIN_INITIAL_SD) for term in model.level_terms}
    if (levels := working.whiten(rough.parameters | sds).levels) is None:
        return target, latent
    information = np.maximum(levels.incidence.gram.diagonal(), 1e-300)
    centering = CenteringTransform(
        levels.effects[:, :-1] * (1 + 1 / (levels.scales**2 * information))[:, None], information / rough.tau**2
    )
    return target._replace(centering=centering), latent._replace(level_effects=levels.compute_effect_means(rough.beta))


def initialize_chain(
    target: Target, rough: Estimate, latent: LatentState | None, fraction: float, rng: np.random.Generator
) -> ChainState:
    """Return a dispersed start, with ranks between the maximum (`fraction` 0) and those of `rough` (1)."""
    model, position = target.model, dict[str, Any]()
    assert model.coefficient_prior is not None
    ratios = np.array([max(_compute_ratio(term, rough), term.get_initial_ratio()) for term in model.group_terms])
    ratios *= np.exp(0.2 * rng.standard_normal(len(ratios)))
    position |= {
        term.gate_site: term.compute_gate(ratio) for term, ratio in zip(model.group_terms, ratios, strict=True)
    }
    if model.residual_scale is not None:
        position["total"] = (
            np.log(rough.tau) + 0.2 * rng.standard_normal() + target.absorbed_fraction * np.log1p(ratios @ ratios) / 2
        )
    if size := target.shape_transform.size:
        position["shapes"] = np.clip(
            target.shape_transform.unconstrain(rough.parameters), -3, 3
        ) + 0.2 * rng.standard_normal(size)
    for k, (axis, clear_rank) in enumerate(
        zip(target.axes, _count_clear_components(rough, len(target.axes)), strict=False)
    ):
        assert model.slopes is not None
        p, unit = axis.probabilities, np.zeros((model.slopes.shape[k], len(axis.probabilities)))
        if rough.slopes:
            unit[:, : rough.slopes[k].shape[1]] = rough.slopes[k] / np.linalg.norm(rough.slopes[k])
        rank = round(len(p) + fraction * (min(clear_rank, len(p)) - len(p)))
        position[axis.columns] = unit + 0.2 * rng.standard_normal(unit.shape) / np.sqrt(unit.size)
        position[axis.gate] = ndtri(np.clip(p[:rank].sum() - 0.2 * p[rank - 1], 1e-6, 1 - 1e-6))
    level_sds = {
        term.sd_site: rough.tau * max(_compute_ratio(term, rough), MIN_INITIAL_SD) for term in model.level_terms
    }
    transform = ParameterTransform(
        {name: prior for name, prior in model.get_auxiliary_priors().items() if name not in level_sds}
    )
    with np.errstate(invalid="ignore", divide="ignore"):  # an estimate may lie on the boundary of its prior
        point = np.fmax(transform.unconstrain(rough.parameters), MIN_INITIAL_UNCONSTRAINED)
    auxiliary: dict[str, Any] = {name: sd * np.exp(0.2 * rng.standard_normal()) for name, sd in level_sds.items()}
    auxiliary |= transform.constrain(point + 0.2 * rng.standard_normal(transform.size))
    position, auxiliary = (
        {name: np.asarray(value, dtype=np.float64) for name, value in sites.items()} for sites in (position, auxiliary)
    )
    return ChainState(rough.beta, model.coefficient_prior.initialize_state(rough.beta), position, auxiliary, latent)


def initialize_hamiltonian(
    target: Target, rough: Estimate, state: ChainState, target_acceptance: float
) -> HamiltonianKernel:
    row_count, size = float(target.row_blocks.layout.row_count), sum(value.size for value in state.position.values())
    term = target.model.slopes
    single_precision = bool(
        term
        and prod(term.shape) >= MIN_SINGLE_PRECISION_COLUMNS
        and row_count**0.5 * _compute_ratio(term, rough) < MAX_SINGLE_PRECISION_LEVERAGE
        and 1e-10 < term.design_norm < 1e10  # far inside the range of float32
    )
    return HamiltonianKernel(np.eye(size) * 2 / row_count**0.5, target_acceptance, single_precision)
