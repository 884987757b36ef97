"""The designs of random terms: which of the user's columns they take, and how those are standardised."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from bayes_mmtr.linalg.factors import MATRIX_COLUMNS, Columns
from bayes_mmtr.preprocessing.arrays import flatten_rows
from bayes_mmtr.preprocessing.scaling import Scaling
from bayes_mmtr.preprocessing.schema import Rows, Schema


class DesignScaling(NamedTuple):
    """A design of q columns. Results keep effects in the units that `read_centered` gives."""

    indices: np.ndarray | None  # (q,) into [1, covariates]; None for the entries of Z
    center: np.ndarray  # (q,)
    multipliers: np.ndarray | float  # (q,) 1 but for an entry of Z that has a unit of its own
    weights: tuple[np.ndarray, ...]  # along each axis, the further multipliers that standardise it
    norm: float  # the length of a typical standardised row

    @classmethod
    def from_columns(cls, columns: Columns, schema: Schema, scaling: Scaling) -> DesignScaling:
        if columns == MATRIX_COLUMNS:
            return cls(None, scaling.z_centre.ravel(), scaling.z_strays.ravel(), scaling.z_weights, scaling.z_norm)
        names = ["intercept", *schema.terms]
        if not columns or (unknown := [name for name in columns if name not in names]):
            raise ValueError(f"A term's columns must be ('X',), or some of {names}, not {columns and unknown}.")
        indices = np.array([names.index(name) for name in columns])
        weights = np.where(indices == 0, 1.0, scaling.weight[indices])
        return cls(indices, scaling.centre[indices], 1.0, (weights,), float(np.count_nonzero(weights) ** 0.5) or 1.0)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.weights))

    @property
    def flat_weights(self) -> np.ndarray:
        return reduce(np.multiply.outer, self.weights).ravel()

    def read_centered(self, rows: Rows, index: np.ndarray | slice) -> np.ndarray:
        """Return the design (len(index), q) before its `weights`."""
        if self.indices is None:
            return (flatten_rows(rows.Z[index]) - self.center) * self.multipliers
        covariates = rows.W[index]
        return np.column_stack([np.ones(len(covariates)), covariates])[:, self.indices] - self.center

    def read_standardized(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        return self.read_centered(rows, index) * self.flat_weights
