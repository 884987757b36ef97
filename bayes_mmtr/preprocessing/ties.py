"""Detection of tied responses, for which an estimated residual scale would collapse to zero.

Rows with one value can be fitted exactly, by B = 0 and their group's intercept. The likelihood of Student t noise or of
group-specific residual variances then grows without bound as the scale of those rows falls (Fernández and Steel 1999).
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

MAX_TIED_FRACTION = 0.5
STUDENT_BREAKDOWN_POINT = 2 / 3  # ν / (ν + 1) at the minimum ν: the fraction of zero residuals that collapses the scale


class Ties(NamedTuple):
    """The counts of the most frequent response value, within each group and overall."""

    group_sizes: np.ndarray  # m_i (n,)
    modal_counts: np.ndarray  # (n,) the number of rows in each group that have its most frequent value
    overall_modal_count: int

    @classmethod
    def from_response(cls, y: np.ndarray, groups: np.ndarray) -> Ties:
        """Count the ties in `y` (N,), for group indices `groups` (N,)."""
        value_codes, sizes = pd.factorize(y)[0], np.bincount(groups)
        pairs, counts = np.unique(groups * len(y) + value_codes, return_counts=True)
        modal_counts = np.zeros(len(sizes), dtype=int)
        np.maximum.at(modal_counts, pairs // len(y), counts)
        return cls(sizes, modal_counts, int(np.bincount(value_codes).max()))

    @property
    def fraction(self) -> float:
        """The fraction of rows that repeat the most frequent value, within groups or overall, whichever is larger."""
        within_fraction = (self.modal_counts - 1).sum() / max((self.group_sizes - 1).sum(), 1)
        return float(max(within_fraction, (self.overall_modal_count - 1) / max(self.group_sizes.sum() - 1, 1)))

    @property
    def is_constant_within_groups(self) -> bool:
        return bool(self.group_sizes.max() > 1 and (self.modal_counts == self.group_sizes).all())

    def allow_exact_slopes(self, effect_count: int, parameter_count: float) -> bool:
        """Return whether y is mostly tied, and random slopes could fit all its other values exactly.

        Each group has `effect_count` slopes, and their covariance has `parameter_count` parameters.
        """
        constraint_counts = np.minimum(self.group_sizes - effect_count - 1, self.group_sizes - self.modal_counts).clip(
            0
        )
        return bool(self.fraction > MAX_TIED_FRACTION and constraint_counts.sum() <= parameter_count)

    def describe_collapse(self, setting: str, with_student: bool) -> str | None:
        """Return why the scale that `setting` ("student" or "group_noise") estimates would collapse, or None.

        A group with t tied degrees of freedom lowers its log scale by tκ², and κ² is the mean square of the log scales.
        That recursion diverges from κ = 1 or less once Σt² reaches the number of groups.
        """
        if self.fraction > MAX_TIED_FRACTION:
            return f"{self.fraction:.0%} of the values of y are tied, overall or within their group"
        is_tied = self.modal_counts >= self.group_sizes * (STUDENT_BREAKDOWN_POINT if with_student else 1)
        tied_df = (self.modal_counts - 1) * is_tied
        if setting == "group_noise" and tied_df @ tied_df >= len(tied_df):
            extent = "constant, or mostly so," if with_student else "constant"
            return f"y is {extent} in {np.count_nonzero(tied_df)} of the {len(tied_df)} groups"
        return None
