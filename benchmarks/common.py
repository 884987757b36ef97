"""What the studies share: timing, and resumable replications run through joblib."""

import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from tqdm import tqdm

from bayes_mmtr import MMTR, BayesianMMTR
from bayes_mmtr.inference.map.aecm import fit_aecm
from bayes_mmtr.inference.map.estimate import INTERCEPT, SLOPES, Estimate, Penalties
from bayes_mmtr.inference.map.working_model import WorkingLinearModel
from bayes_mmtr.inference.mcmc.initialization import build_target, fill_default_scales, initialize_chain
from bayes_mmtr.inference.mcmc.runner import start_chains
from bayes_mmtr.inference.mcmc.target import Position, Target
from bayes_mmtr.linalg.deviance import prepare_for_gradients
from bayes_mmtr.preprocessing.problem import Problem
from bayes_mmtr.runtime import float64
from bayes_mmtr.runtime.compiling import compile_function
from bayes_mmtr.simulation import Simulation

RUNS = Path(__file__).parent / "runs"
NO_PARTS = {"family": "normal", "shared_matrix": False, "serial": False, "group_noise": False, "diffuse_slopes": False}
NO_PARTS |= dict.fromkeys(("random_slopes", "white_noise", "time_effect", "row_effect"), False)


def make_estimator(name: str, seed: int, auto_select: bool = True, **sampling: Any) -> MMTR | BayesianMMTR:
    """Return an estimator for one core: "paper", "map", or a posterior named by its prior."""
    shared: dict[str, Any] = {"random_state": seed, "n_jobs": 1, "progress": False} | ({} if auto_select else NO_PARTS)
    if name == "paper":
        return MMTR.paper(max_rank=5, **shared)
    return MMTR(**shared) if name == "map" else BayesianMMTR(name, **shared, **sampling)


def measure_seconds(work: Callable[[], object], repeats: int, warm: bool = True) -> float:
    """Return the median time of `work`, after one untimed call if `warm`."""
    times = []
    for _ in range(repeats + warm):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times[warm:]))


def run_cold(*arguments: Any, cache: str | None = None, **variables: str) -> str:
    """Return the output of a new Python process, whose compilation cache is the directory `cache`, or else empty."""
    environment = {name: value for name, value in os.environ.items() if "JAX" not in name} | variables
    with TemporaryDirectory() as empty_directory:
        environment["JAX_COMPILATION_CACHE_DIR"] = cache or empty_directory
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout


@float64
def make_problem(data: Simulation) -> Problem:
    """Return the preprocessed `data`, as the default estimators have it after their one pass over the rows."""
    arguments = {"X": data.X, "y": data.y, "groups": data.groups, "clusters": data.clusters}
    return MMTR()._read_training(arguments).build_problem()


def _build_full_rank_estimate(problem: Problem) -> Estimate:
    """Return B = 0 and θ = 1, with slopes at the maximum ranks."""
    size = problem.context.entry_scale ** (-1 / len(problem.z_shape))
    slopes = tuple(size * np.eye(Q, S) for Q, S in zip(problem.z_shape, problem.max_ranks, strict=True))
    return Estimate.from_problem(problem).with_parameters({SLOPES: slopes, INTERCEPT: 1.0})


@float64
def time_aecm_iteration(problem: Problem) -> float:
    """Return the seconds of one AECM iteration at the maximum ranks."""
    start = _build_full_rank_estimate(problem)
    working, penalties = WorkingLinearModel.from_estimate(problem, start), Penalties(0.0, 0.0, problem.entry_mask)
    return measure_seconds(lambda: fit_aecm(working, penalties, start.beta, start.parameters, 5, 0.0), 3) / 5


@float64
def build_sampler_start(problem: Problem) -> tuple[Target, Position]:
    """Return the default posterior, and a position at the maximum ranks."""
    start = Estimate.from_problem(problem)
    target, latent = build_target(
        problem, start, fill_default_scales(problem, start, BayesianMMTR()._get_prior_settings())
    )
    return target, initialize_chain(target, start, latent, 0.0, np.random.default_rng(0)).position


@float64
def time_potential_gradient(problem: Problem) -> float:
    """Return the seconds of one float64 gradient of the covariance kernel's potential energy."""
    target, position = build_sampler_start(problem)
    blocks = target.row_blocks
    arguments = jax.device_put((target, prepare_for_gradients(blocks, False), blocks.rows[:, -1], position))
    gradient = compile_function(jax.value_and_grad(Target.compute_potential_energy, argnums=3))
    return measure_seconds(lambda: jax.block_until_ready(gradient(*arguments)), 30)


@float64
def time_posterior_draw(problem: Problem) -> float:
    """Return the seconds of one whole draw, with rank jumps and a trajectory of 15 small steps."""
    start = _build_full_rank_estimate(problem)
    whitened = WorkingLinearModel.from_estimate(problem, start).whiten(start.parameters)
    rough = whitened.solve_coefficients(Penalties(0.0, 0.0, problem.entry_mask), start.beta)
    settings = fill_default_scales(problem, rough, BayesianMMTR()._get_prior_settings())
    chains = start_chains(problem, rough, settings, 0.8, [np.random.default_rng(0)], 1, tqdm(disable=True, total=0))
    chains.hamiltonian = chains.hamiltonian.replace(mass_root=1e-5 * np.eye(len(chains.hamiltonian.mass_root)))
    chains.has_jumps = True
    return measure_seconds(lambda: chains.run(chains.batch_size), 3) / chains.batch_size


def _run_without_warnings(function: Callable[..., dict[str, Any]], task: dict[str, Any]) -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the records say whether a fit converged
        return {"task": task, "result": function(**task)}


def replicate(
    name: str, function: Callable[..., dict[str, Any]], tasks: Iterable[dict[str, Any]], jobs: int
) -> pd.DataFrame:
    """Return one row per task, with its arguments and `function(**task)`. Delete runs/NAME.jsonl to start afresh."""
    RUNS.mkdir(exist_ok=True)
    path, requested = RUNS / f"{name}.jsonl", list(tasks)
    records = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    missing = [task for task in requested if task not in [record["task"] for record in records]]
    work = Parallel(jobs, return_as="generator_unordered")(
        delayed(_run_without_warnings)(function, task) for task in missing
    )
    for record in tqdm(work, desc=name, total=len(missing), disable=None):
        line = json.dumps(record, default=lambda value: value.tolist())
        records.append(json.loads(line))
        with path.open("a") as file:
            file.write(line + os.linesep)
    return pd.DataFrame(record["task"] | record["result"] for record in records if record["task"] in requested)
