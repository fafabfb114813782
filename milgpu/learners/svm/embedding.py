"""Linear SVMs on bags that are embedded by their likeness to the training data: MILES and MInD."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.rules import SEED, at_least, one_of
from milgpu.core.segments import bag_max, bag_mean, bag_sum, per_instance
from milgpu.fitting.protocol import solved_in_groups
from milgpu.learners.base import Solution, Task, parameter, with_parameters
from milgpu.learners.svm.kernel import bag_problem, check_collapse
from milgpu.learners.svm.on_bags import BagSVM, GaussianBagSVM, LinearModel, linear_models
from milgpu.runtime import monitor
from milgpu.runtime.limits import check_fits
from milgpu.solvers.distances import at_most, nearest_in_sets, row_blocks
from milgpu.solvers.kernels import Kernel, Points
from milgpu.solvers.linear_svm import solve_sparse_svm


@with_parameters
class MILES(GaussianBagSVM):
    """A linear SVM with a feature for each training instance p: the bag's highest `exp(-gamma |x - p|^2)`.

    The paper's sigma is `gamma ** -0.5`, and its lambda is `1 / C`. An instance scores as a bag of one;
    `contributions` gives the paper's own instance scores, which depend on the rest of the bag.

    Attributes
    ----------
    prototypes_ : ndarray of shape (prototypes, features)
        The scaled training instances whose weight is not zero.
    coef_ : ndarray of shape (prototypes,)
    intercept_, gamma_ : float

    References
    ----------
    Chen, Bi and Wang, "MILES: multiple-instance learning via embedded instance selection", IEEE TPAMI 28, 2006.
    """

    penalty: str = parameter(
        default="l1",
        allowed=one_of("l1", "l2"),
        help='"l1" is the paper\'s, which keeps few prototypes, by a linear program on the CPU. "l2" keeps all, and is '
        "much faster on many bags.",
    )
    max_prototypes: int | None = parameter(
        default=10_000,
        allowed=at_least(1) | one_of(None),
        help="Of more training instances, this many are drawn at random to give the features.",
    )
    random_state: int | None = parameter(default=0, allowed=SEED, help="For that draw.")
    prototypes_: np.ndarray = field(init=False)
    coef_: np.ndarray = field(init=False)
    intercept_: float = field(init=False)
    gamma_: float = field(init=False)

    def _score_bags(self, bags: Bags) -> Tensor:
        scores = bags.x.new_full((len(bags),), self.intercept_)
        if len(self.coef_):
            coef = torch.tensor(self.coef_).to(bags.device)
            prototypes = torch.tensor(self.prototypes_).to(bags.device)
            for some, nearest in nearest_in_sets(prototypes, bags.x, bags.index, len(bags)):
                scores += coef[some] @ nearest.mul_(-self.gamma_).exp_()
        return scores

    def contributions(self, bags: BagsLike) -> np.ndarray:
        """How much each instance adds to its bag's score, through the prototypes that it is the nearest to.

        Instances that are equally near share a prototype. A bag's contributions and `intercept_` sum to its score
        before the cut.

        Parameters
        ----------
        bags : Bags, or a list of arrays of shape (size, features)

        Returns
        -------
        ndarray of shape (instances,), or (instances, classes) for more than two classes
        """
        bags = self._matched(bags)
        if not hasattr(self, "columns_"):
            return self._contributions(bags)
        nothing = np.zeros(bags.n_instances)
        by_column = [nothing if isinstance(own, float) else own._contributions(bags) for own in self.columns_]
        return np.column_stack(by_column)

    def _contributions(self, bags: Bags) -> np.ndarray:
        bags = self._preprocessed(bags)
        prototypes = torch.tensor(self.prototypes_).to(bags.device)
        coef = torch.tensor(self.coef_).to(bags.device)
        centre = bags.x.mean(0)
        totals = bags.x.new_zeros(len(bags.x))
        for some in row_blocks(len(coef), len(bags.x), bags.device):
            squares = Kernel("rbf").pairs(bags.x - centre, prototypes[some] - centre)
            is_nearest = at_most(squares, -per_instance(bag_max(-squares, bags), bags)).double()
            shares = is_nearest / per_instance(bag_sum(is_nearest, bags), bags)
            totals += (shares * (-self.gamma_ * squares).exp()) @ coef[some]
        return totals.cpu().numpy()

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        candidates = {task.train.tobytes(): self._candidate_rows(bags, task.train) for task in tasks}
        used = np.unique(np.concatenate(list(candidates.values())))
        check_fits("the bags' distances to the prototypes", (len(used), len(bags)), 8, "lower max_prototypes")
        prototypes = bags.x[torch.from_numpy(used).to(bags.device)]
        squares = torch.cat([nearest for _, nearest in nearest_in_sets(prototypes, bags.x, bags.index, len(bags))])
        points = Points(bags.x)

        def key(task: Task) -> Hashable:
            return task.train.tobytes(), task.counts(bags).tobytes(), task.learner._kernel(points)

        def solve(alike: list[Task]) -> Iterator[Solution]:
            rows = candidates[alike[0].train.tobytes()]
            gamma = alike[0].learner._kernel(points).gamma
            embedding = squares[torch.from_numpy(np.searchsorted(used, rows)).to(bags.device)].mul_(-gamma).exp_().T
            on_host = embedding.cpu().numpy()
            if self.penalty == "l2":
                models = linear_models(bags, alike, embedding, alike[0].counts(bags).repeat(bags.sizes)[rows])
            else:
                models = (task.learner._sparse_model(bags, task, on_host) for task in alike)
            for task, (w, b) in zip(alike, models, strict=True):
                scores = on_host @ w + b
                advance(1)
                yield Solution(scores, partial(task.learner._keep, bags, rows, gamma, (w, b), scores))

        with monitor.progress("MILES", len(tasks)) as advance:
            return solved_in_groups(tasks, map(key, tasks), solve)

    def _candidate_rows(self, bags: Bags, train: np.ndarray) -> np.ndarray:
        rows = bags.rows_of(train)
        if self.max_prototypes is None or len(rows) <= self.max_prototypes:
            return rows
        return np.random.default_rng(self.random_state).choice(rows, self.max_prototypes, replace=False)

    def _sparse_model(self, bags: Bags, task: Task, embedding: np.ndarray) -> LinearModel:
        y, costs = bag_problem(bags, task)
        x = embedding[task.train]
        y = y[task.train]
        costs = costs[task.train]
        if self.target_.is_categorical:
            return solve_sparse_svm(x, y, np.ones(len(y)), costs, self.tol)
        # A bag has one row against a prediction that is too low, and one against one that is too high.
        signs = np.repeat([1.0, -1.0], len(y))
        margins = signs * np.tile(y, 2) - self.epsilon
        w, b = solve_sparse_svm(np.tile(x, (2, 1)), signs, margins, np.tile(costs, 2), self.tol)
        mean, deviation = self.target_.units
        return w * deviation, b * deviation + mean

    def _keep(self, bags: Bags, rows: np.ndarray, gamma: float, model: LinearModel, scores: np.ndarray) -> None:
        w, self.intercept_ = model
        self.prototypes_ = bags.x[torch.from_numpy(rows[w != 0]).to(bags.device)].cpu().numpy()
        self.coef_ = w[w != 0]
        self.gamma_ = gamma
        check_collapse(self, scores)


@with_parameters
class MInD(BagSVM):
    """A linear SVM on a bag's dissimilarity to each training bag.

    That is the paper's "meanmin": the mean, over the bag's instances, of the squared distance to the nearest instance
    of the other bag. So a bag's score is the mean of its instances'. The model holds all the training instances.

    Attributes
    ----------
    prototypes_ : ndarray of shape (instances, features)
        The scaled instances of the training bags.
    sizes_, coef_ : ndarray of shape (training bags,)
    intercept_ : float

    References
    ----------
    Cheplygina, Tax and Loog, "Multiple instance learning with bag dissimilarities", Pattern Recognition 48, 2015.
    """

    prototypes_: np.ndarray = field(init=False)
    sizes_: np.ndarray = field(init=False)
    coef_: np.ndarray = field(init=False)
    intercept_: float = field(init=False)

    def _score_instances(self, bags: Bags) -> Tensor:
        prototypes = torch.tensor(self.prototypes_).to(bags.device)
        owner = torch.from_numpy(np.arange(len(self.sizes_)).repeat(self.sizes_)).to(bags.device)
        coef = torch.tensor(self.coef_).to(bags.device)
        blocks = nearest_in_sets(bags.x, prototypes, owner, len(coef))
        return torch.cat([nearest @ coef for _, nearest in blocks]) + self.intercept_

    def _pooled(self, instance_scores: Tensor, bags: Bags) -> Tensor:
        return bag_mean(instance_scores, bags)

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        check_fits("the bags' dissimilarities", (len(bags), len(bags)), 8, "try summary_svm")
        dissimilarities = mean_min(bags)

        def solve(alike: list[Task]) -> Iterator[Solution]:
            train = alike[0].train
            embedding = dissimilarities[:, torch.from_numpy(train).to(bags.device)]
            on_host = embedding.cpu().numpy()
            models = linear_models(bags, alike, embedding, alike[0].counts(bags)[train])
            for task, (w, b) in zip(alike, models, strict=True):
                scores = on_host @ w + b
                yield Solution(scores, partial(task.learner._keep, bags, train, w, b, scores))

        return solved_in_groups(tasks, (task.train.tobytes() + task.counts(bags).tobytes() for task in tasks), solve)

    def _keep(self, bags: Bags, train: np.ndarray, w: np.ndarray, b: float, scores: np.ndarray) -> None:
        self.prototypes_ = bags.take(train).x.cpu().numpy().copy()
        self.sizes_ = bags.sizes[train]
        self.coef_ = w
        self.intercept_ = b
        check_collapse(self, scores)


def mean_min(bags: Bags) -> Tensor:
    """The dissimilarity of each bag, by row, to each bag, by column."""
    sums = bags.x.new_zeros((len(bags), len(bags)))
    owner = np.arange(len(bags)).repeat(bags.sizes)
    for rows, nearest in nearest_in_sets(bags.x, bags.x, bags.index, len(bags)):
        first = int(owner[rows.start])
        end = int(owner[rows.stop - 1]) + 1
        summing = torch.arange(first, end, device=bags.device)[:, None] == bags.index[rows]
        sums[first:end] += summing.double() @ nearest
    return sums / bags.offsets.diff()[:, None]
