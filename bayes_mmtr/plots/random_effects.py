"""Plot the random effects: the covariance matrices, their ranks and eigenvalues, and each group's effects."""

from functools import reduce
from math import prod

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bayes_mmtr.model.terms import GroupIntercept
from bayes_mmtr.plots.curves import find_curve_axis
from bayes_mmtr.plots.heat_map import DIVERGING_COLORMAP, HeatMap, create_symmetric_norm
from bayes_mmtr.plots.layout import (
    BLUE,
    GREY,
    MAX_LABELLED_ROWS,
    TEXT_COLOR,
    create_message_figure,
    create_panels,
    draw_intervals,
    hide_excess_group_labels,
    set_ticks,
    set_title,
    truncate_label,
)
from bayes_mmtr.plots.requirements import NotApplicable, require_posterior, require_random_slopes
from bayes_mmtr.preprocessing.arrays import Axis, get_entry_names
from bayes_mmtr.preprocessing.settings import validate_level
from bayes_mmtr.results.result import Fitted, Result

NO_SLOPES_MESSAGE = "The ranks are 0: the fit has no random slopes with low-rank covariance."
MAX_ENTRIES_PER_ROW = 30  # up to this many entries of Z are labelled individually in one heat map row
MAX_TILES = 9


def describe_scale(result: Result, standardized: bool) -> str:
    return "on the standardised scale" if standardized and result.options.standardize else "in Z's original units"


def covariances(fit: Fitted, *, standardized: bool = True) -> Figure:
    """Plot each Σ_k as a heat map with unit trace, on the standardised scale or in Z's original units."""
    result = fit.result_
    require_random_slopes(result, "covariances")
    title = "Covariance of the random slopes"
    if not any(result.ranks):
        return create_message_figure(title, NO_SLOPES_MESSAGE)
    scale = describe_scale(result, standardized)
    side_inches = 4.0 if max(result.schema.z_shape) > 10 else 3.2
    heat_maps = [HeatMap((axis, axis), (side_inches, side_inches)) for axis in result.schema.z_axes]
    caption = f"Each Σ is {scale}, with unit trace: its diagonal gives the proportions of slope variance."
    figure, axes = create_panels(title, len(heat_maps), max(heat_map.panel_size for heat_map in heat_maps), caption)
    sigmas = result.covariances(standardized)
    for k, (ax, heat_map, name, sigma) in enumerate(
        zip(axes, heat_maps, result.schema.z_axis_names, sigmas, strict=True)
    ):
        heat_map.draw(ax, sigma, DIVERGING_COLORMAP, create_symmetric_norm(sigma))
        ax.set(xlabel="", ylabel="")
        set_title(ax, f"Σ{k + 1}: {name}")
    return figure


