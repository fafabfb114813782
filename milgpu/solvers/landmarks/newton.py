"""Newton's method on linear SVMs with a smoothed hinge.

A problem is to minimise `|w|^2 / 2 + sum C loss(slack)`, where `slack = 1 - y (w.f + b)`. The loss is the hinge
`max(slack, 0)`, except on the *curved* part, `|slack| < width / 2`, where a parabola joins its two arms. Its slope, the
*share*, runs from 0 to 1 there, and `beta = y C share` are the dual coefficients.

The width starts large, where the problem is easy, and narrows in stages. The first step of a stage keeps the curved
examples of the last, as in Madsen and Nielsen, "A finite smoothing algorithm for linear l1 estimation", SIAM Journal
on Optimization 3, 1993. The Hessian may be a sample's, so steps are made conjugate, and the line search is exact.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from milgpu.runtime.errors import InputError
from milgpu.solvers.landmarks.nystroem import OVERFLOW, PANEL, Features, block_rows
from milgpu.solvers.svm.batch import LEAST_RANGE

FIRST_WIDTH = 2.5  # at w = 0 every example is curved
FIRST_WARM_WIDTH = 0.1  # narrower, and even a good start takes many steps
NARROWING = 5.5  # the most that the width shrinks by, from stage to stage
MOST_DRIFT = 8  # `beta @ F` starts afresh once the changes summed into it are this many times as large as beta
MOST_STEPS = 2000
MOST_TRIALS = 50  # of a line search
SHORT_STEP = 0.3  # a step of less than this share of Newton's shows that the Hessian's sample is too small

# With many curved examples, a stage ends when a step changes their `beta` by less than this share.
SMALL_CHANGE = 0.2
SMALL_LAST_CHANGE = 0.03
SCORE_CHANGE = 4  # times `tol`: the root mean square change of the scores in the very last step

# The Hessian's sample starts at the largest of these sizes.
SAMPLE_PER_FEATURE = 6
SAMPLE_SHARE = 1 / 40  # of the examples
LEAST_SAMPLE = 2000


def share_of_cost(slack: Tensor, width: float) -> Tensor:
    """The slope of the smoothed hinge, from 0 to 1."""
    return (slack / width).add_(0.5).clamp_(0, 1)


def smoothed_hinge(slack: Tensor, width: float) -> Tensor:
    """The loss. It exceeds the hinge by at most `width / 8`, and only within `width / 2` of the margin."""
    return share_of_cost(slack, width).square_().mul_(width / 2).add_((slack - width / 2).clamp_min_(0))


class Newton:
    """The state of Newton's method on one problem.

    Parameters
    ----------
    features : Features
    y, costs : ndarray of shape (n,)
    weights : tensor of shape (rank + 1,)
        The start: w, and then b.
    scores : ndarray of shape (n,)
        Those of the start.
    width : float
        Of the curved part of the loss.
    tol : float
    is_warm : bool
        Whether the start is near the optimum, so that the widest stages can be left out.

    Attributes
    ----------
    weights : tensor of shape (rank + 1,)
    converged : bool
    """

    def __init__(
        self,
        features: Features,
        y: np.ndarray,
        costs: np.ndarray,
        weights: Tensor,
        scores: np.ndarray,
        width: float,
        tol: float,
        is_warm: bool,
    ) -> None:
        self.features = features
        self.weights = weights
        self.converged = False
        self._y = torch.from_numpy(y).to(weights.device)
        self._costs = torch.from_numpy(costs).to(weights.device)
        self._slack = torch.from_numpy(1 - y * scores).to(weights.device)
        self._in_training = self._costs > 0
        self._n_training = int(np.count_nonzero(costs))
        self._tol = tol
        first_width = max(width, FIRST_WARM_WIDTH if is_warm else FIRST_WIDTH)
        n_stages = 1 + math.ceil(math.log(first_width / width, NARROWING))
        self._widths = np.geomspace(first_width, width, n_stages).tolist()  # of this stage, and those to come
        self._hessian = Hessian(features, costs, weights)
        self._beta = torch.zeros_like(self._y)
        self._combined = torch.zeros_like(weights)  # `beta @ F`
        self._summed = weights.new_zeros(())  # the total size of the changes that went into it
        self._find_arms()
        self._keeps_last_arms = False
        self._is_conjugate = False
        self._last: tuple[Tensor, Tensor, Tensor] | None = None

    @property
    def _width(self) -> float:
        return self._widths[0]

    def scores(self) -> Tensor:
        """`weights @ F'`, of shape (n,)."""
        return self._y * (1 - self._slack)

    def _find_arms(self) -> None:
        """Set each example's arm: -1 where the loss is zero, 0 on its curved part, and 1 where it is linear."""
        has_loss = (self._slack >= -self._width / 2) & self._in_training
        is_linear = (self._slack > self._width / 2) & self._in_training
        arms = has_loss.char() + is_linear.char() - 1
        self._curved = arms == 0
        self._arms = arms.cpu().numpy()

    def change_of_beta(self) -> Tensor:
        """Bring `beta` up to date, and give what to add to `beta @ F`, of shape (n,): as a rule, its change.

        Near the optimum the change is small and sparse, so its product with F is quick, and adds little rounding.
        """
        share = share_of_cost(self._slack, self._width)
        if self._keeps_last_arms:
            share = torch.where(self._curved, self._slack / self._width + 0.5, share)
        beta = share.mul_(self._costs).mul_(self._y)
        change = beta - self._beta
        self._beta = beta
        summed = self._summed + change.abs().sum()
        size = beta.abs().sum()
        afresh = summed > MOST_DRIFT * size  # the rounding of earlier, larger changes would outweigh beta's own
        self._summed = torch.where(afresh, size, summed)
        self._combined.masked_fill_(afresh, 0.0)
        return torch.where(afresh, beta, change)

    def choose_direction(self, combined_change: Tensor) -> Tensor:
        """The direction of the next step, of shape (rank + 1,), given `change_of_beta() @ F`."""
        self._combined += combined_change
        downhill = self._combined.clone()
        downhill[:-1] -= self.weights[:-1]
        self._hessian.update(self._arms == 0, self._width)
        newton = self._hessian.solve(downhill)
        direction = newton
        self._is_conjugate = self._last is not None and not self._hessian.is_exact
        if self._last is not None and self._is_conjugate:
            last_downhill, last_newton, last_direction = self._last
            polak_ribiere = newton @ (downhill - last_downhill) / (last_newton @ last_downhill)
            direction = newton + polak_ribiere.clamp_min(0) * last_direction
        self._last = (downhill, newton, direction)
        return direction

    def step(self, direction: Tensor, score_change: Tensor) -> None:
        """Move along a direction, given the change of the scores, `direction @ F'`."""
        fall = self._y * score_change  # of the slack
        length = self._line_search(direction, fall)
        self.weights = self.weights + length * direction
        self._slack.sub_(fall, alpha=length)
        arms_before = self._arms
        curved = self._curved
        self._find_arms()
        n_curved = int(np.count_nonzero(arms_before == 0))
        n_moved = int(np.count_nonzero(self._arms != arms_before))
        if self._keeps_last_arms or (length == 0 and self._is_conjugate):  # such a direction need not lead downhill
            self._keeps_last_arms = False
            self._last = None
        elif length == 0 or self._ends_stage(curved, n_curved, n_moved, fall, length):
            self._next_stage()
        elif length < SHORT_STEP and n_moved < n_curved / 4 and not self._hessian.is_exact:
            self._hessian.double_sample()
            self._last = None

    def _ends_stage(self, curved: Tensor, n_curved: int, n_moved: int, fall: Tensor, length: float) -> bool:
        """Judge the last step, given the examples that were curved before it, and how many it moved to another arm."""
        is_last = len(self._widths) == 1
        if self._hessian.is_exact and n_moved == 0:  # the objective was one quadratic all the way
            is_newtons = n_curved > 0 and abs(length - 1) < 0.01
            if is_newtons or (fall * self._in_training).abs().max() * max(length, 1) < LEAST_RANGE * self._tol:
                return True
        if not is_last and n_moved < n_curved / 50 and length > 1 / 2:
            return True
        if n_curved <= 2 * len(self.weights):  # when so few hold w in place, one that lets go can move it far
            return False
        fall = fall * max(length, SHORT_STEP)
        beta_change = (fall * self._costs * curved).norm() / self._width / (self._beta * curved).norm()
        if not is_last:
            return bool(beta_change < SMALL_CHANGE)
        score_change = (fall * self._in_training).norm() / math.sqrt(self._n_training)
        scores = self.scores() * self._in_training
        deviations = (scores - scores.sum() / self._n_training) * self._in_training
        score_range = 4 * deviations.norm() / math.sqrt(self._n_training - 1)
        wanted = SCORE_CHANGE * self._tol * score_range.clamp(LEAST_RANGE, 1)
        return bool((beta_change < SMALL_LAST_CHANGE) & (score_change < wanted))

    def _next_stage(self) -> None:
        if len(self._widths) == 1:
            self._centre_bias()
            self.converged = True
            return
        del self._widths[0]
        self._last = None
        # If most examples are curved, that says nothing about which will stay so.
        self._keeps_last_arms = int((self._arms == 0).sum()) <= max(self._n_training / 2, len(self.weights))
        if not self._keeps_last_arms:
            self._find_arms()

    def _centre_bias(self) -> None:
        """If no example need be curved, a range of biases is optimal. Take its middle, so that rounding has no say."""
        has_loss = self._slack > 0
        edges = self._y * (self._slack - torch.where(has_loss, 1, -1) * self._width / 2)  # the shifts that curve each
        is_upper = has_loss == (self._y > 0)
        high = edges.masked_fill(~(is_upper & self._in_training), torch.inf).min()
        low = edges.masked_fill(~(~is_upper & self._in_training), -torch.inf).max()
        is_level = ((self._y * self._costs) @ has_loss.double()).abs() < 1e-12 * self._costs.sum()
        shift = torch.where(is_level & (low < high) & (high - low).isfinite(), (low + high) / 2, 0.0)
        self.weights = torch.cat([self.weights[:-1], self.weights[-1:] + shift])
        self._slack.sub_(self._y * shift)

    def _line_search(self, direction: Tensor, fall: Tensor) -> float:
        """The length that minimises the objective. Its slope is piecewise linear and rising: Newton finds the root."""
        w = direction[:-1]
        penalty_slope = self.weights[:-1] @ w
        penalty_curvature = w @ w
        start = self._slack / self._width + 0.5
        rate = fall / self._width
        gains = self._costs * fall
        curvatures = gains * rate

        def derivatives(length: float) -> Tensor:
            raw = torch.add(start, rate, alpha=-length)
            share = raw.clamp(0, 1)
            slope = penalty_slope + length * penalty_curvature - gains @ share
            return torch.stack([slope, penalty_curvature + curvatures @ (share == raw).double()])

        at_both_ends = torch.cat([derivatives(0.0), derivatives(1.0)])  # joined, so that a GPU is waited for once
        first_slope, _, slope, curvature = at_both_ends.tolist()
        if not math.isfinite(first_slope):
            raise InputError(OVERFLOW)
        if first_slope >= 0:
            return 0.0
        low = 0.0
        high = np.inf
        length = 1.0
        for _ in range(MOST_TRIALS):
            if abs(slope) <= 1e-3 * -first_slope and slope * slope <= 1e-6 * (curvature * length) ** 2:
                return length
            if slope < 0:
                low = length
            else:
                high = length
            length = length - slope / curvature if curvature > 0 else np.inf
            if not low < length < high:
                length = 4 * low if high == np.inf else (low + high) / 2
            slope, curvature = derivatives(length).tolist()
        return low


