"""The coverage of prediction intervals and contrasts, over many seeds."""

import numpy as np
import pytest

from bayes_mmtr import MMTR, simulate

pytestmark = pytest.mark.filterwarnings("ignore:The check of")


def test_intervals_cover_new_rows_of_known_and_new_groups(estimator):
    covered = []
    for seed in range(8):
        data = simulate(60, 26, shape=(3, 4), ranks=(1, 2), intercept_variance=1.0, random_state=seed)
        train = (data.groups < 30) & (np.arange(len(data.y)) % 26 < 6)
        fit = estimator().fit(data.X[train], data.y[train], data.groups[train])
        lower, upper = fit.predict_interval(data.X, data.groups, level=0.9).T
        is_covered = (lower < data.y) & (data.y < upper)
        covered.append([is_covered[~train & (data.groups < 30)].mean(), is_covered[data.groups >= 30].mean()])
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.9, atol=0.035)


@pytest.mark.filterwarnings("ignore:These terms are collinear")
def test_window_interval_covers_truth_for_baseline_corrected_curves():
    groups, window, covered_count = np.repeat(np.arange(20), 30), np.repeat([0.0, 1.0], 10), 0
    for rng in map(np.random.default_rng, range(10)):
        X = rng.normal(size=(600, 20)).cumsum(axis=1)
        X -= X[:, :5].mean(axis=1, keepdims=True)
        y = X @ (0.01 * window) * rng.normal(1, 1, 20)[groups] + rng.normal(size=600)
        contrast = MMTR().fit(X, y, groups).contrast(window)
        covered_count += contrast["lower"] < 0.1 < contrast["upper"]
    assert covered_count >= 8
