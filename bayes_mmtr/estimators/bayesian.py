"""`BayesianMMTR`: the full posterior."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr
from joblib import effective_n_jobs

from bayes_mmtr.estimators.base import TraceRegressor, define_fitted_attribute
from bayes_mmtr.inference.mcmc.initialization import PriorSettings, fill_default_scales, fit_rough_estimate
from bayes_mmtr.inference.mcmc.runner import Runner, SamplerOptions, compile_in_background
from bayes_mmtr.model.families import Family
from bayes_mmtr.model.priors import PRIORS, CoefficientPrior
from bayes_mmtr.model.terms import RandomTerm
from bayes_mmtr.model.terms.kronecker.prior import DEFAULT_SLOPE_SCALE
from bayes_mmtr.preprocessing.arrays import to_numeric_array
from bayes_mmtr.preprocessing.limits import validate_fit_memory
from bayes_mmtr.preprocessing.schema import Rows, Schema
from bayes_mmtr.preprocessing.settings import validate_choice, validate_level, validate_number
from bayes_mmtr.preprocessing.specification import ModelOptions
from bayes_mmtr.preprocessing.training import Training, prepare_training, read_max_ranks
from bayes_mmtr.results import groups, predictive
from bayes_mmtr.results.numpyro_model import build_numpyro_model
from bayes_mmtr.results.posterior import Posterior, build_posterior_result, diagnose_draws
from bayes_mmtr.results.result import Result


def spawn_generators(random_state: Any, count: int) -> list[np.random.Generator]:
    """Return `count` independent generators. A RandomState cannot spawn, so it draws their seed."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**32, size=4, dtype=np.uint32)
    return np.random.default_rng(random_state).spawn(count)


