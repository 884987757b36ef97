"""Linear contrasts of B's entries, and tables of the regions along a set of axes."""

from collections.abc import Mapping
from math import prod
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse
from scipy.special import ndtr, ndtri

from bayes_mmtr.preprocessing.arrays import Axis, align_matrices, to_numeric_array
from bayes_mmtr.preprocessing.labels import format_truncated
from bayes_mmtr.results.joint_tests import combine_simes, format_axes_key, get_region_indices
from bayes_mmtr.results.result import Result

NORMAL_QUANTILE = ndtri(0.975)  # half the width of a 95% interval, in standard errors


def get_axis_names(axes: tuple[Axis, ...]) -> list[str]:
    """Return the name of each axis, or "axis k" for an unnamed axis with index k."""
    return [axis.name or f"axis {k}" for k, axis in enumerate(axes)]


def get_axis_labels(axis: Axis) -> pd.Index:
    return pd.Index(list(axis.labels or range(axis.size)), tupleize_cols=False)


def find_axis(axes: tuple[Axis, ...], axis_key: Any, argument_name: str) -> int:
    """Return the index of the axis with the name or number `axis_key`, or raise ValueError."""
    names = get_axis_names(axes)
    if isinstance(axis_key, Integral) and not isinstance(axis_key, bool) and -len(axes) <= int(axis_key) < len(axes):
        return int(axis_key) % len(axes)
    if isinstance(axis_key, str) and axis_key in names:
        return names.index(axis_key)
    raise ValueError(f"{argument_name} has {axis_key!r}, but X's axes are {names}, or their numbers from 0.")


def parse_numeric_labels(axis: Axis) -> np.ndarray | None:
    """Return the labels as floats if they parse as distinct finite numbers, and otherwise None."""
    numbers = np.asarray(pd.to_numeric(axis.label_strings, errors="coerce"), dtype=np.float64)
    return numbers if np.isfinite(numbers).all() and len(np.unique(numbers)) == axis.size else None


def _find_label_index(axis: Axis, name: str, label: Any) -> int:
    index, numbers = (
        get_axis_labels(axis).get_indexer(pd.Index([label], tupleize_cols=False))[0],
        parse_numeric_labels(axis),
    )
    if index < 0 and numbers is not None and (is_equal := numbers == pd.to_numeric(str(label), errors="coerce")).any():
        index = is_equal.argmax()
    if index < 0:
        raise ValueError(f"{name!r} has no label {label!r}. Its labels are {format_truncated(axis.label_strings, 8)}.")
    return int(index)


def _select_labels(axis: Axis, name: str, selection: Any) -> np.ndarray:
    """Return a mask (P_k,) of the labels in `selection`. A slice includes both endpoints, as in pandas and xarray."""
    numbers, indices = parse_numeric_labels(axis), np.arange(axis.size)
    if not isinstance(selection, slice):
        selection = selection.values.tolist() if isinstance(selection, xr.DataArray) else selection
        is_collection = pd.api.types.is_list_like(selection) and not (
            isinstance(selection, tuple) and selection in (axis.labels or ())
        )
        indices = np.array(
            [_find_label_index(axis, name, label) for label in (selection if is_collection else [selection])]
        )
    elif numbers is None:
        first, last = (
            None if end is None else _find_label_index(axis, name, end) for end in (selection.start, selection.stop)
        )
        indices = indices[first : None if last is None else last + 1][:: selection.step]
    else:  # select by numeric range, regardless of the order of the labels
        bounds = (
            -np.inf if selection.start is None else selection.start,
            np.inf if selection.stop is None else selection.stop,
        )
        low, high = to_numeric_array(np.array(bounds, dtype=object), f"The slice of {name!r}")
        indices = indices[(low <= numbers) & (numbers <= high)][:: selection.step]
    if not len(indices):
        raise ValueError(
            f"{selection!r} takes nothing from {name!r}. Its labels are {format_truncated(axis.label_strings, 8)}."
        )
    return np.isin(np.arange(axis.size), indices)


def _compute_label_weights(axis: Axis, name: str, selection: Any) -> np.ndarray:
    """Return a weight (P_k,) for each label: a dict's number for it, or 1 if it is in another `selection`."""
    if not isinstance(selection, Mapping):
        return _select_labels(axis, name, selection).astype(np.float64)
    values = to_numeric_array(list(selection.values()), f"The weights of {name!r}")
    if values.ndim != 1 or not len(values) or not np.isfinite(values).all():
        raise ValueError(f"The weights of {name!r} must be one finite number for each label, not {selection!r}.")
    return np.bincount([_find_label_index(axis, name, label) for label in selection], values, axis.size)


