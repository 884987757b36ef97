"""Random intercepts: of the groups, of a declared factor, of rows that share a matrix, and of single rows."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from bayes_mmtr.model.component import PriorContext
from bayes_mmtr.model.terms.base import ROW, RandomTerm

MATRIX = "matrix"  # the factor whose levels are the distinct matrices


class GroupIntercept(RandomTerm):
    """a_i ~ N(0, θ²τ²)."""

    name = "intercept"
    label = ("groups", "intercept")

    def with_context(self, context: PriorContext) -> Self:
        return self.replace(
            prior_scale=np.float64(context.intercept_scale / context.row_scale), design_norm=np.float64(1)
        )

    def describe(self, estimates: Mapping[str, Any]) -> str:
        return ""


class ClusterIntercept(RandomTerm):
    """u_f ~ N(0, σ_f²) for each level of a factor in `clusters`."""

    stacked_variance = ("cluster_variance", "factor")

    def __init__(self, factor: str) -> None:
        super().__init__(f"clusters[{factor!r}]", factor=factor)

    @property
    def label(self) -> tuple[str, str]:
        return self.factor, "intercept"

    def describe(self, estimates: Mapping[str, Any]) -> str:
        return ""


class MatrixIntercept(ClusterIntercept):
    """An effect that rows with the same X share, beyond what X explains."""

    name = "shared_matrix"

    def __init__(self, factor: str = MATRIX) -> None:
        self.factor = factor

    def describe(self, estimates: Mapping[str, Any]) -> str:
        ending = f"for {count:,} matrices" if (count := estimates["level_count"]) else "which was not saved"
        return f"Shared matrices: rows with the same X share an effect, {ending}."


class RowIntercept(RandomTerm):
    """An independent effect for each row: the overdispersion of a family that has no parameter for it."""

    name = "row_effect"
    factor = ROW
    label = ("row", "intercept")
    variance_name = "row_variance"

    def describe(self, estimates: Mapping[str, Any]) -> str:
        return f"Overdispersion: each row has an effect of its own, with a variance of {estimates['variance']:.3g}."
