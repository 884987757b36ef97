"""The estimates of the family's and the terms' own parameters."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bayes_mmtr.model.draws import ParameterDraws
from bayes_mmtr.model.families import StudentT
from bayes_mmtr.model.terms import MATRIX, ROW
from bayes_mmtr.preprocessing.training import Training
from bayes_mmtr.results.predictor import Predictor

MAX_DOWNWEIGHTED_ROWS = 10
MAX_REPORTED_WEIGHT = 0.25  # of a typical row's


class Findings(NamedTuple):
    selected: tuple[str, ...]  # the names of the components that "auto" added
    estimates: dict[str, dict[str, Any]]  # by component, and by the parameter's reported name
    downweighted_rows: tuple[tuple[int, float], ...] = ()  # the indices and weights of the rows that count least
    matrix_rows: np.ndarray | None = None  # for each shared matrix, the first row that has it


def build_findings(training: Training, predictor: Predictor, draws: ParameterDraws) -> tuple[Findings, Predictor]:
    """Return the findings, and the predictor with the mean of skewed noise.

    A family's estimates are medians of the `draws`, since a dispersion's mean may be infinite. The others are means.
    """
    model, rows, specification, estimates = predictor.model, training.rows, training.specification, {}
    for component in model.components:
        average: Any = np.median if component is model.family else np.mean
        estimates[component.name] = {
            name: average(values, axis=0) for name, values in component.summarize_parameters(draws.auxiliary).items()
        }
    selected = [model.family.name] * (specification.is_family_inferred and not model.family.has_residual_scale)
    findings = Findings(
        (*selected, *(each.name for each in specification.optional if each.name in model.names)), estimates
    )
    if MATRIX in model.factor_names:
        first_rows = np.unique(specification.grouping_factors[MATRIX].codes, return_index=True)[1]
        findings = findings._replace(matrix_rows=training.row_indices[first_rows])
    if not isinstance(family := model.family, StudentT):
        return findings, predictor

    residuals, log_scales = rows.y - predictor.predict_mean(rows), predictor.effects.log_scales
    if ROW in model.factor_names:
        terms, codes = (
            [term for term in model.level_terms if term.factor == ROW],
            specification.grouping_factors[ROW].codes,
        )
        residuals -= sum(predictor.effects.means[term.name][codes, 0] for term in terms)
    scales = draws.tau.mean() * (1.0 if log_scales is None else np.exp(log_scales.mean(axis=0))[training.codes])
    weights = family.compute_expected_precisions(
        rows.get_or_default("weights") * (residuals / scales) ** 2, family.restore_parameters(estimates[family.name])
    )
    lowest = [
        row for row in np.argsort(weights, kind="stable")[:MAX_DOWNWEIGHTED_ROWS] if weights[row] < MAX_REPORTED_WEIGHT
    ]
    # Shrinking by its own error keeps one outlier from shifting every prediction.
    noise_mean = residuals.mean() * max(1 - residuals.var() / len(residuals) / max(residuals.mean() ** 2, 1e-300), 0.0)
    downweighted = tuple((int(training.row_indices[row]), float(weights[row])) for row in lowest)
    return findings._replace(downweighted_rows=downweighted), replace(predictor, noise_mean=float(noise_mean))
