"""The groups' effects given their rows, for many draws of the parameters at once, where the model is Gaussian."""

from collections.abc import Callable
from math import prod

import numpy as np

from bayes_mmtr.linalg.compression import iterate_chunks
from bayes_mmtr.linalg.factorization import GroupFactorization, locate_terms
from bayes_mmtr.linalg.factors import Factor
from bayes_mmtr.linalg.layout import Blocks
from bayes_mmtr.model.draws import ParameterDraws, RandomEffects
from bayes_mmtr.model.model import Model


def compute_group_effects(
    model: Model,
    blocks: Blocks,
    group_count: int,
    draws: ParameterDraws,
    rng: np.random.Generator,
    compute_level_terms: Callable[[slice], np.ndarray] | None = None,
) -> RandomEffects:
    """Return the effects' means over `draws`, and one draw of them for each, by conditioning a prior draw.

    `compute_level_terms` gives what other factors add to the blocks' rows (draws, rows), for a slice of the draws.
    """
    names = [term.name for term in model.group_terms if term.name in draws.covariance]
    draws, draw_count = (
        draws._replace(covariance={name: draws.covariance[name] for name in sorted(names)}),
        len(draws.tau),
    )
    columns = locate_terms(draws.covariance)
    rank = sum(factor.rank for factor in draws.covariance.values())
    latent, sums = np.empty((draw_count, group_count, rank), dtype=np.float32), dict.fromkeys(names, np.zeros(()))
    width = sum(prod(bucket.rows.shape) * (2 * rank + 1) for bucket in blocks.layout.buckets) // 2
    for chunk in iterate_chunks(draw_count * bool(names), width):
        selected = draws.select(chunk)
        residuals = blocks.rows[:, -1] - selected.beta @ blocks.rows[:, :-1].T
        residuals -= 0 if compute_level_terms is None else compute_level_terms(chunk)
        means = np.empty((len(residuals), group_count, rank))
        for bucket in blocks.layout.buckets:
            (n, m), is_group = bucket.rows.shape, bucket.members < group_count
            loadings = [
                f.compute_draw_loadings(bucket.designs[f.columns].reshape(n * m, -1))
                for f in selected.covariance.values()
            ]
            factorization = GroupFactorization(np.concatenate(loadings, axis=2).reshape(-1, m, rank))
            values = bucket.gather(residuals.T).transpose(2, 0, 1).reshape(-1, m, 1)
            variates = np.repeat(selected.tau, n)[:, None, None] * rng.standard_normal(
                (len(values), rank + m, 1), np.float32
            )
            estimated = factorization.compute_effect_means(values)
            drawn = factorization.condition_effects(values - variates[:, rank:], variates[:, :rank])
            means[:, bucket.members[is_group]] = estimated.reshape(-1, n, rank)[:, is_group]
            latent[chunk, bucket.members[is_group]] = drawn.reshape(-1, n, rank)[:, is_group]
        for name, factor in selected.covariance.items():
            sums[name] = sums[name] + factor.compute_effects(means[..., columns[name]]).sum(axis=0)
    return RandomEffects(
        {name: total / draw_count for name, total in sums.items()},
        {name: np.ascontiguousarray(latent[..., columns[name]]) for name in names},
    )


def split_level_effects(model: Model, level_counts: list[int], values: np.ndarray) -> dict[str, np.ndarray]:
    """Split values (…, q) for the columns of the level design into (…, levels, columns) by term."""
    parts, end = {}, 0
    for term, count in zip(model.level_terms, level_counts, strict=True):
        start, end = end, end + count * prod(term.shape)
        parts[term.name] = values[..., start:end].reshape(*values.shape[:-1], count, prod(term.shape))
    return parts


def compute_level_latent(factor: Factor, effects: np.ndarray) -> np.ndarray:
    """Return the latent values (D, levels, q) that draws of a level term's `factor` map to these `effects`."""
    scales = factor.scales[:, None]  # type: ignore[union-attr]
    return np.divide(effects, scales, out=np.zeros(effects.shape), where=scales != 0).astype(np.float32)


def add_level_effects(
    effects: RandomEffects,
    model: Model,
    level_counts: list[int],
    draws: ParameterDraws,
    means: np.ndarray,
    drawn: np.ndarray,
) -> RandomEffects:
    """Return `effects` with the level effects' `means` (q,) and their draws (D, q), which are kept as latent values."""
    by_term = split_level_effects(model, level_counts, drawn)
    latent = {name: compute_level_latent(draws.covariance[name], values) for name, values in by_term.items()}
    return effects._replace(
        means=effects.means | split_level_effects(model, level_counts, means), latent=effects.latent | latent
    )
