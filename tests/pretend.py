"""A device that computes on the CPU but, like CUDA, refuses to mix its tensors with the host's or to become NumPy.

It rests on torch's private API for Python back ends, and must be imported before the first backward pass.
"""

import torch
from torch.utils import _python_dispatch, _pytree, backend_registration

backend_registration._setup_privateuseone_for_python_backend("pretend")
DEVICE = torch.device("pretend", 0)
aten = torch.ops.aten
MAY_MIX = (aten.copy_.default, aten._to_copy.default)
TAKE_HOST_INDICES = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
FACTORIES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.eye.default,
    *(getattr(aten.arange, form) for form in ("default", "start", "start_step")),
)


class Away(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        layout = real.shape, real.stride(), real.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=real.dtype, device=DEVICE)
        tensor.real_values = real
        return tensor

    def __repr__(self):
        return f"Away({self.real_values})"

    def tolist(self):
        return self.real_values.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        operands = [args[0], *args[2:]] if op in TAKE_HOST_INDICES and isinstance(args[0], cls) else [args, kwargs]
        at_home = [t for t in _pytree.tree_leaves(operands) if torch.is_tensor(t) and not isinstance(t, cls) and t.ndim]
        if at_home and op not in MAY_MIX:
            raise RuntimeError(f"{op} mixes the pretend device with the CPU")
        real_args, real_kwargs = _pytree.tree_map_only(cls, lambda t: t.real_values, (args, kwargs))
        target = real_kwargs.get("device")
        result = op(*real_args, **(real_kwargs | {"device": "cpu"} if target else real_kwargs))
        if target == torch.device("cpu"):
            return result
        wrapped = _pytree.tree_map_only(torch.Tensor, cls, result)
        return _python_dispatch.return_and_correct_aliasing(op, args, kwargs, wrapped)


def _copy_from(source, destination, non_blocking=False):
    destination.real_values.copy_(source)
    return destination


_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _copy_from, "PrivateUse1")
for _op in FACTORIES:
    _library.impl(_op, lambda *a, _op=_op, **k: Away(_op(*a, **k | {"device": "cpu"})), "PrivateUse1")
