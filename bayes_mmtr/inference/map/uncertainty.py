"""Draws from a point estimate's normal approximation, so that intervals allow for estimating B and the variances.

Where the ranks are uncertain, each choice of them has its share of the draws.
"""

import jax
import numpy as np

from bayes_mmtr.inference.effects import add_level_effects, compute_group_effects
from bayes_mmtr.inference.map.estimate import INTERCEPT, SLOPES, Estimate, Penalties, RankPosterior, build_covariance
from bayes_mmtr.inference.map.information import compute_average_information
from bayes_mmtr.inference.map.reweighting import compute_conditional_residuals
from bayes_mmtr.inference.map.variances import count_effects
from bayes_mmtr.inference.map.working_model import WorkingLinearModel
from bayes_mmtr.linalg.factors import INTERCEPT_COLUMNS, MATRIX_COLUMNS, DiagonalFactor, KroneckerFactor
from bayes_mmtr.model.draws import ParameterDraws, RandomEffects
from bayes_mmtr.model.families import StudentT
from bayes_mmtr.preprocessing.problem import Problem

DAMPING = 4.0  # bounds a draw's SD at a quarter of the factor's size, where the data say little


def to_single_draw(estimate: Estimate) -> ParameterDraws:
    model = estimate.model
    auxiliary = {
        name: value for name, value in estimate.parameters.items() if name != SLOPES and name not in model.names
    }
    return ParameterDraws.from_point(
        estimate.beta, estimate.tau, build_covariance(model.random_terms, estimate.parameters), auxiliary
    )


def _compute_damped_inverse_root(matrix: np.ndarray) -> np.ndarray:
    """Return a symmetric root of about `matrix`⁻¹, which is zero along its null space."""
    values, vectors = np.linalg.eigh(matrix)
    values = np.maximum(values, 0)
    return (vectors * (np.sqrt(values) / (values + DAMPING))) @ vectors.T


def _compute_optimism(working: WorkingLinearModel, estimate: Estimate, slopes: tuple[np.ndarray, ...]) -> float:
    """Return how much larger τ is under draws of the `slopes` than under those that were fitted to these very rows."""
    if not (estimate.model.family.has_residual_scale and slopes):
        return 1.0
    half, deviances = len(slopes[0]) // 2, []
    for factors in (estimate.slopes, *(tuple(L[k] for L in slopes) for k in (0, half, 1 % half, half + 1 % half))):
        whitened = working.whiten(estimate.parameters | {SLOPES: factors})
        deviances.append(
            np.log(whitened.compute_squares(estimate.beta)) + whitened.log_determinant / whitened.row_count
        )
    return float(np.exp(max(np.mean(deviances[1:]) - deviances[0], 0) / 2))


def compute_tail_inflation(
    problem: Problem, working: WorkingLinearModel, estimate: Estimate, penalties: Penalties
) -> float:
    """Return how much wider predictions must be to cover rows that are left out, where ν is kept above its estimate."""
    if not isinstance(family := estimate.model.family, StudentT) or not family.min_df_excess:
        return 1.0
    residuals, leverages = compute_conditional_residuals(problem.data, working, estimate, penalties)
    freedoms, precisions = np.maximum(1 - leverages, 1e-6), estimate.weighting.mixtures[family.name].precisions
    scores = residuals / np.sqrt(
        freedoms * (leverages + freedoms * precisions * family.compute_noise_variance(estimate.parameters))
    )
    return max(
        float(np.quantile(np.abs(scores[problem.data.index]), 0.95)) / 2, 1.0
    )  # 2 SDs hold 95% of a Student t too


