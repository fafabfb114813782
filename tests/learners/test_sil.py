import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit, softmax
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC

import milgpu
from milgpu.core.segments import bag_mean
from milgpu.learners import MILR, SIL, Learner, SILLogistic, SILWrapper
from milgpu.runtime.errors import ConstantScoresWarning, InputError
from tests.helpers import arrays, planted, weka

DATA, NEW = planted(50, shift=2), planted(seed=1)
X, INHERITED = DATA.bags.x.numpy(), np.repeat(DATA.labels, DATA.bags.sizes)


@pytest.mark.parametrize(
    ("scale", "scaler"), [("standard", StandardScaler()), ("minmax", MinMaxScaler()), (None, None)]
)
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"C": 5.0, "gamma": "auto", "class_weight": "balanced"},
        {"kernel": "linear", "class_weight": {0: 2.0}},
        {"kernel": "poly", "degree": 2, "coef0": 1.0, "gamma": 0.3},
    ],
)
def test_sil_is_svc_on_inherited_labels(parameters, scale, scaler, each_device):
    model = SIL(scale=scale, threshold=None, tol=1e-6, **parameters).fit(DATA.bags, DATA.labels)
    peer = make_pipeline(scaler, SVC(tol=1e-6, **parameters)).fit(X, INHERITED)
    np.testing.assert_allclose(model.instance_scores(NEW.bags), peer.decision_function(NEW.bags.x), atol=1e-3)
    by_eq_1 = [peer.decision_function(bag).max() for bag in arrays(NEW)]
    np.testing.assert_allclose(model.decision_function(NEW.bags), by_eq_1, atol=1e-3)


def test_a_linear_model_keeps_a_weight_vector():
    model, peer = SIL(kernel="linear", scale=None).fit(DATA.bags, DATA.labels), SVC(kernel="linear").fit(X, INHERITED)
    np.testing.assert_allclose(model.expansion_.support, peer.coef_, atol=0.01)


def test_a_collapse_to_constant_scores_is_reported():
    rng = np.random.default_rng(0)
    with pytest.warns(ConstantScoresWarning):
        SIL(kernel="linear").fit(list(rng.normal(size=(60, 5, 2))), np.arange(60) % 10 == 0)


@pytest.mark.parametrize("parameters", [{"C": 0.05}, {"C": 10.0, "class_weight": "balanced"}])
def test_sil_logistic_is_logistic_regression(parameters):
    wide = DATA.bags.with_features(DATA.bags.x * 30 + 100)
    model = SILLogistic(scale=None, threshold=None, **parameters).fit(wide, DATA.labels)
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-10, **parameters).fit(wide.x, INHERITED)
    np.testing.assert_allclose(model.instance_scores(wide), peer.decision_function(wide.x), atol=1e-4)


@pytest.mark.parametrize(
    ("link", "formula"),
    [("noisy_or", lambda q: 1 - np.prod(1 - q)), ("softmax", lambda q: q @ softmax(3.5 * q)), ("mean", np.mean)],
)
def test_milr_minimises_its_likelihood(link, formula):
    def probabilities(theta):
        return np.array([formula(expit(bag @ theta[1:] + theta[0])) for bag in arrays(DATA)])

    def loss(theta):
        return -np.log(np.abs(1 - DATA.labels - probabilities(theta))).sum() + theta[1:] @ theta[1:] / (2 * 0.5)

    model = MILR(0.5, link=link, scale=None).fit(DATA.bags, DATA.labels)
    np.testing.assert_allclose(
        model.predict_proba(DATA.bags)[:, 1], probabilities(minimize(loss, np.zeros(4)).x), atol=1e-4
    )


@pytest.mark.parametrize("name", ["diabetes_1of2", "diabetes_2of3", "transfusion_1of2", "transfusion_2of3"])
def test_milr_gives_wekas_predictions(reference, name):
    train, test, theirs = weka(reference, name, "MILR")
    model = MILR(C=5e5, scale="standard", threshold=None).fit(train.bags, train.labels)
    for level, scores in zip(("bag", "instance"), model.bag_and_instance_scores(test.bags), strict=True):
        np.testing.assert_array_equal(scores > 0, theirs[level].predicted == 1)
        np.testing.assert_allclose(expit(scores), theirs[level].p_positive, atol=1e-4)


def test_milr_learns_from_large_bags():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, 5000, 2)), np.arange(20) % 2
    x[y == 1, :50, 0] += 6
    assert roc_auc_score(y, MILR().fit(list(x), y).decision_function(list(x))) == 1


def test_an_unfinished_logistic_fit_is_reported():
    with pytest.warns(ConvergenceWarning, match="raise max_iter"):
        MILR(max_iter=1).fit(DATA.bags, DATA.labels)


def test_the_wrapper_answers_with_its_estimator():
    with_margin, with_probability = (
        SILWrapper(e, scale=None, threshold=None).fit(DATA.bags, DATA.labels) for e in (SVC(), GaussianNB())
    )
    np.testing.assert_allclose(with_margin.instance_scores(DATA.bags), SVC().fit(X, INHERITED).decision_function(X))
    expected = GaussianNB().fit(X, INHERITED).predict_proba(X)[:, 1] - 0.5
    np.testing.assert_allclose(with_probability.instance_scores(DATA.bags), expected)
    assert not hasattr(with_margin, "predict_proba")


def test_a_bag_level_learner_inherits_eq_2():
    class FirstMean(Learner):
        def _fit(self, bags, y):
            self.column_ = 0

        def _score_bags(self, bags):
            return bag_mean(bags.x[:, self.column_], bags)

    np.testing.assert_array_equal(
        FirstMean(scale=None, threshold=None, device="cpu").fit(DATA.bags, DATA.labels).instance_scores(DATA.bags),
        X[:, 0],
    )


def test_a_failed_fit_leaves_no_model():
    model = SIL().fit(DATA.bags, DATA.labels).set_params(class_weight={7: 1.0})
    with pytest.raises(InputError, match="class_weight label '7'"):
        model.fit(DATA.bags, DATA.labels)
    with pytest.raises(NotFittedError):
        model.predict(DATA.bags)


def test_imputation_uses_the_training_bags():
    x = X.copy()
    x[::7, 0] = np.nan
    schema, filled = milgpu.core.schema.Schema(impute="median"), np.where(np.isnan(x), np.nanmedian(x[:, 0]), x)
    gappy = milgpu.Bags(x, DATA.bags.sizes, schema=schema)
    model, plain = SIL().fit(gappy, DATA.labels), SIL().fit(milgpu.Bags(filled, DATA.bags.sizes), DATA.labels)
    np.testing.assert_allclose(model.instance_scores(gappy[:1]), plain.instance_scores([filled[: gappy.sizes[0]]]))
    np.testing.assert_allclose(plain.instance_scores(gappy), model.instance_scores(gappy), atol=0.05)
