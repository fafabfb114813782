"""The first paper's learners against naive versions, SciPy, and Weka's stored predictions."""

import numpy as np
import pytest
import torch
from scipy import integrate, optimize, stats
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import check_estimator

import milgpu
from benchmarks.classical import compare
from milgpu.learners import (
    C45,
    DD,
    EMDD,
    MDD,
    MINND,
    TLD,
    CitationKNN,
    MIBoost,
    MIWrapper,
    OptimalBall,
    SimpleMI,
    Stump,
    TLDSimple,
)
from milgpu.learners.neighbours.minnd import learn_weights
from milgpu.solvers import distances
from tests.helpers import arrays, planted

DATA, NEW = planted(), planted(20, seed=1)
BAGS, Y, QUERIES = arrays(DATA), DATA.labels, arrays(NEW)


@pytest.fixture(params=["whole", "in_blocks"])
def blocks(request, monkeypatch):
    if request.param == "in_blocks":
        monkeypatch.setattr(distances, "HOST_BLOCK", 1)


@pytest.mark.parametrize("k", [1, 3, 5, 7])
def test_citation_knn_with_ties(k, blocks):
    bags, queries = [bag.round() for bag in BAGS], [bag.round() for bag in QUERIES]
    reach = [sorted(cdist(a, b).min() for b in bags if b is not a)[k - 1] for a in bags]
    expected = []
    for query in queries:
        d = np.array([cdist(query, bag).min() for bag in bags])
        votes = 1 * (d <= np.sort(d)[k - 1]) + (d <= reach)
        expected.append(np.log((votes[Y == 1].sum() + 1) / (votes[Y == 0].sum() + 1)))
    np.testing.assert_allclose(
        CitationKNN(k, scale=None, threshold=None).fit(bags, Y).decision_function(queries), expected
    )


@pytest.mark.parametrize("weights", [None, np.random.default_rng(0).lognormal(0, 2, 30)])
def test_the_optimal_ball_is_the_best_of_all(blocks, weights):
    balls = []
    for number, centre in enumerate(DATA.bags[Y == 1].x.numpy()):
        d = np.array([cdist([centre], bag).min() for bag in BAGS])
        for r in np.convolve(np.sort(d), [0.5, 0.5], "valid"):
            balls.append((np.average((d <= r) == Y, weights=weights), r, -number, centre))
    _, radius, _, centre = max(balls, key=lambda ball: ball[:3])
    model = OptimalBall(scale=None, threshold=None).fit(BAGS, Y, weights)
    np.testing.assert_allclose([model.radius_, *model.centre_], [radius, *centre])


@pytest.mark.parametrize(("kind", "link"), [(DD, lambda q: 1 - np.prod(1 - q)), (MDD, np.mean), (EMDD, np.max)])
@pytest.mark.parametrize("weights", [None, np.random.default_rng(0).uniform(0.2, 3, 40)])
def test_diverse_density_finds_scipys_optimum(kind, link, weights):
    data = planted(40, features=2, shift=2.0)
    bags = arrays(data)

    def chances(theta):
        return np.array([link(np.exp(-(((x - theta[:2]) * theta[2:]) ** 2).sum(1))) for x in bags])

    def loss(theta):
        return np.average(-np.log(np.where(data.labels, chances(theta), 1 - chances(theta)) + 1e-8), weights=weights)

    model = kind(scale=None, threshold=None).fit(bags, data.labels, weights)
    ours = np.concatenate([model.centre_, model.scales_])
    np.testing.assert_allclose(model.predict_proba(bags)[:, 1], chances(ours), atol=1e-6)
    assert model.loss_ == pytest.approx(loss(ours), abs=1e-5)
    assert model.loss_ < optimize.minimize(loss, [2, 2, 0.5, 0.5]).fun + 2e-3


def test_minnds_weights_solve_their_problem():
    means = np.array([bag.mean(0) for bag in BAGS])
    ours = learn_weights(torch.tensor(means), torch.tensor(Y == 1), torch.ones(30, 3).double()).numpy()
    for i in range(0, 30, 7):

        def loss(u, i=i):
            return np.sum((np.sqrt((means - means[i]) ** 2 @ u) - np.sqrt(2) * (Y[i] != Y)) ** 2)

        assert loss(ours[i]) < 1.01 * optimize.minimize(loss, np.ones(3), bounds=[(1e-9, None)] * 3).fun


