"""Model checks, as DataTrees for ArviZ. They grow with draws × rows, so they are only built on request."""

import warnings
from dataclasses import replace
from math import prod

import jax
import numpy as np
import xarray as xr
from numpyro.infer import Predictive
from sklearn.exceptions import ConvergenceWarning

from bayes_mmtr.inference.effects import split_level_effects
from bayes_mmtr.inference.mcmc.effects_chain import EffectsChain
from bayes_mmtr.inference.mcmc.initialization import build_bayesian_model
from bayes_mmtr.model.draws import ParameterDraws, RandomEffects
from bayes_mmtr.model.terms import TIME
from bayes_mmtr.preprocessing.limits import validate_draw_memory
from bayes_mmtr.preprocessing.schema import Rows
from bayes_mmtr.preprocessing.standardized import StandardizedData
from bayes_mmtr.results.inference_data import SAMPLE, build_parameter_dataset, read_parameters
from bayes_mmtr.results.numpyro_model import rebuild_training
from bayes_mmtr.results.posterior import Posterior
from bayes_mmtr.results.predictor import Predictor
from bayes_mmtr.results.residuals import build_serial_whitening, get_family_draws
from bayes_mmtr.results.result import Result
from bayes_mmtr.runtime import float64
from bayes_mmtr.runtime.compiling import TRACING_LOCK

MAX_SIMULATED_ETA = 25.0  # on a link's scale; a wide prior can ask for larger counts than NumPy can draw


def warn_of_problems(chain: EffectsChain) -> None:
    for problem in chain.diagnostics.describe_problems():
        warnings.warn(problem, ConvergenceWarning, stacklevel=5)


def _build_tree(rows: Rows, groups: dict[str, xr.Dataset]) -> xr.DataTree:
    observed = xr.Dataset({"y": ("row", rows.y)}, {"row": np.arange(len(rows.y))})
    return xr.DataTree.from_dict(groups | {"observed_data": observed})


def _build_response_dataset(draws: xr.Dataset, values: np.ndarray, unit: str, labels: np.ndarray) -> xr.Dataset:
    """Return `values` (draws, units) as the variable `y`, over the chains and draws of `draws`."""
    return xr.Dataset(
        {"y": ((*SAMPLE, unit), values.reshape(*draws["tau"].shape, -1))}, {**draws["tau"].coords, unit: labels}
    )


@float64
def compute_log_likelihood(result: Result, posterior: Posterior, by: str) -> xr.DataTree:
    draws, rows, predictor, model = posterior.draws, result.get_rows(), result.predictor, result.model
    labels = np.arange(len(rows.y)) if by == "row" else np.array([str(name) for name in predictor.groups])
    validate_draw_memory(draws["tau"].size, len(labels))
    data = predictor.build_data(rows, predictor.find_training_codes(rows))
    chain = EffectsChain(model, data, read_parameters(draws, model, predictor.designs), np.random.default_rng(0))
    values = _build_response_dataset(draws, chain.compute_log_likelihoods(by), by, labels)
    warn_of_problems(chain)
    # ArviZ reads the posterior only for its efficiency, which a constant variable, such as a rank, would make NaN.
    varying = (
        draws["tau"]
        if model.family.has_residual_scale
        else draws["B"].sum(draws["B"].dims[2:]) + draws.get("intercept", 0)
    )
    return _build_tree(rows, {"posterior": varying.to_dataset(name=varying.name or "eta"), "log_likelihood": values})


def _draw_new_effects(
    predictor: Predictor, data: StandardizedData, draws: ParameterDraws, rng: np.random.Generator
) -> RandomEffects:
    """Return effects from their prior, for the groups and levels of the training `data`."""
    model, count, levels = predictor.model, len(draws.tau), data.build_level_design(predictor.model)
    rhos = {term.rho_site: draws.auxiliary[term.rho_site][:, None] for term in model.autoregressive_terms}
    of_levels = model.build_level_whitening(levels, rhos).solve(rng.standard_normal((count, len(levels.terms))))
    standardized = split_level_effects(model, data.count_levels(model), of_levels) | {
        term.name: rng.standard_normal((count, len(predictor.groups), draws.covariance[term.name].rank))
        for term in model.group_terms
    }
    latent = {name: draws.tau[:, None, None] * values for name, values in standardized.items()}
    means = {term.name: np.zeros((latent[term.name].shape[1], prod(term.shape))) for term in model.random_terms}
    if (scales := predictor.model.group_variance) is None:
        return RandomEffects(means, latent)
    variates = rng.standard_normal((count, len(predictor.groups)))
    return RandomEffects(means, latent, scales.transform_variates(variates, draws.auxiliary))


