"""The response families. A new one is a file here, and an entry in `FAMILIES`."""

import numpyro.distributions as dist

from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.model.families.base import Family
from bayes_mmtr.model.families.binomial import Binomial
from bayes_mmtr.model.families.negative_binomial import NegativeBinomial
from bayes_mmtr.model.families.normal import Normal
from bayes_mmtr.model.families.poisson import Poisson
from bayes_mmtr.model.families.student import StudentT

FAMILIES: dict[str, Family] = {
    family.name: family for family in (Normal(), StudentT(), Binomial(), Poisson(), NegativeBinomial())
}


def get_family(family: str | Family) -> Family:
    """Return the family of that name, or the object itself."""
    if isinstance(family, Family):
        return family
    if not isinstance(family, str) or family not in FAMILIES:
        raise ValueError(f"family must be one of {', '.join(FAMILIES)}, or a Family object, not {family!r}.")
    return FAMILIES[family]


def response_law(
    family: str, eta: Array, *, trials: Array = 1, dispersion: Array = None, scale: Array = 1.0, df: Array = None
) -> dist.Distribution:
    """Return the distribution of y given its linear predictor, random effects included.

    Args:
        family: "normal", "student", "binomial" (logit link), "poisson" or "negative-binomial" (log link).
        eta: η.
        trials: The binomial's number of trials.
        dispersion: The negative binomial's size, in its variance μ + μ² / size.
        scale: The scale of normal or Student t noise.
        df: The Student t's degrees of freedom ν.
    """
    resolved, given = get_family(family), {"dispersion": dispersion, "df": df}
    try:
        parameters = resolved.restore_parameters({name: value for name, value in given.items() if value is not None})
    except KeyError as error:
        raise ValueError(f"The {resolved.name} family needs {error.args[0]}.") from None
    return resolved.build_distribution(eta, parameters | {"scale": scale}, trials)
