"""Mixed model trace regression: penalised estimates and full posteriors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bayes_mmtr import datasets, model, plots
    from bayes_mmtr.estimators.bayesian import BayesianMMTR
    from bayes_mmtr.estimators.group_means import group_means
    from bayes_mmtr.estimators.loading import load
    from bayes_mmtr.estimators.penalized import MMTR
    from bayes_mmtr.estimators.scoring import scorer
    from bayes_mmtr.simulation import simulate

__all__ = ["MMTR", "BayesianMMTR", "datasets", "group_means", "load", "model", "plots", "scorer", "simulate"]

_MODULES = {
    "MMTR": "estimators.penalized",
    "BayesianMMTR": "estimators.bayesian",
    "load": "estimators.loading",
    "group_means": "estimators.group_means",
    "scorer": "estimators.scoring",
    "simulate": "simulation",
}


def __getattr__(name: str) -> Any:
    """Import on first use: JAX, scikit-learn and ArviZ take seconds, which `--help` should not pay."""
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
