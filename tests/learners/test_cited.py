"""Bagging, DD-SVM, and Blum and Kalai's reduction."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

import milgpu
from milgpu.learners import DDSVM, MILR, MITI, SIL, BlumKalai, CitationKNN, MIEnsemble
from milgpu.learners.base import Job
from milgpu.learners.linear.one_sided import gamma_from_sizes
from tests.helpers import arrays, planted, with_target

DATA = planted(60, shift=2.0)
NEW = planted(200, seed=1, shift=2.0)


def jobs_of(ensemble):
    job = Job.on_all(ensemble, DATA.bags, DATA.labels)
    return job.new_model()._plan(DATA.bags, job).jobs


def test_a_member_is_the_fit_to_its_bootstrap_sample():
    member = MILR(scale=None, tol=1e-9, threshold=None)
    ensemble = MIEnsemble(member, 4, combine="mean", threshold=None)
    samples = [job.train.repeat(job.weights.astype(int)) for job in jobs_of(ensemble)]
    assert [np.bincount(DATA.labels[sample]).tolist() for sample in samples] == [[30, 30]] * 4
    assert 0.5 < np.mean([len(set(sample)) for sample in samples]) / 60 < 0.75
    by_hand = [member.fit(DATA.bags[own], DATA.labels[own]).decision_function(NEW.bags) for own in samples]
    np.testing.assert_allclose(
        ensemble.fit(DATA.bags, DATA.labels).decision_function(NEW.bags), np.mean(by_hand, 0), atol=1e-4
    )


@pytest.mark.parametrize("learner", [CitationKNN(), milgpu.BagSearchCV(SIL(), 2, 2)], ids=repr)
def test_no_member_has_a_bag_twice(learner):
    for job in jobs_of(MIEnsemble(learner, 3)):
        assert len(set(job.train)) == len(job.train) < 60
    assert MIEnsemble(learner, 2).fit(DATA.bags, DATA.labels).predict(NEW.bags).shape == (200,)


def test_the_members_of_an_svm_are_one_batch(monkeypatch):
    batches = []
    fit_batch = SIL.fit_batch
    monkeypatch.setattr(SIL, "fit_batch", lambda *arguments: batches.append(len(arguments[2])) or fit_batch(*arguments))
    MIEnsemble(SIL(), 7, threshold=None).fit(DATA.bags, DATA.labels)
    assert batches == [7]


def test_the_majority_predicts_and_beats_one_tree():
    model = MIEnsemble(MITI(), 15, threshold=None).fit(DATA.bags, DATA.labels)
    votes = np.mean([member.predict(NEW.bags) for member in model.members_], 0)
    np.testing.assert_array_equal(model.predict(NEW.bags), votes > 0.5)
    aucs = [milgpu.evaluate(own, NEW).metrics["bag_auc"] for own in (model, MITI().fit(DATA.bags, DATA.labels))]
    assert aucs[0] > aucs[1]


@pytest.mark.parametrize("target", ["classes", "multilabel", "regression", "survival"])
def test_an_ensemble_takes_its_learners_targets(target, tmp_path):
    data = with_target(target)
    milgpu.save(MIEnsemble(MILR(), 3).fit(data.bags, data.labels), tmp_path / "model")
    result = milgpu.evaluate(milgpu.load(tmp_path / "model"), with_target(target, seed=1))
    assert result.metrics[result.target.default_metric] > 0.75


def test_dd_svm_is_an_svc_on_distances_to_its_prototypes():
    model = DDSVM(scale=None, gamma=0.05, tol=1e-7, threshold=None).fit(DATA.bags, DATA.labels)

    def embedded(data):
        return [np.linalg.norm((bag[:, None] - model.centres_) * model.scales_, axis=2).min(0) for bag in arrays(data)]

    peer = SVC(C=10, gamma=0.05, tol=1e-7).fit(embedded(DATA), DATA.labels)
    np.testing.assert_allclose(model.decision_function(NEW.bags), peer.decision_function(embedded(NEW)), atol=1e-3)


def test_dd_svm_has_a_prototype_for_each_class_and_heeds_weights():
    rng = np.random.default_rng(0)
    x = rng.normal(0, 3, (80, 4, 2))
    labels = np.arange(80) % 2
    x[:, 0] = np.where(labels[:, None], [6, 6], [-6, 6]) + rng.normal(0, 0.2, (80, 2))
    is_wrong = np.arange(80) >= 30
    model = DDSVM(scale=None).fit(list(x), labels ^ is_wrong, sample_weight=np.where(is_wrong, 1e-3, 1))
    for concept in ([6, 6], [-6, 6]):
        assert np.linalg.norm(model.centres_ - concept, axis=1).min() < 1
    assert model.score(list(x), labels) > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_blum_and_kalai_label_instances_where_sil_is_at_chance(seed):
    data = milgpu.fetch("gaussian", gamma=0.1, n_bags=10_000, random_state=seed)
    new = milgpu.fetch("gaussian", random_state=seed + 10)
    model = BlumKalai().fit(data.bags, data.labels)
    assert model.noise_ == pytest.approx(0.9, abs=0.03)
    assert milgpu.evaluate(model, new).metrics["instance_accuracy"] > 0.9
    plain = milgpu.learners.SILLogistic(threshold=None).fit(data.bags, data.labels)
    assert milgpu.evaluate(plain, new).metrics["instance_accuracy"] < 0.55


def test_without_noise_it_is_logistic_regression():
    x = DATA.bags.x.numpy()
    model = BlumKalai(0.5, noise=0, scale=None, threshold=None).fit(DATA.bags, DATA.labels)
    peer = LogisticRegression(C=0.5, tol=1e-10).fit(x, DATA.labels.repeat(DATA.bags.sizes))
    np.testing.assert_allclose(model.instance_scores(DATA.bags), peer.decision_function(x), atol=1e-4)


def test_gamma_follows_from_the_bags_labels_and_sizes():
    assert gamma_from_sizes(np.full(100, 5), np.arange(100) < 70, np.ones(100)) == pytest.approx(0.3 ** (4 / 5))
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 12, 20_000)
    positives = rng.binomial(sizes, 0.15)
    true = sizes[positives == 0].sum() / (sizes - positives).sum()
    assert gamma_from_sizes(sizes, positives > 0, np.ones(20_000)) == pytest.approx(true, abs=0.005)
