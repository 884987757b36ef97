"""Memory estimates that reject an oversized job before any computation starts."""

from math import prod

import numpy as np

from bayes_mmtr.data.memory import estimate_gram_bytes, require_memory, validate_entry_count
from bayes_mmtr.preprocessing.schema import Schema


def validate_draw_memory(draw_count: int, item_count: int) -> None:
    """Raise MemoryError if ArviZ lacks the memory for `draw_count` draws of `item_count` rows or groups."""
    require_memory(
        32 * draw_count * item_count,
        f"An array of {draw_count:,} draws by {item_count:,}",
        "the draws, or work by group",
    )


def validate_fit_memory(
    schema: Schema, group_sizes: np.ndarray, max_ranks: tuple[int, ...], draw_count: int = 0
) -> None:
    """Raise MemoryError if a fit with these `group_sizes`, `max_ranks` and total `draw_count` exceeds the memory."""
    P, Q, latent_size = prod(schema.x_shape), prod(schema.z_shape), prod(max(S, 1) for S in max_ranks) + 1
    column_count, stored_row_count = P + len(schema.terms) + 2, float(np.minimum(group_sizes, Q + 1).sum())
    factor_sizes = [axis_size * max(S, 1) for axis_size, S in zip(schema.z_shape, max_ranks, strict=True)]
    unfolded_size = max(
        axis_size * latent_size / max(S, 1) for axis_size, S in zip(schema.z_shape, max_ranks, strict=True)
    )
    gram_advice = "the entries of X" if len(schema.terms) <= P else "the covariates and their levels"
    covariance_size = sum(axis_size**2 for axis_size in schema.z_shape) + sum(factor_sizes)
    # If a Σ_k has thousands of rows, reducing the number of draws cannot free enough memory.
    draw_advice = (
        "the entries of Z, which is X unless it is given" if covariance_size > draw_count * 100 else "chains or draws"
    )
    bytes_by_advice = {
        gram_advice: estimate_gram_bytes(column_count),
        "the rows, or the entries of X and Z": 32
        * stored_row_count
        * (column_count + Q + latent_size + sum(factor_sizes)),
        "max_rank, or the entries of Z": 16 * len(group_sizes) * (2 * latent_size**2 + unfolded_size**2)
        + estimate_gram_bytes(sum(factor_sizes)),
        draw_advice: 32 * draw_count * (column_count + covariance_size),
    }
    validate_entry_count(P, sum(bytes_by_advice.values()))
    require_memory(sum(bytes_by_advice.values()), "This fit", max(bytes_by_advice, key=bytes_by_advice.__getitem__))
