"""What belongs to an instance stays with it. In these bags, an instance's position is a copy of its two features."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import cross_val_score

import milgpu
from milgpu import Bags, Dataset, InputError
from milgpu.data.cohorts.group_bags import merge_groups
from milgpu.learners.base import Learner, with_parameters
from milgpu.storage.fingerprint import fingerprint

SIZES = [3, 1, 4, 2] * 6
X = np.random.default_rng(0).permutation(2 * sum(SIZES)).reshape(-1, 2).astype(np.float64)
PARTS = np.split(X, np.cumsum(SIZES)[:-1])
LABELS = np.arange(len(SIZES)) // 2 % 2


@pytest.fixture(params=["memory", "disk"])
def bags(request, tmp_path):
    if request.param == "memory":
        return Bags(X, SIZES).with_coords(X)
    for number, x in enumerate(PARTS):
        np.savez(tmp_path / f"{number:02}.npz", features=x, coords=x)
    return milgpu.read(tmp_path).bags


OPERATIONS = {
    "slice": lambda bags: bags[::-3],
    "mask": lambda bags: bags[LABELS == 1],
    "repeats of a slice": lambda bags: bags[2:][[3, 0, 0]],
    "take": lambda bags: bags.take(np.array([5, 2])),
    "singletons": lambda bags: bags[[2, 0]].singletons()[[6, 1]],
    "with_features": lambda bags: bags[1:].with_features(bags[1:].x.clone())[[2]],
    "with_covariates": lambda bags: bags[:2].with_covariates([1.0, 2.0]),
    "loaded": lambda bags: bags[[3, 1]].loaded(),
    "half precision": lambda bags: bags[4:].to(dtype=torch.float16),
    "renamed": lambda bags: Dataset(bags[:2], bag_ids=["a", "b"], feature_names=["u", "v"]).bags,
    "part of a data set": lambda bags: Dataset(bags, LABELS)[[7, 2]].bags,
    "merged": lambda bags: merge_groups(Dataset(bags, groups=np.arange(len(bags)) % 5)).bags[[3, 0]],
    "pickled": lambda bags: pickle.loads(pickle.dumps(bags[[6, 2]]))[[1]],
    "copied": lambda bags: copy.deepcopy(copy.copy(bags[[6, 2]])),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_attributes_stay_with_their_instances(bags, operation):
    result = OPERATIONS[operation](bags.with_instance_attrs(first=X[:, 0]))
    np.testing.assert_array_equal(result.coords, result.x)
    np.testing.assert_array_equal(result.instance_attrs["first"], result.x[:, 0])


def test_attributes_follow_the_features_to_a_device(bags, accelerator):
    device = torch.device(accelerator)
    assert bags.coords.device.type == "cpu"
    for moved in (bags.to(device), bags.loaded().staged(device), bags.to(device)[[2, 0]]):
        assert moved.coords.device == moved.x.device != torch.device("cpu")
        np.testing.assert_array_equal(moved.coords.cpu(), moved.x.cpu())
        np.testing.assert_array_equal(Dataset(moved).coords, moved.x.cpu())


def test_a_data_set_shows_the_coordinates_of_its_bags():
    whole = X.astype(np.int32)
    data = Dataset(PARTS, LABELS, coords=whole)
    assert (type(data.coords), data.coords.dtype) == (np.ndarray, np.int32)
    np.testing.assert_array_equal(data[[2]].coords, PARTS[2])
    np.testing.assert_array_equal(data.bags.coords, X)
    before = data.bags
    data.coords = X[:, 0]
    np.testing.assert_array_equal(data.bags.coords, X[:, :1])
    np.testing.assert_array_equal(before.coords, X)
    data.coords = None
    assert data.coords is data.bags.coords is None


def test_coordinates_follow_rows_that_were_gathered_by_bag():
    frame = pd.DataFrame({"bag": list("babcab"), "f": range(6), "u": range(6), "v": range(10, 16)})
    gathered = Bags.from_rows(frame[["f"]], frame["bag"]).with_coords(frame[["u", "v"]])
    for bags in (gathered, milgpu.read(frame, bag="bag", coords=["u", "v"]).bags):
        assert bags.coords.tolist() == [[row, 10 + row] for row in (0, 2, 5, 1, 4, 3)]


@pytest.mark.parametrize("given", [PARTS, X.tolist(), X.astype(np.uint16), X.astype(">f8"), X.astype(object)])
def test_forms_of_coordinates(given):
    np.testing.assert_array_equal(Bags(X, SIZES).with_coords(given)[[2]].coords, PARTS[2])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (X[1:], "59 entries, but there are 60 instances"),
        (np.hstack([X, X]), r"shape \(60, 4\)"),
        (X[:, :, None], "1 to 3"),
        (PARTS[::-1], "one matrix for each bag"),
        (np.full(60, "north"), "real numbers"),
        (X + 1j, "real numbers"),
    ],
)
def test_bad_coordinates_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        Bags(X, SIZES).with_coords(given)


def test_coordinates_leave_the_names_of_stored_work_alone():
    assert fingerprint(Dataset(PARTS, LABELS, coords=X)) == fingerprint(Dataset(PARTS, LABELS))


def test_bags_from_offsets_use_the_tensors_that_they_are_given():
    offsets, index = torch.tensor([0, 2, 3]), torch.tensor([0, 0, 1])
    x = torch.tensor(X[:3])
    bags = Bags.from_offsets(x, np.array([2, 1]), offsets, index, instance_attrs={"coords": x})
    assert bags.with_features(x + 1).offsets is offsets
    assert bags.index is index
    np.testing.assert_array_equal(bags[[1]].coords, X[2:3])


@with_parameters
class ByPosition(Learner):
    """Scores an instance by its position alone."""

    def _fit(self, bags, y):
        self.positions_ = bags.coords.cpu().numpy()

    def _score_instances(self, bags):
        return bags.coords[:, 0].double()


def test_coordinates_reach_a_learner_unscaled(bags):
    model = ByPosition(device="cpu").fit(bags[::-1], LABELS[::-1])
    np.testing.assert_array_equal(model.positions_, np.concatenate(PARTS[::-1]))
    highest = [part[:, 0].max() for part in PARTS]
    labels = highest > np.median(highest)
    assert cross_val_score(model, bags, labels, cv=2, scoring="roc_auc").tolist() == [1, 1]
    assert milgpu.cross_validate(model, Dataset(bags, labels), cv=2).fold_metrics[0]["bag_auc"] == 1


@pytest.mark.parametrize("axes", ["u", "uv", "uvw"])
def test_a_table_or_a_file_of_arrays_gives_up_to_three_coordinates(axes, tmp_path):
    values = np.random.default_rng(0).normal(size=(6, 4)).round(3)
    frame = pd.DataFrame(values, columns=list("uvwf")).assign(bag=[0, 0, 1, 1, 2, 2])
    np.savez(tmp_path / "a.npz", x=values, bag_ids=frame.bag, coords=values[:, : len(axes)])
    from_table = milgpu.read(frame, bag="bag", coords=list(axes))
    assert from_table.bags.n_features == 4 - len(axes)
    for data in (from_table, milgpu.read(tmp_path / "a.npz")):
        np.testing.assert_allclose(data.bags.coords, values[:, : len(axes)], rtol=1e-6)
    with pytest.raises(InputError, match="up to three columns"):
        milgpu.read(frame, bag="bag", coords=list("uvwf"))


def test_an_infinite_position_stops_no_reading_and_new_features_keep_the_positions():
    coords = np.where(np.arange(60) == 7, np.inf, 1.0)[:, None]
    data = Dataset(PARTS, LABELS, coords=coords.astype(np.longdouble))
    data.bags = Bags(np.zeros((60, 4)), data.bags.sizes)
    np.testing.assert_array_equal(data.coords, coords)
    data.coords = None
    assert data.bags.coords is None


def test_positions_name_the_work_of_a_users_learner_only():
    class Mine(milgpu.learners.ABMIL):
        pass

    here, there = (Dataset(PARTS, LABELS, coords=X + shift).bags for shift in (0, 1))
    for learner in (Mine(), milgpu.BagSearchCV(Mine()), milgpu.learners.Auto(portfolio=[Mine()])):
        assert fingerprint(learner, here) != fingerprint(learner, there)
    assert fingerprint(milgpu.learners.ABMIL(), here) == fingerprint(milgpu.learners.ABMIL(), there)