def test_minnd_cleans_and_votes_as_a_loop_does(blocks):
    floor = np.concatenate(BAGS).var(0)

    def gaussian(x):
        return x.mean(0), (x.var(0, ddof=1) if len(x) > 1 else 0) + floor

    def far(x, part, weights):
        return (x - gaussian(part)[0]) ** 2 @ (weights / gaussian(part)[1])

    def weights(parts, y, start):
        means = torch.tensor(np.array([part.mean(0) for part in parts]))
        return learn_weights(means, torch.tensor(y == 1), torch.tensor(start)).numpy()

    u, noise = weights(BAGS, Y, np.ones((30, 3))), []
    for i, bag in enumerate(BAGS):
        nearest = [min((far(x, BAGS[j], u[j]), Y[j]) for j in range(30) if j != i)[1] for x in bag]
        noise.append(np.array(nearest) < Y[i])
    valid = [i for i in range(30) if not noise[i].all()]
    parts, expected = [BAGS[i][~noise[i]] for i in valid], []
    again = weights(parts, Y[valid], u[valid])
    for query in QUERIES:
        to_noise = np.min([far(query, BAGS[i][noise[i]], u[i]) for i in range(30) if noise[i].any()], 0)
        kept = np.min([far(query, *pair) for pair in zip(parts, again, strict=True)], 0) <= to_noise
        m, v = query[kept if kept.any() else ~kept].mean(0), gaussian(query)[1] - floor
        divergences = [
            np.sum(np.log(V := gaussian(BAGS[i])[1]) + (v + w * (m - part.mean(0)) ** 2) / V)
            for i, part, w in zip(valid, parts, again, strict=True)
        ]
        expected.append(np.mean(2 * Y[valid][np.argsort(divergences)[:3]] - 1))
    np.testing.assert_allclose(MINND(3, scale=None, threshold=None).fit(BAGS, Y).decision_function(QUERIES), expected)


def test_tlds_likelihood_is_the_integral():
    x, (a, b, w, m) = np.array([0.3, 1.1, -0.4]), (1.5, 3.0, 0.7, 0.2)

    def density(s2):  # with the bag's mean integrated out, its values are jointly Gaussian
        return stats.multivariate_normal.pdf(x, [m] * 3, s2 * (np.eye(3) + w)) * stats.invgamma.pdf(s2, b / 2, 0, a / 2)

    values = torch.tensor([3, x.mean(), 3 * x.var(), a, b, w, m]).double()
    found = TLD()._log_likelihood(*values[:3, None, None], *values[3:, None])
    assert float(found) == pytest.approx(np.log(integrate.quad(density, 0, np.inf)[0]), abs=1e-6)


def test_both_tlds_recover_the_parameters_that_drew_the_bags():
    rng, y = np.random.default_rng(0), np.arange(3000) % 2
    s2 = stats.invgamma.rvs(8 / 2, 0, 6 / 2, size=3000, random_state=rng)  # a = 6 and b = 8, so its mean is 1
    bags = [
        rng.normal(rng.normal(3 * c, np.sqrt(2 * v)), np.sqrt(v), (rng.integers(4, 12), 1))
        for c, v in zip(y, s2, strict=True)
    ]
    full, simple = (kind(smoothing=1e-6, scale=None, threshold=None).fit(bags, y) for kind in (TLD, TLDSimple))
    shift, scale = full.standard_[:, 0]
    for label in (0, 1):
        (a, b, w, m), (s2, between, mean) = full.parameters_[label, :, 0], simple.parameters_[label, :, 0]
        np.testing.assert_allclose([a * scale**2, b, w], [6, 8, 2], rtol=0.25)
        np.testing.assert_allclose([s2 * scale**2, between * scale**2], [1, 2], rtol=0.15)
        np.testing.assert_allclose(np.array([m, mean]) * scale + shift, 3 * label, atol=0.1)


