"""`RandomTerm`: random effects of some columns, for each level of a grouping factor."""

from collections.abc import Mapping
from math import prod
from typing import Any, ClassVar, Self

import numpy as np
import numpyro
import numpyro.distributions as dist

from bayes_mmtr.linalg.backend import Array, get_namespace
from bayes_mmtr.linalg.factors import (
    INTERCEPT_COLUMNS,
    MATRIX_COLUMNS,
    Columns,
    DiagonalFactor,
    Factor,
    KroneckerFactor,
)
from bayes_mmtr.model.component import Component, Parameters, ParameterTransform, PriorContext

# The names of the factors that are not declared, which must differ from any key of `clusters`.
GROUPS, ROW, TIME = "(groups)", "(row)", "(time)"


class RandomTerm(Component):
    """Effects b ~ N(0, σ² F Fᵀ) of the design `columns`, for each level of `factor`.

    The estimators fit the overall SD σ. F is the identity, unless a subclass defines `get_priors` and
    `build_covariance_factor`, which only a term of `groups` may do. The columns are standardised.

    Args:
        name: A name that is unique in the model.
        columns: ("X",) for the entries of Z, or any of "intercept" and the names in `covariate_names_`.
        factor: A key of `clusters`; by default, the groups.
    """

    traced_fields: ClassVar[tuple[str, ...]] = ("prior_scale", "design_norm")
    stacked_variance: ClassVar[tuple[str, str] | None] = None  # the variable and dimension in `idata_`, if shared
    factor = GROUPS
    columns: Columns = INTERCEPT_COLUMNS
    shape: tuple[int, ...] = (1,)  # of one level's effects; set by `with_context`
    prior_scale: Array = 1.0
    design_norm: Array = 1.0  # the length of a typical row of the design

    def __init__(self, name: str | None = None, columns: Columns | None = None, factor: str | None = None) -> None:
        given = {
            "name": name,
            "columns": (columns,) if isinstance(columns, str) else columns and tuple(columns),
            "factor": factor,
        }
        vars(self).update({key: value for key, value in given.items() if value is not None})

    def build_covariance_factor(self, parameters: Parameters) -> Array:
        """Return F (q, r) in `jax.numpy`, given the values of the parameters in `get_priors`. None is the identity."""
        return None

    @property
    def has_shape_parameters(self) -> bool:
        return type(self).build_covariance_factor is not RandomTerm.build_covariance_factor

    @property
    def is_group_slopes(self) -> bool:
        """Whether this term holds the groups' random slopes on Z."""
        return self.factor == GROUPS and self.columns == MATRIX_COLUMNS

    @property
    def label(self) -> tuple[str, str]:
        """The factor and the term, as in `variance_components_`."""
        return self.factor_label, self.name

    @property
    def factor_label(self) -> str:
        return self.factor[1:-1] if self.factor in (GROUPS, ROW, TIME) else self.factor

    @property
    def gate_site(self) -> str:
        return f"{self.name}_gate"

    @property
    def sd_site(self) -> str:
        """For a term of `groups` that site is σ/τ. For another factor it is σ times the design's length."""
        return f"{self.name}_sd"

    @property
    def variance_name(self) -> str:
        return f"{self.name}_{'covariance' if self.has_shape_parameters else 'variance'}"

    def with_context(self, context: PriorContext) -> Self:
        shape = context.design_shapes[self.columns]
        entry_scale = context.entry_scale if self.columns == MATRIX_COLUMNS else context.row_scale
        if self.factor != GROUPS:  # its prior is in y's units, whatever the weights
            norm, scale = entry_scale / context.row_scale * prod(shape) ** 0.5, context.cluster_scale
        else:
            norm, scale = entry_scale * prod(shape) ** 0.5, 1.0
        return self.replace(shape=shape, prior_scale=np.float64(scale), design_norm=np.float64(norm))

    def get_shape_priors(self) -> dict[str, dist.Distribution]:
        """Return `get_priors` by site name."""
        return {f"{self.name}_{name}": prior for name, prior in self.get_priors().items()}

    def get_initial_shape(self) -> Parameters:
        """Return the values of `get_shape_priors` at which a point estimate starts."""
        transform = ParameterTransform(self.get_shape_priors())
        return transform.constrain(np.zeros(transform.size))

    def get_sd_prior(self) -> dist.Distribution:
        """Return the prior of `sd_site`, for a term of another factor than `groups`."""
        return dist.HalfNormal(self.prior_scale)

    def compute_ratio(self, gate: Array) -> Array:
        """Return the SD over τ that a term of `groups` adds to a typical row, given its standard normal `gate`."""
        xp = get_namespace(gate)
        return self.prior_scale * xp.sinh(xp.abs(gate))

    def compute_gate(self, ratio: Array, current: Array = 1.0) -> Array:
        """Invert `compute_ratio`, on the branch of the `current` gate."""
        xp = get_namespace(ratio, current)
        return xp.sign(current) * xp.arcsinh(ratio / self.prior_scale)

    def get_initial_ratio(self) -> float:
        """Return the smallest ratio at which a chain starts, since a gate at zero moves slowly."""
        return 0.1 * self.prior_scale

    def sample_factor(self, ratio: Array) -> Factor:
        """Run the NumPyro sites of a term of `groups`, other than its gate, and return its relative factor."""
        parameters = {site: numpyro.sample(site, prior) for site, prior in self.get_shape_priors().items()}
        factor = self.build_factor(
            parameters | {self.name: numpyro.deterministic(self.sd_site, ratio / self.design_norm)}
        )
        if isinstance(factor, KroneckerFactor):
            numpyro.deterministic(f"{self.name}_factor", factor.matrices[0])
        return factor

    def read_factor(self, sites: Parameters) -> Factor:
        """Return the relative factors of draws of the `sites`."""
        if self.has_shape_parameters:
            return KroneckerFactor(self.columns, (sites[f"{self.name}_factor"],))
        sd = sites[self.sd_site] if self.factor == GROUPS else sites[self.sd_site] / sites["tau"] / self.design_norm
        return DiagonalFactor(self.columns, sd[..., None], prod(self.shape))

    def build_factor(self, parameters: Parameters) -> Factor:
        """Return the relative factor. `parameters` holds σ/τ under the term's name, and the shape's sites."""
        xp = get_namespace(sd := parameters[self.name])
        if not self.has_shape_parameters:
            return DiagonalFactor(self.columns, xp.asarray(sd)[None], prod(self.shape))
        root = xp.asarray(
            self.build_covariance_factor({name: parameters[f"{self.name}_{name}"] for name in self.get_priors()})
        )
        if root.ndim != 2 or len(root) != prod(self.shape):
            raise ValueError(
                f"{self!r}.build_covariance_factor must return {prod(self.shape)} rows, not shape {root.shape}."
            )
        return KroneckerFactor(self.columns, (sd * root,))

    def summarize_parameters(self, parameters: Parameters) -> Parameters:
        return {site: parameters[site] for site in self.get_shape_priors()}

    def restore_parameters(self, summary: Mapping[str, Any]) -> Parameters:
        return {site: summary[site] for site in self.get_shape_priors()}

    def describe(self, estimates: Mapping[str, Any]) -> str:
        return f"Random effects {super().describe(estimates)}"
