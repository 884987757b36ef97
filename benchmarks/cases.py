"""Small simulated studies, each breaking one assumption the way real data do.

`study("outliers", seed)` has no random slopes unless `slopes=True`.
"""

from types import SimpleNamespace

import numpy as np

NOISE = ("outliers", "outlying entry", "heavy tails", "skewed", "noisy groups", "binary", "counts")
DEPENDENCE = ("shared matrices", "serial")
DESIGN = ("between subjects", "few groups", "two rows", "correlated entries", "one entry's unit", "confounded")
KINDS = ("clean", *NOISE, *DEPENDENCE, *DESIGN)
SIZES = {"between subjects": (15, 16), "few groups": (4, 60), "two rows": (20, 2), "shared matrices": (12, 20)}


def _filter_ar1(values, n, m):
    values = values.reshape(n, m, -1).copy()
    for j in range(1, m):
        values[:, j] = 0.8 * values[:, j - 1] + 0.6 * values[:, j]
    return values.reshape(n * m, -1)


def study(kind, seed, slopes=False, size=None):
    """Return 3×4 matrices. The noise and the random intercept have variance 1 before `kind` changes them."""
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}")
    rng, (n, m) = np.random.default_rng(seed), size or SIZES.get(kind, (30, 8))
    groups, visit = np.divmod(np.arange(n * m), m)
    X, noise, intercepts = rng.normal(size=(n * m, 3, 4)), rng.normal(size=n * m), rng.normal(size=n)[groups]
    B = np.zeros((3, 4))
    B[0, 0], B[1, 2], B[2, 3] = 1, -0.7, 0.4

    if kind == "outliers":
        noise[rng.choice(n * m, 3, replace=False)] += 15
    elif kind == "heavy tails":
        noise = rng.standard_t(3, n * m)
    elif kind == "skewed":
        noise = np.exp(noise) - np.exp(0.5)
    elif kind == "noisy groups":
        noise[groups < 5] *= 10**0.5
    elif kind == "shared matrices":  # every subject sees the same 20 stimuli, which differ in ways that X misses
        X, noise, B = X[visit], noise + rng.normal(size=m)[visit], 0 * B
    elif kind == "serial":
        X, noise = _filter_ar1(X, n, m).reshape(X.shape), _filter_ar1(noise, n, m)[:, 0]
    elif kind == "between subjects":
        X, B = X[groups], 0 * B
    elif kind == "correlated entries":
        X = 0.99**0.5 * rng.normal(size=(n * m, 1, 1)) + 0.1 * X
    elif kind == "confounded":  # an entry with no effect, whose group means follow the intercepts
        X[:, 1, 1] = 0.5 * X[:, 1, 1] + intercepts

    mean = (X * B).sum(axis=(1, 2)) + intercepts
    mean += slopes * 0.7 * rng.normal(size=n)[groups] * (X[:, 0, 0] + X[:, 0, 1])  # ranks (1, 1)
    y = mean + noise
    if kind == "binary":
        y = rng.binomial(1, 1 / (1 + np.exp(-mean)))
    elif kind == "counts":
        y, B = rng.poisson(np.exp(0.5 + mean / 2)), B / 2
    elif kind == "outlying entry":  # a recording error: y saw the true value
        X[rng.integers(n * m), 0, 0] = -999
    elif kind == "one entry's unit":
        X[:, 2, 2] *= 1e6
    return SimpleNamespace(X=X, y=y, groups=groups, B=B, arm=groups % 2)  # `arm` is a treatment with no effect


def shuffle_weather(flights, seed):
    """Return X, y, groups and dates of `datasets.flights()`, with the weather permuted among days. B is then 0."""
    day, airport = (np.unique(labels, return_inverse=True)[1] for labels in (flights.date, flights.origin))
    row = np.full((day.max() + 1, airport.max() + 1), -1)
    row[day, airport] = np.arange(len(day))
    complete_days = np.flatnonzero((row >= 0).all(axis=1))
    source_day, is_kept = np.arange(len(row)), np.isin(day, complete_days)
    source_day[complete_days] = np.random.default_rng(seed).permutation(complete_days)
    X = np.asarray(flights.X)[row[source_day[day], airport]]
    return X[is_kept], flights.y[is_kept], flights.groups[is_kept], flights.date[is_kept]
