"""Tests of the response families: outliers, group-specific residual variance, binary outcomes and counts."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from dense import compute_fitted_covariance, compute_relative_error
from problems import build_training
from scipy import stats
from scipy.special import expit, logsumexp
from sklearn.linear_model import LogisticRegression

from bayes_mmtr import MMTR, BayesianMMTR, load, simulate
from bayes_mmtr.inference.mcmc.pointwise import compute_innovation_log_densities
from bayes_mmtr.linalg.whitening import WhiteningOperator
from bayes_mmtr.model import response_law
from bayes_mmtr.model.families import get_family
from bayes_mmtr.results.predictive_distributions import LinkPredictive, LocationScalePredictive, Mixture
from bayes_mmtr.runtime import float64
from benchmarks import cases

pytestmark = pytest.mark.filterwarnings(
    "ignore:The chains have not converged", "ignore:Some groups have only", "ignore:Estimated shape parameter"
)
create_posterior = partial(BayesianMMTR, chains=2, draws=300, n_jobs=1)
# For a test that does not concern the slopes, whose kernels take about half of a sampler's compilation.
FACTORIES_WITHOUT_POSTERIOR_SLOPES = [
    MMTR,
    pytest.param(partial(create_posterior, max_rank=0), id="posterior", marks=pytest.mark.slow),
]
# From η and the number of trials, or the negative binomial's size, to the SciPy distribution.
COUNT_DISTRIBUTIONS = {
    "binomial": lambda eta, size: stats.binom(size, expit(eta)),
    "poisson": lambda eta, size: stats.poisson(np.exp(eta)),
    "negative-binomial": lambda eta, size: stats.nbinom(size, size / (size + np.exp(eta))),
}


def get_summary_text(fit):
    return " ".join(fit.summary().split())


@float64
@pytest.mark.parametrize("family", COUNT_DISTRIBUTIONS)
def test_count_family_matches_scipy_and_autodiff(family):
    y, eta, family_object = np.array([0.0, 1, 3, 4]), np.array([-3.0, 0.2, 1.5, 4]), get_family(family)
    parameters, expected = (
        family_object.restore_parameters({"dispersion": 4.0}),
        COUNT_DISTRIBUTIONS[family](eta, 4).logpmf(y),
    )

    def compute_nll(eta):
        return -response_law(family, eta, trials=4, dispersion=4.0).log_prob(y).sum()

    assert compute_nll(eta) == pytest.approx(-expected.sum())
    np.testing.assert_allclose(family_object.compute_log_density(y, eta, parameters, 4), expected)
    gradient = jax.grad(compute_nll)
    for derivative in family_object.compute_derivatives(y, eta, parameters, 4):
        np.testing.assert_allclose(derivative, jax.jit(gradient)(eta), rtol=1e-6)
        gradient = jax.grad(lambda eta, previous=gradient: previous(eta).sum())


@pytest.mark.parametrize("family", ["student", *COUNT_DISTRIBUTIONS])
def test_predictive_distributions_match_simulation(family):
    rng, center = np.random.default_rng(0), np.array([-1.0, 2.5])
    mixture = Mixture(
        center,
        0.3 * stats.norm.ppf((np.arange(400)[:, None] + [0.5, 0.5]) / 400),
        np.full((400, 2), 0.4),
        np.full((400, 2), 2.0),
    )
    eta = center + 0.7 * rng.standard_normal((200_000, 2))
    family_object = get_family(family)
    parameters = family_object.restore_parameters({"df": 3.0, "dispersion": 9.0})
    if family == "student":
        predictive, conditional = (
            LocationScalePredictive(mixture, family_object, parameters, 0.0),
            stats.t(3, eta, 2**0.5),
        )
    else:
        predictive, conditional = (
            LinkPredictive(mixture, family_object, parameters, np.full(2, 9)),
            COUNT_DISTRIBUTIONS[family](eta, 9),
        )
    y = conditional.rvs(eta.shape, rng)
    np.testing.assert_allclose(
        predictive.compute_bounds(0.9),
        np.quantile(y, [0.05, 0.95], axis=0),
        atol=0.06 if family == "student" else 1e-9,
        rtol=0.03,
    )
    densities = (conditional.logpdf if family == "student" else conditional.logpmf)(np.array([0.0, 7]))
    np.testing.assert_allclose(
        predictive.compute_log_density(np.array([0.0, 7])), logsumexp(densities, axis=0) - np.log(len(eta)), atol=0.01
    )
    if family != "student":
        np.testing.assert_allclose(predictive.compute_mean(), y.mean(axis=0), rtol=0.015)


def test_the_normal_predictive_density_is_close_to_the_plug_in_one(study, map_fit):
    sds = np.sqrt(np.diag(compute_fitted_covariance(map_fit, study.X, study.groups)))
    expected = stats.norm.logpdf(study.y, map_fit.predict(study.X), sds)
    assert np.abs(map_fit.log_predictive(study.X, study.y) - expected).mean() < 0.08


@pytest.mark.parametrize("create_estimator", [MMTR])  # benchmarks/studies runs the posterior
def test_outliers_are_reported_and_select_no_slopes(create_estimator):
    data = cases.study("outliers", 0)
    fit, outliers = (
        create_estimator().fit(data.X, data.y, data.groups),
        np.flatnonzero(data.y != cases.study("clean", 0).y),
    )
    assert fit.family_ == "student" and 2 < fit.df_ < 5 and not re.search("[Rr]anks: [1-9]", fit.summary())
    normal = MMTR(family="normal", group_noise=False).fit(data.X, data.y, data.groups)
    assert "Random slopes would fit, but" in " ".join(normal.notices_)
    assert {row for row, _ in fit.result_.findings.downweighted_rows[:3]} == set(outliers)
    assert f"{outliers[0]} (0.0" in get_summary_text(fit) and "Selected automatically" in get_summary_text(fit)
    assert np.mean(np.diff(fit.predict_interval(data.X, data.groups, level=0.8))) < 4


def test_single_outlier_does_not_shift_predictions_but_skewness_does():
    clean, skewed = cases.study("clean", 0), cases.study("skewed", 0)
    outlier_fit = MMTR().fit(clean.X, np.where(np.arange(240) == 5, -999, clean.y), clean.groups)
    assert np.mean((outlier_fit.predict(clean.X, clean.groups) - clean.y) ** 2) < 1.1
    fit = MMTR().fit(skewed.X, skewed.y, skewed.groups)
    assert fit.noise_mean_ > 0.2 and abs(np.mean(fit.predict(skewed.X, skewed.groups) - skewed.y)) < 0.1


def test_student_noise_does_not_depend_on_units():
    data = cases.study("outliers", 1, slopes=True)
    fit, other = (
        MMTR().fit(data.X * scale, data.y / scale + shift, data.groups) for scale, shift in ((1, 0), (1e6, 1e-3))
    )
    assert (
        all(fit.ranks_)
        and compute_relative_error(other.coef_ * 1e12, fit.coef_) < 1e-4
        and other.df_ == pytest.approx(fit.df_, rel=1e-3)
    )


@pytest.mark.parametrize("create_estimator", FACTORIES_WITHOUT_POSTERIOR_SLOPES)
def test_group_specific_variances_widen_intervals(create_estimator):
    data = cases.study("noisy groups", 1)
    fit = create_estimator().fit(data.X, data.y, data.groups)
    scales, widths = np.array(list(fit.noise_scales_.values())), np.diff(fit.predict_interval(data.X, data.groups))
    assert (
        fit.family_ == "normal"
        and scales[:5].mean() > 1.8 * scales[5:].mean()
        and widths[:40].mean() > 1.7 * widths[40:].mean()
    )
    assert fit.tau2_ == pytest.approx((5 * 10 + 25) / 30, rel=0.35)
    history = (data.X[:8], data.y[:8], [99] * 8)
    assert np.diff(fit.predict_interval(data.X[:8], [99] * 8, history=history)).mean() == pytest.approx(
        widths[:8].mean(), rel=0.15
    )


def test_clean_data_select_no_optional_component(estimator):
    data = cases.study("clean", 0)
    rows = np.arange(240) % 8 < 6
    fit = estimator().fit(data.X[rows], data.y[rows], data.groups[rows])
    assert (fit.family_, fit.df_, fit.serial_correlation_, fit.cluster_variances_) == ("normal", None, 0, {})
    assert set(fit.noise_scales_.values()) == {1} and "Family and further terms" not in fit.summary()


@pytest.mark.parametrize(
    ("create_estimator", "family"),
    [  # benchmarks/studies runs the binomial posterior
        (MMTR, "binomial"),
        (MMTR, "negative-binomial"),
        pytest.param(create_posterior, "negative-binomial", id="posterior-negative-binomial", marks=pytest.mark.slow),
    ],
)
def test_count_family_is_inferred_and_predicted(create_estimator, family, tmp_path):
    design = {"shape": (3, 4), "ranks": 1, "coef_size": 0.05, "intercept": 0.8, "intercept_variance": 0.3}
    data = simulate(
        30,
        48,
        **design,
        family=family,
        trials=5,
        tau2=1.0 if family == "binomial" else 0.3,
        clusters={"item": (12, 0.3)},
    )
    is_training = np.arange(len(data.y)) % 48 < 8

    def select_arguments(mask):
        extra_arguments = {"trials": 5} if family == "binomial" else {"offset": 0.0}
        return {
            "X": data.X[mask],
            "groups": data.groups[mask],
            "clusters": {"item": data.clusters["item"][mask]},
        } | extra_arguments

    fit, y = create_estimator().fit(y=data.y[is_training], **select_arguments(is_training)), data.y[~is_training]
    assert fit.family_ == family and compute_relative_error(fit.coef_, data.truth.coef) < 0.5
    is_listed_as_close = "cannot choose between these ranks and (1, 1)" in " ".join(fit.summary().split())
    assert fit.ranks_ == (1, 1) or (is_listed_as_close and family == "negative-binomial" and isinstance(fit, MMTR))
    bounds, predicted = (
        fit.predict_interval(**select_arguments(~is_training)),
        fit.predict(**select_arguments(~is_training)),
    )
    assert (bounds % 1 == 0).all() and np.mean((bounds[:, 0] <= y) & (y <= bounds[:, 1])) > 0.94
    assert (
        predicted.min() > 0
        and np.median(predicted / predicted.mean()) < 1.2
        and (family != "binomial" or predicted.max() < 5)
    )
    best = COUNT_DISTRIBUTIONS[family](data.truth.eta[~is_training], 5 if family == "binomial" else 3).logpmf(y).mean()
    assert best - 0.25 < fit.log_predictive(y=y, **select_arguments(~is_training)).mean() < best
    fit.save(tmp_path / "fit.nc", include_data=True)
    np.testing.assert_array_equal(
        (loaded := load(tmp_path / "fit.nc")).predict(**select_arguments(~is_training)), predicted
    )
    with pytest.raises(ValueError, match=r"(offset|trials) was given to fit"):
        fit.predict(data.X[:2])
    if isinstance(fit, BayesianMMTR):
        row, group = (loaded.loo(by).elpd / is_training.sum() for by in ("row", "group"))
        assert best - 0.35 < group < best + 0.05 and best - 0.3 < row < best + 0.1
        assert (fit.posterior_predictive(20)["posterior_predictive"]["y"] % 1 == 0).all()
        assert fit.prior_predictive(20)["prior_predictive"]["y"].min() >= 0


def test_an_offset_scales_the_counts_and_a_weight_repeats_a_row():
    data, weights = cases.study("counts", 0), 1.0 + (np.arange(240) % 8 == 0)
    fit, shifted = (
        MMTR(0, 0, max_rank=0, family="poisson").fit(data.X, data.y, data.groups, offset=offset) for offset in (0, 2)
    )
    assert shifted.intercept_ == pytest.approx(fit.intercept_ - 2, abs=1e-3)
    np.testing.assert_allclose(fit.predict(data.X, offset=np.log(3)), 3 * fit.predict(data.X, offset=0))
    repeated_index = np.append(np.arange(240), np.flatnonzero(weights > 1))
    weighted = MMTR(0, 0, max_rank=0, family="poisson").fit(data.X, data.y, data.groups, sample_weight=weights)
    repeated = MMTR(0, 0, max_rank=0, family="poisson").fit(
        data.X[repeated_index], data.y[repeated_index], data.groups[repeated_index]
    )
    assert (
        compute_relative_error(weighted.coef_, repeated.coef_)
        < 1e-3
        < compute_relative_error(weighted.coef_, fit.coef_)
    )


def test_the_scale_of_the_weights_does_not_matter_and_weight_zero_leaves_a_row_out(study, map_fit):
    weighted_fit = MMTR().fit(study.X, study.y, study.groups, sample_weight=1e6)
    assert compute_relative_error(weighted_fit.coef_, map_fit.coef_) < 1e-4 and weighted_fit.tau2_ == pytest.approx(
        1e6 * map_fit.tau2_, rel=1e-3
    )
    X, y, groups = (np.concatenate([values, values[:2]]) for values in (study.X, study.y, study.groups))
    y[-1] = 1e4
    with pytest.warns(UserWarning, match="2 rows have a weight of 0"):
        fit = MMTR().fit(X, y, groups, sample_weight=np.arange(182) < 180)
    np.testing.assert_array_equal(fit.coef_, map_fit.coef_)


@pytest.mark.parametrize("create_estimator", FACTORIES_WITHOUT_POSTERIOR_SLOPES)
def test_separation_and_empty_groups_give_a_finite_fit_and_a_notice(create_estimator):
    data = cases.study("binary", 0)
    with pytest.warns(UserWarning, match=r"perfect separation: y is split exactly by X\[1, 1\]"):
        fit = create_estimator().fit(data.X, data.X[:, 1, 1] > 0, data.groups)
    assert np.isfinite(fit.coef_table()["estimate"]).all() and fit.coef_.argmax() == 5
    with pytest.warns(UserWarning, match="only zeros.*: 0, 1, 2"):
        fit = create_estimator().fit(data.X, data.y * (data.groups > 2), data.groups)
    assert fit.family_ == "binomial" and 0 < fit.predict(data.X, data.groups)[:24].mean() < 0.2


def test_sentinel_value_in_x_raises(estimator):
    data = cases.study("outlying entry", 0)
    with pytest.raises(ValueError, match=rf"X\[0, 0\] is -999 in rows {data.X[:, 0, 0].argmin()} "):
        estimator().fit(data.X, data.y, data.groups)


def test_skewed_and_sparse_entries_are_not_sentinels(study):
    X = np.exp(3 * study.X)
    X[:, 0, 0] = 50.0 * (np.arange(180) == 3)
    assert build_training(MMTR(), X=X, y=study.y, groups=study.groups).scaling.weight.all()


@pytest.mark.parametrize(
    ("settings", "value", "keywords", "message"),
    [
        ({"family": "poisson"}, -1, {}, "y must count.*negative, in rows 7 "),
        ({"family": "negative-binomial"}, 0.5, {}, "y must count.*fractional, in rows 7 "),
        ({"family": "binomial"}, 2, {}, "more successes than 1.*in rows 7 "),
        ({}, 4, {"trials": 3}, "more successes than trials, in rows 7 "),
        ({}, 1, {"trials": np.where(np.arange(180) == 7, 1.5, 2)}, "trials is negative or fractional, in rows 7 "),
        ({}, 1, {"sample_weight": np.where(np.arange(180) == 7, -1, 1)}, "sample_weight is negative, in rows 7 "),
        ({"family": "poisson"}, 1, {"trials": 3}, "trials belongs to the binomial family"),
        ({"white_noise": True}, 1, {"time": np.arange(180)}, "white_noise=True belongs to"),
        ({"family": "poisson", "group_noise": True}, 1, {}, "group_noise=True does not apply to the poisson family"),
        ({"family": "gamma"}, 1, {}, "family must be"),
        ({"shared_matrix": True}, 1, {}, "shared_matrix=True cannot be met: no matrix occurs twice"),
    ],
)
def test_invalid_family_input_raises(estimator, study, settings, value, keywords, message):
    y = np.where(np.arange(180) == 7, value, np.arange(180) % 2)
    with pytest.raises(ValueError, match=message):
        estimator(**settings).fit(study.X, y, study.groups, **keywords)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The chains have not converged")
def test_a_binary_posterior_with_no_random_effects_is_a_logistic_regression():
    data = simulate(60, 8, shape=(2, 2), ranks=0, family="binomial", coef_size=0.1, intercept=-0.5)
    fit = BayesianMMTR(chains=2, warmup=50, draws=300, max_rank=0, random_intercept=False)
    fit.fit(data.X, data.y, data.groups)
    plain = LogisticRegression(C=1e9).fit(data.X.reshape(-1, 4), data.y)
    np.testing.assert_allclose(
        np.append(fit.coef_, fit.intercept_), np.append(plain.coef_, plain.intercept_), atol=0.07
    )


@float64
@pytest.mark.parametrize(("rho", "df"), [(0.0, 3.0), (0.05, 2.1), (0.6, 3.0), (0.98, 5.0), (0.6, 200.0)])
@pytest.mark.slow
def test_student_conditional_density_with_ar1_matches_quadrature(rho, df):
    noise, weights = np.array([0.3, -1.0, 9.0, 0.5, 0.2, -0.4]), np.array([1.0, 2.0, 0.5, 1.0, 3.0, 1.0])
    correlations = rho * np.array([0, 1, 1, 1, 0, 1])  # two groups
    whitening = WhiteningOperator.from_precisions(weights, 0.8, correlations if rho else None)

    def compute_joint_log_density(value, row):
        scaled = np.where(np.arange(6) == row, value, noise) * np.sqrt(0.8 * weights)
        return stats.t.logpdf((scaled - correlations * np.roll(scaled, 1)) / np.sqrt(1 - correlations**2), df).sum(
            axis=-1
        )

    values, step = np.linspace(-300, 300, 60_001, retstep=True)
    expected = [
        compute_joint_log_density(noise[row], row) - logsumexp(compute_joint_log_density(values[:, None], row), b=step)
        for row in range(6)
    ]
    actual = compute_innovation_log_densities(
        partial(jax.scipy.stats.t.logpdf, df=df), whitening.apply(noise), whitening
    )
    np.testing.assert_allclose(actual, expected, atol=0.01, rtol=0.01)
