"""Each feature's share in an instance's score, against Shapley's definition."""

from itertools import combinations
from math import comb

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import milgpu
from benchmarks import decisions
from milgpu.learners import MILR, SIL, BoostedTrees, Calibrated, Net, Smoothed, Thresholded
from milgpu.runtime.errors import InputError
from tests.helpers import NAMES, each, make, planted, with_target

DATA = planted(80, features=4, shift=2)


def shapley(model, x, typical, column=None):
    """By the definition: what a feature adds to each set of the others, with typical values for the rest."""
    n = x.shape[1]

    def worth(features):
        scores = model.instance_scores([np.where(np.isin(range(n), features), x, typical)])
        return scores if column is None else scores[:, column]

    shares = np.zeros(x.shape)
    for feature in range(n):
        for size in range(n):
            for others in combinations(set(range(n)) - {feature}, size):
                shares[:, feature] += (worth([*others, feature]) - worth(others)) / (n * comb(n - 1, size))
    return shares


def typical_of(model, data):
    """The learner's own medians, which are those of a sample, and so only near the data's."""
    typical = getattr(model, "estimator_", model).scaler_.ranges.median
    np.testing.assert_allclose(typical, np.median(data.bags.x.numpy(), 0), atol=0.1)
    return typical


def adds_up(shares, scores, tolerance=1e-5):
    np.testing.assert_allclose(shares.sum(axis=1) + shares.attrs["baseline"], scores, atol=tolerance)


@pytest.mark.parametrize("learner", [MILR(), SIL(kernel="linear"), BoostedTrees(), Thresholded(BoostedTrees(), cv=2)])
def test_linear_models_and_boosted_trees_have_shapleys_values(learner):
    model = learner.fit(DATA.bags, DATA.y)
    shares = milgpu.reasons(model, DATA.bags[:8])
    expected = shapley(model, DATA.bags[:8].x.numpy(), typical_of(model, DATA))
    assert shares.attrs["is_exact"]
    assert np.abs(expected).max() > 0.5
    np.testing.assert_allclose(shares, expected, atol=1e-5)
    adds_up(shares, model.instance_scores(DATA.bags[:8]))


@pytest.mark.parametrize("name", ["SIL", "Net"])
def test_an_estimate_is_near_them_and_says_that_it_is_one(name):
    model = make(name).fit(DATA.bags, DATA.y)
    shares = milgpu.reasons(model, DATA.bags[:8])
    expected = shapley(model, DATA.bags[:8].x.numpy(), typical_of(model, DATA))
    assert not shares.attrs["is_exact"]
    assert np.abs(shares.to_numpy() - expected).max() < 0.1 * np.abs(expected).max()
    np.testing.assert_allclose(milgpu.reasons(model, DATA.bags[:2]), shares[: DATA.bags.sizes[:2].sum()], atol=1e-9)


@pytest.mark.parametrize("name", each(NAMES))
def test_the_shares_of_every_learner_add_up(name):
    data = planted()
    model = make(name).fit(data.bags, data.y)
    scores = model.instance_scores(data.bags[:4])
    adds_up(milgpu.reasons(model, data.bags[:4]), scores, 2e-3 * (1 + np.ptp(scores)))


@pytest.mark.parametrize("kind", each([MILR, SIL, BoostedTrees, Net], quick=[MILR, BoostedTrees]))
def test_the_top_reason_of_a_witness_is_a_planted_feature(kind):
    data = decisions.planted(7, 400)
    model = kind().fit(data.bags[:300], data.y[:300])
    shares = milgpu.reasons(model, data.bags[300:])[data[300:].instance_labels == 1]
    assert np.mean(shares.to_numpy().argmax(1) < decisions.PLANTED) >= 0.9


@pytest.mark.parametrize("learner", [MILR(), BoostedTrees(), SIL()])
def test_a_raw_tables_shares_go_by_its_own_columns(learner):
    rng = np.random.default_rng(0)
    bag = np.arange(200).repeat(5)
    is_witness = (np.arange(1000) % 10) == 5
    frame = pd.DataFrame({"bag": bag, "label": bag % 2, "age": rng.integers(20, 80, 200)[bag]})
    frame["kind"] = np.where(is_witness, "ring", rng.choice(["chain", "branch"], 1000))
    frame["when"] = pd.Timestamp("2026-01-01") + pd.to_timedelta(rng.integers(3000, size=1000), "h")
    frame["size"] = np.where(rng.random(1000) < 0.1, np.nan, rng.normal(size=1000))
    data = milgpu.read(frame, covariates=["age"] if learner.capabilities.covariates else None)
    model = learner.fit(data.bags, data.labels)
    shares = milgpu.reasons(model, data.bags)
    assert set(shares) == {"kind", "when", "size", "age"}
    assert set(shares.idxmax(axis=1)[is_witness]) == {"kind"}
    adds_up(shares, model.instance_scores(data.bags))


@pytest.mark.parametrize("learner", [MILR(), BoostedTrees()])
def test_only_the_words_of_a_sparse_row_have_shares(learner):
    rng = np.random.default_rng(0)
    words = rng.integers(1, 3000, (2000, 6))
    words[::10, 0] = 0
    x = scipy.sparse.csr_array((np.ones(words.size), (np.arange(2000).repeat(6), words.ravel())))
    bags = milgpu.Bags.from_rows(x, np.arange(2000) // 5)
    model = learner.fit(bags, 1 - np.arange(400) % 2)
    shares = milgpu.reasons(model, bags[:20])
    values = shares.sparse.to_coo().toarray()
    assert not values[x[:100].toarray() == 0].any()
    assert not values[::10].argmax(1).any()
    np.testing.assert_allclose(values.sum(1) + shares.attrs["baseline"], model.instance_scores(bags[:20]), atol=1e-5)


def test_one_class_of_several_is_explained():
    data = with_target("classes")
    model = BoostedTrees().fit(data.bags, data.labels)
    scores = model.instance_scores(data.bags)
    adds_up(milgpu.reasons(model, data.bags, of="b"), scores[:, 1])
    of_highest = milgpu.reasons(model, data.bags)
    baselines = np.array(list(of_highest.attrs["baseline"].values()))
    np.testing.assert_allclose(of_highest.sum(axis=1) + baselines[scores.argmax(1)], scores.max(1), atol=1e-5)
    with pytest.raises(InputError, match="none of the model's"):
        milgpu.reasons(model, data.bags, of="d")


@pytest.mark.parametrize("target", ["regression", "survival"])
def test_amounts_and_risks_are_explained(target):
    data = with_target(target)
    model = MILR().fit(data.bags, data.labels)
    shares = milgpu.reasons(model, data.bags)
    adds_up(shares, model.instance_scores(data.bags))
    assert shares.abs().mean().argmax() == 0


def test_a_calibration_still_adds_up_and_neighbours_have_a_column():
    calibrated = Calibrated(MILR(), cv=2).fit(DATA.bags, DATA.y)
    adds_up(milgpu.reasons(calibrated, DATA.bags), calibrated.instance_scores(DATA.bags))
    bags = DATA.bags.with_coords(np.arange(DATA.bags.n_instances))
    smoothed = Smoothed(MILR(), 0.5).fit(bags, DATA.y)
    shares = milgpu.reasons(smoothed, bags)
    adds_up(shares, smoothed.instance_scores(bags))
    np.testing.assert_allclose(shares.iloc[:, :-1], milgpu.reasons(smoothed.estimator_, bags), atol=1e-6)
    assert shares.columns[-1] == "(rest of the bag)"
