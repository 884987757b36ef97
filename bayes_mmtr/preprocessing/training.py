"""A fit's arguments, validated and made into a `Problem`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_mmtr.linalg.factors import INTERCEPT_COLUMNS, MATRIX_COLUMNS, Columns
from bayes_mmtr.model.component import PriorContext
from bayes_mmtr.model.families import Binomial
from bayes_mmtr.model.model import Model
from bayes_mmtr.model.terms import GROUPS, TIME, RandomTerm
from bayes_mmtr.preprocessing.designs import DesignScaling
from bayes_mmtr.preprocessing.labels import factorize_labels
from bayes_mmtr.preprocessing.limits import validate_fit_memory
from bayes_mmtr.preprocessing.problem import INITIAL_MAX_RANK, Problem
from bayes_mmtr.preprocessing.response import validate_offset, validate_response
from bayes_mmtr.preprocessing.scaling import Scaling, fit_scaling
from bayes_mmtr.preprocessing.schema import Rows, Schema
from bayes_mmtr.preprocessing.sentinels import validate_outlying_values
from bayes_mmtr.preprocessing.specification import AUTO, ModelOptions, ModelSpecification, specify_model
from bayes_mmtr.preprocessing.standardized import StandardizedData
from bayes_mmtr.preprocessing.ties import Ties

NOISE_FLOOR = 1e-11  # the smallest τ², as a fraction of y's variance
NOISELESS_FACTOR = 1e3  # times that floor, below which y counts as free of noise


class ScalingOptions(NamedTuple):
    """The settings of those names."""

    intercept: bool
    random_intercept: bool
    standardize: bool


def read_max_ranks(max_rank: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a user's `max_rank` as one number per axis, no larger than the axis. One zero makes all zero."""
    ranks = np.asarray(max_rank)
    if ranks.dtype.kind not in "iu" or ranks.shape not in ((), (len(shape),)) or (ranks < 0).any():
        raise ValueError(
            f"max_rank must be a whole number that is not negative, or one for each of Z's {len(shape)} axes, "
            f"not {max_rank!r}."
        )
    return tuple(int(rank) for rank in np.minimum(ranks * ranks.all(), shape))


def list_group_designs(components: Sequence[Any], designs: dict[Columns, DesignScaling]) -> dict[Columns, int]:
    """Return the width of each design that a term of `groups` has. There is always one for the intercept."""
    used = [each.columns for each in components if isinstance(each, RandomTerm) and each.factor == GROUPS]
    return {columns: prod(designs[columns].shape) for columns in sorted({*used, INTERCEPT_COLUMNS})}


@dataclass(frozen=True)
class Training:
    """The rows of one fit."""

    schema: Schema
    rows: Rows
    labels: pd.Index  # (n,) the groups, sorted
    codes: np.ndarray  # (N,) each row's group
    scaling: Scaling
    designs: dict[Columns, DesignScaling]
    max_ranks: tuple[int, ...]  # S_k
    rank_limits: tuple[int, ...]
    options: ScalingOptions
    specification: ModelSpecification
    ties: Ties
    row_indices: np.ndarray  # (N,) among the user's rows
    excluded_row_count: int = 0  # rows with no weight or no trials
    has_too_few_untied_rows: bool = False  # whether random slopes were left out for that reason

    @property
    def response_variance(self) -> float:
        """The variance of y at the rows' mean weight, which is on the scale of τ²."""
        return float(self.scaling.y_size**2 * self.rows.get_or_default("weights").mean())

    def _read_design(self, columns: Columns, index: np.ndarray) -> np.ndarray:
        return self.designs[columns].read_standardized(self.rows, index)

    def build_context(self) -> PriorContext:
        scaling, family = self.scaling, self.specification.model.family
        row_scale = float(np.sqrt(self.rows.get_or_default("weights").mean())) if family.has_residual_scale else 1.0
        return PriorContext(
            row_count=len(self.codes),
            coefficient_count=len(scaling.columns),
            design_shapes={columns: design.shape for columns, design in self.designs.items()},
            entry_scale=scaling.z_size * row_scale,
            row_scale=row_scale,
            max_ranks=self.max_ranks,
            x_shape=self.schema.x_shape,
            entry_indices=scaling.columns[scaling.n_unpenalised :] - 1 - len(self.schema.terms),
        )

    def build_problem(self, noise_floor: float = NOISE_FLOOR) -> Problem:
        (model, optional, factors, gap, *_), scaling = self.specification, self.scaling
        data = StandardizedData.from_rows(
            self.rows,
            partial(scaling.transform, self.rows),
            self._read_design,
            list_group_designs(model.terms, self.designs),
            self.codes,
            {name: factor.codes for name, factor in factors.items()},
            factors[TIME].labels if TIME in factors else (),
            gap,
            noise_floor * self.response_variance,
        )
        context = self.build_context()
        return Problem(
            data=data,
            model=model.with_context(context),
            optional=tuple(component.with_context(context) for component in optional),
            blocks=data.compress(data.build_reader(data.index), Model(model.family)),
            context=context,
            unpenalized_count=scaling.n_unpenalised,
            rank_limits=self.rank_limits,
            ties=self.ties,
            is_automatic=self.specification.is_automatic,
        )

    def describe_max_ranks(
        self, max_ranks: tuple[int, ...], is_reached: Sequence[float], prior_limit: float = np.inf
    ) -> list[str]:
        """Return a notice if a rank is at a maximum that could be higher. `rank_prior` may end at `prior_limit`."""
        limits = [np.count_nonzero(weights) for weights in self.scaling.z_weights]
        if not (axes := [k for k, rank in enumerate(max_ranks) if is_reached[k] and 0 < rank < limits[k]]):
            return []
        subject = f"The rank of axis {' and '.join(str(k + 1) for k in axes)} is at"
        if any(max_ranks[k] == prior_limit for k in axes):
            return [
                f"{subject} {prior_limit}, where rank_prior ends, and may be higher. Give higher ranks some weight."
            ]
        return [f"{subject} its maximum, max_rank={max_ranks}, and may be higher. Fit again with a larger max_rank."]


