"""Our time beside the baselines', in one run on the same cores.

    python -m benchmarks.speed SHARED [map] [case-1] [case-2] [binary] [gradient]

SHARED is a directory with `baselines/plain_aecm.py`, `baselines/textbook_nuts.py` and `reference/`.
Run it on an otherwise idle machine. All the studies take about an hour on two cores.
"""

import argparse
import json
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np
from numpyro.infer.util import initialize_model

from bayes_mmtr import MMTR, BayesianMMTR, simulate
from bayes_mmtr.inference.reference.grid import LAMBDA_B_GRID, LAMBDA_L_GRID
from bayes_mmtr.runtime import float64
from benchmarks.common import make_problem, measure_seconds, run_cold, time_potential_gradient

PAPER_FITS = {"square": (0.01, 0.1), "ten-by-ten": (0.02, 0.1)}  # the reference fits that run until they stop
SEEDS = range(5)
DISABLE_YNNPACK = "--xla_cpu_experimental_ynn_fusion_type="  # or the textbook model runs out of memory on Case 2


def print_comparison(work: str, baseline: float, ours: float, unit: str = "s", rate: bool = False) -> None:
    ratio = ours / baseline if rate else baseline / ours
    print(f"| {work} | {baseline:.3g} {unit} | {ours:.3g} {unit} | {ratio:.1f}× |", flush=True)


def time_map(shared: Path) -> None:
    plain = import_module("plain_aecm")
    loaded = {name: np.load(shared / "reference" / f"{name}.npz") for name in PAPER_FITS}
    rows = {name: (data["X"].astype(float), data["y"], data["groups"]) for name, data in loaded.items()}
    starts = {name: [data["L1_init"], data["L2_init"]] for name, data in loaded.items()}

    def fit_baseline(name: str, *penalties: float) -> None:
        plain.fit(*rows[name], rows[name][0], starts[name], *penalties)

    for name, penalties in PAPER_FITS.items():
        ours = partial(MMTR.paper(*penalties, starts[name]).fit, *rows[name])
        print_comparison(
            f"One paper fit, warm, on `{name}`",
            measure_seconds(partial(fit_baseline, name, *penalties), 3),
            measure_seconds(ours, 5),
        )
    grid = measure_seconds(
        lambda: [fit_baseline("square", *pair) for pair in product(LAMBDA_B_GRID, LAMBDA_L_GRID)], 1, warm=False
    )
    print_comparison(
        "The paper's grid, warm",
        grid,
        measure_seconds(partial(MMTR.paper(init=starts["square"]).fit, *rows["square"]), 1),
    )
    print_comparison("Tuned `MMTR()`, warm", grid, measure_seconds(partial(MMTR().fit, *rows["square"]), 5))
    with TemporaryDirectory() as directory:
        command = ("-m", "bayes_mmtr", "fit", shared / "reference" / "square.npz", "-o", Path(directory) / "fit.nc")
        print_comparison(
            "The same from the command line, first run",
            grid,
            measure_seconds(partial(run_cold, *command), 3, warm=False),
        )
        command = ("-m", "benchmarks.speed", shared, "--first")
        runs = [run_cold(*command, fit, cache=cache) for fit, cache in [("paper", None), *[("tuned", directory)] * 4]]
        first, _, *later = map(float, runs)
    print_comparison(
        "The very first paper fit, with nothing compiled",
        measure_seconds(partial(fit_baseline, "square", 0.01, 0.1), 3),
        first,
    )
    print_comparison("Tuned `MMTR()`, first in a later process", grid, float(np.median(later)))


def fit_once(shared: Path, name: str) -> None:
    data = dict(np.load(shared / "reference" / "square.npz"))
    fit = MMTR.paper(*PAPER_FITS["square"], [data["L1_init"], data["L2_init"]]) if name == "paper" else MMTR()
    print(measure_seconds(partial(fit.fit, data["X"], data["y"], data["groups"]), 1, warm=False))


def sample_once(path: Path) -> None:
    """Our side of one sampling run, measured as the baseline measures its own."""
    data, start = dict(np.load(path)), time.perf_counter()
    fit = BayesianMMTR(progress=False).fit(**data)
    elapsed, posterior = time.perf_counter() - start, fit.idata_["posterior"]
    B, *sigmas = (posterior[name].values for name in ("B", "Sigma1", "Sigma2"))
    tau = B[..., 0, 0] if fit.family_ == "binomial" else posterior["tau"].values
    ess, rhat = import_module("textbook_nuts").mixing(B, tau, *sigmas)
    details = {"draws": posterior.sizes["draw"], "diagnostics": fit.diagnostics_}
    print(json.dumps({"seconds": elapsed, "min_ess": ess, "ess_per_second": ess / elapsed, "max_rhat": rhat} | details))


def time_sampling(shared: Path, case: int, n: int, **binary: Any) -> None:
    work, rates = f"Case {case} (n = {n}, m = 6)" + ", binary" * bool(binary), []
    for seed in SEEDS:
        data = simulate(n, 6, case=case, random_state=seed, **binary)
        with TemporaryDirectory() as directory:
            np.savez(path := Path(directory) / "data.npz", X=data.X, y=data.y, groups=data.groups)
            textbook = shared / "baselines" / "textbook_nuts.py"
            command = ("-m", "benchmarks.textbook_binary", textbook, path) if binary else (textbook, path, "marginal")
            theirs = run_cold(*command, XLA_FLAGS=DISABLE_YNNPACK)
            ours = run_cold("-m", "benchmarks.speed", shared, "--sample", path)
        print(f"{work}, seed {seed}\n  baseline {theirs}  ours {ours}", end="", file=sys.stderr)
        rates.append([json.loads(output)["ess_per_second"] for output in (theirs, ours)])
    print_comparison(f"Smallest ESS per second, cold, on {work}", *np.median(rates, axis=0), unit="/s", rate=True)


@float64
def time_gradient(shared: Path) -> None:
    data = simulate(30, 200)
    model = partial(import_module("textbook_nuts").model, data.X, data.X, data.groups, 30, 5, "marginal", data.y)
    start, potential, *_ = initialize_model(jax.random.key(0), model)
    gradient = jax.jit(jax.value_and_grad(potential))
    theirs = measure_seconds(lambda: jax.block_until_ready(gradient(start.z)), 10)
    print_comparison(
        "One gradient, 30 groups of 200 rows", 1e3 * theirs, 1e3 * time_potential_gradient(make_problem(data)), "ms"
    )


def main() -> None:
    studies: dict[str, Callable[[Path], None]] = {
        "map": time_map,
        "case-1": partial(time_sampling, case=1, n=54),
        "case-2": partial(time_sampling, case=2, n=96),
        "binary": partial(time_sampling, case=1, n=54, family="binomial", coef_size=0.1),
        "gradient": time_gradient,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("studies", nargs="*")
    parser.add_argument("--sample", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--first", help=argparse.SUPPRESS)
    options = parser.parse_args()
    sys.path.insert(0, str(options.shared / "baselines"))
    warnings.simplefilter("ignore")
    if options.sample:
        return sample_once(options.sample)
    if options.first:
        return fit_once(options.shared, options.first)
    print("| Work | Baseline | Ours | Ratio |\n|---|---|---|---|")
    for study in options.studies or studies:
        studies[study](options.shared.resolve())
    return None


if __name__ == "__main__":
    main()
