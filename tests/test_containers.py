"""Tests of input that could be silently misread: row labels, polars frames, masks, missing markers and rounding."""

import warnings

import arviz_plots
import arviz_stats
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

from bayes_mmtr import MMTR, BayesianMMTR
from bayes_mmtr.preprocessing.scaling import compute_column_statistics, fit_scaling
from bayes_mmtr.preprocessing.schema import infer_schema

GROUP_LABELS = np.array([f"S{k}" for k in range(30)])
SEX = np.random.default_rng(0).choice(["female", "male"], 180)
SITE = np.array(list("abcdefghi"))[np.arange(180) % 9]
BASELINE_SETTINGS = {"family": "normal", "shared_matrix": False, "serial": False, "group_noise": False}
SHORT_CHAIN_SETTINGS = {"chains": 2, "warmup": 20, "draws": 20}

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not converged", "ignore:The rank of axis")


def make_fast_estimator(estimator_class, **settings):
    return estimator_class(
        **BASELINE_SETTINGS,
        **settings,
        **(SHORT_CHAIN_SETTINGS if estimator_class is BayesianMMTR else {"lambda_b": 0.01, "lambda_l": 0.01}),
    )


@pytest.fixture(scope="module")
def frames(study):
    """Return every argument of `fit` as a pandas object, all with the same index."""
    columns = {"y": study.y, "groups": GROUP_LABELS[study.groups], "time": np.arange(180.0), "offset": 0.0}
    table = pd.DataFrame(columns | {"sample_weight": 1.0})
    return dict(table.items()) | {
        "X": pd.DataFrame(study.X.reshape(180, 12), columns=list("abcdefghijkl")),
        "covariates": pd.DataFrame({"sex": SEX, "age": np.cos(np.arange(180))}),
        "clusters": pd.DataFrame({"site": SITE}),
    }


@pytest.fixture(scope="module", params=[MMTR, pytest.param(BayesianMMTR, marks=pytest.mark.slow)])
def fit(request, frames):
    with warnings.catch_warnings(action="ignore"):
        return make_fast_estimator(request.param, max_rank=0).fit(**frames)


def drop_y(arguments):
    return {name: values for name, values in arguments.items() if name != "y"}


def read_rows(**arguments):
    return infer_schema(arguments, intercept=True).read_rows(**arguments)


@pytest.mark.parametrize(
    "name", ["y", "groups", "Z", "covariates", "clusters", "time", "offset", "trials", "sample_weight"]
)
def test_permuted_row_labels_raise(estimator, frames, name):
    arguments = frames | {"Z": frames["X"], "trials": frames["sample_weight"]}
    with pytest.raises(ValueError, match=rf"^{name} has the row labels of X in another order.*{name}\.loc\[X\.index\]"):
        estimator().fit(**arguments | {name: arguments[name].sample(frac=1, random_state=0)})


def test_row_labels_are_compared_in_dicts_dataarrays_and_without_x(frames, study):
    rows, y = [f"r{k // 2}" for k in range(180)], frames["y"]
    X = xr.DataArray(study.X, dims=("trial", "a", "b"), coords={"trial": rows})
    with pytest.raises(ValueError, match="y has the row labels of X"):
        read_rows(X=X, y=y.set_axis(rows[::-1]))
    schema = infer_schema({"X": X}, intercept=True)
    with pytest.raises(ValueError, match="groups has the row labels of X"):
        schema.read_rows(X.transpose("b", "a", "trial"), groups=X[::-1, 0, 0])
    with pytest.raises(ValueError, match=r"clusters\['site'\] has the row labels of y"):
        read_rows(X=study.X, y=y, clusters={"site": frames["clusters"]["site"][::-1]})


def test_unrelated_row_labels_are_matched_by_position(frames):
    age = frames["covariates"]["age"]
    covariates = {"age": age.set_axis(age.index[::-1] + 5), "square": (age**2).set_axis(age.index + 500)}
    rows = read_rows(X=frames["X"], y=frames["y"].set_axis(np.arange(180)[::-1] + 1), covariates=covariates)
    np.testing.assert_array_equal(np.column_stack([rows.y, rows.W]), np.column_stack([frames["y"], age, age**2]))
    # polars has no row labels, so there is no order to validate.
    np.testing.assert_array_equal(read_rows(X=pl.from_pandas(frames["X"]), y=frames["y"][::-1]).y, frames["y"][::-1])


def test_prediction_and_history_validate_row_labels(fit, frames):
    with pytest.raises(ValueError, match="groups has the row labels of X"):
        fit.predict(**drop_y(frames) | {"groups": frames["groups"][::-1]})
    with pytest.raises(ValueError, match="In history: y has the row labels of X"):
        fit.predict(**drop_y(frames), history=frames | {"y": frames["y"][::-1]})


def test_polars_columns_are_matched_by_name(fit, frames):
    polars = {name: pl.from_pandas(values) for name, values in frames.items()}
    assert infer_schema(polars, intercept=True) == fit.schema_
    reordered = {name: polars[name][:, ::-1] for name in ("X", "covariates")}
    np.testing.assert_array_equal(fit.predict(**drop_y(polars) | reordered), fit.predict(**drop_y(frames)))


