"""Null designs that played no part in developing the estimators. Each has 480 rows of 3×4 matrices, and B = 0."""

from types import SimpleNamespace

import numpy as np

FURTHER_KINDS = ("irregular seasons", "counts with item slopes", "subject curves")
GROUP_COUNT, GROUP_SIZE = 30, 16


def simulate_further_study(kind: str, seed: int) -> SimpleNamespace:
    rng, (groups, visit) = np.random.default_rng(seed), np.divmod(np.arange(GROUP_COUNT * GROUP_SIZE), GROUP_SIZE)
    X, noise = rng.normal(size=(len(groups), 3, 4)), rng.normal(size=len(groups))
    intercepts, arguments = rng.normal(size=GROUP_COUNT)[groups], {}
    match kind:
        case "irregular seasons":  # each group has its own dates over two years, and X's first row and y have seasons
            day = np.concatenate([np.sort(rng.choice(730, GROUP_SIZE, replace=False)) for _ in range(GROUP_COUNT)])
            X[:, 0] += np.sin(2 * np.pi * day[:, None] / 365 + rng.uniform(-1, 1, 4))
            y, arguments = intercepts + 0.8 * np.sin(2 * np.pi * day / 365) + noise, {"time": day}
        case "counts with item slopes":  # 16 items in random order, each with zero-mean slopes on X's last column
            item = rng.permuted(visit.reshape(GROUP_COUNT, GROUP_SIZE), axis=1).ravel()
            slopes = 0.2 * rng.normal(size=GROUP_SIZE)[item] * X[:, :, -1].sum(axis=1)
            y, arguments = rng.poisson(np.exp(1.5 + 0.4 * intercepts + slopes)), {"clusters": {"item": item}}
        case "subject curves":  # y and each entry of X follow independent smooth curves in each group; no time is given
            basis = np.cos(np.pi * np.outer((visit + 0.5) / GROUP_SIZE, [1, 2, 3]))
            X = 0.6 * X + 0.7 * np.einsum("nk,nkij->nij", basis, rng.normal(size=(GROUP_COUNT, 3, 3, 4))[groups])
            y = intercepts + 0.8 * np.vecdot(basis, rng.normal(size=(GROUP_COUNT, 3))[groups]) + noise
        case _:
            raise ValueError(f"kind must be one of {FURTHER_KINDS}, not {kind!r}.")
    return SimpleNamespace(X=X, y=y, groups=groups, fit_arguments=arguments)
