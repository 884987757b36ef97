"""Test clusters, times, offsets, trials and weights in every file format and through the command line."""

import io
import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from bayes_mmtr import MMTR, cli, load
from bayes_mmtr.data.files import read
from bayes_mmtr.data.tables.writing import write_table

ENTRIES = [f"{channel}_{band}" for channel in "abc" for band in "wxyz"]
KEYWORD_COLUMNS = {"clusters": "site_id", "time": "day", "offset": "log_size", "weights": "case_weight"}
OPTIONS = " ".join(f"--{option} {name}" for option, name in KEYWORD_COLUMNS.items())
LONG_OPTIONS = {"row": "visit", "axes": ["channel", "band"], "value": "value"}
MODEL_OPTIONS = "--lambda-b 0.01 --lambda-l 0.01 --max-rank 0 --no-shared-matrix --no-group-noise --quiet"
SETTINGS = {"lambda_b": 0.01, "lambda_l": 0.01, "max_rank": 0, "shared_matrix": False, "group_noise": False}

pytestmark = pytest.mark.filterwarnings("ignore:The fit has no labels")


@pytest.fixture(scope="module")
def table(study):
    rng, visit = np.random.default_rng(0), np.arange(180) % 6
    site = rng.integers(9, size=180)
    return pd.DataFrame(study.X.reshape(180, 12), columns=ENTRIES).assign(
        group=[f"S{k}" for k in study.groups],
        visit=visit,
        site_id=site + 1,
        day=pd.Timestamp("2024-01-20") + pd.to_timedelta(3 * visit + rng.integers(2, size=180), "D"),
        log_size=rng.normal(size=180),
        case_weight=rng.uniform(0.5, 2, 180),
        tries=rng.integers(5, 9, 180),
        y=study.y + 3 * rng.normal(size=9)[site],
    )


def to_long_format(table):
    long = table.melt(table.columns.drop(ENTRIES))
    long[["channel", "band"]] = long.pop("variable").str.split("_", expand=True)
    return long


def save_table(table, path):
    if path.suffix not in (".npz", ".nc"):
        return write_table(table, path)
    X, others = table[ENTRIES].to_numpy().reshape(-1, 3, 4), table.drop(columns=ENTRIES)
    arrays = {name: column.to_numpy(str if name == "group" else None) for name, column in others.items()}
    if path.suffix == ".npz":
        return np.savez(path, X=X, **arrays)
    variables = {name: ("n", values) for name, values in arrays.items()} | {"X": (("n", "p", "q"), X)}
    return xr.Dataset(variables, {"n": np.arange(len(X))[::-1]}).to_netcdf(path, engine="h5netcdf")


def build_arguments(table):
    return {
        "X": table[ENTRIES].to_numpy().reshape(-1, 3, 4),
        "groups": table["group"],
        "clusters": table[["site_id"]],
        "time": table["day"],
        "offset": table["log_size"],
        "sample_weight": table["case_weight"],
    }


@pytest.mark.parametrize("name", ["wide.csv", "wide.xlsx", "wide.parquet", "long.csv", "all.npz", "all.nc"])
def test_keyword_columns_are_read_from_every_format(table, tmp_path, name):
    table, long = table[:12], name.startswith("long")
    save_table(to_long_format(table) if long else table, tmp_path / name)
    data = read(tmp_path / name, **KEYWORD_COLUMNS, trials="tries", **(LONG_OPTIONS if long else {}))
    assert data.clusters["site_id"].tolist() == table["site_id"].astype(str).tolist()
    np.testing.assert_array_equal(data.time, table["day"])
    numbers = np.column_stack([data.X.values.reshape(12, 12), data.offset, data.trials, data.sample_weight])
    np.testing.assert_allclose(numbers, table[[*ENTRIES, "log_size", "tries", "case_weight"]], rtol=1e-14)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1,5", "2"], [1.5, 2]),
        (["31/01/2024", "01/02/2024"], pd.to_datetime(["2024-01-31", "2024-02-01"])),
        (["01/02/2024", "01/31/2024"], pd.to_datetime(["2024-01-02", "2024-01-31"])),
        (["2024-01-31", "2024-01-31T10:30+01:00"], pd.to_datetime(["2024-01-31 00:00", "2024-01-31 09:30"])),
        (pd.to_timedelta([1, 2], "h"), pd.to_timedelta([1, 2], "h")),
        (["01/02/2024", "01/03/2024"], "day and month are ambiguous"),
        (["2024-01-31", "soon"], "row 2, contains 'soon'"),
        (["2024-01-31", "now"], "row 2, contains 'now'"),
        (["2024-01-31", ""], "row 2, has no"),
        (["1", "2024-01-31"], "row 2, contains '2024-01-31'"),
    ],
)
def test_times_are_parsed_unambiguously_or_rejected(texts, expected):
    frame = pd.DataFrame({"group": "g", "y": 1, "a_1": 1, "a_2": 2, "day": texts})
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            read(frame, time="day")
    else:
        np.testing.assert_array_equal(read(frame, time="day").time, expected)


