"""The selected ranks and the estimated variances of `MMTR`, over many seeds."""

import warnings

import numpy as np
import pytest

from bayes_mmtr import MMTR, simulate


def test_many_rows_of_a_wide_matrix_show_no_false_slopes():
    datasets = (simulate(288, 6, case=2, design="equicorrelated", random_state=seed) for seed in range(8))
    assert sum(any(MMTR().fit(data.X, data.y, data.groups).ranks_) for data in datasets) <= 1


def test_slope_variance_is_bounded_when_slopes_could_interpolate():
    datasets = (simulate(64, 2, case=2, random_state=seed) for seed in range(15))
    assert max(MMTR().fit(data.X, data.y, data.groups).slope_variance_ for data in datasets) < 25  # the truth is near 7


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_max_ranks_keep_positive_residual_variance(seed):
    rng = np.random.default_rng(seed)
    shape = [(2, 45), (6, 6), (1, 30), (3, 3, 3), (12,), (9, 14)][seed % 6]
    data = simulate(
        m=rng.integers(1, rng.choice([4, 7, 20]), rng.integers(15, 70), endpoint=True),
        shape=shape,
        ranks=int(rng.integers(2)),
        tau2=1.0,
        coef_size=rng.choice([0.01, 0.3]),
        density=0.1,
        intercept_variance=rng.choice([0.0, 5.0]),
        correlation=rng.choice([0.0, 0.95]),
        random_state=rng,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fit = MMTR(max_rank=[None, 1, 2, 7][rng.integers(4)]).fit(data.X, data.y, data.groups)
    assert fit.tau2_ > 0.15 and np.isfinite(fit.predict_interval(data.X, data.groups)).all()


def test_tau_does_not_collapse_with_two_rows_per_group():
    datasets = (simulate(27, 2, random_state=seed) for seed in range(15))
    assert 0.5 / 3 < np.median([MMTR().fit(data.X, data.y, data.groups).tau2_ for data in datasets]) < 0.5 * 3


@pytest.mark.filterwarnings("ignore:The check of")
def test_crossed_factor_with_ar1_seldom_selects_slopes():
    design = {"shape": (3, 4), "ranks": 0, "clusters": {"item": (12, 2.0)}, "serial_correlation": 0.6, "tau2": 1.0}
    studies = [simulate(30, 8, **design, random_state=seed) for seed in range(20)]
    fits = [MMTR().fit(d.X, d.y, d.groups, clusters=d.clusters, time=d.time) for d in studies]
    assert np.mean([any(fit.ranks_) for fit in fits]) <= 0.15
