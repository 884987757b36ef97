"""Check that a fit contains what a plot requires."""

from bayes_mmtr.results.posterior import Posterior
from bayes_mmtr.results.result import Result


class NotApplicable(ValueError):
    """This error is raised when a plot does not apply to the fit."""


def require_posterior(result: Result, plot_name: str) -> Posterior:
    if not isinstance(result.method, Posterior):
        raise NotApplicable(f"plots.{plot_name} needs a posterior, and this is a penalised estimate. Fit BayesianMMTR.")
    return result.method


def require_random_slopes(result: Result, plot_name: str) -> None:
    if not any(result.max_rank):
        raise NotApplicable(f"plots.{plot_name} needs a model with random slopes, and this one has max_rank=0.")


def require_training_data(result: Result, plot_name: str) -> None:
    if result.stored_rows is None:
        raise NotApplicable(
            f"plots.{plot_name} needs the training data, which the saved fit does not contain. "
            "Save with include_data=True."
        )
