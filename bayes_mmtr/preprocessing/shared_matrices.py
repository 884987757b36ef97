"""The grouping factor whose levels are the distinct matrices: equal in every digit, or up to a small error."""

from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.preprocessing.arrays import flatten_rows, get_entry_values
from bayes_mmtr.preprocessing.factors import GroupingFactor, is_same_partition
from bayes_mmtr.preprocessing.labels import factorize_labels

MAX_DIMENSIONS = 32  # larger matrices are compared in a random projection
MAX_SAMPLE_SIZE, MAX_PROBE_COUNT = 8192, 64  # rows whose distances to some of them are searched for a gap
MIN_SEPARATION = 1.5  # no distance lies between that of two copies and this many times it
MAX_RELATIVE_DISTANCE = 0.5  # of two copies, over the median distance
MIN_COPIED_FRACTION = 0.5  # of the rows


def compute_matrix_digests(X: np.ndarray) -> pd.Index:
    """Return a 64-bit hash (N,) of each row of `X`, so that a saved fit can recognise matrices without storing them."""
    digests = [
        blake2b(row, digest_size=8).digest()
        for chunk in iterate_chunks(len(X), X[:1].size)
        for row in (flatten_rows(X[chunk]) + 0.0).astype("<f8", order="C")  # adding 0.0 normalises negative zeros
    ]
    return pd.Index(np.frombuffer(b"".join(digests), "<i8"))


def _project_matrices(X: np.ndarray, projection: np.ndarray) -> np.ndarray:
    return np.concatenate([flatten_rows(X[chunk]) @ projection for chunk in iterate_chunks(len(X), len(projection))])


class MatrixNeighborhoods(NamedTuple):
    """Balls that each hold the copies of one matrix."""

    projection: np.ndarray  # (P, k) from vec X to the space of the balls
    centers: np.ndarray  # (levels, k)
    radius: float

    def find_levels(self, X: np.ndarray) -> np.ndarray:
        """Return the index (N,) of each matrix's ball, or −1."""
        distances, index = KDTree(self.centers).query(_project_matrices(X, self.projection), 1, 0, 2, self.radius)
        return np.where(np.isfinite(distances), index, -1)


def _find_copy_radius(points: np.ndarray) -> float | None:
    """Return a radius within a wide gap in the distances between `points`, below which most have a neighbour."""
    distances = cdist(points[:: -(-len(points) // MAX_PROBE_COUNT)], points)
    nearest, median = np.partition(distances, 1)[:, 1], np.median(distances)
    lowest = np.quantile(nearest, MIN_COPIED_FRACTION, method="higher")
    if not 0 < lowest < MAX_RELATIVE_DISTANCE * median:
        return None
    ordered = np.unique(distances[(distances >= lowest) & (distances <= median)])
    ratios = ordered[1:] / ordered[:-1] * (ordered[:-1] < MAX_RELATIVE_DISTANCE * median)
    return float(ordered[ratios.argmax()] * ratios.max() ** 0.5) if ratios.max(initial=0) >= MIN_SEPARATION else None


def find_matrix_neighborhoods(X: np.ndarray) -> MatrixNeighborhoods | None:
    """Return the clusters of near duplicates in `X`, if they are compact and well separated."""
    rng, size = np.random.default_rng(0), X[0].size
    sample = X[np.sort(rng.permutation(len(X))[: min(MAX_SAMPLE_SIZE, max(MAX_SAMPLE_SIZE**2 // 16 // size, 2))])]
    sds = flatten_rows(sample).std(axis=0)
    basis = np.eye(size) if size <= MAX_DIMENSIONS else rng.standard_normal((size, MAX_DIMENSIONS))
    projection = basis / np.where(sds > 1e-6 * np.abs(flatten_rows(sample[:1])[0]), sds, np.inf)[:, None]
    if (radius := _find_copy_radius(_project_matrices(sample, projection))) is None:
        return None
    points, centers = _project_matrices(X, projection), []
    tree, is_covered = KDTree(points), np.zeros(len(X), dtype=bool)
    for row in np.argsort(points[:, 0], kind="stable"):
        if not is_covered[row]:
            is_covered[tree.query_ball_point(points[row], radius * (1 - 1e-9))] = True
            centers.append(points[row])
    return MatrixNeighborhoods(projection, np.array(centers), radius)


def find_shared_matrix_factor(X: np.ndarray, existing_codes: list[np.ndarray]) -> GroupingFactor | str:
    """Return the grouping factor whose levels are the distinct matrices in `X`, or the reason why there is none.

    `existing_codes` contains the level codes of the grouping factors that are already in the model.
    """
    if len(X) > 1 and (neighborhoods := find_matrix_neighborhoods(X)):
        factor = GroupingFactor(neighborhoods.find_levels(X), pd.RangeIndex(len(neighborhoods.centers)), neighborhoods)
    elif len(np.unique(get_entry_values(X, 0))) == len(X):  # avoids hashing for most data sets
        return "no matrix occurs twice"
    else:
        factor = GroupingFactor(*factorize_labels(compute_matrix_digests(X), "X"))
    if len(factor.labels) in (1, len(X)):
        return "all rows have one matrix" if len(factor.labels) == 1 else "no matrix occurs twice"
    if any(is_same_partition(factor.codes, codes) for codes in existing_codes):
        return "the distinct matrices are the levels of groups or of a declared factor"
    return factor
