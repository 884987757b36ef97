"""Property tests on seeded random tables: a valid file is read exactly, and a corrupt file is never misread."""

import csv
import io
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest

from bayes_mmtr.data.files import read

GROUPS = ["007", "NA", "Zoë", "a,b", "c;d", 'say "hi"', "O'Neil", "1.5", "two words", "=A1", "y", "#4", "2024-01-31"]
AXES = [["Fz", "Cz", "Pz"], ["1", "2", "10"], ["α", "low beta", "γ"]]
TITLES = ["Study 4", "# exported, by hand; 2024", '"Unclosed', "", "subject", "y;\t,|", "sep=;", "Rows: 12,5"]
NOTES = ["Weight, kg", "a;b", "note", "two\nlines", "x|y"]
INVALID_NUMBERS = ["", "NA", "n/a", "1.2.3", "1,2,3", "12 kg", "--1", "1e", "inf", "1 00", "0x10", "1_000", "<0.5"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Case(NamedTuple):
    lines: list[dict]  # one dict per line, keyed by column
    options: dict
    expected: dict  # by group and visit: y, the age, and X by its labels


def generate_case(rng, is_long):
    axes = [AXES[k][: rng.integers(2, 4)] for k in rng.permutation(3)[: rng.integers(1 + (not is_long), 4)]]
    names, note = [f"axis{k}" for k in range(len(axes))], str(rng.choice(NOTES))

    def draw_number():
        return round(float(rng.normal() * 10.0 ** rng.integers(-2, 5)), int(rng.integers(0, 7))) + 0.0

    lines, expected = [], {}
    for group, visit in product(rng.choice(GROUPS, 3, replace=False).tolist(), "12"):
        y, age, X = expected[group, visit] = (
            draw_number(),
            0.5 + len(expected),
            {entry: draw_number() for entry in product(*axes)},
        )
        shared = {"subject": group, "visit": visit, "y": y, "age": age, note: str(rng.choice(["", "1,5", "2.5", "ok"]))}
        if is_long:
            lines += [shared | dict(zip(names, entry, strict=True)) | {"value": value} for entry, value in X.items()]
        else:
            lines.append(shared | {"_".join(entry): value for entry, value in X.items()})
    columns = rng.permutation(list(lines[0])).tolist()
    lines = [{name: lines[k][name] for name in columns} for k in rng.permutation(len(lines))]
    options = {"groups": "subject", "row": "visit", "covariates": "age", "axes": names}
    return Case(lines, options | ({"value": "value"} if is_long else {}), expected)


def serialize_randomly(rng, lines):
    separator, decimal, line_ending = (
        str(rng.choice(items)) for items in (list(",;\t|"), list(".,"), ["\n", "\r\n", "\r"])
    )
    text = io.StringIO()
    text.write(
        str(rng.choice(["", "\ufeff"])) + "".join(title + line_ending for title in rng.choice(TITLES, rng.integers(3)))
    )
    header = csv.writer(text, delimiter=separator, lineterminator=line_ending, quoting=csv.QUOTE_ALL)
    writer = csv.writer(text, delimiter=separator, lineterminator=line_ending, quoting=int(rng.integers(2)))
    (header if "two\nlines" in lines[0] else writer).writerow(lines[0])
    for line in lines:
        writer.writerow(str(cell).replace(".", decimal) if isinstance(cell, float) else cell for cell in line.values())
        text.write(str(rng.choice(["", line_ending, separator * 2 + line_ending], p=[0.9, 0.05, 0.05])))
    return text.getvalue().encode()


def index_rows(data):
    entries = list(product(*(data.X[dim].values.tolist() for dim in data.X.dims[1:])))
    rows = zip(data.groups, data.ids["visit"], data.y, data.covariates["age"], data.X.values, strict=True)
    assert len(set(zip(data.groups, data.ids["visit"], strict=True))) == len(data.y)
    return {(group, visit): (y, age, dict(zip(entries, X.ravel(), strict=True))) for group, visit, y, age, X in rows}


@pytest.fixture(params=[False, True], ids=["wide", "long"])
def cases(request):
    generators = (np.random.default_rng([seed, request.param]) for seed in range(40))
    return ((rng, generate_case(rng, request.param)) for rng in generators)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "study.csv"


def test_random_format_variants_read_exactly(cases, path):
    for rng, case in cases:
        path.write_bytes(content := serialize_randomly(rng, case.lines))
        assert index_rows(read(path, **case.options)) == case.expected, content


def test_non_numeric_cell_error_gives_column_and_line(cases, path):
    for rng, case in cases:
        line = case.lines[rng.integers(len(case.lines))]
        name = rng.choice([name for name, cell in line.items() if isinstance(cell, float)])
        line[name] = str(rng.choice(INVALID_NUMBERS))
        path.write_bytes(serialize_randomly(rng, case.lines))
        with pytest.raises(ValueError, match=f"Column '{name}', line"):
            read(path, **case.options)


def test_inserted_byte_is_rejected_or_changes_one_row(cases, path):
    for rng, case in cases:
        content = serialize_randomly(rng, case.lines)
        offset = rng.integers(len(content))
        path.write_bytes(content := content[:offset] + bytes([rng.choice(list(b'",;\t|\n\0\xff '))]) + content[offset:])
        try:
            rows = index_rows(read(path, **case.options))
        except ValueError as error:
            assert str(error).startswith(f"{path}: ") and str(error).endswith((".", "?")), content
            continue
        values, expected_values = (
            sorted((y, age, sorted(X.values())) for y, age, X in items.values()) for items in (rows, case.expected)
        )
        assert len(values) == len(expected_values) and sum(row not in expected_values for row in values) <= 1, content
