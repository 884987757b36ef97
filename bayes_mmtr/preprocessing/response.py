"""Validating a response against its family."""

import numpy as np
from scipy.special import kl_div

from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.model.families import Family
from bayes_mmtr.preprocessing.arrays import flatten_rows
from bayes_mmtr.preprocessing.labels import format_truncated
from bayes_mmtr.preprocessing.schema import Rows, Schema

MAX_OFFSET_RANGE = 30.0  # exposures that differ by a factor of 1e13


def _validate_rows(is_invalid: np.ndarray, message: str) -> None:
    """Raise ValueError if any row `is_invalid`. A second line of `message` is advice, which follows the row numbers."""
    if is_invalid.any():
        problem, *advice = message.split("\n")
        raise ValueError(
            ". ".join([f"{problem}, in rows {format_truncated(np.flatnonzero(is_invalid))} (counting from 0)", *advice])
            + "."
        )


def has_count_values(y: np.ndarray) -> bool:
    return bool(((y >= 0) & (y % 1 == 0)).all())


def validate_response(rows: Rows, family: Family, has_response: bool = True) -> None:
    """Raise ValueError for weights, trials or, if the rows have one, a response that `family` cannot have."""
    if rows.weights is not None:
        _validate_rows(rows.weights < 0, "sample_weight is negative")
    if rows.trials is not None:
        if not family.uses_trials:
            raise ValueError(
                f"trials belongs to the binomial family, and this is {family.name!r}. For exposure, use offset."
            )
        _validate_rows((rows.trials < 0) | (rows.trials % 1 != 0), "trials is negative or fractional")
    problems = family.find_invalid_responses(rows.y, rows.get_or_default("trials")) if has_response else {}
    for message, is_invalid in problems.items():
        _validate_rows(is_invalid, message)


def has_link_scale_offset(rows: Rows) -> bool:
    """Return whether the offset, if there is one, varies little enough to be on the scale of a log or logit link."""
    return rows.offset is None or bool(np.ptp(rows.offset) <= MAX_OFFSET_RANGE)


def validate_offset(rows: Rows) -> None:
    """Raise ValueError for an offset that no log or logit link could have."""
    if not has_link_scale_offset(rows):
        offset = rows.get_or_default("offset")
        raise ValueError(
            f"offset runs from {offset.min():.3g} to {offset.max():.3g}, and is added on the link's scale, where that "
            f"is a factor of over e^{MAX_OFFSET_RANGE:g}. For an exposure or a population, pass its logarithm."
        )


def describe_offset(rows: Rows, family: Family) -> list[str]:
    """Return a notice if the counts follow the offset itself far better than they follow its exponential."""
    if rows.offset is None or family.link != "log" or rows.offset.min() <= 0:
        return []

    def compute_deviance(exposure: np.ndarray) -> float:
        return float(2 * kl_div(rows.y, exposure * rows.y.sum() / exposure.sum()).sum())

    is_unlogged = compute_deviance(np.exp(rows.offset - rows.offset.max())) > 2 * compute_deviance(rows.offset)
    return [
        "y is closer to being proportional to offset than to exp(offset), which the log link assumes. If offset is an "
        "exposure or a population, pass its logarithm."
    ] * is_unlogged


def describe_extremes(rows: Rows, family: Family) -> list[str]:
    """Return a notice of the groups whose own rows put no bound on their effect."""
    assert rows.groups is not None
    codes, labels = rows.groups.factorize()
    return [
        f"Some groups have {description}, so their effects rest on how much the other groups differ: "
        f"{format_truncated(extreme)}."
        for description, is_extreme in family.find_extreme_responses(rows.y, rows.get_or_default("trials")).items()
        if len(extreme := labels[np.bincount(codes, ~is_extreme) == 0])
    ]


def describe_separation(schema: Schema, rows: Rows, family: Family, eta: np.ndarray) -> list[str]:
    """Return a notice if a term, or the fitted `eta`, separates the responses, so that no finite MLE exists."""
    if not (extremes := family.find_extreme_responses(rows.y, rows.get_or_default("trials"))):
        return []
    sides = [*(~is_extreme for is_extreme in extremes.values()), np.ones(len(eta), dtype=bool)][:2]
    width = 1 + rows.W.shape[1] + rows.X[0].size
    lows, highs = np.full((2, width), np.inf), np.full((2, width), -np.inf)
    for part in iterate_chunks(len(eta), width):
        columns = np.column_stack([eta[part], rows.W[part], flatten_rows(rows.X[part])])
        for k, side in enumerate(sides):
            lows[k] = np.minimum(lows[k], columns[side[part]].min(axis=0, initial=np.inf))
            highs[k] = np.maximum(highs[k], columns[side[part]].max(axis=0, initial=-np.inf))
    splits = np.flatnonzero((highs[::-1] <= lows).any(axis=0) & (lows.min(axis=0) < highs.max(axis=0)))
    names = np.array(["the terms together", *schema.column_names[1:]])
    named = format_truncated(names[splits[splits > 0] if splits.any() else splits])
    return [
        f"There is perfect separation: y is split exactly by {named}. "
        "The data give the sign of that effect but no bound on its size, so its estimate and interval mean little."
    ] * bool(len(splits))
