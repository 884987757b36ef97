"""Plot a fit. Each function returns a matplotlib Figure that is not registered with pyplot and needs no closing.

A plot that does not apply to a fit raises `NotApplicable`, which is a ValueError.
"""

from bayes_mmtr.plots.components import loadings, scores
from bayes_mmtr.plots.fixed_effects import coefficients, regions
from bayes_mmtr.plots.model_checks import predictive, residuals
from bayes_mmtr.plots.penalties import tuning
from bayes_mmtr.plots.random_effects import covariances, group_effects, ranks, scree
from bayes_mmtr.plots.requirements import NotApplicable
from bayes_mmtr.plots.sampler import energy, ess, rank_histogram, trace
from bayes_mmtr.plots.time_series import time_effect

__all__ = [
    "NotApplicable",
    "coefficients",
    "covariances",
    "energy",
    "ess",
    "group_effects",
    "loadings",
    "predictive",
    "rank_histogram",
    "ranks",
    "regions",
    "residuals",
    "scores",
    "scree",
    "time_effect",
    "trace",
    "tuning",
]
