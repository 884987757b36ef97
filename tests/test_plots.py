"""Test that the plots show the fit's values, are legible, and leave matplotlib's global state unchanged."""

import copy
import io
from itertools import combinations, pairwise

import arviz_plots
import arviz_stats
import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot
from matplotlib.text import Text
from matplotlib.transforms import Bbox
from sklearn.exceptions import NotFittedError

from bayes_mmtr import MMTR, BayesianMMTR, load, plots, simulate
from bayes_mmtr.plots.heat_map import DIVERGING_COLORMAP, HeatMap, create_symmetric_norm
from bayes_mmtr.plots.layout import create_panels, draw_intervals
from bayes_mmtr.preprocessing.arrays import Axis

COMMON_PLOTS = ["coefficients", "regions", "covariances", "scree", "loadings", "scores", "group_effects", "residuals"]
POSTERIOR_PLOTS = ["ranks", "predictive", "trace", "rank_histogram", "energy", "ess"]
MARKUP_LABELS = [r"$\notacommand$", "<b>", "_a"]


def render_figure(figure):
    figure.savefig(io.BytesIO(), format="raw", dpi=50)
    return figure


def get_texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def get_cell_values(ax):
    return np.ma.filled(ax.images[0].get_array(), np.nan)


def transform_draws(fit, transform):
    """Return a copy of `fit` with `transform` applied to each group of its draws."""
    transformed = copy.copy(fit)
    transformed.idata_ = xr.DataTree.from_dict(
        {name: transform(node.to_dataset()) for name, node in fit.idata_.items()}
    )
    return transformed


@pytest.fixture(scope="module")
def rescaled_fit(study):
    """Fit the study with the first row of X rescaled, and with labels that contain mathtext and markup."""
    X = xr.DataArray(study.X * [[1000], [1], [1]], dims=("row", r"$\site$", "band"), coords={r"$\site$": MARKUP_LABELS})
    return MMTR().fit(X, study.y, [rf"$\group{group:02}$" for group in study.groups])


@pytest.fixture(scope="module")
def vector_fit():
    """Fit a vector X with `max_rank=0` and one pair of penalties."""
    data = simulate(2100, 2, shape=(5,), ranks=0, intercept_variance=1.0)
    return MMTR(0.001, 0.0, max_rank=0).fit(data.X, data.y, data.groups)


@pytest.mark.parametrize(
    ("fixture", "name"),
    [("map_fit", name) for name in [*COMMON_PLOTS, "tuning"]]
    + [pytest.param("posterior_fit", name, marks=pytest.mark.slow) for name in COMMON_PLOTS + POSTERIOR_PLOTS],
)
def test_plot_leaves_pyplot_state_unchanged(fixture, name, request, recwarn):
    fit = request.getfixturevalue(fixture)
    settings, figure_numbers = matplotlib.rcParams.copy(), pyplot.get_fignums()
    recwarn.clear()
    figure = render_figure(getattr(plots, name)(fit))
    assert figure.get_suptitle()
    assert all(ax.has_data() for ax in figure.axes)
    assert pyplot.get_fignums() == figure_numbers
    assert matplotlib.rcParams.copy() == settings
    assert not [warning.message for warning in recwarn if warning.category in (UserWarning, RuntimeWarning)]


@pytest.mark.parametrize("name", [*COMMON_PLOTS, *POSTERIOR_PLOTS, "tuning"])
def test_plot_rejects_unfitted_estimator(name):
    with pytest.raises(NotFittedError):
        getattr(plots, name)(BayesianMMTR())


def test_plots_reject_wrong_estimator_type(map_fit, posterior_fit):
    for name in POSTERIOR_PLOTS:
        with pytest.raises(ValueError, match=rf"plots\.{name} needs a posterior"):
            getattr(plots, name)(map_fit)
    with pytest.raises(ValueError, match="needs a penalised estimate"):
        plots.tuning(posterior_fit)


