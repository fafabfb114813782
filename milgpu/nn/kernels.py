"""The compiled loops of a ReLU layer with dropout, for one model on the CPU or for several. It loads numba.

They share a module because a compiled function may call only those of its own.
"""

import numpy as np

from milgpu.nn.dropout import MIXERS, SHIFT, STRIDE
from milgpu.runtime.compiling import compiled

NO_MASK = np.empty((0, 0), bool)  # stands for one that keeps every unit


@compiled()
def kept_units(keys: np.ndarray, thresholds: np.ndarray, first_unit: int, width: int) -> np.ndarray:
    """A layer's mask of shape (instances, width), as in `nn.dropout`, from each instance's key and threshold."""
    mask = np.empty((len(keys), width), np.bool_)
    units = STRIDE * np.arange(first_unit, first_unit + width)
    first, second = MIXERS
    for row in range(len(keys)):
        key = keys[row]
        threshold = thresholds[row]
        is_kept = mask[row]
        for k in range(width):
            number = key + units[k]
            number = (number ^ (number >> SHIFT)) * first
            number = (number ^ (number >> SHIFT)) * second
            is_kept[k] = number >= threshold
    return mask


@compiled(finite=False)
def activate(z: np.ndarray, bias: np.ndarray, mask: np.ndarray, scale: float) -> None:
    """Apply the bias, the ReLU and the dropout to `z`, in place."""
    zero = z.dtype.type(0)
    factor = z.dtype.type(scale)
    keep_all = np.ones(len(bias), np.bool_)
    for row in range(len(z)):
        z_row = z[row]
        kept = mask[row] if len(mask) else keep_all
        for k in range(len(z_row)):
            value = z_row[k] + bias[k]
            zeroed = (value <= 0) | (not kept[k])  # NaN passes the ReLU, as in torch
            z_row[k] = zero if zeroed else value * factor


@compiled(finite=False)
def differentiate(scale: float, h: np.ndarray, grad_h: np.ndarray, grad_z: np.ndarray, grad_bias: np.ndarray) -> None:
    """Fill `grad_z` with the gradient before the ReLU, and add to `grad_bias`."""
    zero = h.dtype.type(0)
    factor = h.dtype.type(scale)
    for row in range(len(h)):
        h_row = h[row]
        grad_h_row = grad_h[row]
        grad_z_row = grad_z[row]
        for k in range(len(grad_z_row)):
            slope = zero if h_row[k] <= 0 else factor
            grad_z_row[k] = grad_h_row[k] * slope
        for k in range(len(grad_z_row)):
            grad_bias[k] += grad_z_row[k]


@compiled(finite=False)
def grouped_forward(
    weights: np.ndarray,
    first: int,
    outputs: int,
    bounds: np.ndarray,
    scales: np.ndarray,
    mask: np.ndarray,
    x: np.ndarray,
    h: np.ndarray,
) -> None:
    """Fill `h` with the output of a layer whose rows lie in groups, each of which has a model of its own.

    Model m has the rows from `bounds[m]` to `bounds[m + 1]`, and its matrix and its bias are `weights[m, first:]`.
    Unless `scales` is empty, the layer is activated. If `h` has several columns for each of the `outputs`, they share
    its bias.
    """
    width = h.shape[1]
    blocks = width // outputs
    middle = first + width * x.shape[1]
    bias = np.empty(width, x.dtype)
    for model in range(len(weights)):
        start = bounds[model]
        stop = bounds[model + 1]
        if start == stop:
            continue
        np.dot(x[start:stop], weights[model, first:middle].reshape(width, x.shape[1]).T, h[start:stop])
        for block in range(blocks):
            for k in range(outputs):
                bias[k * blocks + block] = weights[model, middle + k] / blocks
        if len(scales):
            activate(h[start:stop], bias, mask[start:stop], scales[model])
            continue
        for row in range(start, stop):
            z = h[row]
            for k in range(width):
                z[k] += bias[k]


@compiled(finite=False)
def grouped_backward(
    weights: np.ndarray,
    gradient: np.ndarray,
    first: int,
    outputs: int,
    bounds: np.ndarray,
    scales: np.ndarray,
    x: np.ndarray,
    h: np.ndarray,
    grad_h: np.ndarray,
    grad_x: np.ndarray,
) -> None:
    """Fill that layer's columns of `gradient`, and `grad_x` unless it is empty."""
    width = h.shape[1]
    blocks = width // outputs
    middle = first + width * x.shape[1]
    shape = (width, x.shape[1])
    total = np.empty(width, x.dtype)
    scratch = np.empty((np.diff(bounds).max() if len(scales) else 0, width), x.dtype)
    for model in range(len(weights)):
        start = bounds[model]
        stop = bounds[model + 1]
        if start == stop:
            continue
        total[:] = 0
        grad_z = grad_h[start:stop]
        if len(scales):
            grad_z = scratch[: stop - start]
            differentiate(scales[model], h[start:stop], grad_h[start:stop], grad_z, total)
        else:
            for row in range(stop - start):
                grad_z_row = grad_z[row]
                for k in range(width):
                    total[k] += grad_z_row[k]
        grad_bias = gradient[model, middle : middle + outputs]
        grad_bias[:] = 0
        for block in range(blocks):
            for k in range(outputs):
                grad_bias[k] += total[k * blocks + block] / blocks
        np.dot(grad_z.T, x[start:stop], gradient[model, first:middle].reshape(shape))
        if len(grad_x):
            np.dot(grad_z, weights[model, first:middle].reshape(shape), grad_x[start:stop])
