"""Updating the rows' weights: the precisions of scale mixtures, and other families' pseudo-observations.

All are variational steps, which lower one bound on the deviance. The Laplace approximation is no bound: with binary
rows and many slopes it keeps falling as the effects grow. So it only finishes a fit that has no penalties.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import minimize

from bayes_mmtr.inference.map.estimate import Estimate, Penalties
from bayes_mmtr.inference.map.working_model import WhitenedRegression, WorkingLinearModel
from bayes_mmtr.linalg.compression import iterate_group_batches, pad_batch, split_designs
from bayes_mmtr.linalg.factorization import compute_loadings
from bayes_mmtr.model.component import Parameters, ParameterTransform
from bayes_mmtr.model.pseudo_observations import PseudoObservations, build_quadrature
from bayes_mmtr.model.scale_mixture import RowWeights
from bayes_mmtr.preprocessing.problem import Problem
from bayes_mmtr.preprocessing.standardized import StandardizedData, Weighting

SKETCH_SIZE = 64
MAX_ETA_STEP = 2.0  # Newton's method overshoots where the curvature changes fast
MAX_ETA = 30.0
MAX_ETA_SD = 3.0  # past it, the quadrature's outer nodes decide the mean of exp η


class ConditionalResiduals(NamedTuple):
    """Of the whitened rows, in the user's order. Rows that are not in use have zeros."""

    values: np.ndarray  # (N,) what the effects' means leave, over τ
    leverages: np.ndarray  # (N,) the variance of the fitted values over τ²


def _sketch_coefficient_covariance(whitened: WhitenedRegression, beta: np.ndarray, penalties: Penalties) -> np.ndarray:
    """Return a root (C, k) of β's covariance over τ², or for many coefficients a random sketch of one."""
    support = np.flatnonzero(beta)
    gram, probes = whitened.add_ridge(penalties)[np.ix_(support, support)], np.eye(len(support))
    if len(gram) > SKETCH_SIZE:
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (len(gram), SKETCH_SIZE)) / np.sqrt(SKETCH_SIZE)
    root = np.zeros((len(beta), probes.shape[1]))
    root[support] = solve_triangular(np.linalg.cholesky(gram + np.diag(1e-9 * np.diag(gram))).T, probes)
    return root


class FittedEffects(NamedTuple):
    """For some whitened rows, c combinations of the columns [W, X, y], and what each term's effects fit of them."""

    rows: np.ndarray  # (r,) indices into the model's order of the rows
    columns: np.ndarray  # (r, c)
    of_groups: np.ndarray  # (r, c)
    of_levels: list[np.ndarray]  # (r, c) for each level term
    leverages: np.ndarray  # (r,) of the groups' effects

    @property
    def residuals(self) -> np.ndarray:
        return self.columns - self.of_groups - sum(self.of_levels)


def iterate_fitted_effects(
    data: StandardizedData, whitened: WhitenedRegression, basis: np.ndarray
) -> Iterator[FittedEffects]:
    """Take one pass over the rows, for the combinations in `basis` (C + 1, c)."""
    working, solver, levels, sizes = (
        whitened.working,
        whitened.solver,
        whitened.levels,
        np.bincount(data.groups[data.index]),
    )
    level_effects = levels.effects @ basis if levels else np.zeros(0)
    by_term = [level_effects * (working.levels.terms == k)[:, None] for k in range(len(working.model.level_terms))]
    compressed = working.blocks.rows @ basis - (levels.incidence.multiply(level_effects) if levels else 0)
    for bucket, factorization in zip(solver.buckets, solver.factorizations, strict=True):
        means, members = (
            factorization.compute_effect_means(bucket.gather(compressed)),
            bucket.members[bucket.members < len(sizes)],
        )
        for batch, chunks in iterate_group_batches(sizes, members, 2 * data.design_width + sum(basis.shape)):
            for chunk in chunks:
                rows = chunk[is_row := chunk >= 0]
                designs, columns = split_designs(pad_batch(working.read_rows(rows), chunk), data.group_designs)
                U = compute_loadings(bucket._replace(rows=chunk, designs=designs), solver.covariance)
                yield FittedEffects(
                    rows,
                    (columns @ basis)[is_row],
                    (U @ means[batch])[is_row],
                    [levels.incidence.design[rows] @ effects for effects in by_term] if levels else [],
                    np.vecdot(U @ factorization.effect_covariance[batch], U)[is_row],
                )


def _compute_odds(leverages: np.ndarray) -> np.ndarray:
    return leverages / np.maximum(1 - leverages, 1e-12)


def compute_conditional_residuals(
    data: StandardizedData, working: WorkingLinearModel, estimate: Estimate, penalties: Penalties | None = None
) -> ConditionalResiduals:
    """Take one pass over the rows. Given its `penalties`, β counts in the leverages.

    A leverage h has the odds h / (1 − h): the variance of the row's effects given the other rows, over the noise's.
    Those of the level terms are added as if each term were the only one that is not known.
    """
    whitened, index = working.whiten(estimate.parameters), data.get_order(working.model).rows
    levels = whitened.levels
    basis = np.append(-estimate.beta, 1.0)[:, None]  # the residual, then the directions in which β is uncertain
    if penalties is not None:
        basis = np.hstack(
            [basis, np.pad(_sketch_coefficient_covariance(whitened, estimate.beta, penalties), ((0, 1), (0, 0)))]
        )
    values, leverages, of_beta = np.zeros((3, len(index)))
    for chunk in iterate_fitted_effects(data, whitened, basis):
        rows, remainder, leverages[chunk.rows] = chunk.rows, chunk.residuals, chunk.leverages
        values[rows], of_beta[rows] = remainder[:, 0], (remainder[:, 1:] ** 2).sum(axis=1)
    if levels:
        variances, odds = levels.precision.compute_marginal_variances(), _compute_odds(leverages)
        squares = levels.incidence.design.power(2)
        for k in range(len(working.model.level_terms)):
            odds += _compute_odds(squares @ (variances * (working.levels.terms == k)))
        leverages = odds / (1 + odds)
    in_user_order = np.zeros((2, len(data.groups)))
    in_user_order[:, index] = values / estimate.tau, np.clip(leverages + of_beta, 0, 1)
    return ConditionalResiduals(*in_user_order)


