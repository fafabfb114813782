"""The iterated-discrimination axis-parallel rectangle."""

from collections.abc import Iterator, Sequence
from dataclasses import field

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import POSITIVE, Rule, at_least
from milgpu.core.spaces import Range
from milgpu.fitting.protocol import solved_in_groups
from milgpu.learners.base import Solution, Task, parameter, with_parameters
from milgpu.learners.readable import ReadableLearner
from milgpu.runtime import monitor

BETWEEN = Rule("a number between 0 and 1", lambda value: POSITIVE.holds(value) and value < 1)
LEAST_WIDTH = 1e-6  # of a side, in standard deviations, so that one value alone lies inside it
LEAST_UNIT = 0.1  # of a score along a narrow side, likewise
BISECTIONS = 60


@with_parameters
class APR(ReadableLearner):
    """The box that holds an instance of every positive bag, on few features that shut out the negative instances.

    It grows a box of small total side length, greedily and with backfitting; picks the features that shut out the most
    negative instances; and repeats both on those features until all are needed. Then each side is widened by a
    Gaussian density estimate of the positive instances inside. `as_text()` gives the box.

    It adds the sides in the features' own units, as the paper does; if those differ, give `scale="standard"`. One
    wrong positive label stretches the box, and bag weights have no meaning. The paper's margin is one ångström, and
    here it is relative. The paper gives only a class; here a score falls from 1 at the centre to 0 at the nearest side.
    A bag scores as its best instance.

    Attributes
    ----------
    features_ : ndarray of shape (sides,)
        Their indices, the most discriminating first.
    low_, high_ : ndarray of shape (sides,)
        For the scaled features.
    unit_ : ndarray of shape (sides,)
        The distance along each that lowers a score by 1.

    References
    ----------
    Dietterich, Lathrop and Lozano-Pérez, "Solving the multiple instance problem with axis-parallel rectangles",
    Artificial Intelligence 89, 1997.
    """

    margin: float = parameter(
        default=1.0,
        allowed=POSITIVE,
        help="A feature shuts out a negative instance that lies this far outside, in mean standard deviations of the "
        "features, or further than along any other.",
    )
    tau: float = parameter(
        default=0.999,
        allowed=BETWEEN,
        search=[0.99, 0.999, 0.9999],
        help="The density's kernel, if it were at the centre of a side, would have this share of its mass inside.",
    )
    epsilon: float = parameter(
        default=0.01,
        allowed=BETWEEN,
        search=Range(2e-3, 0.02, log=True),
        help="The share of the density that the widened box leaves out along each feature.",
    )
    starts: int = parameter(
        default=4,
        allowed=at_least(1),
        help="The first start is the paper's. Growing ignores the negative bags, so if its box holds some, more are "
        "tried, far from them, and the box that holds the fewest is kept.",
    )
    features_: np.ndarray = field(init=False)
    low_: np.ndarray = field(init=False)
    high_: np.ndarray = field(init=False)
    unit_: np.ndarray = field(init=False)

    capabilities = ReadableLearner.capabilities.extended(batched=["tau", "epsilon"], weights=False)

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        """The tasks of one fold share their box until it is widened."""

        def solve(alike: list[Task]) -> Iterator[Solution]:
            training = bags.take(alike[0].train)
            box = self._tight(training, alike[0].y)
            ranges = np.ptp(training.x.cpu().numpy(), axis=0)
            for task in alike:
                task.learner._widen(*box)
                task.learner._note_spans(ranges)
                yield Solution(task.learner.compute_scores(bags, ["bag"])["bag"].cpu().numpy())

        return solved_in_groups(tasks, (task.train.tobytes() for task in tasks), solve)

    def _tight(self, bags: Bags, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The box's features; along those, the positive bags' instances that lie inside; and their deviations."""
        x = bags.x.cpu().numpy()
        in_positive_bag = np.repeat(y == 1, bags.sizes)
        positives = x[in_positive_bag]
        negatives = x[~in_positive_bag]
        spread = x.std(0)
        sizes = bags.sizes[y == 1]
        bag_of_negative = np.repeat(np.flatnonzero(y == 0), bags.sizes[y == 0])
        tried = []
        for seed in monitor.counted("boxes", [None, *_far_seeds(positives, sizes, negatives)[: self.starts - 1]]):
            features, low, high = iterated_box(positives, sizes, negatives, self.margin * spread.mean(), seed)
            inside = ((negatives[:, features] >= low) & (negatives[:, features] <= high)).all(1)
            tried.append((len(np.unique(bag_of_negative[inside])), features, low, high))
            if not inside.any():
                break
        _, features, low, high = min(tried, key=lambda box: box[0])
        rows = positives[:, features]
        return features, rows[((rows >= low) & (rows <= high)).all(1)], np.where(spread > 0, spread, 1.0)[features]

    def _widen(self, features: np.ndarray, inside: np.ndarray, spread: np.ndarray) -> None:
        low, high = widened(inside, self.tau, self.epsilon)
        self.features_ = features
        self.low_ = low - LEAST_WIDTH * spread
        self.high_ = high + LEAST_WIDTH * spread
        self.unit_ = np.maximum((self.high_ - self.low_) / 2, LEAST_UNIT * spread)

    def _score_instances(self, bags: Bags) -> Tensor:
        values = bags.x.cpu().numpy()[:, self.features_]
        depths = np.minimum(values - self.low_, self.high_ - values) / self.unit_
        return torch.from_numpy(depths.min(1)).to(bags.device)

    def _as_text(self, negative: str, positive: str) -> str:
        sides = map(self._range_as_text, self.features_, self.low_, self.high_)
        return "\n  ".join([f"A bag is {positive} if one of its instances meets all these conditions.", *sides])


def iterated_box(
    positives: np.ndarray, sizes: np.ndarray, negatives: np.ndarray, margin: float, seed: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The features, and the low and the high corner, once growing and discriminating leave the features as they are."""
    features = np.arange(positives.shape[1])
    while True:
        low, high = tight_box(positives[:, features], sizes, seed)
        needed = discriminating(negatives[:, features], low, high, margin)
        if not len(needed):
            return features, low, high
        if len(needed) == len(features):
            return features[needed], low[needed], high[needed]
        features = features[needed]


def tight_box(x: np.ndarray, sizes: np.ndarray, seed: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The corners of a small box with an instance of each bag, and with the row `seed` if there is one."""
    from milgpu.solvers.boxes import grow_box  # loads numba

    offsets = np.append(0, np.cumsum(sizes))
    first = _minimax_seed(x, offsets[:-1]) if seed is None else seed
    bag = np.repeat(np.arange(len(sizes)), sizes)
    chosen = x[grow_box(np.ascontiguousarray(x), bag, offsets, first, seed is not None)]
    return chosen.min(0), chosen.max(0)


def _minimax_seed(x: np.ndarray, starts: np.ndarray) -> int:
    """The row nearest to the box between the bags' highest minimum and their lowest maximum."""
    ends = np.sort([np.minimum.reduceat(x, starts).max(0), np.maximum.reduceat(x, starts).min(0)], axis=0)
    to_box = np.abs(x - x.clip(*ends)).sum(1)
    to_centre = np.abs(x - ends.mean(0)).sum(1)
    return int(np.lexsort([to_centre, to_box])[0])


def _far_seeds(positives: np.ndarray, sizes: np.ndarray, negatives: np.ndarray) -> list[int]:
    """The rows of the smallest positive bag, one of which is positive; the furthest from the negative ones first."""
    first = sizes[: sizes.argmin()].sum()
    distances = [np.abs(negatives - row).sum(1).min() for row in positives[first : first + sizes.min()]]
    return (first + np.argsort(np.negative(distances), kind="stable")).tolist()


def discriminating(negatives: np.ndarray, low: np.ndarray, high: np.ndarray, margin: float) -> np.ndarray:
    """The indices of features, taken greedily, that shut out every row that lies outside a box."""
    outside = np.maximum(low - negatives, negatives - high)
    shuts_out = (outside > margin) | ((outside > 0) & (outside == outside.max(1, keepdims=True)))
    chosen = []
    while shuts_out.any():
        chosen.append(shuts_out.sum(0).argmax())
        shuts_out = shuts_out[~shuts_out[:, chosen[-1]]]
    return np.array(chosen, np.int64)


def widened(inside: np.ndarray, tau: float, epsilon: float) -> tuple[np.ndarray, np.ndarray]:
    """The corners of the box around some rows, moved out until `epsilon / 2` of their density lies beyond each side."""
    width = np.ptp(inside, axis=0) / 2 / ndtri((1 + tau) / 2)
    return -_upper_end(-inside, width, epsilon / 2), _upper_end(inside, width, epsilon / 2)


def _upper_end(rows: np.ndarray, width: np.ndarray, share: float) -> np.ndarray:
    low = rows.max(0)
    high = low - ndtri(share) * width
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        leaves_too_much = ndtr((rows - middle) / np.where(width > 0, width, 1.0)).mean(0) > share
        low = np.where(leaves_too_much, middle, low)
        high = np.where(leaves_too_much, high, middle)
    return high
