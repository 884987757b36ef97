"""Simulated series for each group, and their dense covariance under a fit."""

import numpy as np
from marks import NO_OPTIONAL_TERMS

SETTINGS = NO_OPTIONAL_TERMS | {"serial": True, "max_rank": 0}


def simulate_autoregression(innovations, rho):
    """Return series (…, length) with the variance of their `innovations`."""
    series = innovations.copy()
    for j in range(1, series.shape[-1]):
        series[..., j] = rho * series[..., j - 1] + np.sqrt(1 - rho**2) * innovations[..., j]
    return series


def simulate_series(n, m, seed, rho=0.8, noise_sd=0.0, time_sd=0.0, df=1e9, has_weights=False, is_count=False):
    """Return the arguments of `fit` for n groups at the times 0 to m − 1, in shuffled order."""
    rng = np.random.default_rng(seed)
    (groups, time), X = np.divmod(np.arange(n * m), m), rng.normal(size=(n * m, 2, 2))
    weights = rng.uniform(0.3, 3, n * m) if has_weights else 1.0
    y = simulate_autoregression(rng.standard_t(df, (n, m)), rho).ravel() / np.sqrt(weights)
    y += 0.5 * X[:, 0, 0] + rng.normal(size=n)[groups] + noise_sd * rng.normal(size=n * m)
    y += time_sd * simulate_autoregression(rng.normal(size=m), 0.7)[time]
    rows = {"X": X, "y": rng.poisson(np.exp(2 + 0.6 * y)) if is_count else y, "groups": groups, "time": time}
    return select_rows(rows | ({"sample_weight": weights} if has_weights else {}), rng.permutation(n * m))


def select_rows(rows, index):
    return {name: select_rows(each, index) if isinstance(each, dict) else each[index] for name, each in rows.items()}


def drop_response(rows):
    return {name: values for name, values in rows.items() if name != "y"}


def compute_covariance(fit, rows):
    """Return Cov(y) (N, N) for a normal response, under the estimates of a fit without slopes."""
    variances, rhos = fit.variance_components_, fit.result_.predictor.point.auxiliary
    lags, is_same_group = np.abs(np.subtract.outer(rows["time"], rows["time"])), np.equal.outer(*[rows["groups"]] * 2)
    scales = np.sqrt(fit.tau2_ / rows.get("sample_weight", np.ones(len(lags))))
    within = variances["groups", "intercept"] + np.outer(scales, scales) * rhos.get("rho", 0.0) ** lags
    if "serial_effect_rho" in rhos:
        within += variances["groups", "serial"] * rhos["serial_effect_rho"] ** lags
    shared = variances["time", "serial"] * rhos["time_effect_rho"] ** lags if "time_effect_rho" in rhos else 0.0
    return is_same_group * within + shared
