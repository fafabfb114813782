"""The option `landmarks` of the kernel learners."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from sklearn.kernel_approximation import Nystroem
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

import milgpu
from milgpu import InputError
from milgpu.learners import KISVM, MISMO, SIL, Thresholded
from milgpu.learners.base import Job, fit_jobs
from milgpu.learners.svm.alternation import Run
from milgpu.runtime.errors import ConstantScoresWarning
from milgpu.solvers.landmarks import LandmarkGram
from milgpu.storage.fingerprint import fingerprint
from tests.helpers import arrays, make, planted
from tests.solvers.problems import KERNELS, settings

DATA = planted(40, features=8, shift=2)
NEW = planted(features=8, shift=2, seed=1)
EVERY_BAG = np.arange(40)
learners = pytest.mark.parametrize("name", ["SIL", "MISVMInstance", "MISVMBag", "MICA", "MISMO"])


def scores(learner, data=DATA, **options):
    return np.concatenate(learner.fit(data.bags, data.labels, **options).bag_and_instance_scores(NEW.bags))


@learners
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_with_every_instance_a_landmark_it_is_the_exact_model(name, kernel):
    parameters = settings(kernel) | {"C": 3.0, "tol": 1e-6, "class_weight": "balanced"}
    weights = np.random.default_rng(0).uniform(0.5, 2, 40)
    exact = make(name, **parameters)
    approximate = make(name, landmarks=1000, **parameters)
    np.testing.assert_allclose(
        scores(approximate, sample_weight=weights), scores(exact, sample_weight=weights), atol=1e-3
    )
    np.testing.assert_allclose(getattr(approximate, "objectives_", 0), getattr(exact, "objectives_", 0), rtol=1e-4)


def test_so_it_is_at_the_default_tol():
    np.testing.assert_allclose(scores(SIL(landmarks=1000)), scores(SIL()), atol=5e-3)


@pytest.mark.parametrize("normalize", [True, False])
def test_mi_smo_is_svc_on_the_sums_of_nystroem_features(normalize, monkeypatch):
    monkeypatch.setattr("milgpu.solvers.landmarks.nystroem.tile_side", lambda device: 7)  # bags straddle blocks
    model = MISMO(gamma=0.1, scale=None, normalize=normalize, landmarks=15, tol=1e-10, threshold=None)
    model.fit(DATA.bags, DATA.labels)
    features = Nystroem(gamma=0.1, n_components=15).fit(model.expansion_.support + model.expansion_.origin)

    def embedded(data):
        norms = [np.sqrt(rbf_kernel(bag, gamma=0.1).sum()) if normalize else 1 for bag in arrays(data)]
        return np.array([features.transform(bag).sum(0) for bag in arrays(data)]) / np.array(norms)[:, None]

    peer = SVC(kernel="linear", tol=1e-8).fit(embedded(DATA), DATA.labels)
    np.testing.assert_allclose(model.decision_function(NEW.bags), peer.decision_function(embedded(NEW)), atol=1e-3)


@learners
def test_a_few_landmarks_find_the_concept_whatever_the_order_of_the_bags(name):
    model = make(name, landmarks=30, gamma=0.05)
    found = scores(model)
    assert len(model.expansion_.support) == 30
    assert roc_auc_score(NEW.instance_labels, found[len(NEW) :]) > 0.9
    np.testing.assert_allclose(scores(model, DATA[EVERY_BAG[::-1]]), found, atol=1e-3)
    assert np.abs(scores(model.set_params(random_state=1)) - found).max() > 0.01


@learners
def test_a_job_in_a_batch_is_a_fit_to_its_training_bags_alone(name):
    jobs = []
    for candidate in ({"C": 0.3}, {"C": 30.0}, {"kernel": "poly"}, {"random_state": 5}, {"landmarks": None}):
        learner = make(name, landmarks=20, scale=None, gamma=0.1, tol=1e-5).set_params(**candidate)
        whole = Job(learner, EVERY_BAG, DATA.labels, pool=EVERY_BAG)
        jobs += [whole.subset(EVERY_BAG[:28]), replace(whole, seed=2).subset(EVERY_BAG[12:])]
    for job, fit in zip(jobs, list(fit_jobs(DATA.bags, jobs)), strict=True):
        alone = job.learner.with_params({} if job.seed is None else {"random_state": job.seed})
        expected = alone.fit(DATA.bags[job.train], job.labels).decision_function(DATA.bags)
        np.testing.assert_allclose(fit.bag_scores(EVERY_BAG), expected, atol=2e-3)
        np.testing.assert_allclose(fit.model.decision_function(DATA.bags), expected, atol=2e-3)


@learners
def test_the_values_of_c_share_their_features(name, monkeypatch):
    made = []
    feature_map = LandmarkGram.feature_map
    monkeypatch.setattr(LandmarkGram, "feature_map", lambda gram: made.append(gram) or feature_map(gram))
    splits = [(EVERY_BAG[:20], EVERY_BAG[20:]), (EVERY_BAG[20:], EVERY_BAG[:20])]
    make(name, landmarks=10).held_out_scores(DATA.bags, DATA.labels, [{"C": C} for C in (0.1, 1.0, 10.0)], splits)
    assert len(made) == len(splits)


@learners
def test_a_weight_is_a_number_of_copies(name):
    copies = np.random.default_rng(0).integers(0, 3, 40)
    learner = make(name, landmarks=20, scale=None, gamma=0.1)
    copied = scores(learner, DATA[np.repeat(EVERY_BAG, copies)])
    np.testing.assert_allclose(scores(learner, sample_weight=copies), copied, atol=1e-3)


@learners
def test_neither_the_memory_budget_nor_the_device_changes_the_model(name, accelerator, monkeypatch):
    expected = scores(make(name, landmarks=20, device="cpu"))
    np.testing.assert_allclose(scores(make(name, landmarks=20, device=accelerator)), expected, atol=1e-3)
    monkeypatch.setenv("MILGPU_MEMORY_MB", "0")
    np.testing.assert_allclose(scores(make(name, landmarks=20, device=accelerator)), expected, atol=1e-3)


@pytest.mark.parametrize(("threshold", "n_fits"), [(None, 1), ("auto", 2)])
@pytest.mark.parametrize("n_bags", [200, 2000])
def test_a_fit_on_a_device_keeps_its_budget_at_any_size(n_bags, threshold, n_fits, pretend_device, counting):
    data = planted(n_bags, features=8, shift=2)
    with counting() as tally:
        SIL(landmarks=100, threshold=threshold, device=pretend_device).fit(data.bags, data.labels)
    assert tally.launches.total() <= 2000 * n_fits
    assert tally.waits <= 100 * n_fits


def test_of_two_starts_that_end_in_one_optimum_the_first_wins_whatever_the_rounding():
    learner = make("MISVMBag", landmarks=1000, C=3.0, tol=1e-6, class_weight="balanced", **settings(KERNELS[1]))
    weights = np.random.default_rng(0).uniform(0.5, 2, 40)
    expected = learner.with_params({"init": "centroid"}).fit(DATA.bags, DATA.labels, sample_weight=weights).objectives_
    for noise in np.random.default_rng(1).normal(0, 1e-13, (6, 40)):
        learner.fit(DATA.bags, DATA.labels, sample_weight=weights + noise)
        np.testing.assert_allclose(learner.objectives_, expected, rtol=1e-4)


@learners
@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
def test_one_landmark_and_constant_features(name, kernel):
    with pytest.warns(ConstantScoresWarning):
        model = make(name, landmarks=5, kernel=kernel).fit([np.ones((2, 2))] * 8, [0, 1] * 4)
    assert np.isfinite(model.decision_function([np.ones((1, 2))])).all()
    if kernel == "rbf":
        assert np.isfinite(scores(make(name, landmarks=1))).all()


def test_a_run_with_leeway_ends_when_few_of_its_choices_change():
    run = Run(None, np.ones(1), np.ones(1))
    run.leeway = 0.1
    assert [run.is_new(np.arange(100) < n) for n in (60, 50, 48)] == [True, True, False]


def test_bad_values_are_named_and_ki_svm_has_no_landmarks():
    for value in (0, 2.5, "many"):
        with pytest.raises(InputError, match="landmarks must be a whole number from 1, or None"):
            scores(SIL(landmarks=value))
    with pytest.raises(InputError, match="max_iter must be"):
        scores(make("MICA", landmarks=5, max_iter=0))
    assert "landmarks" not in KISVM().get_params()


@learners
def test_a_large_exact_fit_names_the_option(name, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    for threshold, landmarks, n_lines in ((DATA.bags.n_instances, None, 0), (100, 20, 0), (100, None, 1)):
        monkeypatch.setattr("milgpu.learners.svm.kernel.MANY_INSTANCES", threshold)
        scores(make(name, landmarks=landmarks))
        assert caplog.text.count("learner.landmarks=") == n_lines


def test_a_file_keeps_the_option_and_the_seed_of_an_exact_model_names_no_work(tmp_path):
    model = Thresholded(SIL(landmarks=20, random_state=3), cv=2)
    expected = scores(model)
    milgpu.save(model, tmp_path / "model")
    loaded = milgpu.load(tmp_path / "model")
    assert repr(loaded) == repr(model)
    np.testing.assert_array_equal(np.concatenate(loaded.bag_and_instance_scores(NEW.bags)), expected)

    milgpu.save(SIL(random_state=3).fit(DATA.bags, DATA.labels), tmp_path / "exact")
    assert milgpu.load(tmp_path / "exact").random_state == 3
    assert fingerprint(SIL(random_state=3, scale="standard", threshold=None)) == fingerprint(["SIL", {}])
    assert fingerprint(SIL(landmarks=20, random_state=3)) != fingerprint(SIL(landmarks=20))


def test_the_command_line_takes_the_option_and_its_seed(command):
    folder = command("train", "learner=mi_svm_bag", "learner.landmarks=20", "dataset=gaussian", "cv.folds=2", "seed=4")
    model = milgpu.load(folder / "model.safetensors")
    assert model.get_params().items() >= {"landmarks": 20, "random_state": 4}.items()
