"""The examples in models/ fit, predict, summarise and save through both estimators."""

from functools import partial

import numpy as np
import numpyro.distributions as dist
import pytest
from dense import compute_relative_error
from scipy import stats

from bayes_mmtr import MMTR, BayesianMMTR, load
from bayes_mmtr.model import CoefficientPrior, RandomTerm
from models import beta_family, correlated_slopes, row_column_sparse, smooth

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not converged")
ESTIMATORS = ["map", pytest.param("posterior", marks=pytest.mark.slow)]


def fit_example(kind, arguments, prior=None, **settings):
    if kind == "map":
        return MMTR(penalty=prior or "auto", max_rank=0, **settings).fit(**arguments)
    return BayesianMMTR(prior or "laplace", 2, 150, 300, max_rank=0, **settings).fit(**arguments)


def assert_predicts_and_reloads(fit, arguments, component, path):
    rows = {name: value for name, value in arguments.items() if name != "y"}
    lower, upper = (bounds := fit.predict_interval(**rows, level=0.8)).T
    assert 0.75 < np.mean((lower < arguments["y"]) & (arguments["y"] < upper)) < 0.92  # these are the training rows
    assert component.name in fit.summary()
    fit.save(path)
    with pytest.raises(ValueError, match=f"{component.name}.*components="):
        load(path)
    loaded = load(path, components=[component])
    np.testing.assert_array_equal(loaded.predict_interval(**rows, level=0.8), bounds)
    assert loaded.summary() == fit.summary()


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.slow
def test_beta_family(kind, tmp_path):
    (arguments, B), family = beta_family.simulate_data(), beta_family.Beta()
    fit = fit_example(kind, arguments, family=family)
    assert compute_relative_error(fit.coef_, B) < 0.2 and fit.checks()["holds"].all()
    precision = fit.family_parameters_["precision"]
    assert precision == pytest.approx(20, rel=0.25)
    mean = fit.predict(arguments["X"], arguments["groups"])
    plug_in = stats.beta.logpdf(arguments["y"], precision * mean, precision * (1 - mean))
    assert fit.log_predictive(**arguments).mean() == pytest.approx(plug_in.mean(), abs=0.05)
    assert_predicts_and_reloads(fit, arguments, family, tmp_path / "fit.nc")


def test_response_outside_a_custom_family_is_refused():
    arguments, _ = beta_family.simulate_data()
    with pytest.raises(ValueError, match="outside the support of the beta family"):
        MMTR(family=beta_family.Beta()).fit(**arguments | {"y": np.append(1.0, arguments["y"][1:])})


@pytest.mark.parametrize(
    ("kind", "module", "prior"),
    [
        ("map", row_column_sparse, row_column_sparse.RowColumnSparse()),
        ("map", smooth, smooth.SmoothRows()),
        pytest.param("posterior", row_column_sparse, row_column_sparse.RowColumnSparse(), marks=pytest.mark.slow),
    ],
)
def test_structured_prior_beats_least_squares(kind, module, prior, tmp_path):
    arguments, B = module.simulate_data()
    fit, unpenalized = fit_example(kind, arguments, prior), MMTR(0, 0, max_rank=0).fit(**arguments)
    assert compute_relative_error(fit.coef_, B) < 0.7 * compute_relative_error(unpenalized.coef_, B)
    assert_predicts_and_reloads(fit, arguments, prior, tmp_path / "fit.nc")


def test_structured_prior_finds_nothing_in_noise():
    arguments, B = row_column_sparse.simulate_data()
    arguments["y"] -= np.tensordot(arguments["X"], B)
    fit = fit_example("map", arguments, row_column_sparse.RowColumnSparse())
    assert not fit.coef_table().query("kind == 'entry'")["matters"].any()


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_correlated_slopes(kind, tmp_path):
    arguments, _ = correlated_slopes.simulate_data()
    term = correlated_slopes.CorrelatedSlopes("growth", ("intercept", "day"))
    fit = fit_example(kind, arguments, terms=[term], random_intercept=False)
    truth = correlated_slopes.TRUE_COVARIANCE
    standard_errors = np.sqrt((np.outer(truth.diagonal(), truth.diagonal()) + truth**2) / len(fit.groups_))
    assert (np.abs(fit.term_covariances_["growth"].to_numpy() - truth) < 3.5 * standard_errors).all()
    assert list(fit.term_effects_["growth"]) == ["intercept", "day"]
    assert_predicts_and_reloads(fit, arguments, term, tmp_path / "fit.nc")


def test_plain_random_term_loads_without_components(tmp_path):
    arguments, _ = correlated_slopes.simulate_data()
    fit = fit_example("map", arguments, terms=[RandomTerm("day_slope", ("day",))])
    fit.save(tmp_path / "fit.nc")
    assert load(tmp_path / "fit.nc").term_effects_["day_slope"].equals(fit.term_effects_["day_slope"])


class IgnoredPrior(CoefficientPrior):
    def sample_entries(self, scale):
        return 0 * super().sample_entries(scale)


class FamilyWithPriors(beta_family.Beta):
    def __init__(self, **priors):
        self.priors = priors

    def get_priors(self):
        return super().get_priors() | self.priors


@pytest.mark.parametrize(
    ("create_estimator", "message"),
    [
        (partial(BayesianMMTR, IgnoredPrior()), "overrides sample_entries but not update_state"),
        (partial(MMTR, family=FamilyWithPriors(tau=dist.Normal())), "'tau', a name that the model uses"),
        (partial(MMTR, family=FamilyWithPriors(mix=dist.Dirichlet(np.ones(2)))), "'mix' must be continuous"),
        (partial(MMTR, family=FamilyWithPriors(cuts=dist.Normal(np.ones(2)))), "must be scalars"),
        (partial(MMTR, terms=["day"]), "terms must be a list of RandomTerm"),
        (partial(MMTR, terms=[RandomTerm("slope", ("age",))]), r"columns must be .* not \['age'\]"),
        (partial(MMTR, terms=[RandomTerm("slope", ("day",), "site")]), "not a key of clusters"),
        (partial(MMTR, terms=[RandomTerm("intercept", ("day",))]), "a name of its own"),
    ],
)
def test_invalid_components_are_refused(create_estimator, message):
    arguments, _ = correlated_slopes.simulate_data()
    with pytest.raises(ValueError, match=message):
        create_estimator().fit(**arguments | {"y": np.linspace(0.1, 0.9, len(arguments["y"]))})
