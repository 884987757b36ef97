"""The covariance step's trajectories: effective draws per CPU second under the default, and under plain NUTS."""

import argparse
import time
import warnings
from unittest.mock import patch

from bayes_mmtr import BayesianMMTR, simulate
from bayes_mmtr.inference.mcmc import adaptation


def measure_efficiency(data, seed: int) -> dict[str, float]:
    start = time.process_time()
    fit = BayesianMMTR(chains=2, draws=1000, max_rank=4, random_state=seed, n_jobs=1).fit(data.X, data.y, data.groups)
    seconds, ess = time.process_time() - start, fit.diagnostics_["min_ess"]
    return {"steps": float(fit.idata_["sample_stats"]["n_steps"].mean()), "ess": ess, "ess_per_second": ess / seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    warnings.simplefilter("ignore")
    data = simulate(54, 3, random_state=5)
    measure_efficiency(data, 0)  # compiles
    for seed in range(1, 1 + parser.parse_args().seeds):
        print("default", measure_efficiency(data, seed), flush=True)
        with patch.object(adaptation, "lengthen_trajectories", lambda chains: None):
            print("NUTS", measure_efficiency(data, seed), flush=True)


if __name__ == "__main__":
    main()
