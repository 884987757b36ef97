"""The priors on the coefficients β = [unpenalised terms, vec B]."""

from bayes_mmtr.model.priors.gaussian import GaussianPrior
from bayes_mmtr.model.priors.laplace import CoefficientPrior

PRIORS = {prior.name: prior for prior in (CoefficientPrior(), CoefficientPrior(spike=True))}

__all__ = ["PRIORS", "CoefficientPrior", "GaussianPrior"]
