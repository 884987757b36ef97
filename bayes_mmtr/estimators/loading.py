"""Opening a saved fit as the estimator that made it."""

import os
from collections.abc import Sequence
from typing import Any

from bayes_mmtr.estimators.bayesian import BayesianMMTR
from bayes_mmtr.estimators.penalized import MMTR
from bayes_mmtr.model.component import Component
from bayes_mmtr.results import storage
from bayes_mmtr.results.result import Result

ESTIMATORS = {kind.saved_name: kind for kind in (MMTR, BayesianMMTR)}


def load(path: str | os.PathLike[str], components: Sequence[Component] = ()) -> Any:
    """Read a fit written by `save`. The file holds only numbers and text, so loading never runs code.

    `components` are the fit's family, terms and prior that are not built in. They are matched by name.
    """

    def rebuild(name: str, settings: dict[str, Any], result: Result) -> Any:
        estimator = ESTIMATORS[name](**settings)
        estimator._fitted_params = estimator.get_params()
        return estimator._set_result(result)

    return storage.read_fit(path, rebuild, components)
