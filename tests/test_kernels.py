"""A whole draw leaves the model's joint distribution invariant (Geweke 2004), and single samplers match references.

Parameters, effects and y are drawn from the model, with dense algebra. Kernels that are correct for each posterior
preserve that joint distribution, so no statistic of the state and y changes on average. The cases are generated from
the registries, so a new family, term or prior is tested as soon as it is registered.
"""

from dataclasses import replace
from functools import reduce
from itertools import cycle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from scipy import stats

from bayes_mmtr import BayesianMMTR
from bayes_mmtr.inference.mcmc.chains import StepSizeState, apply_kernels, count_draw_variates
from bayes_mmtr.inference.mcmc.conditional import (
    ConditionalGaussian,
    freeze_pseudo_observations,
    initialize_latent_state,
)
from bayes_mmtr.inference.mcmc.initialization import find_row_columns
from bayes_mmtr.inference.mcmc.kernels import HamiltonianKernel, list_kernels
from bayes_mmtr.inference.mcmc.kernels import covariance as covariance_kernels
from bayes_mmtr.inference.mcmc.target import AUGMENTATION, CenteringTransform, ChainState, Target
from bayes_mmtr.linalg.factors import INTERCEPT_COLUMNS, MATRIX_COLUMNS, DiagonalFactor
from bayes_mmtr.model import CoefficientPrior, Model, RandomTerm
from bayes_mmtr.model.component import PriorContext
from bayes_mmtr.model.data import Observations
from bayes_mmtr.model.families import FAMILIES, StudentT
from bayes_mmtr.model.priors import PRIORS
from bayes_mmtr.model.terms import GROUPS, ROW, TERM_TYPES, GroupVariance
from bayes_mmtr.model.terms import TIME as TIME_FACTOR
from bayes_mmtr.model.terms.kronecker.prior import apply_gate
from bayes_mmtr.model.terms.kronecker.rotation import LOG_SCALE_SD
from bayes_mmtr.model.terms.serial import TICKS_PER_GAP
from bayes_mmtr.montecarlo.stream import RandomBuffer, RandomStream, VariateCounts
from bayes_mmtr.preprocessing.standardized import StandardizedData, Weighting
from bayes_mmtr.runtime import float64
from bayes_mmtr.runtime.compiling import compile_function
from models.beta_family import Beta
from models.correlated_slopes import CorrelatedSlopes
from models.row_column_sparse import RowColumnSparse

DATASET_COUNT, DRAWS_PER_DATASET, BATCH_SIZE = 4000, 3, 500
SIGNIFICANCE = 1e-3  # of each case, after a Bonferroni correction
MAX_COUNT, MAX_UNCONSTRAINED_RESPONSE = 200, 15  # larger responses are not simulated accurately

GROUP_INDICES = np.repeat(np.arange(4), [3, 3, 2, 3])  # unequal sizes, so that the bucket has padding
ROW_COUNT, GROUP_COUNT = len(GROUP_INDICES), 4
RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.standard_normal((ROW_COUNT, 3)), RNG.uniform(0.5, 2, ROW_COUNT)
TIME = np.cumsum(RNG.integers(1, 4, ROW_COUNT))  # whole gaps, so that ρ may be negative
TICKS = np.array([0, 4, 20])  # the levels of a time effect
DESIGN_SHAPES = {MATRIX_COLUMNS: (3, 2), INTERCEPT_COLUMNS: (1,), ("intercept", "day"): (2,)}
DESIGNS = {columns: RNG.standard_normal((ROW_COUNT, np.prod(shape))) for columns, shape in DESIGN_SHAPES.items()}
DESIGNS[INTERCEPT_COLUMNS] = np.ones((ROW_COUNT, 1))
CONTEXT = PriorContext(ROW_COUNT, 3, DESIGN_SHAPES, 1.0, 1.0, (3, 2), (1, 2), np.arange(2), rank_prior=[2, 3, 3, 4])
CONTEXT = CONTEXT._replace(slope_scale=0.6, intercept_scale=0.5, cluster_scale=0.7)

