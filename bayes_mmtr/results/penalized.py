"""The part of a `Result` that only a penalised estimate has."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtri

from bayes_mmtr.inference.map.estimate import Candidate, Estimate, RankPosterior
from bayes_mmtr.inference.map.gls_refit import refit_gls
from bayes_mmtr.inference.map.reweighting import with_pseudo_observations
from bayes_mmtr.inference.map.uncertainty import compute_tail_inflation, draw_effects, draw_parameters, to_single_draw
from bayes_mmtr.inference.map.working_model import WorkingLinearModel
from bayes_mmtr.preprocessing.problem import Problem
from bayes_mmtr.preprocessing.training import Training
from bayes_mmtr.results.intervals import TermDistribution
from bayes_mmtr.results.predictor import Predictor, build_predictor, choose_draw_count
from bayes_mmtr.results.result import Result

DEFAULT_TITLE, PAPER_TITLE = "penalised estimate", "the paper's penalised estimate"
MIN_REPORTED_PROBABILITY = 0.1  # of other ranks than those chosen
MAX_LAPLACE_SD = 3.0  # of η given the data; past it the effects are far from normal


@dataclass(frozen=True)
class PenalizedFit:
    """A `Method`."""

    name: str
    converged: bool
    n_iter: int
    factors: list[np.ndarray]  # L_k (Q_k, rank); one zero column at rank 0
    shares: list[np.ndarray]  # (rank,) of each standardised Σ_k's eigenvalues
    term_sd: np.ndarray  # (1 + K + P,)
    lambda_b: float
    lambda_l: float
    ridge: float  # κ
    coef_rates: np.ndarray  # (P1, …, Pd)
    coef_precisions: np.ndarray  # (P1, …, Pd)
    factor_rates: np.ndarray  # (d,)
    tau_guard: float  # ν
    log_likelihood: float
    ebic: float
    tuning: pd.DataFrame
    distribution: TermDistribution | None = None  # these two are not in older files
    ridge_sd: np.ndarray | None = None  # (1 + K + P,) of a ridge's posterior
    # (choices, d + 1) ranks and their probability; −1 for slopes of no known rank
    rank_probabilities: np.ndarray | None = None
    prior_name: str | None = None  # of a `GaussianPrior` that was given as the penalty

    @property
    def title(self) -> str:
        if self.prior_name:
            return f"{self.name}, with the {self.prior_name} prior on B"
        return self.name + ", with a ridge penalty on a dense B" * bool(self.ridge)

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(int(L.any(axis=0).sum()) for L in self.factors)

    @property
    def slope_probability(self) -> float:
        if self.rank_probabilities is None:
            return float(any(self.ranks))
        return float(self.rank_probabilities[self.rank_probabilities[:, 0] != 0, -1].sum())

    @property
    def criterion(self) -> str:
        """The column of `tuning` that made the choice."""
        return "cv_deviance" if "cv_deviance" in self.tuning else "ebic"

    @property
    def score_name(self) -> str:
        """Of `ebic`. Older files, which have no `distribution`, were all scored by the EBIC."""
        return "EBIC" if self.distribution is None or self.name == PAPER_TITLE else "evidence score"

    @property
    def penalties(self) -> str:
        on_b = f"ridge = {self.ridge:.3g}" if self.ridge else f"lambda_b = {self.lambda_b:.3g}"
        return f"{on_b} and lambda_l = {self.lambda_l:.3g}"

    def covariance_draws(self, mode: int) -> np.ndarray:
        L = self.factors[mode]
        return (L @ L.T)[None][: self.ranks[mode]]

    def _get_distribution(self, predictor: Predictor) -> TermDistribution:
        return self.distribution or TermDistribution.from_selected_draws(
            predictor.beta, predictor.draws.beta, self.term_sd
        )

    def contrasts(self, predictor: Predictor, weights: sparse.csr_array, level: float) -> pd.DataFrame:
        if self.distribution is None and not self.ridge:
            warnings.warn(
                "This file is from a version whose intervals took the entries that were not selected to be exactly 0, "
                "so these are too narrow. Fit again.",
                stacklevel=2,
            )
        return self._get_distribution(predictor).compute_intervals(weights, level)

    def term_table(self, predictor: Predictor, level: float, x_matters: bool) -> pd.DataFrame:
        beta = predictor.beta
        table = self._get_distribution(predictor).compute_intervals(sparse.eye_array(len(beta), format="csr"), level)
        table = table.where(table["sd"] > 0, axis=0)
        sd = self.term_sd if self.ridge_sd is None else self.ridge_sd
        selected = np.abs(beta) > ndtri((1 + level) / 2) * sd if self.ridge else beta != 0
        # A penalty that was tuned to the data can keep entries by chance, above all where few groups carry them.
        selected[1 + len(predictor.schema.terms) :] &= x_matters
        unshrunk = np.nan if np.allclose(table["estimate"].fillna(0), beta, rtol=1e-9, atol=0) else table["estimate"]
        return table.assign(estimate=beta, unshrunk=unshrunk, selected=selected)

    def selection_rule(self, level: float) -> str:
        return f"selected entries whose {level:.0%} interval excludes zero"

    def variance_shares(self, level: float) -> pd.DataFrame:
        rows = [(k, s, share) for k, shares in enumerate(self.shares, 1) for s, share in enumerate(shares, 1)]
        return pd.DataFrame(rows, columns=["mode", "component", "share"]).set_index(["mode", "component"])

    def rank_marginals(self) -> list[np.ndarray]:
        return []

    def close_ranks(self) -> list[tuple[tuple[int, ...], float]]:
        rows = (
            []
            if self.rank_probabilities is None
            else sorted(self.rank_probabilities.tolist(), key=lambda row: -row[-1])
        )
        pairs = [(tuple(map(int, ranks)), probability) for *ranks, probability in rows if min(ranks) > 0]
        return [
            (ranks, probability)
            for ranks, probability in pairs
            if ranks != self.ranks and probability > MIN_REPORTED_PROBABILITY
        ]

    def describe_convergence(self) -> list[str]:
        criterion, tried = "CV" if self.criterion == "cv_deviance" else self.score_name, len(self.tuning)
        return [
            f" after {self.n_iter} iterations",
            self.penalties + f", the best of {tried} pairs by {criterion}" * (tried > 1) + ".",
            f"Log likelihood {self.log_likelihood:,.2f}, {self.score_name} {self.ebic:,.2f}.",
        ]


def compute_eigenvalue_shares(factors: list[np.ndarray], z_weights: tuple[np.ndarray, ...]) -> list[np.ndarray]:
    """Return the shares for each Σ_k on the standardised scale, for factors in the user's units."""
    scaled = [L[weights > 0] / weights[weights > 0, None] for L, weights in zip(factors, z_weights, strict=True)]
    return [np.linalg.svd(L, compute_uv=False) ** 2 / (L**2).sum() if L.any() else np.zeros(0) for L in scaled]


