"""Whether intervals cover and findings are real, in small studies whose design makes that hard.

python -m benchmarks.coverage [STUDY ...] [--estimator map] [--seeds 200] [--first-seed 0] [--jobs 2]
"""

import argparse
from functools import partial
from typing import Any

import numpy as np

from bayes_mmtr import simulate
from bayes_mmtr.report.summary import LIKELY
from benchmarks import cases
from benchmarks.common import make_estimator, replicate

SHORT = {"chains": 2, "draws": 400, "max_draws": 400}
NEW_ROWS = 10  # for each group


def measure_treatment_coverage(n: int, fit: Any, seed: int) -> dict[str, float]:
    """A treatment with no effect, which whole groups get."""
    data = cases.study("few groups", seed, size=(n, 60))
    row = fit.fit(data.X, data.y, data.groups, covariates=data.arm).coef_table().query("kind == 'covariate'").iloc[0]
    return {"covered": row["lower"] < 0 < row["upper"]}


def measure_entry_coverage(kind: str, fit: Any, seed: int) -> dict[str, float]:
    data = cases.study(kind, seed)
    table, B = fit.fit(data.X, data.y, data.groups).coef_table().query("kind == 'entry'"), data.B.ravel()
    metrics = {"false entry": table["matters"][B == 0].any()}
    return metrics | ({"covered": ((table["lower"] < B) & (table["upper"] > B))[B != 0].mean()} if B.any() else {})


def measure_two_row_groups(design: dict[str, Any], fit: Any, seed: int) -> dict[str, float]:
    """More rows of the known groups."""
    data = simulate(m=2 + NEW_ROWS, random_state=seed, **design)
    is_training = np.arange(len(data.y)) % (2 + NEW_ROWS) < 2
    fit.fit(data.X[is_training], data.y[is_training], data.groups[is_training])
    (lower, upper), y = fit.predict_interval(data.X[~is_training], data.groups[~is_training]).T, data.y[~is_training]
    return {"covered": np.mean((lower <= y) & (y <= upper)), "claims slopes": fit.result_.slope_probability >= LIKELY}


def measure_rescaled_entry(scale: float, fit: Any, seed: int) -> dict[str, float]:
    """Real slopes, with one entry in other units."""
    data = cases.study("clean", seed, slopes=True)
    before = fit.fit(data.X, data.y, data.groups).result_.has_slopes
    data.X[:, 2, 2] *= scale
    after = fit.fit(data.X, data.y, data.groups).result_
    return {"claims slopes": after.slope_probability >= LIKELY, "lost slopes": before and not after.has_slopes}


SMALL = {"n": 20, "shape": (3, 4), "intercept_variance": 1.0, "tau2": 1.0}
STUDIES = {
    **{f"arm, {n} groups": partial(measure_treatment_coverage, n) for n in (4, 6, 10)},
    **{
        kind: partial(measure_entry_coverage, kind)
        for kind in ("clean", "correlated entries", "between subjects", "shared matrices")
    },
    "two rows, case 1": partial(measure_two_row_groups, {"n": 27}),
    "two rows, case 1, no slopes": partial(measure_two_row_groups, {"n": 27, "ranks": 0}),
    "two rows, 3x4": partial(measure_two_row_groups, SMALL | {"ranks": 1}),
    "two rows, 3x4, no slopes": partial(measure_two_row_groups, SMALL | {"ranks": 0}),
    **{f"one entry times {scale:g}": partial(measure_rescaled_entry, scale) for scale in (1e6, 1e-6)},
}


def measure_study(study: str, estimator: str, seed: int) -> dict[str, Any]:
    return STUDIES[study](make_estimator(estimator, seed, **SHORT), seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "studies", nargs="*", metavar="STUDY", help="how their names begin, such as arm; by default all"
    )
    parser.add_argument("--estimator", choices=("map", "laplace", "spike-slab"), default="map")
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    tasks = [
        {"study": study, "estimator": options.estimator, "seed": options.first_seed + k}
        for study in STUDIES
        if study.startswith(tuple(options.studies) or "")
        for k in range(options.seeds)
    ]
    table = (
        replicate("coverage", measure_study, tasks, options.jobs).drop(columns=["estimator", "seed"]).set_index("study")
    )
    print(table.astype(float).groupby("study", sort=False).mean().round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
