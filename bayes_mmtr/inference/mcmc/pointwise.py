"""Log likelihoods by row and by group for leave-one-out, with the groups' effects integrated out where they can be."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import logsumexp

from bayes_mmtr.inference.mcmc.conditional import ConditionalGaussian
from bayes_mmtr.linalg.backend import Array, gather_rows, scatter_rows
from bayes_mmtr.linalg.deviance import compute_deviance
from bayes_mmtr.linalg.kalman import FilteredSolver, RowProcess
from bayes_mmtr.linalg.levels import LevelDesign
from bayes_mmtr.linalg.whitening import WhiteningOperator
from bayes_mmtr.model.component import Parameters
from bayes_mmtr.model.model import Model
from bayes_mmtr.model.scale_mixture import ScaleMixture
from bayes_mmtr.model.terms import ROW, Autoregression, RandomTerm, TimeEffect
from bayes_mmtr.preprocessing.standardized import StandardizedData

NODE_COUNT, NODE_RANGE = 41, 5.0  # of a trapezoidal rule in asinh of a standardised value, which reaches ±74
MIN_RATIO = 1e-8  # of two scales in an integrand; below it, one of the factors is constant
MIN_LEVEL_SD = 1e-100  # a point estimate's variance may be 0
SHARE_POWER = 4  # a set of nodes takes a share of an integrand that is proportional to this power of their density
SHARE_RANGE = 25.0  # in widths; beyond it that share falls faster, so that none is left where the nodes end


def _integrate_over_nodes(compute_log_integrand: Callable[[Array], Array]) -> Array:
    """Return the log integrals (N,) over the real line, for integrands with a peak of about unit width at 0."""
    steps, step = np.linspace(-NODE_RANGE, NODE_RANGE, NODE_COUNT, retstep=True)
    return logsumexp(jax.lax.map(compute_log_integrand, np.sinh(steps)) + np.log(step * np.cosh(steps))[:, None], 0)


def compute_innovation_log_densities(
    log_density: Callable[[Array], Array], innovations: Array, whitening: WhiteningOperator
) -> Array:
    """Return log p(y_ij | the other rows) (N,), for independent `innovations` (N,) with this `log_density`.

    With AR(1) residuals a row also enters the next row's innovation, so its density is the product of two,
    normalised by quadrature.
    """
    own = log_density(innovations) + jnp.log(whitening.diagonal)
    if whitening.subdiagonal is None:
        return own
    # If this row's innovation were e, the next one would be `at_zero` − `ratio` · e.
    ratio, following = whitening.superdiagonal / whitening.diagonal, jnp.roll(innovations, -1)
    at_zero, divisor = following + ratio * innovations, jnp.where(jnp.abs(ratio) > MIN_RATIO, ratio, MIN_RATIO)

    def compute_log_integrand(node: Array) -> Array:
        """The integrand can have a peak for each factor. The nodes about each take a smooth share of it."""
        values = jnp.stack([jnp.full_like(ratio, node), (at_zero - node) / divisor])
        first, second = log_density(values), log_density(at_zero - ratio * values)
        log_products = 2 * jnp.stack([first[0], second[1]]) + jnp.stack([second[0], first[1]])
        return logsumexp(log_products - jnp.logaddexp(first, second + jnp.log(jnp.abs(divisor))), axis=0)

    of_next = log_density(following) - _integrate_over_nodes(compute_log_integrand)
    return own + jnp.where(jnp.abs(ratio) > MIN_RATIO, of_next, 0.0)


def integrate_normal(log_likelihood: Callable[[Array], Array], centers: Array, widths: Array) -> Array:
    """Return log E exp(`log_likelihood`(x)) (N,) over a standard normal x, for an integrand with up to K peaks.

    The nodes about each of `centers` (K, N), which are spaced by its `widths`, take a smooth share of the integrand.
    """

    def measure_spacings(nodes: Array) -> Array:
        return widths * jnp.hypot(1, nodes) * (1 + (nodes / SHARE_RANGE) ** 2)

    def compute_log_integrand(node: Array) -> Array:
        values = centers + widths * node
        spacings = measure_spacings((values[:, None] - centers) / widths)  # (K, K, N) of each set, at these values
        log_shares = -jnp.log(((measure_spacings(node)[:, None] / spacings) ** SHARE_POWER).sum(axis=1))
        terms = log_likelihood(values) + jax.scipy.stats.norm.logpdf(values) + log_shares + jnp.log(widths)
        return logsumexp(jnp.where(jnp.isnan(terms), -jnp.inf, terms), axis=0)  # a distant node may overflow

    return _integrate_over_nodes(compute_log_integrand)


def find_nested_columns(model: Model, data: StandardizedData, levels: LevelDesign) -> np.ndarray:
    """Return `data.find_nested_levels` (n, T) without the effects of single rows, which need no columns."""
    of_rows = [k for k, term in enumerate(model.level_terms) if term.factor == ROW]
    table, count = data.find_nested_levels(model), len(levels.terms)
    table = np.sort(np.where(np.isin(np.append(levels.terms, -1)[table], of_rows), count, table), axis=1)
    return table[:, (table < count).any(axis=0)]


class LevelEffects(NamedTuple):
    """One draw of the effects of the level design's q columns."""

    values: Array  # (q,) in y's units
    scales: Array  # (q,) θ, their prior SDs over τ
    prior: WhiteningOperator  # P
    nested: Array  # (n, T) from `find_nested_columns`


