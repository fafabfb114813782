"""What a model says of new bags that are unlike its training bags, or are among them."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import milgpu
from milgpu.core.schema import Schema
from milgpu.learners import MILR, Auto
from milgpu.learners.meta.average import Averaged
from milgpu.preprocessing.drift import bag_digests, warn_if_seen
from milgpu.runtime.errors import DataWarning
from tests.helpers import make

pytestmark = pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning")
SCHEMA = Schema(("amount", "hour", "refund", "distance"), impute="median")


def accounts(count=60, seed=0, times=1):
    """Bags of uneven sizes, with a heavy tail, a light one, a sparse feature and one with gaps."""
    rng = np.random.default_rng(seed)
    sizes = times * np.ceil(rng.lognormal(1.5, 0.8, count)).astype(int)
    rows = sizes.sum()
    amount = rng.lognormal(3, 1, rows) * rng.lognormal(0, 0.7, count).repeat(sizes)
    refund = rng.lognormal(0, 1, rows) * (rng.random(rows) < 0.08)
    distance = np.where(rng.random(rows) < 0.2, np.nan, rng.exponential(5, rows))
    return milgpu.Bags(np.column_stack([amount, rng.normal(14, 4, rows), refund, distance]), sizes, schema=SCHEMA)


def changed(bags, feature, factor):
    x = bags.x.clone()
    x[:, SCHEMA.names.index(feature)] *= factor
    return bags.with_features(x, bags.schema)


def messages(work, *arguments):
    with warnings.catch_warnings(record=True, action="always") as caught:
        work(*arguments)
    return [str(warning.message) for warning in caught]


TRAINING = accounts()
LABELS = np.arange(60) % 2
NEW = accounts(200, seed=1)


@pytest.fixture(scope="module")
def model():
    return MILR(threshold=None).fit(TRAINING, LABELS)


@pytest.mark.parametrize(
    ("bags", "named"),
    [
        (changed(NEW, "amount", 100), "feature 'amount' has values far outside"),
        (changed(NEW, "refund", 100), "feature 'refund' has values far outside"),
        (changed(NEW[:1], "hour", 3600), "feature 'hour' has values far outside"),
        (changed(NEW, "amount", 0.01), "feature 'amount' is zero, or much nearer"),
        (changed(NEW, "hour", 0), "feature 'hour' is zero"),
        (changed(NEW, "distance", np.nan), "feature 'distance' is empty"),
        (changed(NEW[:3], "hour", np.nan), "feature 'hour' is empty"),
        (accounts(20, seed=1, times=100), "median size is 550 instances, against 5 in training"),
        (accounts(1, seed=1, times=1000), "the largest has a size of 6,000 instances"),
    ],
)
def test_what_is_strange_is_named(model, bags, named):
    with pytest.warns(DataWarning, match=named) as caught:
        model.decision_function(bags)
    assert len(caught) == 1
    assert str(caught[0].message).count("feature") <= 1


def test_far_smaller_bags_are_named_but_bags_of_one_are_not():
    model = MILR(threshold=None).fit(accounts(20, times=100), LABELS[:20])
    with pytest.warns(DataWarning, match="median size is 5 instances"):
        model.predict(NEW)
    assert not messages(model.predict, NEW.singletons())


@pytest.mark.parametrize("seed", range(5))
def test_ordinary_bags_pass_in_silence(seed):
    model = MILR(threshold=None).fit(accounts(seed=10 + seed), LABELS)
    parts = [NEW, NEW.singletons(), *(NEW[first : first + size] for size in (1, 10) for first in range(0, 200, 10))]
    assert not [message for part in parts for message in messages(model.decision_function, part)]


@pytest.mark.parametrize("name", ["Net", "MILES", "BagSearchCV", "Calibrated", "MIEnsemble", "Auto", "classes", "mean"])
def test_any_model_warns_once_in_each_call_and_knows_its_bags(name, tmp_path):
    if name == "Auto":
        learner = Auto(portfolio=[MILR(), MILR(C=0.1)], cv=2)
    else:
        learner = make("SILWrapper" if name in ("classes", "mean") else name, threshold=None)
    with warnings.catch_warnings(action="ignore", category=milgpu.runtime.errors.ConstantScoresWarning):
        milgpu.save(learner.fit(TRAINING, np.arange(60) % (3 if name == "classes" else 2)), tmp_path / "model")
    loaded = milgpu.load(tmp_path / "model")
    loaded = Averaged([loaded, learner]) if name == "mean" else loaded
    cents = changed(NEW[:40], "amount", 100)
    for method in ("predict", "instance_scores", "all_scores", *["predict_proba"] * (name == "classes")):
        (message,) = messages(getattr(loaded, method), cents)
        assert "'amount'" in message
    with pytest.warns(DataWarning, match="has seen 60 of these 60 bags"):
        warn_if_seen(loaded, TRAINING)
    warn_if_seen(loaded, NEW)


def test_a_strange_covariate_is_named():
    ages = np.random.default_rng(0).normal(50, 10, 200)
    model = MILR(threshold=None).fit(TRAINING.with_covariates(pd.DataFrame({"age": ages[:60]})), LABELS)
    model.predict(NEW.with_covariates(pd.DataFrame({"age": ages})))
    with pytest.warns(DataWarning, match="covariate 'age' has values far outside"):
        model.predict(NEW.with_covariates(pd.DataFrame({"age": 12 * ages})))


def test_inner_folds_do_not_warn_of_each_other():
    x = changed(TRAINING, "hour", torch.tensor(np.where(np.arange(60) < 2, np.nan, 1).repeat(TRAINING.sizes)))
    splits = [(np.arange(2, 60), np.arange(2))]
    assert not messages(make("Net").held_out_scores, x, LABELS, [{}], splits)


def test_a_model_without_a_record_says_nothing():
    model = MILR(threshold=None).fit(TRAINING, LABELS)
    del model.training_bags_
    assert not messages(model.predict, changed(NEW, "amount", 100))
    assert not messages(warn_if_seen, model, TRAINING)


def test_training_bags_are_known_by_their_content_alone(model):
    again = [bag.flip(0).flip(1).float() for bag in TRAINING[:7]]
    others = [bag.flip(1).float() for bag in NEW[:5]]
    schema = replace(SCHEMA, names=SCHEMA.names[::-1])
    bags = milgpu.Bags.from_list([*others, *again], ids=list("abcdefghijkl"), schema=schema)
    with pytest.warns(DataWarning, match=r"has seen 7 of these 12 bags in training \('f', 'g'"):
        warn_if_seen(model, bags)


def test_bags_that_are_equal_by_chance_are_not_reported():
    rng = np.random.default_rng(0)
    training, new = (milgpu.Bags(rng.integers(0, 2, (200, 4)), [2] * 100) for _ in range(2))
    assert np.isin(bag_digests(new), bag_digests(training)).sum() > 20
    assert not messages(warn_if_seen, MILR(threshold=None).fit(training, np.arange(100) % 2), new)


def test_slides_on_disk_are_known_and_judged(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(30):
        np.save(tmp_path / f"{index:02}.npy", rng.normal(size=(8, 3)) * ([1, 1, 1] if index < 20 else [1, 1000, 1]))
    slides = milgpu.read(tmp_path, cache_mb=0).bags
    model = make("ABMIL", threshold=None, epochs=1).fit(slides[:12], LABELS[:12])
    slides = milgpu.read(tmp_path, cache_mb=0).bags
    model.predict(slides[12:20])
    with pytest.warns(DataWarning, match="feature '1' has values far outside"):
        model.predict(slides[20:])
    with pytest.warns(DataWarning, match="has seen 4 of these 22 bags"):
        warn_if_seen(model, slides[8:])


def test_the_digests_that_model_files_hold_never_change(accelerator):
    bags = milgpu.Bags([[1.0, -0.0], [0.5, 3.0], [0.0, 0.0]], [2, 1])
    assert (
        bag_digests(bags).tolist()
        == bag_digests(bags.to(accelerator)).tolist()
        == [551598607246697274, 2540230518740578988]
    )
