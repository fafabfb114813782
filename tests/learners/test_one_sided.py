from itertools import combinations

import numpy as np
import pytest
from sklearn.svm import LinearSVC

import milgpu
from milgpu.learners import OneSided


def fit(inside, outside, **parameters):
    x, y = np.vstack([inside, outside]), np.repeat([1, 0], [len(inside), len(outside)])
    predicted = OneSided(threshold=None, **parameters).fit(list(x[:, None]), y).predict(list(x[:, None]))
    assert not predicted[y == 0].any()
    return predicted.sum()


@pytest.mark.parametrize("seed", range(40))
def test_it_is_exact_in_the_plane(seed):
    rng = np.random.default_rng(seed)
    inside, outside = 2 * rng.normal(size=(12, 2)), rng.normal(size=(rng.integers(1, 7), 2))
    if seed % 2:  # ties, duplicates and points on a line
        inside, outside = inside.round(), outside.round() * [1, seed % 4 == 1]
    # The count changes only where the boundary is parallel to a line through two points.
    angles = np.array([np.arctan2(*(a - b)[::-1]) + np.pi / 2 for a, b in combinations([*inside, *outside], 2)])
    angles = np.concatenate([angles + turn for turn in (1e-6, -1e-6, np.pi + 1e-6, np.pi - 1e-6)])
    w = np.array([np.cos(angles), np.sin(angles)])
    assert fit(inside, outside) == (inside @ w > (outside @ w).max(0) + 1e-12).sum(0).max()


def test_it_is_exact_on_a_line():
    assert fit(np.array([[-3.0], [-2], [-1], [0.5], [4]]), np.array([[-1.0], [1]])) == 2


def test_turning_gains_in_more_dimensions():
    x = np.random.default_rng(0).normal(size=(1500, 5)) * [1, 3, 1, 1, 1]
    x[:, 2] += x[:, 1]
    truth = x[:, 2] - x[:, 1] > 0.5
    counts = [fit(x[truth | (np.arange(1500) % 2 == 0)], x[~truth][1::2], planes=planes) for planes in (0, 100)]
    assert 0.9 * truth.sum() < counts[0] < counts[1]
    assert counts[1] >= 0.99 * truth.sum()


def test_it_labels_well_where_an_svm_only_ranks_well():
    train, test = (milgpu.fetch("gaussian", gamma=0.1, n_bags=10_000, random_state=seed) for seed in (0, 1))
    assert milgpu.evaluate(OneSided().fit(train.bags, train.labels), test).metrics["instance_accuracy"] > 0.95
    svm = milgpu.evaluate(
        milgpu.learners.SILWrapper(LinearSVC(), threshold=None).fit(train.bags, train.labels), test
    ).metrics
    assert svm["instance_auc"] > 0.95
    assert svm["instance_accuracy"] == pytest.approx(0.5, abs=0.02)
