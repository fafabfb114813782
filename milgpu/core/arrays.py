"""From what users hold to arrays and tensors: data frames, sparse matrices, raw patches, and DLPack on any device.

No library of data frames is imported.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from milgpu.core.schema import Schema
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.limits import check_fits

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


def column_names(table: Any) -> tuple[str, ...] | None:
    """The columns of a pandas, Polars or Arrow table. As in scikit-learn, only distinct texts count as names."""
    names = tuple(table.column_names if hasattr(table, "to_batches") else getattr(table, "columns", ()))
    are_names = names and all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return names if are_names else None


def in_one_order(tables: list[Any], bag_ids: np.ndarray) -> list[Any]:
    """Bags with their columns in the order of the first, if that names them."""
    names = column_names(tables[0])
    if names is None:
        return tables
    ordered = list(tables)
    for index, table in enumerate(tables):
        own = column_names(table)
        if own is None or own == names:
            continue
        if set(own) != set(names):
            odd = listed(sorted(set(own) ^ set(names)))
            raise InputError(f"bags {bag_ids[0]} and {bag_ids[index]} must have the same columns, but one has {odd}")
        ordered[index] = table[list(names)] if hasattr(table, "iloc") else table.select(list(names))
    return ordered


def row_index(tables: Sequence[Any]) -> Any:
    """The indices of some of pandas' frames or series, end to end; None if one is something else."""
    if not all(hasattr(table, "iloc") for table in tables):
        return None
    return tables[0].index.append([table.index for table in tables[1:]])


def with_column_names(schema: Schema | None, table: Any) -> Schema:
    """`schema`, with the names of a data frame's columns unless it has its own."""
    schema = schema or Schema()
    return schema if schema.names else replace(schema, names=column_names(table))


def patches_as_rows(patches: list[Any], names: np.ndarray, schema: Schema) -> tuple[Tensor, Schema]:
    """Bags of raw patches as one float32 matrix, with no other copy; and the schema that remembers their shape."""
    shape = next(tuple(bag.shape[1:]) for bag in patches if getattr(bag, "ndim", 0) == 4)
    for name, bag in zip(names, patches, strict=True):
        if tuple(np.shape(bag)[1:]) != shape:
            raise InputError(f"bag {name} has the shape {tuple(np.shape(bag))}, but another has patches of {shape}")
    if shape[2] > max(shape[:2]) or (shape[0] in (1, 3) and shape[2] > 4):
        raise InputError(f"patches must have the shape (height, width, channels), got {shape}; put the channels last")
    sizes = list(map(len, patches))
    device = patches[0].device if isinstance(patches[0], Tensor) else "cpu"
    x = torch.empty((sum(sizes), *shape), dtype=torch.float32, device=device)
    for end, bag in zip(np.cumsum(sizes).tolist(), patches, strict=True):
        x[end - len(bag) : end] = bag if isinstance(bag, Tensor) else torch.from_numpy(np.array(bag, np.float32))
    return x.flatten(1), schema.with_options(patch_shape=list(shape))


def as_matrix(values: Any, name: str) -> Tensor:
    """A float tensor that shares the memory of `values` where it can."""
    values = from_dlpack(values)
    if scipy.sparse.issparse(values):
        check_fits(name, values.shape, 8)
    if not isinstance(values, Tensor):
        try:
            array = values.toarray() if scipy.sparse.issparse(values) else np.asarray(values)
            if array.dtype.kind == "c":
                raise TypeError("it is complex")
            dtype = np.float32 if array.dtype.kind == "f" and array.itemsize <= 4 else np.float64
            array = np.require(array, dtype, ["C", "W"])
            is_reversed = min(array.strides, default=0) < 0  # along an axis of length one, which counts as contiguous
            values = torch.from_numpy(array.copy() if is_reversed else array)
        except (TypeError, ValueError) as error:
            advice = "; milgpu.read codes a data frame's text columns" if column_names(values) else ""
            raise InputError(f"{name} is not a matrix of numbers: {error}{advice}") from error
    if values.is_complex():
        raise InputError(f"{name} is not a matrix of numbers: it is complex")
    if values.ndim > 0 and len(values) == 0:
        raise InputError(f"{name} is empty; every bag needs an instance")
    if values.ndim != 2 or values.shape[1] == 0:
        raise InputError(f"{name} has shape {tuple(values.shape)}; expected (instances, features)")
    return values if values.is_floating_point() else values.double()


def as_tensor(values: Any, name: str) -> Tensor:
    """A tensor of real numbers, of at least one dimension. It keeps the type and the memory of `values` if it can."""
    values = from_dlpack(values)
    if isinstance(values, Tensor) and not values.is_complex():
        return torch.atleast_1d(values.detach())
    try:
        array = np.atleast_1d(as_array(values))
        if array.dtype.kind in "cmM":
            raise TypeError(f"they are of the type {array.dtype}")
        # Torch cannot index unsigned integers of more than a byte, nor take the other byte order.
        is_native = array.dtype.kind in "bif" and array.itemsize <= 8
        dtype = array.dtype.name if is_native else np.int64 if array.dtype.kind == "u" else np.float64
        array = np.require(array, dtype, ["C", "W"])
        return torch.from_numpy(array.copy() if min(array.strides) < 0 else array)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of real numbers: {error}") from error


def as_coords(values: Any, sizes: np.ndarray) -> Tensor:
    """A tensor of shape (instances, 1 to 3), from what `Bags.with_coords` takes for bags of these sizes."""
    if isinstance(values, list | tuple) and values and all(getattr(part, "ndim", 0) == 2 for part in values):
        if [tuple(part.shape) for part in values] != [(size, values[0].shape[1]) for size in sizes]:
            raise InputError("a list of coords needs one matrix for each bag, with a row for each of its instances")
        values = np.concatenate(list(map(as_array, values)))
    coords = as_tensor(values, "coords")
    coords = coords[:, None] if coords.ndim == 1 else coords
    if coords.ndim != 2 or not 1 <= coords.shape[1] <= 3:
        raise InputError(f"coords has the shape {tuple(coords.shape)}; expected (instances, 1 to 3)")
    return coords
