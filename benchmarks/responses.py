"""What the estimators make of tied and skewed responses, at default settings.

    python -m benchmarks.responses [KIND ...] [--estimator map] [--seeds 40] [--first-seed 0] [--jobs 2]

The kinds are those of `benchmarks.dependence_cases`.
"""

import argparse
from typing import Any

from benchmarks.common import make_estimator, replicate
from benchmarks.dependence_cases import SKEWED_KINDS, TIED_KINDS, simulate_study


def measure_fit(estimator: str, kind: str, seed: int) -> dict[str, Any]:
    study = simulate_study(kind, seed)
    fit = make_estimator(estimator, seed).fit(study.X, study.y, study.groups, **study.fit_arguments)
    entries, first = fit.coef_table().query("kind == 'entry'"), fit.contrast({0: 0, 1: 0})
    return {
        "X matters": fit.region_table()["matters"].item(),
        "real entries matter": entries["matters"][study.B.ravel() != 0].mean(),
        "B[0, 0]": first["estimate"],
        "covered": first["lower"] < study.B[0, 0] < first["upper"],
        "found slopes": fit.result_.has_slopes,
        "converged": fit.converged_,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="KIND", default=[*TIED_KINDS, *SKEWED_KINDS])
    parser.add_argument("--estimator", choices=("map", "laplace"), default="map")
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    tasks = [{"estimator": options.estimator, "kind": kind, "seed": seed} for kind in options.kinds for seed in seeds]
    table = replicate("responses", measure_fit, tasks, options.jobs).drop(columns=["estimator", "seed"])
    print(table.groupby("kind").mean().round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
