"""A fitted posterior's model as a NumPyro function, with deterministic sites in the user's units."""

from collections.abc import Callable

import numpy as np
import numpyro

from bayes_mmtr.inference.mcmc.initialization import build_bayesian_model
from bayes_mmtr.preprocessing.specification import ModelOptions
from bayes_mmtr.preprocessing.standardized import Weighting
from bayes_mmtr.preprocessing.training import Training, prepare_training
from bayes_mmtr.results.inference_data import summarize_sites
from bayes_mmtr.results.posterior import Posterior
from bayes_mmtr.results.result import Result
from bayes_mmtr.runtime import float64


def rebuild_training(result: Result) -> Training:
    """Return the training rows of `result`, prepared for exactly the model that it ended with."""
    return prepare_training(
        result.schema, result.get_rows(), result.max_rank, result.options, ModelOptions.from_model(result.model)
    )


@float64
def build_numpyro_model(result: Result, posterior: Posterior) -> Callable[[], None]:
    training = rebuild_training(result)
    problem, scaling = training.build_problem(), training.scaling
    model, size = build_bayesian_model(problem, posterior.settings), problem.coefficient_count
    data, row_order = problem.data.to_model_data(model, Weighting()), np.argsort(problem.data.get_order(model).rows)
    # [intercept, covariates, vec B] is an affine function of β.
    origin, jacobian = scaling.unscale_coefficients(np.zeros(size)), scaling.unscale_differences(np.eye(size))

    def run_model() -> None:
        with numpyro.handlers.trace() as trace:
            model(data, row_order)
        sites = {name: site["value"] for name, site in trace.items()}
        for name, value in summarize_sites(sites, origin + sites["beta"] @ jacobian, model, training).items():
            if name not in sites:
                numpyro.deterministic(name, value)

    return run_model
