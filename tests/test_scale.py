"""Tests of the code paths for large data, on small data: chunks, working sets, devices, Dask and memory maps."""

import os
import subprocess
import sys
import tracemalloc
from functools import reduce

import jax
import joblib
import numpy as np
import pandas as pd
import pytest
from dense import compute_relative_error
from distributed import Client
from marks import NO_OPTIONAL_TERMS

from bayes_mmtr import MMTR, BayesianMMTR, simulate
from bayes_mmtr.inference.map.expectation import compute_expected_squares
from bayes_mmtr.linalg.deviance import compute_log_likelihood
from bayes_mmtr.linalg.factorization import factorize_bucket
from bayes_mmtr.linalg.factors import MATRIX_COLUMNS, KroneckerFactor
from bayes_mmtr.model import Effects, arrange
from bayes_mmtr.runtime import float64


@float64
@pytest.mark.slow
def test_chunked_likelihood_equals_sum_over_halves():
    data = simulate(2000, 3, shape=(3, 2))
    covariance = Effects(tuple(data.truth.factors), 0.5).to_covariance((3, 2))
    differentiate = jax.jit(jax.value_and_grad(compute_log_likelihood, (2, 3)))

    def compute_value_and_gradient(rows):
        layout = arrange(data.X[rows], data.groups[rows])
        return jax.tree.leaves(differentiate(layout, data.y[rows], 1.5, covariance))

    whole, *halves = map(compute_value_and_gradient, (slice(None), slice(3000), slice(3000, None)))
    for actual, first, second in zip(whole, *halves, strict=True):
        np.testing.assert_allclose(actual, first + second, rtol=1e-10)


@pytest.mark.parametrize(("n", "shape", "ranks"), [(150, (16, 16), (5, 5)), (10, (8, 3, 4), (2, 3, 4))])
def test_chunked_e_step_matches_direct_sum(n, shape, ranks):
    data = simulate(n, 2, shape=shape, ranks=ranks)
    first, *others = data.truth.factors
    T = data.X.reshape(n, 2, shape[0], -1) @ reduce(np.kron, others)
    U = np.einsum("as,ijat->ijst", first, T).reshape(n, 2, -1)
    M = np.linalg.inv(np.eye(U.shape[2]) + U.mT @ U)
    mean = M @ U.mT @ data.y.reshape(n, 2, 1)
    second = (1.5**2 * M + mean @ mean.mT).reshape(n, *[ranks[0], T.shape[3]] * 2)
    (bucket,), covariance = (
        arrange(data.X, data.groups).buckets,
        {"slopes": KroneckerFactor(MATRIX_COLUMNS, (first, *others))},
    )
    factorization = factorize_bucket(bucket, covariance)
    actual = compute_expected_squares(bucket, factorization, covariance, bucket.gather(data.y), 1.5, 0).H
    assert compute_relative_error(actual, np.einsum("ijat,ijbv,istuv->saub", T, T, second, optimize="optimal")) < 1e-10


@pytest.mark.filterwarnings("ignore:The chains have not converged")
@pytest.mark.slow
def test_a_posterior_with_many_entries_covers_them():
    data = simulate(110, 12, shape=(17, 16), z_shape=(2,), ranks=1)
    fit = BayesianMMTR(chains=1, warmup=50, draws=200).fit(data.X, data.y, data.groups, data.Z)
    entries, true_coef = fit.coef_table().query("kind == 'entry'"), data.truth.coef.ravel()
    assert 0.9 < ((entries["lower"] < true_coef) & (true_coef < entries["upper"])).mean() < 0.99
    assert fit.tau2_ == pytest.approx(data.truth.tau2, rel=0.15)


def test_working_sets_give_the_fit_on_all_columns(monkeypatch):
    data = simulate(15, 6, shape=(12, 12), z_shape=(2, 2), ranks=1, density=0.03)
    full_fit = MMTR().fit(data.X, data.y, data.groups, data.Z)
    monkeypatch.setattr("bayes_mmtr.inference.map.aecm.MIN_WORKING_SET", 32)
    working_set_fit = MMTR().fit(data.X, data.y, data.groups, data.Z)
    assert (
        working_set_fit.ranks_ == full_fit.ranks_
        and compute_relative_error(working_set_fit.coef_, full_fit.coef_) < 1e-5
    )


