"""The part of a `Result` that only a posterior has."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats
from scipy import sparse

from bayes_mmtr.inference.map.estimate import SLOPES, Estimate, Penalties
from bayes_mmtr.inference.map.gls_refit import GlsRefit, refit_gls
from bayes_mmtr.inference.map.reweighting import update_weighting
from bayes_mmtr.inference.map.working_model import WorkingLinearModel
from bayes_mmtr.inference.mcmc.chains import Draws
from bayes_mmtr.inference.mcmc.convergence import (
    MAX_DIVERGENCE_RATE,
    MAX_RHAT,
    MIN_ESS,
    MIN_RANK_ESS,
    Convergence,
    KernelDiagnostics,
    compute_diagnostics,
)
from bayes_mmtr.inference.mcmc.effects_chain import EffectsChain, EffectsDiagnostics
from bayes_mmtr.inference.mcmc.initialization import PriorSettings
from bayes_mmtr.inference.mcmc.runner import Restart, Run, compute_mass_at_max_rank
from bayes_mmtr.linalg.factors import DiagonalFactor, KroneckerFactor
from bayes_mmtr.model.component import Parameters
from bayes_mmtr.model.draws import ParameterDraws
from bayes_mmtr.model.model import Model
from bayes_mmtr.preprocessing.problem import Problem
from bayes_mmtr.preprocessing.training import Training
from bayes_mmtr.results.inference_data import SAMPLE, build_parameter_dataset, read_coefficients
from bayes_mmtr.results.intervals import build_quantile_table
from bayes_mmtr.results.predictor import Predictor, build_predictor, choose_draw_count
from bayes_mmtr.results.result import Result

MIN_UNSHRUNK_SCORE = 3.0  # posterior SDs from zero, past which an entry is left unshrunk while others are tested
REWEIGHTING_STEPS = 3  # from the rough fit's weights, which are already close


@dataclass(frozen=True)
class Posterior:
    """A `Method`."""

    idata: xr.DataTree
    converged: bool
    convergence: Convergence
    restarts: tuple[Restart, ...]
    settings: PriorSettings  # as used
    rank_prior: list[np.ndarray]  # for each axis, of the ranks from 0 up to its cap
    inclusion: np.ndarray | None  # (P1, …, Pd), with a spike
    kernels: dict[str, KernelDiagnostics] = field(default_factory=dict)  # these two are not in older files
    effects: EffectsDiagnostics | None = None

    @property
    def title(self) -> str:
        return f"posterior with the {self.settings.coefficient_prior.name} prior on B"

    @property
    def draws(self) -> xr.Dataset:
        return self.idata["posterior"].to_dataset()

    @property
    def diagnostics(self) -> dict[str, Any]:
        return self.convergence._asdict() | {
            "restarts": [restart._asdict() for restart in self.restarts],
            "kernels": {name: kernel._asdict() for name, kernel in self.kernels.items()},
            "effects": self.effects and self.effects._asdict(),
        }

    @property
    def _rank_draws(self) -> np.ndarray:
        """(chain, draw, mode)."""
        return np.stack([self.draws[f"rank{k}"].values for k in range(1, len(self.rank_prior) + 1)], axis=-1)

    @property
    def slope_probability(self) -> float:
        return float(self._rank_draws.any(axis=-1).mean())

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """0 if that is as likely as not, and otherwise the likeliest of the others, which share the rest."""
        draws = np.concatenate(self._rank_draws)
        cells, counts = np.unique(
            draws[draws.any(axis=1) == (self.slope_probability > 0.5)], axis=0, return_counts=True
        )
        return tuple(map(int, cells[counts.argmax()]))

    def _estimate_probability(self, events: np.ndarray, prior: float) -> tuple[float, float]:
        """Return the fraction of draws (chain, draw) in which an event holds, and its Monte Carlo standard error."""
        if 0 < (share := float(events.mean())) < 1:
            return share, float(array_stats.mcse(events.astype(np.float64), chain_axis=0, draw_axis=1))
        # Never seen is not impossible: the chains could miss an event as rare as one effective draw.
        return share, (0 < prior < 1) / min(self.convergence.min_ess, events.size)

    def rank_marginals(self) -> list[np.ndarray]:
        return [
            np.transpose([self._estimate_probability(draws == rank, prior) for rank, prior in enumerate(priors)])
            for draws, priors in zip(np.moveaxis(self._rank_draws, -1, 0), self.rank_prior, strict=True)
        ]

    def rank_table(self) -> pd.DataFrame:
        ranks, rows = self._rank_draws, []
        for cell in (drawn := np.unique(np.concatenate(ranks), axis=0)):
            prior = min(priors[rank] for priors, rank in zip(self.rank_prior, cell, strict=True))
            rows.append(self._estimate_probability((ranks == cell).all(axis=-1), prior))
        cells = pd.MultiIndex.from_arrays(drawn.T, names=[f"rank{k + 1}" for k in range(drawn.shape[1])])
        table = pd.DataFrame(rows, cells, ["probability", "mcse"])
        return table.sort_values("probability", ascending=False, kind="stable")

    def covariance_draws(self, mode: int) -> np.ndarray:
        return self.draws[f"Sigma{mode + 1}"].values[self._rank_draws.any(axis=-1)]

    def select(self, fdr: float) -> np.ndarray:
        if self.inclusion is None:
            raise ValueError("select needs inclusion probabilities. Fit with prior='spike-slab'.")
        ordered = np.sort(self.inclusion, axis=None)[::-1]
        allowed = (np.cumsum(1 - ordered) <= fdr * np.arange(1, len(ordered) + 1)) & (ordered > 0.5)
        return self.inclusion > ordered[~allowed].max(initial=0)

    def contrasts(self, predictor: Predictor, weights: sparse.csr_array, level: float) -> pd.DataFrame:
        return build_quantile_table(weights @ predictor.beta, read_coefficients(self.draws) @ weights.T, level)

    def term_table(self, predictor: Predictor, level: float, x_matters: bool) -> pd.DataFrame:
        table = build_quantile_table(predictor.beta, read_coefficients(self.draws), level)
        table["selected"] = (table["lower"] > 0) | (table["upper"] < 0)
        if self.inclusion is not None:
            entries = table.index[-self.inclusion.size :]
            table.loc[entries, "selected"] = self.select(1 - level).ravel()
            table.loc[entries, "inclusion"] = self.inclusion.ravel()
        return table

    def selection_rule(self, level: float) -> str:
        if self.inclusion is None:
            return f"entries whose {level:.0%} interval excludes zero"
        return f"entries selected at a false discovery rate of {1 - level:.0%}, whose interval excludes zero"

    def variance_shares(self, level: float) -> pd.DataFrame:
        draws, rows = self.draws, []
        for k in range(1, len(self.rank_prior) + 1) if "share1" in draws else ():
            for component, shares in enumerate(np.moveaxis(draws[f"share{k}"].values, -1, 0), 1):
                rows.append((k, component, shares.mean(), *np.quantile(shares, [(1 - level) / 2, (1 + level) / 2])))
        table = pd.DataFrame(rows, columns=["mode", "component", "share", "lower", "upper"])
        return table.set_index(["mode", "component"])

    def close_ranks(self) -> list[tuple[tuple[int, ...], float]]:
        return []

    def describe_convergence(self) -> list[str]:
        diverging = np.asarray(self.idata["sample_stats"]["diverging"])
        return [
            f": {diverging.shape[0]} chains of {diverging.shape[1]:,} draws",
            f"Largest R-hat {self.convergence.max_rhat:.3f}, smallest ESS {_format_sample_sizes(self.convergence)}, "
            f"{diverging.sum()} divergences.",
            *(
                f"Set aside as warm-up: {restart.draws:,} draws a chain, of which {restart.diverging:.1%} diverged. "
                f"Then: {restart.remedy}."
                for restart in self.restarts
            ),
        ]


def _format_sample_sizes(convergence: Convergence) -> str:
    sizes = {
        "in the bulk": convergence.min_ess,
        "in the tails": convergence.min_tail_ess,
        "for the ranks": convergence.min_rank_ess,
    }
    return ", ".join(f"{size:,.0f} {where}" for where, size in sizes.items() if np.isfinite(size))


def diagnose_draws(training: Training, model: Model, draws: Draws, thread_count: int) -> Convergence:
    """Return the diagnostics of what users see: the identified parameters, in their units."""
    posterior, axes = build_parameter_dataset(draws.sites, model, training), range(1, len(training.schema.z_shape) + 1)
    arrays = {str(name): values.values for name, values in posterior.items()}
    for k in axes:
        arrays.pop(f"share{k}", None)
        arrays[f"Sigma{k}"] = arrays[f"Sigma{k}"][..., *np.triu_indices(arrays[f"Sigma{k}"].shape[-1])]
    ranks = [arrays.pop(f"rank{k}") for k in axes]
    return compute_diagnostics(list(arrays.values()), ranks, draws.statistics["diverging"], thread_count)


def _read_draws(model: Model, sites: Parameters) -> ParameterDraws:
    """Return draws (chain, draw, …) of the `sites`, chain after chain."""
    sites = {name: values.reshape(-1, *values.shape[2:]) for name, values in sites.items()}
    auxiliary = {
        name: value
        for component in model.components
        for name, value in component.restore_parameters(component.summarize_parameters(sites)).items()
    }
    return ParameterDraws(
        sites["beta"], sites["tau"], {term.name: term.read_factor(sites) for term in model.random_terms}, auxiliary
    )


def _thin_draws(draws: ParameterDraws, count: int) -> ParameterDraws:
    """Return at most `count` evenly spaced draws, with β shifted so that its mean stays that of all the draws."""
    kept = draws.select(np.unique(np.linspace(0, len(draws.tau) - 1, count).round().astype(int)))
    return kept._replace(beta=kept.beta + (draws.beta.mean(axis=0) - kept.beta.mean(axis=0)))


def _average_kronecker_factor(factor: KroneckerFactor) -> tuple[np.ndarray, ...]:
    """Return L_k whose Σ_k is the draws' mean, each weighted by its size. It is empty if no draw has slopes."""
    squares = [(L**2).sum(axis=(1, 2)) for L in factor.matrices]
    sizes, roots = np.prod(squares, axis=0), []
    for L, square in zip(factor.matrices, squares, strict=True) if sizes.any() else ():
        values, vectors = np.linalg.eigh(
            np.einsum("d,dis,djs->ij", sizes / np.maximum(square * sizes.sum(), 1e-300), L, L, optimize=True)
        )
        roots.append((vectors * np.sqrt(np.maximum(values, 0)))[:, -L.shape[2] :])
    return (roots[0] * np.sqrt(sizes.mean()), *roots[1:]) if roots else ()


