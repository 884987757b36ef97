"""Ridge regression by marginal likelihood: a dense B, and the pilot estimate of the adaptive lasso."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve
from scipy.linalg.lapack import dpstrf

from bayes_mmtr.inference.map.estimate import RidgeStructure
from bayes_mmtr.inference.map.working_model import WhitenedRegression
from bayes_mmtr.model.priors import GaussianPrior

RIDGE_GRID = np.geomspace(1e-12, 1.0, 121)  # fractions of the Gram matrix's largest eigenvalue
MIN_RELATIVE_VARIANCE = 1e-8  # of any direction of B under a `GaussianPrior`, so that it has a precision


def _compute_eigenpairs(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-zero eigenpairs. A pivoted Cholesky factor makes the cost depend on the rank of `gram`."""
    if not gram.size:
        return np.zeros(0), gram
    upper, pivots, rank, _ = dpstrf(gram)
    root = np.triu(upper[:rank])[:, np.argsort(pivots)]
    values, vectors = np.linalg.eigh(root @ root.T)
    kept = values > 1e-14 * values.max(initial=0)
    return values[kept], root.T @ (vectors[:, kept] / np.sqrt(values[kept]))


def _project_out(whitened: WhitenedRegression, unpenalized_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gram matrix of [X, y] without the unpenalised terms, and the regression on those."""
    K, regression = unpenalized_count, whitened.regress_on_unpenalized(unpenalized_count)
    return whitened.gram[K:, K:] - whitened.gram[K:, :K] @ regression, regression


class Ridge(NamedTuple):
    """Ridge regression, averaged over the penalty κ with weights from its marginal likelihood."""

    beta: np.ndarray  # (C,)
    tau: float
    penalty: float  # κ, the geometric mean
    squares: float  # the sum of squares at κ, with the penalty
    log_determinant: float  # log det(I + XᵀX / κ)
    freedom: float  # the effective number of entries
    structure: RidgeStructure | None


def fit_ridge(whitened: WhitenedRegression, unpenalized_count: int, structure: RidgeStructure | None = None) -> Ridge:
    projected, regression = _project_out(whitened, unpenalized_count)
    gram, scores, freedom = projected[:-1, :-1], projected[:-1, -1], whitened.row_count - unpenalized_count
    values, vectors = _compute_eigenpairs(structure.root.T @ gram @ structure.root if structure else gram)
    vectors = structure.root @ vectors if structure else vectors
    scores, floor = vectors.T @ scores, 1e-14 * whitened.gram[-1, -1]
    penalties = RIDGE_GRID[:, None] * max(values.max(initial=0), 1e-300)
    squares = np.maximum(projected[-1, -1] - (scores**2 / (values + penalties)).sum(axis=1), floor)
    deviances = whitened.compute_profile_deviance(squares, freedom) + np.log1p(values / penalties).sum(axis=1)
    # With more entries than rows the likelihood is flat as τ → 0, so the larger penalties are favoured among equals.
    deviances -= np.log(RIDGE_GRID)
    weights = np.exp((deviances.min() - deviances) / 2)
    weights /= weights.sum()
    b, penalty = vectors @ (weights @ (scores / (values + penalties))), np.exp(weights @ np.log(penalties[:, 0]))
    return Ridge(
        beta=np.append(regression[:, -1] - regression[:, :-1] @ b, b),
        tau=float(np.sqrt(whitened.estimate_variance(weights @ squares, freedom))),
        penalty=float(penalty),
        squares=float(max(projected[-1, -1] - (scores**2 / (values + penalty)).sum(), floor)),
        log_determinant=float(np.log1p(values / penalty).sum()),
        freedom=float((values / (values + penalty)).sum()),
        structure=structure,
    )


def fit_structure(whitened: WhitenedRegression, unpenalized_count: int, prior: GaussianPrior) -> RidgeStructure:
    """Return the covariance of B's entries at the mode of `prior`'s parameters, with a mean variance of 1."""
    gram = _project_out(whitened, unpenalized_count)[0]
    basis = prior.solve_mode(gram, whitened.row_count - unpenalized_count, whitened.has_unit_scale)
    root = np.linalg.cholesky(
        basis @ basis.T * len(basis) / (basis**2).sum() + MIN_RELATIVE_VARIANCE * np.eye(len(basis))
    )
    return RidgeStructure(root, cho_solve((root, True), np.eye(len(root))))


def compute_adaptive_weights(pilot: Ridge, unpenalized_count: int, previous: np.ndarray) -> np.ndarray:
    """Return w_j = τ / |b_j| (Zou 2006), from the larger of the `pilot` estimate and a `previous` one.

    An entry then enters the model about where its squared z-score passes Nλ_B, and large entries are barely shrunk.
    """
    weights = pilot.tau / np.maximum(np.maximum(np.abs(pilot.beta), np.abs(previous)), 1e-100 * pilot.tau)
    weights[:unpenalized_count] = 0
    return weights
