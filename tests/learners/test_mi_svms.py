"""Each MI SVM against a naive version of itself."""

import itertools

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import pairwise_kernels, rbf_kernel
from sklearn.svm import SVC

from benchmarks.alternating import bag_svm, instance_svm
from milgpu.learners import KISVM, MICA, MISMO, MISVMBag, MISVMInstance
from milgpu.learners.base import Job, fit_jobs
from milgpu.learners.svm.alternation import Run, alternate
from milgpu.runtime import monitor
from milgpu.solvers.kernels import Gram
from tests.helpers import arrays, make, planted, weka, with_target
from tests.solvers.problems import KERNELS, noisy, settings

DATA, NEW = planted(40, shift=2), planted(seed=1)
X, BAG = DATA.bags.x.numpy(), DATA.bags.index.numpy()
INHERITED = DATA.labels[BAG]
kernels = pytest.mark.parametrize(
    "kernel", [settings(kernel) | {"tol": 1e-6} for kernel in KERNELS], ids=lambda k: k["kernel"]
)


def between(a, b, kernel):
    return pairwise_kernels(a, b, kernel["kernel"], filter_params=True, **kernel)


@kernels
@pytest.mark.parametrize(("learner", "naive"), [(MISVMInstance, instance_svm), (MISVMBag, bag_svm)])
def test_andrews_svms_are_a_loop_over_svc(learner, naive, kernel):
    model = learner(3.0, scale=None, threshold=None, **kernel).fit(DATA.bags, DATA.labels)
    expected = naive(X, INHERITED, BAG, C=3.0, **kernel).decision_function(NEW.bags.x)
    np.testing.assert_allclose(model.instance_scores(NEW.bags), expected, atol=0.01)
    assert model.n_iter_ > 1
    assert (np.diff(model.objectives_[1:]) < 1e-4).all()


def test_mi_svm_keeps_the_better_of_its_two_starts():
    ends = []
    for seed in range(4):
        data = planted(40, shift=1, seed=seed)
        ends.append(
            [
                MISVMBag(10.0, init=i, threshold=None).fit(data.bags, data.labels).objectives_[-1]
                for i in ("both", "centroid", "sil")
            ]
        )
    both, *single = np.transpose(ends)
    np.testing.assert_allclose(both, np.minimum(*single), rtol=1e-3)
    assert np.abs(single[0] / single[1] - 1).max() > 0.01


@pytest.mark.parametrize("seed", range(4))
def test_neither_noise_nor_order_chooses_among_primary_instances_that_tie(seed, each_device):
    """SIL's SVR leaves several instances of a bag on the edge of the tube."""
    data = with_target("regression", 20, seed, largest=8)

    def scores(bags, tol):
        learner = MISVMBag(100.0, gamma=1.0, init="sil", max_iter=2, target="regression", tol=tol)
        return learner.fit(bags, data.labels).decision_function(data.bags)

    turned = [bag[::-1].copy() for bag in arrays(data)]
    np.testing.assert_allclose(scores(turned, 1e-7), scores(data.bags, 1e-6), atol=1e-3)


@kernels
def test_mica_is_a_loop_over_svc(kernel):
    gram, positives = between(X, X, kernel), np.flatnonzero(DATA.labels)
    members = positives[:, None] == BAG
    labels, seen = np.repeat([1, 0], [len(positives), (INHERITED == 0).sum()]), set()
    while members.tobytes() not in seen:
        seen.add(members.tobytes())
        mixing = np.vstack([members / members.sum(1, keepdims=True), np.eye(len(X))[INHERITED == 0]])
        svc = SVC(C=3.0, kernel="precomputed", tol=1e-8).fit(mixing @ gram @ mixing.T, labels)
        scores = np.where(positives[:, None] == BAG, svc.decision_function(gram @ mixing.T), -np.inf)
        members = (scores > 1 + 1e-4) | (scores == scores.max(1, keepdims=True))
    model = MICA(3.0, scale=None, threshold=None, **kernel).fit(DATA.bags, DATA.labels)
    expected = svc.decision_function(between(NEW.bags.x, X, kernel) @ mixing.T)
    np.testing.assert_allclose(model.instance_scores(NEW.bags), expected, atol=0.01)
    assert len(seen) > 2


@pytest.mark.parametrize("seed", range(3))
def test_ki_svm_solves_the_relaxation_over_all_choices(seed):
    """The same convex problem as one QCQP: maximise y'beta - t, with t >= beta' K_d beta / 2 for every choice d."""
    data = planted(8, shift=1, seed=seed, largest=3)
    x, positives, negatives = data.bags.x.numpy(), np.flatnonzero(data.labels), data.bags.rows_of(data.labels == 0)
    choices = itertools.product(*(data.bags.rows_of([bag]) for bag in positives))
    grams = np.array([rbf_kernel(x[[*choice, *negatives]], gamma=0.3) for choice in choices])
    y = np.repeat([1.0, -1.0], [len(positives), len(negatives)])
    constraints = [
        {"type": "eq", "fun": lambda v: v[1:].sum()},
        {"type": "ineq", "fun": lambda v: v[0] - grams @ v[1:] @ v[1:] / 2},
    ]
    bounds = [(0, None), *(sorted((0, 5 * sign)) for sign in y)]
    best = minimize(lambda v: v[0] - y @ v[1:], np.zeros(len(y) + 1), bounds=bounds, constraints=constraints, tol=1e-9)
    model = KISVM(5.0, gamma=0.3, scale=None, gap=1e-5, tol=1e-6, max_iter=2000, threshold=None).fit(
        data.bags, data.labels
    )
    assert model.objectives_[1:].min() == pytest.approx(-best.fun, rel=0.01)
    one_choice = MISVMBag(5.0, gamma=0.3, scale=None).fit(data.bags, data.labels).objectives_[-1]
    assert -best.fun < 0.97 * one_choice  # so that a single choice could not have passed


