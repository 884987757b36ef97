"""Forecasts from the last states and the time effect, and their update by `history`, against a dense Gaussian."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from series import SETTINGS, compute_covariance, drop_response, select_rows, simulate_series

from bayes_mmtr import MMTR, load

GROUP_COUNT, TRAINING_LENGTH, LENGTH = 20, 24, 32
KINDS = {  # the settings of the fit, and those of the simulation
    "residuals": ({}, {}),
    "negative": ({}, {"rho": -0.6}),
    "weights": ({}, {"has_weights": True}),
    "white noise": ({"white_noise": True}, {"noise_sd": 0.7}),
    "time effect": ({"time_effect": True}, {"time_sd": 1.0}),
    "both": ({"white_noise": True, "time_effect": True}, {"noise_sd": 0.7, "time_sd": 1.0}),
    "student": ({"family": "student"}, {"df": 4}),
    "counts": ({"family": "poisson"}, {"is_count": True}),
}
NORMAL_KINDS = list(KINDS)[:6]


@cache
def fit_series(kind, seed=0):
    """Return rows with three more groups than the fit knows, the mask of the training rows, and the fit."""
    rows = simulate_series(GROUP_COUNT + 3, LENGTH, seed, **KINDS[kind][1])
    is_training = (rows["groups"] < GROUP_COUNT) & (rows["time"] < TRAINING_LENGTH)
    return rows, is_training, MMTR(0, 0, **SETTINGS | KINDS[kind][0]).fit(**select_rows(rows, is_training))


def condition_densely(fit, rows, is_given, is_predicted):
    """Return the mean and SD of y at `is_predicted`, given y at `is_given` and the fit's parameters."""
    mean, covariance = fit.intercept_ + np.tensordot(rows["X"], fit.coef_), compute_covariance(fit, rows)
    cross = covariance[np.ix_(is_given, is_predicted)]
    gain = np.linalg.solve(covariance[np.ix_(is_given, is_given)], cross)
    variances = covariance.diagonal()[is_predicted] - (gain * cross).sum(axis=0)
    return mean[is_predicted] + (rows["y"] - mean)[is_given] @ gain, np.sqrt(variances)


def compare_with_dense(fit, rows, is_training, is_history, is_predicted):
    """Return the errors of the forecasts in predictive SDs, and the ratios of the intervals' widths."""
    new = drop_response(select_rows(rows, is_predicted))
    history = select_rows(rows, is_history) if is_history.any() else None
    mean, sd = condition_densely(fit, rows, is_training | is_history, is_predicted)
    widths = np.diff(fit.predict_interval(**new, history=history))[:, 0]
    return (fit.predict(**new, history=history) - mean) / sd, widths / (2 * stats.norm.ppf(0.975) * sd)


@pytest.mark.parametrize("kind", NORMAL_KINDS)
def test_forecasts_match_a_dense_gaussian(kind):
    rows, is_training, fit = fit_series(kind)
    is_predicted = (rows["groups"] < GROUP_COUNT) & ~is_training
    errors, ratios = compare_with_dense(fit, rows, is_training, np.zeros_like(is_training), is_predicted)
    # A forecast averages over the uncertain ρ, and its interval includes the parameters' errors.
    assert np.abs(errors).max() < 0.05
    assert ratios.min() > 0.95 and 1 < ratios.mean() < 1.06


@pytest.mark.parametrize("kind", ["residuals", "white noise", "time effect", "counts"])
def test_intervals_widen_with_the_horizon(kind):
    rows, _, fit = fit_series(kind)
    last = drop_response(select_rows(rows, (rows["groups"] < GROUP_COUNT) & (rows["time"] == TRAINING_LENGTH)))
    of = "mean" if kind == "counts" else "observation"
    bounds = np.array([fit.predict_interval(**last | {"time": last["time"] + h}, of=of) for h in (0, 1, 3, 50)])
    widths = np.diff(np.log(bounds) if kind == "counts" else bounds)[..., 0].mean(axis=1)
    assert (np.diff(widths) > 0).all() and widths[-1] > 1.1 * widths[0]