ARGUMENTS = {
    "cluster intercept": ("item",),
    "factor slopes": (GROUPS, "day", ("intercept", "day")),
    "serial correlation": (1.0, True),
}
TERMS = {name: kind(*ARGUMENTS.get(name, ())) for name, kind in TERM_TYPES.items()}
TERMS["correlated slopes"] = CorrelatedSlopes("growth", ("intercept", "day"))
TERMS["item slopes"] = RandomTerm("item_slopes", ("intercept", "day"), "item")
# A family that is not listed gets every term that it allows. The others get subsets that select other code paths.
TERM_SUBSETS = {
    "normal": ("kronecker slopes", "group intercept"),  # constant rows
    "student": tuple(  # every other term, including any that is newly registered
        name for name in TERMS if name not in ("time effect", "row intercept", "cluster intercept", "correlated slopes")
    ),
    "binomial": ("kronecker slopes", "time effect", "row intercept"),
    "poisson": ("kronecker slopes", "isotropic slopes", "group intercept"),  # rows that are compressed once
    "negative-binomial": (
        "group intercept",
        "cluster intercept",
        "serial effect",
    ),  # rows that are compressed in each draw
    "beta": ("correlated slopes", "cluster intercept"),
}


class Case(NamedTuple):
    family: object
    terms: tuple
    prior: object
    is_approximate: bool = False  # whether β is drawn by conjugate gradients, and trajectories use single precision

    @property
    def name(self):
        return f"{self.family.name}, {self.prior.name}" + ", approximate" * self.is_approximate


def list_cases():
    """Return a case for each family or each prior, whichever are more, and an approximate one with constant rows."""
    families, priors, cases = [*FAMILIES.values(), Beta()], [*reversed(PRIORS.values()), RowColumnSparse()], []
    for _, family, prior in zip(max(families, priors, key=len), cycle(families), cycle(priors), strict=False):
        allowed = [name for name, term in TERMS.items() if family.has_residual_scale or isinstance(term, RandomTerm)]
        terms = tuple(TERMS[name] for name in TERM_SUBSETS.get(family.name, allowed))
        cases.append(Case(family, terms, prior, family.has_residual_scale and prior.accepts_gram_operator))
    return [*cases, Case(FAMILIES["normal"], (TERMS["group intercept"],), PRIORS["laplace"], True)]


def build_target(case):
    """Return a target whose response is a placeholder. Its Gram matrix and centring are deliberately inaccurate."""
    model = Model(case.family, case.terms).with_context(CONTEXT)
    prior = case.prior.with_context(CONTEXT).replace(fixed_scales=np.ones(1), coef_scale=np.float64(0.3))
    model = replace(model, coefficient_prior=prior, residual_scale=1.0 if case.family.has_residual_scale else None)
    ones, rng = np.ones(ROW_COUNT), np.random.default_rng(1)
    weights = WEIGHTS if case.family.has_residual_scale else ones
    data = StandardizedData(
        read_columns=lambda index: np.column_stack([X, ones])[index],
        read_design=lambda columns, index: DESIGNS[columns][index],
        group_designs={
            c: DESIGNS[c].shape[1] for c in sorted({INTERCEPT_COLUMNS, *(t.columns for t in model.group_terms)})
        },
        index=np.arange(ROW_COUNT),
        groups=GROUP_INDICES,
        grouping_factors={name: np.arange(ROW_COUNT) % (3 - k % 2) for k, name in enumerate(model.factor_names)}
        | {ROW: np.arange(ROW_COUNT), TIME_FACTOR: np.arange(ROW_COUNT) % len(TICKS)},
        time_ticks=TICKS,
        time=TIME,
        observations=Observations(ones, ones, 0.5 * ones * (not case.family.has_residual_scale), weights),
        noise_floor=0.0,
    ).to_model_data(model, Weighting())
    level_count = len(data.levels.terms)
    return Target(
        model=model,
        blocks=None,
        data=data,
        absorbed_fraction=0.5,
        augmentation=case.family.get_augmentation(ones, weights),
        centering=CenteringTransform(rng.normal(0, 0.3, (level_count, 3)), np.ones(level_count))
        if level_count
        else None,
        gram=20 * np.cov(rng.standard_normal((4, 6))) if case.is_approximate else None,
        row_columns=find_row_columns(model, data) if model.row_term and not case.family.has_residual_scale else None,
    )