def test_ki_svm_labels_as_well_as_it_ranks():
    train = planted(40)  # drawn as NEW is
    assert KISVM(10.0).fit(train.bags, train.labels).score(NEW.bags, NEW.labels) > 0.85


@kernels
@pytest.mark.parametrize("normalize", [True, False])
def test_mi_smo_is_svc_on_the_set_kernel(kernel, normalize, monkeypatch):
    def sums(bags, others):
        return np.array([[between(a, b, kernel).sum() for b in others] for a in bags])

    def gram(bags):
        norms = [np.sqrt([between(a, a, kernel).sum() for a in some]) for some in (bags, arrays(train))]
        return sums(bags, arrays(train)) / (np.outer(*norms) if normalize else 1)

    monkeypatch.setattr("milgpu.learners.svm.set_kernels.tile_side", lambda device: 7)  # bags straddle tiles
    train, new = DATA[:16], arrays(NEW[:6])
    peer = SVC(C=0.5, kernel="precomputed", tol=1e-8).fit(gram(arrays(train)), train.labels)
    model = MISMO(0.5, scale=None, threshold=None, normalize=normalize, **kernel).fit(train.bags, train.labels)
    np.testing.assert_allclose(model.decision_function(new), peer.decision_function(gram(new)), atol=0.01)


@pytest.mark.parametrize("name", ["MISVMInstance", "MISVMBag", "MICA", "KISVM", "MISMO"])
def test_past_the_memory_budget_the_model_is_the_same(name, monkeypatch):
    def scores():
        learner, split = make(name, tol=1e-7), (np.arange(30), np.arange(30, 40))
        held_out = learner.held_out_scores(DATA.bags, DATA.labels, [{"gamma": 0.1}, {"gamma": 0.5}], [split])
        return np.append(held_out, learner.fit(DATA.bags, DATA.labels).instance_scores(NEW.bags))

    stored = scores()
    monkeypatch.setenv("MILGPU_MEMORY_MB", "0")
    np.testing.assert_allclose(scores(), stored, atol=0.01)


@pytest.mark.parametrize(
    "name",
    [
        *("adult_1of3", "diabetes_1of2", "diabetes_2of3", "spam_1of2", "tictactoe_1of2", "tictactoe_2of3"),
        *("transfusion_1of2", "transfusion_2of3"),
    ],
)
def test_mi_svm_gives_wekas_labels(reference, name):
    train, test, theirs = weka(reference, name, "MISVM")
    model = MISVMInstance(kernel="linear", scale="minmax", threshold=None).fit(train.bags, train.labels)
    ours = np.concatenate(model.bag_and_instance_scores(test.bags)) > 0
    agreement = np.mean(ours == np.concatenate([theirs["bag"].predicted, theirs["instance"].predicted]))
    assert agreement >= 0.98


def test_a_cycle_ends_a_run_and_finished_runs_drop_out():
    class Cycling(Run):
        def revise(self, solved):
            return self.is_new(np.array([len(self.objectives) % self.period]))

    _, y, points = noisy(20)
    runs = [Cycling(Gram(points, KERNELS[0]), y, np.ones(20)) for _ in range(3)]
    for run, period in zip(runs, (1, 3, 99), strict=True):
        run.period = period
    with pytest.warns(ConvergenceWarning, match="1 of 3 fits had not settled"):
        alternate(runs, 1e-3, max_iter=10)
    assert [len(run.objectives) for run in runs] == [2, 4, 10]


def test_the_objective_is_logged():
    class Recorder(monitor.Monitor):
        def scalar(self, *point):
            points.append(point)

    points = []
    with monitor.watch(Recorder()), monitor.section("here"):
        model = MISVMInstance(threshold=None).fit(DATA.bags, DATA.labels)
    assert points == [("objective/here", value, step) for step, value in enumerate(model.objectives_)]


def test_rounding_does_not_choose_the_witnesses_where_large_coefficients_cancel():
    """The first SVM has w = 0 here, and its scores differ by about 1e-8."""
    data = planted()
    weights = np.random.default_rng(0).uniform(0.5, 2, 30)
    learner = MISVMBag(C=30.0, kernel="poly", tol=1e-7, threshold=None)
    job = Job(learner, np.arange(30), 1 - data.y, weights=weights, pool=np.arange(30)).subset(np.arange(8, 30))
    rng = np.random.default_rng(1)
    objectives = []
    for _ in range(30):
        (fit,) = fit_jobs([bag * (1 + 1e-15 * rng.normal(size=bag.shape)) for bag in arrays(data)], [job])
        objectives.append(fit.model.objectives_[-1])
    np.testing.assert_allclose(objectives, objectives[0], rtol=1e-6)
