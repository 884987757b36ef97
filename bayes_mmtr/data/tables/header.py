"""Locate a table's header, which may follow a title or comments, by its required column names."""

import csv
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from bayes_mmtr.data.label_normalization import normalize_label

MAX_HEADER_SEARCH_LINES = 200
SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"[-+−]?[\d.,]*\d([eE][-+]?\d+)?")

type RequiredNames = Sequence[Collection[str]]
"""Each element contains the accepted names of one required column."""


class HeaderCandidate(NamedTuple):
    """Header candidates compare as tuples, and the smallest is the most likely header."""

    lacks_names: bool
    row_index: int
    negative_width: int


def _get_nonempty_cells(cells: Iterable[Any]) -> list[str]:
    return [text for cell in cells if (text := normalize_label(cell))]


def find_header(rows: Sequence[Sequence[Any]], required_names: RequiredNames) -> HeaderCandidate | None:
    """Return the first of `rows` that contains `required_names`, or else the first row of the table.

    Rows with at most half as many non-empty cells as the last row are treated as preamble.
    """
    min_cell_count = next(
        (max(len(texts) // 2 + 1, 2) for row in reversed(rows) if (texts := _get_nonempty_cells(row))), 2
    )
    names, fallback = [{normalize_label(name).casefold() for name in aliases} for aliases in required_names], None
    for row_index, row in enumerate(rows):
        if len(row) >= min_cell_count and len(texts := _get_nonempty_cells(row)) >= min_cell_count:
            present = {text.casefold() for text in texts}
            if names and all(aliases & present for aliases in names):
                return HeaderCandidate(False, row_index, -len(texts))
            fallback = fallback or HeaderCandidate(True, row_index, -len(texts))
    return fallback


def split_lines(lines: Sequence[str], separator: str) -> list[list[str]]:
    """Return the fields of the record that starts at each of `lines`."""

    def parse_record(start: int) -> list[str]:
        # An open quote starts a multi-line name only if a later line closes it. Otherwise it belongs to a title.
        has_open_quote = lines[start].count('"') % 2 == 1
        try:
            return next(csv.reader(lines[start:], delimiter=separator, strict=has_open_quote), [])
        except csv.Error:  # an unclosed quote, or a field over the size limit because the separator is wrong
            return []

    return [parse_record(start) for start in range(len(lines))]


def validate_preamble(
    rows: Sequence[Sequence[Any]], row_index: int, line_numbers: Sequence[int], row_noun: str
) -> None:
    """Raise ValueError if a row above the header looks like data, as after sorting a file with its header.

    Rows above the header are not read, so such data would be dropped silently.
    """
    width = len(_get_nonempty_cells(rows[row_index]))
    for row, line_number in zip(rows[:row_index], line_numbers, strict=False):
        if (
            len(texts := _get_nonempty_cells(row)) >= width
            and sum(bool(_NUMBER.fullmatch(text)) for text in texts) >= 2
        ):
            raise ValueError(
                f"The header is in {row_noun} {line_numbers[row_index]}, but {row_noun} {line_number} "
                "above it looks like data. "
                f"Move the header up or, to skip the lines above it, pass --skip-lines {line_numbers[row_index] - 1}."
            )