class BayesianMMTR(TraceRegressor):
    """The posterior of mixed model trace regression, ranks included, with the random effects integrated out.

    Args:
        prior: On B's entries: "laplace", "spike-slab", which also gives inclusion probabilities, or a
            `bayes_mmtr.model.GaussianPrior`. With more terms than rows "laplace" gains the spike, with a notice.
        chains: The number of chains. They start dispersed, at different ranks.
        warmup: Warm-up draws per chain.
        draws: Exactly this many draws per chain. By default it takes 1000, then samples on until R-hat ≤ 1.01
            and the bulk and tail ESS are at least 400 (200 for the ranks).
        max_draws: The budget per chain for sampling on, and for redrawing after divergences.
        target_accept: NUTS's first acceptance target. It is raised if the chains diverge, and eased a little if they
            are slow and never do.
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
        rank_prior: Weights of the ranks 0, 1, 2, …. By default rank 0 has 1/4, and past rank 1 each has a third
            of the one below.
        coef_scale: The scale of the InverseGamma(1, ·) prior on the Laplace scale of B's standardised entries.
        fixed_scale: The prior SD of the intercept and the standardised covariates' coefficients.
        residual_scale: The prior median of the total SD about the population mean.
            These three are in y's units, and by default come from the data.
        slope_scale: The prior median of the random slopes' SD over the noise SD, which is taken as 1.81 for a logit
            link and 1 for a log link.
        cluster_scale: The scale of the half-normal prior on each further factor's SD, in y's units.
        intercept_scale: The scale of the prior on the random intercept's SD over the noise SD.
        intercept: Whether to fit an intercept.
        random_intercept: Whether each group has an intercept of its own.
        standardize: Whether to scale X and Z first, so that the priors do not depend on their units.
        random_state: Seeds the chains.
        n_jobs: Threads for the chains. The draws do not depend on it.
        progress: Whether to show a progress bar; by default, only on a terminal.
    """

    saved_name = "BayesianMMTR"
    prior_ = define_fitted_attribute(
        "method.settings.coefficient_prior.name", "The prior on B: `prior`, or the spike with more terms than rows."
    )
    rank_prior_ = define_fitted_attribute(
        "method.rank_prior", "For each axis, the prior probabilities of its ranks from 0."
    )
    diagnostics_ = define_fitted_attribute(
        "method.diagnostics", "The worst R-hat and ESS, the divergences, restarts and each step's acceptance."
    )

    def __init__(
        self,
        prior: str | CoefficientPrior = "laplace",
        chains: int = 4,
        warmup: int = 200,
        draws: int | None = None,
        *,
        max_draws: int = 30_000,
        target_accept: float = 0.8,
        max_rank: int | Sequence[int] | None = None,
        rank_prior: Sequence[float] | None = None,
        coef_scale: float | None = None,
        fixed_scale: float | None = None,
        residual_scale: float | None = None,
        slope_scale: float = DEFAULT_SLOPE_SCALE,
        intercept_scale: float = 1.0,
        cluster_scale: float | None = None,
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
        random_state: int | None = 0,
        n_jobs: int | None = -1,
        progress: bool | None = None,
    ) -> None:
        self.prior, self.chains, self.warmup, self.draws = prior, chains, warmup, draws
        self.max_draws, self.target_accept = max_draws, target_accept
        self.max_rank, self.rank_prior = max_rank, rank_prior
        self.coef_scale, self.fixed_scale, self.residual_scale = coef_scale, fixed_scale, residual_scale
        self.slope_scale, self.intercept_scale, self.cluster_scale = slope_scale, intercept_scale, cluster_scale
        self.intercept, self.random_intercept, self.standardize = intercept, random_intercept, standardize
        self.family, self.shared_matrix, self.serial, self.group_noise = family, shared_matrix, serial, group_noise
        self.diffuse_slopes, self.random_slopes, self.terms = diffuse_slopes, random_slopes, terms
        self.white_noise, self.time_effect, self.row_effect = white_noise, time_effect, row_effect
        self.random_state, self.n_jobs, self.progress = random_state, n_jobs, progress

    def _validate_settings(self) -> None:
        super()._validate_settings()
        if isinstance(self.prior, CoefficientPrior):
            self.prior.validate_sampler()
        else:
            validate_choice("prior", self.prior, tuple(PRIORS))
        validate_number("chains", self.chains, 1, integer=True)
        validate_number("warmup", self.warmup, 1, integer=True)
        validate_number("max_draws", self.max_draws, 8, integer=True)
        validate_level(self.target_accept, "target_accept")
        if self.draws is not None:
            validate_number("draws", self.draws, 8, integer=True)
        for name in ("coef_scale", "fixed_scale", "residual_scale", "slope_scale", "intercept_scale", "cluster_scale"):
            if getattr(self, name) is not None or name in ("slope_scale", "intercept_scale"):
                validate_number(name, getattr(self, name), 0, strict=True)
        if self.rank_prior is not None:
            weights = to_numeric_array(self.rank_prior, "rank_prior")
            if weights.ndim != 1 or not np.isfinite(weights).all() or (weights < 0).any() or not weights.any():
                raise ValueError(f"rank_prior must be weights ≥ 0 for the ranks 0, 1, 2, …, not {self.rank_prior!r}.")

    def _prepare_training(self, schema: Schema, rows: Rows, options: ModelOptions) -> Training:
        max_rank: Any = self.max_rank
        if self.rank_prior is not None:
            highest = np.flatnonzero(self.rank_prior)[-1]
            max_rank = highest if max_rank is None else np.minimum(read_max_ranks(max_rank, schema.z_shape), highest)
        draw_count = self.chains * self._get_sampler_options().requested_draws
        return prepare_training(schema, rows, max_rank, self._get_scaling_options(), options, draw_count)

    def _get_sampler_options(self) -> SamplerOptions:
        return SamplerOptions(self.warmup, self.draws, self.max_draws, self.target_accept)

    def _get_prior_settings(self) -> PriorSettings:
        settings = PriorSettings(**{name: getattr(self, name) for name in PriorSettings._fields})
        return settings._replace(rank_prior=None if self.rank_prior is None else np.array(self.rank_prior, float))

    def _fit(self, training: Training) -> Result:
        problem, options, requested = training.build_problem(), self._get_sampler_options(), self._get_prior_settings()
        with compile_in_background(problem, requested, self.n_jobs):
            problem, rough = fit_rough_estimate(problem)
        settings = fill_default_scales(problem, rough, requested)
        notices = [
            "With more terms than rows, a Laplace prior alone would interpolate y. "
            "The fit adds a spike at zero to it, as prior='spike-slab' does."
        ] * (settings.prior != requested.prior)
        diagnose = partial(diagnose_draws, training, thread_count=effective_n_jobs(self.n_jobs))
        runner = Runner(
            problem, options, diagnose, partial(validate_fit_memory, training.schema, np.bincount(training.codes))
        )
        with self._create_progress_bar(
            "Sampling", " draws", self.chains * (options.warmup + options.requested_draws)
        ) as bar:
            run = runner.sample(rough, settings, spawn_generators(self.random_state, self.chains), self.n_jobs, bar)
        return build_posterior_result(training, problem, rough, run, settings, self.draws is not None, notices)

    @property
    def _posterior(self) -> Posterior:
        return cast(Posterior, self.result_.method)

    @property
    def idata_(self) -> xr.DataTree:
        """The draws, for ArviZ. Groups that you add to it are kept."""
        return self._posterior.idata

    @idata_.setter
    def idata_(self, idata: xr.DataTree) -> None:
        self._set_result(replace(self.result_, method=replace(self._posterior, idata=idata)))

    @property
    def prior_scales_(self) -> dict[str, float]:
        """The scales of the priors that were used."""
        return self._posterior.settings.get_scales()

    @property
    def rank_probabilities_(self) -> list[np.ndarray]:
        """For each axis, the posterior probabilities of its ranks from 0."""
        return [probabilities for probabilities, _ in self._posterior.rank_marginals()]

    @property
    def rank_mcse_(self) -> list[np.ndarray]:
        """Their Monte Carlo errors."""
        return [errors for _, errors in self._posterior.rank_marginals()]

    @property
    def inclusion_probabilities_(self) -> np.ndarray:
        """In B's shape, the probability that each entry is not zero. It needs the spike-and-slab prior."""
        if self._posterior.inclusion is None:
            raise AttributeError("inclusion_probabilities_ needs prior='spike-slab'.")
        return self._posterior.inclusion.copy()

    def rank_table(self) -> pd.DataFrame:
        """The joint probability of each combination of ranks that was drawn, likeliest first, with its error."""
        return self._posterior.rank_table()

    def select(self, fdr: float = 0.05) -> np.ndarray:
        """In B's shape, the most entries whose expected false discovery rate is at most `fdr`.

        An entry that is more likely absent than present is never selected.
        """
        validate_level(fdr, "fdr")
        return self._posterior.select(fdr)

    def get_numpyro_model(self) -> Callable[[], None]:
        """Return the fitted model as a NumPyro function of no arguments, with the training y observed.

        It has the fit's family, terms and prior scales, and its random effects are sites. `B`, `tau`, `rank1` and the
        variances are deterministic sites in your units, named as in `idata_`. Run it with 64-bit JAX.
        """
        return build_numpyro_model(self.result_, self._posterior)

    def group_draws(self) -> xr.DataTree:
        """Draws of what `group_table` and `components` report, for ArviZ: `group_intercept`, `group_coef` and `score`.

        They are the few hundred that the fit keeps for its intervals, spread over all chains and given as one.
        """
        return groups.build_group_draws(self.result_)

    def log_likelihood(self, by: str = "row") -> xr.DataTree:
        """Pointwise log likelihoods, as a DataTree for ArviZ's `loo` and `compare`.

        By "row" they score a new row of a known group, and by "group" a new group.
        """
        validate_choice("by", by, ("row", "group"))
        return predictive.compute_log_likelihood(self.result_, self._posterior, by)

    def loo(self, by: str = "row") -> Any:
        """ArviZ's leave-one-out estimate, leaving out one "row" or one "group"."""
        return arviz_stats.loo(self.log_likelihood(by), pointwise=True)

    def posterior_predictive(
        self, draws: int = 200, new_groups: bool = False, random_state: int | None = 0
    ) -> xr.DataTree:
        """Replicates of y beside the observed y: from the same groups, or from `new_groups` with the same X and Z."""
        validate_number("draws", draws, 1, integer=True)
        rng = np.random.default_rng(random_state)
        return predictive.draw_posterior_predictive(self.result_, self._posterior, draws, new_groups, rng)

    def prior_predictive(self, draws: int = 200, random_state: int | None = 0) -> xr.DataTree:
        """Draws of the parameters from their prior, and of y given them, beside the observed y."""
        validate_number("draws", draws, 1, integer=True)
        return predictive.draw_prior_predictive(
            self.result_, self._posterior, draws, np.random.default_rng(random_state)
        )
