"""The sampler's runs, their diagnostics, and what a posterior fit reports.

Each model and data shape compiles its own sampler, so most tests refit the model of `posterior_fit` to `study`.
"""

import copy
import sys
import warnings
from dataclasses import replace

import arviz_stats
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from dense import compute_fitted_covariance, compute_relative_error
from jax.flatten_util import ravel_pytree
from scipy import stats
from sklearn.exceptions import ConvergenceWarning

from bayes_mmtr import BayesianMMTR, simulate
from bayes_mmtr.inference.map.estimate import SLOPES, Estimate
from bayes_mmtr.inference.mcmc import adaptation, effects_chain, initialization, runner
from bayes_mmtr.inference.mcmc.chains import Chains
from bayes_mmtr.inference.mcmc.convergence import Convergence, compute_diagnostics, compute_rhat_and_ess
from bayes_mmtr.inference.mcmc.target import Target
from bayes_mmtr.linalg import conjugate_gradient
from bayes_mmtr.linalg.deviance import compute_log_likelihood, prepare_for_gradients
from bayes_mmtr.model.families import StudentT
from bayes_mmtr.runtime import float64
from bayes_mmtr.runtime.compiling import compile_function

SHORT_RUN = {"chains": 2, "warmup": 150, "draws": 250}

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not converged", "ignore:Estimated shape parameter")


def fit_posterior(data, **settings):
    return BayesianMMTR("spike-slab", **settings).fit(data.X, data.y, data.groups, clusters=data.clusters)


@float64
def start_chain(data):
    """Return one chain of the default posterior at the maximum ranks, and the estimate that it starts from."""
    estimator = BayesianMMTR()
    problem = estimator._read_training({"X": data.X, "y": data.y, "groups": data.groups}).build_problem()
    rough = Estimate.from_problem(problem)
    settings = initialization.fill_default_scales(problem, rough, estimator._get_prior_settings())
    return runner.start_chains(problem, rough, settings, 0.8, [np.random.default_rng(0)], 1, None), rough


def test_the_default_run_converges_by_arviz(study, posterior_fit):
    table = arviz_stats.summary(posterior_fit.idata_, var_names=["B", "tau", "Sigma1", "Sigma2"], round_to="none")
    assert posterior_fit.converged_ and table["r_hat"].max() <= 1.01 and table["ess_bulk"].min() >= 400
    assert min(table["ess_tail"].min(), posterior_fit.diagnostics_["min_tail_ess"]) >= 400
    assert compute_relative_error(posterior_fit.coef_, study.truth.coef) < 0.03
    np.testing.assert_allclose(posterior_fit.idata_["posterior"]["B"].mean(("chain", "draw")), posterior_fit.coef_)


def test_every_draw_has_exact_ranks_and_unit_traces(posterior_fit):
    posterior = posterior_fit.idata_["posterior"]
    for k in (1, 2):
        sigma, ranks = posterior[f"Sigma{k}"].values, posterior[f"rank{k}"].values
        np.testing.assert_array_equal(np.linalg.matrix_rank(sigma, tol=1e-14), ranks)
        np.testing.assert_allclose(np.trace(sigma, axis1=2, axis2=3), 1)
        np.testing.assert_allclose(posterior[f"share{k}"].sum(f"component{k}"), 1)
        marginal = posterior_fit.rank_table()["probability"].groupby(f"rank{k}").sum()
        np.testing.assert_allclose(posterior_fit.rank_probabilities_[k - 1][marginal.index], marginal)
    assert posterior_fit.ranks_ == posterior_fit.rank_table()["probability"].idxmax()
    assert 0 < np.hstack(posterior_fit.rank_mcse_).max() < 0.04


def test_the_draws_depend_on_random_state_and_not_on_n_jobs(study):
    serial, threaded, reseeded = (
        fit_posterior(study, chains=2, warmup=25, draws=25, **settings).idata_
        for settings in ({"n_jobs": 1}, {"n_jobs": 2}, {"random_state": 1})
    )
    assert serial.equals(threaded) and not serial.equals(reseeded)


