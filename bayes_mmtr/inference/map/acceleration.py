"""Anderson acceleration of AECM's fixed point (Walker and Ni 2011)."""

import numpy as np
from scipy.linalg import lapack

from bayes_mmtr.inference.map.estimate import INTERCEPT, SLOPES
from bayes_mmtr.model.component import Parameters

HISTORY_LENGTH = 12
REGULARIZATION = 1e-10


def _flatten_roots(parameters: Parameters) -> np.ndarray:
    """Return the symmetric roots of the Σ_k, which are invariant to the signs and order of L_k's columns, then θ."""
    decompositions = (lapack.dgesdd(L, full_matrices=False)[:2] for L in parameters[SLOPES])
    return np.concatenate(
        [*(((U * values) @ U.T).ravel() for U, values in decompositions), [parameters.get(INTERCEPT, 0.0)]]
    )


class AndersonAcceleration:
    """Extrapolates from the last few steps that had the current ranks."""

    def __init__(self) -> None:
        self.outputs: list[np.ndarray] = []
        self.steps: list[np.ndarray] = []
        self.shapes: list[tuple[int, ...]] = []

    def reset_history(self) -> None:
        """Keep only the last step, after a proposal that raised the objective."""
        del self.outputs[:-1], self.steps[:-1]

    def propose(self, before: Parameters, after: Parameters) -> tuple[Parameters, float]:
        """Return the next point to try, and the relative size of one AECM step. `after` has orthogonal columns."""
        if (shapes := [L.shape for L in after[SLOPES]]) != self.shapes:
            self.outputs, self.steps, self.shapes = [], [], shapes
        if len(before[SLOPES]) != len(shapes):
            return after, 1.0
        output = _flatten_roots(after)
        step = output - _flatten_roots(before)
        of_slopes = np.linalg.norm(step[:-1]) / (np.linalg.norm(output[:-1]) + 1e-300)
        movement = float(max(of_slopes, abs(step[-1]) / max(output[-1], 1.0)))
        self.outputs, self.steps = [*self.outputs[-HISTORY_LENGTH:], output], [*self.steps[-HISTORY_LENGTH:], step]
        if len(self.steps) < 2 or not movement:
            return after, movement
        differences = np.diff(self.steps, axis=0)
        gram = differences @ differences.T
        weights = np.linalg.solve(gram + np.diag(REGULARIZATION * gram.diagonal() + 1e-300), differences @ step)
        *roots, theta = np.split(
            output - weights @ np.diff(self.outputs, axis=0), np.cumsum([rows**2 for rows, _ in shapes], dtype=int)
        )
        slopes = tuple(
            root.reshape(len(L), -1) @ (L / np.sqrt((L * L).sum(axis=0)))
            for root, L in zip(roots, after[SLOPES], strict=True)
        )
        return after | {SLOPES: slopes} | ({INTERCEPT: abs(theta[0])} if INTERCEPT in after else {}), movement
