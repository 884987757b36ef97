"""From the setting `random_slopes` to terms."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bayes_mmtr.linalg.factors import MATRIX_COLUMNS, Columns
from bayes_mmtr.model.terms import GROUPS, FactorSlopes
from bayes_mmtr.preprocessing.schema import Rows, Schema


def validate_random_slopes(setting: Any) -> None:
    def is_name_list(names: Any) -> bool:
        return isinstance(names, str) or (isinstance(names, list | tuple) and all(isinstance(n, str) for n in names))

    if not (all(map(is_name_list, setting.values())) if isinstance(setting, Mapping) else setting in ("auto", False)):
        raise ValueError(
            "random_slopes must be 'auto', False, or a dict from 'groups' or a key of clusters to a list of covariate "
            f"names and 'X', not {setting!r}."
        )


def _get_columns(schema: Schema) -> dict[str, Columns]:
    """Return the columns of each covariate, and of "X". A covariate with one of those reserved names has no slopes."""
    columns = {each.name: tuple(each.terms) for each in schema.covariates if each.terms and each.name != "intercept"}
    return columns | {"X": MATRIX_COLUMNS}


def list_requested_slopes(setting: Mapping[Any, Any], schema: Schema) -> list[FactorSlopes]:
    columns, factors, terms = _get_columns(schema), {name: name for name in schema.factors} | {"groups": GROUPS}, {}
    for factor, names in setting.items():
        if str(factor) not in factors:
            raise ValueError(f"random_slopes has the factor {factor!r}, but the factors are {list(factors)}.")
        for name in [names] if isinstance(names, str) else names:
            if name not in columns:
                raise ValueError(f"random_slopes[{factor!r}] has {name!r}, which is not one of {list(columns)}.")
            terms[factor, name] = FactorSlopes(factors[str(factor)], name, columns[name])
    return list(terms.values())


def _varies_within_levels(values: np.ndarray, codes: np.ndarray) -> bool:
    return not np.array_equal(values, values[np.unique(codes, return_index=True)[1][codes]])


def list_estimable_slopes(schema: Schema, rows: Rows, factors: dict[str, np.ndarray]) -> list[FactorSlopes]:
    """Return the slopes of covariates, and then those of X by clusters, where levels have more rows than effects."""
    indices, terms = {name: index for index, name in enumerate(schema.terms)}, []
    for name, columns in _get_columns(schema).items():
        values = rows.Z if name == "X" else rows.W[:, [indices[column] for column in columns]]
        for factor, codes in factors.items():
            has_rows = 1 < codes.max() + 1 < len(codes) / (values[0].size + 1)
            # Slopes of X by groups are `diffuse_slopes`.
            if has_rows and (factor != GROUPS if name == "X" else _varies_within_levels(values, codes)):
                terms.append(FactorSlopes(factor, name, columns))
    return terms