def _compute_prior_scores(conditional: ConditionalGaussian, effects: LevelEffects) -> Array:
    """Return Qz (q,), for the standardised effects z."""
    standardized = effects.values / jnp.maximum(conditional.tau * effects.scales, MIN_LEVEL_SD)
    return effects.prior.apply_transpose(effects.prior.apply(standardized))


def _list_row_terms(conditional: ConditionalGaussian) -> list[tuple[RandomTerm, Array, Array]]:
    """Return each term with an effect for each row, with the rows' columns (N,) and design values (N,)."""
    terms, levels = conditional.model.level_terms, conditional.data.levels
    entries = np.cumsum([0, *(prod(term.shape) for term in terms)])
    return [
        (t, levels.index[:, k], levels.values[:, k]) for t, k in zip(terms, entries, strict=False) if t.factor == ROW
    ]


def _condition_row_effects(conditional: ConditionalGaussian, effects: LevelEffects) -> tuple[Array, Array]:
    """Return the deviation (N,) of each row's own effects from their mean given the other rows', and its SD (N,)."""
    sds, precisions = conditional.tau * effects.scales, effects.prior.compute_precision_bands()[0]
    deviations, terms = sds * _compute_prior_scores(conditional, effects) / precisions, _list_row_terms(conditional)
    variances = sum(values**2 * (sds**2 / precisions)[columns] for _, columns, values in terms)
    return sum(values * deviations[columns] for _, columns, values in terms), jnp.sqrt(variances)


def _compute_link_log_densities(
    conditional: ConditionalGaussian, auxiliary: Parameters, noise: Array, effects: LevelEffects
) -> Array:
    """Return each row's log density (N,), given all effects but its own."""
    log_densities = conditional.compute_log_densities(eta := conditional.compute_eta(noise), auxiliary)
    if not _list_row_terms(conditional):
        return log_densities
    (deviations, sds), scales = _condition_row_effects(conditional, effects), conditional.whitening.diagonal
    precisions = 1 + (scales * sds) ** 2  # the pseudo-observation locates the integrand's peak
    integrals = integrate_normal(
        lambda x: conditional.compute_log_kernels(eta - deviations + sds * x, auxiliary),
        (scales * sds * (noise + scales * deviations) / precisions)[None],
        precisions[None] ** -0.5,
    )
    return log_densities - conditional.compute_log_kernels(eta, auxiliary) + integrals


def _compute_heavy_tailed_log_densities(
    conditional: ConditionalGaussian, auxiliary: Parameters, precisions: Array, noise: Array, effects: LevelEffects
) -> Array:
    """Return each row's log density (N,), given all effects but its own. Its latent `precisions` are integrated out."""
    model, data, innovations = conditional.model, conditional.data, noise / jnp.sqrt(precisions)
    whitening = model.build_whitening(
        data.weights, data.gaps, auxiliary, conditional.precisions / precisions / conditional.tau**2
    )
    log_density = model.family.build_distribution(0.0, auxiliary | {"scale": 1.0}, 1).log_prob
    if not _list_row_terms(conditional):
        return compute_innovation_log_densities(log_density, innovations, whitening)
    deviations, sds = (whitening.diagonal * each for each in _condition_row_effects(conditional, effects))
    residuals, sds = innovations + deviations, jnp.maximum(sds, MIN_RATIO)
    # The integrand peaks where the effect is typical, or where the noise is, or with light tails in between.
    centers = jnp.stack([0 * sds, residuals / sds, sds * residuals / (1 + sds**2)])
    widths = jnp.stack([jnp.ones_like(sds), 1 / sds, (1 + sds**2) ** -0.5])
    return integrate_normal(lambda x: log_density(residuals - sds * x), centers, widths) + jnp.log(whitening.diagonal)


