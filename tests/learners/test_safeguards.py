"""What keeps every learner from being useless without a word."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import LeaveOneGroupOut, StratifiedKFold
from sklearn.preprocessing import RobustScaler

import milgpu
from milgpu.core.schema import Schema
from milgpu.learners import ABMIL, LEARNERS, SIL, Net, Thresholded
from milgpu.learners.base import Job, fit_jobs
from milgpu.runtime import monitor
from milgpu.runtime.errors import ConstantScoresWarning, DataWarning
from tests.helpers import DEEP, NAMES, each, make, needles, planted, with_target
from tests.learners.test_contract import learnable

DATA = planted()


def auc(model, data):
    return roc_auc_score(data.labels, model.decision_function(data.bags))


@contextmanager
def without(category):
    with warnings.catch_warnings():
        warnings.simplefilter("error", category)
        yield


@pytest.mark.parametrize("name", each(NAMES))
def test_constant_scores_are_warned_of_and_others_are_not(name):
    with pytest.warns(ConstantScoresWarning):
        make(name).fit([np.ones((size, 2)) for size in (2, 2, 3, 3) * 2], [0, 1] * 4)
    data, _ = learnable(name)
    with without(ConstantScoresWarning):
        make(name).fit(data.bags, data.labels)


def spoilt(data, value=-9999.0):
    """The first row of the bag 3 has `value` in its features p and q."""
    x = data.bags.x.clone()
    x[data.bags.starts[3], :2] = value
    return data.bags.with_features(x, Schema(("p", "q", "r")))


@pytest.mark.parametrize("name", each(NAMES))
def test_an_extreme_row_is_named(name):
    data, _ = learnable(name)
    message = "bag '3' has values far from .* feature 'p', 'q', .*scale='robust'"
    with without(DataWarning), pytest.raises(DataWarning, match=message):
        make(name).fit(spoilt(data), data.labels)


# MINND compares the means of small bags, and extra trees cut anywhere in a feature's range, so a clipped row misleads.
@pytest.mark.parametrize("name", each(name for name in NAMES if name not in ("MINND", "SILWrapper", "SILForest")))
def test_robust_scaling_withstands_an_extreme_row(name):
    data, new = learnable(name)
    with without(DataWarning):
        clean = make(name, scale="robust", threshold=None).fit(data.bags, data.labels)
        model = make(name, scale="robust", threshold=None).fit(spoilt(data), data.labels)
    assert auc(model, new) > auc(clean, new) - 0.1


def test_constant_scores_on_slides_are_warned_of(tmp_path):
    for index in range(8):
        np.save(tmp_path / f"{index}.npy", np.ones((3, 2), np.float32))
    with pytest.warns(ConstantScoresWarning):
        make("ABMIL").fit(milgpu.read(tmp_path, cache_mb=0).bags, [0, 1] * 4)


@pytest.mark.parametrize("scale", ["standard", None])
def test_an_extreme_row_of_a_slide_is_named(tmp_path, scale):
    for index, bag in enumerate(spoilt(DATA)):
        np.save(tmp_path / f"{index:02}.npy", bag.numpy())
    bags = milgpu.read(tmp_path, cache_mb=0).bags
    with pytest.warns(DataWarning, match="bag '03' has values far from .* feature '0', '1',"):
        make("ABMIL", scale=scale).fit(bags, DATA.labels)
    streamed, held = (make("ABMIL", scale="robust").fit(own, DATA.labels) for own in (bags, spoilt(DATA)))
    np.testing.assert_allclose(streamed.decision_function(bags), held.decision_function(spoilt(DATA)), atol=1e-6)


@pytest.mark.parametrize("feature", [lambda x: x > 2.3, lambda x: 25 * x, np.round])
def test_an_extreme_value_is_named_in_sparse_and_wide_features(feature):
    x = feature(np.random.default_rng(0).normal(size=(1000, 3))).astype(float)
    x[55, 1] = -9999
    with pytest.warns(DataWarning, match="bag '5' has values far from all the others in feature '1',"):
        make("SILLogistic").fit(milgpu.Bags(x, [10] * 100), np.arange(100) % 2)


def test_long_tails_sparse_features_and_gaps_are_no_outliers():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.lognormal(0, 3, 3000), rng.random(3000) < 0.001, rng.normal(size=3000)])
    x[::7, 2] = np.nan
    with without(DataWarning):
        make("SILLogistic").fit(milgpu.Bags(x, [10] * 300, schema=Schema(impute="mean")), np.arange(300) % 2)


@pytest.mark.parametrize("name", ["MILR", "Net"])
def test_robust_scaling_is_scikit_learns_but_clipped_and_is_saved(name, tmp_path):
    bags = spoilt(DATA)
    milgpu.save(make(name, scale="robust").fit(bags, DATA.labels), tmp_path / "model")
    scaled = milgpu.load(tmp_path / "model").scaler_(bags).x
    np.testing.assert_allclose(scaled, RobustScaler().fit_transform(bags.x).clip(-10, 10))


@pytest.mark.parametrize("name", each(name for name in DEEP if name != "TransMIL"))
def test_a_network_learns_from_one_positive_bag_in_a_hundred(name):
    data = needles(500, 5, size=10)
    model = LEARNERS[name](hidden=(32, 32), epochs=15, lr=1e-3, threshold=None).fit(data.bags, data.labels)
    assert auc(model, needles(100, 50, size=10, seed=1)) > 0.9


@pytest.mark.parametrize("members", [1, 2])
def test_conjunctive_networks_keep_their_own_offsets_in_a_stack_and_in_a_file(members, tmp_path):
    data = needles(120, 0, size=3)
    learner = make("Conjunctive", epochs=2, validation=0.0, members=members)
    jobs = [Job(learner, np.arange(120), np.arange(120) < positives) for positives in (2, 10, 60)]
    for job, fit in zip(jobs, fit_jobs(data.bags, jobs), strict=True):
        milgpu.save(fit.model, tmp_path / "model")
        alone = clone(learner).fit(data.bags, job.labels).decision_function(data.bags)
        np.testing.assert_allclose(milgpu.load(tmp_path / "model").decision_function(data.bags), alone, atol=1e-9)


@pytest.mark.parametrize("seed", [0, *each([1, 2])])
def test_the_maximum_finds_one_instance_in_a_thousand(seed):
    data = needles(40, 20, size=1000, features=20, seed=seed)
    model = Net(aggregator="max", hidden=(64,), dropout=0.0, epochs=8, lr=3e-3, random_state=seed, threshold=None)
    assert auc(model.fit(data.bags, data.labels), needles(40, 20, size=1000, features=20, seed=9)) > 0.9


@pytest.mark.parametrize("shares", [(39, 1), (1, 39), (38, 1, 1)])
@pytest.mark.parametrize("name", each(DEEP))
def test_a_network_starts_near_the_share_of_a_rare_class(name, shares):
    data = needles(40, 0, size=3)
    model = make(name, lr=1e-9, epochs=1, validation=0.0).fit(data.bags, np.repeat(range(len(shares)), shares))
    ratios = model.predict_proba(data.bags).mean(0) / np.divide(shares, 40)
    assert ratios.max() < 4  # from even odds it would be 13 or 20


@pytest.mark.parametrize(("positives", "validates"), [(499, False), (500, True)])
def test_validation_bags_are_set_aside_only_if_every_class_has_many(positives, validates):
    data = needles(1100, positives, size=1)
    model = Net(hidden=(2,), epochs=1, batch_size=500, threshold=None).fit(data.bags, data.labels)
    assert np.isfinite(model.history_[0, 1]) == validates


@pytest.mark.parametrize("seed", [0, *each(range(1, 5))])
@pytest.mark.parametrize("name", ["DD", "EMDD"])
def test_diverse_density_finds_one_instance_in_a_hundred(name, seed):
    data = needles(40, 20, size=100, features=30, seed=seed)
    model = LEARNERS[name](random_state=seed, threshold=None).fit(data.bags, data.labels)
    assert auc(model, needles(40, 20, size=100, features=30, seed=seed + 5)) > 0.9


class Tally(monitor.Monitor):
    def __init__(self):
        self.steps = []

    @contextmanager
    def progress(self, name, total):
        yield lambda done: self.steps.append((name, done))


@pytest.mark.parametrize("name", each(NAMES))
def test_a_fit_reports_its_progress(name):
    tally = Tally()
    with monitor.watch(tally):
        make(name).fit(DATA.bags, DATA.labels)
    assert sum(done for work, done in tally.steps if work != "scoring") > 0


def test_a_bar_is_drawn_during_one_long_step(monkeypatch):
    from milgpu.report.terminal import Progress

    drawn = threading.Event()

    class Terminal:
        def isatty(self):
            return True

        def write(self, text):
            if "forest" in text:
                drawn.set()

        def flush(self):
            pass

    monkeypatch.setattr("sys.stderr", Terminal())
    with Progress().progress("forest", 1):
        assert drawn.wait(60)


@pytest.mark.parametrize("name", each(NAMES))
def test_fitting_and_scoring_leave_torchs_random_state_alone(name, tmp_path):
    before = torch.get_rng_state()
    model = make(name, **({"epochs": 1, "dropout": 0.5} if name in DEEP else {})).fit(DATA.bags, DATA.labels)
    model.all_scores(DATA.bags)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "learner",
    [
        ABMIL(hidden=(16,), epochs=3, max_instances=10, precision="float64"),  # the loop
        ABMIL(hidden=(16,), epochs=3, precision="float64"),  # a stack
        make("TransMIL", epochs=2, dropout=0.3),
        make("EMDD"),
        make("SILWrapper"),
    ],
    ids=repr,
)
def test_seeded_fits_in_two_threads_repeat(learner):
    def scores(seed):
        return learner.with_params({"random_state": seed}).fit(DATA.bags, DATA.labels).decision_function(DATA.bags)

    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(scores, range(4)))
    np.testing.assert_allclose(together, list(map(scores, range(4))), atol=1e-9)


@pytest.mark.parametrize(
    ("cv", "stored"),
    [(StratifiedKFold(3), 3), (LeaveOneGroupOut(), 5), (iter(StratifiedKFold(2).split(DATA.labels, DATA.labels)), 5)],
)
@pytest.mark.filterwarnings("ignore:The groups parameter")
def test_a_threshold_from_a_splitter_is_saved(cv, stored, tmp_path):
    model = Thresholded(SIL(), cv=cv).fit(DATA.bags, DATA.labels, groups=np.arange(30) // 10)
    milgpu.save(model, tmp_path / "model")
    loaded = milgpu.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.decision_function(DATA.bags), model.decision_function(DATA.bags))
    assert (model.cv, loaded.cv) == (cv, stored)


@pytest.mark.parametrize(("offset", "unit"), [(1.7e9, 1.0), (0.0, 1e-15)])
def test_numbers_in_any_units_are_not_taken_for_constant(offset, unit):
    data = with_target("regression")
    with without(ConstantScoresWarning):
        make("ABMIL").fit(data.bags, offset + unit * data.labels)
