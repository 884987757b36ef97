"""Random small studies with irregular responses and designs, for property tests."""

import traceback
from pathlib import Path

import numpy as np

RESPONSES = {
    "floor": lambda latent, groups, rng: np.maximum(latent - rng.uniform(-1, 1.5), 0),
    "rating": lambda latent, groups, rng: np.clip(np.round(latent + rng.uniform(3, 6)), 1, 5),
    "stage": lambda latent, groups, rng: np.round(0.2 * latent + 2 * rng.normal(size=groups.max() + 1)[groups]),
    "binary": lambda latent, groups, rng: latent > rng.uniform(0, 2.5),
    "counts": lambda latent, groups, rng: rng.poisson(np.exp(np.clip(latent, -5, 5) + rng.uniform(-3, 6))),
    "skewed": lambda latent, groups, rng: np.exp(rng.uniform(0.5, 2) * latent),
    "constant within groups": lambda latent, groups, rng: latent[np.searchsorted(groups, groups)],
    "binary by group": lambda latent, groups, rng: groups % 2,
    "counts by group": lambda latent, groups, rng: rng.poisson(20, groups.max() + 1)[groups],
    "one constant group": lambda latent, groups, rng: latent * (groups > 0),
}
DESIGNS = {
    "full rank": lambda X, groups: X,
    "baseline corrected": lambda X, groups: X - X[..., :2].mean(axis=2, keepdims=True),
    "average reference": lambda X, groups: X - X.mean(axis=1, keepdims=True),
    "rank one": lambda X, groups: X[:, :1, :1] * np.arange(1, 7).reshape(2, 3),
    "constant within groups": lambda X, groups: X[groups],
    "binary": lambda X, groups: 1.0 * (X > 0.5),
}


def simulate_irregular_study(response, seed, panel_shapes=((2, 12), (3, 8), (6, 4), (12, 2), (12, 8))):
    """Return X, y and groups, with the design and the (group count, group size) drawn from `seed`."""
    rng = np.random.default_rng([seed, list(RESPONSES).index(response)])
    group_count, group_size = panel_shapes[rng.integers(len(panel_shapes))]
    groups = np.repeat(np.arange(group_count), group_size)
    X = DESIGNS[rng.choice(list(DESIGNS))](rng.normal(size=(len(groups), 2, 3)), groups)
    latent = rng.choice([0, 0.5, 2]) * X[:, 0, 0] + rng.normal(size=group_count)[groups] + rng.normal(size=len(groups))
    return X, RESPONSES[response](latent, groups, rng), groups


def is_input_error(error):
    """Return whether `error` is a ValueError from a `raise` statement in the package's input checks."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        type(error) is ValueError
        and Path(frame.filename).parent.name == "preprocessing"
        and frame.line.startswith("raise")
    )


def assert_finite_predictions(fit, X, y, groups):
    for labels in (groups, None):
        assert np.isfinite(fit.predict(X, labels)).all()
        assert np.isfinite(fit.log_predictive(X, y, labels)).all()
        for kind in ("observation", "mean"):
            lower, upper = fit.predict_interval(X, labels, of=kind).T
            assert np.isfinite([lower, upper]).all() and (lower <= upper).all()
    assert 0 <= fit.region_table()["p_value"].iloc[0] <= 1 and "nan" not in fit.summary().split()
