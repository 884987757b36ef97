"""Draw a labelled array as a heat map. Axes after the second are drawn as tiles."""

import re
from math import ceil, prod, sqrt

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from bayes_mmtr.plots.layout import (
    LABEL_SPACING,
    MAX_LABELLED_ROWS,
    ROTATED_LABEL_SPACING,
    TEXT_COLOR,
    set_ticks,
    truncate_label,
)
from bayes_mmtr.preprocessing.arrays import Axis, get_entry_names
from bayes_mmtr.results.regions import parse_numeric_labels

DIVERGING_COLORMAP, SEQUENTIAL_COLORMAP = "RdBu_r", "Purples"
MISSING_COLOR = "#eceef0"  # a cell with no value
MIN_SIDE_INCHES = 1.0  # so that a narrow heat map stays legible and its colour bar fits its tick labels


def create_symmetric_norm(values: np.ndarray) -> Normalize:
    max_value = np.nan_to_num(np.abs(values)).max() or 1.0
    return Normalize(-max_value, max_value)


def create_nonnegative_norm(values: np.ndarray) -> Normalize:
    return Normalize(0, np.nan_to_num(values).max() or 1.0)


def _format_values(values: np.ndarray) -> list[str]:
    """Format `values` with equal precision, two or three significant digits of the largest. NaN becomes ""."""
    finite_values = np.nan_to_num(values)
    max_value = np.abs(finite_values).max() or 1.0
    decimals = 0 if (finite_values % 1 == 0).all() else max(0, ceil(1.3 - np.log10(max_value)))
    format_spec = f"z.{decimals}f" if 0.002 <= max_value < 1e5 else ".1e"
    texts = ["" if np.isnan(value) else format(value, format_spec) if value else "0" for value in values]
    return [re.sub(r"e\+?(-?)0?", r"e\1", text).replace("-", "−") for text in texts]


