"""Whether the chains have converged, by ArviZ's rank-normalised R-hat and its bulk and tail ESS."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats

MAX_RHAT = 1.01
MIN_ESS = 400
MIN_RANK_ESS = 200
MAX_DIVERGENCE_RATE = 0.01
# R-hat does not see the variables of these kernels, so their acceptance rates must show that they move.
LATENT_KERNELS, MIN_LATENT_ACCEPTANCE = ("group_effects", "level_effects", "scale_mixtures"), 0.01
TAIL_PROBABILITY = 0.05  # the tail ESS is that of this quantile and its mirror image


class KernelDiagnostics(NamedTuple):
    acceptance_rate: float  # the mean
    solver_residual: float  # the largest, over its tolerance

    def describe_problems(self, name: str) -> list[str]:
        subject = f"The chains have not converged: in the step for the {name},"
        if not self.solver_residual <= 1:
            return [f"{subject} its solver stopped at {self.solver_residual:.3g} times its tolerance."]
        is_stuck = name in LATENT_KERNELS and not self.acceptance_rate >= MIN_LATENT_ACCEPTANCE
        return [f"{subject} only {self.acceptance_rate:.1%} of the proposals were accepted."] * is_stuck


class Convergence(NamedTuple):
    max_rhat: float
    min_ess: float  # bulk
    min_tail_ess: float
    min_rank_ess: float  # infinite if no rank varies
    diverging: float  # the fraction of draws

    @property
    def has_mixed(self) -> bool:
        return self.estimate_required_draw_ratio() <= 1

    @property
    def converged(self) -> bool:
        return self.has_mixed and self.diverging < MAX_DIVERGENCE_RATE

    def estimate_required_draw_ratio(self) -> float:
        """Return about how many times longer the chains must be."""
        for_ess = MIN_ESS / min(self.min_ess, self.min_tail_ess)
        return float(max(for_ess, MIN_RANK_ESS / self.min_rank_ess, (self.max_rhat - 1) / (MAX_RHAT - 1)))


def compute_rhat_and_ess(draws: np.ndarray) -> tuple[float, float, float]:
    """Return the largest R-hat, and the smallest bulk and tail ESS, of draws (chain, draw, …).

    A quantity that is the same in every draw of every chain has converged. Any other NaN counts as the worst value.
    """
    series = draws.reshape(*draws.shape[:2], -1)
    # Rounding must not make a constant, such as the Σ of a mode of size 1, look as if it varied.
    series = series[..., ~(np.ptp(series, axis=(0, 1)) <= 1e-12 * np.abs(series).max(axis=(0, 1)))]
    if not series.size:
        return 1.0, np.inf, np.inf
    if len(series) == 1:
        series = series[0, : series.shape[1] // 2 * 2].reshape(2, -1, series.shape[2])
    with np.errstate(all="ignore"):
        rhat = array_stats.rhat(series, chain_axis=0, draw_axis=1)
        ess = array_stats.ess(series, chain_axis=0, draw_axis=1)
        tail = array_stats.ess(series, chain_axis=0, draw_axis=1, method="tail", prob=TAIL_PROBABILITY)
        # The rank-normalised R-hat also folds the draws, which leaves nothing of an even split between two values.
        if (folded := np.isnan(rhat)).any():
            rhat[folded] = array_stats.rhat(series[..., folded], chain_axis=0, draw_axis=1, method="z_scale")
    bulk, tail = (float(np.nan_to_num(values, nan=1.0).min()) for values in (ess, tail))
    return float(np.nan_to_num(rhat, nan=np.inf, posinf=np.inf).max()), bulk, tail


def compute_diagnostics(
    parameters: list[np.ndarray], ranks: list[np.ndarray], diverging: np.ndarray, thread_count: int = 1
) -> Convergence:
    """Return the worst diagnostics over `parameters` and `ranks`, each (chain, draw, …)."""
    # ArviZ silences warnings for a moment. Two threads doing so can leave them silenced for good.
    with warnings.catch_warnings(), ThreadPoolExecutor(thread_count) as pool:
        of_parameters, of_ranks = (
            list(pool.map(compute_rhat_and_ess, parameters)),
            list(pool.map(compute_rhat_and_ess, ranks)),
        )
    return Convergence(
        max(rhat for rhat, _, _ in of_parameters + of_ranks),
        min(bulk for _, bulk, _ in of_parameters),
        min(tail for _, _, tail in of_parameters),
        min((bulk for _, bulk, _ in of_ranks), default=np.inf),
        float(diverging.mean()),
    )
