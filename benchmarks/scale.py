"""Time and peak memory on large problems. Each case runs in a process of its own.

    python -m benchmarks.scale SHARED [CASE ...]

SHARED is a directory with `data/faces.npz`. Peak memory is sampled from the resident set.
"""

import argparse
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from bayes_mmtr import MMTR, BayesianMMTR, load, simulate
from bayes_mmtr.data.files import read
from bayes_mmtr.report import write_report
from bayes_mmtr.simulation import Simulation
from benchmarks.common import make_problem, time_aecm_iteration, time_posterior_draw, time_potential_gradient

MEGABYTE = 1e6


@contextmanager
def measure_resources(name: str) -> Iterator[list[str]]:
    """Print the block's time and memory, and whatever it appends to the list."""
    process, done, notes = psutil.Process(), threading.Event(), []
    sizes = [process.memory_info().rss]

    def sample_memory() -> None:
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=sample_memory, daemon=True).start()
    start = time.perf_counter()
    yield notes
    elapsed = time.perf_counter() - start
    done.set()
    memory = f"{max(sizes) / MEGABYTE:,.0f} MB | {(max(sizes) - sizes[0]) / MEGABYTE:,.0f} MB"
    print(f"| {name} | {elapsed:.2f} s | {memory} | {'; '.join(notes)} |", flush=True)


def describe_fit(fit: MMTR | BayesianMMTR) -> str:
    return f"ranks {fit.ranks_}, τ² {fit.tau2_:.3g}, {'converged' if fit.converged_ else 'not converged'}"


def describe_steps(data: Simulation) -> list[str]:
    problem = make_problem(data)
    is_data_row = np.concatenate(
        [(bucket.rows < len(problem.blocks.rows)).ravel() for bucket in problem.blocks.layout.buckets]
    )
    return [
        f"{1e3 * time_potential_gradient(problem):.1f} ms a gradient",
        f"{1e3 * time_aecm_iteration(problem):.0f} ms an AECM iteration",
        f"{1 - is_data_row.mean():.0%} padding",
    ]


def time_million_rows(shared: Path) -> None:
    small, data = simulate(200, 60), simulate(200, 5000)
    for rows in (small, data):
        with measure_resources(f"Steps, {len(rows.y):,} rows in 200 groups") as notes:
            notes += describe_steps(rows)
    with TemporaryDirectory() as directory:
        np.save(Path(directory) / "X.npy", data.X)
        X, y, groups = np.load(Path(directory) / "X.npy", mmap_mode="r"), data.y, data.groups
        del data, rows
        posterior = BayesianMMTR()
        for estimator, warm_up in ((MMTR(), MMTR()), (posterior, BayesianMMTR(warmup=20, draws=20, max_draws=20))):
            warm_up.fit(small.X, small.y, small.groups)
            with measure_resources(
                f"{type(estimator).__name__}, 1,000,000 × 5 × 5 in 200 groups (X is 200 MB)"
            ) as notes:
                notes.append(describe_fit(estimator.fit(X, y, groups)))
        with measure_resources("predict, 1,000,000 rows"):
            posterior.predict(X, groups)
        with measure_resources("predict_interval, 1,000,000 rows"):
            posterior.predict_interval(X, groups)


