"""The group Laplace distribution of a covariance factor's columns."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

from bayes_mmtr.linalg.backend import Array, get_namespace


def compute_positive_power(base: Array, power: float) -> Array:
    """Return max(base, 0)^power. The double `where` makes the gradient at zero 0 rather than NaN."""
    xp = get_namespace(base)
    return xp.where(base > 0, xp.where(base > 0, base, 1.0) ** power, 0.0)


def compute_column_norms(matrix: Array) -> Array:
    """Return ‖column‖₂ (…, S), for `matrix` (…, Q, S)."""
    return compute_positive_power((matrix**2).sum(axis=-2), 0.5)


def compute_log_sphere_area(dimension: Array) -> Array:
    """Return the log surface area of the unit sphere in a space of this `dimension`."""
    return jnp.log(2.0) + dimension / 2 * jnp.log(jnp.pi) - gammaln(dimension / 2)


class GroupLaplace(dist.Distribution):
    """A (rows, columns) matrix whose columns are independent, each with density ∝ exp(−rate ‖column‖₂)."""

    arg_constraints = {"rate": constraints.positive}  # noqa: RUF012
    support = constraints.real_matrix

    def __init__(self, rate: Array, rows: int, columns: int, *, validate_args: bool | None = None) -> None:
        self.rate = rate
        super().__init__(event_shape=(rows, columns), validate_args=validate_args)

    def _compute_log_normalizer(self) -> Array:
        """Return the log integral of exp(−‖column‖₂)."""
        return gammaln(self.event_shape[0]) + compute_log_sphere_area(self.event_shape[0])

    def log_prob(self, value: Array, intermediates: list[Array] | None = None) -> jax.Array:
        constant = self.event_shape[0] * jnp.log(self.rate) - self._compute_log_normalizer()
        return (constant - self.rate * compute_column_norms(value)).sum(axis=-1)

    def compute_direction_log_density(self, value: Array, column_count: Array) -> jax.Array:
        """Return the log density of the first `column_count` columns, with their common scale integrated out."""
        size = self.event_shape[0] * column_count
        total = (compute_column_norms(value) * (jnp.arange(value.shape[-1]) < column_count)).sum(axis=-1)
        return gammaln(size) - size * jnp.log(total) - column_count * self._compute_log_normalizer()

    def transform_variates(self, normal: Array) -> jax.Array:
        """Return a draw from standard normal variates (…, 2·rows + 1, columns): a normal with a χ² variance."""
        rows = self.event_shape[0]
        return normal[..., :rows, :] * compute_column_norms(normal[..., rows:, :])[..., None, :] / self.rate

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        rows, columns = self.event_shape
        return self.transform_variates(jax.random.normal(key, (*sample_shape, 2 * rows + 1, columns)))
