"""False entries on flights whose weather is shuffled among the days, and prediction for known and new levels.

python -m benchmarks.dependence [declared] [undeclared] [posterior] [coverage] [--jobs 2]
"""

import argparse
from typing import Any

import numpy as np

from bayes_mmtr import datasets, simulate
from benchmarks.cases import shuffle_weather
from benchmarks.common import make_estimator, replicate

SHORT = {"chains": 2, "draws": 300, "max_draws": 300}
SHUFFLES = {"declared": ("map", True, 20), "undeclared": ("map", False, 20), "posterior": ("laplace", True, 5)}


def count_false_entries(estimator: str, declared: bool, seed: int) -> dict[str, Any]:
    X, y, groups, date = shuffle_weather(datasets.flights(), seed)
    fit = make_estimator(estimator, seed, **SHORT).fit(X, y, groups, clusters={"date": date} if declared else None)
    entries = fit.coef_table().query("kind == 'entry'")
    return {"entries": (entries["selected"] & (entries["lower"] * entries["upper"] > 0)).sum()}


def measure_coverage(estimator: str, seed: int) -> dict[str, float]:
    """Return the coverage of 95% intervals, with 30 of 60 groups and 30 of 60 items known."""
    design = {"shape": (3, 4), "ranks": (1, 2), "intercept_variance": 1.0, "clusters": {"item": (60, 2.0)}}
    data = simulate(60, 40, **design, random_state=seed)
    known_group, known_item = data.groups < 30, data.clusters["item"] < 30
    train = known_group & known_item & (np.cumsum(known_item.reshape(60, 40), axis=1).ravel() <= 8)

    def select_rows(mask: np.ndarray) -> dict[str, Any]:
        return {"X": data.X[mask], "groups": data.groups[mask], "clusters": {"item": data.clusters["item"][mask]}}

    fit = make_estimator(estimator, seed, **SHORT).fit(y=data.y[train], **select_rows(train))
    lower, upper = fit.predict_interval(**select_rows(~train)).T
    inside = (lower <= data.y[~train]) & (data.y[~train] <= upper)
    return {
        f"{group} group, {item} level": inside[(of_group & of_item)[~train]].mean()
        for group, of_group in (("known", known_group), ("new", ~known_group))
        for item, of_item in (("known", known_item), ("new", ~known_item))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help="by default all")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    for study in options.studies or (*SHUFFLES, "coverage"):
        if study == "coverage":
            tasks = [{"estimator": name, "seed": seed} for name in ("map", "laplace") for seed in range(20)]
            table = replicate("level-coverage", measure_coverage, tasks, options.jobs)
            print(table.drop(columns="seed").groupby("estimator").mean().round(3).to_string())
            continue
        estimator, declared, count = SHUFFLES[study]
        tasks = [{"estimator": estimator, "declared": declared, "seed": seed} for seed in range(count)]
        entries = replicate("shuffles", count_false_entries, tasks, options.jobs)["entries"]
        print(f"{study}: {entries.mean():.2f} entries matter on average, and none in {(entries == 0).sum()} of {count}")


if __name__ == "__main__":
    main()
