import numpy as np
import pytest
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bayes_mmtr import datasets


def test_flights_has_the_documented_shape():
    data = datasets.flights()
    assert (data.X.shape, data.X.dims, data.X.dtype) == ((9337, 5, 6), ("row", "weather", "hours"), np.float64)
    assert (tuple(data.X.weather.values), tuple(data.X.hours.values)) == (data.weather, data.hours)
    assert np.isfinite(data.X).all() and np.isfinite(data.y).all()
    labels, sizes = np.unique(data.groups, return_counts=True)
    assert (len(labels), sizes.min(), sizes.max()) == (29, 2, 361)
    assert "UA-EWR" in labels


def test_whole_days_are_held_out():
    data = datasets.flights()
    assert data.X[data.test].shape == (data.test.sum(), 5, 6)
    assert not set(data.date[data.test]) & set(data.date[~data.test])


def test_ridge_scores_as_documented():
    data = datasets.flights()
    X = data.X.values.reshape(len(data.y), -1)
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 4, 13))).fit(X[~data.test], data.y[~data.test])
    assert np.mean((ridge.predict(X[data.test]) - data.y[data.test]) ** 2) == pytest.approx(449, abs=2)


def test_flights_table_matches_flights():
    data, table = datasets.flights(), datasets.flights_table()
    assert table.shape == (len(data.y), 5 + 30)
    np.testing.assert_array_equal(table["wind_08-12"], data.X.sel(weather="wind", hours="08-12"))
    np.testing.assert_array_equal(table["delay"], data.y)
    np.testing.assert_array_equal(table["group"].str[-3:], table["origin"])
    np.testing.assert_array_equal(table["date"].dt.day >= 25, table["test"])
