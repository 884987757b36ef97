"""Compiling the sampler and the paper's iteration, and keeping the result in JAX's persistent cache."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from math import inf
from pathlib import Path
from threading import Lock, RLock
from types import SimpleNamespace
from typing import Any

import jax
import platformdirs

MAX_CACHE_ENTRIES = 500  # about 200 MB
MIN_CACHED_SECONDS = "jax_persistent_cache_min_compile_time_secs"
# XLA repeats these passes for each level of nesting, and copies the whole loop every time.
LOOP_PASSES = "simplify-while-loops", "while-loop-invariant-code-motion", "while-loop-constant-sinking"
TRACING_LOCK = RLock()  # all threads share NumPyro's stack of handlers, so two at once would mix their models


class _CompilationCache:
    """JAX's cache in the user's cache directory, unless it is off or the user gave it a directory.

    JAX keys each entry on the program, its own version and the CPU's instruction sets. Its settings are global, and
    other programs may contain the user's data as constants, so entries are only written inside `allow_writes`.
    """

    def __init__(self) -> None:
        self.lock, self.writer_count = Lock(), 0
        self.min_seconds: float | None = None  # JAX's own setting, once the directory is ours

    def _claim_directory(self) -> None:
        directory = Path(platformdirs.user_cache_dir("bayes-mmtr"))
        with suppress(OSError):  # a read-only directory is still used
            directory.mkdir(0o700, parents=True, exist_ok=True)
            for entry in sorted(directory.glob("*-cache"), key=os.path.getmtime)[:-MAX_CACHE_ENTRIES]:
                entry.unlink()
        if directory.is_dir():
            self.min_seconds = jax.config.values[MIN_CACHED_SECONDS]
            jax.config.update("jax_compilation_cache_dir", str(directory))

    def _count_writers(self, change: int) -> None:
        with self.lock:
            settings = jax.config.values if self.min_seconds is None else {}
            if settings.get("jax_enable_compilation_cache") and not settings["jax_compilation_cache_dir"]:
                self._claim_directory()
            self.writer_count += change
            if self.min_seconds is not None:
                jax.config.update(MIN_CACHED_SECONDS, self.min_seconds if self.writer_count else inf)

    @contextmanager
    def allow_writes(self) -> Iterator[None]:
        self._count_writers(1)
        try:
            yield
        finally:
            self._count_writers(-1)


_CACHE = _CompilationCache()


@cache
def _get_compiler_options() -> dict[str, Any]:
    """On a CPU, less optimisation compiles faster at no loss of speed, and YNNPACK is slow for small arrays."""
    if jax.default_backend() != "cpu":
        return {}
    options = {"xla_backend_optimization_level": 1, "xla_disable_hlo_passes": ",".join(LOOP_PASSES)}
    try:  # XLA may drop this switch
        jax.jit(lambda: 0).lower().compile(without_ynnpack := options | {"xla_cpu_experimental_ynn_fusion_type": ""})
    except jax.errors.JaxRuntimeError:
        return options
    return without_ynnpack


def compile_function(function: Callable[..., Any], static_argnames: str | None = None) -> Any:
    """Return `jax.jit(function)` with the package's compiler options and cache. It also has `lower(…).compile()`."""

    @cache  # on first use, so that importing the package starts no backend
    def get_jitted() -> Any:
        with _CACHE.allow_writes():
            return jax.jit(function, static_argnames=static_argnames, compiler_options=_get_compiler_options())

    @wraps(function)
    @_CACHE.allow_writes()
    def call(*arguments: Any, **keywords: Any) -> Any:
        return get_jitted()(*arguments, **keywords)

    def lower(*arguments: Any, **keywords: Any) -> SimpleNamespace:
        return SimpleNamespace(compile=_CACHE.allow_writes()(get_jitted().lower(*arguments, **keywords).compile))

    call.lower = lower  # type: ignore[attr-defined]
    return call
