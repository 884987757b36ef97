"""The rows on the model's scale, and the Gaussian regression that they give under one weighting."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bayes_mmtr.linalg.compression import RowReader, compress_stream, split_designs
from bayes_mmtr.linalg.factors import Columns
from bayes_mmtr.linalg.layout import Blocks, build_layout
from bayes_mmtr.linalg.levels import LevelDesign
from bayes_mmtr.linalg.whitening import WhiteningOperator
from bayes_mmtr.model.component import Parameters
from bayes_mmtr.model.data import ModelData, Observations
from bayes_mmtr.model.model import Model
from bayes_mmtr.model.pseudo_observations import PseudoObservations
from bayes_mmtr.model.scale_mixture import RowWeights
from bayes_mmtr.model.terms import GROUPS, ROW, TIME, AutoregressiveTerm, RandomTerm
from bayes_mmtr.model.terms.serial import TICKS_PER_GAP
from bayes_mmtr.preprocessing.factors import is_nested_in
from bayes_mmtr.preprocessing.schema import Rows
from bayes_mmtr.preprocessing.times import TimeOrderedRows, compute_row_numbers


class Weighting(NamedTuple):
    """The rows' fitted weights, which make a point estimate's model Gaussian. Arrays are in the user's order."""

    mixtures: dict[str, RowWeights] = {}  # by the scale mixture's name  # noqa: RUF012
    pseudo_observations: PseudoObservations | None = None  # for a family without a residual scale

    def compute_precisions(self, excluded: str = "") -> np.ndarray | float:
        """Return the product of the scale mixtures' precisions (N,), without the one that is `excluded`."""
        return prod((weights.precisions for name, weights in self.mixtures.items() if name != excluded), start=1.0)


