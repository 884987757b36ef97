"""A whole run: adapt the kernels, freeze them, and draw until the chains have converged or the budget is spent.

If the draws show that the tuning or a maximum rank must change, they all count as warm-up, and that is recorded.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import ceil
from typing import NamedTuple

import numpy as np
from joblib import effective_n_jobs
from tqdm import tqdm

from bayes_mmtr.inference.map.estimate import Estimate
from bayes_mmtr.inference.mcmc import adaptation
from bayes_mmtr.inference.mcmc.chains import Chains, Draws
from bayes_mmtr.inference.mcmc.convergence import MAX_DIVERGENCE_RATE, Convergence, compute_diagnostics
from bayes_mmtr.inference.mcmc.initialization import (
    PriorSettings,
    build_target,
    fill_default_scales,
    initialize_chain,
    initialize_hamiltonian,
)
from bayes_mmtr.inference.mcmc.kernels import HamiltonianKernel
from bayes_mmtr.model.model import Model
from bayes_mmtr.preprocessing.problem import Problem
from bayes_mmtr.runtime import float64
from bayes_mmtr.runtime.compiling import TRACING_LOCK
from bayes_mmtr.runtime.progress import ProgressBar

INITIAL_DRAWS = 1000
DIVERGENCE_CHECK_DRAWS = 250  # after which divergences are first counted
MAX_MASS_AT_MAX_RANK = 0.25  # more posterior probability at a maximum rank means that it binds
MAX_WARMUP_MASS_AT_MAX_RANK = 0.75  # the same, as far as the few draws of the warm-up can tell
# The least and the most that the draws grow between diagnostics. On large data those cost little beside the draws.
GROWTH_RANGE, LARGE_DATA_GROWTH_RANGE = (0.3, 1.0), (0.1, 0.2)
MAX_TARGET_ACCEPTANCE = 0.99
MAX_FLOPS_PER_CHAIN = 4e11  # a few minutes' worth, after which a chain must be on course to converge


class SamplerOptions(NamedTuple):
    warmup: int
    draws: int | None  # exactly this many per chain; None samples until convergence
    max_draws: int  # per chain, counting those that are discarded
    target_acceptance: float

    @property
    def requested_draws(self) -> int:
        return self.draws or min(INITIAL_DRAWS, self.max_draws)


class Restart(NamedTuple):
    """Draws that were discarded."""

    reason: str  # "diverging", "slow" or "cap"
    draws: int  # per chain
    diverging: float  # their fraction of divergences
    remedy: str


class Run(NamedTuple):
    """The kept draws, all from one list of kernels."""

    draws: Draws
    diagnostics: Convergence
    restarts: tuple[Restart, ...]
    model: Model
    max_ranks: tuple[int, ...]
    hamiltonian: HamiltonianKernel


def compute_mass_at_max_rank(
    draws: Draws, max_ranks: tuple[int, ...], threshold: float = MAX_MASS_AT_MAX_RANK
) -> list[float]:
    """Return for each axis the fraction of draws at its maximum rank, or 0 if that is not above `threshold`."""
    fractions = [rank and (draws.sites[f"rank{k}"] == rank).mean() for k, rank in enumerate(max_ranks, 1)]
    return [fraction if fraction > threshold else 0.0 for fraction in fractions]


def start_chains(
    problem: Problem,
    rough: Estimate,
    settings: PriorSettings,
    target_acceptance: float,
    rngs: list[np.random.Generator],
    n_jobs: int | None,
    bar: tqdm,
) -> Chains:
    """Return chains around `rough`, one for each generator."""
    with TRACING_LOCK:
        target, latent = build_target(problem, rough, settings)
        pairs = zip(np.linspace(0, 1, len(rngs)), rngs, strict=True)
        states = [initialize_chain(target, rough, latent, fraction, rng) for fraction, rng in pairs]
    return Chains(
        target, states, initialize_hamiltonian(target, rough, states[0], target_acceptance), rngs, n_jobs, bar
    )


@contextmanager
def compile_in_background(problem: Problem, settings: PriorSettings, n_jobs: int | None) -> Iterator[None]:
    """Meanwhile, compile the sampler for the requested model in a spare thread. That is most of a small fit's time."""
    with ThreadPoolExecutor(1) as pool:
        if problem.model.has_constant_rows and not problem.blocks.is_large and effective_n_jobs(n_jobs) > 1:
            start, rngs = Estimate.from_problem(problem), [np.random.default_rng(0)]
            chains = start_chains(
                problem, start, fill_default_scales(problem, start, settings), 0.8, rngs, 1, ProgressBar(disable=True)
            )
            pool.submit(
                float64(chains.lower()[0].compile)
            )  # tracing stays here, since two threads would take turns at it
        yield


