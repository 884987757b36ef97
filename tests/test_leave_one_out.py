"""Pointwise log likelihoods and replicates with effects of rows and times, under the parameters of a point estimate."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax
from series import SETTINGS, compute_covariance, select_rows, simulate_series

from bayes_mmtr import MMTR
from bayes_mmtr.inference.mcmc.effects_chain import EffectsChain
from bayes_mmtr.inference.mcmc.pointwise import compute_innovation_log_densities, integrate_normal
from bayes_mmtr.linalg.whitening import WhiteningOperator
from bayes_mmtr.results.predictive import _draw_new_effects, _draw_replicates
from bayes_mmtr.runtime import float64

pytestmark = pytest.mark.filterwarnings("ignore:The check of")

GRID, STEP = np.linspace(-5, 5, 81, retstep=True)  # of a standardised effect


def read_training_data(fit):
    predictor, rows = fit.result_.predictor, fit.result_.get_rows()
    return predictor.build_data(rows, predictor.find_training_codes(rows))


@float64
def compute_log_likelihoods(fit, by, count, point=None):
    """Return them for `count` copies of the parameters in `point`, or of the fit's."""
    predictor, rng = fit.result_.predictor, np.random.default_rng(0)
    draws = (point or predictor.point).select(np.zeros(count, dtype=int))
    return EffectsChain(predictor.model, read_training_data(fit), draws, rng).compute_log_likelihoods(by)


def compute_harmonic_means(log_likelihoods):
    """Return the leave-one-out log densities, by importance sampling."""
    return np.log(len(log_likelihoods)) - logsumexp(-log_likelihoods, axis=0)


def compute_dense_log_densities(fit, rows, covariance, units):
    """Return the log density of the rows of each of `units` (N,), given all other rows."""
    precision = np.linalg.inv(covariance)
    scores, densities = precision @ (rows["y"] - fit.intercept_ - np.tensordot(rows["X"], fit.coef_)), []
    for unit in np.unique(units):
        conditional = np.linalg.inv(precision[np.ix_(units == unit, units == unit)])
        densities.append(stats.multivariate_normal(cov=conditional).logpdf(conditional @ scores[units == unit]))
    return np.array(densities)


@pytest.mark.slow
@pytest.mark.parametrize("by", ["row", "group"])
def test_a_serial_effect_and_nested_levels_are_integrated_out(by):
    rows = select_rows(simulate_series(12, 20, 0, noise_sd=0.7, has_weights=True), np.arange(170))  # uneven gaps
    sessions = 10 * rows["groups"] + rows["time"] % 3
    rows |= {"y": rows["y"] + np.random.default_rng(1).normal(size=120)[sessions], "clusters": {"session": sessions}}
    fit = MMTR(0, 0, **SETTINGS | {"white_noise": True}).fit(**rows)
    assert fit.variance_components_.min() > 0.05 and fit.tau2_ > 0.05
    covariance = compute_covariance(fit, rows) + fit.cluster_variances_["session"] * np.equal.outer(sessions, sessions)
    expected = compute_dense_log_densities(fit, rows, covariance, rows["groups"] if by == "group" else np.arange(170))
    np.testing.assert_allclose(compute_log_likelihoods(fit, by, 2), [expected] * 2, rtol=1e-7)


