import numpy as np
import pandas as pd
import pytest
import torch

from milgpu import Bags, Dataset, InputError
from milgpu.core.bags import as_bags
from milgpu.core.labels import binary_classes, encode


def test_rows_are_grouped_in_order_of_first_appearance():
    bags = Bags.from_rows(np.arange(5.0)[:, None], ["z", "a", "z", "001", "a"])
    assert bags.ids.tolist() == ["z", "a", "001"]
    assert [bag[:, 0].tolist() for bag in bags] == [[0, 2], [1, 4], [3]]
    assert bags.source_rows.tolist() == [0, 2, 1, 4, 3]
    assert bags.offsets.tolist() == [0, 2, 4, 5]
    assert bags.index.tolist() == [0, 0, 1, 1, 2]


@pytest.mark.parametrize(
    "key", [slice(1, None), slice(None, None, -2), [3, 0, 0], np.array([True, False, True, False])]
)
def test_indexing_agrees_with_a_list(key):
    rng = np.random.default_rng(0)
    items = [rng.normal(size=(size, 2)) for size in (3, 1, 4, 2)]
    data = Dataset(items, [0, 1, 0, 1], instance_labels=np.arange(10), groups=list("abcd"))
    places, part = np.arange(4)[key], data[key]
    assert [bag.tolist() for bag in part.bags] == [items[place].tolist() for place in places]
    assert part.instance_labels.tolist() == [n for p in places for n in np.split(np.arange(10), [3, 4, 8])[p]]
    assert part.groups.tolist() == ["abcd"[place] for place in places]
    assert data.bags[-1].tolist() == items[-1].tolist()


def test_bags_come_from_tensors_frames_lists_and_views():
    items = [torch.ones(1, 2), pd.DataFrame([[1, 1]]), [[1, 1]], np.ones((2, 4))[::-1, ::2], np.ones((1, 2), bool)]
    assert Bags.from_list(items).x.tolist() == [[1, 1]] * 6


def test_moving_takes_the_offsets_along(accelerator):
    bags = Bags.from_list([np.ones((2, 1)), np.zeros((1, 1))])
    assert bags.offsets.device.type == "cpu"
    moved = bags.to(accelerator)
    assert moved.x.device == moved.offsets.device == moved[[1]].index.device == accelerator


@pytest.mark.parametrize(
    ("bags", "message"),
    [
        ([[[1.0]], [[0.0], [np.nan]]], "bag 1 has NaN in instance 1, feature 0"),
        ([[[1.0, -np.inf]]], "bag 0 has an infinite value in instance 0, feature 1"),
        ([[[1.0]], np.empty((0, 1))], "bag 1 is empty"),
        ([[[1.0]], []], "bag 1 is empty"),
        ([[[1.0]], [[1.0, 2.0]]], "bag 1 has 2 features, but bag 0 has 1"),
        ([[1.0, 2.0]], r"bag 0 has shape \(2,\)"),
        ([[["a"]]], "bag 0 is not a matrix of numbers"),
        ([], "no bags"),
        (np.ones((3, 2)), "from_rows"),
    ],
)
def test_bad_bags_are_named(bags, message):
    with pytest.raises(InputError, match=message):
        as_bags(bags)


def test_large_finite_values_pass():
    assert len(Bags.from_list([np.full((2, 2), 3e38, np.float32)])) == 1


def test_instance_labels_may_come_bag_by_bag():
    assert Dataset([[[1], [2]], [[3]]], [1, 0], instance_labels=[[0, 1], [0]]).instance_labels.tolist() == [0, 1, 0]


def test_lengths_must_match():
    with pytest.raises(InputError, match="2 bags need one label each, got 3"):
        Dataset([[[1]], [[2]]], [0, 1, 0])
    with pytest.raises(InputError, match="instance_labels has 1 entries, but there are 2 instances"):
        Dataset([[[1]], [[2]]], [0, 1], instance_labels=[1])
    with pytest.raises(InputError, match="bag b has no label"):
        Dataset([[[1]], [[2]]], [0, None], ["a", "b"])
    with pytest.raises(InputError, match="one id for each row"):
        Bags.from_rows(np.ones((3, 1)), [1, 2])


@pytest.mark.parametrize("pair", [("inactive", "active"), ("No", "Yes"), ("non-musk", "musk"), ("2", "10"), (-1, 1)])
def test_labels_that_say_which_is_positive(pair):
    assert tuple(binary_classes(np.array(pair[::-1]))) == pair


def test_instance_labels_may_be_unknown_or_zero_and_one():
    classes = np.array(["no", "yes"])
    assert encode(np.array(["Yes", None, "no"], object), classes).tolist() == [1, -1, 0]
    assert encode(np.array([1, np.nan, 0]), classes).tolist() == [1, -1, 0]
    with pytest.raises(InputError, match="'-1' is not one of the classes"):
        encode(np.array([1, -1, 0]), np.array([0, 1]))


def test_a_reversed_array_of_one_row_or_one_column_is_a_bag():
    assert Bags.from_list([np.array([[1.0, 2.0]])[::-1]]).x.tolist() == [[1, 2]]
    assert Bags.from_list([np.array([[1.0], [2.0]])[:, ::-1]]).x.tolist() == [[1], [2]]
