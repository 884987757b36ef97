"""The Gaussian regression that a point estimate works on, and its Gram matrix under one covariance."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from bayes_mmtr.inference.map.estimate import Estimate, Penalties, build_covariance
from bayes_mmtr.linalg.backend import Array
from bayes_mmtr.linalg.compression import RowReader
from bayes_mmtr.linalg.deviance import compute_deviance
from bayes_mmtr.linalg.incidence import Incidence
from bayes_mmtr.linalg.lasso import compute_sum_of_squares, solve_scaled_lasso
from bayes_mmtr.linalg.layout import Blocks
from bayes_mmtr.linalg.level_precision import LevelPrecision
from bayes_mmtr.linalg.levels import LevelDesign
from bayes_mmtr.linalg.schur import SchurComplement
from bayes_mmtr.linalg.solver import MarginalSolver
from bayes_mmtr.linalg.whitening import WhiteningOperator
from bayes_mmtr.model.component import Parameters
from bayes_mmtr.model.model import Model
from bayes_mmtr.preprocessing.problem import Problem
from bayes_mmtr.preprocessing.standardized import StandardizedData, Weighting


class WhitenedRegression(NamedTuple):
    """The regression with all random effects integrated out, under one covariance."""

    working: WorkingLinearModel
    parameters: Parameters
    gram: np.ndarray  # (C + 1, C + 1) of the whitened [W, X, y]
    log_determinant: float
    solver: MarginalSolver
    levels: SchurComplement | None

    @property
    def row_count(self) -> float:
        return float(self.solver.layout.row_count)

    @property
    def has_unit_scale(self) -> bool:
        return not self.working.model.family.has_residual_scale

    def estimate_variance(self, squares: Array, freedom: float) -> Array:
        """Return the best τ² for a sum of `squares`."""
        return np.ones_like(squares) if self.has_unit_scale else squares / freedom

    def compute_profile_deviance(self, squares: Array, freedom: float) -> Array:
        """Return the deviance at that τ²."""
        return compute_deviance(freedom, self.estimate_variance(squares, freedom), self.log_determinant, squares)

    def compute_squares(self, beta: np.ndarray) -> float:
        """Return rᵀΛ⁻¹r."""
        return float(compute_sum_of_squares(self.gram, beta))

    def compute_nll(self, beta: np.ndarray, tau: float) -> float:
        return float(compute_deviance(self.row_count, tau**2, self.log_determinant, self.compute_squares(beta))) / 2

    def regress_on_unpenalized(self, count: int) -> np.ndarray:
        """Return the regression (K, P + 1) of X and y on the first `count` columns. A fold may lack a category."""
        sizes = np.sqrt(np.diag(self.gram)[:count, None]) + 1e-300
        return (
            np.linalg.lstsq(
                self.gram[:count, :count] / sizes / sizes.T, self.gram[:count, count:] / sizes, rcond=1e-13
            )[0]
            / sizes
        )

    def add_ridge(self, penalties: Penalties) -> np.ndarray:
        """Return the Gram matrix whose sums of squares include the ridge penalty."""
        return self.gram + penalties.build_ridge_matrix() if penalties.ridge else self.gram

    def minimize_squares(self, support: np.ndarray, penalties: Penalties) -> float:
        """Return the smallest sum of squares on the columns in `support`."""
        gram = self.add_ridge(penalties)[np.ix_(support, support)]
        sizes = np.sqrt(np.diag(gram))
        values, vectors = np.linalg.eigh(gram / np.outer(sizes, sizes))
        explained = ((vectors.T @ (self.gram[support, -1] / sizes)) ** 2 / np.maximum(values, 1e-10)).sum()
        return float(max(self.gram[-1, -1] - explained, 1e-15 * self.gram[-1, -1]))

    def build_estimate(self, beta: np.ndarray, tau: float) -> Estimate:
        return Estimate(
            self.working.model, beta, tau, self.parameters, self.working.weighting, self.compute_nll(beta, tau)
        )

    def solve_coefficients(self, penalties: Penalties, start: np.ndarray) -> Estimate:
        """Return the estimate with the best β and τ under this covariance."""
        thresholds, count = (
            self.row_count * penalties.lambda_b * penalties.weights,
            self.row_count - penalties.tau_power,
        )
        beta, tau = solve_scaled_lasso(self.add_ridge(penalties), count, thresholds, start, self.has_unit_scale)
        return self.build_estimate(beta, float(tau))

    def compute_residuals(self, beta: np.ndarray) -> np.ndarray:
        """Return the compressed rows' residuals. Those that have random effects are less the level effects' means."""
        residuals = self.working.blocks.compute_residuals(beta)
        return (
            residuals - self.levels.incidence.multiply(self.levels.compute_effect_means(beta))
            if self.levels
            else residuals
        )

    def compute_residual_covariances(self) -> list[np.ndarray] | None:
        """Return by bucket what an E step must add to the residuals' outer products over τ² (n, m, m), if anything.

        It allows for not knowing the level effects, and takes off the square of the Laplace approximation's δ.
        """
        covariances = self.levels.compute_residual_covariances() if self.levels else None
        if self.working.shift is None:
            return covariances
        shift = self.working.shift.whiten(self.parameters).compute_residuals(np.zeros(0))[:, None]
        shifts = [bucket.gather(shift) for bucket in self.working.shift.blocks.layout.buckets]
        return [(covariances[k] if covariances else 0) - values * values.mT for k, values in enumerate(shifts)]


@dataclass(frozen=True)
class WorkingLinearModel:
    """The whitened, compressed rows under one weighting and serial correlation.

    The Laplace approximation's determinant adds a term 2δᵀΛ⁻¹r to the deviance. Shifting the response by δ gives that
    term and also δᵀΛ⁻¹δ, which is taken off again.
    """

    model: Model
    weighting: Weighting
    rho: float | None
    whitening: WhiteningOperator
    read_rows: RowReader
    blocks: Blocks
    incidence: Incidence | None
    level_products: np.ndarray  # (q, C + 1) the level design's products with the rows
    levels: LevelDesign
    shift: WorkingLinearModel | None = None  # the same rows with δ as their only column
    _latest: list[WhitenedRegression] = field(default_factory=list, init=False)  # the search often asks for one twice
    _precisions: dict[bytes, LevelPrecision] = field(default_factory=dict, init=False)

    @classmethod
    def from_estimate(cls, problem: Problem, estimate: Estimate) -> WorkingLinearModel:
        data, pseudo = problem.data, estimate.weighting.pseudo_observations
        is_unchanged = (
            estimate.model.has_constant_rows
            and not estimate.model.isotropic_design
            and (data.observations.weights == 1).all()
        )
        working = cls._from_rows(data, estimate, pseudo and pseudo.response, problem.blocks if is_unchanged else None)
        if pseudo is None or pseudo.shift is None:
            return working
        without_terms = replace(data, read_columns=lambda index: np.zeros((len(index), 1)))
        return replace(working, shift=cls._from_rows(without_terms, estimate, pseudo.shift, None))

    @classmethod
    def _from_rows(
        cls, data: StandardizedData, estimate: Estimate, response: Array, blocks: Blocks | None
    ) -> WorkingLinearModel:
        model, rho = estimate.model, estimate.parameters.get("rho")
        whitening = data.build_whitening(model, estimate.parameters, estimate.weighting)
        read_rows = data.build_reader(data.get_order(model).rows, whitening, response)
        blocks, design = blocks or data.compress(read_rows, model), data.build_level_design(model)
        incidence = (
            Incidence(
                design.to_sparse(whitening),
                design.gaps,
                data.find_owners(model),
                read_rows,
                data.groups[data.index],
                blocks,
            )
            if model.level_terms
            else None
        )
        products = incidence.products if incidence else blocks.rows[:0]
        return cls(model, estimate.weighting, rho, whitening, read_rows, blocks, incidence, products, design)

    def has_rows_of(self, estimate: Estimate) -> bool:
        is_same_model = (
            estimate.model.names == self.model.names and estimate.model.level_terms == self.model.level_terms
        )
        return is_same_model and estimate.weighting is self.weighting and estimate.parameters.get("rho") == self.rho

    def transform_columns(self, transform: Callable[[np.ndarray], np.ndarray]) -> WorkingLinearModel:
        """Return this model with other columns, which a linear `transform` makes of these."""
        return replace(
            self,
            blocks=self.blocks._replace(rows=transform(self.blocks.rows)),
            level_products=transform(self.level_products),
        )

    @cached_property
    def _sufficient_statistics(self) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """The columns by bucket, and the Gram matrices of the pooled rows and of all rows."""
        rows, layout = self.blocks
        return (
            [bucket.gather(rows) for bucket in layout.buckets],
            rows[layout.pooled].T @ rows[layout.pooled],
            rows.T @ rows,
        )

    def _get_level_precision(self, incidence: Incidence, parameters: Parameters) -> LevelPrecision:
        terms = self.model.level_terms
        scales = np.array([parameters[term.name] for term in terms], dtype=float)
        shapes = [parameters[term.rho_site] for term in self.model.autoregressive_terms]
        if (key := np.append(scales, shapes).tobytes()) not in self._precisions:
            self._precisions.clear()
            prior = self.model.build_level_whitening(self.levels, parameters)
            self._precisions[key] = LevelPrecision(incidence, scales[self.levels.terms], prior)
        return self._precisions[key]

    def whiten(self, parameters: Parameters) -> WhitenedRegression:
        """Integrate out the random effects under the covariance in `parameters`."""
        if self._latest and _are_equal(parameters, self._latest[0].parameters):
            return self._latest[0]
        solver, levels = MarginalSolver(self.blocks.layout, build_covariance(self.model.group_terms, parameters)), None
        gram = solver.compute_gram(*self._sufficient_statistics)
        log_determinant = solver.log_determinant + self.whitening.log_determinants.sum()
        if self.incidence:
            precision = self._get_level_precision(self.incidence, parameters)
            levels = SchurComplement(precision, solver, self._sufficient_statistics[0], self.level_products)
            gram, log_determinant = gram - levels.explained_gram, log_determinant + levels.log_determinant
        if self.shift:
            log_determinant -= self.shift.whiten(parameters).gram[-1, -1]
        # The result refers to a copy without this cache, so that no reference cycle keeps old rows in memory.
        self._latest[:] = [WhitenedRegression(self._uncached, parameters, gram, float(log_determinant), solver, levels)]
        return self._latest[0]

    @cached_property
    def _uncached(self) -> WorkingLinearModel:
        return replace(self)


def _are_equal(first: Parameters, second: Parameters) -> bool:
    if first is second or first.keys() != second.keys():
        return first is second
    leaves = jax.tree.leaves(first), jax.tree.leaves(second)
    return len(leaves[0]) == len(leaves[1]) and all(map(np.array_equal, *leaves, strict=True))
