"""`Model`: a family, a list of terms and a prior on B.

y | η ~ family(η, φ)        η = offset + [W, X] β + τ Σ_t U_t c_t        c_t ~ N(0, I)
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from bayes_mmtr.linalg.backend import Array, gather_rows, scatter_rows
from bayes_mmtr.linalg.deviance import compute_log_likelihood
from bayes_mmtr.linalg.factorization import compute_loadings
from bayes_mmtr.linalg.factors import Columns, RelativeCovariance
from bayes_mmtr.linalg.layout import Layout
from bayes_mmtr.linalg.levels import LevelDesign
from bayes_mmtr.linalg.whitening import WhiteningOperator
from bayes_mmtr.model.component import Component, Parameters, PriorContext
from bayes_mmtr.model.data import ModelData
from bayes_mmtr.model.families import Family, Normal
from bayes_mmtr.model.priors import CoefficientPrior
from bayes_mmtr.model.scale_mixture import ScaleMixture
from bayes_mmtr.model.terms import (
    GROUPS,
    TERM_TYPES,
    AutoregressiveTerm,
    GroupVariance,
    IsotropicSlopes,
    KroneckerSlopes,
    RandomTerm,
    RowIntercept,
    SerialCorrelation,
    SerialEffect,
    Term,
)


def _sample_standard_normal(name: str, *shape: int) -> jax.Array:
    return jnp.asarray(numpyro.sample(name, dist.Normal().expand(shape).to_event(len(shape))))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    """Calling it with a `ModelData` runs the complete NumPyro model, in which the random effects are sites."""

    family: Family
    terms: tuple[Term, ...] = ()
    coefficient_prior: CoefficientPrior | None = None
    residual_scale: Array = None  # the prior median of the total SD; None holds τ at 1

    @cached_property
    def names(self) -> frozenset[str]:
        """The names of the family and the terms."""
        return frozenset(component.name for component in self.components)

    @property
    def components(self) -> tuple[Component, ...]:
        return (self.family, *self.terms)

    def find_term[T](self, kind: type[T]) -> T | None:
        return next((term for term in self.terms if isinstance(term, kind)), None)

    @cached_property
    def random_terms(self) -> tuple[RandomTerm, ...]:
        return tuple(term for term in self.terms if isinstance(term, RandomTerm))

    @cached_property
    def custom_terms(self) -> tuple[RandomTerm, ...]:
        """The terms of the setting `terms`."""
        return tuple(term for term in self.random_terms if type(term) not in TERM_TYPES.values())

    @cached_property
    def group_terms(self) -> tuple[RandomTerm, ...]:
        return tuple(term for term in self.random_terms if term.factor == GROUPS)

    @cached_property
    def level_terms(self) -> tuple[RandomTerm, ...]:
        """The terms of the other grouping factors."""
        return tuple(term for term in self.random_terms if term.factor != GROUPS)

    @cached_property
    def autoregressive_terms(self) -> tuple[AutoregressiveTerm, ...]:
        return tuple(term for term in self.level_terms if isinstance(term, AutoregressiveTerm))

    @cached_property
    def row_term(self) -> RandomTerm | None:
        """The term with an effect for each row: the serial one, if there are two."""
        return self.find_term(SerialEffect) or self.find_term(RowIntercept)

    @cached_property
    def factor_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(term.factor for term in self.level_terms))

    @cached_property
    def scale_mixtures(self) -> tuple[ScaleMixture, ...]:
        return tuple(component for component in self.components if isinstance(component, ScaleMixture))

    @cached_property
    def slopes(self) -> KroneckerSlopes | None:
        return self.find_term(KroneckerSlopes)

    @cached_property
    def serial(self) -> SerialCorrelation | None:
        return self.find_term(SerialCorrelation)

    @cached_property
    def serial_process(self) -> SerialCorrelation | SerialEffect | None:
        """Each group's AR(1) process, in the residuals or in the linear predictor."""
        return self.serial or self.find_term(SerialEffect)

    @cached_property
    def group_variance(self) -> GroupVariance | None:
        return self.find_term(GroupVariance)

    @cached_property
    def isotropic_design(self) -> Columns | None:
        """The design whose isotropic term the solver absorbs into the noise."""
        term = self.find_term(IsotropicSlopes)
        return term.columns if term else None

    @property
    def is_reweighted(self) -> bool:
        """Whether the rows' precisions depend on the fit."""
        return bool(self.scale_mixtures) or not self.family.has_residual_scale

    @property
    def has_constant_rows(self) -> bool:
        """Whether the whitened rows are the same under all parameters, as in the paper's model."""
        return not (self.is_reweighted or self.serial or self.level_terms)

    def with_component(self, component: Any, is_present: bool = True) -> Model:
        """Return this model with or without a term. A family replaces the model's, or gives way to the normal.

        Beside noise, a serial effect likewise replaces AR(1) residuals, or gives way to them.
        """
        if isinstance(component, Family):
            return replace(self, family=component if is_present else Normal())
        others = tuple(term for term in self.terms if term.name != component.name)
        if isinstance(component, SerialEffect) and component.has_noise:
            others = tuple(term for term in others if term is not self.serial)
            others += (SerialCorrelation(component.gap, component.is_evenly_spaced),) * (not is_present)
        return replace(self, terms=others + (component,) * is_present)

    def with_context(self, context: PriorContext) -> Model:
        context = context._replace(link_noise_sd=self.family.link_noise_sd)
        return replace(
            self,
            family=self.family.with_context(context),
            terms=tuple(term.with_context(context) for term in self.terms),
        )

    def get_auxiliary_priors(self) -> dict[str, dist.Distribution]:
        """Return the priors of all parameters but β, τ and those of the groups' terms."""
        priors = {term.sd_site: term.get_sd_prior() for term in self.level_terms}
        priors |= {site: prior for term in self.level_terms for site, prior in term.get_shape_priors().items()}
        for component in self.components:
            priors |= {} if isinstance(component, RandomTerm) else component.get_priors()
        return priors

    def get_total_sd_prior(self) -> dist.Distribution:
        """Return the prior of the total SD. It vanishes fast at zero, where a large B could interpolate y."""
        variance = dist.InverseGamma(1.0, jnp.log(2.0) * jnp.square(self.residual_scale))
        return dist.TransformedDistribution(variance, dist.transforms.PowerTransform(0.5))

    def compute_ratios(self, sites: Parameters) -> jax.Array:
        """Return the SD over τ that each term of `groups` adds to a typical row, given their gates."""
        return jnp.array([term.compute_ratio(sites[term.gate_site]) for term in self.group_terms], dtype=float)

    def sample_covariance(self) -> tuple[Array, RelativeCovariance]:
        """Run the sites of τ and of the groups' terms, and return τ and their relative covariance.

        The sites are the total SD, √(τ² + Σ_t σ_t²), and the ratios σ_t/τ. Short groups determine the total long before
        they split it, so these are close to independent where τ and σ_t are not.
        """
        total = None if self.residual_scale is None else numpyro.sample("total", self.get_total_sd_prior())
        ratios = self.compute_ratios(
            {term.gate_site: numpyro.sample(term.gate_site, dist.Normal()) for term in self.group_terms}
        )
        tau = numpyro.deterministic("tau", jnp.ones(()) if total is None else total / jnp.sqrt(1 + ratios @ ratios))
        return tau, {term.name: term.sample_factor(ratio) for term, ratio in zip(self.group_terms, ratios, strict=True)}

    def sample_parameters(self) -> tuple[Array, Array, RelativeCovariance, Parameters]:
        """Run all sites but the effects' and y's, and return β, τ, the groups' covariance and the other parameters."""
        assert self.coefficient_prior is not None
        beta, (tau, covariance) = self.coefficient_prior(), self.sample_covariance()
        return (
            beta,
            tau,
            covariance,
            {name: numpyro.sample(name, prior) for name, prior in self.get_auxiliary_priors().items()},
        )

    def compute_log_marginal(self, layout: Layout, residuals: Array) -> jax.Array:
        """Run the covariance's sites, and return the marginal log density of the whitened `residuals`."""
        return compute_log_likelihood(layout, residuals, *self.sample_covariance(), skip_zero_columns=True)

    def compute_level_sds(self, parameters: Parameters) -> jax.Array:
        """Return the SD of each level term's effects, in y's units."""
        return jnp.array([parameters[term.sd_site] / term.design_norm for term in self.level_terms], dtype=float)

    def build_level_whitening(self, levels: LevelDesign, parameters: Parameters) -> WhiteningOperator:
        """Return P, which maps the standardised level effects to independent standard normal values."""
        correlations = [
            (levels.terms == k) * term.compute_correlations(levels.gaps, parameters)
            for k, term in enumerate(self.level_terms)
            if isinstance(term, AutoregressiveTerm)
        ]
        return WhiteningOperator.from_precisions(
            np.ones(len(levels.terms)), 1.0, sum(correlations) if correlations else None
        )

    def build_whitening(
        self, weights: Array, gaps: Array, parameters: Parameters, precisions: Array = 1.0
    ) -> WhiteningOperator:
        correlations = self.serial and self.serial.compute_correlations(gaps, parameters)
        return WhiteningOperator.from_precisions(weights, precisions, correlations)

    def __call__(self, data: ModelData, row_order: Array = slice(None)) -> tuple[Array, ...]:
        """Return the values of `sample_parameters`. The site `y` has the rows of `data` in `row_order`."""
        beta, tau, covariance, parameters = values = self.sample_parameters()
        y, trials, offset, weights = data.observations
        eta = data.blocks.rows[:, :-1] @ beta + tau * self._sample_group_effects(data, covariance)
        if self.level_terms:
            innovations = _sample_standard_normal("level_effects", len(data.levels.terms))
            standardized = self.build_level_whitening(data.levels, parameters).solve(innovations)
            eta += data.levels.multiply(self.compute_level_sds(parameters)[data.levels.terms] * standardized)
        if self.family.has_residual_scale:  # each row is conditional on the previous one, which is how AR(1) enters
            precisions = tau**-2
            if self.group_variance:
                standardized = _sample_standard_normal("standardized_log_scales", data.group_count)
                log_scales = self.group_variance.transform_variates(standardized, parameters)
                precisions *= self.group_variance.compute_precisions(log_scales, data.groups)
            whitening = self.build_whitening(data.weights, data.gaps, parameters, precisions)
            eta, weights = y - whitening.apply(data.blocks.rows[:, -1] - eta) / whitening.diagonal, np.ones(len(y))
            parameters = parameters | {"scale": 1 / whitening.diagonal[row_order]}
        else:
            eta += offset
        distribution = self.family.build_distribution(eta[row_order], parameters, trials[row_order].astype(int))
        with numpyro.plate("row", len(y)), numpyro.handlers.scale(scale=weights[row_order]):
            numpyro.sample("y", distribution, obs=y[row_order])
        return values

    def _sample_group_effects(self, data: ModelData, covariance: RelativeCovariance) -> Array:
        """Return U_i c_i (N,), for standard normal c_i (n, R)."""
        buckets, values = data.blocks.layout.buckets, jnp.zeros(len(data.groups))
        loadings = [compute_loadings(bucket, covariance) for bucket in buckets]
        latent = _sample_standard_normal("group_effects", data.group_count, loadings[0].shape[2])
        for bucket, U in zip(buckets, loadings, strict=True):
            values = scatter_rows(values, bucket.rows, jnp.matvec(U, gather_rows(latent, bucket.members)))
        return values
