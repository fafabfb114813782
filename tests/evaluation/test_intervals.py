import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

import milgpu
from milgpu.learners import MILR
from milgpu.runtime.errors import InputError
from tests.helpers import planted, with_target

DATA = planted(60, shift=1.0)
MODEL = MILR(device="cpu", threshold=None).fit(planted(seed=1).bags, planted(seed=1).labels)


def test_an_interval_is_scipys():
    pair = (DATA.labels, MODEL.decision_function(DATA.bags))
    theirs = stats.bootstrap(pair, roc_auc_score, n_resamples=500, paired=True, method="percentile", random_state=0)
    ours = milgpu.evaluate(MODEL, DATA).intervals("bag_auc")
    assert ours == {"bag_auc": pytest.approx(theirs.confidence_interval, abs=0.03)}


def test_copies_within_a_group_add_nothing():
    copies = np.arange(60).repeat(9)
    labels = DATA.instance_labels[DATA.bags.rows_of(copies)]

    def widths(bags, y, **known):
        intervals = milgpu.evaluate(MODEL, milgpu.Dataset(list(bags), y, **known)).intervals(resamples=400)
        return np.ptp([intervals[name] for name in ("bag_auc", "bag_log_loss", "instance_auc")], axis=1)

    once = widths(DATA.bags, DATA.labels, instance_labels=DATA.instance_labels)
    grouped = widths(DATA.bags[copies], DATA.labels[copies], instance_labels=labels, groups=copies)
    rng = np.random.default_rng(0)
    near_copies = [bag.numpy() + rng.normal(0, 0.02, bag.shape) for bag in DATA.bags[copies]]  # which nothing ties
    apart = widths(near_copies, DATA.labels[copies], instance_labels=labels)
    np.testing.assert_allclose(grouped, once, rtol=0.25)
    np.testing.assert_allclose(3 * apart, once, rtol=0.25)


@pytest.mark.parametrize("target", ["classes", "multilabel", "regression", "survival"])
def test_every_targets_metrics_lie_in_their_intervals(target):
    result = milgpu.cross_validate(MILR(0.01, threshold=None), with_target(target), 3, repeats=2)
    intervals = result.intervals(resamples=60)
    assert set(intervals) == {f"bag_{name}" for name in result.target.all_metrics}
    for name, (low, high) in intervals.items():
        assert low <= result.metrics[name] <= high


def test_one_group_has_no_interval_and_a_wrong_name_is_refused():
    result = milgpu.evaluate(MODEL, milgpu.Dataset(DATA.bags, DATA.labels, groups=np.zeros(60)))
    assert result.intervals() == {}
    with pytest.raises(InputError, match="no interval of 'auc'"):
        result.intervals(["auc"])