@pytest.mark.slow
def test_times_of_a_single_group_are_integrated_out_given_the_other_times():
    rows = simulate_series(2, 60, 0, rho=0.0, time_sd=2.0)
    rows = select_rows(rows, rows["groups"] == rows["time"] // 6 % 2)  # the groups alternate, and share no time
    fit = MMTR(0, 0, **SETTINGS | {"serial": False, "time_effect": True}).fit(**rows)
    assert fit.variance_components_["time", "serial"] > 1
    expected = compute_dense_log_densities(fit, rows, compute_covariance(fit, rows), np.arange(60))
    np.testing.assert_allclose(compute_harmonic_means(compute_log_likelihoods(fit, "row", 2000)), expected, atol=0.1)


def integrate_series(likelihoods, rho):
    """Return log p(y) of one group, from its rows' `likelihoods` (m, intercepts, serial effects) on `GRID`."""
    transition = stats.norm.pdf(GRID, rho * GRID[:, None], np.sqrt(1 - rho**2)) * STEP
    mass = np.outer(*[stats.norm.pdf(GRID) * STEP] * 2)
    for likelihood in likelihoods:
        mass = (mass * likelihood) @ transition
    return np.log(mass.sum())


@pytest.mark.slow
@pytest.mark.parametrize(("family", "by"), [("poisson", "row"), ("poisson", "group"), ("student", "row")])
def test_other_families_with_a_serial_effect_match_quadrature(family, by):
    rows, sd = simulate_series(12, 8, 0, is_count=(is_count := family == "poisson")), 0.6 if is_count else 1.0
    rows = select_rows(rows, np.lexsort((rows["time"], rows["groups"])))
    rows["y"] = rows["y"] + (0 if is_count else 0.5 * np.random.default_rng(1).standard_t(3, 96))
    fit, tau = (
        MMTR(0, 0, **SETTINGS | {"family": family, "white_noise": not is_count}).fit(**rows),
        1 if is_count else 0.5,
    )
    point = (point := fit.result_.predictor.point)._replace(  # the simulation's variances
        tau=np.full(1, float(tau)),
        covariance={name: replace(each, scales=np.full((1, 1), sd / tau)) for name, each in point.covariance.items()},
        auxiliary={"serial_effect_rho": np.full(1, 0.8), "df_excess": np.ones(1)},
    )
    eta = (fit.intercept_ + np.tensordot(rows["X"], fit.coef_))[:, None, None] + sd * np.add.outer(GRID, GRID)
    y = rows["y"][:, None, None]
    likelihoods = stats.poisson.pmf(y, np.exp(eta)) if is_count else stats.t.pdf(y, 3, eta, tau)
    by_group = likelihoods.reshape(12, 8, *eta.shape[1:])
    expected = np.array([integrate_series(each, 0.8) for each in by_group])
    if by == "row":
        without = [integrate_series([*each[:j], 1, *each[j + 1 :]], 0.8) for each in by_group for j in range(8)]
        expected = expected.repeat(8) - without
    log_likelihoods = compute_log_likelihoods(fit, by, 500, point)
    sample_sizes = 1 / (softmax(-log_likelihoods, axis=0) ** 2).sum(axis=0)  # effective, of the importance weights
    assert np.median(sample_sizes) > 250
    assert np.sqrt(np.mean((compute_harmonic_means(log_likelihoods) - expected) ** 2)) < 0.07


@pytest.mark.parametrize("df", [2.5, 200])
def test_the_quadrature_of_a_row_effect_finds_every_peak(df):
    sds, residuals = (each.ravel() for each in np.meshgrid([0.01, 1.0, 30.0], [0.0, 3.0, 12.0, 150.0]))
    centers = np.array([0 * sds, residuals / sds, sds * residuals / (1 + sds**2)])
    widths = np.array([1 + 0 * sds, 1 / sds, (1 + sds**2) ** -0.5])
    x, step = np.linspace(-30, 30, 20_001, retstep=True)
    expected = logsumexp(stats.t.logpdf(residuals - sds * x[:, None], df) + stats.norm.logpdf(x)[:, None], 0, step)
    actual = float64(jax.jit(partial(integrate_normal, lambda x: jax.scipy.stats.t.logpdf(residuals - sds * x, df))))
    np.testing.assert_allclose(actual(centers, widths), expected, atol=0.01)


def test_a_row_given_its_neighbors_allows_for_a_negative_correlation():
    residuals, lags = np.array([0.5, -1.0, 2.0, 0.3]), np.abs(np.subtract.outer(*[np.arange(4)] * 2))
    whitening = WhiteningOperator.from_precisions(np.ones(4), 1.0, np.array([0, -0.6, -0.6, -0.6]))
    precision = np.linalg.inv((-0.6) ** lags)
    expected = stats.norm.logpdf(precision @ residuals / precision.diagonal(), 0, precision.diagonal() ** -0.5)
    actual = jax.jit(partial(compute_innovation_log_densities, jax.scipy.stats.norm.logpdf))
    np.testing.assert_allclose(actual(whitening.apply(residuals), whitening), expected, atol=0.01)


def test_replicates_from_new_effects_have_the_covariance_of_the_model():
    rows, count, rng = simulate_series(6, 15, 0, noise_sd=0.7, time_sd=1.0), 4000, np.random.default_rng(0)
    fit = MMTR(0, 0, **SETTINGS | {"white_noise": True, "time_effect": True}).fit(**rows)
    predictor, covariance = fit.result_.predictor, compute_covariance(fit, rows)
    draws = predictor.point.select(np.zeros(count, dtype=int))
    effects = _draw_new_effects(predictor, read_training_data(fit), draws, rng)
    y = _draw_replicates(replace(predictor, draws=draws, effects=effects), fit.result_.get_rows(), rng)
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (y - y.mean(axis=0)).T)
    eigenvalues = np.linalg.eigvalsh(np.cov(whitened))
    assert eigenvalues[0] > 0.65 and eigenvalues[-1] < 1.4  # sampling alone gives (1 ± √(90 / 4000))²
