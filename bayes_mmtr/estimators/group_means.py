"""Group-mean covariates, which separate an entry's between-group slope from its within-group slope."""

from typing import Any

import numpy as np
import pandas as pd

from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.preprocessing.arrays import flatten_rows, get_entry_names, read_matrices, validate_finite
from bayes_mmtr.preprocessing.labels import factorize_labels, format_truncated, read_labels


def group_means(X: Any, groups: Any, entries: Any = None) -> pd.DataFrame:
    """Return each row's group mean of the `entries` of X, named as in `coef_table`. The default is all entries.

    Pass the result as `covariates`. B then contains the within-group slopes of those entries, and the coefficient of
    each mean is the between-group slope minus the within-group slope (Mundlak 1978).
    """
    (matrices, axes), codes = read_matrices(X, "X"), factorize_labels(read_labels(groups, "groups"), "groups")[0]
    if len(codes) != len(matrices):
        raise ValueError(f"groups has {len(codes)} rows, but X has {len(matrices)}.")
    validate_finite(matrices, "X")
    names = get_entry_names(axes, np.arange(matrices[0].size))
    requested_entries = names if entries is None else [str(entry) for entry in np.atleast_1d(entries)]
    if unknown_entries := sorted(set(requested_entries) - set(names)):
        raise ValueError(
            f"entries has {unknown_entries[0]!r}, but X's entries are {format_truncated([*map(repr, names)])}."
        )
    group_sizes = np.bincount(codes)
    sums = np.zeros((len(group_sizes), len(names)))
    for chunk in iterate_chunks(len(codes), len(names)):
        np.add.at(sums, codes[chunk], flatten_rows(matrices[chunk]))
    means = pd.DataFrame(sums / group_sizes[:, None], columns=names)[requested_entries].add_prefix("group mean of ")
    return means.iloc[codes].set_axis(groups.index if isinstance(groups, pd.Series) else pd.RangeIndex(len(codes)))
