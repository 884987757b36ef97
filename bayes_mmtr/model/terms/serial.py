"""AR(1) processes in continuous time: the residuals of each group, or an effect in the linear predictor."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import numpyro.distributions as dist

from bayes_mmtr.linalg.backend import Array, get_namespace
from bayes_mmtr.linalg.whitening import compute_lag_correlations
from bayes_mmtr.model.component import Component, Parameters
from bayes_mmtr.model.terms.base import ROW, TIME, RandomTerm

TICKS_PER_GAP = 8  # the resolution of a time effect. Closer times share a level, which keeps its precision bounded


class Autoregression(Component):
    """The parameter at `rho_site` is the correlation at `gap`, the median time between neighbouring rows."""

    rho_site: ClassVar[str]
    reported_names: ClassVar = ("serial_correlation", "gap_correlation")  # at one unit of time, and at `gap`
    gap: Array = 1.0

    def compute_correlations(self, gaps: Array, parameters: Parameters) -> Array:
        """Return the correlations at these `gaps`, which are in units of `gap`."""
        return compute_lag_correlations(gaps, parameters[self.rho_site])

    def summarize_parameters(self, parameters: Parameters) -> Parameters:
        """The correlation at one unit of time can underflow, so that at `gap` is reported beside it."""
        (at_unit, at_gap), xp = self.reported_names, get_namespace(rho := parameters[self.rho_site])
        return {at_unit: xp.sign(rho) * xp.abs(rho) ** (1 / self.gap)} | ({at_gap: rho} if self.gap != 1 else {})

    def restore_parameters(self, summary: Mapping[str, Any]) -> Parameters:
        at_unit, at_gap = self.reported_names
        return {self.rho_site: summary.get(at_gap, summary[at_unit])}

    def _describe_correlation(self, estimates: Mapping[str, Any]) -> str:
        return f"a correlation of {self.restore_parameters(estimates)[self.rho_site]:.3g} {estimates['lag']}"


class SerialCorrelation(Autoregression):
    """AR(1) residuals. ρ may be negative if all the gaps are whole multiples of `gap`."""

    name = "serial"
    rho_site = "rho"
    traced_fields = ("gap",)
    initial_rho = 0.3
    is_evenly_spaced = False

    def __init__(self, gap: float = 1.0, is_evenly_spaced: bool = False) -> None:
        self.gap, self.is_evenly_spaced = gap, is_evenly_spaced

    @property
    def min_rho(self) -> float:
        return -1.0 if self.is_evenly_spaced else 0.0

    def get_priors(self) -> Mapping[str, dist.Distribution]:
        return {"rho": dist.Uniform(self.min_rho, 1.0)}

    def describe(self, estimates: Mapping[str, Any]) -> str:
        return f"AR(1) residuals: {self._describe_correlation(estimates)}."


class AutoregressiveTerm(Autoregression, RandomTerm):
    """An intercept for each level of `factor`. The levels are in order of time, and neighbours are correlated."""

    traced_fields = (*RandomTerm.traced_fields, "gap")

    def get_priors(self) -> Mapping[str, dist.Distribution]:
        return {"rho": dist.Uniform()}

    def get_initial_shape(self) -> Parameters:
        return {self.rho_site: np.float64(0.8)}


class SerialEffect(AutoregressiveTerm):
    """A process for each group. Beside noise it takes the place of AR(1) residuals, and leaves that noise white."""

    name = "serial_effect"
    rho_site = "serial_effect_rho"
    factor = ROW
    label = ("groups", "serial")
    variance_name = "serial_variance"

    def __init__(self, gap: float = 1.0, has_noise: bool = False, is_evenly_spaced: bool = False) -> None:
        self.gap, self.has_noise, self.is_evenly_spaced = gap, has_noise, is_evenly_spaced

    @property
    def setting_name(self) -> str:
        return "white_noise" if self.has_noise else "serial"

    def describe(self, estimates: Mapping[str, Any]) -> str:
        return (
            f"A serial effect{', beside white noise' * self.has_noise}: an AR(1) process in each group, with a "
            f"variance of {estimates['variance']:.3g} and {self._describe_correlation(estimates)}."
        )


class TimeEffect(AutoregressiveTerm):
    """One process that all groups share. Its times are `time`, or the dates of the factor `source` of `clusters`."""

    name = "time_effect"
    rho_site = "time_effect_rho"
    reported_names: ClassVar = ("time_correlation", "time_gap_correlation")
    traced_fields = (*AutoregressiveTerm.traced_fields, "origin")
    factor = TIME
    label = ("time", "serial")
    variance_name = "time_variance"

    def __init__(self, gap: float = 1.0, origin: float = 0.0, source: str | None = None) -> None:
        self.gap, self.origin, self.source = gap, origin, source

    def compute_ticks(self, time: np.ndarray) -> np.ndarray:
        """Return the label of the level of each `time`."""
        return np.round((time - self.origin) / self.gap * TICKS_PER_GAP)

    def describe(self, estimates: Mapping[str, Any]) -> str:
        return (
            f"A time effect that all groups share: an AR(1) process with a variance of {estimates['variance']:.3g} "
            f"and {self._describe_correlation(estimates)}."
        )
