"""`Result`: the record of a fit. Prediction, tables, plots and storage read nothing else."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, Protocol

import numpy as np
import pandas as pd
from scipy import sparse

from bayes_mmtr.inference.map.gls_refit import GlsRefit
from bayes_mmtr.model.draws import ParameterDraws, RandomEffects
from bayes_mmtr.model.model import Model
from bayes_mmtr.model.terms import (
    MATRIX,
    ROW,
    ClusterIntercept,
    GroupIntercept,
    IsotropicSlopes,
    RandomTerm,
)
from bayes_mmtr.preprocessing.arrays import get_entry_names
from bayes_mmtr.preprocessing.lagged_response import find_lagged_responses
from bayes_mmtr.preprocessing.notices import describe_label_problems, describe_redundancy
from bayes_mmtr.preprocessing.problem import Problem
from bayes_mmtr.preprocessing.response import describe_extremes, describe_offset, describe_separation
from bayes_mmtr.preprocessing.schema import Rows, Schema
from bayes_mmtr.preprocessing.training import NOISE_FLOOR, NOISELESS_FACTOR, ScalingOptions, Training
from bayes_mmtr.results.checks import Check, describe_failures, run_checks
from bayes_mmtr.results.findings import Findings, build_findings
from bayes_mmtr.results.interpretation import describe_interpretation, revise_advice
from bayes_mmtr.results.intervals import RobustIntervals
from bayes_mmtr.results.joint_tests import JointTests, compute_joint_tests, format_axes_key
from bayes_mmtr.results.kept_rows import StoredRows
from bayes_mmtr.results.predictor import Predictor
from bayes_mmtr.results.variances import Variances, compute_variances


class Method(Protocol):
    """What a penalised estimate and a posterior each answer in their own way."""

    @property
    def title(self) -> str: ...

    @property
    def converged(self) -> bool: ...

    @property
    def ranks(self) -> tuple[int, ...]: ...

    @property
    def slope_probability(self) -> float:
        """The probability that the ranks are not 0."""

    def covariance_draws(self, mode: int) -> np.ndarray:
        """(D, Q_k, Q_k) multiples of Σ_k in the user's units, from the draws that have slopes."""

    def contrasts(self, predictor: Predictor, weights: sparse.csr_array, level: float) -> pd.DataFrame:
        """The estimate, SD and interval for each row of `weights` (L, T) on [intercept, covariates, vec B]."""

    def term_table(self, predictor: Predictor, level: float, x_matters: bool) -> pd.DataFrame:
        """Those for each term, and whether it is selected."""

    def selection_rule(self, level: float) -> str:
        """Which entries matter."""

    def variance_shares(self, level: float) -> pd.DataFrame:
        """Each eigenvalue's share of its Σ_k, on the standardised scale."""

    def rank_marginals(self) -> list[np.ndarray]:
        """For each axis, the probabilities of its ranks from 0 and their errors (2, S_k + 1); none if unknown."""

    def close_ranks(self) -> list[tuple[tuple[int, ...], float]]:
        """Other ranks that are nearly as likely, with their probabilities, if `rank_marginals` is empty."""

    def describe_convergence(self) -> list[str]:
        """How long it ran, and then its diagnostics."""


