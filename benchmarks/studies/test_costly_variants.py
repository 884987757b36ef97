"""Tests of tests/, with the estimators and settings that take too long for CI."""

import pytest
import test_families
import test_interface
import test_scale

pytestmark = test_families.pytestmark


def test_posterior_reports_outliers_and_selects_no_slopes():
    test_families.test_outliers_are_reported_and_select_no_slopes(test_families.create_posterior)


def test_posterior_infers_and_predicts_binomial_family(tmp_path):
    test_families.test_count_family_is_inferred_and_predicted(test_families.create_posterior, "binomial", tmp_path)


@pytest.mark.filterwarnings("ignore:The rank of axis")
@pytest.mark.parametrize("estimator", ["posterior"], indirect=True)
def test_posterior_three_way_estimation_error_decreases_with_group_count(estimator):
    test_interface.test_three_way_estimation_error_decreases_with_group_count(estimator)


def test_memory_mapped_rows_are_read_in_chunks_with_automatic_selection(tmp_path, monkeypatch):
    test_scale.test_memory_mapped_rows_are_read_in_chunks({}, tmp_path, monkeypatch)
