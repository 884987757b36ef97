"""A reference implementation of the model as one dense Gaussian, independent of the package's algebra."""

from functools import reduce

import jax.numpy as jnp
import numpy as np


def compute_dense_covariance(Z, groups, tau, covariance_factors, theta=0.0):
    """Return Cov(y) (N, N) for the given parameters."""
    flat_z, is_same_group = Z.reshape(len(Z), -1), np.equal.outer(groups, groups)
    slope_covariance = (
        flat_z @ reduce(jnp.kron, [L @ L.T for L in covariance_factors]) @ flat_z.T if covariance_factors else 0.0
    )
    return tau**2 * (jnp.eye(len(Z)) + is_same_group * (slope_covariance + theta**2))


def compute_fitted_covariance(fit, Z, groups):
    """Return Cov(y) (N, N), computed from the public attributes of `fit`."""
    flat_z = Z.reshape(len(Z), -1)
    flat_z = flat_z - flat_z.mean(axis=0) * fit.random_intercept
    slope_covariance = fit.effect_variance_ * flat_z @ reduce(np.kron, fit.covariances_) @ flat_z.T
    return fit.tau2_ * np.eye(len(Z)) + np.equal.outer(groups, groups) * (slope_covariance + fit.intercept_variance_)


def compute_relative_error(estimate, truth):
    return np.linalg.norm(np.subtract(estimate, truth)) / (np.linalg.norm(truth) or 1.0)
