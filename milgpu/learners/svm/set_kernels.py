"""SVMs on whole bags, with the set kernel: as it is in MI-SMO, and with weights in miGraph.

That kernel is `K(A, B) = sum of w_a w_b k(a, b)`, over the instances of two bags. By default each w is 1.
"""

from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import BOOLEAN
from milgpu.core.segments import bag_sum
from milgpu.fitting.protocol import solved_in_groups
from milgpu.learners.base import Learner, Solution, Task, parameter, with_parameters
from milgpu.learners.svm.kernel import RegressingLearner, bag_problem, check_collapse, solve_tasks
from milgpu.learners.svm.on_bags import GaussianBagSVM
from milgpu.runtime.device import memory_budget
from milgpu.runtime.limits import check_fits
from milgpu.solvers.distances import at_most, row_blocks
from milgpu.solvers.kernels import Gram, Kernel, KernelExpansion, Points, tile_side
from milgpu.solvers.landmarks import LandmarkSetGram, solve_landmark_svm
from milgpu.solvers.svm import SVMSolution


@with_parameters
class MISMO(RegressingLearner):
    """An SVM on whole bags, with the set kernel `K(A, B) = sum of k(a, b)`. An instance scores as a bag of one.

    Without landmarks, and except for the linear kernel, the matrix of shape (bags, bags) is held whole. For
    regression it is an SVR on that matrix.

    Attributes
    ----------
    intercept_ : float
        A bag's score is the sum of `expansion_` over its instances, over the bag's norm, plus this.

    References
    ----------
    Gärtner, Flach, Kowalczyk and Smola, "Multi-instance kernels", ICML 2002.
    """

    normalize: bool = parameter(
        default=True,
        allowed=BOOLEAN,
        help="Whether to divide by `sqrt(K(A, A) K(B, B))`, so that a bag's size does not set its weight.",
    )

    _score_instances = Learner._score_instances

    def _score_bags(self, bags: Bags) -> Tensor:
        sums = bag_sum(self.expansion_(bags.x), bags)
        return sums / self._norms(self.expansion_.kernel, bags) + self.intercept_

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        """Only kernels of one name share their distances or their inner products."""

        def solve(alike: list[Task]) -> list[Solution]:
            return super(MISMO, alike[0].learner).fit_batch(bags, alike)

        return solved_in_groups(tasks, (task.learner.kernel for task in tasks), solve)

    def _fit_on_landmarks(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        """The tasks share their features. A bag's norm stays exact, so the model has the form of an exact one."""
        of_instances = self._landmark_grams(bags, tasks)[0]
        gram = LandmarkSetGram(
            of_instances.points,
            of_instances.kernel,
            landmarks=of_instances.landmarks,
            coverage=of_instances.coverage,
            sizes=bags.sizes,
            norms=self._norms(of_instances.kernel, bags),
        )
        signs, costs = zip(*(bag_problem(bags, task, y) for task in tasks), strict=True)
        svms = solve_landmark_svm([gram] * len(tasks), signs, costs, tol=self.tol)
        return [
            Solution(svm.scores, partial(task.learner._keep_on_landmarks, svm.expansion, svm.scores))
            for task, svm in zip(tasks, svms, strict=True)
        ]

    def _keep_on_landmarks(self, expansion: KernelExpansion, scores: np.ndarray) -> None:
        """What makes the kernel the textbook's is summed over a bag's instances; the rest of the bias is not."""
        summed_bias = expansion.kernel.lowered * float(expansion.coef.sum())
        self.intercept_ = expansion.bias - summed_bias
        self._keep_expansion(replace(expansion, bias=summed_bias), scores)

    def _fit_exactly(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        """As many tasks are solved at a time as have matrices that fit in memory."""
        kernel_of = dict(zip(map(id, tasks), self._kernels(bags, tasks), strict=True))

        def solve_some(some: list[Task]) -> Iterator[Solution]:
            kernels = [kernel_of[id(task)] for task in some]
            grams = self._bag_grams(list(dict.fromkeys(kernels)), bags)
            problems = (bag_problem(bags, task, y) for task in some)
            svms = solve_tasks([grams[kernel] for kernel in kernels], some, problems)
            for p, task in enumerate(some):
                yield Solution(svms.scores[p], partial(task.learner._keep, bags, kernels[p], svms, p))

        return solved_in_groups(tasks, kernel_of.values(), solve_some, bag_matrices_that_fit(bags))

    def _keep(self, bags: Bags, kernel: Kernel, svms: SVMSolution, problem: int) -> None:
        beta = svms.beta[problem]
        if kernel.name == "linear":
            centred = self._linear_gram(kernel, bags).expansion(beta, svms.bias[problem])
            self.expansion_ = KernelExpansion(kernel, 0 * centred.origin, centred.support, centred.coef, 0.0)
            self.intercept_ = centred.bias - float(centred.support[0] @ centred.origin)
        else:
            coef = np.repeat(beta / self._norms(kernel, bags).cpu().numpy(), bags.sizes)
            self.expansion_ = Gram(Points(bags.x), kernel).expansion(coef, kernel.lowered * coef.sum())
            self.intercept_ = float(svms.bias[problem])
        check_collapse(self, svms.scores[problem])

    def _bag_grams(self, kernels: list[Kernel], bags: Bags) -> dict[Kernel, Gram]:
        """For each kernel between instances, the Gram matrix of the bags."""
        if self.kernel == "linear":
            return {kernels[0]: self._linear_gram(kernels[0], bags)}
        check_fits("the bags' kernel matrix", (len(bags), len(bags)), 8, "try landmarks=500, or the linear kernel")
        grams = {}
        for kernel, matrix in set_kernels(kernels, bags).items():
            if self.normalize:
                norms = root(matrix.diagonal())
                matrix.div_(norms).div_(norms[:, None])
            grams[kernel] = Gram(Points(matrix), Kernel("precomputed"))
        return grams

    def _linear_gram(self, kernel: Kernel, bags: Bags) -> Gram:
        """The linear set kernel is the linear kernel of the bags' sums."""
        return Gram(Points(bag_sum(bags.x, bags) / self._norms(kernel, bags)[:, None]), kernel)

    def _cut_folds(self, sizes: np.ndarray) -> tuple[int, int]:
        """One part, since scoring instances costs as much as a fit."""
        return 3, 1

    def _norms(self, kernel: Kernel, bags: Bags) -> Tensor:
        """`sqrt(K(A, A))` for each bag, or ones without `normalize`."""
        if not self.normalize:
            return bags.x.new_ones(len(bags))
        if kernel.name == "linear":
            return root(bag_sum(bags.x, bags).square().sum(1))
        if len(bags) == len(bags.x):
            return root(kernel.paired(bags.x, bags.x) + kernel.lowered)
        return root(own_set_kernels(kernel, bags))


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
        check_collapse(self, svms.scores[problem])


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


def root(squares: Tensor) -> Tensor:
    """Square roots; 1 for a bag that is the origin of feature space, which then stays there."""
    return squares.masked_fill(squares <= 1e-24, 1.0).sqrt()


def bag_matrices_that_fit(bags: Bags) -> int:
    """How many matrices of shape (bags, bags) may be held at once."""
    return max(1, memory_budget(bags.device) // 2 // (8 * len(bags) ** 2))


def set_kernels(kernels: list[Kernel], bags: Bags, weights: Tensor | None = None) -> dict[Kernel, Tensor]:
    """The (bags, bags) matrices of kernels of one name, in tiles whose distances or inner products they share."""
    x = Gram(Points(bags.x), kernels[0]).x
    side = tile_side(bags.device)
    bag_of_row = np.repeat(np.arange(len(bags)), bags.sizes)
    shares = bags.x.new_ones(len(x)) if weights is None else weights
    sizes = bag_sum(shares, bags)
    matrices = {kernel: kernel.lowered * torch.outer(sizes, sizes) for kernel in kernels}

    def tile(start: int) -> tuple[slice, slice, Tensor]:
        """Some rows, their bags, and the matrix that sums the rows into the bags."""
        rows = slice(start, start + side)
        own_bags = slice(int(bag_of_row[rows][0]), int(bag_of_row[rows][-1]) + 1)
        summing = torch.arange(own_bags.start, own_bags.stop, device=x.device)[:, None] == bags.index[rows]
        return rows, own_bags, summing * shares[rows]

    for rows, row_bags, left in map(tile, range(0, len(x), side)):
        for columns, column_bags, right in map(tile, range(0, rows.stop, side)):
            pairs = kernels[0].pairs(x[rows], x[columns])
            for kernel, matrix in matrices.items():
                summed = left @ kernel.apply_(pairs.clone()) @ right.T
                matrix[row_bags, column_bags] += summed
                if rows != columns:
                    matrix[column_bags, row_bags] += summed.T
    return matrices


def own_set_kernels(kernel: Kernel, bags: Bags, weights: Tensor | None = None) -> Tensor:
    """`K(A, A)` for each bag, of shape (bags,)."""
    shares = bags.x.new_ones(len(bags.x)) if weights is None else weights
    sums = bags.x.new_empty(len(bags))
    for chosen, rows in stacked_by_size(bags):
        x = bags.x[rows]
        w = shares[rows]
        if kernel.name == "rbf":  # distances keep more digits near the origin
            x = x - x[:, :1]
        if len(x) == 1:  # it may be too large for one tile
            sums[chosen] = kernel.product(x[0], x[0], w[0]) @ w[0]
        else:
            pairs = squared_distances(x, x) if kernel.name == "rbf" else x @ x.mT
            sums[chosen] = (w[:, None] @ kernel.apply_(pairs) @ w[:, :, None]).flatten()
    return sums + kernel.lowered * bag_sum(shares, bags).square()


def stacked_by_size(bags: Bags) -> Iterator[tuple[Tensor, Tensor]]:
    """Bags of one size, as many as fill a tile: their indices, and their rows, of shape (those bags, size)."""
    side = tile_side(bags.device)
    for size in np.unique(bags.sizes).tolist():
        alike = np.flatnonzero(bags.sizes == size)
        at_once = max(1, side**2 // (size * max(size, bags.n_features)))
        for first in range(0, len(alike), at_once):
            chosen = alike[first : first + at_once]
            rows = bags.rows_of(chosen).reshape(len(chosen), size)
            yield torch.from_numpy(chosen).to(bags.device), torch.from_numpy(rows).to(bags.device)


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Of shape (bags, m, n), for `a` of shape (bags, m, features) and `b` of shape (bags, n, features)."""
    return (a.square().sum(2)[:, :, None] + b.square().sum(2)[:, None] - 2 * a @ b.mT).clamp_min_(0)
