"""How often the host reads the features, how much comes back from the device, and what happens when that is full."""

import numpy as np
import pytest
import torch

import milgpu
from milgpu import Bags, BagSearchCV, Dataset
from milgpu.core import blocks, ties
from milgpu.learners import MILR, Auto, Calibrated, MIEnsemble
from milgpu.learners.base import Job, fit_jobs
from milgpu.preprocessing import drift, outliers
from milgpu.preprocessing.scaling import Scaler
from milgpu.runtime.errors import DataWarning
from tests.helpers import each, make, planted

N_BAGS = 30
FEATURES = 100


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """Small data take the way of large data: samples are a small part of them, and passes have several blocks."""
    monkeypatch.setattr(outliers, "SAMPLE_VALUES", 0)
    monkeypatch.setattr(outliers, "FEWEST_ROWS", 50)
    monkeypatch.setattr(drift, "JUDGED_BAGS", 10)
    monkeypatch.setattr(ties, "FEW_ROWS", 0)
    monkeypatch.setattr("milgpu.core.bags.FEW_ROWS", 0)
    for name in ("HOST_BLOCK", "DEVICE_BLOCK"):
        monkeypatch.setattr(blocks, name, 2**14)


def sample(size=20, messy=False):
    """Bags and their labels. Messy ones have heavy tails, a sentinel, a stray, gaps and a copied bag."""
    x = np.random.default_rng(0).standard_normal((N_BAGS * size, FEATURES), dtype=np.float32)
    y = np.arange(N_BAGS) % 2
    x[::size][y == 1, :20] += 3
    if messy:
        x[:, 50:] = np.exp(x[:, 50:])
        x[2 * size, 30] = -9999
        x[7 * size - 1, 31] = 1e6
        x[::7, 32] = np.nan
        x[-size:] = x[size : 2 * size]
    return Bags(x, [size] * N_BAGS, schema=milgpu.core.schema.Schema(impute="median" if messy else None)), y


@pytest.fixture
def passes(counting):
    """Calls a function of bags. It gives the host's readings of the features, and the share of them that came back."""
    from tests.pretend import Watched

    def of(function, bags):
        with counting() as tally:
            function(bags.with_features(bags.x.as_subclass(Watched), bags.schema))
        return tally.host_reads / bags.x.numel(), tally.bytes_back / bags.x.nbytes

    return of


def test_the_count_sees_torch_numpy_and_downloads(passes, pretend_device):
    bags, _ = sample()
    assert passes(lambda bags: (bags.x.shape, bags.x[:, ::2].T.detach()), bags) == (0, 0)
    assert passes(lambda bags: (bags.x.double().amax(0), bags.x.numpy()), bags) == (3, 0)
    assert passes(lambda bags: bags[:15].x.to(pretend_device).double().cpu(), bags) == (1, 1)


@pytest.mark.parametrize("threshold", ["auto", None])
@pytest.mark.parametrize("scale", ["auto", "standard", "robust", None])
def test_a_fit_of_milr_reads_the_features_on_the_host_once(threshold, scale, passes, pretend_device):
    bags, y = sample(50)
    learner = MILR(threshold=threshold, scale=scale, device=pretend_device)
    readings, back = passes(lambda bags: learner.fit(bags, y), bags)
    assert readings == 1
    assert back < 0.15  # the sample of rows, and the scores for the cuts


@pytest.mark.parametrize("scale", ["auto", "standard"])
def test_so_it_does_on_messy_data_and_finds_what_the_host_finds(scale, passes, pretend_device):
    bags, y = sample(100, messy=True)
    ours, on_host = (MILR(scale=scale, device=device) for device in (pretend_device, "cpu"))
    message = "bag '2', '6' has values far from all the others in feature '30', '31'"
    with pytest.warns(DataWarning, match=message):
        readings, back = passes(lambda bags: ours.fit(bags, y), bags)
    with pytest.warns(DataWarning, match=message):
        on_host.fit(bags, y)
    assert readings == 1
    assert back < 0.3
    np.testing.assert_allclose(ours.instance_scores(bags), on_host.instance_scores(bags), atol=1e-6)
    assert ours.training_bags_.digests.tolist() == on_host.training_bags_.digests.tolist()
    assert ties.copies([bags.to(pretend_device)]).tolist() == [*range(N_BAGS - 1), 1]


def test_a_list_of_bags_is_only_joined_before_its_upload(passes, pretend_device):
    bags, y = sample()
    assert passes(lambda bags: MILR(device=pretend_device).fit(list(bags), y), bags)[0] == 2


# The most that may come back in a fit, in sizes of the float32 features. A model that keeps rows has them in float64.
FAMILIES = {"MILR": 0.2, "SIL": 2.6, "CitationKNN": 2.2, "TLDSimple": 0.3, "SummaryForest": 0.7, "ABMIL": 0.5}


@pytest.mark.parametrize("name", each(FAMILIES, quick=("MILR", "CitationKNN", "SummaryForest")))
def test_fitting_and_scoring_upload_once_in_every_family(name, passes, pretend_device):
    bags, y = sample()
    learner = make(name, device=pretend_device)
    readings, back = passes(lambda bags: learner.fit(bags, y), bags)
    assert readings == 1
    assert back < FAMILIES[name]
    readings, back = passes(learner.all_scores, bags)
    assert readings == 1
    assert back < (1.5 if name == "SummaryForest" else 0.1)  # whose trees judge each instance on the host


