"""Plot the coefficient array B with its uncertainty."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from bayes_mmtr.plots.curves import draw_curve, find_curve_axis, is_long_numeric_axis
from bayes_mmtr.plots.heat_map import (
    DIVERGING_COLORMAP,
    SEQUENTIAL_COLORMAP,
    HeatMap,
    create_nonnegative_norm,
    create_symmetric_norm,
)
from bayes_mmtr.plots.layout import (
    compute_interval_plot_height,
    create_panels,
    draw_interval_table,
    set_title,
    truncate_label,
)
from bayes_mmtr.preprocessing.arrays import Axis
from bayes_mmtr.preprocessing.settings import validate_level
from bayes_mmtr.results.posterior import Posterior
from bayes_mmtr.results.regions import build_region_table, find_axis, get_axis_names
from bayes_mmtr.results.result import Fitted, Result


def coefficients(fit: Fitted, *, standardized: bool = True, level: float = 0.95) -> Figure:
    """Plot B and its SD as heat maps, and mark the entries for which `matters` is true.

    A long numeric axis is drawn as curves with bands, and a vector as intervals.

    Args:
        standardized: Whether to show the effect of one SD of each entry, or of one original unit.
        level: The level of the intervals and of the selection, as in `summary`.
    """
    result = fit.result_
    validate_level(level)
    entries = result.coef_table(level).query("kind == 'entry'").copy()
    if standardized:
        entries[["estimate", "sd", "lower", "upper"]] *= result.x_scales.reshape(-1, 1)
    unit = ("SD" if result.options.intercept else "root mean square") if standardized else "unit"
    title, axes = f"B: the change in {get_response_scale_name(result)} per {unit} of each entry", result.schema.x_axes
    rule = f"{result.method.selection_rule(level)}."
    if (curve_axis_index := find_curve_axis(axes)) is not None:
        return _plot_curves(entries, axes, curve_axis_index, title, f"Bands: {level:.0%} intervals. Dots: {rule}")
    if len(axes) == 1:
        return _plot_vector(entries, axes[0].name, title, f"Lines: {level:.0%} intervals. Blue: {rule}")
    return _plot_heat_maps(result, entries, title, f"Marked: {rule}")


def regions(fit: Fitted, by: Any = None, *, level: float = 0.95) -> Figure:
    """Plot the summed effect of each label of the axes `by` (default: all axes), as in `region_table`."""
    result = fit.result_
    validate_level(level)
    axes = result.schema.x_axes
    requested_axes = range(len(axes)) if by is None else by if pd.api.types.is_list_like(by) else [by]
    axis_indices = [find_axis(axes, axis_key, "by") for axis_key in requested_axes]
    height = max(
        2.4 if is_long_numeric_axis(axes[k]) else compute_interval_plot_height(axes[k].size) for k in axis_indices
    )
    caption = (
        f"With {level:.0%} intervals. Dark dots: regions that matter by a joint test, even if their entries cancel."
    )
    title = f"Regions: the change in {get_response_scale_name(result)} if all their entries increase by 1"
    figure, panels = create_panels(title, len(axis_indices), (4.6, height + 0.8), caption)
    for ax, k in zip(panels, axis_indices, strict=True):
        table = build_region_table(result, k, level)
        if is_long_numeric_axis(axes[k]):
            draw_curve(ax, axes[k], table)
        else:
            draw_interval_table(ax, axes[k].label_strings, table, height)
        set_title(ax, f"By {get_axis_names(axes)[k]}")
    return figure


def get_response_scale_name(result: Result) -> str:
    family = result.model.family
    return "y" if family.has_residual_scale else "log odds" if family.uses_trials else f"{family.link} mean"


def _plot_curves(
    entries: pd.DataFrame, axes: tuple[Axis, ...], curve_axis_index: int, title: str, caption: str
) -> Figure:
    flat_indices = np.arange(len(entries)).reshape([axis.size for axis in axes])
    curve_indices = np.moveaxis(flat_indices, curve_axis_index, -1).reshape(-1, axes[curve_axis_index].size)
    column_count = 1 + (len(curve_indices) > 3)
    figure, panels = create_panels(
        title, len(curve_indices), (8.0 if column_count == 1 else 5.0, 2.3), caption, column_count
    )
    for k, (ax, entry_indices) in enumerate(zip(panels, curve_indices, strict=True)):
        if k:
            ax.sharey(panels[0])
        draw_curve(ax, axes[curve_axis_index], entries.iloc[entry_indices])
        if len(axes) > 1:
            set_title(
                ax, f"{get_axis_names(axes)[1 - curve_axis_index]}: {axes[1 - curve_axis_index].label_strings[k]}"
            )
    return figure


def _plot_vector(entries: pd.DataFrame, name: str | None, title: str, caption: str) -> Figure:
    height = compute_interval_plot_height(len(entries))
    figure, (ax,) = create_panels(title, 1, (7.0, height + 0.6), caption)
    draw_interval_table(ax, list(entries.index), entries, height)
    ax.set_ylabel(truncate_label(name or "", 40), parse_math=False)
    return figure


def _plot_heat_maps(result: Result, entries: pd.DataFrame, title: str, caption: str) -> Figure:
    values = {name: column.to_numpy().reshape(result.schema.x_shape) for name, column in entries.items()}
    is_bayesian, is_large = isinstance(result.method, Posterior), len(entries) > 100
    maps = [
        (
            "estimate",
            "Posterior mean" if is_bayesian else "Estimate",
            DIVERGING_COLORMAP,
            create_symmetric_norm(values["estimate"]),
        ),
        (
            "sd",
            "Posterior SD" if is_bayesian else "Standard error",
            SEQUENTIAL_COLORMAP,
            create_nonnegative_norm(values["sd"]),
        ),
    ]
    if "inclusion" in values:
        maps.append(("inclusion", "Inclusion probability", "Greens", Normalize(0, 1)))
    side_inches = 4.4 if is_large or len(result.schema.x_shape) > 2 else 3.4 if len(maps) == 2 else 2.7
    heat_map = HeatMap(result.schema.x_axes, (side_inches, side_inches))
    figure, axes = create_panels(title, len(maps), heat_map.panel_size, caption)
    for ax, (name, heading, colormap, norm) in zip(axes, maps, strict=True):
        heat_map.draw(ax, values[name], colormap, norm, values["matters"] if name == "estimate" else None)
        set_title(ax, heading)
    return figure
