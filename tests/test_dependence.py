"""Tests of dependent rows: crossed and nested factors, shared matrices and AR(1) residuals."""

from types import SimpleNamespace
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from dense import compute_fitted_covariance, compute_relative_error
from marks import map_only
from numpyro import handlers
from problems import build_training, whiten_problem
from scipy import stats

from bayes_mmtr import MMTR, BayesianMMTR, load, simulate
from bayes_mmtr.inference.map.cross_validation import draw_folds, score_fold
from bayes_mmtr.inference.map.estimate import Candidate, Estimate, Penalties, build_covariance
from bayes_mmtr.inference.mcmc.conditional import ConditionalGaussian, count_level_variates
from bayes_mmtr.linalg import schur
from bayes_mmtr.linalg.levels import DRAW_TOLERANCE
from bayes_mmtr.montecarlo.stream import RandomBuffer, RandomStream
from bayes_mmtr.preprocessing.standardized import Weighting
from bayes_mmtr.results import posterior
from bayes_mmtr.runtime import float64
from benchmarks import cases

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not converged", "ignore:Estimated shape parameter")
FIXED_SETTINGS = {"family": "normal", "shared_matrix": False, "group_noise": False, "random_slopes": False}
FIXED_SETTINGS |= {"white_noise": False, "time_effect": False}
ITEM_TERM, SESSION_TERM = "clusters['item/kind']", "clusters['session']"
SCHUR_FACTORIZATIONS = (schur._DenseFactorization, schur._WoodburyFactorization, schur._NestedFactorization)


@pytest.fixture(params=SCHUR_FACTORIZATIONS)
def factorization_type(request, monkeypatch):
    costs = [0 if kind is request.param else np.inf for kind in SCHUR_FACTORIZATIONS]
    monkeypatch.setattr(schur, "estimate_elimination_costs", lambda *_: costs)
    return request.param


def simulate_dependent_rows(m=6, n=30):
    """Return shuffled arguments of `fit`, with crossed items, nested sessions, uneven times and known weights."""
    data = simulate(
        n, m, shape=(3, 4), ranks=(1, 2), intercept_variance=1, clusters={"item": (12, 2)}, serial_correlation=0.6
    )
    rng = np.random.default_rng(0)
    order, session = rng.permutation(len(data.y)), 2 * data.groups + data.time % 2
    rows = {"X": data.X, "y": data.y + rng.normal(size=2 * n)[session], "groups": data.groups}
    rows |= {"time": 3.0 * data.time + (data.time > 2), "sample_weight": rng.uniform(0.5, 2, len(order))}
    clusters = {"item/kind": data.clusters["item"][order], "session": session[order]}
    return {name: values[order] for name, values in rows.items()} | {"clusters": clusters}


def compute_noise_and_cluster_covariances(rows, rho, variances):
    """Return the residuals' covariance over τ², and the covariance that the clusters add."""
    is_same_group, lags = (
        np.equal.outer(rows["groups"], rows["groups"]),
        np.abs(np.subtract.outer(rows["time"], rows["time"])),
    )
    noise = is_same_group * rho**lags / np.sqrt(np.outer(rows["sample_weight"], rows["sample_weight"]))
    return noise, sum(variances[name] * np.equal.outer(labels, labels) for name, labels in rows["clusters"].items())


def compute_dense_covariances(fit, rows):
    """Return the covariances of y and of its residuals."""
    noise, cluster_covariance = compute_noise_and_cluster_covariances(
        rows, fit.serial_correlation_, fit.cluster_variances_
    )
    group_covariance = compute_fitted_covariance(fit, rows["X"], rows["groups"]) - fit.tau2_ * np.eye(len(noise))
    return group_covariance + cluster_covariance + fit.tau2_ * noise, fit.tau2_ * noise


@pytest.fixture(scope="module")
def rows():
    return simulate_dependent_rows()


@pytest.fixture(scope="module")
def dependent_map_fit(rows):
    return MMTR(**FIXED_SETTINGS).fit(**rows)


@pytest.fixture(scope="module")
def dependent_posterior_fit(rows):
    return BayesianMMTR(chains=2, draws=300, **FIXED_SETTINGS).fit(**rows)


@pytest.fixture(params=["dependent_map_fit", pytest.param("dependent_posterior_fit", marks=pytest.mark.slow)])
def fit(request):
    return request.getfixturevalue(request.param)


def drop_response(rows, *others):
    return {name: values for name, values in rows.items() if name not in ("y", *others)}


