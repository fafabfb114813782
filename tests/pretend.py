"""A device that computes on the CPU but, like CUDA, refuses to mix its tensors with the host's or to become NumPy.

`counting()` tallies what a card would be asked to do, and how much of some `Watched` features the host reads.
It rests on torch's private API for Python back ends, and must be imported before the first backward pass.
"""

from collections import Counter
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils import _python_dispatch, backend_registration

backend_registration._setup_privateuseone_for_python_backend("pretend")
DEVICE = torch.device("pretend", 0)
torch.pretend.get_amp_supported_dtype = lambda: [torch.float16]  # `torch.utils.checkpoint` asks any back end for it
aten = torch.ops.aten
MAY_MIX = (aten.copy_.default, aten._to_copy.default)
TAKE_HOST_INDICES = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
FACTORIES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.eye.default,
    *(getattr(aten.arange, form) for form in ("default", "start", "start_step")),
)


ALLOCATIONS = (aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided)
# On CUDA the host must wait for these, to learn a value or the shape of their result.
WAITING = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal, aten.bincount)
_tallies = []


class Tally:
    """What was asked of the device: `operations` of any kind, those that are `launches`, `uploads` and `waits`.

    `bytes_back` came from the device, and `host_reads` is the number of `Watched` values that the host has read.
    """

    def __init__(self):
        self.operations = self.uploads = self.waits = 0
        self.bytes_back = self.host_reads = 0
        self.launches = Counter()
        self.largest_float64 = 0  # entries of an operand or a result of a launch


@contextmanager
def counting():
    _tallies.append(Tally())
    try:
        yield _tallies[-1]
    finally:
        _tallies.pop()


def count(launch=None, upload=False, wait=False, largest_float64=0, bytes_back=0):
    for tally in _tallies:
        tally.operations += 1
        tally.launches.update([launch] if launch else [])
        tally.uploads += upload
        tally.waits += wait
        tally.bytes_back += bytes_back
        tally.largest_float64 = max(tally.largest_float64, largest_float64)


def _count_op(op, args, kwargs, result):
    tensors = []
    mapped(tensors.append, (args, kwargs))
    from_host = any(not isinstance(tensor, Away) and tensor.ndim for tensor in tensors)
    if op.is_view or op.overloadpacket in (*ALLOCATIONS, aten._unsafe_view):
        return count()
    if kwargs.get("device") == torch.device("cpu") or (op is aten.copy_.default and not isinstance(args[0], Away)):
        return count(wait=True, bytes_back=result.nbytes)
    if op in MAY_MIX and from_host:
        return count(upload=True)
    by_mask = op in TAKE_HOST_INDICES and any(getattr(index, "dtype", None) == torch.bool for index in args[1])
    mapped(tensors.append, result)
    largest = max((tensor.numel() for tensor in tensors if tensor.dtype == torch.float64), default=0)
    return count(str(op), from_host, by_mask or op.overloadpacket in WAITING, largest)


def mapped(function, value):
    """`value` with `function` applied to each tensor in it; several times as fast as torch's pytrees."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    return type(value)([mapped(function, item) for item in value]) if type(value) in (list, tuple) else value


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
        count(wait=True, bytes_back=self.real_values.nbytes)
        return self.real_values.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is aten._has_compatible_shallow_copy_type.default:  # which `Module.to` asks, in inference mode
            return False
        if op.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            with torch.inference_mode(False):  # a view of an ordinary tensor is one too
                return cls.__torch_dispatch__(op, types, args, kwargs)
        operands = [args[0], *args[2:]] if op in TAKE_HOST_INDICES and isinstance(args[0], cls) else [args, kwargs]

        def check(tensor):
            if not isinstance(tensor, cls) and tensor.ndim and op not in MAY_MIX:
                raise RuntimeError(f"{op} mixes the pretend device with the CPU")

        mapped(check, operands)
        real_args, real_kwargs = mapped(lambda t: t.real_values if isinstance(t, cls) else t, (args, kwargs))
        target = real_kwargs.get("device")
        result = op(*real_args, **(real_kwargs | {"device": "cpu"} if target else real_kwargs))
        if _tallies:
            _count_op(op, args, kwargs, result)
        if target == torch.device("cpu"):
            return result
        wrapped = mapped(cls, result)
        aliased = any(output.alias_info for output in op._schema.returns) or op._schema.is_mutable
        return _python_dispatch.return_and_correct_aliasing(op, args, kwargs, wrapped) if aliased else wrapped


class Watched(torch.Tensor):
    """Features on the host, made by `x.as_subclass(Watched)`. Their views and copies on the host are watched too.

    An operation reads all its operand's values, but taking some rows reads only those. Handing values to NumPy counts
    as one reading, which is the least that it means.
    """

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        operands = []
        mapped(lambda tensor: operands.append(tensor) if isinstance(tensor, cls) else None, (args, kwargs))
        name = function.__name__
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            outputs = []
            mapped(outputs.append, result)
            sources = {tensor.untyped_storage().data_ptr() for tensor in operands}
            copies = [
                own for own in outputs if isinstance(own, Away) or own.untyped_storage().data_ptr() not in sources
            ]
            if name in ("__getitem__", "index_select"):
                read = sum(own.numel() for own in copies)
            elif name in ("numpy", "__array__", "tolist") or (copies and not name.startswith("new_")):
                read = sum(tensor.numel() for tensor in operands)
            else:
                read = 0
            for tally in _tallies:
                tally.host_reads += read
            return mapped(cls._if_features, result)

    @classmethod
    def _if_features(cls, tensor):
        is_features = type(tensor) is torch.Tensor and tensor.ndim == 2 and tensor.is_floating_point()
        return tensor.as_subclass(cls) if is_features else tensor


def _copy_from(source, destination, non_blocking=False):
    count(upload=True)
    destination.real_values.copy_(source)
    return destination


def _make(op, *args, **kwargs):
    count(None if op.overloadpacket in ALLOCATIONS else str(op))
    return Away(op(*args, **kwargs | {"device": "cpu"}))


_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _copy_from, "PrivateUse1")
for _op in FACTORIES:
    _library.impl(_op, partial(_make, _op), "PrivateUse1")
