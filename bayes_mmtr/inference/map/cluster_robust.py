"""Cluster-robust covariances of the full-model GLS estimate, by each grouping factor (Liang and Zeger 1986).

They only assume that the levels are independent, given the effects of the factors that cross them. A few levels make
them noisy, so they replace the model's variance of a contrast only where they clearly exceed it.
"""

from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import chdtri

from bayes_mmtr.inference.map.reweighting import iterate_fitted_effects
from bayes_mmtr.inference.map.working_model import WhitenedRegression
from bayes_mmtr.linalg.backend import build_indicators
from bayes_mmtr.model.terms import GROUPS, ROW, AutoregressiveTerm, RandomTerm
from bayes_mmtr.preprocessing.factors import is_nested_in
from bayes_mmtr.preprocessing.standardized import StandardizedData

MIN_FREEDOM = 3.0  # with fewer degrees of freedom, a chance contradiction would widen an interval several times
SIGNIFICANCE_LEVEL = 0.05  # of a contradiction
MAX_TOLERATED_RATIO = 1.5  # a larger one contradicts the model even if the levels are too few to make it significant


class ClusterCovariance(NamedTuple):
    factor: str
    root: np.ndarray  # (r, C)
    freedom: float  # the effective number of levels, less 1


class RobustVariances(NamedTuple):
    """For each of L contrasts, the factor that contradicts the model most."""

    ratios: np.ndarray  # (L,) of its variance to the model's; 1 where none contradicts it
    freedoms: np.ndarray  # (L,) infinite where none does
    factors: np.ndarray  # (L,) its name, or ""


def compare_variances(
    clusters: tuple[ClusterCovariance, ...], weights: np.ndarray | sparse.csr_array, variances: np.ndarray
) -> RobustVariances:
    """Test the model's `variances` (L,) of the contrasts `weights` (L, C)."""
    robust = RobustVariances(
        np.ones(len(variances)), np.full(len(variances), np.inf), np.full(len(variances), "", object)
    )
    for factor, root, freedom in clusters:
        ratios = ((weights @ root.T) ** 2).sum(axis=1) / np.maximum(variances, 1e-300)
        is_larger = ratios > np.maximum(
            robust.ratios, min(chdtri(freedom, SIGNIFICANCE_LEVEL) / freedom, MAX_TOLERATED_RATIO)
        )
        robust.ratios[is_larger], robust.freedoms[is_larger], robust.factors[is_larger] = (
            ratios[is_larger],
            freedom,
            factor,
        )
    return robust


def _get_independent_units(data: StandardizedData, term: RandomTerm) -> np.ndarray:
    """Return the codes (N,) of the units between which the effects of `term` are independent."""
    if not isinstance(term, AutoregressiveTerm):
        return data.get_codes(term.factor)
    return data.groups if term.factor == ROW else np.zeros_like(data.groups)


def compute_cluster_covariances(
    data: StandardizedData, whitened: WhitenedRegression, beta: np.ndarray, root: np.ndarray
) -> tuple[ClusterCovariance, ...]:
    """Return the sandwich estimates at `beta`, given a `root` (C, C) of the inverse of the whitened Gram matrix.

    A level's score is the sum of its rows' conditional residuals times their columns, less what crossing factors fit
    of those. It is divided by √(1 − leverage) as in CR2, with the level's mean share of the columns as its leverage.
    """
    model, size, index = whitened.working.model, len(beta), data.get_order(whitened.working.model).rows
    factors = {name: data.get_codes(name)[index] for name in (GROUPS, *data.grouping_factors) if name != ROW}
    factors = {name: codes for name, codes in factors.items() if size and MIN_FREEDOM <= codes.max() < len(index) / 2}
    of_terms = [data.groups[index], *(_get_independent_units(data, term)[index] for term in model.level_terms)]
    crossing = {name: [not is_nested_in(inner, codes) for inner in of_terms] for name, codes in factors.items()}
    sums = {name: np.zeros((codes.max() + 1, 2 * size)) for name, codes in factors.items()}
    basis = np.column_stack([np.eye(size + 1, size), np.append(-beta, 1.0)])
    for chunk in iterate_fitted_effects(data, whitened, basis) if factors else ():
        residuals, fitted = chunk.residuals, [chunk.of_groups, *chunk.of_levels]
        for name, codes in factors.items():
            columns = (chunk.columns - sum(compress(fitted, crossing[name])))[:, :-1]
            levels, local = np.unique(codes[chunk.rows], return_inverse=True)
            indicators = build_indicators(local)
            sums[name][levels] += indicators @ np.hstack([columns * residuals[:, -1:], columns * residuals[:, :-1]])
    covariances = []
    for name, values in sums.items():
        scores, information = values[:, :size], np.maximum(values[:, size:], 0)
        shares = (information / np.maximum(information.sum(axis=0), 1e-300)).mean(axis=1)
        if (freedom := shares.sum() ** 2 / max(shares @ shares, 1e-300) - 1) >= MIN_FREEDOM:
            scaled = scores / np.sqrt((1 - shares[:, None]) * (1 - size / len(index)))
            covariances.append(ClusterCovariance(name, np.linalg.qr(scaled, mode="r") @ root.T @ root, float(freedom)))
    return tuple(covariances)
