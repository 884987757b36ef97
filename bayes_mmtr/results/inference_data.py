"""Draws in the user's units, as the variables that ArviZ reads, and back."""

from collections.abc import Iterable
from math import prod

import numpy as np
import pandas as pd
import xarray as xr

from bayes_mmtr.linalg.backend import Array, get_namespace
from bayes_mmtr.linalg.factors import MATRIX_COLUMNS, Columns, DiagonalFactor, Factor, KroneckerFactor
from bayes_mmtr.model.component import Component, Parameters
from bayes_mmtr.model.draws import ParameterDraws
from bayes_mmtr.model.model import Model
from bayes_mmtr.model.terms import ClusterIntercept, KroneckerSlopes, RandomTerm
from bayes_mmtr.preprocessing.arrays import Axis
from bayes_mmtr.preprocessing.designs import DesignScaling
from bayes_mmtr.preprocessing.training import Training

SAMPLE = ("chain", "draw")
VARIABLES = (
    *("B", "tau", "intercept", "covariate_coef", "y"),
    *("effect_variance", "intercept_variance", "diffuse_variance", "cluster_variance"),
    *(
        "random_slope_variance",
        "row_variance",
        "serial_variance",
        "time_variance",
        "time_correlation",
        "time_gap_correlation",
    ),
    *("serial_correlation", "gap_correlation", "df", "noise_spread", "dispersion"),
)
PER_AXIS = ("Sigma", "rank", "share", "component")  # each is followed by the axis's number
# Names that ArviZ gives to dimensions and columns of its own, besides those that end in "_dim".
ARVIZ = ("sample", "column", "plot", "row_index", "col_index", "plot_axis", "summary", "ci_bound", "label", "variable")
RESERVED = (*SAMPLE, *VARIABLES, *ARVIZ, "covariate", "factor", "random_slope", "row", "group")

# Sites of the model itself. Those of each axis are followed by its number.
SITES = ("beta", "fixed", "b_scale", "b_coordinates", "total", "scale", "rho", "w", "gate", "unit", "shapes")


def validate_parameter_names(components: Iterable[Component]) -> None:
    """Raise ValueError if a parameter of these custom `components` would be confused with another."""
    taken = {*SITES, *RESERVED, *PER_AXIS} - {"df", "dispersion"}  # those two belong to whichever family is used
    for component in components:
        priors = component.get_shape_priors() if isinstance(component, RandomTerm) else component.get_priors()
        for name in priors:
            if (
                name in taken
                or name.rstrip("0123456789") in ("w", "gate", "unit", *PER_AXIS)
                or name.endswith(("_sd", "_gate", "_variance"))
            ):
                raise ValueError(f"{component!r} has a parameter {name!r}, a name that the model uses. Rename it.")
            taken.add(name)


def choose_dimension_names(axes: tuple[Axis, ...], taken: Iterable[str], prefix: str) -> list[str]:
    """Return the axes' own names, where netCDF and the other variables leave them free."""
    names: list[str] = []
    for k, axis in enumerate(axes, 1):
        name = axis.name or ""
        is_valid = name[:1].isalnum() and name.isprintable() and "/" not in name and name == name.strip()
        is_taken = name in (*taken, *names) or name.rstrip("0123456789") in PER_AXIS or name.endswith(("_bis", "_dim"))
        names.append(name if is_valid and not is_taken else f"{prefix}_mode{k}")
    return names


def build_coordinate(axis: Axis) -> np.ndarray:
    """netCDF holds numbers or text, not a mix."""
    labels = axis.labels or range(axis.size)
    return np.array(labels if pd.api.types.infer_dtype(list(labels)) in ("integer", "floating") else axis.label_strings)


def _list_stacked_terms(model: Model) -> dict[tuple[str, str], list[RandomTerm]]:
    """Return the terms whose variances share a variable, by its name and its dimension."""
    stacks: dict[tuple[str, str], list[RandomTerm]] = {}
    for term in model.random_terms:
        if term.stacked_variance:
            stacks.setdefault(term.stacked_variance, []).append(term)
    return stacks


def compute_term_variance(term: RandomTerm, factor: Factor, tau: Array, design: DesignScaling) -> Array:
    """Return the value of `term.variance_name`, from its standardised `factor`."""
    if isinstance(factor, DiagonalFactor):  # what it adds to a typical row
        return (tau * factor.scales[..., 0] * design.norm) ** 2
    matrices = factor.scale_rows(design.weights).matrices
    if isinstance(term, KroneckerSlopes):
        return tau**2 * prod((L**2).sum(axis=(-2, -1)) for L in matrices)
    return (tau**2)[..., None, None] * matrices[0] @ matrices[0].mT


def summarize_sites(sites: Parameters, coefficients: Array, model: Model, training: Training) -> Parameters:
    """Return the reported variables but those of each axis, in NumPy or JAX. Draws may have leading axes.

    `coefficients` is [intercept, covariates, vec B] in the user's units.
    """
    tau, term_count = sites["tau"], len(training.schema.terms)
    variables = {"B": coefficients[..., 1 + term_count :].reshape(*tau.shape, *training.schema.x_shape)}
    if training.options.intercept:
        variables["intercept"] = coefficients[..., 0]
    if term_count:
        variables["covariate_coef"] = coefficients[..., 1 : 1 + term_count]
    variables |= {"tau": tau, KroneckerSlopes.variance_name: 0 * tau}
    for term in model.random_terms:
        variables[term.variance_name] = compute_term_variance(
            term, term.read_factor(sites), tau, training.designs[term.columns]
        )
    for (name, _), terms in _list_stacked_terms(model).items():
        variables[name] = get_namespace(*sites.values()).stack(
            [variables.pop(term.variance_name) for term in terms], axis=-1
        )
    for component in model.components:
        variables |= component.summarize_parameters(sites)
    return variables


