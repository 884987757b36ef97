"""Test that oversized input is rejected before decompression, using the effective memory limit of the process."""

import json
import subprocess
import sys
from zipfile import ZipFile

import h5netcdf
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from bayes_mmtr import BayesianMMTR
from bayes_mmtr.data import memory

# Runs each command, and then a fit in Python, with 1 GB of free address space.
MEMORY_LIMITED_SCRIPT = """
import contextlib, io, json, resource, sys, time
import numpy as np, psutil
from bayes_mmtr import MMTR
from bayes_mmtr.cli import commands, main

def fit_in_python():
    try:
        MMTR().fit(np.broadcast_to(np.nan, (40_000, 30, 30)), np.arange(40_000.0), np.arange(40_000) // 4)
    except MemoryError as error:
        print(error, file=sys.stderr)
        return 1

limit = psutil.Process().memory_info().vms + 10**9
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for name in sys.argv[1:]:
    start = time.process_time()
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        code = fit_in_python() if name == "python" else main(["fit", *name.split()])
    peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
    print(json.dumps([code, stderr.getvalue(), time.process_time() - start, peak]))
"""
EXPECTED_ERRORS = {
    "entries.nc": "X has 25,000,000 entries per row, and the limit is 10,000",
    "rows.nc": "Reading 'X', of shape (1000000000, 3, 4)",
    "entries.npz": "X has 25,000,000 entries per row",
    "rows.npz": "Reading 'X', of shape (1000000000, 3, 4)",
    "zeros.parquet": "with 10,000,000 rows and 4 columns",
    "levels.csv --covariates note": "column 'note' has 60,000 levels",
    "levels.csv --covariates site": "Reduce the levels of covariates column 'site'",
    "python": "ulimit -v leaves",
}


def write_oversized_files(directory):
    for name, shape in {"entries": (20, 5000, 5000), "rows": (10**9, 3, 4)}.items():
        shapes = {"X": shape, "y": shape[:1], "groups": shape[:1]}
        with h5netcdf.File(directory / f"{name}.nc", "w") as file:
            file.dimensions = dict(zip("nab", shape, strict=True))
            for array, size in (shapes | {"n": shape[:1]}).items():
                file.create_variable(array, tuple("nab"[: len(size)]), "f8", compression="gzip")
        with ZipFile(directory / f"{name}.npz", "w") as archive:  # headers only: reading the data would fail
            for array, size in shapes.items():
                with archive.open(f"{array}.npy", "w") as member:
                    np.lib.format.write_array_header_1_0(
                        member, {"descr": "<f8", "fortran_order": False, "shape": size}
                    )
    zeros = pa.table(dict.fromkeys(["y", "group", "a_1", "a_2"], np.zeros(10**6, np.int32)))
    parquet.write_table(pa.concat_tables([zeros] * 10), directory / "zeros.parquet")
    lines = (f"{k},{k % 50},{k % 7},{k % 11},n{k},s{k % 5000}\n" for k in range(60_000))
    (directory / "levels.csv").write_text("y,group,a_1,a_2,note,site\n" + "".join(lines))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_oversized_input_is_rejected_within_5_seconds_and_1_gigabyte(tmp_path):
    write_oversized_files(tmp_path)
    process = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *EXPECTED_ERRORS], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    for (name, message), line in zip(EXPECTED_ERRORS.items(), process.stdout.splitlines(), strict=True):
        exit_code, stderr, seconds, peak_bytes = json.loads(line)
        assert exit_code == 1 and message in stderr, (name, stderr)
        assert seconds < 5 and peak_bytes < 1e9, name


def fit_three_gigabyte_input(estimator):
    X = np.broadcast_to(np.nan, (40_000, 30, 30))  # NaN: reading it would raise another error
    estimator().fit(X, np.arange(40_000.0), np.arange(40_000) // 4)


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/step", {"job/memory.max": "500000000", "job/step/memory.max": "max"}),
        ("0::/", {"memory.max": "500000000"}),
        ("5:cpu:/\n4:memory:/named/by/the/host", {"memory/memory.limit_in_bytes": "500000000"}),
    ],
    ids=["a parent's limit", "a container", "version 1"],
)
def test_cgroup_limit_is_enforced(estimator, tmp_path, monkeypatch, membership, limits):
    for name, text in (limits | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    with pytest.raises(MemoryError, match=r"the container or job is limited to 0\.5 GB"):
        fit_three_gigabyte_input(estimator)


@pytest.mark.parametrize("allocation", [{"MEM_PER_NODE": 1000}, {"MEM_PER_CPU": 250, "CPUS_ON_NODE": 4}])
def test_slurm_allocation_is_enforced(estimator, monkeypatch, allocation):
    for name, value in allocation.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with pytest.raises(MemoryError, match=r"the Slurm job is limited to 1\.0 GB"):
        fit_three_gigabyte_input(estimator)


@pytest.mark.parametrize(("entries", "advice"), [(10_001, "the entries of X"), (9_000, "the entries of Z")])
def test_memory_error_for_long_vector_advises_fewer_entries(entries, advice):
    with pytest.raises(MemoryError, match=f"Reduce {advice}"):
        BayesianMMTR().fit(np.zeros((8, entries)), np.arange(8.0), np.arange(8) // 2)
