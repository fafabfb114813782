"""L2-penalised logistic regression, plain or under a link from instances to bags, for many folds and penalties at once.

It is torch code for any device, and float64 throughout. A matrix product rounds a row by the rows beside it, and in
float32 that is enough to send a few problems of a search to another local optimum.

`fit_sigmoid` is the case of one feature, a model's score, which SciPy solves.
"""

import numpy as np
import torch
from scipy import optimize
from scipy.special import expit, log_expit, logit
from torch import Tensor

from milgpu.core.sparse import SparseMatrix
from milgpu.runtime import monitor
from milgpu.runtime.device import memory_budget
from milgpu.solvers.lbfgs import minimize
from milgpu.solvers.logistic.path import solve_along_paths
from milgpu.solvers.logistic.problems import LogisticResult, Problems, penalised

__all__ = ["LogisticResult", "Problems", "batch_size", "fit_sigmoid", "solve_logistic"]

MOST_FEATURES = 400  # for a dense Hessian
WEAK_C = 1e3  # from this C up, on standardised features, L-BFGS solves a problem alone
WEAK_C_ON_PATH = 200.0  # and from this one BFGS does, along its regularisation path
MOST_LOGITS = 2**23  # instances times problems in one batch
ARRAYS = 10  # of that size in an evaluation

LEAST_SLOPE = 1e-3  # in log odds for each standard deviation of the scores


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
    if size - 1 > MOST_FEATURES or isinstance(problems.x, SparseMatrix):
        for chosen in _batches(problems, WEAK_C, 100 * size):  # two histories of 20 vectors, and their copies
            result.put(chosen, _solve_by_lbfgs(problems.take(chosen), tol, max_iter))
        return result
    with monitor.progress("logistic fits", len(problems)) as advance:
        for chosen in _batches(problems, WEAK_C_ON_PATH, 6 * size**2):  # an inverse, and the steps to the next one
            result.put(chosen, solve_along_paths(problems.take(chosen), tol, max_iter, advance))
    return result


def batch_size(x: Tensor | SparseMatrix, state: int = 0) -> int:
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
    order = np.lexsort([-problems.strength, problems.fold])  # a batch has few folds, and so shares many stages
    together = order[~weak[order]]
    alone = np.flatnonzero(weak)[:, None]
    return [*alone, *(together[start : start + at_once] for start in range(0, len(together), at_once))]


def _solve_by_lbfgs(problems: Problems, tol: float, max_iter: int) -> LogisticResult:
    """Solve problems as one batch from a cold start, where they have too many features for a dense Hessian."""
    device = problems.x.device
    fold = torch.tensor(problems.fold).to(device)
    penalties = torch.tensor(problems.strength).to(device)[:, None] * problems.ridge

    def objective(theta: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
        loss, gradient = problems.loss_and_gradient(theta, problems.weights[fold[active]])
        return penalised(loss, gradient, theta, penalties[active])

    found = minimize(objective, problems.start[fold], tol=tol, max_iter=max_iter, with_gradient=True)
    return LogisticResult(
        found.x, found.gradient_norm.cpu().numpy(), found.iterations.cpu().numpy(), found.converged.cpu().numpy()
    )


def fit_sigmoid(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Platt's scaling: the straight line from held-out scores to log odds that has the least log loss.

    The labels are drawn toward one half by Laplace's rule, so that scores which part the classes still give a finite
    slope. The slope is positive, so no ranking is turned round; scores that say nothing give nearly the base rate.

    Parameters
    ----------
    scores, is_positive, weights : ndarray of shape (rows,)
        Only the ratios of the weights matter: a heavy row is no more evidence than a light one.

    Returns
    -------
    slope, intercept : float

    References
    ----------
    Platt, "Probabilistic outputs for support vector machines", Advances in Large Margin Classifiers, 1999.
    """
    weights = weights / weights[weights > 0].mean()
    shares = weights / weights.sum()
    n_positive = weights @ is_positive
    n_negative = weights.sum() - n_positive
    targets = np.where(is_positive, (n_positive + 1) / (n_positive + 2), 1 / (n_negative + 2))
    mean = shares @ scores
    deviation = np.sqrt(shares @ (scores - mean) ** 2)
    if deviation <= 1e-12 * abs(mean):
        deviation = 1.0
    design = np.column_stack([(scores - mean) / deviation, np.ones(len(scores))])

    def loss_and_gradient(line: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = design @ line
        loss = -shares @ (targets * log_expit(log_odds) + (1 - targets) * log_expit(-log_odds))
        return loss, (shares * (expit(log_odds) - targets)) @ design

    start = [LEAST_SLOPE, logit(shares @ targets)]
    bounds = [(LEAST_SLOPE, None), (None, None)]
    options = {"ftol": 0.0, "gtol": 1e-10}
    slope, intercept = optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds, options=options).x
    return float(slope / deviation), float(intercept - slope * mean / deviation)
