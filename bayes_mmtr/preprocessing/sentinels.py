"""Detection of missing-value sentinels, such as −999 in a covariate or "#N/A" among the group labels."""

from collections.abc import Sequence

import numpy as np

from bayes_mmtr.data.label_normalization import is_missing_identifier
from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.preprocessing.arrays import flatten_rows, get_entry_names, get_entry_values
from bayes_mmtr.preprocessing.labels import format_truncated
from bayes_mmtr.preprocessing.schema import Rows, Schema

SENTINELS = (-99.0, -99.9, -999.0, -999.9, -999.99, -9999.0, -99999.0, 999.0, 999.9, 9999.0, 99999.0)
# The minimum ratio of the largest to the second-largest distance from the median, for a sentinel and for other values.
SENTINEL_DISTANCE_RATIO, OUTLIER_DISTANCE_RATIO = 3.0, 20.0
MAX_ORDINARY_DEVIATIONS = 10.0  # in median absolute deviations; an entry whose other values exceed it is skewed
MIN_DISTINCT_VALUES = 11  # fewer may be the levels of a design, such as doses
MEDIAN_SAMPLE_SIZE = 200


def _find_outlying_rows(values: np.ndarray, median: float, deviation: float) -> np.ndarray:
    """Return the rows of the one value in `values` (N,) that is far outside all the others, or no rows."""
    distances = np.abs(values - median)
    is_furthest = distances == distances.max()
    next_distance, distinct_count = distances[~is_furthest].max(initial=0), len(np.unique(values))
    if values[is_furthest][0] in SENTINELS:
        is_outlier = distinct_count > 2 and distances.max() > SENTINEL_DISTANCE_RATIO * next_distance
    else:
        is_ordinary = distinct_count >= MIN_DISTINCT_VALUES and next_distance < MAX_ORDINARY_DEVIATIONS * deviation
        is_outlier = is_ordinary and distances.max() > OUTLIER_DISTANCE_RATIO * next_distance
    return np.flatnonzero(is_furthest & is_outlier)


def _validate_entries(array: np.ndarray, names: Sequence[str]) -> None:
    """Raise ValueError if an entry of `array` (N, …) has an outlying value."""
    sample = flatten_rows(array[:: 1 + len(array) // MEDIAN_SAMPLE_SIZE])
    medians = np.median(sample, axis=0)
    deviations = np.median(np.abs(sample - medians), axis=0)
    minima, maxima = sample.min(axis=0), sample.max(axis=0)
    for chunk in iterate_chunks(len(array), len(medians)):
        values = flatten_rows(array[chunk])
        minima, maxima = np.minimum(minima, values.min(axis=0)), np.maximum(maxima, values.max(axis=0))
    is_far = (np.maximum(maxima - medians, medians - minima) > OUTLIER_DISTANCE_RATIO * deviations) & (deviations > 0)
    for entry in np.flatnonzero(is_far | np.isin(minima, SENTINELS) | np.isin(maxima, SENTINELS)).tolist():
        values = get_entry_values(array, entry)
        if len(outlying_rows := _find_outlying_rows(values, medians[entry], deviations[entry])):
            other_values = np.delete(values, outlying_rows)
            raise ValueError(
                f"{names[entry]} is {values[outlying_rows[0]]:g} in rows {format_truncated(outlying_rows)} (counting "
                f"from 0), and otherwise between {other_values.min():.3g} and {other_values.max():.3g}. That value "
                "alone would determine the term's effect. If it codes a missing value or is an error, correct it or "
                "remove those rows; if it is real, transform the term."
            )


def validate_outlying_values(schema: Schema, rows: Rows) -> None:
    """Raise ValueError if an entry of X or Z, a covariate or the offset has an isolated extreme value such as −999."""
    _validate_entries(rows.X, schema.column_names[1 + len(schema.terms) :].tolist())
    if rows.Z is not rows.X:
        _validate_entries(rows.Z, [f"Z[{name}]" for name in get_entry_names(schema.z_axes, np.arange(rows.Z[0].size))])
    if schema.terms:
        _validate_entries(rows.W, [f"covariates column {term!r}" for term in schema.terms])
    if rows.offset is not None:
        _validate_entries(rows.offset[:, None], ["offset"])


def validate_identifiers(rows: Rows) -> None:
    """Raise ValueError if a group or cluster label is a missing-value marker, whose rows would form one level."""
    grouping_factors = {"groups": rows.groups} | {
        f"clusters[{name!r}]": labels for name, labels in rows.clusters.items()
    }
    for name, labels in grouping_factors.items():
        if labels is not None and (markers := [label for label in labels.unique() if is_missing_identifier(label)]):
            raise ValueError(
                f"{name} has missing labels, written {markers[0]!r}, in rows "
                f"{format_truncated(np.flatnonzero(labels == markers[0]))} (counting from 0). Supply them, or remove "
                "those rows from every argument."
            )
