import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics as theirs
from sklearn.calibration import CalibratedClassifierCV, calibration_curve
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

import milgpu
from milgpu.core.targets import METRICS
from milgpu.learners import MILR, SIL, Calibrated, SILLogistic, Thresholded
from milgpu.report.plots import reliability
from milgpu.runtime.errors import DataWarning, InputError
from tests.helpers import planted, with_target

DATA = planted(60, shift=1.5)
NEW = planted(80, seed=1, shift=1.5)


def test_calibration_is_scikit_learns_without_the_folds_offsets():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 3))
    y = (rng.random(200) < expit(x[:, 0])).astype(int)
    folds = [(np.flatnonzero(np.arange(200) % 4 != k), np.flatnonzero(np.arange(200) % 4 == k)) for k in range(4)]
    peer = LogisticRegression(C=0.01, tol=1e-9)
    held_out = cross_val_predict(peer, x, y, cv=folds, method="decision_function")
    in_fold = np.eye(4)[np.arange(200) % 4]
    _, *offsets = np.linalg.lstsq(np.column_stack([y, in_fold]), held_out)[0]
    held_out -= in_fold @ (offsets - np.mean(offsets))
    identity = LogisticRegression().fit([[-1], [1]], [0, 1])
    identity.coef_[:] = 1
    identity.intercept_[:] = 0
    sigmoid = CalibratedClassifierCV(FrozenEstimator(identity)).fit(held_out[:, None], y)
    expected = sigmoid.predict_proba(peer.fit(x, y).decision_function(x)[:, None])
    model = Calibrated(SILLogistic(0.01, scale=None, tol=1e-9), cv=folds).fit(list(x[:, None]), y)
    np.testing.assert_allclose(model.predict_proba(list(x[:, None])), expected, atol=1e-4)


def test_a_bag_unlike_any_in_training_is_not_taken_as_sure():
    model = Calibrated(MILR()).fit(DATA.bags, DATA.labels)
    far = [np.full((1, 3), value) for value in (-1000, -30, 30, 1000)]
    with pytest.warns(DataWarning, match="unlike"):
        probabilities = model.predict_proba(far)[:, 1]
    assert (np.diff(probabilities) > 0).all()
    assert 1e-6 < probabilities.min() < probabilities.max() < 1 - 1e-6


@pytest.mark.parametrize("weight", [1 / 60, 1000])
def test_the_scale_of_the_weights_changes_no_probability(weight):
    weighted = Calibrated(MILR(1 / weight)).fit(DATA.bags, DATA.labels, sample_weight=np.full(60, weight))
    plain = Calibrated(MILR()).fit(DATA.bags, DATA.labels)
    np.testing.assert_allclose(weighted.predict_proba(NEW.bags), plain.predict_proba(NEW.bags), atol=1e-3)


def test_calibration_changes_no_ranking():
    plain, calibrated = (milgpu.evaluate(own.fit(DATA.bags, DATA.labels), NEW) for own in (SIL(), Calibrated(SIL())))
    assert calibrated.metrics["instance_auc"] == pytest.approx(plain.metrics["instance_auc"])
    assert "bag_log_loss" not in plain.metrics
    assert calibrated.metrics["bag_log_loss"] < np.log(2)


@pytest.mark.parametrize("learner", [MILR(), Calibrated(SIL()), Thresholded(Calibrated(SIL(), cv=2), cv=2)], ids=str)
def test_the_metrics_of_two_classes_are_scikit_learns(learner):
    model = learner.fit(DATA.bags, DATA.labels)
    probabilities = model.predict_proba(NEW.bags)[:, 1]
    result = milgpu.evaluate(model, NEW)
    assert result.metrics["bag_log_loss"] == pytest.approx(theirs.log_loss(NEW.labels, probabilities))
    assert result.metrics["bag_brier"] == pytest.approx(theirs.brier_score_loss(NEW.labels, probabilities))
    np.testing.assert_allclose(result.to_frame()["probability"], probabilities)
    assert milgpu.scorer("bag_brier")(model, NEW.bags, NEW.labels) == pytest.approx(-result.metrics["bag_brier"])


