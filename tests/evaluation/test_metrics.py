import numpy as np
import pytest
from sklearn import metrics as sk
from sklearn.model_selection import cross_val_score

import milgpu
from milgpu.core.targets import Binary
from milgpu.learners import SILLogistic
from tests.helpers import planted


@pytest.mark.parametrize("seed", range(10))
def test_metrics_are_scikit_learns_with_ties_and_unknown_labels(seed):
    rng = np.random.default_rng(seed)
    labels, all_scores = rng.integers(-1, 2, 60), rng.integers(-3, 4, 60).astype(float)
    y, scores = labels[labels >= 0], all_scores[labels >= 0]
    assert Binary(np.arange(2)).measure(labels, all_scores) == pytest.approx(
        {
            "accuracy": sk.accuracy_score(y, scores > 0),
            "balanced_accuracy": sk.balanced_accuracy_score(y, scores > 0),
            "auc": sk.roc_auc_score(y, scores),
            "average_precision": sk.average_precision_score(y, scores),
            "f1": sk.f1_score(y, scores > 0),
            "tpr": sk.recall_score(y, scores > 0),
            "tnr": sk.recall_score(y, scores > 0, pos_label=0),
        }
    )


def test_a_metric_without_its_class_is_nan():
    found = Binary(np.arange(2)).measure(np.zeros(3, int), np.array([-1.0, 1.0, -2.0]))
    undefined = {name for name, value in found.items() if np.isnan(value)}
    assert undefined == {"auc", "average_precision", "tpr", "balanced_accuracy"}


def test_the_scorer_knows_a_positive_class_that_sorts_first():
    data = planted()
    labels = np.array(["inactive", "active"])[data.labels]
    expected = cross_val_score(SILLogistic(), data.bags, data.labels, cv=2, scoring="roc_auc")
    assert cross_val_score(SILLogistic(), data.bags, labels, cv=2, scoring=milgpu.scorer()) == pytest.approx(expected)
