"""The default prior on β: normal unpenalised terms, and Laplace entries of B that may be exactly zero.

A Laplace entry is normal with an exponential variance (Park and Casella 2008). Given those variances, all of β is drawn
at once, however correlated the entries are.
"""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.model.component import Component, PriorContext
from bayes_mmtr.model.priors.inclusion import sample_inclusion
from bayes_mmtr.model.priors.regression import CoefficientDraw, ConditionalGaussian, GramOperator, choose_gram
from bayes_mmtr.montecarlo.stream import GAMMA_ATTEMPTS, RandomStream, VariateCounts


def _draw_variances(magnitudes: Array, scale: Array, normal: Array, uniform: Array) -> jax.Array:
    """Return the entries' variances given |b|: reciprocal inverse Gaussians (Michael, Schucany and Haas 1976)."""
    half, center = (normal * scale) ** 2 / 2, magnitudes * scale
    larger = center + half + jnp.sqrt(half * (half + 2 * center))
    return jnp.where(uniform * (larger + center) <= larger, larger, center**2 / larger)


class CoefficientPrior(Component):
    """The Laplace prior, and the base class of the others. Calling one runs its NumPyro sites and returns β.

    For a prior of your own, subclass `GaussianPrior`. The estimators fill in the first three arguments from the data.

    Args:
        fixed_scales: (K,) the SDs of the unpenalised terms.
        coef_scale: The entries' common scale is InverseGamma(1, coef_scale).
        n_entries: P.
        spike: Whether each entry is non-zero only with a probability, which is Uniform(0, 1).
    """

    traced_fields = ("fixed_scales", "coef_scale")
    fixed_scales: Array = np.zeros(0)
    coef_scale: Array = 1.0
    n_entries = 0
    spike = False
    shape: tuple[int, ...] = ()  # of B
    entry_indices: Any = None  # as in `PriorContext`

    def __init__(
        self, fixed_scales: Array = (), coef_scale: Array = 1.0, n_entries: int = 0, spike: bool = False
    ) -> None:
        self.fixed_scales, self.coef_scale, self.n_entries, self.spike = fixed_scales, coef_scale, n_entries, spike
        self.name = self.name or ("spike-slab" if spike else "laplace")

    def with_context(self, context: PriorContext) -> Self:
        return self.replace(
            shape=context.x_shape, entry_indices=context.entry_indices, n_entries=len(context.entry_indices)
        )

    @property
    def relative_width(self) -> float:
        """The default `coef_scale` over the size at which B would explain y. A slab must differ from the spike."""
        return 1.0 if self.spike else 0.1

    @property
    def accepts_gram_operator(self) -> bool:
        return not self.spike

    def get_scale_prior(self) -> dist.InverseGamma:
        return dist.InverseGamma(1.0, self.coef_scale)

    def get_inclusion_prior(self) -> dist.Beta:
        return dist.Beta(1.0, 1.0)

    def sample_entries(self, scale: Array) -> Array:
        """Run the sites of vec B given its common `scale`, and return it."""
        b = numpyro.sample("slab", dist.Laplace(0.0, scale).expand((self.n_entries,)).to_event(1))
        if not self.spike:
            return b
        probability = numpyro.sample("b_share", self.get_inclusion_prior())
        return b * numpyro.sample("included", dist.Bernoulli(probability).expand((self.n_entries,)).to_event(1))

    def __call__(self) -> jax.Array:
        fixed = numpyro.sample("fixed", dist.Normal(0.0, jnp.asarray(self.fixed_scales)).to_event(1))
        b = self.sample_entries(numpyro.sample("b_scale", self.get_scale_prior()))
        return jnp.asarray(numpyro.deterministic("beta", jnp.concatenate([fixed, b])))

    def validate_sampler(self) -> None:
        """Raise ValueError if a subclass changes the NumPyro sites, but would still be sampled as its base class is."""
        for base in type(self).__mro__:
            if "update_state" in vars(base):
                return
            if changed := [
                name
                for name in ("__call__", "sample_entries", "get_scale_prior", "get_inclusion_prior")
                if name in vars(base)
            ]:
                raise ValueError(
                    f"{self!r} overrides {changed[0]} but not update_state, so the sampler would ignore it. "
                    "Subclass GaussianPrior."
                )

    def initialize_state(self, beta: np.ndarray) -> Any:
        """Return the parameters that a chain keeps beside β. This prior draws its own afresh at each step."""
        return ()

    def read_state(self, sites: Mapping[str, Any]) -> Any:
        """Return that state for a draw of the NumPyro sites."""
        return ()

    def count_variates(self) -> VariateCounts:
        size, of_gammas = len(self.fixed_scales) + self.n_entries, 3 * GAMMA_ATTEMPTS
        return VariateCounts(3 * size + of_gammas + 3, 2 * size + of_gammas)

    def _compute_fixed_log_prior(self, beta: Array, log_factor: Array) -> Array:
        fixed = jnp.exp(log_factor) * beta[: len(self.fixed_scales)]
        return len(fixed) * log_factor - ((fixed / self.fixed_scales) ** 2).sum() / 2

    def rescale(self, beta: Array, state: Any, log_factor: Array) -> tuple[Any, Array]:
        """Return the state for `beta` times exp(`log_factor`), and the log prior density of `log_factor`."""
        b, prior = jnp.exp(log_factor) * beta[len(self.fixed_scales) :], self.get_scale_prior()
        count = (b != 0).sum() if self.spike else len(b)
        of_entries = count * log_factor - (prior.concentration + count) * jnp.log(prior.rate + jnp.abs(b).sum())
        return state, self._compute_fixed_log_prior(beta, log_factor) + of_entries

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
        """Draw the prior's parameters and β, and decide a Metropolis move of the covariance on the way.

        `grams` (1 or 2, C + 1, C + 1) are those of [W, X, y] over τ², whitened by the current covariance and by a
        proposed one. That is accepted if its gain in log likelihood, with β integrated out, exceeds `log_threshold`.
        Scanning in `reverse` half the time makes the step reversible. With an `operator`, `grams` is approximate.
        """
        fixed_count, size, scale_prior = len(self.fixed_scales), len(beta), self.get_scale_prior()
        magnitudes, inclusion_prior = jnp.abs(beta[fixed_count:]), self.get_inclusion_prior()
        is_active = magnitudes != 0 if self.spike else jnp.ones(self.n_entries, dtype=bool)
        shapes = [scale_prior.concentration, inclusion_prior.concentration1, inclusion_prior.concentration0]
        gammas = stream.draw_gamma(jnp.array(shapes) + jnp.stack([is_active, is_active, ~is_active]).sum(axis=1), 3)
        scale, uniform = (scale_prior.rate + magnitudes.sum()) / gammas[0], stream.draw_uniform(2, self.n_entries)
        conditional = _draw_variances(magnitudes, scale, stream.draw_normal(self.n_entries), uniform[0])
        variances = jnp.where(is_active, conditional, -2 * scale**2 * jnp.log1p(-uniform[1]))
        sds = jnp.concatenate([self.fixed_scales, jnp.sqrt(variances), jnp.ones(1)])
        scaled, included, inclusion = grams * jnp.outer(sds, sds), jnp.ones(size, dtype=bool), jnp.ones(size)
        if self.spike and self.n_entries:
            log_odds = jnp.where(jnp.arange(size) < fixed_count, jnp.inf, jnp.log(gammas[1] / gammas[2]))
            augmented, included = (
                scaled[0] * (1 + 1e-14 * jnp.eye(size + 1)) + jnp.eye(size + 1),
                included.at[fixed_count:].set(is_active),
            )
            included, inclusion = sample_inclusion(augmented, included, log_odds, stream.draw_uniform(size), reverse)

        index, posterior = choose_gram(scaled, log_threshold, included)
        normal, residual = stream.draw_normal(size) * included, jnp.zeros(())
        if operator is not None:
            normal, residual = operator.correct_variates(posterior, sds[:-1], normal)
        beta = sds[:-1] * posterior.transform_variates(normal)
        if not self.spike and self.n_entries:
            # Entries that the data say little of would hold the scale in place, so it also moves with β integrated out.
            sign, exponent, threshold = stream.draw_uniform(3)
            step = 2.5 * (2 * sign - 1) * self.n_entries ** (-(exponent**2) / 2)
            multipliers = jnp.ones(size + 1).at[fixed_count:-1].set(jnp.exp(step))
            rescaled = ConditionalGaussian.from_gram(scaled[index] * jnp.outer(multipliers, multipliers))
            proposed = (sds * multipliers)[:-1] * rescaled.transform_variates(normal)
            log_ratio = rescaled.log_marginal - posterior.log_marginal + step
            log_ratio += scale_prior.log_prob(scale * jnp.exp(step)) - scale_prior.log_prob(scale)
            if operator is not None:
                log_ratio += operator.compute_log_ratio(grams[0], beta, proposed)
            beta = jnp.where(jnp.log(threshold) < log_ratio, proposed, beta)
        return CoefficientDraw(beta, state, inclusion, index, residual)