def test_coefficients_show_the_estimate_its_sd_and_the_selection(posterior_fit):
    mean, sd, inclusion = plots.coefficients(posterior_fit).axes
    draws = posterior_fit.idata_["posterior"]["B"].values
    np.testing.assert_allclose(get_cell_values(mean), posterior_fit.coef_ * posterior_fit.x_scales_)
    np.testing.assert_allclose(get_cell_values(sd), draws.std(axis=(0, 1)) * posterior_fit.x_scales_)
    np.testing.assert_allclose(get_cell_values(inclusion), posterior_fit.inclusion_probabilities_)
    marked = [box.get_center()[::-1] for box in mean.patches]
    np.testing.assert_allclose(marked, np.argwhere(posterior_fit.select(0.05)), atol=1e-9)


@pytest.mark.parametrize(("name", "panel"), [("coefficients", 0), ("covariances", 0), ("group_effects", 1)])
def test_the_default_scale_does_not_depend_on_units(name, panel, map_fit, rescaled_fit):
    displayed = [get_cell_values(getattr(plots, name)(fit).axes[panel]) for fit in (map_fit, rescaled_fit)]
    np.testing.assert_allclose(*displayed, atol=1e-4)


def test_unstandardized_plots_match_fitted_attributes(rescaled_fit):
    fit = rescaled_fit
    figure = plots.coefficients(fit, standardized=False)
    assert "per unit" in figure.get_suptitle()
    np.testing.assert_allclose(get_cell_values(figure.axes[0]), fit.coef_)
    for ax, sigma in zip(plots.covariances(fit, standardized=False).axes, fit.covariances_, strict=True):
        np.testing.assert_allclose(get_cell_values(ax), sigma)
    intercepts, slopes = plots.group_effects(fit, standardized=False).axes
    names = [label.get_text() for label in slopes.get_yticklabels()]
    assert names == [label.get_text() for label in intercepts.get_yticklabels()]
    np.testing.assert_allclose(get_cell_values(slopes), [fit.random_effects_[name].ravel() for name in names])
    np.testing.assert_allclose(intercepts.collections[1].get_offsets()[:, 0], [*map(fit.random_intercepts_.get, names)])


def test_constant_slice_is_drawn_as_zero(study):
    X, slopes = study.X.copy(), study.truth.coef + study.truth.random_effects[study.groups]
    y = study.y - (X * slopes)[:, :, 0].sum(axis=1)
    X[:, :, 0] = 2
    with pytest.warns(UserWarning, match="constant"):
        fit = MMTR().fit(X, y, study.groups)
    sigma, effects = get_cell_values(plots.covariances(fit).axes[1]), get_cell_values(plots.group_effects(fit).axes[1])
    assert np.trace(sigma) == pytest.approx(1)
    assert not sigma[0].any()
    assert not effects[:, ::4].any()


def test_covariances_and_scree_agree(rescaled_fit):
    for matrix, bars in zip(plots.covariances(rescaled_fit).axes, plots.scree(rescaled_fit).axes, strict=True):
        heights = [bar.get_height() for bar in bars.patches]
        np.testing.assert_allclose(heights, np.linalg.eigvalsh(get_cell_values(matrix))[::-1][: len(heights)])


@pytest.mark.parametrize("name", ["coefficients", "regions", "covariances", "scree", "loadings", "group_effects"])
def test_labels_are_not_parsed_as_mathtext(name, rescaled_fit):
    displayed = " ".join(get_texts(render_figure(getattr(plots, name)(rescaled_fit))))  # invalid as mathtext
    assert all(label in displayed for label in ([r"$\site$"] if name == "scree" else MARKUP_LABELS))


def test_ranks_shows_prior_and_posterior(posterior_fit):
    fit = posterior_fit
    for k, ax in enumerate(plots.ranks(fit).axes):
        heights = [bar.get_height() for bar in ax.patches]
        np.testing.assert_allclose(heights, [*fit.rank_prior_[k], *fit.rank_probabilities_[k]])
        lengths = [np.ptp(line[:, 1]) for line in ax.collections[0].get_segments()]
        np.testing.assert_allclose(lengths, 4 * fit.rank_mcse_[k], atol=1e-12)


