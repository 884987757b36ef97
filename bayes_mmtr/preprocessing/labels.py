"""Reading, matching and JSON serialisation of the labels of groups, axes and categories."""

import datetime
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from bayes_mmtr.data.containers import to_numpy_or_pandas
from bayes_mmtr.data.label_normalization import validate_new_labels


def format_truncated(items: Any, limit: int = 5) -> str:
    """Format the first `limit` of `items` for a message, followed by the number of omitted items."""
    prefix = ", ".join(str(item) for item in list(items[:limit]))
    return prefix if len(items) <= limit else f"{prefix} and {len(items) - limit} more"


def read_labels(values: Any, name: str) -> pd.Index:
    """Return one label per row, with types preserved. Raise ValueError if a label is missing."""
    values = to_numpy_or_pandas(values)
    if pd.api.types.is_scalar(values) or getattr(values, "ndim", 1) == 0:
        values = np.asarray(values).reshape(1)
    if getattr(values, "ndim", 1) > 1:
        if values.shape[1:] != (1,):
            raise ValueError(f"{name} must hold one label per row, but has shape {values.shape}.")
        values = np.asarray(values)[:, 0]
    labels = pd.Index(values if isinstance(values, list) else np.asarray(values), tupleize_cols=False)
    if len(missing_rows := np.flatnonzero(labels.isna() | (labels == ""))):
        raise ValueError(f"{name} has missing labels, in rows {format_truncated(missing_rows)} (counting from 0).")
    return labels


def _parse_label(label: Any) -> Any:
    """Return the value that `label` represents regardless of its type: 7 for "7", or a Timestamp for "2024-01-31"."""
    if isinstance(label, bytes):
        label = label.decode(errors="replace")
    if isinstance(label, str):
        for parse in (int, float, datetime.datetime.fromisoformat, {"True": True, "False": False}.__getitem__):
            with suppress(ValueError, KeyError):
                return _parse_label(parse(label.strip()))
    if isinstance(label, datetime.date):
        return pd.Timestamp(label).tz_localize(None)
    return label


def _validate_label_types(labels: pd.Index, known_labels: pd.Index, name: str) -> None:
    """Raise ValueError if one of `labels` differs from one of `known_labels` only in its type."""
    labels_by_value = {_parse_label(label): label for label in known_labels}
    for label in labels:
        equivalent = labels_by_value.get(_parse_label(label), label)
        if (
            equivalent is not label
            and not (isinstance(equivalent, str) and isinstance(label, str))
            and equivalent != label
        ):
            raise ValueError(
                f"{name} has the label {label!r}, which looks like the label {equivalent!r} but is of another type. "
                "Give all labels one type, the same in the fit and in predictions."
            )


def factorize_labels(labels: pd.Index, name: str) -> tuple[np.ndarray, pd.Index]:
    """Return the level index of each row, and the unique labels in sorted order."""
    codes, unique_labels = labels.factorize()
    if unique_labels.inferred_type.startswith("mixed"):
        _validate_label_types(unique_labels, unique_labels, name)
        order = np.argsort([repr(label) for label in unique_labels])
    else:
        order = unique_labels.argsort()
    return np.argsort(order)[codes], unique_labels[order]


def _get_string_labels(labels: pd.Index) -> list[str]:
    texts = (label.decode(errors="replace") if isinstance(label, bytes) else label for label in labels)
    return [str(text) for text in texts if isinstance(text, str)]


def find_label_indices(labels: pd.Index, known_labels: pd.Index, name: str) -> np.ndarray:
    """Return the index of each label in `known_labels`, or −1 for a new label.

    Raise ValueError if a label differs from a known one only in its type or spelling.
    """
    codes, unique_labels = labels.factorize()
    indices = known_labels.astype(object).get_indexer(unique_labels.astype(object))
    if (indices < 0).any():
        _validate_label_types(new_labels := unique_labels[indices < 0], known_labels, name)
        validate_new_labels(_get_string_labels(new_labels), _get_string_labels(known_labels), f"In {name}, the label")
    return indices[codes]


def encode_label(label: Any) -> Any:
    """Return a JSON-serialisable value from which `decode_label` restores `label`."""
    if isinstance(label, str):
        return str(label)
    if isinstance(label, bool | np.bool_):
        return bool(label)
    if isinstance(label, Real):
        return int(label) if isinstance(label, Integral) else float(label)
    if isinstance(label, datetime.datetime):
        return {"timestamp": label.isoformat()}
    if isinstance(label, datetime.date):
        return {"date": label.isoformat()}
    if isinstance(label, datetime.timedelta):
        return {"duration": pd.Timedelta(label).isoformat()}
    if isinstance(label, pd.Period):
        return {"period": [str(label), label.freqstr]}
    if isinstance(label, pd.Interval):
        return {"interval": [encode_label(label.left), encode_label(label.right), label.closed]}
    if isinstance(label, bytes):
        return {"bytes": label.hex()}
    if isinstance(label, tuple):
        return {"tuple": [encode_label(element) for element in label]}
    raise ValueError(f"The label {label!r} cannot be saved. Fit with labels that are text, numbers or dates.")


def decode_label(value: Any) -> Any:
    """Return the label that `encode_label` serialised as `value`."""
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    decoders: dict[str, Any] = {
        "timestamp": pd.Timestamp,
        "date": datetime.date.fromisoformat,
        "duration": pd.Timedelta,
        "period": lambda elements: pd.Period(*elements),
        "interval": lambda elements: pd.Interval(*map(decode_label, elements)),
        "bytes": bytes.fromhex,
        "tuple": lambda elements: tuple(map(decode_label, elements)),
    }
    return decoders[kind](content)
