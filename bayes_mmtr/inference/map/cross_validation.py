"""Scoring candidates on held-out groups, and on the held-out levels of each other factor."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import numpy as np
from joblib import Parallel, delayed

from bayes_mmtr.inference.map.estimate import (
    Candidate,
    Estimate,
    PenaltyGrids,
    ProgressCallback,
    Strategy,
    find_best_candidate,
)
from bayes_mmtr.inference.map.reweighting import update_weighting
from bayes_mmtr.inference.map.working_model import WhitenedRegression, WorkingLinearModel
from bayes_mmtr.model.terms import ROW
from bayes_mmtr.preprocessing.problem import Problem
from bayes_mmtr.runtime import float64

DEFAULT_FOLD_COUNT = 10
MAX_REWEIGHTINGS = 30
NLL_TOLERANCE = 0.01


def list_splitter_folds(splitter: Any, X: np.ndarray, y: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    """Return the mask (N,) of test rows in each split of a scikit-learn `splitter`. All the other rows train."""
    folds = []
    for train, test in splitter.split(X, y, groups):
        folds.append(np.isin(np.arange(len(y)), test))
        if not 0 < len(test) < len(y) or not np.array_equal(np.unique(train), np.flatnonzero(~folds[-1])):
            raise ValueError(
                "cv must train on all the rows that it does not test on. For other splits, use GridSearchCV."
            )
    return folds


def draw_folds(problem: Problem, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the mask (N,) of each fold. Rows that share a level share its effect, so each factor has its own folds."""
    if problem.group_count < 3:
        raise ValueError(f"criterion='cv' needs at least 3 groups, not {problem.group_count}.")
    folds, names = [], [name for name in problem.model.factor_names if name != ROW]
    for codes in (problem.data.groups, *(problem.data.grouping_factors[name] for name in names)):
        assignments = rng.permutation(codes.max() + 1) % count
        folds += [assignments[codes] == k for k in np.unique(assignments) if len(assignments) > 2]
    return folds


def _whiten_at(problem: Problem, estimate: Estimate) -> WhitenedRegression:
    """Return the rows of `problem` under the parameters of `estimate`, with their weights fitted to those alone."""
    estimate, previous = estimate._replace(weighting=Estimate.from_problem(problem).weighting), np.inf
    working = WorkingLinearModel.from_estimate(problem, estimate)
    for _ in range(MAX_REWEIGHTINGS * estimate.model.is_reweighted):
        estimate = update_weighting(problem, working, estimate, None, hold_parameters=True)
        working = WorkingLinearModel.from_estimate(problem, estimate)
        if (
            abs(previous - (previous := working.whiten(estimate.parameters).compute_nll(estimate.beta, estimate.tau)))
            < NLL_TOLERANCE
        ):
            break
    return working.whiten(estimate.parameters)


@float64
def score_fold(
    problem: Problem, fold: np.ndarray, strategy: Strategy, grids: PenaltyGrids
) -> dict[tuple[float, float], float]:
    """Return by pair of penalties the deviance of `fold` given the other rows: that of all rows, less theirs.

    Every parameter and weight comes from the other rows. A held-out row's own weight is part of its deviance.
    """
    training, deviances = problem.select_rows(~fold), {}
    candidates = strategy.search(training, grids, 1, lambda: None)[1]
    for _, group in groupby(
        candidates, lambda each: id(each.estimate.parameters)
    ):  # a lasso path shares one covariance
        path = list(group)
        everything, seen = (_whiten_at(each, find_best_candidate(path).estimate) for each in (problem, training))
        for penalties, fit, *_ in path:
            deviances[penalties[:2]] = 2 * (
                everything.compute_nll(fit.beta, fit.tau) - seen.compute_nll(fit.beta, fit.tau)
            )
    return deviances


def cross_validate(
    problem: Problem,
    candidates: list[Candidate],
    penalty: Any,
    folds: Iterable[np.ndarray],
    strategy: Strategy,
    n_jobs: int | None,
    on_fold: ProgressCallback,
) -> np.ndarray:
    """Return each candidate's marginal deviance on the held-out rows. Every fold finds its own weights and ranks."""
    pairs = [candidate.penalties[:2] for candidate in candidates]
    lambda_b, lambda_l = (np.unique(values) for values in zip(*pairs, strict=True))
    penalty = penalty if penalty != "auto" else "ridge" if candidates[0].penalties.ridge else "lasso"
    tasks = (delayed(score_fold)(problem, fold, strategy, PenaltyGrids(lambda_b, lambda_l, penalty)) for fold in folds)
    totals = np.zeros(len(pairs))
    for deviances in Parallel(n_jobs, prefer="threads", return_as="generator")(tasks):
        totals += [deviances[pair] for pair in pairs]
        on_fold()
    return totals
