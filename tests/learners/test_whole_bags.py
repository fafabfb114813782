"""The learners on summaries, dissimilarities and forests, against plain loops and scikit-learn."""

import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.spatial.distance import cdist, pdist
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

import milgpu
from milgpu.learners import DDSVM, MILES, MIGraph, MInD, SILForest, SummaryForest, SummarySVM
from milgpu.learners.summaries import bag_quantiles
from milgpu.learners.svm.set_kernels import clique_weights
from milgpu.solvers import distances
from milgpu.solvers.linear_svm import solve_sparse_svm
from tests.helpers import arrays, planted

DATA = planted(40, shift=1.5, largest=9)
BAGS = arrays(DATA)
NEW = arrays(planted(seed=1, shift=1.5, largest=9))
VALUES = np.array([bag[:, 0].max() for bag in BAGS]) * 10 + 100
EXACT = {"scale": None, "tol": 1e-7, "threshold": None}
either_target = pytest.mark.parametrize("target", ["classes", "regression"])


def quantiles(bags, count=7):
    return np.array([np.quantile(bag, np.linspace(0, 1, count), axis=0).ravel() for bag in bags])


def ours(learner, target):
    labels = DATA.labels if target == "classes" else VALUES
    return learner.set_params(target=target).fit(BAGS, labels).decision_function(NEW)


def theirs(train, test, target, *steps, **settings):
    if target == "classes":
        return make_pipeline(*steps, SVC(C=10, tol=1e-8, **settings)).fit(train, DATA.labels).decision_function(test)
    svr = make_pipeline(*steps, SVR(C=10, tol=1e-8, **settings)).fit(train, (VALUES - VALUES.mean()) / VALUES.std())
    return svr.predict(test) * VALUES.std() + VALUES.mean()


def same(a, b, atol=2e-3):
    np.testing.assert_allclose(a, b, atol=atol, rtol=0)


def test_quantiles_are_numpys():
    bags = [*BAGS, BAGS[0][:1]]
    same(bag_quantiles(milgpu.Bags.from_list(bags), 7), quantiles(bags), 1e-12)
    same(bag_quantiles(milgpu.Bags.from_list(bags), 1), [np.median(bag, 0) for bag in bags], 1e-12)


@either_target
def test_the_summary_svm_is_scikit_learns_on_standardised_quantiles(target):
    same(
        ours(SummarySVM(tol=1e-7, threshold=None), target),
        theirs(quantiles(BAGS), quantiles(NEW), target, StandardScaler()),
    )


def cliques(bag):
    return 1 / (cdist(bag, bag) <= pdist(bag).mean() * (1 + 1e-9)).sum(1)


@either_target
def test_mi_graph_is_an_svm_on_its_kernel(target):
    def pair(a, b):
        return cliques(a) @ np.exp(-0.2 * cdist(a, b, "sqeuclidean")) @ cliques(b)

    def matrix(bags):
        norms = [[pair(bag, bag) ** 0.5 for bag in own] for own in (bags, BAGS)]
        return np.array([[pair(a, b) for b in BAGS] for a in bags]) / np.outer(*norms)

    same(ours(MIGraph(gamma=0.2, **EXACT), target), theirs(matrix(BAGS), matrix(NEW), target, kernel="precomputed"))


def test_a_large_bags_cliques_are_found_in_blocks(monkeypatch):
    monkeypatch.setattr(distances, "HOST_BLOCK", 1)
    bags = [np.random.default_rng(0).normal(size=(size, 3)) + 1e3 for size in (70, 70, 2)]
    bags.append(np.repeat(bags[2], [3, 1], 0))
    same(clique_weights(milgpu.Bags.from_list(bags)), np.concatenate(list(map(cliques, bags))), 1e-12)


def linear_svm(train, test, target):
    radius = train.var(0).sum() ** 0.5
    return theirs(*((rows - train.mean(0)) / radius for rows in (train, test)), target, kernel="linear")


@either_target
def test_mind_is_a_linear_svm_on_mean_min_distances(target, monkeypatch):
    def embedded(bags):
        return np.array([[cdist(a, b, "sqeuclidean").min(1).mean() for b in BAGS] for a in bags])

    monkeypatch.setattr(distances, "HOST_BLOCK", 1)
    same(ours(MInD(**EXACT), target), linear_svm(embedded(BAGS), embedded(NEW), target))


def similarities(bags):
    return np.array([np.exp(-0.2 * cdist(bag, np.concatenate(BAGS), "sqeuclidean")).max(0) for bag in bags])


@either_target
def test_miles_with_the_l2_penalty_is_a_linear_svm_on_its_embedding(target):
    expected = linear_svm(similarities(BAGS), similarities(NEW), target)
    same(ours(MILES(gamma=0.2, penalty="l2", **EXACT), target), expected)


