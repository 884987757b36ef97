"""The Gaussian regression that β has given the covariance and its prior's scales."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.linalg.conjugate_gradient import solve_conjugate_gradient

CG_TOLERANCE = 1e-3  # of a draw by conjugate gradients, in about its own SDs
JITTER = 1e-14  # it only matters where rounding would make a Gram matrix indefinite


class CoefficientDraw(NamedTuple):
    beta: Array  # (K + P,)
    state: Any  # the prior's own parameters
    inclusion: Array  # (K + P,) each term's probability of being non-zero given the others; 1 without a spike
    gram_index: Array  # which of the Gram matrices was accepted
    solver_residual: Array = 0.0  # over its tolerance


def factorize_submatrix(precision: Array, included: Array) -> jax.Array:
    """Return the Cholesky factor of `precision` on the `included` entries, padded with the identity."""
    padded = jnp.where(included[:, None] & included, precision, jnp.eye(len(included)))
    return jax.lax.linalg.cholesky(padded, symmetrize_input=False)


class ConditionalGaussian(NamedTuple):
    """The posterior of coefficients α with a standard normal prior."""

    log_marginal: Array  # the log likelihood with α integrated out, up to a constant
    root: Array  # the lower Cholesky factor of the precision
    half_solved_mean: Array

    @classmethod
    def from_gram(cls, gram: Array, included: Array = True) -> ConditionalGaussian:
        """`gram` is that of the whitened [columns of α, y], over τ². Entries that are not `included` are zero."""
        size = len(gram) - 1
        included = jnp.broadcast_to(included, size)
        root = factorize_submatrix(gram[:-1, :-1] * (1 + JITTER * jnp.eye(size)) + jnp.eye(size), included)
        half = solve_triangular(root, gram[:-1, -1] * included, lower=True)
        return cls((half @ half - gram[-1, -1]) / 2 - jnp.log(jnp.diag(root)).sum(), root, half)

    def transform_variates(self, normal: Array) -> jax.Array:
        return solve_triangular(self.root, self.half_solved_mean + normal, lower=True, trans=1)


def choose_gram(grams: Array, log_threshold: Array, included: Array = True) -> tuple[Array, ConditionalGaussian]:
    """Accept the last of `grams` over the first if its gain in log marginal likelihood exceeds `log_threshold`."""
    posteriors = jax.vmap(ConditionalGaussian.from_gram, (0, None))(grams, included)
    index = (posteriors.log_marginal[-1] - posteriors.log_marginal[0] > log_threshold) * (len(grams) - 1)
    return index, jax.tree.map(lambda values: values[index], posteriors)


class GramOperator(NamedTuple):
    """A whitened Gram matrix G of [W, X, y] that is too costly to form."""

    multiply: Callable[[Array], Array]  # v → G v, for v (C + 1,)
    noise: Array  # (C + 1,) a draw from N(0, G)

    def correct_variates(self, approximation: ConditionalGaussian, sds: Array, normal: Array) -> tuple[Array, Array]:
        """Return the variates that give an exact draw under `approximation`, and the solver's residual.

        Conjugate gradients solve a randomly perturbed regression (Nishimura and Suchard 2023).
        """

        def compute_gradient(point: Array, response: float, perturbation: Array = 0.0) -> Array:
            alpha = solve_triangular(approximation.root, point, lower=True, trans=1)
            of_rows = sds * self.multiply(jnp.append(sds * alpha, -response))[:-1]
            return solve_triangular(approximation.root, alpha + of_rows - perturbation, lower=True)

        start = -compute_gradient(approximation.half_solved_mean, 1.0, normal + sds * self.noise[:-1])
        return solve_conjugate_gradient(lambda point: compute_gradient(point, 0.0), start, CG_TOLERANCE)

    def compute_log_ratio(self, approximate_gram: Array, beta: Array, proposed: Array) -> jax.Array:
        """Return the gain in log likelihood from `beta` to `proposed`, less the gain under `approximate_gram`."""
        step, middle = jnp.append(proposed - beta, 0.0), jnp.append((proposed + beta) / 2, -1.0)
        return middle @ (approximate_gram @ step - self.multiply(step))
