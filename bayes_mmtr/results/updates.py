"""A Gaussian update of a fit's effects by further rows, which needs none of the training rows.

The prior of a known group's effects and last state has the covariance of their stored draws. That of new levels, of the
rows' own effects and of the noise is the model's. One sparse factorisation gives the gain, which moves the means, and
the draws by perturbed observations (Burgers et al. 1998). β and the known levels of other factors are held.

Arrays of 1 + D *members* have the estimate first, and then the draws.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bayes_mmtr.linalg.level_precision import factorize_sparse_precision
from bayes_mmtr.linalg.whitening import WhiteningOperator
from bayes_mmtr.model.component import Parameters
from bayes_mmtr.model.data import Observations
from bayes_mmtr.model.pseudo_observations import PseudoObservations
from bayes_mmtr.model.scale_mixture import ScaleMixture
from bayes_mmtr.model.terms import GROUPS, ROW, TIME, Autoregression, RandomTerm
from bayes_mmtr.model.terms.serial import TICKS_PER_GAP
from bayes_mmtr.preprocessing.scaling import build_full_design
from bayes_mmtr.preprocessing.schema import Rows
from bayes_mmtr.preprocessing.times import TimeOrderedRows, compute_row_numbers
from bayes_mmtr.results.forecasts import States, compute_forecast, find_neighbors
from bayes_mmtr.results.predictive_distributions import MAX_LINK_ERROR
from bayes_mmtr.results.predictor import LevelCodes, Predictor

MAX_HELD_FRACTION = 0.25  # of the draws' degrees of freedom, that conditioning on the held terms may take
RANK_TOLERANCE = 1e-6  # of a singular value over the largest; the draws are stored as float32
MAX_ITERATIONS, TOLERANCE = 50, 1e-3  # of the reweighting; the tolerance is on η, in its own SDs


class Correction(NamedTuple):
    """What `history` adds to one group's effects of one term: a combination of r directions."""

    mean: np.ndarray  # (r,)
    draws: np.ndarray  # (D, r)
    directions: np.ndarray  # (r, q)


@dataclass(frozen=True, kw_only=True)
class CorrectedPredictor(Predictor):
    """The stored draws of a group's effects are latent values, so what an update adds to them is kept apart."""

    corrections: dict[str, dict[int, Correction]]  # by the term's name and the group's index; `effects.means` has them

    def draw_effects(self, name: str, levels: np.ndarray | slice) -> np.ndarray:
        effects, corrections = super().draw_effects(name, levels), self.corrections.get(name, {})
        codes = np.arange(self.effects.latent[name].shape[1])[levels]
        for level in corrections.keys() & set(codes.tolist()):
            effects[:, codes == level] += (corrections[level].draws @ corrections[level].directions)[:, None]
        return effects


class Update(NamedTuple):
    corrections: dict[str, dict[int, Correction]]  # by the term's name and the known group's index
    level_effects: dict[str, np.ndarray]  # (1 + D, new levels, q) by the term's name


class _Block(NamedTuple):
    """k standardised unknowns."""

    design: Any  # sparse (N, k)
    precision: Any  # sparse (k, k), of their prior


def _stack_members(estimate: Any, draws: np.ndarray) -> np.ndarray:
    return np.concatenate([np.broadcast_to(estimate, draws.shape[1:])[None], draws])


def _to_sparse(whitening: WhiteningOperator) -> sparse.csr_array:
    """Return the estimate's matrix, from an operator with a leading axis of members."""
    if whitening.subdiagonal is None:
        return sparse.diags_array(whitening.diagonal[0], format="csr")
    return sparse.diags_array([whitening.diagonal[0], -whitening.subdiagonal[0, 1:]], offsets=[0, -1], format="csr")