@pytest.mark.slow
def test_rank_prior_sets_the_possible_ranks_and_is_named_when_it_binds(study):
    with pytest.warns(UserWarning, match="2 is at 2, where rank_prior ends"):
        fit = fit_posterior(study, **SHORT_RUN, rank_prior=[1, 0, 3], max_rank=4)
    np.testing.assert_allclose(fit.rank_prior_, [[0.25, 0, 0.75]] * 2)
    assert not np.any([probabilities[1] for probabilities in fit.rank_probabilities_])
    assert "max_rank" not in " ".join(fit.notices_)


@pytest.mark.slow
def test_default_max_rank_increases_and_explicit_max_rank_warns(monkeypatch):
    """With an initial maximum of 2, the first and last samplers are those that other tests in this module compile."""
    monkeypatch.setattr("bayes_mmtr.preprocessing.training.INITIAL_MAX_RANK", 2)
    data = simulate(30, 6, shape=(3, 4), ranks=(3, 4))
    fit = fit_posterior(data, **SHORT_RUN, diffuse_slopes=False)
    assert fit.max_rank_ == (3, 4) and fit.ranks_[1] > 2
    assert "cap" in [restart["reason"] for restart in fit.diagnostics_["restarts"]]
    with pytest.warns(UserWarning, match=r"at its maximum, max_rank=\(2, 2\)"):
        assert fit_posterior(data, **SHORT_RUN, diffuse_slopes=False, max_rank=2).ranks_ == (2, 2)


def test_fixed_scale_sets_the_prior_of_the_intercept(study):
    fit = fit_posterior(study, **SHORT_RUN, fixed_scale=1e-6)
    assert fit.prior_scales_["fixed_scale"] == 1e-6
    assert fit.predict(study.X).mean() == pytest.approx(study.y.mean(), abs=1e-6)


def test_reaching_max_draws_is_reported(study):
    with pytest.warns(UserWarning, match="have not converged.*Raise max_draws"):
        fit = fit_posterior(study, chains=2, max_draws=60)
    assert not fit.converged_ and fit.idata_["posterior"].sizes["draw"] == 60


def test_sampling_continues_until_the_chains_have_mixed(study, monkeypatch):
    monkeypatch.setattr(runner, "INITIAL_DRAWS", 50)
    fit = fit_posterior(study)
    assert fit.converged_ and fit.idata_["posterior"].sizes["draw"] > 100


@pytest.mark.slow
def test_divergences_cause_a_recorded_restart_unless_max_draws_is_reached(study):
    with pytest.warns(UserWarning, match="diverged.*Raise target_accept"):
        fit_posterior(study, **SHORT_RUN, target_accept=0.2, max_draws=250)
    fit = fit_posterior(study, **SHORT_RUN, target_accept=0.2)
    sample_stats, first = fit.idata_["sample_stats"], fit.diagnostics_["restarts"][0]
    assert sample_stats["diverging"].mean() < 0.01 and sample_stats["acceptance_rate"].mean() > 0.6
    assert (first["reason"], first["draws"]) == ("diverging", 250) and first["diverging"] > 0.01
    assert f"250 draws a chain, of which {first['diverging']:.1%} diverged" in fit.summary()


def test_the_first_warm_up_windows_exclude_rank_zero_if_the_rough_estimate_has_no_slopes(study, monkeypatch):
    slope_fractions, run = [], Chains.run

    def record_run(self, *arguments, **keywords):
        slope_fractions.append(((draws := run(self, *arguments, **keywords)).sites["rank1"] > 0).mean())
        return draws

    monkeypatch.setattr(Chains, "run", record_run)
    noise = np.random.default_rng(0).standard_normal(len(study.y))
    fit = BayesianMMTR("spike-slab", **SHORT_RUN).fit(study.X, noise, study.groups)
    assert slope_fractions[:3] == [1, 1, 1] and slope_fractions[3] < 0.5
    assert fit.ranks_ == (0, 0)


