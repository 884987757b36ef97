"""What the estimators make of studies that each break one assumption, with and without real slopes.

    python -m benchmarks.robustness [KIND ...] [--estimator map] [--seeds 40] [--first-seed 0] [--jobs 2]

The kinds are those of `benchmarks.cases`, and "case 1" for the paper's design.
"""

import argparse
import time
from typing import Any

import numpy as np
import pandas as pd

from bayes_mmtr import MMTR, simulate
from benchmarks import cases
from benchmarks.common import make_estimator, replicate

KINDS = ("clean", "case 1", *cases.DEPENDENCE, *(kind for kind in cases.NOISE if kind != "outlying entry"))
SHORT = {"chains": 2, "draws": 400, "max_draws": 400}  # enough to tell whether slopes are likelier than not
NEW_ROWS = 20  # for each group


def _score_new_rows(fit: Any, kind: str, seed: int) -> dict[str, float]:
    """Return scores on more rows of the same groups. The study's own random numbers give back its intercepts."""
    data, rng = cases.study(kind, seed), np.random.default_rng(seed)
    intercepts = [rng.normal(size=size) for size in (data.X.shape, len(data.y), 30)][-1]
    groups = np.repeat(np.arange(5 if kind == "noisy groups" else 30), NEW_ROWS)
    X, noise = rng.normal(size=(len(groups), 3, 4)), rng.normal(size=len(groups))
    noise = 10**0.5 * noise if kind == "noisy groups" else np.exp(noise) - np.exp(0.5)
    y = np.tensordot(X, data.B) + intercepts[groups] + noise
    if kind == "noisy groups":
        lower, upper = fit.predict_interval(X, groups).T
        return {"covered": np.mean((lower <= y) & (y <= upper))}
    normal = MMTR(family="normal") if isinstance(fit, MMTR) else type(fit)(**fit.get_params() | {"family": "normal"})
    fits = {"error": fit, "normal error": normal.fit(data.X, data.y, data.groups)}
    return {name: np.mean((each.predict(X, groups) - y) ** 2) for name, each in fits.items()}


def measure_fit(estimator: str, kind: str, slopes: bool, seed: int) -> dict[str, Any]:
    data: Any = simulate(random_state=seed) if kind == "case 1" else cases.study(kind, seed, slopes)
    start, fit = time.perf_counter(), make_estimator(estimator, seed, **SHORT).fit(data.X, data.y, data.groups)
    metrics = {"seconds": time.perf_counter() - start, "found slopes": fit.result_.has_slopes}
    entries, true = fit.coef_table().query("kind == 'entry'"), np.ravel(data.truth.coef if kind == "case 1" else data.B)
    matters = entries["selected"] & (entries["lower"] * entries["upper"] > 0)
    metrics |= {"null entries": matters[true == 0].mean(), "added": " + ".join(fit.result_.findings.selected)}
    return metrics | (_score_new_rows(fit, kind, seed) if kind in ("noisy groups", "skewed") and not slopes else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"by default {', '.join(KINDS)}")
    parser.add_argument("--estimator", choices=("map", "laplace", "spike-slab"), default="map")
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    tasks = [
        {"estimator": options.estimator, "kind": kind, "slopes": slopes, "seed": options.first_seed + k}
        for kind in options.kinds or KINDS
        for slopes in {"clean": [False], "case 1": [True]}.get(kind, [False, True])
        for k in range(options.seeds)
    ]
    table = replicate("robustness", measure_fit, tasks, options.jobs).drop(columns=["estimator", "seed"])
    cells = table.groupby(["kind", "slopes"], sort=False)
    fractions = cells.mean(numeric_only=True).assign(seconds=cells["seconds"].median()).round(3)
    with pd.option_context("display.max_colwidth", None):
        print(
            fractions.assign(added=cells["added"].agg(lambda added: str(added.value_counts().to_dict()))).to_string(
                na_rep=""
            )
        )


if __name__ == "__main__":
    main()
