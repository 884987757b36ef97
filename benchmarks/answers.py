"""Whether the intervals cover, and whether the tests and checks find what is there and nothing else.

python -m benchmarks.answers [STUDY ...] [--estimator map] [--seeds 100] [--first-seed 0] [--jobs 2]
"""

import argparse
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd

from bayes_mmtr import group_means, simulate
from benchmarks import cases
from benchmarks.common import make_estimator, replicate

SHORT = {"chains": 2, "draws": 400, "max_draws": 400}
# For each violation: the check that should catch it, the settings that leave it unmodelled, and those that model it.
VIOLATIONS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "heavy tails": ("tails", {"family": "normal"}, {"family": "student"}),
    "outliers": ("tails", {"family": "normal"}, {"family": "student"}),
    "noisy groups": ("uneven noise", {"family": "normal", "group_noise": False}, {"group_noise": True}),
    "overdispersed": ("overdispersion", {"family": "poisson"}, {"family": "negative-binomial"}),
    "serial": ("serial correlation", {"serial": False}, {"serial": True}),
    "shared matrices": ("shared shocks", {"shared_matrix": False}, {"shared_matrix": True}),
    "shocks": ("shared shocks", {}, {}),
    "curved": ("curvature", {}, {}),
    "confounded": ("within and between", {}, {}),
}


def draw(kind: str, seed: int) -> tuple[Any, dict[str, Any]]:
    """Return one of `cases`, or `clean` with one more change, and the arguments of `fit` that would model it."""
    data, correction = cases.study(kind if kind in cases.KINDS else "clean", seed), dict[str, Any]()
    rng, visit, signal = np.random.default_rng([seed, 1]), np.arange(len(data.y)) % 8, np.tensordot(data.X, data.B)
    if kind == "nothing":
        data.y, data.B = data.y - signal, 0 * data.B
    elif kind == "correlated rows":
        data.X, data.B = 0.99**0.5 * rng.normal(size=(len(visit), 3, 1)) + 0.1 * data.X, 1.0 * (data.B == 1)
        data.y = data.y - signal + np.tensordot(data.X, data.B)
    elif kind == "overdispersed":
        data.y = rng.poisson(
            np.exp(1.5 + signal / 2 + rng.normal(size=30)[data.groups] / 2) * rng.gamma(2, 0.5, len(visit))
        )
    elif kind == "shocks":
        data.y, correction = data.y + 0.7 * rng.normal(size=8)[visit], {"clusters": {"visit": visit}}
    elif kind == "curved":
        data.y, correction = data.y + 0.4 * data.X[:, 0, 0] ** 2, {"covariates": data.X[:, 0, 0] ** 2}
    elif kind == "confounded":
        correction = {"covariates": group_means(data.X, data.groups, ["1, 1"])}
    return data, correction


def _is_covered(table: Any, truth: Any) -> Any:
    return (table["lower"] <= truth) & (truth <= table["upper"])


def _measure_intervals(build_estimator: Any, kind: str, seed: int) -> dict[str, Any]:
    data = draw(kind, seed)[0]
    fit = build_estimator().fit(data.X, data.y, data.groups)
    entries, true = fit.coef_table().query("kind == 'entry'"), data.B.ravel()
    whole, rows, columns = map(fit.region_table, (None, 0, 1))
    metrics = {
        "rows covered": _is_covered(rows, data.B.sum(axis=1)).mean(),
        "whole covered": _is_covered(whole, data.B.sum()).mean(),
        "false entry": entries["matters"][true == 0].any(),
        "a check fails": not fit.checks()["holds"].all(),
    }
    if not true.any():
        return metrics | {"false region": any(table["matters"].any() for table in (whole, rows, columns))}
    if kind == "correlated rows":
        metrics["false region"] = rows["matters"].iloc[1:].any()
    return metrics | {
        "entries covered": _is_covered(entries, true)[true != 0].mean(),
        "first row found": rows["matters"].iloc[0],
    }


def _measure_treatment_coverage(build_estimator: Any, kind: int, seed: int) -> dict[str, Any]:
    with patch.dict(cases.SIZES, {"few groups": (kind, 60)}):
        data = cases.study("few groups", seed)
    fit = build_estimator().fit(data.X, data.y, data.groups, covariates=pd.DataFrame({"arm": data.arm}))
    return {"arm covered": _is_covered(fit.coef_table().loc["arm"], 0)}


def _measure_group_coverage(build_estimator: Any, kind: str, seed: int) -> dict[str, Any]:
    data = simulate(random_state=seed)
    fit = build_estimator().fit(data.X, data.y, data.groups)
    by_group, entries = (table.query("kind == 'entry'") for table in (fit.group_table(), fit.coef_table()))
    return {
        "groups covered": _is_covered(by_group, (data.truth.coef + data.truth.random_effects).ravel()).mean(),
        "entries covered": _is_covered(entries, data.truth.coef.ravel()).mean(),
        "a check fails": not fit.checks()["holds"].all(),
    }


def _measure_checks(build_estimator: Any, kind: str, seed: int) -> dict[str, Any]:
    (check, misspecified, corrected), (data, correction) = VIOLATIONS[kind], draw(kind, seed)
    before = build_estimator(**misspecified).fit(data.X, data.y, data.groups).checks()
    after = build_estimator(**corrected).fit(data.X, data.y, data.groups, **correction).checks()
    return {"caught": not before.loc[check, "holds"], "holds once corrected": after.loc[check, "holds"]}


STUDIES = {
    "intervals": (
        _measure_intervals,
        ("clean", "nothing", "correlated entries", "correlated rows", "between subjects", "shared matrices"),
    ),
    "families": (_measure_intervals, ("heavy tails", "binary", "counts")),
    "arm": (_measure_treatment_coverage, (4, 6, 10)),
    "groups": (_measure_group_coverage, ("case 1",)),
    "checks": (_measure_checks, tuple(VIOLATIONS)),
}


def _make_estimator(estimator: str, seed: int, **settings: Any) -> Any:
    return make_estimator(estimator, seed, **SHORT).set_params(**settings)


def measure_study(study: str, estimator: str, kind: Any, seed: int) -> dict[str, Any]:
    metrics = STUDIES[study][0](partial(_make_estimator, estimator, seed), kind, seed)
    return {name: float(value) for name, value in metrics.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"any of {', '.join(STUDIES)}; by default all")
    parser.add_argument("--kinds", nargs="+", help="only these of a study's data sets")
    parser.add_argument("--estimator", choices=("map", "laplace", "spike-slab"), default="map")
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    for study in options.studies or STUDIES:
        tasks = [
            {"study": study, "estimator": options.estimator, "kind": kind, "seed": options.first_seed + k}
            for kind in STUDIES[study][1]
            if not options.kinds or str(kind) in options.kinds
            for k in range(options.seeds)
        ]
        if tasks:
            table = replicate("answers", measure_study, tasks, options.jobs).drop(columns="seed")
            fractions = table.groupby("kind", sort=False).mean(numeric_only=True).round(3)
            print(f"\n{study}\n{fractions.to_string(na_rep='')}", flush=True)


if __name__ == "__main__":
    main()
