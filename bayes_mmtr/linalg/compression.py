"""Orthogonal transformations of each group's rows, which leave the likelihood unchanged and make it cheaper.

A group with more rows than its designs have columns, q, is rotated by a QR decomposition. Its first q rows then carry
all of its random effects, and the others are pooled with those of other groups.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from bayes_mmtr.linalg.backend import Array, get_namespace, scatter_rows
from bayes_mmtr.linalg.factors import Columns
from bayes_mmtr.linalg.layout import PADDING_INDEX, Blocks, Bucket, Layout, LayoutShape, build_buckets, round_up_size

VALUES_PER_CHUNK = 1 << 19  # large and memory-mapped input is read this many values at a time

type RowReader = Callable[[np.ndarray], np.ndarray]  # from row indices to their [designs, W, X, y]


def iterate_chunks(row_count: int, width: int) -> Iterator[slice]:
    """Yield slices over rows of `width` values each."""
    step = max(1, VALUES_PER_CHUNK // max(width, 1))
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))


def iterate_group_batches(
    sizes: np.ndarray, groups: np.ndarray, width: int
) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    """Yield `groups` in batches of similar size, to be read at `width` values a row. `sizes` covers all groups.

    A batch is its indices into `groups` (g,), and its rows' indices (g, r), padded with −1 and split into chunks.
    """
    starts, own_sizes = (np.cumsum(sizes) - sizes)[groups, None], sizes[groups]
    size_classes = np.ceil(4 * np.log2(own_sizes))
    for size_class in np.unique(size_classes):
        members = np.flatnonzero(size_classes == size_class)
        offsets = np.arange(own_sizes[members].max())
        for chunk in iterate_chunks(len(members), len(offsets) * width):
            index = np.where(offsets < own_sizes[members[chunk], None], starts[members[chunk]] + offsets, -1)
            yield members[chunk], [index[:, part] for part in iterate_chunks(len(offsets), width)]


def pad_batch(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Return the `values` (rows, c) of a batch's rows as (g, r, c), with zeros where `index` is −1."""
    if (is_row := index >= 0).all():
        return values.reshape(*index.shape, -1)
    padded = np.zeros((*index.shape, values.shape[1]))
    padded[is_row] = values
    return padded


def split_designs(stacked: Array, widths: dict[Columns, int]) -> tuple[dict[Columns, Array], Array]:
    """Split the last axis of `stacked` into designs of these `widths`, and the columns that follow them."""
    bounds = list(pairwise(accumulate(widths.values(), initial=0)))
    designs = {key: stacked[..., start:end] for key, (start, end) in zip(widths, bounds, strict=True)}
    return designs, stacked[..., bounds[-1][1] :]


def _split_triangle(triangle: Array, design_width: int) -> tuple[Array, Array]:
    """Split the R factors (n, k, q + c) of [designs, columns] into the rows with effects and the pooled rows."""
    pooled = triangle[:, design_width:, design_width:]
    return triangle[:, :design_width], pooled.reshape(-1, pooled.shape[2])


def _compress_pooled(rows: Array) -> Array:
    """Return at most one row per column, with the same Gram matrix."""
    return get_namespace(rows).linalg.qr(rows, mode="r") if len(rows) > rows.shape[1] > 1 else rows


def _diagonalize_design(bucket: Bucket, columns: Columns) -> tuple[Bucket, Array]:
    """Return `bucket` rotated so that DDᵀ is diagonal for the design `columns`, and the rotation (n, m, m)."""
    xp = get_namespace(design := bucket.designs[columns])
    products = design @ design.mT
    if xp is np:  # padding rows get distinct negative eigenvalues, so that they stay last and unmixed
        size = products.shape[1]
        padding = (bucket.rows == PADDING_INDEX) * (1 + products.max()) * np.arange(1, size + 1)
        products = products - padding[:, :, None] * np.eye(size)
    eigenvalues, rotation = (array[..., ::-1] for array in xp.linalg.eigh(products))
    designs = {key: rotation.mT @ design for key, design in bucket.designs.items()}
    return bucket._replace(designs=designs, squared_norms={columns: xp.maximum(eigenvalues, 0)}), rotation


