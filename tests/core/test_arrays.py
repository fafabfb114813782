"""Arrays of other libraries, which come by DLPack, and tensors on a device."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import milgpu
from milgpu import Bags, Dataset, InputError
from milgpu.core.arrays import as_array
from milgpu.core.targets import METRICS
from milgpu.evaluation.agreement import spearman
from milgpu.learners import MILR
from tests.helpers import arrays, planted


class Foreign:
    """An array of which nothing is known but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OnGpu(Foreign):
    """As CuPy's arrays do, it refuses to become NumPy."""

    def __dlpack_device__(self):
        return 2, 0

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")


@pytest.fixture(params=["foreign on the host", "foreign on a device", "tensor on a device"])
def given(request, accelerator, monkeypatch):
    """Turns a NumPy array into one kind of input."""
    if request.param == "foreign on the host":
        return lambda array: Foreign(np.array(array))
    if request.param == "tensor on a device":
        return lambda array: torch.tensor(np.array(array)).to(accelerator)
    if accelerator.type != "cuda":
        monkeypatch.setattr(torch, "from_dlpack", lambda foreign: foreign.array)
    return lambda array: OnGpu(torch.tensor(np.array(array)).to(accelerator))


def test_every_argument_of_a_fit_and_of_scoring(given):
    data = planted(12)
    weights = np.linspace(1, 2, 12)
    groups = np.arange(12) // 2
    expected = MILR(device="cpu").fit(arrays(data), data.labels, weights, groups=groups)
    bags = [given(bag) for bag in arrays(data)]
    model = MILR(device="cpu").fit(bags, given(data.labels), given(weights), groups=given(groups))
    np.testing.assert_allclose(model.decision_function(bags), expected.decision_function(data.bags), atol=1e-9)
    assert model.score(bags, given(data.labels), given(weights)) == expected.score(data.bags, data.labels, weights)
    assert milgpu.scorer()(model, bags, given(data.labels)) == milgpu.scorer()(expected, data.bags, data.labels)


def test_every_way_to_make_bags(given):
    x = np.arange(12.0).reshape(6, 2)
    by_rows = Bags.from_rows(given(x), given([7, 5, 7, 5, 7, 5]))
    assert by_rows.ids.tolist() == [7, 5]
    assert by_rows.x[:, 0].tolist() == [0, 4, 8, 2, 6, 10]
    flat = Bags(given(x), given([4, 2]), ids=given([1, 9]))
    assert flat[given([1])].x.tolist() == x[4:].tolist()
    assert flat[given([False, True])].ids.tolist() == [9]
    assert Dataset(given(x.reshape(2, 3, 2))).bags.sizes.tolist() == [3, 3]
    assert (flat.device.type == "cpu") == (type(given(x)) is Foreign)  # nothing has been moved


def test_every_part_of_a_data_set(given):
    data = planted(12)
    by_bag = np.split(data.instance_labels, data.bags.starts[1:])
    parts = {"groups": np.arange(12) // 2, "weights": np.ones(12), "coords": data.bags.x[:, :2].numpy()}
    ours = Dataset(
        data.bags,
        given(data.labels.repeat(data.bags.sizes)),
        bag_ids=given(np.arange(12) + 100),
        instance_labels=[given(own) for own in by_bag],
        covariates=given(np.arange(12.0)),
        **{name: given(values) for name, values in parts.items()},
    )
    for name, values in (parts | {"labels": data.labels, "instance_labels": data.instance_labels}).items():
        np.testing.assert_array_equal(getattr(ours, name), values)
    assert ours.bags.covariates.values[:, 0].tolist() == list(range(12))
    assert ours[given([3])].bag_ids.tolist() == [103]
    folds = [(given(np.arange(8)), given(np.arange(8, 12)))]
    assert milgpu.cross_validate(MILR(threshold=None), ours, folds).folds[0].test.tolist() == [8, 9, 10, 11]


def test_scores_for_metrics_and_a_list_of_single_values(given):
    assert METRICS["auc"](given([0, 1, 1, 0]), given([-1.0, 2.0, -2.0, -3.0])) == 0.75
    assert spearman(given([1.0, 2.0, 3.0]), given([3.0, 2.0, 1.0])) == pytest.approx(-1)
    assert as_array([given(1), given(0)]).tolist() == [1, 0]


def test_reversed_rows_and_bfloat16():
    x = np.arange(6.0).reshape(3, 2)
    assert Bags(Foreign(x[::-1]), [3]).x.tolist() == x[::-1].tolist()
    halves = torch.tensor(x, dtype=torch.bfloat16)
    assert Bags(Foreign(halves), [3]).x.dtype == torch.bfloat16
    assert as_array(Foreign(halves)).tolist() == x.tolist()


def test_a_reversed_array_on_a_gpu_is_copied_before_torch_sees_it(monkeypatch):
    reversed_rows = OnGpu(None)
    reversed_rows.strides = (-16, 8)
    reversed_rows.copy = lambda: OnGpu(torch.ones(3, 2))
    monkeypatch.setattr(torch, "from_dlpack", lambda foreign: foreign.array)
    assert Bags(reversed_rows, [3]).n_features == 2


def test_what_dlpack_cannot_carry_goes_through_numpy_or_is_refused_in_one_line():
    assert as_array(pa.array(["yes", "no"])).tolist() == ["yes", "no"]
    np.testing.assert_array_equal(as_array(pa.array([1.0, None])), [1, np.nan])
    with pytest.raises(InputError, match=r"cannot take this Foreign .*convert it to a NumPy array"):
        as_array(Foreign(np.array(["yes", "no"])))
    with pytest.raises(InputError, match="it is complex"):
        Bags(torch.ones(2, 2, dtype=torch.complex64), [2])