def convert_to_position(target, sites, stream):
    """Return the sampler's coordinates of the `sites`. In those, the norm of each gated w_k is log-normal."""
    position = {name: sites[name] for name in target.scale_sites}
    if "total" in position:
        log_total_over_tau = jnp.log(sites["total"] / sites["tau"])
        position["total"] = jnp.log(sites["tau"]) + target.absorbed_fraction * log_total_over_tau
    if target.shape_transform.size:
        position["shapes"] = target.shape_transform.unconstrain(sites)
    for axis in target.axes:
        w, position[axis.gate] = sites[axis.columns], sites[axis.gate]
        norm = jnp.linalg.norm(apply_gate(w, sites[axis.gate], axis.probabilities))
        position[axis.columns] = w / norm * jnp.exp(LOG_SCALE_SD * stream.draw_normal())
    return position


def draw_group_effects(covariance, stream):
    """Return what the groups' terms add to each row (N,), over τ."""
    total = 0.0
    for factor in covariance.values():
        is_diagonal = isinstance(factor, DiagonalFactor)
        root = factor.scales * np.eye(factor.rank) if is_diagonal else reduce(jnp.kron, factor.matrices)
        effects = stream.draw_normal(GROUP_COUNT, factor.rank) @ root.T
        total += (DESIGNS[factor.columns] * effects[GROUP_INDICES]).sum(axis=1)
    return total


def build_correlation_root(rho, times, series):
    return jnp.linalg.cholesky(np.equal.outer(series, series) * rho ** np.abs(np.subtract.outer(times, times)))


def draw_level_effects(model, term_index, parameters, stream):
    effects = stream.draw_normal(len(term_index))
    for term in model.autoregressive_terms:
        index = np.flatnonzero(term_index == model.level_terms.index(term))
        series = (TIME, GROUP_INDICES) if term.factor == ROW else (TICKS / TICKS_PER_GAP, 0 * TICKS)
        effects = effects.at[index].set(build_correlation_root(parameters[term.rho_site], *series) @ effects[index])
    return model.compute_level_sds(parameters)[term_index] * effects


def draw_noise(target, parameters, key, stream):
    """Return the noise over τ (N,), and the latent variables of the scale mixtures."""
    model, innovations, scales, mixtures = target.model, stream.draw_normal(ROW_COUNT), WEIGHTS**-0.5, {}
    if isinstance(model.family, StudentT):
        half_df = 1 + parameters["df_excess"] / 2
        mixtures[StudentT.name] = dist.Gamma(half_df, half_df).sample(key, (ROW_COUNT,))
        innovations /= jnp.sqrt(mixtures[StudentT.name])
    if model.group_variance:
        mixtures[GroupVariance.name] = parameters["noise_spread"] * stream.draw_normal(GROUP_COUNT)
        innovations *= jnp.exp(mixtures[GroupVariance.name])[GROUP_INDICES]
    assert mixtures.keys() == {mixture.name for mixture in model.scale_mixtures}, "Simulate the new scale mixture here."
    if model.serial:
        innovations = build_correlation_root(parameters["rho"], TIME, GROUP_INDICES) @ innovations
    return scales * innovations, mixtures


