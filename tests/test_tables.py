import h5netcdf
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

from bayes_mmtr import datasets
from bayes_mmtr.data.files import read
from bayes_mmtr.data.label_normalization import validate_new_labels
from bayes_mmtr.data.tables.writing import write_table

WIDE = """\
subject,visit,sex,age,y,Fz_alpha,Fz_beta,Cz_alpha,Cz_beta
007,1,F,31.5,101.5,0.25,1.5,2.125,1234.5
NA,1,M,42,99.25,-0.5,2.5,3.5,4
=A1,1,F,55,100.5,0.75,3.5,1.5,5
007,2,F,32,98,1,2,3,0.1
"""
X = np.array([[0.25, 1.5, 2.125, 1234.5], [-0.5, 2.5, 3.5, 4], [0.75, 3.5, 1.5, 5], [1, 2, 3, 0.1]]).reshape(4, 2, 2)
Y = np.array([101.5, 99.25, 100.5, 98])
GROUPS = ["007", "NA", "=A1", "007"]
WIDE_OPTIONS = {"groups": "subject", "covariates": ["age", "sex"]}
LONG_OPTIONS = WIDE_OPTIONS | {"row": "visit", "axes": ["channel", "band"], "value": "power"}
HEADER, *LINES = WIDE.splitlines(keepends=True)