def test_tuning_marks_the_best_pair(map_fit):
    scores, entries = plots.tuning(map_fit).axes
    column, row = np.round(scores.patches[0].get_center()).astype(int)
    assert get_cell_values(scores)[row, column] == 0 == np.nanmin(get_cell_values(scores))
    assert get_cell_values(entries)[row, column] == map_fit.tuning_.query("chosen")["entries"].item()


def test_zero_ranks_return_message_figure():
    data = simulate(30, 6, shape=(3, 4), ranks=0, intercept_variance=1.0)
    fit = MMTR(lambda_l=1e4).fit(data.X, data.y, data.groups)
    assert fit.ranks_ == (0, 0)
    for plot in (plots.covariances, plots.scree, plots.loadings, plots.scores):
        assert any("no random slopes" in text for text in get_texts(render_figure(plot(fit))))
    assert [ax.get_title() for ax in plots.group_effects(fit).axes] == ["Intercepts of 30 groups"]


def test_slope_and_tuning_plots_reject_inapplicable_fit(vector_fit):
    for plot in (plots.covariances, plots.scree, plots.loadings, plots.scores):
        with pytest.raises(ValueError, match="max_rank=0"):
            plot(vector_fit)
    with pytest.raises(ValueError, match="evaluated one"):
        plots.tuning(vector_fit)


def test_a_vector_is_drawn_as_intervals(vector_fit):
    (ax,) = render_figure(plots.coefficients(vector_fit, standardized=False, level=0.8)).axes
    table = vector_fit.coef_table(0.8).query("kind == 'entry'")
    endpoints = [line[:, 0] for line in ax.collections[0].get_segments()]
    np.testing.assert_allclose(endpoints, table[["lower", "upper"]])


def test_figure_height_is_bounded_with_2100_groups(vector_fit):
    figure = render_figure(plots.group_effects(vector_fit))
    assert len(figure.axes[0].collections[1].get_offsets()) == 2100
    assert figure.get_figheight() < 11
    assert (
        render_figure(plots.residuals(vector_fit)).axes[0].collections[0].get_array().sum() == 4200
    )  # every row is counted


def test_large_slopes_are_tiles_of_the_largest_groups(map_fit, monkeypatch):
    monkeypatch.setattr("bayes_mmtr.plots.random_effects.MAX_ENTRIES_PER_ROW", 10)
    ax = render_figure(plots.group_effects(map_fit, standardized=False)).axes[1]
    largest = sorted(map_fit.random_effects_.items(), key=lambda pair: -np.linalg.norm(pair[1]))[:9]
    assert {f"group {name}" for name, _ in largest} <= set(get_texts(ax))
    np.testing.assert_allclose([image.get_array() for image in ax.images], [slopes for _, slopes in largest])


@pytest.mark.parametrize("shape", [(32, 32), (1, 1), (2, 90), (90, 2), (4, 3, 3), (16, 16, 8), (3, 2, 2, 2)])
def test_heat_map_contains_every_entry_without_label_overlap(shape):
    axes = tuple(Axis(size, f"axis {k}", tuple(f"label {j}" for j in range(size))) for k, size in enumerate(shape))
    values, heat_map = np.random.default_rng(0).standard_normal(shape), HeatMap(axes, (4.4, 4.4))
    figure, (ax,) = create_panels("", 1, heat_map.panel_size)
    heat_map.draw(ax, values, DIVERGING_COLORMAP, create_symmetric_norm(values), values > 1)
    figure.draw_without_rendering()
    np.testing.assert_array_equal(np.dstack([image.get_array() for image in ax.images]).reshape(shape), values)
    assert not any(a.overlaps(b) for a, b in pairwise(label.get_window_extent() for label in ax.get_yticklabels()))
    tick_spacing = np.diff(ax.transData.transform([(tick, 0) for tick in ax.get_xticks()])[:, 0]) / figure.dpi
    assert (tick_spacing * np.sin(np.pi / 4) > 9 / 72).all()  # rotated labels of 9 points


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([-4.26, 0, -0.01, np.nan], ["−4.3", "0", "0.0", ""]),
        ([12, 6, 0, 1], ["12", "6", "0", "1"]),
        ([1.26e-5, 0, -2e-12, 1e-10], ["1.3e−5", "0", "−2.0e−12", "1.0e−10"]),
        ([1.26e6, 0, -2e10, 1], ["1.3e6", "0", "−2.0e10", "1.0e0"]),
    ],
)
def test_cell_annotations_are_formatted_at_any_scale(values, expected):
    heat_map, values = HeatMap((Axis(2), Axis(2)), (3, 3)), np.reshape(values, (2, 2)).astype(float)
    _, (ax,) = create_panels("", 1, heat_map.panel_size)
    heat_map.draw(ax, values, DIVERGING_COLORMAP, create_symmetric_norm(values))
    assert [text.get_text() for text in ax.texts] == expected


