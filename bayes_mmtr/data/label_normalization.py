"""Normalize labels to strings that do not depend on the file format, and detect inconsistent variants."""

import datetime
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

_DATE_PATTERN = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{4}|\d\d?[- ][^\W\d]{3,9}[- ]\d{4}")
# Missing-value markers of R, pandas, SAS, SQL and spreadsheets. "NA" is also a common code, so it only warns.
_MISSING_PATTERN = re.compile(
    r"|[.?]|#?n/a|n\.a\.|nan|<na>|null|#(value!|ref!|div/0!|num!|null!|name\?)", re.IGNORECASE
)


def normalize_label(label: Any) -> str:
    """Return `label` as a string: 7 and 7.0 become "7", a date "2024-01-31", and a missing value ""."""
    if isinstance(label, bytes):
        label = label.decode()
    if isinstance(label, str):
        return unicodedata.normalize("NFC", label).replace("\xa0", " ").strip()
    if pd.isna(label) is True:
        return ""
    if isinstance(label, datetime.date | np.datetime64):
        return str(pd.Timestamp(label)).removesuffix(" 00:00:00")
    if isinstance(label, float | np.floating) and float(label).is_integer():
        return str(int(label))
    return str(label)


def to_categorical(values: Any) -> pd.Categorical:
    """Return the normalized `values` with categories in order of appearance. Each unique value is normalized once."""
    codes, unique_values = pd.factorize(values, use_na_sentinel=False)
    merged_codes, labels = pd.factorize(np.array([normalize_label(label) for label in unique_values], dtype=object))
    return pd.Categorical.from_codes(merged_codes[codes], labels)


def is_missing_marker(label: Any) -> bool:
    return isinstance(label, str | bytes) and bool(_MISSING_PATTERN.fullmatch(normalize_label(label)))


def is_missing_identifier(label: Any) -> bool:
    """Return whether the label of a group or a level marks a missing value. "Nan" and "Null" are also names."""
    return is_missing_marker(label) and label not in ("Nan", "Null")


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Sort `labels` alphabetically, ignoring case."""
    return sorted(labels, key=lambda label: (label.casefold(), label))


def _get_comparison_key(label: str) -> str:
    """Return a key that ignores case, extra whitespace, trailing punctuation, leading zeros and a trailing ".0"."""
    label = " ".join(normalize_label(label).split())
    if integer_match := re.fullmatch(r"0*(\d+)([.,]0*)?", label):
        return integer_match[1]
    if _DATE_PATTERN.fullmatch(label):
        label = re.sub(r"\b0", "", label)
    return label.casefold().rstrip(".,;") or label


def validate_new_labels(new_labels: Iterable[str], known_labels: Iterable[str], kind: str = "Group") -> None:
    """Raise ValueError if a label in `new_labels` is a formatting variant of one in `known_labels`."""
    labels_by_key = {_get_comparison_key(label): label for label in known_labels}
    all_dates = all(_DATE_PATTERN.match(label) for label in labels_by_key.values())
    date_patterns = {_get_date_pattern(label) for label in labels_by_key.values()} if all_dates else set()
    for label in new_labels:
        if _get_comparison_key(label) in labels_by_key:
            raise ValueError(
                f"{kind} {label!r} is not in the fit, but {labels_by_key[_get_comparison_key(label)]!r} is. "
                "Use the fit's label or, if it is new, give it a distinct label."
            )
        if date_patterns and len(re.findall(r"\d", label)) >= 4 and _get_date_pattern(label) not in date_patterns:
            example = next(iter(labels_by_key.values()))
            raise ValueError(f"The fit's labels are dates in the format {example!r}. Write {label!r} in that format.")


def describe_near_duplicates(name: str, labels: Iterable[Any]) -> list[str]:
    """Return a warning message if two of the unique `labels` are near-duplicates, or else an empty list."""
    if pair := _find_near_duplicates(sorted(str(label) for label in labels if isinstance(label, str))):
        return [
            f"{name!r} contains both {pair[0]!r} and {pair[1]!r}. Labels are compared as text, so use one spelling."
        ]
    return []


def describe_missing_markers(name: str, levels: Iterable[Any]) -> list[str]:
    """Return a warning message for each of the `levels` that may denote a missing value."""
    return [
        f"{name!r} contains '{level}', which counts as a label. "
        "If it is a missing value, impute it or remove those rows."
        for level in levels
        if level == "NA" or is_missing_marker(level)
    ]


def _find_near_duplicates(labels: Iterable[str]) -> tuple[str, str] | None:
    """Return two of the unique `labels` that have the same comparison key or different date formats, or None."""
    labels_by_key: dict[str, str] = {}
    first_date = None
    for label in labels:
        if (earlier_label := labels_by_key.setdefault(_get_comparison_key(label), label)) != label:
            return earlier_label, label
        if _DATE_PATTERN.fullmatch(label):
            first_date = first_date or label
            if _get_date_pattern(label) != _get_date_pattern(first_date):
                return first_date, label
    return None


def _get_date_pattern(date: str) -> str:
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d\d?", "0", date))


def format_list(items: Iterable[Any], max_items: int = 8) -> str:
    texts = [str(item) for item in items]
    return ", ".join(texts[:max_items]) + (f" and {len(texts) - max_items:,} more" if len(texts) > max_items else "")


def order_axis_labels(labels: Iterable[str]) -> list[str]:
    """Return the unique labels, sorted by value if all are numeric and otherwise in order of appearance."""
    unique_values = list(dict.fromkeys(labels))
    all_numeric = all(re.fullmatch(r"-?\d+(\.\d+)?", label) for label in unique_values)
    return sorted(unique_values, key=float) if all_numeric else unique_values