def build_tuning_table(candidates: list[Candidate], problem: Problem) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "lambda_b": penalties.lambda_b,
            "lambda_l": penalties.lambda_l,
            "ridge": penalties.ridge,
            "entries": np.count_nonzero(estimate.beta[problem.unpenalized_count :]),
            **{f"rank{k}": rank for k, rank in enumerate(estimate.get_ranks(len(problem.z_shape)), 1)},
            "tau2": estimate.tau**2,
            "log_likelihood": -estimate.nll,
            "ebic": score,
        }
        for penalties, estimate, score, _ in candidates
    )


def _tabulate_rank_posterior(posterior: RankPosterior, axis_count: int) -> np.ndarray:
    ranks = [estimate.get_ranks(axis_count) for estimate in posterior.estimates]
    return np.column_stack([[*ranks, [-1] * axis_count], [*posterior.probabilities, posterior.unlocated_probability]])


def _compute_nll(problem: Problem, estimate: Estimate) -> float:
    """Under the Laplace approximation, leave out the shift that only steers β."""
    if not ((pseudo := estimate.weighting.pseudo_observations) and pseudo.is_laplace):
        return float(estimate.nll)
    at_mode = with_pseudo_observations(problem.data, estimate, pseudo.eta, 0 * pseudo.eta, True)
    return (
        WorkingLinearModel.from_estimate(problem, at_mode).whiten(estimate.parameters).compute_nll(estimate.beta, 1.0)
    )


