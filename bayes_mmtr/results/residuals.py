"""Residuals that are independent standard normal numbers if the model is right, whatever its family and terms.

Each set takes one draw of the coefficients and effects. Their estimates would leave residuals that are too small and
correlated, in a way that depends on the design (Yuan and Johnson 2012).
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import ndtri

from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.linalg.whitening import WhiteningOperator
from bayes_mmtr.model.component import Parameters
from bayes_mmtr.model.families import Normal
from bayes_mmtr.preprocessing.schema import Rows
from bayes_mmtr.results.predictor import Predictor

MIN_TAIL_PROBABILITY = 1e-15  # that rounding still tells from 0


class Residuals(NamedTuple):
    """For D draws, in the rows' order."""

    scores: np.ndarray  # (D, N)
    eta: np.ndarray  # (D, N) the linear predictor, with every effect


def _thin_draws(predictor: Predictor, count: int) -> Predictor:
    index, effects = np.unique(np.linspace(0, len(predictor.draws.tau) - 1, count).astype(int)), predictor.effects
    latent, log_scales = jax.tree.map(lambda values: values[index], (effects.latent, effects.log_scales))
    return replace(
        predictor, draws=predictor.draws.select(index), effects=effects._replace(latent=latent, log_scales=log_scales)
    )


def get_family_draws(predictor: Predictor) -> Parameters:
    """Return the draws (D, 1) of the family's parameters, which broadcast against rows."""
    return {name: predictor.draws.auxiliary[name][:, None] for name in predictor.model.family.parameter_names}


def build_serial_whitening(predictor: Predictor, gaps: np.ndarray) -> WhiteningOperator:
    """Return the operator from noise (D, N) of unit scale to its innovations, for each draw of the correlation."""
    return predictor.model.build_whitening(np.ones(len(gaps)), gaps, {"rho": predictor.draws.auxiliary["rho"][:, None]})


def draw_residuals(predictor: Predictor, rows: Rows, count: int) -> Residuals:
    """Return at most `count` sets, for the training `rows`."""
    if not (family := predictor.model.family).has_cdf:
        raise ValueError(f"Residuals need a cdf, which the {family.name} family lacks.")
    predictor, codes = _thin_draws(predictor, count), predictor.find_training_codes(rows)
    (index, gaps), parameters = (
        predictor.build_data(rows, codes).get_order(predictor.model),
        get_family_draws(predictor),
    )
    (eta, variances), y = np.empty((2, len(predictor.draws.tau), len(index))), rows.y[index]
    for chunk in iterate_chunks(len(index), max(len(predictor.beta), len(predictor.z_design.center), count)):
        center, errors, _, variances[:, chunk] = predictor.build_mixture(rows, index[chunk], codes)
        eta[:, chunk] = center + errors
    if isinstance(family, Normal):
        noise = (y - eta) / np.sqrt(variances)
        scores = family.compute_normal_scores(
            build_serial_whitening(predictor, gaps).apply(noise) if predictor.model.serial else noise, parameters
        )
    else:
        probabilities = family.compute_cdf(*(arguments := (y, eta, parameters, rows.get_or_default("trials")[index])))
        if family.is_discrete:  # each step of the distribution function is filled in at random (Dunn and Smyth 1996)
            probabilities = probabilities - np.random.default_rng(0).random(eta.shape) * np.exp(
                family.compute_log_density(*arguments)
            )
        scores = ndtri(np.clip(probabilities, MIN_TAIL_PROBABILITY, 1 - MIN_TAIL_PROBABILITY))
    inverse = np.argsort(index)
    return Residuals(scores[:, inverse], eta[:, inverse])
