"""Tests of the approximate marginal likelihood against numerical integrals, and of the models that it selects."""

import numpy as np
import pytest
from problems import build_training, whiten_problem
from scipy import stats
from scipy.special import logsumexp

from bayes_mmtr import MMTR, load, plots, simulate
from bayes_mmtr.inference.map.information import compute_noise_fraction
from bayes_mmtr.inference.map.ridge import fit_ridge
from bayes_mmtr.inference.map.score import compute_sphere_cost, score_sparse_mean
from bayes_mmtr.preprocessing.times import is_sorted_by_response
from benchmarks import cases


@pytest.mark.parametrize("scale", [0.1, 3.0, 40.0])
def test_sphere_cost_matches_monte_carlo_average(scale):
    rng = np.random.default_rng(0)
    curvatures, draws = scale * np.append(rng.random(4), 0), rng.standard_normal((400_000, 5))
    squares = draws**2 / (draws**2).sum(axis=1, keepdims=True)
    exact = -2 * logsumexp(-squares @ curvatures / 2, b=1 / len(draws))
    assert compute_sphere_cost(curvatures)[0] == pytest.approx(exact, abs=0.35)


@pytest.mark.parametrize("diffuse", [None, 0.3])
def test_marginal_likelihood_and_noise_fraction_match_a_dense_normal(diffuse):
    data, rng = simulate(8, 5, shape=(2, 3), coef_size=0.1), np.random.default_rng(1)
    problem = build_training(MMTR(diffuse_slopes=bool(diffuse)), X=data.X, y=data.y, groups=data.groups).build_problem()
    factors = tuple(rng.standard_normal((size, 2)) for size in (2, 3))
    rows, flat_z = problem.data.read_columns(np.arange(40)), problem.data.read_design(("X",), np.arange(40))
    U, is_same_group = flat_z @ np.kron(*factors), np.equal.outer(data.groups, data.groups)
    V = np.eye(40) + is_same_group * (U @ U.T + 0.49 + (diffuse or 0) ** 2 * flat_z @ flat_z.T)
    whitened = whiten_problem(problem, {"slopes": factors, "intercept": 0.7, "diffuse_slopes": diffuse})
    inverse = np.linalg.inv(V)
    assert compute_noise_fraction(whitened.solver) == pytest.approx(np.trace(inverse @ inverse) / np.trace(inverse))

    slab = fit_ridge(whitened, 1)
    ones, X, y, prior_variance = rows[:, :1], rows[:, 1:-1], rows[:, -1], 1e7  # approximates a flat prior
    covariance = slab.squares / 39 * (V + X @ X.T / slab.penalty) + prior_variance * ones @ ones.T
    dense = -2 * stats.multivariate_normal(cov=covariance).logpdf(y) - np.log(2 * np.pi * prior_variance)
    assert score_sparse_mean(whitened, 1, slab) == pytest.approx(dense + 2 * np.log(20), abs=1e-3)  # 20 = C(6, 3)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_rescaling_one_entry_preserves_random_slopes(estimator, scale):
    data = cases.study("clean", 0, slopes=True, size=(30, 6))  # the shape of `study`, whose sampler is compiled
    data.X[:, 2, 2] *= scale
    fit = estimator().fit(data.X, data.y, data.groups)
    assert fit.result_.slope_probability > 0.95 and fit.slope_variance_ == pytest.approx(1, rel=0.6)


def test_isotropic_slopes_are_selected_predicted_and_saved(estimator, tmp_path):
    data = simulate(30, 28, shape=(3, 4), ranks=0, diffuse_variance=2.0, intercept_variance=1.0)
    is_training = np.arange(len(data.y)) % 28 < 8
    fit = estimator().fit(data.X[is_training], data.y[is_training], data.groups[is_training])
    assert fit.result_.findings.selected == ("diffuse_slopes",) and "Isotropic random slopes" in fit.summary()
    assert fit.slope_variance_ == pytest.approx(2, rel=0.3) and fit.diffuse_variance_ > fit.slope_variance_ / 2
    test_rows, y = (data.X[~is_training], data.groups[~is_training]), data.y[~is_training]
    for bounds in fit.predict_interval(*test_rows), fit.predict_interval(test_rows[0]):
        assert 0.92 < np.mean((bounds[:, 0] < y) & (y < bounds[:, 1])) < 0.98
    assert np.corrcoef(np.ravel([*fit.random_effects_.values()]), data.truth.random_effects.ravel())[0, 1] > 0.55
    assert len(plots.group_effects(fit).axes) > 1
    fit.save(tmp_path / "fit.nc")
    np.testing.assert_array_equal(
        load(tmp_path / "fit.nc").predict_interval(*test_rows), fit.predict_interval(*test_rows)
    )


def test_isotropic_slopes_match_a_dense_normal():
    data = simulate(30, 8, shape=(3, 4), ranks=0, diffuse_variance=2.0)
    settings = {"standardize": False, "intercept": False, "random_intercept": False}
    fit = MMTR(max_rank=0, diffuse_slopes=True, **settings).fit(data.X, data.y, data.groups)
    Z = data.X.reshape(240, -1)
    slopes = np.equal.outer(data.groups, data.groups) * (Z @ Z.T)
    V = fit.tau2_ * np.eye(240) + fit.diffuse_variance_ * slopes / slopes.diagonal().mean()
    residuals = data.y - Z @ fit.coef_.ravel()
    assert fit.log_likelihood_ == pytest.approx(stats.multivariate_normal(cov=V).logpdf(residuals), rel=1e-6)
    np.testing.assert_allclose(
        data.y - fit.predict(data.X, data.groups), fit.tau2_ * np.linalg.solve(V, residuals), atol=1e-5
    )


@pytest.mark.slow
def test_two_rows_per_group_give_inconclusive_ranks_and_calibrated_intervals():
    covered, false_claims = [], []
    for seed in range(12):
        data = simulate(27, 12, ranks=0, random_state=seed)
        is_training = np.arange(len(data.y)) % 12 < 2
        fit = MMTR().fit(data.X[is_training], data.y[is_training], data.groups[is_training])
        (lower, upper), y = (
            fit.predict_interval(data.X[~is_training], data.groups[~is_training]).T,
            data.y[~is_training],
        )
        covered.append(np.mean((lower < y) & (y < upper)))
        false_claims.append(any(fit.ranks_) and "cannot tell" not in fit.summary())
    assert np.mean(covered) > 0.9 and sum(false_claims) <= 1


def test_intervals_widen_far_from_the_training_rows(study, map_fit):
    near, far = (np.diff(map_fit.predict_interval(size * study.X, study.groups)).mean() for size in (1, 30))
    assert far > 5 * near


def test_rows_sorted_by_y_in_blocks_are_detected():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(10), 60)
    y = np.sort(rng.random((10, 2, 30))) * [[1], [-1]]
    assert is_sorted_by_response(y.ravel(), groups) and not is_sorted_by_response(
        rng.standard_normal(600).cumsum(), groups
    )
