"""Create the figures, labels and artists that several plots share. User text is never parsed as mathtext."""

import io
from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

BLUE, ORANGE, GREY, TEXT_COLOR = "#2166ac", "#d6604d", "#b4b9c0", "#22262b"
LABEL_SPACING = 0.16  # inches per horizontal tick label
ROTATED_LABEL_SPACING = 1.3 * LABEL_SPACING  # inches per rotated tick label, along its axis
MAX_LABELLED_ROWS = 40  # above this row count, some labels are omitted


class StandaloneFigure(Figure):
    """This figure is not registered with pyplot, but can still be displayed in a notebook or a window."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()

    def show(self, warn: bool = True) -> None:
        """Register the figure with pyplot and open its window."""
        from matplotlib import pyplot

        figure_factory: Any = lambda **_: self  # noqa: E731
        pyplot.figure(FigureClass=figure_factory)
        pyplot.show()


def create_panels(
    title: str, count: int, size: tuple[float, float], caption: str = "", max_columns: int = 3, **grid_options: Any
) -> tuple[Figure, list[Axes]]:
    """Create a figure with `count` panels of `size` inches each, with `title` above and `caption` below."""
    row_count, column_count = ceil(count / max_columns), min(count, max_columns)
    figure = StandaloneFigure(
        (max(column_count * size[0], 7.0), row_count * size[1] + 0.8),
        layout=ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.06),
    )
    figure.suptitle(title, fontsize=13, fontweight="bold", parse_math=False)
    if caption:
        figure.supxlabel(caption, fontsize=9, color="#555b63", wrap=True, parse_math=False)
    grid_spec = figure.add_gridspec(row_count, column_count, **grid_options)
    axes = [figure.add_subplot(grid_spec[k]) for k in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=9)
        ax.locator_params("x", nbins=6)
        ax.ticklabel_format(scilimits=(-3, 5))
    return figure, axes


def create_message_figure(title: str, text: str) -> Figure:
    """Create a figure that contains only `text`, for a result with no data to plot."""
    figure, (ax,) = create_panels(title, 1, (7.0, 0.7))
    ax.text(0.5, 0.5, text, ha="center", va="center")
    ax.set_axis_off()
    return figure


def truncate_label(label: object, max_length: int = 26) -> str:
    """Return `label` on one line, truncated in the middle because long labels tend to differ at their ends."""
    text = " ".join(str(label).split())
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"


def compute_interval_plot_height(count: int) -> float:
    """Return the height in inches of an interval plot with `count` rows."""
    return 0.5 + 0.2 * min(count, MAX_LABELLED_ROWS)


def set_title(ax: Axes, text: str) -> None:
    ax.set_title(truncate_label(text, 48), fontsize=10.5, parse_math=False)


def set_ticks(axis: Axis, labels: Sequence[object], spacing: float, starts: Any = (0,)) -> None:
    """Place `labels` at ticks `spacing` inches apart from each of `starts`, skipping labels that would overlap."""
    texts, style = [truncate_label(label) for label in labels], dict[str, Any](parse_math=False)
    max_length = max(map(len, texts))
    required_spacing = LABEL_SPACING
    if isinstance(axis, XAxis) and max_length <= 3:
        required_spacing = 0.08 * (max_length + 1)
    elif isinstance(axis, XAxis) and 0.08 * (max_length + 1) > spacing:
        required_spacing = ROTATED_LABEL_SPACING
        style = style | {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    step = ceil(required_spacing / spacing - 1e-9)
    # With several blocks, stop early so that the last label does not overlap the next block's first.
    tick_indices = range(0, len(texts) if len(starts) == 1 else max(len(texts) - step + 1, 1), step)
    axis.set_ticks(np.add.outer(starts, tick_indices).ravel(), [texts[k] for k in tick_indices] * len(starts), **style)


def draw_intervals(
    ax: Axes, names: Sequence[object], estimate: Any, bounds: Any, height: float, colors: Any = BLUE
) -> None:
    """Draw one estimate and its `bounds` (2, n) per row, from the top, in a panel `height` inches tall."""
    y_positions, has_few_rows = np.arange(len(names)), len(names) <= 2 * MAX_LABELLED_ROWS
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    ax.hlines(
        y_positions,
        bounds[0],
        bounds[1],
        colors=colors,
        linewidth=1.6 if has_few_rows else 0.4,
        alpha=0.6 if has_few_rows else 0.3,
    )
    ax.scatter(estimate, y_positions, s=18 if has_few_rows else 3, c=colors, linewidths=0, zorder=3)
    ax.set_ylim(len(names) - 0.5, -0.5)
    set_ticks(ax.yaxis, names, height / len(names))


def draw_interval_table(ax: Axes, names: Sequence[object], table: pd.DataFrame, height: float) -> None:
    """Draw the estimate and interval of each row of `table`, in grey where its `matters` column is false."""
    colors = np.where(table["matters"], BLUE, GREY) if "matters" in table else BLUE
    draw_intervals(ax, names, table["estimate"], table[["lower", "upper"]].to_numpy().T, height, colors)


def hide_excess_group_labels(ax: Axes, count: int) -> None:
    """Hide the group labels if `count` exceeds `MAX_LABELLED_ROWS`, because a subset would be misattributed."""
    if count > MAX_LABELLED_ROWS:
        ax.set(yticks=[], ylabel="groups, sorted")


def create_plot_collection(axes: Sequence[Axes], data: xr.Dataset, dim: str | None = None, **aesthetics: Any) -> Any:
    """Wrap `axes`, one per value of `dim`, in an ArviZ PlotCollection, so that ArviZ creates no pyplot figure."""
    from arviz_plots import PlotCollection  # deferred: the import is slow and registers matplotlib styles

    targets = np.array(axes, dtype=object)
    plot = xr.DataArray(targets, {dim: data[dim].values}, dim) if dim else xr.DataArray(targets.reshape(()))
    layout = xr.Dataset({"figure": np.array(axes[0].figure, dtype=object), "plot": plot})
    return PlotCollection(data, xr.DataTree(layout), backend="matplotlib", **aesthetics)
