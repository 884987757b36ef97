"""Tests of random slopes by any factor, and of serial, time and row effects: their algebra, fits and settings."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dense import compute_relative_error
from problems import build_training, whiten_problem
from series import drop_response, select_rows, simulate_series

from bayes_mmtr import MMTR, load
from bayes_mmtr.inference.map import selection
from bayes_mmtr.linalg import schur
from bayes_mmtr.model.terms import FactorSlopes
from bayes_mmtr.preprocessing.shared_matrices import find_matrix_neighborhoods
from benchmarks.dependence_cases import simulate_study

REFERENCE = Path(__file__).parent / "reference"
TABLE = pd.read_csv(REFERENCE / "terms.csv")
REFERENCE_FITS = {  # settings, and arguments of `fit`
    "covariate_slopes": ({"random_slopes": {"groups": ["w"]}}, {}),
    "item_slopes": ({"random_slopes": {"item": ["w", "X"]}}, {"clusters": {"item": TABLE["item"]}}),
    "negative_serial": ({}, {"time": TABLE["visit"]}),
    "serial_poisson": ({"family": "poisson"}, {"time": TABLE["time"]}),
    "row_effect": ({}, {"trials": TABLE["trials"], "clusters": {"row": TABLE.index}}),
}


def fit_reference(name, settings, arguments):
    estimator = MMTR(0, 0, max_rank=0, standardize=False, **settings)
    return estimator.fit(TABLE[["x1", "x2"]], TABLE[name], TABLE["group"], covariates=TABLE[["w"]], **arguments)


@pytest.mark.parametrize(
    ("name", "settings", "arguments"),
    [
        *((name, *pair) for name, pair in REFERENCE_FITS.items()),
        ("row_effect", {"row_effect": True}, {"trials": TABLE["trials"]}),
    ],
)
def test_the_fit_matches_glmmtmb_or_nlme(name, settings, arguments):
    fit, expected = fit_reference(name, settings, arguments), json.loads((REFERENCE / "terms.json").read_text())[name]
    errors = np.r_[fit.intercept_, fit.coef_, fit.covariate_coef_] - expected["coef"]
    assert np.abs(errors / expected["se"]).max() < 0.1
    assert fit.log_likelihood_ == pytest.approx(expected["log_likelihood"], abs=0.01)
    variances = {(factor, term): v for factor, terms in expected["variances"].items() for term, v in terms.items()}
    assert fit.variance_components_.to_dict() == pytest.approx(variances, rel=0.02)
    assert fit.serial_correlation_ == pytest.approx(expected.get("serial_correlation", 0), rel=0.02)


@pytest.mark.parametrize(
    ("costs", "time_effect", "kind"),
    [
        ((0, np.inf, np.inf), True, schur._DenseFactorization),
        ((np.inf, 0, np.inf), True, schur._WoodburyFactorization),
        ((np.inf, np.inf, 0), True, schur._NestedFactorization),
        ((0, 0, 0), False, schur._NestedFactorization),
    ],
)
def test_autoregressive_effects_are_integrated_out_as_in_a_dense_normal(costs, time_effect, kind, monkeypatch):
    monkeypatch.setattr(schur, "estimate_elimination_costs", lambda *_: costs)
    rng = np.random.default_rng(0)
    rows = select_rows(simulate_series(6, 12, 0, has_weights=True), np.arange(55))  # ragged, with gaps
    estimator = MMTR(0, 0, standardize=False, white_noise=True, time_effect=time_effect)
    problem, index = build_training(estimator, **rows).build_problem(), np.arange(55)
    factors = rng.normal(size=(2, 2)), rng.normal(size=(2, 1))
    parameters = {"serial_effect": 1.3, "serial_effect_rho": 0.7, "time_effect": 0.6, "time_effect_rho": 0.9}
    whitened = whiten_problem(problem, {"slopes": factors, "intercept": 0.7} | parameters)
    levels = whitened.levels
    assert type(levels.factorization) is kind

    lags, is_same_group = np.abs(np.subtract.outer(rows["time"], rows["time"])), np.equal.outer(*[rows["groups"]] * 2)
    U = np.column_stack([problem.data.read_design(("X",), index) @ np.kron(*factors), np.full(55, 0.7)])
    serial, shared = 1.3**2 * 0.7**lags * is_same_group, 0.6**2 * 0.9**lags * time_effect
    V = np.diag(1 / rows["sample_weight"]) + is_same_group * (U @ U.T) + serial + shared
    columns = problem.data.read_columns(index)
    assert compute_relative_error(whitened.gram, columns.T @ np.linalg.solve(V, columns)) < 1e-7
    assert whitened.log_determinant == pytest.approx(np.linalg.slogdet(V)[1])

    # The conditional covariance of what the level effects add to the rows, in the model's order of the rows.
    order, prior = problem.data.get_order(problem.model).rows, serial + shared
    expected = (prior - prior @ np.linalg.solve(V, prior))[np.ix_(order, order)]
    design = levels.incidence.design.toarray() * levels.scales / np.sqrt(rows["sample_weight"][order, None])
    inverse = levels.factorization.solve(np.eye(len(levels.scales)))
    np.testing.assert_allclose(design @ inverse @ design.T, expected, atol=1e-9)
    assert compute_relative_error(np.cov(levels.factorization.draw_errors(rng, 8000)), inverse) < 0.1
    compressed = levels.incidence.multiply(np.diag(levels.scales))
    for bucket, covariances in zip(whitened.solver.buckets, levels.compute_residual_covariances(), strict=True):
        np.testing.assert_allclose(
            covariances, bucket.gather(compressed) @ inverse @ bucket.gather(compressed).mT, atol=1e-9
        )


def test_variance_components_follow_the_units_of_the_covariate_and_of_x():
    settings, arguments = REFERENCE_FITS["item_slopes"]
    first, second = (
        MMTR(0, 0, max_rank=0, **settings)
        .fit(
            x_unit * TABLE[["x1", "x2"]],
            TABLE["item_slopes"],
            TABLE["group"],
            covariates=w_unit * TABLE[["w"]],
            **arguments,
        )
        .variance_components_
        for x_unit, w_unit in ((1, 1), (10, 0.5))
    )
    expected = {("groups", "intercept"): 1, ("item", "intercept"): 1, ("item", "w"): 4, ("item", "X"): 0.01}
    assert (second / first).to_dict() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"random_slopes": True}, "random_slopes must be"),
        ({"random_slopes": {"groups": 3}}, "random_slopes must be"),
        ({"random_slopes": {"item": ["X"]}}, "has the factor 'item'"),
        ({"random_slopes": {"groups": ["dose"]}}, "has 'dose'"),
        ({"random_slopes": {"groups": ["X"]}, "diffuse_slopes": False}, "diffuse_slopes=False"),
        ({"row_effect": True}, "row_effect=True does not apply to the normal"),
        ({"time_effect": True}, "time_effect=True needs time"),
        ({"white_noise": True, "serial": False}, "white_noise=True"),
    ],
)
def test_a_setting_that_cannot_be_met_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        MMTR(**settings).fit(TABLE[["x1", "x2"]], TABLE["item_slopes"], TABLE["group"])


@pytest.mark.parametrize(
    ("kind", "component"),
    [
        ("condition moves X", ("groups", "covariate0")),
        ("item slopes", ("item", "X")),
        ("shared trend", ("time", "serial")),
        ("two timescales", ("groups", "serial")),
        ("overdispersed trials", ("row", "intercept")),
        ("near duplicates", ("matrix", "intercept")),
    ],
)
def test_the_missing_term_is_selected_in_place_of_slopes_and_is_saved(kind, component, tmp_path):
    study = simulate_study(kind, 0)
    fit = MMTR().fit(study.X, study.y, study.groups, **study.fit_arguments)
    assert fit.variance_components_[component] > 0 and not fit.result_.has_slopes
    assert "Selected automatically" in " ".join(fit.summary().split())
    fit.save(tmp_path / "fit.nc", include_data=True)
    loaded, arguments = load(tmp_path / "fit.nc"), {"X": study.X, "groups": study.groups} | study.fit_arguments
    assert loaded.summary() == fit.summary()
    np.testing.assert_array_equal(loaded.predict_interval(**arguments), fit.predict_interval(**arguments))


def test_counts_keep_their_family_when_time_is_given():
    rows = simulate_series(12, 15, 0, is_count=True)
    fit = MMTR(max_rank=0).fit(**rows)
    assert fit.family_ == "negative-binomial" and 0.6 < fit.serial_correlation_ < 0.9


def test_a_file_without_rows_holds_no_effect_of_a_single_row(tmp_path):
    rows = simulate_series(12, 15, 0, is_count=True)
    MMTR(max_rank=0, family="poisson").fit(**rows).save(tmp_path / "fit.nc")
    loaded = load(tmp_path / "fit.nc")
    assert not loaded.result_.predictor.effects.means["serial_effect"].size
    assert np.isfinite(loaded.predict(**drop_response(rows))).all()


def test_a_term_that_is_too_costly_to_try_gets_a_notice(monkeypatch):
    monkeypatch.setitem(selection.MAX_SOLVER_COSTS, FactorSlopes, 1.0)
    study = simulate_study("item slopes", 0)
    with pytest.warns(UserWarning, match="item: X.*Ask for it with the setting random_slopes"):
        fit = MMTR().fit(study.X, study.y, study.groups, **study.fit_arguments)
    assert ("item", "X") not in fit.variance_components_


@pytest.mark.parametrize("shape", [(3,), (3, 4), (12, 10)])
def test_near_duplicates_are_recognised_in_any_units_and_distinct_matrices_are_not(shape):
    rng = np.random.default_rng(0)
    items, units = rng.permutation(300) % 6, 10 ** rng.uniform(-3, 3, shape)
    originals = rng.normal(size=(6, *shape))
    X, new = (units * (originals[items] + 0.01 * rng.normal(size=(300, *shape))) for _ in range(2))
    levels = (neighborhoods := find_matrix_neighborhoods(X)).find_levels(X)
    np.testing.assert_array_equal(np.equal.outer(levels, levels), np.equal.outer(items, items))
    np.testing.assert_array_equal(neighborhoods.find_levels(new), levels)
    assert (neighborhoods.find_levels(units * rng.normal(size=(5, *shape))) < 0).all()
    assert all(find_matrix_neighborhoods(rng.normal(size=(size, *shape))) is None for size in (20, 300, 5000))
