"""Tuning the Hamiltonian kernel. No draw that is made here is kept."""

import jax
import numpy as np
from scipy.linalg import solve_triangular

from bayes_mmtr.inference.mcmc.chains import INITIAL_STEP_SIZE, Chains, Draws
from bayes_mmtr.inference.mcmc.kernels.coefficients import MAX_CHEAP_ROWS
from bayes_mmtr.inference.mcmc.trajectory import MAX_TREE_DEPTH

WINDOW_FRACTIONS = np.array([1, 1, 2, 2, 2]) / 8  # of the warm-up; the last window adapts only the step size
PRIOR_DRAWS_PER_DIMENSION = 3.0  # how strongly a block of the mass matrix is shrunk toward its diagonal
MAX_AUTOCORRELATION = 0.6
STEPS_PER_LEAF = (10, 30)  # in trees of depth 2
SINGLE_PATH_STEPS = 22
TARGET_DIVERGENCE_RATE = 0.002


def _estimate_block(gradients: np.ndarray) -> np.ndarray:
    """Return a regularised second moment of `gradients` (count, size)."""
    count, size = gradients.shape
    moment = gradients.T @ gradients / max(count, 1)
    # It must fade fast: in long groups, curvatures differ a thousandfold and the largest would dominate the diagonal.
    shrinkage = np.exp(-count / (PRIOR_DRAWS_PER_DIMENSION * size))
    return (1 - shrinkage) * moment + np.diag(shrinkage * np.diag(moment) + size)


def _estimate_mass_root(chains: Chains, draws: Draws) -> np.ndarray:
    """Return a root of the inverse mass matrix, from the gradients' covariance, which is the average curvature.

    The covariance of the draws would measure the rotations of w_k instead. The columns of one factor share a Q_k×Q_k
    block, which no rotation changes, so all chains can pool their gradients.
    """
    root, indices, end = chains.hamiltonian.mass_root, {}, 0
    for name, value in sorted(chains.states[0].position.items()):
        indices[name] = np.arange(end, end := end + value.size).reshape(value.shape)
    gradients, curvature = (
        np.linalg.solve(root.T, np.concatenate(draws.statistics["gradient"]).T).T,
        np.zeros_like(root),
    )
    scalars = np.concatenate([index.ravel() for index in indices.values() if index.ndim < 2])
    moment = gradients[:, scalars].T @ gradients[:, scalars] / len(gradients)
    curvature[np.ix_(scalars, scalars)] = 0.98 * moment + np.diag(0.02 * np.diag(moment) + 0.5)
    for axis in chains.target.axes:
        columns = indices[axis.columns].T  # (S, Q)
        is_open = np.arange(len(columns)) < draws.sites[axis.rank].reshape(-1, 1)
        curvature[columns[:, :, None], columns[:, None, :]] = _estimate_block(gradients[:, columns][is_open])
    return solve_triangular(np.linalg.cholesky(curvature), np.eye(len(root)), lower=True).T


def adapt_step_size(chains: Chains, count: int) -> Draws:
    """Take draws that adapt the step size, and give all chains the mean of their averages.

    Without slopes a chain feels only the factors' prior, and its steps would be too long for one that has them.
    """
    draws, slopes = chains.run(count, is_adapting=True), chains.target.model.slopes
    weights = 1 + np.count_nonzero(draws.sites[slopes.sd_site if slopes else "tau"], axis=1)
    chains.set_step_size(np.exp(np.average([state.step_size.log_average for state in chains.states], weights=weights)))
    return draws


def has_cheap_gradients(chains: Chains) -> bool:
    """Return whether reading the rows in each draw costs more than a long trajectory on their compressed form."""
    data = chains.target.data
    return data is not None and chains.target.gram is None and len(data.groups) > MAX_CHEAP_ROWS


def _saturates_tree_depth(draws: Draws) -> bool:
    return bool(
        np.median(draws.statistics["n_steps"]) == 2**MAX_TREE_DEPTH - 1 and not draws.statistics["diverging"].any()
    )


