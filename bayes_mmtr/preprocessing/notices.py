"""Notices about non-identifiable terms and suspicious labels in a data set."""

import numpy as np

from bayes_mmtr.data.label_normalization import describe_missing_markers, describe_near_duplicates
from bayes_mmtr.linalg.layout import Blocks
from bayes_mmtr.preprocessing.labels import format_truncated
from bayes_mmtr.preprocessing.scaling import Scaling
from bayes_mmtr.preprocessing.schema import Rows, Schema


def _find_collinear_columns(blocks: Blocks) -> np.ndarray:
    """Return the model columns in an exact linear dependence, or none unless there are more rows than columns."""
    design = blocks.rows[:, :-1]
    if not 0 < design.shape[1] < blocks.layout.row_count:
        return np.zeros(0, dtype=int)
    gram = design.T @ design
    norms = np.sqrt(np.diag(gram))
    eigenvalues, eigenvectors = np.linalg.eigh(gram / np.outer(norms, norms))
    return np.flatnonzero((eigenvectors[:, eigenvalues < 1e-13 * eigenvalues[-1]] ** 2).sum(axis=1) > 1e-8)


def describe_redundancy(schema: Schema, scaling: Scaling, blocks: Blocks) -> list[str]:
    """Return one notice for each kind of constant, duplicated or collinear column."""
    first_entry_index = 1 + len(schema.terms)
    names = schema.column_names
    dropped_columns, notices = np.flatnonzero(scaling.weight == 0), []
    if len(terms := dropped_columns[(dropped_columns > 0) & (dropped_columns < first_entry_index)]):
        notices.append(
            "These covariates are constant, or collinear with earlier ones, so they are not identifiable. "
            f"Their coefficients are set to 0: {format_truncated(names[terms], 10)}."
        )
    if len(constant_entries := dropped_columns[dropped_columns >= first_entry_index]):
        notices.append(
            "These entries are constant, so they are confounded with an intercept. "
            f"Their coefficients are set to 0: {format_truncated(names[constant_entries], 10)}."
        )
    if len(duplicated_columns := np.flatnonzero(np.bincount(scaling.source)[: len(scaling.columns)] > 1)):
        duplicate_names = [" = ".join(names[scaling.source == column]) for column in duplicated_columns]
        notices.append(
            "These entries are duplicates, up to units, and are not separately identifiable. "
            f"They share their effect equally: {format_truncated(duplicate_names)}."
        )
    if len(collinear_columns := _find_collinear_columns(blocks)):
        notices.append(
            "These terms are collinear, so their separate effects are not identifiable: "
            f"{format_truncated(names[scaling.columns[collinear_columns]], 10)}."
        )
    return notices


def _find_confounded_covariates(schema: Schema, rows: Rows, scaling: Scaling, codes: np.ndarray) -> list[str]:
    """Return the names of the covariates that jointly span the indicators of the levels in `codes`, if any."""
    terms = np.flatnonzero(scaling.weight[: 1 + len(schema.terms)])
    if not 0 < codes.max() < len(terms):
        return []
    design = (np.column_stack([np.ones(len(codes)), rows.W])[:, terms] - scaling.centre[terms]) * scaling.weight[terms]
    means = np.random.default_rng(0).standard_normal(codes.max() + 1)[codes]
    solution = np.linalg.lstsq(design, means, rcond=None)[0]
    covariate_names = np.array(["", *(covariate.name for covariate in schema.covariates for _ in covariate.terms)])[
        terms
    ]
    is_spanned = np.abs(design @ solution - means).max() < 1e-7
    return [name for name in dict.fromkeys(covariate_names[np.abs(solution) > 1e-7].tolist()) if name and is_spanned]


def describe_label_problems(schema: Schema, rows: Rows, scaling: Scaling, random_intercept: bool) -> list[str]:
    """Return notices about probable typos in labels, and about random intercepts confounded with covariates."""
    assert rows.groups is not None
    notices = []
    for covariate in schema.covariates:
        levels = covariate.levels or ()
        # Any other missing-value marker passed validation only because a Categorical declared it as a level.
        notices += describe_near_duplicates(covariate.name, levels) + describe_missing_markers(
            covariate.name, {"NA"} & set(levels)
        )
    grouping_factors = [("groups", rows.groups, random_intercept), *((*pair, True) for pair in rows.clusters.items())]
    for name, labels, has_intercept in grouping_factors:
        codes, unique_labels = labels.factorize()
        notices += describe_near_duplicates(name, unique_labels)
        if has_intercept and (covariates := _find_confounded_covariates(schema, rows, scaling, codes)):
            notices.append(
                f"The covariates already give each level of {name} its own mean, so the variance of its random "
                f"intercept is not identified, and its estimate means nothing. Leave out: "
                f"{format_truncated(covariates)}."
            )
    return notices