def read_weights(weights: Any, axes: tuple[Axis, ...]) -> np.ndarray:
    """Return contrast weights (P,) from an array of B's shape, or from a dict that maps axes to label selections."""
    shape = tuple(axis.size for axis in axes)
    if isinstance(weights, Mapping):
        product = np.ones(shape)
        for name, selection in weights.items():
            k = find_axis(axes, name, "weights")
            np.moveaxis(product, k, -1)[...] *= _compute_label_weights(axes[k], get_axis_names(axes)[k], selection)
        return product.ravel()
    if isinstance(weights, pd.Series | pd.DataFrame) and weights.ndim == len(axes):
        weights = xr.DataArray(weights)
    if np.shape(weights) != shape and not (isinstance(weights, xr.DataArray) and weights.ndim == len(axes)):
        raise ValueError(f"weights must be a dict of labels, or have B's shape {shape}, not {np.shape(weights)}.")
    values = align_matrices(weights, axes, "weights").astype(np.float64).ravel()
    if not np.isfinite(values).all():
        raise ValueError("weights has NaN or infinite values.")
    return values


def _compute_contrasts(result: Result, weights: sparse.csr_array, level: float) -> pd.DataFrame:
    """Return the estimate, SD and interval at `level` for each contrast in the rows of `weights` (L, P)."""
    term_weights = sparse.hstack([sparse.csr_array((weights.shape[0], 1 + len(result.schema.terms))), weights], "csr")
    return result.compute_contrasts(sparse.csr_array(term_weights), level)


def compute_contrast(result: Result, weights: Any, level: float) -> pd.Series:
    vector = read_weights(weights, result.schema.x_axes)
    return _compute_contrasts(result, sparse.csr_array(vector[None]), level).iloc[0].rename("contrast")


def _get_p_values(result: Result, axes: tuple[int, ...]) -> np.ndarray:
    """Return the p-value of each region along `axes`. Older files store no tests, so their entries' are combined."""
    shape = result.schema.x_shape
    if result.tests is None:
        entries = result.coef_table().iloc[-prod(shape) :]
        return combine_simes(
            2 * ndtr(-(entries["estimate"] / entries["sd"]).abs().fillna(0).to_numpy())[get_region_indices(shape, axes)]
        )
    p_values = result.tests.p_values[format_axes_key(axes)].reshape([shape[axis] for axis in sorted(axes)])
    return p_values.transpose(np.argsort(np.argsort(axes)).tolist()).ravel()


def adjust_holm(p_values: np.ndarray) -> np.ndarray:
    """Return `p_values` adjusted for multiple comparisons (Holm 1979)."""
    order = np.argsort(p_values, kind="stable")
    return np.minimum(np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)), 1)[np.argsort(order)]


def _test_window(result: Result, entries: np.ndarray, total: pd.Series) -> float:
    """Return the p-value for all the entries in the mask `entries` (P,) being zero. `total` is their summed contrast.

    If the fit stores no covariance of its estimates, the p-values of the single entries and of their sum are combined.
    """
    if result.tests is not None and result.tests.estimate is not None:
        return result.tests.estimate.test_entries(np.flatnonzero(entries))
    entry_p_values = _get_p_values(result, tuple(range(len(result.schema.x_shape))))[entries]
    total_p_value = (
        1.0
        if not total["sd"]
        else 2 * ndtr(-NORMAL_QUANTILE * abs(total["estimate"]) / (total["upper"] - total["estimate"]))
    )
    return float(combine_simes(np.array([combine_simes(entry_p_values), total_p_value])))


def _tabulate_window(result: Result, selection: Mapping[Any, Any], level: float) -> pd.DataFrame:
    """Return the single row of `region_table` for the entries that a dict of labels selects."""
    weights = sparse.csr_array(read_weights(selection, result.schema.x_axes)[None])
    entries, table = weights.toarray()[0] != 0, _compute_contrasts(result, weights, level)
    if not entries.any():
        raise ValueError(f"by selects no entry of B: {selection!r}.")
    p_value = _test_window(result, entries, _compute_contrasts(result, weights, 0.95).iloc[0])
    table["p_value"] = np.maximum(p_value, _get_p_values(result, ()))
    table["matters"] = table["p_value"] < 1 - level
    return table.set_axis(pd.Index(["selection"], name="region"))


def build_region_table(result: Result, by: Any, level: float) -> pd.DataFrame:
    if isinstance(by, Mapping):
        return _tabulate_window(result, by, level)
    x_axes, shape = result.schema.x_axes, result.schema.x_shape
    requested_axes = [] if by is None else list(by) if pd.api.types.is_list_like(by) else [by]
    axes = tuple(find_axis(x_axes, axis_key, "by") for axis_key in requested_axes)
    if len(set(axes)) < len(axes):
        raise ValueError(f"by names an axis twice: {by!r}.")
    indices = get_region_indices(shape, axes)
    starts = indices.shape[1] * np.arange(len(indices) + 1)
    table = _compute_contrasts(result, sparse.csr_array((np.ones(indices.size), indices.ravel(), starts)), level)
    # Gatekeeping by the global test: testing along several axes then gives no more false positives than along one.
    table["p_value"] = np.maximum(adjust_holm(_get_p_values(result, axes)), _get_p_values(result, ()))
    table["matters"] = table["p_value"] < 1 - level
    labels = [get_axis_labels(x_axes[k]).rename(get_axis_names(x_axes)[k]) for k in axes] or [
        pd.Index(["all"], name="region")
    ]
    return table.set_axis(pd.MultiIndex.from_product(labels) if len(labels) > 1 else labels[0])
