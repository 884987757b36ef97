"""Read long-format tables, which have one line per entry and key columns that identify its row and entry."""

import math
from collections.abc import Sequence
from itertools import islice, product

import numpy as np
import pandas as pd
import xarray as xr

from bayes_mmtr.data.dataset import build_labelled_array
from bayes_mmtr.data.label_normalization import format_list, order_axis_labels
from bayes_mmtr.data.memory import MAX_ENTRIES
from bayes_mmtr.data.tables.table import Table


class LongIndex:
    """This index maps each line to a row and an entry.

    Rows are in order of first appearance, and each must have every entry exactly once.
    """

    def __init__(self, table: Table, keys: Sequence[str], axes: Sequence[str]) -> None:
        self.table = table
        self.keys = {name: table.read_labels(name) for name in keys}
        self.axes = {name: table.read_labels(name) for name in axes}
        self.coords = {name: order_axis_labels(labels.categories) for name, labels in self.axes.items()}
        self.shape = tuple(map(len, self.coords.values()))
        if math.prod(self.shape) > max(len(table.cells), MAX_ENTRIES):
            counts = " by ".join(f"{len(labels):,} labels of {name!r}" for name, labels in self.coords.items())
            raise ValueError(f"{counts} make more entries than the table has {table.row_noun}s. Check --axes.")
        self.entry_indices = np.ravel_multi_index(
            [labels.reorder_categories(self.coords[name]).codes for name, labels in self.axes.items()], self.shape
        )
        self.row_indices = np.zeros(len(table.cells), np.int64)
        for labels in self.keys.values():
            self.row_indices = pd.factorize(self.row_indices * len(labels.categories) + labels.codes)[0]
        self.first_lines = np.unique(self.row_indices, return_index=True)[1]
        self._validate_no_duplicates()
        self._validate_completeness()

    def read_array(self, name: str) -> xr.DataArray:
        values = np.empty((len(self.first_lines), math.prod(self.shape)))
        values[self.row_indices, self.entry_indices] = self.table.read_numbers(name)
        return build_labelled_array(values.reshape(-1, *self.shape), self.coords)

    def reduce_to_rows(self, name: str, values: np.ndarray | pd.Categorical) -> np.ndarray | pd.Categorical:
        """Return one value per row from a column that must be constant over the lines of each row."""
        first_line_indices = self.first_lines[self.row_indices]
        differing = np.flatnonzero(values != values[first_line_indices])
        if differing.size:
            line, first = differing[0], first_line_indices[differing[0]]
            raise ValueError(
                f"Column {name!r} must be the same throughout {self._describe_row(line)}, but is {values[first]} in "
                f"{self.table.format_location(first)} and {values[line]} in {self.table.format_location(line)}."
            )
        return values[self.first_lines]

    def _validate_no_duplicates(self) -> None:
        flat_indices = self.row_indices * math.prod(self.shape) + self.entry_indices
        duplicates = np.flatnonzero(pd.Index(flat_indices).duplicated())
        if duplicates.size:
            line = duplicates[0]
            entry = ", ".join(labels[line] for labels in self.axes.values())
            raise ValueError(
                f"Entry ({entry}) of {self._describe_row(line)} is duplicated, in "
                f"{self.table.format_location(np.argmax(flat_indices == flat_indices[line]))} "
                f"and {self.table.format_location(line)} "
                f"({duplicates.size:,} duplicates in total). If these are different rows or entries, "
                "add the column that distinguishes them to --row or --axes."
            )

    def _validate_completeness(self) -> None:
        incomplete_rows = np.flatnonzero(np.bincount(self.row_indices) < math.prod(self.shape))
        if incomplete_rows.size:
            present = set(self.entry_indices[self.row_indices == incomplete_rows[0]].tolist())
            line = self.first_lines[incomplete_rows[0]]
            entries = enumerate(product(*self.coords.values()))
            missing_entries = (f"({', '.join(entry)})" for k, entry in entries if k not in present)
            axes = "; ".join(f"{name}: {format_list(labels)}" for name, labels in self.coords.items())
            raise ValueError(
                f"Entries are missing from {incomplete_rows.size:,} of {len(self.first_lines):,} rows: "
                f"{self._describe_row(line)}, "
                f"which starts in {self.table.format_location(line)}, lacks {format_list(islice(missing_entries, 4))}. "
                f"Every row needs every combination of {axes}."
            )

    def _describe_row(self, line: int | np.integer) -> str:
        return ", ".join(f"{name} {labels[line]!r}" for name, labels in self.keys.items()) or "the only row"
