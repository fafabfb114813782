"""The compiled layers against autograd, which a network in evaluation mode uses."""

import pytest
import torch

from milgpu import Bags, nn
from milgpu.nn.fused import BLOCK

ROWS = 2 * BLOCK + 7


def outputs_and_gradients(network, x, sizes):
    logits = network(Bags(x, sizes))
    return logits, *torch.autograd.grad(logits.sin().sum(), [x, *network.parameters()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_several_blocks_agree_with_autograd(dtype):
    torch.manual_seed(0)
    network = nn.ABMILNetwork(nn.MLPEncoder(5, (9, 7)), 7, outputs=3, attention_width=6).to(dtype)
    x = torch.randn(5, ROWS, dtype=dtype).T.requires_grad_()
    sizes = [ROWS - 3, 3]
    assert "Layer" in network.encoder(x).grad_fn.name()
    assert "Layer" not in network.eval().encoder(x).grad_fn.name()
    torch.testing.assert_close(*(outputs_and_gradients(network.train(mode), x, sizes) for mode in (True, False)))


@pytest.mark.parametrize("rate", [0.1, 0.5, 1.0])
def test_dropout_has_its_rate_scale_and_gradient_and_follows_torchs_seed(rate):
    torch.manual_seed(0)
    encoder = nn.MLPEncoder(5, (50,), rate).double()
    x = torch.randn(ROWS, 5).double()
    whole = encoder[0](x).relu()
    torch.manual_seed(1)
    h = encoder(x)
    second = encoder(x)
    torch.manual_seed(1)
    assert torch.equal(encoder(x), h)
    active = whole > 0
    assert (h[active] == 0).double().mean() == pytest.approx(rate, abs=0.01)
    assert ((h == 0) & (second == 0))[active].double().mean() == pytest.approx(rate**2, abs=0.01)
    expected = whole * (h > 0) / max(1 - rate, 1e-9)
    found, wanted = (torch.autograd.grad(v.square().sum(), encoder.parameters()) for v in (h, expected))
    torch.testing.assert_close((h, *found), (expected, *wanted), rtol=1e-4, atol=1e-9)


def test_nan_is_not_hidden():
    x = torch.ones(ROWS, 2)
    x[5, 0] = torch.nan
    assert nn.MLPEncoder(2, (4,))(x).isnan().all(1).nonzero().tolist() == [[5]]


def test_hooks_and_changed_layers_take_part():
    encoder = nn.MLPEncoder(2, (4,))
    x = torch.randn(ROWS, 2)
    calls = []
    with encoder[1].register_forward_hook(lambda *_: calls.append(1)):
        encoder(x)
    assert calls == [1]
    encoder[1] = torch.nn.Tanh()
    torch.testing.assert_close(encoder(x), encoder[0](x).tanh())
