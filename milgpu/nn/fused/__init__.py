"""Fused layers for training on the CPU. Beside its matrix products, each makes one compiled pass forward and one back.

Autograd's versions spend a third of a large bag's step in passes over memory, and as much again drawing dropout masks.
These have no second derivative. Their modules load numba, so they are imported where they are first used.
"""

import torch
from torch import Tensor, nn

FEWEST_ROWS = 256  # fewer do not repay loading the compiled code
BLOCK = 1024  # rows of an intermediate gradient that exist at a time, so that they stay in the cache


def applies(x: Tensor, *replaced: nn.Module) -> bool:
    """Whether a fused layer may stand in for some modules.

    It may in eager training on the CPU, at full precision, on enough rows, and where no hook would go uncalled.

    Parameters
    ----------
    x : tensor of shape (instances, features)
        The modules' input.
    *replaced : Module

    Returns
    -------
    bool
    """
    return (
        not torch.compiler.is_compiling()
        and x.device.type == "cpu"
        and x.ndim == 2
        and len(x) >= FEWEST_ROWS
        and x.dtype in (torch.float32, torch.float64)
        and torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
        and all(_trains_without_hooks(module) for module in replaced)
    )


def _trains_without_hooks(module: nn.Module) -> bool:
    for submodule in module.modules():
        has_hooks = submodule._forward_hooks or submodule._forward_pre_hooks or submodule._backward_hooks
        if has_hooks or not submodule.training:
            return False
    return True