def has_high_autocorrelation(chains: Chains, draws: Draws) -> bool:
    """Return whether short trajectories leave τ, or the diagonal of some Σ_k, close to where it was."""
    target, highest = chains.target, 0.0
    for series in (
        np.log(draws.sites["tau"]),
        *((draws.sites[axis.unit_factor] ** 2).sum(axis=-1) for axis in target.axes),
    ):
        centered = series - series.mean(axis=(0, 1))
        highest = max(highest, (centered[:, 1:] * centered[:, :-1]).mean() / ((centered**2).mean() + 1e-20))
    # Under pseudo-observations a trajectory is only a proposal, and a longer one is rejected more often.
    is_exact = target.model.family.has_residual_scale or target.augmentation is not None
    return bool(chains.hamiltonian.steps_per_leaf == 1 and is_exact and highest > MAX_AUTOCORRELATION)


def lengthen_trajectories(chains: Chains) -> None:
    """Put the leaves several leapfrog steps apart, so that less of each trajectory is discarded.

    A single path discards none, but has no earlier point to fall back on. It suits draws that cost little besides.
    """
    kernel = chains.hamiltonian
    if chains.target.data is None or chains.target.gram is not None:
        chains.hamiltonian = kernel.replace(max_depth=np.int64(1), steps_per_leaf=np.int64(SINGLE_PATH_STEPS))
    else:
        chains.hamiltonian = kernel.replace(
            max_depth=np.int64(2), steps_per_leaf=np.int64(STEPS_PER_LEAF[int(kernel.steps_per_leaf > 1)])
        )


def increase_target_acceptance(chains: Chains) -> None:
    chains.hamiltonian = chains.hamiltonian.replace(
        target_acceptance=1 - (1 - chains.hamiltonian.target_acceptance) / 3
    )


def slow_rank_gates(chains: Chains, divergence_rate: float) -> None:
    """Trajectories reach a gate's region of high curvature in proportion to its speed. Jumps make up for the loss."""
    speed = chains.hamiltonian.gate_speed * TARGET_DIVERGENCE_RATE / divergence_rate
    chains.hamiltonian, chains.has_jumps = chains.hamiltonian.replace(gate_speed=speed), True


def warm_up(chains: Chains, count: int, excludes_rank_zero: bool = False) -> Draws:
    """Adapt the mass matrix, the path length and the step size, and return the last window's draws.

    Slopes in a random direction only do harm, so a chain that starts with them drops them before it can find the true
    ones, and may never return. If it `excludes_rank_zero`, the first windows prevent that.
    """
    *windows, last = np.maximum(np.round(WINDOW_FRACTIONS * count).astype(int), 3)
    slopes, has_position = chains.target.model.slopes, bool(chains.target.scale_sites)
    for number, window in enumerate(windows, 1):
        if slopes and excludes_rank_zero:
            chains.set_rank_zero_probability(slopes.zero_probability * (number == len(windows)))
        draws = jax.tree.map(lambda leaf: leaf[:, leaf.shape[1] // 3 :], adapt_step_size(chains, window))
        if has_position:
            chains.hamiltonian = chains.hamiltonian.replace(mass_root=_estimate_mass_root(chains, draws))
        chains.set_step_size(INITIAL_STEP_SIZE)
        chains.refit_pseudo_observations()
    is_slow = has_position and (
        has_high_autocorrelation(chains, draws) or (chains.target.data is None and _saturates_tree_depth(draws))
    )
    if is_slow or chains.target.gram is not None or has_cheap_gradients(chains):
        lengthen_trajectories(chains)
        if (
            chains.hamiltonian.max_depth > 1 and not draws.statistics["diverging"].any()
        ):  # slow but safe, so larger steps
            chains.hamiltonian = chains.hamiltonian.replace(target_acceptance=chains.hamiltonian.target_acceptance**1.5)
    return adapt_step_size(chains, last)