class HeatMap:
    """A heat map lays out arrays with `axes` within `max_size` inches, and grows only if the labels require it."""

    def __init__(self, axes: tuple[Axis, ...], max_size: tuple[float, float], square: bool = True) -> None:
        self.axes, (row_count, column_count) = axes, (axes[0].size, axes[1].size)
        self.tile_count = prod(axis.size for axis in axes[2:])
        tile_columns = min(self.tile_count, ceil(sqrt(self.tile_count * row_count / column_count)))
        tile_rows = ceil(self.tile_count / tile_columns)
        # The gaps separate the tiles and leave space for a title above each.
        gaps = np.array([0.08, 0.22]) * (len(axes) > 2) * min(1, 8 / max(tile_columns, tile_rows))
        cell_size = (np.divide(max_size, (tile_columns, tile_rows)) - gaps) / (column_count, row_count)
        self.cell_size = np.minimum(cell_size, min(2 * cell_size.min(), 0.75)) if square else cell_size
        # An omitted numeric label can be interpolated, but a text label cannot, so reserve space for all of those.
        needs_all_labels = [
            axis.size <= MAX_LABELLED_ROWS and parse_numeric_labels(axis) is None for axis in axes[1::-1]
        ]
        self.cell_size = np.maximum.reduce(
            [
                self.cell_size,
                np.multiply(needs_all_labels, (ROTATED_LABEL_SPACING, LABEL_SPACING)),
                MIN_SIDE_INCHES / np.multiply((tile_columns, tile_rows), (column_count, row_count)),
            ]
        )
        self.gaps = gaps / self.cell_size
        self.x_offsets = np.arange(tile_columns) * (column_count + self.gaps[0])
        self.y_offsets = np.arange(tile_rows) * (row_count + self.gaps[1])
        self.span = np.array([self.x_offsets[-1] + column_count, self.y_offsets[-1] + row_count + self.gaps[1]])

    @property
    def panel_size(self) -> tuple[float, float]:
        """Return the panel's width and height in inches, including its labels and colour bar."""
        y_label_length, x_label_length = (
            max(len(truncate_label(tick)) for tick in axis.label_strings) for axis in self.axes[:2]
        )
        width, height = self.span * self.cell_size
        return width + 1.45 + 0.07 * y_label_length, height + 0.8 + 0.045 * x_label_length

    def draw(
        self, ax: Axes, values: np.ndarray, colormap_name: str, norm: Normalize, marked: np.ndarray | None = None
    ) -> None:
        """Draw `values`, with annotations if they fit. Cells in the mask `marked` are outlined, or dotted if small."""
        row_count, column_count = self.axes[0].size, self.axes[1].size
        colormap = colormaps[colormap_name].with_extremes(bad=MISSING_COLOR)
        tiles = values.reshape(row_count, column_count, -1)
        tile = np.arange(self.tile_count)
        x_offsets, y_offsets = self.x_offsets[tile % len(self.x_offsets)], self.y_offsets[tile // len(self.x_offsets)]
        for k, (left, top) in enumerate(zip(x_offsets, y_offsets, strict=True)):
            extent = (left - 0.5, left + column_count - 0.5, top + row_count - 0.5, top - 0.5)
            image = ax.imshow(tiles[..., k], colormap, norm, extent=extent, origin="upper", interpolation="nearest")
            if len(self.axes) > 2:
                self._draw_tile_title(ax, k, left + (column_count - 1) / 2, top - 0.5)
        y, x, tile = np.indices(tiles.shape).reshape(3, -1)
        is_dark = colormap(norm(values.ravel()))[:, :3] @ (0.3, 0.6, 0.1) < 0.5
        self._annotate(
            ax, x + x_offsets[tile], y + y_offsets[tile], values.ravel(), np.where(is_dark, "white", TEXT_COLOR), marked
        )
        self._configure_axes(ax)
        colorbar_axes = ax.inset_axes(
            (1 + 0.12 / (self.span * self.cell_size)[0], 0, 0.13 / (self.span * self.cell_size)[0], 1)
        )
        ax.figure.colorbar(image, colorbar_axes).outline.set_visible(False)  # type: ignore[operator]
        colorbar_axes.tick_params(labelsize=8)

    def _annotate(
        self,
        ax: Axes,
        x: np.ndarray,
        y: np.ndarray,
        values: np.ndarray,
        text_colors: np.ndarray,
        marked: np.ndarray | None,
    ) -> None:
        annotations = _format_values(values)
        if self.cell_size[0] >= max(0.3, 0.085 * max(map(len, annotations))) and self.cell_size[1] >= 0.18:
            for k, annotation in enumerate(annotations):
                ax.text(x[k], y[k], annotation, ha="center", va="center", size=8.5, color=text_colors[k])
        if marked is None or not marked.any():
            return
        x, y, text_colors = (array[marked.ravel()] for array in (x, y, text_colors))
        if self.cell_size.min() >= 0.2:
            ax.bar(x, 0.84, 0.84, y - 0.42, fill=False, edgecolor=text_colors, linewidth=1.3)
        else:
            ax.scatter(x, y, s=(28 * self.cell_size.min()) ** 2, c=text_colors, linewidths=0)

    def _draw_tile_title(self, ax: Axes, tile: int, x: float, y: float) -> None:
        name, max_length = get_entry_names(self.axes[2:], [tile])[0], int(self.axes[1].size * self.cell_size[0] / 0.07)
        if len(self.axes) == 3:
            full_name = f"{self.axes[2].name or 'slice'} {name}"
            name = full_name if len(full_name) <= max_length else name
        size = min(9.0, 45 * self.gaps[1] * self.cell_size[1])
        ax.text(
            x, y, truncate_label(name, max(max_length, 7)), ha="center", va="bottom", fontsize=size, parse_math=False
        )

    def _configure_axes(self, ax: Axes) -> None:
        ax.set(
            xlim=(-0.5, self.span[0] - 0.5), ylim=(self.y_offsets[-1] + self.axes[0].size - 0.5, -0.5 - self.gaps[1])
        )
        ax.set_aspect(self.cell_size[1] / self.cell_size[0])
        ax.spines[:].set_visible(False)
        ax.tick_params(length=0)
        ax.grid(False)
        axis_settings = zip(
            (ax.xaxis, ax.yaxis), self.axes[1::-1], (self.x_offsets, self.y_offsets), self.cell_size, strict=True
        )
        for plot_axis, axis, starts, cell_size in axis_settings:
            set_ticks(plot_axis, axis.label_strings, cell_size, starts)
            plot_axis.set_label_text(truncate_label(axis.name or "", 40), parse_math=False)
