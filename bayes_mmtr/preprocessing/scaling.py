"""Standardisation, which makes a fit independent of units, and its inverse."""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.preprocessing.arrays import flatten_rows, get_entry_values
from bayes_mmtr.preprocessing.schema import Rows

CONSTANT_TOLERANCE = 1e-13  # a column is constant if its SD is below this fraction of its mean
FLOAT32_CONSTANT_TOLERANCE = 4 * float(np.finfo(np.float32).eps)  # the same, for values computed in float32
DUPLICATE_TOLERANCE = 1e-6  # columns are duplicates if they differ by less than this fraction of their SD
PROJECTION_COUNT = 4  # random projections per fingerprint: enough to rule out chance collisions
# An entry of Z is treated as having different units if its scale is this far from the one that its slices imply.
OUTLIER_SCALE_RATIO = 10.0
MEDIAN_POLISH_ITERATIONS = 4
COLLINEARITY_TOLERANCE = 1e-7  # a term is redundant if its residual on earlier terms is below this fraction of its SD


class ColumnStatistics(NamedTuple):
    """The location and scale of each column, about the mean if centred and about zero otherwise."""

    centre: np.ndarray
    size: np.ndarray  # the root mean square; exactly 0 for an uninformative column
    fingerprint: np.ndarray  # (PROJECTION_COUNT, columns) random projections: equal for equal columns


def _has_float32_precision(values: np.ndarray) -> bool:
    """Return whether `values` are non-integer float32 numbers that a cast or a text file widened to float64."""
    values = np.unique(values)
    as_float32 = values.astype(np.float32)
    return bool(
        (values % 1).any() and ((as_float32 == values) | (as_float32.astype(str).astype(float) == values)).all()
    )


def _find_varying_entries(array: np.ndarray, rms: np.ndarray, magnitude: np.ndarray) -> np.ndarray:
    """Return a mask of the entries of `array` whose `rms` exceeds the rounding error at their `magnitude`."""
    is_varying = (
        rms > max(CONSTANT_TOLERANCE, float(np.finfo(array.dtype).eps) if array.dtype.kind == "f" else 0.0) * magnitude
    )
    for entry in np.flatnonzero(is_varying & (rms < FLOAT32_CONSTANT_TOLERANCE * magnitude)):
        is_varying[entry] = not _has_float32_precision(
            get_entry_values(array.reshape(len(array), *array.shape[1:] or (1,)), int(entry))
        )
    return is_varying


def compute_column_statistics(array: np.ndarray, centred: bool) -> ColumnStatistics:
    """Return the statistics of each entry of `array` (N, …), computed in one pass."""
    origin = flatten_rows(array[:1])[0] * centred  # shifting by a data point avoids catastrophic cancellation
    rng = np.random.default_rng(0)
    sums, weight_sums = np.zeros((1 + PROJECTION_COUNT, len(origin))), np.zeros((1 + PROJECTION_COUNT, 1))
    squares = np.zeros(len(origin))
    for chunk in iterate_chunks(len(array), len(origin)):
        values = flatten_rows(array[chunk]) - origin
        weights = np.vstack([np.ones(len(values)), rng.standard_normal((PROJECTION_COUNT, len(values)))]) / len(array)
        sums += weights @ values
        squares += np.einsum("ij,ij->j", values, values) / len(array)
        weight_sums += weights.sum(axis=1, keepdims=True)
    shift = sums[0] * centred
    rms = np.sqrt(np.maximum(squares - shift**2, 0))
    is_varying = _find_varying_entries(array, rms, np.abs(origin))
    return ColumnStatistics(origin + shift, rms * is_varying, (sums - weight_sums * shift)[1:] * np.sqrt(len(array)))


def _compute_reciprocal(values: np.ndarray) -> np.ndarray:
    """Return 1 / `values` where they are positive, and 0 elsewhere."""
    return np.divide(1, values, out=np.zeros(len(values)), where=values > 0)