class Runner:
    """One posterior's run. `diagnose` gives the diagnostics of draws, and `validate_ranks` refuses too large maxima."""

    def __init__(
        self,
        problem: Problem,
        options: SamplerOptions,
        diagnose: Callable[[Model, Draws], Convergence],
        validate_ranks: Callable[[tuple[int, ...]], None],
    ) -> None:
        self.problem, self.options, self.diagnose, self.validate_ranks = problem, options, diagnose, validate_ranks
        self.restarts: list[Restart] = []

    def sample(
        self, rough: Estimate, settings: PriorSettings, rngs: list[np.random.Generator], n_jobs: int | None, bar: tqdm
    ) -> Run:
        chains, max_ranks = (
            start_chains(self.problem, rough, settings, self.options.target_acceptance, rngs, n_jobs, bar),
            self.problem.max_ranks,
        )
        draws = adaptation.warm_up(chains, self.options.warmup, excludes_rank_zero=not rough.slopes)
        outcome: Convergence | str = (
            "cap" if self._grow_max_ranks(draws, MAX_WARMUP_MASS_AT_MAX_RANK) != max_ranks else ""
        )
        while outcome != "cap":
            draws, outcome = self._draw_until_converged(chains)
            if isinstance(outcome, Convergence):
                return Run(draws, outcome, tuple(self.restarts), chains.target.model, max_ranks, chains.hamiltonian)
            if outcome != "cap":
                self._retune(chains, draws, outcome)
        self.validate_ranks(grown := self._grow_max_ranks(draws))
        self._record_restart(draws, "cap", f"max_rank={grown}")
        self.problem = self.problem.with_max_ranks(grown)
        return self.sample(rough, settings, rngs, n_jobs, bar)

    def _grow_max_ranks(self, draws: Draws, threshold: float = MAX_MASS_AT_MAX_RANK) -> tuple[int, ...]:
        return self.problem.grow_max_ranks(compute_mass_at_max_rank(draws, self.problem.max_ranks, threshold))

    def _record_restart(self, draws: Draws, reason: str, remedy: str) -> None:
        self.restarts.append(Restart(reason, draws.length, float(draws.statistics["diverging"].mean()), remedy))

    def _is_diverging(self, chains: Chains, draws: Draws, remaining_draws: int) -> bool:
        """Restarting is cheap at first, and a rate just under the limit may well pass it later."""
        limit = MAX_DIVERGENCE_RATE * (0.6 if draws.length <= INITIAL_DRAWS else 1.0)
        can_retune = (
            chains.hamiltonian.target_acceptance < MAX_TARGET_ACCEPTANCE
            and remaining_draws >= self.options.requested_draws
        )
        return bool(can_retune and draws.statistics["diverging"].mean() >= limit)

    def _needs_longer_trajectories(self, chains: Chains, draws: Draws, draw_ratio: float, remaining_draws: int) -> bool:
        can_lengthen = (
            adaptation.has_cheap_gradients(chains) and chains.hamiltonian.steps_per_leaf < adaptation.STEPS_PER_LEAF[-1]
        )
        is_far = can_lengthen and draws.length * draw_ratio > remaining_draws / 3
        return remaining_draws >= 3 * draws.length and (
            is_far or (draw_ratio > 3 and adaptation.has_high_autocorrelation(chains, draws))
        )

    def _draw_until_converged(self, chains: Chains) -> tuple[Draws, Convergence | str]:
        """Return draws from the frozen kernels, with their diagnostics, or else with the reason to restart."""
        options, model, rows = self.options, chains.target.model, chains.target.row_blocks.rows
        discarded = sum(restart.draws for restart in self.restarts if restart.reason != "cap")
        draws = chains.run(min(DIVERGENCE_CHECK_DRAWS, options.requested_draws))
        while True:
            count, remaining = draws.length, options.max_draws - discarded - draws.length
            if self._is_diverging(chains, draws, remaining):
                return draws, "diverging"
            if count < options.requested_draws:
                draws = draws.extend(chains.run(options.requested_draws - count))
                continue
            # Cheap chains get their whole budget, since they may yet mix. Costly ones must be on course to.
            if is_costly := (discarded + count) * rows.size * rows.shape[1] > MAX_FLOPS_PER_CHAIN and not options.draws:
                diagnostics = self.diagnose(model, draws)
                if count * (diagnostics.estimate_required_draw_ratio() - 1) > remaining > 0:
                    return draws, diagnostics
            if self._grow_max_ranks(draws) != self.problem.max_ranks:
                return draws, "cap"
            is_last = bool(options.draws) or remaining <= 0
            if not is_costly:  # the slowest quantities are few, so while they fail the others are not worth diagnosing
                ranks = [draws.sites[axis.rank] for axis in chains.target.axes]
                diagnostics = compute_diagnostics([draws.sites["tau"]], ranks, draws.statistics["diverging"])
                diagnostics = self.diagnose(model, draws) if diagnostics.has_mixed or is_last else diagnostics
            if is_last or diagnostics.has_mixed:
                return draws, diagnostics
            if self._needs_longer_trajectories(
                chains, draws, ratio := diagnostics.estimate_required_draw_ratio(), remaining
            ):
                return draws, "slow"
            growth = np.clip(
                ratio - 1, *(LARGE_DATA_GROWTH_RANGE if chains.target.row_blocks.is_large else GROWTH_RANGE)
            )
            draws = draws.extend(chains.run(min(ceil(count * growth), remaining)))

    def _retune(self, chains: Chains, draws: Draws, reason: str) -> None:
        if reason == "slow":
            self._record_restart(draws, reason, "longer trajectories, and jumps between ranks")
            adaptation.lengthen_trajectories(chains)
            chains.has_jumps = True
            return
        is_repeated = any(restart.reason == reason for restart in self.restarts)
        if is_repeated and chains.hamiltonian.gate_speed == 1 and chains.target.axes:
            # Smaller steps cure moderate curvature. At a gate they only arrive less often, and slow everything else.
            self._record_restart(draws, reason, "slower gates, and jumps between ranks")
            adaptation.slow_rank_gates(chains, draws.statistics["diverging"].mean())
        else:
            self._record_restart(draws, reason, "smaller steps")
            adaptation.increase_target_acceptance(chains)
        adaptation.adapt_step_size(chains, max(self.options.warmup // 2, 25))