@dataclass(frozen=True)
class Result:
    """A fit, in the user's units."""

    method: Method
    predictor: Predictor
    options: ScalingOptions
    variances: Variances
    findings: Findings
    max_rank: tuple[int, ...]  # the maximum ranks that the fit ended with
    group_sizes: np.ndarray  # (n,)
    x_scales: np.ndarray  # (P1, …, Pd)
    notices: tuple[str, ...]
    stored_rows: StoredRows | None  # None after loading a file without them
    source: dict[str, Any]  # how the command line read the data
    tests: JointTests | None = None  # these two are not in older files
    checks: tuple[Check, ...] | None = None
    robust: RobustIntervals | None = None  # None where the model's intervals are never overridden

    @classmethod
    def from_fit(
        cls,
        training: Training,
        problem: Problem,
        method: Method,
        predictor: Predictor,
        draws: ParameterDraws,
        max_rank: tuple[int, ...],
        notices: list[str],
        refit: GlsRefit,
    ) -> Result:
        """Add the checks and the notices about the data. `draws` are all there are, on the standardised scale."""
        schema, scaling, rows, family = training.schema, training.scaling, training.rows, predictor.model.family
        findings, predictor = build_findings(training, predictor, draws)
        variances, lagged = (
            compute_variances(training, problem, predictor, draws),
            find_lagged_responses(rows, training.codes),
        )
        is_exact = (
            family.has_residual_scale and variances.noise < NOISELESS_FACTOR * NOISE_FLOOR * training.response_variance
        )
        confounding = np.append(refit.confounding, np.nan)[scaling.source]
        confounding[lagged] = np.nan  # the check's remedy does not apply to a lagged response
        checks = revise_advice(
            () if is_exact else run_checks(predictor, rows, confounding[-scaling.x_sizes.size :]), training, problem
        )
        of_data = describe_redundancy(schema, scaling, problem.blocks) + describe_extremes(rows, family)
        of_data += describe_interpretation(training, problem, lagged) + describe_offset(rows, family)
        of_data += describe_label_problems(schema, rows, scaling, training.options.random_intercept)
        if not family.has_residual_scale:
            of_data += describe_separation(
                schema, rows, family, predictor.compute_linear_predictor(rows, population=True)
            )
        elif is_exact:
            of_data.append("y has next to no noise: the fit is almost exact, and its variances mean little.")
        if count := training.excluded_row_count:
            of_data.append(f"{count:,} rows have a weight of 0 or no trials, and are left out of the fit.")
        return cls(
            method=method,
            predictor=predictor,
            options=training.options,
            variances=variances,
            findings=findings,
            max_rank=max_rank,
            group_sizes=np.bincount(training.codes),
            x_scales=scaling.x_sizes,
            notices=(*of_data, *notices, *describe_failures(checks)),
            stored_rows=StoredRows.from_training(training),
            source={},
            tests=compute_joint_tests(refit, scaling),
            checks=checks,
            robust=RobustIntervals.from_gls_refit(refit, scaling) if refit.clusters else None,
        )

    @property
    def model(self) -> Model:
        return self.predictor.model

    @property
    def z_weights(self) -> tuple[np.ndarray, ...]:
        """The multipliers (Q_k,) that standardise Z."""
        return self.predictor.z_design.weights

    @property
    def has_isotropic_slopes(self) -> bool:
        return IsotropicSlopes.name in self.model.names

    @property
    def schema(self) -> Schema:
        return self.predictor.schema

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.method.ranks

    @property
    def has_slopes(self) -> bool:
        return any(self.ranks) or self.has_isotropic_slopes

    @property
    def slope_probability(self) -> float:
        """The probability that there are slopes, Kronecker or isotropic."""
        return 1.0 if self.has_isotropic_slopes else self.method.slope_probability

    @property
    def coef(self) -> np.ndarray:
        """B, in the shape of X's rows."""
        return self.predictor.beta[1 + len(self.schema.terms) :].reshape(self.schema.x_shape)

    @property
    def slopes(self) -> np.ndarray:
        """A_i (n, Q1, …, Qd)."""
        return (self.scaled_slopes * self.predictor.z_design.multipliers).reshape(-1, *self.schema.z_shape)

    @property
    def scaled_slopes(self) -> np.ndarray:
        """vec A_i (n, Q), as the predictor keeps them: the sum of all the groups' terms on Z."""
        means = (self.predictor.effects.means[term.name] for term in self.predictor.terms if term.is_group_slopes)
        return sum(means, np.zeros((len(self.group_sizes), prod(self.schema.z_shape))))

    @property
    def intercepts(self) -> np.ndarray:
        """a_i (n,), at the mean of Z."""
        return self.predictor.effects.means.get(GroupIntercept.name, np.zeros((len(self.group_sizes), 1)))[:, 0]

    @property
    def cluster_effects(self) -> dict[str, dict[Any, float]]:
        """By factor and level. A shared matrix is identified by the first row that has it."""
        effects = {}
        for term in self.model.level_terms:
            if isinstance(term, ClusterIntercept):
                labels, is_matrix = self.predictor.levels[term.factor], term.factor == MATRIX
                keys = np.asarray(self.findings.matrix_rows).tolist() if is_matrix and len(labels) else labels
                pairs = zip(keys, self.predictor.effects.means[term.name][:, 0], strict=True)
                effects[term.factor] = dict(sorted(pairs) if is_matrix else pairs)
        return effects

    @property
    def variance_components(self) -> pd.Series:
        """The mean variance of one effect of each term, in the user's units."""
        variances, components = self.variances, {}
        of_rows = variances.terms | {GroupIntercept.name: variances.intercept, IsotropicSlopes.name: variances.diffuse}
        for term in self.model.random_terms:
            design = self.predictor.designs[term.columns]
            if term.has_shape_parameters:
                components[term.label] = np.diag(self.term_covariances[term.name]).mean()
            elif term is not self.model.slopes:
                units = (design.flat_weights * design.multipliers / design.norm)[design.flat_weights != 0]
                of_row = variances.clusters[term.factor] if isinstance(term, ClusterIntercept) else of_rows[term.name]
                components[term.label] = of_row * (units @ units) / max(len(units), 1)
        index = pd.MultiIndex.from_tuples(list(components), names=["factor", "term"])
        return pd.Series(list(components.values()), index, float, "variance")

    def _list_custom_terms(self) -> list[tuple[RandomTerm, list[str], np.ndarray | float]]:
        """Return the terms of the setting `terms`, with their columns' names and multipliers."""
        terms = self.model.custom_terms
        entries = list(get_entry_names(self.schema.z_axes, np.arange(prod(self.schema.z_shape)))) if terms else []
        designs = [self.predictor.designs[term.columns] for term in terms]
        return [
            (term, entries if design.indices is None else list(term.columns), design.multipliers)
            for term, design in zip(terms, designs, strict=True)
        ]

    @property
    def term_effects(self) -> dict[str, pd.DataFrame]:
        """Each custom term's effects, by level and column."""
        levels, means = self.predictor.levels, self.predictor.effects.means
        return {
            term.name: pd.DataFrame(means[term.name] * units, levels[term.factor], names)
            for term, names, units in self._list_custom_terms()
        }

    @property
    def term_covariances(self) -> dict[str, pd.DataFrame]:
        """The covariance of one level's effects in each custom term."""
        draws, covariances = self.predictor.point or self.predictor.draws, {}
        for term, names, units in self._list_custom_terms():
            roots = draws.covariance[term.name].scale(draws.tau).compute_draw_loadings(np.eye(len(names)) * units)
            covariances[term.name] = pd.DataFrame(
                np.einsum("dir,djr->ij", roots, roots, optimize=True) / len(roots), names, names
            )
        return covariances

    @property
    def noise_scales(self) -> dict[Any, float]:
        """s_i by group label."""
        logs, groups = self.predictor.effects.log_scales, self.predictor.groups
        return dict(zip(groups, np.ones(len(groups)) if logs is None else np.exp(logs).mean(axis=0), strict=True))

    def z_units(self, standardized: bool) -> list[np.ndarray]:
        """For each axis, multipliers (Q_k,) that take slopes to the standardised scale, or leave them alone."""
        if standardized and self.options.standardize:
            return [np.divide(1, w, out=np.zeros(len(w)), where=w > 0) for w in self.z_weights]
        return [np.ones(len(w)) for w in self.z_weights]

    def covariances(self, standardized: bool = False) -> list[np.ndarray]:
        """Each Σ_k with unit trace, averaged over the draws that have slopes; I/Q_k if there are none."""
        found = []
        for mode, units in enumerate(self.z_units(standardized)):
            draws = self.method.covariance_draws(mode) * np.outer(units, units)
            draws = draws if len(draws) else np.eye(len(units))[None]
            found.append((draws / np.trace(draws, axis1=1, axis2=2)[:, None, None]).mean(axis=0))
        return found

    def x_matters(self, level: float) -> bool:
        """By the test of all of B. An older file has none, and took it for granted."""
        return self.tests is None or bool(self.tests.p_values[format_axes_key(())].item() < 1 - level)

    def compute_contrasts(self, weights: sparse.csr_array, level: float) -> pd.DataFrame:
        """Return the estimate, SD and interval for each row of `weights` (L, T) on [intercept, covariates, vec B]."""
        table = self.method.contrasts(self.predictor, weights, level)
        return self.robust.widen_intervals(table, weights, level) if self.robust else table

    def coef_table(self, level: float = 0.95) -> pd.DataFrame:
        terms, entries = self.schema.terms, get_entry_names(self.schema.x_axes, np.arange(prod(self.schema.x_shape)))
        table = self.method.term_table(self.predictor, level, self.x_matters(level))
        if self.robust:
            table = self.robust.widen_intervals(table, sparse.eye_array(len(table), format="csr"), level)
        table["matters"] = table["selected"] & ((table["lower"] > 0) | (table["upper"] < 0))
        table = table.set_axis(pd.Index(["intercept", *terms, *entries], name="term"))
        table.insert(0, "kind", ["intercept"] + ["covariate"] * len(terms) + ["entry"] * len(entries))
        return table.iloc[0 if self.options.intercept else 1 :]

    def without_rows(self) -> Result:
        """Return this fit with nothing that identifies a training row or confirms a guess of its matrix.

        The digest of a matrix with few possible values can be inverted by trying them all, so shared matrices' digests,
        row numbers and effects are removed. Their variance stays, and every matrix then counts as a new one. The
        effects of single rows go too, but for each group's last state.
        """
        (means, latent, log_scales), levels = self.predictor.effects, dict(self.predictor.levels)
        for term in self.model.level_terms:
            if term.factor in (MATRIX, ROW):
                means, latent = (
                    means | {term.name: means[term.name][:0]},
                    latent | {term.name: latent[term.name][:, :0]},
                )
                levels[term.factor] = levels[term.factor][:0]
        effects = RandomEffects(means, latent, log_scales)
        predictor = replace(self.predictor, levels=levels, effects=effects, neighborhoods=None)
        return replace(self, predictor=predictor, findings=self.findings._replace(matrix_rows=None), stored_rows=None)

    def get_stored_rows(self) -> StoredRows:
        if self.stored_rows is None:
            raise ValueError("This needs the training rows, which the file did not hold. Save with include_data=True.")
        return self.stored_rows

    def get_rows(self) -> Rows:
        """Return the training rows."""
        return self.get_stored_rows().to_rows(self.predictor)

    def get_checks(self) -> tuple[Check, ...]:
        """A file from before the checks can still have those of its residuals, if it holds its rows."""
        return run_checks(self.predictor, self.get_rows(), np.zeros(0)) if self.checks is None else self.checks

    def fitted_table(self) -> pd.DataFrame:
        rows = self.get_rows()
        fitted, population = self.predictor.predict_mean(rows), self.predictor.predict_mean(rows, population=True)
        return pd.DataFrame({"group": rows.groups, "observed": rows.y, "fitted": fitted, "population": population})


class Fitted(Protocol):
    """An estimator, as the plots and the report see it."""

    @property
    def result_(self) -> Result: ...

    @property
    def fitted_params_(self) -> dict[str, Any]: ...
