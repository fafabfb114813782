import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

import milgpu
from milgpu import BagSearchCV, Dataset, InputError
from milgpu.learners import SIL, SILLogistic, Thresholded
from milgpu.learners.density import diverse_density, tld
from milgpu.storage.fingerprint import fingerprint
from tests.helpers import DEEP, NAMES, UNWEIGHTED, make, planted

DATA, NEW = planted(40, shift=1.5), planted(seed=1, shift=1.5)
WEIGHTED = sorted(set(NAMES) - {*UNWEIGHTED, "Thresholded", "Calibrated", "MIEnsemble", "BagSearchCV"})
COPIES = np.random.default_rng(0).integers(0, 4, 40)
REPEATED = DATA[np.repeat(np.arange(40), COPIES)]
SPLITS = [(np.arange(20), np.arange(20, 40)), (np.arange(20, 40), np.arange(20))]


def exact(name):
    """The learner, with nothing that sees the bags' number or their unweighted features."""
    if name in DEEP:
        return make(name, scale=None, validation=0.0, batch_size=1000, epochs=5)
    if name == "SILWrapper":
        return milgpu.learners.SILWrapper(LogisticRegression(tol=1e-10), scale=None, threshold=None)
    learner = make(name, scale=None, **({"C": 0.5} if name in ("MILES", "SummarySVM") else {}))  # so that some pay
    if name == "RIPPERMI":  # so that no bags are drawn
        learner.set_params(prune=False)
    settings = {"gamma": 0.2, "tol": 1e-7, "gap": 1e-4, "smoothing": 1e-9, "max_starts": 1000}
    return learner.set_params(**{key: value for key, value in settings.items() if key in learner.get_params()})


# Copies change the local searches of the first three, and the trees' leaves. Other files test their weights.
@pytest.mark.parametrize(
    "name", sorted(set(WEIGHTED) - {"KISVM", "EMDD", "DDSVM", "OptimalBall", "SILForest", "BoostedTrees", "Auto"})
)
def test_a_weight_is_a_number_of_copies(name, monkeypatch):
    for module in (diverse_density, tld):  # these stop early by design
        monkeypatch.setattr(module, "TOL", 1e-7)
    weighted = exact(name).fit(DATA.bags, DATA.labels, sample_weight=COPIES).decision_function(NEW.bags)
    copied = exact(name).fit(REPEATED.bags, REPEATED.labels).decision_function(NEW.bags)
    unweighted = exact(name).fit(DATA.bags[COPIES > 0], DATA.labels[COPIES > 0]).decision_function(NEW.bags)
    assert np.abs(weighted - copied).max() < 0.05 * np.abs(weighted - unweighted).max()


def test_in_ki_svm_the_weights_of_a_class_are_its_class_weight():
    weighted = exact("KISVM").fit(DATA.bags, DATA.labels, sample_weight=np.where(DATA.labels, 3.0, 0.5))
    by_class = exact("KISVM").set_params(class_weight={0: 0.5, 1: 3.0}).fit(DATA.bags, DATA.labels)
    np.testing.assert_allclose(weighted.instance_scores(NEW.bags), by_class.instance_scores(NEW.bags), atol=1e-6)


@pytest.mark.parametrize("name", WEIGHTED)
def test_ones_change_nothing_and_a_bag_of_weight_zero_is_not_there(name):
    kept = COPIES > 0
    weighted = make(name).fit(DATA.bags, DATA.labels, sample_weight=kept)
    without = make(name).fit(DATA.bags[kept], DATA.labels[kept])
    np.testing.assert_allclose(weighted.instance_scores(NEW.bags), without.instance_scores(NEW.bags), atol=1e-9)


@pytest.mark.parametrize("name", UNWEIGHTED)
def test_the_others_refuse_weights(name):
    for learner in (make(name), BagSearchCV(make(name), [{}], 2), Thresholded(make(name), cv=2)):
        with pytest.raises(InputError, match=f"{name} has no meaning for bag weights"):
            learner.fit(DATA.bags, DATA.labels, sample_weight=COPIES)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (SIL(gamma=0.2, tol=1e-7, scale=None, threshold=None), SVC(gamma=0.2, tol=1e-7)),
        (SILLogistic(tol=1e-9, scale=None, threshold=None), LogisticRegression(tol=1e-9)),
    ],
)
def test_weights_mean_what_they_do_in_scikit_learn(ours, theirs):
    weights = np.random.default_rng(0).uniform(0.1, 5, 40)
    ours.fit(DATA.bags, DATA.labels, weights)
    theirs.fit(DATA.bags.x, DATA.labels.repeat(DATA.bags.sizes), weights.repeat(DATA.bags.sizes))
    np.testing.assert_allclose(ours.instance_scores(NEW.bags), theirs.decision_function(NEW.bags.x), atol=1e-4)


