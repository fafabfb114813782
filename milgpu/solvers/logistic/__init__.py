"""L2-penalised logistic regression, plain or under a link from instances to bags, for many folds and penalties at once.

It is torch code for any device, and float64 throughout. A matrix product rounds a row by the rows beside it, and in
float32 that is enough to send a few problems of a search to another local optimum.
"""

import numpy as np
import torch

from milgpu.runtime import monitor
from milgpu.runtime.device import memory_budget
from milgpu.solvers.logistic.ladder import solve_on_ladders
from milgpu.solvers.logistic.problems import LogisticResult, Problems
from milgpu.solvers.logistic.wide import is_weak, solve_by_lbfgs

__all__ = ["LogisticResult", "Problems", "solve_logistic"]

MOST_FEATURES = 400  # for a dense Hessian
MOST_LOGITS = 2**23  # instances times problems in one batch
ARRAYS = 10  # of that size in an evaluation


@torch.no_grad()
def solve_logistic(problems: Problems, tol: float, max_iter: int) -> LogisticResult:
    """Minimise each problem, in batches that fit the memory budget.

    Parameters
    ----------
    problems : Problems
    tol : float
        A problem has converged once no entry of its gradient exceeds this, or once the decrease still to be had is
        below rounding.
    max_iter : int
        The limit on each problem's iterations, those that give its warm start included.

    Returns
    -------
    LogisticResult
    """
    result = LogisticResult.empty(problems)
    size = problems.x.shape[1]
    order = np.lexsort([-problems.strength, problems.fold])  # so that a batch has few folds, and shares their rungs
    if size - 1 > MOST_FEATURES:
        weak = is_weak(problems)[order]
        history = 100 * size  # two arrays of 20 vectors, and their copies
        for chosen in [*order[weak, None], *_batches(problems, order[~weak], history)]:
            result.put(chosen, solve_by_lbfgs(problems.take(chosen), tol, max_iter))
        return result
    with monitor.progress("logistic fits", len(problems)) as advance:
        for chosen in _batches(problems, order, 5 * size**2):  # an inverse Hessian, and the steps to the next one
            result.put(chosen, solve_on_ladders(problems.take(chosen), tol, max_iter, advance))
    return result


def _batches(problems: Problems, order: np.ndarray, state: int) -> list[np.ndarray]:
    """Runs of `order` that fit in memory, if the solver keeps `state` numbers for each problem."""
    n = len(problems.x)
    within_budget = memory_budget(problems.x.device) // (8 * (ARRAYS * n + state))
    at_once = max(1, min(MOST_LOGITS // n, within_budget))
    return [order[start : start + at_once] for start in range(0, len(order), at_once)]
