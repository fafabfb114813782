"""Logistic regression with a linear instance scorer, for many folds and penalties at once: SIL with it, and MILR."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import CLASS_WEIGHT, POSITIVE, at_least, one_of
from milgpu.core.segments import bag_max
from milgpu.core.spaces import Range
from milgpu.core.targets import KINDS
from milgpu.fitting.constancy import warn_if_collapsed
from milgpu.fitting.protocol import shared_codes
from milgpu.learners.base import Capabilities, Learner, Solution, Task, parameter, with_parameters
from milgpu.learners.base.learner import intervals_parameter, survival_loss_parameter
from milgpu.learners.linear.values import fit_values
from milgpu.learners.summaries import feature_variance
from milgpu.nn import LogSumExpAggregator, MeanAggregator, NoisyOrAggregator, SoftmaxAggregator
from milgpu.preprocessing.scaling import AutoScaler
from milgpu.solvers.logistic import Problems, batch_size, solve_logistic
from milgpu.solvers.logistic.losses import InstanceLoss, Loss, MeanLoss, NoisyOrLoss, SoftmaxLoss
from milgpu.solvers.logistic.problems import Design


@with_parameters
class LogisticLearner(Learner):
    """Minimises `sum_i weight_i logloss(y_i, logit_i) + |w|^2 / (2 C)`, as `sklearn.linear_model.LogisticRegression`.

    The examples' logits come from the instance logits `w.x + b`. A subclass says what the examples are. For
    regression the loss is half the squared error, which makes it `Ridge(alpha=1 / C)`. For survival it is Cox's, or
    that of discrete-time hazards with an intercept for each interval, and a score is the risk `w.x + b`.

    Where `scale="auto"` leaves sparse weights alone, the penalty is on w as it would be for standardised features.

    Attributes
    ----------
    coef_ : ndarray of shape (features,)
        w, for the scaled features, and then for any scaled covariates.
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
    survival_loss: str = survival_loss_parameter()
    intervals: int = intervals_parameter()

    capabilities = Capabilities(
        targets=KINDS, weights=True, covariates=True, log_odds=True, batched=("C", "class_weight")
    )
    _on_instances: ClassVar[bool] = False  # whether the examples are the instances

    def _cut_folds(self, sizes: np.ndarray) -> tuple[int, int]:
        """The folds are cheap, since they are solved together with the model."""
        return 3, 3

    def _bag_values(self, values: Tensor, bags: Bags) -> Tensor:
        """`_bag_logits` for regression and survival."""
        return self._pooled(values, bags)

    def _fit_values(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        """`fit_batch` for regression and survival."""
        at_once = batch_size(bags.x)
        pool = None if self._on_instances else partial(self._bag_values, bags=bags)
        penalised, deviations = self._as_penalised(bags)
        solutions = []
        for first in range(0, len(tasks), at_once):
            some = tasks[first : first + at_once]
            w, b, result = fit_values(penalised, some, pool, self.tol, self.max_iter)
            self._warn_unless_converged(result.converged.cpu().numpy(), result.gradient_norm.cpu().numpy())
            for task, own_w, own_b in zip(some, w / deviations, b, strict=True):
                model = task.learner
                model._keep_values(own_w, own_b)
                solutions.append(Solution(model._score_bags(bags).cpu().numpy(), partial(model._check_coef, bags)))
        return solutions

    def _as_penalised(self, bags: Bags) -> tuple[Bags, Tensor | float]:
        """The bags with the features whose weights the penalty is on, and what each feature was divided by.

        The weights of words are small, so a penalty in their own unit would leave a bag's score to its size.
        """
        scaler = self.scaler_
        if self.scale != "auto" or not isinstance(scaler, AutoScaler) or not scaler.has_weights:
            return bags, 1.0
        deviations = feature_variance(bags).sqrt()
        return bags.with_features(bags.x / deviations), deviations

    def _keep_values(self, w: Tensor, b: Tensor) -> None:
        """The coefficients are kept in the labels' own units."""
        mean, deviation = self.target_.units
        self.coef_ = w.cpu().numpy() * deviation
        self.intercept_ = float(b) * deviation + mean

    def _check_coef(self, bags: Bags) -> None:
        if not self._is_inner_fold:
            scores = self._score_instances(bags)
            warn_if_collapsed(
                self, torch.stack([scores.min(), scores.max()]).cpu().numpy() / self.target_.units[1], 1e-9
            )

    def _warn_unless_converged(self, converged: np.ndarray, gradient_norms: np.ndarray) -> None:
        if not converged.all():
            warnings.warn(
                f"{(~converged).sum()} of {len(converged)} logistic fits stopped with a gradient of up to "
                f"{gradient_norms[~converged].max():.2g}, above tol={self.tol:g}; lower C or raise max_iter",
                ConvergenceWarning,
                stacklevel=2,
            )

    def _loss(self, bags: Bags, positive: np.ndarray) -> Loss:
        """The loss, given which bags are positive."""
        raise NotImplementedError

    def _bag_logits(self, logits: Tensor, bags: Bags) -> Tensor:
        """From shape (instances, ...) to (bags, ...)."""
        raise NotImplementedError

    def _first_bias(self, bags: Bags, task: Task) -> float:
        return 0.0

    def _score_instances(self, bags: Bags) -> Tensor:
        return bags.x @ torch.tensor(self.coef_).to(bags.device) + self.intercept_

    def _score_bags(self, bags: Bags) -> Tensor:
        scores = self._score_instances(bags)
        if self.target_.is_categorical:
            return self._bag_logits(scores, bags)
        mean, deviation = self.target_.units
        return self._bag_values((scores - mean) / deviation, bags) * deviation + mean

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        if not self.target_.is_categorical:
            return self._fit_values(bags, tasks)
        w, b = self._solve(bags, shared_codes(bags, tasks), tasks)
        at_once = batch_size(bags.x)
        bag_scores: list[np.ndarray] = []
        for some_w, some_b in zip(w.split(at_once), b.split(at_once), strict=True):
            bag_scores.extend(self._bag_logits(torch.addmm(some_b, bags.x, some_w.T), bags).T.cpu().numpy())
        return [Solution(bag_scores[p], partial(task.learner._keep, bags, w[p], b[p])) for p, task in enumerate(tasks)]

    def _keep(self, bags: Bags, w: Tensor, b: Tensor) -> None:
        self.coef_ = w.cpu().numpy().copy()
        self.intercept_ = float(b)
        self._check_coef(bags)

    def _check_scores(self, bags: Bags, train: np.ndarray) -> None:
        """`_keep` has judged them."""

    def _solve(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> tuple[Tensor, Tensor]:
        """Each task's w and b, of shapes (tasks, features) and (tasks,)."""
        penalised, deviations = self._as_penalised(bags)
        design = Design(penalised.x)
        result = solve_logistic(self._problems(bags, y, tasks, design), self.tol, self.max_iter)
        self._warn_unless_converged(result.converged, result.gradient_norm)
        w, b = design.coefficients(result.theta)
        return w / deviations, b

    def _problems(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task], design: Design) -> Problems:
        """Each task's objective, over the total weight of its examples."""
        loss = self._loss(bags, y == 1)
        folds: dict[tuple[bytes, float], int] = {}  # tasks that differ only in C are of one fold
        weights = []
        first_biases = []
        fold = []
        strength = []
        for task in tasks:
            counts = task.counts(bags)
            own = counts * task.learner.target_.class_weights(task.learner.class_weight, y, counts * loss.examples)[y]
            total = own @ loss.examples
            first_bias = self._first_bias(bags, task)
            key = (own.tobytes(), first_bias)
            if key not in folds:
                folds[key] = len(folds)
                weights.append(own / total)
                first_biases.append(first_bias)
            fold.append(folds[key])
            strength.append(1 / (task.learner.C * total))
        start = np.zeros((len(folds), len(design.ridge)))
        start[:, -1] = first_biases
        return Problems(
            design.x,
            loss,
            design.ridge,
            weights=torch.tensor(np.array(weights)).to(bags.device),
            start=torch.tensor(start).to(bags.device),
            fold=np.array(fold),
            strength=np.array(strength),
        )


@with_parameters
class SILLogistic(LogisticLearner):
    """Logistic regression in which every instance takes its bag's label. A bag scores as its best instance.

    For regression a bag scores as the mean of its instances, and for survival its hazard is the mean of theirs.

    References
    ----------
    Doran and Ray, "Learning instance concepts from multiple-instance data with bags as distributions", AAAI 2014.
    """

    _on_instances = True

    def _loss(self, bags: Bags, positive: np.ndarray) -> Loss:
        return InstanceLoss(bags, positive)

    def _bag_logits(self, logits: Tensor, bags: Bags) -> Tensor:
        return bag_max(logits, bags)


@with_parameters
class MILR(LogisticLearner):
    """Maximises the likelihood of the bag labels, where a link joins the instance probabilities `q = sigmoid(w.x + b)`.

    The objective is not convex. Weka's MILR, with its ridge of 1e-6, is `MILR(C=5e5)`.

    For regression and survival the link joins the instances' values s, in standard units: "noisy_or" is then the smooth
    maximum `log(mean(exp(s)))`, "softmax" is `sum(s softmax(alpha s))`, and "mean" is `mean(s)`.

    References
    ----------
    Xu, "Statistical learning in multiple instance problems", MSc thesis, University of Waikato, 2003.
    Ray and Craven, "Supervised versus multiple instance learning: an empirical comparison", ICML 2005.
    """

    link: str = parameter(
        default="noisy_or",
        allowed=one_of("noisy_or", "softmax", "mean"),
        help='A bag\'s probability: "noisy_or" is `1 - prod(1 - q)`, "softmax" is `sum(q softmax(alpha q))`, and '
        '"mean" is `mean(q)`.',
    )
    alpha: float = parameter(default=3.5, allowed=POSITIVE, help="How near the softmax link comes to the maximum.")

    def _loss(self, bags: Bags, positive: np.ndarray) -> Loss:
        if self.link == "noisy_or":
            return NoisyOrLoss(bags, positive)
        if self.link == "softmax":
            return SoftmaxLoss(bags, positive, self.alpha)
        return MeanLoss(bags, positive)

    def _bag_logits(self, logits: Tensor, bags: Bags) -> Tensor:
        if self.link == "noisy_or":
            return NoisyOrAggregator()(logits, bags)
        if self.link == "softmax":
            return SoftmaxAggregator(self.alpha, probabilities=True)(logits, bags)
        return MeanAggregator(probabilities=True)(logits, bags)

    def _bag_values(self, values: Tensor, bags: Bags) -> Tensor:
        if self.link == "noisy_or":
            return LogSumExpAggregator()(values, bags)
        return (SoftmaxAggregator(self.alpha) if self.link == "softmax" else MeanAggregator())(values, bags)

    def _first_bias(self, bags: Bags, task: Task) -> float:
        """From any higher start, noisy-OR is certain that every large bag is positive."""
        if self.link != "noisy_or":
            return 0.0
        return -float(np.log(np.average(bags.sizes[task.train], weights=task.weights)))
