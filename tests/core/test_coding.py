"""No coding is applied twice. The oracle is the planted truth, in which 1 is positive."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import milgpu
from milgpu import Dataset, InputError
from milgpu.learners import MILR
from milgpu.learners.base import Job, fit_jobs
from tests.helpers import make, planted, with_target

pytestmark = pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning", "ignore:the model has seen")
TRUTH = planted(40, shift=6.0)
# The negative label, the positive one, and what the reader is told.
CODINGS = [(1, 0, 0), (True, False, False), (2, 1, 1), (1, 2, None), (1, -1, -1), ("01", "00", "00"), ("b", "a", "a")]


def table(negative, positive):
    frame = pd.DataFrame(TRUTH.bags.x.numpy()).add_prefix("f").assign(bag=TRUTH.bags.index.numpy())
    frame["label"] = np.where(TRUTH.labels.repeat(TRUTH.bags.sizes), positive, negative)
    return frame.assign(instance_label=np.where(TRUTH.instance_labels, positive, negative))


def read(negative=1, positive=0, told=0):
    return milgpu.read(table(negative, positive), positive=told)


def milr(**parameters):
    return MILR(threshold=None, **parameters)


def is_upright(model, data):
    return roc_auc_score(TRUTH.instance_labels, model.instance_scores(data.bags)) > 0.99


@pytest.mark.parametrize("coding", CODINGS, ids=str)
@pytest.mark.parametrize("given", ["labels", "y"])
def test_a_model_of_the_labels_or_of_y_is_measured_on_either(coding, given, tmp_path):
    data = read(*coding)
    assert data.y.tolist() == TRUTH.labels.tolist()
    milgpu.save(milr().fit(data.bags, getattr(data, given)), tmp_path / "model.safetensors")
    model = milgpu.load(tmp_path / "model.safetensors")
    assert is_upright(model, data)
    assert model.predict(data.bags).tolist() == getattr(data, given).tolist()
    new = milgpu.read(table(*coding[:2]), like=model)
    for y in (new.labels, new.y, new.y.tolist(), pd.Series(new.y), new.y == 1):
        assert model.score(new.bags, y) == milgpu.scorer()(model, new.bags, y) == 1
    for one_class in (new[new.y == 0], new[new.y == 1]):
        assert model.score(one_class.bags, one_class.y) == model.score(one_class.bags, one_class.labels) == 1
    for own in (new, Dataset(new.bags, new.y, instance_labels=TRUTH.instance_labels)):
        restated = own.in_terms_of(model.target_)
        assert model.target_.encode(restated.labels).tolist() == own.y.tolist() == TRUTH.labels.tolist()
        assert model.target_.encode(restated.instance_labels).tolist() == TRUTH.instance_labels.tolist()


@pytest.mark.parametrize("coding", CODINGS[:3], ids=str)
def test_y_survives_scikit_learns_tools(coding):
    data = read(*coding)
    assert cross_val_score(milr(), data.bags, data.y, cv=2, scoring="roc_auc").min() > 0.99
    scores = cross_val_predict(milr(), data.bags, data.y, cv=2, method="decision_function")  # which recodes y
    assert roc_auc_score(TRUTH.labels, scores) > 0.99
    bags, _, y, _ = train_test_split(data.bags, data.y.tolist(), random_state=0)
    assert is_upright(milr().fit(bags, y), data)
    pipeline = make_pipeline(milgpu.InstanceTransformer(StandardScaler()), milr())
    search = GridSearchCV(pipeline, {"milr__C": [1.0]}, cv=2, scoring="roc_auc").fit(data.bags, data.y)
    assert search.best_score_ > 0.99
    assert milgpu.scorer()(search, data.bags, data.labels) == 1
    assert roc_auc_score(TRUTH.instance_labels, search.decision_function(data.bags.singletons())) > 0.99


@pytest.mark.parametrize("name", ["SIL", pytest.param("Net", marks=pytest.mark.slow), "Calibrated", "BagSearchCV"])
def test_every_kind_of_learner_takes_y(name):
    data = read()
    model = make(name, threshold=None).fit(data.bags, data.y)
    assert model.classes_.tolist() == [0, 1]
    assert milgpu.scorer()(model, data.bags, data.labels) == milgpu.scorer()(model, data.bags, data.y) > 0.9


def test_a_data_set_of_y_is_cross_validated_as_one_of_the_labels():
    data = read()
    coded = Dataset(data.bags, data.y, instance_labels=TRUTH.instance_labels)
    assert milgpu.cross_validate(milr(), coded, 2).metrics == milgpu.cross_validate(milr(), data, 2).metrics
    ((scores,),) = milr().held_out_scores(data.bags, data.y, [{}], [(np.arange(20), np.arange(20, 40))])
    assert roc_auc_score(TRUTH.labels[20:], scores) > 0.99


def test_a_learners_own_positive_is_not_applied_to_y_again():
    data = read()
    for positive in (0, 1):  # the label, and the code
        assert is_upright(milr(positive=positive).fit(data.bags, data.y), data)
    untold = read(told=None)
    assert is_upright(milr(positive=0).fit(untold.bags, untold.y), untold)
    untold = read(2, 1, None)
    with pytest.raises(InputError, match=r"data.y, whose 1 stands for 2, but the learner has positive=1"):
        milr(positive=1).fit(untold.bags, untold.y)
    assert is_upright(milr(positive=1).fit(untold.bags, untold.labels), untold)
    several = with_target("multilabel")
    with pytest.raises(InputError, match="positive=0 does not apply to several labels"):
        milr(positive=0).fit(several.bags, several.labels)


def test_labels_that_could_be_either_are_refused_and_the_way_out_works():
    data = read()
    noisy = data.y ^ (np.arange(40) == 0)
    with pytest.raises(InputError, match=r"neither their data.labels nor their data.y.*positive=\.\.\."):
        milr().fit(data.bags, noisy)
    with pytest.raises(InputError, match="so 0 or 1 could be positive"):
        milr().fit(data.bags, data.y).score(data.bags, noisy)
    with pytest.raises(InputError, match="so 0 or 1 could be positive"):
        milr().fit(milgpu.Bags(data.bags.x, data.bags.sizes, schema=data.bags.schema), data.y)
    for labels, positive in ((noisy, 1), (1 - noisy, 0)):
        own = Dataset(data.bags, labels, positive=positive)
        assert own.y.tolist() == noisy.tolist()
        assert is_upright(milr().fit(own.bags, labels), data)


def test_a_model_that_never_heard_of_positive_is_not_measured_upside_down():
    data = read()
    model = milr().fit(list(data.bags), data.y)
    assert model.score(data.bags, data.y) == 1
    with pytest.raises(InputError, match="the model takes 1 for the positive class"):
        model.score(data.bags, data.labels)
    assert milgpu.evaluate(model, Dataset(data.bags, data.y)).metrics["bag_auc"] == 1


def test_instance_labels_under_positive_0_may_be_a_mask():
    data = milgpu.read(table(1, 0).assign(instance_label=TRUTH.instance_labels), positive=0)
    target = milr().target_of(data.bags, data.labels)
    assert target.encode(data.in_terms_of(target).instance_labels).tolist() == TRUTH.instance_labels.tolist()


def test_class_weights_name_the_labels_as_the_fit_has_them():
    data = read()
    by_label = milr(class_weight={0: 5.0}).fit(data.bags, data.labels)
    by_code = milr(class_weight={1: 5.0}).fit(data.bags, data.y)
    np.testing.assert_array_equal(by_label.coef_, by_code.coef_)


def test_ranks_of_more_classes_are_not_taken_for_labels():
    source = with_target("classes")
    ranks = np.arange(60) % 3
    data = Dataset(source.bags, ranks + 1)
    part = data[ranks > 0]
    assert part.y.tolist() == ranks[ranks > 0].tolist()
    for given in (data.labels, data.y):
        model = milr().fit(data.bags, given)
        for own in (data, part, data[ranks < 2]):
            assert model.score(own.bags, own.y) == model.score(own.bags, own.labels) == 1


def test_merged_patients_keep_the_coding():
    data = read()
    patients = np.arange(40) % 20
    for labels in (data.labels, data.y):
        merged = milgpu.data.merge_groups(Dataset(data.bags, labels, groups=patients))
        assert merged.y.tolist() == TRUTH.labels[:20].tolist()
        assert is_upright(milr().fit(merged.bags, merged.y), data)


def test_slides_on_disk_keep_the_coding(tmp_path):
    for number, bag in enumerate(TRUTH.bags):
        np.save(tmp_path / f"s{number:02}.npy", bag.numpy())
    labels = pd.DataFrame({"slide": [f"s{number:02}" for number in range(40)], "label": 1 - TRUTH.labels})
    data = milgpu.read(tmp_path, labels=labels, positive=0)
    assert is_upright(milr().fit(data.bags[:30].loaded(), data.y[:30]), data)


def test_the_coding_follows_labels_that_are_replaced():
    data = read(2, 1, 1)
    data.labels = np.roll(data.labels, 2)[::-1]
    assert data.y.tolist() == (data.labels == 1).tolist()
    assert data[::-1].y.tolist() == data.y[::-1].tolist()


@pytest.mark.parametrize("coding", CODINGS, ids=str)
def test_a_model_of_y_is_evaluated_on_a_file_of_labels(coding):
    data = read(*coding)
    model = milr().fit(data.bags, data.y)
    frame = table(*coding[:2])
    new = milgpu.read(frame, like=model)
    metrics = milgpu.evaluate(model, new).metrics
    assert min(metrics["bag_accuracy"], metrics["instance_auc"]) > 0.99
    negatives = milgpu.read(frame[frame.label == coding[0]].drop(columns="instance_label"), like=model)
    assert not negatives.y.any()
    assert milgpu.evaluate(model, negatives).metrics["bag_accuracy"] == 1


def test_a_job_of_y_is_refused_where_it_would_be_coded_twice():
    data = read()
    with pytest.raises(InputError, match="would be coded twice"):
        next(fit_jobs(data.bags, [Job(milr(), np.arange(20), data.y[:20])]))
