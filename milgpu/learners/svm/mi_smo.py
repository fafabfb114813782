"""An SVM on whole bags, with the set kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import BOOLEAN
from milgpu.core.segments import bag_sum
from milgpu.fitting.protocol import solved_in_groups
from milgpu.learners.base import Learner, Solution, Task, parameter, with_parameters
from milgpu.learners.svm.regression import RegressingLearner, in_own_units
from milgpu.learners.svm.set_kernels import bag_matrices_that_fit, own_set_kernels, root, set_kernels
from milgpu.runtime.limits import check_fits
from milgpu.solvers.kernels import Gram, Kernel, KernelExpansion, Points
from milgpu.solvers.landmarks import LandmarkSetGram, solve_landmark_svm
from milgpu.solvers.svm import SVMSolution, solve_svm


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
        svms = solve_landmark_svm([gram] * len(tasks), *_signs_and_costs(bags, y, tasks), tol=self.tol)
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
        def solve(grams: list[Gram], some: list[Task]) -> SVMSolution:
            return solve_svm(grams, *_signs_and_costs(bags, y, some), tol=self.tol)

        return self._fit_on_set_kernels(bags, tasks, solve)

    def _regress(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        def solve(grams: list[Gram], some: list[Task]) -> SVMSolution:
            codes = [task.codes(bags) for task in some]
            return in_own_units(self._solve_svrs(grams, some, codes, [task.counts(bags) for task in some]), some)

        return self._fit_on_set_kernels(bags, tasks, solve)

    def _fit_on_set_kernels(
        self, bags: Bags, tasks: Sequence[Task], solve: Callable[[list[Gram], list[Task]], SVMSolution]
    ) -> list[Solution]:
        """`solve` gets as many tasks at a time as have matrices that fit in memory."""
        kernel_of = dict(zip(map(id, tasks), self._kernels(bags, tasks), strict=True))

        def solve_some(some: list[Task]) -> list[Solution]:
            kernels = [kernel_of[id(task)] for task in some]
            grams = self._bag_grams(list(dict.fromkeys(kernels)), bags)
            svms = solve([grams[kernel] for kernel in kernels], some)
            return [
                Solution(svms.scores[p], partial(task.learner._keep, bags, kernels[p], svms, p))
                for p, task in enumerate(some)
            ]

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
        self._check_collapse(svms.scores[problem] / self.target_.units[1])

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


def _signs_and_costs(bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each task, the bags' labels as -1 and +1, and their C."""
    codes = [task.codes(bags, y) for task in tasks]
    costs = [task.learner._costs(own, task.counts(bags)) for task, own in zip(tasks, codes, strict=True)]
    return [2.0 * own - 1 for own in codes], costs
