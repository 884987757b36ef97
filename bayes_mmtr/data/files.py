"""Read a file or a data frame into the arguments of `fit`."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_mmtr.data import archives
from bayes_mmtr.data.containers import to_numpy_or_pandas
from bayes_mmtr.data.dataset import ColumnRoles, Dataset
from bayes_mmtr.data.label_normalization import describe_missing_markers, describe_near_duplicates
from bayes_mmtr.data.tables import TABLE_SUFFIXES, reading
from bayes_mmtr.data.tables.column_roles import build_dataset, resolve_roles

__all__ = ["Dataset", "read"]

ARCHIVE_READERS = {".npz": archives.read_npz, ".nc": archives.read_netcdf, ".nc4": archives.read_netcdf}

type Names = str | Sequence[str]


def read(
    source: str | os.PathLike[str] | Any,
    *,
    y: str = "y",
    groups: str | None = None,
    x: Names = (),
    z: Names = (),
    covariates: Names = (),
    categorical: Names = (),
    ignore: Names = (),
    axes: Names = (),
    value: str | None = None,
    row: Names = (),
    split: str = "_",
    clusters: Names = (),
    time: str | None = None,
    offset: str | None = None,
    trials: str | None = None,
    weights: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    skip_lines: int = 0,
    sheet: str | None = None,
    need_y: bool = True,
    need_groups: bool = True,
) -> Dataset:
    """Read a table (CSV, TSV, xlsx, Parquet, any library's data frame) or a file of arrays (.npz, netCDF).

    Labels are strings in every file format. `print(data.describe())` shows what was used and what was not.
    Invalid input raises ValueError, which names options as the command does: `--skip-lines` is `skip_lines` here.

    Parameters
    ----------
    y, groups
        The response, and the group labels (by default `groups` or `group`). A table's names match in any letter case.
    x, z
        A wide table's columns of entries, as names or patterns such as "Fz_*". By default X is every column with
        `split` in its name and no other role, and Z is X. In a file of arrays, one name each: by default X and Z.
    covariates, categorical
        Unpenalised covariates. Text columns are always categorical; `categorical` declares those coded as numbers.
    ignore
        Columns to exclude from X.
    axes
        Names for X's axes. In a long table the columns, and in an .npz file the arrays, with their labels.
    value
        The column of X's values. It selects the long format, which has one line per entry.
    row
        Columns that identify a row, such as the visit. In a long table they distinguish the rows of a group.
    split
        The delimiter between the labels in a wide table's column names.
    clusters, time, offset, trials, weights
        The columns for those keywords of `fit`; `weights` is its `sample_weight`. `data.keywords` contains them all.
    separator, decimal, encoding, skip_lines, sheet
        The file format options. By default the header is the first line that names y and the groups, the separator
        is the one between those names, and the decimal mark is inferred from the numbers.
    need_y, need_groups
        False for data to predict: y is then not read, and groups are read only if present.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"--decimal must be '.' or ',', not {decimal!r}.")
    if separator is not None and not (len(separator) == 1 and separator.isascii() and separator not in '"\r\n'):
        raise ValueError(f"--separator must be one ASCII character other than a quote, not {separator!r}.")
    if skip_lines < 0 or not split:
        raise ValueError("--skip-lines must be non-negative, and --split must be non-empty.")
    roles = ColumnRoles(
        y=y,
        groups=groups,
        x=_to_name_list(x),
        z=_to_name_list(z),
        covariates=_to_name_list(covariates),
        categorical=_to_name_list(categorical),
        ignore=_to_name_list(ignore),
        axes=_to_name_list(axes),
        value=value,
        row=_to_name_list(row),
        split=split,
        clusters=_to_name_list(clusters),
        time=time,
        offset=offset,
        trials=trials,
        weights=weights,
    )
    if isinstance(source := to_numpy_or_pandas(source), pd.DataFrame):
        return _warn_about_labels(build_dataset(reading.read_frame(source), roles, need_y, need_groups, decimal))
    path = Path(source)
    suffix, required_names = path.suffix.lower(), roles.get_required_header_names(need_y, need_groups)
    # Raise OSError for a missing or locked file here, so that the readers only need to report corrupt content.
    path.open("rb").close()
    try:
        if suffix in ARCHIVE_READERS:
            return _warn_about_labels(ARCHIVE_READERS[suffix](path, roles, need_y, need_groups))
        if suffix == ".xlsx":
            table = reading.read_workbook(path, sheet, skip_lines, required_names)
        elif suffix == ".parquet":
            # Validate the column names before decompressing the data.
            resolve_roles(reading.read_parquet(path, header_only=True), roles, need_y, need_groups)
            table = reading.read_parquet(path)
        elif suffix in TABLE_SUFFIXES:
            table = reading.read_text(path, separator, encoding, skip_lines, required_names)
        else:
            raise ValueError(f"Its name must end in one of {', '.join([*TABLE_SUFFIXES, *ARCHIVE_READERS])}.")
        return _warn_about_labels(build_dataset(table, roles, need_y, need_groups, decimal))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _to_name_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _warn_about_labels(data: Dataset) -> Dataset:
    """Warn about groups, levels or categories that may be typos, with the same messages as `fit`; return `data`."""
    notices = [] if data.groups is None else describe_near_duplicates("groups", pd.unique(data.groups))
    for name, labels in {} if data.clusters is None else data.clusters.items():
        notices += describe_near_duplicates(name, labels.unique())
    for name, labels in {} if data.covariates is None else data.covariates.select_dtypes("category").items():
        notices += describe_near_duplicates(name, labels.cat.categories)
        notices += describe_missing_markers(name, labels.cat.categories)
    for notice in notices:
        warnings.warn(notice, stacklevel=3)
    return data