def _refit_at_mean(problem: Problem, rough: Estimate, draws: ParameterDraws) -> GlsRefit:
    """Return what the joint tests read, under the posterior's mean covariance, with the rows' weights refitted to it.

    Draws alone cannot test a large region: its covariance would need many more of them than it has entries.
    """
    beta, tau = draws.beta.mean(axis=0), float(np.sqrt(np.mean(draws.tau**2)))
    parameters = rough.parameters | {name: np.median(values, axis=0) for name, values in draws.auxiliary.items()}
    for term in rough.model.random_terms:
        factor = draws.covariance[term.name].scale(draws.tau / tau)
        if isinstance(factor, DiagonalFactor):
            parameters[term.name] = np.sqrt(np.mean(factor.scales**2))
        elif term.name == SLOPES:
            parameters[SLOPES] = _average_kronecker_factor(factor)
        else:
            (shape,) = jax.tree.leaves(term.build_factor(parameters | {term.name: 1.0}))
            parameters[term.name] = float(np.sqrt(np.sum(factor.matrices[0] ** 2) / len(draws.tau) / np.sum(shape**2)))
    estimate = rough._replace(beta=beta, tau=tau, parameters=parameters)
    # The rows' weights allow for the uncertainty of β, under a normal prior of the size that the draws have.
    mean_square = np.mean(draws.beta**2, axis=0) @ problem.entry_mask / max(problem.entry_mask.sum(), 1)
    penalties = Penalties(0.0, 0.0, problem.entry_mask)
    working = WorkingLinearModel.from_estimate(problem, estimate)
    for _ in range(REWEIGHTING_STEPS * estimate.model.is_reweighted):
        estimate = update_weighting(
            problem, working, estimate, penalties._replace(ridge=tau**2 / mean_square if mean_square else 0.0)
        )
        working = WorkingLinearModel.from_estimate(problem, estimate)
    return refit_gls(problem, working, estimate, np.abs(beta) > MIN_UNSHRUNK_SCORE * draws.beta.std(axis=0), penalties)


