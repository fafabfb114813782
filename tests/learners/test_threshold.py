import numpy as np
import pytest

import milgpu
from milgpu.core.metrics import most_accurate_threshold
from milgpu.learners import MILR, SIL, Thresholded
from tests.helpers import planted

DATA = planted(40, shift=2)
SPLITS = [(np.arange(20), np.arange(20, 40)), (np.arange(20, 40), np.arange(20))]


@pytest.mark.parametrize("seed", range(20))
def test_no_threshold_is_more_accurate(seed):
    rng = np.random.default_rng(seed)
    scores, positive = rng.integers(0, 6, 12).astype(float), rng.random(12) < rng.random()
    best = max(np.mean((scores > cut) == positive) for cut in np.arange(-0.5, 6))
    assert np.mean((scores > most_accurate_threshold(scores, positive)) == positive) == best


@pytest.mark.parametrize("quantile", [1.0, 0.9])
def test_one_sided_clears_the_held_out_negative_instances(quantile):
    model = Thresholded(MILR(), "one_sided", quantile=quantile, cv=SPLITS).fit(DATA.bags, DATA.labels)
    scores = np.concatenate(
        [MILR().fit(DATA.bags[a], DATA.labels[a]).instance_scores(DATA.bags[b[DATA.labels[b] == 0]]) for a, b in SPLITS]
    )
    assert np.mean(scores <= model.threshold_) >= quantile > np.mean(scores < model.threshold_)
    plain = MILR().fit(DATA.bags, DATA.labels).instance_scores(DATA.bags)
    np.testing.assert_allclose(model.instance_scores(DATA.bags), plain - model.threshold_)


def test_round_a_search_it_takes_the_best_learner():
    search = milgpu.BagSearchCV(SIL(), [{"gamma": 1e3}, {"gamma": 0.1}], cv=2)
    model, direct = (Thresholded(inner).fit(DATA.bags, DATA.labels) for inner in (search, SIL(gamma=0.1)))
    assert (model.best_params_, model.threshold_) == ({"gamma": 0.1}, direct.threshold_)


def test_on_digits_it_mends_sils_labels_and_keeps_its_ranking():
    data = milgpu.fetch("digits")
    plain, mended = (milgpu.cross_validate(learner, data) for learner in (SIL(), Thresholded(SIL())))
    assert plain.metrics["instance_auc"] > 0.95
    assert plain.metrics["bag_accuracy"] < 0.6
    assert mended.metrics["bag_accuracy"] >= 0.82
    assert mended.metrics["instance_accuracy"] >= 0.93
    for before, after in zip(plain.fold_metrics, mended.fold_metrics, strict=True):
        assert (before["bag_auc"], before["instance_auc"]) == (after["bag_auc"], after["instance_auc"])
