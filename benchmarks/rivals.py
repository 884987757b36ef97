"""Our time beside lme4's and glmmTMB's, on models that we share: crossed random intercepts, with no penalties.

    python -m benchmarks.rivals [normal] [binary] [--scale 1] [--seed 0]

It needs `Rscript` on the path, with both packages, and without it times only our side. Every fit is warm.
"""

import argparse
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from bayes_mmtr import MMTR
from benchmarks.common import measure_seconds

SHAPE, REPEATS = (5, 5), 3
R_SCRIPT = """
rows <- read.csv(commandArgs(TRUE)[1])
model <- reformulate(c(grep("^x", names(rows), value = TRUE), "(1 | group)", "(1 | item)"), "y")
times <- replicate({repeats} + 1, system.time(fit <<- {call})[["elapsed"]])
cat(median(times[-1]), logLik(fit))
"""


class Design(NamedTuple):
    rows: int
    groups: int
    items: int
    rival: str
    call: str


DESIGNS = {
    "normal": Design(75_000, 3000, 1000, "lme4", "lme4::lmer(model, rows, REML = FALSE)"),
    "binary": Design(10_000, 100, 100, "glmmTMB", "glmmTMB::glmmTMB(model, rows, family = binomial)"),
}


def simulate_study(name: str, scale: float, seed: int) -> dict[str, Any]:
    """Return the arguments of `fit`. Each group has a random subset of the items."""
    rng, (rows, n, items) = np.random.default_rng(seed), (round(scale * size) for size in DESIGNS[name][:3])
    groups, item = (
        np.arange(rows) % n,
        np.concatenate(np.array([rng.permutation(items)[: -(-rows // n)] for _ in range(n)]).T)[:rows],
    )
    X = rng.standard_normal((rows, *SHAPE))
    eta = np.tensordot(X, rng.normal(0, 0.2, SHAPE)) + rng.normal(0, 1, n)[groups] + rng.normal(0, 0.7, items)[item]
    y = rng.binomial(1, expit(eta)) if name == "binary" else eta + rng.standard_normal(rows)
    return {"X": X, "y": y, "groups": groups, "clusters": {"item": item}}


def build_estimator(name: str) -> MMTR:
    return MMTR(0, 0, max_rank=0, family="binomial" if name == "binary" else "normal", progress=False)


def time_in_r(data: dict[str, Any], call: str) -> list[float]:
    """Return the median time, and the log likelihood."""
    if not shutil.which("Rscript"):
        return [np.nan, np.nan]
    table = pd.DataFrame(data["X"].reshape(len(data["y"]), -1)).add_prefix("x")
    with TemporaryDirectory() as directory:
        table.assign(y=data["y"], group=data["groups"], **data["clusters"]).to_csv(path := Path(directory) / "rows.csv")
        command = ["Rscript", "-e", R_SCRIPT.format(repeats=REPEATS, call=call), str(path)]
        return list(map(float, subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("designs", nargs="*", metavar="DESIGN", help=f"any of {', '.join(DESIGNS)}; by default both")
    parser.add_argument("--scale", type=float, default=1.0, help="times the rows, the groups and the items")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Design | Rival | Theirs | Ours | Ratio | Our log likelihood less theirs |\n|---|---|---|---|---|---|")
    for name in options.designs or DESIGNS:
        data, fit = simulate_study(name, options.scale, options.seed), build_estimator(name)
        ours = measure_seconds(lambda: fit.fit(**data), REPEATS)  # noqa: B023
        theirs, likelihood = time_in_r(data, DESIGNS[name].call)
        cells = f"{theirs:.2f} s | {ours:.2f} s | {theirs / ours:.1f}× | {fit.log_likelihood_ - likelihood:.3f}"
        print(f"| {name} | {DESIGNS[name].rival} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
