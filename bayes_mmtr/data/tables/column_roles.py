"""Assign each column of a table its role: X, y, groups, Z, a covariate, or none."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_mmtr.data.dataset import DEFAULT_GROUP_NAMES, NUMERIC_ROLE_KEYWORDS, ColumnRoles, Dataset
from bayes_mmtr.data.label_normalization import format_list
from bayes_mmtr.data.memory import validate_entry_count
from bayes_mmtr.data.tables import wide
from bayes_mmtr.data.tables.long import LongIndex
from bayes_mmtr.data.tables.table import Table


def build_dataset(table: Table, roles: ColumnRoles, need_y: bool, need_groups: bool, decimal: str | None) -> Dataset:
    if table.cells.empty:
        raise ValueError("The table has no rows.")
    is_explicit, roles = bool(roles.x), resolve_roles(table, roles, need_y, need_groups)
    table = table.with_decimal(decimal, roles.get_numeric_columns(need_y))
    keys = [name for name in (roles.groups, *roles.row) if name]
    if roles.value:
        index = LongIndex(table, keys, roles.axes)
        X, Z = index.read_array(roles.value), index.read_array(roles.z[0]) if roles.z else None
    else:
        X = wide.read_array(table, roles.x, roles.axes, roles.split, is_explicit)
        z_has_x_axes = all(name.count(roles.split) >= len(roles.axes) - 1 for name in roles.z)
        Z = wide.read_array(table, roles.z, roles.axes if z_has_x_axes else (), roles.split, True) if roles.z else None

    def reduce_to_rows(name: str, values: np.ndarray | pd.Categorical) -> Any:
        return index.reduce_to_rows(name, values) if roles.value else values

    y = reduce_to_rows(roles.y, table.read_response(roles.y)) if need_y else None
    readers = dict.fromkeys(roles.row, table.read_labels)
    readers |= dict.fromkeys(keys[: bool(roles.groups)], table.read_identifiers)
    labels = {name: np.asarray(reduce_to_rows(name, read(name))) for name, read in readers.items()}
    categorical_columns = {table.find_column(name) for name in roles.categorical}
    covariates = {
        name: reduce_to_rows(name, table.read_covariate(name, table.find_column(name) in categorical_columns))
        for name in roles.covariates
    }
    used_names = [
        *keys,
        *roles.get_keyword_columns(),
        *roles.covariates,
        *roles.z,
        *([roles.value, *roles.axes] if roles.value else roles.x),
    ]
    used_columns = {table.find_column(name) for name in used_names}
    if need_y and table.find_column(roles.y) in used_columns:
        raise ValueError(f"Column {roles.y!r} is the response, and cannot have a second role.")
    used_columns |= {table.find_column(roles.y)} if need_y else set()
    return Dataset(
        X=X,
        y=y,
        groups=labels[roles.groups] if roles.groups else None,
        Z=Z,
        covariates=pd.DataFrame(covariates) if covariates else None,
        ids=pd.DataFrame({name: labels[name] for name in roles.row}, index=range(len(X))),
        roles=replace(roles, categorical=[name for name in covariates if isinstance(covariates[name], pd.Categorical)]),
        unused=[name for name in table.cells.columns if name not in used_columns],
        **roles.read_keyword_arguments(lambda *_: table, reduce_to_rows),
    )


def resolve_roles(table: Table, roles: ColumnRoles, need_y: bool, need_groups: bool) -> ColumnRoles:
    """Replace defaults and patterns by the names of columns that exist."""
    assigned = {table.find_column(roles.y, "--y")} if need_y or table.has_column(roles.y) else set()
    groups = roles.groups or next(filter(table.has_column, DEFAULT_GROUP_NAMES), "group")
    has_groups = need_groups or table.has_column(groups)
    if has_groups:
        assigned.add(table.find_column(groups, "--groups"))
    # A wide table's row names are only copied to the predictions, so new data may lack them.
    row = table.expand_patterns(
        [name for name in roles.row if need_y or roles.value or table.has_column(name)], "--row"
    )
    assigned |= {table.find_column(name) for name in row + table.expand_patterns(roles.ignore, "--ignore")}
    if not need_y:
        roles = roles.without_missing_columns(lambda name: bool(table.match_columns(name)), need_groups)
    roles = replace(roles, clusters=table.expand_patterns(roles.clusters, "--clusters", assigned))
    assigned |= {
        table.find_column(name, f"--{role}") for role in NUMERIC_ROLE_KEYWORDS if (name := getattr(roles, role))
    }
    assigned |= {table.find_column(name) for name in roles.clusters}
    categorical = table.expand_patterns(roles.categorical, "--categorical", assigned)
    covariates = table.expand_patterns([*roles.covariates, *categorical], "--covariates", assigned)
    assigned |= {table.find_column(name) for name in covariates}
    x = _resolve_long_entries(table, roles) if roles.value else _resolve_wide_entries(table, roles, assigned)
    validate_entry_count(len(x))
    return replace(
        roles,
        groups=groups if has_groups else None,
        x=x,
        z=table.expand_patterns(roles.z, "--z", assigned),
        covariates=covariates,
        categorical=categorical,
        row=row,
        ignore=(),
    )


def _resolve_long_entries(table: Table, roles: ColumnRoles) -> list[str]:
    if roles.x or len(roles.z) > 1 or not roles.axes:
        raise ValueError(
            "A long table takes X's values from the --value column, its labels from the --axes columns, "
            "and any Z from one --z column. --x does not apply."
        )
    table.find_column(str(roles.value), "--value")
    for name in roles.axes:
        table.find_column(name, "--axes")
    return []


def _resolve_wide_entries(table: Table, roles: ColumnRoles, assigned: set[str]) -> list[str]:
    if roles.x:
        return table.expand_patterns(roles.x, "--x", assigned)
    if roles.z:
        raise ValueError("--z requires --x to select the columns of X.")
    unassigned = [name for name in table.cells.columns if name not in assigned]
    names = [name for name in unassigned if roles.split in name]
    if len(names) < 2:
        raise ValueError(
            f"No set of columns is named like Fz{roles.split}alpha, so X cannot be built. The remaining columns are: "
            f"{format_list(unassigned) or 'none'}. Select X's columns with --x, or set the label delimiter with "
            "--split. For a long table, with a line per entry, pass --value, --axes and --row."
        )
    return names
