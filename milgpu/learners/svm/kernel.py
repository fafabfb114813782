"""The bases of the kernel learners: scikit-learn's parameters, the option `landmarks`, and regression as an SVR."""

import logging
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import CLASS_WEIGHT, NOT_NEGATIVE, NUMBER, POSITIVE, SEED, at_least, one_of
from milgpu.core.spaces import Range
from milgpu.core.targets import Regression
from milgpu.fitting.constancy import warn_if_collapsed
from milgpu.fitting.protocol import shared_codes, solved_in_groups
from milgpu.learners.base import Capabilities, Learner, Solution, Task, parameter, with_parameters
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError
from milgpu.solvers.kernels import KERNELS, Gram, Kernel, KernelExpansion, Points
from milgpu.solvers.landmarks import LandmarkGram, LandmarkSampler, problems_that_fit
from milgpu.solvers.svm import SVMSolution, solve_svm
from milgpu.solvers.svm.batch import LEAST_RANGE, AnyGram
from milgpu.solvers.svm.regression import solve_svr

MOST_FOR_ALL_FOLDS = 10_000  # instances
MANY_INSTANCES = 50_000  # an exact fit of more suggests landmarks
C_HELP = "The cost of a unit of slack. A lower one regularises more."
CLASS_WEIGHT_HELP = 'Multiplies C for each class. "balanced" evens out the two classes.'
EPSILON_HELP = "For regression, the error that costs nothing, in standard deviations of the training labels."

log = logging.getLogger(__name__)