@float64
def test_changing_the_probability_of_rank_zero_preserves_the_size_of_the_slopes(study):
    chains, _ = start_chain(study)
    model, position = chains.target.model, dict(chains.states[0].position)
    for probability in (0.0, 0.6):
        chains.set_rank_zero_probability(probability)
        new_model, new_position = chains.target.model, chains.states[0].position
        assert new_model.slopes.zero_probability == probability
        assert new_position["slopes_gate"] != position["slopes_gate"]
        np.testing.assert_allclose(new_model.compute_ratios(new_position), model.compute_ratios(position))


@pytest.mark.slow
def test_all_kept_draws_come_from_one_kernel(study, monkeypatch):
    runs, run = [], Chains.run

    def record_run(self, count, is_adapting=False):
        runs.append((self.hamiltonian, count, is_adapting))
        return run(self, count, is_adapting)

    def has_high_autocorrelation(chains, draws):
        return len(runs) > 5 and chains.hamiltonian.steps_per_leaf == 1

    monkeypatch.setattr(Chains, "run", record_run)
    monkeypatch.setattr(runner, "INITIAL_DRAWS", 50)
    monkeypatch.setattr(adaptation, "_saturates_tree_depth", lambda draws: False)
    monkeypatch.setattr(adaptation, "has_high_autocorrelation", has_high_autocorrelation)
    # The Laplace sampler with rank jumps is also compiled for noise-free y, in test_input_contract.py.
    fit = BayesianMMTR(chains=2, max_draws=400).fit(study.X, study.y, study.groups)
    assert "slow" in [restart["reason"] for restart in fit.diagnostics_["restarts"]]
    counts = [count for kernel, count, is_adapting in runs if kernel is runs[-1][0] and not is_adapting]
    assert len(counts) > 1 and sum(counts) == fit.idata_["posterior"].sizes["draw"]
    assert len(np.unique(fit.idata_["sample_stats"]["step_size"])) == 1


def test_diagnostics_give_the_acceptance_rate_of_each_kernel(posterior_fit):
    rates = {name: kernel["acceptance_rate"] for name, kernel in posterior_fit.diagnostics_["kernels"].items()}
    assert rates.keys() - {"rank_jumps"} == {"coefficients", "rotation", "covariance"}
    assert rates["coefficients"] == 1 and 0 < rates["rotation"] < 1
    assert rates["covariance"] == pytest.approx(posterior_fit.idata_["sample_stats"]["acceptance_rate"].mean().item())


@pytest.mark.slow
def test_one_solver_residual_above_its_tolerance_fails_an_otherwise_converged_fit(study, monkeypatch):
    run = Chains.run

    def run_with_solver_failure(self, count, is_adapting=False):
        draws = run(self, count, is_adapting)
        draws.solver_residuals["coefficients"][0, -1] = 1.5
        return draws

    monkeypatch.setattr(Chains, "run", run_with_solver_failure)
    with pytest.warns(ConvergenceWarning, match="coefficients, its solver stopped at 1.5 times its tolerance"):
        fit = fit_posterior(study, max_rank=0)
    assert not fit.converged_ and len(fit.notices_) == 1
    assert fit.diagnostics_["kernels"]["coefficients"]["solver_residual"] == 1.5


@pytest.mark.slow
def test_conjugate_gradients_that_reach_their_iteration_limit_are_reported(monkeypatch):
    data = simulate(14, 5, shape=(2,), ranks=0, clusters={"item": (10, 1.0)})  # the limit is compiled into this shape
    monkeypatch.setattr(conjugate_gradient, "MAX_ITERATIONS_PER_UNKNOWN", 0.1)
    with pytest.warns(ConvergenceWarning):
        fit = fit_posterior(data, chains=2, warmup=25, draws=25, max_rank=0)
    notices = " ".join(fit.notices_)
    assert not fit.converged_ and fit.diagnostics_["kernels"]["level_effects"]["solver_residual"] > 1
    assert "level_effects, its solver stopped" in notices and "random effects has not converged: its solver" in notices


