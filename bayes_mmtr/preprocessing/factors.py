"""The grouping factors that are declared in `clusters`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_mmtr.data.containers import to_numpy_or_pandas
from bayes_mmtr.model.terms import MATRIX
from bayes_mmtr.preprocessing.labels import factorize_labels, read_labels


class GroupingFactor(NamedTuple):
    """The level index of each row and the level labels of one grouping factor."""

    codes: np.ndarray  # (N,) the level index of each row
    labels: pd.Index  # (q_f,) sorted; for equal matrices, their digests
    neighborhoods: Any = None  # the `MatrixNeighborhoods` of matrices that are only nearly equal


def read_clusters(clusters: Any) -> dict[str, pd.Index]:
    """Return the row labels of each grouping factor in `clusters`, keyed by the factor's name."""
    if clusters is None:
        return {}
    if not isinstance(clusters := to_numpy_or_pandas(clusters), Mapping | pd.DataFrame):
        raise ValueError("clusters must be a dict or DataFrame of named factors, such as {'stimulus': labels}.")
    names = list(clusters)
    if len(set(map(str, names))) < len(names) or MATRIX in names:
        raise ValueError(f"clusters needs a distinct name for each factor, and {MATRIX!r} is reserved: not {names}.")
    return {str(name): read_labels(clusters[name], f"clusters[{name!r}]") for name in names}


def is_nested_in(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Return whether all the rows of each level in the codes `inner` (N,) have one level in `outer`."""
    parents = np.empty(inner.max() + 1, dtype=outer.dtype)
    parents[inner] = outer
    return np.array_equal(parents[inner], outer)


def is_same_partition(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether the level codes `first` and `second` (N,) define the same partition of the rows."""
    return is_nested_in(first, second) and is_nested_in(second, first)


def build_declared_factors(
    clusters: dict[str, pd.Index], groups: np.ndarray, has_noise: bool
) -> dict[str, GroupingFactor]:
    """Encode each factor in `clusters`. Raise ValueError if the variance of a factor is not identifiable."""
    factors, previous_codes = {}, {"groups": groups}
    for name, labels in clusters.items():
        argument_name = f"clusters[{name!r}]"
        factor = factors[name] = GroupingFactor(*factorize_labels(labels, argument_name))
        if len(factor.labels) == 1:
            raise ValueError(f"{argument_name} has a single level, so its variance cannot be estimated. Omit it.")
        if len(factor.labels) == len(labels) and has_noise:
            raise ValueError(f"{argument_name} has a level for each row, so it is confounded with the residuals.")
        if duplicate_name := next(
            (
                previous_name
                for previous_name, codes in previous_codes.items()
                if is_same_partition(factor.codes, codes)
            ),
            None,
        ):
            raise ValueError(
                f"{argument_name} has the same levels as {duplicate_name}, so the two are confounded. Omit it."
            )
        previous_codes[argument_name] = factor.codes
    return factors
