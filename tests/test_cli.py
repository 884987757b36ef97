import errno
import io
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from bayes_mmtr import MMTR, load
from bayes_mmtr.cli import main
from bayes_mmtr.data.files import read

LABELS = ["007", "NA", "=A1", *(f"s{k}" for k in range(9))]
ENTRIES = ["Fz_alpha", "Fz_beta", "Cz_alpha", "Cz_beta"]
COLUMN_OPTIONS = "--y score --groups subject --row visit --covariates age sex"
# Fixed penalties and one rank keep the fits short.
MODEL_OPTIONS = "--lambda-b 0.01 --lambda-l 0.01 --max-rank 1 --quiet"

pytestmark = pytest.mark.filterwarnings("ignore:The rank of axis")


def run_command(command):
    return main(command.split())


def parse_predictions(text):
    return pd.read_csv(io.StringIO(text), dtype={"group": str}, keep_default_na=False).replace("'=A1", "=A1")


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(0)
    group = np.tile(np.arange(len(LABELS)), 6)
    table = pd.DataFrame(rng.normal(size=(len(group), 4)), columns=ENTRIES)
    return table.assign(
        subject=np.array(LABELS)[group],
        visit=np.arange(len(group)) // len(LABELS),
        age=rng.uniform(20, 60, len(group)),
        sex=rng.choice(["F", "M"], len(group)),
        notes="none",
        score=100 + 2 * table["Fz_alpha"] + rng.normal(0, 3, len(LABELS))[group] + rng.normal(size=len(group)),
    )


