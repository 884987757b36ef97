"""Detecting noise under which weights that are learned from the residuals would bias B.

A Student t estimates a location, and group-specific residual variances move the fit toward one. Skewed noise separates
that from the mean by a multiple of the noise's scale, so the two have different slopes exactly where the noise is
skewed and its scale depends on a term. Testing both conditions (an intersection-union test: Berger 1982) has several
times the power of comparing the two estimates (Hausman 1978).
"""

import numpy as np
from scipy.special import ndtr, ndtri

from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.preprocessing.standardized import StandardizedData

SIGNIFICANCE_LEVEL = 0.05
WORKING_DF = 4.0  # ν of the Student t whose scores the tests use


def _test_symmetry(residuals: np.ndarray) -> float:
    """Return the p-value for the mean of `residuals` (N,) being their Student t location.

    The statistic is self-normalised, so fewer than four outliers cannot make it significant, however large they are.
    """
    denominators = WORKING_DF + residuals**2
    slope = np.mean((WORKING_DF - residuals**2) / denominators**2)
    differences = residuals - residuals / denominators / slope
    return float(2 * ndtr(-abs(differences.sum()) / np.linalg.norm(differences)))


def _compute_scale_statistics(data: StandardizedData, residuals: np.ndarray, column_count: int) -> np.ndarray:
    """Return a z-score (C,) for the dependence of the size of `residuals` (N,) on each column of [W, X]."""
    scores = np.log(WORKING_DF + residuals**2)
    scores -= scores.mean()
    sums = np.zeros((4, column_count))
    for chunk in iterate_chunks(len(scores), column_count):
        design, squares = data.read_columns(data.index[chunk])[:, :-1], scores[chunk] ** 2
        sums += [design.sum(axis=0), scores[chunk] @ design, squares @ design, squares @ design**2]
    means, total = sums[0] / len(scores), scores @ scores
    variances = sums[3] - 2 * means * sums[2] + means**2 * total
    return sums[1] / np.sqrt(np.where(variances > 1e-9 * sums[3], variances, np.inf))


def find_skewed_scale_column(data: StandardizedData, residuals: np.ndarray, column_count: int) -> int | None:
    """Return the column of [W, X] that scales skewed noise, or None. `residuals` (N,) follow `data.index`."""
    centered = residuals - np.median(residuals)
    if not (scale := np.median(np.abs(centered)) / ndtri(0.75)) or not column_count:
        return None
    if _test_symmetry(centered / scale) >= SIGNIFICANCE_LEVEL:
        return None
    statistics = np.abs(_compute_scale_statistics(data, centered / scale, column_count))
    return int(statistics.argmax()) if 2 * column_count * ndtr(-statistics.max()) < SIGNIFICANCE_LEVEL else None
