import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn import metrics as sk
from sklearn.utils.class_weight import compute_class_weight

import milgpu
from milgpu.core import metrics, targets
from milgpu.core.targets import Binary, MultiClass, target_of_labels
from milgpu.learners import SIL
from tests.helpers import planted


@pytest.mark.parametrize(("classes", "kind"), [(["inactive", "active"], Binary), (["a", "b", "c"], MultiClass)])
@pytest.mark.parametrize("seed", range(3))
def test_a_target_agrees_with_scikit_learn(classes, kind, seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(len(classes), size=60)
    labels = np.array(classes)[y]
    target = target_of_labels(labels)
    assert (type(target), target.classes.tolist()) == (kind, classes)
    np.testing.assert_array_equal(target.encode(labels), y)

    logits = rng.normal(size=(60, len(classes))).round(1)
    p = softmax(logits, 1)
    own = torch.tensor(logits if kind is MultiClass else logits[:, 1] - logits[:, 0])
    scores = target.scores(own).numpy()
    np.testing.assert_allclose(target.probabilities(scores), p)
    assert float(target.loss(own, torch.tensor(y)).mean()) == pytest.approx(sk.log_loss(y, p))
    np.testing.assert_array_equal(target.scores_from_columns(target.columns(scores)), scores)
    balanced = compute_class_weight("balanced", classes=np.unique(y), y=y)
    np.testing.assert_allclose(target.class_weights("balanced", y, np.ones(60)), balanced)


@pytest.mark.parametrize(
    ("name", "n_classes"),
    [(name, 3) for name in Binary.metrics] + [(name, 2) for name in targets.METRICS if name != "c_index"],
)
def test_a_weight_is_a_number_of_copies_in_every_metric(name, n_classes):
    rng = np.random.default_rng(0)
    y, weights = rng.integers(n_classes, size=50), rng.integers(4, size=50)
    scores = rng.integers(-3, 4, (50, 3) if n_classes == 3 else 50).astype(float)
    scores[0], weights[0] = 9, 0  # so that nothing is retrieved at the highest score
    metric = targets.METRICS[name]
    assert metric(y, scores, weights * 1.0) == pytest.approx(metric(y.repeat(weights), scores.repeat(weights, 0)))


def test_searches_scorers_and_sweeps_follow_a_metrics_direction(monkeypatch):
    error = metrics.Metric(lambda *rows: 1 - metrics.auc(*rows), higher_is_better=False)
    monkeypatch.setitem(Binary.metrics, "error", error)
    monkeypatch.setitem(targets.METRICS, "error", error)
    data = planted()
    by_auc, by_error = (
        milgpu.BagSearchCV(SIL(threshold=None), [{"gamma": 100.0}, {"gamma": 0.1}], 3, metric).fit(
            data.bags, data.labels
        )
        for metric in ("bag_auc", "bag_error")
    )
    assert by_error.best_index_ == by_auc.best_index_ == 1
    assert by_error.best_score_ == pytest.approx(1 - by_auc.best_score_)
    new = planted(seed=1, shift=1.0)
    auc, negated = (milgpu.scorer(name)(by_auc, new.bags, new.labels) for name in ("bag_auc", "bag_error"))
    assert negated == pytest.approx(auc - 1)
    assert negated < 0

    pytest.importorskip("hydra")
    from milgpu.cli.command import _with_sweeper_direction

    for name, direction in (("bag_error", "minimize"), ("instance_auc", "maximize")):
        assert f"hydra.sweeper.direction={direction}" in _with_sweeper_direction(
            ["hydra/sweeper=optuna", f"metric={name}"]
        )
