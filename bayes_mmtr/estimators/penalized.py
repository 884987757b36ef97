"""`MMTR`: the penalised estimate."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bayes_mmtr.estimators.base import TraceRegressor, define_fitted_attribute
from bayes_mmtr.estimators.presets import PRESETS, DefaultPreset, PaperPreset
from bayes_mmtr.inference.map.cross_validation import (
    DEFAULT_FOLD_COUNT,
    cross_validate,
    draw_folds,
    list_splitter_folds,
)
from bayes_mmtr.inference.map.estimate import PenaltyGrids, find_best_candidate
from bayes_mmtr.model.families import Family
from bayes_mmtr.model.priors import GaussianPrior
from bayes_mmtr.model.terms import RandomTerm
from bayes_mmtr.preprocessing.schema import Rows, Schema
from bayes_mmtr.preprocessing.settings import validate_choice, validate_number
from bayes_mmtr.preprocessing.specification import ModelOptions
from bayes_mmtr.preprocessing.training import Training, prepare_training
from bayes_mmtr.results.penalized import build_penalized_result, build_tuning_table
from bayes_mmtr.results.result import Result

type Penalty = float | Sequence[float] | np.ndarray | None


def _read_grid(name: str, penalty: Penalty) -> np.ndarray | None:
    if penalty is None:
        return None
    values = np.asarray(penalty, dtype=object).ravel()
    for value in values if len(values) else [penalty]:
        validate_number(name, value, 0)
    return np.unique(values.astype(np.float64))


class MMTR(TraceRegressor):
    """Mixed model trace regression by penalised AECM: a sparse B, and low-rank separable random slopes.

    The fit is a mode of `bayes_mmtr.model.mmtr_model` under the penalty priors whose rates it reports.

    Args:
        lambda_b: The lasso penalty on B, on the standardised scale. A sequence is a grid, and None tunes it.
        lambda_l: The same for the columns of the factors. At 0 nothing is selected: the ranks stay at `max_rank`.
        penalty: On B: "lasso", or "ridge", which keeps every entry and suits dense signals such as images.
            "auto" takes the ridge where the evidence for it is very strong, and the lasso if `lambda_b` is given.
            A `bayes_mmtr.model.GaussianPrior` gives a ridge with that prior's covariance.
        family: "normal", "student", "binomial", "poisson" or "negative-binomial", or a `bayes_mmtr.model.Family`.
            "auto" takes the binomial for a 0/1 response or with `trials`, and otherwise lets the evidence choose.
        shared_matrix: Whether rows with the same X share an effect that X does not explain.
        serial: Whether a group's neighbouring rows are correlated: by AR(1) residuals, or for a family with a link by
            an AR(1) effect. Giving `time` turns it on.
        white_noise: Whether a normal or Student t response has independent noise beside that serial correlation.
        time_effect: Whether all groups share an AR(1) effect of `time`, or of a factor of dates in `clusters`.
        row_effect: Whether each row has an effect of its own, as for overdispersed binomial trials.
        group_noise: Whether each group's noise has a scale of its own.
        diffuse_slopes: Whether the slopes have an isotropic component. The ranks count the components beyond it.
        random_slopes: A dict from "groups" or a key of `clusters` to the covariates that have random slopes by it, and
            "X" for isotropic slopes on Z; or False. "auto" adds any of these terms where the evidence is very strong.
        terms: Further random terms, as `bayes_mmtr.model.RandomTerm` objects.
        max_rank: The maximum rank, one number or one per axis; 0 means no random slopes. By default it starts
            at 5 and grows when the data ask.
        intercept: Whether to fit an unpenalised intercept.
        random_intercept: Whether each group has an intercept of its own.
        standardize: Whether to scale X and Z first, so that the fit does not depend on their units.
        criterion: "ebic", or "cv" to choose the penalties by the marginal likelihood of held-out groups and levels.
        cv: The number of folds, or a scikit-learn splitter, which is given the groups.
        max_iter: The most iterations in the final fit.
        tol: It stops when an iteration moves the covariance by less than this, relatively.
        random_state: Seeds the folds, and the start of `MMTR.paper()`. The default fit uses no random numbers.
        n_jobs: Workers for folds and for the paper's grid, through joblib.
        progress: Whether to show progress bars; by default, only on a terminal.
        preset, init: Set by `MMTR.paper()`.
    """

    saved_name = "MMTR"
    factors_ = define_fitted_attribute("method.factors", "The paper's L_k.")
    lambda_b_ = define_fitted_attribute("method.lambda_b", "The chosen lasso penalty; 0 under the ridge.")
    lambda_l_ = define_fitted_attribute("method.lambda_l", "The chosen penalty on the factors' columns.")
    ridge_ = define_fitted_attribute("method.ridge", "The chosen ridge penalty; 0 under the lasso.")
    tuning_ = define_fitted_attribute("method.tuning", "Every pair of penalties that was tried.")
    n_iter_ = define_fitted_attribute("method.n_iter", "The final fit's iterations.")
    log_likelihood_ = define_fitted_attribute("method.log_likelihood", "With the random effects integrated out.")
    ebic_ = define_fitted_attribute("method.ebic", "The fit's score in `tuning_`.")
    coef_rates_ = define_fitted_attribute("method.coef_rates", "The rates of the Laplace priors on B, in its units.")
    coef_precisions_ = define_fitted_attribute(
        "method.coef_precisions", "The precisions of the normal priors on B, in its units."
    )
    factor_rates_ = define_fitted_attribute(
        "method.factor_rates", "The rates of the priors on the standardised factors' columns."
    )
    tau_guard_ = define_fitted_attribute("method.tau_guard", "ν, in the prior p(τ) ∝ τ^ν.")
    term_sd_ = define_fitted_attribute("method.term_sd", "The standard errors of [intercept, covariates, vec B].")

    def __init__(
        self,
        lambda_b: Penalty = None,
        lambda_l: Penalty = None,
        *,
        penalty: str | GaussianPrior = "auto",
        max_rank: int | Sequence[int] | None = None,
        family: str | Family = "auto",
        terms: Sequence[RandomTerm] = (),
        shared_matrix: bool | str = "auto",
        serial: bool | str = "auto",
        group_noise: bool | str = "auto",
        diffuse_slopes: bool | str = "auto",
        random_slopes: Mapping[str, Sequence[str]] | bool | str = "auto",
        white_noise: bool | str = "auto",
        time_effect: bool | str = "auto",
        row_effect: bool | str = "auto",
        intercept: bool = True,
        random_intercept: bool = True,
        standardize: bool = True,
        criterion: str = "ebic",
        cv: Any = DEFAULT_FOLD_COUNT,
        max_iter: int = 1000,
        tol: float = 1e-9,
        random_state: int | None = 0,
        n_jobs: int | None = -1,
        progress: bool | None = None,
        preset: str | None = None,
        init: Sequence[Any] | None = None,
    ) -> None:
        self.lambda_b, self.lambda_l, self.penalty, self.max_rank = lambda_b, lambda_l, penalty, max_rank
        self.intercept, self.random_intercept, self.standardize = intercept, random_intercept, standardize
        self.criterion, self.cv, self.max_iter, self.tol = criterion, cv, max_iter, tol
        self.family, self.shared_matrix, self.serial, self.group_noise = family, shared_matrix, serial, group_noise
        self.diffuse_slopes, self.random_slopes, self.terms = diffuse_slopes, random_slopes, terms
        self.white_noise, self.time_effect, self.row_effect = white_noise, time_effect, row_effect
        self.random_state, self.n_jobs, self.progress = random_state, n_jobs, progress
        self.preset, self.init = preset, init

    @classmethod
    def paper(
        cls,
        lambda_b: Penalty = None,
        lambda_l: Penalty = None,
        init: Sequence[Any] | None = None,
        max_rank: int | Sequence[int] | None = None,
        max_iter: int = 1000,
        tol: float = 1e-3,
        random_state: int | None = 0,
        **settings: Any,
    ) -> MMTR:
        """The estimator of Hultman and Srivastava (2025), exactly as their R package computes it.

        It has no intercepts and no standardising, starts from `init=[L1, L2]` or from random factors with
        ⌈log Q_k⌉ columns, and stops when the negative log likelihood moves by less than `tol`.
        `settings` takes `criterion`, `cv`, `n_jobs` and `progress`.
        """
        fixed: dict[str, Any] = {"intercept": False, "random_intercept": False, "standardize": False, "preset": "paper"}
        given: dict[str, Any] = {
            "init": init,
            "max_rank": max_rank,
            "max_iter": max_iter,
            "tol": tol,
            "random_state": random_state,
        }
        return cls(lambda_b, lambda_l, **(fixed | given | settings))

    def _validate_settings(self) -> None:
        super()._validate_settings()
        validate_choice("criterion", self.criterion, ("ebic", "cv"))
        validate_choice("preset", self.preset, tuple(PRESETS))
        if not hasattr(self.cv, "get_n_splits"):
            validate_number("cv", self.cv, 2, integer=True)
        validate_number("max_iter", self.max_iter, 1, integer=True)
        validate_number("tol", self.tol, 0)
        if not isinstance(self.penalty, GaussianPrior):
            validate_choice("penalty", self.penalty, ("auto", "lasso", "ridge"))
        self._get_grids()
        self._get_preset()
        if self.penalty not in ("auto", "lasso") and self.lambda_b is not None:
            raise ValueError(f"penalty={self.penalty!r} tunes its own penalty. lambda_b belongs to the lasso.")

    def _get_preset(self) -> DefaultPreset | PaperPreset:
        return PRESETS[self.preset](self.get_params())

    def _get_grids(self) -> PenaltyGrids:
        penalty = self.penalty if self.lambda_b is None else "lasso"
        return PenaltyGrids(_read_grid("lambda_b", self.lambda_b), _read_grid("lambda_l", self.lambda_l), penalty)

    def _prepare_training(self, schema: Schema, rows: Rows, options: ModelOptions) -> Training:
        return prepare_training(
            schema, rows, self._get_preset().get_max_rank(schema), self._get_scaling_options(), options
        )

    def _get_model_options(self) -> ModelOptions:
        """With no penalties it stays lme4's fit."""
        is_unpenalized = all(grid is not None and not grid.any() for grid in self._get_grids()[:2])
        return (
            super()
            ._get_model_options()
            ._replace(selects_automatically=self._get_preset().selects_automatically and not is_unpenalized)
        )

    def _fit(self, training: Training) -> Result:
        preset, grids = self._get_preset(), self._get_grids()
        problem, strategy = training.build_problem(preset.noise_floor), preset.build_strategy(training)
        n_jobs = 1 if problem.blocks.is_sharded else self.n_jobs
        with self._create_progress_bar("Tuning", " fits") as bar:
            problem, candidates = strategy.search(problem, grids, n_jobs, bar.update)
        tuning, scored = build_tuning_table(candidates, problem), candidates
        if self.criterion == "cv":
            if hasattr(self.cv, "get_n_splits"):
                folds = list_splitter_folds(self.cv, training.rows.X, training.rows.y, training.codes)
            else:
                folds = draw_folds(problem, self.cv, np.random.default_rng(self.random_state))
            with self._create_progress_bar("Cross-validating", " folds", len(folds)) as bar:
                tuning["cv_deviance"] = cross_validate(
                    problem, candidates, grids.penalty, folds, strategy, n_jobs, bar.update
                )
            scored = [each._replace(score=score) for each, score in zip(candidates, tuning["cv_deviance"], strict=True)]
        best = find_best_candidate(scored)
        tuning["chosen"] = [candidate is best for candidate in scored]
        chosen = strategy.finalize(problem, grids, candidates[tuning["chosen"].argmax()])
        return build_penalized_result(
            training,
            problem,
            chosen,
            preset.title,
            getattr(grids.penalty, "name", None),
            strategy.compute_factor_rates(problem, chosen),
            tuning,
        )
