"""Encoding of a binary response that is given as two labels, such as "no" and "yes"."""

from typing import Any

import numpy as np
import pandas as pd

from bayes_mmtr.data.containers import to_numpy_or_pandas
from bayes_mmtr.data.label_normalization import describe_near_duplicates, is_missing_marker, sort_labels
from bayes_mmtr.preprocessing.labels import find_label_indices, format_truncated, read_labels


def _is_text(y: Any) -> bool:
    return pd.api.types.infer_dtype(np.ravel(y)) == "string"


def find_response_labels(y: Any) -> tuple[str, ...]:
    """Return (failure, success) for a `y` of text, or () for numbers. The order is a Categorical's, or alphabetical."""
    if not _is_text(y := to_numpy_or_pandas(y)):
        return ()
    labels = read_labels(y, "y").unique()
    if pd.to_numeric(labels, errors="coerce").notna().sum() > 2:  # numbers that were stored as text
        return ()
    if markers := [label for label in labels if label == "NA" or is_missing_marker(label)]:
        raise ValueError(f"y holds {markers[0]!r}, which marks a missing value. Remove those rows from every argument.")
    if len(labels) != 2 or describe_near_duplicates("y", labels):
        raise ValueError(
            f"y must hold numbers, or two distinct labels for a binary response, not "
            f"{format_truncated([*map(repr, labels)])}."
        )
    if isinstance(dtype := getattr(y, "dtype", None), pd.CategoricalDtype):
        return tuple(str(label) for label in dtype.categories if label in labels)
    return tuple(sort_labels(map(str, labels)))


def encode_response(y: Any, labels: tuple[str, ...]) -> Any:
    """Return `y` as 0 and 1 if it holds the fit's response `labels`, and otherwise unchanged."""
    if not (labels and _is_text(y := to_numpy_or_pandas(y))):
        return y
    row_labels = read_labels(y, "y")
    if ((codes := find_label_indices(row_labels, pd.Index(labels), "y")) < 0).any():
        raise ValueError(
            f"y has the label {row_labels[codes < 0][0]!r}, but the fit's are {labels[0]!r} and {labels[1]!r}."
        )
    return codes
