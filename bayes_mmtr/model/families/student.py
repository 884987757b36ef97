"""Student t noise: a normal whose precision is a gamma variable in each row."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special, stats
from scipy.optimize import minimize_scalar

from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.model.component import Parameters, ParameterTransform, PriorContext
from bayes_mmtr.model.families.normal import Normal
from bayes_mmtr.model.scale_mixture import MixtureUpdate, RowWeights, ScaleMixture
from bayes_mmtr.montecarlo.metropolis import sample_random_walk
from bayes_mmtr.montecarlo.stream import GAMMA_ATTEMPTS, RandomStream, VariateCounts

MIN_DF = 2.0  # so that the noise has a variance
DF_SHAPE, DF_RATE = 2.0, 0.1  # of the gamma prior on ν − 2 (Juárez and Steel 2010)
# With fewer rows per coefficient, rows of negligible weight would leave parts of B without data, so ν is kept higher.
MIN_ROWS_PER_COEFFICIENT, SCARCE_DF_EXCESS = 8, 4.0


def _get_df(parameters: Parameters) -> Array:
    return MIN_DF + parameters["df_excess"]


def _compute_log_ratio(squares: np.ndarray, df: float) -> np.ndarray:
    """Return the log density at the roots of `squares`, less the normal's constant."""
    constant = special.gammaln((df + 1) / 2) - special.gammaln(df / 2) - np.log(df / 2) / 2
    return constant - (df + 1) / 2 * np.log1p(squares / df)


class StudentT(Normal, ScaleMixture):
    """Its parameter `df_excess` is ν − 2."""

    name = "student"
    setting = "family='student'"
    traced_fields = ("min_df_excess",)
    min_df_excess: Array = 0.0

    def with_context(self, context: PriorContext) -> Self:
        is_scarce = context.row_count < MIN_ROWS_PER_COEFFICIENT * context.coefficient_count
        return self.replace(min_df_excess=np.float64(SCARCE_DF_EXCESS * is_scarce))

    def get_priors(self) -> Mapping[str, dist.Distribution]:
        shift = dist.transforms.AffineTransform(self.min_df_excess, 1.0, dist.constraints.positive)
        return {"df_excess": dist.TransformedDistribution(dist.Gamma(DF_SHAPE, DF_RATE), shift)}

    def summarize_parameters(self, parameters: Parameters) -> Parameters:
        return {"df": _get_df(parameters)}

    def restore_parameters(self, summary: Mapping[str, Any]) -> Parameters:
        return {"df_excess": summary["df"] - MIN_DF}

    def describe(self, estimates: Mapping[str, Any]) -> str:
        return f"Heavy tails: Student t noise with {estimates['df']:.3g} degrees of freedom."

    def build_distribution(self, eta: Array, parameters: Parameters, trials: Array) -> dist.Distribution:
        return dist.StudentT(_get_df(parameters), eta, parameters["scale"])

    def compute_log_density(self, y: Array, eta: Array, parameters: Parameters, trials: Array) -> np.ndarray:
        return stats.t.logpdf(y - eta, _get_df(parameters))

    def compute_cdf(self, y: Array, eta: Array, parameters: Parameters, trials: Array) -> np.ndarray:
        return special.stdtr(_get_df(parameters), y - eta)

    def compute_quantile(self, probability: Array, eta: Array, parameters: Parameters, trials: Array) -> np.ndarray:
        return eta + special.stdtrit(_get_df(parameters), probability)

    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, parameters: Parameters, trials: Array
    ) -> np.ndarray:
        return eta + rng.standard_t(_get_df(parameters), eta.shape)

    def compute_noise_variance(self, parameters: Parameters) -> Array:
        return _get_df(parameters) / parameters["df_excess"]

    def compute_normal_scores(self, noise: np.ndarray, parameters: Parameters) -> np.ndarray:
        return -np.sign(noise) * special.ndtri(np.maximum(self.compute_cdf(-np.abs(noise), 0.0, parameters, 1), 1e-15))

    def compute_expected_precisions(self, squares: np.ndarray, parameters: Parameters) -> np.ndarray:
        return (_get_df(parameters) + 1) / (_get_df(parameters) + squares)

    def compute_information_ratios(self, parameters: Parameters) -> tuple[float, float]:
        """Return the Fisher information for a location and for a scale, over what known precisions would give."""
        df = _get_df(parameters)
        return (df + 1) / (df + 3), df / (df + 3)

    def compute_score_statistic(self, squares: np.ndarray, freedoms: np.ndarray, groups: np.ndarray) -> float:
        return (np.sum(squares**2) - 3 * np.sum(freedoms**2)) / np.sqrt(24 * np.sum(freedoms**4))

    def fit_weights(
        self, squares: np.ndarray, groups: np.ndarray, parameters: Parameters, hold_parameters: bool
    ) -> tuple[RowWeights, Parameters]:
        """The scale of `squares` is fitted too, since τ and ν would otherwise converge slowly together."""
        df, min_df = MIN_DF + parameters.get("df_excess", 2.0), MIN_DF + self.min_df_excess

        def compute_loss(log_excess: float) -> float:
            log_prior = (DF_SHAPE - 1) * log_excess - DF_RATE * np.exp(log_excess)
            return -log_prior - _compute_log_ratio(squares, min_df + np.exp(log_excess)).sum()

        for _ in range(0 if hold_parameters else 2):
            for _ in range(3):
                squares = squares / np.average(squares, weights=1 / (df + squares))
            df = min_df + np.exp(minimize_scalar(compute_loss, bounds=(-4, 7), options={"xatol": 1e-7}).x)
        precisions = self.compute_expected_precisions(squares, fitted := {"df_excess": df - MIN_DF})
        return RowWeights(precisions, -2 * _compute_log_ratio(squares, df) - precisions * squares), fitted

    def count_variates(self, row_count: int, group_count: int) -> VariateCounts:
        return VariateCounts(64 + GAMMA_ATTEMPTS * row_count, GAMMA_ATTEMPTS * row_count)

    def initialize_latent(self, precisions: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return precisions

    def compute_precisions(self, latent: Array, groups: Array) -> Array:
        return latent

    def update_latent(
        self, squares: Array, groups: Array, latent: Array, parameters: Parameters, stream: RandomStream
    ) -> Array:
        df = _get_df(parameters)
        return 2 * stream.draw_gamma((df + 1) / 2, len(squares)) / (df + squares)

    def update_state(
        self,
        squares: Array,
        groups: Array,
        latent: Array,
        parameters: Parameters,
        compute_scale_log_prior: Callable[[Array], Array],
        stream: RandomStream,
    ) -> MixtureUpdate:
        """ν and τ move with the precisions integrated out, which are then drawn afresh."""
        transform, step = ParameterTransform(self.get_priors()), 2 / np.sqrt(len(squares))

        def compute_log_density(point: Array) -> Array:
            noise = self.build_distribution(0.0, transform.constrain(point[1:]) | {"scale": jnp.exp(point[0])}, 1)
            return (
                noise.log_prob(jnp.sqrt(squares)).sum()
                + compute_scale_log_prior(point[0])
                + transform.compute_log_prior(point[1:])
            )

        start = jnp.append(0.0, transform.unconstrain(parameters))
        point, rate = sample_random_walk(
            compute_log_density, start, step * np.array([0.5, 3]), np.array([2 * step, 2]), 8, stream
        )
        updated = transform.constrain(point[1:])
        return MixtureUpdate(
            self.update_latent(squares * jnp.exp(-2 * point[0]), groups, latent, updated, stream),
            updated,
            point[0],
            rate,
        )