def _simulate_crossed(count: int) -> Simulation:
    return simulate(count, 25, clusters={"item": (count // 3, 1.0)})


def time_crossed_steps(shared: Path) -> None:
    for count in (300, 3000):
        with measure_resources(f"Steps, {count:,} groups of 25 crossed with {count // 3:,} items") as notes:
            problem = make_problem(_simulate_crossed(count))
            notes.append(f"{1e3 * time_aecm_iteration(problem):.0f} ms an AECM iteration")
            notes.append(f"{1e3 * time_posterior_draw(problem):.0f} ms a draw")


def _time_crossed_fit(estimator: MMTR | BayesianMMTR) -> None:
    data = _simulate_crossed(3000)
    with measure_resources(f"{type(estimator).__name__}, 3,000 groups of 25 crossed with 1,000 items") as notes:
        notes.append(describe_fit(estimator.fit(data.X, data.y, data.groups, clusters=data.clusters)))


def _time_groups(count: int, ragged: bool) -> None:
    sizes = np.full(count, 6)
    if ragged:  # a power law: most groups are short, and most rows are in long ones
        sizes = np.minimum(count / np.arange(1, count + 1) * 2000 / 300, 2000).astype(int) - 5
    data = simulate(m=np.maximum(sizes, 1))
    name = f"{count:,} groups of 1 to {sizes.max():,} rows" if ragged else f"{count:,} groups of 6"
    with measure_resources(f"Steps, {name}") as notes:
        notes += describe_steps(data)
    with measure_resources(f"MMTR, {name}") as notes:
        notes.append(describe_fit(MMTR().fit(data.X, data.y, data.groups)))


def time_faces(shared: Path) -> None:
    data = dict(np.load(shared / "data" / "faces.npz"))
    train, test = ([data[name][rows] for name in ("X", "y", "groups")] for rows in (~data["test"], data["test"]))
    for estimator in (MMTR(), BayesianMMTR(chains=2, warmup=40, draws=20, max_draws=20, max_rank=5)):
        with measure_resources(f"{type(estimator).__name__}, faces") as notes:
            error = np.mean((estimator.fit(*train).predict(test[0], test[2]) - test[1]) ** 2)
            notes.append(f"{describe_fit(estimator)}, held-out error {error:.2f}")


def time_images(shared: Path) -> None:
    data = simulate(200, 6, shape=(64, 64), ranks=1, density=0.005)
    with measure_resources("MMTR, 1,200 × 64 × 64 in 200 groups") as notes:
        fit = MMTR().fit(data.X, data.y, data.groups)
        error = np.linalg.norm(fit.coef_ - data.truth.coef) / np.linalg.norm(data.truth.coef)
        notes.append(f"{describe_fit(fit)}, error in B {error:.3f}")


def time_repeated_fits(shared: Path) -> None:
    for estimator in (MMTR(), BayesianMMTR(chains=2, warmup=50, draws=50)):
        for name, seeds in (("first fit", [0]), ("20 more of that shape", range(1, 21))):
            with measure_resources(f"{type(estimator).__name__}, {name}"):
                for data in (simulate(54, random_state=seed) for seed in seeds):
                    estimator.fit(data.X, data.y, data.groups)


def time_result_methods(shared: Path) -> None:
    for n in (54, 3000):
        data = simulate(n)
        fit = BayesianMMTR(chains=2, warmup=50, draws=250 if n > 100 else 2000).fit(data.X, data.y, data.groups)
        with TemporaryDirectory() as directory:
            path, columns = Path(directory) / "fit.nc", [f"a{i}_b{j}" for i in range(5) for j in range(5)]
            rows = np.column_stack([data.y, data.groups, data.X.reshape(-1, 25)])
            np.savetxt(
                path.with_suffix(".csv"), rows, "%g", ",", header=",".join(["y", "group", *columns]), comments=""
            )
            steps: dict[str, tuple] = {
                "predict": (fit.predict, data.X, data.groups),
                "predict_interval, known groups": (fit.predict_interval, data.X, data.groups),
                "predict_interval, new groups": (fit.predict_interval, data.X),
                "loo by group": (fit.loo, "group"),
                "loo by row": (fit.loo, "row"),
                "save": (fit.save, path),
                "load": (load, path),
                "read a wide CSV": (read, path.with_suffix(".csv")),
                "report": (write_report, fit, path.with_suffix(".html")),
            }
            for name, (function, *arguments) in steps.items():
                with measure_resources(f"{name}, {6 * n:,} rows"):
                    function(*arguments)


CASES: dict[str, Callable[[Path], None]] = {
    "million": time_million_rows,
    "groups-3000": lambda _: _time_groups(3000, False),
    "groups-30000": lambda _: _time_groups(30_000, False),
    "ragged-300": lambda _: _time_groups(300, True),
    "ragged-3000": lambda _: _time_groups(3000, True),
    "crossed-steps": time_crossed_steps,
    "crossed-map": lambda _: _time_crossed_fit(MMTR()),
    "crossed-posterior": lambda _: _time_crossed_fit(BayesianMMTR(chains=2, warmup=8, draws=8, max_draws=8)),
    "faces": time_faces,
    "images": time_images,
    "repeats": time_repeated_fits,
    "after": time_result_methods,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if len(options.cases) == 1:
        return CASES[options.cases[0]](options.shared)
    print("| Case | Time | Peak memory | Growth | Notes |\n|---|---|---|---|---|", flush=True)
    for case in options.cases or CASES:
        subprocess.run([sys.executable, "-m", "benchmarks.scale", options.shared, case], check=True)
    return None


if __name__ == "__main__":
    main()
