"""What every learner promises. A class in `milgpu.learners.__all__` is picked up here."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_score

import milgpu
from milgpu.core.schema import Schema
from milgpu.core.spaces import random_candidates
from milgpu.learners import Calibrated, MIEnsemble, Thresholded
from milgpu.learners.base import Job, fit_jobs
from milgpu.runtime.errors import InputError
from tests.helpers import DEEP, NAMES, ONE_OF_EACH_BASE, UNWEIGHTED, arrays, each, make, planted

every_learner = pytest.mark.parametrize("name", NAMES)
every_learner_when_slow = pytest.mark.parametrize("name", each(NAMES))
each_base = pytest.mark.parametrize("name", each(ONE_OF_EACH_BASE, quick=set(ONE_OF_EACH_BASE) - {"Auto"}))
DATA, NEW = planted(), planted(40, seed=1)
BAGS, Y = arrays(DATA), DATA.labels


def same(a, b, atol=1e-9):
    np.testing.assert_allclose(a, b, atol=atol, rtol=0)


def brief(name):
    """The settings of a fit that need not learn."""
    return {"epochs": 1} if name in DEEP else {}


def learnable(name):
    """Votes and a tree's leaves rank coarsely, and need positive instances that lie close together.

    APR's smallest box must be that around them. MINND compares bags' means, so it also needs those instances to be
    half of a bag.
    """
    if name not in ("APR", "CitationKNN", "ID3MI", "MINND", "MIRI", "MITI", "MIWrapper", "SimpleMI"):
        return DATA, NEW
    largest = 2 if name == "MINND" else 4
    return planted(100, spread=0.1, largest=largest), planted(40, seed=1, spread=0.1, largest=largest)


@every_learner
def test_it_finds_a_planted_concept(name):
    data, new = learnable(name)
    model = make(name).fit(arrays(data), data.labels)
    whole, instances = model.bag_and_instance_scores(new.bags)
    assert roc_auc_score(new.labels, whole) > 0.9
    assert roc_auc_score(new.instance_labels, instances) > 0.9
    same(whole, model.decision_function(new.bags))
    same(instances, model.instance_scores(new.bags))
    same(model.predict(new.bags), whole > 0)
    same(model.predict_instances(new.bags), instances > 0)
    if hasattr(model, "predict_proba"):
        same(model.predict_proba(new.bags).sum(1), 1)
        same(model.predict_proba(new.bags)[:, 1] > 0.5, whole > 0)


@every_learner
def test_a_clone_is_unfitted_and_repeats_the_fit(name):
    learner = make(name)
    before = repr(learner.get_params())
    scores = learner.fit(BAGS, Y).instance_scores(NEW.bags)
    assert repr(learner.get_params()) == before == repr(clone(learner).get_params())
    with pytest.raises(NotFittedError):
        clone(learner).predict(BAGS)
    with torch.inference_mode():  # which must not reach a fit that needs gradients
        again = clone(learner).fit(BAGS, Y)
    same(again.instance_scores(NEW.bags), scores, atol=0)
    same(pickle.loads(pickle.dumps(learner)).instance_scores(NEW.bags), scores, atol=0)  # as joblib needs


@each_base
def test_scikit_learns_model_selection(name):
    learner, (data, _) = make(name, scale="standard"), learnable(name)
    key = next(key for key in learner.get_params() if key.split("__")[-1] == "scale")
    search = GridSearchCV(learner, {key: ["standard", None]}, cv=2, scoring="roc_auc", error_score="raise").fit(
        arrays(data), data.labels
    )
    scores = cross_val_score(
        learner, data.bags, data.labels, cv=2, scoring=milgpu.scorer("bag_auc"), error_score="raise"
    )
    assert search.cv_results_["mean_test_score"][0] == pytest.approx(scores.mean())
    assert search.best_score_ > 0.8


@every_learner
def test_unscaled_bags_are_left_alone(name):
    data = planted()
    make(name, scale=None, **brief(name)).fit(data.bags, Y).all_scores(data.bags)
    same(data.bags.x, planted().bags.x, atol=0)


@each_base
def test_lists_tensors_and_bags_are_one_and_are_left_alone(name):
    copies = [bag.copy() for bag in BAGS]
    expected = make(name, scale=None).fit(DATA.bags, Y).decision_function(NEW.bags)
    for bags in (copies, [torch.tensor(bag, requires_grad=True) for bag in BAGS], [bag.tolist() for bag in BAGS]):
        same(make(name, scale=None).fit(bags, Y.tolist()).decision_function(arrays(NEW)), expected)
    same(np.concatenate(copies), np.concatenate(arrays(planted())), atol=0)
    same(DATA.bags.x, np.concatenate(copies), atol=0)


@pytest.mark.parametrize(
    ("coding", "positive"),
    [((-1, 1), None), ((False, True), None), ((0.0, 1.0), None), (("inactive", "active"), None), (("z", "a"), "a")],
)
@each_base
def test_label_codings(name, coding, positive):
    labels, plain = np.array(coding), make(name).fit(BAGS, Y)
    model = make(name, positive=positive).fit(BAGS, labels[Y])
    same(model.decision_function(NEW.bags), plain.decision_function(NEW.bags))
    np.testing.assert_array_equal(model.predict(NEW.bags), labels[plain.predict(NEW.bags)], strict=True)
    assert model.classes_.tolist() == list(coding)


@every_learner
def test_a_score_depends_on_its_bag_alone_and_not_on_order(name):
    model, rng = make(name, **brief(name)).fit(BAGS, Y), np.random.default_rng(0)
    whole, instances = model.bag_and_instance_scores(NEW.bags)
    same([model.decision_function([bag])[0] for bag in arrays(NEW)], whole)
    same(model.decision_function([rng.permutation(bag) for bag in arrays(NEW)][::-1])[::-1], whole)
    same(model.decision_function([row[None] for row in NEW.bags.x]), instances)  # Eq. 2


@every_learner
def test_one_instance_bags(name):
    data, new = learnable(name)
    model = make(name).fit([row[None] for row in data.bags.x], data.instance_labels)
    assert roc_auc_score(new.instance_labels, model.instance_scores(new.bags)) > 0.95


@every_learner_when_slow
def test_duplicate_rows_and_a_constant_feature(name):
    def spoilt(data):
        return [np.pad(np.vstack([bag, bag]), ((0, 0), (0, 1)), constant_values=0.1) for bag in arrays(data)]

    train, new = learnable(name)
    model = make(name).fit(spoilt(train) * 2, np.tile(train.labels, 2))
    assert roc_auc_score(new.labels, model.decision_function(spoilt(new))) > 0.85


@pytest.mark.filterwarnings("ignore::milgpu.runtime.errors.ConstantScoresWarning")
@every_learner
def test_only_constant_features(name):
    scores = make(name).fit([np.ones((2, 2))] * 8, [0, 1] * 4).decision_function([np.ones((2, 2))] * 2)
    assert np.isfinite(scores).all()
    assert scores[0] == scores[1]


@each_base
def test_features_are_matched_by_name(name):
    model = make(name).fit(DATA.bags.with_features(DATA.bags.x, Schema(("a", "b", "c"))), Y)
    turned = NEW.bags.with_features(NEW.bags.x[:, [2, 0, 1]], Schema(("c", "a", "b")))
    same(model.decision_function(turned), model.decision_function(NEW.bags))


@each_base
def test_bad_input_is_named(name):
    learner = make(name)
    for bags, y, message in [
        ([*BAGS[:-1], np.full((1, 3), np.nan)], Y, "bag 29 has NaN"),
        ([*BAGS[:-1], np.empty((0, 3))], Y, "bag 29 is empty"),
        (BAGS, np.ones(30), "all bags have the label"),
        (BAGS, np.arange(30) / 7, "look like measurements"),
        (BAGS, Y[1:], "30 bags need one label each, got 29"),
        (BAGS, np.array(["cat", "dog"])[Y], "name it with positive="),
    ]:
        with pytest.raises(InputError, match=message):
            learner.fit(bags, y)
    with pytest.raises(InputError, match="scale must be"):
        make(name, scale="unit").fit(BAGS, Y)
    with pytest.raises(InputError, match="have 2 features, but the model has 3"):
        learner.fit(BAGS, Y).predict([np.ones((1, 2))])


def candidates_for(learner):
    """Settings that differ in what the learner searches, in what it batches, and in what it cannot batch."""
    if isinstance(learner, milgpu.BagSearchCV):
        return [{"estimator__gamma": 0.1}, {"estimator__gamma": 1.0}, {"metric": "bag_accuracy", "cv": 3}]
    candidates = random_candidates(learner.search_space(), 3, seed=1)
    own = learner.get_params()
    prefix = "estimator__" if isinstance(learner, Thresholded | Calibrated | MIEnsemble) else ""
    if "sharpness" in own:
        candidates = [{"C": 0.3, "gamma": 0.2}, {"C": 30.0, "gamma": 0.2}, {"gamma": 0.05}]
    elif type(learner).__name__ == "MInD":
        candidates = [{"C": 0.3}, {"C": 30.0}]
    elif f"{prefix}gamma" in own:  # the default ranges reach models whose scores are all rounding
        candidates = [{f"{prefix}C": 0.3, f"{prefix}gamma": 0.2}, {f"{prefix}C": 30.0, f"{prefix}kernel": "poly"}]
    elif "C" in own:
        candidates = [{"C": 0.3}, {"C": 1e4}, {"C": 1.0, "max_iter": 1000}]
    if f"{prefix}class_weight" in own:
        candidates[0][f"{prefix}class_weight"] = "balanced"
    return [*candidates, {f"{prefix}scale": None if own[f"{prefix}scale"] else "standard"}]


def precise(name):
    learner = make(name, **({"epochs": 2, "dropout": 0.2} if name in DEEP else {}))
    settings = {"tol": 1e-7, "gap": 1e-4}
    return learner.set_params(
        **{key: settings[key.split("__")[-1]] for key in learner.get_params() if key.split("__")[-1] in settings}
    )


@every_learner_when_slow
def test_a_job_gives_the_same_model_alone_and_in_a_batch(name):
    learner, everything = precise(name), np.arange(30)
    candidates = candidates_for(learner)
    assert len(candidates) >= 3
    weights = None if name in UNWEIGHTED else np.random.default_rng(0).uniform(0.5, 2, 30)
    jobs = []
    for number, candidate in enumerate(candidates):
        whole = Job(learner.with_params(candidate), everything, Y, groups=everything // 2, pool=everything)
        jobs.append(whole.subset(everything[:22], seed=number))
        jobs.append(replace(whole, labels=1 - Y if number == 1 else Y, weights=weights).subset(everything[8:]))
    for job, fit in zip(jobs, list(fit_jobs(BAGS, jobs)), strict=True):
        (alone,) = fit_jobs(BAGS, [job])
        same(fit.bag_scores(everything), alone.model.decision_function(BAGS), atol=1e-3)
        same(fit.model.instance_scores(NEW.bags), alone.model.instance_scores(NEW.bags), atol=1e-3)
        assert repr(fit.model) == repr(alone.model)


# The boosted trees' bins see the test bags' features too, as the pool's. Their own file shows that no label gets in.
@pytest.mark.parametrize("name", each(name for name in NAMES if name != "BoostedTrees"))
def test_held_out_scores_are_those_of_a_loop_of_fits(name):
    learner = precise(name)
    learner.set_params(**{key: None for key in learner.get_params() if key.split("__")[-1] == "scale"})
    learner.set_params(**{key: 0.2 for key in learner.get_params() if key.split("__")[-1] == "gamma"})
    # A scaler would see the test bags' features too, as the pool's.
    candidates = [{k: v for k, v in own.items() if not k.endswith("scale")} for own in candidates_for(learner)]
    splits = [(np.arange(20), np.arange(20, 30)), (np.arange(8, 30), np.arange(8))]
    for candidate, row in zip(candidates, learner.held_out_scores(BAGS, Y, candidates, splits), strict=True):
        for (train, test), scores in zip(splits, row, strict=True):
            alone = learner.with_params(candidate).fit(DATA.bags[train], Y[train])
            same(scores, alone.decision_function(DATA.bags[test]), atol=0.01)


@pytest.mark.filterwarnings("ignore::milgpu.runtime.errors.ConstantScoresWarning")
@every_learner_when_slow
def test_it_has_a_default_search(name):
    learner = make(name, **brief(name))
    search = milgpu.BagSearchCV(learner, 2, cv=2).fit(BAGS, Y)
    set_here = {"lr", "dropout"} if name in DEEP else {"estimator__min_samples_leaf"} if name == "SILWrapper" else ()
    space = {key: values for key, values in learner.search_space().items() if key not in set_here}
    assert search.cv_results_["params"] == (random_candidates(space, 2) if space or not set_here else [{}])
    assert search.best_estimator_.get_params().items() >= search.best_params_.items()


@every_learner_when_slow
def test_a_device_gives_the_cpus_scores(name, accelerator):
    def scores(device):
        short = {"epochs": 2} if name in DEEP else {"max_iter": 12} if name.endswith("DD") else {}
        learner = make(name, device=device, **short)
        learner.set_params(**{key: 1e-6 for key in learner.get_params() if key.split("__")[-1] == "tol"})
        splits = [(np.arange(20), np.arange(20, 30)), (np.arange(10, 30), np.arange(10))]
        (held_out,) = learner.held_out_scores(BAGS, Y, [{}], splits)
        return np.concatenate([*held_out, *learner.fit(DATA.bags.to(device), Y).bag_and_instance_scores(NEW.bags)])

    same(scores(accelerator), scores("cpu"), atol=0.01)
