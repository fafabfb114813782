"""The reductions on a device, against a loop over the bags."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from milgpu import Bags
from milgpu.core.bags import CHUNK
from milgpu.core.segments import bag_softmax, bag_sum
from tests.helpers import DEEP, make, planted

SIZES = [[1, 5, 2], [3 * CHUNK], [CHUNK, 1, 4 * CHUNK - 1, CHUNK, 7], [1, 1, 900, 1, 300]]


class Calls(TorchDispatchMode):
    """Counts the operations on a device, and finds the longest segment that one reduces."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.longest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if args and torch.is_tensor(args[0]) and args[0].device.type != "cpu":
            self.counts[op.overloadpacket.__name__] += 1
            if op is torch.ops.aten.segment_reduce.default:
                self.longest = max(self.longest, int(kwargs["offsets"].diff().max()))
        return op(*args, **kwargs)


def bags_of(sizes, device):
    return Bags(np.zeros((sum(sizes), 1)), sizes).to(device)


@pytest.mark.parametrize("columns", [(), (3,), (2, 2)])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_attention_pooling_and_two_derivatives_are_a_loops(sizes, columns, accelerator):
    values = torch.tensor(np.random.default_rng(0).normal(size=(sum(sizes), *columns)))
    bags = bags_of(sizes, accelerator)

    def derivatives(pool, x):
        pooled = pool(x.requires_grad_())
        (first,) = torch.autograd.grad(pooled.square().sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), x)
        return [result.detach().cpu() for result in (pooled, first, second)]

    with Calls() as calls:
        found = derivatives(lambda x: bag_sum(bag_softmax(x, bags) * x, bags), values.to(accelerator))
    expected = derivatives(lambda x: torch.stack([(bag.softmax(0) * bag).sum(0) for bag in x.split(sizes)]), values)
    torch.testing.assert_close(found, expected)
    assert (
        (0 < calls.longest <= CHUNK) if columns else (calls.longest == max(sizes))
    )  # a vector's are reduced in parallel


def test_a_sum_in_half_precision_is_added_up_in_float32(accelerator):
    ones = torch.ones((1024, 2), dtype=torch.bfloat16).to(accelerator)
    sums = bag_sum(ones, bags_of([1024], accelerator))
    assert (sums.dtype, sums.tolist()) == (torch.bfloat16, [[1024, 1024]])


@pytest.mark.parametrize("name", [name for name in DEEP if name != "TransMIL"])
def test_training_uses_no_atomic_sum(name, accelerator):
    data = planted(40)
    narrow = {"attention_width": 4} if name == "DSMIL" else {}  # so that a batch has more bags than a query is long
    with Calls() as calls:
        make(name, device=accelerator, epochs=1, **narrow).fit(data.bags, data.labels)
    assert calls.counts["segment_reduce"]
    assert not calls.counts.keys() & {"index_add", "index_add_", "index_select_backward", "_segment_reduce_backward"}