def build_pseudo_observations(family, y, offset):
    """Return Gaussian responses and weights that depend on y alone, and approximate the likelihood only roughly."""
    parameters = jax.tree.map(jnp.asarray, family.get_initial_parameters())

    def take_newton_step(eta, _):
        gradient, curvature, _ = family.compute_derivatives(y, eta + offset, parameters, jnp.ones(ROW_COUNT))
        weights = jnp.maximum(curvature, 0.2)
        return eta - jnp.clip((gradient + eta) / (weights + 1), -1, 1), (eta - gradient / weights, weights)

    return [values[-1] for values in jax.lax.scan(take_newton_step, jnp.zeros(ROW_COUNT), length=8)[1]]


def build_conditional(target, state):
    tau, covariance, _ = target.evaluate_covariance(state.position)
    mixtures = state.latent.mixtures if state.latent else {}
    return ConditionalGaussian(
        target.model, target.data, tau, covariance, state.auxiliary, mixtures, target.augmentation
    )


def draw_noncentered_effects(target, state, eta, stream):
    """Return standard normal noncentred effects, conditional on the affine constraint that they imply `eta`."""
    conditional = build_conditional(target, state)
    residuals = conditional.compute_residuals(state.beta, state.latent.level_effects)
    start, unravel = ravel_pytree(conditional.draw_noncentered(stream))

    def compute_eta(vector):
        return conditional.compute_eta(conditional.solver.compute_noise(residuals, unravel(vector)))

    jacobian = jax.jacfwd(compute_eta)(start)
    return unravel(start + jnp.linalg.pinv(jacobian, rtol=1e-10) @ (eta - compute_eta(start)))


def simulate_state(target, seed, stream):
    """Return the target for a simulated y, the state that generated y, and whether that y is accurate.

    Selecting data sets by y alone does not change any posterior.
    """
    model, data, (prior_key, response_key) = target.model, target.data, jax.random.split(jax.random.key(seed))
    with handlers.trace() as trace, handlers.seed(rng_seed=prior_key):
        beta, tau, covariance, parameters = model.sample_parameters()
    sites, offset = {name: site["value"] for name, site in trace.items()}, data.observations.offset
    level_effects = draw_level_effects(model, data.levels.terms, parameters, stream)
    eta = X @ beta + tau * draw_group_effects(covariance, stream)
    eta += (data.levels.values * level_effects[data.levels.index]).sum(axis=1)
    latent = initialize_latent_state(model, data, {})._replace(level_effects=level_effects)
    if model.family.has_residual_scale:
        noise, mixtures = draw_noise(target, parameters, response_key, stream)
        y, weights, latent, is_accurate = eta + tau * noise, WEIGHTS, latent._replace(mixtures=mixtures), True
        response = y
    else:
        distribution = model.family.build_distribution(eta + offset, parameters, np.ones(ROW_COUNT, int))
        y = distribution.sample(response_key).astype(float)
        if distribution.support.is_discrete:
            is_accurate = (jnp.abs(y) < MAX_COUNT).all()
        else:
            is_accurate = (jnp.abs(dist.biject_to(distribution.support).inv(y)) < MAX_UNCONSTRAINED_RESPONSE).all()
        y = jnp.where(is_accurate, y, 1.0 if distribution.support.is_discrete else 0.5)
        response, weights = build_pseudo_observations(model.family, y, offset)
    if target.augmentation:
        mixtures, weights = {AUGMENTATION: target.augmentation.draw_weights(eta + offset, stream)}, np.ones(ROW_COUNT)
        latent = latent._replace(mixtures=mixtures, noncentered=None, moments=None)
    blocks = data.blocks._replace(rows=jnp.column_stack([X, response]))
    data = replace(data, blocks=blocks, weights=weights, observations=data.observations._replace(y=y))
    target = target._replace(data=data if target.augmentation else freeze_pseudo_observations(model, data))
    position, prior_state = convert_to_position(target, sites, stream), model.coefficient_prior.read_state(sites)
    state = ChainState(beta, prior_state, position, parameters, latent, StepSizeState.from_step_size(0.5))
    if latent.noncentered is not None:
        state = state._replace(latent=latent._replace(noncentered=draw_noncentered_effects(target, state, eta, stream)))
    return target, state._replace(latent=None) if model.has_constant_rows else state, is_accurate


