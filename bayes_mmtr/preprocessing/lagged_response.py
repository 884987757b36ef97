"""Detection of terms that are a lagged response. They correlate with the random intercept, which biases them."""

import numpy as np
from scipy.stats import rankdata

from bayes_mmtr.preprocessing.scaling import build_full_design
from bayes_mmtr.preprocessing.schema import Rows
from bayes_mmtr.preprocessing.times import compute_row_numbers

MAX_LAG = 3  # in rows
MIN_PAIRS, MAX_PAIRS = 20, 200  # pairs of a row and an earlier row of its group
MIN_RANK_CORRELATION = 0.999


def _standardize_ranks(values: np.ndarray) -> np.ndarray:
    """Return the ranks of each column of `values` (pairs, columns), centred and of unit length. A constant gives 0."""
    centered = rankdata(values, axis=0) - (len(values) + 1) / 2
    return centered / np.maximum(np.linalg.norm(centered, axis=0), 1e-300)


def find_lagged_responses(rows: Rows, groups: np.ndarray) -> np.ndarray:
    """Return the indices in [1, covariates, vec X] of the terms that are a monotone function of an earlier y.

    Only rows where y differs from the lagged y are compared: elsewhere, a copy of the current y would match too.
    """
    order = np.lexsort((compute_row_numbers(groups) if rows.time is None else rows.time, groups))
    lagged_columns: list[int] = []
    for lag in range(1, MAX_LAG + 1):
        earlier, later = order[:-lag], order[lag:]
        pairs = np.flatnonzero((groups[earlier] == groups[later]) & (rows.y[earlier] != rows.y[later]))
        if len(pairs) >= MIN_PAIRS:
            pairs = pairs[:: 1 + len(pairs) // MAX_PAIRS]
            ranks = _standardize_ranks(np.column_stack([build_full_design(rows, later[pairs]), rows.y[earlier[pairs]]]))
            lagged_columns.extend(np.flatnonzero(ranks[:, -1] @ ranks[:, :-1] > MIN_RANK_CORRELATION))
    return np.unique(lagged_columns).astype(int)
