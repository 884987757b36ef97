"""Tests of contrasts, regions, group coefficients and components against dense algebra and classical tests."""

from functools import reduce
from pathlib import Path

import arviz_stats
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dense import compute_fitted_covariance
from scipy import stats

from bayes_mmtr import MMTR, load, simulate
from bayes_mmtr.results.joint_tests import compute_quadratic_form_tail
from bayes_mmtr.results.regions import adjust_holm
from benchmarks import cases

pytestmark = pytest.mark.filterwarnings("ignore:The check of")
SAVED_FITS_DIRECTORY = Path(__file__).parent / "saved"
BASELINE_SETTINGS = {"max_rank": 0, "family": "normal", "shared_matrix": False, "serial": False, "group_noise": False}


@pytest.fixture(params=["map_fit", "posterior_fit"])
def fit(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def labelled_fit(study):
    coords = {"channel": ["Pz", "Fz", "Cz"], "ms": ["400", "300", "200", "100"]}
    return MMTR().fit(xr.DataArray(study.X, coords, ("row", "channel", "ms")), study.y, study.groups)


def compute_least_squares_contrast(design, y, weights):
    """Return the OLS estimate of ⟨weights, β⟩, its standard error and its 95% confidence bounds."""
    beta, (residual_sum_of_squares,), *_ = np.linalg.lstsq(design, y)
    df = len(y) - design.shape[1]
    sd = np.sqrt(residual_sum_of_squares / df * weights @ np.linalg.solve(design.T @ design, weights))
    return [weights @ beta, sd, *stats.t.interval(0.95, df, weights @ beta, sd)]


@pytest.mark.parametrize("penalty", ["lasso", "ridge"])
def test_contrast_without_random_effects_matches_full_ols(penalty):
    data, weights = cases.study("correlated entries", 0), np.arange(12.0)
    fit = MMTR(penalty=penalty, random_intercept=False, **BASELINE_SETTINGS).fit(data.X, data.y, data.groups)
    assert fit.coef_.all() == (penalty == "ridge")
    expected = compute_least_squares_contrast(
        np.column_stack([np.ones(240), data.X.reshape(240, -1)]), data.y, np.append(0, weights)
    )
    np.testing.assert_allclose(fit.contrast(weights.reshape(3, 4)), expected, rtol=1e-5)


@pytest.mark.parametrize("n", [4, 10])
def test_group_level_treatment_matches_t_test_of_group_means(n):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(n), 24)
    X, y = rng.normal(size=(n, 24, 3, 4)), 2 * rng.normal(size=n)[groups] + rng.normal(size=len(groups))
    X = (X - X.mean(axis=1, keepdims=True)).reshape(-1, 3, 4)
    fit = MMTR(**BASELINE_SETTINGS).fit(X, y, groups, covariates=pd.DataFrame({"arm": groups % 2}))
    design = np.column_stack([np.ones(n), np.arange(n) % 2])
    estimate, sd, lower, upper = compute_least_squares_contrast(design, y.reshape(n, -1).mean(axis=1), np.array([0, 1]))
    arm = fit.coef_table().loc["arm"]
    assert (arm["unshrunk"], arm["sd"]) == pytest.approx((estimate, sd), rel=0.02)
    assert arm["upper"] - arm["lower"] == pytest.approx(upper - lower, rel=0.05)  # z in place of t is 15% or more


@pytest.mark.slow
def test_coverage_and_region_detection_with_more_entries_than_rows():
    data, B = simulate(20, 6, shape=(10, 15), ranks=0, density=0, intercept_variance=1.0), np.zeros((10, 15))
    B[3, :4] = 1
    fit = MMTR(penalty="lasso", **BASELINE_SETTINGS).fit(data.X, data.y + np.tensordot(data.X, B), data.groups)
    entries = fit.coef_table().query("kind == 'entry'")
    assert 0.88 < ((entries["lower"] < B.ravel()) & (B.ravel() < entries["upper"])).mean() < 1
    assert list(fit.region_table(0).query("matters").index) == [3]


def test_random_projection_preserves_entry_sds_and_approximates_contrast_sds(study, map_fit, monkeypatch):
    monkeypatch.setattr("bayes_mmtr.results.intervals.MAX_ROOT_ROWS", 12)
    fit = MMTR().fit(study.X, study.y, study.groups)
    pd.testing.assert_frame_equal(fit.coef_table(), map_fit.coef_table())
    assert 0.01 < np.abs(np.log(fit.region_table(1)["sd"] / map_fit.region_table(1)["sd"])).mean() < 2 / np.sqrt(24)