def compute_statistics(target, state):
    """Return scalars and vectors by name: the state, and how well it fits y."""
    conditional, latent = build_conditional(target, state), state.latent
    residuals = conditional.compute_residuals(state.beta, latent and latent.level_effects)
    statistics = target.evaluate_covariance(state.position)[2] | state.position | state.auxiliary
    for axis in target.axes:
        statistics[axis.columns] = jnp.linalg.norm(statistics[axis.columns], axis=0)
        statistics[axis.unit_factor] = (statistics[axis.unit_factor] ** 2).sum(axis=1)
    statistics |= {"beta": state.beta, "|beta|": jnp.abs(state.beta), "prior": jnp.asarray(state.prior_state)}
    statistics["squares"] = residuals @ conditional.solver.solve(residuals)
    if latent:
        statistics |= {name: values[:4] for name, values in latent.mixtures.items()} | {"u": latent.level_effects}
    if latent and latent.noncentered is not None:
        eta = conditional.compute_eta(conditional.solver.compute_noise(residuals, latent.noncentered))
        statistics |= {"eta": eta[:3], "noncentered": jnp.array([(values**2).sum() for values in latent.noncentered])}
        statistics["log likelihood"] = conditional.compute_log_densities(eta, state.auxiliary).sum()
    return statistics


class GewekeTest:
    """One compiled program that simulates data sets, and takes `DRAWS_PER_DATASET` draws from each true state."""

    def __init__(self, case):
        self.target = target = build_target(case)
        size = len(target.scale_sites) + target.shape_transform.size
        size += sum(1 + rows * len(axis.probabilities) for rows, axis in zip((3, 2), target.axes, strict=False))
        hamiltonian = HamiltonianKernel(0.3 * np.eye(size), 0.8, case.is_approximate)
        hamiltonian = hamiltonian.replace(max_depth=2, steps_per_leaf=2, gate_speed=0.5)
        self.kernels = list_kernels(target, hamiltonian, jumps=True)
        self.counts, self.program = count_draw_variates(target, self.kernels), compile_function(self._run_batch)

    def _run_batch(self, coef_scale, *inputs):
        def run_dataset(inputs):
            seed, simulation_buffer, buffers = inputs
            target, start, is_accurate = simulate_state(self.target, seed, RandomStream(simulation_buffer))
            model, data = target.model, target.data
            prior = model.coefficient_prior.replace(coef_scale=coef_scale)
            sampled = target._replace(model=replace(model, coefficient_prior=prior))
            if model.has_constant_rows:
                blocks = model.build_whitening(data.weights, data.gaps, {}).whiten_blocks(data.blocks)
                sampled = sampled._replace(blocks=blocks, data=None)
            end, draws = jax.lax.scan(lambda *pair: apply_kernels(sampled, self.kernels, *pair), start, buffers)
            pair = jax.tree.map(lambda *leaves: jnp.stack(leaves), start, end)
            return is_accurate, jax.vmap(lambda state: compute_statistics(target, state))(pair), draws

        return jax.lax.map(run_dataset, inputs)

    def run(self, dataset_count, coef_scale_factor=1.0):
        """Return the statistics (data sets, before and after, …) and the draws. The factor misspecifies the sampler."""
        rng, batches = np.random.default_rng(0), []
        for seeds in np.arange(dataset_count).reshape(-1, BATCH_SIZE):
            simulation_buffers = RandomBuffer.from_generator(rng, VariateCounts(400, 400), BATCH_SIZE)
            buffers = RandomBuffer.from_generator(rng, self.counts, BATCH_SIZE, DRAWS_PER_DATASET)
            coef_scale = coef_scale_factor * self.target.model.coefficient_prior.coef_scale
            batches.append(self.program(coef_scale, seeds, simulation_buffers, buffers))
        is_accurate, *outputs = jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)
        if "log likelihood" in outputs[0]:  # JAX's Poisson sampler returns impossible counts where its rate overflows
            is_accurate &= np.isfinite(outputs[0]["log likelihood"][:, 0])
        assert is_accurate.mean() > 0.5
        return jax.tree.map(lambda values: values[is_accurate], outputs)


