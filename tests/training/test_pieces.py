"""An encoder that takes a bag in pieces gives the gradient of one that takes it whole."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

from milgpu.learners import ABMIL
from milgpu.runtime.randomness import Stream
from milgpu.training.pieces import in_pieces, limit_rows
from milgpu.training.structure import drawing_from
from tests.helpers import DEEP, make

BAGS = list(np.random.default_rng(0).normal(size=(6, 23, 4)))
Y = [0, 1] * 3
SEEN = []


class Spy(nn.Linear):
    def forward(self, x):
        SEEN.append(len(x))
        return super().forward(x).tanh()


@pytest.mark.parametrize(("name", "part"), [*((name, "encoder") for name in DEEP), ("Net", "scorer")])
def test_the_model_is_the_same_and_no_call_has_more_rows(name, part):
    settings = {part: Spy(4, 8 if part == "encoder" else 1), "epochs": 2, "weight_decay": 0.01, "validation": 0.3}
    whole = make(name, **settings).fit(BAGS, Y)
    expected = whole.instance_scores(BAGS), whole.embed(BAGS)
    assert max(SEEN) >= 23
    SEEN.clear()
    pieced = make(name, max_instances=5, **settings).fit(BAGS, Y)
    np.testing.assert_allclose(pieced.instance_scores(BAGS), expected[0], atol=1e-8)
    np.testing.assert_allclose(pieced.embed(BAGS), expected[1], atol=1e-8)
    assert max(SEEN) == 5


class OwnDropout(nn.Module):
    def forward(self, x):
        return x * (torch.rand_like(x) < 0.5)


@pytest.mark.parametrize("dropout", [nn.Dropout(), OwnDropout()])
@pytest.mark.parametrize("is_lent", [False, True])
def test_the_second_pass_draws_the_same_and_leaves_the_statistics(dropout, is_lent):
    x = torch.tensor(BAGS[0])
    first = nn.Sequential(nn.Linear(4, 6), dropout, nn.BatchNorm1d(6), nn.Linear(6, 2)).double()
    results = []
    for is_pieced in (False, True):
        encoder = copy.deepcopy(first)
        limit_rows(encoder, 6)
        stream = Stream(1)
        with (
            stream.lent(x.device) if is_lent else drawing_from(stream, encoder),
            in_pieces(encoder, None if is_lent else stream) if is_pieced else nullcontext(),
        ):
            for _ in range(2):
                h = encoder(x) if is_pieced else torch.cat([encoder(piece) for piece in x.tensor_split(4)])
                h.sin().sum().backward()
        results.append([*(weights.grad for weights in encoder.parameters()), *encoder.buffers()])
    torch.testing.assert_close(*results)


def test_by_default_a_piece_has_as_many_instances_as_fit(monkeypatch):
    monkeypatch.setattr("milgpu.learners.deep.learner.HOST_ACTIVATIONS", 2**14)
    largest = []
    for width in (4, 256):
        SEEN.clear()
        ABMIL(encoder=Spy(4, width), epochs=1, threshold=None, device="cpu").fit(BAGS, Y)
        largest.append(max(SEEN))
    assert largest == [6 * 23, 7]  # 2**14 bytes hold two layers of 256 float32 for 7 rows
