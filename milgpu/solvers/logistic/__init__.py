"""L2-penalised logistic regression, plain or under a link from instances to bags, for many folds and penalties at once.

It is torch code for any device, and float64 throughout. A matrix product rounds a row by the rows beside it, and in
float32 that is enough to send a few problems of a search to another local optimum.
"""

import numpy as np
import torch
from torch import Tensor

from milgpu.runtime import monitor
from milgpu.runtime.device import memory_budget
from milgpu.solvers.logistic.ladder import solve_on_ladders
from milgpu.solvers.logistic.problems import LogisticResult, Problems
from milgpu.solvers.logistic.wide import solve_by_lbfgs

__all__ = ["LogisticResult", "Problems", "batch_size", "solve_logistic"]

MOST_FEATURES = 400  # for a dense Hessian
WEAK_C = 1e3  # from this C up, on standardised features, L-BFGS solves a problem alone
WEAK_C_ON_LADDER = 200.0  # and from this one the ladder does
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
    if size - 1 > MOST_FEATURES:
        for chosen in _batches(problems, WEAK_C, 100 * size):  # two histories of 20 vectors, and their copies
            result.put(chosen, solve_by_lbfgs(problems.take(chosen), tol, max_iter))
        return result
    with monitor.progress("logistic fits", len(problems)) as advance:
        for chosen in _batches(problems, WEAK_C_ON_LADDER, 6 * size**2):  # an inverse, and the steps to the next one
            result.put(chosen, solve_on_ladders(problems.take(chosen), tol, max_iter, advance))
    return result


def batch_size(x: Tensor, state: int = 0) -> int:
    """For how many problems the logits of the rows of x fit in memory, with `state` more numbers for each."""
    within_budget = memory_budget(x.device) // (8 * (ARRAYS * len(x) + state))
    return max(1, min(MOST_LOGITS // len(x), within_budget))


def _batches(problems: Problems, weak_c: float, state: int) -> list[np.ndarray]:
    """The indices of the problems that are solved together, if the solver keeps `state` numbers for each.

    Under a weak penalty the loss is so flat, and the way so long, that even float64's rounding changes the model. So
    each such problem is a batch by itself.
    """
    n_examples = (problems.weights > 0).cpu().numpy() @ problems.loss.examples
    C = 1 / (problems.strength * n_examples[problems.fold])  # for weights whose mean is 1
    variances = 1 / problems.ridge[problems.ridge > 0]
    spread = max(1.0, float(variances.mean())) if len(variances) else 1.0  # wide features weaken the penalty
    weak = C * spread >= weak_c * (1 - 1e-9)  # so that rounding has no say at a round value of C

    at_once = batch_size(problems.x, state)
    order = np.lexsort([-problems.strength, problems.fold])  # a batch has few folds, and so shares many rungs
    together = order[~weak[order]]
    alone = np.flatnonzero(weak)[:, None]
    return [*alone, *(together[start : start + at_once] for start in range(0, len(together), at_once))]
