"""Intervals for linear functions of [intercept, covariates, vec B], from draws or from a Student t."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import stdtrit

from bayes_mmtr.inference.map.cluster_robust import ClusterCovariance, RobustVariances, compare_variances
from bayes_mmtr.inference.map.gls_refit import GlsRefit, SatterthwaiteApproximation
from bayes_mmtr.preprocessing.scaling import Scaling

MAX_ROOT_ROWS = 500  # a larger covariance root is randomly projected, which changes a contrast's SD by about 3% at most


def build_interval_table(estimate: np.ndarray, sd: np.ndarray, half_width: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(
        {"estimate": estimate, "sd": sd, "lower": estimate - half_width, "upper": estimate + half_width}
    )


def build_quantile_table(estimate: np.ndarray, draws: np.ndarray, level: float) -> pd.DataFrame:
    """Return the estimate, SD and equal-tailed interval at `level` for each column of `draws` (D, L)."""
    lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
    return pd.DataFrame({"estimate": estimate, "sd": draws.std(axis=0), "lower": lower, "upper": upper})


def _rescale_columns(roots: np.ndarray, sds: np.ndarray) -> np.ndarray:
    """Return `roots` (…, r, T) with its columns rescaled to the norms `sds` (…, T)."""
    return roots * (sds / np.maximum(np.linalg.norm(roots, axis=-2), 1e-300))[..., None, :]


class TermDistribution(NamedTuple):
    """The Student t distribution of a penalised fit's T = 1 + K + P coefficients, in the user's units."""

    centre: np.ndarray  # (T,)
    roots: np.ndarray  # (1 + k, r, T) covariance roots: at the estimate, then with each of k variances perturbed
    freedom: SatterthwaiteApproximation
    data_shares: np.ndarray  # (T,) dividing by these removes the shrinkage due to an entry's own prior

    @classmethod
    def from_gls_refit(cls, gls_refit: GlsRefit, scaling: Scaling, ridge_mean: np.ndarray | None) -> TermDistribution:
        """Build the distribution from the full-model GLS estimate.

        A ridge fit that is identified only by its prior keeps its posterior, centred at `ridge_mean` (C,).
        """
        roots = scaling.unscale_differences(gls_refit.roots)
        if (row_count := roots.shape[1]) > MAX_ROOT_ROWS:
            projection = np.random.default_rng(0).standard_normal((MAX_ROOT_ROWS, row_count))
            roots = _rescale_columns(projection @ roots, np.linalg.norm(roots, axis=1))
        data_fractions = 1 - scaling.expand_columns(1 - gls_refit.compute_data_shares()) * (ridge_mean is None)
        centre = scaling.unscale_coefficients(gls_refit.beta if ridge_mean is None else ridge_mean)
        return cls(centre, roots, gls_refit.freedom, data_fractions)

    @classmethod
    def from_selected_draws(cls, beta: np.ndarray, draws: np.ndarray, sds: np.ndarray) -> TermDistribution:
        """Build the distribution from the `draws` (D, T) and `sds` of the selected terms, which older files store."""
        return cls(
            beta,
            _rescale_columns(draws - beta, sds)[None],
            SatterthwaiteApproximation(np.zeros((0, 0)), np.inf),
            np.ones(len(beta)),
        )

    def compute_intervals(self, weights: sparse.csr_array, level: float) -> pd.DataFrame:
        """Return the estimate, SD and interval at `level` for each contrast in the rows of `weights` (L, T)."""
        variances = np.array([((weights @ root.T) ** 2).sum(axis=1) for root in self.roots])
        is_nonzero = weights != 0
        data_fractions = np.where(is_nonzero.sum(axis=1) == 1, is_nonzero @ self.data_shares, 1.0)
        sd = np.sqrt(variances[0] / data_fractions)
        half_width = stdtrit(self.freedom.compute_freedom(variances), (1 + level) / 2) * sd
        return build_interval_table(weights @ self.centre / data_fractions, sd, half_width)


class RobustIntervals(NamedTuple):
    """The full-model GLS estimate with its cluster-robust covariances, in the user's units."""

    center: np.ndarray  # (T,)
    root: np.ndarray  # (C, T) of the model's covariance
    clusters: tuple[ClusterCovariance, ...]

    @classmethod
    def from_gls_refit(cls, refit: GlsRefit, scaling: Scaling) -> RobustIntervals:
        clusters = tuple(each._replace(root=scaling.unscale_differences(each.root)) for each in refit.clusters)
        return cls(scaling.unscale_coefficients(refit.beta), scaling.unscale_differences(refit.roots[0]), clusters)

    def compare_variances(self, weights: sparse.csr_array) -> tuple[np.ndarray, RobustVariances]:
        """Return the model's variances (L,) of the contrasts `weights` (L, T), and what the factors make of them."""
        variances = ((weights @ self.root.T) ** 2).sum(axis=1)
        return variances, compare_variances(self.clusters, weights, variances)

    def widen_intervals(self, table: pd.DataFrame, weights: sparse.csr_array, level: float) -> pd.DataFrame:
        """Return `table` with each contradicted interval extended to hold the cluster-robust one."""
        variances, (ratios, freedoms, _) = self.compare_variances(weights)
        sd = np.where(ratios > 1, np.sqrt(ratios * variances), np.nan)
        robust = build_interval_table(weights @ self.center, sd, sd * stdtrit(freedoms, (1 + level) / 2))
        return table.assign(
            sd=np.fmax(table["sd"], sd),
            lower=np.fmin(table["lower"], robust["lower"]),
            upper=np.fmax(table["upper"], robust["upper"]),
        )
