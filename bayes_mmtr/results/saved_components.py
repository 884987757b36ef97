"""Families, terms and priors in a file. A built-in one is rebuilt from its type, and the user supplies any other."""

from collections.abc import Iterable
from typing import Any

from bayes_mmtr.model.component import Component
from bayes_mmtr.model.families import FAMILIES
from bayes_mmtr.model.priors import PRIORS, GaussianPrior
from bayes_mmtr.model.terms import TERM_TYPES, RandomTerm

SAVED_ATTRIBUTES = (
    "name",
    "columns",
    "factor",
    "shape",
    "spike",
    "covariate",
    "gap",
    "origin",
    "source",
    "has_noise",
    "is_evenly_spaced",
)
BUILT_IN_TYPES: dict[str, type[Component]] = {
    **{f"{name} family": type(family) for name, family in FAMILIES.items()},
    "laplace prior": type(PRIORS["laplace"]),
    "gaussian prior": GaussianPrior,
    "random term": RandomTerm,
    **TERM_TYPES,
}


class MissingComponentError(ValueError):
    """A file names a component whose code the caller did not supply."""


def encode_component(component: Component) -> dict[str, Any]:
    type_name = next((name for name, kind in BUILT_IN_TYPES.items() if type(component) is kind), None)
    names = [name for name in SAVED_ATTRIBUTES if hasattr(component, name) and (type_name or name in ("name", "shape"))]
    return {"type": type_name, **{name: getattr(component, name) for name in names}}


def decode_component(fields: dict[str, Any], supplied: Iterable[Component]) -> Component:
    attributes = {name: fields[name] for name in SAVED_ATTRIBUTES if name in fields}
    if fields["type"] is not None:
        return object.__new__(BUILT_IN_TYPES[fields["type"]]).replace(**attributes)
    if (component := next((each for each in supplied if each.name == fields["name"]), None)) is None:
        raise MissingComponentError(
            f"This fit uses {fields['name']!r}, which is not built in, and a file holds no code. "
            "Pass the same object to load, as in load(path, components=[...])."
        )
    return component.replace(**attributes) if isinstance(component, RandomTerm) else component
