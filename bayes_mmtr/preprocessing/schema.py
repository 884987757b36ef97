"""The validated row arguments, and the schema of shapes and labels that a fit stores."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pandas as pd

from bayes_mmtr.data.containers import to_numpy_or_pandas
from bayes_mmtr.preprocessing.arrays import (
    Axis,
    align_matrices,
    get_entry_names,
    read_matrices,
    to_numeric_array,
    transpose_rows_first,
    validate_finite,
)
from bayes_mmtr.preprocessing.covariates import Covariate, encode_covariates, infer_covariates
from bayes_mmtr.preprocessing.factors import read_clusters
from bayes_mmtr.preprocessing.labels import read_labels
from bayes_mmtr.preprocessing.order import validate_row_order
from bayes_mmtr.preprocessing.response_labels import encode_response, find_response_labels
from bayes_mmtr.preprocessing.times import contains_dates, read_time


@dataclass(frozen=True)
class Rows:
    """The row arguments, all of length N. X and Z keep the user's dtype and are not copied."""

    X: np.ndarray  # (N, P1, …, Pd)
    Z: np.ndarray  # (N, Q1, …, Qd); X itself by default
    W: np.ndarray  # (N, K) the covariates' terms
    y: np.ndarray  # (N,); zeros when predicting
    groups: pd.Index | None  # (N,)
    clusters: dict[str, pd.Index] = field(default_factory=dict)  # (N,) by factor
    time: np.ndarray | None = None  # (N,) dates are in days
    offset: np.ndarray | None = None  # (N,)
    trials: np.ndarray | None = None  # (N,)
    weights: np.ndarray | None = None  # (N,) `sample_weight`

    def get_or_default(self, name: str) -> np.ndarray:
        """Return the field `name` ("offset", "trials" or "weights"), or its default (0, 1, 1) if it is None."""
        values = getattr(self, name)
        return np.broadcast_to(float(name != "offset"), self.y.shape) if values is None else values

    def take(self, index: np.ndarray) -> Rows:
        arrays = {
            attribute.name: getattr(self, attribute.name) for attribute in fields(self) if attribute.name != "clusters"
        }
        selected: dict[str, Any] = {name: None if values is None else values[index] for name, values in arrays.items()}
        selected["Z"] = selected["X" if self.Z is self.X else "Z"]
        return Rows(**selected, clusters={name: labels[index] for name, labels in self.clusters.items()})

    def validate_finite(self) -> None:
        validate_finite(self.y, "y")
        validate_finite(self.X, "X")
        if self.Z is not self.X:
            validate_finite(self.Z, "Z")