def scree(fit: Fitted, *, level: float = 0.95) -> Figure:
    """Plot each eigenvalue as a proportion of the trace of its Σ_k, with intervals for a posterior."""
    result = fit.result_
    require_random_slopes(result, "scree")
    title = "Proportion of random-slope variance by component"
    if not any(result.ranks):
        return create_message_figure(title, NO_SLOPES_MESSAGE)
    validate_level(level)
    shares = result.method.variance_shares(level)
    caption = f"Eigenvalues of each Σ {describe_scale(result, True)}." + f" Lines: {level:.0%} intervals." * (
        "lower" in shares
    )
    figure, axes = create_panels(title, len(result.ranks), (4.2, 3.0), caption)
    for k, (ax, name) in enumerate(zip(axes, result.schema.z_axis_names, strict=True), 1):
        axis_shares = shares.loc[k]
        ax.bar(axis_shares.index, axis_shares["share"], 0.6, color=BLUE)
        if "lower" in axis_shares:
            ax.vlines(axis_shares.index, axis_shares["lower"], axis_shares["upper"], color=TEXT_COLOR)
        ax.set(xlabel="component", xlim=(0.4, max(len(axis_shares), 3) + 0.6), ylim=(0, 1.02))
        ax.set_xticks(axis_shares.index[:: 1 + len(axis_shares) // 16])
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        set_title(ax, f"Σ{k}: {name}")
    return figure


def ranks(fit: Fitted) -> Figure:
    """Plot the prior and posterior probability of each rank, with Monte Carlo standard errors."""
    result = fit.result_
    posterior = require_posterior(result, "ranks")
    require_random_slopes(result, "ranks")
    marginals = posterior.rank_marginals()
    caption = "Rank 0 means no random slopes. Lines: ± 2 Monte Carlo standard errors."
    figure, axes = create_panels("Probability of each rank", len(result.ranks), (4.2, 3.0), caption)
    for k, (ax, name) in enumerate(zip(axes, result.schema.z_axis_names, strict=True)):
        (probabilities, errors), rank = marginals[k], np.arange(len(posterior.rank_prior[k]))
        ax.bar(rank - 0.2, posterior.rank_prior[k], 0.4, color=GREY, label="prior")
        ax.bar(rank + 0.2, probabilities, 0.4, yerr=2 * errors, color=BLUE, ecolor=TEXT_COLOR, label="posterior")
        ax.set(xlabel="rank", ylim=(0, 1.02))
        ax.xaxis.set_major_locator(MaxNLocator(12, integer=True))
        set_title(ax, f"Σ{k + 1}: {name}")
    axes[0].set_ylabel("probability")
    axes[0].legend(frameon=False, fontsize=9)
    return figure


def group_effects(fit: Fitted, *, standardized: bool = True, level: float = 0.95) -> Figure:
    """Plot each group's random intercept with its interval, and its random slopes A_i as a heat map.

    A group's slopes are one row of the heat map, or one tile if Z is a large array. If there are too many groups, those
    with the largest slopes are shown.
    """
    result = fit.result_
    validate_level(level)
    if not (result.options.random_intercept or any(result.max_rank) or result.has_slopes):
        raise NotApplicable("plots.group_effects needs a random intercept or random slopes, and this fit has neither.")
    title, intercepts = "Random effects by group", result.intercepts
    if not (result.options.random_intercept or result.has_slopes):
        return create_message_figure(title, NO_SLOPES_MESSAGE)
    height, order = 1.0 + 0.17 * min(len(intercepts), MAX_LABELLED_ROWS), np.argsort(-intercepts, kind="stable")
    widths, panel_height = [4.0] * result.options.random_intercept, height + 1.4
    caption = f"Lines: {level:.0%} intervals. " * result.options.random_intercept
    if result.has_slopes:
        slopes = _SlopeHeatMap(result, standardized, order, height)
        widths = [*widths, slopes.heat_map.panel_size[0]]
        panel_height = max(panel_height, slopes.heat_map.panel_size[1])
        caption += f"Slopes are {describe_scale(result, standardized)}."
    figure, axes = create_panels(
        title, len(widths), (sum(widths) / len(widths), panel_height), caption, width_ratios=widths
    )
    if result.options.random_intercept:
        draws = result.predictor.draw_effects(GroupIntercept.name, slice(None))[..., 0]
        bounds = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
        draw_intervals(axes[0], list(result.predictor.groups[order]), intercepts[order], bounds[:, order], height)
        set_title(axes[0], f"Intercepts of {len(order):,} groups")
        hide_excess_group_labels(axes[0], len(order))
    if result.has_slopes:
        slopes.draw(axes[-1])
    return figure


class _SlopeHeatMap:
    """This heat map shows each group's A_i as a row if Z is small, a vector or a few curves, or else as a tile."""

    def __init__(self, result: Result, standardized: bool, order: np.ndarray, height: float) -> None:
        slopes, axes = result.slopes * reduce(np.multiply.outer, result.z_units(standardized)), result.schema.z_axes
        entry_count = slopes[0].size
        curve_axis_index = find_curve_axis(axes) if len(axes) > 1 and entry_count > MAX_ENTRIES_PER_ROW else None
        if curve_axis_index == 0:
            slopes, axes = slopes.mT, axes[::-1]
        self.axes, self.has_curves = axes, curve_axis_index is not None
        self.is_tiled = len(axes) > 1 and entry_count > MAX_ENTRIES_PER_ROW and not self.has_curves
        max_groups = max(1, MAX_TILES // prod(slopes.shape[3:])) if self.is_tiled else MAX_LABELLED_ROWS
        flat_slopes = slopes.reshape(-1, entry_count)
        group_indices = (
            np.argsort(-np.linalg.norm(flat_slopes, axis=1), kind="stable")[:max_groups]
            if len(order) > max_groups
            else order
        )
        self.title = (
            "Slopes"
            if len(group_indices) == len(order)
            else f"The largest slopes: {max_groups} of {len(order):,} groups"
        )
        groups = tuple(result.predictor.groups[group_indices])
        if self.is_tiled:
            self.values = np.moveaxis(slopes[group_indices], 0, -1)
            self.heat_map = HeatMap((*axes, Axis(len(group_indices), "group", groups)), (6.3, max(height, 5.0)))
        else:
            names = None if self.has_curves else tuple(get_entry_names(axes, np.arange(entry_count)))
            self.values = flat_slopes[group_indices]
            self.heat_map = HeatMap(
                (Axis(len(group_indices), None, groups), Axis(entry_count, None, names)), (6.3, height), square=False
            )

    def draw(self, ax: Axes) -> None:
        self.heat_map.draw(ax, self.values, DIVERGING_COLORMAP, create_symmetric_norm(self.values))
        set_title(ax, self.title)
        if self.is_tiled:
            return
        ax.set_aspect("auto")  # align the rows with those of the intercept panel
        starts = np.linspace(0, self.values.shape[1], self.axes[0].size, endpoint=False)
        for edge in starts[1:] if len(self.axes) > 1 else ():
            ax.axvline(edge - 0.5, color="white", linewidth=2)
        if self.has_curves:
            block_axis, long_axis = self.axes
            set_ticks(ax.xaxis, long_axis.label_strings, self.heat_map.cell_size[0], starts)
            ax.set_xlabel(truncate_label(long_axis.name or "", 40), parse_math=False)
            top_axis, max_length = ax.secondary_xaxis("top"), int(long_axis.size * self.heat_map.cell_size[0] / 0.09)
            top_axis.set_ticks(
                starts + (long_axis.size - 1) / 2,
                [truncate_label(tick, max_length) for tick in block_axis.label_strings],
                parse_math=False,
            )
            top_axis.tick_params(length=0)
            top_axis.spines[:].set_visible(False)
