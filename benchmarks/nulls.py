"""False findings at default settings, on studies whose rows depend on each other in ways that the plain model lacks.

    python -m benchmarks.nulls [KIND ...] [--estimator map] [--slope-sd 0] [--seeds 60] [--first-seed 0] [--jobs 2]

The kinds are those of `benchmarks.dependence_cases` and `benchmarks.further_cases`. --slope-sd adds real slopes.
"""

import argparse
import time
from typing import Any

import pandas as pd

from bayes_mmtr.report.summary import describe_evidence_for_slopes
from benchmarks.common import make_estimator, replicate
from benchmarks.dependence_cases import COVARIATE_KINDS, NULL_MEAN_KINDS, NULL_SLOPE_KINDS, simulate_study
from benchmarks.further_cases import FURTHER_KINDS, simulate_further_study

SHORT = {"chains": 2, "draws": 400, "max_draws": 400}


def measure_fit(estimator: str, kind: str, slope_sd: float, seed: int) -> dict[str, Any]:
    study = simulate_further_study(kind, seed) if kind in FURTHER_KINDS else simulate_study(kind, seed, slope_sd)
    start = time.process_time()
    fit = make_estimator(estimator, seed, **SHORT).fit(study.X, study.y, study.groups, **study.fit_arguments)
    covariates, result = fit.coef_table().query("kind == 'covariate'"), fit.result_
    return {
        "X matters": fit.region_table()["matters"].item(),
        "covariate covered": (covariates["lower"] * covariates["upper"] < 0).mean(),
        "slopes": result.has_slopes,
        "slopes, no caveat": result.has_slopes and "curvature" not in describe_evidence_for_slopes(result),
        "converged": fit.converged_,
        "seconds": time.process_time() - start,
        "selected": " + ".join(result.findings.selected),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "kinds", nargs="*", metavar="KIND", default=[*NULL_MEAN_KINDS, *COVARIATE_KINDS, *NULL_SLOPE_KINDS]
    )
    parser.add_argument("--estimator", choices=("map", "laplace"), default="map")
    parser.add_argument("--slope-sd", type=float, default=0.0)
    parser.add_argument("--seeds", type=int, default=60)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    tasks = [
        {"estimator": options.estimator, "kind": kind, "slope_sd": options.slope_sd, "seed": options.first_seed + k}
        for kind in options.kinds
        for k in range(options.seeds)
    ]
    table = replicate("nulls", measure_fit, tasks, options.jobs).drop(columns=["estimator", "slope_sd", "seed"])
    cells = table.groupby("kind", sort=False)
    selected = cells["selected"].agg(lambda names: str(names.value_counts().head(3).to_dict()))
    with pd.option_context("display.max_colwidth", None):
        print(cells.mean(numeric_only=True).round(2).assign(selected=selected).to_string(na_rep=""))


if __name__ == "__main__":
    main()
