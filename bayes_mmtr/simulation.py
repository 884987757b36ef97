"""Simulated data with the truth attached, in the designs of Hultman and Srivastava (2025) or any other shape."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np
import pandas as pd

from bayes_mmtr.linalg.whitening import WhiteningOperator
from bayes_mmtr.model.families import FAMILIES

CASE_SHAPES = {1: (5, 5), 2: (10, 10)}
COEFFICIENT_VALUES = np.delete(np.arange(-10, 10.5, 0.5), 20)  # −10, −9.5, …, 10 without 0


@dataclass(frozen=True)
class Truth:
    """The parameters behind simulated data, named like an estimator's attributes."""

    coef: np.ndarray  # B
    intercept: float
    covariate_coef: np.ndarray  # (K,)
    tau2: float  # τ²
    factors: list[np.ndarray]  # L_k (Q_k, rank_k)
    covariances: list[np.ndarray]  # Σ_k, of unit trace
    effect_variance: float  # v, with Cov(vec A_i) = v · Σ2⊗Σ1
    intercept_variance: float
    ranks: tuple[int, ...]
    random_effects: np.ndarray  # A_i (n, Q1, …, Qd)
    random_intercepts: np.ndarray  # (n,)
    cluster_effects: dict[str, np.ndarray]  # by factor and level
    noise_scales: np.ndarray  # s_i (n,)
    eta: np.ndarray  # (N,) the linear predictor, with every effect
    slope_effects: dict[tuple[str, str], np.ndarray]  # by (factor, term): (levels,), or (levels, Q1, …, Qd) for "X"
    serial_effects: np.ndarray  # (N,)
    time_effects: np.ndarray  # (T,) by `time`, where T is the largest group's size
    row_effects: np.ndarray  # (N,)
    variance_components: pd.Series  # by (factor, term), without the Kronecker slopes and the zero variances


@dataclass(frozen=True)
class Simulation:
    """Arguments for `fit`, and their truth."""

    X: np.ndarray  # (N, P1, …, Pd)
    y: np.ndarray  # (N,)
    groups: np.ndarray  # (N,) 0..n − 1
    Z: np.ndarray  # X itself unless `z_shape` was given
    covariates: np.ndarray | None  # (N, K)
    truth: Truth
    clusters: dict[str, np.ndarray] | None = None  # (N,) by factor
    time: np.ndarray | None = None  # (N,) 0, 1, … in each group, with serial correlation or a time effect
    trials: np.ndarray | None = None  # (N,) for the binomial, if more than 1


def _draw_factor(rng: np.random.Generator, rows: int, rank: int) -> np.ndarray:
    """Return Uniform(−1, 1) entries, scaled so that the singular values multiply to 1."""
    L = rng.uniform(-1, 1, (rows, rank))
    return L / np.linalg.det(L.T @ L) ** (0.5 / rank) if rank else L


def _autocorrelate(innovations: np.ndarray, rho: float, visits: np.ndarray) -> np.ndarray:
    """Return a stationary AR(1) process with the variance of `innovations`. It restarts where `visits` is 0."""
    return WhiteningOperator.from_precisions(np.ones(len(visits)), 1.0, rho * (visits > 0)).solve(innovations)


def _draw_process(rng: np.random.Generator, variance: float, rho: float, visits: np.ndarray) -> np.ndarray:
    """Return a Gaussian AR(1) process. A `variance` of 0 leaves the state of `rng` unchanged."""
    if not variance:
        return np.zeros(len(visits))
    return _autocorrelate(rng.normal(0, np.sqrt(variance), len(visits)), rho, visits)


def _read_slope_variances(
    random_slopes: Mapping[str, Mapping[str, float]], factors: list[str], terms: list[str]
) -> dict[tuple[str, str], float]:
    """Return the variances in `random_slopes` by (factor, term)."""
    variances: dict[tuple[str, str], float] = {}
    for factor, by_term in random_slopes.items():
        if factor not in factors:
            raise ValueError(f"random_slopes has the factor {factor!r}, but the factors are {factors}.")
        if not isinstance(by_term, Mapping) or not by_term.keys() <= set(terms):
            raise ValueError(f"random_slopes[{factor!r}] must map some of {terms} to variances, not {by_term!r}.")
        variances |= {(factor, term): variance for term, variance in by_term.items()}
    return variances


