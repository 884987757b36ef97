"""Write a table in the format given by the file suffix, with labels stored as text."""

from io import BytesIO
from pathlib import Path
from typing import TextIO

import pandas as pd

from bayes_mmtr.data.atomic import write_atomically
from bayes_mmtr.data.tables import TEXT_SEPARATORS
from bayes_mmtr.data.tables.formulas import escape_formulas


def write_table(table: pd.DataFrame, path: Path) -> None:
    suffix = path.suffix.lower()
    with write_atomically(path) as temporary_path:
        if suffix == ".xlsx":
            temporary_path.write_bytes(_serialize_workbook(table))
        elif suffix == ".parquet":
            table.to_parquet(temporary_path, index=False)
        else:
            write_text(table, temporary_path, TEXT_SEPARATORS[suffix])


def write_text(table: pd.DataFrame, target: Path | TextIO, separator: str = ",") -> None:
    escape_formulas(table).to_csv(target, sep=separator, index=False, lineterminator="\n")


def _serialize_workbook(table: pd.DataFrame) -> bytes:
    content = BytesIO()
    with pd.ExcelWriter(content, engine="openpyxl") as writer:
        table.to_excel(writer, index=False)
        for row in writer.book.active.iter_rows():
            for cell in row:
                # openpyxl would store "=A1" as a formula and "#N/A" as an error.
                if isinstance(cell.value, str):
                    cell.data_type = "s"
    return content.getvalue()
