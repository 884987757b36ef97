"""One NUTS trajectory (Hoffman and Gelman 2014; Betancourt 2017), whose leaves may be several leapfrog steps apart.

The leapfrog is NumPyro's, but not the tree. These trees are so small that one loop over a table of their leaves does
the same, and NumPyro's nested loops and random keys cost about a fifth of a small fit's sampling and compilation.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc_util import IntegratorState, euclidean_kinetic_energy, velocity_verlet

from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.montecarlo.stream import RandomStream

MAX_TREE_DEPTH = 4  # longer trajectories mostly travel in directions that the likelihood cannot see
MAX_ENERGY_ERROR = 1000.0  # past it a trajectory diverges, as in Stan and NumPyro
LEAVES = np.arange(2**MAX_TREE_DEPTH)  # in the order that they are made, with the start first
DOUBLINGS = np.frexp(LEAVES)[1]  # the one that makes each leaf
SUBTREE_SIZES = 2 ** np.arange(1, MAX_TREE_DEPTH + 1)
TREE_VARIATES = 2 * (MAX_TREE_DEPTH + 1) + len(LEAVES)  # uniform ones


class TrajectorySettings(NamedTuple):
    step_size: Array
    steps_per_leaf: Array
    max_depth: Array  # the tree has at most 2^max_depth − 1 leaves beside the start


class _Tree(NamedTuple):
    leaves: Array  # (leaves, 3, size) positions, momenta and gradients
    energies: Array  # (leaves,) infinite until made
    ends: Array  # (2,) the earliest leaf in time, and the latest
    leaf_count: Array
    is_turning: Array  # (MAX_TREE_DEPTH,) whether the last `SUBTREE_SIZES` leaves are a subtree that makes a U-turn
    is_diverging: Array


def _build_tree(
    potential: Callable[[Array], Array], settings: TrajectorySettings, momentum: Array, is_forward: Array
) -> _Tree:
    leapfrog = velocity_verlet(potential, euclidean_kinetic_energy)[1]

    def add_leaf(tree: _Tree) -> _Tree:
        n, side = tree.leaf_count, is_forward[tree.leaf_count]
        # A first step of size zero evaluates the gradient at the start, so that it is compiled only once.
        size, step_count = (
            jnp.where(n > 0, (2 * side - 1) * settings.step_size, 0.0),
            jnp.where(n > 0, settings.steps_per_leaf, 1),
        )
        z, r, gradient = tree.leaves[tree.ends[side]]
        start, mass = IntegratorState(z, r, 0.0, gradient), jnp.ones_like(r)
        z, r, potential_energy, gradient = jax.lax.fori_loop(
            0, step_count, lambda _, at: leapfrog(size, mass, at), start
        )
        leaves = tree.leaves.at[n].set(jnp.stack([z, r, gradient]))
        energies = tree.energies.at[n].set(jnp.fmin(potential_energy + r @ r / 2, jnp.inf))  # `fmin` drops NaN

        firsts, momenta = n + 1 - SUBTREE_SIZES, leaves[:, 1]
        others = momenta[jnp.where(firsts > 0, firsts, tree.ends[1 - side])]
        totals = (firsts[:, None] <= LEAVES) @ momenta - (others + r) / 2
        is_turning = (firsts % SUBTREE_SIZES == 0) & (
            jnp.minimum((totals * others).sum(axis=1), (totals * r).sum(axis=1)) <= 0
        )
        return _Tree(
            leaves,
            energies,
            tree.ends.at[side].set(n),
            n + 1,
            is_turning,
            ~(energies[n] - energies[0] < MAX_ENERGY_ERROR),
        )

    def is_growing(tree: _Tree) -> Array:
        return (tree.leaf_count < 2**settings.max_depth) & ~tree.is_turning.any() & ~tree.is_diverging

    leaves = jnp.zeros((len(LEAVES), 3, len(momentum))).at[0, 1].set(momentum)
    start = _Tree(leaves, np.full(len(LEAVES), np.inf), np.zeros(2, int), 0, np.zeros(MAX_TREE_DEPTH, bool), False)
    return jax.lax.while_loop(is_growing, add_leaf, start)


def sample_nuts_trajectory(
    potential: Callable[[Array], Array], size: int, settings: TrajectorySettings, stream: RandomStream
) -> tuple[Array, Array, dict[str, Array]]:
    """Start at zero with unit mass, and return the point drawn, the change in potential energy, and statistics.

    The statistics have ArviZ's names, apart from the `gradient` at the point.
    """
    directions, thresholds = stream.draw_uniform(2, MAX_TREE_DEPTH + 1)
    tree = _build_tree(potential, settings, stream.draw_normal(size), (directions < 0.5).astype(int)[DOUBLINGS])
    log_weights, by_doubling = tree.energies[0] - tree.energies, np.arange(MAX_TREE_DEPTH + 1)[:, None] == DOUBLINGS
    weights = jnp.exp(jnp.minimum(log_weights, MAX_ENERGY_ERROR / 2))
    # A doubling that diverged, or made a U-turn within itself, could not have been reached from each of its leaves.
    is_invalid = tree.is_diverging | (tree.is_turning & (tree.leaf_count > SUBTREE_SIZES)).any()
    sums = jnp.where(
        is_invalid & jnp.asarray(by_doubling)[:, tree.leaf_count - 1], 0.0, (by_doubling * weights).sum(axis=1)
    )
    # Each doubling takes over with the odds of its weight to that of all before it.
    last = ((thresholds * (np.tri(len(sums), k=-1) * sums).sum(axis=1) < sums) * np.arange(len(sums))).max()
    chosen = jnp.argmax(jnp.where(last == DOUBLINGS, log_weights + stream.draw_gumbel(len(LEAVES)), -jnp.inf))
    statistics = {
        "diverging": tree.is_diverging,
        "energy": tree.energies[chosen],
        "n_steps": settings.steps_per_leaf * (tree.leaf_count - 1),
        "acceptance_rate": jnp.minimum(weights[1:], 1).sum() / (tree.leaf_count - 1),
        "step_size": settings.step_size,
        "gradient": tree.leaves[chosen, 2],
    }
    potential_energies = tree.energies - (tree.leaves[:, 1] ** 2).sum(axis=1) / 2
    return tree.leaves[chosen, 0], potential_energies[chosen] - potential_energies[0], statistics
