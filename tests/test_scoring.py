"""Tests that scikit-learn's model selection passes each row's group to the predictions."""

import numpy as np
import pytest
import sklearn
from sklearn.metrics import mean_squared_error, roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, GroupShuffleSplit, KFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import get_tags

from bayes_mmtr import MMTR, load, scorer
from benchmarks import cases

BASELINE_SETTINGS = {"family": "normal", "serial": False, "group_noise": False}


@pytest.fixture
def metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_grid_search_over_max_rank_selects_random_slopes(metadata_routing):
    data, folds = cases.study("few groups", 0, slopes=True), KFold(2, shuffle=True, random_state=0)
    search = GridSearchCV(
        MMTR(**BASELINE_SETTINGS), {"max_rank": [0, 1]}, scoring=scorer("r2"), cv=folds, error_score="raise"
    )
    search.fit(data.X, data.y, groups=data.groups)
    assert search.best_params_ == {"max_rank": 1}
    assert search.score(data.X, data.y, groups=data.groups) == search.best_estimator_.score(data.X, data.y, data.groups)


def test_a_pipeline_is_scored_with_groups_and_weights(metadata_routing, study):
    row_arguments = {"groups": study.groups, "sample_weight": 1 + np.arange(180) % 2}
    pipeline = make_pipeline(FunctionTransformer(np.negative), MMTR(max_rank=0, **BASELINE_SETTINGS)).fit(
        study.X, study.y, **row_arguments
    )
    fit, X, y = pipeline[-1], -study.X, study.y
    assert (
        pipeline.score(study.X, y, **row_arguments)
        == scorer("r2")(pipeline, study.X, y, **row_arguments)
        == fit.score(X, y, **row_arguments)
    )
    assert pipeline.score(study.X, y, groups=study.groups) == fit.score(X, y, study.groups)
    error = mean_squared_error(y, fit.predict(X, study.groups), sample_weight=row_arguments["sample_weight"])
    assert scorer("neg_mean_squared_error")(pipeline, study.X, y, **row_arguments) == -error
    assert (
        scorer("log_predictive")(pipeline, study.X, y, **row_arguments)
        == fit.log_predictive(X, y, **row_arguments).mean()
    )


def test_roc_auc_counts_each_trial():
    data = cases.study("binary", 0)
    with pytest.warns(UserWarning, match="Some groups have only"):
        fit = MMTR(max_rank=0).fit(data.X, data.y, data.groups)
    probabilities = fit.predict(data.X, data.groups)
    assert scorer("roc_auc")(fit, data.X, data.y, groups=data.groups) == roc_auc_score(data.y, probabilities)
    expected_auc = roc_auc_score(np.append(data.y, data.y[::-1]), np.tile(probabilities, 2))
    assert scorer("roc_auc")(
        fit, data.X, data.y + data.y[::-1], groups=data.groups, trials=np.full(240, 2)
    ) == pytest.approx(expected_auc)


def test_scorer_raises_without_groups_or_with_unknown_metric(map_fit, study):
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        scorer("r2")(map_fit, study.X, study.y)
    with pytest.raises(ValueError, match="name must be"):
        scorer("accuracy")


@pytest.mark.filterwarnings("ignore:The groups parameter")
def test_cv_accepts_splitter(study, tmp_path):
    def fit(cv):
        return MMTR(max_rank=0, criterion="cv", cv=cv, n_jobs=1, **BASELINE_SETTINGS).fit(
            study.X, study.y, study.groups
        )

    two_fold_fit, single_split_fit = fit(GroupKFold(2)), fit(GroupShuffleSplit(1, test_size=0.5, random_state=0))
    assert two_fold_fit.tuning_["cv_deviance"].min() == pytest.approx(
        2 * single_split_fit.tuning_["cv_deviance"].min(), rel=0.15
    )
    two_fold_fit.save(tmp_path / "fit.nc")
    assert load(tmp_path / "fit.nc").cv == 10
    with pytest.raises(ValueError, match="all the rows"):
        fit(TimeSeriesSplit(2))


def test_features_and_tags(map_fit):
    assert map_fit.n_features_in_ == 3 and not hasattr(MMTR(), "n_features_in_")
    assert get_tags(map_fit).input_tags.three_d_array and get_tags(map_fit).estimator_type == "regressor"


def test_score_without_groups_warns_about_metadata_routing(study, map_fit):
    with pytest.warns(UserWarning, match="enable_metadata_routing"):
        assert map_fit.score(study.X, study.y) < map_fit.score(study.X, study.y, study.groups)