def _build_nested_loadings(conditional: ConditionalGaussian, effects: LevelEffects) -> tuple[Array, Array]:
    """Return the whitened loadings (N, T) of each group's nested effects, under their prior given all other levels.

    Also return what their deviations from that prior's mean add to the whitened rows (N,), over τ.
    """
    levels, groups, nested = conditional.data.levels, conditional.data.groups, effects.nested
    slots = nested[groups]
    design = ((slots[:, :, None] == levels.index[:, None]) * levels.values[:, None]).sum(axis=2)
    loadings = conditional.whitening.apply(design * gather_rows(effects.scales, slots))
    latent = gather_rows(_compute_prior_scores(conditional, effects), nested)
    if conditional.model.find_term(TimeEffect):  # times that only one group has are correlated with their neighbours
        diagonal, lower = (gather_rows(band, nested) for band in effects.prior.compute_precision_bands())
        linked = lower[:, :, None] * (nested[:, :, None] == nested[:, None] + 1)
        roots = jnp.linalg.cholesky(
            linked + linked.mT + jnp.eye(nested.shape[1]) * (diagonal + (diagonal == 0))[:, None]
        )
        latent = solve_triangular(roots, latent[..., None], lower=True)[..., 0]
        for bucket in conditional.solver.buckets:
            own = jnp.asarray(roots).at[bucket.members].get(mode="clip")
            solved = solve_triangular(own, bucket.gather(loadings).mT, lower=True).mT
            loadings = scatter_rows(loadings, bucket.rows, solved)
    return loadings, jnp.vecdot(loadings, latent[groups])


def _compute_gaussian_deviances(
    conditional: ConditionalGaussian, residuals: Array, effects: LevelEffects, by: str
) -> Array:
    """Return the solver's deviances `by` "row" or "group", with all effects of a group alone integrated out."""
    solver, whitening, group_count, columns = (
        conditional.solver,
        conditional.whitening,
        conditional.data.group_count,
        None,
    )
    if effects.nested.shape[1]:
        columns, of_nested = _build_nested_loadings(conditional, effects)
        residuals += of_nested
    if not (terms := _list_row_terms(conditional)):
        if by == "row":
            return solver.compute_row_deviances(residuals, columns)
        return solver.compute_group_deviances(residuals, group_count, columns)
    process = RowProcess(terms[0][1], *jnp.zeros((3, len(residuals))))
    for term, own, values in terms:
        loadings = whitening.diagonal * values * effects.scales[own]
        residuals += whitening.diagonal * values * effects.values[own] / conditional.tau
        if isinstance(term, Autoregression):
            correlations = effects.prior.subdiagonal / effects.prior.diagonal
            process = process._replace(loadings=loadings, correlations=correlations[own])
        else:
            process = process._replace(variances=process.variances + loadings**2)
    filtered = FilteredSolver(solver.buckets, solver.list_loadings(columns), process)
    if by == "row":
        return filtered.compute_row_deviances(residuals) - 2 * jnp.log(whitening.diagonal)
    return filtered.compute_group_deviances(residuals, group_count)


def compute_pointwise_log_likelihoods(
    conditional: ConditionalGaussian,
    auxiliary: Parameters,
    mixtures: dict[str, Array],
    residuals: Array,
    noise: Array,
    effects: LevelEffects,
    by: str,
) -> Array:
    """Return (N,) `by` "row", or (n,) by "group". `residuals` exclude the level `effects`, and `noise` all effects."""
    family, data = conditional.model.family, conditional.data
    if by == "row" and not family.has_residual_scale:
        return _compute_link_log_densities(conditional, auxiliary, noise, effects)
    if by == "row" and isinstance(family, ScaleMixture):
        precisions = family.compute_precisions(mixtures[family.name], data.groups)
        return _compute_heavy_tailed_log_densities(conditional, auxiliary, precisions, noise, effects)
    deviances = _compute_gaussian_deviances(conditional, residuals, effects, by)  # they include the squares, over τ²
    if not family.has_residual_scale:  # the Gaussian model's likelihood, times this draw's importance weight
        log_densities = conditional.compute_log_densities(conditional.compute_eta(noise), auxiliary)
        return data.sum_by_group(log_densities + noise**2 / 2) - deviances / 2
    if by == "row":
        return -compute_deviance(1, conditional.tau**2, deviances, 0.0) / 2
    deviances += data.sum_by_group(conditional.whitening.log_determinants - jnp.log(conditional.precisions))
    return -compute_deviance(data.sum_by_group(jnp.ones_like(noise)), conditional.tau**2, deviances, 0.0) / 2