def _fit_family_parameters(
    data: StandardizedData, estimate: Estimate, eta: np.ndarray, variances: np.ndarray, is_laplace: bool
) -> Parameters:
    """Return the family's parameters with the highest mean log likelihood, or Laplace approximation."""
    family, variances = estimate.model.family, variances[data.index]
    if not (transform := ParameterTransform(family.get_priors())).size:
        return {}
    y, trials, offset, weights = (values[data.index] for values in data.observations)
    nodes, node_weights = build_quadrature(eta[data.index] + offset, variances, is_laplace)

    def compute_loss(point: np.ndarray) -> float:
        parameters = transform.constrain(point)
        of_determinant = (
            variances * family.compute_derivatives(y, nodes[0], parameters, trials)[1] / 2 if is_laplace else 0
        )
        return weights @ (of_determinant - node_weights @ family.compute_log_density(y, nodes, parameters, trials))

    start, options = transform.unconstrain(estimate.parameters), {"ftol": 1e-11, "gtol": 1e-4, "eps": 1e-6}
    bounds = [family.parameter_bounds] * transform.size
    return transform.constrain(minimize(compute_loss, start, method="L-BFGS-B", bounds=bounds, options=options).x)


def with_pseudo_observations(
    data: StandardizedData, estimate: Estimate, eta: np.ndarray, variances: np.ndarray, is_laplace: bool
) -> Estimate:
    family = estimate.model.family
    parameters = {name: estimate.parameters[name] for name in family.get_priors()}
    pseudo = PseudoObservations.from_moments(family, parameters, data.observations, eta, variances, is_laplace)
    return estimate._replace(weighting=Weighting({}, pseudo))


def _update_pseudo_observations(
    problem: Problem, working: WorkingLinearModel, estimate: Estimate, hold_parameters: bool
) -> Estimate:
    """Take one Newton step of η.

    A larger variance raises the curvature, which lowers the next variance. Laplace's determinant also has a curvature
    in η, which the step leaves out. Both grow with the variance and would cause oscillation, so the steps are damped.
    """
    data, previous = problem.data, estimate.weighting.pseudo_observations
    assert previous is not None
    if previous.is_laplace:  # the mode is found without the determinant's gradient
        working = WorkingLinearModel.from_estimate(
            problem, with_pseudo_observations(data, estimate, previous.eta, 0 * previous.eta, True)
        )
    pseudo, (residuals, leverages) = (
        working.weighting.pseudo_observations,
        compute_conditional_residuals(data, working, estimate),
    )
    assert pseudo is not None
    step, offset = np.zeros(len(pseudo.eta)), data.observations.offset
    step[data.index] = np.clip(
        pseudo.response - residuals / np.sqrt(pseudo.weights) - pseudo.eta, -MAX_ETA_STEP, MAX_ETA_STEP
    )[data.index]
    eta = np.clip(pseudo.eta + step + offset, -MAX_ETA, MAX_ETA) - offset
    variances = np.minimum(leverages / pseudo.weights, np.inf if previous.is_laplace else MAX_ETA_SD**2)
    damping = 1 + np.maximum(previous.variances, variances) / 2
    variances = previous.variances + (variances - previous.variances) / damping
    eta = previous.eta + (eta - previous.eta) / damping if previous.is_laplace else eta
    if not hold_parameters:
        estimate = estimate.with_parameters(_fit_family_parameters(data, estimate, eta, variances, previous.is_laplace))
    return with_pseudo_observations(data, estimate, eta, variances, previous.is_laplace)


def update_weighting(
    problem: Problem,
    working: WorkingLinearModel,
    estimate: Estimate,
    penalties: Penalties | None,
    hold_parameters: bool = False,
) -> Estimate:
    """Return `estimate` with the next weights, and with the parameters of the family and the scale mixtures refitted.

    Without β's leverage, which needs the `penalties`, β could fit one group exactly and take its noise to zero.
    """
    if not estimate.model.family.has_residual_scale:
        return _update_pseudo_observations(problem, working, estimate, hold_parameters)
    data, weighting, parameters = problem.data, estimate.weighting, dict(estimate.parameters)
    residuals, leverages = compute_conditional_residuals(data, working, estimate, penalties)
    squares = (residuals**2 + leverages) / weighting.compute_precisions()
    for mixture in estimate.model.scale_mixtures:
        own_squares = (squares * weighting.compute_precisions(excluded=mixture.name))[data.index]
        fitted, own_parameters = mixture.fit_weights(own_squares, data.groups[data.index], parameters, hold_parameters)
        weights = RowWeights(np.ones(len(squares)), np.zeros(len(squares)))
        weights.precisions[data.index], weights.deviances[data.index] = fitted
        weighting, parameters = Weighting(weighting.mixtures | {mixture.name: weights}), parameters | own_parameters
    return estimate._replace(parameters=parameters, weighting=weighting)