@pytest.fixture
def write_file(tmp_path):
    def save(text, name="study.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


def make_wide_frame():
    frame = pd.DataFrame([line.strip().split(",") for line in LINES], columns=HEADER.strip().split(","))
    return frame.astype(dict.fromkeys(frame.columns.drop(["subject", "sex"]), float))


def make_long_frame():
    long = make_wide_frame().melt(["subject", "visit", "sex", "age", "y"], value_name="power")
    long[["channel", "band"]] = long.pop("variable").str.split("_", expand=True)
    return long


def assert_expected_data(data):
    np.testing.assert_array_equal(data.X, X)
    np.testing.assert_array_equal(data.y, Y)
    assert data.groups.tolist() == GROUPS
    assert data.covariates.to_dict("list") == {"age": [31.5, 42, 55, 32], "sex": ["F", "M", "F", "F"]}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        pytest.param(WIDE, {}, id="plain"),
        pytest.param("\ufeff" + WIDE.replace("\n", "\r\n"), {}, id="bom and crlf"),
        pytest.param("\n" + WIDE.replace("\nNA", "\n\n  \n,,,,,,,,\nNA") + ",,\n\n", {}, id="blank lines"),
        pytest.param(WIDE.replace(",", ";"), {}, id="semicolons"),
        pytest.param(WIDE.replace(",", "\t"), {}, id="tabs"),
        pytest.param(WIDE.replace("1234.5", '"1,234.5"'), {}, id="thousands by commas"),
        pytest.param(WIDE.replace(",", ";").replace(".", ",").replace("1234", "1.234"), {}, id="thousands by points"),
        pytest.param(
            WIDE.replace(",", ";").replace(".", ",").replace("1234", "1\xa0234"), {}, id="thousands by spaces"
        ),
        pytest.param(WIDE.replace(",", "|"), {}, id="pipes"),
        pytest.param(WIDE.replace(",", ":"), {"separator": ":"}, id="colons"),
        pytest.param(WIDE.replace(",", ";").replace(".", ","), {}, id="semicolons and decimal commas"),
        pytest.param(WIDE.replace(",", ";").replace("visit", "Weight, kg"), {}, id="a comma in a name"),
        pytest.param(WIDE.replace(",", "\t").replace("visit", ",;" * 20), {}, id="more commas than tabs"),
        pytest.param(WIDE.replace("visit", '"visit\nnumber"'), {}, id="a multi-line name"),
        pytest.param("My study\n" + WIDE, {}, id="a title"),
        pytest.param('"My study, 2024\n' + WIDE, {}, id="a title with a comma and a quote"),
        pytest.param("My study,,,,,,,,\n\n" + WIDE, {}, id="a padded title"),
        pytest.param("# y: score\n# subject, y\nsubject,y\n" + WIDE, {}, id="comments that name columns"),
        pytest.param("sep=;\n" + WIDE.replace(",", ";"), {}, id="sep="),
        pytest.param(WIDE.replace(",", ";").replace(".", ","), {"decimal": ","}, id="decimal commas"),
        pytest.param(WIDE.replace(",", ", ").replace("\n", ",\n"), {}, id="spaces and a trailing separator"),
        pytest.param("My study\n\n" + WIDE, {"skip_lines": 1}, id="skipped lines"),
        pytest.param(HEADER.upper() + "".join(LINES), {}, id="upper case"),
        pytest.param(WIDE.replace("-0.5", "−5E-1").rstrip(), {}, id="minus sign and exponent"),
    ],
)
def test_format_variants_read_identically(write_file, text, options):
    assert_expected_data(read(write_file(text), **WIDE_OPTIONS, **options))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WIDE.replace(",", ";").replace("2.5", "2,5"), r"'Fz_beta', line 3, contains '2,5'.*--decimal ','"),
        (WIDE.replace("1234.5", '"1,234"'), r"'Cz_beta', line 2.*thousands"),
        (WIDE.replace("1234.5", '"12,34.5"'), r"'Cz_beta', line 2, contains '12,34.5'"),
        ("My study\n\n" + WIDE.replace("99.25", "?"), r"'y', line 5, contains '\?'"),
        ("My study\n" + WIDE.replace(",y,", ",score,"), r"no column 'y' for --y. The header has: subject, visit"),
        (LINES[0] + HEADER + "".join(LINES[1:]), r"header is in line 2, but line 1 above it looks like data"),
        (WIDE + WIDE, r"line 6, contains 'Fz_alpha'"),
        (WIDE.replace(",", " "), "--separator"),
        (WIDE.replace("\nNA,1,M,42", "\n \n\nNA,1,M,unknown"), r"'age', line 5, contains 'unknown'.*--categorical"),
        (WIDE.replace("F,31.5", '"F\nM",31.5').replace("99.25", "NA"), r"'y', line 4, contains 'NA'"),
        (HEADER + ",,,years,points,µV,µV,µV,µV\n" + "".join(LINES), r"line 2, contains 'µV'.*units"),
        (WIDE.replace("99.25", ""), r"'y', line 3, has no value"),
        (WIDE.replace("2.5", "1e999"), r"'Fz_beta', line 3.*not a finite number"),
        (WIDE.replace("NA", " "), r"'subject', line 3, has no label"),
        (WIDE.replace("NA", "N\0"), r"'subject', line 3.*control character"),
        (WIDE.replace("NA,1,", "NA,"), r"Line 3 has 8 fields"),
        (WIDE.replace("\n", ",note\n").replace("4,note", '4,"note'), r"quote opened in line 3"),
        (WIDE + "Total,5,F,160,399,1,9,10,1243\n", r"Line 6 contains 'Total'.*totals"),
        (WIDE.replace("visit", "y"), r"2 columns are named 'y'"),
        (WIDE.replace("visit", "visit_number"), r"do not fill a grid.*visit_alpha.*--ignore"),
        (WIDE.replace("visit", "day_of_visit"), r"unlike day_of_visit"),
        (WIDE.replace("Cz_beta", "other"), r"1 missing, such as Cz_beta"),
        (WIDE.replace("_", "."), r"Fz\.alpha.*--split"),
        (WIDE.replace("subject", "id"), r"no column 'subject' for --groups. The header has: id, visit"),
        (HEADER, "no rows"),
        ("", "empty"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_invalid_csv_error_gives_cause_and_location(write_file, text, message):
    with pytest.raises(ValueError, match=f"study.csv: .*{message}"):
        read(write_file(text), **WIDE_OPTIONS)


def test_non_utf8_file_requires_encoding_option(write_file):
    path = write_file(WIDE.replace("NA", "Zoë"), encoding="cp1252")
    with pytest.raises(ValueError, match="--encoding"):
        read(path, **WIDE_OPTIONS)
    assert read(path, **WIDE_OPTIONS, encoding="cp1252").groups[1] == "Zoë"


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
@pytest.mark.parametrize(
    ("frame", "names"), [(make_wide_frame(), WIDE_OPTIONS), (make_long_frame(), LONG_OPTIONS)], ids=["wide", "long"]
)
def test_every_table_format_round_trips(tmp_path, suffix, frame, names):
    write_table(frame, tmp_path / f"study{suffix}")
    assert_expected_data(read(tmp_path / f"study{suffix}", **names))


def test_xlsx_labels_are_stored_as_strings(tmp_path):
    table = pd.DataFrame({"group": ["=A1", "#N/A", "007"], "prediction": [1.5, 2.5, 3.5]})
    write_table(table, tmp_path / "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"][1:]
    assert [(cell.value, cell.data_type) for cell in cells] == [(label, "s") for label in table["group"]]


def test_csv_formula_escaping_round_trips(tmp_path):
    labels = ["=A1", "+x", "-2+3", "@home", "'=A1", "'tis", "-7", "a=b"]
    table = pd.DataFrame({"group": labels, "y": -1.5, "=a_1": 1, "=a_2": 2})
    write_table(table, tmp_path / "out.csv")
    header, *lines = (tmp_path / "out.csv").read_text().splitlines()
    assert header == "group,y,'=a_1,'=a_2"
    assert [line.split(",")[0] for line in lines] == ["'=A1", "'+x", "'-2+3", "'@home", "''=A1", "'tis", "-7", "a=b"]
    data = read(tmp_path / "out.csv", axes=["a", "b"])
    assert (data.groups.tolist(), data.X.a.values.tolist(), data.y[0]) == (labels, ["=a"], -1.5)


def test_ambiguous_comma_requires_decimal_option_or_unambiguous_number(write_file):
    text = "group;y;a_1;a_2;note\ng;1,234;5;{};0,5\n"
    with pytest.raises(ValueError, match=r"line 2, contains '1,234'.*--decimal ','.*thousands"):
        read(write_file(text.format(6)))
    assert read(write_file(text.format(6)), decimal=",").y == read(write_file(text.format("6,5"))).y == 1.234
    assert (
        read(write_file(text.format(6)), decimal=".").y
        == read(write_file(text.format(6) + "g;1,000.5;1;2;\n")).y[0]
        == 1234
    )
    with pytest.raises(ValueError, match=r"contains '1\.234'.*thousands"):
        read(write_file(text.replace("1,234", "1.234").format("6,5")))


def test_header_is_detected_in_prediction_data(write_file):
    path = write_file("New visits, 2024\n" + "Fz_alpha;Fz_beta;Weight, kg\n1,5;2,5;70,5\n")
    assert read(path, need_y=False, need_groups=False).X.values.tolist() == [[1.5, 2.5]]


@pytest.mark.parametrize("marker", ["N/A", "NaN", "#N/A", "."])
def test_missing_marker_is_category_only_if_declared(write_file, marker):
    path = write_file(WIDE.replace("1,M", f"1,{marker}"))
    with pytest.raises(ValueError, match=f"'sex', line 3, contains '{marker}', which marks a missing value"):
        read(path, **WIDE_OPTIONS)
    with pytest.warns(UserWarning, match="counts as a label"):
        assert read(path, **WIDE_OPTIONS, categorical="sex").covariates["sex"][1] == marker


@pytest.mark.parametrize(("label", "notice"), [("F.", "both 'F' and 'F.'"), ("NA", "'NA', which counts as a label")])
def test_suspicious_category_warns(write_file, label, notice):
    with pytest.warns(UserWarning, match=notice):
        read(write_file(WIDE.replace("2,F", f"2,{label}")), **WIDE_OPTIONS)


@pytest.mark.parametrize("convert", [pl.from_pandas, lambda frame: pl.from_pandas(frame).lazy(), pa.table])
def test_polars_and_arrow_frames_are_read(convert):
    assert_expected_data(read(convert(make_wide_frame()), **WIDE_OPTIONS))


def test_whitespace_in_last_sheet_cell_is_ignored(tmp_path):
    write_table(make_wide_frame(), tmp_path / "study.xlsx")
    workbook = openpyxl.load_workbook(tmp_path / "study.xlsx")
    workbook.active["XFD1048576"] = " "
    workbook.save(tmp_path / "study.xlsx")
    assert_expected_data(read(tmp_path / "study.xlsx", **WIDE_OPTIONS))


def test_workbook_with_a_title_and_two_sheets(tmp_path):
    with pd.ExcelWriter(tmp_path / "study.xlsx") as workbook:
        pd.DataFrame({"notes": ["see the next sheet"]}).to_excel(workbook, sheet_name="notes")
        make_wide_frame().replace("=A1", "A1").to_excel(
            workbook, sheet_name="data", startrow=2, startcol=1, index=False
        )
        workbook.sheets["data"]["A1"] = "My study"
    with pytest.warns(UserWarning, match="Only sheet 'data' of study.xlsx is read, not notes"):
        np.testing.assert_array_equal(read(tmp_path / "study.xlsx", **WIDE_OPTIONS).X, X)
    with pytest.raises(ValueError, match="no rows"):
        read(tmp_path / "study.xlsx", **WIDE_OPTIONS, sheet="notes")
    np.testing.assert_array_equal(
        read(tmp_path / "study.xlsx", **WIDE_OPTIONS, sheet="data", skip_lines=2, decimal=",").X, X
    )


def test_describe_lists_used_and_unused_columns(write_file):
    description = read(write_file(WIDE), groups="subject", covariates="sex").describe()
    for expected_text in [
        "4 rows",
        "Fz, Cz",
        "alpha, beta",
        "NA counts as a label",
        "sex (2 labels: F, M)",
        "visit, age",
    ]:
        assert expected_text in description


def test_flights_table_reads_as_flights():
    expected = datasets.flights()
    data = read(datasets.flights_table(), y="delay", axes=["weather", "hours"], row="date")
    xr.testing.assert_equal(data.X, expected.X)
    np.testing.assert_array_equal(data.groups, expected.groups)
    np.testing.assert_array_equal(data.ids["date"], expected.date.astype(str))
    assert data.unused == ["origin", "test"]


def test_entries_are_selected_by_pattern():
    data = read(make_wide_frame(), groups="subject", x="?z_*", z="*_beta", axes=["channel", "band"])
    np.testing.assert_array_equal(data.X, X)
    np.testing.assert_array_equal(data.Z, X[:, :, 1:])
    assert read(make_wide_frame(), groups="subject", x=["age", "visit"]).X.shape == (4, 2)
    with pytest.raises(ValueError, match="'y' is the response"):
        read(make_wide_frame(), groups="subject", x=["age", "y"])


def test_shared_prefix_is_dropped_and_numeric_labels_are_sorted():
    frame = pd.DataFrame({"y": [0], "group": [1]} | {f"X_{i}_{j}": [100 * i + j] for j in (10, 2) for i in (2, 1)})
    np.testing.assert_array_equal(read(frame).X, [[[102, 110], [202, 210]]])


def test_named_axes_allow_delimiter_in_first_label():
    frame = make_wide_frame().rename(columns=lambda name: name.replace("Fz", "left_ear"))
    assert read(frame, groups="subject", axes=["site", "band"]).X.site.values.tolist() == ["left_ear", "Cz"]


def test_numeric_codes_are_categorical_only_if_declared():
    frame = make_wide_frame().assign(site=["01", "02", "01", "10"])
    with pytest.warns(UserWarning, match="'01'.*--categorical"):
        assert read(frame, groups="subject", covariates="site").covariates["site"].tolist() == [1, 2, 1, 10]
    assert read(frame, groups="subject", categorical="site").covariates["site"].tolist() == frame["site"].tolist()


def test_a_categorical_dtype_keeps_its_order():
    frame = make_wide_frame().assign(dose=pd.Categorical([5, 10, 5, 10], [10, 20, 5]))
    assert read(frame, groups="subject", covariates="dose").covariates["dose"].cat.categories.tolist() == ["10", "5"]


@pytest.mark.parametrize("pair", [("007", "7"), ("S1", "s1"), ("2024-01-31", "31/01/2024")])
def test_near_duplicate_labels_warn(pair):
    with pytest.warns(UserWarning, match=f"both '{pair[0]}' and '{pair[1]}'"):
        read(make_wide_frame().assign(group=pair * 2))


def test_resolved_roles_read_new_data_without_response(write_file):
    first = read(write_file(WIDE), **WIDE_OPTIONS, row="visit")
    new = make_wide_frame().drop(columns=["y", "visit"]).iloc[:, ::-1].rename(columns=str.upper)
    reloaded = read(new, **vars(first.roles), need_y=False)
    xr.testing.assert_identical(reloaded.X, first.X)
    pd.testing.assert_frame_equal(reloaded.covariates, first.covariates)
    assert reloaded.y is None


def test_shuffled_long_table_of_three_axes():
    rng = np.random.default_rng(0)
    coords = {"visit": range(5), "row": [1, 2, 10], "b": [0.5, 1.5], "c": range(4)}
    arrays = xr.Dataset({name: (list(coords), rng.normal(size=(5, 3, 2, 4))) for name in ("x", "z")}, coords)
    long = arrays.to_dataframe().reset_index().sample(frac=1, random_state=0)
    data = read(long.assign(y=long["visit"], group="g"), value="x", z="z", axes=["row", "b", "c"], row="visit")
    order = long["visit"].unique()
    np.testing.assert_array_equal(data.y, order)
    np.testing.assert_array_equal(data.X, arrays["x"][order])
    np.testing.assert_array_equal(data.Z, arrays["z"][order])


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda long: long.drop(index=5), r"1 of 4 rows: subject 'NA', visit '1'.*lacks \(Fz, beta\)"),
        (lambda long: pd.concat([long, long[5:6]]), r"\(Fz, beta\) of subject 'NA', visit '1'.*row 6 and row 17"),
        (lambda long: long.assign(y=long["y"].mask(long.index == 5, 0)), r"'y'.*99.25 in row 2 and 0.0 in row 6"),
        (lambda long: long.assign(sex=long["sex"].mask(long.index == 5, "F")), r"'sex'.*M in row 2 and F in row 6"),
    ],
    ids=["missing", "repeated", "two responses", "two categories"],
)
def test_invalid_long_table_error_gives_cause_and_location(modify, message):
    with pytest.raises(ValueError, match=message):
        read(modify(make_long_frame()), **LONG_OPTIONS)


