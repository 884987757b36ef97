"""The file schema: each kind of record, its class, and its keys. docs/saved-fits.md describes the format.

A key is written "key", or "key:attribute" where the attribute has another name. Renaming an attribute therefore never
changes a file. A key that a file lacks takes the attribute's default.
"""

from typing import Any, NamedTuple

from bayes_mmtr.inference.map.cluster_robust import ClusterCovariance
from bayes_mmtr.inference.map.gls_refit import SatterthwaiteApproximation
from bayes_mmtr.inference.mcmc.convergence import Convergence, KernelDiagnostics
from bayes_mmtr.inference.mcmc.effects_chain import EffectsDiagnostics
from bayes_mmtr.inference.mcmc.initialization import PriorSettings
from bayes_mmtr.inference.mcmc.runner import Restart
from bayes_mmtr.linalg.factors import DiagonalFactor, KroneckerFactor
from bayes_mmtr.model.draws import ParameterDraws, RandomEffects
from bayes_mmtr.model.model import Model
from bayes_mmtr.preprocessing.arrays import Axis
from bayes_mmtr.preprocessing.covariates import Covariate
from bayes_mmtr.preprocessing.designs import DesignScaling
from bayes_mmtr.preprocessing.schema import Schema
from bayes_mmtr.preprocessing.shared_matrices import MatrixNeighborhoods
from bayes_mmtr.preprocessing.training import ScalingOptions
from bayes_mmtr.results.checks import Check
from bayes_mmtr.results.findings import Findings
from bayes_mmtr.results.forecasts import States
from bayes_mmtr.results.intervals import RobustIntervals, TermDistribution
from bayes_mmtr.results.joint_tests import GlsEstimate, JointTests
from bayes_mmtr.results.kept_rows import StoredRows
from bayes_mmtr.results.penalized import PenalizedFit
from bayes_mmtr.results.posterior import Posterior
from bayes_mmtr.results.predictor import Predictor
from bayes_mmtr.results.result import Result
from bayes_mmtr.results.variances import Variances


class RecordType(NamedTuple):
    cls: Any
    keys: str

    @property
    def attributes(self) -> dict[str, str]:
        """The attributes' names by key."""
        return {entry.partition(":")[0]: entry.rpartition(":")[2] for entry in self.keys.split()}

    def build(self, fields: dict[str, Any]) -> Any:
        return self.cls(**{self.attributes[key]: value for key, value in fields.items()})

    def read(self, record: Any) -> dict[str, Any]:
        return {key: getattr(record, attribute) for key, attribute in self.attributes.items()}


RECORD_TYPES = {
    "result": RecordType(
        Result,
        "method predictor options variances findings max_rank group_sizes x_scales notices kept:stored_rows source "
        "tests checks robust",
    ),
    "penalised": RecordType(
        PenalizedFit,
        "name converged n_iter factors shares term_sd lambda_b lambda_l ridge coef_rates coef_precisions factor_rates "
        "tau_guard log_likelihood ebic tuning law:distribution ridge_sd rank_odds:rank_probabilities prior_name",
    ),
    "posterior": RecordType(
        Posterior, "idata converged verdict:convergence restarts settings rank_prior inclusion kernels effects"
    ),
    "predictor": RecordType(
        Predictor,
        "schema model designs levels beta draws point effects noise_mean default_weight last_states neighborhoods "
        "last_times",
    ),
    "states": RecordType(States, "times means draws"),
    "matrix neighborhoods": RecordType(MatrixNeighborhoods, "projection centers radius"),
    "model": RecordType(Model, "family terms"),
    "design": RecordType(DesignScaling, "indices center multipliers weights norm"),
    "parameter draws": RecordType(ParameterDraws, "beta tau covariance auxiliary"),
    "kronecker factor": RecordType(KroneckerFactor, "columns matrices"),
    "diagonal factor": RecordType(DiagonalFactor, "columns scales rank"),
    "random effects": RecordType(RandomEffects, "means latent log_scales"),
    "options": RecordType(ScalingOptions, "intercept random_intercept standardize"),
    "variances": RecordType(Variances, "noise intercept slopes effect clusters diffuse terms"),
    "findings": RecordType(Findings, "selected estimates downweighted_rows matrix_rows"),
    "rows": RecordType(StoredRows, "X Z W y groups clusters numbers checksums"),
    "schema": RecordType(Schema, "x_axes z_axes separate_z covariates needs factors response_labels has_dates"),
    "axis": RecordType(Axis, "size name labels"),
    "covariate": RecordType(Covariate, "name levels reference"),
    "convergence": RecordType(Convergence, "max_rhat min_ess min_tail_ess min_rank_ess diverging"),
    "kernel diagnostics": RecordType(KernelDiagnostics, "acceptance_rate solver_residual"),
    "effects diagnostics": RecordType(EffectsDiagnostics, "sweeps_per_draw autocorrelation solver_residual"),
    "restart": RecordType(Restart, "reason draws diverging remedy"),
    "priors": RecordType(
        PriorSettings,
        "prior rank_prior coef_scale fixed_scale residual_scale slope_scale intercept_scale cluster_scale",
    ),
    "term law": RecordType(TermDistribution, "centre roots freedom data_shares"),
    "freedom": RecordType(SatterthwaiteApproximation, "of_nudges:step_covariance of_noise:noise_freedom"),
    "joint tests": RecordType(JointTests, "p_values tangled estimate model_p_value"),
    "gls estimate": RecordType(
        GlsEstimate,
        "beta roots noise_variances prior_precisions freedom term_freedoms term_p_values entry_columns clusters",
    ),
    "cluster covariance": RecordType(ClusterCovariance, "factor root freedom"),
    "robust intervals": RecordType(RobustIntervals, "center root clusters"),
    "check": RecordType(Check, "name measure statistic p_value advice"),
}
