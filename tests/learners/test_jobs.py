"""What reaches a learner's hook, and when. That a batch gives a loop's models is in the contract suite."""

import itertools

import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

import milgpu
from milgpu import BagSearchCV, Dataset, InputError, cross_validate
from milgpu.core.splits import make_splits
from milgpu.learners import MILR, SIL, MISVMBag, SILLogistic, Thresholded
from milgpu.learners.base import Capabilities, Job, fit_jobs
from milgpu.learners.deep.learner import DeepLearner
from milgpu.learners.svm import kernel
from milgpu.storage import checkpoints
from tests.helpers import make, planted

DATA = planted(48, shift=2.0)
EVERY = np.arange(48)
CANDIDATES = [{"C": 1.0}, {"C": 5.0}]


def test_a_nested_search_reaches_a_greedy_learner_as_one_batch_and_its_refits_as_another():
    batches = []

    class Greedy(SIL):
        @classmethod
        def _fit_jobs(cls, bags, jobs):
            jobs = list(jobs)
            batches.append(jobs)
            return super()._fit_jobs(bags, jobs)

    greedy, plain = (
        cross_validate(BagSearchCV(kind(threshold=None), CANDIDATES, 3), DATA, 2, repeats=2) for kind in (Greedy, SIL)
    )
    assert [len(batch) for batch in batches] == [4 * 2 * 3, 4]
    np.testing.assert_array_equal(greedy.pooled("instance")[1], plain.pooled("instance")[1])
    for number, fold in enumerate(greedy.folds):
        for job in batches[0][6 * number : 6 * number + 6]:
            assert set(job.train) < set(job.pool) == set(EVERY) - set(fold.test)
            np.testing.assert_array_equal(job.labels, DATA.labels[job.train])


@pytest.mark.parametrize("wrap", [lambda search: search, lambda search: Thresholded(search, cv=2)])
def test_a_stopped_nested_search_keeps_its_finished_folds(wrap, tmp_path, monkeypatch, one_thread, each_device):
    learner, solve, searches = wrap(BagSearchCV(SIL(), CANDIDATES, 3)), kernel.solve_svm, []
    numbers = itertools.count()

    def solve_until_the_third_search(grams, *arguments, **options):
        if len(grams) == 6:
            searches.append(None)
            if next(numbers) == 2:
                raise KeyboardInterrupt
        return solve(grams, *arguments, **options)

    unbroken = cross_validate(learner, DATA, 4)
    monkeypatch.setattr(kernel, "solve_svm", solve_until_the_third_search)
    with pytest.raises(KeyboardInterrupt), checkpoints.keeping(tmp_path):
        cross_validate(learner, DATA, 4)
    assert len(list(tmp_path.glob("fold-*"))) == 2
    before_the_stop = len(searches)
    assert before_the_stop == (3 if each_device.type == "cpu" else 4)  # a device had the last two at once
    with checkpoints.keeping(tmp_path):
        resumed = cross_validate(learner, DATA, 4)
    assert len(searches) == before_the_stop + 2
    assert resumed.metrics == unbroken.metrics


