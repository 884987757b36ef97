"""Validation of settings. Every error message names the argument."""

from numbers import Integral, Real
from typing import Any

import numpy as np


def validate_number(name: str, value: Any, minimum: float, *, integer: bool = False, strict: bool = False) -> None:
    """Raise ValueError unless `value` is a finite number of at least `minimum`, or above it if `strict`."""
    is_number = isinstance(value, Integral if integer else Real) and not isinstance(value, bool)
    if not (is_number and np.isfinite(value) and (value > minimum if strict else value >= minimum)):
        kind, bound = "an integer" if integer else "a number", "above" if strict else "of at least"
        raise ValueError(f"{name} must be {kind} {bound} {minimum}, not {value!r}.")


def validate_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def validate_level(level: Any, name: str = "level") -> None:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ValueError(f"{name} must be between 0 and 1, not {level!r}.")
