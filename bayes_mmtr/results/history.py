"""Conditioning on rows that the fit has not seen, with no refit.

Known groups and new times take a Gaussian update from all the rows. Given those, new groups' effects are drawn exactly.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_mmtr.inference.effects import compute_level_latent
from bayes_mmtr.inference.mcmc.effects_chain import EffectsChain
from bayes_mmtr.model.draws import RandomEffects
from bayes_mmtr.model.terms import GROUPS, ROW, TIME
from bayes_mmtr.preprocessing.labels import factorize_labels, format_truncated
from bayes_mmtr.preprocessing.response import validate_response
from bayes_mmtr.preprocessing.schema import Rows
from bayes_mmtr.preprocessing.times import compute_row_ranks
from bayes_mmtr.results.forecasts import States
from bayes_mmtr.results.predictive import warn_of_problems
from bayes_mmtr.results.predictor import LevelCodes, Predictor, find_last_states
from bayes_mmtr.results.updates import CorrectedPredictor, GaussianUpdate
from bayes_mmtr.runtime import float64

POSITIONAL_ARGUMENTS = ("X", "y", "groups", "Z", "covariates")
KEYWORD_ARGUMENTS = ("clusters", "time", "offset", "trials", "sample_weight")


def _read_history(predictor: Predictor, history: Any) -> Rows:
    if not isinstance(history, Mapping | tuple | list):
        raise ValueError("history must be a tuple (X, y, groups[, Z[, covariates]]), or a dict of fit's arguments.")
    given = dict(history) if isinstance(history, Mapping) else dict(zip(POSITIONAL_ARGUMENTS, history, strict=False))
    if (
        any(given.get(name) is None for name in POSITIONAL_ARGUMENTS[:3])
        or len(given) < len(history)
        or given.keys() - {*POSITIONAL_ARGUMENTS, *KEYWORD_ARGUMENTS}
    ):
        raise ValueError("history needs X, y and groups, and takes nothing but the other arguments of fit.")
    schema = predictor.schema
    try:
        rows = schema.read_rows(**given)
        rows.validate_finite()
        validate_response(rows, predictor.model.family)
        predictor.validate_time(given.get("time"))
    except ValueError as error:
        raise ValueError(f"In history: {error}") from None
    missing = [f"clusters[{name!r}]" for name in schema.factors if name not in rows.clusters]
    missing += ["sample_weight"] * (predictor.default_weight != 1 and rows.weights is None)
    uses_time = "time" in schema.needs and (predictor.model.serial_process or TIME in predictor.levels)
    if missing := missing + ["time"] * bool(uses_time and rows.time is None):
        raise ValueError(f"history needs {missing[0]}, as the fit did. Give it as a dict of fit's arguments.")
    rows = rows if "time" in schema.needs else replace(rows, time=None)
    if TIME in predictor.levels and predictor.compute_ticks(rows) is None:
        raise ValueError("In history: the time effect's factor of clusters must hold dates, as in the fit.")
    return rows.take(np.flatnonzero(rows.get_or_default("weights") * rows.get_or_default("trials")))


def _validate_times(predictor: Predictor, rows: Rows, groups: np.ndarray) -> None:
    """Raise ValueError unless the rows of known `groups` are later than those groups' training rows."""
    if predictor.last_times is None or (groups < 0).all():
        return
    if rows.time is None:
        raise ValueError("history needs time, as the fit did. Give it as a dict of fit's arguments.")
    assert rows.groups is not None
    if (is_early := (groups >= 0) & (rows.time <= predictor.last_times[groups])).any():
        raise ValueError(
            f"history has rows at or before the last training time of the groups "
            f"{format_truncated(rows.groups[is_early].unique())}. The fit's own rows would be counted twice, so pass "
            "only later rows of a known group, or fit again."
        )


def _encode_levels(predictor: Predictor, rows: Rows) -> tuple[LevelCodes, LevelCodes, dict[str, pd.Index]]:
    """Return the codes of the known levels, those of the new levels, and the new levels' labels.

    Each row is a new level of `ROW`, in order of group and time. Known groups come first.
    """
    codes, new_codes, new_labels = predictor.find_training_codes(rows), {}, {}
    for name in (name for name in codes if name != ROW):
        given = pd.Index(predictor.compute_ticks(rows)) if name == TIME else predictor.get_labels(rows, name)
        assert given is not None
        new_codes[name], is_new = np.full(len(rows.y), -1), codes[name] < 0
        new_codes[name][is_new], new_labels[name] = factorize_labels(
            given[is_new], "history's " + ("groups" if name == GROUPS else repr(name))
        )
    groups = np.where(codes[GROUPS] < 0, len(predictor.groups) + new_codes[GROUPS], codes[GROUPS])
    codes[ROW], new_codes[ROW] = np.full(len(groups), -1), compute_row_ranks(groups, rows.time)
    return codes, new_codes, new_labels | {ROW: pd.RangeIndex(len(groups))}


def _append_labels(known: pd.Index, new: pd.Index) -> pd.Index:
    return known.append(new) if known.dtype == new.dtype else known.astype(object).append(new.astype(object))


