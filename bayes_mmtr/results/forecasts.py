"""An AR(1) process at new times, given its values at the nearest known times before and after them."""

from typing import Any, NamedTuple

import numpy as np

from bayes_mmtr.model.component import Parameters
from bayes_mmtr.model.terms import Autoregression


class States(NamedTuple):
    """The values of a process at L times, in y's units. AR(1) residuals are scaled to a weight of 1."""

    times: np.ndarray  # (L,)
    means: np.ndarray  # (L,)
    draws: np.ndarray  # (D, L)


class Neighbors(NamedTuple):
    """For each of N rows, one known state."""

    indices: np.ndarray  # (N,) into the states
    gaps: np.ndarray  # (N,) the distance to it, in the term's `gap`; infinite if there is none


class Forecast(NamedTuple):
    means: np.ndarray  # (N,)
    draws: np.ndarray  # (D, N) the conditional mean under each draw
    explained: np.ndarray  # (D, N) the fraction of the process's variance that the known states account for


def find_neighbors(known: np.ndarray, times: np.ndarray, gap: float) -> tuple[Neighbors, Neighbors]:
    """Return the last of the ascending `known` times up to each of `times`, and the first one after it."""
    after, padded = np.searchsorted(known, times, side="right"), np.concatenate([[-np.inf], known, [np.inf]])
    return (
        Neighbors(np.maximum(after - 1, 0), (times - padded[after]) / gap),
        Neighbors(np.minimum(after, len(known) - 1), (padded[after + 1] - times) / gap),
    )


def compute_forecast(term: Autoregression, parameters: Parameters, states: States, *sides: Neighbors) -> Forecast:
    """Condition on the neighbours on one or both `sides`. `parameters` holds draws (D,)."""
    rho = {term.rho_site: parameters[term.rho_site][:, None]}
    correlations = [
        np.where(gaps == 0, 1.0, term.compute_correlations(np.where(np.isfinite(gaps), gaps, 0), rho))
        for _, gaps in sides
    ]
    weights = correlations
    if len(sides) == 2:
        weights = [own * (1 - other**2) / (1 - (own * other) ** 2) for own, other in (correlations, correlations[::-1])]
    pairs = list(zip(weights, sides, strict=True))
    means: Any = sum(weight.mean(axis=0) * states.means[side.indices] for weight, side in pairs)
    draws: Any = sum(weight * states.draws[:, side.indices] for weight, side in pairs)
    return Forecast(means, draws, sum(map(np.multiply, weights, correlations, strict=True)))
