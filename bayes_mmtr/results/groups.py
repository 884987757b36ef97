"""Group-specific coefficients, and the principal components of the random slopes."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import xarray as xr
from scipy.optimize import linear_sum_assignment

from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.linalg.factors import multiply_axes
from bayes_mmtr.model.terms import GroupIntercept, KroneckerSlopes
from bayes_mmtr.preprocessing.arrays import get_entry_names
from bayes_mmtr.preprocessing.limits import validate_draw_memory
from bayes_mmtr.results.inference_data import RESERVED, SAMPLE, build_coordinate, choose_dimension_names
from bayes_mmtr.results.intervals import build_interval_table, build_quantile_table
from bayes_mmtr.results.predictive_distributions import Mixture
from bayes_mmtr.results.regions import get_axis_labels, get_axis_names
from bayes_mmtr.results.result import Result


class Components(NamedTuple):
    """The loadings and scores, with an estimate, SD and interval in each row. Both are empty if the ranks are 0."""

    loadings: pd.DataFrame  # indexed by axis, component and label
    scores: pd.DataFrame  # indexed by group and by one component of each axis


def _has_matching_axes(result: Result) -> bool:
    """Return whether Z has the same axes as X, so that the random slopes A_i can be added to B."""
    return result.schema.z_axes == result.schema.x_axes


def _compute_group_coefficients(
    result: Result, beta: np.ndarray, random_slopes: np.ndarray, intercepts: np.ndarray
) -> np.ndarray:
    """Return [intercept at Z = 0, vec(B + A_i)] (…, n, 1 + Q), from β (…, T), A_i (…, n, Q) and a_i (…, n)."""
    random_slopes = random_slopes * result.predictor.z_design.multipliers
    group_intercepts = beta[..., :1] + intercepts - random_slopes @ result.predictor.z_design.center
    fixed_slopes = beta[..., None, -random_slopes.shape[-1] :] if _has_matching_axes(result) else 0.0
    return np.concatenate([group_intercepts[..., None], fixed_slopes + random_slopes], axis=-1)


def _iterate_effect_draws(result: Result) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield a slice of the groups, with the draws of their slopes (D, n, Q) and intercepts (D, n)."""
    predictor, size = result.predictor, prod(result.schema.z_shape)
    for chunk in iterate_chunks(len(predictor.groups), (count := len(predictor.draws.tau)) * size):
        slopes = np.zeros((count, len(predictor.groups[chunk]), size))
        intercepts = slopes[..., 0].copy()
        for term in predictor.terms:
            if term.is_group_slopes:
                slopes += predictor.draw_effects(term.name, chunk)
            elif isinstance(term, GroupIntercept):
                intercepts += predictor.draw_effects(term.name, chunk)[..., 0]
        yield chunk, slopes, intercepts


