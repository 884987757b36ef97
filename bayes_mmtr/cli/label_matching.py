"""Map the string labels read from files to the fit's labels, which may be numbers or dates for a fit made in Python."""

import datetime
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pandas as pd
import xarray as xr

from bayes_mmtr.data.files import Dataset
from bayes_mmtr.data.label_normalization import format_list, normalize_label, validate_new_labels
from bayes_mmtr.model.terms import TimeEffect
from bayes_mmtr.preprocessing.arrays import Axis
from bayes_mmtr.preprocessing.times import read_date_labels
from bayes_mmtr.results.predictor import Predictor


def relabel_dataset(data: Dataset, predictor: Predictor) -> Dataset:
    """Return `data` with the labels of `predictor`. Unmatched labels are unchanged, for the estimator to validate."""
    schema, covariates, clusters = predictor.schema, data.covariates, data.clusters
    if clusters is not None:
        time_effect = predictor.model.find_term(TimeEffect)
        date_factor = time_effect.source if time_effect else None
        clusters = pd.DataFrame(
            {
                name: _match_levels(labels, predictor.levels.get(name, ()), name, requires_dates=name == date_factor)
                for name, labels in clusters.items()
            }
        )
    if covariates is not None:
        covariates = covariates.copy()
        for covariate in schema.covariates:
            column = covariates.get(covariate.name)
            if column is not None and isinstance(column.dtype, pd.CategoricalDtype):
                # The estimator treats booleans as numeric, but files store them as strings.
                matches = _match_labels(column.cat.categories, covariate.levels or (False, True))
                covariates[covariate.name] = column.map(matches)
    return replace(
        data,
        X=_relabel_axes(data.X, schema.x_axes, "X"),
        Z=None if data.Z is None else _relabel_axes(data.Z, schema.z_axes, "Z"),
        covariates=covariates,
        clusters=clusters,
    )


def _match_levels(texts: pd.Series, labels: Iterable[Any], name: str, requires_dates: bool) -> pd.Series:
    labels_by_text = {normalize_label(label): label for label in labels}
    new_texts = [text for text in texts.unique() if text not in labels_by_text]
    validate_new_labels(new_texts, labels_by_text, f"Level of {name}")
    if requires_dates:
        example = next(iter(labels_by_text.values()))
        labels_by_text |= {text: _parse_date(text, example, name) for text in new_texts}
    return texts.astype(object).map(lambda text: labels_by_text.get(text, text))


def _parse_date(text: str, example: Any, name: str) -> Any:
    """Return `text` in the type of the fit's label `example`. A time effect is not forecast from mixed types."""
    if read_date_labels(pd.Index([text])) is None:
        raise ValueError(
            f"The fit has a time effect over {name!r}, so {text!r} must be a date such as {normalize_label(example)!r}."
        )
    if isinstance(example, pd.Period):
        return pd.Period(text, example.freq)
    if isinstance(example, datetime.datetime):
        return pd.Timestamp(text, tz=example.tzinfo)
    return pd.Timestamp(text).date() if isinstance(example, datetime.date) else text


def _match_labels(texts: Iterable[str], labels: tuple[Any, ...]) -> dict[str, Any]:
    exact = {normalize_label(label): label for label in labels}
    case_insensitive = {text.casefold(): label for text, label in exact.items()}
    return {text: exact.get(text, case_insensitive.get(text.casefold(), text)) for text in texts}


def _relabel_axes(array: xr.DataArray, axes: tuple[Axis, ...], name: str) -> xr.DataArray:
    by_name = {axis.name: axis for axis in axes}
    for dim, by_position in zip(array.dims[1:], axes, strict=False):
        if dim not in array.coords:
            continue
        texts, labels = array[dim].values.tolist(), by_name.get(str(dim), by_position).labels
        if labels:
            array = array.assign_coords({dim: pd.Index(_match_labels(texts, labels).values(), tupleize_cols=False)})
        elif not all(map(str.isdigit, texts)):
            warnings.warn(
                f"The fit has no labels for {name}, so {format_list(texts)} are matched by position.", stacklevel=2
            )
    return array
