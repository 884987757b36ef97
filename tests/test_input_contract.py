"""Tests of how both estimators handle edge-case and invalid input."""

import signal
import threading
from functools import partial

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dense import compute_relative_error
from marks import map_only

from bayes_mmtr import MMTR, BayesianMMTR, simulate

GROUP_LABELS = np.array([f"subject {k:02}" for k in range(30)])
UNITS = np.array([1.0, 1e4, 1.0, 1e-3])


def increase_draws(estimator):
    """Return `estimator` with enough draws that the Monte Carlo error of a rank's probability is about 0.05."""
    return estimator if isinstance(estimator, MMTR) else estimator.set_params(draws=1000)


REFERENCE_FITS = {}


@pytest.fixture
def fit(estimator, study):
    """Return the reference fit, which is cached for each estimator class."""
    if (estimator_class := type(default_estimator := estimator())) not in REFERENCE_FITS:
        REFERENCE_FITS[estimator_class] = increase_draws(default_estimator).fit(study.X, study.y, study.groups)
    return REFERENCE_FITS[estimator_class]


def assert_same_fit(fit, other_fit, predicted, other_predicted):
    """Assert that two fits agree: to 1e-5 for the MAP estimate, and to Monte Carlo error for the posterior.

    Rounding differences change the trajectories of the chains, so posterior draws are not identical.
    """
    if isinstance(fit, MMTR):
        assert compute_relative_error(other_predicted - predicted.mean(), predicted - predicted.mean()) < 1e-5
        np.testing.assert_array_equal(other_fit.coef_ != 0, fit.coef_ != 0)
        assert other_fit.ranks_ == fit.ranks_
    else:
        assert np.std(other_predicted - predicted) < 0.1 * np.sqrt(fit.tau2_)
        np.testing.assert_allclose(
            np.hstack(other_fit.rank_probabilities_), np.hstack(fit.rank_probabilities_), atol=0.25
        )


def add_axis_labels(X):
    return xr.DataArray(X, dims=("row", "channel", "band"), coords={"channel": list("abc"), "band": [4, 8, 13, 30]})


LABEL_CONVERTERS = {
    "text": lambda codes: GROUP_LABELS[codes],
    "categorical": lambda codes: pd.Categorical(GROUP_LABELS[codes], categories=["unused", *GROUP_LABELS[::-1]]),
    "dates": lambda codes: pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(codes, "D")),
    "noncontiguous": lambda codes: list(1000 * codes - 7),
}


@pytest.mark.parametrize(
    ("estimator", "label_type"),  # both estimators share the encoding of labels
    [*(("map", name) for name in LABEL_CONVERTERS), pytest.param("posterior", "dates", marks=pytest.mark.slow)],
    indirect=["estimator"],
)
def test_fit_is_invariant_to_row_order_and_label_type(estimator, fit, study, label_type):
    order, relabel = np.random.default_rng(0).permutation(len(study.y)), LABEL_CONVERTERS[label_type]
    other_fit = increase_draws(estimator()).fit(study.X[order], study.y[order], relabel(study.groups[order]))
    assert_same_fit(
        fit, other_fit, fit.predict(study.X, study.groups), other_fit.predict(study.X, relabel(study.groups))
    )
    assert list(other_fit.random_effects_) == list(relabel(np.arange(30)))


def test_group_sizes_from_1_to_500(estimator):
    data = simulate(m=[1] * 5 + [500] + [4] * 30, shape=(3, 4), ranks=1, intercept_variance=1)
    fit = estimator().fit(data.X, data.y, data.groups)
    assert compute_relative_error(fit.coef_, data.truth.coef) < 0.03 and fit.tau2_ == pytest.approx(0.5, rel=0.2)


def test_unidentifiable_variance_raises(estimator, study):
    with pytest.raises(ValueError, match=r"single group.*variance between groups cannot be estimated"):
        estimator().fit(study.X, study.y, np.zeros(180))
    with pytest.raises(ValueError, match=r"only one row.*random intercept cannot be estimated"):
        estimator().fit(study.X, study.y, np.arange(180))
    with pytest.raises(ValueError, match="noise cannot be estimated"):
        estimator().fit(study.X[3:9], study.y[3:9], study.groups[3:9], covariates=study.X[9:15, 0])


