"""Tests of `MMTR` and its solvers against independent optimisers and a dense Gaussian."""

from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from dense import compute_fitted_covariance, compute_relative_error
from numpyro.infer.util import log_density
from problems import build_training, whiten_problem
from scipy import linalg, optimize, stats
from sklearn.linear_model import Lasso
from sklearn.model_selection import PredefinedSplit

from bayes_mmtr import MMTR, simulate
from bayes_mmtr.inference.map import gls_refit
from bayes_mmtr.inference.map.default_search import DefaultSearch
from bayes_mmtr.linalg.lasso import solve_group_lasso, solve_scaled_lasso
from bayes_mmtr.model import Blocks, CoefficientPenalty, CovariancePenalty, RandomTerm, arrange, mmtr_model
from bayes_mmtr.runtime import float64


@float64
@pytest.mark.parametrize("xp", [np, jnp], ids=["numpy", "jax"])
@pytest.mark.parametrize(("seed", "row_count", "penalty"), [(0, 60, 0.02), (1, 60, 0.3), (2, 15, 0.2), (3, 60, 5.0)])
def test_scaled_lasso_equals_lasso_at_its_estimated_scale(seed, row_count, penalty, xp):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, 20)) + rng.standard_normal((row_count, 1))
    y = X[:, :3] @ [2.0, -1.0, 0.5] + rng.standard_normal(row_count)
    rows = np.column_stack([X, y])
    beta, tau = solve_scaled_lasso(
        xp.asarray(rows.T @ rows), row_count, xp.full(20, row_count * penalty), xp.zeros(20), False
    )
    expected = Lasso(penalty * float(tau), fit_intercept=False, tol=1e-13, max_iter=10**6).fit(X, y).coef_
    np.testing.assert_allclose(beta, expected, atol=1e-7)
    assert tau == pytest.approx(np.sqrt(np.mean((y - X @ expected) ** 2)), rel=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_group_lasso_is_no_worse_than_a_general_optimiser(seed):
    rng = np.random.default_rng(seed)
    root = rng.standard_normal((20, 12)) * np.geomspace(1, 30, 12)
    H, g, weight = root.T @ root, root.T @ rng.standard_normal(20), 10.0 * seed

    def compute_objective(flat):
        return flat @ H @ flat / 2 - g @ flat + weight * np.linalg.norm(flat.reshape(4, 3), axis=1).sum()

    solution = solve_group_lasso(H.reshape(4, 3, 4, 3), g.reshape(4, 3), weight, rng.standard_normal((4, 3)))
    assert (
        compute_objective(solution.ravel()) <= optimize.minimize(compute_objective, np.linalg.solve(H, g)).fun + 1e-10
    )
    scores, norms = (g - H @ solution.ravel()).reshape(4, 3), np.linalg.norm(solution, axis=1, keepdims=True)
    active = norms[:, 0] > 0
    np.testing.assert_allclose(scores[active], weight * solution[active] / norms[active], atol=1e-7)
    assert (np.linalg.norm(scores[~active], axis=1) <= weight).all()


@float64
@pytest.mark.parametrize("settings", [{}, {"lambda_b": 0.05, "lambda_l": 2.0}, {"penalty": "ridge"}], ids=str)
@pytest.mark.slow
def test_the_fit_is_a_mode_of_the_numpyro_model(study, settings):
    X = study.X * np.geomspace(0.1, 10, 4) + 2
    fit = MMTR(**settings).fit(X, study.y, study.groups)
    assert all(fit.ranks_) and fit.intercept_variance_ > 0 and fit.coef_.all() == ("penalty" in settings)

    Z = (X - X.mean(axis=0)) * np.outer(*fit.z_weights_)
    blocks = Blocks(np.column_stack([np.ones(len(X)), X.reshape(len(X), -1), study.y]), arrange(Z, study.groups))
    factors = [L / weights[:, None] for L, weights in zip(fit.factors_, fit.z_weights_, strict=True)]
    rates, shapes = np.append(0, fit.coef_rates_), tuple(L.shape for L in factors)
    beta, tau = np.append(fit.intercept_, fit.coef_), np.sqrt(fit.tau2_)
    point = {
        "beta": beta,
        "tau": tau,
        "theta": np.sqrt(fit.intercept_variance_) / tau,
        "L1": factors[0],
        "L2": factors[1],
    }

    def compute_gradient(rates):
        coefficient_penalty = CoefficientPenalty(rates, np.append(0, fit.coef_precisions_))
        priors = coefficient_penalty, CovariancePenalty(fit.factor_rates_, shapes, fit.tau_guard_, True)
        return jax.jit(jax.grad(lambda point: log_density(mmtr_model, (blocks, *priors), {}, point)[0]))(point)

    gradient = compute_gradient(rates * (beta != 0))
    assert np.abs(gradient["beta"][beta != 0]).max() < 1e-5
    assert (np.abs(gradient["beta"][beta == 0]) <= rates[beta == 0]).all()
    assert abs(gradient["tau"]) < 1e-5 and abs(gradient["theta"]) < 1e-5
    for k, rate in enumerate(fit.factor_rates_, 1):
        assert np.abs(gradient[f"L{k}"]).max() < 1e-4 * rate


def test_attributes_and_predictions_match_a_dense_normal(study, map_fit):
    V = compute_fitted_covariance(map_fit, study.X, study.groups)
    mean = map_fit.intercept_ + np.tensordot(study.X, map_fit.coef_)
    assert map_fit.log_likelihood_ == pytest.approx(stats.multivariate_normal(mean, V).logpdf(study.y))
    np.testing.assert_allclose(map_fit.predict(study.X), mean)
    blup = study.y - map_fit.tau2_ * np.linalg.solve(V, study.y - mean)
    np.testing.assert_allclose(map_fit.predict(study.X, study.groups), blup)
    group_slopes = np.array([map_fit.random_effects_[group] for group in study.groups])
    intercepts = np.array([map_fit.random_intercepts_[group] for group in study.groups])
    np.testing.assert_allclose(mean + intercepts + ((study.X - study.X.mean(axis=0)) * group_slopes).sum((1, 2)), blup)
    assert map_fit.slope_variance_ == pytest.approx(np.diag(V).mean() - map_fit.tau2_ - map_fit.intercept_variance_)


def test_with_no_penalties_standard_errors_are_those_of_generalised_least_squares(study):
    fit = MMTR(0, 0, max_rank=(1, 2)).fit(study.X, study.y, study.groups)
    design = np.column_stack([np.ones(len(study.y)), study.X.reshape(len(study.y), -1)])
    information = design.T @ np.linalg.solve(compute_fitted_covariance(fit, study.X, study.groups), design)
    np.testing.assert_allclose(fit.coef_table()["sd"], np.sqrt(np.diag(np.linalg.inv(information))), rtol=1e-6)


def compute_reml_covariance(fit, X, y, groups, Z):
    """Return the full model's Cov(β) at the REML variance ratios, with the fitted ratios as lower bounds."""
    design, is_same_group = np.column_stack([np.ones(len(y)), X.reshape(len(y), -1)]), np.equal.outer(groups, groups)
    slopes = (compute_fitted_covariance(fit, Z, groups) - fit.intercept_variance_ * is_same_group) / fit.tau2_ - np.eye(
        len(y)
    )
    group_indices = [np.ix_(groups == group, groups == group) for group in np.unique(groups)]  # rows are sorted

    def solve_gls(ratios):
        blocks = [np.eye(len(block[0])) + ratios[0] * slopes[block] + ratios[1] for block in group_indices]
        weighted = design.T @ (inverse := linalg.block_diag(*map(np.linalg.inv, blocks)))
        information, freedom = weighted @ design, len(y) - design.shape[1]
        noise = (y @ inverse @ y - weighted @ y @ np.linalg.solve(information, weighted @ y)) / freedom
        log_determinants = sum(np.linalg.slogdet(matrix)[1] for matrix in [information, *blocks])
        return freedom * np.log(noise) + log_determinants, noise * np.linalg.inv(information)

    fitted = [1, fit.intercept_variance_ / fit.tau2_]
    return solve_gls(
        optimize.minimize(lambda ratios: solve_gls(ratios)[0], fitted, bounds=[(r, None) for r in fitted]).x
    )[1]


def test_standard_errors_are_those_of_restricted_likelihood_with_every_entry(study, map_fit):
    expected = np.sqrt(np.diag(compute_reml_covariance(map_fit, study.X, study.y, study.groups, study.X)))
    np.testing.assert_allclose(map_fit.coef_table()["sd"], expected, rtol=0.02)  # the refit's stopping error
    np.testing.assert_allclose(map_fit.term_sd_, map_fit.coef_table()["sd"])


def test_default_fit_selects_true_entries_and_ranks(study, map_fit):
    assert map_fit.converged_ and map_fit.ranks_ == study.truth.ranks
    assert map_fit.coef_[study.truth.coef != 0].all() and np.count_nonzero(map_fit.coef_[study.truth.coef == 0]) <= 1
    assert map_fit.tuning_.query("chosen")["ebic"].item() == map_fit.tuning_["ebic"].min() == map_fit.ebic_


@pytest.fixture(scope="module", params=[(8, 8), pytest.param((16, 15), marks=pytest.mark.slow)], ids=str)
def image_study(request):
    """Correlated pixels that all have a weak effect. The larger shape exceeds `MAX_FREE_ENTRIES`."""
    data = simulate(60, 12, shape=request.param, z_shape=(2, 2), ranks=1, density=0, correlation=0.6, intercept=3)
    coef = 0.08 * np.random.default_rng(1).standard_normal(request.param)
    rows = (data.X, data.y + np.tensordot(data.X, coef), data.groups, data.Z)
    return rows, coef, MMTR().fit(*rows)


def test_dense_signal_selects_ridge_and_lowers_error(image_study):
    rows, coef, fit = image_study
    assert fit.converged_ and fit.ridge_ > 0 and fit.ranks_ == (1, 1) and "ridge penalty" in fit.summary()
    sparse = MMTR(penalty="lasso").fit(*rows)
    assert sparse.ridge_ == 0 and compute_relative_error(fit.coef_, coef) < compute_relative_error(sparse.coef_, coef)
    entries = fit.coef_table().query("kind == 'entry'")
    assert ((entries["lower"] < coef.ravel()) & (coef.ravel() < entries["upper"])).mean() > 0.85
    assert 0 < entries["matters"].sum() <= entries["selected"].sum() < len(entries)


def test_a_ridge_fit_is_the_mean_of_a_dense_normal_posterior(image_study):
    (X, y, groups, Z), _, fit = image_study
    design = np.column_stack([np.ones(len(y)), X.reshape(len(y), -1)])
    weighted = np.linalg.solve(compute_fitted_covariance(fit, Z, groups), design).T
    covariance = np.linalg.inv(weighted @ design + np.diag(np.append(0, fit.coef_precisions_)))
    table = fit.coef_table()
    np.testing.assert_allclose(table["estimate"], covariance @ weighted @ y, atol=1e-8)
    assert (table["selected"] == (table["estimate"].abs() > stats.norm.ppf(0.975) * np.sqrt(np.diag(covariance)))).all()
    np.testing.assert_allclose(fit.term_sd_, np.sqrt(np.diag(compute_reml_covariance(fit, X, y, groups, Z))), rtol=0.02)


def test_ridge_supports_cross_validation_and_rejects_lambda_b(study):
    fit = MMTR(penalty="ridge", criterion="cv", cv=3).fit(study.X, study.y, study.groups)
    assert fit.ridge_ > 0 and fit.tuning_.query("chosen")["cv_deviance"].item() == fit.tuning_["cv_deviance"].min()
    with pytest.raises(ValueError, match="lambda_b"):
        MMTR(0.1, penalty="ridge").fit(study.X, study.y, study.groups)


@pytest.mark.slow
def test_the_order_of_the_groups_does_not_matter_with_two_rows_each():
    data, rng = simulate(27, 2, random_state=0), np.random.default_rng(0)
    first, *others = (MMTR().fit(data.X, data.y, rng.permutation(27)[data.groups]) for _ in range(4))
    for fit in others:
        assert fit.ranks_ == first.ranks_ and compute_relative_error(fit.coef_, first.coef_) < 1e-3


def test_low_rank_gram_update_matches_dense_whitening(monkeypatch):
    data, rng = simulate(m=[2, 30, 30, 45, 45], shape=(6, 7)), np.random.default_rng(0)
    problem = build_training(MMTR(0, 0), X=data.X, y=data.y, groups=data.groups).build_problem()
    index, factors = np.arange(len(data.y)), (rng.normal(size=(6, 2)), rng.normal(size=(7, 2)))
    monkeypatch.setattr("bayes_mmtr.linalg.solver._compute_bucket_gram", None)  # the other code path must not run
    whitened, columns = whiten_problem(problem, {"slopes": factors, "intercept": 0.7}), problem.data.read_columns(index)
    U = np.column_stack([problem.data.read_design(("X",), index) @ np.kron(*factors), np.full(len(index), 0.7)])
    V = np.eye(len(U)) + U @ U.T * np.equal.outer(data.groups, data.groups)
    assert compute_relative_error(whitened.gram, columns.T @ np.linalg.solve(V, columns)) < 1e-9
    assert whitened.log_determinant == pytest.approx(np.linalg.slogdet(V)[1])


def test_slopes_much_larger_than_noise_are_recovered(study):
    signal = study.y - np.random.default_rng(0).normal(size=180)  # any response will do as the fixed part
    slopes = 300 * (study.X * study.truth.random_effects[study.groups]).sum(axis=(1, 2))
    fit = MMTR().fit(study.X, signal + slopes, study.groups)
    assert fit.converged_ and fit.tau2_ < 3
    assert 0.5 < fit.effect_variance_ / (301**2 * study.truth.effect_variance) < 2


def test_fixed_penalties_and_grids_are_respected(study):
    fit = MMTR([0.01, 0.1, 1e6], 0.5).fit(study.X, study.y, study.groups)
    assert sorted(fit.tuning_["lambda_b"]) == [0.01, 0.1, 1e6] and set(fit.tuning_["lambda_l"]) == {0.5}
    assert fit.tuning_.set_index("lambda_b").loc[1e6, "entries"] == 0 and fit.lambda_b_ < 1


@pytest.mark.filterwarnings("ignore:The rank of axis")
@pytest.mark.parametrize(
    "create_estimator",
    [MMTR, pytest.param(lambda **settings: MMTR.paper([0.001, 0.5], [0.1, 50], **settings), marks=pytest.mark.slow)],
)
def test_cross_validation_by_group_picks_the_lowest_held_out_deviance(study, create_estimator):
    y = study.y - 100
    fit = create_estimator(criterion="cv", cv=3).fit(study.X, y, study.groups)
    best = fit.tuning_.loc[fit.tuning_["cv_deviance"].idxmin()]
    assert (fit.lambda_b_, fit.lambda_l_) == (best["lambda_b"], best["lambda_l"])
    assert best["cv_deviance"] > -2 * fit.log_likelihood_  # test error exceeds training error
    assert compute_relative_error(fit.coef_, study.truth.coef) < 0.05


@pytest.mark.parametrize("family", ["student", "negative-binomial"])
def test_fold_weights_do_not_depend_on_held_out_responses(family):
    data = simulate(20, 6, shape=(2, 3), ranks=0, coef_size=0.1, intercept_variance=0.3, family=family)
    is_held_out, search = data.groups < 5, DefaultSearch.search

    def fit_training_weights(y):
        """Return the training rows' weights in the search on all rows, and in the search on the fold."""
        weights = []

        def record_search(*arguments):
            problem, candidates = search(*arguments)
            weighting = candidates[0].estimate.weighting
            pseudo = weighting.pseudo_observations
            values = [pseudo.weights, pseudo.response] if pseudo else [weighting.compute_precisions()]
            weights.append(np.array(values)[:, ~is_held_out])
            return problem, candidates

        estimator = MMTR(family=family, max_rank=0, group_noise=False, serial=False, penalty="lasso")
        with patch.object(DefaultSearch, "search", record_search):
            estimator.set_params(criterion="cv", cv=PredefinedSplit(is_held_out - 1)).fit(data.X, y, data.groups)
        return weights

    corrupted_y = data.y + 30 * (is_held_out & (np.arange(120) % 3 == 0))
    (full, fold), (corrupted_full, corrupted_fold) = map(fit_training_weights, (data.y, corrupted_y))
    np.testing.assert_allclose(corrupted_fold, fold, rtol=1e-6)
    assert compute_relative_error(corrupted_full, full) > 0.05


def test_gls_refit_raises_on_nan_gram_matrix(study, monkeypatch):
    whiten = gls_refit._RestrictedLikelihood.whiten

    def whiten_with_nan(*arguments):
        whitened = whiten(*arguments)
        return whitened._replace(gram=whitened.gram + np.diag(np.where(np.arange(14) == 12, np.nan, 0)))

    monkeypatch.setattr(gls_refit._RestrictedLikelihood, "whiten", whiten_with_nan)
    with pytest.raises(np.linalg.LinAlgError, match="Gram matrix is not finite"):
        MMTR(0, 0, max_rank=0).fit(study.X, study.y, study.groups)


def test_gls_refit_raises_on_singular_cholesky_factor():
    with pytest.raises(np.linalg.LinAlgError, match="diagonal entry 1 is 0"):
        gls_refit._invert_root(np.array([[1.0, 0], [1, 0]]))


def test_gls_refit_repairs_gram_matrix_that_is_indefinite_by_rounding():
    gram = np.array([[4, 2 + 1e-8, 1], [2 + 1e-8, 1, 0.5], [1, 0.5, 9]])
    assert linalg.lapack.dpotrf(gram * (1 + gls_refit.JITTER * np.eye(3)))[1] > 0
    root = gls_refit._factorize(gram)
    np.testing.assert_allclose(root @ root.T, gram, rtol=1e-7)
    assert (root.diagonal() > 0).all()


class CorrelatedSlopes(RandomTerm):
    """Two slopes with an unstructured covariance."""

    def get_priors(self):
        return {"loading": dist.Normal(), "sd_ratio": dist.LogNormal()}

    def build_covariance_factor(self, parameters):
        return jnp.array([[1.0, 0.0], [parameters["loading"], parameters["sd_ratio"]]])


@pytest.mark.parametrize(
    "term",
    [
        RandomTerm("age_slope", ("age",)),
        RandomTerm("age_slope", ("age",), "site"),
        CorrelatedSlopes("correlated", ("age", "dose")),
    ],
    ids=["groups", "clusters", "covariance factor"],
)
def test_custom_term_reaches_maximum_likelihood_of_dense_normal(term):
    rng, groups, sites = np.random.default_rng(0), np.repeat(np.arange(20), 6), np.arange(120) % 11
    X, covariates = rng.normal(size=(120, 2, 2)), pd.DataFrame(rng.normal(40, 5, (120, 2)), columns=["age", "dose"])
    clusters = {"site": sites} if term.factor == "site" else {}
    levels, slope_design = clusters.get("site", groups), (covariates - covariates.mean())[list(term.columns)].to_numpy()
    width = slope_design.shape[1]
    slopes = rng.normal(size=(20, width)) @ np.array([[0.3, 0.1], [0, 0.2]])[:width, :width]
    y = X[:, 0, 0] + rng.normal(size=20)[groups] + np.vecdot(slope_design, slopes[levels]) + rng.normal(size=120)
    y += rng.normal(size=11)[sites] * len(clusters)
    design, lower_indices = np.column_stack([np.ones(120), covariates, X.reshape(120, -1)]), np.tril_indices(width)

    def compute_covariances(parameters):
        """Return Cov(y) and the slopes' covariance, for the SDs of noise, groups and sites, then a Cholesky factor."""
        root = np.zeros((width, width))
        root[lower_indices] = parameters[3:]
        V = parameters[0] ** 2 * np.eye(120) + parameters[1] ** 2 * np.equal.outer(groups, groups)
        V += len(clusters) * parameters[2] ** 2 * np.equal.outer(sites, sites)
        return V + np.equal.outer(levels, levels) * (slope_design @ root @ root.T @ slope_design.T), root @ root.T

    def compute_profile_nll(parameters):
        root = np.linalg.cholesky(compute_covariances(parameters)[0])
        whitened = linalg.solve_triangular(root, np.column_stack([design, y]), lower=True)
        squares = np.linalg.lstsq(whitened[:, :-1], whitened[:, -1])[1][0]
        return squares / 2 + np.log(root.diagonal()).sum() + 60 * np.log(2 * np.pi)

    optimum = optimize.minimize(compute_profile_nll, np.full(3 + len(lower_indices[0]), 0.5))
    fit = MMTR(0, 0, max_rank=0, terms=[term]).fit(X, y, groups, covariates=covariates, clusters=clusters or None)
    assert fit.log_likelihood_ == pytest.approx(-optimum.fun, abs=1e-4)
    assert compute_relative_error(fit.term_covariances_[term.name], compute_covariances(optimum.x)[1]) < 0.01