def _draw_replicates(predictor: Predictor, rows: Rows, rng: np.random.Generator) -> np.ndarray:
    """Return new responses (D, N) at the training rows, under the predictor's draws and effects."""
    model, codes, parameters = predictor.model, predictor.find_training_codes(rows), get_family_draws(predictor)
    index, gaps = predictor.build_data(rows, codes).get_order(model)
    (center, errors, _, variances), trials = (
        predictor.build_mixture(rows, index, codes),
        rows.get_or_default("trials")[index],
    )
    if model.family.has_residual_scale:
        noise = model.family.draw_response(rng, np.zeros(errors.shape), parameters, trials)
        y = (
            center
            + errors
            + np.sqrt(variances) * (build_serial_whitening(predictor, gaps).solve(noise) if model.serial else noise)
        )
    else:
        y = model.family.draw_response(rng, np.minimum(center + errors, MAX_SIMULATED_ETA), parameters, trials)
    return y[:, np.argsort(index)].astype(np.float64)


@float64
def draw_posterior_predictive(
    result: Result, posterior: Posterior, count: int, new_groups: bool, rng: np.random.Generator
) -> xr.DataTree:
    (chain_count, length), rows, predictor, model = (
        posterior.draws["tau"].shape,
        result.get_rows(),
        result.predictor,
        result.model,
    )
    thinned = posterior.draws.isel(draw=np.unique(np.linspace(0, length - 1, -(-count // chain_count)).astype(int)))
    validate_draw_memory(thinned["tau"].size, len(rows.y))
    draws, data = (
        read_parameters(thinned, model, predictor.designs),
        predictor.build_data(rows, predictor.find_training_codes(rows)),
    )
    chain = EffectsChain(model, data, draws, rng)
    effects = _draw_new_effects(predictor, data, draws, rng) if new_groups else chain.draw_effects()
    if new_groups and model.level_terms:  # new groups meet the same levels, except those nested in one group
        is_nested = np.isin(np.arange(len(data.build_level_design(model).terms)), data.find_nested_levels(model))
        fitted, masks = chain.draw_effects().latent, split_level_effects(model, data.count_levels(model), is_nested)
        for term in model.level_terms:  # a time belongs to no group, even if only one was observed at it
            is_new = masks[term.name] & (term.factor != TIME)
            effects.latent[term.name] = np.where(is_new, effects.latent[term.name], fitted[term.name])
    warn_of_problems(chain)
    y = _draw_replicates(replace(predictor, draws=draws, effects=effects), rows, rng)
    return _build_tree(
        rows,
        {
            "posterior": thinned,
            "posterior_predictive": _build_response_dataset(thinned, y, "row", np.arange(len(rows.y))),
        },
    )


@float64
def draw_prior_predictive(result: Result, posterior: Posterior, count: int, rng: np.random.Generator) -> xr.DataTree:
    rows, predictor = result.get_rows(), result.predictor
    validate_draw_memory(count, len(rows.y))
    model = build_bayesian_model((training := rebuild_training(result)).build_problem(), posterior.settings)
    with TRACING_LOCK:
        sites = Predictive(model.sample_parameters, num_samples=count)(jax.random.key(rng.integers(2**31)))
    prior = build_parameter_dataset({name: np.asarray(value)[None] for name, value in sites.items()}, model, training)
    draws = read_parameters(prior, predictor.model, predictor.designs)
    effects = _draw_new_effects(predictor, predictor.build_data(rows, predictor.find_training_codes(rows)), draws, rng)
    y = _draw_replicates(replace(predictor, draws=draws, effects=effects), rows, rng)
    return _build_tree(
        rows, {"prior": prior, "prior_predictive": _build_response_dataset(prior, y, "row", np.arange(len(rows.y)))}
    )