@pytest.mark.parametrize("rho", [0.0, 0.6, 0.95, 1.0])
def test_the_autocorrelation_estimator_recovers_that_of_an_ar1_process(rho):
    series, estimator = np.random.default_rng(0).standard_normal((1000, 50)), effects_chain.AutocorrelationEstimator()
    for index in range(1, len(series)):
        series[index] = rho * series[index - 1] + np.sqrt(1 - rho**2) * series[index]
    for batch in np.array_split(5 + series, 300):
        estimator.add_values(batch)
    assert estimator.compute_estimate() == pytest.approx(rho, abs=0.02)


class LazyStudentT(StudentT):
    """Its latent step is valid, but updates each precision with a probability of only 1%."""

    def update_latent(self, squares, groups, latent, parameters, stream):
        updated = super().update_latent(squares, groups, latent, parameters, stream)
        return jnp.where(updated * 1e6 % 1 < 0.01, updated, latent)  # the trailing digits are uniform


@pytest.mark.slow
def test_a_poorly_mixing_effects_chain_fails_an_otherwise_converged_fit(study, monkeypatch):
    fit = fit_posterior(study, family="student", max_rank=0)
    assert fit.converged_ and fit.diagnostics_["effects"]["autocorrelation"] < effects_chain.TARGET_AUTOCORRELATION
    run_sweeps = effects_chain._run_sweeps

    def run_lazy_sweeps(model, *arguments, **keywords):
        return run_sweeps(replace(model, family=LazyStudentT()), *arguments, **keywords)

    monkeypatch.setattr(effects_chain, "_run_sweeps", run_lazy_sweeps)
    with pytest.warns(ConvergenceWarning, match="random effects has not converged: after 16 sweeps"):
        fit = fit_posterior(study, family="student", max_rank=0)
    assert not fit.converged_ and len(fit.notices_) == 1


def replace_rank_draws(fit, counts):
    """Return a copy of `fit` with 100 draws, in which each pair of ranks occurs as often as `counts` says."""
    draws = fit.idata_["posterior"].to_dataset().isel(chain=[0, 1], draw=slice(50))
    ranks = np.random.default_rng(0).permutation(np.repeat(list(counts), list(counts.values()), axis=0))
    draws = draws.assign({f"rank{k + 1}": draws["rank1"].copy(data=ranks[:, k].reshape(2, 50)) for k in (0, 1)})
    changed = copy.copy(fit)
    changed.idata_ = xr.DataTree.from_dict(
        {"posterior": draws, "sample_stats": fit.idata_["sample_stats"].to_dataset()}
    )
    return changed


@pytest.mark.parametrize(
    ("counts", "ranks", "expected_text"),
    [
        ({(0, 0): 31, (1, 1): 20, (1, 2): 25, (2, 2): 24}, (1, 2), "cannot tell whether there are random slopes"),
        ({(0, 0): 50, (1, 1): 50}, (0, 0), "cannot tell whether there are random slopes"),
        ({(0, 0): 90, (1, 1): 10}, (0, 0), "The data show no random slopes"),
        ({(0, 0): 2, (2, 1): 98}, (2, 1), "Likeliest ranks: 2 for mode 1, 1 for mode 2"),
    ],
)
def test_rank_zero_is_reported_only_if_its_probability_is_at_least_one_half(
    posterior_fit, counts, ranks, expected_text
):
    fit = replace_rank_draws(posterior_fit, counts)
    assert fit.ranks_ == ranks and expected_text in fit.summary()
    assert ("no random slopes" in fit.summary()) == ("no random slopes" in expected_text)
    draws = fit.idata_["posterior"]
    np.testing.assert_allclose(fit.covariances_[0], draws["Sigma1"].values[draws["rank1"].values > 0].mean(axis=0))


@pytest.mark.slow
def test_the_slopes_are_reported_as_uncertain_with_2_rows_per_group():
    data = simulate(18, 2, random_state=2)
    fit = BayesianMMTR().fit(data.X, data.y, data.groups)
    assert all(fit.ranks_) and "cannot tell" in fit.summary() and "no random slopes" not in fit.summary()


