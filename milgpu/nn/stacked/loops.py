"""The compiled loops of `RaggedLayout`. A model's weights are a row of `weights`, and its rows lie within `bounds`."""

import numpy as np

from milgpu.runtime.compiling import compiled


@compiled(finite=False)
def forward(
    weights: np.ndarray,
    first: int,
    outputs: int,
    bounds: np.ndarray,
    scales: np.ndarray,
    mask: np.ndarray,
    x: np.ndarray,
    h: np.ndarray,
) -> None:
    """Fill `h` with a layer's output. If it has several columns for each of the `outputs`, they share its bias."""
    zero = x.dtype.type(0)
    width = h.shape[1]
    blocks = width // outputs
    middle = first + width * x.shape[1]
    bias = np.empty(width, x.dtype)
    keep_all = np.ones(width, np.bool_)
    for model in range(len(weights)):
        start = bounds[model]
        stop = bounds[model + 1]
        if start == stop:
            continue
        np.dot(x[start:stop], weights[model, first:middle].reshape(width, x.shape[1]).T, h[start:stop])
        for block in range(blocks):
            for k in range(outputs):
                bias[k * blocks + block] = weights[model, middle + k] / blocks
        if len(scales) == 0:
            for row in range(start, stop):
                z = h[row]
                for k in range(width):
                    z[k] += bias[k]
            continue
        scale = x.dtype.type(scales[model])
        for row in range(start, stop):
            z = h[row]
            kept = mask[row] if len(mask) else keep_all
            for k in range(width):
                value = z[k] + bias[k]
                zeroed = (value <= 0) | (not kept[k])  # NaN passes the ReLU, as in torch
                z[k] = zero if zeroed else value * scale


@compiled(finite=False)
def backward(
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
    """Fill the layer's columns of `gradient`, and `grad_x` unless it is empty."""
    zero = x.dtype.type(0)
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
        grad_z = grad_h[start:stop]
        if len(scales):
            scale = x.dtype.type(scales[model])
            grad_z = scratch[: stop - start]
            for row in range(stop - start):
                h_row = h[start + row]
                grad_h_row = grad_h[start + row]
                grad_z_row = grad_z[row]
                for k in range(width):
                    grad_z_row[k] = grad_h_row[k] * (zero if h_row[k] <= 0 else scale)
        total[:] = 0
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


@compiled(finite=False)
def gate(t: np.ndarray, g: np.ndarray, hidden: np.ndarray) -> None:
    """Fill `hidden` with `tanh(v) * sigmoid(u)`, from `t = tanh(v)` and `g = tanh(u / 2)`. All are flat."""
    half = t.dtype.type(0.5)
    for k in range(len(t)):
        hidden[k] = t[k] * (half + half * g[k])


@compiled(finite=False)
def gate_backward(t: np.ndarray, g: np.ndarray, grad_hidden: np.ndarray) -> None:
    """Overwrite `t` and `g` with the gradients of `v` and `u`."""
    one = t.dtype.type(1)
    half = t.dtype.type(0.5)
    for k in range(len(t)):
        tanh = t[k]
        sigmoid = half + half * g[k]
        shared = grad_hidden[k] * sigmoid
        t[k] = shared * (one - tanh * tanh)
        g[k] = shared * (one - sigmoid) * tanh
