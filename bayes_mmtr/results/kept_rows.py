"""The training rows that a fit stores for its residuals and model checks."""

import zlib
from typing import NamedTuple

import numpy as np

from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.preprocessing.schema import Rows
from bayes_mmtr.preprocessing.training import Training
from bayes_mmtr.results.predictor import Predictor

NUMERIC_FIELDS = ("time", "offset", "trials", "weights")
MAX_COPY_BYTES = 1 << 26  # an X or Z of this size or larger is stored by reference, with a checksum


def _compute_checksum(array: np.ndarray) -> int:
    checksum = 0
    for chunk in iterate_chunks(len(array), array[:1].size):
        checksum = zlib.crc32(np.ascontiguousarray(array[chunk]).data, checksum)
    return checksum


class StoredRows(NamedTuple):
    """The training rows, with the labels of groups and clusters replaced by indices."""

    X: np.ndarray
    Z: np.ndarray | None  # None if Z is X
    W: np.ndarray
    y: np.ndarray
    groups: np.ndarray  # (N,) indices into the known groups
    clusters: dict[str, np.ndarray]  # (N,) indices into each declared factor's known levels
    numbers: dict[str, np.ndarray]  # (N,) the time, offset, trials and weights, if they were passed
    checksums: dict[str, int]  # CRC-32 of X and Z, if they are references to the user's arrays

    @classmethod
    def from_training(cls, training: Training) -> StoredRows:
        rows = training.rows
        arrays = {"X": rows.X} if rows.Z is rows.X else {"X": rows.X, "Z": rows.Z}
        checksums = {name: _compute_checksum(array) for name, array in arrays.items() if array.nbytes >= MAX_COPY_BYTES}
        stored_arrays = {name: array if name in checksums else array.copy() for name, array in arrays.items()}
        clusters = {name: training.specification.grouping_factors[name].codes for name in rows.clusters}
        numbers = {name: values for name in NUMERIC_FIELDS if (values := getattr(rows, name)) is not None}
        return cls(
            stored_arrays["X"], stored_arrays.get("Z"), rows.W, rows.y, training.codes, clusters, numbers, checksums
        )

    def validate_checksums(self) -> StoredRows:
        """Raise ValueError if X or Z was modified after the fit. Otherwise return the rows without checksums."""
        for name, checksum in self.checksums.items():
            if _compute_checksum(getattr(self, name)) != checksum:
                raise ValueError(
                    f"{name} has changed since the fit, which did not copy it because it is large. "
                    "Restore its values, or fit again."
                )
        return self._replace(checksums={})

    def to_rows(self, predictor: Predictor) -> Rows:
        X, Z, W, y, groups, clusters, numbers, _ = self.validate_checksums()
        labels = {name: predictor.levels[name][codes] for name, codes in clusters.items()}
        return Rows(X, X if Z is None else Z, W, y, predictor.groups[groups], labels, **numbers)
