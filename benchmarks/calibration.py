"""Simulation-based calibration (Talts and others 2018) of the posterior, for each prior on B, family and term.

    python -m benchmarks.calibration [CASE ...] [--datasets 200] [--default-scales] [--figure PATH] [--jobs 2]

Each data set is drawn from the NumPyro model with fixed prior scales. If the sampler is correct, the normalised rank of
each true value among the posterior draws is uniform.

With --default-scales the fit takes its prior scales from each data set, as it does by default. Its prior is then not
the one that generated the data, so the ranks need not be exactly uniform: they measure what those defaults cost.

Each data set's result is appended to runs/calibration.jsonl, and a later call skips it.
"""

import argparse
from collections.abc import Callable
from functools import cache, reduce
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpyro import handlers
from scipy import stats
from scipy.special import expit

from bayes_mmtr import BayesianMMTR
from bayes_mmtr.inference.mcmc.initialization import build_bayesian_model
from bayes_mmtr.linalg.factors import DiagonalFactor
from bayes_mmtr.model import Model
from bayes_mmtr.model.families import FAMILIES
from bayes_mmtr.preprocessing.standardized import StandardizedData
from bayes_mmtr.preprocessing.training import Training
from bayes_mmtr.results.inference_data import build_parameter_dataset
from bayes_mmtr.runtime import float64
from bayes_mmtr.runtime.compiling import compile_function
from benchmarks.common import NO_PARTS, replicate

SHAPE, GROUP_COUNT, GROUP_SIZE = (3, 3), 30, 5
SCALES = {"coef_scale": 0.5, "fixed_scale": 1e3, "residual_scale": 1.0, "slope_scale": 2.0, "intercept_scale": 1.0}
LINK_SCALES = {"coef_scale": 0.1, "fixed_scale": 1.0, "slope_scale": 0.5, "intercept_scale": 0.4}
LEVEL_SETTINGS = {"cluster_scale": 0.7, "max_rank": 0}
TRIALS = 10  # beside a row effect
DATA_DEPENDENT_SCALES = ("coef_scale", "fixed_scale", "residual_scale", "cluster_scale")
MAX_COUNT = 10_000
THINNING = 10
SIGNIFICANCE = 0.01
QUANTITIES = {
    "B[0, 0]": ("B", 0, 0),
    "B[1, 2]": ("B", 1, 2),
    "intercept": ("intercept",),
    "tau": ("tau",),
    "effect variance": ("effect_variance",),
    "intercept variance": ("intercept_variance",),
    "Sigma1[0, 0]": ("Sigma1", 0, 0),
    "Sigma1[1, 2]": ("Sigma1", 1, 2),
    "Sigma2[2, 2]": ("Sigma2", 2, 2),
    "Sigma2[0, 1]": ("Sigma2", 0, 1),
    "rank1": ("rank1",),
    "rank2": ("rank2",),
    "second share of Sigma1": ("share1", 1),
    "isotropic variance": ("diffuse_variance",),
    "cluster variance": ("cluster_variance", 0),
    "serial correlation": ("serial_correlation",),
    "df": ("df",),
    "noise spread": ("noise_spread",),
    "dispersion": ("dispersion",),
    "slope variance": ("random_slope_variance", 0),
    "second slope variance": ("random_slope_variance", 1),
    "serial variance": ("serial_variance",),
    "row variance": ("row_variance",),
    "time variance": ("time_variance",),
    "time correlation": ("time_correlation",),
}
P_VALUE_THRESHOLD = SIGNIFICANCE / len(QUANTITIES)


class Case(NamedTuple):
    settings: dict[str, Any]
    has_clusters: bool = False
    chains: int = 2
    draws: int | None = 500  # None samples until convergence


CASES = {
    "laplace": Case({}),
    "spike-slab": Case({"prior": "spike-slab"}),
    "default-run": Case({}, chains=4, draws=None),
    "crossed": Case({"cluster_scale": 1.0}, has_clusters=True),
    "serial": Case({"serial": True}),
    "isotropic": Case({"diffuse_slopes": True}),
    "isotropic-poisson": Case({"family": "poisson", "diffuse_slopes": True} | LINK_SCALES),
    "student": Case({"family": "student", "group_noise": True}),
    "binomial": Case(
        {"family": "binomial", "prior": "spike-slab", "cluster_scale": 0.7} | LINK_SCALES, has_clusters=True
    ),
    "poisson": Case({"family": "poisson"} | LINK_SCALES),
    "negative-binomial": Case({"family": "negative-binomial"} | LINK_SCALES),
    "factor-slopes": Case({"random_slopes": {"groups": ["w"], "item": ["X"]}} | LEVEL_SETTINGS, has_clusters=True),
    "white-noise": Case({"white_noise": True, "serial": True, "time_effect": True} | LEVEL_SETTINGS),
    "serial-poisson": Case({"family": "poisson", "serial": True} | LEVEL_SETTINGS | LINK_SCALES),
    "row-binomial": Case({"family": "binomial", "row_effect": True} | LEVEL_SETTINGS | LINK_SCALES),
}


