"""The 24 cells of Hultman and Srivastava's (2025) tables, with our errors beside theirs.

    python -m benchmarks.simulations SHARED [ESTIMATOR ...] [--replications 20 10] [--jobs 2] [--first-seed 0]

SHARED is a directory with `reference/paper_tables.csv`. The tables are printed, and the figure goes to runs/.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_mmtr import MMTR, BayesianMMTR, simulate
from bayes_mmtr.simulation import Truth
from benchmarks.common import RUNS, make_estimator, replicate
from benchmarks.comparison import CELL, ERRORS, Comparison

ESTIMATORS = ("paper", "map", "laplace", "spike-slab")
SHORT_CHAIN = {"chains": 1, "warmup": 60, "draws": 150, "max_draws": 150}


def compute_relative_error(estimate: np.ndarray, truth: np.ndarray) -> float:
    return float(np.linalg.norm(estimate - truth) / np.linalg.norm(truth))


def compute_response_covariance(
    Z: np.ndarray, slopes: np.ndarray, intercept_variance: float, tau2: float
) -> np.ndarray:
    """Cov(y_i) (n, m, m), for vec Z (n, m, Q) and Cov(vec A_i) (Q, Q)."""
    return Z @ slopes @ Z.mT + intercept_variance + tau2 * np.eye(Z.shape[1])


def compute_slope_covariance(fit: MMTR | BayesianMMTR) -> np.ndarray:
    """Cov(vec A_i) (Q, Q). A posterior's is the mean of the product, not the product of the means."""
    diffuse = fit.diffuse_variance_ / fit.coef_.size * np.eye(fit.coef_.size)  # Z's entries have variance 1
    if isinstance(fit, MMTR):
        return diffuse + fit.effect_variance_ * np.kron(*fit.covariances_)
    v, first, second = (fit.idata_["posterior"][name].values[0] for name in ("effect_variance", "Sigma1", "Sigma2"))
    mean = np.einsum("d,dab,dtu->atbu", v, first, second, optimize=True) / len(v)
    return diffuse + mean.reshape(len(mean) * mean.shape[1], -1)


def compute_errors(fit: MMTR | BayesianMMTR, Z: np.ndarray, truth: Truth) -> dict[str, float]:
    """The paper's errors, for vec Z (n, m, Q)."""
    centered = Z - Z.mean(axis=(0, 1)) * fit.random_intercept
    fitted = compute_response_covariance(centered, compute_slope_covariance(fit), fit.intercept_variance_, fit.tau2_)
    slopes = truth.effect_variance * np.kron(*truth.covariances)
    true = compute_response_covariance(Z, slopes, truth.intercept_variance, truth.tau2)
    errors = {"B": compute_relative_error(fit.coef_, truth.coef), "Lambda": compute_relative_error(fitted, true)}
    for k, pair in enumerate(zip(fit.covariances_, truth.covariances, strict=True), 1):
        errors[f"Sigma{k}"] = compute_relative_error(*(sigma / sigma.diagonal().max() for sigma in pair))
    return errors


def measure_cell(estimator: str, design: str, case: int, m: int, n: int, seed: int) -> dict[str, Any]:
    data = simulate(n, m, case=case, design=design, random_state=np.random.default_rng([seed, case, m, n]))
    fit, start = make_estimator(estimator, seed, **SHORT_CHAIN), time.perf_counter()
    fit.fit(data.X, data.y, data.groups)
    errors = compute_errors(fit, data.Z.reshape(n, m, -1), data.truth)
    return errors | {"seconds": time.perf_counter() - start, "ranks": fit.ranks_, "tau2": fit.tau2_}


def includes_cell(estimator: str, cell: dict[str, Any]) -> bool:
    """The paper's grid is too slow to repeat in every cell."""
    return estimator != "paper" or (cell["design"] == "mmtr" and (cell["case"] == 1 or cell["n"] == 96))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("estimators", nargs="*", metavar="ESTIMATOR", help=f"any of {', '.join(ESTIMATORS)}")
    parser.add_argument("--replications", type=int, nargs="+", default=[20, 10], help="one number, or one per case")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    published = pd.read_csv(options.shared / "reference" / "paper_tables.csv")
    counts = dict(zip((1, 2), np.broadcast_to(options.replications, 2).tolist(), strict=True))
    tasks = [
        {"estimator": estimator, **cell, "seed": options.first_seed + k}
        for estimator in options.estimators or ESTIMATORS
        for cell in published[CELL].to_dict("records")
        for k in range(counts[cell["case"]] * includes_cell(estimator, cell))
    ]
    runs = replicate("simulations", measure_cell, tasks, options.jobs)
    comparison = Comparison(runs, published)
    if "paper" in comparison.means.index:
        print(comparison.format_agreement(), end="\n\n")
    if comparison.estimators:
        print(comparison.format_counts(), *map(comparison.format_table, ERRORS), sep="\n\n")
        comparison.plot_ratios().savefig(RUNS / "simulations.png", dpi=100)


if __name__ == "__main__":
    main()
