"""What families, terms and priors share: a name, parameters with NumPyro priors, and being a JAX pytree."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from numpyro.distributions import Distribution, constraints

from bayes_mmtr.linalg.backend import Array, get_namespace
from bayes_mmtr.linalg.factors import Columns

type Parameters = dict[str, Any]  # values by site name; draws have leading axes


class PriorContext(NamedTuple):
    """What the data and the settings contribute to the components' priors. All is on the standardised scale."""

    row_count: int
    coefficient_count: int
    design_shapes: dict[Columns, tuple[int, ...]]  # (Q1, …, Qd) for Z, and (q,) for other designs
    entry_scale: float  # the root mean square of Z's entries, times `row_scale`
    row_scale: float  # the root mean square of the rows' known weights' roots
    max_ranks: tuple[int, ...]
    x_shape: tuple[int, ...]
    entry_indices: np.ndarray  # (P,) of the model's entries in vec B, which leave out constants and duplicates
    link_noise_sd: float = 1.0
    slope_scale: float | None = None  # this and the rest are `BayesianMMTR`'s settings of those names
    intercept_scale: float = 1.0
    cluster_scale: float = 1.0
    rank_prior: Any = None


class _StaticFields:
    """A component's attributes that are compiled in. They may hold arrays, so they are compared by value."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def __hash__(self) -> int:
        return hash(frozenset(self.values))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _StaticFields) or self.values.keys() != other.values.keys():
            return False
        return all(
            value is other.values[name] or np.array_equal(value, other.values[name])
            for name, value in self.values.items()
        )


class Component:
    """A family, a term or a prior on B. It is immutable: `replace` returns a changed copy."""

    name: str = ""  # unique within a model, and the component's identity in saved fits
    traced_fields: ClassVar[tuple[str, ...]] = ()  # numeric attributes that may change without recompiling

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)

        def flatten(component: Component) -> tuple[list[Any], _StaticFields]:
            static = {name: value for name, value in vars(component).items() if name not in cls.traced_fields}
            return [getattr(component, name) for name in cls.traced_fields], _StaticFields(static)

        def unflatten(static: _StaticFields, leaves: Any) -> Component:
            component = object.__new__(cls)
            vars(component).update(static.values, **dict(zip(cls.traced_fields, leaves, strict=True)))
            return component

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @property
    def setting_name(self) -> str:
        """The estimators' setting that asks for this component, or leaves it out."""
        return self.name

    def replace(self, **changes: Any) -> Self:
        component = copy.copy(self)
        vars(component).update(changes)
        return component

    def with_context(self, context: PriorContext) -> Self:
        """Return this component with the parts of its priors that depend on the data or the settings filled in."""
        return self

    def get_priors(self) -> Mapping[str, Distribution]:
        """Return the prior of each of this component's parameters, by name. Each becomes a NumPyro site."""
        return {}

    def summarize_parameters(self, parameters: Parameters) -> Parameters:
        """Return this component's parameters as they are reported, by their names in `idata_`."""
        return {name: parameters[name] for name in self.get_priors()}

    def restore_parameters(self, summary: Mapping[str, Any]) -> Parameters:
        """Invert `summarize_parameters`."""
        return {name: summary[name] for name in self.get_priors()}

    def describe(self, estimates: Mapping[str, Any]) -> str:
        """Return a sentence for the summary, given the point `estimates` of what this component reports."""
        values = ", ".join(f"{name} = {value:.3g}" for name, value in estimates.items() if isinstance(value, float))
        return f"{self.name}: {values}." if values else f"{self.name}."


def _get_bounds(prior: Distribution) -> tuple[Any, Any]:
    support: Any = getattr(prior.support, "base_constraint", prior.support)
    return getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)


def _is_interval_supported(prior: Distribution) -> bool:
    """Return whether each element is continuous and free within a lower bound, two bounds or none."""
    support = getattr(prior.support, "base_constraint", prior.support)
    return not prior.is_discrete and (support is constraints.real or _get_bounds(prior)[0] is not None)


class ParameterTransform:
    """The map from one unconstrained vector to parameters with these `priors`. It needs no compilation on NumPy."""

    def __init__(self, priors: Mapping[str, Distribution]) -> None:
        if invalid := [name for name, prior in priors.items() if not _is_interval_supported(prior)]:
            raise ValueError(
                f"The prior of {invalid[0]!r} must be continuous, on the reals, above a bound or between two bounds. "
                "Build any other parameter from such ones."
            )
        self.priors, sizes = priors, [int(np.prod(prior.shape())) for prior in priors.values()]
        self.slices = {
            name: slice(end - size, end) for name, size, end in zip(priors, sizes, np.cumsum(sizes), strict=True)
        }
        self.size = sum(sizes)

    def _constrain(self, name: str, vector: Array) -> tuple[Array, Array]:
        """Return one parameter, and the log Jacobian of its elements."""
        xp, (lower, upper) = get_namespace(vector), _get_bounds(self.priors[name])
        free = vector[self.slices[name]].reshape(self.priors[name].shape())
        if lower is None:
            return free, 0 * free
        if upper is None:
            return xp.asarray(lower) + xp.exp(free), free
        log_fraction, width = -xp.logaddexp(0, -free), xp.asarray(upper) - xp.asarray(lower)
        return xp.asarray(lower) + width * xp.exp(log_fraction), xp.log(width) + 2 * log_fraction - free

    def constrain(self, vector: Array) -> Parameters:
        return {name: self._constrain(name, vector)[0] for name in self.priors}

    def unconstrain(self, parameters: Parameters) -> Array:
        """Return the vector for `parameters`. One that is missing gets the value 0, the default start."""
        xp, parts = get_namespace(*parameters.values()), [np.zeros(0)]
        for name, prior in self.priors.items():
            (lower, upper), value = _get_bounds(prior), parameters.get(name)
            if value is None:
                value = np.zeros(prior.shape())
            elif lower is not None:
                value = xp.log(value - xp.asarray(lower)) - (0 if upper is None else xp.log(xp.asarray(upper) - value))
            parts.append(xp.ravel(value))
        return xp.concatenate(parts)

    def compute_log_prior(self, vector: Array) -> Array:
        """Return the log prior density of the unconstrained `vector`."""
        densities = (self.priors[name].log_prob(value).sum() for name, value in self.constrain(vector).items())
        return sum(densities) + self.compute_log_jacobian(vector)

    def compute_log_jacobian(self, vector: Array) -> Array:
        return sum(self._constrain(name, vector)[1].sum() for name in self.priors)