def _add_levels(predictor: Predictor, labels: dict[str, pd.Index], new: RandomEffects) -> Predictor:
    """Return `predictor` with the `new` effects of these levels. Those of `ROW` replace the earlier rows' effects."""
    levels, (means, latent, log_scales) = dict(predictor.levels), predictor.effects
    for term in (term for term in predictor.terms if term.name in new.means):
        known, order = predictor.levels[term.factor], slice(None)
        kept = slice(0 if term.factor == ROW else None)
        levels[term.factor] = _append_labels(known[kept], labels[term.factor])
        if term.factor == TIME:
            levels[TIME], order = levels[TIME].sort_values(return_indexer=True)
        means = means | {term.name: np.vstack([means[term.name][kept], new.means[term.name]])[order]}
        latent = latent | {term.name: np.hstack([latent[term.name][:, kept], new.latent[term.name]])[:, order]}
    if GROUPS in labels:
        levels[GROUPS] = _append_labels(predictor.groups, labels[GROUPS])
    if log_scales is not None and new.log_scales is not None:
        log_scales = np.hstack([log_scales, new.log_scales])
    return replace(predictor, levels=levels, effects=RandomEffects(means, latent, log_scales))


def _advance_states(predictor: Predictor, rows: Rows) -> Predictor:
    """Return `predictor` with the last states of the groups in `rows` moved to their last rows."""
    if predictor.last_states is None or not len(rows.y):
        return predictor
    groups, states = np.unique(predictor.find_codes(rows)[GROUPS]), []
    for old, new in zip(predictor.last_states, find_last_states(predictor, rows) or (), strict=True):
        states.append(np.zeros((*old.shape[:-1], len(predictor.groups))))
        states[-1][..., : old.shape[-1]], states[-1][..., groups] = old, new
    return replace(predictor, last_states=States(*states))


def _update_known_groups(predictor: Predictor, rows: Rows, rng: np.random.Generator) -> Predictor:
    """Update the known groups, and set the new times and the new levels that a known group has, given all `rows`."""
    rows = rows.take(np.argsort(_encode_levels(predictor, rows)[1][ROW]))
    codes, new_codes, labels = _encode_levels(predictor, rows)
    is_known, new_ticks = codes[GROUPS] >= 0, np.asarray(labels.get(TIME, ()))
    if not (is_known.any() or len(new_ticks)):
        return predictor
    corrections, level_effects = GaussianUpdate(predictor, rows, codes, new_codes, new_ticks, rng).compute_update()
    means, new, new_labels = dict(predictor.effects.means), RandomEffects({}, {}), {}
    for name, of_groups in corrections.items():
        means[name] = means[name].copy()
        for group, correction in of_groups.items():
            means[name][group] += correction.mean @ correction.directions
    for term in (term for term in predictor.terms if term.name in level_effects):
        kept = np.setdiff1d(new_codes[term.factor][is_known | (term.factor == TIME)], -1)
        values, new_labels[term.factor] = level_effects[term.name][:, kept], labels[term.factor][kept]
        new.means[term.name] = values[0]
        new.latent[term.name] = compute_level_latent(predictor.draws.covariance[term.name], values[1:])
    attributes: dict[str, Any] = vars(predictor) | {"effects": predictor.effects._replace(means=means)}
    predictor = CorrectedPredictor(**attributes, corrections=corrections)
    return _advance_states(_add_levels(predictor, new_labels, new), rows.take(np.flatnonzero(is_known)))


def _add_new_groups(predictor: Predictor, rows: Rows, rng: np.random.Generator) -> Predictor:
    """Set the effects of the groups in `rows`, which are all new, and of their new levels, given the known levels."""
    codes, new_codes, labels = _encode_levels(predictor, rows)
    known = predictor.sum_effects(rows, np.arange(len(rows.y)), codes, list(predictor.model.level_terms))
    complete = [term for term in predictor.model.level_terms if not len(labels[term.factor])]
    model = replace(predictor.model, terms=tuple(term for term in predictor.model.terms if term not in complete))
    data = predictor.build_data(rows, new_codes)
    new = (chain := EffectsChain(model, data, predictor.draws, rng, known.errors)).draw_effects()
    warn_of_problems(chain)
    if predictor.point is not None and not model.is_reweighted:
        exact = EffectsChain(model, data, predictor.point, rng, known.center[None]).draw_effects()
        new = new._replace(means={name: 0 * mean for name, mean in new.means.items()} | exact.means)
    return _advance_states(_add_levels(predictor, labels, new), rows)


@float64
def condition_on_history(predictor: Predictor, history: Any) -> Predictor:
    """Return `predictor` with its effects, last states and time effect conditional on the rows in `history`."""
    if not len((rows := _read_history(predictor, history)).X):
        return predictor
    groups, rng = predictor.find_codes(rows)[GROUPS], np.random.default_rng(0)  # the same call gives the same interval
    _validate_times(predictor, rows, groups)
    predictor = _update_known_groups(predictor, rows, rng)
    return _add_new_groups(predictor, rows.take(np.flatnonzero(groups < 0)), rng) if (groups < 0).any() else predictor