def _draw_around_mode(
    problem: Problem,
    working: WorkingLinearModel,
    estimate: Estimate,
    root: np.ndarray,
    inflation: float,
    count: int,
    rng: np.random.Generator,
) -> ParameterDraws:
    """Return `count` draws in antithetic pairs. `inflation` multiplies τ and `root`, a root of β's covariance."""
    model, slopes, theta = estimate.model, estimate.slopes, estimate.parameters.get(INTERCEPT, 0.0)
    half = rng.standard_normal((count // 2, len(root) + sum(L.size for L in slopes) + 2))
    for_beta, for_covariance = np.split(np.vstack([half, -half]), [len(root)], axis=1)
    whitened = working.whiten(estimate.parameters)
    information = compute_average_information(whitened.solver, whitened.compute_residuals(estimate.beta), estimate.tau)[
        0
    ]
    if whitened.levels:  # the pooled rows still hold the level effects
        information[-1, -1] = 2 * whitened.row_count
    theta_unit = max(theta, 1 / np.sqrt(np.mean(working.whitening.diagonal**2))) * (theta > 0)
    units = np.concatenate(
        [*(np.full(L.size, np.linalg.norm(L)) for L in slopes), [theta_unit, model.family.has_residual_scale]]
    )
    changes = for_covariance @ _compute_damped_inverse_root(information * np.outer(units, units)) * units
    *by_axis, scalars = np.split(changes, np.cumsum([L.size for L in slopes], dtype=int), axis=1)
    drawn_slopes = tuple(L + change.reshape(-1, *L.shape) for L, change in zip(slopes, by_axis, strict=True))
    tau = estimate.tau * np.exp(scalars[:, 1]) * _compute_optimism(working, estimate, drawn_slopes) * inflation

    draws = to_single_draw(estimate).select(np.zeros(len(tau), dtype=int))
    for term in model.random_terms:
        if term.name == INTERCEPT:
            draws.covariance[INTERCEPT] = DiagonalFactor(INTERCEPT_COLUMNS, np.abs(theta + scalars[:, :1]))
        elif term.name == SLOPES and slopes:
            draws.covariance[SLOPES] = KroneckerFactor(MATRIX_COLUMNS, drawn_slopes)
        elif (
            term.name != SLOPES
        ):  # a variance from q effects is about its estimate times q over a χ²; 2 more keep its mean finite
            freedom = count_effects(problem, term) + 2
            multipliers = np.sqrt(freedom / rng.chisquare(freedom, len(tau))) * (
                estimate.tau / tau if term in model.level_terms else 1
            )
            draws.covariance[term.name] = draws.covariance[term.name].scale(multipliers)
    return draws._replace(beta=estimate.beta + inflation * for_beta @ root, tau=tau)


def draw_parameters(
    problem: Problem,
    working: WorkingLinearModel,
    estimate: Estimate,
    posterior: RankPosterior | None,
    root: np.ndarray,
    inflation: float,
    count: int,
    rng: np.random.Generator,
) -> ParameterDraws:
    """Return draws around `estimate` and around the modes at other ranks. Unlocated slopes act as none do.

    `estimate` keeps at least one pair of draws, even where its own ranks have a negligible probability.
    """
    parts, axis_count = [], len(problem.z_shape)
    if posterior is not None:
        shares = posterior.probabilities + posterior.unlocated_probability * (np.arange(len(posterior.estimates)) == 0)
        for other, pair_count in zip(posterior.estimates, (shares * (count // 2 - 1)).astype(int), strict=True):
            if pair_count and other.get_ranks(axis_count) != estimate.get_ranks(axis_count):
                of_groups = {
                    name: value
                    for name, value in other.parameters.items()
                    if any(name == term.name for term in estimate.model.group_terms)
                }
                parts.append(
                    _draw_around_mode(
                        problem,
                        working,
                        estimate.with_parameters(of_groups)._replace(tau=other.tau),
                        root,
                        inflation,
                        2 * pair_count,
                        rng,
                    )
                )
    parts.append(
        _draw_around_mode(
            problem, working, estimate, root, inflation, count - sum(len(part.tau) for part in parts), rng
        )
    )
    shapes = [
        [L.shape[2] for L in jax.tree.leaves(part.covariance[SLOPES])] for part in parts if SLOPES in part.covariance
    ]
    for part in parts if shapes else ():
        matrices = jax.tree.leaves(part.covariance.get(SLOPES)) or [
            np.zeros((len(part.tau), size, 0)) for size in problem.z_shape
        ]
        padded = tuple(
            np.pad(L, ((0, 0), (0, 0), (0, rank - L.shape[2])))
            for L, rank in zip(matrices, np.max(shapes, axis=0), strict=True)
        )
        part.covariance[SLOPES] = KroneckerFactor(MATRIX_COLUMNS, padded)
    return jax.tree.map(lambda *values: np.concatenate(values), *parts)


def draw_effects(
    problem: Problem, working: WorkingLinearModel, estimate: Estimate, draws: ParameterDraws, rng: np.random.Generator
) -> RandomEffects:
    """Return the effects' means under `estimate`, and one draw of them for each of `draws`."""
    model, data, point, levels = (
        estimate.model,
        problem.data,
        to_single_draw(estimate),
        working.whiten(estimate.parameters).levels,
    )

    def condition_groups(draws: ParameterDraws, level_effects: np.ndarray) -> RandomEffects:
        compute_level_terms = (lambda chunk: levels.incidence.multiply(level_effects[chunk].T).T) if levels else None
        return compute_group_effects(model, working.blocks, problem.group_count, draws, rng, compute_level_terms)

    means = drawn = np.zeros((len(draws.tau), 0))
    if levels:
        means = levels.compute_effect_means(point.beta)
        drawn = (
            levels.compute_effect_means(draws.beta)
            + estimate.tau * levels.scales * levels.factorization.draw_errors(rng, len(draws.tau)).T
        )
    effects = condition_groups(draws, drawn)
    effects = effects._replace(
        means={name: 0 * mean for name, mean in effects.means.items()} | condition_groups(point, means).means
    )
    if term := model.group_variance:
        precisions = estimate.weighting.mixtures[term.name].precisions
        effects = effects._replace(
            log_scales=term.draw_approximate_latent(precisions, data.groups, estimate.parameters, len(draws.tau), rng)
        )
    return add_level_effects(effects, model, data.count_levels(model), draws, means[0], drawn)
