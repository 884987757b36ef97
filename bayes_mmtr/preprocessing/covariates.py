"""Encoding of the unpenalised covariates: numeric columns unchanged, and categorical columns as dummy variables."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_mmtr.data.containers import to_numpy_or_pandas
from bayes_mmtr.data.label_normalization import is_missing_marker
from bayes_mmtr.data.memory import MAX_ENTRIES, require_memory
from bayes_mmtr.preprocessing.arrays import to_numeric_array, validate_finite
from bayes_mmtr.preprocessing.labels import factorize_labels, find_label_indices, format_truncated, read_labels

NUMERIC_DTYPES = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")


@dataclass(frozen=True)
class Covariate:
    """The name and the coding of one column of `covariates`."""

    name: str
    levels: tuple[Any, ...] | None = None  # None for a numeric column
    reference: bool = True  # whether the first level is the reference level, which has no dummy variable

    @property
    def terms(self) -> list[str]:
        if self.levels is None:
            return [self.name]
        return [f"{self.name}[{level}]" for level in self.levels[self.reference :]]


def _to_dataframe(values: Any) -> tuple[pd.DataFrame, bool]:
    """Return the covariates as a DataFrame with string column names, and whether the user supplied those names."""
    if isinstance(values := to_numpy_or_pandas(values), xr.DataArray):
        values = values.to_pandas()
    if isinstance(values, Mapping):
        # Match rows by position, as for every other argument: pandas would join Series on their indexes.
        columns = {name: to_numpy_or_pandas(column) for name, column in values.items()}
        values = {name: column.array if isinstance(column, pd.Series) else column for name, column in columns.items()}
    elif np.ndim(values) not in (1, 2):
        raise ValueError(f"covariates must be an (N, K) array or a DataFrame, not of shape {np.shape(values)}.")
    table = pd.DataFrame(values)
    has_names = not table.columns.equals(pd.RangeIndex(table.shape[1]))
    table = table.set_axis([str(name) if has_names else f"covariate{name}" for name in table.columns], axis=1)
    if table.columns.has_duplicates:
        raise ValueError(
            f"covariates repeats the columns {format_truncated(table.columns[table.columns.duplicated()])}."
        )
    return table, has_names


def infer_covariates(values: Any, intercept: bool) -> tuple[Covariate, ...]:
    """Return the coding of each column. Without an `intercept`, the first categorical column keeps all its levels."""
    if values is None:
        return ()
    covariates, has_constant_term = [], intercept
    for name, column in _to_dataframe(values)[0].items():
        argument_name, inferred_dtype = f"covariates column {name!r}", pd.api.types.infer_dtype(column)
        if inferred_dtype in NUMERIC_DTYPES:
            covariates.append(Covariate(str(name)))
            continue
        if inferred_dtype not in ("string", "categorical"):
            raise ValueError(
                f"{argument_name} holds {inferred_dtype} values. Convert it to numbers, text or a Categorical."
            )
        covariates.append(Covariate(str(name), _infer_levels(column, argument_name), has_constant_term))
        has_constant_term = True
    return tuple(covariates)


def _infer_levels(column: pd.Series, argument_name: str) -> tuple[Any, ...]:
    """Return the levels of a categorical `column`. A text column must not contain numbers or missing-value markers."""
    codes, levels = factorize_labels(read_labels(column, argument_name), argument_name)
    if len(levels) > MAX_ENTRIES:
        raise MemoryError(
            f"{argument_name} has {len(levels):,} levels, each with its own coefficient, and the limit is "
            f"{MAX_ENTRIES:,}. Omit it, merge its levels, or pass it as one of the clusters."
        )
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels = column.cat.remove_unused_categories().cat.categories
    elif (is_numeric := pd.to_numeric(levels, errors="coerce").notna()).sum() > max(5, len(levels) / 2):
        non_numeric_clause = f", apart from {format_truncated(levels[~is_numeric])}" if not is_numeric.all() else ""
        raise ValueError(
            f"{argument_name} is text that reads as numbers{non_numeric_clause}. Convert it to numbers, or to a "
            "Categorical."
        )
    elif len(missing := np.flatnonzero(np.array([is_missing_marker(level) for level in levels])[codes])):
        raise ValueError(
            f"{argument_name} has missing labels, written {column.iloc[missing[0]]!r}, in rows "
            f"{format_truncated(missing)} (counting "
            "from 0). Impute them or remove those rows. If that is a level, make the column a Categorical."
        )
    return tuple(levels)


def encode_covariates(values: Any, covariates: tuple[Covariate, ...]) -> np.ndarray:
    """Return the design matrix (N, K) of the covariates. Named columns are matched by name, and others by position."""
    table, has_names = _to_dataframe(values)
    names = [covariate.name for covariate in covariates]
    if not has_names or names == [f"covariate{k}" for k in range(len(names))]:
        if table.shape[1] != len(names):
            raise ValueError(f"covariates has {table.shape[1]} columns, but the fit had {len(names)}.")
        table = table.set_axis(names, axis=1)
    if missing := [name for name in names if name not in table]:
        raise ValueError(f"covariates lacks the fit's columns {format_truncated(missing)}.")
    term_counts = {covariate.name: len(covariate.terms) for covariate in covariates}
    if (term_count := sum(term_counts.values())) > len(term_counts):
        advice = f"the levels of covariates column {max(term_counts, key=term_counts.__getitem__)!r}, or the rows"
        require_memory(32 * len(table) * term_count, f"A design of {len(table):,} rows by {term_count:,} terms", advice)
    columns = [np.zeros((len(table), 0))]
    for covariate in covariates:
        column, argument_name = table[covariate.name], f"covariates column {covariate.name!r}"
        if covariate.levels is None:
            columns.append(to_numeric_array(column, argument_name)[:, None])
            validate_finite(columns[-1], argument_name)
            continue
        row_labels = read_labels(column, argument_name)
        codes = find_label_indices(row_labels, pd.Index(covariate.levels, tupleize_cols=False), argument_name)
        if (codes < 0).any():
            raise ValueError(
                f"{argument_name} has levels that the fit never saw: "
                f"{format_truncated(row_labels[codes < 0].unique())}."
            )
        columns.append(codes[:, None] == np.arange(covariate.reference, len(covariate.levels)))
    return np.hstack(columns)