def _find_principal_directions(values: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis (D, r) of the columns of `values` (D, m), in order of singular value."""
    basis, singular_values, _ = np.linalg.svd(values, full_matrices=False)
    return basis[:, singular_values > RANK_TOLERANCE * singular_values.max(initial=0)]


def _compute_conditional_root(draws: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Return A (D, q), where AᵀA estimates the covariance of `draws` (D, q) given the draws `held` (D, m).

    The error of β and that of a group's effects largely cancel, so the marginal covariance would give too high a gain.
    """
    basis = _find_principal_directions(held - held.mean(axis=0))[:, : int(MAX_HELD_FRACTION * len(draws))]
    deviations = draws - draws.mean(axis=0)
    return (deviations - basis @ (basis.T @ deviations)) / np.sqrt(max(len(draws) - 1 - basis.shape[1], 1))


class GaussianUpdate:
    """For `rows` in order of group and time, with new groups last.

    `codes` index the known levels, and `new_codes` the others; each is −1 elsewhere. `new_ticks` label the new times.
    """

    def __init__(
        self,
        predictor: Predictor,
        rows: Rows,
        codes: LevelCodes,
        new_codes: LevelCodes,
        new_ticks: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.predictor, self.model, self.rows, self.rng = predictor, predictor.model, rows, rng
        self.codes, self.new_codes, self.new_ticks = codes, new_codes, new_ticks
        self.groups = np.where(codes[GROUPS] < 0, len(predictor.groups) + new_codes[GROUPS], codes[GROUPS])
        self.is_first = np.diff(self.groups, prepend=-1) != 0
        self.tau = self._collect_members(lambda draws: draws.tau)[:, None]
        self.parameters: Parameters = {
            name: self._collect_members(lambda draws, name=name: draws.auxiliary[name])
            for name in predictor.draws.auxiliary
        }
        self.gaps, self.decays = self._measure_serial_process()

    def _collect_members(self, read: Any) -> np.ndarray:
        """Return what `read` takes from `ParameterDraws`, for the estimate and then for the draws."""
        return _stack_members(
            read(self.predictor.point or self.predictor.draws).mean(axis=0), read(self.predictor.draws)
        )

    def _draw_variates(self, *shape: int) -> np.ndarray:
        return _stack_members(0.0, self.rng.standard_normal((len(self.tau) - 1, *shape)))

    def _compute_correlations(self, term: Autoregression, gaps: np.ndarray) -> np.ndarray:
        return term.compute_correlations(gaps, {term.rho_site: self.parameters[term.rho_site][:, None]})

    def _measure_serial_process(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the gaps (N,) to the previous row or last state, and the correlations (1 + D, N) with that state."""
        index, term, states = np.arange(len(self.groups)), self.model.serial_process, self.predictor.last_states
        if term is None:
            return np.zeros(len(index)), np.zeros((len(self.tau), len(index)))
        time = compute_row_numbers(self.groups) if self.rows.time is None else self.rows.time
        own, gaps = self.codes[GROUPS], TimeOrderedRows.from_times(index, self.groups, time / term.gap).gaps
        elapsed = (own >= 0) * (time - states.times[own]) / term.gap if states else 0 * gaps
        return np.where(self.is_first, elapsed, gaps), self._compute_correlations(term, elapsed)

    def _build_row_whitening(self, term: Any, weights: np.ndarray, precisions: Any = 1.0) -> WhiteningOperator:
        """Return the operator (1 + D, N) for what the last states do not explain of `term` at the rows."""
        precisions = precisions * np.ones(self.decays.shape)
        if not isinstance(term, Autoregression):
            return WhiteningOperator.from_precisions(weights, precisions)
        whitening = WhiteningOperator.from_precisions(weights, precisions, self._compute_correlations(term, self.gaps))
        return whitening._replace(subdiagonal=whitening.subdiagonal * ~self.is_first)

    def _build_time_prior(self, term: Any, sds: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        """Return the means and errors (1 + D, new times) given the known times, and the standardised precision."""
        known = self.predictor.get_states(term.name, self.predictor.levels[TIME].to_numpy(), slice(None))
        ticks, sides = (
            np.union1d(known.times, self.new_ticks),
            find_neighbors(known.times, self.new_ticks, TICKS_PER_GAP),
        )
        correlations = self._compute_correlations(term, np.diff(ticks, prepend=ticks[0]) / TICKS_PER_GAP)
        whitening = WhiteningOperator.from_precisions(np.ones(len(ticks)), 1.0, correlations)
        process, is_new = sds * whitening.solve(self._draw_variates(len(ticks))), np.isin(ticks, self.new_ticks)

        def interpolate(values: np.ndarray) -> np.ndarray:
            return compute_forecast(term, self.parameters, States(known.times, values[0], values), *sides).draws

        root = _to_sparse(whitening)[:, is_new]
        errors = process[:, is_new] - interpolate(process[:, ~is_new])
        return interpolate(_stack_members(known.means, known.draws)), errors, root.T @ root

    def _build_level_block(self, term: RandomTerm) -> tuple[_Block, Any, np.ndarray, np.ndarray, np.ndarray]:
        """Return the block of the new levels, their design (N, k), SDs (k,), and prior means and errors (1 + D, k)."""
        codes, design = (
            self.new_codes[term.factor],
            self.predictor.designs[term.columns].read_centered(self.rows, slice(None)),
        )
        count, width, index = codes.max() + 1, design.shape[1], np.flatnonzero(codes >= 0)
        scales = self._collect_members(lambda draws: draws.covariance[term.name].scales)
        sds, columns = np.tile(self.tau * scales * np.ones(width), count), codes[index, None] * width + np.arange(width)
        design = sparse.csr_array(
            (design[index].ravel(), (index.repeat(width), columns.ravel())), (len(codes), count * width)
        )
        if term.factor == TIME:
            means, errors, precision = self._build_time_prior(term, sds[:, :1])
        elif term.factor == ROW:
            whitening = self._build_row_whitening(term, np.ones(count))
            means, errors, root = 0 * sds, sds * whitening.solve(self._draw_variates(count)), _to_sparse(whitening)
            precision = root.T @ root
        else:
            means, errors, precision = (
                0 * sds,
                sds * self._draw_variates(count * width),
                sparse.eye_array(count * width),
            )
        return _Block(design * sds[0], precision), design, sds[0], means, errors

    def _read_group_effects(self, term: RandomTerm, group: int) -> np.ndarray:
        """Return the effects (1 + D, q) of one group. Those of a new group are drawn from their prior."""
        if group < len(self.predictor.groups):
            draws = self.predictor.draw_effects(term.name, slice(group, group + 1))[:, 0]
            return _stack_members(self.predictor.effects.means[term.name][group], draws)
        factor = self.predictor.draws.covariance[term.name]
        latent = (self.tau * self._draw_variates(factor.rank))[1:, None]
        return _stack_members(0.0, factor.compute_effects(latent)[:, 0])

    def _build_group_block(
        self, group: int, index: np.ndarray, held: np.ndarray, state_loadings: np.ndarray, state: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray], np.ndarray]:
        """Return what a group's effects add to its rows (1 + D, m), and the loadings (m, r) of its r unknowns.

        Also return what those unknowns add to each term's effects (r, q), and to the last `state` (r,).
        """
        values, terms = np.zeros(held.shape), [term for term in self.predictor.terms if term.factor == GROUPS]
        designs = [self.predictor.designs[term.columns].read_centered(self.rows, index) for term in terms]
        effects = [self._read_group_effects(term, group) for term in terms]
        values += sum(each @ design.T for each, design in zip(effects, designs, strict=True))
        root = _compute_conditional_root(np.column_stack([*effects, state])[1:], held[1:])
        loadings = root @ np.column_stack([*designs, state_loadings]).T
        basis = _find_principal_directions(loadings)
        *directions, of_state = np.split(basis.T @ root, np.cumsum([each.shape[1] for each in effects], dtype=int), 1)
        return values, loadings.T @ basis, {t.name: d for t, d in zip(terms, directions, strict=True)}, of_state[:, 0]

    def _compute_noise_precisions(self) -> np.ndarray:
        """Return the precisions (1 + D, N) of the noise's innovations, before weights and heavy tails."""
        if (log_scales := self.predictor.effects.log_scales) is None:
            return self.tau**-2 * np.ones(len(self.groups))
        of_rows = log_scales[:, self.codes[GROUPS]] * (self.codes[GROUPS] >= 0)
        return self.tau**-2 * np.exp(-2 * _stack_members(of_rows.mean(axis=0), of_rows))

    def _solve(self, blocks: list[_Block], prior_eta: np.ndarray) -> np.ndarray:
        """Return the change (1 + D, k) in the unknowns. Pseudo-observations or the noise's weights are iterated."""
        family, rows, variates = self.model.family, self.rows, self._draw_variates(len(self.groups))
        design = sparse.hstack([block.design for block in blocks], format="csr")
        precision = sparse.block_diag([block.precision for block in blocks], format="csr")
        parameters = {name: self.parameters[name][0] for name in family.parameter_names}
        observations = Observations(rows.y, *map(rows.get_or_default, ("trials", "offset", "weights")))
        response, weights, precisions = rows.y - observations.offset, observations.weights, np.ones(len(rows.y))
        of_noise, moments = self._compute_noise_precisions(), np.zeros((2, len(rows.y)))  # η's mean and variance
        if not family.has_residual_scale:
            moments[0] = family.compute_start(rows.y, parameters, observations.trials) - observations.offset
        for iteration in range(MAX_ITERATIONS):
            if not family.has_residual_scale:
                pseudo = PseudoObservations.from_moments(
                    family, parameters, observations, moments[0], np.minimum(moments[1], MAX_LINK_ERROR**2)
                )
                response, weights = pseudo.response, pseudo.weights
            whitening = self._build_row_whitening(self.model.serial, weights, of_noise * precisions)
            whitened = (matrix := _to_sparse(whitening)) @ design
            scores = whitened.T @ (matrix @ (response - prior_eta - whitening.solve(variates)).T)
            factorization = factorize_sparse_precision(precision + whitened.T @ whitened)
            change = factorization.solve(scores)
            eta = prior_eta + (design @ change).T
            steps = np.array([eta[0], eta[1:].var(axis=0)]) - moments
            is_converged = iteration and (steps[0] ** 2 <= TOLERANCE**2 * moments[1]).all()
            if is_converged or (family.has_residual_scale and not isinstance(family, ScaleMixture)):
                break
            moments += steps / 2 if iteration else steps  # undamped, the mean and the variance can oscillate
            if isinstance(family, ScaleMixture):
                squares = np.mean((matrix @ (response - eta[1:]).T) ** 2, axis=1) / precisions
                precisions = family.fit_weights(squares, self.groups, parameters, True)[0].precisions
        return change.T

    def compute_update(self) -> Update:
        predictor, rows, index, process = (
            self.predictor,
            self.rows,
            np.arange(len(self.groups)),
            self.model.serial_process,
        )
        known = predictor.sum_effects(rows, index, self.codes, list(self.model.level_terms))
        held = _stack_members(predictor.beta, predictor.draws.beta) @ build_full_design(rows, index).T
        held, eta = held + _stack_members(known.center, known.errors), np.zeros(held.shape)
        blocks, levels = [], {}
        for term in self.model.level_terms:
            if self.new_codes[term.factor].max() >= 0:
                block, design, sds, means, errors = self._build_level_block(term)
                held, eta, levels[term] = held + means @ design.T, eta + errors @ design.T, (sds, means + errors)
                blocks.append(block)

        members, starts = np.unique(self.groups, return_index=True)
        states, directions, loadings = np.zeros((len(self.tau), len(members))), list[Any](), []
        if last := predictor.last_states:  # a new group's is unused, since its `decays` are 0
            states = _stack_members(last.means, last.draws)[:, self.codes[GROUPS][starts]]
        state_loadings = self.decays / (np.sqrt(rows.get_or_default("weights")) if self.model.serial else 1)
        for k, own in enumerate(np.split(index, starts[1:])):
            values, of_rows, *of_effects = self._build_group_block(
                members[k], own, held[:, own], state_loadings[0, own], states[:, k]
            )
            eta[:, own] += values + state_loadings[:, own] * states[:, k, None]
            loadings.append(sparse.coo_array(of_rows))
            directions.append(of_effects)
        design = sparse.block_diag(loadings)
        change = self._solve([*blocks, _Block(design, sparse.eye_array(design.shape[1]))], held + eta)

        sizes = [each.shape[1] for each in (*(block.design for block in blocks), *loadings)]
        parts, corrections = iter(np.split(change, np.cumsum(sizes)[:-1], axis=1)), dict[str, dict[int, Correction]]()
        effects = {term: values + sds * next(parts) for term, (sds, values) in levels.items()}
        state_changes = np.zeros(states.shape)
        for k, (weights, (of_terms, of_state)) in enumerate(zip(parts, directions, strict=True)):
            state_changes[:, k] = weights @ of_state
            for name, of_term in of_terms.items() if members[k] < len(predictor.groups) else ():
                corrections.setdefault(name, {})[int(members[k])] = Correction(weights[0], weights[1:], of_term)
        if process in effects:
            own = np.searchsorted(members, self.groups)
            effects[process] += self.decays * states[:, own] + self.decays[0] * state_changes[:, own]
        return Update(
            corrections,
            {
                term.name: values.reshape(len(values), self.new_codes[term.factor].max() + 1, -1)
                for term, values in effects.items()
            },
        )
