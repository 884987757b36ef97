"""Implement the subcommands. `main` dispatches the subcommand NAME to `run_NAME`."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_mmtr.cli import predictions
from bayes_mmtr.cli.arguments import TABLE_NAMES
from bayes_mmtr.cli.inputs import build_source_record, get_read_options, print_data_description, read_with_fit_layout
from bayes_mmtr.cli.paths import keep_backup, validate_output_path
from bayes_mmtr.cli.random_slopes import parse_random_slopes
from bayes_mmtr.cli.result_tables import build_result_table
from bayes_mmtr.data import files
from bayes_mmtr.data.tables import TABLE_SUFFIXES
from bayes_mmtr.data.tables.writing import write_table, write_text
from bayes_mmtr.estimators.bayesian import BayesianMMTR
from bayes_mmtr.estimators.loading import load
from bayes_mmtr.estimators.penalized import MMTR

DEFAULT_FIT_PATH = Path("fit.nc")
_FIT_OPTIONS = {"command", "data", "out", "include_data", "method", "quiet", "random_slopes"}
_FIXED_PAPER_OPTIONS = {"intercept", "random_intercept", "standardize"}


def run_fit(args: Namespace) -> None:
    path = args.out or DEFAULT_FIT_PATH
    validate_output_path(path, [".nc"], args.data)
    model = _build_estimator(args)
    data = files.read(args.data, **get_read_options(args))
    print_data_description(args.data, data)
    if "random_slopes" in args:
        model.set_params(random_slopes=parse_random_slopes(args.random_slopes, data.roles))
    model.fit(data.X, data.y, data.groups, **data.keywords)
    model.source_ = build_source_record(args.data, data)
    try:
        print(model.summary(), flush=True)
    finally:  # a closed pipe must not lose the fit
        with nullcontext() if args.out else keep_backup(path):
            model.save(path, include_data=args.include_data)
        print(f"Saved {path}", file=sys.stderr)


def _build_estimator(args: Namespace) -> Any:
    constructor: Callable[..., Any] = BayesianMMTR if args.method == "bayes" else MMTR
    if args.method == "paper":
        constructor = MMTR.paper
    options = {
        name: value[0] if isinstance(value, list) and len(value) == 1 else value
        for name, value in vars(args).items()
        if name not in _FIT_OPTIONS and name not in get_read_options(args)
    }
    supported = constructor().get_params().keys() - (_FIXED_PAPER_OPTIONS if args.method == "paper" else set())
    if unsupported := sorted(options.keys() - supported):
        raise ValueError(f"--{unsupported[0].replace('_', '-')} does not apply to --method {args.method}.")
    return constructor(**options, progress=False if args.quiet else None)


def run_predict(args: Namespace) -> None:
    if args.out:
        validate_output_path(args.out, TABLE_SUFFIXES, args.fit, args.data, args.history)
    model = load(args.fit)
    data = read_with_fit_layout(args.data, model, args, need_y=False)
    history = read_with_fit_layout(args.history, model, args, need_y=True) if args.history else None
    _write_output(
        predictions.build_prediction_table(model, data, history, args.level, args.of, args.population), args.out
    )


def _write_output(table: pd.DataFrame, path: Path | None) -> None:
    if path:
        write_table(table, path)
        print(f"Wrote {path}", file=sys.stderr)
    else:
        write_text(table, sys.stdout)


def run_tables(args: Namespace) -> None:
    for option, table in (("by", "regions"), ("sum", "contrast")):
        if getattr(args, option) and args.table not in (None, table):
            raise ValueError(f"--{option} applies only to --table {table}.")
    paths = {args.table: args.out}
    if not args.table:
        base_path = args.out or args.fit.with_suffix(".csv")
        validate_output_path(base_path, TABLE_SUFFIXES)
        paths = {
            name: base_path.with_stem(f"{base_path.stem}-{name}")
            for name in TABLE_NAMES
            if name != "contrast" or args.sum
        }
    for path in filter(None, paths.values()):
        validate_output_path(path, TABLE_SUFFIXES, args.fit)
    model = load(args.fit)
    if not args.table and model.result_.checks is None and model.result_.stored_rows is None:
        warnings.warn(
            "The checks table is omitted: this file predates the checks and has no training data.", stacklevel=1
        )
        del paths["checks"]
    tables_by_name = {name: build_result_table(model, name, args.by, args.sum, args.level) for name in paths}
    for name, table in tables_by_name.items():
        _write_output(table, paths[name])


def run_report(args: Namespace) -> None:
    output_path = args.out or args.fit.with_suffix(".html")
    validate_output_path(output_path, [".html", ".htm"], args.fit)
    model = load(args.fit)
    from bayes_mmtr.report import write_report

    write_report(model, output_path)
    print(f"Wrote {output_path}", file=sys.stderr)


def run_demo(args: Namespace) -> None:
    if args.out.exists() and not args.out.is_dir():
        raise ValueError(f"Cannot write into {args.out}: it is not a directory.")
    args.out.mkdir(parents=True, exist_ok=True)
    from bayes_mmtr.cli.demo import run_flights_demo

    run_flights_demo(args.out, progress=False if args.quiet else None)
