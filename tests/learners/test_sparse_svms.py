"""sMIL, sbMIL, stMIL and MissSVM against a generic solver of their primal problems, and against loops over SVC."""

from functools import partial

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.metrics.pairwise import rbf_kernel

import milgpu
from benchmarks import sparse_svms, tools
from milgpu.learners import SMIL, MissSVM, SbMIL, StMIL
from tests.helpers import needles, planted

C = 2.0
SETTINGS = {"scale": None, "tol": 1e-8, "gamma": 0.3, "threshold": None}


class Tiny:
    """Twelve bags of several sizes, with the kernel as explicit features."""

    def __init__(self, seed, kernel):
        self.data = planted(12, seed=seed, shift=1.5, largest=4)
        x = self.data.bags.x.numpy()
        self.features = x if kernel == "linear" else np.linalg.cholesky(rbf_kernel(x, gamma=0.3))
        self.bag = self.data.bags.index.numpy()
        self.unlabelled = self.data.labels[self.bag] == 1
        self.members = np.flatnonzero(self.data.labels)[:, None] == self.bag
        self.means = self.members / self.members.sum(1, keepdims=True) @ self.features
        self.negatives = self.features[~self.unlabelled]
        self.total = C * (len(self.negatives) + len(self.means)) / 2  # the cost of each kind of example

    def solve(self, *kinds, total=None):
        """Each kind is (rows, signs, margins). Gives the instances' scores."""
        rows, signs, margins = (
            np.concatenate([np.broadcast_to(k[i], len(k[0])) if i else k[0] for k in kinds]) for i in range(3)
        )
        costs = np.concatenate([np.full(len(kind[0]), (total or self.total) / len(kind[0])) for kind in kinds])
        d = rows.shape[1]
        A = np.hstack([signs[:, None] * rows, signs[:, None], np.eye(len(rows))])
        solved = minimize(
            lambda v: (v[:d] @ v[:d] / 2 + costs @ v[d + 1 :], np.concatenate([v[:d], [0], costs])),
            np.append(np.zeros(d + 1), np.ones(len(rows))),
            jac=True,
            method="SLSQP",
            bounds=[(None, None)] * (d + 1) + [(0, None)] * len(rows),
            constraints={"type": "ineq", "fun": lambda v: A @ v - margins, "jac": lambda v: A},
            options={"ftol": 1e-12, "maxiter": 1000},
        )
        return self.features @ solved.x[:d] + solved.x[d]

    def sparse_bags(self):
        return self.means, 1, 2 / self.members.sum(1) - 1

    def signed(self, scores):
        return self.features[self.unlabelled], np.where(scores[self.unlabelled] > 0, 1, -1), 1

    def smil(self):
        return self.solve((self.negatives, -1, 1), self.sparse_bags())

    def sbmil(self):
        scores = np.where(self.unlabelled, self.smil(), -np.inf)
        top = scores >= np.sort(scores)[-len(self.means)]
        return self.solve((self.features[top], 1, 1), (self.features[~top], -1, 1), total=C * len(top) / 2)

    def stmil(self):
        scores = self.smil()
        for _ in range(6):
            scores = self.solve((self.negatives, -1, 1), self.sparse_bags(), self.signed(scores))
        return scores

    def miss_svm(self):
        scores = self.solve((self.negatives, -1, 1), (self.means, 1, 1))
        for _ in range(6):
            by_bag = np.where(self.members, scores, -np.inf)
            witnesses = self.features[(by_bag > by_bag.max(1, keepdims=True) - 1e-5).argmax(1)]
            scores = self.solve((self.negatives, -1, 1), (witnesses, 1, 1), self.signed(scores))
        return scores


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize(
    ("learner", "naive"),
    [(SMIL, Tiny.smil), (SbMIL, Tiny.sbmil), (partial(StMIL, transduction=1.0), Tiny.stmil), (MissSVM, Tiny.miss_svm)],
)
def test_it_agrees_with_a_generic_solver(learner, naive, kernel, seed):
    tiny = Tiny(seed, kernel)
    model = learner(C, kernel=kernel, **SETTINGS).fit(tiny.data.bags, tiny.data.labels)
    np.testing.assert_allclose(model.instance_scores(tiny.data.bags), naive(tiny), atol=2e-3)


@pytest.mark.parametrize(
    ("learner", "looped"), [(SMIL, sparse_svms.smil), (SbMIL, sparse_svms.sbmil), (MissSVM, sparse_svms.miss_svm)]
)
def test_the_benchmarks_peer_is_the_same_algorithm(learner, looped):
    data = needles(30, 15, size=4, features=30)
    x = data.bags.x.double().numpy()
    bag = data.bags.index.numpy()
    model = learner(0.3, scale=None, tol=1e-7, gamma=0.01, threshold=None).fit(data.bags, data.labels)
    np.testing.assert_allclose(
        model.instance_scores(data.bags), looped(x, data.labels[bag], bag, 0.3, 0.01, 1e-7)(x), atol=5e-3
    )


@pytest.mark.parametrize("learner", [StMIL, MissSVM])
def test_the_objective_falls_once_the_unlabelled_instances_count(learner):
    data = planted(80, shift=1.5)
    objectives = learner(kernel="linear", tol=1e-7).fit(data.bags, data.labels).objectives_
    assert len(objectives) > 2
    assert (np.diff(objectives[1:]) < 1e-5).all()


@pytest.mark.parametrize("seed", range(5))
def test_the_default_stmil_does_not_hold_the_witnesses_negative(seed):
    data, new = tools.planted(500, size=10, seed=seed), tools.planted(2000, size=10, seed=seed + 1)
    assert milgpu.evaluate(StMIL().fit(data.bags, data.y), new).metrics["bag_auc"] > 0.9


@pytest.mark.parametrize("learner", [SMIL, SbMIL, StMIL, MissSVM])
def test_folds_that_share_a_formed_matrix_give_their_own_fits(learner):
    data = planted(60, shift=1.5)
    splits = [(np.flatnonzero(np.arange(60) % 5 != k), np.flatnonzero(np.arange(60) % 5 == k)) for k in range(5)]
    (together,) = learner(**SETTINGS).held_out_scores(data.bags, data.labels, [{}], splits)
    for scores, (train, test) in zip(together, splits, strict=True):
        alone = learner(**SETTINGS).fit(data.bags[train], data.labels[train])
        np.testing.assert_allclose(scores, alone.decision_function(data.bags[test]), atol=1e-5)
