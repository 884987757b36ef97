"""Convert other libraries' containers to NumPy and pandas types, preserving column names and missing values."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd


def to_numpy_or_pandas(values: Any) -> Any:
    """Convert any data frame or series to pandas, and masked values to NaN. Other types are returned unchanged."""
    if isinstance(values, np.ma.MaskedArray):
        if not np.ma.is_masked(values):
            return values.data[()]
        data = values.data if values.dtype.kind in "biuf" else values.data.astype(object)
        return np.where(values.mask, np.nan, data)[()]
    if isinstance(values, list | tuple):
        is_nested = any(issubclass(item_type, np.ma.MaskedArray | list | tuple) for item_type in set(map(type, values)))
        return (list if isinstance(values, list) else tuple)(map(to_numpy_or_pandas, values)) if is_nested else values
    if isinstance(values, np.ndarray | pd.DataFrame | pd.Series):
        return values
    frame = nw.from_native(values, pass_through=True, allow_series=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    return frame.to_pandas() if isinstance(frame, nw.DataFrame | nw.Series) else values
