"""Build the output table of the `predict` command."""

import sys
from typing import Any

import pandas as pd

from bayes_mmtr.data.files import Dataset
from bayes_mmtr.data.label_normalization import format_list, normalize_label, validate_new_labels


def build_prediction_table(
    model: Any, data: Dataset, history: Dataset | None, level: float, of: str, population: bool
) -> pd.DataFrame:
    """Return the identifiers, group, prediction and interval of each row of `data`, in input order."""
    arguments: dict[str, Any] = data.keywords
    columns: dict[str, Any] = {}
    if data.groups is not None:
        columns = {"group": data.groups, "known_group": False}
    if not population:
        known_groups = {normalize_label(label): label for label in model.groups_}
        groups = pd.Series(data.groups)
        history_groups = pd.Series([] if history is None else history.groups, dtype=object)
        validate_new_labels(set(history_groups) - known_groups.keys(), known_groups)
        new_groups = groups[~groups.isin([*known_groups, *history_groups])].unique().tolist()
        validate_new_labels(new_groups, [*known_groups, *history_groups.unique()])
        labels = {label: known_groups.get(label, label) for label in {*groups, *history_groups}}
        arguments["groups"] = groups.map(labels)
        columns["known_group"] = groups.isin(known_groups)
        if history is not None:
            arguments["history"] = {
                "X": history.X,
                "y": history.y,
                "groups": history_groups.map(labels),
            } | history.keywords
            columns["history_rows"] = groups.map(history_groups.value_counts()).fillna(0).astype(int)
        if new_groups:
            print(f"New groups, predicted at the population mean: {format_list(new_groups)}", file=sys.stderr)
    columns["prediction"] = model.predict(data.X, **arguments)
    columns["lower"], columns["upper"] = model.predict_interval(data.X, **arguments, level=level, of=of).T
    ids = data.ids.rename(columns=lambda name: f"{name} (input)" if name in columns else name)
    return ids.assign(**columns)
