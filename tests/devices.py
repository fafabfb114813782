"""What `device="auto"` means in a test."""

import functools
import sys
from contextlib import contextmanager

import torch

from milgpu.runtime import device as devices

HAS_CARD = torch.cuda.is_available()
CARD = torch.device("cuda", 0)
CPU = torch.device("cpu")
_real = {name: getattr(devices, name) for name in ("resolve_device", "count_gpus")}


@contextmanager
def auto_means(device):
    """Inside, milgpu takes `device` for "auto", in every thread. Any other name keeps its meaning."""

    @functools.wraps(_real["resolve_device"])
    def resolve_device(name="auto"):
        return device if str(name) in ("auto", str(device)) else _real["resolve_device"](name)

    # A command deals its jobs over the GPUs that it counts, whatever "auto" is.
    stand_ins = _real if device == CARD else {"resolve_device": resolve_device, "count_gpus": lambda: 0}
    before = {name: getattr(devices, name) for name in stand_ins}
    _rebind(before, stand_ins)
    try:
        yield
    finally:
        _rebind(stand_ins, before)


def _rebind(old, new):
    """Replace functions in every module of milgpu that has imported them."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("milgpu.")]
    for module in modules:
        for name, function in old.items():
            if vars(module).get(name) is function:
                setattr(module, name, new[name])