@pytest.mark.slow
def test_sharded_fit_matches_single_device_fit(study, map_fit, tmp_path):
    np.savez(tmp_path / "study.npz", X=study.X, y=study.y, groups=study.groups)
    code = """
import numpy as np
from bayes_mmtr import MMTR, BayesianMMTR
from bayes_mmtr.linalg import layout
from bayes_mmtr.model import Blocks, arrange
layout.MIN_LARGE_SIZE, study = 0, dict(np.load("study.npz"))
blocks = Blocks(study["y"][:, None], arrange(study["X"], study["groups"])).put_on_devices()
assert [len(shard.data) for shard in blocks.layout.buckets[0].designs["X",].addressable_shards] == [16, 16]
fits = MMTR(), BayesianMMTR("spike-slab", chains=2, warmup=100, draws=150)
np.save("out.npy", [fit.fit(**study).predict(study["X"], study["groups"]) for fit in fits])
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    estimate, posterior = np.load(tmp_path / "out.npy")
    np.testing.assert_allclose(estimate, map_fit.predict(study.X, study.groups), rtol=1e-8)
    assert np.std(posterior - estimate) < 0.3 * np.sqrt(map_fit.tau2_)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The rank of axis")
def test_a_grid_and_its_folds_run_on_a_dask_cluster(study):
    def compute_tuning_table(n_jobs):
        estimator = MMTR.paper([0.001, 0.5], [0.1, 50], criterion="cv", cv=3, n_jobs=n_jobs)
        return estimator.fit(study.X, study.y - 100, study.groups).tuning_

    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as client:
        with joblib.parallel_config(backend="dask"):
            distributed = compute_tuning_table(-1)
        assert client.run(lambda: "bayes_mmtr.inference.reference.grid" in sys.modules).popitem()[1]
    pd.testing.assert_frame_equal(distributed, compute_tuning_table(1))


def test_nearby_shapes_do_not_recompile(estimator, study):
    estimator().fit(study.X, study.y, study.groups)
    compiled = []

    def record_compilation(event, seconds, **details):
        compiled.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    other = simulate(29, 6, shape=(3, 4), ranks=2, random_state=5)
    estimator().fit(other.X[:-2], other.y[:-2], other.groups[:-2])
    assert compiled == []
    jax.jit(lambda x: x + 1)(1.0)
    assert len(compiled) == 1
    jax.monitoring.unregister_event_duration_listener(record_compilation)


@pytest.mark.skipif(sys.platform != "linux", reason="the limit on mappings is Linux's")
@pytest.mark.slow
def test_compiled_code_is_evicted_above_memory_mapping_limit():
    script = """
import time
from pathlib import Path
import jax
import numpy as np
from bayes_mmtr import MMTR, runtime, simulate

data = simulate(30, 6, shape=(3, 4), ranks=0)

def count_mappings_after_fit():
    MMTR(0, 0, max_rank=0).fit(data.X, data.y, data.groups)
    return Path("/proc/self/maps").read_text().count("\\n")

jax.numpy.ones(1) + 1  # starts the backend
initial_count = count_mappings_after_fit()
for size in range(100):
    jax.numpy.sin(np.zeros(size + 2, np.float32))
peak_count = count_mappings_after_fit()
assert peak_count > initial_count + 100
runtime.MAX_MEMORY_MAPPINGS = initial_count
time.sleep(1)  # the mappings are counted at most once a second
assert count_mappings_after_fit() < (initial_count + peak_count) / 2
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [NO_OPTIONAL_TERMS], ids=["no optional terms"])  # benchmarks/studies has defaults
def test_memory_mapped_rows_are_read_in_chunks(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("bayes_mmtr.linalg.compression.VALUES_PER_CHUNK", 1 << 18)
    data = simulate(10, 8000, shape=(12, 12), z_shape=(2,), ranks=1)
    np.save(tmp_path / "X.npy", data.X)
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    tracemalloc.start()
    fit = MMTR(**settings).fit(X, data.y, data.groups, data.Z)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2 and compute_relative_error(fit.coef_, data.truth.coef) < 1e-3
