"""Read a file into a `Table` with its header, its unparsed cells and their line numbers."""

import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv
from pyarrow import parquet

from bayes_mmtr.data.label_normalization import normalize_label
from bayes_mmtr.data.memory import require_memory, require_table_memory
from bayes_mmtr.data.tables.formulas import unescape_formulas
from bayes_mmtr.data.tables.header import (
    MAX_HEADER_SEARCH_LINES,
    SEPARATORS,
    RequiredNames,
    find_header,
    split_lines,
    validate_preamble,
)
from bayes_mmtr.data.tables.numbers import STRING_DTYPE
from bayes_mmtr.data.tables.table import Table
from bayes_mmtr.data.tables.workbook import read_sheet

_STATISTIC = re.compile(
    r"((grand )?totals?|sum|mean|average|avg|median|variance|std|st(d|andard|)\.? ?dev(iation|\.|)):?", re.IGNORECASE
)
FOOTER_ROWS = 10  # searched for summary statistics


def read_frame(frame: pd.DataFrame) -> Table:
    if frame.columns.nlevels > 1:
        raise ValueError("The columns have several levels. Join them into names such as Fz_alpha.")
    if index_names := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(index_names)
    cells = frame.set_axis([normalize_label(name) for name in frame.columns], axis=1).set_axis(range(1, len(frame) + 1))
    return Table(cells, "row")


def read_parquet(path: Path, header_only: bool = False) -> Table:
    """Read a Parquet file after checking its cell count, because a small file can decompress to a large table."""
    try:
        with parquet.ParquetFile(path) as file:
            require_table_memory(path.name, file.metadata.num_rows, file.metadata.num_columns)
            return read_frame((file.schema_arrow.empty_table() if header_only else file.read()).to_pandas())
    except (pa.ArrowInvalid, OSError) as error:
        raise ValueError(f"It cannot be read as Parquet: {error}") from error


def read_workbook(path: Path, sheet: str | None, skip_lines: int, required_names: RequiredNames) -> Table:
    grid = read_sheet(path, sheet, skip_lines, required_names)
    rows = grid.head(MAX_HEADER_SEARCH_LINES).to_numpy().tolist()
    if header := find_header(rows, required_names):
        validate_preamble(rows, header.row_index, grid.index, "row")
        grid = grid.iloc[header.row_index :]
    return _build_table(grid, "row")


def read_text(
    path: Path, separator: str | None, encoding: str, skip_lines: int, required_names: RequiredNames
) -> Table:
    require_memory(4 * path.stat().st_size, f"Reading {path.name}", "its rows or columns")
    try:
        text = path.read_text(encoding)
    except LookupError as error:
        raise ValueError(f"--encoding {encoding!r} is not a known encoding.") from error
    except UnicodeError as error:
        raise ValueError(
            f"It is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or pass --encoding, "
            "such as cp1252 or utf-16."
        ) from error
    lines = list(islice(re.finditer(r".*\n|.+", text), skip_lines, skip_lines + MAX_HEADER_SEARCH_LINES))
    texts = [line[0] for line in lines]
    if not any(map(str.strip, texts)):
        raise ValueError("The table is empty.")
    rows = {candidate: split_lines(texts, candidate) for candidate in separator or SEPARATORS}
    headers = {candidate: header for candidate in rows if (header := find_header(rows[candidate], required_names))}
    if not headers:
        raise ValueError(
            f"No line is a header with {repr(separator) if separator else 'commas, semicolons, tabs or pipes'} between "
            f"its names: the first is {next(filter(str.strip, texts)).strip()[:60]!r}. Pass the correct --separator."
        )
    separator = min(headers, key=headers.__getitem__)
    row_index, line_numbers = headers[separator].row_index, range(skip_lines + 1, skip_lines + len(lines) + 1)
    validate_preamble(rows[separator], row_index, line_numbers, "line")
    grid = _parse_fields(
        text[lines[row_index].start() :], separator, len(rows[separator][row_index]), line_numbers[row_index]
    )
    return replace(_build_table(unescape_formulas(grid, text), "line"), separator=separator)


