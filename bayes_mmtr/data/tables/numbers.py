"""Parse numbers from text with either decimal mark and any thousands separator."""

import numpy as np
import pandas as pd

STRING_DTYPE = pd.StringDtype("pyarrow")
OTHER_MARK = {".": ",", ",": "."}
_SPACES = " '’\xa0\u202f\u2009"


def _build_ungrouped_pattern(mark: str) -> str:
    return rf"[-+]?(?:[0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"


def _build_grouped_pattern(mark: str, separators: str) -> str:
    return rf"[-+]?[1-9][0-9]{{0,2}}(?:[{separators}][0-9]{{3}})+(?:[{mark}][0-9]+)?"


def _normalize_text(column: pd.Series) -> pd.Series:
    return column.astype(STRING_DTYPE).str.strip().str.replace("−", "-")


def _match_pattern(text: pd.Series, pattern: str) -> np.ndarray:
    return text.str.fullmatch(f"(?:{pattern})", na=False).to_numpy(bool)


def _is_parsable(text: pd.Series, mark: str) -> np.ndarray:
    return _match_pattern(
        text, f"{_build_ungrouped_pattern(mark)}|{_build_grouped_pattern(mark, _SPACES + OTHER_MARK[mark])}"
    )


def infer_decimal_mark(columns: list[pd.Series]) -> str:
    """Return the decimal mark under which more cells of `columns` parse as numbers. 1,234 parses under both."""
    # A spreadsheet's numeric cells are stored without a decimal mark.
    texts = [
        (column[[isinstance(cell, str) for cell in column]] if column.dtype == object else column).astype(STRING_DTYPE)
        for column in columns
        if column.dtype.kind in "OU"
    ]
    if not any(text.str.contains(",", regex=False).any() for text in texts):
        return "."
    text = _normalize_text(pd.concat(texts))
    return max(OTHER_MARK, key=lambda mark: _is_parsable(text, mark).sum())


def find_ambiguous_point(columns: dict[str, pd.Series]) -> tuple[str, int] | None:
    """Return the column and position of a cell such as 1.034, unless another shows that a point is the decimal mark."""
    first = None
    for name, column in columns.items():
        text = _normalize_text(column)
        is_grouped = _match_pattern(text, _build_grouped_pattern(",", "."))
        if (text.str.contains(".", regex=False, na=False).to_numpy(bool) & ~is_grouped).any():
            return None
        if first is None and is_grouped.any():
            first = name, int(is_grouped.argmax())
    return first


def parse_numbers(column: pd.Series, mark: str, is_decimal_declared: bool) -> np.ndarray:
    """Parse `column` as floats, with NaN for text that is invalid or ambiguous.

    With a decimal point, 1,234 is parsed as 1234 only if `is_decimal_declared`, or if the column also contains a number
    such as 1,234.5.
    """
    if column.dtype == object:
        column = column.map(lambda cell: str(cell).replace(".", mark) if isinstance(cell, float) else cell)
    text, other_mark = _normalize_text(column), OTHER_MARK[mark]
    if not (valid := _match_pattern(text, _build_ungrouped_pattern(mark))).all():
        grouped = _match_pattern(text, _build_grouped_pattern(mark, other_mark))
        ambiguous = grouped & _is_parsable(text, other_mark)
        valid = valid | _match_pattern(text, _build_grouped_pattern(mark, _SPACES)) | grouped
        if not is_decimal_declared and np.array_equal(grouped, ambiguous):
            valid &= ~ambiguous
        text = text.where(valid).str.replace(f"[{_SPACES}{other_mark}]", "", regex=True)
    return text.str.replace(mark, ".").astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan)


def get_decimal_mark_advice(text: str, mark: str) -> str:
    """Return advice for a cell that is a number under the other decimal mark, or else an empty string."""
    cell, other_mark = _normalize_text(pd.Series([text])), OTHER_MARK[mark]
    if not _is_parsable(cell, other_mark)[0] or _match_pattern(cell, _build_ungrouped_pattern(mark))[0]:
        return ""
    if _is_parsable(cell, mark)[0]:
        return (
            f"If {other_mark!r} is the decimal mark, pass --decimal {other_mark!r}; for thousands, --decimal {mark!r}."
        )
    return f"The decimal mark in use is {mark!r}. Write all numbers in one format, or pass --decimal {other_mark!r}."
