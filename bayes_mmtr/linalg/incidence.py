"""The level design in a group's compressed rows: which columns each group has, and which are linked through groups."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bayes_mmtr.linalg.compression import RowReader, iterate_chunks, iterate_group_batches, pad_batch
from bayes_mmtr.linalg.layout import Blocks, Bucket

MAX_BATCH_VALUES = 1 << 22


class GroupBatch(NamedTuple):
    """Groups of one bucket that have about the same number of level columns, t."""

    bucket: int
    group_index: np.ndarray  # (g,) in the bucket
    columns: np.ndarray  # (g, t); padding repeats the first
    design: np.ndarray  # (g, m, t) in the groups' compressed rows; zero in the padding


class _CompressedDesign(NamedTuple):
    """One entry for each group and each of its level columns, in order of group."""

    counts: np.ndarray  # (n,) of each group's entries
    columns: np.ndarray  # (entries,)
    values: np.ndarray  # (entries, m) in the group's compressed rows


def _compress_design(
    design: sparse.csr_array, read_rows: RowReader, groups: np.ndarray, blocks: Blocks
) -> tuple[_CompressedDesign, np.ndarray]:
    """Return `design` (N, q) in the rows that `compress_stream` kept, and its product with [W, X, y] (q, C + 1)."""
    buckets, sizes, q, entries = blocks.layout.buckets, np.bincount(groups), design.shape[1], design.tocoo()
    width = buckets[0].column_count
    products, row_width = np.zeros((q, blocks.rows.shape[1])), width + blocks.rows.shape[1]
    is_unchanged = (sizes <= width) & (buckets[0].squared_norms is None)
    for chunk in iterate_chunks(len(index := np.flatnonzero(is_unchanged[groups])), row_width):
        products += design[index[chunk]].T @ read_rows(index[chunk])[:, width:]
    pairs, pair_index = np.unique(groups[entries.row].astype(np.int64) * q + entries.col, return_inverse=True)
    values = np.zeros((len(pairs), max(bucket.rows.shape[1] for bucket in buckets)))
    is_copied, offsets = is_unchanged[groups[entries.row]], np.arange(len(groups)) - (np.cumsum(sizes) - sizes)[groups]
    values[pair_index[is_copied], offsets[entries.row[is_copied]]] = entries.data[is_copied]
    by_pair = sparse.csr_array((entries.data, pair_index, design.indptr), (len(groups), len(pairs)))
    for bucket in buckets:
        rotated = np.flatnonzero(~np.append(is_unchanged, True)[bucket.members])
        for batch, chunks in iterate_group_batches(sizes, bucket.members[rotated], row_width):
            # The rotation was not kept. Where the groups' effects act, it follows from their designs before and after.
            compressed = np.concatenate([each[rotated[batch]] for each in bucket.designs.values()], axis=2)
            inverses = np.linalg.pinv(compressed, rcond=1e-11)
            for index in chunks:
                rows, selected = read_rows(index[is_row := index >= 0]), by_pair[index[index >= 0]]
                products += design[index[is_row]].T @ rows[:, width:]
                used, local = np.unique(selected.indices, return_inverse=True)
                transposed = sparse.csc_array((selected.data, local, selected.indptr), (len(used), len(rows)))
                values[used, : compressed.shape[1]] += (
                    transposed @ (pad_batch(rows[:, :width], index) @ inverses)[is_row]
                )
    return _CompressedDesign(np.bincount(pairs // q, minlength=len(sizes)), pairs % q, values), products


def _iterate_batches(compressed: _CompressedDesign, bucket_index: int, bucket: Bucket) -> Iterator[GroupBatch]:
    all_counts = np.append(compressed.counts, 0)
    counts, starts = all_counts[bucket.members], (np.cumsum(all_counts) - all_counts)[bucket.members]
    size_classes = np.ceil(np.log2(np.maximum(counts, 1)))
    for size_class in np.unique(size_classes[counts > 0]):
        members = np.flatnonzero((size_classes == size_class) & (counts > 0))
        offsets = np.arange(counts[members].max())
        batch_count = min(len(members), 1 + len(members) * len(offsets) ** 2 // MAX_BATCH_VALUES)
        for index in np.array_split(members, batch_count):
            is_entry = offsets < counts[index, None]
            entries = starts[index, None] + offsets * is_entry
            design = compressed.values[entries, : bucket.rows.shape[1]] * is_entry[..., None]
            yield GroupBatch(bucket_index, index, compressed.columns[entries], np.ascontiguousarray(design.mT))


class ConnectedComponents:
    """The storage, in one flat array, of a matrix that is block diagonal by the component `labels` (q,)."""

    def __init__(self, labels: np.ndarray) -> None:
        order, self.sizes = np.argsort(labels, kind="stable"), np.bincount(labels)
        self.order, self.ends = order, np.cumsum(self.sizes**2)
        self.column_offsets = np.argsort(order) - (np.cumsum(self.sizes) - self.sizes)[labels]
        self.row_offsets = (self.ends - self.sizes**2)[labels] + self.column_offsets * self.sizes[labels]

    @cached_property
    def members(self) -> list[np.ndarray]:
        return np.split(self.order, np.cumsum(self.sizes)[:-1])

    def locate_entries(self, columns: np.ndarray) -> np.ndarray:
        """Return the flat indices (g, t, t) of the submatrices at `columns` (g, t)."""
        return self.row_offsets[columns][:, :, None] + self.column_offsets[columns][:, None, :]

    def split_blocks(self, flat: np.ndarray) -> list[np.ndarray]:
        return [flat[end - size**2 : end].reshape(size, size) for end, size in zip(self.ends, self.sizes, strict=True)]


class Incidence:
    """The whitened level design D (N, q), beside the `blocks` that `compress_stream` made from `read_rows`.

    `gaps` (q,) is positive for each column that the prior correlates with the one before it. `owners` (q,) is
    the group that a column belongs to, or −1 in a term that groups share.
    """

    def __init__(
        self,
        design: sparse.csr_array,
        gaps: np.ndarray,
        owners: np.ndarray,
        read_rows: RowReader,
        groups: np.ndarray,
        blocks: Blocks,
    ) -> None:
        self.gaps, self.owners = gaps, owners
        compressed, self.products = _compress_design(design, read_rows, groups, blocks)  # Dᵀ[W, X, y] (q, C + 1)
        self.design, self.gram, self.layout = design, (design.T @ design).tocoo(), blocks.layout
        buckets = enumerate(blocks.layout.buckets)
        self.batches = [batch for k, bucket in buckets for batch in _iterate_batches(compressed, k, bucket)]

    @cached_property
    def components(self) -> ConnectedComponents:
        firsts = np.concatenate([np.broadcast_to(b.columns[:, :1], b.columns.shape).ravel() for b in self.batches])
        others = np.concatenate([batch.columns.ravel() for batch in self.batches])
        linked = np.flatnonzero(self.gaps)
        edges = np.concatenate([firsts, self.gram.row, linked]), np.concatenate([others, self.gram.col, linked - 1])
        graph = sparse.coo_array((np.ones(len(edges[0])), edges), self.gram.shape)
        return ConnectedComponents(connected_components(graph, directed=False)[1])

    def get_groups(self, batch: GroupBatch) -> np.ndarray:
        return self.layout.buckets[batch.bucket].members[batch.group_index]

    def multiply(self, effects: np.ndarray) -> np.ndarray:
        """Return D effects in the compressed rows that have random effects, for `effects` (q, …)."""
        columns, size = effects.reshape(len(effects), -1), self.layout.shape.response_size
        products = np.zeros((size, columns.shape[1]))
        for batch in self.batches:
            rows = self.layout.buckets[batch.bucket].rows[batch.group_index]
            products[rows[rows < size]] = (batch.design @ columns[batch.columns])[rows < size]
        return products.reshape(size, *effects.shape[1:])
