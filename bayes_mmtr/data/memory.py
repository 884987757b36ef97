"""Determine the memory limit of this process, and reject operations that exceed it before they allocate."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MAX_ENTRIES = 10_000  # per row of X; run time is cubic in the entry count
PROCESS_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its ancestors, which containers and batch systems set."""
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # versions 1 and 2
        for directory in (process_cgroup := Path(group.lstrip("/")), *process_cgroup.parents):
            with suppress(OSError, ValueError):  # no such limit, or "max"
                yield int((CGROUP_ROOT / controllers / directory / name).read_text())


def _get_memory_limits() -> Iterator[tuple[int, str]]:
    """Yield each memory limit in bytes, with a phrase that names its source."""
    yield psutil.virtual_memory().total, "the machine has"
    yield from ((limit, "the container or job is limited to") for limit in _read_cgroup_limits())
    # Slurm may enforce its allocation by polling the job, without a cgroup.
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0) for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if megabytes := per_node or per_cpu * cpus:
        yield megabytes << 20, "the Slurm job is limited to"
    if sys.platform == "linux":
        usage = (process := psutil.Process()).memory_info()
        for resource, used_bytes, flag in ((psutil.RLIMIT_AS, usage.vms, "-v"), (psutil.RLIMIT_DATA, usage.data, "-d")):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield max(limit - used_bytes, 0), f"ulimit {flag} leaves"


def _format_gigabytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.{0 if byte_count >= 1e10 else 1 if byte_count >= 1e8 else 3}f} GB"


def require_memory(required_bytes: float, operation: str, advice: str) -> None:
    """Raise MemoryError if `required_bytes` exceeds the memory limit. `advice` names the quantity to reduce."""
    limit, limit_source = min(_get_memory_limits())
    if required_bytes > limit:
        raise MemoryError(
            f"{operation} needs about {_format_gigabytes(required_bytes)} of memory, "
            f"and {limit_source} {_format_gigabytes(limit)}. Reduce {advice}."
        )


def require_table_memory(name: str, row_count: int, column_count: int) -> None:
    """Raise MemoryError unless a table fits in memory three times: as stored, as a data frame, and as X."""
    require_memory(
        32 * row_count * column_count,
        f"Reading {name}, with {row_count:,} rows and {column_count:,} columns,",
        "the rows or columns",
    )


def validate_entry_count(entry_count: int, required_bytes: float = 0.0) -> None:
    """Raise MemoryError if `entry_count` exceeds `MAX_ENTRIES`. `required_bytes` is the fit's memory, if known."""
    if entry_count > MAX_ENTRIES:
        raise MemoryError(
            f"X has {entry_count:,} entries per row, and the limit is {MAX_ENTRIES:,}. A fit needs about "
            f"{_format_gigabytes(required_bytes or estimate_gram_bytes(entry_count))} of memory. "
            "Reduce the entries of X, for example by averaging neighbours."
        )


def estimate_gram_bytes(term_count: int) -> float:
    """Return the bytes needed for the Gram matrices of a fit with `term_count` terms."""
    return 64.0 * term_count**2
