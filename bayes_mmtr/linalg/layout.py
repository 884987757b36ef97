"""Rows arranged by group, in a few padded buckets of groups of similar size."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations, groupby, pairwise
from math import gcd
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bayes_mmtr.linalg.backend import Array, gather_rows
from bayes_mmtr.linalg.factors import Columns

PADDING_INDEX = np.iinfo(np.int32).max
MAX_BUCKETS = 4  # compilation time grows with each
BUCKET_COST = 600  # a bucket's fixed cost per step, in rows
CHUNK_GROUPS, CHUNK_ROWS = 256, 2048  # the most groups, and rows, whose algebra fits in a CPU's cache
MIN_LARGE_SIZE = 500_000  # values of data, from which a draw costs more than the calls that make it


class Bucket(NamedTuple):
    """n groups of up to m rows. Padding has zero designs, and `PADDING_INDEX` as its row."""

    members: Array  # (n,) each group's index; padding is past the last group
    rows: Array  # (n, m) indices into the response
    designs: dict[Columns, Array]  # (n, m, q) for each design of the groups' terms
    # (n, m) the diagonal of DDᵀ, for a design whose rows were rotated so that DDᵀ is diagonal
    squared_norms: dict[Columns, Array] | None = None
    transposed_designs: Any = None  # set by `deviance.prepare_for_gradients`

    @property
    def column_count(self) -> int:
        return sum(design.shape[2] for design in self.designs.values())

    def gather(self, values: Array) -> Array:
        """Return `values` (N, …) as (n, m, …), with zeros in the padding."""
        return gather_rows(values, self.rows)

    def count_chunks(self) -> int:
        """Return how many equal chunks a CPU takes this bucket in, which keeps the time per group constant."""
        (n, m), is_single_cpu = self.rows.shape, [device.platform for device in jax.devices()] == ["cpu"]
        size = 1 << max(min(CHUNK_GROUPS, CHUNK_ROWS // m), 2).bit_length() - 1
        return n // gcd(n, size) if is_single_cpu and n > 4 * size else 1


@jax.tree_util.register_static
@dataclass(frozen=True)
class LayoutShape:
    """The sizes that are part of a layout's type, so that compiled code can check them."""

    response_size: int
    z_shape: tuple[int, ...] = ()


class Layout(NamedTuple):
    """Which rows share a group's random effects, and those effects' designs."""

    buckets: tuple[Bucket, ...]
    pooled: Array  # the indices of rows with no random effect
    row_count: Array  # N; compressed data have fewer rows in the response, and the others are exactly zero
    shape: LayoutShape

    def sum_over_chunks(self, function: Callable[[Bucket, Array], Any], values: Array) -> Any:
        """Return the sum of `function(chunk of a bucket, its values)`, for `values` (N, …). This is compiled code."""

        def add_chunk(total: Any, chunk: tuple[Bucket, Array]) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, function(*chunk)), None

        totals = []
        for bucket in self.buckets:
            arguments, count = (bucket, bucket.gather(values)), bucket.count_chunks()
            if count == 1:
                totals.append(function(*arguments))
                continue
            chunks = jax.tree.map(lambda array, count=count: array.reshape(count, -1, *array.shape[1:]), arguments)
            shapes = jax.eval_shape(function, *jax.tree.map(lambda array: array[0], chunks))
            totals.append(jax.lax.scan(add_chunk, jax.tree.map(jnp.zeros_like, shapes), chunks)[0])
        return jax.tree.map(lambda *leaves: sum(leaves), *totals)