def test_prediction_interval_widens_along_unselected_entry(study, map_fit):
    X = np.zeros((2, 3, 4))
    X[(1, *np.argwhere(map_fit.coef_ == 0)[0])] = 100
    fit = MMTR(max_rank=0).fit(study.X, study.y, study.groups)
    assert np.ptp(fit.predict(X)) == 0
    width_at_zero, width_at_100 = np.diff(fit.predict_interval(X))[:, 0]
    assert width_at_100 > 3 * width_at_zero


def test_posterior_contrast_matches_draws(posterior_fit):
    sums = posterior_fit.idata_["posterior"]["B"].values[..., 1, 1:3].sum(axis=-1)
    expected = [sums.mean(), sums.std(), *np.quantile(sums, [0.1, 0.9])]
    np.testing.assert_allclose(posterior_fit.contrast({0: 1, 1: slice(1, 2)}, 0.8), expected)


@pytest.mark.parametrize(
    "weights",
    [
        {"channel": ["Pz", "Fz"], "ms": slice(150, 300)},
        {0: slice(None, "Fz"), -1: [200, "300"]},
        xr.DataArray(
            np.outer([0, 1, 1, 0], [0, 1, 1]), {"ms": ["100", "200", "300", "400"], "channel": ["Cz", "Fz", "Pz"]}
        ),
    ],
)
def test_label_selection_matches_weight_array(labelled_fit, weights):
    expected = labelled_fit.contrast(np.outer([1, 1, 0], [0, 1, 1, 0]))
    pd.testing.assert_series_equal(labelled_fit.contrast(weights), expected)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"channel": "Oz"}, "no label 'Oz'"),
        ({"channel": slice("Fz", "Pz")}, "takes nothing"),
        ({"ms": slice(500, 600)}, "takes nothing"),
        ({"time": 100}, "axes are"),
        (np.ones((4, 3)), "shape"),
        (np.full((3, 4), np.nan), "NaN"),
    ],
)
def test_invalid_contrast_weights_raise(labelled_fit, weights, message):
    with pytest.raises(ValueError, match=message):
        labelled_fit.contrast(weights)


def test_region_row_matches_contrast_for_any_axis_order(fit):
    bounds = ["estimate", "sd", "lower", "upper"]
    np.testing.assert_allclose(fit.region_table(1).loc[2, bounds].astype(float), fit.contrast({1: 2}))
    np.testing.assert_allclose(fit.region_table().loc["all", bounds].astype(float), fit.contrast(np.ones((3, 4))))
    pd.testing.assert_frame_equal(fit.region_table([1, 0]).swaplevel().sort_index(), fit.region_table([0, 1]))
    with pytest.raises(ValueError, match="twice"):
        fit.region_table([0, -2])


@pytest.mark.parametrize("statistic", [2.0, 9.0, 40.0])
def test_quadratic_form_tail_matches_f_distribution_and_simulation(statistic):
    assert compute_quadratic_form_tail(statistic, np.ones(4), 12) == pytest.approx(
        stats.f.sf(statistic / 4, 4, 12), rel=0.02
    )
    weights, rng = np.array([5, 1, 0.2]), np.random.default_rng(0)
    simulated = np.mean(rng.chisquare(1, (400_000, 3)) @ weights > statistic * rng.chisquare(30, 400_000) / 30)
    assert compute_quadratic_form_tail(statistic, weights, 30) == pytest.approx(simulated, rel=0.1)


def test_holm_adjustment():
    np.testing.assert_allclose(adjust_holm(np.array([0.04, 0.01, 0.03, 0.9])), [0.09, 0.04, 0.09, 0.9])


def test_region_test_detects_cancelling_entries_but_not_pure_noise(estimator):
    data = cases.study("clean", 0)
    noise = data.y - np.tensordot(data.X, data.B)
    fit = estimator(**BASELINE_SETTINGS).fit(data.X, noise + data.X[:, 1, 0] - data.X[:, 1, 1], data.groups)
    rows = fit.region_table(0)
    assert list(rows["matters"]) == [False, True, False] and rows.loc[1, "lower"] < 0 < rows.loc[1, "upper"]
    assert (
        fit.summary().index("X matters") < fit.summary().index("Along axis 0, 1 of 3") < fit.summary().index("Entries")
    )
    assert "too correlated" not in fit.summary()
    fit.fit(data.X, noise, data.groups)
    assert not any(fit.region_table(by)["matters"].any() for by in (None, 0, 1))
    assert "no clear evidence that X matters" in fit.summary()


