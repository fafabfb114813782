"""miGraph: a set kernel in which a bag's near-duplicates count as one."""

from collections.abc import Iterator, Sequence
from dataclasses import field
from functools import partial

import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.segments import bag_sum
from milgpu.learners.base import Solution, Task, with_parameters
from milgpu.learners.svm.on_bags import GaussianBagSVM
from milgpu.learners.svm.set_kernels import (
    bag_matrices_that_fit,
    own_set_kernels,
    root,
    set_kernels,
    squared_distances,
    stacked_by_size,
)
from milgpu.runtime.limits import check_fits
from milgpu.solvers.distances import at_most, row_blocks
from milgpu.solvers.kernels import Gram, Kernel, KernelExpansion, Points
from milgpu.solvers.svm import SVMSolution


@with_parameters
class MIGraph(GaussianBagSVM):
    """An SVM on the kernel `K(A, B) = sum of w_a w_b k(a, b)`, divided by `sqrt(K(A, A) K(B, B))`.

    Two instances of a bag are neighbours if they lie within the mean distance between its instances, and w is one
    over the number of an instance's neighbours, itself included. So each clique counts once. The paper divides by the
    sums of the weights instead, and measures that distance through the kernel; here it is Euclidean.

    The matrix of shape (bags, bags) is held whole.

    Attributes
    ----------
    expansion_ : KernelExpansion
    intercept_ : float
        A bag's score is the weighted sum of `expansion_` over its instances, over the bag's norm, plus this.

    References
    ----------
    Zhou, Sun and Li, "Multi-instance learning by treating instances as non-i.i.d. samples", ICML 2009.
    """

    expansion_: KernelExpansion = field(init=False)
    intercept_: float = field(init=False)

    def _score_instances(self, bags: Bags) -> Tensor:
        return self.expansion_(bags.x) + self.intercept_

    def _score_bags(self, bags: Bags) -> Tensor:
        weights = clique_weights(bags)
        norms = root(own_set_kernels(self.expansion_.kernel, bags, weights))
        return bag_sum(weights * self.expansion_(bags.x), bags) / norms + self.intercept_

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        check_fits("the bags' kernel matrix", (len(bags), len(bags)), 8, "try summary_svm, or mi_smo with landmarks")
        points = Points(bags.x)
        kernels = [task.learner._kernel(points) for task in tasks]
        solutions = {}
        for kernel, matrix, shares in _normalised_matrices(list(dict.fromkeys(kernels)), bags):
            chosen = [index for index, own in enumerate(kernels) if own == kernel]
            gram = Gram(Points(matrix), Kernel("precomputed"))
            svms = self._solve([gram] * len(chosen), bags, [tasks[index] for index in chosen])
            for p, index in enumerate(chosen):
                finish = partial(tasks[index].learner._keep, bags, Gram(points, kernel), shares, svms, p)
                solutions[index] = Solution(svms.scores[p], finish)
        return [solutions[index] for index in range(len(tasks))]

    def _keep(self, bags: Bags, of_instances: Gram, shares: Tensor, svms: SVMSolution, problem: int) -> None:
        coef = svms.beta[problem].repeat(bags.sizes) * shares.cpu().numpy()
        self.expansion_ = of_instances.expansion(coef, of_instances.kernel.lowered * coef.sum())
        self.intercept_ = float(svms.bias[problem])
        self._check_collapse(svms.scores[problem])


def _normalised_matrices(kernels: list[Kernel], bags: Bags) -> Iterator[tuple[Kernel, Tensor, Tensor]]:
    """Each kernel, its matrix of the bags, and each instance's weight over its bag's norm."""
    weights = clique_weights(bags)
    at_once = bag_matrices_that_fit(bags)
    for first in range(0, len(kernels), at_once):
        for kernel, matrix in set_kernels(kernels[first : first + at_once], bags, weights).items():
            norms = root(matrix.diagonal())
            yield kernel, matrix.div_(norms).div_(norms[:, None]), weights / norms[bags.index]


def clique_weights(bags: Bags) -> Tensor:
    """One over the number of each instance's neighbours in its bag, of shape (instances,)."""
    weights = bags.x.new_empty(len(bags.x))
    for _, rows in stacked_by_size(bags):
        size = rows.shape[1]
        x = bags.x[rows]
        x = x - x.mean(1, keepdim=True)
        blocks = list(row_blocks(size, size, bags.device))
        # The distances of a large bag are computed twice, so that they are never held whole.
        total = torch.stack([_distances(x[:, block], x).sum((1, 2)) for block in blocks]).sum(0)
        radius = total[:, None, None] / max(1, size * (size - 1))
        for block in blocks:
            weights[rows[:, block]] = 1 / at_most(_distances(x[:, block], x), radius).sum(2).double()
    return weights


def _distances(a: Tensor, b: Tensor) -> Tensor:
    """Equal rows are at exactly 0, since the root would magnify the rounding of their squared distance."""
    squares = squared_distances(a, b)
    return squares.masked_fill_(squares <= 1e-12 * a.square().sum(2, keepdim=True), 0.0).sqrt_()