@pytest.mark.parametrize(
    ("y_scale", "y_shift", "x_scale", "x_shift", "z_scale"),
    [
        (1e6, 0, 1, 0, 1),
        (1e-6, 0, 1, 0, 1),
        (1, 1000, 1, 0, 1),
        (1, 0, 1e6, 0, 1e-6),
        (1, 0, 1e-6, 0, 1e6),
        (1, 0, 1, 3, 1),
        (1, 0, UNITS, 0, UNITS),
        (1, 0, UNITS[1:, None], 0, UNITS[1:, None] * UNITS),
    ],
)
def test_fit_is_equivariant_to_units(estimator, fit, study, y_scale, y_shift, x_scale, x_shift, z_scale):
    X, Z = study.X * x_scale + x_shift, study.X * z_scale + x_shift
    other_fit = increase_draws(estimator()).fit(X, study.y * y_scale + y_shift, study.groups, Z)
    predicted = (other_fit.predict(X, study.groups, Z) - y_shift) / y_scale
    assert_same_fit(fit, other_fit, fit.predict(study.X, study.groups), predicted)
    assert compute_relative_error(other_fit.coef_ * x_scale / y_scale, fit.coef_) < 0.005
    widths = np.diff(other_fit.predict_interval(X, study.groups, Z)) / y_scale
    assert compute_relative_error(widths, np.diff(fit.predict_interval(study.X, study.groups))) < 0.05


@pytest.mark.parametrize("name", ["X", "y", "Z", "covariates"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_value_error_lists_rows(estimator, study, name, value):
    arrays = {"X": study.X.copy(), "y": study.y.copy(), "Z": study.X.copy(), "covariates": study.X[:, 0, :2].copy()}
    arrays[name][[7, 90]] = value
    with pytest.raises(ValueError, match=rf"^{name} .*rows 7, 90 "):
        estimator().fit(groups=study.groups, **arrays)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, ""])
def test_missing_label_error_lists_rows(estimator, study, missing):
    groups = list(GROUP_LABELS[study.groups])
    groups[12] = missing
    with pytest.raises(ValueError, match="groups has missing labels, in rows 12 "):
        estimator().fit(study.X, study.y, groups)


def test_constant_duplicated_and_collinear_terms_are_reported(estimator, study):
    X = study.X.copy()
    X[:, 0, 0], X[:, 2, 3], X[:, 2, 2] = 0.3, 5 - 2 * X[:, 0, 1], X[:, 1, 0] + X[:, 1, 1]
    y = 100 + 4 * X[:, 0, 1] + study.y - np.tensordot(study.X, study.truth.coef)
    age, dose = np.random.default_rng(0).uniform(20, 70, (2, 180))
    # With three covariates, the posterior shares its compiled sampler with test_interface.py.
    covariates = pd.DataFrame({"years": age, "months": 12 * age, "dose": dose})
    with pytest.warns(UserWarning) as caught:
        fit = estimator().fit(add_axis_labels(X), y + 0.1 * age, study.groups, study.X, covariates)
    text = " ".join(str(warning.message) for warning in caught)
    for expected_text in (
        "set to 0: X[a, 4].",
        "X[a, 8] = X[c, 30]",
        "set to 0: months.",
        "X[b, 4], X[b, 8], X[c, 13]",
    ):
        assert expected_text in text and expected_text in " ".join(fit.summary().split())
    assert fit.coef_[0, 0] == 0
    np.testing.assert_allclose([fit.coef_[0, 1], fit.coef_[2, 3]], [2, -1], atol=0.2)
    np.testing.assert_allclose(fit.covariate_coef_, [0.1, 0, 0], atol=0.02)


@pytest.mark.filterwarnings("ignore:With more terms than rows")
def test_more_entries_than_rows_never_interpolates(estimator):
    data = simulate(15, 6, shape=(12, 12), z_shape=(2, 2), ranks=1, density=0.03)
    fit = estimator().fit(data.X, data.y, data.groups, data.Z)
    assert fit.tau2_ > 0.05 and np.std(data.y - fit.predict(data.X, data.groups, data.Z)) > 0.05
    assert compute_relative_error(fit.coef_, data.truth.coef) < 0.1


