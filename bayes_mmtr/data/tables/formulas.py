"""Prevent CSV formula injection by prefixing an apostrophe to fields that a spreadsheet would evaluate."""

import re
from typing import Any

import pandas as pd

_FORMULA_PREFIX = r"'*[-+=@\t\r]"  # includes leading apostrophes, so that escaping is reversible
_SIGNED_NUMBER = re.compile(r"[-+][\d.]*")


def _escape_cell(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and re.match(_FORMULA_PREFIX, cell) and not _SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def escape_formulas(table: pd.DataFrame) -> pd.DataFrame:
    escaped = table.rename(columns=_escape_cell)
    for index, dtype in enumerate(table.dtypes):
        if dtype.kind in "OU":
            escaped.isetitem(index, table.iloc[:, index].astype(object).map(_escape_cell))
    return escaped


def unescape_formulas(grid: pd.DataFrame, text: str) -> pd.DataFrame:
    """Remove the escaping apostrophes from `grid`, which contains the fields parsed from `text`."""
    if not re.search(f"'{_FORMULA_PREFIX}", text):
        return grid
    return grid.apply(lambda column: column.str.replace(f"^'({_FORMULA_PREFIX})", r"\1", regex=True))
