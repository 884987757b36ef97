"""Define the roles of a file's columns or arrays, and the data set that results from reading them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_mmtr.data.label_normalization import format_list
from bayes_mmtr.data.tables.table import Table

DEFAULT_GROUP_NAMES = ("groups", "group")
NUMERIC_ROLE_KEYWORDS = {"time": "time", "offset": "offset", "trials": "trials", "weights": "sample_weight"}
"""This maps each numeric role to its keyword argument of `fit`."""


@dataclass(frozen=True)
class ColumnRoles:
    """These options assign columns or arrays to model inputs. `files.read` documents each field."""

    y: str = "y"
    groups: str | None = None
    x: Sequence[str] = ()
    z: Sequence[str] = ()
    covariates: Sequence[str] = ()
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    axes: Sequence[str] = ()
    value: str | None = None
    row: Sequence[str] = ()
    split: str = "_"
    clusters: Sequence[str] = ()
    time: str | None = None
    offset: str | None = None
    trials: str | None = None
    weights: str | None = None

    def get_keyword_columns(self) -> list[str]:
        """Return the names of the columns that supply the keyword arguments of `fit`."""
        return [*self.clusters, *(name for role in NUMERIC_ROLE_KEYWORDS if (name := getattr(self, role)))]

    def get_numeric_columns(self, need_y: bool) -> list[str]:
        """Return the names of the columns that may contain numbers."""
        single_columns = [
            self.y if need_y else None,
            self.value,
            *(getattr(self, role) for role in NUMERIC_ROLE_KEYWORDS),
        ]
        numeric_covariates = [name for name in self.covariates if name not in self.categorical]
        return [*self.x, *self.z, *numeric_covariates, *filter(None, single_columns)]

    def get_required_header_names(self, need_y: bool, need_groups: bool) -> list[Sequence[str]]:
        """Return the accepted names of each column that distinguishes the header from a title line."""
        groups = [self.groups] if self.groups else DEFAULT_GROUP_NAMES
        required: list[Sequence[str]] = [*([[self.y]] if need_y else []), *([groups] if need_groups else [])]
        return required or [[self.y, *groups, *self.x, *self.axes]]

    def without_missing_columns(self, has_column: Callable[[str], bool], need_groups: bool) -> ColumnRoles:
        """Return the roles without the cluster, time and weight columns that the prediction data lack."""
        missing_roles: dict[str, Any] = {
            role: None for role in ("time", "weights") if not has_column(getattr(self, role) or "")
        }
        remaining = replace(self, clusters=[name for name in self.clusters if has_column(name)], **missing_roles)
        for name in self.clusters:
            if need_groups and name not in remaining.clusters:
                warnings.warn(f"The rows have no {name!r}, so each is predicted for a new level.", stacklevel=2)
        if self.time != remaining.time:
            warnings.warn(
                f"The rows have no {self.time!r}, so serial and time effects are not forecast: each has a mean of 0 "
                "and adds its full variance to the intervals. For forecasts, name the time column with --time.",
                stacklevel=2,
            )
        if self.weights != remaining.weights:
            warnings.warn(
                f"The rows have no {self.weights!r}, so the intervals use the fit's mean residual variance.",
                stacklevel=2,
            )
        return remaining

    def read_keyword_arguments(
        self, get_table: Callable[[str, str], Table], reduce_to_rows: Callable[[str, Any], Any]
    ) -> dict[str, Any]:
        """Return the keyword arguments of `fit`. `get_table(name, option)` returns the table with column `name`."""
        labels = {
            name: np.asarray(reduce_to_rows(name, get_table(name, "--clusters").read_identifiers(name)))
            for name in self.clusters
        }
        arguments: dict[str, Any] = {"clusters": pd.DataFrame(labels)} if labels else {}
        for role, keyword in NUMERIC_ROLE_KEYWORDS.items():
            if name := getattr(self, role):
                table = get_table(name, f"--{role}")
                arguments[keyword] = reduce_to_rows(
                    name, table.read_times(name) if role == "time" else table.read_numbers(name)
                )
        return arguments


@dataclass(frozen=True, eq=False)
class Dataset:
    """A data set contains the arguments of `fit` and records the columns or arrays that they were read from."""

    X: xr.DataArray
    y: np.ndarray | None
    groups: np.ndarray | None
    Z: xr.DataArray | None
    covariates: pd.DataFrame | None
    ids: pd.DataFrame
    """This table contains the `row` columns as strings."""
    roles: ColumnRoles
    """Patterns and defaults are resolved, so these roles read another file in the same way."""
    unused: Sequence[str]
    """These columns or arrays have no role."""
    clusters: pd.DataFrame | None = None
    time: np.ndarray | None = None
    offset: np.ndarray | None = None
    trials: np.ndarray | None = None
    sample_weight: np.ndarray | None = None

    @property
    def keywords(self) -> dict[str, Any]:
        """Return every argument of `fit` and `predict` other than X, y and groups."""
        return {name: getattr(self, name) for name in ("Z", "covariates", "clusters", *NUMERIC_ROLE_KEYWORDS.values())}

    def describe(self) -> str:
        """Return a description of the role of each column or array, and list the unused ones."""
        descriptions = {"X": _describe_array(self.X)}
        if self.Z is not None:
            descriptions["Z"] = _describe_array(self.Z)
        if self.y is not None:
            descriptions["y"] = self.roles.y
        if self.groups is not None:
            descriptions["groups"] = f"{self.roles.groups} ({_describe_labels(self.groups)})"
        if self.covariates is not None:
            descriptions["covariates"] = ", ".join(
                f"{name} ({'numeric' if column.dtype.kind == 'f' else _describe_labels(column)})"
                for name, column in self.covariates.items()
            )
        if self.clusters is not None:
            descriptions["clusters"] = ", ".join(
                f"{name} ({_describe_labels(labels)})" for name, labels in self.clusters.items()
            )
        descriptions |= {role: name for role in NUMERIC_ROLE_KEYWORDS if (name := getattr(self.roles, role))}
        if len(self.ids.columns):
            descriptions["row names"] = ", ".join(self.ids.columns)
        if self.unused:
            descriptions["not used"] = format_list(self.unused, max_items=30)
        return "\n".join(
            [f"{len(self.X):,} rows", *(f"  {role_name:<11} {text}" for role_name, text in descriptions.items())]
        )


def build_labelled_array(values: np.ndarray, coords: Mapping[str, Sequence[str]]) -> xr.DataArray:
    # An axis of the matrix may itself be named "row".
    """Return `values` as a DataArray with a leading row dimension, followed by the dimensions in `coords`."""
    row_dim = "observation" if "row" in coords else "row"
    return xr.DataArray(values, dims=(row_dim, *coords), coords=coords)


def _describe_array(array: xr.DataArray) -> str:
    axes = [f"{dim}: {format_list(array[dim].values)}" for dim in array.dims[1:] if dim in array.coords]
    return "×".join(map(str, array.shape[1:])) + (f" ({'; '.join(axes)})" if axes else "")


def _describe_labels(values: np.ndarray | pd.Series) -> str:
    labels = list(pd.unique(values))
    # R writes a missing value as NA, so report that it counts as a label here.
    note = "; NA counts as a label" if "NA" in labels else ""
    return f"{len(labels):,} label{'s' * (len(labels) != 1)}: {format_list(labels, max_items=4)}{note}"
