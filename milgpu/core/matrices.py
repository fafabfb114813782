"""From what users hold, such as arrays, data frames, sparse matrices and raw patches, to matrices of features."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from milgpu.core.arrays import from_dlpack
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
