"""`Problem`: what both estimators are given, on the model's scale."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from bayes_mmtr.linalg.factors import INTERCEPT_COLUMNS, MATRIX_COLUMNS, Columns
from bayes_mmtr.linalg.layout import Blocks
from bayes_mmtr.model.component import Component, PriorContext
from bayes_mmtr.model.model import Model
from bayes_mmtr.model.terms import RandomTerm
from bayes_mmtr.preprocessing.standardized import StandardizedData
from bayes_mmtr.preprocessing.ties import Ties

INITIAL_MAX_RANK = 5  # the default maximum rank starts here, and grows while the fit reaches it
MAX_RANK_GROWTH = 0.5
MAX_RANK_PRODUCT = 150  # growth stops before the maximum ranks multiply to more than this


class Problem(NamedTuple):
    data: StandardizedData
    model: Model
    optional: tuple[Component, ...]  # what selection may add
    blocks: Blocks  # the compressed rows, neither weighted nor whitened
    context: PriorContext
    unpenalized_count: int  # K, the first columns of the blocks' rows
    rank_limits: tuple[int, ...]  # how far each maximum rank may grow
    ties: Ties
    is_automatic: bool = False  # whether cluster-robust variances may override the model's
    skewed_column: int | None = None  # the column of [W, X] that scales skewed noise, if selection found one
    excludes_slopes: bool = False  # whether such noise is all that could pass for random slopes
    has_transient_slopes: bool = False  # whether slopes were excluded because they do not replicate within groups
    skipped: tuple[RandomTerm, ...] = ()  # optional terms that show a sign, but are too costly to try

    @property
    def max_ranks(self) -> tuple[int, ...]:
        """S_k; zeros for no Kronecker slopes."""
        return self.context.max_ranks

    @property
    def z_shape(self) -> tuple[int, ...]:
        return self.context.design_shapes[MATRIX_COLUMNS]

    @property
    def row_count(self) -> int:
        return len(self.data.index)

    @property
    def group_count(self) -> int:
        return int(np.count_nonzero(np.bincount(self.data.groups[self.data.index])))

    @property
    def coefficient_count(self) -> int:
        """C = K + P, the length of β."""
        return self.context.coefficient_count

    @property
    def entry_mask(self) -> np.ndarray:
        """(C,) 1 for B's entries, and 0 for the unpenalised terms."""
        return (np.arange(self.coefficient_count) >= self.unpenalized_count) * 1.0

    def with_max_ranks(self, max_ranks: tuple[int, ...]) -> Problem:
        return self._replace(context=self.context._replace(max_ranks=max_ranks))

    def without_slopes(self) -> Problem:
        zeros = (0,) * len(self.max_ranks)
        return self.with_max_ranks(zeros)._replace(rank_limits=zeros)

    def with_selected_model(self, model: Model) -> Problem:
        """Return this problem with nothing left to select but the ranks and the entries."""
        if model.slopes and not any(self.max_ranks):
            model = model.with_component(model.slopes, False)
        return self._replace(model=model, optional=())

    def with_data(self, data: StandardizedData) -> Problem:
        return self._replace(data=data, blocks=data.compress(data.build_reader(data.index), Model(self.model.family)))

    def with_group_designs(self, columns: Iterable[Columns]) -> Problem:
        """Return this problem with its rows compressed for terms of `groups` with these `columns` and the intercept."""
        shapes = self.context.design_shapes
        widths = {each: prod(shapes[each]) for each in sorted({*columns, INTERCEPT_COLUMNS})}
        return self if widths == self.data.group_designs else self.with_data(replace(self.data, group_designs=widths))

    def select_rows(self, mask: np.ndarray) -> Problem:
        data, (y, _, offset, _) = self.data.select_rows(mask), self.data.observations
        return self.with_data(data)._replace(ties=Ties.from_response((y - offset)[data.index], data.groups[data.index]))

    def grow_max_ranks(self, certainties: Sequence[float]) -> tuple[int, ...]:
        """Return larger maximum ranks, the more so the more certain it is (0 to 1) that an axis has reached its own."""
        triples = zip(self.max_ranks, self.rank_limits, certainties, strict=True)
        grown = tuple(min(rank + ceil(rank * MAX_RANK_GROWTH * certainty), limit) for rank, limit, certainty in triples)
        return grown if prod(grown) <= MAX_RANK_PRODUCT else self.max_ranks
