import os
import warnings
from pathlib import Path

import pytest

# Set before JAX is imported, and inherited by subprocesses: most tests share a few compiled shapes.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("MPLBACKEND", "agg")

from bayes_mmtr import MMTR, BayesianMMTR, simulate


@pytest.fixture(scope="session")
def study():
    return simulate(30, 6, shape=(3, 4), ranks=(1, 2), intercept=100, intercept_variance=1.0, random_state=1)


@pytest.fixture(scope="session")
def map_fit(study):
    return MMTR().fit(study.X, study.y, study.groups)


@pytest.fixture(scope="session")
def posterior_fit(study):
    return BayesianMMTR("spike-slab").fit(study.X, study.y, study.groups)


@pytest.fixture(params=["map", pytest.param("posterior", marks=pytest.mark.slow)])
def estimator(request):
    """Return a factory for either estimator. The posterior's chains are short, so their warning is ignored.

    With `n_jobs=1`, no sampler is compiled in the background for a model that automatic selection then replaces.
    """

    def create_estimator(**settings):
        if request.param == "map":
            return MMTR(**settings)
        return BayesianMMTR(**({"chains": 2, "warmup": 150, "draws": 250, "n_jobs": 1} | settings))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The chains have not converged")
        yield create_estimator
