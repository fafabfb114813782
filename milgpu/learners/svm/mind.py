"""MInD: a bag as its dissimilarities to the training bags."""

from collections.abc import Iterator, Sequence
from dataclasses import field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.segments import bag_mean
from milgpu.fitting.protocol import solved_in_groups
from milgpu.learners.base import Solution, Task, with_parameters
from milgpu.learners.svm.on_bags import BagSVM, linear_models
from milgpu.runtime.limits import check_fits
from milgpu.solvers.distances import nearest_in_sets


@with_parameters
class MInD(BagSVM):
    """A linear SVM on a bag's dissimilarity to each training bag.

    That is the paper's "meanmin": the mean, over the bag's instances, of the squared distance to the nearest instance
    of the other bag. So a bag's score is the mean of its instances'. The model holds all the training instances.

    Attributes
    ----------
    prototypes_ : ndarray of shape (instances, features)
        The scaled instances of the training bags.
    sizes_, coef_ : ndarray of shape (training bags,)
    intercept_ : float

    References
    ----------
    Cheplygina, Tax and Loog, "Multiple instance learning with bag dissimilarities", Pattern Recognition 48, 2015.
    """

    prototypes_: np.ndarray = field(init=False)
    sizes_: np.ndarray = field(init=False)
    coef_: np.ndarray = field(init=False)
    intercept_: float = field(init=False)

    def _score_instances(self, bags: Bags) -> Tensor:
        prototypes = torch.tensor(self.prototypes_).to(bags.device)
        owner = torch.from_numpy(np.arange(len(self.sizes_)).repeat(self.sizes_)).to(bags.device)
        coef = torch.tensor(self.coef_).to(bags.device)
        blocks = nearest_in_sets(bags.x, prototypes, owner, len(coef))
        return torch.cat([nearest @ coef for _, nearest in blocks]) + self.intercept_

    def _pooled(self, instance_scores: Tensor, bags: Bags) -> Tensor:
        return bag_mean(instance_scores, bags)

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        check_fits("the bags' dissimilarities", (len(bags), len(bags)), 8, "try summary_svm")
        dissimilarities = mean_min(bags)

        def solve(alike: list[Task]) -> Iterator[Solution]:
            train = alike[0].train
            embedding = dissimilarities[:, torch.from_numpy(train).to(bags.device)]
            on_host = embedding.cpu().numpy()
            models = linear_models(bags, alike, embedding, alike[0].counts(bags)[train])
            for task, (w, b) in zip(alike, models, strict=True):
                scores = on_host @ w + b
                yield Solution(scores, partial(task.learner._keep, bags, train, w, b, scores))

        return solved_in_groups(tasks, (task.train.tobytes() + task.counts(bags).tobytes() for task in tasks), solve)

    def _keep(self, bags: Bags, train: np.ndarray, w: np.ndarray, b: float, scores: np.ndarray) -> None:
        self.prototypes_ = bags.take(train).x.cpu().numpy().copy()
        self.sizes_ = bags.sizes[train]
        self.coef_ = w
        self.intercept_ = b
        self._check_collapse(scores)


def mean_min(bags: Bags) -> Tensor:
    """The dissimilarity of each bag, by row, to each bag, by column."""
    sums = bags.x.new_zeros((len(bags), len(bags)))
    owner = np.arange(len(bags)).repeat(bags.sizes)
    for rows, nearest in nearest_in_sets(bags.x, bags.x, bags.index, len(bags)):
        first = int(owner[rows.start])
        end = int(owner[rows.stop - 1]) + 1
        summing = torch.arange(first, end, device=bags.device)[:, None] == bags.index[rows]
        sums[first:end] += summing.double() @ nearest
    return sums / bags.offsets.diff()[:, None]