def _parse_fields(text: str, separator: str, column_count: int, header_line: int) -> pd.DataFrame:
    """Parse `text` into a data frame of strings, indexed by line number."""
    invalid_rows: list[arrow_csv.InvalidRow] = []

    def handle_invalid_row(row: arrow_csv.InvalidRow) -> str:
        invalid_rows.append(row)
        return "error" if row.text.replace(separator, "").strip() else "skip"

    try:
        fields = arrow_csv.read_csv(
            pa.BufferReader(f"{text}\n".encode()),
            # Arrow reports line numbers only in single-threaded mode.
            arrow_csv.ReadOptions(autogenerate_column_names=True, use_threads=False, block_size=1 << 24),
            arrow_csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            arrow_csv.ConvertOptions(column_types={f"f{k}": pa.string() for k in range(column_count)}),
        )
    except pa.ArrowInvalid as error:
        if not invalid_rows:
            raise
        row = invalid_rows[-1]
        raise ValueError(
            f"Line {header_line + row.number - 1} has {row.actual_columns} fields, but the header in line "
            f"{header_line} has {row.expected_columns}: {row.text[:60]!r}. Look for a missing or unquoted "
            f"{separator!r} or an unclosed quote. If the header is on a later line, pass --skip-lines."
        ) from error
    grid = fields.to_pandas(types_mapper=lambda _: STRING_DTYPE)
    lines = header_line + np.delete(np.arange(len(grid) + len(invalid_rows)), [row.number - 1 for row in invalid_rows])
    if lines[-1] < header_line + text.count("\n"):
        lines += _count_quoted_line_breaks(grid, separator, lines)
    return grid.set_axis(lines).set_axis(range(grid.shape[1]), axis=1)


def _count_quoted_line_breaks(grid: pd.DataFrame, separator: str, lines: np.ndarray) -> np.ndarray:
    """Return the number of quoted line breaks above each row.

    Raise ValueError if a quoted field spans complete rows.
    """
    line_breaks = np.zeros(len(grid), int)
    for _, column in grid.items():
        count = column.str.count("\n").to_numpy(int)
        for row_index in np.flatnonzero(count):
            if column.iloc[row_index].partition("\n")[2].count(separator) >= grid.shape[1] - 1:
                raise ValueError(
                    f"A quote opened in line {lines[row_index]} extends over the following rows. Close it."
                )
        line_breaks += count
    return np.cumsum(line_breaks) - line_breaks


def _build_table(grid: pd.DataFrame, row_noun: str) -> Table:
    """Return a `Table` with the first line as header, without empty lines and empty unnamed columns."""
    empty = grid.index
    for name in grid.columns:
        empty = empty[_is_blank(grid.loc[empty, name])]
        if empty.empty:
            break
    grid = grid.drop(empty)
    if len(grid) < 2:
        raise ValueError("The table has a header but no rows." if len(grid) else "The table is empty.")
    names = [normalize_label(cell) for cell in grid.iloc[0]]
    kept_indices = [k for k, name in enumerate(names) if name or not _is_blank(grid.iloc[:, k]).all()]
    cells = grid.iloc[1:, kept_indices].set_axis(
        [names[k] or f"(unnamed column {grid.columns[k] + 1})" for k in kept_indices], axis=1
    )
    _validate_footer(cells, row_noun)
    return Table(cells, row_noun)


def _validate_footer(cells: pd.DataFrame, row_noun: str) -> None:
    """Raise ValueError if one of the last rows has a label such as "Total" or "Mean" that is unique in its column."""
    footer = cells.iloc[max(len(cells) - FOOTER_ROWS, 2) :]
    for (row, k), cell in np.ndenumerate(footer.to_numpy(object)):
        if isinstance(cell, str) and _STATISTIC.fullmatch(cell.strip()) and (cells.iloc[:, k] == cell).sum() == 1:
            raise ValueError(
                f"{row_noun.capitalize()} {footer.index[row]} contains {cell!r} and looks like a row of totals "
                "or other summary statistics. Delete such rows or, if this one is data, move it up."
            )


def _is_blank(column: pd.Series) -> np.ndarray:
    return (column.astype(STRING_DTYPE).str.strip() == "").to_numpy(bool, na_value=False)
