"""Tests that tied, skewed, sparse and lagged responses give a correct result, or a notice that states the cause."""

import numpy as np
import pandas as pd
import pytest
from irregular import assert_finite_predictions, simulate_irregular_study
from marks import map_only
from scipy import integrate, optimize, stats
from scipy.special import expit

from bayes_mmtr import MMTR, load, scorer
from bayes_mmtr.model.families import StudentT
from bayes_mmtr.results.predictive_distributions import LocationScalePredictive, Mixture
from benchmarks import cases
from benchmarks.dependence_cases import TIED_KINDS, simulate_study

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COEFFICIENTS = np.array([[0.5, 0, -0.3], [0, 0, 0.2]])


def simulate_rows(seed):
    """Return a generator, and X, the groups and the linear predictor of 20 groups of 10 rows."""
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(20), 10)
    X = rng.standard_normal((200, 2, 3))
    return rng, X, groups, np.tensordot(X, COEFFICIENTS) + 0.5 * rng.standard_normal(20)[groups]


def join_notices(fit):
    return " ".join(fit.notices_)


def get_entries(fit):
    return fit.coef_table().query("kind == 'entry'")


@pytest.mark.parametrize(
    ("estimator", "kind"),
    [*(("map", kind) for kind in TIED_KINDS), pytest.param("posterior", "likert ceiling", marks=pytest.mark.slow)],
    indirect=["estimator"],
)
def test_tied_responses_preserve_residual_variance_and_nonzero_entries(estimator, kind):
    study = simulate_study(kind, 0)
    fit = estimator().fit(study.X, study.y, study.groups)
    assert fit.family_ == "normal" and set(fit.noise_scales_.values()) == {1} and fit.tau2_ > 0.2 * study.y.var()
    assert fit.region_table()["matters"].item() and get_entries(fit)["matters"].to_numpy()[[0, 6]].all()
    assert "family='student'" not in join_notices(fit) and "group_noise=True" not in join_notices(fit)


def test_constant_groups_disable_group_noise_but_not_student_t():
    study = cases.study("outliers", 0)
    fit = MMTR().fit(study.X, np.where(study.groups < 3, 1.0, study.y), study.groups)
    assert fit.family_ == "student" and set(fit.noise_scales_.values()) == {1} and fit.coef_[0, 0] > 0.7


@pytest.mark.parametrize("setting", [{"family": "student"}, {"group_noise": True}])
def test_requested_residual_scale_that_would_collapse_raises(estimator, setting):
    study = simulate_study("likert ceiling", 0)
    with pytest.raises(ValueError, match=r"cannot be fitted, because \d+% of the values of y are tied"):
        estimator(**setting).fit(study.X, study.y, study.groups)


def test_ranks_with_a_negligible_probability_still_get_draws(monkeypatch, study):
    monkeypatch.setattr("bayes_mmtr.inference.map.rank_posterior.softmax", lambda scores: np.eye(len(scores))[-1])
    fit = MMTR().fit(study.X, study.y, study.groups)
    assert any(fit.ranks_)
    assert_finite_predictions(fit, study.X, study.y, study.groups)


def test_random_slopes_are_selected_under_skewed_heteroscedastic_noise():
    study = simulate_study("tail effect", 1, slope_sd=0.7)
    fit = MMTR().fit(study.X, study.y, study.groups)
    assert fit.family_ == "normal" and fit.ranks_ == (1, 1)


def test_covariate_dependent_skewed_noise_is_reported_for_auto_and_student_families():
    study, rng = simulate_study("tail effect", 0), np.random.default_rng(0)
    arm = pd.DataFrame({"arm": np.arange(480) % 2})
    y = rng.normal(size=30)[study.groups] + (1 + 2 * arm["arm"]) * rng.exponential(size=480)
    fit = MMTR().fit(study.X, y, study.groups, covariates=arm)
    assert "scale depends on arm" in join_notices(fit) and fit.covariate_coef_[0] == pytest.approx(2, abs=0.5)
    assert "and not its mean" in join_notices(MMTR(family="student").fit(study.X, y, study.groups, covariates=arm))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("response", "seed"), [("stage", 11), ("rating", 35), ("counts", 36), ("stage", 58), ("floor", 104)]
)
def test_small_interpolable_studies_keep_positive_residual_variance(response, seed):
    X, y, groups = simulate_irregular_study(response, seed)
    fit = MMTR().fit(X, y, groups)
    assert_finite_predictions(fit, X, y, groups)
    assert fit.tau2_ > 0.01


def test_rare_counts_with_an_offset_are_fitted_as_counts():
    rng, X, groups, eta = simulate_rows(14)
    exposure = rng.uniform(20, 400, 200)
    fit = MMTR().fit(X, rng.poisson(np.exp(eta - 6.7) * exposure), groups, offset=np.log(exposure))
    assert fit.family_ == "negative-binomial" and fit.coef_[0, 0] == pytest.approx(0.622, abs=0.15)  # from glmmTMB