def test_the_metrics_of_more_classes_and_of_several_labels_are_scikit_learns():
    data = with_target("classes")
    model = MILR(0.1).fit(data.bags, data.labels)
    result = milgpu.evaluate(model, data)
    probabilities = model.predict_proba(data.bags)
    assert result.metrics["bag_log_loss"] == pytest.approx(theirs.log_loss(data.labels, probabilities))
    each = [theirs.brier_score_loss(data.labels == name, probabilities[:, k]) for k, name in enumerate(model.classes_)]
    assert result.metrics["bag_brier"] == pytest.approx(sum(each))
    np.testing.assert_allclose(result.to_frame().filter(like="probability_"), probabilities)

    data = with_target("multilabel")
    model = MILR(0.1).fit(data.bags, data.labels)
    columns = zip(data.labels.T, model.predict_proba(data.bags).T, strict=True)
    expected = [theirs.log_loss(labels[~np.isnan(labels)], own[~np.isnan(labels)]) for labels, own in columns]
    assert milgpu.evaluate(model, data).metrics["bag_log_loss"] == pytest.approx(np.mean(expected))


def test_weights_and_sure_mistakes_count_as_in_scikit_learn():
    y, probabilities, weights = np.array([1, 0, 1]), np.array([0.0, 0.2, 0.9]), np.array([1.0, 2.0, 0.5])
    expected = theirs.log_loss(y, probabilities, sample_weight=weights)
    assert METRICS["log_loss"](y, probabilities, weights) == pytest.approx(expected)


def test_a_search_by_log_loss_takes_the_lowest_and_needs_probabilities():
    search = milgpu.BagSearchCV(MILR(), [{"C": 1e-4}, {"C": 1.0}], 3, "bag_log_loss").fit(DATA.bags, DATA.labels)
    assert search.best_params_ == {"C": 1.0}
    assert search.best_score_ == search.cv_results_["mean_test_score"].min()
    with pytest.raises(InputError, match=r"SIL gives no probabilities.*calibration=sigmoid"):
        milgpu.BagSearchCV(SIL(), 2, 2, "bag_log_loss").fit(DATA.bags, DATA.labels)


def test_the_reliability_curve_is_scikit_learns():
    rng = np.random.default_rng(0)
    probabilities = rng.random(300)
    y = (rng.random(300) < probabilities).astype(int)
    means, shares, lows, highs = reliability(y, probabilities)
    np.testing.assert_allclose((shares, means), calibration_curve(y, probabilities, n_bins=10, strategy="quantile"))
    assert ((lows < means) & (means < highs)).sum() >= 8


def test_an_average_has_the_mean_scores_and_log_odds():
    models = [learner.fit(DATA.bags, DATA.labels) for learner in (MILR(), Thresholded(Calibrated(SIL(), cv=2), cv=2))]
    average = milgpu.Averaged(models)
    np.testing.assert_allclose(2 * average.instance_scores(NEW.bags), sum(m.instance_scores(NEW.bags) for m in models))
    odds = [np.divide(*model.predict_proba(NEW.bags).T) for model in (average, *models)]
    np.testing.assert_allclose(odds[0] ** 2, odds[1] * odds[2])


def test_models_that_do_not_go_together_are_named():
    model = MILR().fit(DATA.bags, DATA.labels)
    with pytest.warns(DataWarning, match="differ in scale"):
        assert not hasattr(milgpu.Averaged([model, SIL().fit(DATA.bags, DATA.labels)]), "predict_proba")
    with pytest.raises(InputError, match=r"one predicts \[0, 1\], and the other \[1, 0\]"):
        milgpu.Averaged([model, MILR(positive=0).fit(DATA.bags, DATA.labels)])
    with pytest.raises(InputError, match="different features"):
        milgpu.Averaged([model, MILR().fit(planted(60, features=4).bags, DATA.labels)])