def test_npz(tmp_path):
    extra = {"age": [31.5, 42, 55, 32], "sex": list("FMFF"), "channel": ["Fz", "Cz"], "band": [1, 2], "test": Y > 99}
    np.savez(tmp_path / "study.npz", X=X, y=Y, subject=GROUPS, Z=X[:, 0], **extra)
    data = read(tmp_path / "study.npz", **WIDE_OPTIONS, axes=["channel", "band"])
    assert_expected_data(data)
    np.testing.assert_array_equal(data.Z, X[:, 0])
    assert (data.X.band.values.tolist(), data.unused) == (["1", "2"], ["test"])


def test_netcdf_rows_need_not_come_first(tmp_path):
    per_row = {"y": Y, "age": [31.5, 42, 55, 32], "sex": list("FMFF")}
    xr.Dataset(
        {"X": (("channel", "band", "trial"), np.moveaxis(X, 0, -1))} | {k: ("trial", v) for k, v in per_row.items()},
        {"subject": ("trial", GROUPS), "channel": ["Fz", "Cz"], "band": ["alpha", "beta"]},
    ).to_netcdf(tmp_path / "study.nc", engine="h5netcdf")
    data = read(tmp_path / "study.nc", **WIDE_OPTIONS)
    assert_expected_data(data)
    assert (data.X.channel.values.tolist(), data.unused) == (["Fz", "Cz"], [])


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("y", "f8", "has no value"),
        ("y", "f4", "has no value"),
        ("y", "i2", "has no value"),
        ("groups", "i4", "no label"),
    ],
)
def test_netcdf_default_fill_values_are_missing(tmp_path, name, dtype, message):
    with h5netcdf.File(tmp_path / "study.nc", "w") as file:
        file.dimensions = {"n": 4, "a": 2, "b": 2}
        file.create_variable("X", ("n", "a", "b"), data=X)
        for variable_name in ("y", "groups"):
            file.create_variable(variable_name, ("n",), data=np.arange(4, dtype=dtype))
        file[name][2] = h5netcdf.legacyapi.default_fillvals[dtype]
        file[name].attrs["scale_factor"] = 2.0
    with pytest.raises(ValueError, match=f"'{name}', index 2, .*{message}"):
        read(tmp_path / "study.nc")


