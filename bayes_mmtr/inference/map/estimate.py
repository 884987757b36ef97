"""The records of a point estimate and of its penalties."""

from collections.abc import Callable, Iterable
from math import inf, isnan
from typing import Any, NamedTuple, Protocol

import numpy as np

from bayes_mmtr.linalg.factors import RelativeCovariance
from bayes_mmtr.model.component import Parameters
from bayes_mmtr.model.model import Model
from bayes_mmtr.model.priors import GaussianPrior
from bayes_mmtr.model.terms import GroupIntercept, KroneckerSlopes, RandomTerm, SerialCorrelation
from bayes_mmtr.preprocessing.problem import Problem
from bayes_mmtr.preprocessing.standardized import Weighting

SLOPES, INTERCEPT = KroneckerSlopes.name, GroupIntercept.name  # the terms that AECM's cycles update
INITIAL_LEVEL_SD = 0.5  # over τ

type ProgressCallback = Callable[[], object]  # called after each fit


def build_covariance(terms: Iterable[RandomTerm], parameters: Parameters) -> RelativeCovariance:
    """Return the factors of `terms`. Kronecker slopes of rank 0 have none."""
    return {term.name: term.build_factor(parameters) for term in terms if term.name != SLOPES or parameters[SLOPES]}


def initialize_parameters(model: Model, known: Parameters) -> Parameters:
    """Return the `known` parameters that `model` has, and starting values for its others.

    A scale mixture's parameters are set by its first reweighting.
    """
    starts: Parameters = {SLOPES: ()}
    for component in model.components:
        if isinstance(component, SerialCorrelation):
            starts["rho"] = component.initial_rho
        elif isinstance(component, RandomTerm) and component.name != SLOPES:
            starts |= {component.name: INITIAL_LEVEL_SD * (component in model.level_terms)}
            starts |= component.get_initial_shape()
        elif component in model.scale_mixtures:
            starts |= {name: known[name] for name in component.get_priors() if name in known}
        elif component is model.family:
            starts |= model.family.get_initial_parameters()
    return starts | {name: value for name, value in known.items() if name in starts}


class RidgeStructure(NamedTuple):
    """The covariance of B's entries under a `GaussianPrior`, up to a factor."""

    root: np.ndarray  # (P, P) its Cholesky factor
    precision: np.ndarray  # (P, P)


class Penalties(NamedTuple):
    lambda_b: float
    lambda_l: float
    weights: np.ndarray  # (C,) w_j, which multiply λ_B; 0 for an unpenalised term
    tau_power: float = 0.0  # ν, in the prior p(τ) ∝ τ^ν
    ridge: float = 0.0  # κ, which adds κ‖b‖² to the sum of squares
    structure: RidgeStructure | None = None  # the metric of that norm, if it is not the identity

    def build_ridge_matrix(self) -> np.ndarray:
        """Return what the ridge adds to the Gram matrix of [W, X, y]."""
        matrix = np.diag(np.append(self.weights > 0, False) * self.ridge)
        if self.structure:
            entries = slice(-1 - len(self.structure.root), -1)
            matrix[entries, entries] = self.ridge * self.structure.precision
        return matrix

    def compute_ridge_squares(self, beta: np.ndarray) -> float:
        b = beta[self.weights > 0]
        return float(self.ridge * (b @ (self.structure.precision @ b if self.structure else b)))


class Estimate(NamedTuple):
    """A fit, on the model's scale."""

    model: Model
    beta: np.ndarray  # (C,)
    tau: float
    # Each random term's SD over τ under its name, the tuple of the L_k under `SLOPES`, and all other sites.
    parameters: Parameters
    weighting: Weighting
    nll: float = inf
    iteration_count: int = 0
    converged: bool = True

    @classmethod
    def from_problem(cls, problem: Problem) -> Estimate:
        """Return the start of every fit: B = 0, and no effects of the groups."""
        parameters = initialize_parameters(problem.model, {})
        weighting = problem.data.initialize_weighting(problem.model, parameters)
        return cls(problem.model, np.zeros(problem.coefficient_count), 1.0, parameters, weighting)

    @property
    def support_size(self) -> int:
        return int(np.count_nonzero(self.beta))

    @property
    def slopes(self) -> tuple[np.ndarray, ...]:
        """The L_k (Q_k, rank_k), or none at rank 0."""
        return self.parameters[SLOPES]

    @property
    def slope_terms(self) -> list[RandomTerm]:
        """The groups' terms on Z, without Kronecker slopes of rank 0."""
        return [
            term for term in self.model.group_terms if term.is_group_slopes and (term.name != SLOPES or self.slopes)
        ]

    @property
    def has_variance_parameters(self) -> bool:
        """Whether the model has covariance parameters that AECM's cycles do not update."""
        return bool(self.model.serial) or any(term.name not in (SLOPES, INTERCEPT) for term in self.model.random_terms)

    def get_ranks(self, axis_count: int) -> tuple[int, ...]:
        return tuple(L.shape[1] for L in self.slopes) or (0,) * axis_count

    def with_parameters(self, changes: Parameters) -> Estimate:
        return self._replace(parameters=self.parameters | changes)

    def with_component(self, component: Any, is_present: bool) -> Estimate:
        model = self.model.with_component(component, is_present)
        mixtures = {name: weights for name, weights in self.weighting.mixtures.items() if name in model.names}
        weighting = (
            self.weighting
            if len(mixtures) == len(self.weighting.mixtures)
            else self.weighting._replace(mixtures=mixtures)
        )
        return self._replace(model=model, parameters=initialize_parameters(model, self.parameters), weighting=weighting)


class RankPosterior(NamedTuple):
    """The approximate posterior probabilities of the ranks that were fitted."""

    estimates: tuple[Estimate, ...]  # the best fit at each choice of ranks, rank 0 first
    probabilities: np.ndarray  # (estimates,)
    unlocated_probability: float  # of slopes that are near none of those modes


class Candidate(NamedTuple):
    penalties: Penalties
    estimate: Estimate
    score: float = np.nan
    rank_posterior: RankPosterior | None = None


def find_best_candidate(candidates: Iterable[Candidate]) -> Candidate:
    """Return the one with the lowest score. Ties go to the larger penalties, and an undefined score loses."""
    return min(
        candidates, key=lambda c: (inf if isnan(c.score) else c.score, -c.penalties.lambda_b, -c.penalties.lambda_l)
    )


class PenaltyGrids(NamedTuple):
    """The penalties to try. None takes them from the data."""

    lambda_b: np.ndarray | None = None
    lambda_l: np.ndarray | None = None
    penalty: str | GaussianPrior = "lasso"  # on B: "lasso", "ridge", "auto" for whichever scores better, or a prior


class Strategy(Protocol):
    """The default search, or the paper's grid."""

    def search(
        self, problem: Problem, grids: PenaltyGrids, n_jobs: int | None, on_fit: ProgressCallback
    ) -> tuple[Problem, list[Candidate]]:
        """Return `problem` with its model selected, and a fit for every pair of penalties."""

    def finalize(self, problem: Problem, grids: PenaltyGrids, chosen: Candidate) -> Candidate:
        """Return the fit to report."""

    def compute_factor_rates(self, problem: Problem, chosen: Candidate) -> np.ndarray:
        """Return the rates (d,) of the group Laplace priors on the factors' columns."""
