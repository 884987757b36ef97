"""A split-half test of the groups' slopes on Z.

Real slopes are the same in the first and the second half of a group's rows. Noise that the model lacks, of short range
or with a variance that depends on Z, can be fitted by slopes too, but independent slopes for each half fit it better.
"""

from dataclasses import replace
from math import prod

import numpy as np

from bayes_mmtr.inference.map.estimate import SLOPES, Candidate, Estimate, find_best_candidate
from bayes_mmtr.inference.map.fitter import ModeFitter
from bayes_mmtr.inference.map.ranks import FitsByRank
from bayes_mmtr.inference.map.score import SELECTION_MARGIN
from bayes_mmtr.linalg.factors import MATRIX_COLUMNS, Columns
from bayes_mmtr.model.terms import IsotropicSlopes
from bayes_mmtr.preprocessing.problem import Problem
from bayes_mmtr.preprocessing.times import compute_row_ranks

MIN_GROUP_SIZE = 4  # of a typical row's group. Slopes of halves of one row are only a variance that depends on Z
SPLIT_COLUMNS: Columns = ("X", "half")
REPLICATION_MARGIN = 4.0  # the gain in the score that shows a shared part: two standard errors
SIZE_STEP, MAX_STEP_COUNT = 1.2, 6  # halves have fewer rows, so their slopes may be larger


def _split_slopes_by_half(problem: Problem, correlation: float) -> Problem:
    """Return `problem` with Z's entries twice, so that the slopes of a group's two halves have this `correlation`."""
    data, sizes = problem.data, np.bincount(problem.data.groups)
    is_late = compute_row_ranks(data.groups, data.time) >= (np.cumsum(sizes) - sizes // 2)[data.groups]
    loadings = np.array([[1.0, 0.0], [correlation, np.sqrt(1 - correlation**2)]])[1 * is_late]

    def read_design(columns: Columns, index: np.ndarray) -> np.ndarray:
        if columns != SPLIT_COLUMNS:
            return data.read_design(columns, index)
        return (loadings[index, :, None] * data.read_design(MATRIX_COLUMNS, index)[:, None]).reshape(len(index), -1)

    widths = dict(data.group_designs)
    widths[SPLIT_COLUMNS] = 2 * widths.pop(MATRIX_COLUMNS)
    return problem.with_data(replace(data, read_design=read_design, group_designs=widths))


def _with_isotropic_slopes(problem: Problem, estimate: Estimate) -> Estimate:
    """Return `estimate` with isotropic slopes of the same total variance in place of its own."""
    term = IsotropicSlopes().with_context(problem.context)
    variance = (
        prod(np.sum(L**2) for L in estimate.slopes) / prod(term.shape) + estimate.parameters.get(term.name, 0.0) ** 2
    )
    return estimate.with_component(term, True).with_parameters({SLOPES: (), term.name: np.sqrt(variance)})


def score_split_slopes(selector: ModeFitter, fit: Candidate, correlation: float) -> float:
    """Return the best score of slopes for each half with the shape of those in `fit`, and with this `correlation`."""
    estimate, split = fit.estimate, ModeFitter(_split_slopes_by_half(selector.problem, correlation), selector.grids)
    halves = [
        term.replace(columns=SPLIT_COLUMNS, shape=(2, *term.shape)) if term in estimate.slope_terms else term
        for term in estimate.model.terms
    ]
    best, model = np.inf, replace(estimate.model, terms=tuple(halves))
    for size in SIZE_STEP ** np.arange(MAX_STEP_COUNT):
        parameters = {
            term.name: (size * np.eye(2), *estimate.slopes)
            if term.name == SLOPES
            else size * estimate.parameters[term.name]
            for term in estimate.slope_terms
        }
        if not (score := split.score_mean(estimate._replace(model=model).with_parameters(parameters), fit)) < best:
            break
        best = score
    return best


def _fails_to_replicate(selector: ModeFitter, fit: Candidate, threshold: float) -> bool:
    """Return whether independent halves score below `threshold` and equal halves, and about as well as a mixture."""
    return (
        (independent := score_split_slopes(selector, fit, 0.0)) < threshold
        and independent < score_split_slopes(selector, fit, 1.0)
        and independent < score_split_slopes(selector, fit, 0.5) + REPLICATION_MARGIN
    )


def contradicts_slopes(selector: ModeFitter, fits: FitsByRank) -> bool:
    """Return whether the best slopes in `fits` could be chosen, but do not replicate. Unordered rows cannot be split.

    A component's direction was fitted to agree between the halves, so isotropic slopes are tested as well.
    """
    data, with_slopes = selector.problem.data, [fit for fit in fits.fits.values() if fit.estimate.slope_terms]
    if data.time is None or not with_slopes or np.median(np.bincount(data.groups)[data.groups]) < MIN_GROUP_SIZE:
        return False
    fit = find_best_candidate(with_slopes)
    if fit.estimate.model.custom_terms or fit.score > fits.best.score + SELECTION_MARGIN / 2:
        return False
    # Slopes that do not score best themselves are only ruled out by very strong evidence for independent halves.
    deviance = selector.score_mean(fit.estimate, fit)
    threshold = (
        deviance if fit.score == fits.best.score else deviance - (fit.score - fits.best.score) - SELECTION_MARGIN
    )
    if _fails_to_replicate(selector, fit, threshold):
        return True
    if not fit.estimate.slopes:
        return False
    isotropic = fit._replace(estimate=_with_isotropic_slopes(selector.problem, fit.estimate))
    return _fails_to_replicate(selector, isotropic, threshold + selector.compute_slope_cost(fit.estimate))
