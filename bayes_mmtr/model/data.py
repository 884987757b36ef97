"""`ModelData`: every row of a data set, for models whose rows are weighted or whitened differently in each draw."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax

from bayes_mmtr.linalg.backend import Array, sum_by_index
from bayes_mmtr.linalg.compression import Compression
from bayes_mmtr.linalg.layout import Blocks
from bayes_mmtr.linalg.levels import LevelDesign


class Observations(NamedTuple):
    """The response as it was given. Each array is (N,)."""

    y: Array
    trials: Array
    offset: Array
    weights: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModelData:
    """Rows in order of group and time.

    For a family without a residual scale, the response in `blocks` and the `weights` are pseudo-observations.
    """

    group_count: int = field(metadata={"static": True})
    blocks: Blocks  # neither compressed nor whitened. The response leaves out the offset
    groups: Array  # (N,)
    weights: Array  # (N,) known precisions
    gaps: Array  # (N,) the time since the previous row, in median gaps; 0 for a group's first row
    levels: LevelDesign
    observations: Observations
    compression: Compression | None = None  # of the whitened rows, if they are the same in every draw

    def sum_by_group(self, values: Array) -> Array:
        """Return the sums (n,) of `values` (N,)."""
        return sum_by_index(values, self.groups, self.group_count)