def _iterate_group_draws(result: Result) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield a slice of the groups and the draws (D, n, 1 + Q) of their coefficients, one chunk at a time."""
    for chunk, slopes, intercepts in _iterate_effect_draws(result):
        yield chunk, _compute_group_coefficients(result, result.predictor.draws.beta, slopes, intercepts)


def _compute_intervals(estimate: np.ndarray, draws: np.ndarray, level: float) -> pd.DataFrame:
    """Return moment-based intervals around `estimate`, as for predictions.

    A few hundred `draws` estimate moments more precisely than they estimate quantiles.
    """
    errors = (draws - estimate).reshape(len(draws), -1)
    sd = np.sqrt(np.mean(errors**2, axis=0))
    distribution = Mixture(estimate, errors / np.where(sd > 0, sd, 1), np.zeros(1), np.zeros(1))
    return build_interval_table(estimate.ravel(), sd, sd * distribution.compute_half_width(level, noise=False))


def build_group_table(result: Result, level: float) -> pd.DataFrame:
    predictor, entry_count = result.predictor, prod(result.schema.z_shape)
    estimate = _compute_group_coefficients(result, predictor.beta, result.scaled_slopes, result.intercepts)
    table = pd.concat(
        [_compute_intervals(estimate[chunk], draws, level) for chunk, draws in _iterate_group_draws(result)]
    )
    kinds = ["intercept"] + ["entry" if _has_matching_axes(result) else "departure"] * entry_count
    table.insert(0, "kind", np.tile(kinds, len(estimate)))
    terms = ["intercept", *get_entry_names(result.schema.z_axes, np.arange(entry_count))]
    return table.set_axis(pd.MultiIndex.from_product([predictor.groups, terms], names=["group", "term"]))


def _compute_eigenvectors(result: Result, standardized: bool) -> list[np.ndarray]:
    """Return the leading eigenvectors (Q_k, rank) of each Σ_k, signed so that the largest entry is positive."""
    eigenvectors = []
    for sigma, rank in zip(result.covariances(standardized), result.ranks, strict=True):
        vectors = np.linalg.eigh(sigma)[1][:, ::-1][:, :rank]
        eigenvectors.append(vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(rank)]))
    return eigenvectors


def _align_eigenvectors(covariance_factors: np.ndarray, reference_vectors: np.ndarray) -> np.ndarray:
    """Return the eigenvectors (D, Q, rank) of the draws (D, Q, S), matched in order and sign to `reference_vectors`."""
    vectors, aligned = np.linalg.svd(covariance_factors, full_matrices=False)[0][..., : reference_vectors.shape[1]], []
    for draw_vectors, cosines in zip(vectors, reference_vectors.T @ vectors, strict=True):
        pairs = linear_sum_assignment(np.abs(cosines), maximize=True)
        aligned.append(draw_vectors[:, pairs[1]] * np.where(cosines[pairs] < 0, -1, 1))
    return np.array(aligned)


def _build_loading_table(result: Result, standardized: bool, level: float) -> pd.DataFrame:
    axes, covariance_factors, tables = (
        result.schema.z_axes,
        jax.tree.leaves(result.predictor.draws.covariance[KroneckerSlopes.name]),
        [],
    )
    has_slopes = np.all([L.any(axis=(1, 2)) for L in covariance_factors], axis=0)
    per_axis = zip(
        axes,
        get_axis_names(axes),
        covariance_factors,
        result.z_units(standardized),
        _compute_eigenvectors(result, standardized),
        strict=True,
    )
    for axis, name, L, units, reference_vectors in per_axis:
        draws = _align_eigenvectors(L[has_slopes] * units[:, None], reference_vectors).mT.reshape(has_slopes.sum(), -1)
        index = pd.MultiIndex.from_product([[name], range(1, reference_vectors.shape[1] + 1), get_axis_labels(axis)])
        tables.append(build_quantile_table(reference_vectors.T.ravel(), draws, level).set_axis(index))
    return pd.concat(tables)


def _compute_scores(result: Result, standardized: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the projections (n, R) of each A_i onto the loadings, and their draws (D, n, R)."""
    units = result.z_units(standardized)
    projections = tuple(
        (u[:, None] * vectors)[None]
        for u, vectors in zip(units, _compute_eigenvectors(result, standardized), strict=True)
    )
    draws = np.hstack([multiply_axes(slopes, projections) for _, slopes, _ in _iterate_effect_draws(result)])
    return multiply_axes(result.scaled_slopes[None], projections)[0], draws


def compute_components(result: Result, standardized: bool, level: float) -> Components:
    names = ["axis", "component", "label"], ["group", *(f"{n} component" for n in get_axis_names(result.schema.z_axes))]
    if not any(result.ranks):
        empty = build_interval_table(*np.zeros((3, 0)))
        return Components(*(empty.set_axis(pd.MultiIndex.from_tuples([], names=level_names)) for level_names in names))
    component_numbers = [range(1, rank + 1) for rank in result.ranks]
    index = pd.MultiIndex.from_product([result.predictor.groups, *component_numbers], names=names[1])
    scores = _compute_intervals(*_compute_scores(result, standardized), level).set_axis(index)
    return Components(_build_loading_table(result, standardized, level).rename_axis(names[0]), scores)


def build_group_draws(result: Result) -> xr.DataTree:
    """Return the stored draws of the group coefficients and scores, as a posterior with one chain."""
    axes, groups, draw_count = result.schema.z_axes, result.predictor.groups, len(result.predictor.draws.tau)
    validate_draw_memory(draw_count, len(groups) * prod(result.schema.z_shape))
    coefficients = np.concatenate([draws for _, draws in _iterate_group_draws(result)], axis=1)[None]
    dims = choose_dimension_names(axes, (*RESERVED, "group_intercept", "group_coef", "score"), "Z")
    variables = {
        "group_intercept": ((*SAMPLE, "group"), coefficients[..., 0]),
        "group_coef": (
            (*SAMPLE, "group", *dims),
            coefficients[..., 1:].reshape(*coefficients.shape[:3], *result.schema.z_shape),
        ),
    }
    coords = {"chain": np.arange(1), "draw": np.arange(draw_count), "group": np.array([str(name) for name in groups])}
    coords |= {dim: build_coordinate(axis) for dim, axis in zip(dims, axes, strict=True)}
    if any(result.ranks):
        component_numbers = {f"component{k}": np.arange(1, rank + 1) for k, rank in enumerate(result.ranks, 1)}
        variables["score"] = (
            (*SAMPLE, "group", *component_numbers),
            _compute_scores(result, True)[1].reshape(*coefficients.shape[:3], *result.ranks),
        )
        coords |= component_numbers
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables, coords)})
