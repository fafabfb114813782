"""A wrapper around one of scikit-learn's estimators is stored as plain arrays, and answers as it did."""

import importlib
from dataclasses import replace

import numpy as np
import pytest
from sklearn.base import clone, is_classifier
from sklearn.decomposition import PCA
from sklearn.ensemble import BaggingClassifier, GradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import milgpu
from milgpu.learners import MIBoost, MIWrapper, SILWrapper, SimpleMI, SummaryForest
from milgpu.storage import sklearn_settings
from milgpu.storage.modelfile import NotStorableError, encode
from tests.helpers import planted, with_target

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore::FutureWarning", "ignore:.*all its training"
)
DATA = planted(shift=1.5)
NEW = planted(seed=1, shift=1.5)


def small(name):
    kind = getattr(importlib.import_module(sklearn_settings.MODULE_OF[name]), name)
    estimator = kind()
    few = {"n_estimators": 5, "max_iter": 20, "hidden_layer_sizes": (4, 3)}
    estimator.set_params(**{key: value for key, value in few.items() if key in estimator.get_params()})
    return estimator if hasattr(estimator, "predict") else make_pipeline(estimator, DecisionTreeClassifier())


def check_round_trip(learner, data, folder):
    model = learner.fit(data.bags, data.labels)
    milgpu.save(model, folder / "model")
    loaded = milgpu.load(folder / "model")
    for ours, theirs in zip(*(own.bag_and_instance_scores(NEW.bags) for own in (loaded, model)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-8)
    assert hasattr(loaded, "predict_proba") == hasattr(model, "predict_proba")
    if hasattr(model, "predict_proba") and model.target_.has_probabilities:
        np.testing.assert_allclose(loaded.predict_proba(NEW.bags), model.predict_proba(NEW.bags), atol=1e-8)
    return loaded


@pytest.mark.parametrize("name", sorted(set(sklearn_settings.MODULE_OF) - {"Pipeline"}))
def test_every_listed_estimator(name, tmp_path):
    estimator = small(name)
    data = DATA if is_classifier(estimator) else with_target("regression")
    loaded = check_round_trip(SILWrapper(estimator), data, tmp_path)
    assert repr(loaded.estimator) == repr(estimator)


@pytest.mark.parametrize(
    "estimator",
    [
        GradientBoostingClassifier(n_estimators=5, loss="exponential"),
        SVC(kernel="poly", coef0=1.0, class_weight={0: 2.0}),
        SVC(kernel="linear"),
        KNeighborsClassifier(3, weights="distance", p=1),
        make_pipeline(MinMaxScaler(), PCA(2, whiten=True), "passthrough", LogisticRegression()),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
@pytest.mark.parametrize("wrapper", [SILWrapper, MIWrapper, SimpleMI, MIBoost])
def test_every_wrapper_with_other_settings(wrapper, estimator, tmp_path):
    check_round_trip(wrapper(estimator), DATA, tmp_path)


@pytest.mark.parametrize(
    "estimator",
    [
        KNeighborsClassifier(3, metric="seuclidean", metric_params={"V": np.array([1.0, 2.0, 3.0])}),
        make_pipeline("passthrough", LogisticRegression()),
        make_pipeline(StandardScaler(with_mean=False), RobustScaler(with_scaling=False), SVC()),
        make_pipeline(StandardScaler(with_std=False), RobustScaler(with_centering=False), MaxAbsScaler(), SVC()),
    ],
)
def test_unusual_settings(estimator, tmp_path):
    check_round_trip(SILWrapper(estimator), DATA, tmp_path)


@pytest.mark.parametrize(
    "first", [StandardScaler(), MinMaxScaler(), RobustScaler(), PCA(whiten=True, svd_solver="full")]
)
def test_features_far_from_zero(first, tmp_path):
    """One is a time in milliseconds since 1970."""
    bags = [bag.numpy() * [1e7, 1, 1] + [1.7e12, 0, 0] for bag in DATA.bags]
    model = SILWrapper(make_pipeline(first, SVC())).fit(bags, DATA.labels)
    milgpu.save(model, tmp_path / "model")
    np.testing.assert_allclose(
        milgpu.load(tmp_path / "model").instance_scores(bags), model.instance_scores(bags), atol=1e-6
    )


@pytest.mark.parametrize("first", [StandardScaler(), RobustScaler(), MaxAbsScaler(), MinMaxScaler(), PCA(4)])
@pytest.mark.parametrize("seed", range(3))
def test_neighbours_that_tie_are_the_same_after_loading(first, seed, tmp_path):
    bags = list(np.random.default_rng(seed).poisson(1.0, (40, 5, 4)).astype(float))
    model = SILWrapper(make_pipeline(first, KNeighborsClassifier())).fit(bags, np.arange(40) % 2)
    milgpu.save(model, tmp_path / "model")
    np.testing.assert_allclose(milgpu.load(tmp_path / "model").instance_scores(bags), model.instance_scores(bags))


def test_a_loaded_model_of_more_classes_is_saved_and_fitted_again(tmp_path):
    data = with_target("classes")
    loaded = check_round_trip(SILWrapper(small("RandomForestClassifier")), data, tmp_path)
    milgpu.save(loaded, tmp_path / "again")
    for model in (milgpu.load(tmp_path / "again"), clone(loaded).fit(data.bags, data.labels)):
        np.testing.assert_allclose(model.decision_function(NEW.bags), loaded.decision_function(NEW.bags), atol=1e-12)


def test_an_estimator_that_was_fitted_before_is_stored_as_its_settings(tmp_path):
    fitted = LogisticRegression(C=3.0).fit(np.eye(2), [0, 1])
    assert check_round_trip(SimpleMI(fitted), DATA, tmp_path).estimator.C == 3.0
    with pytest.raises(NotStorableError):  # in a user's own learner, it would come back unfitted
        encode(fitted, "model.part_", {})


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (BaggingClassifier(), "a BaggingClassifier cannot be stored"),
        (SVC(kernel="sigmoid"), "a SVC with these settings"),
        (HistGradientBoostingRegressor(loss="poisson"), "with these settings"),
        (make_pipeline(MinMaxScaler(clip=True), LogisticRegression()), r"a MinMaxScaler with these settings \(clip\)"),
    ],
)
def test_what_cannot_be_stored_exactly_is_refused(estimator, message):
    from milgpu.learners.reductions.predictor import as_predictor

    with pytest.raises(NotStorableError, match=message):
        as_predictor(estimator.fit(DATA.bags.x.numpy(), DATA.instance_labels))


def test_only_listed_classes_are_built_and_a_removed_parameter_is_no_bar():
    with pytest.raises(milgpu.InputError, match="does not store"):
        sklearn_settings.built("FunctionTransformer", {})
    with pytest.warns(UserWarning, match="has no 'gone'"):
        assert sklearn_settings.built("SVC", {"gone": 1, "C": 2.0}).C == 2.0


@pytest.mark.parametrize(("field", "value"), [("left", 0), ("right", 10**6), ("roots", -1), ("feature", -5)])
def test_a_tree_that_points_astray_is_refused(field, value):
    forest = SummaryForest(trees=2).fit(DATA.bags, DATA.labels).forest_
    spoilt = getattr(forest, field).copy()
    spoilt[0] = value
    with pytest.raises(ValueError, match="point to nodes"):
        replace(forest, **{field: spoilt})
    with pytest.raises(ValueError, match="but the rows have 1"):
        forest(np.zeros((1, 1)))
