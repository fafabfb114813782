"""A linear SVM on bags that are embedded by their likeness to the training data, as in MInD and MILES."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.learners.base import Task
from milgpu.learners.svm.on_bags import BagSVM
from milgpu.solvers.kernels import Gram, Kernel, Points

LinearModel = tuple[np.ndarray, float]  # w, of shape (columns,), and b


def linear_models(bags: Bags, tasks: Sequence[Task], embedding: Tensor, copies: np.ndarray) -> Iterator[LinearModel]:
    """Fit SVMs with the L2 penalty, for tasks with the same training bags and weights.

    The embedding is divided by its root mean squared distance from its centre, so that one C suits any number of
    columns. They are not scaled one by one, which would magnify those that only their own bag resembles.

    Parameters
    ----------
    bags : Bags
    tasks : sequence of Task
    embedding : tensor of shape (bags, columns)
    copies : ndarray of shape (columns,)
        How many times each column counts: the weight of the bag that it comes from.

    Yields
    ------
    w, b
        For the embedding as it was given.
    """
    learner: BagSVM = tasks[0].learner
    counts = tasks[0].counts(bags)
    shares = torch.from_numpy(counts / counts.sum()).to(bags.device)
    factors = torch.from_numpy(np.sqrt(copies)).to(bags.device)
    centre = shares @ embedding
    scaled = (embedding - centre) * factors
    radius = float(shares @ scaled.square().sum(1)) ** 0.5
    radius = radius if radius > 1e-9 else 1.0  # all the bags are alike
    scaled /= radius
    gram = Gram(Points(scaled @ scaled.T), Kernel("precomputed"))
    svms = learner._solve([gram] * len(tasks), bags, tasks)
    for beta, bias in zip(svms.beta, svms.bias, strict=True):
        w = torch.from_numpy(beta).to(bags.device) @ scaled * factors / radius
        yield w.cpu().numpy(), float(bias - float(w @ centre))