@dataclass(frozen=True)
class Schema:
    """The shapes, labels and arguments of the training rows, which rows passed later must match."""

    x_axes: tuple[Axis, ...]
    z_axes: tuple[Axis, ...]
    separate_z: bool
    covariates: tuple[Covariate, ...]
    needs: tuple[str, ...] = ()  # which of "offset", "trials" and "time" were passed to `fit`
    factors: tuple[str, ...] = ()  # the names in `clusters`
    response_labels: tuple[str, ...] = ()  # (failure, success), if y was given as text
    has_dates: bool = False  # whether `time` held dates or durations, which are measured in days

    @property
    def x_shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.x_axes)

    @property
    def z_shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.z_axes)

    @property
    def z_axis_names(self) -> list[str]:
        """The display name of each axis of Z."""
        return [axis.name or f"mode {k}" for k, axis in enumerate(self.z_axes, 1)]

    @property
    def terms(self) -> list[str]:
        """The names of the K covariate terms."""
        return [term for covariate in self.covariates for term in covariate.terms]

    @property
    def column_names(self) -> np.ndarray:
        """The name (1 + K + P,) of each column of [1, covariates, vec X], for use in messages."""
        entries = get_entry_names(self.x_axes, np.arange(np.prod(self.x_shape)))
        return np.array(["the intercept", *self.terms, *(f"X[{entry}]" for entry in entries)])

    def read_rows(
        self,
        X: Any,
        y: Any = None,
        groups: Any = None,
        Z: Any = None,
        covariates: Any = None,
        clusters: Any = None,
        time: Any = None,
        offset: Any = None,
        trials: Any = None,
        sample_weight: Any = None,
    ) -> Rows:
        """Validate the arguments against the schema and align them. `Rows.validate_finite` checks their values."""
        if Z is None and self.separate_z:
            raise ValueError("Z was given to fit, so it is needed here too.")
        if covariates is None and self.covariates:
            raise ValueError("covariates was given to fit, so it is needed here too.")
        if Z is not None and Z is not X and not self.separate_z:
            raise ValueError("Z was not given to fit, which used X for the random effects. Omit Z.")
        if covariates is not None and np.size(to_numpy_or_pandas(covariates)) and not self.covariates:
            raise ValueError("covariates was not given to fit, so it cannot be used here.")
        if offset is None and "offset" in self.needs:
            raise ValueError("offset was given to fit, so it is needed here too. Pass 0 for none.")
        if trials is None and "trials" in self.needs:
            raise ValueError("trials was given to fit, so it is needed here too. Pass 1 for a probability.")
        matrices, cluster_labels = align_matrices(X, self.x_axes, "X"), read_clusters(clusters)
        if unknown_factors := [name for name in cluster_labels if name not in self.factors]:
            raise ValueError(
                f"clusters has {unknown_factors[0]!r}, which fit was not given. It had {list(self.factors)}."
            )
        rows = Rows(
            X=matrices,
            Z=align_matrices(Z, self.z_axes, "Z") if self.separate_z and Z is not X else matrices,
            W=encode_covariates(covariates, self.covariates) if self.covariates else np.zeros((len(matrices), 0)),
            y=np.zeros(len(matrices)) if y is None else _read_vector(encode_response(y, self.response_labels), "y"),
            groups=None if groups is None else read_labels(groups, "groups"),
            clusters=cluster_labels,
            time=None if time is None else read_time(time),
            offset=_read_row_values(offset, "offset", len(matrices)),
            trials=_read_row_values(trials, "trials", len(matrices)),
            weights=_read_row_values(sample_weight, "sample_weight", len(matrices)),
        )
        if rows.Z.shape[1:] != self.z_shape:
            raise ValueError(f"Z has shape {rows.Z.shape}, but the fit's rows of Z had shape {self.z_shape}.")
        row_arrays = {"y": rows.y, "groups": rows.groups, "Z": rows.Z, "covariates": rows.W, "time": rows.time}
        row_arrays |= {"offset": rows.offset, "trials": rows.trials, "sample_weight": rows.weights}
        for name, values in (
            row_arrays | {f"clusters[{name!r}]": values for name, values in cluster_labels.items()}
        ).items():
            if values is not None and len(values) != len(matrices):
                raise ValueError(f"{name} has {len(values)} rows, but X has {len(matrices)}.")
        arguments = {
            "X": transpose_rows_first(X, self.x_axes),
            "y": y,
            "groups": groups,
            "Z": transpose_rows_first(Z, self.z_axes),
        }
        arguments |= {"covariates": covariates, "clusters": clusters, "time": time, "offset": offset, "trials": trials}
        if len(matrices) > 1:  # a single row may lack a row axis, so its labels need not be row labels
            validate_row_order(arguments | {"sample_weight": sample_weight})
        return rows


def _read_vector(values: Any, name: str) -> np.ndarray:
    numbers = np.atleast_1d(to_numeric_array(values, name))
    if numbers.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must hold one number per row, but has shape {numbers.shape}.")
    return numbers.ravel().astype(np.float64)


def _read_row_values(values: Any, name: str, row_count: int) -> np.ndarray | None:
    """Return `values` as a finite vector, or None if it is None. A scalar is broadcast to `row_count` rows."""
    if values is None:
        return None
    validate_finite(numbers := _read_vector(values, name), name)
    return np.full(row_count, numbers[0]) if np.ndim(values) == 0 else numbers


def infer_schema(arguments: dict[str, Any], intercept: bool) -> Schema:
    """Return the schema of a fit's `arguments`, which are keyed by the parameter names of `Schema.read_rows`."""
    Z, x_axes = arguments.get("Z"), read_matrices(arguments["X"], "X")[1]
    return Schema(
        x_axes=x_axes,
        z_axes=x_axes if Z is None else read_matrices(Z, "Z")[1],
        separate_z=Z is not None,
        covariates=infer_covariates(arguments.get("covariates"), intercept),
        needs=tuple(name for name in ("offset", "trials", "time") if arguments.get(name) is not None),
        factors=tuple(read_clusters(arguments.get("clusters"))),
        response_labels=find_response_labels(arguments.get("y")),
        has_dates=arguments.get("time") is not None and contains_dates(arguments["time"]),
    )
