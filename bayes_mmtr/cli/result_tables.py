"""Build the result tables of a saved fit from the axis names and labels given on the command line."""

from typing import Any

import pandas as pd

from bayes_mmtr.preprocessing.arrays import Axis
from bayes_mmtr.results.regions import find_axis, get_axis_labels, get_axis_names


def _parse_axis(axes: tuple[Axis, ...], text: str, option: str) -> int:
    return find_axis(axes, int(text) if text.isdecimal() and text not in get_axis_names(axes) else text, option)


def _parse_labels(axis: Axis, text: str) -> Any:
    """Parse `text` as a label list or a slice. An exact label match takes precedence over commas and colons."""
    labels_by_text = dict(zip(axis.label_strings, get_axis_labels(axis), strict=True))
    if text.count(":") == 1 and text not in labels_by_text:
        return slice(*(labels_by_text.get(end, end) if end else None for end in text.split(":")))
    return [labels_by_text.get(item, item) for item in ([text] if text in labels_by_text else text.split(","))]


def _build_contrast_table(model: Any, sums: list[str] | None, level: float) -> pd.DataFrame:
    if not sums or not all("=" in term for term in sums):
        raise ValueError("A contrast needs --sum AXIS=LABELS, such as --sum channel=Pz,Cz ms=250:400.")
    axes, weights = model.schema_.x_axes, {}
    for name, text in (term.split("=", 1) for term in sums):
        if (k := _parse_axis(axes, name, "--sum")) in weights:
            raise ValueError(f"--sum names {name!r} twice. Join its labels with commas.")
        weights[k] = _parse_labels(axes[k], text)
    return pd.DataFrame([{"sum": " ".join(sums), **model.contrast(weights, level)}])


def _build_region_table(model: Any, by: list[str] | None, level: float) -> pd.DataFrame:
    axes = model.schema_.x_axes
    if by:
        return model.region_table([_parse_axis(axes, text, "--by") for text in by], level)
    tables = [model.region_table(k, level).rename(index=str) for k in (None, *range(len(axes)))]
    return pd.concat(tables, keys=["all", *get_axis_names(axes)], names=["axis", "label"])


def build_result_table(
    model: Any, name: str, by: list[str] | None, sums: list[str] | None, level: float
) -> pd.DataFrame:
    """Return the table `name`, one of `TABLE_NAMES`, with its index converted to columns."""
    if name == "contrast":
        return _build_contrast_table(model, sums, level)
    table = {
        "regions": lambda: _build_region_table(model, by, level),
        "coefficients": lambda: model.coef_table(level),
        "groups": lambda: model.group_table(level),
        "loadings": lambda: model.components(level).loadings.rename(index=str, level="label"),
        "scores": lambda: model.components(level).scores,
        "variances": lambda: model.variance_components_,
        "checks": model.checks,
    }[name]()
    return table.reset_index(allow_duplicates=True)
