"""What the built-in families of counts share. On the host they use SciPy, which needs no compilation."""

from typing import Any

import numpy as np

from bayes_mmtr.linalg.backend import Array, get_namespace
from bayes_mmtr.model.component import Parameters
from bayes_mmtr.model.families.base import Family

MAX_LOGIT = 35.0  # past it, a probability rounds to 1
MAX_LOG_MEAN = 40.0  # SciPy's distributions overflow past it


def compute_logistic_kernel(y: Array, logits: Array, trials: Array) -> Array:
    return y * logits - trials * get_namespace(logits).logaddexp(0, logits)


def compute_logistic_derivatives(y: Array, logits: Array, trials: Array) -> tuple[Array, ...]:
    xp = get_namespace(logits)
    success, failure = xp.exp(-xp.logaddexp(0, -logits)), xp.exp(-xp.logaddexp(0, logits))
    variance = trials * success * failure
    return trials * success - y, variance, variance * (failure - success)


class CountFamily(Family):
    """A family of non-negative integers, by default with a log link."""

    link = "log"
    is_discrete = True
    fraction_advice = ""

    def get_scipy_distribution(self, eta: Array, parameters: Parameters, trials: Array) -> tuple[Any, ...]:
        """Return the same distribution in `scipy.stats`, followed by its shape arguments."""
        raise NotImplementedError

    def _call_scipy(self, method: str, value: Array, eta: Array, parameters: Parameters, trials: Array) -> np.ndarray:
        distribution, *shapes = self.get_scipy_distribution(np.minimum(eta, MAX_LOG_MEAN), parameters, trials)
        return getattr(distribution, method)(value, *shapes)

    def find_invalid_responses(self, y: np.ndarray, trials: np.ndarray) -> dict[str, np.ndarray]:
        problem = f"y must count for the {self.name} family, but is"
        return {f"{problem} negative": y < 0, f"{problem} fractional{self.fraction_advice}": y % 1 != 0}

    def find_extreme_responses(self, y: np.ndarray, trials: np.ndarray) -> dict[str, np.ndarray]:
        return {"only zeros": y == 0}

    def compute_start(self, y: np.ndarray, parameters: Parameters, trials: np.ndarray) -> np.ndarray:
        return np.log(y + 0.5)

    def compute_log_density(self, y: Array, eta: Array, parameters: Parameters, trials: Array) -> np.ndarray:
        return self._call_scipy("logpmf", y, eta, parameters, trials)

    def compute_cdf(self, y: Array, eta: Array, parameters: Parameters, trials: Array) -> np.ndarray:
        return self._call_scipy("cdf", y, eta, parameters, trials)

    def compute_quantile(self, probability: Array, eta: Array, parameters: Parameters, trials: Array) -> np.ndarray:
        return self._call_scipy("ppf", probability, eta, parameters, trials)

    def compute_mean(self, eta: Array, parameters: Parameters, trials: Array) -> np.ndarray:
        return np.exp(np.minimum(eta, MAX_LOG_MEAN))