class Design(NamedTuple):
    """What all data sets of one case share."""

    arguments: dict[str, Any]  # of `fit`, without y
    settings: dict[str, Any]
    training: Training
    data: StandardizedData
    model: Model
    draw_parameters: Callable[[int], Any]  # from a seed to the values of `Model.sample_parameters`, and all sites


@cache
def build_design(case: str) -> Design:
    rng, row_count, settings = (
        np.random.default_rng(0),
        GROUP_COUNT * GROUP_SIZE,
        SCALES | NO_PARTS | CASES[case].settings,
    )
    arguments: dict[str, Any] = {"X": rng.standard_normal((row_count, *SHAPE))}
    arguments["groups"] = np.repeat(np.arange(GROUP_COUNT), GROUP_SIZE)
    arguments |= {"clusters": {"item": rng.permutation(row_count) % 12}} if CASES[case].has_clusters else {}
    arguments |= {"covariates": {"w": rng.standard_normal(row_count)}} if settings["random_slopes"] else {}
    arguments |= {"time": np.arange(row_count) % GROUP_SIZE} if settings["time_effect"] else {}
    arguments |= {"trials": np.full(row_count, TRIALS)} if settings["row_effect"] else {}
    # A placeholder for y. A continuous one has mean 0, which becomes the prior mean of the intercept.
    is_continuous, estimator = FAMILIES[settings["family"]].has_residual_scale, BayesianMMTR(**settings)
    y = stats.zscore(rng.standard_normal(row_count)) if is_continuous else rng.integers(2, size=row_count)
    problem = (training := estimator._read_training(arguments | {"y": y})).build_problem()
    model = build_bayesian_model(problem, estimator._get_prior_settings())

    @compile_function
    def draw_parameters(seed: int) -> tuple[Any, ...]:
        with handlers.trace() as trace, handlers.seed(rng_seed=seed):
            values = model.sample_parameters()
        return values, {name: site["value"][None, None] for name, site in trace.items()}

    return Design(arguments, settings, training, problem.data, model, draw_parameters)


def correlate_series(innovations: np.ndarray, rho: float) -> np.ndarray:
    """Return AR(1) series (n, m) with the variance of their `innovations`."""
    series = innovations.copy()
    for index in range(1, series.shape[1]):
        series[:, index] = rho * series[:, index - 1] + np.sqrt(1 - rho**2) * series[:, index]
    return series


def simulate_response(design: Design, values: tuple[Any, ...], rng: np.random.Generator) -> np.ndarray:
    """Return y given the parameters, without the package's linear algebra or families."""
    (beta, tau, covariance, parameters), data, model = values, design.data, design.model
    rows = np.arange(len(data.groups))
    eta = data.read_columns(rows)[:, :-1] @ beta
    for factor in covariance.values():
        is_diagonal = isinstance(factor, DiagonalFactor)
        root = factor.scales * np.eye(factor.rank) if is_diagonal else reduce(np.kron, factor.matrices)
        effects = tau * rng.standard_normal((GROUP_COUNT, factor.rank)) @ root.T
        eta += np.vecdot(data.read_design(factor.columns, rows), effects[data.groups])
    for term in model.level_terms:
        levels = data.grouping_factors[term.factor]
        effects = rng.standard_normal((levels.max() + 1, np.prod(term.shape)))
        if term in model.autoregressive_terms:  # each series has `GROUP_SIZE` consecutive levels
            effects = correlate_series(effects.reshape(-1, GROUP_SIZE), parameters[term.rho_site]).reshape(-1, 1)
        eta += (
            parameters[term.sd_site]
            / term.design_norm
            * np.vecdot(data.read_design(term.columns, rows), effects[levels])
        )
    if model.family.name == "binomial":
        return rng.binomial(design.arguments.get("trials", 1), expit(eta))
    if not model.family.has_residual_scale:
        size = parameters.get("overdispersion", 1e-8) ** -2
        return rng.poisson(np.exp(np.minimum(eta, 30)) * rng.gamma(size, 1 / size, len(eta)))
    innovations = rng.standard_t(2 + parameters.get("df_excess", 1e12), (GROUP_COUNT, GROUP_SIZE))
    noise = correlate_series(innovations, parameters.get("rho", 0))
    scales = np.exp(parameters.get("noise_spread", 0.0) * rng.standard_normal((GROUP_COUNT, 1)))
    return eta + tau * (scales * noise).ravel()


