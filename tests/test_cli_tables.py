"""Test that `bayes-mmtr tables` writes the tables that the estimator's methods return."""

import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xarray as xr

from bayes_mmtr import MMTR, load
from bayes_mmtr.cli import main


@pytest.fixture(scope="module")
def fit_path(study, tmp_path_factory):
    X = xr.DataArray(study.X, {"site": ["=A1", "b,c", "d"], "ms": [100, 200, 300, 400]}, ("row", "site", "ms"))
    path = tmp_path_factory.mktemp("tables") / "fit.nc"
    MMTR().fit(X, study.y, study.groups).save(path)
    return path


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
@pytest.mark.filterwarnings("ignore:A spreadsheet")
def test_each_table_is_written_to_separate_file(fit_path, tmp_path, suffix):
    assert main(["tables", str(fit_path), "-o", str(tmp_path / f"paper.{suffix}"), "--level", "0.9"]) == 0
    read, fit = {"csv": pd.read_csv, "xlsx": pd.read_excel, "parquet": pd.read_parquet}[suffix], load(fit_path)
    tables = {path.stem.removeprefix("paper-"): read(path) for path in tmp_path.iterdir()}
    assert list(tables.pop("checks")["holds"]) == list(fit.checks()["holds"])
    np.testing.assert_allclose(tables.pop("variances")["variance"], fit.variance_components_)
    expected = fit.components(0.9)._asdict() | {"coefficients": fit.coef_table(0.9), "groups": fit.group_table(0.9)}
    expected["regions"] = pd.concat([fit.region_table(by, 0.9) for by in (None, "site", "ms")])
    assert tables.keys() == expected.keys()
    for name, table in tables.items():
        np.testing.assert_allclose(table["upper"], expected[name]["upper"])
    if suffix == "xlsx":
        cell = openpyxl.load_workbook(tmp_path / "paper-regions.xlsx").active["B3"]
        assert (cell.value, cell.data_type) == ("=A1", "s")


def test_single_table_is_written_to_stdout(fit_path, capsys):
    assert main(["tables", str(fit_path), "--table", "contrast", "--sum", "site=b,c", "1=150:300"]) == 0
    expected = load(fit_path).contrast({"site": "b,c", "ms": [200, 300]})
    np.testing.assert_allclose(pd.read_csv(io.StringIO(capsys.readouterr().out)).iloc[0, 1:].astype(float), expected)
    assert main(["tables", str(fit_path), "--table", "regions", "--by", "ms", "site"]) == 0
    assert capsys.readouterr().out.startswith("ms,site,estimate")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--table contrast", "needs --sum"),
        ("--sum site=e", "no label 'e'"),
        ("--sum ms=early:late", "slice of 'ms'"),
        ("--by time", "axes are"),
        ("--table groups --by ms", "applies only to --table regions"),
    ],
)
def test_invalid_options_write_no_files(fit_path, capsys, options, message):
    assert main(["tables", str(fit_path), *options.split()]) == 2
    assert message in capsys.readouterr().err and list(fit_path.parent.iterdir()) == [fit_path]
