"""The model: a family, a list of terms and a prior on B. Also the pieces for NumPyro models of your own."""

from bayes_mmtr.linalg.layout import Blocks, Layout
from bayes_mmtr.model.distributions import GroupLaplace
from bayes_mmtr.model.families import Family, response_law
from bayes_mmtr.model.marginal_normal import CovariancePrior, Effects, MarginalNormal, arrange, mmtr_model
from bayes_mmtr.model.model import Model
from bayes_mmtr.model.penalties import CoefficientPenalty, CovariancePenalty
from bayes_mmtr.model.priors import CoefficientPrior, GaussianPrior
from bayes_mmtr.model.terms import RandomTerm

__all__ = [
    "Blocks",
    "CoefficientPenalty",
    "CoefficientPrior",
    "CovariancePenalty",
    "CovariancePrior",
    "Effects",
    "Family",
    "GaussianPrior",
    "GroupLaplace",
    "Layout",
    "MarginalNormal",
    "Model",
    "RandomTerm",
    "arrange",
    "mmtr_model",
    "response_law",
]
