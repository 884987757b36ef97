import numpy as np
import pytest
from dense import compute_relative_error

from bayes_mmtr import simulate


@pytest.mark.parametrize(("case", "size", "rank"), [(1, 5, 2), (2, 10, 3)])
def test_paper_cases_have_expected_shapes_and_parameters(case, size, rank):
    data = simulate(18, 2, case=case)
    assert data.X.shape == (36, size, size) and data.Z is data.X and data.truth.ranks == (rank, rank)
    assert np.count_nonzero(data.truth.coef) == 0.6 * size**2
    assert set(data.truth.coef.ravel()) <= set(np.arange(-10, 10.5, 0.5))
    for L in data.truth.factors:
        assert np.linalg.svd(L, compute_uv=False).prod() == pytest.approx(1)


def test_data_match_true_parameters():
    data = simulate(20_000, 2, shape=(2, 2), z_shape=(3, 2), intercept=5, intercept_variance=2, n_covariates=1)
    truth = data.truth
    fixed_contribution = truth.intercept + data.covariates @ truth.covariate_coef + np.tensordot(data.X, truth.coef)
    random_contribution = (data.Z * truth.random_effects[data.groups]).sum(axis=(1, 2)) + truth.random_intercepts[
        data.groups
    ]
    assert np.mean((data.y - fixed_contribution - random_contribution) ** 2) == pytest.approx(truth.tau2, rel=0.03)
    column_major = truth.random_effects.reshape(20_000, -1, order="F")
    assert (
        compute_relative_error(np.cov(column_major.T), truth.effect_variance * np.kron(*truth.covariances[::-1])) < 0.04
    )


def test_the_equicorrelated_design_has_unit_variance_and_no_slopes():
    data = simulate(20_000, 2, design="equicorrelated")
    errors, alpha = (data.y - np.tensordot(data.X, data.truth.coef)).reshape(-1, 2), data.truth.intercept_variance
    np.testing.assert_allclose(np.cov(errors.T), [[1, alpha], [alpha, 1]], atol=0.04)
    assert data.truth.ranks == (0, 0) and 0.2 <= alpha <= 0.8


def test_unequal_group_sizes_and_correlated_entries():
    data = simulate(m=[1, 5000, 3], shape=(2, 3, 2), correlation=0.8)
    assert np.bincount(data.groups).tolist() == [1, 5000, 3]
    assert np.corrcoef(data.X[:, 0, 0, 0], data.X[:, 1, 1, 0])[0, 1] == pytest.approx(0.64, abs=0.04)