@float64
def compute_rank_statistics(
    case: str, seed: int, default_scales: bool = False, draws: int | None = None, shifts_groups: bool = False
) -> dict[str, float]:
    """Return each true value's rank among the posterior draws, from 0 to 1, with ties broken at random.

    `shifts_groups` is a negative control, in which the fit assigns some rows to the wrong group.
    """
    design, rng = build_design(case), np.random.default_rng(seed)
    while True:  # selecting data sets by y alone keeps the ranks uniform
        values, sites = jax.tree.map(np.asarray, design.draw_parameters(rng.integers(2**31)))
        y = simulate_response(design, values, rng)
        if np.ptp(y) and (y.max() < MAX_COUNT or design.model.family.has_residual_scale):
            break
    truth = build_parameter_dataset(sites, design.model, design.training)
    # The estimator centres its prior for the intercept on y's mean. A wide prior makes that shift immaterial.
    settings = design.settings | dict.fromkeys(DATA_DEPENDENT_SCALES if default_scales else ())
    fit = BayesianMMTR(
        **settings,
        chains=CASES[case].chains,
        draws=draws or CASES[case].draws,
        random_state=seed,
        n_jobs=1,
        progress=False,
    )
    fit.fit(y=y, **design.arguments | {"groups": np.roll(design.arguments["groups"], 2 * shifts_groups)})
    posterior, ranks = fit.idata_["posterior"], {}
    for label, (name, *index) in QUANTITIES.items():
        if name in truth:
            thinned, true = posterior[name].values[:, ::THINNING, *index], truth[name].values[0, 0, *index]
            ranks[label] = ((thinned < true).sum() + rng.random() * ((thinned == true).sum() + 1)) / (thinned.size + 1)
    return ranks | {"restarts": len(fit.diagnostics_["restarts"]), "length": posterior.sizes["draw"]}


def compute_p_values(table: pd.DataFrame) -> pd.Series:
    """Test each quantity's ranks for uniformity, and their distances from 1/2, which detect a wrong posterior width.

    Both are Kolmogorov–Smirnov tests. The smaller p is doubled.
    """
    columns = table.filter(QUANTITIES).dropna(axis=1, how="all")
    plain, folded = (stats.kstest(values, "uniform").pvalue for values in (columns, (2 * columns - 1).abs()))
    return pd.Series(np.minimum(2 * np.minimum(plain, folded), 1), columns.columns)


def draw_figure(table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(11, 7), layout="constrained")
    axes = figure.subplots(5, 5, sharex=True, sharey=True).ravel()
    count = table.groupby("case", sort=False).size().min()
    band = stats.kstwo.isf(P_VALUE_THRESHOLD / 2, count)
    for ax, label in zip(axes, table.filter(QUANTITIES), strict=False):
        ax.axhspan(-band, band, color="0.92")
        for k, (case, rows) in enumerate(table.groupby("case", sort=False)):
            ordered = np.sort(rows[label].dropna())
            ax.step(
                ordered,
                np.arange(1, len(ordered) + 1) / len(ordered) - ordered,
                where="post",
                label=case,
                color=colormaps["tab20"](2 * k % 19),
            )
        ax.set_title(label, fontsize=10)
    for ax in axes[len(QUANTITIES) :]:
        ax.set_axis_off()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    figure.supxlabel(f"Rank of the true value among the draws, in {count} data sets; grey is the corrected 1% band")
    figure.supylabel("Empirical CDF minus uniform")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", choices=CASES, help="any of %(choices)s; by default all")
    parser.add_argument("--datasets", type=int, default=200)
    parser.add_argument("--default-scales", action="store_true", help="fit with the data-dependent prior scales")
    parser.add_argument("--figure", type=Path, help="the image to write; the manual's is docs/images/calibration.png")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    tasks = [
        {"case": case, "seed": 100_000 * number + k, "default_scales": options.default_scales}
        for number, case in enumerate(CASES)
        if case in (options.cases or CASES)
        for k in range(options.datasets)
    ]
    table = replicate("calibration", compute_rank_statistics, tasks, options.jobs)
    by_case = table.groupby("case", sort=False)
    p_values = pd.DataFrame({case: compute_p_values(rows) for case, rows in by_case})
    print(p_values.round(3).to_string(na_rep=""))
    summary = by_case.agg({"restarts": lambda counts: (counts > 0).mean(), "length": "max"})
    coverage = {case: rows.filter(QUANTITIES).stack().dropna().between(0.05, 0.95).mean() for case, rows in by_case}
    print(summary.assign(**{"90% coverage": pd.Series(coverage), "smallest p": p_values.min()}).round(4).to_string())
    print(f"The corrected {SIGNIFICANCE:.0%} threshold is {P_VALUE_THRESHOLD:.4f}.")
    if options.figure:
        draw_figure(table).savefig(options.figure, dpi=90)
    raise SystemExit(bool((p_values < P_VALUE_THRESHOLD).any(axis=None)) and not options.default_scales)


if __name__ == "__main__":
    import_module("benchmarks.calibration").main()  # workers can only find a cached function in an imported module
