"""Held-out error on real data, beside simple baselines.

    python -m benchmarks.real_data SHARED [DATA ...] [--methods METHOD ...] [--no-selection] [--short] [--jobs 2]

SHARED is a directory with `data/NAME.npz` for each data set but flights. The plots of B go to runs/.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import mean_squared_error, r2_score
from sklearn.preprocessing import StandardScaler

from bayes_mmtr import datasets, plots
from benchmarks.baselines import BASELINES
from benchmarks.common import RUNS, make_estimator, replicate

DATA = ("flights", "air", "faces", "lighting", "dti", "reaction")
METHODS = (*BASELINES, "map", "laplace")
SHORT_CHAIN = {"chains": 1, "warmup": 60, "draws": 100, "max_draws": 100}  # where a draw is slow


def load_data_set(shared: Path, name: str) -> tuple[np.ndarray, ...]:
    """Return X, y, group numbers, the mask of test rows, and covariates (N, K), of which there may be none."""
    data = vars(datasets.flights()) if name == "flights" else np.load(shared / "data" / f"{name}.npz")
    X, y, groups, test = (np.asarray(data[key]) for key in ("X", "y", "groups", "test"))
    covariates = (
        np.asarray(data["covariates"], dtype=float).reshape(len(y), -1)
        if "covariates" in data
        else np.zeros((len(y), 0))
    )
    return X.astype(float), y.astype(float), pd.factorize(groups)[0], test, covariates


def measure_fit(shared: Path, data: str, method: str, auto_select: bool, short: bool) -> dict[str, Any]:
    (X, y, groups, test, covariates), metrics = load_data_set(shared, data), {}
    start = time.perf_counter()
    if method in BASELINES:
        flat = np.hstack([X.reshape(len(X), -1), covariates])
        predicted = BASELINES[method](StandardScaler().fit(flat[~test]).transform(flat), y, groups, ~test)[test]
        metrics["seconds"] = time.perf_counter() - start
    else:
        fit = make_estimator(method, 0, auto_select, **(SHORT_CHAIN if short else {}))
        train, held_out = (
            {"X": X[rows], "groups": groups[rows], "covariates": covariates[rows] if covariates.size else None}
            for rows in (~test, test)
        )
        predicted = fit.fit(y=y[~test], **train).predict(**held_out)
        metrics["seconds"] = time.perf_counter() - start
        lower, upper = fit.predict_interval(**held_out).T
        metrics |= {"covered": np.mean((lower <= y[test]) & (y[test] <= upper))}
        metrics |= {
            "ranks": fit.ranks_,
            "tau2": fit.tau2_,
            "added": " + ".join(fit.result_.findings.selected),
            "converged": fit.converged_,
        }
        plots.coefficients(fit).savefig(RUNS / f"{data}-{method}.png", dpi=90)
    return {"error": mean_squared_error(y[test], predicted), "r2": r2_score(y[test], predicted), **metrics}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("data", nargs="*", metavar="DATA", help=f"any of {', '.join(DATA)}; by default all")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--no-selection", action="store_true", help="normal noise and independent groups only")
    parser.add_argument("--short", action="store_true", help="one short chain for each posterior")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    tasks = [
        {"data": data, "method": method, "auto_select": not options.no_selection, "short": options.short}
        for data in options.data or DATA
        for method in options.methods
    ]
    table = replicate("real-data", partial(measure_fit, options.shared), tasks, options.jobs)
    best = table[table["method"].isin(BASELINES)].groupby("data")["error"].min()
    table["over_best_baseline"] = table["error"] / table["data"].map(best)
    print(table.set_index(["data", "method"]).sort_index().round(4).to_string())


if __name__ == "__main__":
    main()
