"""Parse dates written as integers, such as 20240131, whose numeric differences are not time intervals."""

import numpy as np
import pandas as pd

FORMATS_BY_LENGTH = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
YEAR_LAST_FORMATS = ("%d%m%Y", "%m%d%Y")
MIN_YEAR, MAX_YEAR = 1900, 2100


def _parse_dates(texts: pd.Index, date_format: str) -> pd.DatetimeIndex | None:
    """Return the dates if every one of `texts` is exactly a date of a plausible year in `date_format`."""
    for sample in (texts[:10], texts):  # the first ten values reject most non-dates cheaply
        dates = pd.to_datetime(sample, format=date_format, errors="coerce")
        if not ((dates.year >= MIN_YEAR) & (dates.year <= MAX_YEAR) & (dates.strftime(date_format) == sample)).all():
            return None
    return dates


def parse_compact_dates(numbers: np.ndarray, name: str) -> np.ndarray | None:
    """Return `numbers` (N,) as datetimes if all are dates with the year first, or None. Year-last dates raise."""
    if not len(numbers) or not ((numbers >= 1e5) & (numbers < 1e14)).all() or (numbers % 1).any():
        return None
    codes, unique_values = pd.factorize(numbers.astype(np.int64))
    texts = pd.Index(unique_values).astype(str)
    date_format = FORMATS_BY_LENGTH.get(len(texts[0]))
    if date_format and (dates := _parse_dates(texts, date_format)) is not None:
        return dates.to_numpy()[codes]
    if len(texts) > 1 and any(
        _parse_dates(texts.str.zfill(8), year_last_format) is not None for year_last_format in YEAR_LAST_FORMATS
    ):
        raise ValueError(
            f"{name} contains {texts[0]}, which looks like a date with the year last. Write it as 2024-01-31."
        )
    return None