def test_a_constant_rank_has_a_monte_carlo_error(posterior_fit):
    fit = replace_rank_draws(posterior_fit, {(1, 2): 100})
    assert np.hstack(fit.rank_mcse_).min() == fit.rank_table()["mcse"].item() == 0.01


@pytest.mark.slow
def test_log_likelihoods_and_replicates_do_not_depend_on_units(study, posterior_fit):
    X = study.X * np.array([1, 1e12, 1, 1])
    fits = BayesianMMTR("spike-slab", **SHORT_RUN).fit(X, study.y, study.groups), posterior_fit
    totals = [fit.log_likelihood("group")["log_likelihood"]["y"].sum("group").mean().item() for fit in fits]
    assert totals[0] == pytest.approx(totals[1], abs=1.5)
    errors = [np.mean((fit.posterior_predictive()["posterior_predictive"]["y"].values - study.y) ** 2) for fit in fits]
    assert errors[0] == pytest.approx(errors[1], rel=0.1)


def set_ranks(target, position, ranks):
    """Return `position` with each gate in the middle of its axis's rank."""
    quantiles = (
        a.probabilities[:r].sum() - a.probabilities[r - 1] / 2 for a, r in zip(target.axes, ranks, strict=True)
    )
    return position | {a.gate: stats.norm.ppf(q) for a, q in zip(target.axes, quantiles, strict=True)}


@pytest.mark.slow
@float64
@pytest.mark.parametrize(
    ("side", "all_ranks"), [(5, [(1, 1), (3, 4), (3, 5)]), (8, [(3, 4), (4, 4), (4, 5)]), (13, [(2, 4), (3, 3)])]
)
def test_skipping_zero_columns_changes_neither_the_likelihood_nor_its_gradient(side, all_ranks):
    chains, _ = start_chain(simulate(m=[1, 3, 3, 8], shape=(side, side)))
    target, blocks = chains.target, chains.target.blocks

    @compile_function
    def compute_both(position):
        def evaluate(position, skips):
            tau, covariance, _ = target.evaluate_covariance(position)
            layout = prepare_for_gradients(blocks, False) if skips else blocks.layout
            return compute_log_likelihood(layout, blocks.rows[:, -1], tau, covariance, skips)

        return [ravel_pytree(jax.value_and_grad(evaluate)(position, skips))[0] for skips in (True, False)]

    for ranks in all_ranks:
        np.testing.assert_allclose(*compute_both(set_ranks(target, chains.states[0].position, ranks)), 1e-9, 1e-9)


@pytest.mark.slow
def test_conjugate_gradients_give_the_same_posterior_as_the_gram_matrix(monkeypatch):
    data, draws = simulate(40, 6, shape=(3, 4), ranks=0, coef_size=0.05, intercept_variance=1.0), []
    for max_columns in (np.inf, 10):
        monkeypatch.setattr(initialization, "MAX_GRAM_COLUMNS", max_columns)
        monkeypatch.setattr(initialization, "AMPLE_ROWS_PER_COLUMN", 1)
        fit = BayesianMMTR(chains=2, draws=1500, max_rank=0, serial=True).fit(data.X, data.y, data.groups)
        assert (fit.diagnostics_["kernels"]["coefficients"]["solver_residual"] > 0) == (max_columns == 10)
        draws.append(fit.idata_["posterior"]["B"].values)
    (means, other_means), (sds, other_sds) = np.mean(draws, axis=(1, 2)), np.std(draws, axis=(1, 2))
    assert 0 < (np.abs(means - other_means) / sds).max() < 0.2
    np.testing.assert_allclose(sds, other_sds, rtol=0.15)