@pytest.fixture(scope="module")
def working_directory(study, tmp_path_factory):
    """Change to a temporary directory that contains study.csv and its fit."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(working_directory := tmp_path_factory.mktemp("cli"))
        study.to_csv("study.csv", index=False)
        assert run_command(f"fit study.csv {COLUMN_OPTIONS} {MODEL_OPTIONS}") == 0
        yield working_directory


@pytest.fixture
def predict(working_directory, capsys):
    def predict(table, options=""):
        table.to_csv("new.csv", index=False)
        capsys.readouterr()
        assert run_command(f"predict fit.nc new.csv {options}") == 0
        return parse_predictions(capsys.readouterr().out)

    return predict


def test_help_does_not_import_numerical_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "bayes_mmtr", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert "--covariates" in result.stdout
    assert not {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()} & {"numpy", "jax", "pandas"}


def test_fit_reports_columns_and_matches_python_api(working_directory, study, capsys):
    assert run_command(f"fit study.csv {COLUMN_OPTIONS} {MODEL_OPTIONS} -o refit.nc") == 0
    captured, saved = capsys.readouterr(), load("refit.nc")
    assert captured.out.strip() == str(saved.summary()).strip()
    assert "not used    notes" in captured.err
    X = study[ENTRIES].to_numpy().reshape(-1, 2, 2)
    expected = MMTR(lambda_b=0.01, lambda_l=0.01, max_rank=1)
    expected.fit(X, study["score"], study["subject"], covariates=study[["age", "sex"]])
    np.testing.assert_allclose(saved.coef_, expected.coef_)
    assert set(saved.groups_) == set(LABELS)


def test_predictions_keep_input_order_and_match_python_api(predict, study):
    new = study.iloc[[14, 0, 1, 5]].assign(subject=["=A1", "007", "NA", "unseen"])
    table = predict(new.drop(columns="score").iloc[:, ::-1].rename(columns=str.upper), "--level 0.8")
    assert table.columns.tolist() == ["visit", "group", "known_group", "prediction", "lower", "upper"]
    assert table["group"].tolist() == new["subject"].tolist()
    assert table["known_group"].tolist() == [True, True, True, False]
    fit, data = load("fit.nc"), read(new, y="score", groups="subject", covariates=["age", "sex"])
    arguments = (data.X, data.groups, None, data.covariates)
    np.testing.assert_allclose(table["prediction"], fit.predict(*arguments))
    np.testing.assert_allclose(table[["lower", "upper"]], fit.predict_interval(*arguments, level=0.8))


def test_population_needs_no_labels(predict, study):
    new_group_predictions = predict(study.assign(subject="unseen"))
    np.testing.assert_allclose(
        predict(study.drop(columns="subject"), "--population")["upper"], new_group_predictions["upper"]
    )


def test_history_affects_only_its_group(predict, study):
    new = study[:2].assign(subject=["high", "other"])
    study[2:6].assign(subject="high", score=120).to_csv("history.csv", index=False)
    before, after = predict(new), predict(new, "--history history.csv")
    assert after["history_rows"].tolist() == [4, 0]
    assert after["prediction"][0] > before["prediction"][0] + 5
    assert after["prediction"][1] == pytest.approx(before["prediction"][1])


def test_other_layouts_and_formats_predict_the_same(predict, study):
    expected = predict(study)
    long = study.melt(study.columns.drop(ENTRIES), value_name="power")
    long[["channel", "band"]] = long.pop("variable").str.split("_", expand=True)
    long.to_parquet("long.parquet")
    assert run_command("predict fit.nc long.parquet --value power --axes channel band -o out.xlsx") == 0
    pd.testing.assert_frame_equal(pd.read_excel("out.xlsx", keep_default_na=False), expected)
    arrays = {"groups": study["subject"].tolist(), "age": study["age"], "sex": study["sex"].tolist()}
    np.savez("new.npz", X=study[ENTRIES].to_numpy().reshape(-1, 2, 2), **arrays)
    assert run_command("predict fit.nc new.npz -o out.parquet") == 0
    np.testing.assert_allclose(pd.read_parquet("out.parquet")["prediction"], expected["prediction"])


def test_predict_matches_numeric_labels_of_python_fit(working_directory, study, capsys):
    X = xr.DataArray(study[ENTRIES].to_numpy().reshape(-1, 2, 2), dims=("n", "a", "b"), coords={"a": [2, 1]})
    groups = study["subject"].factorize()[0]
    covariates = pd.DataFrame({"old": study["age"] > 40, "site": pd.Categorical((study["sex"] == "F") + 1)})
    fit = MMTR(lambda_b=0.01, lambda_l=0.01, max_rank=1).fit(X, study["score"], groups, covariates=covariates)
    fit.save("python.nc")
    groups[0] = 99
    table = study[ENTRIES].set_axis(["2_0", "2_1", "1_0", "1_1"], axis=1).assign(group=groups)
    table.join(covariates).to_csv("numbers.csv", index=False)
    assert run_command("predict python.nc numbers.csv") == 0
    predicted = parse_predictions(capsys.readouterr().out)
    np.testing.assert_allclose(predicted["prediction"], fit.predict(X, groups, covariates=covariates))
    assert predicted["known_group"].tolist() == (groups != 99).tolist()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit absent.csv", "absent.csv: No such file"),
        ("fit study.csv", "no column 'y' for --y"),
        ("fit study.csv -o study.csv", "one of the inputs"),
        ("fit study.csv -o absent/fit.nc", "directory does not exist"),
        (f"fit study.csv {COLUMN_OPTIONS} --chains 2", "--chains does not apply to --method map"),
        (f"fit study.csv {COLUMN_OPTIONS} --method paper --no-intercept", "intercept does not apply to --method paper"),
        (f"fit study.csv {COLUMN_OPTIONS} --lambda-b -1", "lambda_b"),
        ("predict study.csv study.csv", "study.csv"),
        ("predict fit.nc study.csv -o study.csv", "one of the inputs"),
        ("predict fit.nc study.csv -o out.doc", "must end in .csv"),
        ("predict fit.nc study.csv --groups absent", "no column 'absent'"),
        ("predict fit.nc stripped.csv", "'7' is not in the fit, but '007' is"),
        ("report fit.nc -o fit.nc", "one of the inputs"),
        ("demo --out study.csv", "not a directory"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_2(working_directory, study, capsys, command, message):
    study.replace({"subject": {"007": "7"}}).to_csv("stripped.csv", index=False)
    assert run_command(command) == 2
    captured = capsys.readouterr()
    assert captured.err.splitlines()[-1].startswith("error: ")
    assert message in captured.err.splitlines()[-1]
    assert not captured.out


def test_report_and_demo_get_their_arguments(working_directory, monkeypatch):
    calls = []
    stub = SimpleNamespace(
        write_report=lambda fit, path: calls.append((type(fit), path)),
        run_flights_demo=lambda directory, progress: calls.append((directory, progress)),
    )
    monkeypatch.setitem(sys.modules, "bayes_mmtr.report", stub)
    monkeypatch.setitem(sys.modules, "bayes_mmtr.cli.demo", stub)
    assert (run_command("report fit.nc"), run_command("demo --quiet")) == (0, 0)
    assert calls == [(MMTR, Path("fit.html")), (Path("demo"), False)]


def test_a_level_in_percent_is_a_usage_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        run_command("predict fit.nc new.csv --level 95")
    assert "between 0 and 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("failure", "exit_code", "message"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 1, "No space"),
        (MemoryError("Reduce max_rank."), 1, "Reduce max_rank."),
        (KeyboardInterrupt(), 130, "Interrupted"),
    ],
)
def test_failed_write_preserves_existing_file(working_directory, capsys, monkeypatch, failure, exit_code, message):
    def fail_after_partial_write(table, path, **options):
        path.write_text("partial")
        raise failure

    (working_directory / "existing.csv").write_text("original")
    monkeypatch.setattr(pd.DataFrame, "to_csv", fail_after_partial_write)
    assert run_command("predict fit.nc study.csv -o existing.csv") == exit_code
    assert message in capsys.readouterr().err
    assert (working_directory / "existing.csv").read_text() == "original"


def test_formula_label_is_escaped_on_stdout(working_directory, capsys):
    assert run_command("predict fit.nc study.csv") == 0
    assert capsys.readouterr().out.splitlines()[3].startswith("0,'=A1,True,")


@pytest.mark.filterwarnings("default")
def test_warning_is_printed_once_on_one_line(working_directory, study, capsys):
    study.assign(sex=["F.", *study["sex"][1:]]).to_csv("typo.csv", index=False)
    assert run_command(f"fit typo.csv {COLUMN_OPTIONS} {MODEL_OPTIONS} -o typo.nc") == 0
    notices = [line for line in capsys.readouterr().err.splitlines() if "both" in line]
    assert notices == ["notice: 'sex' contains both 'F' and 'F.'. Labels are compared as text, so use one spelling."]


def test_netcdf_fill_values_in_x_are_missing_values(working_directory, study, capsys):
    X = study[ENTRIES].to_numpy(copy=True)
    X[5, 1] = 9.969209968386869e36
    arrays = xr.Dataset({"X": (("n", "p"), X), "y": ("n", study["score"]), "groups": ("n", np.arange(len(X)) % 12)})
    arrays.to_netcdf("unwritten.nc", engine="h5netcdf", encoding={"X": {"_FillValue": None}})
    assert run_command("fit unwritten.nc -o unused.nc") == 2
    assert "X has NaN or infinite values, in rows 5 " in capsys.readouterr().err


def test_failed_save_prints_summary_and_reports_path(working_directory, capsys, monkeypatch):
    def raise_disk_full(path, content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = Path("fit.nc").read_bytes()
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    assert run_command(f"fit study.csv {COLUMN_OPTIONS} {MODEL_OPTIONS}") == 1
    captured = capsys.readouterr()
    assert "Entries of B that matter" in captured.out and "error: fit.nc: No space left on device." in captured.err
    assert Path("fit.nc").read_bytes() == before and not list(working_directory.glob("*backup*"))


def test_existing_default_output_is_backed_up(working_directory, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for content in ("first", "second"):
        Path("fit.nc").write_text(content)
        assert run_command(f"fit {working_directory / 'study.csv'} {COLUMN_OPTIONS} {MODEL_OPTIONS}") == 0
    assert [Path(f"fit-backup-{number}.nc").read_text() for number in (1, 2)] == ["first", "second"]
    assert "kept as fit-backup-2.nc" in capsys.readouterr().err and load("fit.nc").coef_.shape == (2, 2)


def test_fit_is_saved_after_broken_pipe(working_directory, monkeypatch):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert run_command(f"fit study.csv {COLUMN_OPTIONS} {MODEL_OPTIONS} -o piped.nc") == 1
    assert load("piped.nc").coef_.shape == (2, 2)


def test_progress_defaults_to_terminal_detection(working_directory, monkeypatch):
    calls = []
    monkeypatch.setitem(
        sys.modules, "bayes_mmtr.cli.demo", SimpleNamespace(run_flights_demo=lambda _, progress: calls.append(progress))
    )
    assert (
        run_command("demo")
        == run_command(f"fit study.csv {COLUMN_OPTIONS} {MODEL_OPTIONS.removesuffix(' --quiet')} -o bars.nc")
        == 0
    )
    assert calls == [load("bars.nc").progress] == [None]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [f"fit study.csv {COLUMN_OPTIONS} --method bayes --draws 1000000 -o unused.nc", "demo"]
)
def test_ctrl_c_prints_one_line_and_leaves_no_process(working_directory, command):
    arguments, pipes = (
        [sys.executable, "-m", "bayes_mmtr", *command.split()],
        dict.fromkeys(("stdout", "stderr"), subprocess.PIPE),
    )
    process = subprocess.Popen(
        arguments, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes
    )
    (process.stdout if command == "demo" else process.stderr).readline()
    time.sleep(8)
    process.send_signal(signal.SIGINT)
    errors = process.communicate(timeout=60)[1]  # it returns once every child has closed the pipes
    assert process.returncode == 130 and errors.endswith("\nInterrupted.\n") and "Warning" not in errors
