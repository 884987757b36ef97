"""Test the command line's options for random slopes and serial, time and row effects, and its forecasts."""

import io
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bayes_mmtr import MMTR, cli, load, simulate
from bayes_mmtr.cli.random_slopes import parse_random_slopes
from bayes_mmtr.data.dataset import ColumnRoles

ENTRIES = ["x_0_0", "x_0_1", "x_1_0", "x_1_1"]
FIT_COMMAND = "fit train.csv --groups subject --lambda-b 0.01 --lambda-l 0.01 --max-rank 0 --no-group-noise"
PREDICT_COMMAND = "predict --groups subject fit.nc"  # a fit made in Python stores no column names
SETTINGS = {"lambda_b": 0.01, "lambda_l": 0.01, "max_rank": 0, "group_noise": False, "random_slopes": False}
SAVED_DIRECTORY = Path(__file__).parent / "saved"

pytestmark = pytest.mark.filterwarnings("default::UserWarning")  # the commands print them as notices


@pytest.fixture(scope="module")
def table():
    """Return 14 days of 10 subjects. The first 10 days are the training data."""
    terms = {"serial_correlation": 0.8, "serial_variance": 2.0, "time_effect": (3.0, 0.9), "tau2": 0.2}
    slopes = {"groups": {"covariate0": 1.0}, "item": {"X": 0.2}}
    data = simulate(
        10, 14, shape=(2, 2), ranks=0, n_covariates=1, clusters={"item": (7, 1.0)}, random_slopes=slopes, **terms
    )
    return pd.DataFrame(data.X.reshape(-1, 4), columns=ENTRIES).assign(
        subject=[f"S{k}" for k in data.groups],
        item=[f"I{k}" for k in data.clusters["item"]],
        dose=data.covariates[:, 0],
        visit=data.time,
        day=pd.Timestamp("2024-01-20") + pd.to_timedelta(data.time, "D"),
        y=data.y,
    )


@pytest.fixture
def run_command(table, tmp_path, monkeypatch, capsys):
    """Return a function that runs a command beside train.csv, history.csv, new.csv and untimed.csv."""
    monkeypatch.chdir(tmp_path)
    for name, condition in {"train": "visit < 10", "history": "10 <= visit < 13", "new": "visit == 13"}.items():
        table.query(condition).to_csv(f"{name}.csv", index=False)
    table.query("visit == 13").drop(columns="day").to_csv("untimed.csv", index=False)

    def run_command(command, expected_exit_code=0):
        """Return the table that `predict` or `tables` prints, and the standard error."""
        exit_code, captured = cli.main(command.split()), capsys.readouterr()
        assert exit_code == expected_exit_code, captured.err
        has_table = not exit_code and not command.startswith("fit")
        return pd.read_csv(io.StringIO(captured.out)) if has_table else None, captured.err

    return run_command


def build_arguments(rows):
    return {"X": rows[ENTRIES].to_numpy().reshape(-1, 2, 2), "groups": rows["subject"]}


def fit_and_save(table, settings, **keywords):
    train = table.query("visit < 10")
    with warnings.catch_warnings(action="ignore"):
        fit = MMTR(family="normal", **SETTINGS | settings).fit(y=train["y"], **build_arguments(train), **keywords)
    fit.save("fit.nc")
    return fit


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["none"], False),
        (["auto"], "auto"),
        (["groups=dose,X", "item=X"], {"groups": ["dose", "X"], "item": ["X"]}),
        (["subject=dose", "groups=age, years"], {"groups": ["dose", "age, years"]}),
    ],
)
def test_random_slopes_are_parsed(values, expected):
    assert parse_random_slopes(values, ColumnRoles(groups="subject", covariates=["dose", "age, years"])) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--random-slopes dose", "takes FACTOR=NAMES"),
        ("--random-slopes none groups=X", "none or auto alone"),
        ("--random-slopes groups=X,", "takes FACTOR=NAMES"),
        ("--random-slopes item=X", "has the factor 'item'"),
        ("--random-slopes groups=dose", "has 'dose', which is not one of"),
        ("--time-effect", "needs time"),
        ("--row-effect", "does not apply to the normal family"),
        ("--white-noise --no-serial", "belongs to serial correlation"),
    ],
)
def test_invalid_term_option_gives_cause(run_command, options, message):
    assert message in run_command(f"{FIT_COMMAND} {options}", 2)[1]


def test_requested_terms_appear_in_variances_table(run_command):
    terms = "--random-slopes subject=dose item=X --white-noise --time-effect --no-row-effect"
    run_command(f"{FIT_COMMAND} --family normal --covariates dose --clusters item --time day {terms}")
    variances = run_command("tables fit.nc --table variances")[0].set_index(["factor", "term"])["variance"]
    expected = {"groups": ["intercept", "dose", "serial"], "item": ["intercept", "X"], "time": ["serial"]}
    assert set(variances.index) == {(factor, term) for factor, terms in expected.items() for term in terms}
    np.testing.assert_allclose(variances, load("fit.nc").variance_components_)
    assert load("fit.nc").fitted_params_["row_effect"] is False


