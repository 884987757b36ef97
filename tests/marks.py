import pytest

# For a test of input handling that both estimators share, where a posterior would only add its compilation.
map_only = pytest.mark.parametrize("estimator", ["map"], indirect=True)

# Settings that disable automatic selection. On the flights, it selects terms that take minutes to fit and compile.
NO_OPTIONAL_TERMS = {
    "family": "normal",
    "shared_matrix": False,
    "serial": False,
    "group_noise": False,
    "diffuse_slopes": False,
    "random_slopes": False,
    "white_noise": False,
    "time_effect": False,
    "row_effect": False,
}
