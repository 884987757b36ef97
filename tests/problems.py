"""Access to the internal representation of a data set, for tests of the solvers."""

from bayes_mmtr.inference.map.estimate import Estimate, initialize_parameters
from bayes_mmtr.inference.map.working_model import WorkingLinearModel
from bayes_mmtr.runtime import float64


@float64
def build_training(estimator, **arguments):
    """Return the `Training` that `estimator.fit(**arguments)` would fit."""
    return estimator._read_training(arguments)


def whiten_problem(problem, parameters):
    """Return the `WhitenedRegression` of `problem` under `parameters`. Missing ones get their starting values."""
    estimate = Estimate.from_problem(problem)._replace(parameters=initialize_parameters(problem.model, parameters))
    return WorkingLinearModel.from_estimate(problem, estimate).whiten(estimate.parameters)
