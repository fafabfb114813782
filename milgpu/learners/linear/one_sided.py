"""Learning from one-sided noise: Blum and Kalai's reduction, and minimum one-sided disagreement."""

import warnings
from collections.abc import Callable
from dataclasses import field
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from milgpu.core.bags import Bags, SparseBags
from milgpu.core.rules import FRACTION, POSITIVE, SEED, at_least, one_of
from milgpu.core.spaces import Range
from milgpu.learners.base import Capabilities, Learner, parameter, with_parameters
from milgpu.solvers.half_spaces import best_half_space
from milgpu.solvers.lbfgs import minimize

LEAST_POSITIVE = 1e-6  # share of the instances
RATE_C = 1.0  # for the model that only finds gamma


@with_parameters
class BlumKalai(Learner):
    """Logistic regression on inherited labels, with its loss corrected for their one-sided noise.

    If instances are drawn independently, a positive one always inherits its own label, and a negative one does so with
    a probability gamma that is the same for all. So on average, the target 1 for an instance of a positive bag, and
    `1 - 1 / gamma` for one of a negative bag, give the loss on the true labels. Unlike SIL's, its threshold therefore
    suits instances. A bag scores as its best instance.

    The paper allows any learner that tolerates noise, has bags of one size, and takes one instance from each. This
    takes them all. Where bags of one class differ from the others in more than their positive instances, the
    correction is wrong, and `OneSided` or `MILR` is safer.

    Attributes
    ----------
    coef_ : ndarray of shape (features,)
        For the scaled features.
    intercept_ : float
    noise_ : float
        `1 - gamma`, as it was given or found.

    References
    ----------
    Blum and Kalai, "A note on learning from multiple-instance examples", Machine Learning 30, 1998.
    Natarajan, Dhillon, Ravikumar and Tewari, "Learning with noisy labels", NIPS 2013.
    """

    C: float = parameter(
        default=0.1,
        kw_only=False,
        allowed=POSITIVE,
        search=Range(1e-4, 1e1, log=True),
        help="The inverse strength of the L2 penalty. It is multiplied by gamma, since noisy labels say less.",
    )
    noise: float | str = parameter(
        default="auto",
        allowed=FRACTION | one_of(0, "auto", "sizes", "fitted"),
        search=["sizes", "fitted"],
        help='The share of the negative instances that lie in positive bags. "sizes" derives it from the bags\' labels '
        'and sizes, as the paper does. "fitted" takes the likeliest under a linear model. "auto" is "sizes", unless '
        "every bag has one instance.",
    )
    tol: float = parameter(
        default=1e-7, allowed=POSITIVE, help="The largest gradient entry of the mean loss to stop at."
    )
    max_iter: int = parameter(default=2000, allowed=at_least(1), help="The most iterations of L-BFGS.")
    coef_: np.ndarray = field(init=False)
    intercept_: float = field(init=False)
    noise_: float = field(init=False)

    capabilities = Capabilities(weights=True, sparse=True)

    def _fit(self, bags: Bags, y: np.ndarray, sample_weight: np.ndarray | None = None) -> None:
        weights = np.ones(len(y)) if sample_weight is None else sample_weight
        in_negative_bag = torch.tensor(np.repeat(y == 0, bags.sizes)).to(bags.device)
        rows = _Rows(bags, weights, self.tol, self.max_iter)
        if self.noise == "fitted" or (self.noise == "auto" and bags.sizes.max() == 1):
            gamma = rows.likeliest_gamma(in_negative_bag)
        elif isinstance(self.noise, str):
            gamma = gamma_from_sizes(bags.sizes, y, weights)
        else:
            gamma = 1 - self.noise
        # With less, the negative instances would outnumber all instances, and the loss would have no minimum.
        gamma = max(gamma, np.average(y == 0, weights=weights * bags.sizes) / (1 - LEAST_POSITIVE))
        targets = torch.where(in_negative_bag, 1 - 1 / gamma, torch.ones_like(rows.shares))
        self.coef_, self.intercept_, _ = rows.fitted(
            lambda logits, _: softplus(logits) - targets * logits, self.C * gamma
        )
        self.noise_ = float(max(0.0, 1 - gamma))

    def _slopes(self) -> np.ndarray:
        return self.coef_

    def _score_instances(self, bags: Bags) -> Tensor:
        return bags.matrix @ torch.tensor(self.coef_).to(bags.device) + self.intercept_


