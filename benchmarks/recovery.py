"""How often the estimators find the truth, how well their intervals cover it, and whether hard cases converge.

python -m benchmarks.recovery [STUDY ...] [--jobs 2] [--first-seed 0]
"""

import argparse
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_mmtr import BayesianMMTR, simulate
from benchmarks.common import make_estimator, replicate

NEW_ROWS = 10  # per group, for the coverage of prediction intervals


class Study(NamedTuple):
    designs: list[dict[str, Any]]  # arguments of `simulate`
    estimators: tuple[str, ...]
    replications: int
    columns: list[str]


WITH_COVARIATES = {"intercept": 100.0, "n_covariates": 2, "intercept_variance": 1.0}
HARD = [{"n": 18, "m": 2}, {"n": 54, "m": 6}, {"n": 64, "m": 2, "case": 2}, {"n": 96, "m": 6, "case": 2}]
SHORT = {"chains": 2, "draws": 500}  # enough for accuracy; the convergence studies use the defaults
EDGE_CASES = [
    {"n": 81, "m": 6},
    {"n": 54, "m": 6, "correlation": 0.9},
    {"n": 6, "m": 20},
    {"n": 81, "m": 6, "ranks": 0},
]
MIXING = ["max_rhat", "min_ess", "min_rank_ess", "diverging", "draws", "converged"]
STUDIES = {
    "selection": Study(
        [{"n": 81, "m": 6}], ("map", "laplace"), 30, ["false_discoveries", "found", "rank", "rank_in_set", "B_covered"]
    ),
    "no-slopes": Study([{"n": 81, "m": 6, "ranks": 0}], ("map", "laplace"), 30, ["rank"]),
    "short-groups": Study([{"n": 27, "m": 2}], ("map", "laplace"), 30, ["tau2"]),
    "spike-slab": Study([{"n": 54, "m": 6}], ("spike-slab",), 20, ["false_discoveries", "found", "B_covered"]),
    "intervals": Study(
        [{"n": 54, "m": 6, **WITH_COVARIATES}], ("map", "laplace"), 20, ["known_covered", "new_covered"]
    ),
    "convergence": Study(HARD, ("laplace",), 3, MIXING),
    "awkward": Study(EDGE_CASES, ("laplace",), 1, MIXING),
    "spike-mixing": Study([{"n": 54, "m": 6}], ("spike-slab",), 3, MIXING),
}


def _is_in_credible_set(probabilities: np.ndarray, rank: int, level: float = 0.9) -> bool:
    """Whether `rank` is among the likeliest ranks that together reach `level`."""
    return rank < len(probabilities) and probabilities[probabilities > probabilities[rank]].sum() < level


def measure_fit(estimator: str, design: dict[str, Any], seed: int, short: bool) -> dict[str, Any]:
    data = simulate(**(design | {"m": design["m"] + NEW_ROWS, "n": 2 * design["n"]}), random_state=seed)
    known = data.groups < design["n"]
    train = known & (np.arange(len(data.y)) % (design["m"] + NEW_ROWS) < design["m"])

    def select_arguments(rows: np.ndarray) -> dict[str, Any]:
        return {"groups": data.groups[rows], "covariates": None if data.covariates is None else data.covariates[rows]}

    def compute_coverage(rows: np.ndarray) -> float:
        lower, upper = fit.predict_interval(data.X[rows], **select_arguments(rows)).T
        return np.mean((lower <= data.y[rows]) & (data.y[rows] <= upper))

    fit = make_estimator(estimator, seed, **(SHORT if short else {})).fit(
        data.X[train], data.y[train], **select_arguments(train)
    )
    entries, true = fit.coef_table().query("kind == 'entry'"), data.truth.coef.ravel()
    selected = entries["selected"].to_numpy()
    result = {
        "false_discoveries": (selected & (true == 0)).sum() / max(selected.sum(), 1),
        "found": selected[true != 0].mean(),
        "rank": np.mean(np.equal(fit.ranks_, data.truth.ranks)),
        "tau2": fit.tau2_,
        "known_covered": compute_coverage(known & ~train),
        "new_covered": compute_coverage(~known),
        "converged": fit.converged_,
    }
    if isinstance(fit, BayesianMMTR):
        pairs = list(zip(fit.rank_probabilities_, data.truth.ranks, strict=True))
        result |= fit.diagnostics_ | {
            "rank": np.mean([probabilities.argmax() == rank for probabilities, rank in pairs]),
            "rank_in_set": np.mean([_is_in_credible_set(*pair) for pair in pairs]),
            "rank_probability": np.mean([probabilities[rank] for probabilities, rank in pairs]),
            "B_covered": np.mean((entries["lower"] <= true) & (true <= entries["upper"])),
            "draws": fit.idata_["posterior"].sizes["draw"],
        }
    return result


def summarize_study(study: Study, table: pd.DataFrame) -> pd.DataFrame:
    """Every run of a convergence study; otherwise means, and the median of τ²."""
    table = table.assign(design=[", ".join(f"{k}={v}" for k, v in design.items()) for design in table["design"]])
    if study.columns == MIXING:
        return table.sort_values(["design", "seed"]).set_index(["design", "seed"])[MIXING]
    columns = [column for column in study.columns if column in table]
    return table.groupby("estimator").agg({column: "median" if column == "tau2" else "mean" for column in columns})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"any of {', '.join(STUDIES)}; by default all")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.studies or STUDIES:
        study = STUDIES[name]
        tasks = [
            {"estimator": estimator, "design": design, "seed": options.first_seed + k, "short": study.columns != MIXING}
            for design in study.designs
            for estimator in study.estimators
            for k in range(study.replications)
        ]
        table = summarize_study(study, replicate("recovery", measure_fit, tasks, options.jobs))
        print(f"\n{name}\n{table.round(4).to_string()}", flush=True)


if __name__ == "__main__":
    main()
