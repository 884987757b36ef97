"""The posterior's calibration, its convergence on large data, and leave-one-out against refits."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

from bayes_mmtr import BayesianMMTR, simulate
from bayes_mmtr.inference.mcmc.convergence import compute_rhat_and_ess
from benchmarks import calibration

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not converged", "ignore:Estimated shape parameter")


def test_the_sampler_converges_with_2000_rows_per_group():
    data = simulate(30, 2000, shape=(3, 4), ranks=(1, 2))
    fit = BayesianMMTR(chains=2, max_draws=3000).fit(data.X, data.y, data.groups)
    assert fit.ranks_ == (1, 2) and fit.diagnostics_["diverging"] < 0.01 and fit.diagnostics_["min_ess"] > 400


@pytest.mark.parametrize(
    ("is_misspecified", "dataset_count"), [(False, 35), (True, 15)], ids=["true groups", "shifted groups"]
)
def test_simulation_based_calibration_passes_only_with_the_true_groups(is_misspecified, dataset_count):
    table = pd.DataFrame(
        calibration.compute_rank_statistics("spike-slab", seed, draws=150, shifts_groups=is_misspecified)
        for seed in range(10**6, 10**6 + dataset_count)
    )
    assert (calibration.compute_p_values(table).min() < calibration.P_VALUE_THRESHOLD) == is_misspecified


def test_leaving_out_a_group_agrees_with_refitting_without_it():
    data = simulate(40, 3, shape=(2, 2), ranks=1, intercept_variance=0.5)
    settings = {"draws": 1000, "chains": 2, "coef_scale": 1.0, "fixed_scale": 100.0, "residual_scale": 1.0}
    loo = BayesianMMTR(**settings).fit(data.X, data.y, data.groups).loo("group")
    exact, errors = [], []
    for group in range(8):
        is_held_out = data.groups == group
        refit = BayesianMMTR(**settings).fit(data.X[~is_held_out], data.y[~is_held_out], data.groups[~is_held_out])
        posterior = {name: np.concatenate(values.values) for name, values in refit.idata_["posterior"].items()}
        Z = data.X[is_held_out] - data.X[~is_held_out].mean(axis=0)
        slopes = np.einsum("iab,dac,dbe,jce->dij", Z, posterior["Sigma1"], posterior["Sigma2"], Z)
        V = posterior["effect_variance"] * slopes.T + posterior["intercept_variance"]
        V = V.T + np.eye(3) * posterior["tau"][:, None, None] ** 2
        r = (
            data.y[is_held_out]
            - posterior["intercept"][:, None]
            - np.tensordot(posterior["B"], data.X[is_held_out], ((1, 2), (1, 2)))
        )
        logs = -(np.linalg.slogdet(2 * np.pi * V)[1] + (r * np.linalg.solve(V, r[..., None])[..., 0]).sum(axis=1)) / 2
        exact.append(logsumexp(logs) - np.log(len(logs)))
        ratios = np.exp(logs - exact[-1]).reshape(2, -1)
        errors.append(ratios.std() / np.sqrt(compute_rhat_and_ess(ratios)[1]))
    # Both estimates have about this Monte Carlo error.
    assert (np.abs(loo.elpd_i.values[:8] - exact) < 4 * np.sqrt(2) * np.array(errors)).all()