def run_newton(solvers: Sequence[Newton]) -> None:
    """Take problems on the same features to their optima, as columns of one product."""
    active = list(solvers)
    for _ in range(MOST_STEPS):
        if not active:
            break
        features = active[0].features
        combined = features.combine(torch.stack([solver.change_of_beta() for solver in active]))
        directions = [solver.choose_direction(row) for solver, row in zip(active, combined, strict=True)]
        changes = features.scores(torch.stack(directions))
        for solver, direction, change in zip(active, directions, changes, strict=True):
            solver.step(direction, change)
        active = [solver for solver in active if not solver.converged]


class Hessian:
    """`I + sum of (C / width) f f'` over the examples f on the curved part of the loss.

    It follows that set from step to step, adding the examples that come and subtracting those that go. If there are
    many, it takes a sample of them, in which an example's chance is proportional to its cost.

    Parameters
    ----------
    features : Features
    costs : ndarray of shape (n,)
    like : tensor of shape (rank + 1,)
        Gives the size and the device.

    Attributes
    ----------
    is_exact : bool
        Whether the last `update` took every curved example.
    """

    def __init__(self, features: Features, costs: np.ndarray, like: Tensor) -> None:
        self._features = features
        self._costs = costs
        self._largest_cost = float(costs.max())
        self._draws = np.random.default_rng(0).random(len(costs), np.float32)
        self._sample_size = max(LEAST_SAMPLE, SAMPLE_PER_FEATURE * len(like), SAMPLE_SHARE * len(costs))
        self._unit = 0.0  # of the weights: the cost that one member of the sample stands for
        self._counted = np.zeros(len(costs))  # each example's weight in `_sum`
        self._sum = like.new_zeros((len(like), len(like)), dtype=features.dtype)  # its lower triangle
        self._step = block_rows(like.device, len(like))
        self.is_exact = True

    def update(self, curved: np.ndarray, width: float) -> None:
        """Factorise the Hessian, given a mask of shape (n,) of the curved examples and the width of the curved part."""
        weights = self._sample(self._costs * curved)
        changed = np.flatnonzero(weights != self._counted)
        members = np.flatnonzero(weights)
        if len(changed) < len(members):
            self._add(changed, (weights - self._counted)[changed])
        else:
            self._sum.zero_()
            self._add(members, weights[members])
        self._counted = weights

        matrix = self._sum.double() * (self._unit / width)
        diagonal = matrix.diagonal()
        diagonal[:-1] += 1
        if not len(members):  # nothing determines the bias; the line search will
            diagonal[-1:] += self._largest_cost / width
        damping = 10 * torch.finfo(self._sum.dtype).eps
        while True:
            self._factor, failed = torch.linalg.cholesky_ex(matrix)
            if not failed:
                break
            if not matrix.isfinite().all():
                raise InputError(OVERFLOW)
            diagonal.add_(damping * diagonal.abs().max())  # rounding has made it indefinite
            damping *= 10

    def double_sample(self) -> None:
        """Take twice as many examples from the next `update` on."""
        self._sample_size *= 2

    def solve(self, vector: Tensor) -> Tensor:
        """The inverse times a vector of shape (rank + 1,)."""
        half = torch.linalg.solve_triangular(self._factor, vector[:, None], upper=False)
        return torch.linalg.solve_triangular(self._factor.T, half, upper=True)[:, 0]

    def _sample(self, costs: np.ndarray) -> np.ndarray:
        """Weights whose expectation is `costs / _unit`. The unit moves seldom, so that the sample stays the same."""
        self.is_exact = int(np.count_nonzero(costs)) <= 1.5 * self._sample_size
        if self.is_exact:
            self._unit = self._largest_cost
            return costs / self._unit
        wanted = costs.sum() / self._sample_size
        if not wanted / 1.5 < self._unit < wanted * 1.5:
            self._unit = wanted
        chances = costs / self._unit
        return np.maximum(chances, 1) * (self._draws < chances)

    def _add(self, examples: np.ndarray, weights: np.ndarray) -> None:
        for first in range(0, len(examples), self._step):
            some = slice(first, first + self._step)
            rows = self._features.rows(examples[some])
            weighted = rows * torch.from_numpy(weights[some, None]).to(rows)
            for start in range(0, len(self._sum), PANEL):
                stop = start + PANEL
                self._sum[start:stop, :stop].addmm_(weighted[:, start:stop].T, rows[:, :stop])
