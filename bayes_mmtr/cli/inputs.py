"""Read a command's input data, and record the column options in the fit for later commands."""

import inspect
import re
import sys
import warnings
from argparse import Namespace
from dataclasses import asdict, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from bayes_mmtr.cli.label_matching import relabel_dataset
from bayes_mmtr.data import files
from bayes_mmtr.data.dataset import NUMERIC_ROLE_KEYWORDS
from bayes_mmtr.model.terms import TimeEffect
from bayes_mmtr.results.result import Result


def get_read_options(args: Namespace) -> dict[str, Any]:
    keywords = inspect.signature(files.read).parameters
    return {name: value for name, value in vars(args).items() if name in keywords}


def print_data_description(path: Path, data: files.Dataset) -> None:
    print(f"Read {path}: {data.describe()}", file=sys.stderr)


def build_source_record(path: Path, data: files.Dataset) -> dict[str, Any]:
    return {"kind": _get_file_kind(path), "layout": asdict(data.roles)}


def read_with_fit_layout(path: Path, model: Any, args: Namespace, need_y: bool) -> files.Dataset:
    """Read `path` with the column options stored in `model`, overridden by those in `args`."""
    explicit_options = get_read_options(args)
    # A layout recorded for an array file does not apply to a table, and vice versa.
    same_kind = model.source_.get("kind") == _get_file_kind(path)
    layout = dict(model.source_["layout"]) if same_kind else _infer_read_options(model)
    if "x" in explicit_options:
        layout.pop("value", None)
    if "value" in explicit_options:
        layout.pop("x", None)
    if need_y and not (layout | explicit_options).get("value"):
        # The row identifiers of a history file are unused.
        layout.pop("row", None)
    if args.population or not _uses_time(model.result_):
        layout.pop("time", None)
    data = files.read(path, **(layout | explicit_options), need_y=need_y, need_groups=not args.population)
    _validate_explicit_columns(path, explicit_options, data)
    if args.population:
        data = replace(data, clusters=None, time=None)
    elif "time" in explicit_options and not _uses_time(model.result_):
        warnings.warn("--time is ignored: no term of the fit was estimated from a time column.", stacklevel=1)
        data = replace(data, time=None)
    print_data_description(path, data)
    return relabel_dataset(data, model.result_.predictor)


def _uses_time(result: Result) -> bool:
    """Return whether the fit was given `time`, and has a term that depends on it."""
    return "time" in result.schema.needs and bool(result.model.serial_process or result.model.find_term(TimeEffect))


def _validate_explicit_columns(path: Path, explicit_options: dict[str, Any], data: files.Dataset) -> None:
    """Raise ValueError if a column named by an explicit option is missing.

    Columns stored in the fit may be optional.
    """
    requested = [("clusters", name) for name in explicit_options.get("clusters", ())]
    for role, name in requested + [
        (role, explicit_options[role]) for role in NUMERIC_ROLE_KEYWORDS if role in explicit_options
    ]:
        if not any(
            name == column or fnmatch(column.casefold(), name.casefold()) for column in data.roles.get_keyword_columns()
        ):
            raise ValueError(f"{path}: There is no column {name!r} for --{role}.")


def _infer_read_options(model: Any) -> dict[str, Any]:
    """Return the `read` options for the fit's clusters, named covariates and other keyword arguments.

    Covariates passed as one unnamed matrix are omitted. A fit made in Python stores no column names for its keyword
    arguments, so each defaults to the name of its role, such as `offset`.
    """
    schema, layout = model.schema_, model.source_.get("layout", {})
    named_terms = [term for term in schema.covariates if not re.fullmatch(r"covariates?\d+", term.name)]
    options = {
        "covariates": [term.name for term in named_terms],
        "categorical": [term.name for term in named_terms if term.levels],
    }
    keywords = {role: role for role in schema.needs} | {
        role: layout[role] for role in NUMERIC_ROLE_KEYWORDS if layout.get(role)
    }
    return options | keywords | {"clusters": schema.factors}


def _get_file_kind(path: Path) -> str:
    return "arrays" if path.suffix.lower() in files.ARCHIVE_READERS else "table"