@dataclass(frozen=True)
class StandardizedData:
    """Arrays are (N,), in the user's order, and cover all rows even where `index` selects some."""

    read_columns: Callable[[np.ndarray], np.ndarray]  # from row indices to their [W, X, y]
    read_design: Callable[[Columns, np.ndarray], np.ndarray]
    group_designs: dict[Columns, int]  # the width of each design that a term of `groups` may have
    index: np.ndarray  # the rows in use, in order of group and y, so that nothing depends on the order given
    groups: np.ndarray
    grouping_factors: dict[str, np.ndarray]  # each row's level in every other factor; −1 for none
    time_ticks: np.ndarray  # the labels of the levels of `TIME`
    time: np.ndarray | None  # in median gaps
    observations: Observations
    noise_floor: float  # a variance that no fit can explain

    @classmethod
    def from_rows(
        cls,
        rows: Rows,
        read_columns: Callable[[np.ndarray], np.ndarray],
        read_design: Callable[[Columns, np.ndarray], np.ndarray],
        group_designs: dict[Columns, int],
        groups: np.ndarray,
        grouping_factors: dict[str, np.ndarray],
        time_ticks: ArrayLike,
        gap: float | None,
        noise_floor: float = 0.0,
    ) -> StandardizedData:
        """`gap` is the median time between a group's rows, or None where the rows have no order."""
        time = None if gap is None else (compute_row_numbers(groups) if rows.time is None else rows.time) / gap
        observations = Observations(rows.y, *map(rows.get_or_default, ("trials", "offset", "weights")))
        index = np.lexsort((rows.y, groups))
        return cls(
            read_columns,
            read_design,
            group_designs,
            index,
            groups,
            grouping_factors,
            np.asarray(time_ticks),
            time,
            observations,
            noise_floor,
        )

    def select_rows(self, mask: np.ndarray) -> StandardizedData:
        return replace(self, index=self.index[mask[self.index]])

    @property
    def design_width(self) -> int:
        return sum(self.group_designs.values())

    @cached_property
    def _time_order(self) -> TimeOrderedRows:
        assert self.time is not None
        return TimeOrderedRows.from_times(self.index, self.groups, self.time)

    def get_order(self, model: Model) -> TimeOrderedRows:
        """Return the order in which `model` takes the rows."""
        return self._time_order if model.serial_process else TimeOrderedRows(self.index, np.zeros(len(self.index)))

    def get_codes(self, factor: str) -> np.ndarray:
        return self.groups if factor == GROUPS else self.grouping_factors[factor]

    def count_levels(self, model: Model) -> list[int]:
        """Return the number of levels of each of `model.level_terms`."""
        return [int(self.grouping_factors[term.factor].max()) + 1 for term in model.level_terms]

    def find_owners(self, model: Model) -> np.ndarray:
        """Return the group (q,) of each column of the level design, or −1 in a term that links groups."""
        owners = [np.zeros(0, dtype=int)]
        for term, count in zip(model.level_terms, self.count_levels(model), strict=True):
            codes, of_levels = self.grouping_factors[term.factor], np.full(count, -1)
            if term.factor != TIME and is_nested_in(codes, self.groups):
                of_levels[codes] = self.groups
            owners.append(np.repeat(of_levels, prod(term.shape)))
        return np.concatenate(owners)

    def build_level_design(self, model: Model) -> LevelDesign:
        index = self.get_order(model).rows
        sizes = [
            count * prod(term.shape) for count, term in zip(self.count_levels(model), model.level_terms, strict=True)
        ]
        columns, values = [np.zeros((len(index), 0), dtype=int)], [np.zeros((len(index), 0))]
        for k, term in enumerate(model.level_terms):
            codes, width = self.grouping_factors[term.factor][index, None], prod(term.shape)
            columns.append(np.where(codes < 0, sum(sizes), sum(sizes[:k]) + codes * width + np.arange(width)))
            values.append(self.read_design(term.columns, index))
        gaps = np.concatenate([np.zeros(0), *map(self._compute_level_gaps, model.level_terms, sizes, strict=True)])
        return LevelDesign(np.hstack(columns), np.hstack(values), np.repeat(np.arange(len(sizes)), sizes), gaps)

    @cached_property
    def _row_gaps(self) -> np.ndarray:
        """The gaps of all rows, in use or not."""
        assert self.time is not None
        return TimeOrderedRows.from_times(np.arange(len(self.groups)), self.groups, self.time).gaps

    def _compute_level_gaps(self, term: RandomTerm, size: int) -> np.ndarray:
        if not (isinstance(term, AutoregressiveTerm) and size):
            return np.zeros(size)
        if term.factor == ROW:
            return self._row_gaps
        return np.diff(self.time_ticks[:size], prepend=self.time_ticks[0]) / TICKS_PER_GAP

    def initialize_weighting(self, model: Model, parameters: Parameters) -> Weighting:
        if model.family.has_residual_scale:
            return Weighting()
        y, trials, offset, _ = self.observations
        eta = model.family.compute_start(y, parameters, trials) - offset
        return Weighting({}, PseudoObservations.from_moments(model.family, parameters, self.observations, eta, 0 * eta))

    def build_whitening(self, model: Model, parameters: Parameters, weighting: Weighting) -> WhiteningOperator:
        """Its `log_determinants` count all that `weighting` adds to each row's deviance."""
        (index, gaps), pseudo = self.get_order(model), weighting.pseudo_observations
        weights = self.observations.weights if pseudo is None else pseudo.weights
        deviances = sum(each.deviances[index] for each in (*weighting.mixtures.values(), pseudo) if each is not None)
        precisions = np.broadcast_to(weighting.compute_precisions(), weights.shape)[index]
        whitening = model.build_whitening(weights[index], gaps, parameters, precisions)
        return whitening._replace(log_determinants=whitening.log_determinants + deviances)

    def build_reader(
        self, order: np.ndarray, whitening: WhiteningOperator | None = None, response: np.ndarray | None = None
    ) -> RowReader:
        """Return a reader of [designs, W, X, y] at indices into `order`, with an optional `whitening` and `response`.

        The indices of one group must be consecutive.
        """

        def read_unwhitened(indices: np.ndarray) -> np.ndarray:
            index = order[indices]
            rows = np.hstack(
                [*(self.read_design(columns, index) for columns in self.group_designs), self.read_columns(index)]
            )
            if response is not None:
                rows[:, -1] = response[index]
            return rows

        return read_unwhitened if whitening is None else whitening.wrap_reader(read_unwhitened)

    def compress(self, read_rows: RowReader, model: Model) -> Blocks:
        noise_floor = self.noise_floor * model.family.has_residual_scale
        return compress_stream(
            read_rows, self.groups[self.index], self.group_designs, noise_floor, model.isotropic_design
        )

    def find_nested_levels(self, model: Model) -> np.ndarray:
        """Return the columns of the level design (n, T) that only each group has, padded with their count."""
        (columns, _, terms, _), groups = self.build_level_design(model), self.groups[self.index]
        levels, owners = np.divmod(np.unique(columns * len(groups) + groups[:, None]), len(groups))
        is_nested = np.bincount(levels)[levels] == 1
        slots = compute_row_numbers(owners[is_nested]).astype(int)
        table = np.full((groups.max() + 1, slots.max(initial=-1) + 1), len(terms))
        table[owners[is_nested], slots] = levels[is_nested]
        return table

    def to_model_data(self, model: Model, weighting: Weighting) -> ModelData:
        (index, gaps), pseudo = self.get_order(model), weighting.pseudo_observations
        rows = self.build_reader(index, response=pseudo and pseudo.response)(np.arange(len(index)))
        designs, columns = split_designs(rows, self.group_designs)
        return ModelData(
            group_count=int(self.groups.max()) + 1,
            blocks=Blocks(columns.copy(), build_layout(designs, self.groups[index])),
            groups=self.groups[index],
            weights=(self.observations.weights if pseudo is None else pseudo.weights)[index],
            gaps=gaps,
            levels=self.build_level_design(model),
            observations=Observations(*(values[index] for values in self.observations)),
        )