def find_changed_statistics(statistics):
    """Return by name the z-scores of significant changes in the means, and in the means of pairwise products."""
    columns = {
        f"{name}[{k}]": column
        for name, values in statistics.items()
        for k, column in enumerate(
            np.moveaxis(values.reshape(len(values), 2, np.prod(values.shape[2:], dtype=int)), 2, 0)
        )
    }
    assert [name for name, column in columns.items() if not np.isfinite(column).all()] == []
    # Quantiles are bounded, where some of the statistics have no variance.
    quantiles = {name: stats.rankdata(c.round(10)).reshape(c.shape) / c.size - 0.5 for name, c in columns.items()}
    products = {f"{a} * {b}": quantiles[a] * quantiles[b] for a in quantiles for b in quantiles if a <= b}
    scores = {}
    for functions in (quantiles, products):
        threshold = stats.norm.isf(SIGNIFICANCE / 4 / len(functions))
        for name, values in functions.items():
            changes = values[:, 1] - values[:, 0]
            standard_error = changes.std(ddof=1) / np.sqrt(len(changes))
            if abs(score := changes.mean() / (standard_error + 1e-12)) > threshold:
                scores[name] = round(float(score), 1)
    return scores


def distort_single_precision(blocks, single_precision, prepare=covariance_kernels.prepare_for_gradients):
    """Stand in for `prepare_for_gradients`, with a rounding error of 50% that only an exact acceptance step removes."""
    buckets = [
        bucket._replace(designs={key: (1 + single_precision / 2) * design for key, design in bucket.designs.items()})
        for bucket in blocks.layout.buckets
    ]
    return prepare(blocks.with_buckets(tuple(buckets)), False)


CASES = list_cases()


def test_the_cases_cover_every_registered_component():
    assert {case.family.name for case in CASES} > set(FAMILIES) and {case.prior.name for case in CASES} > set(PRIORS)
    assert {type(term) for case in CASES for term in case.terms} > set(TERM_TYPES.values())