@pytest.mark.slow
@float64
@pytest.mark.parametrize("design", [{"n": 1500, "m": 2, "shape": (8, 8)}, {"n": 9, "shape": (13, 13)}])
def test_a_float32_design_keeps_the_potential_energy_and_its_gradient_to_single_precision(design):
    chains, _ = start_chain(simulate(**design))
    target, blocks, position = chains.target, chains.target.blocks, chains.states[0].position
    differentiate = compile_function(jax.value_and_grad(Target.compute_potential_energy, 3))
    layouts = prepare_for_gradients(blocks, True), blocks.layout
    single, double = (ravel_pytree(differentiate(target, each, blocks.rows[:, -1], position))[0] for each in layouts)
    assert 0 < abs(single[0] - double[0]) < 1e-3
    np.testing.assert_allclose(single[1:], double[1:], atol=1e-5 * np.abs(double[1:]).max())
    # Only a GPU would show the error of a product at the default precision.
    code = jax.jit(differentiate.__wrapped__).lower(target, layouts[0], blocks.rows[:, -1], position).as_text()
    products = [line for line in code.splitlines() if "dot_general" in line and "f32" in line]
    assert products and all("HIGHEST" in line for line in products)


@float64
def test_very_large_slopes_and_extreme_units_keep_double_precision():
    chains, rough = start_chain(simulate(20, 6, shape=(8, 8)))

    def uses_single_precision(ratio, design_norm):
        model = chains.target.model.with_component(chains.target.model.slopes.replace(design_norm=design_norm))
        estimate = rough.with_parameters({SLOPES: (ratio / design_norm * np.eye(8, 1), np.eye(8, 1))})
        target = chains.target._replace(model=model)
        return initialization.initialize_hamiltonian(target, estimate, chains.states[0], 0.8).single_precision

    assert uses_single_precision(3.0, 1.0)
    assert not any(uses_single_precision(*pair) for pair in [(1e4, 1.0), (3.0, 1e30), (3.0, 1e-30)])


def test_the_program_that_is_compiled_in_the_background_is_the_one_that_runs(study, monkeypatch):
    calls, lower = [], Chains.lower

    def record_lowering(self, *arguments):
        calls.append((self, lower(self, *arguments)))
        return calls[-1][1]

    monkeypatch.setattr(Chains, "lower", record_lowering)
    fit_posterior(study, chains=2, warmup=8, draws=8, n_jobs=2)
    (background_chains, (first, *_)), (sampled_chains, (second, *_)) = calls[:2]
    assert background_chains is not sampled_chains and first.compile().as_text() == second.compile().as_text()


@pytest.mark.slow
def test_diagnostics_in_threads_never_leave_warnings_silenced():
    parameters, before = list(np.random.default_rng(0).standard_normal((4, 4, 2000, 6))), list(warnings.filters)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # so that the threads overlap often
    try:
        for _ in range(20):
            compute_diagnostics(parameters, [], np.zeros(1), thread_count=2)
            assert warnings.filters == before
    finally:
        sys.setswitchinterval(interval)