def test_netcdf_packing_and_dates_are_decoded(tmp_path):
    days = np.datetime64("2024-01-31", "ns") + np.arange(4) * np.timedelta64(1, "D")
    arrays = xr.Dataset({"X": (("day", "a", "b"), X), "y": ("day", Y), "groups": ("day", GROUPS)}, {"day": days})
    packing = {"y": {"dtype": "i2", "scale_factor": 0.25, "_FillValue": -1}, "groups": {"dtype": "S1"}}
    arrays.to_netcdf(tmp_path / "study.nc", engine="h5netcdf", encoding=packing)
    data = read(tmp_path / "study.nc", time="day")
    assert (data.y.tolist(), data.groups.tolist()) == (Y.tolist(), GROUPS)
    np.testing.assert_array_equal(data.time, days)


@pytest.mark.parametrize(
    ("groups", "texts"),
    [
        (np.array([7, 8, 7, 9]), list("7879")),
        (np.array([7.0, 8.0, 7.0, 9.0]), list("7879")),
        (np.array([b"7", b"8", b"7", b"9"]), list("7879")),
        (np.datetime64("2024-01-31") + np.array([0, 1, 0, 1], "m8[D]"), ["2024-01-31", "2024-02-01"] * 2),
    ],
)
def test_labels_are_normalized_identically_in_every_format(tmp_path, groups, texts):
    np.savez(tmp_path / "study.npz", X=X, y=Y, groups=groups)
    assert read(tmp_path / "study.npz").groups.tolist() == texts
    assert read(make_wide_frame().assign(group=groups)).groups.tolist() == texts


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"groups": np.array(GROUPS, dtype=object)}, r"'groups'.*astype\(str\)"),
        ({"subject": GROUPS}, "no array 'groups'.*X, y, subject"),
        ({"groups": GROUPS[:3]}, "X has 4 rows"),
        ({"groups": [1, np.nan, 2, 2]}, "index 1, has no label"),
    ],
)
def test_invalid_npz_error_gives_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "study.npz", X=X, y=Y, **arrays)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "study.npz")


