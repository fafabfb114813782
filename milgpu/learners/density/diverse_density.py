"""Diverse Density, its mean form, and EM-DD.

An instance is positive with probability `q = exp(-D)`, where `D = sum_f s_f^2 (x_f - c_f)^2`. The three differ in
how q makes a bag's probability p, and all maximise the likelihood of the bag labels over the concept c and the
feature scales s. A row `[c, s]` is called theta; one is optimised for each start.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import SEED, at_least
from milgpu.core.segments import bag_argmax, bag_mean, bag_sum
from milgpu.learners.base import Capabilities, Learner, parameter, with_parameters
from milgpu.nn import Aggregator, MaxAggregator, MeanAggregator, NoisyOrAggregator
from milgpu.solvers.distances import metric, nearest_in_sets, powers
from milgpu.solvers.lbfgs import LBFGSResult, minimize

FLOOR = 1e-8  # under D and under every probability, so that no bag's loss is infinite
FAR = 60.0  # a cap on D, which keeps q from the slow subnormal numbers
TOL = 1e-4  # on the gradient of the mean loss
# Successive halving: after this many iterations a quarter of the starts go on, and so again after twice as many.
STAGE_ITERATIONS = 10
KEPT = 4
WHOLE_BAGS = 4  # only a whole positive bag is sure to hold a positive instance; from several, one will be typical
REFERENCE_BAGS = 20  # of each class, against which candidates are screened
# From D of shape (instances, starts) and those starts' indices, to each start's summed loss and its derivative by D.
Loss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Likelihood:
    """The training bags, as the optimiser needs them.

    Attributes
    ----------
    bags : Bags
    terms : tensor of shape (instances, 2 * features + 1)
        The instances' powers, of which D is a linear function.
    positive : bool tensor of shape (bags, 1)
    weights : tensor of shape (bags, 1)
        Their mean is 1.
    """

    bags: Bags
    terms: Tensor
    positive: Tensor
    weights: Tensor

    @classmethod
    def of(cls, bags: Bags, y: np.ndarray, weights: np.ndarray | None) -> "Likelihood":
        """From scaled bags, and their codes and weights."""
        weights = np.ones(len(bags)) if weights is None else weights / weights.mean()
        return cls(
            bags,
            terms=powers(bags.x),
            positive=torch.tensor(y == 1)[:, None].to(bags.device),
            weights=torch.tensor(weights)[:, None].to(bags.device),
        )

    def distances(self, theta: Tensor) -> Tensor:
        """D, of shape (instances, starts)."""
        c, s = theta.chunk(2, 1)
        return (self.terms @ metric(c, s.square()).T).clamp_(FLOOR, FAR)

    def log_loss(self, p: Tensor) -> tuple[Tensor, Tensor]:
        """For bag probabilities of shape (bags, starts), each start's summed loss, and its derivative by p."""
        of_label = torch.where(self.positive, p, 1 - p) + FLOOR
        slope = torch.where(self.positive, -self.weights, self.weights) / of_label
        return -(self.weights * of_label.log()).sum(0), slope

    def descend(self, loss: Loss, theta: Tensor, max_iter: int) -> LBFGSResult:
        """L-BFGS on the mean loss, from each row of theta."""
        n_bags = len(self.bags)
        width = self.bags.n_features

        def objective(theta: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
            value, slope = loss(self.distances(theta), active)
            c, s = theta.chunk(2, 1)
            # The sums over the instances of slope * x^2, of slope * x, and of slope.
            squares, firsts, total = (slope.T @ self.terms).split([width, width, 1], 1)
            moment = c * total - firsts
            by_c = s * s * moment
            by_s = s * (squares + c * (moment - firsts))
            return value / n_bags, torch.cat([by_c, by_s], 1) * (2 / n_bags)

        return minimize(objective, theta, tol=TOL, max_iter=max_iter, history=10, with_gradient=True)


@with_parameters
class DiverseDensityLearner(Learner):
    """The base of `DD`, `MDD` and `EMDD`. A subclass names its `_aggregator`, and defines `_loss` or `_search`.

    Attributes
    ----------
    centre_, scales_ : ndarray of shape (features,)
        The concept c and the feature scales s, for the scaled features.
    loss_ : float
        The mean negative log likelihood of the training bags.
    """

    max_starts: int = parameter(
        default=64,
        allowed=at_least(1),
        help="c starts at the instances of positive bags: at all of them, or those of randomly drawn bags up to this "
        "number. Of large bags, those are taken that lie nearest to other positive bags. All starts are one batch, "
        "from which the worst drop out early.",
    )
    max_iter: int = parameter(
        default=100,
        allowed=at_least(1),
        search=[10, 30, 100],
        help="The most iterations of L-BFGS. There is no penalty, so this is what limits overfitting.",
    )
    random_state: int | None = parameter(default=0, allowed=SEED, help="Draws the bags that give the starts.")

    capabilities = Capabilities(weights=True, log_odds=True)
    _aggregator: ClassVar[Aggregator]

    def _loss(self, data: Likelihood, D: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
        """A `Loss`. It may overwrite D."""
        raise NotImplementedError

    def _fit(self, bags: Bags, y: np.ndarray, sample_weight: np.ndarray | None = None) -> None:
        data = Likelihood.of(bags, y, sample_weight)
        theta, losses = self._search(data, self._starts(bags, y))
        centre, scales = theta[int(losses.argmin())].cpu().numpy().reshape(2, -1)
        self.centre_ = centre.copy()
        self.scales_ = np.abs(scales)
        self.loss_ = float(losses.min())

    def _starts(self, bags: Bags, y: np.ndarray) -> Tensor:
        centres = starting_centres(bags, y, self.max_starts, self.random_state)
        # With s = 1, q would start at nearly 0 in many dimensions, where the likelihood is flat.
        total_variance = float(bags.x.var(0, correction=0).sum()) or 1.0
        return torch.cat([centres, torch.full_like(centres, total_variance**-0.5)], 1)

    def _search(self, data: Likelihood, theta: Tensor) -> tuple[Tensor, Tensor]:
        """The thetas that are left at the end, and their mean losses."""
        loss = partial(self._loss, data)
        left = self.max_iter
        for iterations in (STAGE_ITERATIONS, 2 * STAGE_ITERATIONS):
            if len(theta) > KEPT and left > iterations:
                result = data.descend(loss, theta, iterations)
                left -= iterations
                best_first = result.value.argsort(stable=True)
                theta = result.x[best_first[: max(KEPT, len(theta) // KEPT)]]
        result = data.descend(loss, theta, left)
        return result.x, result.value

    def _score_instances(self, bags: Bags) -> Tensor:
        centre = torch.tensor(self.centre_).to(bags.device)
        scales = torch.tensor(self.scales_).to(bags.device)
        D = ((bags.x - centre) * scales).square().sum(1) + FLOOR
        return -D - torch.log(-torch.expm1(-D))  # the logit of q

    def _score_bags(self, bags: Bags) -> Tensor:
        return self._aggregator(self._score_instances(bags), bags)


@with_parameters
class DD(DiverseDensityLearner):
    """Diverse Density: the point c that is near some instance of every positive bag, and far from all negative ones.

    An instance is positive with probability `q = exp(-sum_f s_f^2 (x_f - c_f)^2)`, and a bag with `1 - prod(1 - q)`.

    References
    ----------
    Maron and Lozano-Pérez, "A framework for multiple-instance learning", NIPS 1997.
    """

    _aggregator = NoisyOrAggregator()

    def _loss(self, data: Likelihood, D: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
        q = D.neg_().exp_()
        not_q = 1 - q
        log_negative = bag_sum(not_q.log(), data.bags)
        p = FLOOR - log_negative.expm1()
        value = -(data.weights * torch.where(data.positive, p.log(), log_negative)).sum(0)
        by_log_negative = data.weights * torch.where(data.positive, log_negative.exp() / p, -1.0)
        return value, q.div_(not_q).mul_(by_log_negative.index_select(0, data.bags.index))


@with_parameters
class MDD(DiverseDensityLearner):
    """Diverse Density with the mean in place of noisy-OR.

    An instance is positive with probability `q = exp(-sum_f s_f^2 (x_f - c_f)^2)`, and a bag with `mean(q)`.
    One positive instance can be outvoted, so this is no proper multiple-instance rule.

    References
    ----------
    Maron, "Learning from ambiguity", PhD thesis, MIT, 1998.
    """

    _aggregator = MeanAggregator(probabilities=True)

    def _loss(self, data: Likelihood, D: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
        bags = data.bags
        q = D.neg_().exp_()
        value, by_p = data.log_loss(bag_mean(q, bags))
        sizes = bags.offsets.diff()[:, None]
        return value, q.mul_((by_p / -sizes).index_select(0, bags.index))


@with_parameters
class EMDD(DiverseDensityLearner):
    """EM-DD: each round takes every bag's instance nearest to the concept c, and refits c and the scales s to those.

    An instance is positive with probability `q = exp(-sum_f s_f^2 (x_f - c_f)^2)`, and a bag with `max(q)`.
    A start ends when its likelihood stops rising, or after `max_iter` iterations in all. The likeliest start wins.

    References
    ----------
    Zhang and Goldman, "EM-DD: an improved multiple-instance learning technique", NIPS 2001.
    """

    _aggregator = MaxAggregator()

    def _search(self, data: Likelihood, theta: Tensor) -> tuple[Tensor, Tensor]:
        nearest, losses = _expectation(data, theta)
        for done in range(0, self.max_iter, STAGE_ITERATIONS):
            iterations = min(STAGE_ITERATIONS, self.max_iter - done)
            new_theta = data.descend(partial(_loss_at, data, nearest), theta, iterations).x
            new_nearest, new_losses = _expectation(data, new_theta)
            gains = losses - new_losses
            better = new_losses < losses
            losses = losses.minimum(new_losses)
            kept = losses.argsort(stable=True)[: max(KEPT, len(theta) // 2)]
            theta = torch.where(better[:, None], new_theta, theta)[kept]
            nearest = torch.where(better, new_nearest, nearest)[:, kept]
            losses = losses[kept]
            if float(gains[kept].max()) < 10 * TOL:
                break
        return theta, losses


def _expectation(data: Likelihood, theta: Tensor) -> tuple[Tensor, Tensor]:
    """The row of each bag's nearest instance, of shape (bags, starts), and each start's mean loss."""
    D = data.distances(theta)
    nearest = bag_argmax(-D, data.bags)
    summed, _ = data.log_loss((-D.gather(0, nearest)).exp())
    return nearest, summed / len(data.bags)


def _loss_at(data: Likelihood, nearest: Tensor, D: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
    """The `Loss` in which each bag is the instance that `nearest` names."""
    rows = nearest.index_select(1, active)
    q = D.gather(0, rows).neg_().exp_()
    value, by_q = data.log_loss(q)
    return value, D.zero_().scatter_(0, rows, -by_q * q)


def starting_centres(bags: Bags, y: np.ndarray, most: int, seed: int | None) -> Tensor:
    """Where the search begins: at instances of randomly drawn positive bags, among which must be a positive one.

    If `WHOLE_BAGS` bags have more than `most` instances, the ones are taken that lie nearest to other positive bags,
    compared with negative ones.

    Parameters
    ----------
    bags : Bags
    y : ndarray of shape (bags,)
        0 or 1.
    most : int
    seed : int or None

    Returns
    -------
    tensor of shape (at most `most`, features)
    """
    rng = np.random.default_rng(seed)
    positives = rng.permutation(np.flatnonzero(y))
    candidates = bags.take(positives[:WHOLE_BAGS])
    if candidates.n_instances <= most:
        return bags.x[torch.from_numpy(bags.rows_of(positives)[:most]).to(bags.device)]
    negatives = rng.permutation(np.flatnonzero(y == 0))
    to_negatives = _distances(candidates, bags.take(negatives[:REFERENCE_BAGS])).mean(1)
    others = positives[:REFERENCE_BAGS]
    # The distance to a candidate's own bag is 0, and does not count.
    to_positives = _distances(candidates, bags.take(others)).sum(1) / max(1, len(others) - 1)
    best_first = (to_positives - to_negatives).argsort(stable=True)
    return candidates.x[best_first[:most]]


def _distances(candidates: Bags, bags: Bags) -> Tensor:
    """The squared distance from each candidate instance to each bag's nearest, of shape (instances, bags)."""
    return torch.cat([block for _, block in nearest_in_sets(candidates.x, bags.x, bags.index, len(bags))])
