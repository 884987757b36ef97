"""Running chains side by side, in threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from joblib import effective_n_jobs
from numpyro.infer.hmc_util import dual_averaging
from tqdm import tqdm

from bayes_mmtr.inference.mcmc.conditional import freeze_pseudo_observations
from bayes_mmtr.inference.mcmc.kernels import HamiltonianKernel, Kernel, list_kernels
from bayes_mmtr.inference.mcmc.kernels.base import StepContext
from bayes_mmtr.inference.mcmc.target import ChainState, Target
from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.linalg.layout import Blocks
from bayes_mmtr.model.component import Parameters
from bayes_mmtr.montecarlo.metropolis import select_state
from bayes_mmtr.montecarlo.stream import RandomBuffer, RandomStream, VariateCounts, sum_variate_counts
from bayes_mmtr.runtime import float64
from bayes_mmtr.runtime.compiling import TRACING_LOCK, compile_function

INITIAL_STEP_SIZE = 0.3
DUAL_AVERAGING_GAMMA = 0.3  # Stan's 0.05 oscillates too widely to settle in a window of 25 draws
MAX_BATCHED_ROWS = 20_000  # past which several draws' variates take much memory


class StepSizeState(NamedTuple):
    """The state of NumPyro's dual averaging."""

    log_step: Array
    log_average: Array
    mean_error: Array  # of the acceptance rate
    iteration: Array
    center: Array

    @classmethod
    def from_step_size(cls, step_size: float = INITIAL_STEP_SIZE) -> StepSizeState:
        return cls(np.log(step_size), np.log(step_size), np.float64(0), np.int64(0), np.log(step_size))


class Draws(NamedTuple):
    sites: Parameters  # "beta", the covariance's reported sites, and the auxiliary ones
    statistics: dict[str, Array]  # the kernels' own; those that are scalars have ArviZ's names
    acceptance_rates: dict[str, Array]  # by kernel
    solver_residuals: dict[str, Array]  # by kernel

    @property
    def length(self) -> int:
        """The draws per chain."""
        return int(self.sites["tau"].shape[1])

    def extend(self, later: Draws) -> Draws:
        return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=1), self, later)


def apply_kernels(
    target: Target, kernels: tuple[Kernel, ...], state: ChainState, buffer: RandomBuffer
) -> tuple[ChainState, Draws]:
    """Take one draw."""
    context, infos = StepContext(target, RandomStream(buffer)), {}
    for kernel in kernels:
        state, infos[kernel.name] = kernel.update_position(context, state)
    statistics = {name: value for info in infos.values() for name, value in (info.statistics or {}).items()}
    return state, Draws(
        {"beta": state.beta} | target.evaluate_covariance(state.position)[2] | state.auxiliary,
        {"diverging": False, "acceptance_rate": 1.0} | statistics,
        {name: info.acceptance_rate for name, info in infos.items()},
        {name: info.solver_residual for name, info in infos.items()},
    )


@compile_function
def run_transitions(
    target: Target,
    kernels: tuple[Kernel, ...],
    target_acceptance: Array,
    is_adapting: Array,
    state: ChainState,
    buffers: RandomBuffer,
) -> tuple[ChainState, Draws]:
    """Take a draw for each of `buffers`. The step size changes only while it `is_adapting`."""
    update_step_size = dual_averaging(gamma=DUAL_AVERAGING_GAMMA)[1]

    def take_draw(state: ChainState, buffer: RandomBuffer) -> tuple[ChainState, Draws]:
        state, draw = apply_kernels(target, kernels, state, buffer)
        adapted = StepSizeState(
            *update_step_size(target_acceptance - jnp.asarray(draw.statistics["acceptance_rate"]), state.step_size)
        )
        return state._replace(step_size=select_state(is_adapting, adapted, state.step_size)), draw

    return jax.lax.scan(take_draw, state, buffers)


def count_draw_variates(target: Target, kernels: tuple[Kernel, ...]) -> VariateCounts:
    return sum_variate_counts(*(kernel.count_variates(target) for kernel in kernels))


def get_batch_size(blocks: Blocks) -> int:
    """Return how many draws one compiled call takes. A call cannot be interrupted."""
    return 25 if not blocks.is_large else 5 if len(blocks.rows) <= MAX_BATCHED_ROWS else 1


