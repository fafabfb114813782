"""From what users hold, such as arrays, data frames, sparse matrices and raw patches, to matrices of features."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from milgpu.core.arrays import as_array, from_dlpack
from milgpu.core.frames import column_names
from milgpu.core.schema import Schema
from milgpu.runtime.errors import InputError
from milgpu.runtime.limits import check_fits


def with_column_names(schema: Schema | None, table: Any) -> Schema:
    """`schema`, with the names of a data frame's columns unless it has its own."""
    schema = schema or Schema()
    return schema if schema.names else replace(schema, names=column_names(table))


def patches_as_rows(patches: list[Any], names: np.ndarray, schema: Schema) -> tuple[list[Tensor], Schema]:
    """Bags of raw patches as float32 matrices, and the schema that remembers their shape."""
    shape = next(tuple(bag.shape[1:]) for bag in patches if getattr(bag, "ndim", 0) == 4)
    matrices = []
    for name, bag in zip(names, patches, strict=True):
        if tuple(np.shape(bag)[1:]) != shape:
            raise InputError(f"bag {name} has the shape {tuple(np.shape(bag))}, but another has patches of {shape}")
        values = bag.float() if isinstance(bag, Tensor) else torch.from_numpy(np.array(bag, np.float32))
        matrices.append(values.flatten(1))
    if shape[2] > max(shape[:2]) or (shape[0] in (1, 3) and shape[2] > 4):
        raise InputError(f"patches must have the shape (height, width, channels), got {shape}; put the channels last")
    return matrices, schema.with_options(patch_shape=list(shape))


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
        dtype = array.dtype.name if array.dtype.kind in "bif" else np.int64 if array.dtype.kind == "u" else np.float64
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
    if coords.isinf().any():
        row = int(coords.isinf().any(1).int().argmax())
        raise InputError(f"row {row} of coords is infinite; make it NaN if the position is unknown")
    return coords
