"""Read wide-format tables, which have one line per row and one column, such as Fz_alpha, per entry."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import islice, product

import numpy as np
import xarray as xr

from bayes_mmtr.data.dataset import build_labelled_array
from bayes_mmtr.data.label_normalization import format_list, order_axis_labels
from bayes_mmtr.data.tables.table import Table

_ADVICE = (
    "Select the columns with --x, or exclude some with --ignore. "
    "If the first label itself contains {split!r}, name the axes with --axes."
)


def read_array(table: Table, names: Sequence[str], axes: Sequence[str], split: str, is_explicit: bool) -> xr.DataArray:
    """Return the columns `names` as one array, with an axis for each label in their names.

    If the user selected the columns (`is_explicit`) and their names do not form a grid, each row is a vector.
    """
    is_vector = is_explicit and not axes and not _resembles_grid(names, split)
    entries = _parse_entry_names(names, 1 if is_vector else len(axes), split)
    labels = [order_axis_labels(axis_labels) for axis_labels in zip(*entries, strict=True)]
    shape = tuple(map(len, labels))
    if math.prod(shape) > len(entries):
        missing_names = (split.join(entry) for entry in product(*labels) if entry not in entries)
        raise ValueError(
            f"The columns do not fill a grid of {' by '.join(f'({format_list(axis)})' for axis in labels)}: "
            f"{math.prod(shape) - len(entries):,} missing, such as {format_list(islice(missing_names, 4))}. "
            + _ADVICE.format(split=split)
        )
    values = np.empty((len(table.cells), len(entries)))
    for k, entry in enumerate(product(*labels)):
        values[:, k] = table.read_numbers(entries[entry])
    dims = axes or [f"mode{k + 1}" for k in range(len(shape))]
    return build_labelled_array(values.reshape(-1, *shape), dict(zip(dims, labels, strict=True)))


def _resembles_grid(names: Sequence[str], split: str) -> bool:
    """Return whether `names` have the same number of labels, and some label occurs twice on one axis."""
    split_names = [name.split(split) for name in names]
    if len(set(map(len, split_names))) > 1:
        return False
    return len(names) == 1 or any(len(set(labels)) < len(labels) for labels in zip(*split_names, strict=True))


def _parse_entry_names(names: Sequence[str], axis_count: int, split: str) -> dict[tuple[str, ...], str]:
    """Map each entry's labels to its column name. If `axis_count` is 0, it is inferred from `names`."""
    split_names = [name.rsplit(split, axis_count - 1) for name in names]
    expected_count = axis_count or Counter(map(len, split_names)).most_common(1)[0][0]
    if mismatched := [name for name, labels in zip(names, split_names, strict=True) if len(labels) != expected_count]:
        raise ValueError(
            f"Each entry's column should be named by {expected_count} label(s) joined by {split!r}, "
            f"unlike {format_list(mismatched)}. " + _ADVICE.format(split=split)
        )
    # A prefix that all names share, as in X_1_2, is not an axis.
    while not axis_count and len(split_names[0]) > 1 and len({labels[0] for labels in split_names}) == 1:
        split_names = [labels[1:] for labels in split_names]
    return {tuple(labels): name for labels, name in zip(split_names, names, strict=True)}
