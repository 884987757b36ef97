"""`Family`: the distribution of a response given its linear predictor η."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, biject_to

from bayes_mmtr.linalg.backend import Array, get_namespace
from bayes_mmtr.model.component import Component, Parameters, ParameterTransform
from bayes_mmtr.montecarlo.stream import RandomStream, VariateCounts
from bayes_mmtr.runtime import float64

MIN_CURVATURE = 1e-9  # of a row's log likelihood, so that its pseudo-observation stays finite
MAX_WORKING_RESIDUAL = 30.0  # a badly fitted row would otherwise pull on η without limit
MIN_PADDED_SIZE = 4096
START_PRECISION = 0.01  # of the normal prior under which `compute_start` finds each row's own η
BISECTION_RANGE = 40.0  # on the unconstrained scale of a response


def compute_pseudo_observations(
    eta: Array, gradient: Array, curvature: Array, bounded: bool = True
) -> tuple[Array, Array]:
    """Return the Gaussian responses and weights whose negative log density has this `gradient` and `curvature` at η."""
    weights = np.maximum(curvature, bounded * np.abs(gradient) / MAX_WORKING_RESIDUAL + MIN_CURVATURE)
    return eta - gradient / weights, weights


def bisect(
    is_below: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray, step_count: int
) -> np.ndarray:
    """Return the points at which `is_below` turns false."""
    for _ in range(step_count):
        middle = (low + high) / 2
        below = is_below(middle)
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return high


@partial(jax.jit, static_argnums=0)
def _call_compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@float64
def _evaluate_elementwise(function: Callable[..., Any], family: Family, *arguments: Any) -> Any:
    """Apply a JAX `function` to NumPy `arguments`, broadcast and padded to a power of two so that few sizes compile."""
    leaves, structure = jax.tree.flatten(arguments)
    if get_namespace(*leaves) is jnp:
        return function(family, *arguments)
    leaves = list(np.broadcast_arrays(*(np.asarray(leaf, dtype=np.float64) for leaf in leaves)))
    size = max(MIN_PADDED_SIZE, 1 << (leaves[0].size - 1).bit_length())
    padded = jax.tree.unflatten(structure, [np.resize(leaf, size) for leaf in leaves])
    outputs = _call_compiled(function, family, *padded)
    return jax.tree.map(lambda output: np.asarray(output)[: leaves[0].size].reshape(leaves[0].shape), outputs)


def _compute_log_density(family: Family, y: Array, eta: Array, parameters: Parameters, trials: Array) -> Array:
    return family.build_distribution(eta, parameters, trials).log_prob(y)


def _compute_derivatives(
    family: Family, y: Array, eta: Array, parameters: Parameters, trials: Array
) -> tuple[Array, ...]:
    def differentiate(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda eta: jax.jvp(function, (eta,), (jnp.ones_like(eta),))[1]

    first = differentiate(lambda eta: -_compute_log_density(family, y, eta, parameters, trials))
    return first(eta), differentiate(first)(eta), differentiate(differentiate(first))(eta)


def _compute_cdf(family: Family, y: Array, eta: Array, parameters: Parameters, trials: Array) -> Array:
    return family.build_distribution(eta, parameters, trials).cdf(y)


def _compute_mean(family: Family, eta: Array, parameters: Parameters, trials: Array) -> Array:
    return family.build_distribution(eta, parameters, trials).mean


def _compute_quantile(family: Family, probability: Array, eta: Array, parameters: Parameters, trials: Array) -> Array:
    distribution = family.build_distribution(eta, parameters, trials)
    support: Any = distribution.support
    transform = (
        (lambda free: jnp.floor(support.lower_bound + jnp.exp(free))) if support.is_discrete else biject_to(support)
    )

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        below = distribution.cdf(transform(middle := (bounds[0] + bounds[1]) / 2)) < probability
        return jnp.where(below, middle, bounds[0]), jnp.where(below, bounds[1], middle)

    limit = jnp.full_like(eta, BISECTION_RANGE)
    return transform(jax.lax.fori_loop(0, 50, halve, (-limit, limit))[1])


class Family(Component):
    """The distribution of y given η. A subclass sets `name`, and defines `build_distribution` and any `get_priors`.

    Everything else follows from that NumPyro distribution, by automatic differentiation where needed. Intervals and
    residuals need its `cdf`. The other methods take NumPy arrays that broadcast, and may be overridden for speed.
    """

    link = "link"  # the link function's name, for the summary
    link_noise_sd = 1.0  # the noise's SD on the link's scale, which the prior on the slopes refers to
    has_residual_scale = False  # whether y = η + τ · noise; otherwise τ is 1
    uses_trials = False
    parameter_bounds = (-10.0, 10.0)  # on the unconstrained scale, for a point estimate
    dispersion_advice = (
        "Add the rows' shared sources of variation to clusters or covariates."  # if the residuals vary too much
    )

    def build_distribution(self, eta: Array, parameters: Parameters, trials: Array) -> Distribution:
        """Return the NumPyro distribution of y, given η and the values of the parameters in `get_priors`."""
        raise NotImplementedError

    def get_initial_parameters(self) -> Parameters:
        transform = ParameterTransform(self.get_priors())
        if arrays := [name for name, prior in transform.priors.items() if prior.shape()]:
            raise ValueError(f"A family's parameters must be scalars, but {arrays[0]!r} of {self!r} is an array.")
        return transform.constrain(np.zeros(transform.size))

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return tuple(self.get_priors())

    @float64
    def _build_example(self) -> Distribution:
        return self.build_distribution(np.zeros(()), self.get_initial_parameters(), 1)

    def _get_support(self) -> Any:
        return self._build_example().support

    @property
    def has_cdf(self) -> bool:
        return (
            type(self).compute_cdf is not Family.compute_cdf or type(self._build_example()).cdf is not Distribution.cdf
        )

    @property
    def is_discrete(self) -> bool:
        return bool(self._get_support().is_discrete)

    def find_invalid_responses(self, y: np.ndarray, trials: np.ndarray) -> dict[str, np.ndarray]:
        """Return a mask (N,) of the rows that have each problem, by its message."""
        parameters = self.get_initial_parameters()
        is_valid = np.asarray(self._get_support().check(y))
        is_valid = is_valid & np.isfinite(self.compute_log_density(y, 0.0, parameters, trials))
        return {f"y is outside the support of the {self.name} family": ~is_valid}

    def find_extreme_responses(self, y: np.ndarray, trials: np.ndarray) -> dict[str, np.ndarray]:
        """Return masks (N,) of the responses that put no lower bound on η, and then no upper one, by description."""
        return {}

    def compute_start(self, y: np.ndarray, parameters: Parameters, trials: np.ndarray) -> np.ndarray:
        """Return a finite η (N,) that fits each y alone, by damped Newton steps under a weak prior."""
        eta = np.zeros(np.shape(y))
        for _ in range(20):
            gradient, curvature, _ = self.compute_derivatives(y, eta, parameters, trials)
            eta -= np.clip((gradient + START_PRECISION * eta) / (np.abs(curvature) + START_PRECISION), -1, 1)
        return eta

    def compute_log_density(self, y: Array, eta: Array, parameters: Parameters, trials: Array) -> Array:
        return _evaluate_elementwise(_compute_log_density, self, y, eta, parameters, trials)

    def compute_log_kernel(self, y: Array, eta: Array, parameters: Parameters, trials: Array) -> Array:
        """Return the log density up to terms that lack η, in compiled code."""
        return _compute_log_density(self, y, eta, parameters, trials)

    def compute_derivatives(self, y: Array, eta: Array, parameters: Parameters, trials: Array) -> tuple[Array, ...]:
        """Return the first three derivatives of −log p(y | η) in η. It also runs in compiled code."""
        return tuple(_evaluate_elementwise(_compute_derivatives, self, y, eta, parameters, trials))

    def compute_cdf(self, y: Array, eta: Array, parameters: Parameters, trials: Array) -> np.ndarray:
        return _evaluate_elementwise(_compute_cdf, self, y, eta, parameters, trials)

    def compute_quantile(self, probability: Array, eta: Array, parameters: Parameters, trials: Array) -> np.ndarray:
        return _evaluate_elementwise(_compute_quantile, self, probability, eta, parameters, trials)

    def compute_mean(self, eta: Array, parameters: Parameters, trials: Array) -> np.ndarray:
        return _evaluate_elementwise(_compute_mean, self, eta, parameters, trials)

    @float64
    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, parameters: Parameters, trials: Array
    ) -> np.ndarray:
        distribution = self.build_distribution(eta, parameters, np.asarray(trials).astype(int))
        return np.asarray(distribution.sample(jax.random.key(rng.integers(2**31))))

    def has_free_variance(self, trials: np.ndarray) -> bool:
        """Return whether responses could vary more than this family allows."""
        return True

    def get_augmentation(self, trials: np.ndarray, weights: np.ndarray) -> Augmentation | None:
        """Return an exact data augmentation for rows with these `trials` and `weights`, if there is one."""
        return None

    def describe(self, estimates: Mapping[str, Any]) -> str:
        return f"The family is {super().describe(estimates)}"


class Augmentation(Component):
    """Latent weights, given which each row's likelihood is exactly Gaussian in η."""

    initial_weight = 1.0

    def count_variates(self, row_count: int) -> VariateCounts:
        raise NotImplementedError

    def draw_weights(self, eta: Array, stream: RandomStream) -> Array:
        raise NotImplementedError

    def compute_response(self, y: Array, weights: Array) -> Array:
        """Return the Gaussian responses that go with `weights`."""
        raise NotImplementedError
