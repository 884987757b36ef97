"""Tests of agreement with the authors' R package and lme4. reference/README.md documents the expected values."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dense import compute_relative_error
from sklearn.base import clone

from bayes_mmtr import MMTR

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"
QUICK_DATA_SETS = ("square",)  # each data set has its own shape, and so its own compilation
REFERENCE_FITS = [
    pytest.param(path.stem, fit, id=f"{path.stem}-{k}", marks=() if path.stem in QUICK_DATA_SETS else pytest.mark.slow)
    for path in sorted(npz.with_suffix(".json") for npz in REFERENCE_DIRECTORY.glob("*.npz"))
    for k, fit in enumerate(json.loads(path.read_text()))
]

pytestmark = pytest.mark.filterwarnings("ignore:AECM did not converge", "ignore:The rank of axis")


def compute_kronecker_covariance(L1, L2):
    return np.kron(np.dot(L2, np.transpose(L2)), np.dot(L1, np.transpose(L1)))


@pytest.mark.parametrize(("name", "expected"), REFERENCE_FITS)
def test_paper_mode_matches_the_r_package(name, expected):
    data = np.load(REFERENCE_DIRECTORY / f"{name}.npz")
    settings = {key: expected[key] for key in ("lambda_b", "lambda_l", "max_iter", "tol")}
    estimator = clone(MMTR.paper(init=[data["L1_init"], data["L2_init"]], **settings))
    fit = estimator.fit(data["X"], data["y"], data["groups"], data.get("Z"))

    assert compute_relative_error(fit.coef_, expected["B"]) < 1e-6
    np.testing.assert_array_equal(fit.coef_ == 0, np.equal(expected["B"], 0))
    assert fit.tau2_ == pytest.approx(expected["tau2"], rel=1e-6)
    covariance = compute_kronecker_covariance(expected["L1"], expected["L2"])
    assert compute_relative_error(compute_kronecker_covariance(*fit.factors_), covariance) < 1e-6
    assert (
        compute_relative_error(fit.effect_variance_ * np.kron(*fit.covariances_[::-1]), expected["tau2"] * covariance)
        < 1e-6
    )
    assert fit.ranks_ == tuple(np.any(expected[L], axis=0).sum() for L in ("L1", "L2"))
    assert fit.n_iter_ == expected["n_iter"]
    assert fit.ebic_ == pytest.approx(expected["ebic"], abs=1e-4)
    assert compute_relative_error(fit.predict(data["X"], data["groups"], data.get("Z")), expected["fitted"]) < 1e-6


def test_grid_search_selects_lowest_ebic():
    data = np.load(REFERENCE_DIRECTORY / "square.npz")
    grid = {"lambda_b": [0.001, 0.04], "lambda_l": [0.01, 0.35, 1.0]}
    fit = MMTR.paper(**grid, init=[data["L1_init"], data["L2_init"]]).fit(data["X"], data["y"], data["groups"])
    expected = pd.DataFrame(json.loads((REFERENCE_DIRECTORY / "square.json").read_text())[-6:])
    np.testing.assert_allclose(fit.tuning_[["lambda_b", "lambda_l", "ebic"]], expected[[*grid, "ebic"]], atol=1e-4)
    assert (fit.lambda_b_, fit.lambda_l_) == tuple(expected.loc[expected["ebic"].idxmin(), list(grid)])


@pytest.mark.slow
def test_ties_select_larger_penalties_and_default_init_has_log_q_columns():
    data = np.load(REFERENCE_DIRECTORY / "square.npz")
    fit = MMTR.paper([20, 30], [1e4, 2e4]).fit(data["X"], data["y"], data["groups"])
    assert (fit.lambda_b_, fit.lambda_l_, fit.ranks_, fit.max_rank_) == (30, 2e4, (0, 0), (2, 2))


def test_unpenalized_fit_matches_lme4():
    sleep = pd.read_csv(REFERENCE_DIRECTORY / "sleepstudy.csv")
    X = np.column_stack([np.ones(len(sleep)), sleep["Days"]])
    fit = MMTR(0, 0, intercept=False, random_intercept=False, standardize=False)
    fit.fit(X, sleep["Reaction"], sleep["Subject"])
    np.testing.assert_allclose(fit.coef_, [251.405105, 10.467286], rtol=1e-4)
    covariance = fit.effect_variance_ * fit.covariances_[0]
    np.testing.assert_allclose(covariance, [[565.5153, 11.0554], [11.0554, 32.6822]], rtol=1e-3)
    assert fit.tau2_ == pytest.approx(654.9410, rel=1e-4)
    assert fit.log_likelihood_ == pytest.approx(-875.969672, abs=1e-4)
    np.testing.assert_allclose(fit.random_effects_[308], [2.815682, 9.075534], rtol=1e-3)


MIXED_DATA, MIXED_FITS = (
    pd.read_csv(REFERENCE_DIRECTORY / "mixed.csv"),
    json.loads((REFERENCE_DIRECTORY / "mixed.json").read_text()),
)


def fit_mixed_model(response, family="auto", **keywords):
    """Fit y ~ x1 + x2 + (x1 | group), with the columns named in `keywords` as further arguments of `fit`.

    Return the fit, and an (actual, expected) pair for each variance parameter.
    """
    X = np.column_stack([np.ones(len(MIXED_DATA)), MIXED_DATA["x1"], MIXED_DATA["x2"]])
    estimator = MMTR(0, 0, intercept=False, random_intercept=False, standardize=False, family=family)
    fit = estimator.fit(
        X, MIXED_DATA[response], MIXED_DATA["group"], X[:, :2], **{k: MIXED_DATA[v] for k, v in keywords.items()}
    )
    actual = {"tau2": fit.tau2_, "serial_correlation": fit.serial_correlation_, "dispersion": fit.dispersion_}
    actual |= {
        "covariance": fit.effect_variance_ * fit.covariances_[0],
        "cluster_variance": sum(fit.cluster_variances_.values()),
    }
    return fit, {name: (actual[name], value) for name, value in MIXED_FITS[response].items() if name in actual}


@pytest.mark.parametrize(
    ("response", "keywords"),
    [
        ("crossed", {"clusters": ["item"]}),
        ("nested", {"clusters": ["site"]}),
        ("serial", {"time": "time"}),
        ("weighted", {"sample_weight": "weight"}),
    ],
)
def test_clusters_ar1_residuals_and_weights_match_lme4_and_nlme(response, keywords):
    (fit, variances), expected = fit_mixed_model(response, **keywords), MIXED_FITS[response]
    np.testing.assert_allclose(fit.coef_, expected["coef"], rtol=1e-3)
    assert fit.log_likelihood_ == pytest.approx(expected["log_likelihood"], abs=1e-3)
    assert max(compute_relative_error(*pair) for pair in variances.values()) < 1e-3


@pytest.mark.filterwarnings("ignore:Some groups have only")
@pytest.mark.parametrize(
    ("response", "family", "keywords"),
    [
        ("binary", "binomial", {}),
        ("binary_crossed", "binomial", {"clusters": ["item"]}),
        ("successes", "auto", {"trials": "weight"}),
        ("poisson", "poisson", {"offset": "offset"}),
        ("overdispersed", "negative-binomial", {"offset": "offset"}),
    ],
)
def test_families_match_glmmtmb(response, family, keywords):
    (fit, variances), expected = fit_mixed_model(response, family, **keywords), MIXED_FITS[response]
    assert (np.abs(fit.coef_ - expected["coef"]) < 0.2 * np.array(expected["se"])).all()
    assert fit.log_likelihood_ == pytest.approx(expected["log_likelihood"], abs=0.01)
    for actual, expected_value in variances.values():
        np.testing.assert_allclose(actual, expected_value, rtol=0.1)
