"""Tests of the marginal likelihood and the public NumPyro distributions against a dense Gaussian."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from dense import compute_dense_covariance, compute_relative_error
from jax.scipy.stats import multivariate_normal
from scipy import integrate, stats

from bayes_mmtr.linalg.backend import MAX_SWEEP_SIZE, invert_positive_definite
from bayes_mmtr.linalg.compression import compress_blocks, compress_stream
from bayes_mmtr.linalg.deviance import compute_log_likelihood
from bayes_mmtr.linalg.factors import INTERCEPT_COLUMNS, MATRIX_COLUMNS
from bayes_mmtr.linalg.layout import choose_bucket_widths
from bayes_mmtr.linalg.solver import MarginalSolver
from bayes_mmtr.model import Blocks, CovariancePrior, Effects, GroupLaplace, MarginalNormal, arrange


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


def simulate_ragged_groups(shape, ranks, sizes, seed=0):
    """Return Z, shuffled groups of these `sizes`, covariance factors, and two standard normal vectors."""
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    factors = [rng.standard_normal(size) / 2 for size in zip(shape, ranks, strict=True)]
    return rng.standard_normal((len(groups), *shape)), groups, factors, rng.standard_normal((2, len(groups)))


@pytest.mark.parametrize(
    ("shape", "ranks"),
    [
        pytest.param((4, 3), (2, 3), id="matrix"),
        pytest.param((16, 12), (2, 3), id="many entries", marks=pytest.mark.slow),
        pytest.param((4,), (2,), id="vector", marks=pytest.mark.slow),
        pytest.param((3, 2, 4), (2, 1, 3), id="3-way", marks=pytest.mark.slow),
        pytest.param((5, 4), (4, 4), id="high rank", marks=pytest.mark.slow),
    ],
)
def test_likelihood_and_gradient_match_a_dense_normal(shape, ranks):
    Z, groups, factors, (y, mean) = simulate_ragged_groups(shape, ranks, [1, 1, 2, 3, 3, 5, 8, 8, 14, 70, *[2] * 20])
    layout = arrange(Z, groups)
    assert len(layout.buckets) > 1

    def compute_actual(mean, tau, factors, theta, z_scale):
        buckets = tuple(
            bucket._replace(designs=bucket.designs | {MATRIX_COLUMNS: z_scale * bucket.designs[MATRIX_COLUMNS]})
            for bucket in layout.buckets
        )
        return MarginalNormal(mean, tau, factors, layout._replace(buckets=buckets), theta).log_prob(y)

    def compute_expected(mean, tau, factors, theta, z_scale):
        return multivariate_normal.logpdf(y, mean, compute_dense_covariance(z_scale * Z, groups, tau, factors, theta))

    point = (mean, 0.7, factors, 0.9, 1.2)
    actual, expected = (jax.jit(jax.value_and_grad(f, range(5)))(*point) for f in (compute_actual, compute_expected))
    for value, reference in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert compute_relative_error(value, reference) < 1e-10


def compute_block_log_likelihood(blocks, coefficient, tau, covariance):
    return jax.jit(compute_log_likelihood)(
        blocks.layout, blocks.compute_residuals(np.array([coefficient])), tau, covariance
    )


@pytest.mark.parametrize("seed", range(3))
def test_qr_compression_preserves_likelihood(seed, monkeypatch):
    monkeypatch.setattr("bayes_mmtr.linalg.compression.VALUES_PER_CHUNK", 200)
    Z, groups, factors, (y, x) = simulate_ragged_groups((2, 3), (2, 2), [1, 4, 7, 8, 9, 40, 41, 42, 90], seed)
    Z[groups == 6, 0] = 1.0  # in this group, Z is collinear with the random intercept
    index = np.argsort(groups)
    augmented = np.column_stack([Z.reshape(len(Z), -1), np.ones(len(Z)), x, y])[index]
    blocks = compress_stream(augmented.__getitem__, groups[index], {MATRIX_COLUMNS: 6, INTERCEPT_COLUMNS: 1}, 0, None)
    actual = compute_block_log_likelihood(blocks, 0.3, 1.2, Effects(tuple(factors), 0.5).to_covariance((2, 3)))
    assert len(blocks.rows) < len(y) / 2
    assert actual == pytest.approx(
        stats.multivariate_normal.logpdf(y, 0.3 * x, compute_dense_covariance(Z, groups, 1.2, factors, 0.5))
    )


def test_without_slopes_each_group_is_compressed_to_one_row(monkeypatch):
    monkeypatch.setattr("bayes_mmtr.linalg.compression.VALUES_PER_CHUNK", 100)
    Z, groups, _, (y, x) = simulate_ragged_groups((2, 3), (2, 2), [1, 2, 8, 8, 9, 40, 41, 90])
    index = np.argsort(groups)
    augmented = np.column_stack([np.ones(len(Z)), x, y])[index]
    blocks = compress_stream(augmented.__getitem__, groups[index], {INTERCEPT_COLUMNS: 1}, 0, None)
    actual = compute_block_log_likelihood(blocks, 0.3, 1.2, Effects((), 0.5).to_covariance((2, 3)))
    dense = 1.2**2 * (np.eye(len(y)) + 0.5**2 * np.equal.outer(groups, groups))
    assert [bucket.rows.shape for bucket in blocks.layout.buckets] == [(8, 1)]
    assert actual == pytest.approx(stats.multivariate_normal.logpdf(y, 0.3 * x, dense))


@pytest.mark.parametrize("diffuse", [None, 0.4])
@pytest.mark.slow
def test_compressed_blocks_solve_like_a_dense_normal(diffuse):
    Z, groups, factors, (y, x) = simulate_ragged_groups((2, 2), (1, 2), [2] * 60 + [12] * 20 + [150, 4])
    blocks, flat_z = Blocks(np.column_stack([x, y]), arrange(Z, groups)), Z.reshape(len(Z), -1)
    covariance = Effects(tuple(factors), 0.5, diffuse).to_covariance((2, 2))
    compression = jax.jit(compress_blocks, static_argnums=1)(blocks, diffuse and MATRIX_COLUMNS)
    isotropic_covariance = (diffuse or 0) ** 2 * flat_z @ flat_z.T * np.equal.outer(groups, groups)
    dense = compute_dense_covariance(Z, groups, 1.0, factors, 0.5) + isotropic_covariance
    merged = jax.jit(Blocks.merge_buckets)(compression.blocks)
    assert len(merged.layout.buckets) < len(blocks.layout.buckets)
    actual = jax.jit(lambda: MarginalSolver(blocks.layout, covariance, None, compression).solve(y))()
    assert compute_relative_error(actual, np.linalg.solve(dense, y)) < 1e-10
    actual = compute_block_log_likelihood(merged, 0.3, 1.0, covariance)
    assert actual == pytest.approx(stats.multivariate_normal.logpdf(y, 0.3 * x, dense))


def draw_samples(distribution, count):
    return np.asarray(jax.jit(lambda key: distribution.sample(key, (count,)))(jax.random.key(0)))


@pytest.mark.slow
def test_samples_have_the_dense_covariance():
    Z, groups, factors, (mean, _) = simulate_ragged_groups((3, 2), (2, 1), [1, 2, 5])
    distribution = MarginalNormal(mean, 0.8, factors, arrange(Z, groups), 0.6)
    samples, expected = (
        draw_samples(distribution, 40_000),
        compute_dense_covariance(Z, groups, 0.8, factors, 0.6),
    )
    assert compute_relative_error(np.cov(samples.T), expected) < 0.03
    np.testing.assert_allclose(
        jax.jit(distribution.log_prob)(samples[:3]), stats.multivariate_normal.logpdf(samples[:3], mean, expected)
    )


def test_no_factors_means_only_a_random_intercept():
    Z, groups, _, (y, mean) = simulate_ragged_groups((3,), (1,), [1, 2, 5])
    expected = stats.multivariate_normal.logpdf(y, mean, compute_dense_covariance(Z, groups, 0.8, [], 0.6))
    assert MarginalNormal(mean, 0.8, [], arrange(Z, groups), 0.6).log_prob(y) == pytest.approx(expected)


def test_marginal_normal_works_in_a_custom_numpyro_model():
    Z, groups, factors, (y, _) = simulate_ragged_groups((3, 2), (2, 1), [3, 2, 5])

    def run_model():
        level = numpyro.sample("level", dist.Normal())
        numpyro.sample("y", MarginalNormal(jnp.full(len(y), level), 1.0, factors, arrange(Z, groups)), obs=y)

    expected = stats.multivariate_normal.logpdf(
        y, np.full(len(y), 0.2), compute_dense_covariance(Z, groups, 1.0, factors)
    )
    actual = numpyro.infer.util.log_density(run_model, (), {}, {"level": 0.2})[0]
    assert actual == pytest.approx(expected + stats.norm.logpdf(0.2))


def test_one_long_group_does_not_pad_the_short_ones():
    assert choose_bucket_widths(np.array([500, *[3] * 200])) == [3, 512]


@pytest.mark.slow
def test_group_laplace_is_a_density_and_samples_from_it():
    distribution = GroupLaplace(1.5, 3, 1)
    radii = np.linspace(0, 30, 3001)
    shells = (
        4 * np.pi * radii**2 * np.exp(distribution.log_prob(radii[:, None, None] * np.array([[0.6], [0.0], [0.8]])))
    )
    assert integrate.simpson(shells, x=radii) == pytest.approx(1, abs=1e-6)
    norms = np.linalg.norm(draw_samples(distribution, 5000), axis=1).ravel()
    assert stats.kstest(norms, stats.gamma(3, scale=1 / 1.5).cdf).pvalue > 1e-3


@pytest.mark.slow
def test_prior_draws_have_exact_ranks_with_the_stated_probabilities():
    prior = CovariancePrior(1.0, 2.0, 1.0, 0.2, (np.array([0.5, 0.0, 0.5]), np.array([0.25, 0.75])), (4, 3))
    draws = jax.jit(numpyro.infer.Predictive(prior.__call__, num_samples=5000).__call__)(jax.random.key(0))
    draws = jax.device_get(draws)
    np.testing.assert_allclose(np.bincount(draws["rank1"].astype(int)) / 5000, [0.2, 0.4, 0, 0.4], atol=0.03)
    np.testing.assert_allclose(np.bincount(draws["rank2"].astype(int)) / 5000, [0.2, 0.2, 0.6], atol=0.03)
    factors = draws["unit1"] * draws["slopes_sd"][:, None, None]
    np.testing.assert_array_equal(factors.any(axis=1).sum(axis=1), draws["rank1"])
    assert np.median(draws["slopes_sd"][draws["slopes_sd"] > 0]) == pytest.approx(2.0, rel=0.1)


def test_response_of_wrong_length_raises():
    Z, groups, factors, (y, mean) = simulate_ragged_groups((3, 2), (2, 1), [3, 2, 5])
    with pytest.raises(ValueError, match="each of the layout's 10 rows"):
        jax.jit(lambda layout: MarginalNormal(np.append(mean, 0), 1.0, factors, layout).mean)(arrange(Z, groups))
    with pytest.raises(ValueError, match="the layout has 10 rows"):
        MarginalNormal(mean, 1.0, factors, arrange(Z, groups)).log_prob(np.append(y, 99))


@pytest.mark.slow
def test_batched_means_give_independent_batch_elements():
    Z, groups, factors, means = simulate_ragged_groups((3, 2), (2, 1), [3, 2, 5])
    distribution, expected = (
        MarginalNormal(means, 0.8, factors, arrange(Z, groups)),
        compute_dense_covariance(Z, groups, 0.8, factors),
    )
    assert (distribution.batch_shape, distribution.event_shape) == ((2,), (10,))
    np.testing.assert_allclose(
        jax.jit(distribution.log_prob)(means[0]), stats.multivariate_normal.logpdf(means, means[0], expected)
    )
    errors = (draw_samples(distribution, 20_000) - means).reshape(-1, 20)
    assert compute_relative_error(np.cov(errors.T), np.kron(np.eye(2), expected)) < 0.05


@pytest.mark.parametrize("xp", [np, jnp], ids=["numpy", "jax"])
@pytest.mark.parametrize("size", [1, MAX_SWEEP_SIZE, MAX_SWEEP_SIZE + 1])
def test_inversion_is_accurate_for_ill_conditioned_matrices(size, xp):
    rotations = np.linalg.qr(np.random.default_rng(0).standard_normal((3, size, size)))[0]
    values = np.geomspace(1, 1e8, size)
    inverses, log_determinants = invert_positive_definite(xp.asarray((rotations * values) @ rotations.mT))
    np.testing.assert_allclose(inverses, (rotations / values) @ rotations.mT, atol=1e-7)
    np.testing.assert_allclose(log_determinants, np.log(values).sum(), atol=1e-7)