@pytest.mark.parametrize(
    ("summary", "row"),
    [
        ("mean", lambda x: x.mean(0)),
        ("midrange", lambda x: (x.min(0) + x.max(0)) / 2),
        ("minmax", lambda x: np.append(x.min(0), x.max(0))),
    ],
)
def test_simple_mi(summary, row):
    expected = LogisticRegression().fit(list(map(row, BAGS)), Y).predict_proba(list(map(row, QUERIES)))[:, 1] - 0.5
    found = SimpleMI(LogisticRegression(), summary=summary, threshold=None).fit(BAGS, Y).decision_function(QUERIES)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [("mean", np.mean), ("max", np.max), ("geometric", lambda q: 1 / (1 + stats.gmean(1 - q) / stats.gmean(q)))],
)
def test_mi_wrapper(pooling, pool):
    sizes = DATA.bags.sizes
    inner = LogisticRegression().fit(np.concatenate(BAGS), np.repeat(Y, sizes), np.repeat(sizes.mean() / sizes, sizes))
    found = MIWrapper(LogisticRegression(), pooling=pooling, threshold=None).fit(BAGS, Y).decision_function(QUERIES)
    np.testing.assert_allclose(found, [pool(inner.predict_proba(x)[:, 1]) - 0.5 for x in QUERIES], atol=1e-6)


def test_boosting_takes_the_best_step_and_any_classifier():
    model, weights = MIBoost(rounds=4, threshold=None).fit(BAGS, Y), np.ones(30)
    assert len(model.coef_) == 4
    for h, c in zip(model.estimators_, model.coef_, strict=True):
        margins = np.array([2 * np.mean(h.predict(x) != y) - 1 for x, y in zip(BAGS, Y, strict=True)])
        assert c == pytest.approx(
            optimize.minimize_scalar(lambda c, m=margins, w=weights: w @ np.exp(c * m)).x, abs=1e-5
        )
        weights *= np.exp(c * margins)
    unweighted = MIBoost(KNeighborsClassifier(9), rounds=3, threshold=None).fit(BAGS, Y)
    assert milgpu.evaluate(unweighted, NEW).metrics["bag_auc"] > 0.75


@pytest.mark.parametrize("seed", range(5))
def test_trees(seed):
    rng = np.random.default_rng(seed)
    x, w = rng.normal(size=(300, 4)).astype(np.float32), rng.integers(1, 4, 300)
    clean = (x[:, 0] > 0) * (1 + (x[:, 1] > 0.3))
    y = np.where(rng.random(300) < 0.1, rng.integers(3, size=300), clean)
    theirs = DecisionTreeClassifier(criterion="entropy", max_depth=1).fit(x, y, w)
    np.testing.assert_allclose(Stump().fit(x, y, w).predict_proba(x), theirs.predict_proba(x))
    repeated = C45().fit(np.repeat(x, w, 0), np.repeat(y, w))
    np.testing.assert_allclose(C45().fit(x, y, w).predict_proba(x), repeated.predict_proba(x))
    pruned, whole = C45().fit(x, y), C45(None).fit(x, y)
    assert len(pruned.feature_) <= len(whole.feature_)
    assert np.mean(pruned.predict(x) == clean) > 0.95


@pytest.mark.parametrize("tree", [C45, Stump])
def test_the_trees_are_scikit_learn_classifiers(tree):
    results = check_estimator(tree(), on_fail=None, on_skip=None)
    failed = {result["check_name"] for result in results if result["status"] == "failed"}
    assert failed <= ({"check_classifiers_train"} if tree is Stump else set())  # one cut cannot part three classes


# The least share of Weka's labels, just under the measured one.
SAME_AS_WEKA = dict.fromkeys(("MIOptimalBall", "MIBoost", "SimpleMI", "MIWrapper", "MIDD"), 0.99)
SAME_AS_WEKA |= {"CitationKNN-1": 0.955, "CitationKNN-7": 0.93, "MDD": 0.95, "MIEMDD": 0.9}
DIFFERENT_ON_PURPOSE = ("MINND-1", "MINND-7", "TLD", "TLDSimple")  # docs/classical.md says how


@pytest.mark.slow
@pytest.mark.parametrize(("name", "share"), SAME_AS_WEKA.items())
def test_wekas_labels_and_accuracy(reference, name, share):
    sets = compare(reference, name).query("status == 'ok'")
    assert sets.same.sum() >= share * sets.labels.sum()
    assert sets.accuracy.mean() >= sets.bag_accuracy.mean() - 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENT_ON_PURPOSE)
def test_where_we_differ_from_weka_we_are_more_accurate(reference, name):
    sets = compare(reference, name).query("status == 'ok'")
    assert sets.accuracy.mean() >= sets.bag_accuracy.mean() + 0.03
