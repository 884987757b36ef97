"""The posterior to sample, a chain's state, and the density of the covariance in the sampler's coordinates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer.util import log_density

from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.linalg.factors import RelativeCovariance
from bayes_mmtr.linalg.layout import Blocks, Layout
from bayes_mmtr.linalg.solver import NoncenteredEffects
from bayes_mmtr.model.component import Parameters, ParameterTransform
from bayes_mmtr.model.data import ModelData
from bayes_mmtr.model.families.base import Augmentation
from bayes_mmtr.model.model import Model
from bayes_mmtr.model.terms.kronecker import AxisSites
from bayes_mmtr.model.terms.kronecker.rotation import compute_scale_log_ratio

type Position = dict[str, Array]  # the sites of `Model.sample_covariance`, transformed as in `Target.constrain`

AUGMENTATION = "augmentation"  # the key of an `Augmentation`'s weights among a state's latent variables


class LatentState(NamedTuple):
    """What belongs to single rows, groups and levels."""

    level_effects: Array  # (q,) u
    mixtures: dict[str, Array]  # each scale mixture's latent variables, and any augmentation's weights
    noncentered: NoncenteredEffects | None  # under pseudo-observations; other models draw the groups' effects afresh
    moments: Array  # (4, N) with them: the number of draws, and their sums of η, its gradient and its curvature


class ChainState(NamedTuple):
    beta: Array
    prior_state: Any  # of the prior on β
    position: Position
    auxiliary: Parameters  # the sites of `Model.get_auxiliary_priors`
    latent: LatentState | None  # None where the rows are constant
    step_size: Any = None  # the state of dual averaging


class CenteringTransform(NamedTuple):
    """How the level effects would compensate for a change in β, from a first fit."""

    unshrunk_effects: Array  # (q, C) as if their prior were flat
    precisions: Array  # (q,) of each level's own rows

    def evaluate_at(self, sds: Array) -> jax.Array:
        """Return the compensation (q, C) under priors with these SDs (q,)."""
        return self.unshrunk_effects * (1 - 1 / (1 + sds**2 * self.precisions))[:, None]


class Target(NamedTuple):
    model: Model
    blocks: Blocks | None  # the compressed, whitened rows, if they are constant
    data: ModelData | None  # every row, otherwise
    absorbed_fraction: Array  # roughly, the fraction of rows that the groups' effects could fit exactly
    augmentation: Augmentation | None = None
    centering: CenteringTransform | None = None
    gram: Array = None  # (C + 1, C + 1) a first fit's whitened Gram matrix, if each draw's would cost too much
    row_columns: Array = None  # (N,) of the level design, for `Model.row_term`, if the covariance moves with η held

    @property
    def row_blocks(self) -> Blocks:
        """The rows that a draw reads."""
        return self.data.blocks if self.data else self.blocks  # type: ignore[return-value]

    @property
    def axes(self) -> list[AxisSites]:
        return self.model.slopes.list_axes() if self.model.slopes else []

    @property
    def scale_sites(self) -> list[str]:
        """The scalar sites behind τ and the sizes of the groups' terms."""
        return ["total"] * (self.model.residual_scale is not None) + [term.gate_site for term in self.model.group_terms]

    @property
    def shape_transform(self) -> ParameterTransform:
        return ParameterTransform(
            {site: prior for term in self.model.group_terms for site, prior in term.get_shape_priors().items()}
        )

    def constrain(self, position: Position) -> Parameters:
        """Return the sites. Long groups determine τ and short ones the total SD, so the position mixes their logs."""
        sites = position | self.shape_transform.constrain(position.get("shapes"))
        if "total" in position:  # this shear preserves volume
            ratios = self.model.compute_ratios(position)
            sites["total"] = jnp.exp(position["total"] + (1 - self.absorbed_fraction) * jnp.log1p(ratios @ ratios) / 2)
        return sites

    def evaluate_covariance(self, position: Position) -> tuple[Array, RelativeCovariance, Parameters]:
        """Return τ, the groups' covariance, and the sites that are reported: the deterministic ones, and the shapes."""
        with handlers.trace() as trace, handlers.substitute(data=self.constrain(position)):
            tau, covariance = self.model.sample_covariance()
        shapes = self.shape_transform.priors
        return (
            tau,
            covariance,
            {name: site["value"] for name, site in trace.items() if site["type"] == "deterministic" or name in shapes},
        )

    def compute_scale_log_prior(self, position: Position) -> Array:
        """Return the terms of the log prior that depend on `scale_sites`."""
        density = sum(dist.Normal().log_prob(position[term.gate_site]) for term in self.model.group_terms)
        if "total" not in position:
            return density
        return (
            density
            + self.model.get_total_sd_prior().log_prob(total := self.constrain(position)["total"])
            + jnp.log(total)
        )

    def rescale_noise(self, position: Position, log_factor: Array) -> tuple[Position, Array]:
        """Return the position with τ times exp(`log_factor`) and the effects' sizes held, and that factor's log prior.

        A family without a residual scale has no τ, so its effects shrink instead.
        """
        terms = {term.gate_site: term for term in self.model.group_terms}

        def shrink_ratios(gates: Position) -> Position:
            return {
                site: term.compute_gate(term.compute_ratio(gates[site]) / jnp.exp(log_factor), gates[site])
                for site, term in terms.items()
            }

        gates, derivatives = jax.jvp(
            shrink_ratios, ({site: position[site] for site in terms},), (dict.fromkeys(terms, 1.0),)
        )
        moved = position | gates
        if "total" in position:
            before, after = (jnp.log1p((self.model.compute_ratios(sites) ** 2).sum()) for sites in (position, gates))
            moved["total"] = position["total"] + log_factor + self.absorbed_fraction * (after - before) / 2
        return moved, self.compute_scale_log_prior(moved) + sum(
            jnp.log(derivative) for derivative in derivatives.values()
        )

    def compute_log_marginal(self, layout: Layout, residuals: Array, position: Position) -> Array:
        return handlers.substitute(self.model.compute_log_marginal, self.constrain(position))(layout, residuals)

    def compute_potential_energy(self, layout: Layout, residuals: Array, position: Position) -> Array:
        """Return the negative log density of `position`, given the whitened `residuals` of everything else."""
        sites = self.constrain(position)
        density = log_density(
            lambda: numpyro.factor("y", self.model.compute_log_marginal(layout, residuals)), (), {}, sites
        )[0]
        density += jnp.log(sites.get("total", 1.0)) + self.shape_transform.compute_log_jacobian(position.get("shapes"))
        return -density - sum(
            compute_scale_log_ratio(sites[axis.columns], sites[axis.gate], axis.probabilities) for axis in self.axes
        )
