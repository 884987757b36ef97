"""The score of every selection: an approximation to −2 log p(y), with B and the factors L_k integrated out.

It is a deviance at the estimate, plus the log ratio of prior to posterior volume for each block of parameters. A
parameter that the data do not identify costs nothing, and one that they do costs the log of its precision.
docs/model.md has the equation.
"""

from math import prod

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import brentq
from scipy.special import gammaln

from bayes_mmtr.inference.map.estimate import Estimate, Penalties
from bayes_mmtr.inference.map.information import compute_average_information
from bayes_mmtr.inference.map.ridge import Ridge, fit_ridge
from bayes_mmtr.inference.map.working_model import WhitenedRegression
from bayes_mmtr.model.families import StudentT
from bayes_mmtr.model.terms.kronecker import prior

SELECTION_MARGIN = 10.0  # the gain that a wider model needs: very strong evidence (Kass and Raftery 1995)
MAX_TERMS_PER_ROW = 0.75  # past it, a fit comes close to interpolating
SIZE_RATIO_SHAPE = 2.0  # each component's size is the previous one's times a Beta(this, 1) variable
LOG_SIZE_PRECISION = 2 * np.pi  # of a log size under its prior, whose density peaks at about 1


def compute_log_binomial(total: float, chosen: float) -> float:
    return float(gammaln(total + 1) - gammaln(chosen + 1) - gammaln(total - chosen + 1))


def compute_sphere_cost(curvatures: np.ndarray) -> tuple[float, float]:
    """Return −2 log E exp(−½ Σ f_j u_j²) for a uniform unit vector u, and its saddlepoint (Kume and Wood 2005).

    The smallest of the `curvatures` f must be 0. The saddlepoint acts as a prior precision of u.
    """
    size = len(curvatures)
    point = brentq(lambda t: (1 / (curvatures + t)).sum() - 1, 0.5, size + 1.0)
    totals = curvatures + point
    return float(np.log(totals / size).sum() + size - point + np.log(size * (totals**-2.0).sum())), point


