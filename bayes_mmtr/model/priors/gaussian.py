"""`GaussianPrior`: any prior under which B is normal given a few parameters."""

from collections.abc import Mapping
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.linalg import block_diag
from scipy.optimize import minimize

from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.linalg.deviance import compute_deviance
from bayes_mmtr.model.component import Parameters, ParameterTransform
from bayes_mmtr.model.priors.laplace import CoefficientPrior
from bayes_mmtr.model.priors.regression import CoefficientDraw, ConditionalGaussian, GramOperator, choose_gram
from bayes_mmtr.montecarlo.metropolis import select_state
from bayes_mmtr.montecarlo.stream import RandomStream, VariateCounts

MIN_STEP, MAX_STEP = 0.3, 4.0  # of a parameter's random walk, on its unconstrained scale


class GaussianPrior(CoefficientPrior):
    """vec B = s · basis · α, with standard normal α and a common scale s, on X's standardised scale.

    To define one, set `name`, and override `get_priors` and `build_conditional`. Both may read `self.shape`, which is
    B's. With neither it is a ridge prior. The posterior samples the parameters, and `MMTR` takes their marginal mode.
    """

    name = "gaussian"
    accepts_gram_operator = False

    def build_conditional(self, parameters: Parameters) -> Array:
        """Return the entries' relative SDs in B's shape, or a basis (entries, r), in `jax.numpy`."""
        return jnp.ones(self.shape)

    def _build_basis(self, parameters: Parameters) -> Array:
        """Return the basis for the model's entries (P, r)."""
        conditional = jnp.asarray(self.build_conditional(parameters))
        if conditional.shape == self.shape:
            return jnp.diag(conditional.ravel()[self.entry_indices])
        if conditional.ndim != 2 or len(conditional) != prod(self.shape):
            expected = f"B's shape {self.shape}, or a basis of {prod(self.shape)} rows"
            raise ValueError(f"{self!r}.build_conditional must return {expected}, not shape {conditional.shape}.")
        return conditional[self.entry_indices]

    def _get_transform(self) -> ParameterTransform:
        """The state is its unconstrained vector, which starts with log s."""
        return ParameterTransform({"b_scale": self.get_scale_prior(), **self.get_priors()})

    def sample_entries(self, scale: Array) -> Array:
        basis = self._build_basis({name: numpyro.sample(name, prior) for name, prior in self.get_priors().items()})
        return scale * basis @ numpyro.sample("b_coordinates", dist.Normal().expand(basis.shape[1:]).to_event(1))

    def initialize_state(self, beta: np.ndarray) -> Any:
        entries = beta[len(self.fixed_scales) :]
        return self._get_transform().unconstrain(
            {"b_scale": np.sqrt(np.mean(entries**2)) if entries.any() else self.coef_scale}
        )

    def read_state(self, sites: Mapping[str, Any]) -> Any:
        return self._get_transform().unconstrain(dict(sites))

    def count_variates(self) -> VariateCounts:
        rank = jax.eval_shape(
            self._build_basis, (transform := self._get_transform()).constrain(np.zeros(transform.size))
        ).shape[1]
        return VariateCounts(3 * transform.size, len(self.fixed_scales) + rank)

    def rescale(self, beta: Array, state: Any, log_factor: Array) -> tuple[Any, Array]:
        state = state.at[0].add(log_factor)
        return state, self._compute_fixed_log_prior(beta, log_factor) + self._get_transform().compute_log_prior(state)

    def update_state(
        self,
        grams: Array,
        log_threshold: Array,
        beta: Array,
        state: Any,
        stream: RandomStream,
        reverse: Array = False,
        operator: GramOperator | None = None,
    ) -> CoefficientDraw:
        """Each parameter takes a Metropolis step with β integrated out."""
        transform = self._get_transform()

        def build_map(state: Array) -> Array:
            """Return the matrix that maps [α, y] to [β, y]."""
            parameters = transform.constrain(state)
            return block_diag(jnp.diag(self.fixed_scales), parameters["b_scale"] * self._build_basis(parameters), 1.0)

        def take_step(current: tuple[Array, ConditionalGaussian], variates: tuple[Array, ...]) -> tuple[Any, None]:
            (state, posterior), (j, sign, size, threshold) = current, variates
            proposed = state.at[j].add((2 * sign - 1) * MAX_STEP * (MIN_STEP / MAX_STEP) ** size)
            candidate = ConditionalGaussian.from_gram((matrix := build_map(proposed)).T @ grams[index] @ matrix)
            log_ratio = candidate.log_marginal + transform.compute_log_prior(proposed)
            log_ratio -= posterior.log_marginal + transform.compute_log_prior(state)
            return select_state(jnp.log(threshold) < log_ratio, (proposed, candidate), current), None

        index, posterior = choose_gram((matrix := build_map(state)).T @ grams @ matrix, log_threshold)
        order = jnp.where(reverse, jnp.arange(len(state))[::-1], jnp.arange(len(state)))
        state, posterior = jax.lax.scan(take_step, (state, posterior), (order, *stream.draw_uniform(3, len(state))))[0]
        alpha = posterior.transform_variates(stream.draw_normal(len(posterior.root)))
        return CoefficientDraw(build_map(state)[:-1, :-1] @ alpha, state, jnp.ones(len(beta)), index, jnp.zeros(()))

    def solve_mode(self, gram: np.ndarray, freedom: float, has_unit_scale: bool) -> np.ndarray:
        """Return the basis (P, r) at the parameters' marginal posterior mode, with a flat prior on log s.

        `gram` is that of the whitened [X, y], with the unpenalised terms projected out, which leaves `freedom` rows.
        """
        size = ParameterTransform(self.get_priors()).size
        units = np.sqrt(
            np.append(np.full(len(gram) - 1, gram.diagonal()[:-1].mean()), 1.0 if has_unit_scale else gram[-1, -1])
        )
        arguments = self, gram / np.outer(units, units), freedom, has_unit_scale

        def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = _differentiate_objective(point, *arguments)
            is_finite = np.isfinite(value) and np.isfinite(gradient).all()  # extreme parameters may have no basis
            return (float(value), np.asarray(gradient)) if is_finite else (np.inf, np.zeros(len(point)))

        if not np.isfinite(evaluate(start := np.zeros(1 + size))[0]):
            raise ValueError(f"{self!r}.build_conditional or its gradient is not finite at the initial parameters.")
        point = minimize(evaluate, start, method="BFGS", jac=True, options={"gtol": 1e-4}).x
        return np.asarray(self._build_basis(ParameterTransform(self.get_priors()).constrain(point[1:])))


@jax.jit
@jax.value_and_grad
def _differentiate_objective(
    point: Array, prior: GaussianPrior, gram: Array, freedom: Array, has_unit_scale: Array
) -> Array:
    """Return −2 log of the marginal posterior density of [log s, the unconstrained parameters], with τ profiled out."""
    transform = ParameterTransform(prior.get_priors())
    matrix = block_diag(jnp.exp(point[0]) * prior._build_basis(transform.constrain(point[1:])), 1.0)
    _, root, half = ConditionalGaussian.from_gram(matrix.T @ gram @ matrix)
    squares = jnp.maximum(gram[-1, -1] - half @ half, 1e-14 * gram[-1, -1])
    deviance = compute_deviance(
        freedom, jnp.where(has_unit_scale, 1.0, squares / freedom), 2 * jnp.log(jnp.diag(root)).sum(), squares
    )
    return deviance - 2 * transform.compute_log_prior(point[1:])
