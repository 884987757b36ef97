"""The terms of a model: random effects, and the structure of the residuals."""

from bayes_mmtr.model.terms.base import GROUPS, ROW, TIME, RandomTerm
from bayes_mmtr.model.terms.group_variance import GroupVariance
from bayes_mmtr.model.terms.intercept import MATRIX, ClusterIntercept, GroupIntercept, MatrixIntercept, RowIntercept
from bayes_mmtr.model.terms.isotropic import IsotropicSlopes
from bayes_mmtr.model.terms.kronecker import KroneckerSlopes
from bayes_mmtr.model.terms.serial import (
    Autoregression,
    AutoregressiveTerm,
    SerialCorrelation,
    SerialEffect,
    TimeEffect,
)
from bayes_mmtr.model.terms.slopes import FactorSlopes

type Term = RandomTerm | SerialCorrelation | GroupVariance

# The built-in terms, by the type names that saved fits use.
TERM_TYPES: dict[str, type[Term]] = {
    "kronecker slopes": KroneckerSlopes,
    "isotropic slopes": IsotropicSlopes,
    "group intercept": GroupIntercept,
    "cluster intercept": ClusterIntercept,
    "matrix intercept": MatrixIntercept,
    "row intercept": RowIntercept,
    "factor slopes": FactorSlopes,
    "serial effect": SerialEffect,
    "time effect": TimeEffect,
    "serial correlation": SerialCorrelation,
    "group variance": GroupVariance,
}

__all__ = [
    "GROUPS",
    "MATRIX",
    "ROW",
    "TERM_TYPES",
    "TIME",
    "Autoregression",
    "AutoregressiveTerm",
    "ClusterIntercept",
    "FactorSlopes",
    "GroupIntercept",
    "GroupVariance",
    "IsotropicSlopes",
    "KroneckerSlopes",
    "MatrixIntercept",
    "RandomTerm",
    "RowIntercept",
    "SerialCorrelation",
    "SerialEffect",
    "Term",
    "TimeEffect",
]