def build_parameter_dataset(sites: Parameters, model: Model, training: Training) -> xr.Dataset:
    """Return the identified parameters, from draws (chain, draw, …) of the model's sites."""
    schema, tau = training.schema, sites["tau"]
    values = summarize_sites(sites, training.scaling.unscale_coefficients(sites["beta"]), model, training)
    x_dims = choose_dimension_names(schema.x_axes, (*RESERVED, *values), "X")
    z_dims = (
        x_dims
        if schema.z_axes == schema.x_axes
        else choose_dimension_names(schema.z_axes, (*RESERVED, *values, *x_dims), "Z")
    )
    coords = {name: np.arange(size) for name, size in zip(SAMPLE, tau.shape, strict=True)}
    coords |= {dim: build_coordinate(axis) for dim, axis in zip(x_dims, schema.x_axes, strict=True)}
    dims = {"B": x_dims, "covariate_coef": ["covariate"]}
    coords |= {"covariate": np.array(schema.terms)} if schema.terms else {}
    for (name, dim), terms in _list_stacked_terms(model).items():
        labels = [term.factor if isinstance(term, ClusterIntercept) else ": ".join(term.label) for term in terms]
        dims[name], coords[dim] = [dim], np.array(labels)
    for term in model.random_terms:
        if term.has_shape_parameters:
            dims[term.variance_name] = [f"{term.name}_column", f"{term.name}_column_bis"]
            coords |= (
                dict.fromkeys(dims[term.variance_name], np.array(term.columns))
                if term.columns != MATRIX_COLUMNS
                else {}
            )
    variables = {
        name: ((*SAMPLE, *dims.get(name, (f"{name}_dim_{k}" for k in range(draws.ndim - 2)))), draws)
        for name, draws in values.items()
    }

    for k, (dim, axis, weights) in enumerate(zip(z_dims, schema.z_axes, training.scaling.z_weights, strict=True), 1):
        rank = np.asarray(sites.get(f"rank{k}", np.zeros_like(tau))).astype(np.int64)
        L = (
            sites[f"unit{k}"] * weights[:, None]
            if model.slopes
            else np.broadcast_to(np.eye(axis.size), (*tau.shape, axis.size, axis.size))
        )
        variables[f"Sigma{k}"] = ((*SAMPLE, dim, f"{dim}_bis"), L @ L.mT / (L**2).sum(axis=(-2, -1), keepdims=True))
        variables[f"rank{k}"] = (SAMPLE, rank)
        coords |= dict.fromkeys((dim, f"{dim}_bis"), build_coordinate(axis))
        if model.slopes:  # on the standardised scale: in the user's, the entry with the smallest unit would dominate
            unit = sites[f"unit{k}"]
            shares = np.linalg.eigvalsh(unit.mT @ unit)[..., ::-1] * (np.arange(L.shape[-1]) < rank[..., None])
            variables[f"share{k}"] = ((*SAMPLE, f"component{k}"), np.maximum(shares, 0))
            coords[f"component{k}"] = np.arange(1, L.shape[-1] + 1)
    return xr.Dataset(variables, coords, {"inference_library": "numpyro"})


def read_coefficients(draws: xr.Dataset) -> np.ndarray:
    """Return [intercept, covariates, vec B] (draws, 1 + K + P), chain after chain."""
    count = draws.sizes["chain"] * draws.sizes["draw"]
    columns = [draws[name].values.reshape(count, -1) for name in ("intercept", "covariate_coef", "B") if name in draws]
    return np.hstack([np.zeros((count, int("intercept" not in draws))), *columns])


def _compute_root(covariance: np.ndarray, weights: np.ndarray, rank: int) -> np.ndarray:
    """Return a root (D, q, rank), found on the standardised scale where rounding affects all entries alike."""
    units = np.where(weights > 0, weights, 1.0)
    values, vectors = np.linalg.eigh(covariance / np.outer(units, units))
    return units[:, None] * vectors[..., -rank:] * np.sqrt(np.maximum(values[:, None, -rank:], 0))


def read_parameters(dataset: xr.Dataset, model: Model, designs: dict[Columns, DesignScaling]) -> ParameterDraws:
    """Invert `build_parameter_dataset`, chain after chain, but stay in the user's units."""
    variables = {
        str(name): np.concatenate(values.values) for name, values in dataset.items() if values.dims[:2] == SAMPLE
    }
    for (name, _), terms in _list_stacked_terms(model).items():
        variables |= {term.variance_name: variables[name][:, k] for k, term in enumerate(terms)}
    tau, covariance = variables["tau"], dict[str, Factor]()
    for term in model.random_terms:
        variance, design = variables[term.variance_name], designs[term.columns]
        if isinstance(term, KroneckerSlopes):
            roots = (
                _compute_root(variables[f"Sigma{k}"], weights, dataset.sizes.get(f"component{k}", 1))
                for k, weights in enumerate(design.weights, 1)
            )
            covariance[term.name] = KroneckerFactor(term.columns, tuple(roots)).scale(np.sqrt(variance) / tau)
        elif term.has_shape_parameters:
            covariance[term.name] = KroneckerFactor(
                term.columns, (_compute_root(variance, design.flat_weights, variance.shape[-1]),)
            ).scale(1 / tau)
        else:
            covariance[term.name] = DiagonalFactor(
                term.columns, np.outer(np.sqrt(variance) / tau / design.norm, design.flat_weights), prod(design.shape)
            )
    auxiliary = {
        name: value for component in model.components for name, value in component.restore_parameters(variables).items()
    }
    return ParameterDraws(read_coefficients(dataset), tau, covariance, auxiliary)