def test_integer_response_with_identity_scale_offset_selects_normal_family():
    rng, X, groups, eta = simulate_rows(0)
    baseline = rng.uniform(40, 60, 200)
    assert (
        MMTR().fit(X, np.round(baseline + 3 * eta + rng.normal(0, 2, 200)), groups, offset=baseline).family_ == "normal"
    )


def test_offset_not_on_log_scale_is_reported(estimator):
    rng, X, groups, eta = simulate_rows(3)
    exposure = rng.uniform(1, 12, 200)
    y = rng.poisson(np.exp(eta) * exposure)
    with pytest.raises(ValueError, match=r"offset runs from .* pass its logarithm"):
        estimator(family="poisson").fit(X, y, groups, offset=30 * exposure)
    fits = [
        MMTR(family="poisson", max_rank=0).fit(X, y, groups, offset=offset)
        for offset in (exposure, np.log(9 * exposure))
    ]
    assert ["pass its logarithm" in join_notices(fit) for fit in fits] == [True, False]


def test_a_category_with_only_zeros_is_predicted_near_zero(estimator):
    (rng, X, groups, eta), arm = simulate_rows(3), pd.DataFrame({"arm": np.tile(list("aaabbbcccc"), 20)})
    is_zero = (arm["arm"] == "c").to_numpy()
    fit = estimator(family="poisson", max_rank=0).fit(
        X, rng.poisson(3 * np.exp(eta)) * ~is_zero, groups, covariates=arm
    )
    assert fit.predict(X, groups, covariates=arm)[is_zero].max() < 0.05
    assert fit.predict_interval(X, groups, covariates=arm)[is_zero].max() <= 1
    assert 1e-3 < fit.predict_interval(X, groups, covariates=arm, of="mean")[is_zero].max() < 2
    assert fit.checks()["holds"].all()


def maximize_laplace_approximation(design, y, groups, trials):
    """Return the largest Laplace log likelihood of a logistic random-intercept model, and the variance there."""

    def compute_loss(parameters):
        fixed, variance, effects = design @ parameters[:-1], np.exp(parameters[-1]), np.zeros(groups.max() + 1)
        for _ in range(40):
            probabilities = expit(fixed + effects[groups])
            precisions = np.bincount(groups, trials * probabilities * (1 - probabilities)) + 1 / variance
            effects += np.clip(
                (np.bincount(groups, y - trials * probabilities) - effects / variance) / precisions, -1, 1
            )
        random_effect_terms = effects @ effects / variance + np.log(precisions * variance).sum()
        return random_effect_terms / 2 - stats.binom.logpmf(y, trials, probabilities).sum()

    optimum = optimize.minimize(compute_loss, np.zeros(design.shape[1] + 1))
    return -optimum.fun, np.exp(optimum.x[-1])


@pytest.mark.parametrize(("seed", "intercept", "sd", "trials"), [(3, -5, 2.5, 10), (4, -2, 1.5, 1)])
def test_sparse_binomial_data_reach_the_maximum_of_the_laplace_approximation(seed, intercept, sd, trials):
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(100), 2)
    X = rng.standard_normal((200, 2, 3))
    y = rng.binomial(trials, expit(intercept + np.tensordot(X, COEFFICIENTS) + sd * rng.standard_normal(100)[groups]))
    fit = MMTR(0, 0, max_rank=0, family="binomial").fit(X, y, groups, trials=trials)
    log_likelihood, variance = maximize_laplace_approximation(np.c_[np.ones(200), X.reshape(200, 6)], y, groups, trials)
    assert fit.converged_ and fit.log_likelihood_ == pytest.approx(log_likelihood, abs=0.005)
    assert fit.intercept_variance_ == pytest.approx(variance, rel=0.02, abs=0.02)
    assert seed != 3 or log_likelihood == pytest.approx(-156.385, abs=0.001)  # from glmmTMB


def test_binary_pairs_on_which_the_laplace_approximation_degenerates_get_a_notice():
    rng, groups = np.random.default_rng(1), np.repeat(np.arange(100), 2)
    X = rng.standard_normal((200, 2, 3))
    y = rng.binomial(1, expit(-3 + np.tensordot(X, COEFFICIENTS) + 1.5 * rng.standard_normal(100)[groups]))
    assert "overstates their variance" in join_notices(
        MMTR(0, 0, max_rank=0, family="binomial", max_iter=300).fit(X, y, groups)
    )
    assert MMTR(max_rank=0).fit(X, y, groups).intercept_variance_ < 10


def test_large_counts_of_new_groups_have_the_log_normal_density():
    rng, X, groups, eta = simulate_rows(3)
    fit = MMTR(family="poisson").fit(X, y := rng.poisson(1e6 * np.exp(eta)), groups)
    sd = np.sqrt(1.05 * fit.intercept_variance_)
    expected = stats.norm.logpdf(np.log(y), fit.intercept_ + np.tensordot(X, fit.coef_), sd) - np.log(y)
    assert np.abs(fit.log_predictive(X, y) - expected).mean() < 0.1


