"""Tests of the scikit-learn estimator interface, with covariates, history and arrays of any order."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
import sklearn
from dense import compute_fitted_covariance, compute_relative_error
from marks import NO_OPTIONAL_TERMS, map_only
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score

from bayes_mmtr import MMTR, BayesianMMTR, simulate


@pytest.fixture(scope="module")
def covariate_data(study):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.uniform(20, 70, 180), "site": rng.choice(["north", "south", "west"], 180)})
    return table, study.y + 0.2 * table["age"] + table["site"].map({"north": 0, "south": 3, "west": -2})


def test_categorical_covariates_are_dummy_coded_and_matched_by_name(estimator, study, covariate_data):
    table, y = covariate_data
    fit = estimator().fit(study.X, y, study.groups, covariates=table)
    assert fit.covariate_names_ == ["age", "site[south]", "site[west]"]
    rows = fit.coef_table(0.999).query("kind == 'covariate'")
    assert (rows["lower"] < [0.2, 3, -2]).all() and (rows["upper"] > [0.2, 3, -2]).all() and rows["selected"].all()
    west = np.flatnonzero(table["site"] == "west")
    predicted = fit.predict(study.X[west], study.groups[west], covariates=table.iloc[west, ::-1])
    np.testing.assert_allclose(predicted, fit.predict(study.X, study.groups, covariates=table)[west])
    with pytest.raises(ValueError, match="'site' has levels that the fit never saw: east"):
        fit.predict(study.X, covariates=table.assign(site="east"))


def test_numeric_text_with_non_numeric_value_raises(study, covariate_data):
    ages = covariate_data[0]["age"].round(1).astype(str).mask(np.arange(180) == 4, "unknown")
    with pytest.raises(ValueError, match="'age' is text that reads as numbers, apart from unknown"):
        MMTR().fit(study.X, study.y, study.groups, covariates=ages)


def test_clone_and_pickle(estimator, study):
    fit = estimator(max_rank=(3, 4)).fit(study.X, study.y, study.groups)
    assert clone(fit).get_params() == fit.get_params()
    with pytest.raises(NotFittedError):
        clone(fit).predict(study.X)
    copy = pickle.loads(pickle.dumps(fit))
    np.testing.assert_array_equal(
        copy.predict_interval(study.X, study.groups), fit.predict_interval(study.X, study.groups)
    )


@map_only
@pytest.mark.slow
def test_model_selection_routes_groups_z_and_covariates(estimator, study, covariate_data):
    (table, y), Z = covariate_data, study.X + 1
    row_arguments, folds = {"groups": study.groups, "Z": Z, "covariates": table}, GroupKFold(2)
    with sklearn.config_context(enable_metadata_routing=True):
        scores = cross_val_score(estimator(), study.X, y, cv=folds, params=row_arguments)
        search = GridSearchCV(estimator(), {"random_state": [0]}, cv=folds, refit=False).fit(
            study.X, y, **row_arguments
        )
    train, test = next(folds.split(study.X, y, study.groups))
    fit = estimator().fit(study.X[train], y[train], study.groups[train], Z[train], table.iloc[train])
    predicted = fit.predict(study.X[test], study.groups[test], Z[test], table.iloc[test])
    assert scores[0] == search.cv_results_["split0_test_score"][0] == r2_score(y[test], predicted) > 0.9


def test_history_improves_predictions_for_new_group(estimator):
    data = simulate(40, 12, shape=(3, 4), ranks=(1, 2), intercept_variance=1.0)
    first = np.arange(480) % 12 < 6
    train, is_history, is_test = first & (data.groups < 30), first & (data.groups >= 30), ~first & (data.groups >= 30)
    fit = estimator().fit(data.X[train], data.y[train], data.groups[train])
    history, rows = (
        (data.X[is_history], data.y[is_history], data.groups[is_history]),
        (data.X[is_test], data.groups[is_test]),
    )
    without_history, with_history = fit.predict(*rows), fit.predict(*rows, history=history)
    assert np.mean((with_history - data.y[is_test]) ** 2) < 0.6 * np.mean((without_history - data.y[is_test]) ** 2)
    assert (
        np.diff(fit.predict_interval(*rows, history=history)).mean() < 0.8 * np.diff(fit.predict_interval(*rows)).mean()
    )
    np.testing.assert_array_equal(fit.predict(*rows), without_history)
    of_known_groups = {"X": data.X[6:12], "y": data.y[6:12], "groups": data.groups[6:12]}
    np.testing.assert_array_equal(fit.predict(*rows, history=of_known_groups), without_history)


def test_training_rows_as_history_reproduce_random_effects(study, map_fit):
    new_labels = study.groups + 100
    predicted = map_fit.predict(study.X, new_labels, history=(study.X, study.y, new_labels))
    np.testing.assert_allclose(predicted, map_fit.predict(study.X, study.groups))


def test_prediction_intervals_are_slightly_wider_than_plug_in_intervals(study, map_fit):
    plug_in = 2 * 1.96 * np.sqrt(np.diag(compute_fitted_covariance(map_fit, study.X, study.groups)))
    ratios = np.diff(map_fit.predict_interval(study.X))[:, 0] / plug_in
    assert ratios.min() > 1 and ratios.max() < 1.4
    with pytest.raises(ValueError, match="level must be between 0 and 1"):
        map_fit.predict_interval(study.X, level=95)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The rank of axis")
@map_only  # benchmarks/studies runs the posterior
def test_three_way_estimation_error_decreases_with_group_count(estimator):
    """The baseline of 20 groups is always the MAP estimate, so that a posterior compiles one sampler only."""
    errors = []
    for n, create_estimator in ((20, MMTR), (160, estimator)):
        data = simulate(n, 6, shape=(4, 3, 3), ranks=(2, 1, 2))
        fit = create_estimator(max_rank=(3, 2, 3))
        if "draws" in fit.get_params():
            fit.set_params(draws=2000)  # the last rank's probabilities are 0.8 and 0.2, which 250 draws can reverse
        fit.fit(data.X, data.y, data.groups)
        pairs = zip([fit.coef_, *fit.covariances_], [data.truth.coef, *data.truth.covariances], strict=True)
        errors.append([compute_relative_error(*pair) for pair in pairs])
    assert fit.ranks_ == (2, 1, 2)
    assert np.less(errors[1], errors[0]).all() and np.less(errors[1], [0.02, 0.25, 0.25, 0.25]).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The chains have not converged", "ignore:The rank of axis")
def test_three_way_posterior_recovers_coefficients_and_covariances():
    data = simulate(160, 6, shape=(4, 3, 3), ranks=(2, 1, 2))
    fit = BayesianMMTR(chains=1, warmup=100, draws=100, max_rank=2, n_jobs=1, **NO_OPTIONAL_TERMS)
    fit.fit(data.X, data.y, data.groups)
    pairs = zip([fit.coef_, *fit.covariances_], [data.truth.coef, *data.truth.covariances], strict=True)
    np.testing.assert_array_less([compute_relative_error(*pair) for pair in pairs], [0.02, 0.25, 0.25, 0.25])


@map_only
def test_dataframe_x_without_random_slopes(estimator):
    data = simulate(30, 6, shape=(3,), ranks=0, density=1, intercept_variance=1.0)
    X = pd.DataFrame(data.X, columns=["dose", "weight", "time"])
    fit = estimator(max_rank=0).fit(X, data.y, data.groups)
    assert fit.ranks_ == (0,) and fit.effect_variance_ == 0 and not fit.random_effects_[0].any()
    assert list(fit.coef_table().index) == ["intercept", "dose", "weight", "time"] and "weight" in fit.summary()
    np.testing.assert_allclose(fit.coef_, data.truth.coef, atol=0.25)
    np.testing.assert_array_equal(fit.predict(X.iloc[:, ::-1]), fit.predict(data.X))


def test_fitting_leaves_jax_in_single_precision(map_fit, posterior_fit):
    assert map_fit.coef_.dtype == posterior_fit.coef_.dtype == np.float64
    assert jax.numpy.zeros(1).dtype == np.float32


def test_import_does_not_load_jax_sklearn_or_pandas():
    code = "import sys, bayes_mmtr; print(sorted({'jax', 'sklearn', 'pandas'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_large_x_modified_after_fit_raises(study, monkeypatch, tmp_path):
    monkeypatch.setattr("bayes_mmtr.results.kept_rows.MAX_COPY_BYTES", 1000)
    X = study.X.copy()
    fit = MMTR().fit(X, study.y, study.groups)
    table = fit.fitted_table()
    X[100, 1, 1] += 1
    for operation in (fit.fitted_table, lambda: fit.save(tmp_path / "fit.nc", include_data=True)):
        with pytest.raises(ValueError, match="X has changed since the fit"):
            operation()
    X[100] = study.X[100]
    pd.testing.assert_frame_equal(fit.fitted_table(), table)


def test_mutating_attributes_or_settings_does_not_change_fit(study):
    fit = MMTR().fit(study.X, study.y, study.groups)
    summary, predicted = fit.summary(), fit.predict(study.X, study.groups)
    fit.coef_[:], fit.random_effects_[0][:] = 0, 0
    fit.set_params(intercept=False, random_intercept=False, criterion="cv")
    assert fit.summary() == summary and (fit.predict(study.X, study.groups) == predicted).all()
