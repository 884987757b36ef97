"""Test simulated slopes and serial, time and row effects, and the plots and the report of fits that have them."""

import io
import re
import warnings
from dataclasses import replace
from html import escape

import numpy as np
import pandas as pd
import pytest
from matplotlib.dates import ConciseDateFormatter, date2num
from scipy.special import expit

from bayes_mmtr import MMTR, plots, simulate
from bayes_mmtr.report import page, write_report

MINIMAL_SETTINGS = {
    "lambda_b": 0.01,
    "lambda_l": 0.01,
    "max_rank": 0,
    "family": "normal",
    "random_slopes": False,
    **dict.fromkeys(["shared_matrix", "serial", "group_noise", "white_noise", "time_effect", "row_effect"], False),
}
DATES = pd.date_range("2024-01-01", periods=12, freq="7D")


def fit_quietly(data, settings, **keywords):
    with warnings.catch_warnings(action="ignore"):
        return MMTR(**MINIMAL_SETTINGS | settings).fit(data.X, data.y, data.groups, **keywords)


def compute_toeplitz_covariance(variance, rho, size):
    return variance * rho ** np.abs(np.subtract.outer(np.arange(size), np.arange(size)))


@pytest.fixture
def render_report(tmp_path, monkeypatch):
    """Return a function that gives a fit's HTML page, with only the time effect's image rendered."""
    render_images = page._render_images
    monkeypatch.setattr(
        page, "_render_images", lambda fit, *functions: render_images(fit, *{plots.time_effect} & set(functions))
    )

    def render_report(fit):
        write_report(fit, tmp_path / "report.html")
        return (tmp_path / "report.html").read_text(encoding="utf-8").partition("The summary as plain text")[0]

    return render_report


@pytest.mark.parametrize(
    ("arguments", "expected_sum"),
    [
        ({}, 213.12470204747126),
        ({"family": "binomial", "trials": 4, "coef_size": 0.05}, 643),
        (
            {"n_covariates": 2, "clusters": {"a": (4, 1.0)}, "shared_matrix": (7, 1.0), "serial_correlation": 0.5}
            | {"noise_spread": 0.3, "diffuse_variance": 1.0, "family": "student", "z_shape": (2, 3)},
            948.7448569165773,
        ),
    ],
)
def test_seeded_data_match_recorded_values(arguments, expected_sum):
    assert simulate(**arguments).y.sum() == pytest.approx(expected_sum, rel=1e-10)


def test_linear_predictor_is_sum_of_true_effects():
    slopes = {"groups": {"covariate1": 2.0, "X": 0.2}, "item": {"covariate0": 0.5, "X": 0.3}}
    data = simulate(
        m=[3, 5] * 2000,
        shape=(2,),
        z_shape=(2, 3),
        n_covariates=2,
        clusters={"item": (4000, 1.0)},
        random_slopes=slopes,
        serial_variance=0.4,
        time_effect=(1.0, 0.5),
        row_variance=0.7,
        family="binomial",
        coef_size=0.1,
    )
    truth, items, effects = data.truth, data.clusters["item"], data.truth.slope_effects
    expected = data.X @ truth.coef + data.covariates @ truth.covariate_coef + truth.cluster_effects["item"][items]
    expected += (data.Z * (truth.random_effects[data.groups] + effects["item", "X"][items])).sum(axis=(1, 2))
    expected += data.covariates[:, 1] * effects["groups", "covariate1"][data.groups]
    expected += data.covariates[:, 0] * effects["item", "covariate0"][items]
    expected += truth.serial_effects + truth.time_effects[data.time] + truth.row_effects
    np.testing.assert_allclose(truth.eta, expected, atol=1e-10)
    assert np.mean((data.y - expit(expected)) * truth.row_effects) == pytest.approx(0, abs=0.012)  # 4 standard errors
    samples = effects | {("groups", "serial"): truth.serial_effects, ("row", "intercept"): truth.row_effects}
    for label, values in samples.items():
        assert values.var() == pytest.approx(truth.variance_components[label], rel=4 * np.sqrt(2 / values.size))


@pytest.mark.parametrize("rho", [0.7, -0.6])
@pytest.mark.parametrize("serial_variance", [0.0, 1.0])
def test_serial_covariance_is_autoregressive(rho, serial_variance):
    data = simulate(10_000, 4, shape=(1,), ranks=0, tau2=0.5, serial_correlation=rho, serial_variance=serial_variance)
    errors = (data.y - data.X @ data.truth.coef).reshape(-1, 4)
    expected = compute_toeplitz_covariance(serial_variance or 0.5, rho, 4) + 0.5 * serial_variance * np.eye(4)
    np.testing.assert_allclose(np.cov(errors.T), expected, atol=4 * expected[0, 0] * np.sqrt(2 / 10_000))
    assert np.corrcoef(errors[:-1, -1], errors[1:, 0])[0, 1] == pytest.approx(0, abs=0.04)


def test_time_effect_has_requested_variance_and_correlation():
    effects = simulate(m=[20_000, 2], shape=(1,), ranks=0, time_effect=(2.0, 0.6)).truth.time_effects
    np.testing.assert_allclose(np.cov(effects[:-1], effects[1:]), compute_toeplitz_covariance(2.0, 0.6, 2), atol=0.12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"random_slopes": {"item": {"X": 1.0}}}, "has the factor 'item'"),
        ({"random_slopes": {"groups": {"covariate0": 1.0}}}, r"some of \['X'\] to variances"),
        ({"random_slopes": {"groups": ["X"]}}, "to variances"),
        ({"random_slopes": {"groups": {"X": -1.0}}}, "cannot be negative"),
        ({"serial_variance": -1.0}, "cannot be negative"),
        ({"serial_correlation": -1.0}, "serial_correlation must be in"),
        ({"time_effect": (1.0, 1.0)}, "time_effect's ρ must be in"),
        ({"row_variance": 1.0}, "does not apply to the normal family"),
        ({"family": "poisson", "serial_correlation": 0.5}, "without serial_variance"),
    ],
)
def test_invalid_argument_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        simulate(**arguments)


