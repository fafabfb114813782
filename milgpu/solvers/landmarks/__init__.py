"""The SVM solver for Gram matrices with landmarks: a linear SVM on Nystroem features, in the primal, on any device.

`nystroem.py` draws the landmarks, makes the feature map, and computes the features in blocks.
`newton.py` states the problem and solves it, and `working_sets.py` spares it most of the examples where it can.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

from milgpu.runtime.device import memory_budget
from milgpu.solvers.landmarks.nystroem import LandmarkGram, LandmarkSampler, LandmarkSetGram, PointFeatures
from milgpu.solvers.landmarks.working_sets import LandmarkSVM, Problem, solve_together
from milgpu.solvers.svm.batch import AnyGram

__all__ = [
    "LandmarkGram",
    "LandmarkSVM",
    "LandmarkSampler",
    "LandmarkSetGram",
    "problems_that_fit",
    "solve_landmark_svm",
]

# The shares of the memory budget.
STORED_SHARE = 1 / 2  # the features of the points
WORKING_SHARE = 1 / 8  # a copy of those of a working set
VECTORS_SHARE = 1 / 8  # what each problem has of its own
VECTORS_PER_PROBLEM = 16

LEAST_FOR_FLOAT32 = 2**20  # values in the matrix of features


def solve_landmark_svm(
    grams: Sequence[AnyGram],
    y: Sequence[np.ndarray],
    C: Sequence[np.ndarray],
    *,
    start: Sequence[LandmarkSVM | None] | None = None,
    tol: float = 1e-3,
    cache: dict[LandmarkGram, PointFeatures] | None = None,
) -> list[LandmarkSVM]:
    """Solve one soft-margin SVM with a smoothed hinge for each entry of `grams`, on the device of their points.

    Parameters
    ----------
    grams : sequence of LandmarkGram, or of MixedGram over one
        One for each problem. Problems with the same `LandmarkGram` share its features.
    y : sequence of ndarray of shape (examples,)
        -1 or +1.
    C : sequence of ndarray of shape (examples,)
        The cost of each example's slack. Zero holds an example out.
    start : sequence of LandmarkSVM or None, optional
        Warm starts: solutions on the same `LandmarkGram`.
    tol : float, default 1e-3
        Sets the accuracy of the scores, and the smoothing: see `LandmarkGram.smoothing`.
    cache : dict, optional
        Empty at first. It keeps the features of the last Gram matrix for the next call.

    Returns
    -------
    list of LandmarkSVM

    Warns
    -----
    ConvergenceWarning
        If a problem runs out of steps.
    """
    problems = [Problem(*arguments, tol) for arguments in zip(grams, y, C, start or [None] * len(grams), strict=True)]
    by_base: dict[LandmarkGram, list[Problem]] = {}
    for problem in problems:
        by_base.setdefault(problem.base, []).append(problem)
    cache = {} if cache is None else cache
    for base, alike in by_base.items():
        _cache_features(base, max(problem.costs.max() for problem in alike), tol, cache)
        device = base.points.x.device
        memory = int(WORKING_SHARE * memory_budget(device))
        at_once = problems_that_fit(len(base), len(base.landmarks), device)
        for first in range(0, len(alike), at_once):
            solve_together(alike[first : first + at_once], cache[base], memory)
    unconverged = sum(not problem.solution.converged for problem in problems)
    if unconverged:
        message = f"{unconverged} of {len(problems)} SVMs on landmarks did not converge; lower C, or raise tol"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return [problem.solution for problem in problems]


def problems_that_fit(n: int, landmarks: int, device: torch.device) -> int:
    """How many problems of n examples the memory budget lets advance together; at least one."""
    problem_bytes = 8 * (VECTORS_PER_PROBLEM * n + 2 * min(landmarks, n) ** 2)
    return max(1, int(VECTORS_SHARE * memory_budget(device)) // problem_bytes)


def _cache_features(
    gram: LandmarkGram, largest_cost: float, tol: float, cache: dict[LandmarkGram, PointFeatures]
) -> None:
    """Make `cache` hold this Gram matrix's features alone: in float32 if they are many, and that is precise enough."""
    feature_map = cache[gram].map if gram in cache else gram.feature_map()
    error = largest_cost * np.sqrt(len(gram)) * feature_map.float32_error
    is_large = len(gram) * len(feature_map) >= LEAST_FOR_FLOAT32
    dtype = torch.float32 if is_large and error <= tol and not isinstance(gram, LandmarkSetGram) else torch.float64
    if gram not in cache or cache[gram].dtype.itemsize < dtype.itemsize:
        cache.clear()
        memory = int(STORED_SHARE * memory_budget(gram.points.x.device))
        cache[gram] = PointFeatures(gram, feature_map, dtype, memory)
