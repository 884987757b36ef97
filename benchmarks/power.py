"""What the protections against false findings cost on clean data, and whether forecasts and intervals cover.

    python -m benchmarks.power [STUDY ...] [--seeds 60] [--first-seed 0] [--jobs 2]

The studies are "weak", "weak-time", "trials", "forecast" and "shifted-weather". The last takes minutes for each fit.
"""

import argparse
from functools import partial
from typing import Any

import numpy as np
from scipy import stats

from bayes_mmtr import MMTR, datasets
from benchmarks.common import replicate
from benchmarks.dependence_cases import shift_weather, simulate_study

GROUP_COUNT, GROUP_SIZE = 30, 16
SHIFTS = (35, 68, 101, 134, 167, 199, 232, 265, 297, 330)  # days


def measure_weak_effect(seed: int, has_time: bool) -> dict[str, Any]:
    """Compare with the exact F test, which has an intercept for each group."""
    rng, (groups, visit) = np.random.default_rng(seed), np.divmod(np.arange(GROUP_COUNT * GROUP_SIZE), GROUP_SIZE)
    X, w = rng.normal(size=(len(groups), 3, 4)), rng.normal(size=len(groups))
    y = 0.06 * X.sum(axis=(1, 2)) + rng.normal(size=GROUP_COUNT)[groups] + rng.normal(size=len(groups))
    arguments = {"time": visit, "covariates": w[:, None]} if has_time else {}
    fit, null = MMTR().fit(X, y, groups, **arguments), np.column_stack([np.eye(GROUP_COUNT)[groups], *[w] * has_time])
    designs = null, np.hstack([null, X.reshape(len(y), -1)])
    (restricted,), (full,) = (np.linalg.lstsq(design, y)[1] for design in designs)
    freedom = len(y) - designs[1].shape[1]
    return {
        "X matters": fit.region_table()["matters"].item(),
        "F test": stats.f.sf((restricted / full - 1) * freedom / 12, 12, freedom) < 0.05,
        "term added": bool(fit.result_.findings.selected),
    }


def measure_last_visit(seed: int, kind: str) -> dict[str, Any]:
    """Return the coverage of 95% intervals for each group's last row, given the earlier ones."""
    study, visit = simulate_study(kind, seed), np.arange(GROUP_COUNT * GROUP_SIZE) % GROUP_SIZE
    rows = {"X": study.X, "groups": study.groups} | (study.fit_arguments or {"time": visit})
    training, test = ({name: values[mask] for name, values in rows.items()} for mask in (visit < 15, visit == 15))
    lower, upper = MMTR().fit(y=study.y[visit < 15], **training).predict_interval(**test).T
    return {"covered": np.mean((lower <= study.y[visit == 15]) & (study.y[visit == 15] <= upper))}


def measure_shifted_weather(seed: int) -> dict[str, Any]:
    X, y, groups, date = shift_weather(datasets.flights(), SHIFTS[seed % len(SHIFTS)])
    return {"X matters": MMTR().fit(X, y, groups, clusters={"date": date}).region_table()["matters"].item()}


STUDIES: dict[str, Any] = {
    "weak": partial(measure_weak_effect, has_time=False),
    "weak-time": partial(measure_weak_effect, has_time=True),
    "trials": partial(measure_last_visit, kind="overdispersed trials"),
    "forecast": partial(measure_last_visit, kind="serial counts"),
    "shifted-weather": measure_shifted_weather,
}


def measure_study(study: str, seed: int) -> dict[str, Any]:
    return STUDIES[study](seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="*", metavar="STUDY", choices=STUDIES)
    parser.add_argument("--seeds", type=int, default=60)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    tasks = [
        {"study": study, "seed": options.first_seed + k}
        for study in options.studies or STUDIES
        for k in range(len(SHIFTS) if study == "shifted-weather" else options.seeds)
    ]
    table = replicate("power", measure_study, tasks, options.jobs).drop(columns="seed").set_index("study")
    print(table.astype(float).groupby("study", sort=False).mean().round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
