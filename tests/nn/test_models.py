"""Each network against its paper's formula, written for one bag at a time."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from milgpu import Bags, nn
from milgpu.core.targets import Binary, target_of_classes

WIDTH = 8
NETWORKS = {
    "net": lambda outputs: nn.BagNetwork(nn.MLPScorer(3, (WIDTH,), outputs), nn.TopKAggregator(3)),
    "sil": lambda outputs: nn.SILNetwork(nn.MLPScorer(3, (WIDTH,), outputs)),
    "plain": lambda outputs: nn.ABMILNetwork(encoder(), WIDTH, outputs, 4, gated=False),
    "gated": lambda outputs: nn.ABMILNetwork(encoder(), WIDTH, outputs, 4),
    "conjunctive": lambda outputs: nn.ConjunctiveNetwork(encoder(), WIDTH, outputs, 4),
    "dsmil": lambda outputs: nn.DSMILNetwork(encoder(), WIDTH, outputs, 4),
    "clam_sb": lambda outputs: nn.CLAMNetwork(encoder(), WIDTH, outputs, 4, k=2),
    "clam_mb": lambda outputs: nn.CLAMNetwork(encoder(), WIDTH, outputs, 4, True, k=2, subtyping=True),
    "transmil": lambda outputs: nn.TransMILNetwork(encoder(), WIDTH, outputs, 2, landmarks=5, ordered=True),
}


def encoder():
    return torch.nn.Sequential(torch.nn.Linear(3, WIDTH), torch.nn.Tanh())


def loss(logits, y):
    logits = logits.reshape(-1)
    return -(torch.cat([0 * logits, logits]) if len(logits) == 1 else logits).log_softmax(0)[y]


def attention_logits(part, h):
    hidden = torch.tanh(part.v(h)) * (1 if part.u is None else torch.sigmoid(part.u(h)))
    return hidden @ part.w.weight.T + part.w.bias


def naive_net(network, x, y):
    logits = network.scorer(x).topk(min(3, len(x)), dim=0).values.mean(0)
    return logits, loss(logits, y)


def naive_sil(network, x, y):
    s = network.scorer(x)
    return (s if s.ndim == 1 else s.log_softmax(1)).amax(0), sum(loss(row, y) for row in s) / len(x)


def naive_abmil(network, x, y):
    h = network.encoder(x)
    logits = network.head(attention_logits(network.attention, h).softmax(0)[:, 0] @ h)
    return logits, loss(logits, y)


def naive_conjunctive(network, x, y):
    h = network.encoder(x)
    a = attention_logits(network.attention, h).sigmoid()
    logits = sum(a[j, 0] * network.head(h[j]) for j in range(len(x))) / len(x)
    return logits, loss(logits, y)


def naive_dsmil(network, x, y):
    h = network.encoder(x)
    peak, critical = network.critic(h).max(0)
    q = network.query(h)
    pooled = network.head(((q @ q[critical].T / math.sqrt(4)).softmax(0).T @ h).flatten())
    return (peak + pooled) / 2, (loss(peak, y) + loss(pooled, y)) / 2


def naive_clam(network, x, y):
    h = network.encoder(x)
    a = attention_logits(network.attention, h).softmax(0)
    pooled = a.T @ h
    branches = a.shape[1] > 1
    logits = (pooled * network.head.weight).sum(1) + network.head.bias if branches else network.head(pooled[0])
    k = min(2, len(x) // 2)
    terms = []
    for c, z in enumerate(network.clusters(h).T):
        order = a[:, c * branches].argsort(descending=True)
        if k and c == y:
            terms.append(functional.softplus(1 - torch.cat([z[order[:k]], -z[order[-k:]]])).mean())
        elif k and network.subtyping:
            terms.append(functional.softplus(1 + z[order[:k]]).mean())
    total = 0.7 * loss(logits, y) + 0.3 * sum(terms) / max(len(terms), 1)
    return logits[1] - logits[0] if branches and network.outputs == 1 else logits, total


def naive_layer(layer, tokens, landmarks):
    q, k, v = (part(layer.norm(tokens)).view(len(tokens), 2, 4).transpose(0, 1) for part in (layer.q, layer.k, layer.v))

    def kernel(a, b):
        return (a @ b.mT / 2).softmax(2)

    weights = kernel(q, k)
    if len(tokens) > 2 * landmarks:
        few_q, few_k = (part.view(2, landmarks, -1, 4).mean(2) for part in (q, k))
        inverses = []
        for a in kernel(few_q, few_k):
            z = a.T / (a.abs().sum(0).max() * a.abs().sum(1).max())
            eye = torch.eye(landmarks)
            for _ in range(6):
                z = z @ (13 * eye - a @ z @ (15 * eye - a @ z @ (7 * eye - a @ z))) / 4
            inverses.append(z)
        weights = kernel(q, few_k) @ torch.stack(inverses) @ kernel(few_q, k)
    skipped = functional.conv2d(v, layer.skip.weight, padding=(16, 0), groups=2)
    return tokens + layer.out((weights @ v + skipped).transpose(0, 1).flatten(1))


def naive_transmil(network, x, y):
    h = network.encoder(x)
    side = math.ceil(math.sqrt(len(x)))
    position = network.position
    tokens = naive_layer(network.first, torch.cat([network.token[0], h, h[: side**2 - len(h)]]), 5)
    grid = tokens[1:].T.reshape(WIDTH, side, side)
    parts = (position.wide, position.middle, position.narrow)
    grid = grid + sum(functional.conv2d(grid, p.weight, p.bias, padding="same", groups=WIDTH) for p in parts)
    tokens = naive_layer(network.last, torch.cat([tokens[:1], grid.flatten(1).T]), math.inf)
    logits = network.head(network.norm(tokens[0]))
    return logits, loss(logits, y)


NAIVE = {
    "net": naive_net,
    "sil": naive_sil,
    "conjunctive": naive_conjunctive,
    "dsmil": naive_dsmil,
    "transmil": naive_transmil,
    **dict.fromkeys(("plain", "gated"), naive_abmil),
    **dict.fromkeys(("clam_sb", "clam_mb"), naive_clam),
}


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("sizes", [[4, 1, 47], [3, 1, 4, 8, 64, 3]])  # TransMIL's landmarks divide 49 + 1 and 64 + 1
@pytest.mark.parametrize("name", NETWORKS)
def test_logits_losses_and_gradients(name, sizes, outputs, monkeypatch):
    monkeypatch.setattr(nn.scorers, "FEWEST_FUSED_ROWS", 60)  # so that the two sizes take different paths
    torch.manual_seed(0)
    network = NETWORKS[name](outputs).double()
    bags = Bags(torch.randn(sum(sizes), 3).double(), sizes)
    y = torch.arange(len(sizes)) % max(2, outputs)
    logits, losses = zip(*(NAIVE[name](network, x, label) for x, label in zip(bags, y, strict=True)), strict=True)
    found = network.explain(bags)
    torch.testing.assert_close(found.bag, torch.stack(logits).reshape(found.bag.shape))
    torch.testing.assert_close(network(list(bags)), found.bag)
    torch.testing.assert_close(found.instance, network(bags.singletons()))
    torch.testing.assert_close(network.losses(bags, y), torch.stack(losses))
    gradients = (torch.autograd.grad(sum(v), network.parameters()) for v in (network.losses(bags, y), losses))
    torch.testing.assert_close(*gradients)
    if name not in ("net", "sil", "conjunctive"):
        for weights in found.attention.split(sizes):
            torch.testing.assert_close(weights.sum(0), torch.ones_like(weights[0]))


@pytest.mark.parametrize("name", NETWORKS)
def test_bags_of_one_and_of_100_000_in_float32(name):
    torch.manual_seed(0)
    network = NETWORKS[name](1)
    bags = Bags(torch.randn(100_006, 3), [1, 100_000, 5])
    with torch.no_grad():
        together = network.explain(bags)
        torch.testing.assert_close(together.bag, torch.cat([network([x]) for x in bags]), atol=1e-4, rtol=0)
    assert together.instance.isfinite().all()
    network.losses(bags, torch.tensor([0, 1, 1])).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


class RaisedLoss(Binary):
    def loss(self, logits, codes):
        return super().loss(logits, codes) + 1


class Negated(Binary):
    def comparable(self, logits):
        return -logits


@pytest.mark.parametrize("name", NETWORKS)
def test_the_target_decides_the_loss(name):
    network = NETWORKS[name](1).double()
    bags = Bags(torch.randn(9, 3).double(), [4, 5])
    y = torch.tensor([0, 1])
    without_target = network.losses(bags, y)
    network.learner_target = RaisedLoss(np.arange(2))
    share = getattr(network, "bag_weight", 1)
    torch.testing.assert_close(network.losses(bags, y), without_target + share)


def test_the_target_makes_the_instances_of_sil_comparable():
    network = NETWORKS["sil"](1)
    network.learner_target = Negated(np.arange(2))
    bags = Bags(torch.randn(9, 3), [4, 5])
    torch.testing.assert_close(network.explain(bags).instance, -network.scorer(bags.x))


@pytest.mark.parametrize(("shape", "n_classes"), [((4,), 2), ((4, 3), 3)])
def test_half_precision_logits_have_a_float32_loss_with_or_without_a_target(shape, n_classes):
    logits = torch.randn(shape).bfloat16()
    y = torch.arange(4) % n_classes
    expected = torch.stack([loss(row, label) for row, label in zip(logits.float(), y, strict=True)])
    network = nn.MILNetwork()
    torch.testing.assert_close(nn.MILNetwork().target_loss(logits, y), expected)
    torch.testing.assert_close(network.target_loss(logits, y), expected)
    network.learner_target = target_of_classes(np.arange(n_classes))
    torch.testing.assert_close(network.target_loss(logits, y), expected)
