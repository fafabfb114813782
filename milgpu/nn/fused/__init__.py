"""Layers for training on the CPU that make one compiled pass each way beside their matrix products.

Autograd's versions spend a third of a large bag's step in passes over memory, and as much again drawing dropout masks.
These have no second derivative. Their modules load numba, so they are imported where they are first used.
"""

import torch
from torch import Tensor, nn

FEWEST_ROWS = 256  # that repay loading the compiled code
BLOCK = 1024  # rows of an inner gradient that exist at a time, so that they stay in the cache


def applies(x: Tensor, *replaced: nn.Module) -> bool:
    """In eager training on the CPU, at full precision, on enough rows, and where no hook would go uncalled."""
    return (
        not torch.compiler.is_compiling()
        and x.device.type == "cpu"
        and x.ndim == 2
        and len(x) >= FEWEST_ROWS
        and x.dtype in (torch.float32, torch.float64)
        and torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
        and all(part.training and not _hooked(part) for module in replaced for part in module.modules())
    )


def _hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