@float64
@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=case.name, marks=[pytest.mark.slow] * (case is not CASES[-1])) for case in CASES],
)
def test_a_draw_preserves_the_joint_distribution(case, monkeypatch):
    monkeypatch.setattr(covariance_kernels, "prepare_for_gradients", distort_single_precision)
    test = GewekeTest(case)
    statistics, draws = test.run(DATASET_COUNT)
    assert find_changed_statistics(statistics) == {}
    rates = {name: np.mean(values) for name, values in draws.acceptance_rates.items()}
    assert min(rates.values()) > 0.05, rates
    assert max(residuals.max() for residuals in draws.solver_residuals.values()) <= 1
    if case.is_approximate:  # the distorted trajectories were corrected with double-precision energies
        assert 0.5 < draws.statistics["correction_rate"].mean() < 0.99
    # The negative control: kernels for a prior of another scale fail the same test.
    assert find_changed_statistics(test.run(DATASET_COUNT // 2, coef_scale_factor=2.0)[0])


def test_a_prior_with_overridden_sites_and_an_inherited_sampler_is_rejected():
    class HalfNormalScale(CoefficientPrior):
        def get_scale_prior(self):
            return dist.HalfNormal()

    with pytest.raises(ValueError, match="overrides get_scale_prior but not update_state"):
        BayesianMMTR(HalfNormalScale()).fit(X, X[:, 0], GROUP_INDICES)


@float64
def test_the_spike_and_slab_step_matches_quadrature_on_two_correlated_entries():
    precision, center = np.array([[30.0, 24.0], [24.0, 30.0]]), np.array([0.35, 0.1])
    gram = np.block([[precision, (precision @ center)[:, None]], [precision @ center, 100.0]])
    prior = CoefficientPrior(np.zeros(0), 0.4, 2, spike=True)

    def take_step(beta, buffer):
        drawn = prior.update_state(jnp.stack([gram, 2 * gram]), np.inf, beta, (), RandomStream(buffer))
        return drawn.beta, drawn

    buffers = RandomBuffer.from_generator(np.random.default_rng(0), prior.count_variates(), 60_000)
    drawn = jax.tree.map(np.asarray, jax.lax.scan(take_step, center, buffers)[1])

    # With the scale and the share integrated out, k included entries have density ∝ k! c / (2^k (c + ‖b‖₁)^(k + 1)).
    grid, width = np.linspace(-2, 2.5, 1500, retstep=True)
    values = np.append(0.0, grid)
    points = np.stack(np.meshgrid(values, values, indexing="ij"), axis=-1)
    k = (points != 0).sum(axis=-1)
    mass = np.array([1 / 3, 1 / 6, 1 / 3 * 2])[k] * (width / 2) ** k / (0.4 + np.abs(points).sum(axis=-1)) ** (k + 1)
    mass *= stats.multivariate_normal(center, np.linalg.inv(precision)).pdf(points)
    mass /= mass.sum()
    np.testing.assert_allclose(drawn.inclusion.mean(axis=0), np.tensordot(mass, points != 0), atol=0.01)
    np.testing.assert_allclose((drawn.beta != 0).mean(axis=0), np.tensordot(mass, points != 0), atol=0.015)
    np.testing.assert_allclose(drawn.beta.mean(axis=0), np.tensordot(mass, points), atol=0.005)


@float64
@pytest.mark.parametrize("prior", PRIORS.values(), ids=PRIORS)
def test_rescaling_matches_the_density_of_the_prior(prior):
    """For a prior draw of β, the log factor 0 is a draw from the density that `rescale` gives."""
    prior = prior.with_context(CONTEXT).replace(fixed_scales=np.ones(1), coef_scale=0.3)
    grid = np.linspace(-14, 8, 2201)  # contains 0

    def compute_quantile(key):
        with handlers.trace() as trace, handlers.seed(rng_seed=key):
            beta = prior()
        state = prior.read_state({name: site["value"] for name, site in trace.items()})
        return jax.nn.softmax(jax.vmap(lambda at: prior.rescale(beta, state, at)[1])(grid)) @ (grid < -1e-9)

    quantiles = compile_function(jax.vmap(compute_quantile))(jax.random.split(jax.random.key(0), 2000))
    assert stats.kstest(quantiles, "uniform").pvalue > SIGNIFICANCE


@float64
@pytest.mark.parametrize("concentration", [1.5, 20.0])
def test_gamma_draws_have_the_gamma_distribution(concentration):
    buffer = RandomBuffer.from_generator(np.random.default_rng(0), VariateCounts(120_000, 120_000))
    draws = RandomStream(buffer).draw_gamma(concentration, 20_000)
    assert stats.kstest(draws, stats.gamma(concentration).cdf).pvalue > SIGNIFICANCE


@float64
@pytest.mark.parametrize("tilt", [0.0, 1.1, -1.3, 6.0, 300.0])
def test_polya_gamma_draws_match_their_series_of_exponentials(tilt):
    rng, count, rates = np.random.default_rng(0), 20_000, 2 * (np.pi * np.arange(0.5, 400)) ** 2 + tilt**2 / 2
    buffer = RandomBuffer.from_generator(rng, VariateCounts(28 * count, 14 * count))
    draws = RandomStream(buffer).draw_polya_gamma(np.full(count, tilt))
    remainder = (np.tanh(tilt / 2) / (2 * tilt) if tilt else 0.25) - (1 / rates).sum()
    assert stats.ks_2samp(draws, rng.standard_exponential((count, 400)) @ (1 / rates) + remainder).pvalue > SIGNIFICANCE
