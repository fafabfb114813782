"""What the logistic learners share: a linear instance scorer, fitted for many folds and penalties by one L-BFGS."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from torch.nn.functional import logsigmoid

from milgpu.core.bags import Bags
from milgpu.core.rules import CLASS_WEIGHT, POSITIVE, Rule, at_least
from milgpu.learners.base import Learner, LogOddsClassifier, Task, with_parameters
from milgpu.learners.scaling import Scaler
from milgpu.solvers.lbfgs import minimize

MOST_LOGITS = 2**23  # instances times tasks in one batch; autograd keeps about ten arrays of this size


@dataclass(frozen=True)
class Problems:
    """The tasks' objectives in `theta = [w, b]`, over standardised bags."""

    bags: Bags
    targets: np.ndarray  # (examples,)
    C: list[float]
    weights: Tensor  # (tasks, examples); each row sums to 1
    ridges: Tensor  # (tasks, features): the factors of w^2
    start: Tensor  # (tasks, features + 1)


@with_parameters
class LogisticLearner(LogOddsClassifier, Learner):
    """Minimises `sum_i weight_i logloss(y_i, logit_i) + |w|^2 / (2 C)`, where the examples' logits come from the
    instance logits `w.x + b`. A subclass says what the examples are.

    Parameters
    ----------
    C, class_weight, max_iter : as in `sklearn.linear_model.LogisticRegression`.
    tol : the largest gradient entry to stop at, for the mean loss over standardised features.

    Attributes
    ----------
    coef_, intercept_ : w and b, for the scaled features.
    """

    C: float = field(default=1.0, kw_only=False)
    class_weight: dict[Any, float] | str | None = None
    tol: float = 1e-6
    max_iter: int = 2000
    _rules: ClassVar[dict[str, Rule]] = Learner._rules | {
        "C": POSITIVE,
        "class_weight": CLASS_WEIGHT,
        "tol": POSITIVE,
        "max_iter": at_least(1),
    }
    _batched = frozenset({"C", "class_weight"})

    def _per_example(self, values: np.ndarray, bags: Bags) -> np.ndarray:
        """A value of each bag, as a value of each example."""
        raise NotImplementedError

    def _example_logits(self, logits: Tensor, bags: Bags) -> Tensor:
        raise NotImplementedError

    def _bag_logits(self, logits: Tensor, bags: Bags) -> Tensor:
        raise NotImplementedError

    def _first_bias(self, bags: Bags, task: Task) -> float:
        return 0.0

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        w, b = self._solve(bags, y, [Task(self, np.arange(len(bags)))])
        self.coef_, self.intercept_ = w[0].cpu().numpy(), float(b[0])
        self._warn_if_constant(self._score_instances(bags).cpu().numpy(), 1e-9)

    def _score_instances(self, bags: Bags) -> Tensor:
        return bags.x @ torch.tensor(self.coef_).to(bags.device) + self.intercept_

    def _score_bags(self, bags: Bags) -> Tensor:
        return self._bag_logits(self._score_instances(bags), bags)

    def _score_tasks(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> np.ndarray:
        step, scores = max(1, MOST_LOGITS // len(bags.x)), []
        for start in range(0, len(tasks), step):
            w, b = self._solve(bags, y, tasks[start : start + step])
            scores.append(self._bag_logits(bags.x @ w.T + b, bags).T.cpu().numpy())
        return np.concatenate(scores)

    def _solve(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> tuple[Tensor, Tensor]:
        """Each task's w and b. The search runs over standardised features whatever `scale` is, as a preconditioner."""

        def tensor(values: Any) -> Tensor:
            return torch.tensor(np.asarray(values, dtype=np.float64)).to(bags.device)

        targets = self._per_example(y, bags)
        counts = [self._per_example(task.counts(bags), bags) for task in tasks]
        weights = tensor(
            [
                self._class_weights(t.learner.class_weight, targets, c)[targets] * c
                for t, c in zip(tasks, counts, strict=True)
            ]
        )
        C = [task.learner.C for task in tasks]
        standard, totals = Scaler.fit(bags.x, "standard"), weights.sum(1, keepdim=True)
        shift, scale = tensor(standard.shift), tensor(standard.scale)
        ridges = 1 / (2 * tensor(C)[:, None] * totals * scale.square())
        start = tensor([[0] * bags.n_features + [self._first_bias(bags, task)] for task in tasks])
        theta, gradients = self._minimize(Problems(standard(bags), targets, C, weights / totals, ridges, start))
        if failed := int((~(gradients <= self.tol)).sum()):
            warnings.warn(
                f"{failed} of {len(tasks)} logistic fits stopped with a gradient of up to "
                f"{float(gradients.max()):.2g}, above tol={self.tol:g}; lower C or raise max_iter",
                ConvergenceWarning,
                stacklevel=4,
            )
        w = theta[:, :-1] / scale
        return w, theta[:, -1] - w @ shift

    def _minimize(self, problems: Problems) -> tuple[Tensor, Tensor]:
        """Each task's theta, and its largest gradient entry if that is above `tol`."""
        bags, weights = problems.bags, problems.weights.T.contiguous()
        signs = torch.tensor(2.0 * problems.targets - 1).to(bags.device)[:, None]

        def objective(theta: Tensor, live: Tensor) -> Tensor:
            logits = self._example_logits(torch.addmm(theta[:, -1], bags.x, theta[:, :-1].T), bags)
            loss = -(weights[:, live] * logsigmoid(signs * logits)).sum(0)
            return loss + (problems.ridges[live] * theta[:, :-1].square()).sum(1)

        result = minimize(objective, problems.start, tol=self.tol, max_iter=self.max_iter)
        return result.x, result.gradient_norm.masked_fill(result.converged, 0.0)
