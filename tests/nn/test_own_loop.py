import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import milgpu
from milgpu import Bags, InputError
from milgpu.learners import MILR
from tests.helpers import DEEP, make, planted

DATA = planted(60)
PADDED = pad_sequence(list(DATA.bags), batch_first=True)
MASK = torch.arange(PADDED.shape[1]) < torch.tensor(DATA.bags.sizes)[:, None]


def test_padding_goes_and_comes_back_and_gets_no_gradient():
    x, mask = DATA.bags.to_padded()
    assert torch.equal(x, PADDED)
    assert torch.equal(mask, MASK)
    junk = PADDED.masked_fill(~MASK[..., None], torch.nan).requires_grad_()
    for bags in (Bags.from_padded(junk, MASK), Bags.from_padded(junk.detach().numpy(), MASK.int().tolist())):
        assert torch.equal(bags.x, DATA.bags.x)
        np.testing.assert_array_equal(bags.sizes, DATA.bags.sizes)
    Bags.from_padded(junk, MASK).to_padded()[0].sum().backward()
    assert torch.equal(junk.grad, MASK[..., None].expand_as(junk).double())
    assert torch.equal(Bags.from_padded(PADDED.flip(1), MASK.flip(1))[3], DATA.bags[3].flip(0))


@pytest.mark.parametrize(
    ("mask", "message"),
    [(MASK[:, 1:], "mask its first two"), (~MASK, "is empty; mask must be True"), (MASK.log(), "must be True or 1")],
)
def test_a_wrong_mask_is_named(mask, message):
    with pytest.raises(InputError, match=message):
        Bags.from_padded(PADDED, mask)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", DEEP)
def test_a_network_refuses_a_padded_tensor_and_a_trace(name):
    network = make(name, epochs=1).fit(DATA.bags, DATA.labels).network()
    for method in (network, network.explain, network.embed):
        with pytest.raises(InputError, match="from_padded"):
            method(PADDED)
    torch.testing.assert_close(network(Bags.from_padded(PADDED, MASK)), network(DATA.bags))
    with pytest.raises(InputError, match="a trace would fix the bags' sizes"):
        torch.jit.trace(network, ([DATA.bags[0]],))


def test_a_learner_refuses_only_an_array_that_looks_padded():
    for x in (PADDED, PADDED.numpy()):
        with pytest.raises(InputError, match="look like padding; give Bags"):
            MILR().fit(x, DATA.labels)
    counts = np.random.default_rng(0).poisson(0.5, (60, 6, 3))
    np.testing.assert_array_equal(*(MILR().fit(x, DATA.labels).coef_ for x in (counts, list(counts))))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_plain_data_loader_trains_a_network(workers):
    items = list(zip(DATA.bags, DATA.labels, strict=True))
    loader = DataLoader(items, 16, shuffle=True, collate_fn=milgpu.collate, num_workers=workers)
    torch.manual_seed(0)
    network = milgpu.nn.ABMILNetwork(milgpu.nn.MLPEncoder(3, [16]), 16).double()
    optimizer = torch.optim.AdamW(network.parameters(), 0.02)
    for _ in range(8):
        for bags, y in loader:
            optimizer.zero_grad()
            network.losses(bags.to("cpu", non_blocking=True), y).mean().backward()
            optimizer.step()
    new = planted(100, seed=1)
    assert roc_auc_score(new.labels, network(new.bags).detach()) > 0.95


def test_items_may_be_bags_tuples_or_dicts():
    first, second = DATA.bags[:2]
    assert torch.equal(milgpu.collate([first.numpy(), second.numpy()]).x, DATA.bags[:2].x)
    _, y, names = milgpu.collate([(first, 0.5, "a"), (second, 1.5, "b")])
    assert (y.tolist(), names) == ([0.5, 1.5], ["a", "b"])
    batch = milgpu.collate([{"x": bag, "coords": np.arange(len(bag)), "y": 1} for bag in (first, second)])
    assert batch["x"].coords[:, 0].tolist() == [*range(len(first)), *range(len(second))]
    assert batch["y"].tolist() == [1, 1]
    with pytest.raises(InputError, match="under 'x'"):
        milgpu.collate([{"features": first}])


def test_a_loader_pins_the_features(monkeypatch):
    from torch.utils.data._utils.pin_memory import pin_memory

    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *_: self + 1)
    bags, y = pin_memory(milgpu.collate([(DATA.bags[0], 0), (DATA.bags[1], 1)]))
    assert torch.equal(bags.x, DATA.bags[:2].x + 1)
    assert y.tolist() == [1, 2]
