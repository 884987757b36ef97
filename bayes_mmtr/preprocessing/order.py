"""Validation that the row labels of the arguments agree with matching rows by position."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr


def _iterate_row_labels(arguments: Mapping[str, Any]) -> Iterator[tuple[str, pd.Index]]:
    for name, values in arguments.items():
        if isinstance(values, Mapping):
            yield from _iterate_row_labels({f"{name}[{key!r}]": column for key, column in values.items()})
        elif isinstance(values, pd.Series | pd.DataFrame):
            yield name, values.index
        elif isinstance(values, xr.DataArray) and values.ndim and values.dims[0] in values.indexes:
            yield name, values.indexes[values.dims[0]]


def _is_permutation(first: pd.Index, second: pd.Index) -> bool:
    """Return whether `first` and `second` contain the same labels in different orders."""
    if len(first) != len(second):
        return False
    concatenated = np.concatenate([index.to_flat_index().to_numpy(object) for index in (first, second)])
    codes = pd.factorize(concatenated)[0].reshape(2, -1)
    return not np.array_equal(*codes) and np.array_equal(*np.sort(codes))


def validate_row_order(arguments: Mapping[str, Any]) -> None:
    """Raise ValueError if two `arguments` have the same row labels in different orders.

    The first axis of each argument must be the row axis. Arguments with unrelated row labels are accepted.
    """
    labels_by_argument: dict[str, pd.Index] = {}
    for name, labels in _iterate_row_labels(arguments):
        if any(labels.equals(previous_labels) for previous_labels in labels_by_argument.values()):
            continue
        for previous_name, previous_labels in labels_by_argument.items():
            if _is_permutation(previous_labels, labels):
                raise ValueError(
                    f"{name} has the row labels of {previous_name} in another order, and rows are matched by "
                    f"position. Align them first: {name}.loc[{previous_name}.index] in pandas, or "
                    f"{name}.reindex_like({previous_name}) in xarray. If the positions are correct, "
                    f"drop the labels with {name}.to_numpy()."
                )
        labels_by_argument[name] = labels
