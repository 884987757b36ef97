"""Quasi-Newton optimisation of the covariance parameters that AECM's cycles hold: each term's size and shape, and ρ."""

from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from bayes_mmtr.inference.map.estimate import SLOPES, Estimate
from bayes_mmtr.linalg.factors import MATRIX_COLUMNS
from bayes_mmtr.model.component import Parameters, ParameterTransform
from bayes_mmtr.model.terms import GROUPS, RandomTerm
from bayes_mmtr.preprocessing.problem import Problem

RHO_MARGIN = 1e-6  # from the ends of its range
MAX_LOG_VARIANCE = 28.0  # of 1 + a variance ratio times its rows
# The same beside level effects, whose elimination has a rounding error of the product of two ratios.
MAX_CROSSED_LOG_VARIANCE = 17.0
MAX_SHAPE_PARAMETER = 8.0  # unconstrained
CORRELATION_INFORMATION = 0.1  # about what one level of an autoregressive term says of logit ρ
DIFFERENCE_STEP = 1e-5
MAX_SCORING_STEPS = 10


class _Coordinates(NamedTuple):
    """Some parameters, on a scale where the deviance has a curvature near `freedom`."""

    start: np.ndarray
    freedom: float
    bounds: Any
    to_parameters: Callable[[np.ndarray], Parameters]


def count_effects(problem: Problem, term: RandomTerm) -> int:
    """Return how many of a term's effects the rows can inform."""
    data = problem.data
    level_count = (
        problem.group_count if term.factor == GROUPS else len(np.unique(data.grouping_factors[term.factor][data.index]))
    )
    return min(problem.row_count, level_count * prod(term.shape))


def compute_effect_information(problem: Problem, term: RandomTerm, total_weight: float) -> float:
    """Return the precision over 1/τ² with which its own rows determine one of a term's effects."""
    entry_scale = problem.context.entry_scale / problem.context.row_scale if term.columns == MATRIX_COLUMNS else 1.0
    return total_weight * entry_scale**2 * prod(term.shape) / count_effects(problem, term)


def _list_coordinates(problem: Problem, start: Estimate, total_weight: float, hold_levels: bool) -> list[_Coordinates]:
    model, parameters, coordinates = start.model, start.parameters, []
    for term in model.group_terms if hold_levels else model.random_terms:
        if term.name == SLOPES:
            continue
        information, count = compute_effect_information(problem, term, total_weight), count_effects(problem, term)

        def to_sd(point: np.ndarray, name: str = term.name, information: float = information) -> Parameters:
            return {name: np.sqrt(np.expm1(max(point[0], 0)) / information)}

        bounds = 0, MAX_CROSSED_LOG_VARIANCE if model.level_terms else MAX_LOG_VARIANCE
        coordinates.append(_Coordinates(np.log1p([parameters[term.name] ** 2 * information]), count, bounds, to_sd))
        if (transform := ParameterTransform(term.get_shape_priors())).size:
            shape_bounds = -MAX_SHAPE_PARAMETER, MAX_SHAPE_PARAMETER
            freedom = problem.group_count if term.factor == GROUPS else max(count * CORRELATION_INFORMATION, 1.0)
            coordinates.append(
                _Coordinates(transform.unconstrain(parameters), freedom, shape_bounds, transform.constrain)
            )
    if slopes := start.slopes:

        def to_slopes(point: np.ndarray) -> Parameters:
            return {SLOPES: tuple(L * np.exp(point[0] / len(slopes)) for L in slopes)}

        coordinates.append(_Coordinates(np.zeros(1), 2 * problem.group_count, (-3, 3), to_slopes))
    if model.serial:
        limits = model.serial.min_rho + RHO_MARGIN, 1 - RHO_MARGIN
        point, rho_bounds = np.arctanh(np.clip([parameters["rho"]], *limits)), np.arctanh(limits)
        coordinates.append(
            _Coordinates(point, problem.row_count, rho_bounds, lambda point: {"rho": float(np.tanh(point[0]))})
        )
    return coordinates


def optimize_variances(
    problem: Problem,
    start: Estimate,
    total_weight: float,
    compute_deviance: Callable[[Estimate], float],
    tol: float,
    hold_levels: bool,
) -> Estimate:
    """Return `start` with the lowest deviance, to within about `tol`.

    `total_weight` is the sum of the rows' precisions. The random intercept and the slopes' overall size move too, since
    they trade off against the others.
    """
    coordinates = _list_coordinates(problem, start, total_weight, hold_levels)
    sizes = [len(each.start) for each in coordinates]
    units = np.repeat([each.freedom**0.5 for each in coordinates], sizes)
    initial = np.concatenate([each.start for each in coordinates]) * units
    bounds = np.repeat([each.bounds for each in coordinates], sizes, axis=0) * units[:, None]

    def build_estimate(point: np.ndarray) -> Estimate:
        pairs = zip(coordinates, np.split(point / units, np.cumsum(sizes)[:-1]), strict=True)
        return start.with_parameters(
            {name: value for each, part in pairs for name, value in each.to_parameters(part).items()}
        )

    @cache
    def evaluate_at(*point: float) -> float:
        return compute_deviance(build_estimate(np.array(point)))

    def differentiate(point: np.ndarray) -> tuple[float, np.ndarray]:
        here = evaluate_at(*point)
        gradient = [evaluate_at(*point + step) - here for step in DIFFERENCE_STEP * np.eye(len(point))]
        return here - evaluate_at(*first), np.array(gradient) / DIFFERENCE_STEP

    # A variance with ν degrees of freedom has the deviance ν(x + s·exp(−x)) in its log. Far from the optimum, a
    # quadratic is a poor guide to that, so Fisher scoring goes first.
    best = first = np.clip(initial, *bounds.T)
    for _ in range(MAX_SCORING_STEPS):
        scored = np.clip(best + units * np.log(np.maximum(1 - differentiate(best)[1] / units, 0.1)), *bounds.T)
        if np.abs(scored - best).max() < 1 or not evaluate_at(*scored) < evaluate_at(*best):
            break
        best = scored
    best = minimize(
        differentiate,
        best,
        method="L-BFGS-B",
        jac=True,
        bounds=bounds,
        options={"ftol": tol, "gtol": tol**0.5, "maxiter": 50},
    ).x
    return start if np.array_equal(best, initial) else build_estimate(best)
