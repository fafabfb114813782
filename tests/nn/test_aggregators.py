import math

import pytest
import torch

from milgpu import Bags, InputError, nn

SIZES = [3, 1, 4]
BAGS = Bags(torch.zeros(8, 1), SIZES)
FORMULAS = {
    "max": (nn.MaxAggregator(), lambda s: s.amax(0)),
    "noisy_or": (nn.NoisyOrAggregator(), lambda s: (1 - (1 - s.sigmoid()).prod(0)).logit()),
    "mean": (nn.MeanAggregator(), lambda s: s.mean(0)),
    "mean_p": (nn.MeanAggregator(probabilities=True), lambda s: s.sigmoid().mean(0).logit()),
    "logsumexp": (nn.LogSumExpAggregator(2.5), lambda s: (2.5 * s).exp().mean(0).log() / 2.5),
    "softmax": (nn.SoftmaxAggregator(2.0), lambda s: (s * (2 * s).softmax(0)).sum(0)),
    "softmax_p": (
        nn.SoftmaxAggregator(3.0, True),
        lambda s: (s.sigmoid() * (3 * s.sigmoid()).softmax(0)).sum(0).logit(),
    ),
}
each = pytest.mark.parametrize(("aggregator", "formula"), FORMULAS.values(), ids=FORMULAS)


def scores(*shape):
    return torch.randn(8, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()


@each
@pytest.mark.parametrize("shape", [(), (2,)])
def test_values_and_gradients(aggregator, formula, shape):
    s = scores(*shape)
    torch.testing.assert_close(aggregator(s, BAGS), torch.stack([formula(part) for part in s.split(SIZES)]))
    assert torch.autograd.gradcheck(lambda s: aggregator(s, BAGS), s)


@each
@pytest.mark.parametrize("upstream", [1.0, -1.0])
def test_gradients_at_ties_and_at_a_maximum_of_zero(aggregator, formula, upstream):
    s = torch.tensor([2.0, 2.0, 1.0, 0.0, 0.0, -1.0, 0.0, 0.0], dtype=torch.float64, requires_grad=True)
    naive = sum(formula(part) for part in s.split(SIZES))
    torch.testing.assert_close(
        torch.autograd.grad(upstream * aggregator(s, BAGS).sum(), s), torch.autograd.grad(upstream * naive, s)
    )


@each
@pytest.mark.parametrize("logit", [-1000.0, -100.0, 100.0, 1000.0])
def test_extreme_logits_in_huge_bags(aggregator, formula, logit):
    n = 100_000
    s = torch.full((n + 1,), logit, requires_grad=True)
    result = aggregator(s, Bags(torch.zeros(n + 1, 1), [n, 1]))
    expected = logit
    slope = 1
    if isinstance(aggregator, nn.NoisyOrAggregator):
        expected = logit + math.log(n) if logit < 0 else n * logit
        slope = 1 if logit < 0 else n
    assert result.tolist() == pytest.approx([expected, logit], rel=1e-6)
    assert float(torch.autograd.grad(result[0], s)[0].double().sum()) == pytest.approx(slope, rel=1e-4)


@each
def test_on_a_device(aggregator, formula, accelerator):
    s = scores(2)
    moved = s.detach().to(accelerator).requires_grad_()
    aggregator(moved, BAGS.to(accelerator)).square().sum().backward()
    sum(formula(part).square().sum() for part in s.split(SIZES)).backward()
    torch.testing.assert_close(moved.grad.cpu(), s.grad)


def test_a_score_is_needed_for_each_instance():
    with pytest.raises(InputError, match=r"each of 8 instances, got shape \(7,\)"):
        nn.MaxAggregator()(torch.zeros(7), BAGS)
