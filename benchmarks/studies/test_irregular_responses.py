"""Bias, finite predictions and notices for irregular responses, over many seeds."""

import numpy as np
import pytest
from irregular import RESPONSES, assert_finite_predictions, is_input_error, simulate_irregular_study
from test_irregular_responses import join_notices

from bayes_mmtr import MMTR, BayesianMMTR
from benchmarks import cases
from benchmarks.dependence_cases import SKEWED_KINDS, simulate_study

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("kind", SKEWED_KINDS)
def test_mean_effect_is_unbiased_under_skewed_heteroscedastic_noise(kind):
    studies = [simulate_study(kind, seed) for seed in range(6)]
    fits = [MMTR().fit(study.X, study.y, study.groups) for study in studies]
    # The standard error of this mean is 0.03, and a Student t fit has a bias of 0.16.
    assert np.mean([fit.contrast({0: 0, 1: 0})["estimate"] for fit in fits]) == pytest.approx(
        studies[0].B[0, 0], abs=0.09
    )
    assert all("skewed, and its scale depends on X[0, 0]" in join_notices(fit) for fit in fits)
    assert sum(fit.result_.has_slopes for fit in fits) <= 1


def test_posterior_mean_effect_is_unbiased_under_skewed_heteroscedastic_noise():
    """Use the same seeds and tolerance as the test of `MMTR`, because one interval in ten excludes the true value."""
    studies = [simulate_study("tail effect", seed) for seed in range(6)]
    fits = [BayesianMMTR(chains=2, draws=300).fit(study.X, study.y, study.groups) for study in studies]
    assert {fit.family_ for fit in fits} == {"normal"}
    assert np.mean([fit.coef_[0, 0] for fit in fits]) == pytest.approx(0.35, abs=0.09)


@pytest.mark.parametrize(
    ("response", "seeds", "is_bayesian"),
    [
        *((response, range(5), False) for response in RESPONSES),
        ("rating", range(1), True),
    ],
)
def test_irregular_studies_give_finite_predictions_or_an_input_error(response, seeds, is_bayesian):
    for seed in seeds:
        X, y, groups = simulate_irregular_study(response, seed, [(6, 4)] if is_bayesian else [(2, 12), (6, 4)])
        try:
            fit = (BayesianMMTR(chains=2, warmup=50, draws=50) if is_bayesian else MMTR()).fit(X, y, groups)
        except ValueError as error:
            assert is_input_error(error) and np.ptp(y * 1.0) == 0
        else:
            assert_finite_predictions(fit, X, y, groups)


def test_clean_data_produce_no_irregular_response_notices():
    for study in (cases.study("clean", seed) for seed in range(10)):
        assert all(notice.startswith("The check of") for notice in MMTR().fit(study.X, study.y, study.groups).notices_)