@pytest.mark.parametrize("penalty", ["lasso", "ridge"])
def test_between_group_entries_have_low_false_positive_rate(penalty):
    studies = (cases.study("between subjects", seed) for seed in range(12))
    fits = [MMTR(penalty=penalty, **BASELINE_SETTINGS).fit(data.X, data.y, data.groups) for data in studies]
    assert sum(fit.coef_table()["matters"].iloc[1:].any() or fit.region_table()["matters"].item() for fit in fits) <= 2


def test_correlated_entries_are_flagged_and_matter_only_if_interval_excludes_zero():
    data = cases.study("correlated entries", 0)
    fit = MMTR(1e-5, **BASELINE_SETTINGS).fit(data.X, data.y, data.groups)
    entries = fit.coef_table().query("kind == 'entry'")
    assert (entries["matters"] == entries["selected"] & (entries["lower"] * entries["upper"] > 0)).all()
    assert entries["matters"].sum() < entries["selected"].sum() and fit.region_table()["matters"].item()
    assert f"matter: {entries['matters'].sum()} of 12" in fit.summary() and "too correlated" in fit.summary()


def test_group_coefficients_reproduce_predictions(fit, study):
    group_coefficients = fit.group_table()["estimate"].to_numpy().reshape(30, 13)[study.groups]
    predicted = group_coefficients[:, 0] + (group_coefficients[:, 1:] * study.X.reshape(180, -1)).sum(axis=1)
    np.testing.assert_allclose(predicted, fit.predict(study.X, study.groups))


def test_group_sds_are_close_to_mixed_model_equations(map_fit, study):
    flat_x, slopes = study.X.reshape(180, -1), map_fit.effect_variance_ * reduce(np.kron, map_fit.covariances_)
    inverse = np.linalg.inv(compute_fitted_covariance(map_fit, study.X, study.groups))
    design, cross = (
        np.column_stack([np.ones(180), flat_x]),
        slopes @ (flat_x - flat_x.mean(axis=0)).T * (study.groups == 7),
    )
    fixed_effect_jacobian = np.eye(13)[1:] - cross @ inverse @ design
    covariance = (
        slopes
        - cross @ inverse @ cross.T
        + fixed_effect_jacobian @ np.linalg.solve(design.T @ inverse @ design, fixed_effect_jacobian.T)
    )
    ratios = map_fit.group_table().loc[7, "sd"].iloc[1:] / np.sqrt(np.diag(covariance))
    assert 0.9 < ratios.min() < ratios.mean() < 1.5


def test_group_table_lists_random_slopes_with_separate_z(study):
    fit = MMTR().fit(study.X, study.y, study.groups, Z=study.X[:, :2])
    np.testing.assert_allclose(
        fit.group_table().query("kind == 'departure'").loc[3, "estimate"], fit.random_effects_[3].ravel()
    )


def test_scores_and_loadings_reconstruct_random_slopes(map_fit):
    loadings, scores = map_fit.components(standardized=False)
    first, second = (loadings.loc[f"axis {k}", "estimate"].unstack("component").to_numpy() for k in range(2))
    np.testing.assert_allclose(
        first @ scores.loc[5, "estimate"].unstack().to_numpy() @ second.T, map_fit.random_effects_[5]
    )
    assert all((vectors.max(axis=0) > -vectors.min(axis=0)).all() for vectors in (first, second))


def test_loading_intervals_cover_true_loadings(fit, study):
    table = fit.components(0.99, standardized=False).loadings.loc[("axis 0", 1)]
    true_loadings = np.linalg.eigh(study.truth.covariances[0])[1][:, -1]
    true_loadings *= np.sign(true_loadings @ table["estimate"])
    assert ((table["lower"] < true_loadings) & (true_loadings < table["upper"])).all()
    assert (table["upper"] - table["lower"]).max() < 0.5  # without sign alignment, the width would be twice the loading


def test_components_are_empty_without_random_slopes(study):
    fit = MMTR(max_rank=0).fit(study.X, study.y, study.groups)
    assert [len(table) for table in fit.components()] == [0, 0]
    np.testing.assert_array_equal(fit.group_table().loc[4, "estimate"].iloc[1:], fit.coef_.ravel())


