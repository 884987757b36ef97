"""Parse a table's columns as numbers or labels, with error messages that give the location of the invalid cell."""

import re
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from bayes_mmtr.data.dates import parse_compact_dates
from bayes_mmtr.data.label_normalization import (
    format_list,
    is_missing_identifier,
    is_missing_marker,
    normalize_label,
    to_categorical,
)
from bayes_mmtr.data.tables.numbers import (
    find_ambiguous_point,
    get_decimal_mark_advice,
    infer_decimal_mark,
    parse_numbers,
)

_NUMERIC_PREFIX = re.compile(r"[-+−(<>~$€£.,\s]*\d")
_CONTROL_CHARACTER = r"[\x00-\x08\x0b\x0c\x0e-\x1f]"
_ISO_ADVICE = "Write dates as 2024-01-31."


@dataclass(frozen=True, eq=False)
class Table:
    cells: pd.DataFrame
    """The index contains the line or row numbers of the source file."""
    row_noun: str = "row"
    decimal: str = "."
    is_decimal_declared: bool = False
    """This is true if the user specified the decimal mark."""
    separator: str = ","
    """This is the field separator of a text file. Unless it is a comma, the decimal mark may be a comma."""

    def format_location(self, index: int | np.integer) -> str:
        return f"{self.row_noun} {self.cells.index[index]}"

    @cached_property
    def _columns_by_casefold(self) -> dict[str, list[str]]:
        columns_by_casefold: dict[str, list[str]] = {}
        for name in self.cells.columns:
            columns_by_casefold.setdefault(name.casefold(), []).append(name)
        return columns_by_casefold

    def has_column(self, name: str) -> bool:
        return normalize_label(name).casefold() in self._columns_by_casefold

    def find_column(self, name: str, option: str = "") -> str:
        """Return the header's name for column `name`.

        The match is case-insensitive unless columns differ only in case.
        """
        name = normalize_label(name)
        case_variants = self._columns_by_casefold.get(name.casefold(), [])
        matches = [column for column in case_variants if column == name] or case_variants
        if len(matches) > 1:
            raise ValueError(f"{len(matches)} columns are named {name!r}. Rename all but one.")
        if not matches:
            raise self._build_missing_column_error(name, option)
        return matches[0]

    def _build_missing_column_error(self, name: str, option: str) -> ValueError:
        problem = f"There is no column {name!r}" + (f" for {option}" if option else "")
        return ValueError(f"{problem}. The header has: {format_list(self.cells.columns, max_items=20)}.")

    def match_columns(self, pattern: str, assigned: Collection[str] = ()) -> list[str]:
        """Return the columns that match a name or a wildcard `pattern`. A wildcard skips the columns in `assigned`."""
        if self.has_column(pattern):
            return [pattern]
        unassigned = (name for name in self.cells.columns if name not in assigned)
        return [name for name in unassigned if fnmatchcase(name.casefold(), pattern.casefold())]

    def expand_patterns(self, patterns: Iterable[str], option: str, assigned: Collection[str] = ()) -> list[str]:
        """Return the unique columns that match `patterns`, and raise ValueError if a pattern matches none."""
        names = []
        for pattern in patterns:
            matches = self.match_columns(pattern, assigned)
            if not matches:
                raise self._build_missing_column_error(pattern, option)
            names += matches
        return list({self.find_column(name): name for name in names}.values())

    def with_decimal(self, declared_mark: str | None, numeric_columns: Iterable[str]) -> Table:
        """Return a copy with the decimal mark `declared_mark`, or else the mark inferred from `numeric_columns`."""
        columns = {name: self.cells[self.find_column(name)] for name in numeric_columns}
        mark = declared_mark or infer_decimal_mark(list(columns.values()))
        if not declared_mark and self.separator != "," and mark == "." and (cell := find_ambiguous_point(columns)):
            name, index = cell
            problem = (
                f"contains {normalize_label(columns[name].iloc[index])!r}, and no other number shows the decimal mark"
            )
            advice = "If '.' is the decimal mark, pass --decimal '.'; for thousands, --decimal ','."
            raise self._build_cell_error(name, np.array([index]), problem, advice)
        return replace(self, decimal=mark, is_decimal_declared=bool(declared_mark))

    def read_numbers(self, name: str, advice: str = "") -> np.ndarray:
        column = self.cells[self.find_column(name)]
        is_numeric = column.dtype.kind in "biuf"
        values = (
            column.to_numpy(np.float64, na_value=np.nan)
            if is_numeric
            else parse_numbers(column, self.decimal, self.is_decimal_declared)
        )
        invalid_indices = np.flatnonzero(~np.isfinite(values))
        if invalid_indices.size:
            text = normalize_label(column.iloc[invalid_indices[0]])
            problem = f"contains {text!r}, which is not a finite number" if text else "has no value"
            raise self._build_cell_error(
                name, invalid_indices, problem, get_decimal_mark_advice(text, self.decimal) or advice
            )
        return values

    def read_labels(self, name: str) -> pd.Categorical:
        labels = to_categorical(self.cells[self.find_column(name)])
        is_invalid = (labels.categories == "") | labels.categories.str.contains(_CONTROL_CHARACTER)
        invalid_indices = np.flatnonzero(is_invalid[labels.codes])
        if invalid_indices.size:
            text = labels[invalid_indices[0]]
            raise self._build_cell_error(
                name, invalid_indices, f"contains {text!r}, with a control character" if text else "has no label"
            )
        return labels

    def read_identifiers(self, name: str) -> pd.Categorical:
        """Return group or level labels. Reject missing-value markers, which would merge their rows into one level."""
        labels = self.read_labels(name)
        missing = np.flatnonzero(np.array([is_missing_identifier(text) for text in labels.categories])[labels.codes])
        if missing.size:
            problem = f"contains {labels[missing[0]]!r}, which marks a missing value"
            raise self._build_cell_error(name, missing, problem, "Fill in the label, or remove those rows.")
        return labels

    def read_response(self, name: str) -> np.ndarray:
        """Return the response as numbers, or as strings if it is binary with at most two text labels."""
        column = self.cells[self.find_column(name)]
        if column.dtype.kind not in "biuf" and not _NUMERIC_PREFIX.match(normalize_label(column.iloc[0])):
            texts = to_categorical(column).categories
            if len(texts) <= 2 and not any(map(_NUMERIC_PREFIX.match, texts)):
                return np.asarray(self.read_identifiers(name))
        return self.read_numbers(name)

    def read_times(self, name: str) -> np.ndarray:
        """Return the column as numbers, or as dates if all have one unambiguous format."""
        column = self.cells[self.find_column(name)]
        if column.dtype.kind == "m" and column.notna().all():
            return column.to_numpy()
        if column.dtype.kind in "biuf" or np.isfinite(
            parse_numbers(column.head(1), self.decimal, is_decimal_declared=True)[0]
        ):
            dates = parse_compact_dates(numbers := self.read_numbers(name), f"Column {name!r}")
            return numbers if dates is None else dates
        labels = self.read_labels(name)
        with warnings.catch_warnings(action="ignore"):  # pandas warns about each format that does not apply
            date_formats = {guess_datetime_format(labels[0], dayfirst) for dayfirst in (False, True)} - {None}
            date_formats = {"ISO8601"} if re.match(r"\d{4}\D", labels[0]) or not date_formats else date_formats
            texts = labels.categories.where(labels.categories.str.contains(r"\d"))  # pandas would parse "now"
            candidates = [
                pd.to_datetime(texts, format=date_format, errors="coerce", utc=True) for date_format in date_formats
            ]
        valid_candidates = [dates for dates in candidates if dates.notna().all()]
        if not valid_candidates:
            invalid_indices = np.flatnonzero(min(candidates, key=lambda dates: dates.isna().sum()).isna()[labels.codes])
            raise self._build_cell_error(
                name,
                invalid_indices,
                f"contains {labels[invalid_indices[0]]!r}, which is not a number or a date in the first row's format",
                _ISO_ADVICE,
            )
        if not valid_candidates[0].equals(valid_candidates[-1]):
            raise self._build_cell_error(
                name, np.array([0]), f"contains {labels[0]!r}, whose day and month are ambiguous", _ISO_ADVICE
            )
        return valid_candidates[0].tz_localize(None).to_numpy()[labels.codes]

    def read_covariate(self, name: str, categorical: bool) -> np.ndarray | pd.Categorical:
        """Return the column as numbers if any cell looks numeric, and otherwise as a Categorical.

        One non-numeric cell in a numeric column is therefore an error, and does not make the column categorical.
        """
        column = self.cells[self.find_column(name)]
        if isinstance(column.dtype, pd.CategoricalDtype):
            labels = self.read_labels(name)
            order = dict.fromkeys(map(normalize_label, column.cat.categories))
            return labels.reorder_categories([label for label in order if label in labels.categories])
        if column.dtype.kind in "iuf" and not categorical:
            return self.read_numbers(name)
        texts = to_categorical(column).categories
        advice = f"If the column contains categories, pass --categorical {name!r}."
        if categorical or not any(map(_NUMERIC_PREFIX.match, texts)):
            labels = self.read_labels(name)
            missing = np.flatnonzero(np.array([is_missing_marker(text) for text in labels.categories])[labels.codes])
            if missing.size and not categorical:
                problem = f"contains {labels[missing[0]]!r}, which marks a missing value"
                raise self._build_cell_error(
                    name, missing, problem, f"Impute it or, if it is a level, pass --categorical {name!r}."
                )
            return labels.reorder_categories(sorted(texts))
        values = self.read_numbers(name, advice)
        if code := next((text for text in texts if re.fullmatch(r"0\d+", text)), None):
            warnings.warn(f"Column {name!r} is read as numbers, though it contains {code!r}. {advice}", stacklevel=2)
        return values

    def _build_cell_error(self, name: str, indices: np.ndarray, problem: str, advice: str = "") -> ValueError:
        other_locations = (
            f" See also {self.row_noun} {format_list(self.cells.index[indices[1:]], 4)}." if indices.size > 1 else ""
        )
        if not advice and indices.tolist() == [0] and self.row_noun != "index":
            advice = f"If that {self.row_noun} contains units or a second header, delete it."
        return ValueError(
            f"Column {name!r}, {self.format_location(indices[0])}, {problem}.{other_locations} {advice}".rstrip()
        )