@with_parameters
class KernelLearner(Learner):
    """The base of the kernel learners. Its parameters mean what they do in `sklearn.svm.SVC`, on the scaled features.

    A subclass defines `fit_batch`.

    Attributes
    ----------
    expansion_ : KernelExpansion
        The support vectors, their coefficients and the bias.
    """

    # The ranges are those of Doran and Ray (2014).
    kernel: str = parameter(default="rbf", allowed=one_of(*KERNELS), help="The kernel between two instances.")
    gamma: float | str = parameter(
        default="scale",
        allowed=POSITIVE | one_of("scale", "auto"),
        search=Range(1e-6, 10.0, log=True),
        help='The coefficient of the "rbf" and "poly" kernels. "auto" is 1 / features, and "scale" divides that by '
        "the variance of all feature values.",
    )
    C: float = parameter(default=1.0, kw_only=False, allowed=POSITIVE, search=Range(1e-2, 1e5, log=True), help=C_HELP)
    degree: int = parameter(default=3, allowed=at_least(1), help='The degree of the "poly" kernel.')
    coef0: float = parameter(default=0.0, allowed=NUMBER, help='The constant term of the "poly" kernel.')
    class_weight: dict[Any, float] | str | None = parameter(default=None, allowed=CLASS_WEIGHT, help=CLASS_WEIGHT_HELP)
    tol: float = parameter(default=1e-3, allowed=POSITIVE, help="The optimality gap at which the SVM solver stops.")
    expansion_: KernelExpansion = field(init=False)

    capabilities = Capabilities(
        weights=True,
        batched=("C", "kernel", "gamma", "degree", "coef0", "class_weight"),
        concurrent=True,
    )

    def _cut_folds(self, sizes: np.ndarray) -> tuple[int, int]:
        """The folds are cheap for as long as they share a stored kernel matrix with the model."""
        shares_matrix = sizes.sum() <= MOST_FOR_ALL_FOLDS and not getattr(self, "landmarks", None)
        return 3, 3 if shares_matrix else 1

    def _slopes(self) -> np.ndarray | None:
        expansion = getattr(self, "expansion_", None)
        return expansion.coef @ expansion.support if expansion and self.kernel == "linear" else None

    def _score_instances(self, bags: Bags) -> Tensor:
        return self.expansion_(bags.x)

    def _kernels(self, bags: Bags, tasks: Sequence[Task]) -> list[Kernel]:
        """Each task's kernel."""
        variance = float(bags.x.var(correction=0))
        named_gammas = {"auto": 1 / bags.n_features, "scale": 1 / (bags.n_features * variance) if variance > 0 else 1.0}
        return [task.learner._kernel(named_gammas) for task in tasks]

    def _kernel(self, named_gammas: dict[str, float]) -> Kernel:
        """A kernel has none of the parameters that it ignores, so that equal kernels share a matrix."""
        if self.kernel == "linear":
            return Kernel("linear")
        gamma = named_gammas[self.gamma] if isinstance(self.gamma, str) else float(self.gamma)
        if self.kernel == "rbf":
            return Kernel("rbf", gamma)
        return Kernel("poly", gamma, int(self.degree), float(self.coef0))

    def _grams(self, bags: Bags, tasks: Sequence[Task], x: Tensor | None = None) -> list[Gram]:
        """Each task's Gram matrix, over the instances unless `x` has other points."""
        points = Points(bags.x if x is None else x)
        return [Gram(points, kernel) for kernel in self._kernels(bags, tasks)]

    def _costs(self, y: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The solver's C for each of the examples with labels `y` that count `counts` times each."""
        return svm_problem(self, y, counts)[1]

    def _keep_svm(self, gram: AnyGram, svms: SVMSolution, problem: int) -> None:
        """Take one SVM of a batch as the model."""
        self._keep_expansion(gram.expansion(svms.beta[problem], svms.bias[problem]), svms.scores[problem])

    def _keep_expansion(self, expansion: KernelExpansion, scores: np.ndarray) -> None:
        """Take a decision function as the model. `scores` are those of the pool, or their `extremes`."""
        self.expansion_ = expansion
        check_collapse(self, scores)

    def _check_scores(self, bags: Bags, train: np.ndarray) -> None:
        """`check_collapse` has judged the solver's own scores."""


def check_collapse(model: Any, scores: np.ndarray) -> None:
    """Warn if an SVM's solution is w = 0, as far as the solver can tell."""
    warn_if_collapsed(model, scores / model.target_.units[1], 2 * LEAST_RANGE * model.tol)


def extremes(scores: np.ndarray) -> np.ndarray:
    """The lowest and the highest score: all that a fit that waits to become a model must keep of them."""
    return np.array([scores.min(), scores.max()])


@with_parameters
class LandmarkLearner(KernelLearner):
    """A kernel learner that can work on landmarks. A subclass defines `_fit_exactly` and `_fit_on_landmarks`."""

    landmarks: int | None = parameter(
        default=None,
        allowed=at_least(1) | one_of(None),
        help="Approximate the kernel through this many training instances (Nystroem), so that time is linear in the "
        "number of instances. The hinge is then smoothed, by less with a lower tol. None is the exact SVM.",
    )
    random_state: int | None = parameter(default=0, allowed=SEED, help="Draws the landmarks.")

    capabilities = KernelLearner.capabilities.extended(batched=["random_state"])

    def _unused_parameters(self) -> tuple[str, ...]:
        return ("random_state",) if self.landmarks is None else ()

    def _fit_exactly(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        """`fit_batch` without landmarks. `y` has the tasks' `shared_codes`."""
        raise NotImplementedError

    def _fit_on_landmarks(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        """Likewise for as many tasks as share their landmarks, and fit in memory."""
        raise NotImplementedError

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        y = shared_codes(bags, tasks)
        if self.landmarks is None:
            if self.target_.is_categorical:
                self._suggest_landmarks(bags, tasks)
            return self._fit_exactly(bags, y, tasks)
        at_once = problems_that_fit(len(bags.x), self.landmarks, bags.device)

        def solve(sharing: list[Task]) -> Iterator[Solution]:
            for first in range(0, len(sharing), at_once):
                solutions = self._fit_on_landmarks(bags, y, sharing[first : first + at_once])
                advance(len(solutions))
                yield from solutions

        with monitor.progress("fits on landmarks", len(tasks)) as advance:
            return solved_in_groups(tasks, (_features_key(bags, task) for task in tasks), solve)

    def _suggest_landmarks(self, bags: Bags, tasks: Sequence[Task]) -> None:
        n_instances = max(int(bags.sizes[task.train].sum()) for task in tasks)
        if n_instances > MANY_INSTANCES:
            log.info(
                "an exact fit of %s instances is slow; try landmarks=500 (learner.landmarks=500)", f"{n_instances:,}"
            )

    def _grams(self, bags: Bags, tasks: Sequence[Task], x: Tensor | None = None) -> list[Gram]:
        if self.landmarks is None:
            return super()._grams(bags, tasks, x)
        return list(self._landmark_grams(bags, tasks, x))

    def _landmark_grams(self, bags: Bags, tasks: Sequence[Task], x: Tensor | None = None) -> list[LandmarkGram]:
        """Each task's Gram matrix, with landmarks from its own training bags. `x` begins with the instances."""
        assert self.landmarks is not None
        points = Points(bags.x if x is None else x)
        shared: dict[Hashable, LandmarkGram] = {}
        grams = []
        for task, kernel in zip(tasks, self._kernels(bags, tasks), strict=True):
            key = _features_key(bags, task)
            if key not in shared:
                sampler = LandmarkSampler(bags.x, task.learner.random_state)
                landmarks, coverage = sampler.draw(bags.rows_of(_drawn_from(bags, task)), self.landmarks)
                shared[key] = LandmarkGram(points, kernel, landmarks=landmarks, coverage=coverage)
            grams.append(shared[key])
        return grams


def _drawn_from(bags: Bags, task: Task) -> np.ndarray:
    """The bags that give a task's landmarks. The folds for a model's cuts take the model's, and share its features."""
    return np.arange(len(bags)) if task.learner._is_inner_fold else task.train


def _features_key(bags: Bags, task: Task) -> Hashable:
    """Tasks with the same key have the same landmarks and features."""
    kernel = task.learner._kernel({"auto": -1.0, "scale": -2.0})  # stand-ins, which save a pass over the instances
    return kernel, task.learner.random_state, np.sort(_drawn_from(bags, task)).tobytes()


@with_parameters
class RegressingLearner(LandmarkLearner):
    """A kernel learner that takes `target="regression"`."""

    epsilon: float = parameter(default=0.1, allowed=NOT_NEGATIVE, help=EPSILON_HELP)

    capabilities = LandmarkLearner.capabilities.extended([Regression], ["epsilon"], same_labels=False)

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        if self.landmarks is not None and not self.target_.is_categorical:
            raise InputError("landmarks are for classes; for regression leave them out, or use milr or abmil")
        return super().fit_batch(bags, tasks)


def svm_problem(learner: Any, codes: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The labels of some examples, as -1 and +1 or in standard units, and their C, which is 0 if they are held out."""
    target = learner.target_
    if target.is_categorical:
        return 2.0 * codes - 1, (learner.C * target.class_weights(learner.class_weight, codes, counts))[codes] * counts
    target.refuse_class_weight(learner.class_weight)
    return np.where(counts > 0, target.standardised(codes), 0.0), learner.C * counts


def solve_tasks(
    grams: Sequence[Gram], tasks: Sequence[Task], problems: Iterable[tuple[np.ndarray, np.ndarray]]
) -> SVMSolution:
    """Each task's SVM, given its `svm_problem`. For regression it is an SVR, in the labels' own units."""
    learner = tasks[0].learner
    y, costs = map(list, zip(*problems, strict=True))
    if learner.target_.is_categorical:
        return solve_svm(grams, y, costs, tol=learner.tol)
    epsilon = np.array([task.learner.epsilon for task in tasks], np.float64)
    svrs = solve_svr(grams, np.array(y), np.array(costs), epsilon, tol=learner.tol)
    means, deviations = np.array([task.learner.target_.units for task in tasks]).T
    return replace(
        svrs,
        beta=svrs.beta * deviations[:, None],
        bias=svrs.bias * deviations + means,
        scores=svrs.scores * deviations[:, None] + means[:, None],
    )


def bag_problem(bags: Bags, task: Task, y: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """A task's `svm_problem` with one example for each bag. The held-out bags have their codes from `y`."""
    return svm_problem(task.learner, task.codes(bags, y), task.counts(bags))
