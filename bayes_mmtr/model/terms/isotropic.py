"""Isotropic random slopes: A_i gains independent N(0, ψ²τ²) entries, on Z's standardised scale."""

from collections.abc import Mapping
from typing import Any

from bayes_mmtr.linalg.factors import MATRIX_COLUMNS
from bayes_mmtr.model.terms.base import RandomTerm


class IsotropicSlopes(RandomTerm):
    name = "diffuse_slopes"
    columns = MATRIX_COLUMNS
    label = ("groups", "X")
    variance_name = "diffuse_variance"

    def describe(self, estimates: Mapping[str, Any]) -> str:
        return f"Isotropic random slopes: they add a variance of {estimates['variance']:.3g} to a typical row."
