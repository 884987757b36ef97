"""Independent random slopes of a covariate by any factor, and of Z's entries by a factor of `clusters`."""

from collections.abc import Mapping
from typing import Any

from bayes_mmtr.linalg.factors import Columns
from bayes_mmtr.model.terms.base import GROUPS, RandomTerm


class FactorSlopes(RandomTerm):
    """lme4's (0 + w | factor), for a centred `covariate` w. A category's `columns`, or Z's, share one variance."""

    setting_name = "random_slopes"
    stacked_variance = ("random_slope_variance", "random_slope")

    def __init__(self, factor: str, covariate: str, columns: Columns) -> None:
        super().__init__(f"random_slopes[{factor!r}, {covariate!r}]", columns, factor)
        self.covariate = covariate

    @property
    def label(self) -> tuple[str, str]:
        return self.factor_label, self.covariate

    def describe(self, estimates: Mapping[str, Any]) -> str:
        return (
            f"Random slopes of {self.covariate} by {'group' if self.factor == GROUPS else self.factor}: "
            f"they add a variance of {estimates['variance']:.3g} to a typical row."
        )
