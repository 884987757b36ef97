"""The NUTS trajectory, compared with NumPyro's and on a known target distribution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.infer.hmc_util import IntegratorState, build_tree, euclidean_kinetic_energy, velocity_verlet
from scipy import stats

from bayes_mmtr.inference.mcmc.trajectory import (
    MAX_TREE_DEPTH,
    TREE_VARIATES,
    TrajectorySettings,
    sample_nuts_trajectory,
)
from bayes_mmtr.montecarlo.stream import RandomBuffer, RandomStream, VariateCounts
from bayes_mmtr.runtime import float64
from bayes_mmtr.runtime.compiling import compile_function

TRAJECTORY_COUNT = 40_000
SCALES = np.array([0.5, 1.0, 2.0])
MARGINAL = stats.loggamma(2.0)  # skewed, with unbounded curvature on one side
BUFFERS = RandomBuffer.from_generator(np.random.default_rng(0), VariateCounts(TREE_VARIATES, 3), TRAJECTORY_COUNT)


def compute_potential(point):
    """Return NaN past a threshold, as the model's potential energy is where a factorisation fails."""
    standard = point / SCALES
    return jnp.where(standard.max() < 5, (jnp.exp(standard) - 2 * standard).sum(), jnp.nan)


@compile_function
def sample_trajectories(starts, settings, buffers):
    def sample_trajectory(start, buffer):
        return sample_nuts_trajectory(
            lambda x: compute_potential(start + x), len(start), settings, RandomStream(buffer)
        )

    return jax.vmap(sample_trajectory)(starts, buffers)


@float64
@pytest.mark.parametrize(
    "settings",
    [
        TrajectorySettings(0.25, 1, MAX_TREE_DEPTH),
        TrajectorySettings(0.8, 1, MAX_TREE_DEPTH),
        TrajectorySettings(0.5, 3, 2),
        TrajectorySettings(0.5, 5, 1),
    ],
)
def test_a_trajectory_preserves_the_target_distribution(settings):
    starts = SCALES * MARGINAL.rvs((TRAJECTORY_COUNT, len(SCALES)), random_state=1)
    offsets, potential_changes, statistics = sample_trajectories(starts, settings, BUFFERS)
    ends = np.asarray(starts + offsets)
    assert (ends != starts).any(axis=1).mean() > 0.4
    assert min(stats.kstest(column, MARGINAL.cdf).pvalue for column in (ends / SCALES).T) > 1e-3
    np.testing.assert_allclose(statistics["gradient"], (np.exp(ends / SCALES) - 2) / SCALES, atol=1e-9)
    expected_changes = (MARGINAL.logpdf(starts / SCALES) - MARGINAL.logpdf(ends / SCALES)).sum(axis=1)
    np.testing.assert_allclose(potential_changes, expected_changes, atol=1e-9)


@float64
@pytest.mark.parametrize("step_size", [0.25, 0.9])
@pytest.mark.slow
def test_draws_and_tree_statistics_are_distributed_as_numpyros(step_size):
    start, mass = np.array([0.5, -1.0, 2.0]), jnp.ones(len(SCALES))
    prepare, leapfrog = velocity_verlet(compute_potential, euclidean_kinetic_energy)

    def sample_with_numpyro(momentum, key):
        state = IntegratorState(*prepare(start, momentum))
        tree = build_tree(
            leapfrog, euclidean_kinetic_energy, state, mass, step_size, key, max_tree_depth=MAX_TREE_DEPTH
        )
        rate = tree.sum_accept_probs / tree.num_proposals
        return jnp.hstack([tree.z_proposal - start, tree.num_proposals, tree.diverging, rate, tree.z_proposal_energy])

    momenta = np.random.default_rng(1).standard_normal((TRAJECTORY_COUNT, len(SCALES)))
    expected = compile_function(jax.vmap(sample_with_numpyro))(
        momenta, jax.random.split(jax.random.key(0), TRAJECTORY_COUNT)
    )
    starts = np.tile(start, (TRAJECTORY_COUNT, 1))
    offsets, _, statistics = sample_trajectories(starts, TrajectorySettings(step_size, 1, MAX_TREE_DEPTH), BUFFERS)
    actual = np.column_stack(
        [offsets, *(statistics[name] for name in ("n_steps", "diverging", "acceptance_rate", "energy"))]
    )
    assert statistics["diverging"].any() == (step_size > 0.5) and len(np.unique(statistics["n_steps"])) > 3
    assert stats.ks_2samp(actual, np.asarray(expected)).pvalue.min() > 1e-3
