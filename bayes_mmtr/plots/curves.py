"""Draw values along a long numeric axis, such as time or position, as curves with interval bands."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_mmtr.plots.layout import BLUE, GREY, TEXT_COLOR, truncate_label
from bayes_mmtr.preprocessing.arrays import Axis
from bayes_mmtr.results.regions import parse_numeric_labels

MIN_CURVE_LENGTH, MAX_CURVES = 12, 8


def is_long_numeric_axis(axis: Axis) -> bool:
    return parse_numeric_labels(axis) is not None and axis.size >= MIN_CURVE_LENGTH


def find_curve_axis(axes: tuple[Axis, ...]) -> int | None:
    """Return the index of the axis to draw curves along, or None unless the array consists of a few long curves."""
    longest_index = int(np.argmax([axis.size for axis in axes]))
    if len(axes) > 2 or not is_long_numeric_axis(axes[longest_index]):
        return None
    if len(axes) == 1:  # the entries of an unlabelled vector may be unordered
        return None if axes[0].labels is None else 0
    return longest_index if axes[1 - longest_index].size <= min(MAX_CURVES, axes[longest_index].size / 2) else None


def draw_band(ax: Axes, x: np.ndarray, table: pd.DataFrame, color: str = BLUE) -> None:
    """Draw the estimates of `table` as a line over the ascending `x`, and its intervals as a band."""
    ax.axhline(0, color=GREY, linewidth=0.8, zorder=0)
    ax.fill_between(x, table["lower"], table["upper"], color=color, alpha=0.2, linewidth=0)
    ax.plot(x, table["estimate"], color=color, linewidth=1.5)
    ax.margins(x=0.01)


def draw_curve(ax: Axes, axis: Axis, table: pd.DataFrame, color: str = BLUE) -> None:
    """Draw the estimates and intervals of `table` along `axis`, with a dot where its `matters` column is true."""
    x = np.asarray(parse_numeric_labels(axis))
    x, table = np.sort(x), table.iloc[np.argsort(x)]
    draw_band(ax, x, table, color)
    if "matters" in table:
        ax.scatter(
            x[table["matters"]], table["estimate"][table["matters"]], s=16, color=TEXT_COLOR, linewidths=0, zorder=3
        )
    ax.set_xlabel(truncate_label(axis.name or "", 40), parse_math=False)