@pytest.mark.parametrize("kind", NORMAL_KINDS)
@pytest.mark.parametrize("times", [[24], [24, 25, 27, 29]], ids=["one row", "gaps"])
def test_history_of_known_groups_matches_a_dense_gaussian(kind, times):
    rows, is_training, fit = fit_series(kind)
    is_known = rows["groups"] < GROUP_COUNT
    is_history = is_known & (rows["groups"] > 2) & np.isin(rows["time"], times)
    # Groups 0 to 2 have no history, so they only learn of the time effect.
    is_predicted = is_known & (rows["time"] > np.where(rows["groups"] > 2, times[-1], TRAINING_LENGTH - 1))
    errors, ratios = compare_with_dense(fit, rows, is_training, is_history, is_predicted)
    stale = fit.predict(**drop_response(select_rows(rows, is_predicted)))
    mean, sd = condition_densely(fit, rows, is_training | is_history, is_predicted)
    # The gain comes from a covariance of 400 draws, whose entries have errors of about 7%.
    assert np.sqrt(np.mean(errors**2)) < 0.15 * np.sqrt(np.mean(((stale - mean) / sd) ** 2))
    assert ratios.min() > 0.93 and 1 < ratios.mean() < 1.06


@pytest.mark.parametrize("kind", ["weights", pytest.param("both", marks=pytest.mark.slow)])
def test_history_of_new_and_known_groups_matches_a_dense_gaussian(kind):
    rows, is_training, fit = fit_series(kind)
    is_history = (rows["groups"] >= 10) & ~is_training & (rows["time"] >= 20) & (rows["time"] < 28)
    is_predicted = (rows["groups"] >= GROUP_COUNT) & (rows["time"] >= 28)
    errors, ratios = compare_with_dense(fit, rows, is_training, is_history, is_predicted)
    assert np.abs(errors).max() < 0.1 and ratios.min() > 0.93 and 1 < ratios.mean() < 1.08


@pytest.mark.parametrize("kind", ["residuals", "white noise", "student", "counts"])
def test_rolling_forecasts_are_calibrated_and_beat_those_without_history(kind):
    is_covered, gains = [], []
    for seed in range(2):
        rows, is_training, fit = fit_series(kind, seed)
        is_later = (rows["groups"] < GROUP_COUNT) & ~is_training
        for time in range(TRAINING_LENGTH + 1, LENGTH):
            new = select_rows(rows, is_later & (rows["time"] == time))
            history = select_rows(rows, is_later & (rows["time"] < time))
            lower, upper = fit.predict_interval(**drop_response(new), history=history).T
            is_covered.append((lower <= new["y"]) & (new["y"] <= upper))
            gains.append(fit.log_predictive(**new, history=history) - fit.log_predictive(**new))
    assert 0.92 <= np.mean(is_covered) <= 0.985  # of 280 rows: an SE of 0.013, and counts' intervals are conservative
    assert np.mean(gains) > 2 * np.std(gains) / np.sqrt(np.size(gains))


def test_an_outlier_in_history_barely_moves_a_student_fit():
    shifts = []
    for kind in ("residuals", "student"):
        rows, _, fit = fit_series(kind)
        history = select_rows(rows, (rows["groups"] == 0) & (rows["time"] == TRAINING_LENGTH))
        distant = drop_response(history) | {"time": [1000]}
        shifts.append(fit.predict(**distant, history=history | {"y": history["y"] + 200}) - fit.predict(**distant))
    assert abs(shifts[0]) > 2 and abs(shifts[1]) < 0.05