def simulate(
    n: int | None = None,
    m: int | Sequence[int] = 6,
    *,
    case: int = 1,
    design: str = "mmtr",
    shape: Sequence[int] | None = None,
    z_shape: Sequence[int] | None = None,
    ranks: int | Sequence[int] | None = None,
    tau2: float = 0.5,
    density: float = 0.6,
    intercept: float = 0.0,
    intercept_variance: float = 0.0,
    n_covariates: int = 0,
    correlation: float = 0.0,
    coef_size: float = 1.0,
    clusters: Mapping[str, tuple[int, float]] | None = None,
    shared_matrix: tuple[int, float] | None = None,
    random_slopes: Mapping[str, Mapping[str, float]] | None = None,
    serial_correlation: float = 0.0,
    serial_variance: float = 0.0,
    time_effect: tuple[float, float] | None = None,
    row_variance: float = 0.0,
    noise_spread: float = 0.0,
    diffuse_variance: float = 0.0,
    family: str = "normal",
    df: float = 4.0,
    dispersion: float = 3.0,
    trials: int = 1,
    random_state: int | np.random.Generator | None = 0,
) -> Simulation:
    """Draw one data set. The defaults are the paper's Case 1 with 54 groups of 6 rows.

    Args:
        n: The number of groups.
        m: Rows per group: one number, or one for each group.
        case: 1 for 5×5 matrices of rank 2, 2 for 10×10 matrices of rank 3.
        design: "mmtr", or the paper's misspecified "equicorrelated": no random slopes, and errors of variance 1
            with a common correlation drawn from Uniform(0.2, 0.8). That sets `ranks` and both variances.
        shape: The shape of X's rows, with any number of axes, in place of the case's.
        z_shape: Draws a separate Z of this shape. Otherwise Z = X.
        ranks: One number or one per axis; 0 for no random slopes. By default ⌈log Q_k⌉, at least 1.
        tau2: The noise variance τ².
        density: The share of B's entries that are not zero.
        intercept: A constant added to y.
        intercept_variance: The variance of a random intercept.
        n_covariates: The number of ordinary covariates, with standard normal values and coefficients.
        correlation: Between neighbouring entries of X and Z, along each axis.
        coef_size: Multiplies B. The paper's entries, of up to 10, are too large for a logit or a log link.
        clusters: Further factors by name, each as (levels, variance). Rows get levels at random, so they are crossed.
        shared_matrix: (matrices, variance): the rows cycle through that many matrices, each with an effect of its own.
        random_slopes: By "groups" or a key of `clusters`, and then by term, the variance of one slope. The terms are
            "covariate0", "covariate1", …, and "X" for an independent slope on each entry of Z.
        serial_correlation: ρ in (−1, 1) between a group's neighbouring rows: of the noise, or of the serial effect.
        serial_variance: The variance of a serial effect: an AR(1) process in each group's linear predictor, for any
            family. The noise of a normal or Student t response is then white.
        time_effect: (variance, ρ) of an AR(1) process that all groups share. A group's kth row is at time k.
        row_variance: The variance of an independent effect for each row, in a family without noise.
        noise_spread: κ, the SD of the log of each group's noise scale.
        diffuse_variance: What isotropic slopes add to the variance of a typical row.
        family: As in the estimators. For counts, `tau2` only sets the size of the slopes.
        df, dispersion, trials: Of the Student t, the negative binomial and the binomial.
        random_state: A seed or generator.
    """
    if case not in CASE_SHAPES or design not in ("mmtr", "equicorrelated"):
        raise ValueError(f"case must be 1 or 2 and design 'mmtr' or 'equicorrelated', not {case!r} and {design!r}.")
    sizes = np.full(54 if n is None else n, m) if np.ndim(m) == 0 else np.asarray(m)
    if n not in (None, len(sizes)) or not len(sizes) or sizes.min() < 1:
        raise ValueError("m must give each of the n groups at least one row.")
    covariate_names = [f"covariate{k}" for k in range(n_covariates)]
    slope_variances = _read_slope_variances(random_slopes or {}, ["groups", *(clusters or {})], [*covariate_names, "X"])
    time_variance, time_correlation = time_effect or (0.0, 0.0)
    variances = (tau2, intercept_variance, diffuse_variance, serial_variance, time_variance, row_variance)
    if min(*variances, *slope_variances.values()) < 0 or not 0 <= density <= 1 or not abs(correlation) < 1:
        raise ValueError("tau2 and the other variances cannot be negative; density is in [0, 1], |correlation| < 1.")
    if family not in FAMILIES or min(df, dispersion) <= 0:
        raise ValueError("family must be one of the estimators', and df and dispersion positive.")
    for name, rho in (("serial_correlation", serial_correlation), ("time_effect's ρ", time_correlation)):
        if not abs(rho) < 1:
            raise ValueError(f"{name} must be in (−1, 1), not {rho}.")
    distribution = FAMILIES[family]
    parameters = distribution.restore_parameters({"df": df, "dispersion": dispersion})
    noise_correlation = 0.0 if serial_variance else serial_correlation
    if not distribution.has_residual_scale and (noise_correlation or noise_spread):
        raise ValueError(
            f"noise_spread, and serial_correlation without serial_variance, need noise, which the {family} family "
            "does not have."
        )
    if distribution.has_residual_scale and row_variance:
        raise ValueError(f"row_variance does not apply to the {family} family, whose noise has the variance tau2.")
    rng = np.random.default_rng(random_state)
    x_shape = tuple(shape or CASE_SHAPES[case])
    q_shape = tuple(z_shape or x_shape)
    if design == "equicorrelated":
        intercept_variance = rng.uniform(0.2, 0.8)
        ranks, tau2 = 0, 1 - intercept_variance
    requested = np.maximum(np.ceil(np.log(q_shape)), 1).astype(int) if ranks is None else np.asarray(ranks)
    if requested.shape not in ((), (len(q_shape),)) or (requested < 0).any() or (requested > q_shape).any():
        raise ValueError(f"ranks must be one number or one per axis, from 0 up to Z's shape {q_shape}.")
    true_ranks = tuple(int(rank) for rank in np.broadcast_to(requested * requested.all(), len(q_shape)))
    groups = np.repeat(np.arange(len(sizes)), sizes)

    def draw_arrays(row_shape: tuple[int, ...]) -> np.ndarray:
        arrays = rng.standard_normal((len(groups), *row_shape))
        for axis, size in enumerate(row_shape if correlation else (), 1):
            root = np.linalg.cholesky(correlation ** np.abs(np.subtract.outer(np.arange(size), np.arange(size))))
            arrays = np.moveaxis(np.tensordot(arrays, root, (axis, 1)), -1, axis)
        return arrays

    coef = np.zeros(x_shape)
    support = rng.choice(coef.size, round(density * coef.size), replace=False)
    coef.flat[support] = coef_size * rng.choice(COEFFICIENT_VALUES, len(support))
    factors = [_draw_factor(rng, rows, rank) for rows, rank in zip(q_shape, true_ranks, strict=True)]
    latent = np.sqrt(tau2) * rng.standard_normal((len(sizes), prod(true_ranks)))
    effects = latent @ reduce(np.kron, factors).T
    if diffuse_variance:
        effects += rng.normal(0, np.sqrt(diffuse_variance / prod(q_shape)), effects.shape)
    intercepts = np.sqrt(intercept_variance) * rng.standard_normal(len(sizes))
    covariates, covariate_coef = rng.standard_normal((len(groups), n_covariates)), rng.standard_normal(n_covariates)
    X = draw_arrays(x_shape)
    if shared_matrix:
        X = X[np.arange(len(X)) % shared_matrix[0]]
    Z = draw_arrays(q_shape) if z_shape else X
    eta = intercept + covariates @ covariate_coef + X.reshape(len(X), -1) @ coef.ravel() + intercepts[groups]
    eta += np.einsum("ij,ij->i", Z.reshape(len(Z), -1), effects[groups])
    noise = (distribution if distribution.has_residual_scale else FAMILIES["normal"]).draw_response(
        rng, np.zeros(len(eta)), parameters, 1
    )
    visits = np.arange(len(groups)) - (np.cumsum(sizes) - sizes)[groups]
    noise = _autocorrelate(noise, noise_correlation, visits)
    labels, cluster_effects = {}, {}
    intercept_factors = dict(clusters or {}) | ({"matrix": shared_matrix} if shared_matrix else {})
    for name, (count, variance) in intercept_factors.items():
        cycle = np.arange(len(eta)) % count
        labels[name], cluster_effects[name] = (
            cycle if name == "matrix" else rng.permutation(cycle),
            rng.normal(0, np.sqrt(variance), count),
        )
        eta += cluster_effects[name][labels[name]]
    scales = np.exp(rng.normal(0, noise_spread, len(sizes))) if noise_spread else np.ones(len(sizes))
    slope_effects, designs = {}, dict(zip(covariate_names, covariates.T, strict=True)) | {"X": Z}
    for (factor, term), variance in slope_variances.items():
        codes, count = (groups, len(sizes)) if factor == "groups" else (labels[factor], intercept_factors[factor][0])
        slope_effects[factor, term] = slopes = rng.normal(0, np.sqrt(variance), (count, *designs[term].shape[1:]))
        eta += (designs[term] * slopes[codes]).reshape(len(eta), -1).sum(axis=1)
    serial_effects = _draw_process(rng, serial_variance, serial_correlation, visits)
    time_effects = _draw_process(rng, time_variance, time_correlation, np.arange(sizes.max()))
    row_effects = _draw_process(rng, row_variance, 0.0, visits)
    eta += serial_effects + time_effects[visits] + row_effects
    if distribution.link == "log" and eta.max() > 30:
        raise ValueError(f"The counts' log mean reaches {eta.max():.0f}. Lower coef_size and tau2, say to 0.03 each.")
    y = (
        eta + np.sqrt(tau2) * scales[groups] * noise
        if distribution.has_residual_scale
        else distribution.draw_response(rng, eta, parameters, trials)
    )
    components = {("groups", "intercept"): intercept_variance} | slope_variances
    components["groups", "X"] = components.get(("groups", "X"), 0.0) + diffuse_variance / prod(q_shape)
    components |= {(name, "intercept"): variance for name, (_, variance) in intercept_factors.items()}
    components |= {("groups", "serial"): serial_variance, ("time", "serial"): time_variance}
    components["row", "intercept"] = row_variance
    variance_components = pd.Series(components, dtype=float, name="variance").rename_axis(["factor", "term"])
    truth = Truth(
        coef=coef,
        intercept=intercept,
        covariate_coef=covariate_coef,
        tau2=tau2,
        factors=factors,
        covariances=[L @ L.T / (L**2).sum() if L.size else np.eye(len(L)) / len(L) for L in factors],
        effect_variance=float(tau2 * prod((L**2).sum() for L in factors)),
        intercept_variance=intercept_variance,
        ranks=true_ranks,
        random_effects=effects.reshape(-1, *q_shape) + slope_effects.get(("groups", "X"), 0.0),
        random_intercepts=intercepts,
        cluster_effects=cluster_effects,
        noise_scales=scales,
        eta=eta,
        slope_effects=slope_effects,
        serial_effects=serial_effects,
        time_effects=time_effects,
        row_effects=row_effects,
        variance_components=variance_components[variance_components > 0],
    )
    labels.pop("matrix", None)
    time = visits if serial_correlation or serial_variance or time_effect else None
    row_trials = np.full(len(y), trials) if trials > 1 else None
    return Simulation(X, y, groups, Z, covariates if n_covariates else None, truth, labels or None, time, row_trials)