class Blocks(NamedTuple):
    """The columns of a regression, and the layout of its rows."""

    rows: Array  # (rows, K + P + 1): the unpenalised terms, vec X, then y
    layout: Layout

    @property
    def is_large(self) -> bool:
        designs = (design for bucket in self.layout.buckets for design in bucket.designs.values())
        return bool(self.rows.size + sum(design.size for design in designs) > MIN_LARGE_SIZE)

    @property
    def is_sharded(self) -> bool:
        """Whether `put_on_devices` splits the groups. Each step then uses every device, so steps run serially."""
        return self.is_large and jax.local_device_count() > 1

    def put_on_devices(self) -> Blocks:
        """Return the blocks as JAX arrays, with the groups of large data split over all devices."""
        if not self.is_sharded:
            return jax.device_put(self)
        mesh = Mesh(jax.local_devices(), "groups")
        replicated, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("groups"))
        buckets = tuple(replicated if len(bucket.members) % mesh.size else split for bucket in self.layout.buckets)
        return jax.device_put(self, jax.tree.map(lambda _: replicated, self).with_buckets(buckets))

    def with_buckets(self, buckets: tuple[Any, ...]) -> Blocks:
        return self._replace(layout=self.layout._replace(buckets=buckets))

    def merge_buckets(self) -> Blocks:
        """Return the blocks with buckets of equal width joined, as they are once long groups are compressed."""

        def concatenate(*arrays: Array) -> Array:
            count, fill = sum(map(len, arrays)), PADDING_INDEX * jnp.issubdtype(arrays[0].dtype, jnp.integer)
            padding = jnp.full_like(arrays[0], fill, shape=(round_up_size(count) - count, *arrays[0].shape[1:]))
            return jnp.concatenate([*arrays, padding])

        runs = groupby(self.layout.buckets, lambda bucket: bucket.rows.shape[1])
        return self.with_buckets(tuple(jax.tree.map(concatenate, *buckets) for _, buckets in runs))

    def compute_residuals(self, beta: Array) -> Array:
        """Return r = y − [W, X] β, for β (K + P,)."""
        return self.rows @ (jnp if isinstance(beta, jax.Array) else np).append(-beta, 1.0)


def round_up_size(count: int) -> int:
    """Round `count` up to one of four sizes per doubling, so that nearby shapes share compiled code."""
    step = min(max(1, (1 << max(count - 1, 1).bit_length()) // 8), 8 * CHUNK_GROUPS)
    return -(-count // step) * step


def choose_bucket_widths(sizes: np.ndarray) -> list[int]:
    """Return the widths m that pad groups of these `sizes` least, counting a fixed cost for each bucket."""
    ordered = np.sort(sizes)
    *smaller, largest = sorted({round_up_size(int(size)) for size in np.unique(sizes)})
    counts = {width: int(np.searchsorted(ordered, width, side="right")) for width in (0, *smaller, largest)}

    def compute_cost(widths: tuple[int, ...]) -> int:
        return sum(BUCKET_COST + high * (counts[high] - counts[low]) for low, high in pairwise((0, *widths)))

    choices = ((*cuts, largest) for count in range(MAX_BUCKETS) for cuts in combinations(smaller, count))
    return list(min(choices, key=compute_cost))


def build_buckets(designs: dict[Columns, np.ndarray], groups: np.ndarray) -> tuple[Bucket, ...]:
    """Return the buckets for `designs` (N, q), whose rows have the group indices `groups` (N,)."""
    sizes = np.bincount(groups)
    order, starts = np.argsort(groups, kind="stable"), np.cumsum(sizes) - sizes
    buckets = []
    for low, width in pairwise([0, *choose_bucket_widths(sizes[sizes > 0])]):
        members = np.flatnonzero((sizes > low) & (sizes <= width))
        members = np.append(members, np.full(round_up_size(len(members)) - len(members), len(sizes)))
        is_row = np.arange(width) < np.append(sizes, 0)[members, None]
        rows = order[np.where(is_row, np.append(starts, 0)[members, None] + np.arange(width), 0)]
        rows[~is_row] = PADDING_INDEX
        buckets.append(Bucket(members, rows, {key: gather_rows(design, rows) for key, design in designs.items()}))
    return tuple(buckets)


def build_layout(designs: dict[Columns, np.ndarray], groups: np.ndarray, z_shape: tuple[int, ...] = ()) -> Layout:
    """Return the layout of uncompressed rows."""
    shape = LayoutShape(len(groups), z_shape)
    return Layout(build_buckets(designs, groups), np.zeros(0, dtype=int), np.float64(len(groups)), shape)