@pytest.mark.parametrize("kind", ["residuals", "both", "counts"])
def test_a_fit_saved_without_rows_gives_the_same_forecasts(kind, tmp_path):
    rows, is_training, fit = fit_series(kind)
    fit.save(tmp_path / "fit.nc")
    is_later = (rows["groups"] < GROUP_COUNT) & ~is_training
    new, loaded = drop_response(select_rows(rows, is_later & (rows["time"] > 27))), load(tmp_path / "fit.nc")
    for history in (None, select_rows(rows, is_later & (rows["time"] <= 27))):
        np.testing.assert_array_equal(*(each.predict_interval(**new, history=history) for each in (fit, loaded)))


def test_dates_give_the_same_forecasts_as_day_numbers():
    rows, is_training, fit = fit_series("time effect")
    dated = rows | {"time": pd.Timestamp("2024-02-20") + pd.to_timedelta(rows["time"], "D")}
    dated_fit = MMTR(0, 0, **SETTINGS | {"time_effect": True}).fit(**select_rows(dated, is_training))
    is_history, is_predicted = ((rows["groups"] < GROUP_COUNT) & (rows["time"] == time) for time in (25, 26))
    expected, actual = (
        each.predict(**drop_response(select_rows(given, is_predicted)), history=select_rows(given, is_history))
        for each, given in ((fit, rows), (dated_fit, dated))
    )
    np.testing.assert_allclose(actual, expected)
    with pytest.raises(ValueError, match="In history: time must hold dates"):
        dated_fit.predict(**drop_response(select_rows(dated, is_predicted)), history=select_rows(rows, is_history))


@pytest.mark.filterwarnings("ignore:The check of serial correlation")
@pytest.mark.parametrize("serial", [True, False])
def test_history_must_be_later_than_the_training_rows_of_a_known_group(serial):
    rows, is_training, _ = fit_series("residuals")
    fit = MMTR(0, 0, **SETTINGS | {"serial": serial}).fit(**select_rows(rows, is_training))
    history = select_rows(rows, (rows["groups"] < 2) & (rows["time"] >= TRAINING_LENGTH - rows["groups"]))
    with pytest.raises(ValueError, match=r"last training time of the groups 1\..*counted twice"):
        fit.predict(**drop_response(history), history=history)
    with pytest.raises(ValueError, match="history needs time"):
        fit.predict(**drop_response(history), history=history | {"time": None})


def test_history_updates_slopes_and_new_levels_of_few_long_groups():
    rng = np.random.default_rng(0)
    groups, position = np.divmod(np.arange(6 * 60), 60)
    X, sessions = rng.normal(size=(360, 2, 2)), np.arange(360) // 5
    y = (X * rng.normal(size=(6, 2, 2))[groups]).sum(axis=(1, 2)) + rng.normal(size=360) + rng.normal(size=72)[sessions]
    rows = {"X": X, "y": y + rng.normal(size=6)[groups], "groups": groups, "clusters": {"session": sessions}}
    is_training, is_history, is_predicted = position < 30, (position >= 30) & (position < 58), position >= 58
    fit = MMTR(0, 0, **SETTINGS | {"serial": False, "max_rank": 2}).fit(**select_rows(rows, is_training))
    centered = (X - X[is_training].mean(axis=0)).reshape(360, 4)
    of_groups = fit.effect_variance_ * centered @ np.kron(*fit.covariances_) @ centered.T + fit.intercept_variance_
    covariance = fit.tau2_ * np.eye(360) + np.equal.outer(groups, groups) * of_groups
    covariance += fit.cluster_variances_["session"] * np.equal.outer(sessions, sessions)
    mean, is_given = fit.intercept_ + np.tensordot(X, fit.coef_), ~is_predicted
    solved = np.linalg.solve(covariance[np.ix_(is_given, is_given)], (rows["y"] - mean)[is_given])
    expected = mean[is_predicted] + covariance[np.ix_(is_predicted, is_given)] @ solved
    new = drop_response(select_rows(rows, is_predicted))
    stale, updated = fit.predict(**new), fit.predict(**new, history=select_rows(rows, is_history))
    assert np.linalg.norm(updated - expected) < 0.15 * np.linalg.norm(stale - expected)
    np.testing.assert_array_equal(fit.predict(**new), stale)