def test_zero_ranks_are_reported_without_warning(estimator):
    data = simulate(30, 6, shape=(3, 4), ranks=0, intercept_variance=1)
    fit = estimator().fit(data.X, data.y, data.groups)
    assert fit.ranks_ == (0, 0) and "The data show no random slopes" in fit.summary()
    if isinstance(fit, MMTR):
        assert fit.converged_ and not fit.notices_ and fit.effect_variance_ == 0
        np.testing.assert_array_equal(fit.covariances_[0], np.eye(3) / 3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("ranks", [0, 1])
def test_noise_free_y_gives_a_finite_fit_and_a_notice(estimator, ranks):
    data = simulate(30, 6, shape=(3, 4), ranks=ranks)
    y = ((data.truth.coef + data.truth.random_effects[data.groups]) * data.X).sum(axis=(1, 2))
    with pytest.warns(UserWarning, match="next to no noise"):
        fit = estimator().fit(data.X, y, data.groups)
    assert compute_relative_error(fit.predict(data.X, data.groups), y) < 1e-3
    assert np.isfinite(fit.predict_interval(data.X, data.groups)).all()


def test_constant_y_raises(estimator, study):
    with pytest.raises(ValueError, match="y is constant"):
        estimator().fit(study.X, np.full(180, 0.1), study.groups)


@map_only
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_other_dtypes_are_computed_in_float64(estimator, study, dtype):
    X, y = (100 * study.X).astype(dtype), (100 * study.y).astype(dtype)
    fit, float64_fit = (
        estimator().fit(X, y, study.groups),
        estimator().fit(X.astype(float), y.astype(float), study.groups),
    )
    assert fit.coef_.dtype == fit.predict(X).dtype == np.float64
    np.testing.assert_array_equal(fit.predict(X, study.groups), float64_fit.predict(X, study.groups))


@pytest.mark.parametrize(
    ("estimator_class", "name", "value"),
    [
        (MMTR, "lambda_b", -1),
        (MMTR, "lambda_l", [0.1, -0.1]),
        (MMTR, "lambda_b", []),
        (MMTR, "lambda_b", "auto"),
        (MMTR, "max_rank", -1),
        (MMTR, "criterion", "aic"),
        (MMTR.paper, "init", [np.ones((3, 1))]),
        (BayesianMMTR, "max_rank", (2, -1)),
        (BayesianMMTR, "max_rank", (1, 2, 3)),
        (BayesianMMTR, "max_rank", 1.5),
        (BayesianMMTR, "prior", "normal"),
        (BayesianMMTR, "chains", 0),
        (BayesianMMTR, "coef_scale", -1.0),
        (BayesianMMTR, "rank_prior", [0.5, -0.5]),
    ],
)
def test_invalid_setting_error_names_parameter(study, estimator_class, name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        estimator_class(**{name: value}).fit(study.X, study.y, study.groups)


@pytest.mark.parametrize("name", ["y", "groups", "Z", "covariates"])
def test_length_mismatch_error_names_argument(estimator, study, name):
    arrays = {"y": study.y, "groups": study.groups, "Z": study.X, "covariates": study.X[:, 0]}
    with pytest.raises(ValueError, match=f"^{name} has 179 rows, but X has 180"):
        estimator().fit(study.X, **(arrays | {name: arrays[name][1:]}))


@map_only
def test_predict_requires_same_arguments_as_fit(estimator, study):
    optional_arguments = {"Z": study.X + 1, "covariates": study.y[::-1]}
    full_fit, minimal_fit = (
        estimator().fit(study.X, study.y, study.groups, **arguments) for arguments in (optional_arguments, {})
    )
    for name, other_name in (("Z", "covariates"), ("covariates", "Z")):
        with pytest.raises(ValueError, match=f"^{name} was given to fit"):
            full_fit.predict(study.X, study.groups, **{other_name: optional_arguments[other_name]})
        with pytest.raises(ValueError, match=f"^{name} was not given to fit"):
            minimal_fit.predict(study.X, study.groups, **{name: optional_arguments[name]})


def test_one_row_and_a_mix_of_known_and_new_groups(estimator, study):
    fit = estimator().fit(study.X, study.y, GROUP_LABELS[study.groups])
    X, groups = study.X[:3], ["subject 00", "unknown", "subject 00"]
    known, new = fit.predict(X, GROUP_LABELS[[0, 0, 0]]), fit.predict(X)
    assert not np.isclose(known, new).any()
    np.testing.assert_allclose(fit.predict(X, groups), [known[0], new[1], known[2]])
    np.testing.assert_allclose(fit.predict(X[0], "subject 00"), known[:1])
    np.testing.assert_allclose(fit.predict_interval(X[1:2], ["unknown"]), fit.predict_interval(X, groups)[1:2])
    assert fit.predict(X[:0]).shape == (0,) and fit.predict_interval(X[:0]).shape == (0, 2)


@map_only
def test_axes_are_aligned_by_label_and_wrong_shape_raises(estimator, study):
    X = add_axis_labels(study.X)
    fit = estimator().fit(X, study.y, study.groups)
    reordered = X.isel(channel=[2, 0, 1], band=[3, 2, 1, 0]).transpose("band", "row", "channel")
    np.testing.assert_array_equal(fit.predict(reordered, study.groups), fit.predict(study.X, study.groups))
    with pytest.raises(ValueError, match=r"X has shape \(180, 4, 3\), but the fit needs \(N, 3, 4\)"):
        fit.predict(study.X.transpose(0, 2, 1))
    with pytest.raises(ValueError, match="labels along 'channel' are a, b, z"):
        fit.predict(X.assign_coords(channel=list("abz")))


@pytest.mark.parametrize(
    ("make_labels", "new_label"),
    [
        (lambda codes: codes, "7"),
        (lambda codes: codes.astype(str), 7),
        (lambda codes: codes.astype(float), "007"),
        (lambda codes: np.datetime64("2024-01-01") + codes.astype("m8[D]"), "2024-01-08"),
    ],
)
@map_only
def test_known_label_with_different_type_raises(estimator, study, make_labels, new_label):
    fit = estimator(max_rank=0).fit(study.X, study.y, make_labels(study.groups))
    with pytest.raises(ValueError, match="of another type"):
        fit.predict(study.X[:1], [new_label])


@pytest.mark.slow
def test_default_max_rank_increases_and_explicit_max_rank_warns():
    data = simulate(80, 16, shape=(8,), ranks=7)
    fit = MMTR().fit(data.X, data.y, data.groups)
    assert fit.max_rank_ == (8,) and fit.ranks_[0] > 5
    with pytest.warns(UserWarning, match=r"at its maximum, max_rank=\(5,\)"):
        assert MMTR(max_rank=5).fit(data.X, data.y, data.groups).ranks_ == (5,)


def test_oversized_job_raises_with_memory_estimate(estimator):
    X = np.broadcast_to(np.nan, (2000, 1000, 1000))  # NaN: reading it would raise another error
    with pytest.raises(MemoryError, match=r"needs about [\d,]+ GB.*Reduce the entries of X"):
        estimator().fit(X, np.arange(2000.0), np.arange(2000) // 4)


@pytest.mark.parametrize(
    "nonterminating_settings",
    [{"tol": 0, "max_iter": 10**9}, {"chains": 2, "draws": 10**6, "max_draws": 10**6}],
    ids=["map", "posterior"],
)
@pytest.mark.filterwarnings("ignore:The chains have not converged")
def test_sigint_interrupts_fit_and_preserves_previous_fit(study, nonterminating_settings, request):
    fit = MMTR() if "tol" in nonterminating_settings else BayesianMMTR("spike-slab", draws=25)
    fit.fit(study.X, study.y, study.groups)
    expected = fit.predict(study.X, study.groups)
    interrupt = threading.Timer(1.5, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT])
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    interrupt.start()
    with pytest.raises(KeyboardInterrupt):
        fit.set_params(**nonterminating_settings).fit(study.X, -study.y, study.groups)
    interrupt.join()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ThreadPoolExecutor")]
    np.testing.assert_array_equal(fit.predict(study.X, study.groups), expected)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_inverse_variance_weights_give_the_same_fit_in_any_unit_of_y(study, unit):
    weights = np.random.default_rng(0).uniform(0.5, 2, 180)
    fits = [MMTR().fit(study.X, study.y * scale, study.groups, sample_weight=weights / scale**2) for scale in (1, unit)]
    assert fits[0].coef_.any() and compute_relative_error(fits[1].coef_ / unit, fits[0].coef_) < 1e-4


def test_new_rows_without_weights_use_mean_residual_variance(study, map_fit):
    fit = MMTR().fit(study.X, study.y, study.groups, sample_weight=1000)
    with pytest.warns(UserWarning, match="sample_weight was given to fit but not here"):
        widths = np.diff(fit.predict_interval(study.X, study.groups))
    np.testing.assert_allclose(widths, np.diff(map_fit.predict_interval(study.X, study.groups)), rtol=0.05)
    with pytest.raises(ValueError, match="history needs sample_weight"):
        fit.predict(study.X[:1], [99], history=(study.X[:3], study.y[:3], [99] * 3))


@pytest.mark.parametrize(
    ("argument", "values", "message"),
    [
        ("covariates", np.linspace(-2, 2, 180), "covariates column 'covariate0' is -999 in rows 7, 90 "),
        ("covariates", np.arange(180) % 2, "covariates column 'covariate0' is -999 in rows 7, 90 "),
        ("Z", np.linspace(-2, 2, 180)[:, None], r"Z\[0\] is -999 in rows 7, 90 "),
        ("offset", np.linspace(-2, 2, 180), "offset is -999 in rows 7, 90 "),
    ],
)
def test_sentinel_raises_in_every_numeric_term(estimator, study, argument, values, message):
    values = values.copy()
    values[[7, 90]] = -999
    with pytest.raises(ValueError, match=message):
        estimator().fit(study.X, study.y, study.groups, **{argument: values})


def test_widely_spaced_doses_are_not_sentinels(study):
    fit = MMTR(max_rank=0).fit(study.X, study.y, study.groups, covariates=np.resize([0, 1, 2, 1000], 180))
    assert len(fit.covariate_coef_) == 1


@pytest.mark.parametrize("marker", ["#N/A", "NaN", "NULL", "."])
def test_missing_value_marker_in_groups_or_clusters_raises(estimator, study, marker):
    labels = np.where(np.arange(180) % 50 == 3, marker, study.groups.astype(str))
    with pytest.raises(ValueError, match=r"groups has missing labels, written .* in rows 3, 53, "):
        estimator().fit(study.X, study.y, labels)
    with pytest.raises(ValueError, match=r"clusters\['item'\] has missing labels, written"):
        estimator().fit(study.X, study.y, study.groups, clusters={"item": labels})


def test_a_random_state_object_seeds_the_fit(estimator, study):
    first, second = (
        estimator(random_state=np.random.RandomState(3)).fit(study.X, study.y, study.groups) for _ in range(2)
    )
    np.testing.assert_array_equal(first.coef_, second.coef_)


def test_yyyymmdd_integers_are_parsed_as_dates(study):
    days = pd.DatetimeIndex(np.tile(pd.date_range("2023-12-29", periods=6), 30))
    fits = [
        MMTR(0, 0, max_rank=0).fit(study.X, study.y, study.groups, time=time)
        for time in (days, days.strftime("%Y%m%d").astype(int))
    ]
    assert fits[0].summary() == fits[1].summary() and "1 day" in fits[1].summary()


def test_the_summary_gives_the_serial_correlation_at_the_median_gap():
    data = simulate(30, 6, shape=(3, 4), ranks=0, serial_correlation=0.7)
    minutes = pd.Timestamp("2024-01-01") + pd.to_timedelta(data.time, unit="min")
    by_number, by_date = (
        MMTR(0, 0, max_rank=0).fit(data.X, data.y, data.groups, time=time) for time in (data.time, minutes)
    )
    assert f"{by_number.serial_correlation_:.3g} at the median gap in time, 1 minute." in by_date.summary()
