"""Gärtner, Flach, Kowalczyk and Smola, "Multi-instance kernels" (ICML 2002)."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import Rule, one_of
from milgpu.core.segments import bag_sum
from milgpu.learners.base import Learner, Task, with_parameters
from milgpu.learners.kernel import KernelLearner
from milgpu.runtime.device import memory_budget
from milgpu.solvers.kernels import Gram, Kernel, KernelExpansion, Points, tile_side
from milgpu.solvers.svm import SVMSolution, solve_svm


@with_parameters
class MISMO(KernelLearner):
    """An SVM on whole bags, with the set kernel `K(A, B) = sum of k(a, b)`. An instance is a bag of one (Eq. 2).

    Except for the linear kernel, the `(bags, bags)` matrix is held whole.

    Parameters
    ----------
    normalize : divide by `sqrt(K(A, A) K(B, B))`, so that a bag's size does not set its weight.
    """

    normalize: bool = True
    _rules: ClassVar[dict[str, Rule]] = KernelLearner._rules | {"normalize": one_of(True, False)}
    _batched = KernelLearner._batched - {"kernel"}
    _score_instances = Learner._score_instances

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        tasks = [Task(self, np.arange(len(bags)))]
        (kernel,), ((gram,), solution) = self._kernels(bags, tasks), self._solve(bags, y, tasks)
        if kernel.name == "linear":
            whole = gram.expansion(solution.beta[0], solution.bias[0])
            self.expansion_ = KernelExpansion(kernel, 0 * whole.origin, whole.support, whole.coef, 0.0)
            self.intercept_ = whole.bias - float(whole.support[0] @ whole.origin)
        else:
            coef = np.repeat(solution.beta[0] / self._norms(kernel, bags).cpu().numpy(), bags.sizes)
            self.expansion_ = Gram(Points(bags.x), kernel).expansion(coef, kernel.lowered * coef.sum())
            self.intercept_ = float(solution.bias[0])
        self._check_collapse(solution.scores[0])

    def _score_bags(self, bags: Bags) -> Tensor:
        return bag_sum(self.expansion_(bags.x), bags) / self._norms(self.expansion_.kernel, bags) + self.intercept_

    def _score_tasks(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> np.ndarray:
        kernels, scores = self._kernels(bags, tasks), np.empty((len(tasks), len(bags)))
        distinct, step = list(dict.fromkeys(kernels)), max(1, memory_budget(bags.device) // 2 // (8 * len(bags) ** 2))
        for start in range(0, len(distinct), step):
            places = [place for place, kernel in enumerate(kernels) if kernel in distinct[start : start + step]]
            scores[places] = self._solve(bags, y, [tasks[place] for place in places])[1].scores
        return scores

    def _solve(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> tuple[list[Gram], SVMSolution]:
        kernels, grams = self._kernels(bags, tasks), {}
        if self.kernel == "linear":  # then it is the linear kernel of the bags' sums
            sums = bag_sum(bags.x, bags) / self._norms(kernels[0], bags)[:, None]
            grams[kernels[0]] = Gram(Points(sums), kernels[0])
        else:
            for kernel, matrix in _set_kernels(list(dict.fromkeys(kernels)), bags).items():
                if self.normalize:
                    norms = _root(matrix.diagonal())
                    matrix.div_(norms).div_(norms[:, None])
                grams[kernel] = Gram(Points(matrix), Kernel("precomputed"))
        chosen, costs = [grams[kernel] for kernel in kernels], [t.learner._costs(y, t.counts(bags)) for t in tasks]
        return chosen, solve_svm(chosen, 2 * y - 1, costs, tol=self.tol)

    def _norms(self, kernel: Kernel, bags: Bags) -> Tensor:
        if not self.normalize:
            return bags.x.new_ones(len(bags))
        if kernel.name == "linear":
            return _root(bag_sum(bags.x, bags).square().sum(1))
        if len(bags) == len(bags.x):
            return _root(kernel.paired(bags.x, bags.x) + kernel.lowered)
        shifted = (bag - bag[0] if kernel.name == "rbf" else bag for bag in bags)
        sums = [kernel.product(x, x, x.new_ones(len(x))).sum() + kernel.lowered * len(x) ** 2 for x in shifted]
        return _root(torch.stack(sums))


def _root(squares: Tensor) -> Tensor:
    """Square roots; 1 for a bag that is the origin of feature space, which then stays there."""
    return squares.masked_fill(squares <= 1e-24, 1.0).sqrt()


def _set_kernels(kernels: list[Kernel], bags: Bags) -> dict[Kernel, Tensor]:
    """For kernels of one name, in tiles whose distances or inner products they share."""
    x, side = Gram(Points(bags.x), kernels[0]).x, tile_side(bags.device)
    sizes, owner = bags.offsets.diff().double(), np.repeat(np.arange(len(bags)), bags.sizes)
    matrices = {kernel: kernel.lowered * torch.outer(sizes, sizes) for kernel in kernels}

    def tile(start: int) -> tuple[slice, slice, Tensor]:
        """Some rows, their bags, and the matrix of 0 and 1 that sums the first into the second."""
        rows = slice(start, start + side)
        first, last = int(owner[rows][0]), int(owner[rows][-1]) + 1
        return (
            rows,
            slice(first, last),
            (torch.arange(first, last, device=x.device)[:, None] == bags.index[rows]).double(),
        )

    for rows, row_bags, left in map(tile, range(0, len(x), side)):
        for columns, column_bags, right in map(tile, range(0, rows.stop, side)):
            pairs = kernels[0].pairs(x[rows], x[columns])
            for kernel, matrix in matrices.items():
                summed = left @ kernel.apply_(pairs.clone()) @ right.T
                matrix[row_bags, column_bags] += summed
                if rows != columns:
                    matrix[column_bags, row_bags] += summed.T
    return matrices