def _find_duplicate_columns(fingerprint: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each column, the index of the first column that equals it up to sign, and that sign."""
    signs = np.where(fingerprint[0] < 0, -1.0, 1.0)
    order = np.argsort(np.abs(fingerprint[0]), kind="stable")
    ordered = (fingerprint * signs)[:, order]
    differs = np.abs(np.diff(ordered)).sum(axis=0) > DUPLICATE_TOLERANCE * np.abs(ordered[:, 1:]).sum(axis=0)
    starts = np.flatnonzero(np.append(True, differs))
    first_duplicate = np.empty(len(order), dtype=int)
    first_duplicate[order] = np.minimum.reduceat(order, starts)[np.cumsum(np.append(False, differs))]
    return first_duplicate, signs * signs[first_duplicate]


def _find_independent_columns(terms: np.ndarray) -> np.ndarray:
    """Return a mask of the columns of `terms` (N, K) outside the span of earlier ones. Each has an RMS of 1 or 0."""
    triangular_factor = np.linalg.qr(terms, mode="r") / np.sqrt(len(terms))
    is_independent, basis = np.zeros(terms.shape[1], dtype=bool), np.zeros((len(triangular_factor), 0))
    for j, column in enumerate(triangular_factor.T):
        residuals = column - basis @ (basis.T @ column)
        if (norm := np.linalg.norm(residuals)) > COLLINEARITY_TOLERANCE:
            is_independent[j], basis = True, np.column_stack([basis, residuals / norm])
    return is_independent


def _compute_outlier_multipliers(sizes: np.ndarray) -> np.ndarray:
    """Return multipliers that rescale each entry of Z with an outlying scale to match its slices, and are 1 elsewhere.

    Median polish (Tukey 1977) is used because least squares would spread one entry's scale over all the entries.
    """
    log_scales = np.ma.log(sizes)
    for axis in [*range(sizes.ndim)] * MEDIAN_POLISH_ITERATIONS:
        slice_medians = np.ma.median(np.moveaxis(log_scales, axis, 0).reshape(sizes.shape[axis], -1), axis=1).filled(0)
        log_scales = log_scales - np.expand_dims(slice_medians, [k for k in range(sizes.ndim) if k != axis])
    return np.exp(-(residuals := log_scales.filled(0)) * (np.abs(residuals) > np.log(OUTLIER_SCALE_RATIO)))


def _compute_axis_multipliers(sizes: np.ndarray, standardize: bool) -> tuple[np.ndarray, ...]:
    """Return one multiplier per slice of Z, from an additive fit to the log of `sizes`. A constant slice gets 0."""
    nonzero_indices = np.nonzero(sizes)
    design = np.hstack([np.eye(size)[index] for size, index in zip(sizes.shape, nonzero_indices, strict=True)])
    log_scales = np.linalg.lstsq(design, np.log(sizes[nonzero_indices]) * standardize, rcond=None)[0]
    return tuple(np.split(np.exp(-log_scales) * design.any(axis=0), np.cumsum(sizes.shape)[:-1]))


@dataclass(frozen=True)
class Scaling:
    """The affine map from the user's columns [1, covariates, vec X] and Z to the model's.

    The model contains each informative column once. Duplicate columns share its coefficient equally, and a constant
    column gets 0. y is centred but not scaled, because every penalty and prior is scale-equivariant in y.
    """

    centre: np.ndarray  # (1 + K + P,)
    weight: np.ndarray  # (1 + K + P,) multiplier of the centred column; 0 if it is dropped
    source: np.ndarray  # (1 + K + P,) the index of the model column that it equals
    columns: np.ndarray  # (C,) the index of the user's column for each model column
    n_unpenalised: int  # the number of leading model columns that are unpenalised
    y_centre: float
    y_size: float
    x_sizes: np.ndarray  # (P1, …, Pd) the entries' SDs, or root mean squares without an intercept
    z_centre: np.ndarray  # (Q1, …, Qd)
    z_weights: tuple[np.ndarray, ...]  # (Q_k,) multipliers
    z_strays: np.ndarray  # (Q1, …, Qd) additional multipliers: 1 except for entries with an outlying scale
    z_size: float  # the root mean square of the scaled Z's entries
    z_norm: float  # the root mean square of the scaled Z's Frobenius norm

    @property
    def z_multipliers(self) -> np.ndarray:
        """The multipliers (Q1, …, Qd) that are applied to the centred Z in addition to `z_strays`."""
        return reduce(np.multiply.outer, self.z_weights)

    def transform(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        """Return the standardised [W, X, y] (len(index), C + 1) for the rows in `index`."""
        columns = self.columns
        design = (build_full_design(rows, index)[:, columns] - self.centre[columns]) * self.weight[columns]
        return np.column_stack([design, rows.y[index] - rows.get_or_default("offset")[index] - self.y_centre])

    def expand_columns(self, values: np.ndarray) -> np.ndarray:
        """Map `values` (…, C) from the model's columns to the user's (…, 1 + K + P). Dropped columns get 0."""
        return np.concatenate([values, np.zeros((*values.shape[:-1], 1))], axis=-1)[..., self.source]

    def unscale_differences(self, beta: np.ndarray) -> np.ndarray:
        """Convert differences in β (…, C) to those in [intercept, covariates, vec B], in the user's units."""
        differences = self.expand_columns(beta) * (self.weight / np.bincount(self.source)[self.source])
        differences[..., 0] -= differences @ self.centre
        return differences

    def unscale_coefficients(self, beta: np.ndarray) -> np.ndarray:
        """Convert `beta` (…, C) to [intercept, covariates, vec B] (…, 1 + K + P), in the user's units."""
        coefficients = self.unscale_differences(beta)
        coefficients[..., 0] += self.y_centre
        return coefficients + 0.0  # normalises negative zeros

    def unscale_factors(self, covariance_factors: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        """Convert the covariance factors L_k (…, Q_k, S_k) to the user's units."""
        return tuple(L * weights[:, None] for L, weights in zip(covariance_factors, self.z_weights, strict=True))


def build_full_design(rows: Rows, index: np.ndarray | slice) -> np.ndarray:
    """Return [1, covariates, vec X] for the rows in `index`, in the user's units."""
    terms = rows.W[index]
    return np.hstack([np.ones((len(terms), 1)), terms, flatten_rows(rows.X[index])])


def fit_scaling(rows: Rows, intercept: bool, random_intercept: bool, standardize: bool) -> Scaling:
    """Estimate the scaling. X, y and the covariates are centred if `intercept`, and Z if `random_intercept`."""
    y_stats, x_stats, w_stats = (
        compute_column_statistics(rows.y - rows.get_or_default("offset"), True),
        compute_column_statistics(rows.X, intercept),
        compute_column_statistics(rows.W, intercept),
    )
    if not y_stats.size[0] and rows.trials is None:
        raise ValueError("y is constant, so it has no variance to model.")
    z_stats = (
        x_stats
        if rows.Z is rows.X and intercept == random_intercept
        else compute_column_statistics(rows.Z, random_intercept)
    )
    term_weights = _compute_reciprocal(w_stats.size)
    term_weights *= _find_independent_columns((rows.W - w_stats.centre) * term_weights)
    entry_weights = _compute_reciprocal(x_stats.size) if standardize else (x_stats.size > 0) * 1.0
    first_duplicate, signs = _find_duplicate_columns(x_stats.fingerprint * entry_weights)
    weight = np.concatenate([[float(intercept)], term_weights, entry_weights * signs])
    first_entry_index = 1 + len(term_weights)
    first_duplicate = np.concatenate([np.arange(first_entry_index), first_entry_index + first_duplicate])
    columns = np.unique(first_duplicate[weight != 0])
    z_sizes = z_stats.size.reshape(rows.Z.shape[1:])
    z_outlier_multipliers = _compute_outlier_multipliers(z_sizes) if standardize else np.ones(z_sizes.shape)
    z_weights = _compute_axis_multipliers(z_sizes := z_sizes * z_outlier_multipliers, standardize)
    scaled_sizes = (z_sizes * reduce(np.multiply.outer, z_weights))[z_sizes > 0]
    return Scaling(
        centre=np.concatenate([[0.0], w_stats.centre, x_stats.centre]),
        weight=weight,
        source=np.where(weight != 0, np.searchsorted(columns, first_duplicate), len(columns)),
        columns=columns,
        n_unpenalised=int((columns < first_entry_index).sum()),
        y_centre=float(y_stats.centre[0]) * intercept,
        y_size=float(y_stats.size[0]),
        x_sizes=x_stats.size.reshape(rows.X.shape[1:]),
        z_centre=z_stats.centre.reshape(z_sizes.shape),
        z_weights=z_weights,
        z_strays=z_outlier_multipliers,
        z_norm=float(np.linalg.norm(scaled_sizes)) or 1.0,
        z_size=float(np.sqrt(np.mean(scaled_sizes**2))) if scaled_sizes.size else 1.0,
    )
