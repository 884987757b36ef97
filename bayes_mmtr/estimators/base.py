"""What `MMTR` and `BayesianMMTR` share: reading a fit's arguments, predicting, and reporting."""

import os
import warnings
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from operator import attrgetter
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from tqdm import tqdm

from bayes_mmtr.inference.map.selection import prefers_counts
from bayes_mmtr.model.component import Component
from bayes_mmtr.model.families import FAMILIES, Family, NegativeBinomial
from bayes_mmtr.model.terms import RandomTerm
from bayes_mmtr.preprocessing.random_slopes import validate_random_slopes
from bayes_mmtr.preprocessing.response import has_count_values, has_link_scale_offset, validate_response
from bayes_mmtr.preprocessing.schema import Rows, Schema, infer_schema
from bayes_mmtr.preprocessing.sentinels import validate_identifiers
from bayes_mmtr.preprocessing.settings import validate_choice, validate_level, validate_number
from bayes_mmtr.preprocessing.specification import AUTO, TERM_SETTINGS, ModelOptions
from bayes_mmtr.preprocessing.training import ScalingOptions, Training
from bayes_mmtr.report.summary import build_summary
from bayes_mmtr.results import regions, storage
from bayes_mmtr.results.checks import build_check_table
from bayes_mmtr.results.groups import Components, build_group_table, compute_components
from bayes_mmtr.results.history import condition_on_history
from bayes_mmtr.results.inference_data import validate_parameter_names
from bayes_mmtr.results.predictor import Predictor
from bayes_mmtr.results.result import Result
from bayes_mmtr.runtime import float64, limit_resources
from bayes_mmtr.runtime.progress import ProgressBar

ROUTED = dict.fromkeys(("groups", "Z", "covariates", "clusters", "time", "offset", "trials", "sample_weight"), True)


def define_fitted_attribute(path: str, meaning: str) -> Any:
    """Return a property that reads the `Result`. It gives a copy, so nothing that is done with it changes the fit."""
    return property(lambda self: deepcopy(attrgetter(path)(self.result_)), doc=meaning)


def _select_row_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """Return those of a method's arguments that describe rows."""
    if "y" in given and given["y"] is None:
        raise ValueError("y is needed: one response per row of X.")
    return {name: given.get(name) for name in ("X", "y", *ROUTED)}


def _warn_of_default_weight(predictor: Predictor, rows: Rows) -> None:
    if rows.weights is None and predictor.default_weight != 1:
        warnings.warn(
            "sample_weight was given to fit but not here, so these rows get the mean noise variance of the fit's rows: "
            f"that of a weight of {predictor.default_weight:.3g}.",
            stacklevel=3,
        )


