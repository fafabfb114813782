"""Whatever ties bags together keeps them on one side of every split."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold

import milgpu
from milgpu import Bags, BagSearchCV, Dataset, InputError, cross_validate
from milgpu.core import ties
from milgpu.core.ties import tied_groups
from milgpu.data.slides.streaming import SlideFile
from milgpu.evaluation.validation import apart_from, evaluate, fit_on, given_splits
from milgpu.learners import MILR, SIL, SILLogistic
from milgpu.runtime.errors import DataWarning
from tests.helpers import with_target

pytestmark = pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning")
PAIRS = list(range(60)) * 2


def noise(count=60, size=6, features=8, seed=0):
    return list(np.random.default_rng(seed).normal(size=(count, size, features)))


def groups_of(arrays, groups=None, **options):
    found = tied_groups(Bags.from_list(arrays, **options), groups)
    return None if found is None else found.tolist()


@pytest.fixture
def fits(monkeypatch):
    """The job of every fit."""
    jobs = []
    fit_jobs = SILLogistic._fit_jobs
    spy = classmethod(lambda _, bags, own: fit_jobs(bags, (jobs.append(job) or job for job in own)))
    monkeypatch.setattr(SILLogistic, "_fit_jobs", spy)
    return jobs


def test_noise_and_its_copies_score_at_chance():
    bags = noise(100)
    data = Dataset(bags + [bag[::-1].copy() for bag in bags], np.arange(200) % 2)
    learner = SIL(C=100.0, gamma=1.0, threshold=None)
    result = cross_validate(learner, data, 5)
    assert result.metrics["bag_auc_mean"] == pytest.approx(0.5, abs=0.15)  # 2.5 standard errors
    assert (result.data.groups.tolist(), data.groups) == (list(range(100)) * 2, None)
    assert "group_auc" not in result.metrics
    halves = [(np.arange(100), np.arange(100, 200))]
    assert cross_validate(learner, data, halves, allow_overlap=True).metrics["bag_auc"] > 0.95
    with pytest.raises(InputError, match=r"too few training bags are left.*allow_overlap"):
        cross_validate(learner, data, halves)


def test_inner_folds_and_a_test_sets_intervals_see_the_copies(fits):
    data = Dataset(noise() * 2, np.arange(120) % 2)
    model = fit_on(BagSearchCV(SILLogistic(threshold=None), [{"C": 1.0}, {"C": 2.0}], cv=3).without_cuts(), data)
    assert len(fits) == 7
    assert all(set(np.bincount(job.train % 60)) <= {0, 2} for job in fits)
    assert evaluate(model, data).data.groups.tolist() == PAIRS


@pytest.mark.parametrize(
    "changed",
    [lambda bag: bag, lambda bag: bag[2:], lambda bag: np.vstack([bag[:4], bag[4:] + 1])],
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_copies_and_near_copies(changed, dtype):
    bags = noise()
    assert groups_of([bag.astype(dtype) for bag in bags + list(map(changed, bags))]) == PAIRS


def test_single_copies_and_copies_of_tiny_sparse_or_discrete_bags():
    rng = np.random.default_rng(0)
    bags = noise()
    assert groups_of([*bags, bags[7]]) == [*range(60), 7]
    assert groups_of(noise(size=1) * 2) == PAIRS
    assert groups_of(list(rng.integers(0, 2, (60, 20, 6))) * 2) == PAIRS
    sparse = list(rng.random((60, 5, 300)) * (rng.random((60, 5, 300)) < 0.02))
    assert (groups_of(sparse), groups_of(sparse * 2)) == (None, PAIRS)


@pytest.mark.parametrize("size", [1, 2, 5, 30])
@pytest.mark.parametrize("features", [1, 3, 6])
def test_bags_that_are_equal_by_chance_are_not_tied(size, features):
    assert groups_of(list(np.random.default_rng(0).integers(0, 2, (200, size, features)))) is None


def test_copies_on_a_device(accelerator):
    assert tied_groups(Bags.from_list(noise() * 2).to(accelerator), None).tolist() == PAIRS


def test_a_row_that_all_bags_have_ties_none():
    assert groups_of([np.vstack([bag[:2], np.zeros((9, 8))]) for bag in noise()]) is None


def test_overlapping_windows_form_blocks():
    recording = np.random.default_rng(0).normal(size=(1010, 3))
    groups = groups_of([recording[start : start + 20] for start in range(0, 1000, 10)])
    assert groups == np.repeat(range(0, 100, 10), 10).tolist()


def test_groups_are_joined_by_copies_and_spellings_and_else_stay_as_they_are():
    bags = noise(24)
    groups = np.arange(24) // 2
    assert tied_groups(Bags.from_list(bags), groups) is groups
    assert groups_of([*bags[:-1], bags[0]], groups) == [*groups[:-2], 0, 0]
    assert groups_of(bags[:4], np.array(["D7", "d7", 7, "007"], object)) == ["D7", "D7", 7, 7]
    assert groups_of(bags[:3], ids=["S1", "s2", "s1"]) == ["S1", "s2", "S1"]


def test_a_copy_between_two_of_a_few_hospitals_is_left_out_of_training(fits):
    bags = noise()
    data = Dataset([*bags[:-1], bags[0]], np.arange(60) % 2, groups=np.arange(60) // 20)
    with pytest.warns(DataWarning, match="those training bags are left out"):
        result = cross_validate(SILLogistic(threshold=None), data, 3)
    for job, fold in zip(fits, result.folds, strict=True):
        assert not ({0, 59} & set(job.train) and {0, 59} & set(fold.test))


@pytest.mark.parametrize("name", ["musk1", "hockey", "mutagenesis"])
def test_public_data_keep_their_folds(public, name):
    assert tied_groups(milgpu.fetch(name).bags, None) is None


def test_copies_on_disk_are_found_without_reading_the_other_slides(tmp_path, monkeypatch):
    slides = [noise(1, size, seed=size)[0] for size in range(5, 15)]
    slides += [slides[0], slides[1][::-1], noise(1, 7)[0]]
    for number, slide in enumerate(slides):
        np.save(tmp_path / f"{number:02}.npy", slide)
    read = []
    for kind, method in ((SlideFile, "read"), (SlideFile, "read_into")):
        own = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda self, *a, own=own: read.append(int(self.path.stem)) or own(self, *a))
    bags = milgpu.read(tmp_path).bags
    for _ in range(2):
        assert tied_groups(bags, None).astype(int).tolist() == [*range(10), 0, 1, 12]
    assert sorted(read) == [0, 1, 2, 10, 11, 12]
    monkeypatch.setattr(ties, "FREE_BYTES", -(10**6))  # as for large slides, once the budget is spent
    assert tied_groups(milgpu.read(tmp_path).bags, None).astype(int).tolist() == [*range(10), 0, 11, 12]


def given(**options):
    """Twelve patients with two bags each. Patient 7 is in training and validation, and 9 in validation and test."""
    bag = np.arange(48) // 2
    parts = np.array(["train"] * 15 + ["val"] * 4 + ["test"] * 5)
    frame = pd.DataFrame({"bag": bag, "patient": bag // 2, "label": bag // 2 % 2, "split": parts[bag]})
    return milgpu.read(frame.assign(a=np.sin(np.arange(48))), **options)


def test_a_given_split_loses_the_training_bags_of_its_test_patients(fits):
    with pytest.warns(DataWarning) as caught:
        result = cross_validate(SILLogistic(threshold=None), given(), "given")
    assert ["'9' is in training and in test" in str(caught[0].message), "group '7'" in str(caught[1].message)] == [1, 1]
    assert (fits[0].train.tolist(), result.folds[0].test.tolist()) == (list(range(18)), list(range(19, 24)))
    assert np.flatnonzero(fits[0].validation).tolist() == [14, 15, 16, 17]
    (split,) = given_splits(given(allow_overlap=True))
    assert (split.train.tolist(), np.flatnonzero(split.validation).tolist()) == (list(range(19)), [15, 16, 17, 18])


@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_a_splitter_that_parts_groups_loses_those_training_bags_in_inner_folds_too(fits):
    data = Dataset(noise(), np.arange(60) % 2, groups=np.arange(60) // 8)
    learner = SILLogistic(threshold=None)
    with pytest.warns(DataWarning, match="these folds ignore the groups"):
        cross_validate(learner, data, KFold(3))
    with pytest.warns(DataWarning, match="these folds ignore the groups"):
        fit_on(BagSearchCV(learner, [{"C": 1.0}, {"C": 2.0}], KFold(3)).without_cuts(), data)
    expected = [list(range(24, 60)), [*range(16), *range(40, 60)], list(range(40))]
    assert [job.train.tolist() for job in fits[:6]] == expected * 2


def test_a_separate_test_set_takes_its_patients_and_copies_out_of_training():
    bags = noise(30)
    data = Dataset(bags[:20], np.arange(20) % 2, groups=[f"P{n // 2}" for n in range(20)])
    test = Dataset([*bags[20:], bags[5][::-1].copy()], np.arange(11) % 2, groups=["p0", *"abcdefghij"])
    with pytest.warns(DataWarning, match=r"'P0', '5' is in training and in test.*left out \(3\)"):
        assert apart_from(data, test).bag_ids.tolist() == [2, 3, 4, *range(6, 20)]
    assert apart_from(data, test[1:10]) is data


@pytest.mark.parametrize("labels", [np.arange(60) % 3, np.array(list("abc") * 20), np.linspace(5, 9, 60)])
def test_a_mask_of_instances_gives_no_figure(labels):
    data = with_target("classes")
    target = "regression" if labels.dtype.kind == "f" else None
    masked = Dataset(data.bags, labels, instance_labels=data.instance_ids, target=target)
    with pytest.warns(DataWarning, match="only 0 and 1.*instances are not measured"):
        result = cross_validate(MILR(threshold=None), masked, 2)
    assert not [name for name in result.metrics if name.startswith("instance")]
