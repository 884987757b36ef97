"""Validation of the user's arrays, and their alignment with the axes of a fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_mmtr.data.containers import to_numpy_or_pandas
from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.preprocessing.labels import format_truncated


@dataclass(frozen=True)
class Axis:
    """The size, name and labels of one axis of X or Z, other than the row axis."""

    size: int
    name: str | None = None
    labels: tuple[Any, ...] | None = None

    @property
    def label_strings(self) -> list[str]:
        """The labels as strings, or the zero-based indices if the axis has no labels."""
        return [str(label) for label in self.labels or range(self.size)]


def get_entry_names(axes: tuple[Axis, ...], entries: Any) -> list[str]:
    """Return a name such as "Fz, alpha" for each index into vec X in `entries`."""
    labels_by_axis = [axis.label_strings for axis in axes]
    indices = np.unravel_index(np.asarray(entries, dtype=int), [axis.size for axis in axes])
    return [
        ", ".join(names[i] for names, i in zip(labels_by_axis, multi_index, strict=True))
        for multi_index in zip(*indices, strict=True)
    ]


def flatten_rows(rows: np.ndarray) -> np.ndarray:
    """Return `rows` (N, …) as float64 vectors (N, P)."""
    return np.asarray(rows, dtype=np.float64).reshape(len(rows), -1)


def to_numeric_array(values: Any, name: str) -> np.ndarray:
    """Return `values` as a real array, or raise ValueError. Numeric input keeps its dtype and is not copied."""
    try:
        array = np.asarray(to_numpy_or_pandas(values))
        if array.dtype.kind == "O":
            array = np.where(pd.isna(array), np.nan, array).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if values is None or array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {'None' if values is None else array.dtype.name}.")
    return array


def validate_finite(array: np.ndarray, name: str) -> None:
    """Raise ValueError if `array` contains NaN or infinity. The message lists the first such rows."""
    row_chunks = iterate_chunks(len(array), array[:1].size)
    finite_masks = [np.isfinite(array[chunk]).all(axis=tuple(range(1, array.ndim))) for chunk in row_chunks]
    if finite_masks and len(invalid_rows := np.flatnonzero(~np.concatenate(finite_masks))):
        raise ValueError(
            f"{name} has NaN or infinite values, in rows {format_truncated(invalid_rows)} (counting from 0). "
            "Impute them, or remove those rows from every argument."
        )


def _convert_frame(values: Any) -> Any:
    """Convert a DataFrame to a DataArray with labelled columns. Return other containers as `plain` does."""
    if isinstance(values := to_numpy_or_pandas(values), pd.DataFrame):
        columns = pd.Index(list(values.columns), tupleize_cols=False)
        return xr.DataArray(values.to_numpy(), dims=("row", "column"), coords={"column": columns})
    return values


def read_matrices(values: Any, name: str) -> tuple[np.ndarray, tuple[Axis, ...]]:
    """Return the array (N, P1, …, Pd) and the axes of the X or Z that is passed to `fit`."""
    values = _convert_frame(values)
    array = to_numeric_array(values, name)
    if array.ndim < 2 or not array.size:
        raise ValueError(f"{name} must have shape (N, P) or (N, P1, P2, …), with rows first, not {array.shape}.")
    if not isinstance(values, xr.DataArray):
        return array, tuple(Axis(size) for size in array.shape[1:])
    axes = []
    for dim in values.dims[1:]:
        index = values.indexes.get(dim)
        if index is not None and index.has_duplicates:
            raise ValueError(f"{name} repeats labels along {dim!r}: {format_truncated(index[index.duplicated()])}.")
        axes.append(Axis(values.sizes[dim], str(dim), None if index is None else tuple(index)))
    return array, tuple(axes)


def align_matrices(values: Any, axes: tuple[Axis, ...], name: str) -> np.ndarray:
    """Return the X or Z of a prediction in the order of the fit's `axes`, matching by label where both have labels.

    A single row without a row axis is accepted.
    """
    values, shape = transpose_rows_first(_convert_frame(values), axes), tuple(axis.size for axis in axes)
    if isinstance(values, xr.DataArray) and values.ndim >= len(axes):
        for axis, dim in zip(axes, values.dims[-len(axes) :], strict=True):
            if axis.labels is not None and dim in values.indexes and tuple(values.indexes[dim]) != axis.labels:
                index_by_label = {label: index for index, label in enumerate(values.indexes[dim])}
                if index_by_label.keys() != set(axis.labels) or values.sizes[dim] != axis.size:
                    raise ValueError(
                        f"{name}'s labels along {dim!r} are {format_truncated(list(values.indexes[dim]), 8)}, "
                        f"but the fit's are {format_truncated(axis.labels, 8)}."
                    )
                values = values.isel({dim: [index_by_label[label] for label in axis.labels]})
    array = to_numeric_array(values, name)
    if array.shape == shape:
        array = array[None]
    if array.shape[1:] != shape:
        raise ValueError(f"{name} has shape {array.shape}, but the fit needs (N, {', '.join(map(str, shape))}).")
    return array


def transpose_rows_first(values: Any, axes: tuple[Axis, ...]) -> Any:
    """Transpose a DataArray so that its last dimensions match `axes`, by name where possible and otherwise in order.

    A Series whose index equals the labels of the only axis is treated as one row of a DataFrame.
    """
    if isinstance(values, pd.Series) and len(axes) == 1 and set(values.index) == set(axes[0].labels or ()):
        return _convert_frame(values.to_frame().T)
    if not isinstance(values, xr.DataArray) or values.ndim < len(axes):
        return values
    names = {str(dim): dim for dim in values.dims}
    named_dims = [names.get(axis.name or "") for axis in axes]
    other_dims = [dim for dim in values.dims if dim not in named_dims][-named_dims.count(None) :]
    return values.transpose(..., *(other_dims.pop(0) if dim is None else dim for dim in named_dims))


def get_entry_values(array: np.ndarray, entry: int) -> np.ndarray:
    """Return the values (N,) at index `entry` of vec X, without copying the other entries of `array`."""
    index: Any = (slice(None), *np.unravel_index(entry, array.shape[1:]))
    return np.asarray(array[index], dtype=np.float64)