@pytest.mark.parametrize(
    "wrap",
    [
        lambda learner: BagSearchCV(learner, [{"lr": 0.01}], 2),
        lambda learner: Thresholded(learner, cv=2),
        lambda learner: Thresholded(learner, "one_sided", cv=2),
        lambda learner: BagSearchCV(Thresholded(learner, cv=2), [{}], 2),
    ],
)
def test_early_stopping_splits_no_group_in_any_inner_fit(wrap, monkeypatch):
    data, trainers, sides = planted(96), DeepLearner._trainers, []

    def watched(*arguments):
        for trainer in trainers(*arguments):
            sides.append([set(trainer.feed.bags.ids[part] // 4) for part in (trainer.train, trainer.validation)])
            yield trainer

    monkeypatch.setattr(DeepLearner, "_trainers", watched)
    cross_validate(wrap(make("Net", epochs=1)), Dataset(data.bags, data.labels, groups=np.arange(96) // 4), 2)
    assert len(sides) >= 6
    assert all(validation and not train & validation for train, validation in sides)


def test_each_job_has_its_own_learner_and_seed(one_thread):
    deep = make("ABMIL", epochs=2, dropout=0.3)
    jobs = [Job(learner, EVERY, DATA.labels, seed=seed) for learner, seed in ((deep, 1), (deep, 2), (MILR(), 1))]
    alone = [deep.with_params({"random_state": 1}), deep.with_params({"random_state": 2}), MILR()]
    for fit, learner in zip(fit_jobs(DATA.bags, jobs), alone, strict=True):
        expected = learner.fit(DATA.bags, DATA.labels).decision_function(DATA.bags)
        np.testing.assert_allclose(fit.bag_scores(EVERY), expected, rtol=0, atol=1e-13)  # the networks form a stack
    assert (deep.random_state, hasattr(deep, "classes_")) == (0, False)


def test_the_scaler_sees_the_pool_and_nothing_else():
    train, pool = EVERY[:20], EVERY[:30]
    jobs = [Job(SIL(), train, DATA.labels[train], pool=given) for given in (None, pool)]
    for fit, seen in zip(fit_jobs(DATA.bags, jobs), (train, pool), strict=True):
        np.testing.assert_allclose(fit.model.scaler_.scale, StandardScaler().fit(DATA.bags[seen].x).scale_)
        np.testing.assert_allclose(fit.bag_scores(EVERY), fit.model.decision_function(DATA.bags))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": [0, 1]}, "labels must have an entry for each of the 4"),
        ({"train": [0.0, 1.0, 2.0, 3.0]}, "lists of bag indices"),
        ({"train": [0, 1, 2, 99]}, "from 0 to 47"),
        ({"learner": StandardScaler()}, "takes a milgpu learner"),
        ({"pool": [0, 1]}, "pool must include its training bags"),
        ({"weights": [1, 1, -1, 1]}, "bag 2 has the weight -1"),
    ],
)
def test_a_bad_job_is_named(fields, message):
    with pytest.raises(InputError, match=message):
        list(fit_jobs(DATA.bags, [Job(**{"learner": SIL(), "train": EVERY[:4], "labels": [0, 1, 0, 1]} | fields)]))


@pytest.mark.parametrize("learner", [MILR(), MILR(link="softmax"), MILR(link="mean"), SILLogistic()], ids=repr)
def test_a_weakly_penalised_logistic_fit_is_the_same_beside_any_other(learner):
    data = planted(60, features=40, shift=1.0)
    splits = make_splits(3, data.labels)
    ((alone,),) = learner.held_out_scores(data.bags, data.labels, [{"C": 1e4}], splits[:1])
    _, (beside, _, _) = learner.held_out_scores(data.bags, data.labels, [{"C": 1.0}, {"C": 1e4}], splits)
    np.testing.assert_allclose(beside, alone, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_the_solvers_noise_does_not_choose_mi_svms_first_witnesses(seed):
    """With many features and a large C, most of SIL's instances tie on the margin."""
    data = planted(40, features=30, seed=seed, shift=1.5)
    candidates = [{"C": 100.0}, {"C": 110.0}]
    splits = make_splits(3, data.labels)
    together = MISVMBag(init="sil").held_out_scores(data.bags, data.labels, candidates, splits)
    for split, scores in zip(splits, together[1], strict=True):
        ((alone,),) = MISVMBag(init="sil").held_out_scores(data.bags, data.labels, candidates[1:], [split])
        np.testing.assert_allclose(scores, alone, atol=0.01)


@pytest.mark.usefixtures("one_thread", "each_device")
def test_a_search_around_a_threshold_keeps_each_fold_before_the_next_begins(tmp_path, monkeypatch):
    kept, solve = [], kernel.solve_svm
    monkeypatch.setattr(
        kernel, "solve_svm", lambda *a, **k: kept.append(len(list(tmp_path.glob("*")))) or solve(*a, **k)
    )
    with checkpoints.keeping(tmp_path):
        cross_validate(BagSearchCV(Thresholded(SIL(), cv=2), [{"estimator__C": 1.0}], 2), DATA, 3)
    assert np.bincount(kept).tolist() == [6, 6, 6]


def test_a_learner_gets_groups_by_asking_for_them():
    class Grouped(milgpu.learners.Learner):
        capabilities = Capabilities(groups=True)

        def _fit(self, bags, y, groups):
            self.groups_ = groups

        def _score_instances(self, bags):
            return bags.x[:, 0]

    assert (
        Grouped(threshold=None).fit(DATA.bags, DATA.labels, groups=EVERY // 2).groups_.tolist() == (EVERY // 2).tolist()
    )
