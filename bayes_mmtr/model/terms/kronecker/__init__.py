"""The paper's random slopes: A_i = C_i ×_1 L_1 ⋯ ×_d L_d, with a rank for each axis."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import numpyro
import numpyro.distributions as dist
import scipy.special

from bayes_mmtr.linalg.backend import Array, get_namespace
from bayes_mmtr.linalg.factors import MATRIX_COLUMNS, Factor, KroneckerFactor
from bayes_mmtr.model.component import Parameters, PriorContext
from bayes_mmtr.model.terms.base import RandomTerm
from bayes_mmtr.model.terms.kronecker import prior

type Ranks = tuple[int, ...]

FIRST_RANK = 3  # a mode of low rank is found more reliably from above, so the search starts here


class AxisSites(NamedTuple):
    """One axis's site names, and the prior probabilities of its ranks 1..S_k."""

    columns: str
    gate: str
    rank: str
    unit_factor: str
    probabilities: Array


class KroneckerSlopes(RandomTerm):
    """In a point estimate its parameter is the tuple of the L_k, which is empty at rank 0."""

    name = "slopes"
    columns = MATRIX_COLUMNS
    variance_name = "effect_variance"
    traced_fields = ("prior_scale", "design_norm", "zero_probability", "rank_probabilities")
    zero_probability: Array = prior.RANK_ZERO_PROBABILITY
    rank_probabilities: tuple[Array, ...] = ()

    def with_context(self, context: PriorContext) -> Self:
        zero, probabilities = prior.compute_rank_probabilities(context.rank_prior, context.max_ranks)
        return self.replace(
            shape=context.design_shapes[self.columns],
            prior_scale=np.float64((context.slope_scale or prior.DEFAULT_SLOPE_SCALE) * context.link_noise_sd),
            design_norm=np.float64(context.entry_scale),  # of one entry, since each L_k has unit norm
            zero_probability=np.float64(zero),
            rank_probabilities=probabilities,
        )

    def list_axes(self) -> list[AxisSites]:
        return [
            AxisSites(f"w{k}", f"gate{k}", f"rank{k}", f"unit{k}", p) for k, p in enumerate(self.rank_probabilities, 1)
        ]

    def compute_ratio(self, gate: Array) -> Array:
        special = jax.scipy.special if get_namespace(gate) is jnp else scipy.special
        return self.prior_scale * prior.compute_size_quantile(special.ndtr(-gate) / (1 - self.zero_probability))

    def compute_gate(self, ratio: Array, current: Array = 1.0) -> Array:
        """Without slopes the gate stays as it is."""
        xp = get_namespace(ratio, current)
        tail = prior.compute_size_tail_probability(xp.where(ratio > 0, ratio, 1.0) / self.prior_scale)
        gate = -(jax.scipy.special if xp is jnp else scipy.special).ndtri((1 - self.zero_probability) * tail)
        return xp.where(ratio > 0, gate, current)

    def get_initial_ratio(self) -> float:
        return 0.15 * self.prior_scale

    def sample_factor(self, ratio: Array) -> Factor:
        units = []
        for axis, size in zip(self.list_axes(), self.shape, strict=True):
            position = prior.compute_rank_position(numpyro.sample(axis.gate, dist.Normal()), axis.probabilities)
            w = numpyro.sample(axis.columns, prior.get_column_prior(size, len(axis.probabilities)))
            L = w * prior.compute_column_gates(position, len(axis.probabilities))
            units.append(numpyro.deterministic(axis.unit_factor, L / jnp.sqrt((L**2).sum())))
            numpyro.deterministic(axis.rank, jnp.where(ratio > 0, jnp.ceil(position), 0))
        return KroneckerFactor(self.columns, tuple(units)).scale(
            numpyro.deterministic(self.sd_site, ratio / self.design_norm)
        )

    def read_factor(self, sites: Parameters) -> Factor:
        units = tuple(sites[f"unit{k}"] for k in range(1, len(self.shape) + 1))
        return KroneckerFactor(self.columns, units).scale(sites[self.sd_site])

    def build_factor(self, parameters: Parameters) -> Factor:
        return KroneckerFactor(self.columns, parameters[self.name])

    def describe(self, estimates: Mapping[str, Any]) -> str:
        return ""

    def list_neighbors(
        self, scores: Mapping[Ranks, float], max_ranks: Ranks, margin: float, descend: bool, by_axis: bool
    ) -> Iterator[tuple[Ranks, Ranks]]:
        """Yield the ranks to fit next, each after the fitted ranks to start from, given the `scores` of those so far.

        To `descend` is to step all ranks down together from `FIRST_RANK` to 1. They step up together while the highest
        are within `margin` of the best score, since weak components may only show together. `by_axis` adds the steps of
        single axes from the best ranks.
        """
        best, highest = min(scores, key=scores.__getitem__), max(scores, key=sum)
        lowest = min((ranks for ranks in scores if any(ranks)), key=sum, default=None)

        def clip(ranks: Any) -> Ranks:
            return tuple(map(int, np.minimum(ranks, max_ranks)))

        if descend and lowest is None:
            yield from ((best, clip(FIRST_RANK)), (best, clip(1)))
        elif descend and lowest is not None and max(lowest) > 1:
            yield lowest, clip(np.minimum(lowest, max(lowest) - 1))
        if (not descend or max(highest) >= FIRST_RANK) and scores[highest] < scores[best] + margin:
            yield highest, clip(np.add(highest, 1))
        for sign, step in product((1, -1), np.eye(len(best), dtype=int)) if by_axis and any(best) else ():
            if all(ranks := clip(best + sign * step)):
                above = [other for other in scores if (np.array(other) >= ranks).all()]
                yield min(above, key=sum, default=best), ranks
