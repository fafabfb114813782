"""Logistic regression with a linear instance scorer, for many folds and penalties at once: SIL with it, and MILR.

For regression and survival, the penalised loss of that target is minimised for all the tasks at once.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from milgpu.core.bags import Bags, SparseBags
from milgpu.core.blocks import Moments
from milgpu.core.deferred import DeferredBags, blocks_of_bags, thinned
from milgpu.core.rules import CLASS_WEIGHT, POSITIVE, at_least, one_of
from milgpu.core.segments import bag_max, bag_mean
from milgpu.core.spaces import Range
from milgpu.core.targets import KINDS, Target
from milgpu.fitting.constancy import warn_if_collapsed
from milgpu.fitting.protocol import shared_codes
from milgpu.learners.base import Capabilities, Learner, Solution, Task, parameter, with_parameters
from milgpu.learners.base.learner import intervals_parameter, survival_loss_parameter
from milgpu.learners.summaries import feature_variance
from milgpu.nn import LogSumExpAggregator, MeanAggregator, NoisyOrAggregator, SoftmaxAggregator
from milgpu.solvers.lbfgs import LBFGSResult, minimize
from milgpu.solvers.logistic import LogisticResult, Problems, batch_size, solve_logistic
from milgpu.solvers.logistic.blocks import finish_in_blocks
from milgpu.solvers.logistic.losses import InstanceLoss, Loss, MeanLoss, NoisyOrLoss, SoftmaxLoss
from milgpu.solvers.logistic.problems import Design
from milgpu.solvers.novelty import LARGE_BAG, Guesses, guess_instances

# From the examples' values, of shape (examples,), and the intercepts, to the weighted sum of their losses.
ValueLoss = Callable[[Tensor, Tensor], Tensor]
Pooling = Callable[[Tensor], Tensor]

SAMPLE_VALUES = 2**23  # of large bags, on which a fit begins
FEWEST_SAMPLED = 5  # bags of a class
START_TOL = 1e-4
START_STEPS = 100
STEEPER = 2.0  # than the line between the guesses, of which some are wrong
LARGE_VOCABULARY = 1000  # sparse features
WORDS_VARIANCE = 100.0  # about the sum of their variances, in the units of the penalty


@with_parameters
class LogisticLearner(Learner):
    """Minimises `sum_i weight_i logloss(y_i, logit_i) + |w|^2 / (2 C)`, as `sklearn.linear_model.LogisticRegression`.

    The examples' logits come from the instance logits `w.x + b`. A subclass says what the examples are. For
    regression the loss is half the squared error, which makes it `Ridge(alpha=1 / C)`. For survival it is Cox's, or
    that of discrete-time hazards with an intercept for each interval, and a score is the risk `w.x + b`.

    Where `scale="auto"` leaves sparse weights alone, the penalty is on w as it would be for standardised features.
    Over 1,000 such features share one unit.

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
        targets=KINDS,
        weights=True,
        covariates=True,
        log_odds=True,
        sparse=True,
        blocks=True,
        batched=("C", "class_weight"),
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
        at_once = batch_size(bags.matrix)
        pool = None if self._on_instances else partial(self._bag_values, bags=bags)
        penalised, deviations = self._as_penalised(bags)
        solutions = []
        for first in range(0, len(tasks), at_once):
            some = tasks[first : first + at_once]
            w, b, result = fit_values(penalised, some, pool, self.tol, self.max_iter)
            self._warn_unless_converged(result.converged.cpu().numpy(), result.gradient_norm.cpu().numpy())
            for task, own_w, own_b in zip(some, w / deviations, b, strict=True):
                model = task.learner
                model._take_coef(own_w, own_b)
                solutions.append(Solution(model._score_bags(bags).cpu().numpy(), partial(model._check_coef, bags)))
        return solutions

    def _as_penalised(self, bags: Bags) -> tuple[Bags, Tensor | float]:
        """The bags with the features whose weights the penalty is on, and what each feature was divided by.

        The weights of words are small, so a penalty in their own unit would leave a bag's score to its size. But
        most words of a large vocabulary are rare, and in units of their own they would be free to memorise their bags.
        """
        if not self._has_words():
            return bags, 1.0
        deviations = self._units(feature_variance(bags, of_constant=0.0))
        return bags.with_features(bags.matrix / deviations), deviations

    def _has_words(self) -> bool:
        return self.scale == "auto" and len(self.scaler_.weights) > 0

    def _units(self, variances: Tensor) -> Tensor:
        """What `_as_penalised` divides features of these variances by, if it does."""
        words = torch.from_numpy(self.scaler_.weights).to(variances.device)
        if len(words) > LARGE_VOCABULARY:
            variances = variances.index_add(0, words, (variances[words].sum() / WORDS_VARIANCE).expand(len(words)))
        return variances.masked_fill(variances == 0, 1.0).sqrt()

    def _take_coef(self, w: Tensor, b: Tensor) -> None:
        """The coefficients are kept in the labels' own units, if those have any."""
        mean, deviation = self.target_.units
        self.coef_ = w.cpu().numpy() * deviation
        self.intercept_ = float(b) * deviation + mean

    def _check_coef(self, bags: Bags) -> None:
        if not self._is_inner_fold:
            scores = self._score_instances(bags)
            extremes = torch.stack([scores.min(), scores.max()]).cpu().numpy()
            warn_if_collapsed(self, extremes / self.target_.units[1], 1e-9)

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

    def _slopes(self) -> np.ndarray:
        return self.coef_

    def _score_instances(self, bags: Bags) -> Tensor:
        return bags.matrix @ torch.tensor(self.coef_).to(bags.device) + self.intercept_

    def _score_bags(self, bags: Bags) -> Tensor:
        scores = self._score_instances(bags)
        if self.target_.is_categorical:
            return self._bag_logits(scores, bags)
        mean, deviation = self.target_.units
        return self._bag_values((scores - mean) / deviation, bags) * deviation + mean

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        is_deferred = isinstance(bags, DeferredBags)
        if not self.target_.is_categorical:
            return self._fit_values(bags.loaded() if is_deferred else bags, tasks)
        if is_deferred:
            return self._fit_in_blocks(bags, shared_codes(bags, tasks), tasks)
        w, b = self._solve(bags, shared_codes(bags, tasks), tasks)
        at_once = batch_size(bags.matrix)
        bag_scores: list[np.ndarray] = []
        for some_w, some_b in zip(w.split(at_once), b.split(at_once), strict=True):
            bag_scores.extend(self._bag_logits((bags.matrix @ some_w.T).add_(some_b), bags).T.cpu().numpy())
        return [Solution(bag_scores[p], partial(task.learner._keep, bags, w[p], b[p])) for p, task in enumerate(tasks)]

    def _fit_in_blocks(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[Solution]:
        """`fit_batch` for large bags: first on a sample, and from there on all of them."""
        moments = Moments.joined(Moments.of(block.x) for _, block in blocks_of_bags(bags))
        variances = moments.variance.masked_fill(moments.low == moments.high, 0.0)
        units = self._units(variances) if self._has_words() else torch.ones_like(variances)
        unpenalised = bags
        if self._has_words():
            bags = DeferredBags.mapped(bags, lambda some: some.with_features(some.x / units))
        weights, fold, strength, first_biases = self._objectives(bags, y, tasks)

        # A bag's stratum is its class and the first fold that trains on it, so that every fold has some of each class.
        strata = 2 * (weights > 0).int().argmax(0).cpu().numpy() + y
        chosen, factors = thinned(strata, bags.sizes, SAMPLE_VALUES // bags.n_features, FEWEST_SAMPLED)
        sample = bags[chosen].loaded()
        design = Design(sample.x, (moments.mean / units, variances / units**2))
        of_sample = weights[:, chosen] * torch.tensor(factors).to(bags.device)
        problems = self._problems(sample, y[chosen], design, of_sample, fold, strength, first_biases)
        held_back = replace(problems, strength=strength * len(bags) / len(chosen))  # as its own C would hold the sample
        start = self._solved(sample, y[chosen], held_back).theta

        def loss_of(block: Bags, place: slice) -> Loss:
            return self._loss(block, y[place] == 1)

        result = finish_in_blocks(bags, loss_of, weights, design, problems, start, self.tol, self.max_iter)
        self._warn_unless_converged(result.converged, result.gradient_norm)
        w, b = design.coefficients(result.theta)
        w = w / units
        scores = [self._bag_logits(torch.addmm(b, own.x, w.T), own) for _, own in blocks_of_bags(unpenalised)]
        bag_scores = torch.cat(scores).T.cpu().numpy()
        checked = unpenalised[chosen]
        return [
            Solution(bag_scores[p], partial(task.learner._keep, checked, w[p], b[p])) for p, task in enumerate(tasks)
        ]

    def _keep(self, bags: Bags, w: Tensor, b: Tensor) -> None:
        self._take_coef(w, b)
        self._check_coef(bags)

    def _check_scores(self, bags: Bags, train: np.ndarray) -> None:
        """`_keep` has judged them."""

    def _solve(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> tuple[Tensor, Tensor]:
        """Each task's w and b, of shapes (tasks, features) and (tasks,)."""
        penalised, deviations = self._as_penalised(bags)
        design = Design(penalised.matrix)
        result = self._solved(bags, y, self._problems(bags, y, design, *self._objectives(bags, y, tasks)))
        self._warn_unless_converged(result.converged, result.gradient_norm)
        w, b = design.coefficients(result.theta)
        return w / deviations, b

    def _solved(self, bags: Bags, y: np.ndarray, problems: Problems) -> LogisticResult:
        return solve_logistic(problems, self.tol, self.max_iter)

    def _objectives(
        self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]
    ) -> tuple[Tensor, np.ndarray, np.ndarray, list[float]]:
        """The `weights`, `fold` and `strength` of the tasks' `Problems`, and each fold's first bias.

        A task's objective is taken over the total weight of its examples.
        """
        examples = bags.sizes.astype(np.float64) if self._on_instances else np.ones(len(bags))
        folds: dict[tuple[bytes, float], int] = {}  # tasks that differ only in C are of one fold
        weights = []
        first_biases = []
        fold = []
        strength = []
        for task in tasks:
            counts = task.counts(bags)
            own = counts * task.learner.target_.class_weights(task.learner.class_weight, y, counts * examples)[y]
            total = own @ examples
            first_bias = self._first_bias(bags, task)
            key = (own.tobytes(), first_bias)
            if key not in folds:
                folds[key] = len(folds)
                weights.append(own / total)
                first_biases.append(first_bias)
            fold.append(folds[key])
            strength.append(1 / (task.learner.C * total))
        return torch.tensor(np.array(weights)).to(bags.device), np.array(fold), np.array(strength), first_biases

    def _problems(
        self,
        bags: Bags,
        y: np.ndarray,
        design: Design,
        weights: Tensor,
        fold: np.ndarray,
        strength: np.ndarray,
        first_biases: list[float],
    ) -> Problems:
        start = np.zeros((len(weights), len(design.ridge)))
        start[:, -1] = first_biases
        loss = self._loss(bags, y == 1)
        return Problems(design.x, loss, design.ridge, weights, torch.tensor(start).to(bags.device), fold, strength)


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

    The objective is not convex. So where large positive bags have instances that lie far from all those of the negative
    bags, a second fit starts from these, and the one with the lower objective is kept. Weka's MILR, with its ridge of
    1e-6, is `MILR(C=5e5)`.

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

    def _solved(self, bags: Bags, y: np.ndarray, problems: Problems) -> LogisticResult:
        result = super()._solved(bags, y, problems)
        if isinstance(bags, SparseBags) or bags.sizes.max() < LARGE_BAG:
            return result
        standardised = bags.with_features(problems.x)
        for fold, is_trained in enumerate((problems.weights > 0).cpu().numpy()):
            train = np.flatnonzero(is_trained)
            if guesses := guess_instances(standardised, y, train):
                chosen = np.flatnonzero(problems.fold == fold)
                start = _line_between(problems.x, guesses)
                # That line flags some instances of every large bag, and the solver would flatten it to mend that.
                start[:, -1] -= bag_max(problems.x @ start[0], bags)[train].sort().values[len(train) // 2]
                again = replace(problems.take(chosen), start=STEEPER * start, follow_path=False)
                other = super()._solved(bags, y, again)
                gains = again.objectives(result.theta[chosen]) - again.objectives(other.theta)
                is_better = (gains > self.tol).cpu().numpy()
                result.put(chosen[is_better], other.take(is_better))
        return result

    def _first_bias(self, bags: Bags, task: Task) -> float:
        """From any higher start, noisy-OR is certain that every large bag is positive."""
        if self.link != "noisy_or":
            return 0.0
        return -float(np.log(np.average(bags.sizes[task.train], weights=task.weights)))


def _line_between(x: Tensor, guesses: Guesses) -> Tensor:
    """Logistic regression with C = 1 on some guessed rows of a `Design`'s x. It gives theta, of shape (1, size)."""
    n_rows = len(guesses.rows)
    sample = Bags(x[torch.from_numpy(guesses.rows).to(x.device)], np.ones(n_rows, np.int64))
    problems = Problems(
        sample.x,
        InstanceLoss(sample, guesses.is_novel),
        ridge=torch.cat([x.new_ones(x.shape[1] - 1), x.new_zeros(1)]),
        weights=x.new_full((1, n_rows), 1 / n_rows),
        start=x.new_zeros((1, x.shape[1])),
        fold=np.zeros(1, np.int64),
        strength=np.array([1 / n_rows]),
    )
    return solve_logistic(problems, START_TOL, START_STEPS).theta


def squared_loss(target: Target, codes: np.ndarray, weights: Tensor) -> tuple[ValueLoss, np.ndarray]:
    """Half the squared error in standard units, and its first intercept."""
    y = torch.tensor(target.standardised(codes)).to(weights.device)
    return lambda values, intercepts: weights @ (values + intercepts - y).square() / 2, np.zeros(1)


def cox_loss(target: Target, codes: np.ndarray, weights: Tensor) -> tuple[ValueLoss, np.ndarray]:
    """Cox's negative log partial likelihood, with Breslow's ties. It has no intercept."""
    latest_first = np.argsort(-codes[:, 1], kind="stable")
    times = -codes[latest_first, 1]
    last_at_risk = torch.tensor(np.searchsorted(times, times, "right") - 1).to(weights.device)
    order = torch.tensor(latest_first).to(weights.device)
    events = (weights * torch.tensor(codes[:, 0]).to(weights.device))[order]
    log_weights = weights[order].log()

    def loss(values: Tensor, intercepts: Tensor) -> Tensor:
        risks = values[order]
        return events @ ((risks + log_weights).logcumsumexp(0)[last_at_risk] - risks)

    return loss, np.zeros(0)


def hazard_loss(target: Target, codes: np.ndarray, weights: Tensor) -> tuple[ValueLoss, np.ndarray]:
    """The log loss of each interval that a row reaches, with an intercept for each interval."""
    counts = weights.cpu().numpy()
    outcomes = torch.tensor(target.for_loss(codes, None, counts)[0]).to(weights.device)
    first = target.first_logits(codes, counts)
    return lambda values, intercepts: weights @ target.loss(values[:, None] + intercepts, outcomes), first


def fit_values(
    bags: Bags, tasks: Sequence[Task], pool: Pooling | None, tol: float, max_iter: int
) -> tuple[Tensor, Tensor, LBFGSResult]:
    """Minimise `loss + |w|^2 / (2 C)` for each task.

    Parameters
    ----------
    bags : Bags
    tasks : sequence of Task
    pool : callable or None
        From the instances' values, of shape (instances, tasks), to the bags'. With None, the examples are the
        instances, with their bags' labels.
    tol : float
    max_iter : int

    Returns
    -------
    w : tensor of shape (tasks, features)
    intercept : tensor of shape (tasks,)
        The first of each task's, or 0 if it has none.
    result : LBFGSResult
    """
    x: Any
    if isinstance(bags, SparseBags):
        x = bags.matrix
        mean, variances = x.moments()
        axes = None
    else:
        mean = bags.x.mean(0)
        # Along the principal axes, with each scaled by its curvature, L-BFGS needs few steps whatever C is.
        x, axes = _on_principal_axes(bags.x - mean)
        variances = (x if pool is None else bag_mean(x, bags)).square().mean(0)
    objectives = [_Objective(bags, task, pool is None) for task in tasks]
    penalties = mean.new_tensor([objective.penalty for objective in objectives])
    steps = (variances + penalties[:, None]).rsqrt()
    width = x.shape[1]
    start = np.zeros((len(tasks), width + max(1, *(len(objective.first) for objective in objectives))))
    for row, objective in zip(start, objectives, strict=True):
        row[width : width + len(objective.first)] = objective.first

    def value(theta: Tensor, active: Tensor) -> Tensor:
        w = theta[:, :width] * steps[active]
        values = x @ w.T - mean @ w.T if axes is None else x @ w.T  # sparse rows are not centred
        values = values if pool is None else pool(values)
        own = zip(active.tolist(), values.T.unbind(), theta[:, width:].unbind(), strict=True)
        losses = torch.stack([objectives[task](column, intercepts) for task, column, intercepts in own])
        return losses + penalties[active] * w.square().sum(1) / 2

    result = minimize(value, torch.tensor(start).to(bags.device), tol=tol, max_iter=max_iter)
    w = result.x[:, :width] * steps
    w = w if axes is None else w @ axes.T
    return w, result.x[:, width] - w @ mean, result


def _on_principal_axes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Centred rows in the basis of their principal axes, and that basis, of shape (features, axes)."""
    is_tall = len(x) > x.shape[1]
    axes = torch.linalg.eigh((x.T @ x).cpu())[1] if is_tall else torch.linalg.svd(x.cpu(), False)[2].T
    axes = axes.to(x.device)
    return x @ axes, axes


class _Objective:
    """One task's loss, as a mean over its examples, and the penalty that goes with that."""

    def __init__(self, bags: Bags, task: Task, of_instances: bool) -> None:
        repeats = bags.sizes[task.train] if of_instances else 1
        weights = np.repeat(np.ones(len(task.train)) if task.weights is None else task.weights, repeats)
        examples = bags.rows_of(task.train) if of_instances else task.train
        target = task.learner.target_
        target.refuse_class_weight(task.learner.class_weight)
        codes = np.repeat(task.y, repeats, 0)
        self.examples = torch.tensor(examples).to(bags.device)
        self.total = float(weights.sum())
        self.penalty = 1 / (task.learner.C * self.total)
        of_times = cox_loss if target.has_baseline else hazard_loss
        loss = of_times if target.has_times else squared_loss
        self.loss, self.first = loss(target, codes, torch.tensor(weights).to(bags.device))

    def __call__(self, values: Tensor, intercepts: Tensor) -> Tensor:
        return self.loss(values[self.examples], intercepts[: len(self.first)]) / self.total
