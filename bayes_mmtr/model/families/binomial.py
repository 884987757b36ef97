"""Successes in trials, with a logit link."""

from collections.abc import Mapping
from math import pi
from typing import Any

import numpy as np
import numpyro.distributions as dist
from scipy import special, stats

from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.model.component import Parameters
from bayes_mmtr.model.families.base import Augmentation
from bayes_mmtr.model.families.counts import (
    MAX_LOGIT,
    CountFamily,
    compute_logistic_derivatives,
    compute_logistic_kernel,
)
from bayes_mmtr.montecarlo.stream import POLYA_GAMMA_ATTEMPTS, RandomStream, VariateCounts


class PolyaGamma(Augmentation):
    """A Pólya–Gamma weight for each binary row (Polson, Scott and Windle 2013)."""

    initial_weight = 0.25

    def count_variates(self, row_count: int) -> VariateCounts:
        return VariateCounts(2 * POLYA_GAMMA_ATTEMPTS * row_count, POLYA_GAMMA_ATTEMPTS * row_count)

    def draw_weights(self, eta: Array, stream: RandomStream) -> Array:
        return stream.draw_polya_gamma(eta)

    def compute_response(self, y: Array, weights: Array) -> Array:
        return (y - 0.5) / weights


class Binomial(CountFamily):
    name = "binomial"
    link = "logit"
    link_noise_sd = pi / 3**0.5
    uses_trials = True
    fraction_advice = "\nFor proportions, pass the number of successes as y, and trials for the number of attempts"

    def build_distribution(self, eta: Array, parameters: Parameters, trials: Array) -> dist.Distribution:
        return dist.BinomialLogits(eta, trials)

    def get_scipy_distribution(self, eta: Array, parameters: Parameters, trials: Array) -> tuple[Any, ...]:
        return stats.binom, trials, special.expit(np.clip(eta, -MAX_LOGIT, MAX_LOGIT))

    def find_invalid_responses(self, y: np.ndarray, trials: np.ndarray) -> dict[str, np.ndarray]:
        limit = "1, with no trials given" if (trials == 1).all() else "trials"
        return super().find_invalid_responses(y, trials) | {f"y counts more successes than {limit}": y > trials}

    def find_extreme_responses(self, y: np.ndarray, trials: np.ndarray) -> dict[str, np.ndarray]:
        return super().find_extreme_responses(y, trials) | {"only successes": y == trials}

    def compute_start(self, y: np.ndarray, parameters: Parameters, trials: np.ndarray) -> np.ndarray:
        return special.logit((y + 0.5) / (trials + 1))

    def compute_log_kernel(self, y: Array, eta: Array, parameters: Parameters, trials: Array) -> Array:
        return compute_logistic_kernel(y, eta, trials)

    def compute_derivatives(self, y: Array, eta: Array, parameters: Parameters, trials: Array) -> tuple[Array, ...]:
        return compute_logistic_derivatives(y, eta, trials)

    def compute_mean(self, eta: Array, parameters: Parameters, trials: Array) -> np.ndarray:
        return trials * special.expit(eta)

    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, parameters: Parameters, trials: Array
    ) -> np.ndarray:
        return rng.binomial(np.asarray(trials).astype(int), (1 + np.tanh(eta / 2)) / 2)

    def has_free_variance(self, trials: np.ndarray) -> bool:
        return bool(trials.max() > 1)

    def get_augmentation(self, trials: np.ndarray, weights: np.ndarray) -> Augmentation | None:
        return PolyaGamma() if (trials == 1).all() and (weights == 1).all() else None

    def describe(self, estimates: Mapping[str, Any]) -> str:
        return "A binomial response, with a logit link."
