"""Notices for data that change what B means, or that keep "auto" from a model that it would otherwise select."""

import numpy as np

from bayes_mmtr.preprocessing.labels import format_truncated
from bayes_mmtr.preprocessing.problem import Problem
from bayes_mmtr.preprocessing.schema import Schema
from bayes_mmtr.preprocessing.ties import Ties
from bayes_mmtr.preprocessing.training import Training
from bayes_mmtr.results.checks import Check


def _describe_family(training: Training) -> list[str]:
    (model, *_), labels = training.specification, training.schema.response_labels
    is_inferred = training.specification.is_family_inferred
    if labels:
        return [f"y holds two labels. {labels[1]!r} counts as 1, the success, and {labels[0]!r} as 0."]
    if is_inferred and model.family.name == "negative-binomial":
        return [
            "y holds whole numbers that spread more where they are larger, so it is fitted as counts, with a log link: "
            "B is a change in log mean, and not in y's units. If y is a rounded measurement, set family='normal'."
        ]
    return []


def _describe_ties(training: Training) -> list[str]:
    if not Ties.from_response(training.rows.y, training.codes).is_constant_within_groups:
        return [
            "Most values of y are tied, and random slopes could fit the few others exactly, so the model has none."
        ] * training.has_too_few_untied_rows
    if not training.options.random_intercept:
        consequence = "its rows are counted as independent, and the intervals are too narrow"
    else:
        consequence = "the random intercepts fit it exactly, and the tests of B can miss an effect between groups"
    return [
        f"y is constant within every group, so {consequence}. Analyse one row for each group instead: average X and "
        "the covariates within groups, and fit with max_rank=0 and random_intercept=False."
    ]


def _describe_lagged_responses(schema: Schema, lagged: np.ndarray) -> list[str]:
    return [
        f"The group's previous y is a term of the model: {format_truncated(schema.column_names[lagged])}. A lagged "
        "response "
        "carries the random intercept, so its coefficient is biased upward, and group_means would bias it downward. "
        "Add its value in each group's first row as a covariate (Wooldridge 2005)."
    ] * bool(len(lagged))


def _describe_skewness(training: Training, problem: Problem) -> list[str]:
    if problem.skewed_column is None:
        return []
    name = training.schema.column_names[training.scaling.columns[problem.skewed_column]]
    cause = f"The noise is skewed, and its scale depends on {name}"
    if problem.model.family.name == "student":
        return [f"{cause}, so under family='student' B describes a typical y, and not its mean. Use family='normal'."]
    return [
        f"{cause}. Student t noise or group-specific residual variances would then bias B away from the effect on the "
        "mean, so neither is selected automatically."
        + " Nor are random slopes, which such noise can imitate: a Student t fit shows none."
        * problem.excludes_slopes
    ]


def _describe_omitted_terms(problem: Problem) -> list[str]:
    notices = [
        f"The residuals show a sign of a further term ({': '.join(term.label)}), but it would make the fit far slower, "
        f"so it was not tried. Ask for it with the setting {term.setting_name}."
        for term in problem.skipped
    ]
    return (
        notices
        + [
            "Random slopes would fit, but a split-half test contradicts them: they do not carry over from the first "
            "half of a group's rows to the second. So the model has none. If the rows come in sessions or blocks, "
            "declare those in clusters."
        ]
        * problem.has_transient_slopes
    )


def describe_interpretation(training: Training, problem: Problem, lagged: np.ndarray) -> list[str]:
    """Return all such notices. `lagged` holds the indices from `find_lagged_responses`."""
    return [
        *_describe_family(training),
        *_describe_ties(training),
        *_describe_lagged_responses(training.schema, lagged),
        *_describe_skewness(training, problem),
        *_describe_omitted_terms(problem),
    ]


def revise_advice(checks: tuple[Check, ...], training: Training, problem: Problem) -> tuple[Check, ...]:
    """Return `checks` without advice to learn the noise's scales, where ties or skewness have ruled that out."""
    cause = training.specification.tie_cause
    if cause is None and problem.skewed_column is not None and problem.model.family.name == "normal":
        cause = "the noise is skewed, with a scale that depends on the terms"
    if cause is None:
        return checks
    advice = f"This is expected, since {cause}. B is still the effect on the mean, but prediction intervals are rough."
    return tuple(
        check._replace(advice=advice) if check.name in ("tails", "uneven noise") else check for check in checks
    )
