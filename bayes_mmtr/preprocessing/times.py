"""Parsing of `time` and ordering of each group's rows, for serial correlation."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_mmtr.data.containers import to_numpy_or_pandas
from bayes_mmtr.data.dates import parse_compact_dates
from bayes_mmtr.preprocessing.arrays import to_numeric_array, validate_finite
from bayes_mmtr.preprocessing.labels import format_truncated

DAY = pd.Timedelta(days=1)
MIN_SORTED_RUN_LENGTH = 15  # mean length of the monotone runs of y; a random walk has 2


def _parse_time(time: Any) -> pd.Index:
    """Return `time` (N,) as numbers, or as durations. Dates become durations since 1970-01-01."""
    if np.ndim(time := to_numpy_or_pandas(time)) > 1:
        raise ValueError(f"time must hold one value per row, but has shape {np.shape(time)}.")
    values = pd.Index(np.atleast_1d(time) if np.ndim(time) == 0 or hasattr(time, "dims") else time)
    if len(missing_rows := np.flatnonzero(values.isna())):
        raise ValueError(f"time has missing values, in rows {format_truncated(missing_rows)} (counting from 0).")
    if values.dtype.kind in "iuf" and (dates := parse_compact_dates(values.to_numpy(), "time")) is not None:
        values = pd.Index(dates)
    inferred_dtype = pd.api.types.infer_dtype(values)
    if inferred_dtype == "period":
        values = pd.PeriodIndex(values).to_timestamp()
    elif inferred_dtype == "string":
        try:
            values = pd.to_datetime(values, format="ISO8601", utc=True)
        except ValueError:
            raise ValueError(f"time must hold numbers or dates, not text such as {values[0]!r}.") from None
    if inferred_dtype in ("period", "string") or inferred_dtype.startswith("date"):
        values = pd.to_datetime(values, utc=True) - pd.Timestamp(0, tz="UTC")
    return pd.to_timedelta(values) if values.inferred_type.startswith("timedelta") else values


def contains_dates(time: Any) -> bool:
    """Return whether `time` holds dates or durations, as opposed to plain numbers."""
    return isinstance(_parse_time(time), pd.TimedeltaIndex)


def read_time(time: Any) -> np.ndarray:
    """Return `time` as float64 (N,). Dates and durations are converted to days."""
    values = _parse_time(time)
    days = values / DAY if isinstance(values, pd.TimedeltaIndex) else values
    validate_finite(numbers := to_numeric_array(days, "time").astype(np.float64), "time")
    return numbers


def read_date_labels(labels: pd.Index) -> np.ndarray | None:
    """Return `labels` (N,) in days if they are dates, or text such as "2024-01-31", and otherwise None."""
    kind = labels.inferred_type
    if kind == "string" and labels.str.match(r"\d{4}-\d\d").all():
        labels = pd.to_datetime(labels, format="ISO8601", utc=True, errors="coerce")
        return None if labels.hasnans else read_time(labels)
    return read_time(labels) if kind == "period" or kind.startswith("date") else None


def is_sorted_by_response(y: np.ndarray, groups: np.ndarray) -> bool:
    """Return whether each group's rows are sorted by `y`, entirely or in long runs, and so are not in time order."""
    order = np.argsort(groups, kind="stable")
    steps, step_groups = np.sign(np.diff(y[order])), groups[order][1:]
    is_change = (steps != 0) & (np.diff(groups[order]) == 0)
    steps, is_same_group = steps[is_change], np.diff(step_groups[is_change]) == 0
    return bool(
        len(set(steps)) < 2
        or np.count_nonzero(np.diff(steps)[is_same_group]) * MIN_SORTED_RUN_LENGTH < is_same_group.sum()
    )


class TimeOrderedRows(NamedTuple):
    """A subset of the rows, sorted by group and then by time."""

    rows: np.ndarray  # the row indices
    gaps: np.ndarray  # the time since the previous row, in median gaps; 0 for the first row of a group

    @classmethod
    def from_times(cls, index: np.ndarray, groups: np.ndarray, time: np.ndarray) -> TimeOrderedRows:
        """Sort the rows in `index`. Raise ValueError if a value of `time` is repeated within a group."""
        index = index[np.lexsort((time[index], groups[index]))]
        has_predecessor = np.append(False, np.diff(groups[index]) == 0)
        gaps = np.append(0.0, np.diff(time[index])) * has_predecessor
        if len(duplicates := np.flatnonzero(has_predecessor & (gaps == 0))):
            raise ValueError(
                f"time repeats within a group, in rows {index[duplicates[0] - 1]} and {index[duplicates[0]]} "
                "(counting from 0). Serial correlation needs a distinct time for each row of a group: pass times with "
                "a finer resolution, or set serial=False."
            )
        return cls(index, gaps)


def compute_row_numbers(groups: np.ndarray) -> np.ndarray:
    """Return the zero-based index (N,) of each row within its group, in input order."""
    return pd.Series(groups).groupby(groups).cumcount().to_numpy(np.float64)


def compute_row_ranks(groups: np.ndarray, time: np.ndarray | None) -> np.ndarray:
    """Return each row's index (N,) in the order of group and `time`. Without a time, a group keeps its order."""
    return np.argsort(np.lexsort((groups,) if time is None else (time, groups)))


def measure_spacing(groups: np.ndarray, time: np.ndarray) -> tuple[float, bool]:
    """Return the median gap in `time` between a group's consecutive rows, and whether all gaps are its multiples."""
    gaps = TimeOrderedRows.from_times(np.arange(len(groups)), groups, time).gaps
    if not gaps.any():
        raise ValueError("Serial correlation needs a group with at least two rows. Omit time, or set serial=False.")
    multiples = gaps / (median := float(np.median(gaps[gaps > 0])))
    return median, bool(np.abs(multiples - np.round(multiples)).max() < 1e-6 and np.round(multiples[gaps > 0]).all())