@pytest.mark.parametrize(
    ("wrap", "choice"),
    [
        (lambda learner, cv: BagSearchCV(learner, [{"C": 0.1}, {"C": 10.0}], cv), "best_score_"),
        (lambda learner, cv: Thresholded(learner, cv=cv), "threshold_"),
        (lambda learner, cv: Thresholded(learner, "one_sided", quantile=0.8, cv=cv), "threshold_"),
    ],
)
def test_a_wrapper_weighs_its_fits_and_its_choice(wrap, choice):
    original = np.repeat(np.arange(40), COPIES)
    splits = [[np.flatnonzero(np.isin(original, part)) for part in split] for split in SPLITS]
    weighted = wrap(exact("SIL"), SPLITS).fit(DATA.bags, DATA.labels, sample_weight=COPIES)
    copied = wrap(exact("SIL"), splits).fit(REPEATED.bags, REPEATED.labels)
    assert getattr(weighted, choice) == pytest.approx(getattr(copied, choice), abs=1e-4)
    np.testing.assert_allclose(weighted.decision_function(NEW.bags), copied.decision_function(NEW.bags), atol=1e-4)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones(39), "40 bags need one weight each"),
        (np.zeros(40), "all bags have the weight 0"),
        ([np.nan] + [1] * 39, "bag 0 has the weight nan"),
        (["heavy"] * 40, "must be numbers"),
        (DATA.labels, "all training bags of class '0' have the weight 0"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(InputError, match=message):
        SIL().fit(DATA.bags, DATA.labels, weights)


def test_a_data_sets_weights_reach_its_folds_and_its_fingerprint():
    data = Dataset(DATA.bags, DATA.labels, weights=COPIES)
    fold = milgpu.cross_validate(SIL(), data, SPLITS).folds[0]
    by_hand = SIL().fit(DATA.bags[:20], DATA.labels[:20], COPIES[:20])
    np.testing.assert_array_equal(fold.scores["bag"], by_hand.decision_function(DATA.bags[20:]))
    assert fingerprint(data) != fingerprint(Dataset(DATA.bags, DATA.labels))


def test_weights_on_the_command_line(command, tmp_path):
    sizes = DATA.bags.sizes
    table = pd.DataFrame(DATA.bags.x.numpy(), columns=list("pqr"))
    table = table.assign(bag=np.arange(40).repeat(sizes), label=DATA.labels.repeat(sizes))
    table.to_csv(tmp_path / "test.csv", index=False)
    table.assign(trust=COPIES.repeat(sizes)).to_csv(tmp_path / "train.csv", index=False)
    data = ("dataset=file", "dataset.path=train.csv", "dataset.test_path=test.csv", "dataset.weight=trust")
    data += ("dataset.allow_overlap=true",)
    run = command("train", *data, "dataset.dtype=float64")
    expected = SIL().fit(DATA.bags, DATA.labels, COPIES).decision_function(DATA.bags)
    np.testing.assert_allclose(pd.read_csv(run / "bags.csv").score, expected, atol=0.01)
    new = command("predict", f"model={run / 'model.safetensors'}", "dataset.path=train.csv", folder="new")
    assert json.loads((new / "metrics.json").read_text()) == json.loads((run / "metrics.json").read_text())
    with pytest.raises(SystemExit, match=r"^error: CitationKNN has no meaning for bag weights"):
        command("train", *data, "learner=citation_knn")


def test_weights_may_not_empty_one_of_several_classes():
    labels = np.arange(40) % 4
    with pytest.raises(InputError, match="class '2' have the weight 0"):
        milgpu.cross_validate(make("ABMIL"), Dataset(DATA.bags, labels, weights=labels != 2), 2)


def test_a_bag_of_weight_zero_reaches_no_scaler_of_a_wrapper():
    x = DATA.bags.x.clone()
    x[DATA.bags.rows_of(COPIES == 0)] *= 1000
    learner = Thresholded(BagSearchCV(SIL(), [{"C": 0.1}, {"C": 10.0}], SPLITS), cv=SPLITS)
    plain, spoilt = (
        learner.fit(bags, DATA.labels, sample_weight=COPIES).decision_function(NEW.bags)
        for bags in (DATA.bags, DATA.bags.with_features(x))
    )
    np.testing.assert_array_equal(plain, spoilt)
