"""Scorers for scikit-learn's model selection. The built-in ones call `predict(X)`, which treats every group as new."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import sklearn
from sklearn.base import BaseEstimator
from sklearn.metrics import get_scorer, get_scorer_names, roc_auc_score
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest

from bayes_mmtr.estimators.base import ROUTED
from bayes_mmtr.preprocessing.response_labels import encode_response
from bayes_mmtr.preprocessing.settings import validate_choice


def _get_metric_names() -> tuple[str, ...]:
    """Return the supported metric names. scikit-learn's regression metrics can be identified only by name."""
    keywords = ("error", "deviance", "r2", "explained_variance")
    return (
        *(name for name in get_scorer_names() if any(keyword in name for keyword in keywords)),
        "roc_auc",
        "log_predictive",
    )


@dataclass
class _PrecomputedPredictor(BaseEstimator):
    """An estimator stub that passes predictions made with the groups to a scikit-learn scorer."""

    values: np.ndarray

    def predict(self, X: Any) -> np.ndarray:
        return self.values


@dataclass(frozen=True)
class Scorer:
    """A scikit-learn scorer for the metric `name` that requests the row arguments through metadata routing."""

    name: str

    def __call__(self, estimator: Any, X: Any, y: Any, **row_arguments: Any) -> float:
        if row_arguments.get("groups") is None and not sklearn.get_config()["enable_metadata_routing"]:
            raise ValueError("scorer needs groups. First call sklearn.set_config(enable_metadata_routing=True).")
        while isinstance(estimator := getattr(estimator, "best_estimator_", estimator), Pipeline):
            X, estimator = estimator[:-1].transform(X) if len(estimator) > 1 else X, estimator[-1]
        y, weights = encode_response(y, estimator.schema_.response_labels), row_arguments.get("sample_weight")
        if self.name == "log_predictive":  # for a continuous response, the density already includes the weight
            average_weights = None if estimator.result_.model.family.has_residual_scale else weights
            return float(np.average(estimator.log_predictive(X, y, **row_arguments), weights=average_weights))
        predicted = estimator.predict(X, **row_arguments)
        if self.name == "roc_auc":
            return _compute_roc_auc(np.ravel(y), predicted, row_arguments.get("trials"), weights)
        with sklearn.config_context(enable_metadata_routing=False):
            return float(get_scorer(self.name)(_PrecomputedPredictor(predicted), X, y, sample_weight=weights))

    def get_metadata_routing(self) -> MetadataRequest:
        request = MetadataRequest(owner=f"scorer({self.name!r})")
        for argument in ROUTED:
            request.score.add_request(param=argument, alias=True)
        return request


def _compute_roc_auc(y: np.ndarray, predicted: np.ndarray, trials: Any, weights: Any) -> float:
    """Return the area under the ROC curve. A row with `trials` counts once for each success and each failure."""
    if trials is None:
        return float(roc_auc_score(y, predicted, sample_weight=weights))
    counts = np.array([y, np.asarray(trials) - y]) * (1 if weights is None else np.asarray(weights))
    probabilities = np.tile(predicted / np.maximum(np.asarray(trials), 1), 2)
    return float(roc_auc_score(np.repeat([1, 0], len(y)), probabilities, sample_weight=counts.ravel()))


def scorer(name: str) -> Scorer:
    """Return a scorer that forwards `groups` and the other keywords of `fit` to the predictions. Higher is better.

    `name` is one of scikit-learn's regression metrics, such as "r2" or "neg_mean_squared_error", or "roc_auc", or
    "log_predictive" for the mean log density. It needs `sklearn.set_config(enable_metadata_routing=True)`.
    """
    validate_choice("name", name, _get_metric_names())
    return Scorer(name)