def test_the_likelihood_and_the_effects_match_a_dense_normal(rows, dependent_map_fit):
    (V, noise), mean = (
        compute_dense_covariances(dependent_map_fit, rows),
        dependent_map_fit.intercept_ + np.tensordot(rows["X"], dependent_map_fit.coef_),
    )
    assert (
        0.3 < dependent_map_fit.serial_correlation_**3 < 0.85
        and min(dependent_map_fit.cluster_variances_.values()) > 0.1
    )
    assert dependent_map_fit.log_likelihood_ == pytest.approx(stats.multivariate_normal(mean, V).logpdf(rows["y"]))
    solved = np.linalg.solve(V, rows["y"] - mean)
    np.testing.assert_allclose(dependent_map_fit.predict(**drop_response(rows)), rows["y"] - noise @ solved)
    items = (
        pd.Series(solved).groupby(rows["clusters"]["item/kind"]).sum()
        * dependent_map_fit.cluster_variances_["item/kind"]
    )
    assert dependent_map_fit.cluster_effects_["item/kind"] == pytest.approx(items.to_dict())


@pytest.mark.parametrize("m", [6, 40], ids=["short", "compressed"])
def test_schur_complement_matches_a_dense_normal(m, factorization_type):
    rows, rng, thetas = (
        simulate_dependent_rows(m, 180 // m),
        np.random.default_rng(1),
        {ITEM_TERM: 1.5, SESSION_TERM: 0.8},
    )
    problem = build_training(MMTR(0, 0, standardize=False), **rows).build_problem()
    factors, index = (rng.normal(size=(3, 2)), rng.normal(size=(4, 2))), np.arange(len(rows["y"]))
    whitened = whiten_problem(problem, {"slopes": factors, "intercept": 0.7, "rho": 0.5} | thetas)
    levels, columns = whitened.levels, problem.data.read_columns(index)
    assert type(levels.factorization) is factorization_type

    U = np.column_stack([problem.data.read_design(("X",), index) @ np.kron(*factors), np.full(len(index), 0.7)])
    noise, cluster_covariance = compute_noise_and_cluster_covariances(
        rows, 0.5 ** (1 / 3), {"item/kind": 1.5**2, "session": 0.8**2}
    )
    V = noise + cluster_covariance + U @ U.T * np.equal.outer(rows["groups"], rows["groups"])
    assert compute_relative_error(whitened.gram, columns.T @ np.linalg.solve(V, columns)) < 1e-7
    assert whitened.log_determinant == pytest.approx(np.linalg.slogdet(V)[1])

    D = np.hstack(
        [
            np.eye(labels.max() + 1)[labels] * theta
            for labels, theta in zip(rows["clusters"].values(), thetas.values(), strict=True)
        ]
    )
    expected = np.eye(D.shape[1]) - D.T @ np.linalg.solve(V, D)
    assert compute_relative_error(np.cov(levels.factorization.draw_errors(rng, 8000)), expected) < 0.12
    compressed_design = levels.incidence.multiply(np.diag(levels.scales))
    for bucket, covariances in zip(whitened.solver.buckets, levels.compute_residual_covariances(), strict=True):
        group_designs = bucket.gather(compressed_design)
        np.testing.assert_allclose(covariances, group_designs @ expected @ group_designs.mT, atol=1e-9)


@pytest.mark.parametrize(("multiplier", "message"), [(np.nan, "not finite"), (100.0, "potrf|positive definite")])
def test_schur_complement_raises_if_cholesky_fails(rows, factorization_type, multiplier, message):
    whitened = whiten_problem(build_training(MMTR(0, 0, max_rank=0), **rows).build_problem(), {"intercept": 2.0})
    incidence, (rows, layout) = whitened.levels.incidence, whitened.working.blocks
    for batch in incidence.batches:  # the groups now explain more than the levels' total precision, or NaN
        batch.design[...] *= multiplier
    precision, columns = (
        schur.LevelPrecision(incidence, whitened.levels.scales, whitened.levels.precision.prior),
        [bucket.gather(rows) for bucket in layout.buckets],
    )
    with pytest.raises(np.linalg.LinAlgError, match=message):
        schur.SchurComplement(precision, whitened.solver, columns, incidence.products)


@float64
def test_level_effect_draw_equals_mean_plus_deviation(rows):
    problem, rng = build_training(MMTR(0, 0), **rows).build_problem(), np.random.default_rng(0)
    model, data = problem.model, problem.data.to_model_data(problem.model, Weighting())
    parameters = {"slopes": (rng.normal(size=(3, 2)), rng.normal(size=(4, 1))), "intercept": 0.7}
    buffer = RandomBuffer.from_generator(rng, count_level_variates(model, data))

    @jax.jit
    def draw_level_effects(data, separately):
        conditional = ConditionalGaussian(
            model, data, 1.0, build_covariance(model.group_terms, parameters), {"rho": 0.5}, {}
        )
        sds, residuals = jnp.array([1.5, 0.8])[data.levels.terms], conditional.compute_residuals(np.zeros(13))
        return conditional.draw_level_effects(sds, {}, residuals, RandomStream(buffer), separately)

    (mean, deviation, residual_ratio), (zeros, total, _) = (draw_level_effects(data, each) for each in (True, False))
    assert np.abs(mean).max() > 1 and not zeros.any() and residual_ratio <= 1
    np.testing.assert_allclose(total, mean + deviation, atol=2 * DRAW_TOLERANCE * 1.5)


@pytest.mark.parametrize("m", [6, 40])
def test_a_fit_without_slopes_matches_a_dense_normal_and_is_its_maximum(m):
    rows = simulate_dependent_rows(m, 180 // m)
    fit, is_same_group = MMTR(0, 0, max_rank=0).fit(**rows), np.equal.outer(rows["groups"], rows["groups"])
    mean, variances = fit.intercept_ + np.tensordot(rows["X"], fit.coef_), fit.cluster_variances_

    def compute_log_likelihood(item_variance, group_variance):
        noise, shared = compute_noise_and_cluster_covariances(
            rows, fit.serial_correlation_, variances | {"item/kind": item_variance}
        )
        return stats.multivariate_normal(mean, fit.tau2_ * noise + shared + group_variance * is_same_group).logpdf(
            rows["y"]
        )

    best = np.array([variances["item/kind"], fit.intercept_variance_])
    assert fit.log_likelihood_ == pytest.approx(compute_log_likelihood(*best))
    for step in 0.02 * np.vstack([np.eye(2), -np.eye(2)]):
        assert (best + step).min() < 0 or compute_log_likelihood(*best + step) < compute_log_likelihood(*best)


def test_new_and_missing_levels_have_no_effect_and_widen_the_interval(fit, rows):
    known, item = drop_response(rows), "item/kind"
    new, missing = (
        known | {"clusters": {"session": rows["clusters"]["session"]} | item_labels}
        for item_labels in ({item: [99] * 180}, {})
    )
    effects = [fit.cluster_effects_[item][label] for label in rows["clusters"][item]]
    np.testing.assert_allclose(fit.predict(**known) - fit.predict(**new), effects, atol=1e-9)
    np.testing.assert_array_equal(fit.predict_interval(**new), fit.predict_interval(**missing))
    widths = [
        np.diff(fit.predict_interval(**each, of=of)).mean()
        for each, of in ((known, "mean"), (known, "observation"), (new, "observation"))
    ]
    assert widths[0] < 0.9 * widths[1] and widths[1] < 0.85 * widths[2]
    with pytest.raises(ValueError, match=r"clusters\['item/kind'\] has the label '3'.*of another type"):
        fit.predict(**known | {"clusters": {item: ["3"] * 180}})
    with pytest.raises(ValueError, match="clusters has 'site', which fit was not given"):
        fit.predict(**known | {"clusters": {"site": [1] * 180}})


def test_fit_with_clusters_and_ar1_round_trips_through_save(fit, rows, tmp_path):
    fit.save(tmp_path / "fit.nc", include_data=True)
    loaded = load(tmp_path / "fit.nc")
    assert loaded.summary() == fit.summary() and loaded.cluster_effects_ == fit.cluster_effects_
    assert (
        all(name in fit.summary() for name in ("item/kind", "session", "AR(1) residuals"))
        and "Selected automatically" not in fit.summary()
    )
    np.testing.assert_array_equal(
        loaded.predict_interval(**drop_response(rows)), fit.predict_interval(**drop_response(rows))
    )
    pd.testing.assert_frame_equal(loaded.fitted_table(), fit.fitted_table())


def test_history_conditions_a_new_group_and_its_new_levels(rows, dependent_map_fit):
    is_first_group = rows["groups"] == 0
    history = {name: values[is_first_group] for name, values in drop_response(rows, "clusters").items()} | {
        "y": rows["y"][is_first_group],
        "groups": [99] * 6,
    }
    history["clusters"] = {
        "item/kind": rows["clusters"]["item/kind"][is_first_group],
        "session": rows["clusters"]["session"][is_first_group] + 1000,
    }
    # Given the items' effects, a group's own effects and sessions depend on its rows alone.
    np.testing.assert_allclose(
        dependent_map_fit.predict(**drop_response(history), history=history),
        dependent_map_fit.predict(**drop_response(rows))[is_first_group],
        atol=1e-6,
    )
    with pytest.raises(ValueError, match="history needs time"):
        dependent_map_fit.predict(**drop_response(history), history=history | {"time": None})


@pytest.mark.slow
def test_the_posterior_agrees_with_the_estimate(rows, dependent_map_fit, dependent_posterior_fit):
    assert compute_relative_error(dependent_posterior_fit.coef_, dependent_map_fit.coef_) < 0.03
    assert np.std(
        dependent_posterior_fit.predict(**drop_response(rows)) - dependent_map_fit.predict(**drop_response(rows))
    ) < 0.4 * np.sqrt(dependent_map_fit.tau2_)
    tree = dependent_posterior_fit.posterior_predictive(400)["posterior_predictive"]["y"]
    assert (
        np.mean((tree.mean(("chain", "draw")).values - dependent_posterior_fit.predict(**drop_response(rows))) ** 2)
        < 0.03 * dependent_posterior_fit.tau2_
    )
    assert np.isfinite(dependent_posterior_fit.prior_predictive(20)["prior_predictive"]["y"]).all()


@pytest.mark.slow
def test_leaving_out_a_group_leaves_out_the_levels_that_only_it_has(rows):
    rows = rows | {"clusters": {"session": rows["clusters"]["session"]}}
    fit = BayesianMMTR(chains=1, warmup=40, draws=25, max_rank=0, **FIXED_SETTINGS).fit(**rows)
    draw = fit.idata_["posterior"].isel(chain=0, draw=7)
    noise, cluster_covariance = compute_noise_and_cluster_covariances(
        rows, draw["serial_correlation"].item(), {"session": draw["cluster_variance"].item()}
    )
    group_covariance = draw["intercept_variance"].item() * np.equal.outer(rows["groups"], rows["groups"])
    V = draw["tau"].item() ** 2 * noise + cluster_covariance + group_covariance
    residuals = rows["y"] - draw["intercept"].item() - np.tensordot(rows["X"], draw["B"].values)

    def compute_log_density(index):
        return stats.multivariate_normal(cov=V[np.ix_(index, index)]).logpdf(residuals[index])

    by_group, by_row = (fit.log_likelihood(by)["log_likelihood"]["y"][0, 7] for by in ("group", "row"))
    np.testing.assert_allclose(by_group, [compute_log_density(np.flatnonzero(rows["groups"] == k)) for k in range(30)])
    np.testing.assert_allclose(
        by_row[:8],
        [compute_log_density(np.arange(180)) - compute_log_density(np.delete(np.arange(180), j)) for j in range(8)],
    )


def count_significant_entries(fit):
    entries = fit.coef_table().query("kind == 'entry'")
    return (entries["selected"] & (entries["lower"] * entries["upper"] > 0)).sum()


@pytest.mark.slow
def test_shared_matrices_are_selected_automatically_and_reduce_false_positives():
    studies = [cases.study("shared matrices", seed) for seed in range(5)]
    fits, naive = ([MMTR(shared_matrix=on).fit(d.X, d.y, d.groups) for d in studies] for on in ("auto", False))
    assert sum(map(count_significant_entries, fits)) <= 3 and sum(map(count_significant_entries, naive)) > 12
    fit, data = fits[0], studies[0]
    assert "shared_matrix=False leaves it out" in " ".join(fit.summary().split())
    assert list(fit.cluster_effects_["matrix"]) == list(range(20))
    shifts = fit.predict(data.X[:20]) - fit.predict(data.X[:20] + 1e-9)
    np.testing.assert_allclose(shifts, list(fit.cluster_effects_["matrix"].values()), atol=1e-6)
    declared = MMTR().fit(data.X, data.y, data.groups, clusters={"stimulus": np.arange(240) % 20})
    assert declared.cluster_variances_ == pytest.approx({"stimulus": fit.cluster_variances_["matrix"]}, rel=0.05)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:These terms are collinear")
def test_more_entries_than_stimuli_give_no_false_positives():
    counts = []
    for seed in range(4):
        data = simulate(
            12, 20, shape=(6, 6), z_shape=(3, 4), ranks=0, density=0, shared_matrix=(20, 1.0), random_state=seed
        )
        counts.append(count_significant_entries(MMTR().fit(data.X, data.y, data.groups, data.Z)))
    assert np.median(counts) == 0


def test_cross_validation_holds_out_each_factors_levels_and_scores_them_given_the_rest(rows):
    problem = build_training(MMTR(**FIXED_SETTINGS), **rows).build_problem()
    folds = draw_folds(problem, 3, np.random.default_rng(0))
    for labels, masks in zip((rows["groups"], *rows["clusters"].values()), np.reshape(folds, (3, 3, -1)), strict=True):
        assert (masks.sum(axis=0) == 1).all() and not any(set(labels[fold]) & set(labels[~fold]) for fold in masks)

    beta, fold = np.ones(13), folds[3]
    parameters = {"intercept": 0.7, ITEM_TERM: 1.0, SESSION_TERM: 2.0, "rho": 0.5}
    estimate = Estimate.from_problem(problem).with_parameters(parameters)._replace(beta=beta, tau=3.0)
    strategy = SimpleNamespace(search=lambda problem, *_: (problem, [Candidate(Penalties(1, 2, beta), estimate, 0)]))
    deviance = score_fold(problem, fold, strategy, None)[1, 2]
    noise, cluster_covariance = compute_noise_and_cluster_covariances(
        rows, 0.5 ** (1 / 3), {"item/kind": 1, "session": 4}
    )
    V = 9 * (noise + cluster_covariance + 0.49 * np.equal.outer(rows["groups"], rows["groups"]))
    residuals = problem.data.read_columns(np.arange(180)) @ np.append(-beta, 1)
    joint, marginal = (
        stats.multivariate_normal(cov=V[np.ix_(k, k)]).logpdf(residuals[k]) for k in (fold | ~fold, ~fold)
    )
    assert deviance == pytest.approx(-2 * (joint - marginal))


@pytest.mark.slow
def test_cross_validation_runs_with_shared_matrices():
    data = cases.study("shared matrices", 0)
    fit = MMTR(criterion="cv", cv=3, penalty="lasso").fit(data.X, data.y, data.groups)
    assert (
        "matrix" in fit.cluster_variances_
        and fit.tuning_.query("chosen")["cv_deviance"].item() == fit.tuning_["cv_deviance"].min()
    )


def test_ar1_is_selected_automatically_instead_of_slopes():
    data = cases.study("serial", 0)
    fit, naive = (MMTR(serial=on).fit(data.X, data.y, data.groups) for on in ("auto", False))
    assert (
        fit.ranks_ == (0, 0)
        and 0.6 < fit.serial_correlation_ < 0.95
        and "to be in order of time" in " ".join(fit.summary().split())
    )
    assert naive.slope_variance_ > 0 and naive.serial_correlation_ == 0
    order, visit = np.random.default_rng(0).permutation(240), np.arange(240) % 8
    dates = pd.Timestamp("2024-02-27") + pd.to_timedelta(2 * visit, "D")
    dated = MMTR().fit(data.X[order], data.y[order], data.groups[order], time=dates[order])
    assert dated.serial_correlation_**2 == pytest.approx(fit.serial_correlation_, abs=0.01)


@map_only
@pytest.mark.parametrize("sign", [1, -1])
def test_a_table_sorted_by_y_gives_the_unsorted_fit(estimator, study, sign):
    order = np.argsort(sign * study.y)
    fit, ordered = (estimator().fit(study.X[rows], study.y[rows], study.groups[rows]) for rows in (slice(None), order))
    assert ordered.serial_correlation_ == 0
    assert compute_relative_error(ordered.coef_, fit.coef_) < (1e-8 if isinstance(fit, MMTR) else 0.005)
    with pytest.raises(ValueError, match="serial=True needs time"):
        estimator(serial=True).fit(study.X[order], study.y[order], study.groups[order])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The rank of axis")
def test_auto_adds_nothing_to_the_papers_fit_or_lme4s_but_time_still_counts():
    data, time = cases.study("serial", 0), np.arange(240) % 8
    for estimator in (MMTR.paper(0.01, 0.1, max_rank=(3, 4)), MMTR(0, 0)):
        assert estimator.fit(data.X, data.y, data.groups).serial_correlation_ == 0
        assert estimator.fit(data.X, data.y, data.groups, time=time).serial_correlation_ > 0.5
    with pytest.raises(ValueError, match="paper's estimator has no clusters"):
        MMTR.paper().fit(data.X, data.y, data.groups, clusters={"visit": time})


VISIT = np.arange(180) % 6.0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (
            {"clusters": {"item": np.where(np.arange(180) == 4, None, VISIT)}},
            r"clusters\['item'\] has missing labels, in rows 4 ",
        ),
        ({"clusters": {"item": np.zeros(180)}}, r"clusters\['item'\] has a single level"),
        ({"clusters": {"item": np.arange(180)}}, r"clusters\['item'\] has a level for each row"),
        ({"clusters": {"item": -(np.arange(180) // 6)}}, r"clusters\['item'\] has the same levels as groups"),
        ({"clusters": {"a": VISIT, "b": 1 + VISIT}}, r"clusters\['b'\] has the same levels as clusters\['a'\]"),
        ({"clusters": {"item": VISIT[1:]}}, r"clusters\['item'\] has 179 rows"),
        ({"clusters": VISIT}, "clusters must be a dict or DataFrame"),
        ({"time": np.where(np.arange(180) == 4, np.nan, VISIT)}, "time has missing values, in rows 4 "),
        ({"time": np.minimum(VISIT, 4)}, "time repeats within a group, in rows [45] and [45] "),
        ({"time": ["morning"] * 180}, "time must hold numbers or dates"),
    ],
)
def test_invalid_clusters_and_times_raise(estimator, study, keywords, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        estimator().fit(study.X, study.y, study.groups, **keywords)


def test_fitting_leaves_jax_in_single_precision(dependent_map_fit):
    assert dependent_map_fit.coef_.dtype == np.float64 and jnp.zeros(1).dtype == np.float32


@pytest.mark.slow
def test_a_posteriors_joint_tests_use_its_own_correlation_and_variances(rows, dependent_map_fit, monkeypatch):
    monkeypatch.setattr(posterior, "refit_gls", spy := Mock(wraps=posterior.refit_gls))
    fit = BayesianMMTR(chains=2, draws=300, cluster_scale=0.05, **FIXED_SETTINGS).fit(**rows)
    estimate = spy.call_args.args[2]
    assert estimate.parameters["rho"] == pytest.approx(float(fit.idata_["posterior"]["gap_correlation"].median()))
    variances = np.square([estimate.parameters[ITEM_TERM], estimate.parameters[SESSION_TERM]]) * fit.tau2_
    np.testing.assert_allclose(variances, list(fit.cluster_variances_.values()))
    # The point estimate that starts the chains has no such prior.
    assert variances[0] / fit.tau2_ < 0.25 * dependent_map_fit.cluster_variances_["item/kind"] / dependent_map_fit.tau2_


@pytest.mark.slow
@float64
def test_the_numpyro_models_likelihood_is_the_dense_normal_given_its_effects(rows, dependent_posterior_fit):
    sites = handlers.trace(handlers.seed(dependent_posterior_fit.get_numpyro_model(), 1)).get_trace()
    values = {name: np.asarray(site["value"]) for name, site in sites.items()}
    np.testing.assert_allclose(values["y"], rows["y"])
    weights, latent = dependent_posterior_fit.z_weights_, values["group_effects"][rows["groups"]]
    factor = values["slopes_sd"] * np.kron(*(values[f"unit{k + 1}"] * weights[k][:, None] for k in range(2)))
    loadings = np.column_stack(
        [np.full(180, values["intercept_sd"]), (rows["X"] - rows["X"].mean(axis=0)).reshape(180, -1) @ factor]
    )
    mean = values["intercept"] + np.tensordot(rows["X"], values["B"]) + values["tau"] * (loadings * latent).sum(axis=1)
    by_factor = np.split(values["level_effects"], [12])
    for labels, effects, variance in zip(rows["clusters"].values(), by_factor, values["cluster_variance"], strict=True):
        mean += np.sqrt(variance) * effects[labels]
    noise = (
        values["tau"] ** 2
        * compute_noise_and_cluster_covariances(rows, values["serial_correlation"], dict.fromkeys(rows["clusters"], 0))[
            0
        ]
    )
    assert sites["y"]["fn"].log_prob(rows["y"]).sum() == pytest.approx(
        stats.multivariate_normal(mean, noise).logpdf(rows["y"])
    )
