"""Large bags, gone through in blocks, give the models that they give in memory."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score

import milgpu
from milgpu.core import deferred
from milgpu.core.deferred import DeferredBags, thinned
from milgpu.fitting import cuts
from milgpu.learners import MILR, BoostedTrees, SILLogistic
from milgpu.learners.linear import logistic
from milgpu.preprocessing import outliers, preprocessor
from milgpu.runtime.errors import DataWarning, InputError
from tests.helpers import planted

DATA = planted(400)
NEW = planted(200, seed=1)


@pytest.fixture
def in_blocks(monkeypatch):
    """A function after whose call all bags count as large. It gives a list that gains an entry for each such fit."""

    def begin():
        fits = []
        finish = logistic.finish_in_blocks
        monkeypatch.setattr(logistic, "finish_in_blocks", lambda *given: fits.append(1) or finish(*given))
        monkeypatch.setattr(preprocessor, "MOST_HELD", 100)
        monkeypatch.setattr(deferred, "BLOCK_VALUES", 900)
        monkeypatch.setattr(logistic, "SAMPLE_VALUES", 900)
        return fits

    return begin


def test_sil_logistic_has_scikit_learns_coefficients(in_blocks):
    fits = in_blocks()
    weights = np.random.default_rng(0).uniform(0.5, 2, len(DATA))
    model = SILLogistic(C=0.01, scale=None, threshold=None, device="cpu")
    model.fit(DATA.bags, DATA.labels, sample_weight=weights)
    rows = DATA.bags.index.numpy()
    theirs = LogisticRegression(C=0.01, tol=1e-10).fit(DATA.bags.x, DATA.labels[rows], weights[rows])
    assert fits
    np.testing.assert_allclose([*model.coef_, model.intercept_], [*theirs.coef_[0], *theirs.intercept_], atol=1e-4)


@pytest.mark.parametrize("link", ["noisy_or", "softmax", "mean"])
@pytest.mark.parametrize("kind", ["plain", "covariates", "words", "three classes", "wide"])
def test_milr_is_the_same_model(link, kind, in_blocks, monkeypatch):
    rng = np.random.default_rng(0)
    bags, labels = DATA.bags, DATA.labels
    if kind == "covariates":
        bags = bags.with_covariates(labels + rng.normal(size=len(labels)))
    if kind == "words":
        words = torch.tensor(rng.random((bags.n_instances, 60)) < 0.02)
        bags = bags.with_features(torch.cat([bags.x, 0.3 * words, 0 * words[:, :1]], 1))
    if kind == "three classes":
        labels = np.where(np.arange(len(labels)) % 5 == 0, 2, labels)
    if kind == "wide":
        monkeypatch.setattr("milgpu.solvers.logistic.blocks.MOST_FEATURES", 1)
    learner = MILR(C=0.1, link=link, class_weight="balanced", device="cpu")
    expected = learner.fit(bags, labels).decision_function(bags)
    fits = in_blocks()
    np.testing.assert_allclose(learner.fit(bags, labels).decision_function(bags), expected, atol=2e-3)
    assert fits


def test_so_are_a_search_a_regression_and_boosted_trees(in_blocks):
    def outcomes():
        search = milgpu.BagSearchCV(MILR(device="cpu"), [{"C": 0.01}, {"C": 1}], 3).fit(DATA.bags, DATA.labels)
        amounts = MILR(target="regression", device="cpu").fit(DATA.bags, DATA.labels + 0.5)
        trees = BoostedTrees(trees=10).fit(DATA.bags, DATA.labels)
        scores = (model.decision_function(NEW.bags) for model in (search, amounts, trees))
        return np.concatenate([search.cv_results_["mean_test_score"], *scores])

    expected = outcomes()
    in_blocks()
    np.testing.assert_allclose(outcomes(), expected, atol=2e-3)


def test_a_sentinel_outside_the_sample_is_found(in_blocks, monkeypatch):
    in_blocks()
    monkeypatch.setattr(outliers, "STAND_IN_VALUES", 600)
    x = DATA.bags.x.clone()
    x[DATA.bags.starts[123], 1] = -9999
    with pytest.warns(DataWarning, match="bag '123' has values far from all"):
        model = MILR(device="cpu").fit(DATA.bags.with_features(x), DATA.labels)
    assert roc_auc_score(NEW.labels, model.decision_function(NEW.bags)) > 0.95


def test_a_sample_keeps_a_rare_class_whole_and_stands_for_all():
    strata = np.arange(10_000) % 500 == 0
    chosen, factors = thinned(strata, np.full(10_000, 10), 2000, 5)
    assert np.bincount(strata[chosen]).tolist() == [100, 20]
    np.testing.assert_allclose(np.bincount(strata[chosen], factors), [9980, 20])


def test_cuts_from_a_sample_are_as_good(monkeypatch):
    many = planted(6000)
    rare = many[(many.labels == 0) | (np.arange(6000) % 20 < 2)]

    def f1():
        return f1_score(rare.labels, SILLogistic().fit(rare.bags, rare.labels).predict(rare.bags))

    expected = f1()
    monkeypatch.setattr(cuts, "MOST_SCORED", 3000)
    assert f1() > expected - 0.03


def test_that_sample_has_no_bag_of_weight_zero(monkeypatch):
    many = planted(6000)
    weights = 1.0 * (np.arange(6000) % 600 < 4)
    expected = MILR().fit(many.bags, many.labels, weights).cuts_
    monkeypatch.setattr(cuts, "MOST_SCORED", 1000)
    assert MILR().fit(many.bags, many.labels, weights).cuts_ == pytest.approx(expected)


def table():
    frame = pd.DataFrame(DATA.bags.x.numpy().astype(np.float32), columns=["a", "b", "c"])
    bag = DATA.bags.index.numpy()
    counts = np.random.default_rng(0).poisson(2, len(bag))
    return frame.assign(bag=[f"b{own}" for own in bag], label=np.array(["no", "yes"])[DATA.labels][bag], count=counts)


def _with_gap(frame):
    return frame.assign(b=frame.b.mask(frame.index == 700))


def _patient(frame):
    return frame.assign(patient=frame.bag.str[1:].astype(int) // 4 * 2 + (frame.label == "yes"))


TABLES = {
    "plain": (lambda frame: frame.drop(columns="count"), {}),
    "counts and a gap": (_with_gap, {}),
    "shuffled": (lambda frame: frame.sample(frac=1, random_state=0), {}),
    "instances": (
        lambda frame: frame.assign(instance_label=DATA.instance_labels, x=frame.index % 7, y=1.5),
        {"coords": ["x", "y"]},
    ),
    "ids and a leak": (
        lambda frame: frame.assign(n=frame.index, row=frame.index, item_id=frame.index % 9, z=frame.label == "yes"),
        {},
    ),
    "positions": (
        lambda frame: frame.assign(z=frame.groupby("bag").cumcount(), instance_label=DATA.instance_labels),
        {},
    ),
    "shuffled numbers": (lambda frame: frame.assign(z=np.random.default_rng(0).permutation(len(frame))), {}),
    "a lagged count": (lambda frame: frame.assign(count=frame.groupby("bag")["count"].shift(2)), {}),
    "a label at first": (
        lambda frame: frame.assign(
            count=frame["count"].where(frame.groupby("bag").cumcount() > 1, 1 * (frame.label == "yes"))
        ),
        {},
    ),
    "late digits": (lambda frame: frame.assign(z=(1.7e9 + frame.a.astype(float)).where(frame.index > 900)), {}),
    "a split": (lambda frame: frame.assign(split=np.where(frame.bag.str.len() == 3, "test", "train")), {}),
    "merged patients": (_patient, {"merge_groups": True}),
    "covariates and weights": (
        lambda frame: frame.assign(age=frame.bag.str.len() * 1.5, w=frame.bag.str.len(), note="x"),
        {"covariates": ["age"], "weight": "w", "ignore": ["note"]},
    ),
    "a table of labels": (
        lambda frame: frame.drop(columns="label"),
        {"labels": table()[["bag", "label"]].drop_duplicates()[::-1][10:], "skip_unlabelled": True},
    ),
}


@pytest.fixture
def read_both(tmp_path, monkeypatch):
    """Reads a table from Parquet as a small one, and as a large one. Each comes with the texts of its warnings."""

    def one(options):
        with warnings.catch_warnings(record=True, action="always") as caught:
            return milgpu.read(tmp_path / "bags.parquet", **options), [str(own.message) for own in caught]

    def both(frame, **options):
        frame.to_parquet(tmp_path / "bags.parquet", row_group_size=500)
        small = one(options)
        monkeypatch.setattr("milgpu.data.formats.parquet.memory_budget", lambda device: 0)
        monkeypatch.setattr("milgpu.data.formats.parquet.BATCH_VALUES", 2000)
        monkeypatch.setattr("milgpu.data.tables.large.NEAR_BYTES", 100)
        return small, one(options)

    return both


@pytest.mark.parametrize("name", TABLES)
def test_a_large_file_gives_the_data_of_a_small_one(name, read_both):
    change, options = TABLES[name]
    (small, said), (large, also_said) = read_both(change(table()), **options)
    assert isinstance(large.bags, DeferredBags)
    assert (large.bags.schema, also_said) == (small.bags.schema, said)
    some = np.random.default_rng(0).permutation(len(small))[:50]
    for ours, theirs in ((large, small), (large[some], small[some]), (pickle.loads(pickle.dumps(large)), small)):
        np.testing.assert_array_equal(ours.bags.x, theirs.bags.x)
        np.testing.assert_array_equal(ours.bags.sizes, theirs.bags.sizes)
        for part in (
            "bag_ids",
            "labels",
            "instance_labels",
            "groups",
            "weights",
            "parts",
            "coords",
            "source_instances",
        ):
            np.testing.assert_array_equal(getattr(ours, part), getattr(theirs, part))
    assert large.bags.digest() == small.bags.digest()


def test_it_is_cross_validated_and_never_loaded(read_both, in_blocks, monkeypatch):
    (small, _), (large, _) = read_both(_with_gap(table()))
    expected = milgpu.cross_validate(MILR(device="cpu"), small, 3).metrics
    assert milgpu.cross_validate(milgpu.learners.SIL(), large, 2).metrics["bag_auc"] > 0.9
    in_blocks()
    monkeypatch.setattr("milgpu.learners.base.learner.SCORED_ON_HOST", 900)
    monkeypatch.setattr("milgpu.runtime.limits.most_bytes", lambda: 8 * 4 * large.bags.n_instances // 2)
    assert milgpu.cross_validate(MILR(device="cpu"), large, 3).metrics == pytest.approx(expected, abs=1e-3)
    with pytest.raises(InputError, match="use milr or sil_logistic"):
        milgpu.learners.SIL().fit(large.bags, large.labels)


def test_the_commands_write_the_same_files(command, tmp_path, monkeypatch):
    table().sample(frac=1, random_state=0).to_parquet("bags.parquet")
    words = ("dataset=file", "dataset.path=bags.parquet")
    folders = []
    for name in ("small", "large"):
        run = command("train", *words, "learner=milr", "cv.folds=2", "resamples=0", folder=name)
        folders += [run, command("predict", *words, f"model={run}", folder=f"{name}_new")]
        monkeypatch.setattr("milgpu.data.formats.parquet.memory_budget", lambda device: 0)
    for small, large in zip(folders[:2], folders[2:], strict=True):
        pd.testing.assert_frame_equal(*(pd.read_csv(own / "instances.csv") for own in (small, large)))


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("c", np.inf, "row 901, column 'c': the value is infinite"),
        ("label", "maybe", "label"),
        ("bag", None, "row 901"),
    ],
)
def test_a_fault_deep_in_a_large_file_is_named(column, value, message, tmp_path, monkeypatch):
    frame = table()
    frame.loc[900, column] = value
    frame.to_parquet(tmp_path / "bags.parquet")
    monkeypatch.setattr("milgpu.data.formats.parquet.memory_budget", lambda device: 0)
    with pytest.raises(InputError, match=message):
        milgpu.read(tmp_path / "bags.parquet")


def test_a_large_file_with_text_is_held(read_both):
    _, (large, _) = read_both(table().assign(kind=lambda frame: np.where(frame.a > 0, "p", "q")))
    assert "kind=q" in large.feature_names