def _describe_problems(
    convergence: Convergence, kernels: dict[str, KernelDiagnostics], has_fixed_length: bool
) -> list[str]:
    notices = []
    if not convergence.has_mixed:
        notices.append(
            f"The chains have not converged: R-hat is up to {convergence.max_rhat:.3f} (required: {MAX_RHAT}), and the "
            f"smallest ESS is {_format_sample_sizes(convergence)} (required: {MIN_ESS}, or {MIN_RANK_ESS} for a rank). "
            + ("Raise draws, or leave it unset to sample on." if has_fixed_length else "Raise max_draws or warmup.")
        )
    if convergence.diverging >= MAX_DIVERGENCE_RATE:
        notices.append(
            f"{convergence.diverging:.1%} of the draws diverged, so the chains may not have converged. "
            "Raise target_accept or max_draws, or lower slope_scale to keep τ away from zero."
        )
    return notices + [problem for name, kernel in kernels.items() for problem in kernel.describe_problems(name)]


def build_posterior_result(
    training: Training,
    problem: Problem,
    rough: Estimate,
    run: Run,
    settings: PriorSettings,
    has_fixed_length: bool,
    notices: list[str],
) -> Result:
    """Return the record of a `run`, which started from `rough` under these `settings`."""
    model, (sites, statistics, acceptance_rates, solver_residuals), schema = run.model, run.draws, training.schema
    posterior, draws = build_parameter_dataset(sites, model, training), _read_draws(model, sites)
    kept = _thin_draws(draws, choose_draw_count(training, model, run.max_ranks))
    effects = (chain := EffectsChain(model, problem.data, kept, np.random.default_rng(0))).draw_effects()
    kernels = {
        name: KernelDiagnostics(float(rates.mean()), float(solver_residuals[name].max()))
        for name, rates in acceptance_rates.items()
    }
    problems = _describe_problems(run.diagnostics, kernels, has_fixed_length) + chain.diagnostics.describe_problems()

    sample_stats = xr.Dataset(
        {name: (SAMPLE, values) for name, values in statistics.items() if values.ndim == 2}, posterior["tau"].coords
    )
    inclusion = training.scaling.expand_columns(statistics["inclusion"].mean(axis=(0, 1)))[1 + len(schema.terms) :]
    rank_prior = [np.ones(1) for _ in run.max_ranks]
    if slopes := model.slopes:
        rank_prior = [
            np.append(slopes.zero_probability, (1 - slopes.zero_probability) * p) for p in slopes.rank_probabilities
        ]
    method = Posterior(
        idata=xr.DataTree.from_dict({"posterior": posterior, "sample_stats": sample_stats}),
        converged=not problems,
        convergence=run.diagnostics,
        restarts=run.restarts,
        settings=settings,
        rank_prior=rank_prior,
        inclusion=inclusion.reshape(schema.x_shape) if settings.coefficient_prior.spike else None,
        kernels=kernels,
        effects=chain.diagnostics,
    )
    prior_limit = np.inf if settings.rank_prior is None else int(np.flatnonzero(settings.rank_prior)[-1])
    notices = (
        notices
        + problems
        + training.describe_max_ranks(run.max_ranks, compute_mass_at_max_rank(run.draws, run.max_ranks), prior_limit)
    )
    predictor = build_predictor(training, model, kept, None, effects)
    return Result.from_fit(
        training, problem, method, predictor, draws, run.max_ranks, notices, _refit_at_mean(problem, rough, draws)
    )
