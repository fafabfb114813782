"""Subclasses written as the manual teaches."""

from typing import ClassVar

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import milgpu
from milgpu import InputError, nn
from milgpu.core.rules import POSITIVE, at_least
from milgpu.core.segments import bag_max, bag_mean
from milgpu.learners import SIL, BagClassifier, DeepLearner, Learner, Thresholded
from milgpu.learners.base import Capabilities, Solution, with_parameters
from milgpu.learners.svm.alternation import AlternatingLearner, Run
from tests.helpers import SMALL, planted

DATA, NEW = planted(40), planted(40, seed=1)
SPLITS = [(np.arange(20), np.arange(20, 40)), (np.arange(20, 40), np.arange(20))]


@with_parameters
class Difference(Learner):
    power: float = 1.0
    _rules: ClassVar = Learner._rules | {"power": POSITIVE}

    def _fit(self, bags, y):
        x, positive = bags.x.cpu().numpy(), np.repeat(y, bags.sizes) == 1
        difference = x[positive].mean(0) - x[~positive].mean(0)
        self.coef_ = np.sign(difference) * np.abs(difference) ** self.power

    def _score_instances(self, bags):
        return bags.x @ torch.tensor(self.coef_).to(bags.device)


class BatchedDifference(Difference):
    """The upgrade step of a batched learner."""

    capabilities = Capabilities(batched=["power"])
    batches: ClassVar = []

    def fit_batch(self, bags, tasks):
        self.batches.append([(task.learner.power, task.counts(bags).sum()) for task in tasks])
        for task in tasks:
            task.learner._fit(bags[task.train], task.y)
        return [Solution() for _ in tasks]


class WholeBags(Learner):
    def __init__(self, shift=0.0, scale="standard", positive=None, device="auto"):
        self.shift, self.scale, self.positive, self.device = shift, scale, positive, device

    def _fit(self, bags, y):
        peaks = bag_max(bags.x, bags).cpu().numpy()
        self._direction = self.direction_ = peaks[y == 1].mean(0) - peaks[y == 0].mean(0)

    def _score_bags(self, bags):
        return bag_max(bags.x, bags) @ torch.tensor(self._direction).to(bags.device) + self.shift


class Twice(Run):
    def revise(self, solved):
        self.costs = self.costs * 2
        return len(self.objectives) < 2


class DoublingSVM(AlternatingLearner):
    def _runs(self, bags, y, tasks):
        inherited = np.repeat(y, bags.sizes)
        costs = [task.learner._costs(inherited, np.repeat(task.counts(bags), bags.sizes)) for task in tasks]
        grams = self._grams(bags, tasks)
        return [[Twice(gram, 2.0 * inherited - 1, own)] for gram, own in zip(grams, costs, strict=True)]


class MeanNetwork(nn.MILNetwork):
    def __init__(self, encoder, width, outputs):
        super().__init__()
        self.encoder, self.head = encoder, nn.LinearScorer(width, outputs)

    def explain(self, bags):
        logits = self.head(self.encoder(bags.x))
        return nn.Explanation(bag_mean(logits, bags), logits)


@with_parameters
class MeanPooling(DeepLearner):
    unused: int = 1
    _rules: ClassVar = DeepLearner._rules | {"unused": at_least(1)}

    def _build(self, outputs):
        return MeanNetwork(*self._encoder(), outputs)


class FromScratch(BagClassifier):
    def __init__(self, column=0):
        self.column = column

    def fit(self, bags, y):
        self.classes_, self.schema_ = np.unique(y), bags.schema
        return self

    def instance_scores(self, bags):
        return bags.x[:, self.column].numpy() - 2

    def decision_function(self, bags):
        return np.maximum.reduceat(self.instance_scores(bags), bags.starts)


class OwnFit(SIL):
    def fit(self, bags, y):
        super().fit(bags, y)
        self.offset_ = 100.0
        return self

    def instance_scores(self, bags):
        return super().instance_scores(bags) + self.offset_


class OwnInnerFit(SIL):
    def _fit(self, bags, y):
        super()._fit(bags, y)
        self.offset_ = 100.0

    def _score_instances(self, bags):
        return super()._score_instances(bags) + self.offset_


@pytest.mark.parametrize(
    ("learner", "candidates"),
    [
        (Difference(), [{"power": 1.0}, {"power": 2.0}]),
        (BatchedDifference(), [{"power": 1.0}, {"power": 2.0}]),
        (WholeBags(), [{"shift": 0.0}, {"shift": 1.0}]),
        (DoublingSVM(), [{"C": 0.5}, {"C": 1.0}]),
        (MeanPooling(**SMALL), [{"unused": 1}, {"lr": 0.01}]),
        (FromScratch(), [{"column": 2}, {"column": 0}]),
        (OwnFit(), [{"C": 0.5}, {"C": 1.0}]),
        (OwnInnerFit(), [{"C": 0.5}, {"C": 1.0}]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_subclass_is_searched_thresholded_and_cross_validated(learner, candidates):
    whole = Thresholded(milgpu.BagSearchCV(learner, candidates, cv=2), cv=2)
    assert milgpu.cross_validate(whole, DATA, 2).metrics["bag_auc_mean"] > 0.85
    model = learner.with_params({}).fit(DATA.bags, DATA.labels)
    assert roc_auc_score(NEW.instance_labels, model.instance_scores(NEW.bags)) > 0.9


def test_fit_batch_gets_a_search_as_one_batch():
    BatchedDifference.batches.clear()
    candidates = [{"power": 1.0}, {"power": 2.0}]
    batched, looped = (
        kind().held_out_scores(DATA.bags, DATA.labels, candidates, SPLITS) for kind in (BatchedDifference, Difference)
    )
    assert BatchedDifference.batches == [[(1.0, 20), (1.0, 20), (2.0, 20), (2.0, 20)]]
    np.testing.assert_allclose(batched, looped)


def test_rules_are_checked():
    with pytest.raises(InputError, match="power must be a positive number"):
        Difference(power=0).fit(DATA.bags, DATA.labels)
    with pytest.raises(InputError, match="scale must be"):
        Difference(scale="other").fit(DATA.bags, DATA.labels)


def test_an_alternating_step_is_taken():
    doubled, direct = DoublingSVM(1.0, tol=1e-6), SIL(2.0, tol=1e-6)
    scores = [model.fit(DATA.bags, DATA.labels).instance_scores(NEW.bags) for model in (doubled, direct)]
    np.testing.assert_allclose(*scores, atol=1e-4)
    assert doubled.n_iter_ == 2