class Chains:
    """The chains' states and generators, and their common kernels. Their draws do not depend on `n_jobs`."""

    def __init__(
        self,
        target: Target,
        states: list[ChainState],
        hamiltonian: HamiltonianKernel,
        rngs: list[np.random.Generator],
        n_jobs: int | None,
        bar: tqdm,
    ) -> None:
        self.target, self.states, self.rngs, self.bar = target, states, rngs, bar
        self.hamiltonian, self.batch_size = hamiltonian, get_batch_size(target.row_blocks)
        self.has_jumps = target.data is not None  # a draw then costs so much more that jumps are cheap beside it
        self.thread_count = 1 if target.row_blocks.is_sharded else effective_n_jobs(n_jobs)
        self.set_step_size(INITIAL_STEP_SIZE)

    def refit_pseudo_observations(self) -> None:
        """Fit any pseudo-observations to the draws since the last call."""
        latents = [state.latent for state in self.states if state.latent and state.latent.moments is not None]
        if self.target.data and latents:
            moments = np.sum([latent.moments for latent in latents], axis=0)
            self.target = self.target._replace(
                data=freeze_pseudo_observations(self.target.model, self.target.data, moments)
            )
            pairs = zip(self.states, latents, strict=True)
            self.states = [state._replace(latent=latent._replace(moments=0 * moments)) for state, latent in pairs]

    def set_rank_zero_probability(self, probability: float) -> None:
        """Change the prior probability of no slopes. Every chain must have slopes, and keeps their size."""
        model = self.target.model
        old = model.slopes
        assert old is not None
        new = old.replace(zero_probability=np.float64(probability))
        self.target = self.target._replace(
            model=replace(model, terms=tuple(new if term is old else term for term in model.terms))
        )
        for state in self.states:
            state.position[old.gate_site] = np.asarray(
                new.compute_gate(old.compute_ratio(state.position[old.gate_site]))
            )

    def set_step_size(self, step_size: float) -> None:
        self.states = [state._replace(step_size=StepSizeState.from_step_size(step_size)) for state in self.states]

    def lower(self, is_adapting: bool = False) -> tuple[Any, tuple[Any, ...], VariateCounts]:
        """Return the lowered program, its arguments before the state, and the variates of a draw."""
        with TRACING_LOCK:
            kernels = list_kernels(self.target, self.hamiltonian, self.has_jumps)
            counts = count_draw_variates(self.target, kernels)
            target = jax.device_put(self.target._replace(blocks=None))._replace(
                blocks=self.target.blocks and self.target.blocks.put_on_devices()
            )
            shared = target, kernels, self.hamiltonian.target_acceptance, np.bool_(is_adapting)
            buffers = RandomBuffer(*(np.zeros((self.batch_size, count)) for count in counts))
            return run_transitions.lower(*shared, self.states[0], buffers), shared, counts

    def run(self, count: int, is_adapting: bool = False) -> Draws:
        """Return the next `count` draws of every chain, as (chain, draw, …)."""
        lowered, shared, counts = self.lower(is_adapting)
        program, stop = lowered.compile(), Event()

        @float64
        def run_chain(chain: int) -> Draws | None:
            batches = []
            for done in range(0, count, self.batch_size):
                if stop.is_set():
                    return None
                buffers = RandomBuffer.from_generator(self.rngs[chain], counts, self.batch_size)
                self.states[chain], draws = jax.tree.map(np.asarray, program(*shared, self.states[chain], buffers))
                batches.append(draws)
                self.bar.update(min(self.batch_size, count - done))
            return _combine(batches, lambda leaves: np.concatenate(leaves)[:count])

        self.bar.total = max(self.bar.total or 0, self.bar.n + count * len(self.states))
        # Leaving the pool waits for its threads: Python aborts if it exits while one is in compiled code.
        with ThreadPoolExecutor(self.thread_count) as pool:
            try:
                return _combine(list(pool.map(run_chain, range(len(self.states)))), np.stack)
            finally:
                stop.set()


def _combine(parts: list[Any], combine: Callable[[Any], np.ndarray]) -> Any:
    return jax.tree.map(lambda *leaves: combine(leaves), *parts)
