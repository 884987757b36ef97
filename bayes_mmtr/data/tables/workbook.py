"""Read the cells of an xlsx sheet. Only non-empty cells are stored, so distant cells use no extra memory."""

import warnings
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

import numpy as np
import openpyxl
import pandas as pd

from bayes_mmtr.data.label_normalization import format_list
from bayes_mmtr.data.memory import require_memory, require_table_memory
from bayes_mmtr.data.tables.header import MAX_HEADER_SEARCH_LINES, RequiredNames, find_header


def read_sheet(path: Path, sheet: str | None, skip_lines: int, required_names: RequiredNames) -> pd.DataFrame:
    """Read `sheet`, by default the first that contains `required_names`. Rows are indexed from 1 and columns from 0."""

    def has_required_names(name: str) -> bool:
        head = islice(_iterate_nonempty_rows(sheets[name], skip_lines), MAX_HEADER_SEARCH_LINES)
        header = find_header([list(cells.values()) for _, cells in head], required_names)
        return header is not None and not header.lacks_names

    try:
        with path.open("rb") as file:
            uncompressed_bytes = sum(member.file_size for member in ZipFile(file).infolist())
            require_memory(4 * uncompressed_bytes, f"Reading {path.name}", "its rows, columns or sheets")
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            sheets = {worksheet.title: worksheet for worksheet in workbook.worksheets}
            if sheet is not None and sheet not in sheets:
                raise ValueError(f"There is no sheet {sheet!r}. The workbook has: {format_list(sheets)}.")
            sheet_name = sheet or next(filter(has_required_names, sheets), workbook.worksheets[0].title)
            rows = dict(_iterate_nonempty_rows(sheets[sheet_name], skip_lines))
    except (BadZipFile, LookupError, ParseError, OSError, zlib.error) as error:
        raise ValueError(f"It cannot be read as an xlsx workbook: {error}") from error
    if sheet is None and (other_sheets := [name for name in sheets if name != sheet_name]):
        warnings.warn(
            f"Only sheet {sheet_name!r} of {path.name} is read, not {format_list(other_sheets)}. Choose with --sheet.",
            stacklevel=2,
        )
    columns = sorted(set().union(*rows.values()))
    require_table_memory(path.name, len(rows), len(columns))
    grid = [[row.get(column, "") for column in columns] for row in rows.values()]
    return pd.DataFrame(grid, index=list(rows), columns=columns, dtype=object)


def _iterate_nonempty_rows(sheet: Any, skip_lines: int) -> Iterator[tuple[int, dict[int, Any]]]:
    sheet.reset_dimensions()  # otherwise every row is padded to the sheet's maximum width
    for row_number, row in enumerate(sheet.rows, 1):
        if row and row_number > skip_lines:
            nonempty = ((k, cell) for k, cell in enumerate(row) if cell.value is not None and str(cell.value).strip())
            if cells := {k: np.nan if cell.data_type == "e" else cell.value for k, cell in nonempty}:
                yield row_number, cells