def test_arviz_summarizes_group_draws(posterior_fit):
    means = arviz_stats.summary(posterior_fit.group_draws(), var_names=["group_coef"], kind="stats", round_to="none")[
        "mean"
    ]
    table = posterior_fit.group_table().query("kind == 'entry'")
    assert (np.abs(means.to_numpy(float) - table["estimate"]) < 0.25 * table["sd"]).all()


def collect_result_tables(fit):
    return [fit.region_table(0), fit.contrast({1: 0}).to_frame(), fit.group_table(), *fit.components(), fit.checks()]


def test_fit_saved_without_rows_gives_identical_tables(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    for loaded, original in zip(
        collect_result_tables(load(tmp_path / "fit.nc")), collect_result_tables(fit), strict=True
    ):
        pd.testing.assert_frame_equal(loaded, original)


def test_format_2_files_support_regions_checks_and_group_table():
    estimate, posterior = (load(SAVED_FITS_DIRECTORY / f"v2-{kind}.nc") for kind in ("map", "posterior"))
    with pytest.warns(UserWarning, match="too narrow"):
        assert estimate.region_table()["estimate"].item() == pytest.approx(estimate.coef_.sum())
    assert posterior.region_table()["matters"].item()
    for old_fit in (estimate, posterior):
        assert "tails" in old_fit.checks().index and len(old_fit.group_table()) == len(old_fit.groups_) * (
            1 + old_fit.coef_.size
        )


def test_contrast_accepts_dict_of_label_weights(labelled_fit):
    weights = np.outer([1, 0, -1], [0, 0.5, 0, 2])
    by_label = labelled_fit.contrast({"channel": {"Pz": 1, "Cz": -1}, "ms": {300: 0.5, "100": 2}})
    pd.testing.assert_series_equal(by_label, labelled_fit.contrast(weights))
    with pytest.raises(ValueError, match="weights of 'channel' must be one finite number"):
        labelled_fit.contrast({"channel": {"Pz": np.nan}})


def test_window_selection_matches_region_table_row(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    rows, global_p_value = fit.region_table(0), fit.region_table()["p_value"].item()
    windows = pd.concat([load(tmp_path / "fit.nc").region_table({0: row}) for row in range(3)])
    np.testing.assert_allclose(windows.iloc[:, :4], rows.iloc[:, :4])
    np.testing.assert_allclose(
        windows["p_value"], np.maximum(fit.result_.tests.p_values["by 0"], global_p_value), rtol=1e-5
    )


@pytest.mark.parametrize("stored_terms", [600, 0])
def test_window_test_detects_cancelling_entries_with_few_false_positives(monkeypatch, stored_terms):
    monkeypatch.setattr("bayes_mmtr.results.joint_tests.MAX_STORED_TERMS", stored_terms)
    false_positive_count = 0
    for seed in range(20):
        data = cases.study("clean", seed)
        fit = MMTR(**BASELINE_SETTINGS).fit(data.X, data.y - data.X[:, 0, 1], data.groups)
        assert fit.region_table({0: 0, 1: [0, 1]})["matters"].item()
        false_positive_count += fit.region_table({0: [1, 2], 1: slice(0, 1)})["matters"].item()
    assert false_positive_count <= 3


@pytest.mark.filterwarnings("ignore:These terms are collinear")
@pytest.mark.parametrize("penalty", ["lasso", "ridge"])
@pytest.mark.parametrize("centered_axis", [1, 2])
def test_estimable_contrast_of_rank_deficient_x_matches_ols(penalty, centered_axis):
    data = cases.study("clean", 0)
    X, weights = (values - values.mean(axis=centered_axis, keepdims=True) for values in (data.X, data.X[:1] ** 2))
    fit = MMTR(penalty=penalty, random_intercept=False, **BASELINE_SETTINGS).fit(
        X, 0.1 * data.y + data.X[:, 2].sum(axis=1), data.groups
    )
    reduced_x, reduced_weights = (
        np.delete(values, 0, centered_axis).reshape(len(values), -1) for values in (X, weights)
    )
    expected = compute_least_squares_contrast(
        np.c_[np.ones(240), reduced_x], fit.fitted_table()["observed"], np.append(0, reduced_weights)
    )
    np.testing.assert_allclose(fit.contrast(weights[0]), expected, atol=0.02 * expected[1])
