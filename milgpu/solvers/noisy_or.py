"""One noisy-OR problem in NumPy arrays, as earlier releases took it. New code uses `milgpu.solvers.logistic`."""

import numpy as np
import torch

from milgpu.core.bags import Bags
from milgpu.solvers.logistic import Problems, solve_logistic
from milgpu.solvers.logistic.losses import NoisyOrLoss


def fit_noisy_or(
    z: np.ndarray,
    sizes: np.ndarray,
    positive: np.ndarray,
    weights: np.ndarray,
    penalty: np.ndarray,
    theta: np.ndarray,
    tol: float,
    max_iter: int,
) -> tuple[np.ndarray, float]:
    """Minimise `weights . loss + penalty . theta^2`, where `loss` is each bag's negative log-likelihood.

    Parameters
    ----------
    z : ndarray of shape (instances, size)
        The design matrix. The rows of a bag are adjacent.
    sizes : int ndarray of shape (bags,)
    positive : bool ndarray of shape (bags,)
    weights : ndarray of shape (bags,)
    penalty : ndarray of shape (size,)
    theta : ndarray of shape (size,)
        The starting point.
    tol : float
        Stop once no entry of the gradient exceeds this.
    max_iter : int

    Returns
    -------
    theta : ndarray of shape (size,)
    gradient_norm : float
        The largest absolute entry of the gradient at `theta`.
    """
    x, ridge, weighting, start = (torch.tensor(array, dtype=torch.float64) for array in (z, penalty, weights, theta))
    loss = NoisyOrLoss(Bags(x, sizes), positive)
    problems = Problems(x, loss, ridge, weighting[None], start[None], fold=np.array([0]), strength=np.array([2.0]))
    result = solve_logistic(problems, tol, max_iter)
    return result.theta[0].numpy(), float(result.gradient_norm[0])
