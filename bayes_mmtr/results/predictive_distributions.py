"""The predictive distribution of some rows: its mean, its intervals and its density, in the user's units."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from scipy.special import logsumexp, ndtri, stdtrit

from bayes_mmtr.model.component import Parameters
from bayes_mmtr.model.families.base import Family, bisect

NODE_COUNT, DENSITY_NODE_COUNT = 81, 601  # of the quadrature over η: for sums of probabilities, and for a sharp density
MAX_KURTOSIS = 3.0  # of η, in excess; past this the nodes' expansion fails
NORMAL_RANGE, MAX_PEAK_DISTANCE = 7.0, 30.0  # in SDs of η: what a quadrature covers, and how far it follows a peak
# The largest SD of an estimate of η, on a log or logit scale, that is taken as symmetric. A larger one comes from a
# likelihood that is flat on one side only, as for a category with only zeros.
MAX_LINK_ERROR = 3.0
MAX_COUNT = 1e15  # of an interval's bound


class Mixture(NamedTuple):
    """One normal distribution of η for each of D draws and N rows."""

    center: np.ndarray  # (N,) the estimate of η
    errors: np.ndarray  # (D, N) each draw's mean about it
    unobserved: np.ndarray  # (D, N) the variance of the effects that the fit has not seen
    noise: np.ndarray  # (D, N) the noise's squared scale; 0 for a family without one

    def compute_moments(self, noise: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the variance (N,) about the centre, and the excess kurtosis."""
        squares, variances = self.errors**2, self.unobserved + noise * self.noise
        second = (squares + variances).mean(axis=0)
        fourth = (squares * (squares + 6 * variances) + 3 * variances**2).mean(axis=0)
        return second, fourth / np.maximum(second**2, 1e-300) - 3

    def compute_half_width(self, level: float, noise: bool) -> np.ndarray:
        """Return the half-width of the Student t interval with the mixture's variance and kurtosis."""
        variance, kurtosis = self.compute_moments(noise)
        freedom = 4 + 6 / np.maximum(kurtosis, 1e-6)
        return stdtrit(freedom, (1 + level) / 2) * np.sqrt(variance * (freedom - 2) / freedom)

    def _fit_cubic(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a and b (N,), for which az + bz³ has those moments at a normal z (Cornish and Fisher 1938)."""
        variance, kurtosis = self.compute_moments()
        cubic = np.clip(kurtosis, 0, MAX_KURTOSIS) / 48
        scale = np.sqrt(variance / (1 + 6 * cubic**2))
        return scale * (1 - 3 * cubic), scale * cubic

    def build_nodes(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return values of η (count, N) with those two moments, and their weights (count,)."""
        (linear, cubic), z = self._fit_cubic(), np.linspace(-5.5, 5.5, count)[:, None]
        weights = np.exp(-(z[:, 0] ** 2) / 2) / np.exp(-(z**2) / 2).sum()
        deviations = linear * z + cubic * z**3
        return self.center + deviations * np.sqrt(
            self.compute_moments()[0] / np.maximum(weights @ deviations**2, 1e-300)
        ), weights

    def integrate_density(
        self, log_density: Callable[[np.ndarray], np.ndarray], peak: np.ndarray, width: np.ndarray
    ) -> np.ndarray:
        """Return log E exp(`log_density`(η)) (N,), for a density of y that has a `peak` of this `width` in η.

        The peak can be far narrower than η's distribution, so the nodes are spaced by a sinh about it.
        """
        linear, cubic = self._fit_cubic()
        limit = np.full(len(peak), MAX_PEAK_DISTANCE)
        z_peak = bisect(lambda z: self.center + linear * z + cubic * z**3 < peak, -limit, limit, 50)
        precision = ((linear + 3 * cubic * z_peak**2) / width) ** 2  # of the peak, in z
        z_mode, z_width = z_peak * precision / (1 + precision), (1 + precision) ** -0.5
        ends = np.minimum(z_mode, 0) - NORMAL_RANGE, np.maximum(z_mode, 0) + NORMAL_RANGE
        first, last = np.arcsinh((ends - z_mode) / z_width)
        steps, step = np.linspace(first, last, DENSITY_NODE_COUNT, retstep=True)
        z = z_mode + z_width * np.sinh(steps)
        log_weights = stats.norm.logpdf(z) + np.log(step * z_width * np.cosh(steps))
        return logsumexp(log_density(self.center + linear * z + cubic * z**3) + log_weights, axis=0)

    def limit_errors(self, sd: np.ndarray | float) -> Mixture:
        """Return this mixture with each row's `errors` scaled down to a root mean square of at most `sd`."""
        return self._replace(errors=self.errors / np.maximum(np.sqrt(np.mean(self.errors**2, axis=0)) / sd, 1))

    def contract_wald_errors(self) -> Mixture:
        """Return this mixture with the errors of a normal approximation cut to the profile likelihood's scale.

        A Wald variance v means that 1 / v events are expected. The deviance rises by 4 once 2 more are, at a distance
        of log(1 + 2v), which is the limit for two SDs.
        """
        return self.limit_errors(np.maximum(MAX_LINK_ERROR, np.log1p(2 * np.mean(self.errors**2, axis=0)) / 2))


class NormalPredictive(NamedTuple):
    """Each method gives (N,) values, or (2, N) bounds."""

    mixture: Mixture

    def compute_mean(self) -> np.ndarray:
        return self.mixture.center

    def compute_mean_bounds(self, level: float) -> np.ndarray:
        return self.mixture.center + np.outer([-1, 1], self.mixture.compute_half_width(level, noise=False))

    def compute_bounds(self, level: float) -> np.ndarray:
        return self.mixture.center + np.outer([-1, 1], self.mixture.compute_half_width(level, noise=True))

    def compute_log_density(self, y: np.ndarray) -> np.ndarray:
        center, errors, unobserved, noise = self.mixture
        return logsumexp(stats.norm.logpdf(y, center + errors, np.sqrt(unobserved + noise)), axis=0) - np.log(
            len(noise)
        )


class LocationScalePredictive(NamedTuple):
    """For y = η + scale · noise, with symmetric noise that is not normal."""

    mixture: Mixture
    family: Family
    parameters: Parameters
    noise_mean: float

    @property
    def scale(self) -> np.ndarray:
        return np.sqrt(self.mixture.noise.mean(axis=0))

    def compute_mean(self) -> np.ndarray:
        return self.mixture.center + self.noise_mean

    def compute_mean_bounds(self, level: float) -> np.ndarray:
        return NormalPredictive(self.mixture).compute_mean_bounds(level) + self.noise_mean

    def compute_bounds(self, level: float) -> np.ndarray:
        (eta, weights), center, probability, scale = (
            self.mixture.build_nodes(NODE_COUNT),
            self.mixture.center,
            (1 + level) / 2,
            self.scale,
        )
        quantile = self.family.compute_quantile(probability, 0.0, self.parameters, 1)
        limit = 1.5 * (quantile * scale + self.mixture.compute_half_width(level, noise=False))

        def is_below(half_width: np.ndarray) -> np.ndarray:
            return (
                weights @ self.family.compute_cdf((center + half_width - eta) / scale, 0.0, self.parameters, 1)
                < probability
            )

        return center + np.outer([-1, 1], bisect(is_below, 0 * limit, limit, 16))

    def compute_log_density(self, y: np.ndarray) -> np.ndarray:
        scale = self.scale
        return self.mixture.integrate_density(
            lambda eta: self.family.compute_log_density((y - eta) / scale, 0.0, self.parameters, 1) - np.log(scale),
            y,
            scale,
        )


class LinkPredictive(NamedTuple):
    """For a family that has a link function and no residual scale."""

    mixture: Mixture
    family: Family
    parameters: Parameters
    trials: np.ndarray

    def _compute_conditional_mean(self, eta: np.ndarray) -> np.ndarray:
        return self.family.compute_mean(eta, self.parameters, self.trials)

    def compute_mean(self) -> np.ndarray:
        if self.family.link == "log":  # a log-normal mean, since the nodes' heavier tails would dominate it
            return self._compute_conditional_mean(
                self.mixture.center + self.mixture.limit_errors(MAX_LINK_ERROR).compute_moments()[0] / 2
            )
        eta, weights = self.mixture.build_nodes(NODE_COUNT)
        return weights @ self._compute_conditional_mean(eta)

    def compute_mean_bounds(self, level: float) -> np.ndarray:
        return np.sort(
            self._compute_conditional_mean(NormalPredictive(self.mixture).compute_mean_bounds(level)), axis=0
        )

    def compute_bounds(self, level: float) -> np.ndarray:
        (eta, weights), tail, arguments = (
            self.mixture.build_nodes(NODE_COUNT),
            (1 - level) / 2,
            (self.parameters, self.trials),
        )
        extremes = NormalPredictive(self.mixture).compute_mean_bounds(1 - tail / 2)
        high = np.fmin(self.family.compute_quantile(1 - tail / 4, extremes, *arguments), MAX_COUNT).max(axis=0)
        round_down: Any
        if self.family.is_discrete:
            low, high, step_count, round_down = 0 * high, high + 1, int(np.log2(high.max(initial=0) + 1)) + 3, np.floor
        else:
            low, step_count, round_down = (
                self.family.compute_quantile(tail / 4, extremes, *arguments).min(axis=0),
                30,
                np.positive,
            )

        def find_quantile(probability: float) -> np.ndarray:
            return bisect(
                lambda y: weights @ self.family.compute_cdf(round_down(y), eta, *arguments) < probability,
                low,
                high,
                step_count,
            )

        return round_down([find_quantile(tail), find_quantile(1 - tail)])

    def compute_log_density(self, y: np.ndarray) -> np.ndarray:
        peak = self.family.compute_start(y, *(arguments := (self.parameters, self.trials)))
        width = np.abs(self.family.compute_derivatives(y, peak, *arguments)[1]) ** -0.5
        return self.mixture.integrate_density(
            lambda eta: self.family.compute_log_density(y, eta, *arguments), peak, width
        )


type PredictiveDistribution = NormalPredictive | LocationScalePredictive | LinkPredictive


def get_normal_scores(count: int) -> np.ndarray:
    """Return evenly spaced normal quantiles, in an order that does not follow the draws'."""
    return np.random.default_rng(0).permutation(ndtri((np.arange(count) + 0.5) / count))
