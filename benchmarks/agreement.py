"""Compare the package's sampler with NumPyro's NUTS on `get_numpyro_model()`, for each family.

    python -m benchmarks.agreement [FAMILY ...] [--draws 1500] [--warmup 500] [--seed 0] [--jobs 2]

Every data set has random slopes and a crossed factor, and a continuous one has AR(1) residuals and uneven gaps too.
Each family's result is appended to runs/agreement.jsonl, and a later call skips it.
"""

import argparse
from typing import Any

import jax
import numpy as np
from arviz_stats.base import array_stats
from numpyro.infer import MCMC, NUTS, init_to_median

from bayes_mmtr import BayesianMMTR, simulate
from bayes_mmtr.model.families import FAMILIES
from benchmarks.common import NO_PARTS, replicate

SITES = ("B", "intercept", "tau", "intercept_variance", "effect_variance", "cluster_variance", "df", "dispersion")
SIGNED_SITES = ("B", "intercept")


def fit_posterior(family: str, draws: int, seed: int) -> BayesianMMTR:
    is_continuous = FAMILIES[family].has_residual_scale
    design = {"shape": (2, 2), "ranks": 1, "coef_size": 0.05, "tau2": 0.1, "intercept": 1.0, "intercept_variance": 0.2}
    design |= {"clusters": {"item": (8, 0.2)}, "serial_correlation": 0.5 * is_continuous, "family": family}
    data = simulate(16, 6, **design, random_state=seed)
    time = data.time + 0.5 * (data.time > 2) if is_continuous else None
    settings = NO_PARTS | {"family": family, "serial": is_continuous}
    model = BayesianMMTR(chains=2, draws=draws, random_state=seed, n_jobs=1, progress=False, **settings)
    return model.fit(data.X, data.y, data.groups, clusters=data.clusters, time=time)


def select_quantities(draws: Any) -> dict[str, np.ndarray]:
    """Return (chain, draw, values) by name. Variances have heavy tails, so they are compared on a log-like scale."""
    names = [name for name in (*SITES, "serial_correlation") if name in draws]
    quantities = {name: np.asarray(draws[name]) for name in names}
    quantities = {
        name: values if name in SIGNED_SITES else np.log(0.01 + values) for name, values in quantities.items()
    }
    quantities |= {name: np.asarray(draws[name])[..., None] == np.arange(3) for name in ("rank1", "rank2")}
    return {name: values.reshape(*values.shape[:2], -1).astype(float) for name, values in quantities.items()}


def compute_largest_z_score(first: np.ndarray, second: np.ndarray) -> float:
    """Return the largest difference between two samplers' means or SDs, in Monte Carlo standard errors."""
    is_varying, scores = (first.std(axis=(0, 1)) > 1e-9) & (second.std(axis=(0, 1)) > 1e-9), [0.0]
    for name in ("mean", "sd") if is_varying.any() else ():
        pair, statistic = (first[..., is_varying], second[..., is_varying]), np.mean if name == "mean" else np.std
        errors = [array_stats.mcse(each, chain_axis=0, draw_axis=1, method=name) for each in pair]
        scores += [*np.abs(np.subtract(*(statistic(each, axis=(0, 1)) for each in pair))) / np.hypot(*errors)]
    return float(np.max(scores))


def compare_samplers(family: str, draws: int, warmup: int, seed: int) -> dict[str, float]:
    fit = fit_posterior(family, draws, seed)
    with jax.enable_x64(True):
        kernel = NUTS(fit.get_numpyro_model(), target_accept_prob=0.9, init_strategy=init_to_median)
        mcmc = MCMC(
            kernel, num_warmup=warmup, num_samples=draws, num_chains=2, chain_method="sequential", progress_bar=False
        )
        mcmc.run(jax.random.key(seed))
        reference, diverging = select_quantities(mcmc.get_samples(True)), np.mean(mcmc.get_extra_fields()["diverging"])
    actual = select_quantities(fit.idata_["posterior"].to_dataset())
    return {name: compute_largest_z_score(actual[name], reference[name]) for name in actual} | {
        "diverging": float(diverging)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", default=list(FAMILIES))
    parser.add_argument("--draws", type=int, default=1500)
    parser.add_argument("--warmup", type=int, default=500, help="of NumPyro's NUTS")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    settings = {"draws": options.draws, "warmup": options.warmup, "seed": options.seed}
    tasks = [{"family": family} | settings for family in options.families]
    table = replicate("agreement", compare_samplers, tasks, options.jobs).drop(columns=list(settings))
    print(table.set_index("family").T.round(2).to_string(na_rep=""))


if __name__ == "__main__":
    main()