def test_variances_table_is_written_for_oldest_file_format(run_command):
    Path("fit.nc").write_bytes((SAVED_DIRECTORY / "v1-map.nc").read_bytes())
    variances = run_command("tables fit.nc --table variances")[0].set_index(["factor", "term"])["variance"]
    assert variances["groups", "intercept"] == pytest.approx(load("fit.nc").intercept_variance_)


def test_variances_table_is_empty_without_random_terms(table, run_command):
    fit_and_save(table, {"random_intercept": False, "serial": False})
    assert run_command("tables fit.nc --table variances")[0].shape == (0, 3)


def test_column_named_time_forecasts_serial_effect_of_python_fit(table, run_command):
    settings = {"white_noise": True, "time_effect": False}
    fit, new = fit_and_save(table, settings, time=table.query("visit < 10")["day"]), table.query("visit == 13")
    new.rename(columns={"day": "time"}).to_csv("renamed.csv", index=False)
    expected, untimed = fit.predict(**build_arguments(new), time=new["day"]), fit.predict(**build_arguments(new))
    assert np.abs(expected - untimed).max() > 1e-3
    actual, stderr = run_command(f"{PREDICT_COMMAND} renamed.csv")
    np.testing.assert_allclose(actual["prediction"], expected)
    assert "notice" not in stderr


def test_time_column_is_named_missing_or_unused_in_prediction(table, run_command):
    fit = fit_and_save(table, {"serial": False, "time_effect": True}, time=table.query("visit < 10")["day"])
    arguments = build_arguments(new := table.query("visit == 13"))
    actual = run_command(f"{PREDICT_COMMAND} new.csv --time day")[0]
    np.testing.assert_allclose(actual["prediction"], fit.predict(**arguments, time=new["day"]))
    actual, stderr = run_command(f"{PREDICT_COMMAND} new.csv")
    np.testing.assert_allclose(actual["prediction"], fit.predict(**arguments))
    assert "notice: The rows have no 'time', so serial and time effects are not forecast" in stderr
    actual = run_command("predict fit.nc new.csv --time day --population")[0]
    np.testing.assert_allclose(actual["prediction"], fit.predict(arguments["X"]))
    assert "time must hold dates" in run_command(f"{PREDICT_COMMAND} new.csv --time visit", 2)[1]


def test_time_column_is_not_needed_if_no_term_uses_it(run_command):
    run_command(f"{FIT_COMMAND} --family normal --time day --no-serial --no-time-effect")
    expected, stderr = run_command("predict fit.nc untimed.csv")
    assert "notice" not in stderr
    actual, stderr = run_command("predict fit.nc new.csv --time day")
    assert "notice: --time is ignored" in stderr
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(
    "convert",
    [lambda days: days, lambda days: days.astype(str), lambda days: days.dt.date, lambda days: days.dt.to_period("D")],
    ids=["timestamps", "text", "dates", "periods"],
)
def test_factor_of_dates_gives_forecasts_for_known_and_new_dates(table, run_command, convert):
    days, new = convert(table["day"]), table.query("subject == 'S0' and visit >= 8")
    fit = fit_and_save(table, {"serial": False, "time_effect": True}, clusters={"day": days[table["visit"] < 10]})
    new.to_csv("new.csv", index=False)
    expected = fit.predict(**build_arguments(new), clusters={"day": days[new.index]})
    assert np.abs(expected - fit.predict(**build_arguments(new)))[2] > 1e-3  # the first new date
    np.testing.assert_allclose(run_command(f"{PREDICT_COMMAND} new.csv")[0]["prediction"], expected)


def test_new_level_of_date_factor_must_be_date(table, run_command):
    fit_and_save(table, {"serial": False, "time_effect": True}, clusters=table.query("visit < 10")[["day"]])
    table[:2].assign(day="holiday").to_csv("new.csv", index=False)
    assert "'holiday' must be a date" in run_command(f"{PREDICT_COMMAND} new.csv", 2)[1]


def test_history_updates_known_groups(table, run_command):
    run_command(f"{FIT_COMMAND} --family normal --time day --no-white-noise --no-time-effect")
    stale = run_command("predict fit.nc new.csv")[0]
    updated = run_command("predict fit.nc new.csv --history history.csv")[0]
    new, history = table.query("visit == 13"), table.query("10 <= visit < 13")
    history_arguments = build_arguments(history) | {"y": history["y"], "time": history["day"]}
    expected = load("fit.nc").predict(**build_arguments(new), time=new["day"], history=history_arguments)
    np.testing.assert_allclose(updated["prediction"], expected)
    assert updated["known_group"].all() and (updated["history_rows"] == 3).all()
    assert (updated["upper"] - updated["lower"] < stale["upper"] - stale["lower"]).all()
