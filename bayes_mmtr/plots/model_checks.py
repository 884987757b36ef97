"""Plot residual diagnostics and predictive checks on the training data."""

from itertools import pairwise

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.special import ndtri

from bayes_mmtr.model.families import StudentT
from bayes_mmtr.plots.layout import (
    BLUE,
    ORANGE,
    TEXT_COLOR,
    create_panels,
    create_plot_collection,
    set_ticks,
    set_title,
)
from bayes_mmtr.plots.requirements import require_posterior, require_training_data
from bayes_mmtr.preprocessing.settings import validate_number
from bayes_mmtr.results.predictive import draw_posterior_predictive, draw_prior_predictive
from bayes_mmtr.results.residuals import draw_residuals
from bayes_mmtr.results.result import Fitted, Result

MAX_SCATTER_POINTS = 2000  # per scatter plot; larger samples use hexagonal binning
MAX_BINS = 12


def _draw_scatter(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    if len(x) > MAX_SCATTER_POINTS:
        ax.hexbin(x, y, gridsize=55, bins="log", mincnt=1, vmin=0.2, cmap="Blues", linewidths=0.1)
    else:
        ax.scatter(x, y, s=14, color=BLUE, alpha=0.6, linewidths=0)


def residuals(fit: Fitted) -> Figure:
    """Plot the residuals against the fitted values, against normal quantiles, and by group.

    Unless the model's errors are normal, homoscedastic and independent, quantile residuals are plotted.
    """
    result = fit.result_
    require_training_data(result, "residuals")
    table = result.fitted_table()
    residual_values = (table["observed"] - table["fitted"]).to_numpy()
    rows = result.get_rows()
    model = result.model
    caption = "Fitted values include the random effects. Red: expected values for homoscedastic normal errors."
    residual_label, centre, scale = "residual", residual_values.mean(), residual_values.std()
    if model.is_reweighted or model.serial_process or rows.weights is not None:
        residual_label = "quantile residual"
        centre = 0.0
        scale = 1.0
        residual_values = draw_residuals(result.predictor, rows, 1).scores[0]
        caption = f"If the fitted {model.family.name} model is correct, these residuals are standard normal, as in red."
    table["fitted"], fitted_label = table["fitted"] / rows.get_or_default("trials"), "fitted value"
    if model.family.link == "log":  # fitted counts span orders of magnitude
        table["fitted"], fitted_label = np.log10(table["fitted"]), "log₁₀ fitted value"
    figure, (fitted_ax, quantile_ax, group_ax) = create_panels("Residuals", 3, (3.6, 3.2), caption)

    _draw_scatter(fitted_ax, table["fitted"].to_numpy(), residual_values)
    fitted_ax.axhline(0, color=ORANGE, linewidth=1)
    fitted_ax.set(xlabel=fitted_label, ylabel=residual_label)

    # Evenly spaced normal quantiles subsample the centre and keep the tails.
    quantiles = ndtri((np.arange(len(residual_values)) + 0.5) / len(residual_values))
    sample_indices = np.unique(np.searchsorted(quantiles, np.linspace(quantiles[0], quantiles[-1], MAX_SCATTER_POINTS)))
    quantile_ax.scatter(
        quantiles[sample_indices], np.sort(residual_values)[sample_indices], s=10, color=BLUE, linewidths=0
    )
    quantile_ax.plot(quantiles[[0, -1]], centre + scale * quantiles[[0, -1]], color=ORANGE, linewidth=1)
    quantile_ax.set(xlabel="normal quantile", ylabel=residual_label)

    means = (
        table.assign(square=residual_values**2).groupby("group", sort=False, observed=True)[["fitted", "square"]].mean()
    )
    _draw_scatter(group_ax, means["fitted"].to_numpy(), np.sqrt(means["square"].to_numpy()))
    group_ax.axhline(np.hypot(centre, scale), color=ORANGE, linewidth=1)
    group_ax.set(xlabel=f"group's mean {fitted_label}", ylabel="group's root mean square residual", ylim=(0, None))
    return figure


def predictive(
    fit: Fitted, *, prior: bool = True, new_groups: bool = False, draws: int = 30, random_state: int | None = 0
) -> Figure:
    """Plot the distribution of y with those of posterior and prior predictive replicates.

    Counts are shown as frequencies. A binomial y is binned by fitted probability, as any model matches its mean.

    Args:
        prior: Whether to draw the prior's panel.
        new_groups: Whether the posterior's data sets have new groups, or keep the fitted groups' effects.
        draws: The number of simulated data sets.
        random_state: The seed of the simulation.
    """
    result = fit.result_
    posterior, rng = require_posterior(result, "predictive"), np.random.default_rng(random_state)
    validate_number("draws", draws, 1, integer=True)
    require_training_data(result, "predictive")
    figure, axes = create_panels("Predictive checks", 1 + prior, (5.0, 3.4))
    family, tree = result.model.family, draw_posterior_predictive(result, posterior, draws, new_groups, rng)
    if family.uses_trials:
        _draw_binned_proportions(axes[0], tree, "posterior", result, "population" if new_groups else "fitted")
    elif family.is_discrete:
        _draw_frequencies(axes[0], tree, "posterior")
    else:
        _draw_densities(axes[0], tree, heavy_tails=isinstance(family, StudentT))
    set_title(axes[0], f"Posterior, for {'new' if new_groups else 'the same'} groups")
    lines = [Line2D([], [], color=TEXT_COLOR), Line2D([], [], color=BLUE, alpha=0.5)]
    axes[0].legend(lines, ["observed", "simulated"], frameon=False, fontsize=9)
    if prior and family.uses_trials:
        _draw_binned_proportions(
            axes[1], draw_prior_predictive(result, posterior, draws, rng), "prior", result, "population"
        )
    elif prior and family.is_discrete:
        _draw_frequencies(axes[1], draw_prior_predictive(result, posterior, draws, rng), "prior")
    elif prior:
        # Centre to remove the diffuse intercept prior; apply arcsinh as the scale priors span orders of magnitude.
        tree = draw_prior_predictive(result, posterior, draws, rng)
        scale, groups = float(tree["observed_data"]["y"].std()), ("prior_predictive", "observed_data")
        scaled = {name: np.arcsinh((tree[name] - tree[name].mean("row")).to_dataset() / scale) for name in groups}
        _draw_replicates(axes[1], xr.DataTree.from_dict(scaled), "prior", "ecdf")
        limits, ticks = axes[1].get_xlim(), np.array([-1000, -100, -10, -1, 0, 1, 10, 100, 1000])
        axes[1].set_xticks(np.arcsinh(ticks), [f"{tick}".replace("-", "−") for tick in ticks])
        axes[1].set(xlim=limits, xlabel="centred y, in SDs of the observed y", ylabel="cumulative proportion")
    if prior:
        set_title(axes[1], "Prior")
    return figure


def _stack_observed_and_replicates(tree: xr.DataTree, source: str) -> np.ndarray:
    """Return an array (1 + D, N) of the observed y followed by the D replicates."""
    return np.vstack([np.asarray(tree["observed_data"]["y"]), *np.asarray(tree[f"{source}_predictive"]["y"])])


def _draw_lines(ax: Axes, x: np.ndarray, values: np.ndarray) -> None:
    """Draw a statistic `values` (1 + D, len(x)) of the observed y and of the D replicates."""
    ax.plot(x, values[1:].T, color=BLUE, linewidth=0.8, alpha=0.3)
    ax.plot(x, values[0], color=TEXT_COLOR, linewidth=1.8, marker="o", markersize=4)


def _draw_binned_proportions(ax: Axes, tree: xr.DataTree, source: str, result: Result, column: str) -> None:
    trials = result.get_rows().get_or_default("trials")
    probabilities = result.fitted_table()[column].to_numpy() / trials
    successes = _stack_observed_and_replicates(tree, source)
    bins = np.array_split(np.argsort(probabilities, kind="stable"), np.clip(len(trials) // 20, 2, MAX_BINS))
    proportions = [successes[:, rows].sum(axis=1) / trials[rows].sum() for rows in bins]
    _draw_lines(ax, np.array([probabilities[rows].mean() for rows in bins]), np.transpose(proportions))
    ax.set(xlabel="fitted probability", ylabel="proportion of successes")


def _draw_frequencies(ax: Axes, tree: xr.DataTree, source: str) -> None:
    """Draw the frequencies of the counts, in bins of width 1 for small counts and geometrically wider bins above."""
    counts = _stack_observed_and_replicates(tree, source)
    bin_starts = np.unique(np.geomspace(1, counts[0].max() + 1, MAX_BINS).round().astype(int)) - 1
    frequencies = np.array([np.histogram(replicate, np.append(bin_starts, np.inf))[0] for replicate in counts])
    _draw_lines(ax, np.arange(len(bin_starts)), frequencies)
    names = [f"{a}" if b == a + 1 else f"{a}–{b - 1}" for a, b in pairwise(bin_starts)] + [f"{bin_starts[-1]}+"]
    set_ticks(ax.xaxis, names, 4.0 / len(bin_starts))
    ax.set(xlabel="y", ylabel="frequency", ylim=(0, None))


def _draw_densities(ax: Axes, tree: xr.DataTree, heavy_tails: bool) -> None:
    """Draw density estimates or, with `heavy_tails`, ECDFs over the observed range, which are robust to outliers."""
    _draw_replicates(ax, tree, "posterior", "ecdf" if heavy_tails else "kde")
    if heavy_tails:
        ax.set(xlabel="y", ylabel="cumulative proportion", xlim=np.quantile(tree["observed_data"]["y"], [0, 1]))
    else:
        ax.set(xlabel="y", ylabel="density", yticks=[])


def _draw_replicates(ax: Axes, tree: xr.DataTree, source: str, kind: str) -> None:
    from arviz_plots import plot_ppc_dist

    group = f"{source}_predictive"
    replicates = tree[group].to_dataset().stack(sample=("chain", "draw"))
    plot_ppc_dist(
        tree,
        group=group,
        kind=kind,
        num_samples=replicates.sizes["sample"],
        plot_collection=create_plot_collection([ax], replicates, aes={"overlay_ppc": ["sample"]}),
        visuals={
            "predictive_dist": {"color": BLUE, "width": 0.8},
            "observed_dist": {"color": TEXT_COLOR, "width": 1.8},
            "title": False,
            "remove_axis": False,
        },
    )
