import doctest
import inspect

import pytest
import torch
from sklearn.metrics import roc_auc_score

from milgpu import nn
from tests.helpers import planted


@pytest.mark.parametrize("scorer", [nn.LinearScorer, nn.MLPScorer])
def test_a_network_finds_the_instances_from_bag_labels(scorer):
    torch.manual_seed(0)
    data = planted(60)
    bags = data.bags.to(dtype=torch.float32)
    y = torch.tensor(data.labels).float()
    network = nn.BagNetwork(scorer(3), nn.NoisyOrAggregator())
    optimiser = torch.optim.Adam(network.parameters(), 0.05)
    for _ in range(80):
        optimiser.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(network(bags), y).backward()
        optimiser.step()
    assert roc_auc_score(data.instance_labels, network.scorer(bags.x).detach()) > 0.95
    torch.testing.assert_close(network([bags[3]]), network(bags)[3:4])


def test_the_mlp_is_its_formula():
    scorer = nn.MLPScorer(3, (4, 5), outputs=2, dropout=0.5).eval()
    x = torch.linspace(-1, 1, 18).reshape(6, 3)
    w1, b1, w2, b2, w3, b3 = scorer.parameters()
    torch.testing.assert_close(scorer(x), ((x @ w1.T + b1).relu() @ w2.T + b2).relu() @ w3.T + b3)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [(nn.LinearScorer, (3, 2)), (nn.MLPEncoder, (3, (4, 5), 0.25)), (nn.MLPScorer, (3, [4, 5], 2, 0.25))],
)
def test_a_module_is_rebuilt_from_its_arguments(kind, arguments):
    module = kind(*arguments)
    assert module._arguments == inspect.signature(kind).bind(*arguments).arguments
    assert repr(kind(**module._arguments)) == repr(module)


def test_the_example_of_writing_an_aggregator():
    outcome = doctest.testmod(nn.aggregators)
    assert outcome.attempted
    assert not outcome.failed
