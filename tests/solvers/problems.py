"""Small SVM problems, and checks of a solution that do not use the solver's own kernels."""

import numpy as np
import torch
from sklearn.metrics.pairwise import pairwise_kernels

from milgpu.solvers.kernels import Kernel, Points
from milgpu.solvers.svm import _checked_batch
from milgpu.solvers.svm.gpu.state import Part, Request

KERNELS = [Kernel("rbf", 0.3), Kernel("linear"), Kernel("poly", 0.2, 3, 1.0)]


def noisy(n=300, d=5, seed=0, device="cpu"):
    """Rows away from the origin, their noisy labels, and the rows as `Points`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d)) + 0.5
    y = np.where(x[:, 0] + x[:, 1] ** 2 + rng.normal(size=n) > 1.5, 1.0, -1.0)
    return x, y, Points(torch.tensor(x).to(device))


def whole_part(grams, y, C, memory=None):
    """All the problems of a request to the GPU back end, which starts from zero."""
    batch = _checked_batch(grams, y, C, 1e-3)
    request = Request(batch, 0 * batch.y, 1e-3, memory, lambda done: None, None)
    return Part(request, np.arange(len(grams)))


def settings(kernel):
    """The arguments that give scikit-learn the same kernel."""
    return {"kernel": kernel.name, "gamma": kernel.gamma, "degree": kernel.degree, "coef0": kernel.coef0}


def matrix(kernel, x):
    """The textbook Gram matrix, from scikit-learn."""
    return pairwise_kernels(x, metric=kernel.name, filter_params=True, **settings(kernel))


def dual(gram, y, beta):
    """The dual objective, which the solver minimises."""
    return beta @ gram @ beta / 2 - y @ beta


def check_optimal(gram, y, costs, beta, tol=1e-3):
    """The KKT conditions, from a matrix that the solver has not seen."""
    alpha = y * beta
    f = y - gram @ beta
    assert (alpha >= 0).all()
    assert (alpha <= costs).all()
    assert abs(beta.sum()) < 1e-9 * (1 + np.abs(beta).max())
    can_rise = np.where(y > 0, alpha < costs, alpha > 0)
    can_fall = np.where(y > 0, alpha > 0, alpha < costs)
    assert f[can_rise].max() - f[can_fall].min() < tol
