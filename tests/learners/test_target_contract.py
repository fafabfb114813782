"""What every learner promises for each target that it takes, beyond two classes."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from sklearn.base import clone, is_regressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score

import milgpu
from milgpu.core.targets import MultiClass, MultiLabel, Regression, Survival
from milgpu.learners import MILR, SIL, Thresholded
from milgpu.learners.base import Job, fit_jobs
from milgpu.runtime.errors import DataWarning, InputError
from tests.helpers import DEEP, LEARNERS, UNWEIGHTED, arrays, each, make, with_target

KINDS = {"classes": MultiClass, "multilabel": MultiLabel, "regression": Regression, "survival": Survival}
OWN = [name for name in LEARNERS if name not in ("Thresholded", "Calibrated", "MIEnsemble")]
TAKEN = [
    (name, target) for name in OWN for target, kind in KINDS.items() if kind in LEARNERS[name].capabilities.targets
]
CASES = [
    *TAKEN,
    *((name, "hazards") for name, target in TAKEN if target == "survival" and "survival_loss" in LEARNERS[name]._rules),
]
AVERAGES = ("SIL", "SILLogistic", "SILWrapper", "SILForest", "MIWrapper", "Conjunctive")
# One learner for each way to a fit, where all would take too long.
SOME = [
    case
    for case in CASES
    if case[0] in ("SIL", "MISVMBag", "MISMO", "MILR", "SimpleMI", "ABMIL", "CLAM", "SILNet", "MILES")
]


def case(name, target, **settings):
    """A learner, its training data and new data."""
    if target == "hazards":
        settings["survival_loss"] = "hazards"
        target = "survival"
    if target == "regression" and name in ("SimpleMI", "MIWrapper", "SILWrapper"):
        settings["estimator"] = Ridge()
    if name == "TransMIL":
        settings = {"epochs": 4} | settings
    # A mean over bags of several sizes cannot give one instance's number, nor can the nearest of all instances a class.
    averages = name in AVERAGES and target != "classes"
    # APR's smallest box is not that of one label's instances, which the other labels spread out.
    largest = 1 if name == "CitationKNN" or (name, target) == ("APR", "multilabel") else 2 if averages else 4
    # On inherited labels a line's slope is small, and 60 bags do not tell it from the noise in the other features.
    count = 200 if target == "regression" and name in ("SILLogistic", "SILWrapper") else 60
    return make(name, **settings), with_target(target, count, largest=largest), with_target(target, 40, 1, largest)


def short(name):
    return {"epochs": 2, "dropout": 0.2} if name in DEEP else {"tol": 1e-7} if hasattr(LEARNERS[name], "tol") else {}


def same(a, b, atol=1e-8):
    np.testing.assert_allclose(a, b, atol=atol, rtol=0)


@pytest.mark.parametrize(("name", "target"), CASES)
def test_it_learns_scores_both_levels_and_is_stored(name, target, tmp_path):
    learner, data, new = case(name, target)
    model = learner.fit(data.bags, data.labels)
    result = milgpu.evaluate(model, new)
    assert result.metrics["bag_spearman" if target == "regression" else model.target_.default_metric] > 0.75
    whole, instances = model.bag_and_instance_scores(new.bags)
    assert whole.shape == (40, 3)[: 2 if target in ("classes", "multilabel") else 1]
    same(whole, model.decision_function(arrays(new)[::-1])[::-1])
    same(instances, model.instance_scores(new.bags))
    same(instances, model.decision_function(new.bags.singletons()))
    assert model.predict(new.bags).shape == new.labels.shape
    if target == "classes" and hasattr(model, "predict_proba"):
        same(model.predict_proba(new.bags).sum(1), 1)
    if target == "regression":  # in the labels' own units
        assert abs(whole.mean() - new.labels.mean()) < 4

    same(pickle.loads(pickle.dumps(model)).decision_function(new.bags), whole)
    milgpu.save(model, tmp_path / "model")
    assert milgpu.evaluate(milgpu.load(tmp_path / "model"), new).metrics == pytest.approx(result.metrics)


@pytest.mark.parametrize("name", ["MISVMBag", "MILR", "Net", "ABMIL"])
@pytest.mark.parametrize("target", ["regression", "survival"])
def test_instance_scores_find_the_instance_that_gave_the_label(name, target):
    if (name, target) in TAKEN:
        learner, data, new = case(name, target)
        scores = learner.fit(data.bags, data.labels).instance_scores(new.bags)
        best = [np.argmax(own) for own in np.split(scores, new.bags.starts[1:])]
        assert new.instance_ids[new.bags.starts + best].mean() > 0.85
    else:
        with pytest.raises(InputError, match=f"^{name} does not take target=survival; use boosted_trees, .*abmil$"):
            make(name).fit(with_target(target).bags, with_target(target).labels)


@pytest.mark.parametrize(("name", "target"), each(SOME))
def test_a_job_gives_the_same_model_alone_and_in_a_batch(name, target):
    learner, data, new = case(name, target, **short(name))
    everything = np.arange(60)
    weights = None if name in UNWEIGHTED else np.random.default_rng(0).uniform(0.5, 2, 60)
    whole = Job(learner, everything, data.labels, pool=everything)
    jobs = [whole.subset(everything[:45]), replace(whole, weights=weights).subset(everything[12:], seed=1)]
    jobs.append(replace(whole, labels=data.labels[::-1]))
    for job, fit in zip(jobs, list(fit_jobs(data.bags, jobs)), strict=True):
        (alone,) = fit_jobs(data.bags, [job])
        same(fit.bag_scores(everything), alone.model.decision_function(data.bags), atol=5e-3)
        same(fit.model.instance_scores(new.bags), alone.model.instance_scores(new.bags), atol=5e-3)


@pytest.mark.parametrize(("name", "target"), each(case for case in CASES if case[0] in DEEP and case[0] != "TransMIL"))
def test_a_stack_gives_the_loops_network_with_covariates(name, target):
    learner, data, _ = case(name, target, epochs=2)
    bags = data.bags.with_covariates(np.arange(60.0) % 7)
    looped = learner.with_params({"max_instances": 10})
    same(*(own.fit(bags, data.labels).instance_scores(bags) for own in (learner, looped)), atol=1e-6)


@pytest.mark.parametrize(("name", "target"), each(SOME))
def test_a_device_gives_the_cpus_scores(name, target, accelerator):
    def scores(device):
        learner, data, _ = case(name, target, device=device, **short(name) | ({"dropout": 0.0} if name in DEEP else {}))
        bags = data.bags.with_covariates(np.arange(60.0) % 7) if learner.capabilities.covariates else data.bags
        return np.concatenate(learner.fit(bags[:24], data.labels[:24]).bag_and_instance_scores(bags))

    same(scores(accelerator), scores("cpu"), atol=0.02)


@pytest.mark.parametrize(("name", "target"), each(SOME))
def test_a_nested_search_by_the_targets_own_metric_sees_no_held_out_label(name, target):
    learner, data, _ = case(name, target, **({"epochs": 1} if name in DEEP else {}))
    key = "lr" if name in DEEP else "summary" if name == "SimpleMI" else "C"
    search = milgpu.BagSearchCV(
        learner, [{key: value} for value in {"summary": ["mean", "minmax"]}.get(key, [0.1, 1])], 2
    )
    split = [(np.arange(42), np.arange(42, 60))]
    scores = milgpu.cross_validate(search, data, split).pooled("bag")[1]
    data.labels[42:] = data.labels[:18][::-1]
    same(milgpu.cross_validate(search, data, split).pooled("bag")[1], scores, atol=0)


@pytest.mark.parametrize("name", [name for name in OWN if LEARNERS[name].capabilities.covariates])
def test_covariates_are_learnt_from_and_saved(name, tmp_path):
    def data(seed):
        age = np.random.default_rng(seed).normal(60, 10, 90)
        bags = with_target("classes", 90, seed).bags
        return milgpu.Dataset(
            arrays(milgpu.Dataset(bags)), age > 60, covariates=np.where(np.arange(90) % 30, age, np.nan)
        )

    milgpu.save(make(name).fit(data(0).bags, data(0).labels), tmp_path / "model")
    model = milgpu.load(tmp_path / "model")
    assert milgpu.evaluate(model, data(1)).metrics["bag_auc"] > 0.9
    same(model.instance_scores(data(1).bags), model.decision_function(data(1).bags.singletons()))
    with pytest.raises(InputError, match="the model needs the covariates"):
        model.predict(arrays(data(1)))


def test_other_learners_refuse_covariates():
    data = with_target("classes")
    with pytest.raises(InputError, match=r"^SIL does not take covariates; leave them out, or use auto"):
        SIL().fit(data.bags.with_covariates(np.arange(60.0)), data.labels)


@pytest.mark.parametrize("name", ["SIL", "MILR", "CitationKNN"])
def test_each_label_is_the_binary_fit_to_the_bags_where_it_is_known(name):
    data = with_target("multilabel")
    scores = make(name, scale=None, **short(name) | ({"gamma": 0.3} if name == "SIL" else {}))
    binary = clone(scores)
    scores = scores.fit(data.bags, data.labels).instance_scores(data.bags)
    for labels, column in zip(data.labels.T, scores.T, strict=True):
        known = ~np.isnan(labels)
        alone = binary.fit(arrays(data[known]), labels[known])
        same(column, alone.instance_scores(data.bags), atol=1e-3)


def test_a_label_that_no_training_bag_has_gets_one_low_score(tmp_path):
    data = with_target("multilabel")
    data.labels[:, 1] = 0
    with pytest.warns(DataWarning, match="all agree on the label '1'"):
        milgpu.save(SIL().fit(data.bags, data.labels), tmp_path / "model")
    assert not milgpu.load(tmp_path / "model").predict(data.bags)[:, 1].any()


@pytest.mark.parametrize("method", ["bags", "one_sided"])
def test_each_label_gets_its_own_threshold(method):
    data = with_target("multilabel")
    data.labels = np.nan_to_num(data.labels)
    folds = [(np.arange(30), np.arange(30, 60)), (np.arange(30, 60), np.arange(30))]
    thresholded = Thresholded(SIL(tol=1e-7), method, cv=folds)
    expected = [clone(thresholded).fit(arrays(data), labels).threshold_ for labels in data.labels.T]
    same(thresholded.fit(data.bags, data.labels).threshold_, expected, atol=1e-3)


def test_class_weights_by_name_reach_each_class_against_the_rest():
    data = with_target("classes")
    weighted = MILR().fit(data.bags, data.labels, np.where(data.labels == "b", 3.0, 1.0))
    same(
        MILR(class_weight={"b": 3.0}).fit(data.bags, data.labels).predict_proba(data.bags),
        weighted.predict_proba(data.bags),
    )


def test_the_target_can_be_told_to_the_learner_and_to_scikit_learn():
    data = with_target("regression")
    learner = MILR(target="regression")
    assert is_regressor(learner)
    assert is_regressor(milgpu.BagSearchCV(learner))
    assert cross_val_score(learner, arrays(data), data.labels, cv=3).min() > 0.7
    assert -8 < cross_val_score(learner, data.bags, data.y, cv=3, scoring=milgpu.scorer("bag_rmse")).mean() < 0


def test_whole_numbers_with_many_values_are_warned_of():
    bags = arrays(with_target("classes"))
    with pytest.warns(DataWarning, match="target=regression"):
        make("Net", epochs=1, validation=0.0).fit(bags, np.arange(60) % 21)
    with pytest.raises(InputError, match="target=regression"):
        make("Net").fit(bags, np.arange(60) % 57)


@pytest.mark.parametrize(
    ("settings", "labels", "message"),
    [
        ({}, np.arange(60) / 7, "say target=regression"),
        ({}, np.eye(60, 2), "say target=multilabel"),
        ({"target": "amounts"}, np.arange(60), "target must be"),
        ({"target": "regression"}, np.ones(60), "labels that differ"),
        ({"target": "regression"}, ["1", ">10"] * 30, "needs numbers, but one label is '>10'"),
        ({"target": "regression", "class_weight": "balanced"}, np.arange(60), "class_weight has no meaning"),
        ({"target": "multilabel"}, np.arange(60) % 2, "a column for each"),
        ({"target": "multilabel"}, np.arange(120).reshape(60, 2), "may have only two"),
        ({"target": "survival"}, np.ones((60, 2)), "structured array"),
        ({}, np.zeros(60, [("time", float), ("event", bool)]), "first field is boolean"),
        ({}, np.zeros(60, [("event", bool), ("time", float)]), "no training bag has an event"),
    ],
)
@pytest.mark.parametrize("name", ["MILR", "ABMIL"])
def test_wrong_labels_are_named(name, settings, labels, message):
    with pytest.raises(InputError, match=message):
        make(name, **settings).fit(arrays(with_target("classes")), labels)
