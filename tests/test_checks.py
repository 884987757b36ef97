"""Tests that each check fails when its assumption is violated, and passes once the model is corrected."""

import numpy as np
import pytest
from scipy import stats

from bayes_mmtr import MMTR, group_means, simulate
from bayes_mmtr.results.residuals import draw_residuals
from benchmarks.answers import VIOLATIONS, draw

pytestmark = pytest.mark.filterwarnings("ignore:The check of")
BASELINE_SETTINGS = {"max_rank": 0, "family": "normal", "shared_matrix": False, "serial": False, "group_noise": False}


@pytest.mark.parametrize("kind", VIOLATIONS)
def test_check_fails_on_violation_and_passes_after_correction(kind):
    (check, misspecified_settings, corrected_settings), (data, corrected_arguments) = VIOLATIONS[kind], draw(kind, 0)
    with pytest.warns(UserWarning, match=f"check of {check} fails"):
        fit = MMTR(**BASELINE_SETTINGS | misspecified_settings).fit(data.X, data.y, data.groups)
    check_row = fit.checks().loc[check]
    assert not check_row["holds"] and " ".join(fit.summary().split()).count(check_row["advice"]) == 1
    assert (
        MMTR(**BASELINE_SETTINGS | corrected_settings)
        .fit(data.X, data.y, data.groups, **corrected_arguments)
        .checks()
        .loc[check, "holds"]
    )


@pytest.mark.parametrize("confounding", [0.0, 3.0])
def test_within_between_check_fails_only_for_confounded_binary_data(confounding):
    rng, groups, items = np.random.default_rng(0), np.arange(12_000) // 60, np.arange(12_000) % 7
    X = rng.standard_normal((len(groups), 2, 2))
    effects = rng.standard_normal(200) + confounding * X[:, 1, 1].reshape(200, 60).mean(axis=1)
    y = rng.binomial(1, stats.logistic.cdf(X[:, 0, 0] - X[:, 0, 1] + effects[groups] + (items - 3) / 4))
    fit = MMTR(0, 0, max_rank=0).fit(X, y, groups, clusters={"item": items})
    # The statistic should equal the Wald z-score of the entry's group means when they are added as a covariate.
    means = group_means(X, groups, ["0, 0", "1, 1"])
    augmented_table = MMTR(0, 0, max_rank=0).fit(X, y, groups, clusters={"item": items}, covariates=means).coef_table()
    wald = augmented_table.query("kind == 'covariate'").eval("estimate / sd").abs().max()
    check_row = fit.checks().loc["within and between"]
    assert check_row["holds"] != bool(confounding)
    assert not confounding or check_row["statistic"] == pytest.approx(wald, rel=0.15)


def test_checks_have_low_false_positive_rate():
    studies = (draw("clean", seed)[0] for seed in range(20))
    tables = [MMTR(**BASELINE_SETTINGS).fit(data.X, data.y, data.groups).checks() for data in studies]
    assert sum(not table["holds"].all() for table in tables) <= 3 and len(tables[0]) == 6


def test_advised_group_means_remove_spurious_effect_of_confounded_entry(estimator):
    data = draw("confounded", 0)[0]
    with pytest.warns(UserWarning, match=r"For X\[1, 1\], the slope between") as caught:
        fit = estimator(**BASELINE_SETTINGS).fit(data.X, data.y, data.groups)
    assert fit.coef_table().loc["1, 1", "matters"]
    assert any("group_means(X, groups, ['1, 1'])" in str(warning.message) for warning in caught)
    table = fit.fit(data.X, data.y, data.groups, covariates=group_means(data.X, data.groups, ["1, 1"])).coef_table()
    lower, upper = table.loc["group mean of 1, 1", ["lower", "upper"]]
    assert not table.loc["1, 1", "matters"] and 0 < lower < 1 < upper  # the intercepts approximate those means
    with pytest.raises(ValueError, match="entries has '9, 9'"):
        group_means(data.X, data.groups, "9, 9")


def test_time_based_checks_are_skipped_for_rows_sorted_by_y():
    data = draw("clean", 0)[0]
    order = np.argsort(data.y)
    checks = MMTR(**BASELINE_SETTINGS).fit(data.X[order], data.y[order], data.groups[order]).checks()
    assert not {"serial correlation", "shared shocks"} & set(checks.index)


@pytest.mark.parametrize(
    "simulation_settings",
    [{"family": "binomial"}, {"family": "negative-binomial"}, {"family": "student"}, {"serial_correlation": 0.8}],
    ids=str,
)
def test_residuals_are_standard_normal_under_correct_model(simulation_settings):
    data = simulate(30, 40, shape=(3, 4), ranks=0, coef_size=0.05, intercept_variance=0.5, **simulation_settings)
    settings = BASELINE_SETTINGS | {
        "family": simulation_settings.get("family", "normal"),
        "serial": data.time is not None,
    }
    result = MMTR(**settings).fit(data.X, data.y, data.groups).result_
    (scores,) = draw_residuals(result.predictor, result.get_rows(), 1).scores
    assert stats.kstest(scores, "norm").pvalue > 0.01 and abs(np.corrcoef(scores[1:], scores[:-1])[0, 1]) < 0.1
