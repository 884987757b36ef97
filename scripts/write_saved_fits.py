"""Write small fits in the current format to tests/saved, with what they predict. Run it once per format version."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from bayes_mmtr import MMTR, BayesianMMTR, simulate
from bayes_mmtr.results.storage import FORMAT_VERSION

data = simulate(12, 6, shape=(2, 2), ranks=1, intercept=10, intercept_variance=1)
X = xr.DataArray(data.X, dims=("row", "channel", "band"), coords={"channel": ["Fz", "Cz"], "band": [4, 8]})
covariates = pd.DataFrame({"age": np.linspace(20, 70, 72), "site": ["north", "south"] * 36})
rows = {"X": data.X[:2].tolist(), "groups": ["000", "new"], "covariates": covariates[:2].to_dict("list")}
estimators = {
    "map": MMTR(family="student", serial=True, group_noise=True),
    "posterior": BayesianMMTR("spike-slab", chains=2, draws=25, family="student", serial=True, group_noise=True),
}
rows["clusters"], clusters = {"item": [3, 99]}, {"item": np.arange(72) % 5}

for kind, fit in estimators.items():
    path = Path(__file__).parents[1] / "tests" / "saved" / f"v{FORMAT_VERSION}-{kind}.nc"
    if path.exists():
        raise SystemExit(f"{path.name} exists, and must stay as it was released.")
    fit.fit(X, data.y, [f"{group:03}" for group in data.groups], covariates=covariates, clusters=clusters).save(
        path, include_data=True
    )
    expected = {
        "rows": rows,
        "prediction": fit.predict(**rows).tolist(),
        "interval": fit.predict_interval(**rows).tolist(),
        "estimates": fit.coef_table()["estimate"].tolist(),
    }
    path.with_suffix(".json").write_text(json.dumps(expected) + "\n")