def prepare_training(
    schema: Schema, rows: Rows, max_rank: Any, options: ScalingOptions, model_options: ModelOptions, draw_count: int = 0
) -> Training:
    """Check that the model can be estimated from `rows`, and scale them. `draw_count` adds to the memory needed."""
    if rows.groups is None:
        raise ValueError(
            "groups is needed: one label per row, saying which subject it belongs to. "
            "In scikit-learn's cross-validation, first call sklearn.set_config(enable_metadata_routing=True)."
        )
    if schema.response_labels and model_options.family == AUTO:
        model_options = model_options._replace(family=Binomial())
    (codes, labels), shape = factorize_labels(rows.groups, "groups"), schema.z_shape
    sizes, max_ranks = np.bincount(codes), read_max_ranks(INITIAL_MAX_RANK if max_rank is None else max_rank, shape)
    validate_fit_memory(schema, sizes, max_ranks, draw_count)
    rows.validate_finite()
    validate_response(rows, family := model_options.get_initial_family(rows))
    if not (is_used := rows.get_or_default("weights") * rows.get_or_default("trials") > 0).all():
        if not is_used.any():
            raise ValueError("sample_weight or trials is 0 in every row, so there is nothing to fit.")
        training = prepare_training(
            schema, rows.take(np.flatnonzero(is_used)), max_rank, options, model_options, draw_count
        )
        return replace(training, row_indices=np.flatnonzero(is_used), excluded_row_count=int((~is_used).sum()))
    has_group_terms = model_options.diffuse_slopes is True or any(term.factor == GROUPS for term in model_options.terms)
    if len(labels) == 1 and (options.random_intercept or any(max_ranks) or has_group_terms):
        raise ValueError(
            "groups holds a single group, so the variance between groups cannot be estimated. "
            "For a plain trace regression, set max_rank=0 and random_intercept=False."
        )
    if sizes.max() == 1 and options.random_intercept:
        raise ValueError(
            "Every group has only one row, so the variance of the random intercept cannot be estimated apart from "
            "the noise. Check that groups labels subjects and not rows, or set random_intercept=False."
        )
    ties, is_automatic = (
        Ties.from_response(rows.y - rows.get_or_default("offset"), codes),
        model_options.selects_automatically,
    )
    excludes_slopes = (
        max_rank is None and is_automatic and family.has_residual_scale and ties.allow_exact_slopes(1, sum(shape))
    )
    scaling = fit_scaling(rows, *options)
    limits = tuple(int(np.count_nonzero(weights)) * (not excludes_slopes) for weights in scaling.z_weights)
    max_ranks = tuple(map(min, max_ranks, limits, strict=True))
    specification = specify_model(schema, rows, codes, model_options, any(max_ranks), options.random_intercept, ties)
    if is_automatic:
        validate_outlying_values(schema, rows)
    if not family.has_residual_scale:
        validate_offset(rows)
        scaling = replace(scaling, y_centre=0.0, y_size=1.0)
    if len(codes) < scaling.n_unpenalised + 3:
        raise ValueError(
            f"The noise cannot be estimated from {len(codes)} rows with {scaling.n_unpenalised} unpenalised terms "
            "(the intercept and covariates). Give more rows, or fewer covariates."
        )
    components = (*specification.model.terms, *specification.optional)
    all_columns = (
        MATRIX_COLUMNS,
        INTERCEPT_COLUMNS,
        *(each.columns for each in components if isinstance(each, RandomTerm)),
    )
    return Training(
        schema=schema,
        rows=rows,
        labels=labels,
        codes=codes,
        scaling=scaling,
        designs={columns: DesignScaling.from_columns(columns, schema, scaling) for columns in all_columns},
        max_ranks=max_ranks,
        rank_limits=limits if max_rank is None else max_ranks,
        options=options,
        specification=specification,
        ties=ties,
        row_indices=np.arange(len(codes)),
        has_too_few_untied_rows=bool(excludes_slopes),
    )
