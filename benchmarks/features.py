"""The time of each term and family through each interface, cold and warm, small and at ten times the size.

    python -m benchmarks.features [FEATURE ...] [--method map] [--sizes 1 10] [--seed 0]

A small study has 40 groups of 10 rows, with 4×6 matrices and slopes of rank 1. A larger one has more groups and levels.
Cold runs have nothing compiled. The command line's times count Python's start, reading a CSV file and saving the fit.
A posterior has two chains of 100 draws after 100 of warm-up.
"Answers" are the summary, all the tables, and intervals for every row.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from bayes_mmtr import MMTR, BayesianMMTR, simulate
from bayes_mmtr.data.files import read
from benchmarks.common import measure_seconds, run_cold

SHAPE, SHORT = (4, 6), {"chains": 2, "warmup": 100, "draws": 100}


def build_designs(size: int) -> dict[str, dict[str, Any]]:
    return {
        "plain": {},
        "clusters": {"clusters": {"item": (20 * size, 1.0)}},
        "shared-matrices": {"shared_matrix": (50 * size, 1.0)},
        "serial": {"serial_correlation": 0.5},
        "student": {"family": "student", "df": 3.0},
        "group-noise": {"noise_spread": 0.7},
        "diffuse": {"diffuse_variance": 2.0},
        "binary": {"family": "binomial", "coef_size": 0.05},
        "counts": {"family": "negative-binomial", "coef_size": 0.03, "intercept": 1.5, "tau2": 0.05},
    }


def write_study(path: Path, feature: str, size: int, seed: int) -> None:
    data = simulate(40 * size, 10, shape=SHAPE, ranks=1, random_state=seed, **build_designs(size)[feature])
    table = pd.DataFrame(data.X.reshape(len(data.y), -1), columns=[f"a{i}_b{j}" for i, j in np.ndindex(SHAPE)])
    timed = {} if data.time is None else {"time": data.time}
    table.assign(y=data.y, group=data.groups, **(data.clusters or {}), **timed).to_csv(path, index=False)


def get_declared_columns(feature: str) -> dict[str, str]:
    """Return the columns that a user must name. The other features are selected automatically."""
    return {"clusters": {"clusters": "item"}, "serial": {"time": "time"}}.get(feature, {})


def time_in_python(path: Path, feature: str, method: str) -> None:
    """Print the times of a first fit, a second, and its answers, and the components that it selected."""
    data, fit = read(path, **get_declared_columns(feature)), MMTR() if method == "map" else BayesianMMTR(**SHORT)
    fitting = partial(fit.fit, data.X, data.y, data.groups, **data.keywords)

    def compute_answers() -> None:
        for answer in (fit.summary, fit.coef_table, fit.region_table, fit.group_table, fit.components, fit.checks):
            answer()
        fit.predict_interval(data.X, data.groups, **data.keywords)

    times = [measure_seconds(work, 1, warm=False) for work in (fitting, fitting, compute_answers)]
    print(*(f"{time:.1f}" for time in times), ", ".join(fit.result_.findings.selected), sep=" | ", end="")


def measure_feature(feature: str, method: str, size: int, seed: int) -> str:
    with TemporaryDirectory() as directory:
        write_study(path := Path(directory) / "study.csv", feature, size, seed)
        python = run_cold("-m", "benchmarks.features", feature, "--method", method, "--study", path)
        settings = get_declared_columns(feature) | (SHORT if method == "bayes" else {})
        options = [f"--{name}={value}" for name, value in settings.items()]
        command = ("-m", "bayes_mmtr", "fit", path, "--method", method, "-o", path.with_suffix(".nc"), *options)
        first, later = (measure_seconds(partial(run_cold, *command, cache=directory), 1, warm=False) for _ in range(2))
    return f"| {feature} | {400 * size:,} | {first:.1f} | {later:.1f} | {python} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=f"any of {', '.join(build_designs(1))}")
    parser.add_argument("--method", choices=("map", "bayes"), default="map")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--study", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.study:
        return time_in_python(options.study, options.features[0], options.method)
    print(
        "| Feature | Rows | Command line, cold | Later | Python, cold | Warm | Answers | Added |\n" + "|---" * 8 + "|"
    )
    for feature in options.features or build_designs(1):
        for size in options.sizes:
            print(measure_feature(feature, options.method, size, options.seed), flush=True)
    return None


if __name__ == "__main__":
    main()