def whole_program(x, signs, margins, costs):
    """The primal, with a variable for each side of w and of b."""
    signed = signs[:, None] * np.column_stack([x, np.ones(len(x))])
    prices = np.append(np.ones(x.shape[1]), 0)
    return linprog(np.concatenate([prices, prices, costs]), -np.hstack([signed, -signed, np.eye(len(x))]), -margins)


@pytest.mark.parametrize("seed", range(3))
def test_the_sparse_svm_reaches_the_optimum_of_the_whole_program(seed):
    rng = np.random.default_rng(seed)
    x = rng.random((60, 400))
    signs = rng.choice([-1.0, 1.0], 60)
    margins = rng.uniform(0.5, 1, 60)
    costs = rng.uniform(0, 10.0 ** (seed - 1), 60)
    w, b = solve_sparse_svm(x, signs, margins, costs, 1e-7)
    objective = np.abs(w).sum() + costs @ np.maximum(0, margins - signs * (x @ w + b))
    assert objective == pytest.approx(whole_program(x, signs, margins, costs).fun, rel=1e-6)


def test_miles_is_the_papers_linear_program_and_its_contributions_sum_to_its_scores():
    model = MILES(2.0, gamma=0.2, **EXACT).fit(BAGS, DATA.labels)
    signs = 2.0 * DATA.labels - 1
    objective = np.abs(model.coef_).sum() + 2 * np.maximum(0, 1 - signs * model.decision_function(BAGS)).sum()
    assert objective == pytest.approx(whole_program(similarities(BAGS), signs, np.ones(40), np.full(40, 2.0)).fun)
    assert len(model.prototypes_) < 40
    doubled = [np.vstack([bag, bag]) for bag in NEW]
    parts = np.split(model.contributions(doubled), np.cumsum([len(bag) for bag in doubled])[:-1])
    same([part.sum() + model.intercept_ for part in parts], model.decision_function(NEW), 1e-9)
    same(*parts[0].reshape(2, -1), 1e-12)


def test_miles_draws_its_prototypes_from_the_training_bags():
    jobs = milgpu.learners.base.Job(MILES(penalty="l2", max_prototypes=9, scale=None), np.arange(40), DATA.labels)
    (fit,) = milgpu.learners.base.fit_jobs(BAGS, jobs.inner_jobs([jobs.learner], [(np.arange(20), np.arange(20, 40))]))
    assert 0 < len(fit.model.prototypes_) <= 9
    assert not cdist(fit.model.prototypes_, np.concatenate(BAGS[:20])).min(1).any()


def test_the_forests_are_scikit_learns():
    standardised = np.float32((VALUES - VALUES.mean()) / VALUES.std())  # rounding decides between splits that tie
    peer = ExtraTreesRegressor(20, max_features=5, random_state=0).fit(quantiles(BAGS), standardised)
    expected = peer.predict(quantiles(NEW)) * VALUES.std() + VALUES.mean()
    same(ours(SummaryForest(trees=20, scale=None), "regression"), expected, 1e-6)

    weights = np.random.default_rng(0).uniform(0.2, 5, 40)
    peer = ExtraTreesClassifier(20, min_samples_leaf=4, random_state=0)
    peer.fit(DATA.bags.x, DATA.labels.repeat(DATA.bags.sizes), weights.repeat(DATA.bags.sizes))
    for pooling, pool in (("mean", np.mean), ("max", np.max)):
        model = SILForest(trees=20, min_samples_leaf=4, pooling=pooling, scale=None, threshold=None)
        model.fit(BAGS, DATA.labels, weights)
        same(model.decision_function(NEW), [pool(peer.predict_proba(bag)[:, 1]) - 0.5 for bag in NEW], 1e-9)


def test_a_forest_of_many_rows_stays_small():
    forest = SILForest(trees=3, max_rows=20).fit(BAGS, DATA.labels).forest_
    assert len(forest.value) < 3 * 2 * 20


@pytest.mark.parametrize("kind", [MIGraph, MILES, MInD, DDSVM, SummarySVM])
def test_the_candidates_and_folds_of_a_search_are_one_batch(kind, monkeypatch):
    batches = []
    fit_batch = kind.fit_batch

    def counted(self, bags, tasks):
        batches.append(len(tasks))
        return fit_batch(self, bags, tasks)

    monkeypatch.setattr(kind, "fit_batch", counted)
    milgpu.BagSearchCV(kind(threshold=None), [{"C": 1.0}, {"C": 10.0}], 3).fit(DATA.bags[:18], DATA.y[:18])
    assert batches == [6, 1]