@pytest.mark.parametrize("suffix", [".npz", ".nc", ".xlsx", ".parquet", ".doc"])
def test_content_that_mismatches_suffix_is_rejected(write_file, suffix):
    with pytest.raises(ValueError, match=r"cannot be read as|must end in"):
        read(write_file(WIDE, f"study{suffix}"))


@pytest.mark.parametrize(
    ("known", "new", "variant"),
    [
        ("007", "8", "7"),
        ("7", "70", "7.0"),
        ("s1", "s2", "S1"),
        ("2024-01-31", "unseen", "31/01/2024"),
        ("2024-01-31", "2024-02-01", "2024-1-31"),
    ],
)
def test_variant_of_known_label_is_rejected(known, new, variant):
    with pytest.raises(ValueError, match=variant):
        validate_new_labels([new, variant], [known])


@pytest.mark.parametrize("option", ["groups", "clusters"])
def test_missing_marker_in_identifiers_is_rejected(write_file, option):
    with pytest.raises(ValueError, match="'subject', line 3, contains '#N/A', which marks a missing value"):
        read(write_file(WIDE.replace("NA,", "#N/A,")), **{"groups": "visit", option: "subject"})


@pytest.mark.parametrize("labels", [["Mean", "SD"], ["count", "mean", "std", "min", "max"], ["Median"], ["St. dev."]])
def test_summary_statistics_footer_is_rejected(write_file, labels):
    with pytest.raises(ValueError, match="looks like a row of totals or other summary statistics"):
        read(write_file(WIDE + "".join(f"{label},1,F,1,1,1,1,1,1\n" for label in labels)), **WIDE_OPTIONS)


