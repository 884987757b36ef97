"""What a fit needs from its process: double precision, threads that do not compete, and room for compiled code."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, wraps
from pathlib import Path
from threading import Lock

import jax
from threadpoolctl import ThreadpoolController

MAX_MEMORY_MAPPINGS = 40_000  # Linux allows a process 65,530 by default, and each new shape of data takes up to 5,000
# One fit at a time limits BLAS. The limit is the process's, so a second would take it for the value to restore, and
# only the thread that set it can lift it.
_BLAS_LIMIT = Lock()


@cache
def _get_first_process_id() -> int:
    """Return the process that started JAX's threads. A fork inherits this answer, but not the threads."""
    return os.getpid()


def float64[**Arguments, Returned](function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Run `function` with 64-bit JAX. Threads do not inherit the setting, so every task needs this too."""

    @wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        if _get_first_process_id() != os.getpid():
            raise RuntimeError(
                "This process was forked from one that had already used JAX, which would hang here. Start workers "
                'by spawn: multiprocessing.get_context("spawn").Pool(), or joblib\'s default backend.'
            )
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return wrapped


@lru_cache(maxsize=1)
def _evict_compiled_code(second: int) -> None:
    """Drop JAX's compiled code if it is near the limit, past which XLA aborts the process. Once a `second`."""
    if sys.platform == "linux" and Path("/proc/self/maps").read_bytes().count(b"\n") > MAX_MEMORY_MAPPINGS:
        jax.clear_caches()


@cache
def _get_thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def limit_resources() -> Iterator[None]:
    """Hold BLAS to one thread during a fit. More would compete with those of XLA, the chains and the folds."""
    _evict_compiled_code(int(time.monotonic()))
    with ExitStack() as held:
        if _BLAS_LIMIT.acquire(blocking=False):
            held.callback(_BLAS_LIMIT.release)
            held.enter_context(_get_thread_pools().limit(limits=1, user_api="blas"))
        yield
