"""Tests of the statistics that do not trust the model: cluster-robust variances, and the split-half test of slopes."""

import numpy as np
import pytest
from marks import NO_OPTIONAL_TERMS
from scipy import stats

from bayes_mmtr import MMTR, load
from benchmarks.dependence_cases import simulate_study

WITHOUT_SLOPES = NO_OPTIONAL_TERMS | {"max_rank": 0}


def fit_study(kind, seed, slope_sd=0.0, **settings):
    study = simulate_study(kind, seed, slope_sd)
    return MMTR(**settings).fit(study.X, study.y, study.groups, **study.fit_arguments)


def test_the_covariance_by_groups_is_the_dense_sandwich():
    study = simulate_study("nonseparable", 0)
    fit = MMTR(**WITHOUT_SLOPES).fit(study.X, study.y, study.groups)
    design = np.column_stack([np.ones(480), study.X.reshape(480, -1)])
    V = fit.tau2_ * np.eye(480) + fit.intercept_variance_ * np.equal.outer(study.groups, study.groups)
    weighted = np.linalg.solve(V, design)
    influence = weighted @ np.linalg.inv(design.T @ weighted)
    sums = (influence * (study.y - design @ (influence.T @ study.y))[:, None]).reshape(30, 16, -1).sum(axis=1)
    expected = np.sqrt((sums**2).sum(axis=0) * 30 / 29 * 480 / (480 - 13))
    (by_groups,) = fit.result_.robust.clusters
    np.testing.assert_allclose(np.linalg.norm(by_groups.root, axis=0), expected, rtol=0.02)
    row = fit.coef_table().loc["0, 0"]  # an entry with slopes that the model lacks
    assert (row["upper"] - row["lower"]) / 2 == pytest.approx(stats.t.ppf(0.975, 29) * expected[1], rel=0.03)


@pytest.mark.parametrize("kind", ["nonseparable", "item slopes", "site slopes"])
def test_slopes_that_the_model_lacks_seldom_make_x_matter(kind):
    fits = [fit_study(kind, seed, **WITHOUT_SLOPES).result_ for seed in range(20)]
    assert sum(fit.tests.model_p_value < 0.05 for fit in fits) >= 7
    assert sum(fit.x_matters(0.95) for fit in fits) <= 3


def test_the_summary_of_a_saved_fit_says_that_the_model_was_overruled(tmp_path):
    fits = (fit_study("item slopes", seed, **WITHOUT_SLOPES) for seed in range(20))
    fit = next(fit for fit in fits if fit.result_.tests.model_p_value < 0.05 < fit.region_table()["p_value"].item())
    fit.save(tmp_path / "fit.nc")
    assert "the cluster-robust test does not" in " ".join((loaded := load(tmp_path / "fit.nc")).summary().split())
    assert loaded.contrast({0: 0}).equals(fit.contrast({0: 0})) and not loaded.coef_table()["matters"][1:].any()


def test_a_fit_with_no_penalties_keeps_the_intervals_of_lme4():
    study = simulate_study("nonseparable", 0)
    assert MMTR(0, 0, max_rank=0).fit(study.X, study.y, study.groups).result_.robust is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Random slopes would fit")
def test_slopes_are_kept_only_if_they_replicate_between_halves():
    settings = NO_OPTIONAL_TERMS | {"diffuse_slopes": "auto"}
    spurious = [fit_study("sessions", seed, **settings) for seed in range(8)]
    assert sum("split-half test contradicts" in " ".join(fit.notices_) for fit in spurious) >= 6
    assert sum(fit_study("sessions", seed, 0.7, **settings).result_.has_slopes for seed in range(8)) >= 6


def test_the_summary_says_that_curvature_could_explain_slopes():
    with pytest.warns(UserWarning, match="check of curvature fails"):
        fit = fit_study("nonlinear", 0)
    assert fit.result_.has_slopes and "curvature could explain these slopes" in " ".join(fit.summary().split())