@pytest.mark.parametrize(
    ("date_format", "frequency"), [("%Y%m%d", "D"), ("%Y%m", "MS"), ("%Y%m%d%H", "12h"), ("%Y%m%d%H%M", "721min")]
)
def test_compact_dates_are_parsed(write_file, date_format, frequency):
    dates = pd.date_range("2023-12-30", periods=4, freq=frequency)
    text = make_wide_frame().assign(day=dates.strftime(date_format)).to_csv(index=False)
    np.testing.assert_array_equal(read(write_file(text), **WIDE_OPTIONS, time="day").time, dates)


def test_year_last_dates_are_rejected_and_timestamps_stay_numeric():
    with pytest.raises(ValueError, match="date with the year last"):
        read(make_wide_frame().assign(day=[30122023, 31122023, 1012024, 2012024]), **WIDE_OPTIONS, time="day")
    seconds = 1_700_000_000 + np.arange(4)
    np.testing.assert_array_equal(read(make_wide_frame().assign(day=seconds), **WIDE_OPTIONS, time="day").time, seconds)


@pytest.mark.parametrize("separator", [";", "\t"])
def test_ambiguous_point_requires_decimal_option(write_file, separator):
    text = "group;y;a_1;a_2\ns;987;1;2\nt;1.034;3;4\n".replace(";", separator)
    with pytest.raises(ValueError, match=r"'y', line 3, contains '1.034', and no other number shows the decimal mark"):
        read(write_file(text))
    assert [read(write_file(text), decimal=mark).y[1] for mark in ".,"] == [1.034, 1034]
    assert (
        read(write_file(text.replace("4\n", "4.5\n"))).y[1]
        == read(write_file(text.replace(separator, ","))).y[1]
        == 1.034
    )


@pytest.mark.parametrize("names", [["age", "body_mass"], ["heart_rate", "body_mass"]])
def test_selected_non_grid_columns_form_vector(names):
    data = read(make_wide_frame().assign(body_mass=Y + 1, heart_rate=Y + 2), groups="subject", x=names)
    assert data.X.shape == (4, 2) and data.X["mode1"].values.tolist() == names


def test_binary_text_response_is_read():
    assert read(make_wide_frame(), groups="subject", y="sex").y.tolist() == ["F", "M", "F", "F"]