def gamma_from_sizes(sizes: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    """The share of the negative instances that lie in negative bags, if all instances are drawn independently."""

    def bag_loss(log_rate: float) -> float:
        log_negative = -np.exp(log_rate) * sizes  # an instance is negative with probability exp(-rate)
        return -weights @ np.where(y == 1, np.log(-np.expm1(log_negative)), log_negative)

    rate = np.exp(minimize_scalar(bag_loss, bounds=(-25, 3), options={"xatol": 1e-10}).x)
    return min(1.0, float(np.average(y == 0, weights=weights * sizes) * np.exp(rate)))


class _Rows:
    """The training instances, standardised, to which linear models are fitted."""

    def __init__(self, bags: Bags, weights: np.ndarray, tol: float, max_iter: int) -> None:
        self.total = float(weights @ bags.sizes)
        self.shares = torch.tensor(np.repeat(weights, bags.sizes) / self.total).to(bags.device)
        if isinstance(bags, SparseBags):
            self.deviation = bags.matrix.step_units()
            self.mean = torch.zeros_like(self.deviation)
            self.x: Any = bags.matrix / self.deviation
        else:
            self.mean = self.shares @ bags.x
            deviation = (self.shares @ (bags.x - self.mean).square()).sqrt()
            self.deviation = torch.where(deviation > 1e-12, deviation, 1.0)
            self.x = (bags.x - self.mean) / self.deviation
        self.tol = tol
        self.max_iter = max_iter

    def fitted(self, loss: Callable[[Tensor, Tensor], Tensor], C: float) -> tuple[np.ndarray, float, float]:
        """The w, the b and the one more number that minimise a loss of each row's logit and that number."""

        def objective(thetas: Tensor, _: Tensor) -> Tensor:
            w, b, more = thetas[0].split([len(self.mean), 1, 1])
            penalty = (w / self.deviation).square().sum() / (2 * C * self.total)
            return (self.shares @ loss(self.x @ w + b, more) + penalty)[None]

        result = minimize(objective, self.mean.new_zeros((1, len(self.mean) + 2)), tol=self.tol, max_iter=self.max_iter)
        if not result.converged.all():
            warnings.warn("BlumKalai's fit stopped short of tol; lower C or raise max_iter", ConvergenceWarning, 2)
        w = result.x[0, :-2] / self.deviation
        return w.cpu().numpy(), float(result.x[0, -2] - w @ self.mean), float(result.x[0, -1])

    def likeliest_gamma(self, in_negative_bag: Tensor) -> float:
        """Under the model that an instance lies in a negative bag with probability `gamma * sigmoid(-logit)`."""

        def loss(logits: Tensor, gamma_logit: Tensor) -> Tensor:
            log_negative = logsigmoid(gamma_logit) + logsigmoid(-logits)
            log_positive = torch.logaddexp(logsigmoid(-gamma_logit), logsigmoid(gamma_logit) + logsigmoid(logits))
            return -torch.where(in_negative_bag, log_negative, log_positive)

        return float(expit(self.fitted(loss, RATE_C)[2]))


@with_parameters
class OneSided(Learner):
    """The half-space that holds no instance of a negative bag, and as many instances of positive bags as it can.

    The first condition always holds on the training bags, so one wrong negative label can spoil the fit, and bag
    weights have no meaning. The second is met exactly for one or two features, and approximately for more.

    Attributes
    ----------
    coef_ : ndarray of shape (features,)
        For the scaled features. It has unit length, so a score is the distance from the boundary.
    intercept_ : float

    References
    ----------
    Simon, "PAC-learning in the presence of one-sided classification noise", ISAIM 2012.
    Theorem 1 of Doran and Ray, "Learning instance concepts from multiple-instance data with bags as distributions",
    AAAI 2014.
    """

    planes: int = parameter(
        default=100,
        allowed=at_least(0),
        search=[0, 10, 100],
        help="For more than two features, the number of planes in which the half-space is turned to its best angle.",
    )
    random_state: int | None = parameter(default=0, allowed=SEED, help="Draws those planes.")

    capabilities = Capabilities(cpu_only=True)

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        x = bags.x.cpu().numpy()
        in_positive_bag = np.repeat(y == 1, bags.sizes)
        rng = np.random.default_rng(self.random_state)
        self.coef_, threshold = best_half_space(x[in_positive_bag], x[~in_positive_bag], self.planes, rng)
        self.intercept_ = -threshold

    def _slopes(self) -> np.ndarray:
        return self.coef_

    def _score_instances(self, bags: Bags) -> Tensor:
        return bags.x @ torch.tensor(self.coef_).to(bags.device) + self.intercept_
