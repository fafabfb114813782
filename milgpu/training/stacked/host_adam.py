"""`StackedAdam` on the CPU, in one compiled pass over the weights. It loads numba."""

import numpy as np
from torch import Tensor

from milgpu.runtime.compiling import compiled
from milgpu.training.stacked.adam import EPSILON, StackedAdam


class HostAdam(StackedAdam):
    """`StackedAdam` for contiguous tensors on the CPU."""

    def step(self, gradient: Tensor, coefficients: Tensor) -> None:
        tensors = (self.weights, gradient, self.means, self.squares, coefficients)
        _update(EPSILON, *(tensor.numpy() for tensor in tensors))


@compiled(finite=False)
def _update(
    epsilon: float,
    weights: np.ndarray,
    gradients: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    coefficients: np.ndarray,
) -> None:
    floor = weights.dtype.type(epsilon)
    for model in range(len(weights)):
        weight_decay, mean_share, square_share, step_size, correction = coefficients[:, model, 0]
        if mean_share == 0:
            continue
        w = weights[model]
        g = gradients[model]
        m = means[model]
        v = squares[model]
        for k in range(len(w)):
            gradient = g[k] + weight_decay * w[k]
            mean = m[k] + mean_share * (gradient - m[k])
            square = v[k] + square_share * (gradient * gradient - v[k])
            m[k] = mean
            v[k] = square
            w[k] -= step_size * mean / (np.sqrt(square) * correction + floor)
