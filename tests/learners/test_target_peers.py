"""With bags of one instance, each solver of the other targets is a textbook model."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC, SVR

import milgpu
from milgpu.core.targets.survival import survival_labels
from milgpu.learners import MILR, MISMO, SIL, MISVMBag, MISVMInstance, Net, SILLogistic, SILNet, SimpleMI
from milgpu.solvers.kernels import Gram, Kernel, Points
from milgpu.solvers.svm.regression import solve_svr
from tests.helpers import with_target

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 4))
X[100:110] = X[:10]  # equal rows with other labels
NEW = RNG.normal(size=(30, 4))
Y = 50 + 20 * (np.sin(X[:, 0]) + X[:, 1] + 0.3 * RNG.normal(size=120))
WEIGHTS = RNG.uniform(0.2, 3, 120)
OUTCOMES = survival_labels(RNG.random(120) < 0.7, np.ceil(RNG.exponential(4 * np.exp(-X[:, 0] + X[:, 1] / 2))))


def singly(x):
    return milgpu.Bags(x, np.ones(len(x), int))


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
@pytest.mark.parametrize(
    "settings",
    [
        {"C": 1.0, "gamma": 0.3},
        {"C": 100.0, "gamma": 0.05, "epsilon": 0.0},
        {"C": 0.01, "gamma": 2.0, "epsilon": 0.5},
        {"C": 2.0, "kernel": "linear"},
        {"C": 1.0, "kernel": "poly", "gamma": 0.2, "coef0": 1.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [SIL, MISVMBag, MISMO])
def test_the_kernel_learners_are_svr(kind, settings, weights):
    own = {"normalize": False} if kind is MISMO else {}
    model = kind(target="regression", scale=None, tol=1e-7, **settings, **own).fit(singly(X), Y, weights)
    peer = SVR(tol=1e-8, **settings).fit(X, (Y - Y.mean()) / Y.std(), weights)
    np.testing.assert_allclose(model.predict(singly(NEW)), peer.predict(NEW) * Y.std() + Y.mean(), atol=1e-3 * Y.std())


@pytest.mark.filterwarnings("ignore::milgpu.runtime.errors.ConstantScoresWarning")
def test_an_svr_whose_tube_holds_every_label_is_constant():
    model = SIL(target="regression", epsilon=10.0).fit(singly(X), Y)
    np.testing.assert_allclose(model.predict(singly(NEW)), (Y.min() + Y.max()) / 2)


def test_a_batch_of_svrs_on_a_device_and_from_any_start(accelerator):
    y = np.tile((Y - Y.mean()) / Y.std(), (3, 1))
    C = np.array([[1.0], [10.0], [0.1]]) * (np.arange(120) % 5 != np.arange(3)[:, None])
    epsilon = np.array([0.1, 0.2, 0.0])
    grams = [Gram(Points(torch.tensor(X).to(accelerator)), Kernel("rbf", 0.3))] * 3
    found = solve_svr(grams, y, C, epsilon, start=np.random.default_rng(0).normal(size=y.shape), tol=1e-5)
    for p, train in enumerate(C > 0):
        peer = SVR(C=C[p].max(), gamma=0.3, epsilon=epsilon[p], tol=1e-7).fit(X[train], y[p, train])
        np.testing.assert_allclose(found.scores[p], peer.predict(X), atol=1e-3)


LINEAR = [SILLogistic(), MILR(), MILR(link="softmax"), MILR(link="mean")]


@pytest.mark.parametrize("C", [0.01, 100.0])
@pytest.mark.parametrize("learner", LINEAR, ids=repr)
def test_the_linear_learners_are_ridge(learner, C):
    model = learner.with_params({"target": "regression", "scale": None, "C": C}).fit(singly(X + 3), Y, WEIGHTS)
    peer = Ridge(1 / C).fit(X + 3, Y, WEIGHTS)
    np.testing.assert_allclose(model.coef_, peer.coef_, atol=1e-3)
    np.testing.assert_allclose(model.predict(singly(NEW)), peer.predict(NEW), atol=1e-2)


def test_ridge_with_more_features_than_bags():
    wide = np.random.default_rng(1).normal(size=(20, 50))
    model = MILR(target="regression", scale=None).fit(singly(wide), Y[:20])
    np.testing.assert_allclose(model.coef_, Ridge(1.0).fit(wide, Y[:20]).coef_, atol=1e-3)


def cox(alpha, x=X):
    return pytest.importorskip("sksurv.linear_model").CoxPHSurvivalAnalysis(alpha, ties="breslow").fit(x, OUTCOMES)


@pytest.mark.parametrize("C", [0.01, 100.0])
@pytest.mark.parametrize("learner", LINEAR, ids=repr)
def test_the_linear_learners_are_coxs_model_with_ties(learner, C):
    model = learner.with_params({"scale": None, "C": C}).fit(singly(X), OUTCOMES)
    np.testing.assert_allclose(model.coef_, cox(1 / C).coef_, atol=1e-4)
    assert model.score(singly(X), OUTCOMES) == pytest.approx(cox(1 / C).score(X, OUTCOMES), abs=1e-3)


@pytest.mark.parametrize("max_instances", [None, 50], ids=["in a stack", "in micro-batches"])
@pytest.mark.parametrize("kind", [Net, SILNet])
def test_a_linear_network_reaches_coxs_optimum(kind, max_instances):
    settings = {"scorer": "linear", "scale": None, "weight_decay": 0.0, "lr": 0.05, "batch_size": 120, "epochs": 120}
    model = kind(max_instances=max_instances, validation=0.0, **settings).fit(singly(X), OUTCOMES)
    np.testing.assert_allclose(model.weights_["scorer.1.weight"][0], cox(0).coef_, atol=0.02)


def test_linear_hazards_are_logistic_regression_on_the_intervals_that_each_row_reaches():
    model = MILR(C=1e6, survival_loss="hazards", intervals=3, scale=None).fit(singly(X), OUTCOMES)
    rows = []
    for x, (event, time) in zip(X, OUTCOMES, strict=True):
        for k, (start, end) in enumerate(zip([0, *model.target_.ends], model.target_.ends, strict=False)):
            if time > start if event else time >= (start + end) / 2:
                rows.append([*x, *np.eye(3)[k], event and time <= end])
    rows = np.array(rows)
    peer = LogisticRegression(C=1e9, fit_intercept=False, tol=1e-10, max_iter=1000).fit(rows[:, :-1], rows[:, -1])
    np.testing.assert_allclose(model.coef_, peer.coef_[0, :4], atol=1e-3)


@pytest.mark.parametrize("kind", [SIL, MISMO, MISVMBag, MISVMInstance])
def test_more_classes_are_scikit_learns_one_against_the_rest(kind):
    classes = np.digitize(Y, np.quantile(Y, [0.3, 0.6]))
    model = kind(gamma=0.3, scale=None, tol=1e-6, threshold=None).fit(singly(X), classes)
    peer = OneVsRestClassifier(SVC(gamma=0.3, tol=1e-7)).fit(X, classes)
    np.testing.assert_allclose(model.decision_function(singly(NEW)), peer.decision_function(NEW), atol=1e-3)


@pytest.mark.parametrize("kind", [SIL, MISMO, MISVMBag, MISVMInstance])
def test_all_the_labels_are_one_batch(kind, monkeypatch):
    sizes = []
    solutions = kind.fit_batch
    monkeypatch.setattr(
        kind, "fit_batch", lambda self, bags, tasks: sizes.append(len(tasks)) or solutions(self, bags, tasks)
    )
    data = with_target("multilabel")
    kind(threshold=None).fit(data.bags, data.labels)
    assert sizes == [3]


@pytest.mark.parametrize(
    "learner", [MILR(target="regression"), SimpleMI(Ridge(), scale="standard", target="regression")]
)
def test_covariates_are_scaled_and_filled_from_the_training_bags(learner):
    def prepared(covariates):
        filled = np.where(np.isnan(covariates), np.nanmean(age, 0), covariates)
        return (filled - np.nanmean(age, 0)) / np.where(np.isnan(age), np.nanmean(age, 0), age).std(0)

    age = np.where(np.arange(120)[:, None] % 7, 60 + 10 * X[:, 1:2], np.nan)
    new_age = np.where(np.arange(30)[:, None] % 5, 90 + NEW[:, 1:2], np.nan)
    model = learner.fit(singly(X[:, :1]).with_covariates(age), Y)
    first = (X[:, :1] - X[:, 0].mean()) / X[:, 0].std()
    peer = Ridge().fit(np.hstack([first, prepared(age)]), Y)
    expected = peer.predict(np.hstack([(NEW[:, :1] - X[:, 0].mean()) / X[:, 0].std(), prepared(new_age)]))
    np.testing.assert_allclose(model.predict(singly(NEW[:, :1]).with_covariates(new_age)), expected, atol=1e-2)
