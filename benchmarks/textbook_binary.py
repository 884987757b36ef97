"""A binary response as a NumPyro user would type it, with the effects sampled and NUTS at its defaults.

    python -m benchmarks.textbook_binary SHARED/baselines/textbook_nuts.py DATA.npz

It is the baseline for `benchmarks.speed`, so keep it untuned. It sets JAX's global options.
"""

import json
import sys
import time
from runpy import run_path
from types import SimpleNamespace

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

RANK = 5


def main(baseline: str, path: str) -> None:
    textbook, data = SimpleNamespace(**run_path(baseline)), dict(np.load(path))
    numpyro.set_host_device_count(textbook.CHAINS)
    numpyro.enable_x64()
    X, groups = data["X"], data["groups"]

    def model() -> None:
        B = numpyro.sample("B", dist.Laplace(0.0, numpyro.sample("b_scale", dist.HalfCauchy(5.0))).expand(X.shape[1:]))
        L1, L2 = (textbook.group_laplace(f"L{k}", X.shape[k], RANK) for k in (1, 2))
        C = numpyro.sample("C", dist.Normal().expand([groups.max() + 1, RANK, RANK]))
        A = numpyro.sample("scale", dist.HalfCauchy(2.5)) * L1 @ C @ L2.T
        numpyro.sample("y", dist.Bernoulli(logits=(X * (B + A[groups])).sum((1, 2))), obs=data["y"])

    start, lengths = time.perf_counter(), {"num_warmup": textbook.WARMUP, "num_samples": textbook.DRAWS}
    mcmc = MCMC(NUTS(model), **lengths, num_chains=textbook.CHAINS, progress_bar=False)
    mcmc.run(jax.random.key(0))
    draws = jax.tree.map(np.asarray, mcmc.get_samples(group_by_chain=True))
    seconds = time.perf_counter() - start
    ess, rhat = textbook.mixing(draws["B"], draws["B"][..., 0, 0], *(draws[L] @ draws[L].mT for L in ("L1", "L2")))
    print(json.dumps({"seconds": seconds, "min_ess": ess, "ess_per_second": ess / seconds, "max_rhat": rhat}))


if __name__ == "__main__":
    main(*sys.argv[1:])