@pytest.fixture(scope="module")
def time_study():
    return simulate(15, 12, shape=(2, 2), ranks=0, time_effect=(2.0, 0.8))


@pytest.mark.parametrize(
    ("keyword", "times", "expected_x", "expected_label"),
    [
        ("time", DATES, date2num(DATES), "time"),
        ("clusters", DATES.strftime("%Y-%m-%d"), date2num(DATES), r"$\day$"),
        ("time", 2000 + np.arange(12) / 2, 2000 + np.arange(12) / 2, "time"),
        ("time", DATES - DATES[0], 7 * np.arange(12), "time, in days"),
    ],
    ids=["dates", "factor of dates", "numbers", "durations"],
)
def test_time_effect_plot_shows_true_effect_at_given_times(time_study, keyword, times, expected_x, expected_label):
    row_times = times[time_study.time]
    keywords = {keyword: row_times if keyword == "time" else {r"$\day$": row_times}}
    figure = plots.time_effect(fit_quietly(time_study, {"time_effect": True}, **keywords))
    figure.savefig(io.BytesIO(), format="raw", dpi=30)  # raises if the label is parsed as mathtext
    (ax,), truth = figure.axes, time_study.truth.time_effects - time_study.truth.time_effects.mean()
    x, estimates = ax.lines[-1].get_xydata().T
    np.testing.assert_allclose(x, expected_x, rtol=0, atol=1e-6)
    assert ax.get_xlabel() == expected_label
    assert isinstance(ax.xaxis.get_major_formatter(), ConciseDateFormatter) == (x[0] == date2num(DATES[0]))
    assert np.corrcoef(estimates, truth)[0, 1] > 0.9
    vertices = pd.DataFrame(ax.collections[0].get_paths()[0].vertices)
    lower, upper = vertices.groupby(0)[1].agg(["min", "max"]).to_numpy().T
    assert np.all((lower < estimates) & (estimates < upper))
    assert np.sum((lower < truth) & (truth < upper)) >= 10


@pytest.fixture(scope="module")
def normal_fit():
    slopes = {"groups": {"covariate0": 1.0}, "item": {"X": 0.3}}
    terms = {"random_slopes": slopes, "serial_correlation": 0.7, "serial_variance": 1.0, "time_effect": (1.0, 0.5)}
    data = simulate(10, 12, shape=(2, 2), ranks=0, n_covariates=1, clusters={"item": (8, 1.0)}, **terms)
    settings = {"random_slopes": {"groups": ["<i>dose"], "<b>item": ["X"]}, "time_effect": True}
    return fit_quietly(
        data,
        settings | {"serial": True, "white_noise": True},
        covariates={"<i>dose": data.covariates[:, 0]},
        clusters={"<b>item": data.clusters["item"]},
        time=data.time,
    )


@pytest.fixture(scope="module")
def binomial_fit():
    data = simulate(10, 8, shape=(2, 2), ranks=0, coef_size=0.05, family="binomial", trials=20, row_variance=1.0)
    return fit_quietly(data, {"family": "binomial", "row_effect": True}, trials=data.trials)


@pytest.mark.parametrize("fixture", ["normal_fit", "binomial_fit"])
def test_plots_show_groups_and_quantile_residuals(fixture, request):
    fit = request.getfixturevalue(fixture)
    assert plots.group_effects(fit).axes[0].get_title() == "Intercepts of 10 groups"
    ax = plots.residuals(fit).axes[0]
    residuals = ax.collections[0].get_offsets()[:, 1]
    assert ax.get_ylabel() == "quantile residual"
    assert residuals.std() == pytest.approx(1, abs=4 / np.sqrt(2 * len(residuals)))


def test_report_names_each_term_and_escapes_user_text(normal_fit, render_report):
    html = render_report(normal_fit)
    assert len(normal_fit.variance_components_) == 6
    for (factor, term), variance in normal_fit.variance_components_.items():
        assert f"<td>{escape(factor)}</td><td>{escape(term)}</td><td>{variance:.3g}</td>" in html
    assert 'alt="Time effect shared by all groups"' in html
    assert "<b>" not in html and "<i>" not in html


def test_report_has_row_variance_and_no_time_effect(binomial_fit, render_report):
    html = render_report(binomial_fit)
    assert "<td>row</td><td>intercept</td>" in html and "on the logit scale" in html
    assert "Time effect" not in html
    with pytest.raises(plots.NotApplicable, match="needs a time effect"):
        plots.time_effect(binomial_fit)


def test_report_says_that_intervals_are_cluster_robust(render_report):
    data = simulate(20, 12, shape=(2, 2), ranks=0, n_covariates=1, random_slopes={"groups": {"covariate0": 4.0}})
    data = replace(data, y=data.y + 5 * data.covariates[:, 0])  # the sentence covers significant terms only
    fit = fit_quietly(data, {}, covariates=data.covariates)
    assert re.search(r"<p>[^<]*covariate0[^<]*cluster-robust", render_report(fit))


def test_report_says_that_curvature_could_explain_slopes(render_report):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(30), 10)
    X = rng.normal(size=(300, 2)) + rng.normal(size=(30, 2))[groups]
    y = X[:, 0] ** 2 + rng.normal(size=300)
    with pytest.warns(UserWarning, match="check of"):
        fit = MMTR(**MINIMAL_SETTINGS | {"diffuse_slopes": True}).fit(X, y, groups)
    assert "curvature could explain these slopes" in render_report(fit)
