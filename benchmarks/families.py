"""Held-out scores of both default estimators on a real binary response and on real counts.

    python -m benchmarks.families SHARED [DATA ...] [--estimators map laplace] [--jobs 2]

SHARED is a directory with `data/p300.npz` and `data/dengue.npz`.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import make_estimator, replicate

DATA = ("p300", "dengue", "dengue-by-month")  # the last has a cluster for each year and month


def measure_fit(shared: Path, data: str, estimator: str) -> dict[str, Any]:
    stored = dict(np.load(shared / "data" / f"{data.partition('-')[0]}.npz"))

    def select_rows(mask: np.ndarray) -> dict[str, Any]:
        arguments = {name: stored[name][mask] for name in ("X", "y", "groups", "offset") if name in stored}
        if data == "dengue-by-month":
            arguments["clusters"] = {"month": (100 * stored["year"] + stored["month"])[mask]}
        return arguments

    start, fit = time.perf_counter(), make_estimator(estimator, 0).fit(**select_rows(~stored["test"]))
    metrics = {"seconds": time.perf_counter() - start, "family": fit.family_, "converged": fit.converged_}
    metrics |= {"ranks": fit.ranks_, "-log density": -fit.log_predictive(**select_rows(stored["test"])).mean()}
    return metrics | ({} if estimator == "map" else {"draws": fit.idata_["posterior"].sizes["draw"]} | fit.diagnostics_)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("data", nargs="*", metavar="DATA", help=f"any of {', '.join(DATA)}; by default all")
    parser.add_argument("--estimators", nargs="+", choices=("map", "laplace"), default=("map", "laplace"))
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    tasks = [{"data": data, "estimator": name} for data in options.data or DATA for name in options.estimators]
    print(
        replicate("families", partial(measure_fit, options.shared), tasks, options.jobs).round(4).to_string(na_rep="")
    )


if __name__ == "__main__":
    main()