def get_visible_labels(figure):
    """Yield the text and bounding box of each visible tick label. A rotated label's box is at its anchor."""
    figure.draw_without_rendering()
    for ax in [*figure.axes, *(child for parent in figure.axes for child in parent.child_axes)]:
        for plot_axis in (ax.xaxis, ax.yaxis):
            low, high = sorted(plot_axis.get_view_interval())
            for label in plot_axis.get_ticklabels():
                if label.get_text() and low <= label.get_position()[plot_axis is ax.yaxis] <= high:
                    anchor = label.get_transform().transform(label.get_position())
                    anchor_box = Bbox.from_bounds(*anchor, 9 * np.sqrt(2) * figure.dpi / 72, 1)
                    yield label.get_text(), anchor_box if label.get_rotation() else label.get_window_extent()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("shape", [(2, 93), (4, 24), (3, 7), (24, 4)], ids=str)
def test_all_text_labels_are_shown_without_overlap(shape):
    data, names = simulate(12, 30, shape=shape, ranks=1), [f"name {k}" for k in range(shape[0])]
    X = xr.DataArray(data.X, {"kind": names, "ms": 31 * np.arange(shape[1])}, ("row", "kind", "ms"))
    base_options = {"family": "normal", "serial": False, "group_noise": False}
    fit = MMTR(1e-3, 0, max_rank=1, tol=1e-2, **base_options).fit(
        X, data.y, [f"subject {group}" for group in data.groups]
    )
    for name in ("coefficients", "regions", "covariances", "loadings", "scores", "group_effects"):
        labels = list(get_visible_labels(figure := getattr(plots, name)(fit)))
        assert [(name, a, b) for (a, first), (b, second) in combinations(labels, 2) if first.overlaps(second)] == []
        displayed = [text for text, _ in labels] + [ax.get_title().removeprefix("kind: ") for ax in figure.axes]
        assert set(fit.groups_ if name == "scores" else names) <= {text.split(",")[0] for text in displayed}, name


