"""The option `landmarks`, which trades the exact kernel for its Nystroem approximation."""

import logging
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import SEED, at_least, one_of
from milgpu.fitting.protocol import shared_codes, solved_in_groups
from milgpu.learners.base import Solution, Task, parameter, with_parameters
from milgpu.learners.svm.kernel import KernelLearner
from milgpu.runtime import monitor
from milgpu.solvers.kernels import Gram, Points
from milgpu.solvers.landmarks import LandmarkGram, LandmarkSampler, problems_that_fit

log = logging.getLogger(__name__)

MANY_INSTANCES = 50_000  # an exact fit of more suggests landmarks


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
        if len(bags.x) > MANY_INSTANCES:
            n_instances = max(int(bags.sizes[task.train].sum()) for task in tasks)
            if n_instances > MANY_INSTANCES:
                log.info(
                    "an exact fit of %s instances is slow; try landmarks=500 (learner.landmarks=500)",
                    f"{n_instances:,}",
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