def _describe_problems(estimate: Estimate) -> list[str]:
    notices = [f"AECM did not converge in {estimate.iteration_count} iterations. Raise max_iter, or tol."] * (
        not estimate.converged
    )
    pseudo = estimate.weighting.pseudo_observations
    if pseudo and pseudo.is_laplace and (sd := np.sqrt(np.median(pseudo.variances))) > MAX_LAPLACE_SD:
        notices.append(
            f"A typical row's random effects are known only to an SD of {sd:.3g} on the link's scale. The Laplace "
            "approximation, which a fit with no penalties uses, then overstates their variance. Use MMTR() or "
            "BayesianMMTR()."
        )
    return notices


def build_penalized_result(
    training: Training,
    problem: Problem,
    chosen: Candidate,
    name: str,
    prior_name: str | None,
    factor_rates: np.ndarray,
    tuning: pd.DataFrame,
) -> Result:
    """Return the record of the `chosen` candidate."""
    (penalties, estimate, score, rank_posterior), scaling, tau = chosen, training.scaling, chosen.estimate.tau
    ranks, max_ranks = estimate.get_ranks(len(problem.z_shape)), problem.max_ranks
    factors = (
        list(scaling.unscale_factors(estimate.slopes))
        if estimate.slopes
        else [np.zeros((size, 1)) for size in problem.z_shape]
    )

    def unscale_rates(rates: np.ndarray, power: int) -> np.ndarray:
        units = np.abs(scaling.weight) ** power
        rates = np.divide(scaling.expand_columns(rates), units, out=np.full(len(units), np.inf), where=units != 0)
        return rates[1 + len(training.schema.terms) :].reshape(training.schema.x_shape)

    working = WorkingLinearModel.from_estimate(problem, estimate)
    # With no penalties the variances stay those of maximum likelihood, as in lme4.
    refit = refit_gls(
        problem,
        working,
        estimate,
        estimate.beta != 0,
        penalties,
        bool(penalties.lambda_b or penalties.lambda_l or penalties.ridge),
    )
    keeps_posterior = penalties.ridge and refit.shrinks and not penalties.structure
    distribution = TermDistribution.from_gls_refit(refit, scaling, estimate.beta if keeps_posterior else None)
    error_root = refit.compute_error_root(estimate, problem.row_count)
    method = PenalizedFit(
        name=name,
        prior_name=prior_name,
        converged=bool(estimate.converged),
        n_iter=estimate.iteration_count,
        factors=factors,
        shares=compute_eigenvalue_shares(factors, scaling.z_weights),
        term_sd=np.linalg.norm(distribution.roots[0], axis=0) / np.sqrt(distribution.data_shares),
        lambda_b=penalties.lambda_b,
        lambda_l=penalties.lambda_l,
        ridge=penalties.ridge,
        coef_rates=unscale_rates(problem.row_count * penalties.lambda_b * penalties.weights / tau, 1),
        coef_precisions=unscale_rates(
            penalties.build_ridge_matrix().diagonal()[:-1] / tau**2
            if penalties.structure
            else penalties.ridge * (penalties.weights > 0) / tau**2,
            2,
        ),
        factor_rates=factor_rates,
        tau_guard=penalties.tau_power + penalties.compute_ridge_squares(estimate.beta) / tau**2,
        log_likelihood=-_compute_nll(problem, estimate),
        ebic=score,
        tuning=tuning,
        distribution=distribution,
        rank_probabilities=rank_posterior and _tabulate_rank_posterior(rank_posterior, len(ranks)),
        ridge_sd=np.linalg.norm(scaling.unscale_differences(error_root), axis=0) if penalties.ridge else None,
    )
    count = choose_draw_count(training, estimate.model, ranks if problem.blocks.is_large else max_ranks)
    inflation, point = compute_tail_inflation(problem, working, estimate, penalties), to_single_draw(estimate)
    draws = draw_parameters(
        problem, working, estimate, rank_posterior, error_root, inflation, count, np.random.default_rng(0)
    )
    predictor = build_predictor(
        training,
        estimate.model,
        draws,
        point,
        draw_effects(problem, working, estimate, draws, np.random.default_rng(0)),
    )
    notices = _describe_problems(estimate) + training.describe_max_ranks(max_ranks, np.equal(ranks, max_ranks).tolist())
    return Result.from_fit(training, problem, method, predictor, point, max_ranks, notices, refit)
