"""The units of the labels change no prediction."""

import numpy as np
import pytest
from sklearn.metrics import r2_score

from milgpu import BagSearchCV
from tests.helpers import make, with_target

DATA = with_target("regression")
NEW = with_target("regression", seed=1)


def predictions(name, labels):
    return make(name, target="regression").fit(DATA.bags, labels).predict(NEW.bags)


@pytest.mark.parametrize("name", ["SILForest", "SummaryForest", "SummarySVM", "MILR", "Net"])
def test_regression_in_tiny_and_huge_units(name):
    usual = predictions(name, DATA.labels)
    for unit in (1e-9, 1e-30, 1e40):
        np.testing.assert_allclose(predictions(name, unit * DATA.labels) / unit, usual, rtol=1e-5)


@pytest.mark.parametrize(("offset", "unit"), [(0.0, 1e-9), (1.7e9, 1.0), (1e12, 1.0)])
def test_a_forest_learns_labels_with_a_tiny_spread_or_a_large_offset(offset, unit):
    found = predictions("SummaryForest", offset + unit * DATA.labels)
    usual = r2_score(NEW.labels, predictions("SummaryForest", DATA.labels))
    assert usual > 0.5
    assert r2_score(NEW.labels, (found - offset) / unit) == pytest.approx(usual, abs=0.02)


def test_a_forest_keeps_the_digits_of_ordinary_labels_beside_a_wild_one():
    labels = np.append(1e7, DATA.labels[1:])
    model = make("SummaryForest", target="regression").fit(DATA.bags, labels)
    np.testing.assert_allclose(model.predict(DATA.bags), labels, rtol=1e-6)


def test_a_forest_takes_labels_that_span_hundreds_of_decades():
    p_values = 10.0 ** (5 * (100 - DATA.labels) + 50)
    model = make("SummaryForest", target="regression").fit(DATA.bags, p_values)
    assert r2_score(p_values, model.predict(DATA.bags)) > 0.999


def test_a_forest_predicts_an_amount_of_zero_exactly():
    amounts = np.maximum(DATA.labels - 120.3, 0.0) * 7.7
    assert make("SummaryForest", target="regression").fit(DATA.bags, amounts).predict(DATA.bags).min() == 0


@pytest.mark.parametrize(("offset", "unit"), [(0.0, 1e-19), (1e11, 1.0)])
def test_auto_in_odd_units(offset, unit):
    found = (predictions("Auto", offset + unit * DATA.labels) - offset) / unit
    assert r2_score(predictions("Auto", DATA.labels), found) > 0.99


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_labels_whose_squares_are_out_of_range(unit):
    np.testing.assert_allclose(predictions("MILR", unit * DATA.labels) / unit, predictions("MILR", DATA.labels))


def test_a_search_ranks_tiny_errors():
    candidates = [{"C": 1e-3}, {"C": 10.0}]
    search = BagSearchCV(make("SummarySVM", target="regression"), candidates, cv=2, metric="bag_rmse")
    assert search.fit(DATA.bags, 1e-15 * DATA.labels).best_params_ == {"C": 10.0}