def test_long_table_keyword_columns_must_be_constant_within_row(table):
    long = to_long_format(table[:2])
    with pytest.raises(ValueError, match="'log_size' must be the same throughout"):
        read(long.assign(log_size=np.arange(24)), **KEYWORD_COLUMNS, **LONG_OPTIONS)


@pytest.fixture(scope="module")
def fit(table, tmp_path_factory):
    """Return a Python fit, saved as python.nc in a working directory that also contains the command's fit.nc."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(working_directory := tmp_path_factory.mktemp("keywords"))
        save_table(table, working_directory / "study.csv")
        with warnings.catch_warnings(action="ignore"):
            assert cli.main(f"fit study.csv {OPTIONS} --ignore tries --family normal {MODEL_OPTIONS}".split()) == 0
            fit = MMTR(family="normal", **SETTINGS).fit(y=table["y"], **build_arguments(table))
        fit.save("python.nc")
        yield fit


@pytest.fixture
def predict(fit, capsys, tmp_path):
    def predict(command, **tables):
        """Run `predict` after saving each of `tables` under its keyword, such as new_csv to new.csv."""
        paths = {name: tmp_path / name.replace("_", ".") for name in tables}
        for name, table in tables.items():
            save_table(table, paths[name])
        capsys.readouterr()
        exit_code, captured = cli.main(f"predict {command}".format(**paths).split()), capsys.readouterr()
        assert exit_code in (0, 2)
        return captured.err.splitlines()[-1] if exit_code else pd.read_csv(io.StringIO(captured.out))

    return predict


def test_cli_fit_matches_python_fit(fit):
    saved = load("fit.nc")
    np.testing.assert_allclose(saved.coef_, fit.coef_, atol=1e-6)
    assert saved.cluster_variances_ == pytest.approx(fit.cluster_variances_, rel=1e-4)
    assert saved.serial_correlation_ == pytest.approx(fit.serial_correlation_, abs=1e-4)


@pytest.mark.parametrize("name", ["new_csv", "new_npz", "new_nc"])
@pytest.mark.parametrize("of", ["observation", "mean"])
def test_cli_predictions_match_python_predictions(fit, predict, table, name, of):
    new = table[:9].assign(site_id=[1, 2, 99] * 3)
    actual = predict(f"python.nc {{{name}}} {OPTIONS} --of {of}", **{name: new})
    np.testing.assert_allclose(actual["prediction"], fit.predict(**build_arguments(new)))
    np.testing.assert_allclose(actual[["lower", "upper"]], fit.predict_interval(**build_arguments(new), of=of))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("new_csv", ""),
        ("new_npz", ""),
        ("new_nc", ""),
        ("new_parquet", "--value value --axes channel band --row visit"),
    ],
)
def test_stored_keyword_columns_apply_to_every_format(fit, predict, table, name, options):
    new = table[:9]
    actual = predict(f"fit.nc {{{name}}} {options}", **{name: to_long_format(new) if options else new})
    np.testing.assert_allclose(actual["prediction"], fit.predict(**build_arguments(new)), atol=1e-4)
    string_label_arguments = build_arguments(new.astype({"site_id": str}))
    np.testing.assert_allclose(actual[["lower", "upper"]], load("fit.nc").predict_interval(**string_label_arguments))


@pytest.mark.parametrize("command", ["fit.nc", f"python.nc {OPTIONS}"])
@pytest.mark.slow
def test_history_uses_keyword_columns(fit, predict, table, command):
    history, new = table[:4].assign(group="new", site_id=[1, 2, 77, 77]), table[4:6].assign(group="new", site_id=77)
    actual = predict(f"{command} {{new_csv}} --history {{history_csv}}", new_csv=new, history_csv=history)
    expected = fit.predict(**build_arguments(new), history=build_arguments(history) | {"y": history["y"]})
    np.testing.assert_allclose(actual["prediction"], expected, atol=0.05)
    assert np.abs(expected - fit.predict(**build_arguments(new))).min() > 0.5


@pytest.mark.parametrize("command", ["fit.nc", f"python.nc {OPTIONS}"])
@pytest.mark.parametrize("dropped", [[], ["group", "site_id"]])
def test_population_prediction_excludes_cluster_effects(fit, predict, table, command, dropped):
    command = command.replace("--clusters site_id", "") if dropped else command
    actual = predict(f"{command} {{new_csv}} --population", new_csv=table[:9].drop(columns=dropped))
    expected = fit.predict(**build_arguments(table[:9]) | {"groups": None, "clusters": None})
    np.testing.assert_allclose(actual["prediction"], expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The rows have no")
def test_missing_optional_columns_warn_in_prediction(fit, predict, table):
    for name in ("site_id", "case_weight"):
        with pytest.warns(UserWarning, match=f"The rows have no '{name}'"):
            read(table.drop(columns=name), **KEYWORD_COLUMNS, need_y=False)
    actual = predict("fit.nc {new_csv}", new_csv=table[:9].drop(columns=["site_id", "day", "case_weight"]))
    expected = fit.predict(**build_arguments(table[:9]) | {"clusters": None})
    np.testing.assert_allclose(actual["prediction"], expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The rows have no")
@pytest.mark.parametrize(
    ("command", "modify", "message"),
    [
        ("fit.nc", lambda new: new.drop(columns="log_size"), "no column 'log_size' for --offset"),
        ("fit.nc --weights typo", lambda new: new, "no column 'typo' for --weights"),
        ("fit.nc --clusters typo", lambda new: new, "no column 'typo' for --clusters"),
        ("python.nc", lambda new: new, "no column 'offset' for --offset"),
        ("fit.nc", lambda new: new.assign(site_id="01"), "'01' is not in the fit, but '1' is"),
        (f"python.nc {OPTIONS}", lambda new: new.assign(site_id="01"), "'01' is not in the fit, but '1' is"),
        ("fit.nc", lambda new: new.assign(case_weight=-1), "sample_weight is negative"),
    ],
)
def test_invalid_keyword_column_error_gives_cause(predict, table, command, modify, message):
    saved, *options = command.split()
    assert message in predict(" ".join([saved, "{new_csv}", *options]), new_csv=modify(table[:9]))


@pytest.mark.slow
def test_trials_select_binomial_family(predict, table, tmp_path):
    counts = table.assign(y=np.random.default_rng(0).binomial(table["tries"], 1 / (1 + np.exp(-table["a_w"]))))
    save_table(counts[[*ENTRIES, "group", "y", "tries"]], tmp_path / "counts.csv")
    assert cli.main(f"fit {tmp_path / 'counts.csv'} --trials tries {MODEL_OPTIONS} -o counts.nc".split()) == 0
    saved, actual = load("counts.nc"), predict("counts.nc {new_csv}", new_csv=counts)
    assert saved.family_ == "binomial"
    np.testing.assert_allclose(
        actual["prediction"], saved.predict(build_arguments(counts)["X"], counts["group"], trials=counts["tries"])
    )
