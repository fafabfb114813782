"""Labels of single instances, offered for training; and the suggestion of which to get."""

import copy

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import milgpu
from milgpu.learners import MILR, SIL, BoostedTrees
from milgpu.runtime.errors import DataWarning, InputError
from tests.helpers import NAMES, arrays, each, make, planted, with_target

DATA = planted(40, shift=2)
SPLITS = [(np.arange(20), np.arange(20, 40)), (np.arange(20, 40), np.arange(20))]


def decoyed(count, seed):
    """Every positive bag has a witness, raised in the first feature, and a decoy, raised in the second."""
    x = 0.3 * np.random.default_rng(seed).normal(size=(count, 4, 3))
    x[1::2, 0, 0] += 3
    x[1::2, 1, 1] += 3
    return milgpu.Dataset(list(x), np.arange(count) % 2), np.tile([-1, -1, -1, -1, 1, 0, -1, -1], count // 2)


def annotated(data, is_known):
    data = copy.copy(data)
    data.annotations = np.where(is_known, data.instance_labels, np.nan)
    return data


@pytest.mark.parametrize("name", each(NAMES))
def test_every_learner_learns_from_them_or_refuses_by_name(name):
    """Only the annotations can tell the witness from the decoy."""
    data, truth = decoyed(60, 0)
    annotations = np.where(truth < 0, np.nan, truth)
    if name == "MINND":
        with pytest.raises(InputError, match="MINND does not take annotations"):
            make(name).fit(data.bags, data.labels, annotations=annotations)
        return
    model = make(name).fit(data.bags, data.labels, annotations=annotations)
    scores = model.instance_scores(decoyed(60, 1)[0].bags)
    assert roc_auc_score(truth[truth >= 0], scores[truth >= 0]) > 0.9


def test_they_are_bags_of_one_and_a_known_negative_leaves_its_bag():
    is_known = np.arange(DATA.bags.n_instances) % 3 == 0
    bags = arrays(DATA)
    stays = np.split(~(is_known & (DATA.instance_labels == 0)), DATA.bags.starts[1:])
    by_hand = [bag[own] if label else bag for bag, own, label in zip(bags, stays, DATA.labels, strict=True)]
    by_hand += list(np.concatenate(bags)[is_known, None])
    learner = make("MISVMBag", kernel="linear", scale=None, tol=1e-8)
    expected = learner.fit(by_hand, [*DATA.labels, *DATA.instance_labels[is_known]]).instance_scores(bags)
    assert np.abs(learner.fit(bags, DATA.labels).instance_scores(bags) - expected).max() > 1e-3
    taught = learner.fit(annotated(DATA, is_known).bags, DATA.labels)
    np.testing.assert_allclose(taught.instance_scores(bags), expected, atol=1e-4)


@pytest.mark.parametrize("name", each(NAMES))
def test_those_of_a_test_bag_never_reach_its_fold(name):
    if name == "MINND":
        pytest.skip("it takes none")
    of_second_half = annotated(DATA, DATA.bags.index.numpy() >= 20)
    plain, taught = (milgpu.cross_validate(make(name, "auto"), data, SPLITS[:1]) for data in (DATA, of_second_half))
    for level in ("bag", "instance"):
        np.testing.assert_allclose(taught.to_frame(level).score, plain.to_frame(level).score, atol=1e-7)


def test_annotated_instances_are_left_out_of_the_metrics():
    is_known = np.arange(DATA.bags.n_instances) % 3 == 0
    data = annotated(DATA, is_known)
    model = MILR().fit(data.bags[:20], data.y[:20])
    tested = DATA.bags.index.numpy() >= 20
    scores = model.instance_scores(DATA.bags)
    expected = roc_auc_score(DATA.instance_labels[tested & ~is_known], scores[tested & ~is_known])
    assert expected != pytest.approx(roc_auc_score(DATA.instance_labels[tested], scores[tested]))
    assert milgpu.cross_validate(MILR(), data, SPLITS[:1]).metrics["instance_auc"] == pytest.approx(expected)
    assert milgpu.evaluate(model, data[20:]).metrics["instance_auc"] == pytest.approx(expected)


def test_a_stored_model_scores_new_bags_without_them(tmp_path):
    data = annotated(DATA, np.arange(DATA.bags.n_instances) % 3 == 0)
    model = BoostedTrees().fit(data.bags, data.y)
    milgpu.save(model, tmp_path / "model.safetensors")
    loaded = milgpu.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded.instance_scores(DATA.bags), model.instance_scores(data.bags))


def test_mistakes_are_named():
    n = DATA.bags.n_instances
    with pytest.raises(InputError, match=f"for each of the {n} instances"):
        SIL().fit(DATA.bags, DATA.y, annotations=[1, 0])
    with pytest.raises(InputError, match="an annotation is 1, 0, or NaN"):
        SIL().fit(DATA.bags, DATA.y, annotations=np.full(n, 2))
    with pytest.warns(DataWarning, match="contradict the label of bag"):
        SIL().fit(DATA.bags, DATA.y, annotations=np.where(np.arange(n) == 0, 1, np.nan))
    amounts = with_target("regression")
    with pytest.raises(InputError, match="need two classes"):
        MILR().fit(amounts.bags, amounts.labels, annotations=np.ones(amounts.bags.n_instances))


def test_suggestions_are_open_instances_of_positive_bags_near_the_cut():
    data = planted(400, largest=20, shift=1.5)
    model = MILR().fit(data.bags, data.y)
    chosen = milgpu.suggest(model, data, 100)
    in_positive_bags = data.y.repeat(data.bags.sizes) == 1
    distances = np.abs(model.instance_scores(data.bags))
    assert len(set(chosen)) == 100
    assert in_positive_bags[chosen].all()
    assert np.median(distances[chosen]) < 0.8 * np.median(distances[in_positive_bags])
    np.testing.assert_array_equal(milgpu.suggest(model, data, 30), chosen[:30])
    np.testing.assert_array_equal(milgpu.suggest(model, milgpu.Dataset(data.bags, data.labels), 100), chosen)

    later = annotated(data, np.isin(np.arange(data.bags.n_instances), chosen))
    assert set(milgpu.suggest(model, later, 10**6)) == set(range(data.bags.n_instances)) - set(chosen)
