"""What sets `MMTR()` and `MMTR.paper()` apart: the settings that they allow, their maximum ranks, and how they fit."""

from typing import Any, ClassVar

import numpy as np

from bayes_mmtr.inference.map.default_search import DefaultSearch
from bayes_mmtr.inference.map.estimate import Strategy
from bayes_mmtr.inference.reference.grid import ReferenceGrid, draw_polar_factor
from bayes_mmtr.model.terms import KroneckerSlopes
from bayes_mmtr.preprocessing.arrays import to_numeric_array, validate_finite
from bayes_mmtr.preprocessing.schema import Schema
from bayes_mmtr.preprocessing.training import NOISE_FLOOR, Training
from bayes_mmtr.results.penalized import DEFAULT_TITLE, PAPER_TITLE


class DefaultPreset:
    title: ClassVar = DEFAULT_TITLE
    noise_floor: ClassVar = NOISE_FLOOR
    selects_automatically: ClassVar = True  # whether "auto" adds components

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        if settings["init"] is not None:
            raise ValueError("init belongs to MMTR.paper(). The default fit takes its start from the data.")

    def get_max_rank(self, schema: Schema) -> Any:
        return self.settings["max_rank"]

    def build_strategy(self, training: Training) -> Strategy:
        return DefaultSearch(self.settings["max_iter"], self.settings["tol"])


class PaperPreset:
    title: ClassVar = PAPER_TITLE
    noise_floor: ClassVar = 1e-15  # too small to disturb agreement with the R package
    selects_automatically: ClassVar = False

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        if settings["penalty"] not in ("auto", "lasso"):
            raise ValueError(f"penalty={settings['penalty']!r} is not the paper's. MMTR.paper() uses the lasso.")
        if settings["random_intercept"]:
            raise ValueError("The paper's estimator has no random intercept. Use MMTR() for one.")

    def get_max_rank(self, schema: Schema) -> Any:
        if self.settings["init"] is not None:
            return [L.shape[1] for L in self._read_initial_factors(schema)]
        if self.settings["max_rank"] is None:
            return np.maximum(np.ceil(np.log(schema.z_shape)), 1).astype(int)
        return self.settings["max_rank"]

    def build_strategy(self, training: Training) -> Strategy:
        if not all(isinstance(term, KroneckerSlopes) for term in training.specification.model.random_terms):
            raise ValueError(
                "The paper's estimator has no clusters, shared matrices, isotropic slopes or other terms. Use MMTR()."
            )
        schema, rng = training.schema, np.random.default_rng(self.settings["random_state"])
        if self.settings["init"] is None:
            sizes = zip(schema.z_shape, training.max_ranks, strict=True)
            factors = [draw_polar_factor(rng, Q, S) for Q, S in sizes if S]
        else:
            factors = self._read_initial_factors(schema)
        return ReferenceGrid(
            tuple(factors), self.settings["max_iter"], self.settings["tol"], int(np.prod(schema.x_shape))
        )

    def _read_initial_factors(self, schema: Schema) -> list[np.ndarray]:
        factors = [to_numeric_array(L, "init").astype(np.float64) for L in self.settings["init"]]
        shapes = [L.shape for L in factors]
        if [shape[:-1] for shape in shapes] != [(Q,) for Q in schema.z_shape] or not all(0 < S <= Q for Q, S in shapes):
            raise ValueError(f"init needs one (Q_k, S_k ≤ Q_k) factor per axis of Z, {schema.z_shape}, not {shapes}.")
        for L in factors:
            validate_finite(L, "init")
        return factors


PRESETS: dict[str | None, type[DefaultPreset | PaperPreset]] = {None: DefaultPreset, "paper": PaperPreset}