def _compute_tangents(L: np.ndarray) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Return for each component the changes in vec L (Q·S, turns) from rotating it toward each later direction.

    Also return the changes (Q·S, S) from raising the log of each component's size, and those sizes.
    """
    (left, sizes, right), rank, rotations = np.linalg.svd(L), L.shape[1], []
    for s in range(rank):
        rotation = sizes[s] * left[:, None, s + 1 :] * right[s, :, None]
        rotation[..., : rank - s - 1] -= left[:, s, None, None] * (right.T * sizes)[:, s + 1 :]
        rotations.append(rotation.reshape(L.size, -1))
    return rotations, (left[:, None, :rank] * (right.T * sizes)).reshape(L.size, rank), sizes


def _compute_factor_cost(information: np.ndarray, scores: np.ndarray, slopes: tuple[np.ndarray, ...]) -> float:
    """Return the cost of components of uniform direction, given the `information` for [vec L_1, …, θ, log τ].

    Directions lie on spheres, which bounds the cost of a faint component where a Laplace approximation in L's entries
    would not (Minka 2000). A component with a positive score loses it by turning, which adds to the curvature.
    """
    information = information[:-2, :-2] - np.outer(information[:-2, -1], information[:-2, -1]) / information[-1, -1]
    cost, end, tangents, precisions = 0.0, 0, list[np.ndarray](), []
    for axis, L in enumerate(slopes):
        (rotations, stretches, sizes), own = _compute_tangents(L), slice(end, end := end + L.size)
        column_scores = np.moveaxis(scores, axis, 0).reshape(L.shape[1], -1).sum(axis=1).clip(0)
        for rotation, score in zip(rotations, column_scores[np.argsort(-(L**2).sum(axis=0))], strict=True):
            curvatures = np.maximum(np.linalg.eigvalsh(rotation.T @ information[own, own] @ rotation), 0) + score
            sphere_cost, point = compute_sphere_cost(np.append(curvatures, 0.0))
            cost += sphere_cost - np.log(curvatures + point).sum()  # the joint determinant below has that term
            precisions += [point + score] * len(curvatures)
        stretches = stretches[:, 1:] if axis else stretches  # only the factors' product has a size
        cost -= 2 * np.log(SIZE_RATIO_SHAPE * (sizes[1:] / sizes[:-1]) ** SIZE_RATIO_SHAPE).sum() + stretches.shape[
            1
        ] * np.log(2 * np.pi)
        precisions += [LOG_SIZE_PRECISION] * stretches.shape[1]
        tangents.append(np.hstack([*rotations, stretches]))
    basis = block_diag(*tangents)
    return float(cost + np.linalg.slogdet(basis.T @ information @ basis + np.diag(precisions))[1])


def count_slope_parameters(slopes: tuple[np.ndarray, ...]) -> float:
    return sum(L.shape[1] * (2 * len(L) - L.shape[1] + 1) for L in slopes) / 2


def compute_slope_cost(whitened: WhitenedRegression, estimate: Estimate) -> float:
    """Return what the Kronecker slopes add to the score, against rank 0.

    Beside isotropic slopes each of their parameters costs 2 more (Akaike 1974): the score averages over the factors,
    but an estimate commits to one set of directions, where isotropic slopes commit to none.
    """
    if not (slopes := estimate.slopes) or (term := estimate.model.slopes) is None:
        return 0.0
    information, scores = compute_average_information(
        whitened.solver, whitened.compute_residuals(estimate.beta), estimate.tau
    )
    if whitened.has_unit_scale:
        information[-1, -1] = np.inf
    elif isinstance(family := estimate.model.family, StudentT):
        information *= family.compute_information_ratios(estimate.parameters)[1]
    size = prod(map(np.linalg.norm, slopes)) * term.design_norm / term.prior_scale
    odds = prior.SLOPE_PRIOR_ODDS * prior.compute_log_size_density(size)
    odds *= prod(prior.compute_default_rank_probability(L.shape[1]) for L in slopes)
    commitment = 2 * count_slope_parameters(slopes) * bool(estimate.model.isotropic_design)
    return _compute_factor_cost(information, scores, slopes) - 2 * float(np.log(odds)) + commitment


def fit_slab(whitened: WhitenedRegression, unpenalized_count: int, beta: np.ndarray, penalties: Penalties) -> Ridge:
    """Return the fit under a normal prior of learned size on the entries of `beta` that are not zero."""
    if penalties.structure:
        return fit_ridge(whitened, unpenalized_count, penalties.structure)
    kept = np.flatnonzero(np.append((beta != 0) | (np.arange(len(beta)) < unpenalized_count), True))
    return fit_ridge(whitened._replace(gram=whitened.gram[np.ix_(kept, kept)]), unpenalized_count)


def _compute_restricted_deviance(whitened: WhitenedRegression, unpenalized_count: int, squares: float) -> float:
    gram = whitened.gram[:unpenalized_count, :unpenalized_count]
    sizes = np.sqrt(gram.diagonal()) + 1e-150  # a fold may lack a category altogether
    log_determinant = np.log(np.maximum(np.linalg.eigvalsh(gram / np.outer(sizes, sizes)), 1e-10) * sizes**2).sum()
    return float(whitened.compute_profile_deviance(squares, whitened.row_count - unpenalized_count) + log_determinant)


def score_sparse_mean(
    whitened: WhitenedRegression, unpenalized_count: int, slab: Ridge, beta: np.ndarray | None = None
) -> float:
    """Return the score under one covariance. A `beta` other than the slab's own pays for its distance from it."""
    K, entry_count = unpenalized_count, len(whitened.gram) - 1 - unpenalized_count
    squares = slab.squares if beta is None else whitened.compute_squares(beta) + slab.penalty * beta[K:] @ beta[K:]
    # Stopping at half keeps a nearly full model from being a free search, as it is in the paper's EBIC.
    search_cost = 2 * compute_log_binomial(entry_count, min(len(slab.beta) - K, entry_count // 2))
    return _compute_restricted_deviance(whitened, K, squares) + slab.log_determinant + search_cost


def score_dense_mean(whitened: WhitenedRegression, unpenalized_count: int, ridge: Ridge) -> float:
    """Return the score with every entry. A dense B could pass for what levels share, so it pays `SELECTION_MARGIN`."""
    if ridge.freedom + unpenalized_count > MAX_TERMS_PER_ROW * whitened.row_count:
        return np.inf
    return (
        _compute_restricted_deviance(whitened, unpenalized_count, ridge.squares)
        + ridge.log_determinant
        + SELECTION_MARGIN
    )