@pytest.mark.parametrize(("scale", "y"), [(1e-4, 0.7), (1e-2, -4.0), (1.0, 300.0), (50.0, 3.0)])
def test_the_student_density_matches_adaptive_quadrature_at_any_ratio_of_scales(scale, y):
    mixture = Mixture(np.zeros(1), np.zeros((1, 1)), np.ones((1, 1)), np.full((1, 1), scale**2))
    distribution = LocationScalePredictive(mixture, StudentT(), StudentT().restore_parameters({"df": 3.0}), 0.0)
    points = np.unique(np.clip(y + scale * np.array([-1e3, -30, -1, 0, 1, 30, 1e3]), -9, 9))
    expected = integrate.quad(
        lambda eta: stats.norm.pdf(eta) * stats.t.pdf(y, 3, eta, scale), -10, 10, points=points, epsabs=0
    )
    assert distribution.compute_log_density(np.array([y]))[0] == pytest.approx(np.log(expected[0]), abs=1e-4)


def test_proportion_response_error_mentions_trials(estimator):
    rng, X, groups, eta = simulate_rows(4)
    with pytest.raises(ValueError, match=r"For proportions.*trials"):
        estimator(family="binomial").fit(X, rng.binomial(9, expit(eta)) / 9, groups, sample_weight=9)


@map_only
def test_two_labels_are_a_binary_response(estimator, tmp_path):
    rng, X, groups, _ = simulate_rows(4)
    labels = np.where(is_success := rng.random(200) < expit(1.5 * X[:, 0, 0]), "Yes", "no")
    fit, numeric = (estimator(max_rank=0).fit(X, y, groups) for y in (labels, is_success))
    assert fit.coef_[0, 0] > 0.8 and "'Yes' counts as 1" in join_notices(fit)
    np.testing.assert_array_equal(fit.coef_, numeric.coef_)
    fit.save(tmp_path / "fit.nc")
    np.testing.assert_array_equal(
        load(tmp_path / "fit.nc").log_predictive(X, labels), numeric.log_predictive(X, is_success)
    )
    with pytest.raises(ValueError, match="y has the label 'maybe'"):
        fit.log_predictive(X[:1], ["maybe"])


def test_categorical_order_determines_success_label():
    rng, X, groups, _ = simulate_rows(4)
    y = pd.Categorical(np.where(rng.random(200) < expit(1.5 * X[:, 0, 0]), "case", "control"), ["control", "case"])
    fit = MMTR(max_rank=0).fit(X, y, groups)
    assert fit.coef_[0, 0] > 0.8 and scorer("roc_auc")(fit, X, y, groups=groups) > 0.7


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "b", "c"], "two distinct labels"),
        (["yes", "Yes"], "two distinct labels"),
        (["yes", "NA"], "missing value"),
    ],
)
def test_non_binary_text_responses_raise(study, labels, message):
    with pytest.raises(ValueError, match=message):
        MMTR().fit(study.X, np.resize(labels, 180), study.groups)


def test_automatic_selection_of_log_link_warns():
    rng, X, groups, eta = simulate_rows(0)
    milliseconds = np.round(np.exp(6 + 0.4 * eta + 0.1 * rng.standard_normal(200)))
    with pytest.warns(UserWarning, match=r"log link.*rounded measurement, set family='normal'"):
        assert MMTR().fit(X, milliseconds, groups).family_ == "negative-binomial"


def test_response_constant_within_groups_is_reported_and_aggregation_recovers_effect(estimator):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(30), 6)
    means = rng.normal(size=(30, 3, 4))
    X, y = means[groups] + rng.normal(size=(180, 3, 4)), 2 * means[:, 0, 0] + rng.normal(size=30)
    assert "constant within every group" in join_notices(estimator().fit(X, y[groups], groups))
    aggregated_fit = MMTR(max_rank=0, random_intercept=False).fit(X.reshape(30, 6, 3, 4).mean(axis=1), y, np.arange(30))
    assert get_entries(aggregated_fit)["matters"].iloc[0]


def test_lagged_response_is_reported_and_initial_value_covariate_removes_bias():
    unadjusted_estimates, adjusted_estimates = [], []
    for seed in range(4):
        study = simulate_study("lagged y", seed)
        fit = MMTR(max_rank=0).fit(study.X, study.y, study.groups)
        assert "previous y is a term of the model: X[0, 0]" in join_notices(fit) and "'0, 0'" not in join_notices(fit)
        first = pd.DataFrame({"first": study.X[::4, 0, 0][study.groups]})
        unadjusted_estimates.append(fit.coef_[0, 0])
        adjusted_estimates.append(MMTR(max_rank=0).fit(study.X, study.y, study.groups, covariates=first).coef_[0, 0])
    assert np.mean(unadjusted_estimates) > 0.7 and np.mean(adjusted_estimates) == pytest.approx(0.5, abs=0.08)
