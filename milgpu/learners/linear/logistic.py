"""What the logistic learners share: a linear instance scorer, fitted for many folds and penalties by one L-BFGS."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from torch.nn.functional import logsigmoid

from milgpu.core.bags import Bags
from milgpu.core.rules import CLASS_WEIGHT, POSITIVE, at_least
from milgpu.core.spaces import Range
from milgpu.learners.base import Learner, LogOddsClassifier, Solution, Task, parameter, with_parameters
from milgpu.learners.base.scaling import Scaler
from milgpu.solvers.lbfgs import minimize

MOST_LOGITS = 2**23  # instances times tasks in one batch; autograd keeps about ten arrays of this size
WEAK_C = 1e3  # from this C up, a problem on standardised features is ill-conditioned


@dataclass(frozen=True)
class Problems:
    """Some tasks' objectives in `theta = [w, b]`.

    Attributes
    ----------
    bags : Bags
        Standardised.
    targets : ndarray of shape (examples,)
    weights : tensor of shape (tasks, examples)
        Each row sums to 1.
    ridges : tensor of shape (tasks, features)
        The factors of `w^2`.
    start : tensor of shape (tasks, features + 1)
    """

    bags: Bags
    targets: np.ndarray
    weights: Tensor
    ridges: Tensor
    start: Tensor


@with_parameters
class LogisticLearner(LogOddsClassifier, Learner):
    """Minimises `sum_i weight_i logloss(y_i, logit_i) + |w|^2 / (2 C)`, as `sklearn.linear_model.LogisticRegression`.

    The examples' logits come from the instance logits `w.x + b`. A subclass says what the examples are.

    Attributes
    ----------
    coef_ : ndarray of shape (features,)
        w, for the scaled features.
    intercept_ : float
        b.
    """

    C: float = parameter(
        default=1.0,
        kw_only=False,
        allowed=POSITIVE,
        search=Range(1e-3, 1e2, log=True),
        help="The inverse strength of the L2 penalty.",
    )
    class_weight: dict[Any, float] | str | None = parameter(
        default=None, allowed=CLASS_WEIGHT, help='The weight of each class in the loss. "balanced" evens them out.'
    )
    tol: float = parameter(
        default=1e-6,
        allowed=POSITIVE,
        help="The largest gradient entry to stop at, for the mean loss over standardised features.",
    )
    max_iter: int = parameter(default=2000, allowed=at_least(1), help="The most iterations of the solver.")

    _batched = frozenset({"C", "class_weight"})

    def _per_example(self, values: np.ndarray, bags: Bags) -> np.ndarray:
        """Values of shape (bags,) as values of shape (examples,)."""
        raise NotImplementedError

    def _example_logits(self, logits: Tensor, bags: Bags) -> Tensor:
        """From shape (instances, tasks) to (examples, tasks)."""
        raise NotImplementedError

    def _bag_logits(self, logits: Tensor, bags: Bags) -> Tensor:
        """From shape (instances, ...) to (bags, ...)."""
        raise NotImplementedError

    def _first_bias(self, bags: Bags, task: Task) -> float:
        return 0.0

    def _score_instances(self, bags: Bags) -> Tensor:
        return bags.x @ torch.tensor(self.coef_).to(bags.device) + self.intercept_

    def _score_bags(self, bags: Bags) -> Tensor:
        return self._bag_logits(self._score_instances(bags), bags)

    def _fit_batch(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        solutions = {}
        for chosen in _solver_batches(bags, tasks):
            w, b = tasks[chosen[0]].learner._solve(bags, y, [tasks[index] for index in chosen])
            bag_scores = self._bag_logits(bags.x @ w.T + b, bags).T.cpu().numpy()
            for p, index in enumerate(chosen):
                solutions[index] = Solution(bag_scores[p], partial(tasks[index].learner._keep, bags, w[p], b[p]))
        return [solutions[index] for index in range(len(tasks))]

    def _keep(self, bags: Bags, w: Tensor, b: Tensor) -> None:
        self.coef_ = w.cpu().numpy().copy()
        self.intercept_ = float(b)
        self._warn_if_constant(self._score_instances(bags).cpu().numpy(), 1e-9)

    def _solve(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> tuple[Tensor, Tensor]:
        """Each task's w and b. The solver works on standardised features whatever `scale` is, as a preconditioner."""

        def tensor(values: Any) -> Tensor:
            return torch.tensor(np.asarray(values, dtype=np.float64)).to(bags.device)

        standard = Scaler.fit(bags.x, "standard")
        shift = tensor(standard.shift)
        scale = tensor(standard.scale)
        targets = self._per_example(y, bags)
        weights = tensor([task.learner._example_weights(bags, targets, task) for task in tasks])
        totals = weights.sum(1, keepdim=True)
        C = tensor([task.learner.C for task in tasks])
        ridges = 1 / (2 * C[:, None] * totals * scale.square())
        start = tensor([[0] * bags.n_features + [self._first_bias(bags, task)] for task in tasks])
        problems = Problems(standard(bags), targets, weights / totals, ridges, start)

        theta, gradients = self._minimize(problems)
        failed = int((~(gradients <= self.tol)).sum())
        if failed:
            warnings.warn(
                f"{failed} of {len(tasks)} logistic fits stopped with a gradient of up to "
                f"{float(gradients.max()):.2g}, above tol={self.tol:g}; lower C or raise max_iter",
                ConvergenceWarning,
                stacklevel=2,
            )
        w = theta[:, :-1] / scale
        return w, theta[:, -1] - w @ shift

    def _example_weights(self, bags: Bags, targets: np.ndarray, task: Task) -> np.ndarray:
        counts = self._per_example(task.counts(bags), bags)
        return self._class_weights(self.class_weight, targets, counts)[targets] * counts

    def _minimize(self, problems: Problems) -> tuple[Tensor, Tensor]:
        """Each task's theta, and its largest gradient entry if it has not converged."""
        bags = problems.bags
        weights = problems.weights.T.contiguous()
        signs = torch.tensor(2.0 * problems.targets - 1).to(bags.device)[:, None]

        def objective(theta: Tensor, active: Tensor) -> Tensor:
            w = theta[:, :-1]
            logits = self._example_logits(torch.addmm(theta[:, -1], bags.x, w.T), bags)
            loss = -(weights[:, active] * logsigmoid(signs * logits)).sum(0)
            return loss + (problems.ridges[active] * w.square()).sum(1)

        result = minimize(objective, problems.start, tol=self.tol, max_iter=self.max_iter)
        return result.x, result.gradient_norm.masked_fill(result.converged, 0.0)


def _solver_batches(bags: Bags, tasks: Sequence[Task]) -> list[list[int]]:
    """The indices of the tasks, in the groups that are solved together.

    Under a weak penalty the loss is so flat that a change of rounding ends L-BFGS at another model, and a matrix
    product rounds a column by the columns beside it. So each such task is solved alone.
    """
    variance = max(1.0, float(bags.x.var(0, correction=0).mean()))  # wide features weaken the penalty
    weak = [task.learner.C * variance >= WEAK_C for task in tasks]
    alone = [[index] for index in range(len(tasks)) if weak[index]]
    together = [index for index in range(len(tasks)) if not weak[index]]
    at_once = max(1, MOST_LOGITS // len(bags.x))
    return alone + [together[start : start + at_once] for start in range(0, len(together), at_once)]