@pytest.mark.parametrize("name", ["MITI", "SILWrapper", "SILForest", "OneSided"])
def test_a_method_that_works_on_the_host_leaves_the_device_alone(name, counting, pretend_device):
    data = planted(12)
    with counting() as tally:
        make(name, device=pretend_device).fit(data.bags, data.labels).all_scores(data.bags)
    assert tally.operations == 0


@pytest.mark.parametrize(
    "wrap",
    [lambda learner: learner, lambda learner: BagSearchCV(learner, 2, cv=2), lambda learner: MIEnsemble(learner, 2)],
    ids=["plain", "search", "ensemble"],
)
def test_all_folds_and_candidates_share_one_upload(wrap, passes, pretend_device):
    bags, y = sample()
    learner = wrap(MILR(0.01, threshold=None, device=pretend_device)).without_cuts()
    results = []
    assert passes(lambda bags: results.append(milgpu.cross_validate(learner, Dataset(bags, y), 2)), bags)[0] == 1
    assert results[0].data.bags.device.type == "cpu"
    assert passes(lambda bags: learner.fit(bags, y), bags)[0] == 1
    with pytest.warns(DataWarning, match="has seen"):
        assert passes(lambda bags: milgpu.evaluate(learner, Dataset(bags, y)), bags)[0] == 1


def test_averaged_models_share_one_upload(passes, pretend_device):
    bags, y = sample()
    model = MILR(threshold=None, device=pretend_device).fit(bags, y)
    assert passes(milgpu.Averaged([model, model]).decision_function, bags)[0] == 1


def test_staged_bags_can_be_trained_on_in_inference_mode(accelerator):
    bags = planted(12).bags
    with torch.inference_mode():
        staged = bags.staged(accelerator)
    assert staged.device == accelerator
    assert not staged.x.is_inference()


def test_bags_that_would_crowd_the_device_stay_on_the_host(accelerator, monkeypatch):
    monkeypatch.setenv("MILGPU_MEMORY_MB", "2")
    assert [sample(size)[0].staged(accelerator).device.type for size in (20, 25)] == [accelerator.type, "cpu"]


def test_a_subclass_with_its_own_fit_gets_the_bags_where_the_user_has_them(accelerator):
    seen = []

    class Own(MILR):
        def fit(self, bags, y):
            seen.append(bags.device.type)
            return super().fit(bags, y)

    milgpu.cross_validate(BagSearchCV(Own(threshold=None, device=accelerator), 1, cv=2), planted(12), 2)
    assert set(seen) == {"cpu"}


@pytest.mark.parametrize("way", ["candidate", "portfolio", "later job"])
def test_so_does_one_that_comes_among_our_own(way, accelerator):
    seen = set()

    class Own(MILR):
        def fit(self, bags, y):
            seen.add(bags.device.type)
            return super().fit(bags, y)

        def decision_function(self, bags):
            seen.add(bags.device.type)
            return super().decision_function(bags)

    data = planted(20)
    ours, own = (kind(threshold=None, device=accelerator) for kind in (MILR, Own))
    if way == "later job":
        list(fit_jobs(data.bags, [Job(Calibrated(inner, cv=2), np.arange(20), data.labels) for inner in (ours, own)]))
    else:
        outer = Calibrated(ours, cv=2) if way == "candidate" else Auto(device=accelerator, cv=2)
        candidate = {"estimator": own} if way == "candidate" else {"portfolio": [own]}
        BagSearchCV(outer, [candidate], cv=2).fit(data.bags, data.labels).predict(data.bags)
    assert seen == {"cpu"}


def test_an_ensemble_warns_once_of_strange_bags_that_its_members_move(accelerator):
    data = planted(40)
    learners = [MILR(threshold=None, device=device) for device in (accelerator, "cpu", accelerator)]
    model = milgpu.Averaged([learner.fit(data.bags, data.labels) for learner in learners])
    with pytest.warns(DataWarning, match="unlike") as caught:
        model.decision_function(data.bags.with_features(1000 * data.bags.x))
    assert len(caught) == 1


def test_bags_that_exceed_the_budget_are_scored_in_parts(counting, pretend_device, monkeypatch):
    bags, y = sample()
    model = MILR(threshold=None, device=pretend_device).fit(bags, y)
    expected = model.all_scores(bags)
    many = bags[np.tile(np.arange(N_BAGS), 4)]
    monkeypatch.setenv("MILGPU_MEMORY_MB", "1")
    with counting() as tally:
        scores = model.all_scores(many)
    assert 8 * tally.largest_float64 <= 2**20 / 4
    for level, own in expected.items():
        np.testing.assert_allclose(scores[level], np.tile(own, 4), atol=1e-12)


@pytest.mark.parametrize("name", ["MILR", "CitationKNN"])
@pytest.mark.parametrize("step", ["upload", "scaling", "distances"])
def test_every_step_is_tried_again_when_memory_runs_out(name, step, accelerator, monkeypatch):
    from milgpu.learners.neighbours import citation_knn

    data = planted(12)
    expected = make(name, device="cpu").fit(data.bags, data.labels).decision_function(data.bags)
    owner, method = {
        "upload": (torch.Tensor, "to"),
        "scaling": (Scaler, "in_float64"),
        "distances": (citation_knn, "row_blocks") if name == "CitationKNN" else (MILR, "_bag_logits"),
    }[step]
    real = getattr(owner, method)
    failures = []

    def failing(*arguments, **options):
        if failures:
            raise failures.pop()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, method, failing)
    learner = make(name, device=accelerator)
    for work in (lambda: learner.fit(data.bags, data.labels), lambda: learner.decision_function(data.bags)):
        failures.append(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"))
        result = work()
        assert not failures
    np.testing.assert_allclose(result, expected, atol=1e-7)