def compress_stream(
    read_rows: RowReader,
    groups: np.ndarray,
    widths: dict[Columns, int],
    noise_floor: float,
    diagonalized: Columns | None,
) -> Blocks:
    """Return compressed blocks of N rows whose `groups` (N,) ascend, in one pass over chunks of them.

    `noise_floor` is a variance that no fit can explain, which keeps τ positive when y has no noise.
    """
    index, design_width, sizes = np.arange(len(groups)), sum(widths.values()), np.bincount(groups)
    width = read_rows(index[:1]).shape[1]
    kept_sizes = np.minimum(sizes, design_width)
    kept_groups = np.repeat(np.arange(len(sizes)), kept_sizes)
    kept = np.empty((len(kept_groups), width))
    sources, targets = index[sizes[groups] <= design_width], np.flatnonzero(sizes[kept_groups] <= design_width)
    for chunk in iterate_chunks(len(sources), width):
        kept[targets[chunk]] = read_rows(sources[chunk])

    pooled = np.zeros((1, width - design_width))
    pooled[0, -1] = np.sqrt(len(index) * noise_floor)
    long_groups, kept_ends = np.flatnonzero(sizes > design_width), np.cumsum(kept_sizes)
    for batch, chunks in iterate_group_batches(sizes, long_groups, width):
        triangle = np.empty((len(batch), 0, width))
        for rows in chunks:
            triangle = np.linalg.qr(np.hstack([triangle, pad_batch(read_rows(rows[rows >= 0]), rows)]), mode="r")
        with_effects, remainder = _split_triangle(triangle, design_width)
        kept[kept_ends[long_groups[batch], None] + np.arange(-design_width, 0)] = with_effects
        pooled = np.vstack([pooled, remainder])
        pooled = _compress_pooled(pooled) if len(pooled) > 8 * pooled.shape[1] else pooled

    (designs, columns), pooled = split_designs(kept, widths), _compress_pooled(pooled)
    buckets = list(build_buckets(designs, kept_groups))
    for k, bucket in enumerate(buckets if diagonalized else ()):
        buckets[k], rotation = _diagonalize_design(bucket, diagonalized or ())
        columns = scatter_rows(columns, bucket.rows, rotation.mT @ bucket.gather(columns))
    pooled_index = len(kept) + np.arange(round_up_size(len(pooled)))
    rows = np.zeros((sum(bucket.rows.size for bucket in buckets) + len(pooled_index), columns.shape[1]))
    rows[: len(kept)], rows[pooled_index[: len(pooled)]] = columns, pooled
    return Blocks(rows, Layout(tuple(buckets), pooled_index, np.float64(len(index)), LayoutShape(len(rows))))


class Compression(NamedTuple):
    """Compressed blocks, with the way back to the rows that they came from."""

    blocks: Blocks
    bases: tuple[Array, ...]  # by bucket, (n, m, k): the k kept rows in terms of the m, or None if they are the same


def is_compressible(bucket: Bucket) -> bool:
    """Return whether `bucket` has so many more rows than design columns that compressing it in each draw is faster."""
    return bucket.rows.shape[1] > 2 * bucket.column_count


def compress_blocks(blocks: Blocks, diagonalized: Columns | None) -> Compression:
    """Compress `blocks` that are held in memory, keeping their buckets. This also runs in compiled code."""
    xp = get_namespace(blocks.rows)
    kept, buckets, bases, pooled = list[Array](), [], [], [blocks.rows[blocks.layout.pooled]]
    for bucket in blocks.layout.buckets:
        columns, width, basis = bucket.gather(blocks.rows), bucket.column_count, None
        if is_compressible(bucket):
            basis, triangle = xp.linalg.qr(xp.concatenate([*bucket.designs.values(), columns], axis=2))
            with_effects, remainder = _split_triangle(triangle, width)
            designs, columns = split_designs(with_effects, {key: d.shape[2] for key, d in bucket.designs.items()})
            bucket, basis = bucket._replace(designs=designs), basis[..., :width]
            pooled.append(remainder)
        index = sum(map(len, kept)) + np.arange(columns.shape[0] * columns.shape[1]).reshape(columns.shape[:2])
        bucket = bucket._replace(rows=index)
        if diagonalized:
            bucket, rotation = _diagonalize_design(bucket, diagonalized)
            columns, basis = rotation.mT @ columns, rotation if basis is None else basis @ rotation
        buckets.append(bucket)
        kept.append(columns.reshape(-1, columns.shape[2]))
        bases.append(basis)
    rows = xp.concatenate([*kept, _compress_pooled(xp.concatenate(pooled))])
    pooled_index = np.arange(sum(map(len, kept)), len(rows))
    layout = Layout(tuple(buckets), pooled_index, blocks.layout.row_count, LayoutShape(len(rows)))
    return Compression(Blocks(rows, layout), tuple(bases))
