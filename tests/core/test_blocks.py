"""Passes over tall matrices, and hashes, against NumPy and against plain Python."""

import numpy as np
import pytest
import torch

from milgpu import Bags
from milgpu.core import blocks


@pytest.fixture(params=["cpu", "accelerator"])
def device(request, accelerator, monkeypatch):
    """Either device, with blocks of a few rows."""
    for name in ("HOST_BLOCK", "DEVICE_BLOCK"):
        monkeypatch.setattr(blocks, name, 64)
    return accelerator if request.param == "accelerator" else torch.device("cpu")


@pytest.mark.parametrize("shape", [(9001, 1), (3000, 7), (5, 7), (100, 200)], ids=str)
def test_extremes_miss_no_row(shape):
    x = np.random.default_rng(0).normal(size=shape)
    x[-1, 0] = 100
    low, high = blocks.extremes(torch.tensor(x))
    assert (low.tolist(), high.tolist()) == (x.min(0).tolist(), x.max(0).tolist())


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_quantiles_are_numpys(device):
    rng = np.random.default_rng(0)
    x = np.where(rng.random((30, 5)) < [0, 0.2, 0.5, 0.9, 1], np.nan, rng.normal(size=(30, 5)))
    found = blocks.column_quantiles(torch.tensor(x).to(device), [0.0, 0.25, 0.5, 1.0])
    np.testing.assert_allclose(found.cpu(), np.nanquantile(x, [0.0, 0.25, 0.5, 1.0], axis=0), rtol=1e-14)


def test_hashes_are_words_without_a_sign(device):
    def mixed(number):
        for _ in range(3):
            number = (number ^ (number >> 31)) * 0x9E3779B97F4A7C15 % 2**64
        return number

    x = np.random.default_rng(0).normal(size=(50, 3))
    by_row = [sum(word * (mixed(k) | 1) for k, word in enumerate(row, 1)) % 2**64 for row in x.view(np.uint32).tolist()]
    hashes = blocks.mixed(blocks.row_hashes(torch.tensor(x).to(device), torch.Tensor.double))
    totals = blocks.run_totals(hashes, np.array([1, 49])).view(np.uint64)
    assert totals.tolist() == [mixed(by_row[0]), sum(map(mixed, by_row[1:])) % 2**64]


def test_a_gpus_blocks_shrink_with_its_budget(monkeypatch):
    sizes = []
    for megabytes in (40_000, 384, 96, 1):
        monkeypatch.setenv("MILGPU_MEMORY_MB", str(megabytes))
        sizes.append(blocks.block_values(torch.device("cuda", 0)))
    assert sizes == [2**24, 2**22, 2**20, 2**19]


def test_a_device_finds_the_rows_of_many_bags_itself(accelerator):
    sizes = np.random.default_rng(0).integers(1, 100, 1000)
    bags = Bags(np.arange(sizes.sum())[:, None], sizes)
    chosen = np.random.default_rng(1).permutation(1000)[:900]
    part = bags.to(accelerator)[chosen]
    assert part.x[:, 0].tolist() == [row for bag in chosen for row in range(bags.starts[bag], sizes[: bag + 1].sum())]
    assert part.index.tolist() == np.arange(900).repeat(sizes[chosen]).tolist()
