"""Plot the principal components of the random slopes: their loadings and each group's scores."""

import numpy as np
from matplotlib.figure import Figure

from bayes_mmtr.plots.curves import draw_curve, is_long_numeric_axis
from bayes_mmtr.plots.layout import (
    compute_interval_plot_height,
    create_message_figure,
    create_panels,
    draw_interval_table,
    hide_excess_group_labels,
    set_title,
    truncate_label,
)
from bayes_mmtr.plots.random_effects import NO_SLOPES_MESSAGE, describe_scale
from bayes_mmtr.plots.requirements import require_random_slopes
from bayes_mmtr.preprocessing.settings import validate_level
from bayes_mmtr.results.groups import Components, compute_components
from bayes_mmtr.results.regions import get_axis_names
from bayes_mmtr.results.result import Fitted

MAX_COMPONENTS = 3


def _compute_components(fit: Fitted, plot_name: str, standardized: bool, level: float) -> tuple[Components, str]:
    require_random_slopes(result := fit.result_, plot_name)
    validate_level(level)
    caption = f"With {level:.0%} intervals, {describe_scale(result, standardized)}."
    return compute_components(result, standardized, level), caption


def loadings(fit: Fitted, *, standardized: bool = True, level: float = 0.95) -> Figure:
    """Plot the loadings of the three leading components of each axis, with intervals."""
    decomposition, caption = _compute_components(fit, "loadings", standardized, level)
    result = fit.result_
    title = "Loadings of the components"
    if not any(result.ranks):
        return create_message_figure(title, NO_SLOPES_MESSAGE)
    axes, column_count = result.schema.z_axes, min(max(result.ranks), MAX_COMPONENTS)
    heights = [2.0 if is_long_numeric_axis(axis) else compute_interval_plot_height(axis.size) for axis in axes]
    ratios = {"height_ratios": heights}
    figure, panels = create_panels(
        title, column_count * len(axes), (4.2, np.mean(heights) + 0.8), caption, column_count, **ratios
    )
    for panel_index, ax in enumerate(panels):
        k, component = divmod(panel_index, column_count)
        if component >= result.ranks[k]:
            ax.remove()
            continue
        name, first_row = get_axis_names(axes)[k], np.dot(result.ranks[:k], result.schema.z_shape[:k]).astype(int)
        table = decomposition.loadings.iloc[first_row + component * axes[k].size :].head(axes[k].size)
        if is_long_numeric_axis(axes[k]):
            draw_curve(ax, axes[k], table)
        else:
            draw_interval_table(ax, axes[k].label_strings, table, heights[k])
        set_title(ax, f"{truncate_label(name)}: component {component + 1}")
    return figure


def scores(fit: Fitted, *, standardized: bool = True, level: float = 0.95) -> Figure:
    """Plot each group's scores, with intervals, on the three component products with the largest variance."""
    decomposition, caption = _compute_components(fit, "scores", standardized, level)
    result = fit.result_
    title = "Scores of the groups"
    if not any(result.ranks):
        return create_message_figure(title, NO_SLOPES_MESSAGE)
    groups, names = result.predictor.groups, get_axis_names(result.schema.z_axes)
    estimates = decomposition.scores["estimate"].to_numpy().reshape(len(groups), -1)
    height = compute_interval_plot_height(len(groups))
    top_columns = np.argsort(-(estimates**2).sum(axis=0), kind="stable")[:MAX_COMPONENTS]
    order = np.argsort(-estimates[:, top_columns[0]], kind="stable")
    figure, axes = create_panels(
        title, len(top_columns), (4.2, height + 0.8), caption + " Groups are in the order of the first panel."
    )
    for ax, column in zip(axes, top_columns, strict=True):
        table = decomposition.scores.iloc[order * estimates.shape[1] + column]
        draw_interval_table(ax, list(groups[order]), table, height)
        hide_excess_group_labels(ax, len(order))
        component_numbers = table.index[0][1:]
        set_title(
            ax, " × ".join(f"{truncate_label(name, 14)} #{k}" for name, k in zip(names, component_numbers, strict=True))
        )
    return figure
