"""A stand-in for a CUDA graph. It keeps what a graph would: a step's operations, their tensors and their numbers.

It sees no Triton launch, and knows nothing of streams.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import pretend


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.overwritten = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        for argument in op._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten.append((_real(given[argument.name]), _real(given[argument.name]).clone()))
        result = op(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if torch.is_tensor(leaf) and leaf.ndim]
        by_mask = op in pretend.TAKE_HOST_INDICES and any(getattr(own, "dtype", 0) == torch.bool for own in args[1])
        if by_mask or op.overloadpacket in pretend.WAITING or len({tensor.device for tensor in tensors}) > 1:
            raise RuntimeError(f"{op} is not permitted while a stream is capturing")
        if not op.is_view:
            args, kwargs, kept = pretend.mapped(_real, (args, kwargs, result))
            self.calls.append((op, args, kwargs | ({"device": "cpu"} if "device" in kwargs else {}), tree_leaves(kept)))
        return result

    @torch.no_grad()
    def replay(self):
        pretend.count("replay")
        with torch.autocast("cpu", enabled=False):
            for op, args, kwargs, results in self.calls:
                for kept, new in zip(results, tree_leaves(op(*args, **kwargs)), strict=True):
                    if torch.is_tensor(kept) and kept.data_ptr() != new.data_ptr():
                        kept.data.copy_(new)


def _real(tensor):
    return getattr(tensor, "real_values", tensor)


def record(step):
    """The step is undone, since a capture runs nothing."""
    with Tape() as tape:
        step()
    for tensor, values in reversed(tape.overwritten):
        tensor.data.copy_(values)
    return tape.replay
