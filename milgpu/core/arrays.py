"""Taking the arrays of any library that speaks DLPack, such as CuPy and JAX, on any device."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from milgpu.runtime.errors import InputError

DLPACK_HOST = 1  # the code of the CPU among DLPack's devices
# Torch raises the last of these for a GPU that it was built without.
REFUSALS = (BufferError, RuntimeError, TypeError, ValueError, AssertionError)


def from_dlpack(values: Any) -> Any:
    """Another library's array as an ndarray, or on a GPU as a tensor, without a copy. Anything else as it is."""
    if isinstance(values, Tensor | np.ndarray) or not hasattr(values, "__dlpack__"):
        return values
    # Torch ends the whole process on meeting a negative stride. NumPy takes those, but has no bfloat16.
    try:
        if values.__dlpack_device__()[0] == DLPACK_HOST:
            with suppress(BufferError, RuntimeError):
                return np.asarray(values) if hasattr(values, "__array__") else np.from_dlpack(values)
        is_reversed = min(getattr(values, "strides", None) or [0]) < 0
        return torch.from_dlpack(values.copy() if is_reversed else values)
    except REFUSALS as error:
        with suppress(TypeError):  # as for Arrow's text, or an array of JAX that is spread over several devices
            if hasattr(values, "__array__"):
                return np.asarray(values)
        kind = type(values).__name__
        raise InputError(f"torch cannot take this {kind} ({error}); convert it to a NumPy array") from error


def as_array(values: Any, dtype: DTypeLike | None = None) -> np.ndarray:
    """`numpy.asarray`, which also takes a tensor or any array with DLPack, on any device, or a list of them."""
    values = from_dlpack(values)
    if isinstance(values, Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).detach().cpu().numpy()
    elif isinstance(values, list | tuple) and values and hasattr(values[0], "__dlpack__"):
        values = list(map(as_array, values))
    return np.asarray(values, dtype)


def on_host(values: Any) -> Any:
    """A tensor or any array with DLPack as an ndarray. Anything else, such as a pandas Series, as it is."""
    return as_array(values) if hasattr(values, "__dlpack__") else values
