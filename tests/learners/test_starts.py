"""Large bags whose patients differ more, on average, than their few positive instances make them."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.metrics import roc_auc_score

import milgpu
from milgpu.learners import ABMIL, MILR, BoostedTrees, Net
from milgpu.learners.deep import learner as deep
from milgpu.learners.linear import logistic
from milgpu.solvers import novelty
from tests.helpers import planted


def patients(seed, count=40, size=2000):
    """Six kinds of cell. In every other patient, one in a hundred is of the first kind, but raised in three markers."""
    rng = np.random.default_rng(seed)
    kinds = rng.normal(0, 1.5, (6, 20))
    truth = (np.arange(count) % 2)[:, None] * (np.arange(size) < size // 100)
    shares = rng.dirichlet(np.full(6, 8), count)
    kind = np.where(truth, 0, [rng.choice(6, size, p=own) for own in shares])
    x = kinds[kind] + rng.normal(size=(count, size, 20)) + rng.normal(0, 0.25, (count, 1, 20))
    x[truth == 1, :3] += 2.5
    return milgpu.Dataset(list(x), truth.max(1), instance_labels=truth.ravel())


def instance_auc(learner, data):
    model = learner.fit(data.bags[:28], data.labels[:28])
    return roc_auc_score(data[28:].instance_labels, model.instance_scores(data.bags[28:]))


def test_novelty_is_the_distance_from_lloyds_centres():
    x = np.random.default_rng(0).normal(size=(500, 4))
    rows = np.arange(300)
    centres = KMeans(32, init=x[:32], n_init=1, max_iter=novelty.STEPS, tol=0).fit(x[rows]).cluster_centers_
    np.testing.assert_allclose(novelty.novelty(torch.tensor(x), rows), cdist(x, centres).min(1) ** 2, atol=1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_milr_finds_the_rare_cells(seed):
    assert instance_auc(MILR(), patients(seed)) > 0.95


def test_milr_needs_that_start_and_never_ends_worse_for_it(monkeypatch):
    def objective(model, data):
        log_odds = model.decision_function(data.bags)
        return np.logaddexp(0, np.where(data.labels, -log_odds, log_odds)).sum() + model.coef_ @ model.coef_ / 2

    draws = [patients(seed, 28) for seed in range(4)]
    found = [objective(MILR(threshold=None).fit(data.bags, data.labels), data) for data in draws]
    monkeypatch.setattr(logistic, "guess_instances", lambda *_: None)
    plain = [objective(MILR(threshold=None).fit(data.bags, data.labels), data) for data in draws]
    gains = np.subtract(plain, found)
    assert gains.min() > -1e-4
    assert gains.max() > 2


@pytest.mark.parametrize(
    "learner", [BoostedTrees(), Net(hidden=(32,), epochs=5), ABMIL(hidden=(32,), attention_width=16, epochs=5)], ids=str
)
def test_trees_and_networks_find_them_too(learner):
    assert instance_auc(learner, patients(0)) > 0.95


def test_there_is_no_guess_in_small_bags_or_without_novel_instances():
    small = planted(60)
    assert novelty.guess_instances(small.bags, small.labels, np.arange(60)) is None
    data = patients(0)
    guesses = novelty.guess_instances(data.bags, data.labels, np.arange(30))
    assert guesses.rows.max() < data.bags.starts[30]
    assert data.instance_labels[guesses.rows[guesses.is_novel]].mean() > 0.6
    assert novelty.guess_instances(data.bags, 1 - data.labels, np.arange(30)) is None


def test_a_users_encoder_starts_as_it_was_given(monkeypatch):
    monkeypatch.setattr(deep, "train_on_guesses", lambda *_: pytest.fail("it was trained on guesses"))
    data = patients(0, 20, 200)
    Net(encoder=torch.nn.Linear(20, 4), epochs=1).fit(data.bags, data.labels)
