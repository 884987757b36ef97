import copy
import datetime
import inspect
import json
import pickle
import resource
import subprocess
import sys
from pathlib import Path

import arviz_stats
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from bayes_mmtr import MMTR, load, simulate
from bayes_mmtr.preprocessing.shared_matrices import compute_matrix_digests
from bayes_mmtr.results.records import RECORD_TYPES
from bayes_mmtr.results.storage import FORMAT_VERSION

SAVED = Path(__file__).parent / "saved"


def get_fitted_attributes(fit):
    names = [name for name in dir(fit) if name.endswith("_") and not name.startswith("_") and name != "result_"]
    return {name: getattr(fit, name) for name in names if hasattr(fit, name)}


@pytest.fixture(params=["map_fit", "posterior_fit"])
def fit(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def path(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


@pytest.mark.slow
def test_a_new_process_predicts_the_same_bit_for_bit(fit, path, study, tmp_path):
    groups = np.where(study.groups < 20, study.groups, 99)
    np.savez(tmp_path / "rows.npz", X=study.X, groups=groups)
    code = (
        "import numpy as np, bayes_mmtr; fit, rows = bayes_mmtr.load('fit.nc'), np.load('rows.npz');"
        "np.save('out.npy', np.column_stack([fit.predict(**rows), fit.predict_interval(**rows)]))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    expected = np.column_stack([fit.predict(study.X, groups), fit.predict_interval(study.X, groups)])
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), expected)


def test_a_fit_is_loaded_whole(fit, path, study):
    loaded = load(path)
    assert type(loaded) is type(fit) and loaded.get_params() == fit.get_params()
    assert (
        loaded.summary() == fit.summary() and get_fitted_attributes(loaded).keys() == get_fitted_attributes(fit).keys()
    )
    for name, value in get_fitted_attributes(fit).items():
        if isinstance(value, pd.DataFrame | pd.Series | pd.Index | xr.DataTree):
            assert getattr(loaded, name).equals(value)
        else:
            np.testing.assert_equal(getattr(loaded, name), value)
    history = (study.X[:3], study.y[:3], [99] * 3)
    np.testing.assert_array_equal(*(f.predict_interval(study.X[3], 99, history=history) for f in (fit, loaded)))


def test_training_rows_are_saved_only_when_asked(fit, path, study):
    def contains_rows():
        return [value.tobytes() in path.read_bytes() for value in (study.y[5], study.X[5, 1, 2])]

    assert contains_rows() == [False, False]
    with pytest.raises(ValueError, match="include_data=True"):
        load(path).fitted_table()
    fit.save(path, include_data=True)
    assert contains_rows() == [True, True]
    pd.testing.assert_frame_equal(load(path).fitted_table(), fit.fitted_table())


def test_arviz_opens_a_saved_posterior(posterior_fit, tmp_path):
    posterior_fit.save(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc", engine="h5netcdf") as tree:
        means = arviz_stats.summary(tree, var_names=["B"], kind="stats", round_to="none")["mean"]
    np.testing.assert_allclose(means, posterior_fit.coef_.ravel())


@pytest.mark.parametrize(
    "labels",
    [
        ["007", "NA", "=A1", "é/\n", "7", *(f"s{k}" for k in range(25))],
        [*range(29), "last"],
        list(np.arange(30) / 4),
        [datetime.date(2024, 1, k + 1) for k in range(30)],
        list(pd.date_range("2024-03-20", periods=30, tz="Europe/Paris")),
        list(pd.period_range("2020-01", periods=30, freq="M")),
        [(k // 5, "abcde"[k % 5]) for k in range(30)],
    ],
    ids=["text", "mixed", "float", "date", "zoned", "period", "tuple"],
)
@pytest.mark.filterwarnings("ignore:'groups' contains both")
def test_labels_survive(study, labels, tmp_path):
    groups, dims = [labels[k] for k in study.groups], ("row", "a/b", "draw")
    X = xr.DataArray(study.X, dims=dims, coords={"a/b": ["007", "NA", "=A1"], "draw": [0.5, 1.0, 2.0, 4.0]})
    fit = MMTR(max_rank=0).fit(X, study.y, groups)
    fit.save(tmp_path / "fit.nc")
    loaded = load(tmp_path / "fit.nc")
    assert set(loaded.random_effects_) == set(labels) and loaded.schema_ == fit.schema_
    np.testing.assert_array_equal(loaded.predict(X, groups), fit.predict(X, groups))
    assert not np.isclose(loaded.predict(X, groups), loaded.predict(X)).any()


def test_a_full_disk_leaves_the_earlier_file_whole(fit, path):
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            fit.save(path, include_data=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_damaged_files_are_refused(fit, path):
    content = path.read_bytes()
    at = content.index(fit.coef_.tobytes()) + 3
    for damaged in (b"", content[: len(content) // 2], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            load(path)


def test_foreign_files_are_refused_and_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "pickle.nc").write_bytes(pickle.dumps(Payload()))
    xr.Dataset({"rain": ("day", [1.0])}).to_netcdf(tmp_path / "other.nc", engine="h5netcdf")
    for name in ("pickle.nc", "other.nc"):
        with pytest.raises(ValueError, match="not a fit saved by bayes_mmtr"):
            load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_newer_file_asks_for_an_upgrade(path):
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = FORMAT_VERSION + 1
    with pytest.raises(ValueError, match=r"newer bayes_mmtr.*Upgrade"):
        load(path)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("kind", ["map", "posterior"])
def test_files_of_every_version_still_open(version, kind):
    expected = json.loads((SAVED / f"v{version}-{kind}.json").read_text())
    fit = load(SAVED / f"v{version}-{kind}.nc")
    rows = expected["rows"] | {"covariates": pd.DataFrame(expected["rows"]["covariates"])}
    np.testing.assert_allclose(fit.predict(**rows), expected["prediction"], rtol=1e-12)
    np.testing.assert_allclose(fit.predict_interval(**rows), expected["interval"], rtol=1e-12)
    np.testing.assert_allclose(fit.coef_table()["estimate"], expected["estimates"], rtol=1e-12)
    assert "site[south]" in fit.summary() and len(fit.fitted_table()) == fit.group_sizes_.sum()
    newest = load(SAVED / f"v{FORMAT_VERSION}-{kind}.nc")
    assert get_fitted_attributes(fit).keys() == get_fitted_attributes(newest).keys()
    assert kind != "map" or list(fit.tuning_) == list(newest.tuning_)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("estimator", "has_sites"),
    [("map", False), ("map", True), pytest.param("posterior", True, marks=pytest.mark.slow)],
    indirect=["estimator"],
)
def test_a_default_file_cannot_confirm_a_training_matrix(estimator, has_sites, tmp_path):
    data = simulate(30, 6, shape=(3, 4), ranks=0, shared_matrix=(20, 2.0), clusters={"site": (7, 1.0)})
    clusters = data.clusters if has_sites else None
    fit = estimator(shared_matrix=True, max_rank=0).fit(data.X, data.y, data.groups, clusters=clusters)
    with pytest.warns(UserWarning, match="effects of shared matrices are not saved"):
        fit.save(path := tmp_path / "fit.nc")
    with xr.open_datatree(path, engine="h5netcdf") as tree:
        record = tree["fit"]["record"].values.tobytes().decode()
        assert not any(str(digest) in record for digest in compute_matrix_digests(data.X))
        assert "result.findings.matrix_rows" not in tree["fit"]
        assert tree["fit"]["result.predictor.effects.means.shared_matrix"].size == 0
    loaded, unseen = load(path), data.X + 1e-9
    for method in ("predict", "predict_interval"):
        found, expected = (
            getattr(each, method)(X, data.groups, clusters=clusters) for each, X in ((loaded, data.X), (fit, unseen))
        )
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert loaded.cluster_effects_["matrix"] == {} and loaded.cluster_variances_ == fit.cluster_variances_
    history = {
        "X": data.X[:6],
        "y": data.y[:6],
        "groups": [99] * 6,
        "clusters": {"site": [0] * 6} if has_sites else None,
    }
    assert np.isfinite(loaded.predict_interval(data.X[:2], [99] * 2, history=history)).all() and loaded.summary()
    fit.save(path, include_data=True)
    np.testing.assert_array_equal(load(path).predict(data.X), fit.predict(data.X))


def test_groups_added_to_idata_are_saved_unless_they_reveal_rows(posterior_fit, study, tmp_path):
    fit, notes = copy.deepcopy(posterior_fit), xr.Dataset({"dose": ("arm", [1.0, 2.0]), "name": ("arm", ["a", "b"])})
    fit.idata_["notes"], fit.idata_["notes/nested"] = notes.assign(residual=("case", study.y)), notes
    fit.idata_["observed_data"] = xr.Dataset({"y": ("row", study.y)})
    with pytest.warns(UserWarning, match="not saved: observed_data, notes/residual"):
        fit.save(path := tmp_path / "fit.nc")
    assert (
        load(path).idata_["notes/nested"].to_dataset().equals(notes) and study.y[5].tobytes() not in path.read_bytes()
    )
    fit.save(path, include_data=True)
    assert load(path).idata_.equals(fit.idata_)


def test_the_settings_of_the_fit_are_saved_and_not_later_ones(fit, tmp_path):
    copy.deepcopy(fit).set_params(max_rank=0, family="poisson").save(tmp_path / "fit.nc")
    assert load(tmp_path / "fit.nc").get_params() == fit.get_params()


@pytest.mark.parametrize("kind", sorted(RECORD_TYPES.keys() - {"model"}))
def test_the_schema_covers_every_attribute(kind):
    assert set(RECORD_TYPES[kind].attributes.values()) == set(inspect.signature(RECORD_TYPES[kind].cls).parameters)
