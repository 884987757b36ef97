"""From an estimator's settings to the model that it must have, and the components that "auto" may add."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_mmtr.model.component import Component
from bayes_mmtr.model.families import FAMILIES, Binomial, Family, Normal, StudentT, get_family
from bayes_mmtr.model.model import Model
from bayes_mmtr.model.scale_mixture import ScaleMixture
from bayes_mmtr.model.terms import (
    GROUPS,
    MATRIX,
    ROW,
    TERM_TYPES,
    TIME,
    ClusterIntercept,
    FactorSlopes,
    GroupIntercept,
    GroupVariance,
    IsotropicSlopes,
    KroneckerSlopes,
    MatrixIntercept,
    RandomTerm,
    RowIntercept,
    SerialCorrelation,
    SerialEffect,
    Term,
    TimeEffect,
)
from bayes_mmtr.preprocessing.factors import GroupingFactor, build_declared_factors
from bayes_mmtr.preprocessing.random_slopes import list_estimable_slopes, list_requested_slopes
from bayes_mmtr.preprocessing.schema import Rows, Schema
from bayes_mmtr.preprocessing.shared_matrices import find_shared_matrix_factor
from bayes_mmtr.preprocessing.ties import Ties
from bayes_mmtr.preprocessing.times import compute_row_ranks, is_sorted_by_response, measure_spacing, read_date_labels

AUTO = "auto"
TERM_SETTINGS = ("shared_matrix", "serial", "group_noise", "diffuse_slopes", "white_noise", "time_effect", "row_effect")


class ModelOptions(NamedTuple):
    """The settings of those names."""

    family: str | Family = AUTO
    shared_matrix: bool | str = AUTO
    serial: bool | str = AUTO
    group_noise: bool | str = AUTO
    diffuse_slopes: bool | str = AUTO
    white_noise: bool | str = AUTO
    time_effect: bool | str = AUTO
    row_effect: bool | str = AUTO
    random_slopes: Any = AUTO
    terms: tuple[RandomTerm, ...] = ()
    selects_automatically: bool = True  # whether "auto" may add anything

    @classmethod
    def from_model(cls, model: Model) -> ModelOptions:
        """Return the options that give exactly the family and the terms of `model`."""
        present = {term.setting_name for term in model.terms} | ({"serial"} if model.serial_process else set())
        switches: dict[str, Any] = {name: name in present for name in TERM_SETTINGS} | {"random_slopes": {}}
        for factor, covariate in (term.label for term in model.terms if isinstance(term, FactorSlopes)):
            switches["random_slopes"].setdefault(factor, []).append(covariate)
        return cls(model.family, **switches, terms=model.custom_terms, selects_automatically=False)

    def get_initial_family(self, rows: Rows) -> Family:
        """Return the family, as far as it can be told without a fit."""
        if self.family != AUTO:
            return get_family(self.family)
        is_binary = self.selects_automatically and np.isin(rows.y, (0, 1)).all()
        return Binomial() if is_binary or rows.trials is not None else Normal()


class ModelSpecification(NamedTuple):
    model: Model  # what was requested
    optional: tuple[Component, ...]  # what selection may add, in the order in which it tries them
    grouping_factors: dict[str, GroupingFactor]  # all but `groups` that the model may have
    gap: float | None  # the unit of the rows' times, if they have an order
    is_family_inferred: bool
    tie_cause: str | None = None  # why "auto" learns no noise scales, if ties in y are the reason
    is_automatic: bool = False  # whether "auto" may add terms, and cluster-robust statistics may override the model


def _find_collapsing_mixtures(ties: Ties, model: Model, optional: list[Component]) -> dict[str, str]:
    """Return the cause for each `optional` scale mixture that would collapse onto `ties`. A requested one raises."""
    for mixture in model.scale_mixtures:
        if cause := ties.describe_collapse(mixture.name, StudentT.name in model.names):
            raise ValueError(
                f"{mixture.setting} cannot be fitted, because {cause}: the noise's scale would collapse to zero on the "
                "tied rows. Use family='normal' and group_noise=False."
            )
    may_be_student = any(isinstance(component, StudentT) for component in (model.family, *optional))
    causes = {
        each.name: ties.describe_collapse(each.name, may_be_student)
        for each in optional
        if isinstance(each, ScaleMixture)
    }
    return {name: cause for name, cause in causes.items() if cause}


def _validate_custom_terms(terms: tuple[RandomTerm, ...], factor_names: list[str]) -> None:
    names, reserved = [term.name for term in terms], [*FAMILIES, *(kind.name for kind in TERM_TYPES.values())]
    for term in terms:
        if (
            not term.name.isidentifier()
            or names.count(term.name) > 1
            or term.name in (*reserved, "cluster", "effect", "diffuse", "row", "time", "random_slope")
        ):
            raise ValueError(f"Each of terms needs a name of its own that is a Python identifier, not {term.name!r}.")
        if term.factor not in (GROUPS, *factor_names):
            raise ValueError(f"{term!r} has the factor {term.factor!r}, which is not a key of clusters.")
        if term.factor != GROUPS and term.has_shape_parameters:
            raise ValueError(
                f"{term!r} defines build_covariance_factor, so it must be a term of the groups, with no factor."
            )


class _Candidate(NamedTuple):
    term: Term
    setting: bool | str
    is_estimable: Any  # well enough for "auto" to try it


def _list_serial_candidates(
    rows: Rows, groups: np.ndarray, options: ModelOptions, has_noise: bool, is_ordered: bool
) -> list[_Candidate]:
    if options.white_noise is True and (options.serial is False or not has_noise):
        raise ValueError("white_noise=True belongs to serial correlation in a normal or Student t response.")
    is_requested = True in (options.serial, options.white_noise) or (rows.time is not None and options.serial == AUTO)
    if is_requested and not is_ordered:
        raise ValueError("serial=True needs time here: each group's rows are sorted by y, so their order says nothing.")
    gap, is_evenly_spaced = (
        measure_spacing(groups, rows.time) if is_requested and rows.time is not None else (1.0, True)
    )
    setting, longest = is_requested or options.serial, np.bincount(groups).max() * is_ordered
    effect = SerialEffect(gap, has_noise, is_evenly_spaced)
    if not has_noise:
        return [_Candidate(effect, setting, longest > 2)]
    residuals = _Candidate(SerialCorrelation(gap, is_evenly_spaced), setting, longest > 2)
    with_noise = _Candidate(effect, setting and options.white_noise, longest > 3)
    return [with_noise] if options.white_noise is True else [residuals, with_noise]


def _build_time_effect(rows: Rows, serial: Any, is_requested: bool) -> tuple[TimeEffect, GroupingFactor] | None:
    """Return the term and its factor, from `time` or else from the first factor of dates, if there are three times."""
    sources = (
        [(None, rows.time)] if rows.time is not None else ((n, read_date_labels(c)) for n, c in rows.clusters.items())
    )
    source, time = next(((name, time) for name, time in sources if time is not None), (None, np.zeros(1)))
    if len(distinct := np.unique(time)) < 3:
        if is_requested:
            raise ValueError("time_effect=True needs time, or dates in clusters, with at least three distinct values.")
        return None
    gap = serial.gap if serial and source is None else float(np.median(np.diff(distinct)))
    ticks, codes = np.unique((term := TimeEffect(gap, distinct[0], source)).compute_ticks(time), return_inverse=True)
    return term, GroupingFactor(codes, pd.Index(ticks))


def _list_slope_candidates(
    schema: Schema, rows: Rows, codes: dict[str, np.ndarray], options: ModelOptions, has_slopes: bool
) -> list[_Candidate]:
    """Return the slopes of covariates, and then those of X. `codes` has the groups and the declared factors."""
    isotropic = _Candidate(
        IsotropicSlopes(),
        options.diffuse_slopes,
        has_slopes and rows.Z[0].size > 1 and np.bincount(codes[GROUPS]).max() > 1,
    )
    if options.random_slopes == AUTO:
        terms = list_estimable_slopes(schema, rows, codes) if options.selects_automatically else []
    else:
        terms = list_requested_slopes(options.random_slopes or {}, schema)
    candidates = [
        _Candidate(term, options.random_slopes != AUTO or AUTO, True) for term in terms if not term.is_group_slopes
    ]
    if len(candidates) < len(terms) and options.diffuse_slopes is False:
        raise ValueError("random_slopes asks for slopes of X by groups, which diffuse_slopes=False leaves out.")
    return [*candidates, isotropic._replace(setting=len(candidates) < len(terms) or isotropic.setting)]


def specify_model(
    schema: Schema,
    rows: Rows,
    groups: np.ndarray,
    options: ModelOptions,
    has_slopes: bool,
    has_intercept: bool,
    ties: Ties,
) -> ModelSpecification:
    """Raise ValueError for an option that the rows cannot meet."""
    has_noise = (family := options.get_initial_family(rows)).has_residual_scale
    if (options.row_effect if has_noise else options.group_noise) is True:
        raise ValueError(
            f"{'row_effect' if has_noise else 'group_noise'}=True does not apply to the {family.name} family."
        )
    factors = build_declared_factors(rows.clusters, groups, has_noise)
    codes = {GROUPS: groups} | {name: factor.codes for name, factor in factors.items()}
    _validate_custom_terms(options.terms, list(factors))
    terms: list[Term] = [*[KroneckerSlopes()] * has_slopes, *[GroupIntercept()] * has_intercept]
    terms += [*map(ClusterIntercept, factors), *options.terms]
    if options.shared_matrix is True or (options.shared_matrix == AUTO and options.selects_automatically):
        if isinstance(matrices := find_shared_matrix_factor(rows.X, list(codes.values())), GroupingFactor):
            factors[MATRIX] = matrices
        elif options.shared_matrix is True:
            raise ValueError(f"shared_matrix=True cannot be met: {matrices}.")

    is_ordered = rows.time is not None or not is_sorted_by_response(rows.y, groups)
    of_serial = _list_serial_candidates(rows, groups, options, has_noise, is_ordered)
    serial: Any = of_serial[0].setting and of_serial[0].term
    *of_factors, isotropic = _list_slope_candidates(schema, rows, codes, options, has_slopes)
    has_row_factor = any(each.max() + 1 == len(each) for each in codes.values())
    candidates = [  # in the order in which they are tried: what is wrong with single rows masks the rest
        _Candidate(RowIntercept(), options.row_effect, rows.get_or_default("trials").max() > 1 and not has_row_factor),
        _Candidate(GroupVariance(), options.group_noise, has_noise and 0 < groups.max() < len(groups) - 1),
        *of_factors,
        _Candidate(MatrixIntercept(), options.shared_matrix, MATRIX in factors),
        *of_serial,
    ]
    if options.time_effect and (found := _build_time_effect(rows, serial, options.time_effect is True)):
        factors[TIME] = found[1]
        candidates.append(_Candidate(found[0], options.time_effect, groups.max() > 0))
    candidates.append(isotropic)  # it can pass for any of the others, and makes each of their fits slower
    terms += [term for term, setting, _ in candidates if setting is True]
    optional: list[Component] = [StudentT()] * (options.family == AUTO and has_noise)
    optional += [term for term, setting, is_estimable in candidates if setting == AUTO and is_estimable]
    model, optional = Model(family, tuple(terms)), optional * options.selects_automatically
    if any(getattr(each, "factor", None) == ROW for each in (*terms, *optional)):
        factors[ROW] = GroupingFactor(compute_row_ranks(groups, rows.time), pd.RangeIndex(len(groups)))
    collapsing = _find_collapsing_mixtures(ties, model, optional)
    return ModelSpecification(
        model=model,
        optional=tuple(component for component in optional if component.name not in collapsing),
        grouping_factors=factors,
        gap=(serial.gap if serial else 1.0) if is_ordered else None,
        is_family_inferred=options.family == AUTO and rows.trials is None,
        tie_cause=next(iter(collapsing.values()), None),
        is_automatic=options.selects_automatically,
    )