def test_long_numeric_axis_is_drawn_as_sorted_curve(study):
    X = xr.DataArray(study.X.reshape(180, 12), {"ms": [str(100 * k) for k in range(12, 0, -1)]}, ("row", "ms"))
    fit = MMTR(max_rank=0).fit(X, study.y, study.groups)
    (ax,), table = plots.coefficients(fit, standardized=False).axes, fit.coef_table().iloc[:0:-1]
    np.testing.assert_allclose(ax.lines[-1].get_xydata().T, [100 * np.arange(1, 13), table["estimate"]])
    band, dots = ax.collections
    assert {*table["lower"], *table["upper"]} == set(band.get_paths()[0].vertices[:, 1])
    np.testing.assert_array_equal(dots.get_offsets()[:, 1], table.query("matters")["estimate"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["binomial", "poisson", "student"])
def test_model_checks_match_response_family(family):
    # The Student t model shares its compiled sampler with test_posterior.py, and the binomial with test_families.py.
    prior, group_size = ("spike-slab", 6) if family == "student" else ("laplace", 8)
    data = simulate(30, group_size, shape=(3, 4), ranks=0, coef_size=0.05, family=family)
    fit = BayesianMMTR(prior, chains=1, warmup=50, draws=50, max_rank=0, family=family)
    fit.fit(data.X, data.y, data.groups)
    scores = render_figure(plots.residuals(fit)).axes[1].collections[0].get_offsets()
    assert np.abs(scores[:, 0] - scores[:, 1]).mean() < 0.15
    ax = render_figure(plots.predictive(fit)).axes[0]
    observed = ax.lines[-1].get_ydata()
    if family == "binomial":
        assert observed.mean() == pytest.approx(data.y.mean()) and observed[0] < observed[-1]
    elif family == "poisson":
        assert observed[0] == (data.y == 0).sum() and observed.sum() == 240
    else:
        assert ax.get_xlim() == (data.y.min(), data.y.max())


def test_long_labels_are_truncated_in_middle():
    figure, (ax,) = create_panels("", 1, (7, 2))
    draw_intervals(ax, [f"{'very ' * 40}long\nname {k}" for k in range(2)], [0, 1], [[-1, 0], [1, 2]], 2)
    render_figure(figure)
    assert [label.get_text()[-6:] for label in ax.get_yticklabels()] == ["name 0", "name 1"]
    assert ax.get_position().width > 0.6


def test_loaded_fit_without_training_data_rejects_only_data_plots(posterior_fit, tmp_path):
    posterior_fit.save(tmp_path / "fit.nc")
    loaded = load(tmp_path / "fit.nc")
    for plot in (plots.residuals, plots.predictive):
        with pytest.raises(plots.NotApplicable, match="include_data=True"):
            plot(loaded)
    np.testing.assert_array_equal(
        *(get_cell_values(plots.group_effects(fit).axes[1]) for fit in (loaded, posterior_fit))
    )


def test_trace_selects_slowest_mixing_entry(posterior_fit):
    def shift_first_chain(draws):
        draws = draws.copy(deep=True)
        if "B" in draws:
            draws["B"].values[0, :, 2, 1] += 5
        return draws

    shifted_fit = transform_draws(posterior_fit, shift_first_chain)
    (ax,) = plots.trace(shifted_fit, "B").axes
    assert ax.get_title() == "B[2, 1]"
    np.testing.assert_array_equal(
        [line.get_ydata() for line in ax.lines], shifted_fit.idata_["posterior"]["B"][..., 2, 1]
    )
    with pytest.raises(ValueError, match="var_names must name some of B, "):
        plots.trace(shifted_fit, ["beta"])


def test_constant_draws(posterior_fit):
    constant_rank_fit = transform_draws(
        posterior_fit, lambda data: data.assign(rank1=data["rank1"] * 0 + 1) if "rank1" in data else data
    )
    assert [ax.get_title() for ax in plots.trace(constant_rank_fit, ["tau", "rank1"]).axes] == ["tau", "rank1"]
    for plot in (plots.rank_histogram, plots.ess):
        assert [ax.get_title() for ax in plot(constant_rank_fit, ["tau", "rank1"]).axes] == ["tau"]
        with pytest.raises(ValueError, match="constant"):
            plot(constant_rank_fit, "rank1")


def test_one_short_chain(posterior_fit):
    short_fit = transform_draws(posterior_fit, lambda draws: draws.isel(chain=[0], draw=slice(8)))
    for figure in (plots.trace(short_fit, "tau"), plots.ess(short_fit, "tau"), plots.energy(short_fit)):
        assert all(ax.has_data() for ax in render_figure(figure).axes)
    with pytest.raises(ValueError, match="compares chains"):
        plots.rank_histogram(short_fit)


def test_figure_supports_notebook_display_and_show(map_fit, monkeypatch):
    figure = plots.scree(map_fit)
    assert figure._repr_png_().startswith(b"\x89PNG")
    displayed = []
    monkeypatch.setattr(pyplot, "show", lambda: displayed.append(pyplot.gcf()))
    figure.show()
    assert displayed == [figure]
    pyplot.close(figure)


def test_arviz_accepts_idata_without_conversion(posterior_fit):
    summary = pd.DataFrame(arviz_stats.summary(posterior_fit.idata_, var_names=["B"], round_to="none"))
    np.testing.assert_allclose(summary["mean"].astype(float), posterior_fit.coef_.ravel(), atol=0.01)
    figure = arviz_plots.plot_dist(posterior_fit.idata_, var_names=["tau"], backend="matplotlib").viz["figure"].item()
    pyplot.close(figure)
    assert figure.axes[0].get_title() == "tau"
