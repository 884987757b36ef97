"""Fits in forks and threads, and compiled code from one process to the next."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from bayes_mmtr import BayesianMMTR
from bayes_mmtr.data.atomic import write_atomically
from bayes_mmtr.runtime import limit_resources

# It prints a result, and whether any program came from the cache.
COMPILING_SCRIPT = """
import sys, jax, numpy as np
from bayes_mmtr.runtime import compiling

compiling.MAX_CACHE_ENTRIES, events = int(sys.argv[1]), []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
if len(sys.argv) > 2:  # file modes would not stop the superuser
    def refuse_write(*arguments, **keywords):
        raise PermissionError
    compiling.Path.write_bytes = compiling.Path.unlink = refuse_write
program = compiling.compile_function(lambda values: (2 * values).sum())
jax.jit(lambda: jax.numpy.zeros(7))()  # the user may have compiled first
print(program(np.ones(3)), events.count("/jax/compilation_cache/cache_hits") > 0)
def private_function():
    return jax.numpy.sin(np.arange(9.0))
jax.jit(private_function)()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_is_told_to_use_spawn_and_can_still_predict(estimator, study, map_fit):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        with pytest.raises(RuntimeError, match="spawn"):
            pool.apply_async(estimator().fit, (study.X, study.y, study.groups)).get(timeout=30)
        np.testing.assert_allclose(pool.apply_async(map_fit.predict, [study.X]).get(30), map_fit.predict(study.X))


def test_overlapping_fits_restore_the_blas_thread_count():
    def get_blas_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    second_started, first_ended = Event(), Event()

    def run_second_fit():
        with limit_resources():
            second_started.set()
            first_ended.wait()

    with threadpool_limits(2, user_api="blas"), ThreadPoolExecutor(1) as threads:
        with limit_resources():
            second = threads.submit(run_second_fit)
            second_started.wait()
            during = get_blas_thread_counts()
        first_ended.set()
        second.result()
        assert (during, get_blas_thread_counts()) == ({1}, {2})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The chains have not converged")
def test_prior_predictive_in_threads_gives_the_same_draws(study):
    plain = {"family": "normal", "shared_matrix": False, "serial": False, "group_noise": False}
    fit = BayesianMMTR(chains=2, warmup=20, draws=20, max_rank=0, **plain).fit(study.X, study.y, study.groups)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(fit.prior_predictive, [10, 10])
    assert first["prior"].equals(second["prior"])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME")
def test_compiled_code_is_cached_between_processes(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TF_", "JAX_", "XLA_"))}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def run_script(*arguments, **variables):
        command = [sys.executable, "-c", COMPILING_SCRIPT, *arguments]
        return subprocess.run(command, env=environment | variables, capture_output=True, text=True, check=True)

    assert run_script("9", JAX_ENABLE_COMPILATION_CACHE="0").stdout == "6.0 False\n" and not any(tmp_path.iterdir())
    first, read_only = run_script("9"), run_script("1", "read-only")
    assert (first.stdout, first.stderr, read_only.stdout, read_only.stderr) == ("6.0 False\n", "", "6.0 True\n", "")
    assert not any(tmp_path.glob("*/*private_function*"))  # the user's own programs may contain data
    assert run_script("9", XLA_FLAGS="--xla_cpu_max_isa=SSE4_2").stdout == "6.0 False\n"  # another instruction set
    for entry in (entries := list(tmp_path.glob("*/*-cache"))):
        entry.write_bytes(entry.read_bytes()[:20])
    assert run_script("1").stdout == "6.0 False\n"  # damaged entries are not run, and old ones are evicted
    assert len(list(tmp_path.glob("*/*-cache"))) < len(entries)


@pytest.mark.skipif(sys.platform == "win32", reason="file modes")
def test_a_new_file_has_the_usual_permissions_and_an_old_one_keeps_its_own(tmp_path):
    usual, path = tmp_path / "usual", tmp_path / "out.csv"
    usual.touch()
    for mode in (usual.stat().st_mode, 0o100600):
        with write_atomically(path) as temporary_path:
            assert (temporary_path.parent, temporary_path.stat().st_mode) == (tmp_path, mode)
        assert path.stat().st_mode == mode
        path.chmod(0o600)
    assert set(tmp_path.iterdir()) == {usual, path}