class TraceRegressor(RegressorMixin, BaseEstimator):
    """The base of both estimators."""

    __metadata_request__fit: ClassVar = ROUTED
    __metadata_request__predict: ClassVar = ROUTED
    __metadata_request__score: ClassVar = ROUTED

    saved_name: ClassVar[str]
    intercept: bool
    random_intercept: bool
    standardize: bool
    family: str | Family
    terms: Sequence[RandomTerm]
    shared_matrix: bool | str
    serial: bool | str
    group_noise: bool | str
    diffuse_slopes: bool | str
    random_slopes: Any
    random_state: Any
    progress: bool | None

    schema_ = define_fitted_attribute(
        "schema", "The names and labels of X's and Z's axes, and the coding of the covariates."
    )
    groups_ = define_fitted_attribute("predictor.groups", "The labels of the known groups, sorted.")
    group_sizes_ = define_fitted_attribute("group_sizes", "Their numbers of rows.")
    coef_ = define_fitted_attribute("coef", "B, in the shape of X's rows.")
    covariate_names_ = define_fitted_attribute("schema.terms", "The covariates' terms.")
    tau2_ = define_fitted_attribute("variances.noise", "The noise variance τ².")
    intercept_variance_ = define_fitted_attribute("variances.intercept", "The variance of the random intercept.")
    slope_variance_ = define_fitted_attribute("variances.slopes", "The variance that the slopes add to a typical row.")
    diffuse_variance_ = define_fitted_attribute("variances.diffuse", "The part of that which diffuse slopes add.")
    effect_variance_ = define_fitted_attribute("variances.effect", "v, in Cov(vec A_i) = v · Σ2⊗Σ1.")
    cluster_variances_ = define_fitted_attribute(
        "variances.clusters", 'The variance of each further factor; shared matrices are "matrix".'
    )
    variance_components_ = define_fitted_attribute(
        "variance_components",
        "The variance of one effect of each random term but the Kronecker slopes, by factor and term.",
    )
    cluster_effects_ = define_fitted_attribute("cluster_effects", "Each level's effect, by factor and label.")
    family_ = define_fitted_attribute("model.family.name", "The family that was used.")
    term_effects_ = define_fitted_attribute(
        "term_effects", "For each of `terms`, by name: its effects by level and column."
    )
    term_covariances_ = define_fitted_attribute(
        "term_covariances", "For each of `terms`, by name: the covariance of its effects."
    )
    noise_scales_ = define_fitted_attribute("noise_scales", "Each group's multiplier of the noise's scale, by label.")
    noise_mean_ = define_fitted_attribute(
        "predictor.noise_mean", "The mean of skewed Student noise, which predictions include."
    )
    ranks_ = define_fitted_attribute("ranks", "The rank of each Σ_k; zeros for no random slopes.")
    max_rank_ = define_fitted_attribute("max_rank", "The maximum ranks that the fit ended with.")
    x_scales_ = define_fitted_attribute("x_scales", "The SDs of X's entries.")
    converged_ = define_fitted_attribute("method.converged", "False comes with a notice that says what to do.")

    def _validate_settings(self) -> None:
        for name in ScalingOptions._fields:
            validate_choice(name, getattr(self, name), (True, False))
        if not isinstance(self.family, Family):
            validate_choice("family", self.family, (AUTO, *FAMILIES))
        for name in TERM_SETTINGS:
            validate_choice(name, getattr(self, name), (AUTO, True, False))
        validate_random_slopes(self.random_slopes)
        if not isinstance(self.terms, list | tuple) or not all(isinstance(term, RandomTerm) for term in self.terms):
            raise ValueError(f"terms must be a list of RandomTerm objects, not {self.terms!r}.")
        if not isinstance(self.random_state, np.random.Generator | np.random.RandomState | None):
            validate_number("random_state", self.random_state, 0, integer=True)

    def _get_scaling_options(self) -> ScalingOptions:
        return ScalingOptions(**{name: getattr(self, name) for name in ScalingOptions._fields})

    def _get_model_options(self) -> ModelOptions:
        switches: dict[str, Any] = {name: getattr(self, name) for name in TERM_SETTINGS}
        switches |= {name: bool(value) for name, value in switches.items() if value != AUTO}
        return ModelOptions(self.family, **switches, random_slopes=self.random_slopes, terms=tuple(self.terms))

    def _prepare_training(self, schema: Schema, rows: Rows, options: ModelOptions) -> Training:
        raise NotImplementedError

    def _read_training(self, arguments: dict[str, Any]) -> Training:
        """Return the rows, under the negative binomial if "auto" finds that they are counts."""
        schema, options = infer_schema(arguments, self.intercept), self._get_model_options()
        rows = schema.read_rows(**arguments)
        validate_identifiers(rows)
        training = self._prepare_training(schema, rows, options)
        if custom := [value for value in (*self.get_params().values(), *self.terms) if isinstance(value, Component)]:
            context = training.build_context()
            validate_parameter_names(component.with_context(context) for component in custom)
        model, is_inferred = training.specification.model, training.specification.is_family_inferred
        may_be_counts = model.family.has_residual_scale and True not in (options.group_noise, options.white_noise)
        if (
            options.selects_automatically
            and is_inferred
            and may_be_counts
            and has_count_values(rows.y)
            and has_link_scale_offset(rows)
        ):
            counts = self._prepare_training(schema, rows, options._replace(family=NegativeBinomial()))
            if prefers_counts(training.build_problem(), counts.build_problem()):
                return replace(counts, specification=counts.specification._replace(is_family_inferred=True))
        return training

    def _fit(self, training: Training) -> Result:
        raise NotImplementedError

    def _create_progress_bar(self, description: str, unit: str, total: int | None = None) -> tqdm:
        hidden = None if self.progress is None else not self.progress  # None hides it unless there is a terminal
        return ProgressBar(desc=description, unit=unit, total=total, disable=hidden, leave=False, delay=0.5)

    @float64
    def fit(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        Z: Any = None,
        covariates: Any = None,
        *,
        clusters: Any = None,
        time: Any = None,
        offset: Any = None,
        trials: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Fit the model.

        Args:
            X: (N, P1, …, Pd) or (N, P). The labels of a DataArray or DataFrame are kept.
            y: (N,) the response.
            groups: (N,) the label of each row's subject.
            Z: (N, Q1, …) the covariates of the random slopes, by default X.
            covariates: (N, K) ordinary, unpenalised terms. In a DataFrame, text and Categoricals are categories.
            clusters: A dict or DataFrame of further grouping factors, crossed or nested. Each gets a random intercept.
            time: (N,) numbers or dates, for serial correlation, a shared time effect and forecasts.
            offset: (N,) added to the linear predictor, such as the log of a population.
            trials: (N,) for the binomial family, where y then counts the successes.
            sample_weight: (N,) divides a row's noise variance. For counts it multiplies its log likelihood.
        """
        self._validate_settings()
        arguments = _select_row_arguments(locals())
        with limit_resources():
            result = self._fit(self._read_training(arguments))
        for notice in result.notices:
            warnings.warn(notice, ConvergenceWarning if "converge" in notice else UserWarning, stacklevel=3)
        self._fitted_params = deepcopy(self.get_params())
        return self._set_result(result)

    def _set_result(self, result: Result) -> Self:
        self._result = result
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return "_result" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    @property
    def n_features_in_(self) -> int:
        """The length of X's first axis after the rows, which is what scikit-learn counts."""
        return self.result_.schema.x_shape[0]

    @property
    def result_(self) -> Result:
        """The record of the fit, which every other attribute and method reads."""
        check_is_fitted(self)
        return self._result

    @property
    def fitted_params_(self) -> dict[str, Any]:
        """The settings at the time of the fit. A later `set_params` does not change them."""
        check_is_fitted(self)
        return deepcopy(self._fitted_params)

    @property
    def source_(self) -> dict[str, Any]:
        """How the command line read the data, so that it can read more in the same way."""
        return deepcopy(self.result_.source)

    @source_.setter
    def source_(self, source: dict[str, Any]) -> None:
        self._set_result(replace(self.result_, source=source))

    @property
    def notices_(self) -> list[str]:
        """Every warning of the fit."""
        return list(self.result_.notices)

    @property
    def family_parameters_(self) -> dict[str, Any]:
        """The estimates of the family's own parameters, by name: for a posterior, their medians."""
        return deepcopy(self.result_.findings.estimates[self.family_])

    @property
    def df_(self) -> float | None:
        """The Student t's ν, or None."""
        return self.family_parameters_.get("df")

    @property
    def dispersion_(self) -> float | None:
        """The negative binomial's size, or None."""
        return self.family_parameters_.get("dispersion")

    @property
    def serial_correlation_(self) -> float:
        """ρ at one unit of time, or between neighbouring rows."""
        term = self.result_.model.serial_process
        return self.result_.findings.estimates[term.name]["serial_correlation"] if term else np.float64(0)

    @property
    def intercept_(self) -> float:
        return self.result_.predictor.beta[0]

    @property
    def covariate_coef_(self) -> np.ndarray:
        """(K,) in the order of `covariate_names_`."""
        return self.result_.predictor.beta[1 : 1 + len(self.covariate_names_)].copy()

    @property
    def covariances_(self) -> list[np.ndarray]:
        """Each Σ_k with unit trace: for a posterior, its mean over the draws that have slopes."""
        return self.result_.covariances()

    @property
    def z_weights_(self) -> list[np.ndarray]:
        """For each axis, the multipliers that standardise Z."""
        return [weights.copy() for weights in self.result_.z_weights]

    @property
    def random_effects_(self) -> dict[Any, np.ndarray]:
        """A_i, in the shape of Z's rows, by group label."""
        return dict(zip(self.groups_, self.result_.slopes.copy(), strict=True))

    @property
    def random_intercepts_(self) -> dict[Any, float]:
        """Each group's intercept, at the mean of Z, by group label."""
        return dict(zip(self.groups_, self.result_.intercepts, strict=True))

    def _read_rows(self, given: dict[str, Any]) -> tuple[Predictor, Rows]:
        """From the arguments of a method that predicts."""
        predictor, history = self.result_.predictor, given.get("history")
        rows = predictor.schema.read_rows(**_select_row_arguments(given))
        rows.validate_finite()
        validate_response(rows, predictor.model.family, "y" in given)
        predictor.validate_time(given.get("time"))
        if history is not None and rows.groups is None:
            raise ValueError("history needs groups, to say whose rows are being predicted.")
        return predictor if history is None else condition_on_history(predictor, history), rows

    def predict(
        self,
        X: Any,
        groups: Any = None,
        Z: Any = None,
        covariates: Any = None,
        *,
        clusters: Any = None,
        time: Any = None,
        offset: Any = None,
        trials: Any = None,
        sample_weight: Any = None,
        history: Any = None,
    ) -> np.ndarray:
        """(N,) the mean of y. A known group or level gets its own effect; a new one, or none given, is averaged over.

        `history=(X, y, groups[, Z[, covariates]])`, or a dict of `fit`'s arguments, gives rows that the fit has not
        seen. They set the effects of new groups, and update those of known groups, their serial process and the shared
        time effect. If the fit had `time`, a known group's rows must be later than its last training row.
        """
        predictor, rows = self._read_rows(locals())
        return predictor.predict_mean(rows)

    def predict_interval(
        self,
        X: Any,
        groups: Any = None,
        Z: Any = None,
        covariates: Any = None,
        level: float = 0.95,
        *,
        of: str = "observation",
        clusters: Any = None,
        time: Any = None,
        offset: Any = None,
        trials: Any = None,
        sample_weight: Any = None,
        history: Any = None,
    ) -> np.ndarray:
        """(N, 2) bounds `of` a new "observation", or of its "mean". They allow for the effects and the estimates."""
        validate_level(level)
        validate_choice("of", of, ("observation", "mean"))
        predictor, rows = self._read_rows(locals())
        if of == "observation":
            _warn_of_default_weight(predictor, rows)
        return predictor.predict_interval(rows, level, of)

    def log_predictive(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        Z: Any = None,
        covariates: Any = None,
        *,
        clusters: Any = None,
        time: Any = None,
        offset: Any = None,
        trials: Any = None,
        sample_weight: Any = None,
        history: Any = None,
    ) -> np.ndarray:
        """(N,) the log density of each new response, or for counts its log probability."""
        predictor, rows = self._read_rows(locals())
        _warn_of_default_weight(predictor, rows)
        return predictor.compute_log_density(rows)

    def score(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        Z: Any = None,
        covariates: Any = None,
        *,
        clusters: Any = None,
        time: Any = None,
        offset: Any = None,
        trials: Any = None,
        sample_weight: Any = None,
    ) -> float:
        """R² of the predictions."""
        predictor, rows = self._read_rows(locals())
        if groups is None:
            warnings.warn(
                "score was given no groups, so every row is scored as from a new group. In scikit-learn's "
                "cross-validation, pass groups on with sklearn.set_config(enable_metadata_routing=True).",
                stacklevel=2,
            )
        return float(r2_score(rows.y, predictor.predict_mean(rows), sample_weight=rows.weights))

    def coef_table(self, level: float = 0.95) -> pd.DataFrame:
        """The estimate, SD and interval of the intercept, the covariates and every entry of B, by name.

        An entry `matters` when it is `selected` and its interval excludes zero. `MMTR`'s intervals lie about the
        `unshrunk` estimate, which has every entry in the model, and it selects none unless X matters as a whole.
        """
        validate_level(level)
        return self.result_.coef_table(level)

    def contrast(self, weights: Any, level: float = 0.95) -> pd.Series:
        """The `estimate`, `sd`, `lower` and `upper` bound of ⟨weights, B⟩. For `MMTR`, B is the unshrunk estimate.

        `weights` is an array of B's shape, or a dict from axes (names or numbers) to the labels to sum over: one, a
        list, or a slice, which holds both its ends. A dict from labels to numbers gives them weights. An axis that is
        left out is summed over whole.
        """
        validate_level(level)
        return regions.compute_contrast(self.result_, weights, level)

    def region_table(self, by: Any = None, level: float = 0.95) -> pd.DataFrame:
        """A line for each label of the axis or axes `by` (names or numbers), or one for all of B.

        A dict of labels, as in `contrast`, gives one line for the entries that it selects. A line has the sum of that
        region's entries with its interval, and whether the region `matters`. That is a joint test of all its entries,
        so a region can matter although they cancel. `p_value` allows for the number of lines.
        """
        validate_level(level)
        return regions.build_region_table(self.result_, by, level)

    def group_table(self, level: float = 0.95) -> pd.DataFrame:
        """Each group's own intercept and B + A_i, with intervals. If Z's entries are not X's, it has A_i alone."""
        validate_level(level)
        return build_group_table(self.result_, level)

    def components(self, level: float = 0.95, *, standardized: bool = True) -> Components:
        """The `loadings` of each component along its axis, and each group's `scores`, with intervals.

        A_i is the sum of its scores times the outer products of the loadings, on Z's standardised scale or in its own
        units. Each component's largest loading is positive.
        """
        validate_level(level)
        return compute_components(self.result_, standardized, level)

    def checks(self) -> pd.DataFrame:
        """A line for each assumption that applies: a `statistic` of the residuals, whether it `holds`, and `advice`."""
        return build_check_table(self.result_.get_checks())

    def variance_shares(self, level: float = 0.95) -> pd.DataFrame:
        """Each eigenvalue's share of its Σ_k on the standardised scale; for a posterior, with an interval."""
        validate_level(level)
        return self.result_.method.variance_shares(level)

    def fitted_table(self) -> pd.DataFrame:
        """For each training row: its group, y, its fitted value, and the population mean without its group's effect."""
        return self.result_.fitted_table()

    def summary(self, level: float = 0.95) -> str:
        """A readable report: what matters, how groups differ, the checks, and whether the fit converged."""
        validate_level(level)
        return build_summary(self.result_, level)

    def save(self, path: str | os.PathLike[str], include_data: bool = False) -> None:
        """Write one netCDF file, atomically. It holds training rows only if `include_data`."""
        storage.write_fit(path, self.saved_name, self.fitted_params_, self.result_, include_data)
