"""Simple predictors to compare with on real data. Each is tuned on the training rows alone.

Each takes the standardised entries (N, P), y (N,), group numbers (N,) and the mask of training rows, and predicts
every row.
"""

from collections.abc import Callable

import numpy as np
from sklearn.linear_model import LassoCV, RidgeCV
from sklearn.model_selection import KFold

RIDGES = np.geomspace(1e-2, 1e6, 33)
INTERCEPT_SIZES = np.geomspace(1, 300, 6)  # a random intercept's prior SD over an entry's


def predict_ridge(X: np.ndarray, y: np.ndarray, groups: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Return ridge predictions, tuned by leave-one-out error."""
    return RidgeCV(RIDGES).fit(X[train], y[train]).predict(X)


def predict_lasso(X: np.ndarray, y: np.ndarray, groups: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Return lasso predictions, tuned by five-fold cross-validation."""
    folds = KFold(5, shuffle=True, random_state=0)
    return LassoCV(alphas=25, cv=folds, tol=1e-3).fit(X[train], y[train]).predict(X)


def predict_ridge_with_intercepts(X: np.ndarray, y: np.ndarray, groups: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Ridge fitted jointly with a random intercept, with both penalties by leave-one-out error."""
    designs = [np.hstack([X, size * np.eye(groups.max() + 1)[groups]]) for size in INTERCEPT_SIZES]
    fits = [RidgeCV(RIDGES).fit(design[train], y[train]) for design in designs]
    best = int(np.argmax([fit.best_score_ for fit in fits]))
    return fits[best].predict(designs[best])


def predict_ridge_per_group(X: np.ndarray, y: np.ndarray, groups: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Ridge, then a ridge on each group's residuals. The groups share two penalties, by leave-one-out error."""
    population = predict_ridge(X, y, groups, train)
    sizes = np.append(0, INTERCEPT_SIZES)
    loo_errors, predicted = np.zeros((len(sizes), len(RIDGES))), np.zeros((len(sizes), len(RIDGES), len(y)))
    for group in np.unique(groups[train]):
        rows, is_training = np.flatnonzero(groups == group), train[groups == group]
        products = X[rows] @ X[rows[is_training]].T
        for k, size in enumerate(sizes):
            kernel = products + size**2
            values, vectors = np.linalg.eigh(kernel[is_training])
            inverses = 1 / (np.maximum(values, 0) + RIDGES[:, None])
            duals = (inverses * ((y - population)[rows[is_training]] @ vectors)) @ vectors.T
            loo_errors[k] += ((duals / (inverses @ (vectors**2).T)) ** 2).sum(axis=1)
            predicted[k][:, rows] = duals @ kernel.T
    return population + predicted[np.unravel_index(loo_errors.argmin(), loo_errors.shape)]


BASELINES: dict[str, Callable[..., np.ndarray]] = {
    "ridge": predict_ridge,
    "lasso": predict_lasso,
    "ridge-intercepts": predict_ridge_with_intercepts,
    "ridge-per-group": predict_ridge_per_group,
}
