"""The variance that the noise and each term add to a typical row."""

from typing import NamedTuple

import numpy as np

from bayes_mmtr.linalg.factors import DiagonalFactor
from bayes_mmtr.model.draws import ParameterDraws
from bayes_mmtr.model.families import Normal
from bayes_mmtr.model.terms import ClusterIntercept, GroupIntercept, IsotropicSlopes, KroneckerSlopes, RandomTerm
from bayes_mmtr.preprocessing.problem import Problem
from bayes_mmtr.preprocessing.training import Training
from bayes_mmtr.results.inference_data import compute_term_variance
from bayes_mmtr.results.predictor import Predictor

MAX_ROW_AVERAGED_DRAWS = 40


class Variances(NamedTuple):
    """In y's units. For a posterior they are means."""

    noise: float  # τ², or the noise's variance at weight 1, averaged over the rows
    intercept: float  # θ²τ²
    slopes: float  # Kronecker and isotropic together
    effect: float  # v, in Cov(vec A_i) = v · Σ2⊗Σ1
    clusters: dict[str, float]  # σ_f² by factor
    diffuse: float = 0.0  # the isotropic part of `slopes`
    terms: dict[str, float] = {}  # of those in the setting `terms`, by name  # noqa: RUF012


def _compute_row_variance(term: RandomTerm, draws: ParameterDraws, training: Training, problem: Problem) -> np.float64:
    if isinstance(factor := draws.covariance[term.name], DiagonalFactor):
        return np.mean(compute_term_variance(term, factor, draws.tau, training.designs[term.columns]))
    designs, totals = [bucket.designs[factor.columns] for bucket in problem.blocks.layout.buckets], []
    for index in range(0, len(draws.tau), 1 + len(draws.tau) // MAX_ROW_AVERAGED_DRAWS):
        factor = draws.select([index]).covariance[term.name]
        totals.append(
            draws.tau[index] ** 2 * sum(factor.compute_variances(D.reshape(-1, D.shape[-1])).sum() for D in designs)
        )
    return np.mean(totals) / problem.row_count


def compute_variances(training: Training, problem: Problem, predictor: Predictor, draws: ParameterDraws) -> Variances:
    """`draws` are on the standardised scale: all of a posterior's, or a point estimate as one."""
    model, zero, log_scales = predictor.model, np.float64(0), predictor.effects.log_scales
    by_term = {
        term.name: _compute_row_variance(term, draws, training, problem)
        for term in predictor.terms
        if term.name in draws.covariance
    }
    noise = np.mean(
        draws.tau**2 * (model.family.compute_noise_variance(draws.auxiliary) if isinstance(model.family, Normal) else 1)
    )
    effect = zero
    if model.slopes and (factor := draws.covariance.get(model.slopes.name)):
        effect = np.mean(compute_term_variance(model.slopes, factor, draws.tau, predictor.z_design))
    return Variances(
        noise=noise if log_scales is None else noise * np.exp(2 * log_scales).mean(axis=0)[training.codes].mean(),
        intercept=by_term.pop(GroupIntercept.name, zero),
        diffuse=(diffuse := by_term.pop(IsotropicSlopes.name, zero)),
        slopes=by_term.pop(KroneckerSlopes.name, zero) + diffuse,
        effect=effect,
        clusters={
            term.factor: by_term.pop(term.name) for term in model.level_terms if isinstance(term, ClusterIntercept)
        },
        terms=by_term,  # type: ignore[arg-type]
    )