def test_constant_chains_converge_only_if_all_have_the_same_value():
    noise, diverging = np.random.default_rng(0).standard_normal((4, 1000)), np.zeros((4, 1000), dtype=bool)
    agreeing = np.full((4, 1000), 2)
    assert compute_diagnostics([noise], [agreeing], diverging).converged
    for ranks in ([2, 2, 3, 3], [2, 2, 2, 3]):
        assert not compute_diagnostics([noise], [agreeing * 0 + np.array(ranks)[:, None]], diverging).converged
    one_constant = np.where(np.arange(4)[:, None] > 0, 2 + (noise > 0), 2)
    assert not compute_diagnostics([noise], [one_constant], diverging).converged
    clustered_tail = np.where(
        (np.arange(1000) // 100 == 3) & (np.arange(4)[:, None] == 0), 2 + np.abs(noise), np.minimum(noise, 1.5)
    )
    assert (
        compute_diagnostics([clustered_tail], [], diverging).min_tail_ess < 400
        and not Convergence(1.0, 500, 300, 500, 0.0).has_mixed
    )
    assert compute_rhat_and_ess(np.where(noise > 3, np.nan, noise))[0] == np.inf


def test_selection_controls_the_expected_false_discovery_rate(study, posterior_fit):
    probabilities, is_nonzero = posterior_fit.inclusion_probabilities_, study.truth.coef != 0
    assert probabilities[is_nonzero].min() > 0.95 and np.median(probabilities[~is_nonzero]) < 0.2
    assert (
        posterior_fit.select(0.05)[is_nonzero].all() and np.mean(1 - probabilities[posterior_fit.select(0.05)]) <= 0.05
    )


def get_draw(fit, chain, draw):
    """Return one draw, with the attributes of a fit."""
    values = fit.idata_["posterior"].isel(chain=chain, draw=draw)
    attributes = {
        "random_intercept": True,
        "covariances_": [values["Sigma1"].values, values["Sigma2"].values],
        "tau2_": float(values["tau"]) ** 2,
        **{f"{name}_": values[name].values for name in ("effect_variance", "intercept_variance", "intercept", "B")},
    }
    return type("Draw", (), attributes)


def test_pointwise_log_likelihoods_match_a_dense_normal(study, posterior_fit):
    draw = get_draw(posterior_fit, 1, 7)
    V = compute_fitted_covariance(draw, study.X, study.groups)
    residuals = study.y - draw.intercept_ - np.tensordot(study.X, draw.B_)

    def compute_log_density(rows):
        return stats.multivariate_normal(cov=V[np.ix_(rows, rows)]).logpdf(residuals[rows])

    by_group, by_row = (posterior_fit.log_likelihood(by)["log_likelihood"]["y"][1, 7] for by in ("group", "row"))
    np.testing.assert_allclose(by_group, [compute_log_density(np.flatnonzero(study.groups == k)) for k in range(30)])
    np.testing.assert_allclose(
        by_row[:6],
        [compute_log_density(np.arange(6)) - compute_log_density(np.delete(np.arange(6), j)) for j in range(6)],
    )


@pytest.mark.slow
def test_arviz_compares_models(study, posterior_fit):
    no_slopes = fit_posterior(study, **SHORT_RUN, max_rank=0)
    for by in ("row", "group"):
        assert (
            arviz_stats.compare(
                {"no slopes": no_slopes.log_likelihood(by), "slopes": posterior_fit.log_likelihood(by)}
            ).index[0]
            == "slopes"
        )


@pytest.mark.slow
def test_predictive_draws_match_the_intervals_and_the_rank_prior(study, posterior_fit):
    for new_groups, groups in ((False, study.groups), (True, None)):
        tree = posterior_fit.posterior_predictive(1000, new_groups)
        replicates = np.concatenate(tree["posterior_predictive"]["y"].values)
        np.testing.assert_array_equal(tree["observed_data"]["y"], study.y)
        errors = np.quantile(replicates, [0.1, 0.9], axis=0).T - posterior_fit.predict_interval(
            study.X, groups, level=0.8
        )
        assert np.sqrt(np.mean(errors**2)) < 0.1 * replicates.std(axis=0).mean()
    prior = posterior_fit.prior_predictive(2000)
    assert prior["prior_predictive"]["y"].shape == (1, 2000, 180)
    frequencies = np.bincount(prior["prior"]["rank2"].values.ravel()) / 2000
    np.testing.assert_allclose(frequencies, posterior_fit.rank_prior_[1], atol=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("is_costly", [False, True])
def test_chains_that_do_not_mix_get_longer_trajectories_or_stop_early_if_costly(study, is_costly, monkeypatch):
    monkeypatch.setattr(runner, "INITIAL_DRAWS", 50)
    monkeypatch.setattr(runner, "MAX_FLOPS_PER_CHAIN", 0 if is_costly else np.inf)
    monkeypatch.setattr(runner, "MAX_DIVERGENCE_RATE", 1.0)
    monkeypatch.setattr(adaptation, "has_cheap_gradients", lambda chains: True)
    monkeypatch.setattr(Convergence, "estimate_required_draw_ratio", lambda self: 50.0)
    fit = fit_posterior(study, chains=2, max_draws=300, family="student", max_rank=0)
    discarded = sum(restart["draws"] for restart in fit.diagnostics_["restarts"])
    assert not fit.converged_ and fit.idata_["posterior"].sizes["draw"] + discarded == (50 if is_costly else 300)
    assert (fit.idata_["sample_stats"]["n_steps"].min() > adaptation.STEPS_PER_LEAF[0]) == (not is_costly)