def test_one_row_of_a_frame_is_matched_by_name(fit, frames):
    other_arguments = {"covariates": frames["covariates"][:1], "offset": 0}
    np.testing.assert_allclose(
        fit.predict(frames["X"].iloc[0, ::-1], **other_arguments), fit.predict(frames["X"][:1], **other_arguments)
    )


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("name", ["X", "y", "groups", "covariates", "clusters", "time", "offset", "sample_weight"])
def test_masked_value_is_treated_as_missing(estimator, fit, frames, name, as_list):
    values = np.ma.array(frames[name].to_numpy(), mask=False)
    values[7] = np.ma.masked
    values = list(values) if as_list else values
    arguments = frames | {name: {"site": np.ma.ravel(np.ma.array(values))} if name == "clusters" else values}
    for call in (estimator().fit, fit.score):
        with pytest.raises(ValueError, match=rf"^{name}.*(NaN|missing).* rows 7 "):
            call(**arguments)


@pytest.mark.parametrize("marker", ["N/A", "NaN", "#N/A", ".", " "])
def test_missing_value_marker_is_a_level_only_if_declared(estimator, study, marker):
    sex = pd.Series(SEX).mask(np.arange(180) == 7, marker)
    with pytest.raises(ValueError, match=r"'sex' has missing labels.* rows 7 .*Categorical"):
        estimator().fit(study.X, study.y, study.groups, covariates={"sex": sex})
    schema = infer_schema({"X": study.X, "covariates": {"sex": sex.astype("category")}}, intercept=True)
    assert schema.covariates[0].levels == (marker, "female", "male")


@pytest.mark.parametrize("label", ["s0", "S0 ", "S0."])
def test_spelling_variant_of_known_group_raises(fit, frames, label):
    with pytest.raises(ValueError, match=f"In groups, the label '{label}' is not in the fit, but 'S0' is"):
        fit.predict(**drop_y(frames) | {"groups": [label] * 180})
    with pytest.raises(ValueError, match="but 'S0' is"):
        fit.predict(**drop_y(frames), history=frames | {"groups": [label] * 180})


def test_spelling_variant_of_known_cluster_level_raises(fit, frames):
    with pytest.raises(ValueError, match=r"In clusters\['site'\], the label 'A' is not in the fit, but 'a' is"):
        fit.predict_interval(**drop_y(frames) | {"clusters": {"site": ["A"] * 180}})


def test_spelling_variant_and_group_covariate_warn(study):
    covariates = {"sex": ["female.", *SEX[1:]], "subject": GROUP_LABELS[study.groups]}
    with pytest.warns(UserWarning) as caught:
        make_fast_estimator(MMTR, max_rank=0).fit(study.X, study.y, study.groups, covariates=covariates)
    text = " ".join(str(warning.message) for warning in caught)
    assert "'sex' contains both 'female' and 'female.'" in text
    assert "its random intercept is not identified, and its estimate means nothing. Leave out: subject." in text


def test_valid_covariates_produce_no_label_notice(fit):
    assert not [notice for notice in fit.notices_ if "identified" in notice or "holds" in notice]


@pytest.mark.parametrize(
    "convert",
    [lambda X: X, lambda X: X.astype(float), lambda X: X.astype(str).astype(float)],
    ids=["float32", "widened", "text"],
)
def test_float32_correlation_matrices_have_constant_diagonal_and_duplicate_triangles(convert):
    signals = np.random.default_rng(0).normal(size=(180, 4, 50))
    X = np.array([np.corrcoef(signal, dtype=np.float32) for signal in signals])
    assert np.ptp(X[:, 0, 0]) > 0 and (X.mT != X).any()
    scaling = fit_scaling(read_rows(X=convert(X), y=signals[:, 0, 0]), True, True, True)
    np.testing.assert_array_equal(scaling.weight[1:].reshape(4, 4) == 0, np.eye(4))
    assert len(scaling.columns) == 1 + 6


def test_small_float64_variation_is_not_treated_as_constant():
    noise = np.random.default_rng(0).normal(size=180)
    assert compute_column_statistics(np.column_stack([1 + 1e-7 * noise, 1e7 + noise.round()]), centred=True).size.all()


@pytest.mark.slow
def test_cross_validation_with_level_unique_to_one_group(study):
    covariates = {"site": np.where(study.groups == 3, "rare", "usual")}
    fit = MMTR([0.01, 0.1], 0.01, criterion="cv", cv=3, **BASELINE_SETTINGS)
    fit.fit(study.X, study.y, study.groups, covariates=covariates)
    assert np.isfinite(fit.tuning_["cv_deviance"]).all()


@pytest.mark.parametrize("dims", [None, ("column", "sample")])
@pytest.mark.slow
def test_arviz_supports_reserved_axis_names(study, frames, dims):
    X = frames["X"] if dims is None else xr.DataArray(study.X, dims=("row", *dims))
    idata = make_fast_estimator(BayesianMMTR, max_rank=0).fit(X, study.y, study.groups).idata_
    assert not {"column", "sample"} & set(idata["posterior"].dims)
    arviz_plots.plot_forest(idata, var_names="B")
    plt.close("all")
    assert len(arviz_stats.summary(idata, var_names="B", kind="stats")) == 12
