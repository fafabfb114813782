import numpy as np
import pytest

import milgpu
from milgpu.core.metrics import most_accurate_threshold
from milgpu.learners import MILR, SIL, Thresholded
from milgpu.runtime.errors import DataWarning, InputError
from tests.helpers import arrays, planted

DATA = planted(40, shift=2)
SPLITS = [(np.arange(20), np.arange(20, 40)), (np.arange(20, 40), np.arange(20))]
HELD_OUT_LABELS = np.concatenate([DATA.labels[test] for _, test in SPLITS])


@pytest.mark.parametrize("seed", range(20))
def test_no_threshold_is_more_accurate(seed):
    rng = np.random.default_rng(seed)
    scores, positive = rng.integers(0, 6, 12).astype(float), rng.random(12) < rng.random()
    best = max(np.mean((scores > cut) == positive) for cut in np.arange(-0.5, 6))
    assert np.mean((scores > most_accurate_threshold(scores, positive)) == positive) == best


def held_out_on_the_scale_of(final, level):
    """Each test bag's scores, moved by the line that makes its fold's model agree with `final` on the training bags.

    The two are compared on each bag's score, or its best instance's. Both classes have ten bags in each half.
    """

    def scores(model, bags):
        score = model.decision_function if level == "bag" else model.instance_scores
        return [score([bag]) for bag in arrays(DATA[bags])]

    for train, test in SPLITS:
        fold = MILR(scale=None, threshold=None).fit(DATA.bags[train], DATA.labels[train])
        own, reference = (np.array([bag.max() for bag in scores(model, train)]) for model in (fold, final))
        yield from ((bag - own.mean()) / own.std() * reference.std() + reference.mean() for bag in scores(fold, test))


@pytest.mark.parametrize("quantile", [1.0, 0.9])
def test_one_sided_clears_the_held_out_negative_instances(quantile):
    model = Thresholded(MILR(scale=None), "one_sided", quantile=quantile, cv=SPLITS).fit(DATA.bags, DATA.labels)
    plain = MILR(scale=None, threshold=None).fit(DATA.bags, DATA.labels)
    by_bag = zip(held_out_on_the_scale_of(plain, "instance"), HELD_OUT_LABELS, strict=True)
    scores = np.concatenate([own for own, label in by_bag if not label])
    assert model.threshold_ == pytest.approx(np.quantile(scores, quantile, method="inverted_cdf"))
    np.testing.assert_allclose(model.instance_scores(DATA.bags), plain.instance_scores(DATA.bags) - model.threshold_)


def test_no_threshold_labels_the_held_out_bags_better():
    model = Thresholded(MILR(scale=None), cv=SPLITS).fit(DATA.bags, DATA.labels)
    plain = MILR(scale=None, threshold=None).fit(DATA.bags, DATA.labels)
    scores = np.concatenate(list(held_out_on_the_scale_of(plain, "bag")))
    best = max(np.mean((scores > cut) == HELD_OUT_LABELS) for cut in scores)
    assert np.mean((scores > model.threshold_) == HELD_OUT_LABELS) == best
    np.testing.assert_allclose(
        model.decision_function(DATA.bags), plain.decision_function(DATA.bags) - model.threshold_
    )


def test_round_a_search_it_takes_the_best_learner():
    search = milgpu.BagSearchCV(SIL(), [{"gamma": 1e3}, {"gamma": 0.1}], cv=2)
    model, direct = (Thresholded(inner).fit(DATA.bags, DATA.labels) for inner in (search, SIL(gamma=0.1)))
    assert (model.best_params_, model.threshold_) == ({"gamma": 0.1}, direct.threshold_)


@pytest.mark.slow
def test_on_digits_it_mends_sils_labels_and_keeps_its_ranking():
    data = milgpu.fetch("digits")
    plain, mended = (milgpu.cross_validate(learner, data) for learner in (SIL(threshold=None), Thresholded(SIL())))
    assert plain.metrics["instance_auc"] > 0.95
    assert plain.metrics["bag_accuracy"] < 0.6
    assert mended.metrics["bag_accuracy"] >= 0.82
    assert mended.metrics["instance_accuracy"] >= 0.93
    for before, after in zip(plain.fold_metrics, mended.fold_metrics, strict=True):
        assert (before["bag_auc"], before["instance_auc"]) == (after["bag_auc"], after["instance_auc"])


@pytest.mark.parametrize(("method", "level"), [("recall", 0.9), ("recall", 0.5), ("precision", 0.9), ("budget", 0.2)])
def test_an_operating_point_holds_on_fresh_bags(method, level):
    data, new = planted(1000, shift=1.3), planted(3000, seed=1, shift=1.3)
    model = Thresholded(MILR(), method, level=level).fit(data.bags, data.y)
    flagged = model.predict(new.bags)
    reached = {"recall": flagged[new.y == 1].mean(), "precision": new.y[flagged == 1].mean(), "budget": flagged.mean()}
    assert reached[method] == pytest.approx(level, abs=0.05)
    assert milgpu.evaluate(model, new).operating_point() == pytest.approx({"method": method, "level": level} | reached)
    plain = MILR().fit(data.bags, data.y)
    assert np.mean(model.predict_instances(new.bags) == plain.predict_instances(new.bags)) > 0.97


def test_a_point_out_of_reach_and_a_missing_level_are_named():
    with pytest.raises(InputError, match="a recall needs level"):
        Thresholded(MILR(), "recall", level=90).fit(DATA.bags, DATA.y)
    bags = [np.array([[number % 2, 1.0 - number % 2]]) for number in range(200)]  # two scores, neither of them pure
    labels = (np.arange(200) % 2) ^ (np.arange(200) % 10 < 2)
    with pytest.warns(DataWarning, match="no cut reaches a precision of 0.99"):
        Thresholded(MILR(), "precision", level=0.99).fit(bags, labels)
