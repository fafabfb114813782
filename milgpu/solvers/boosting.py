"""Gradient boosting of instance scores s on a loss of their bags. LightGBM grows each tree.

A bag's logit is `log(mean(exp(r s))) / r`, which for r = 0 is `mean(s)`. An instance gets its bag's gradient and
curvature, times its share of that logit. All the sequences of trees grow on one binned copy of the features, where a
bag that one holds out has no gradient. So every sequence knows the scores of all the bags at every round.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np
import scipy.sparse

from milgpu.core.sparse import SparseMatrix
from milgpu.runtime.monitor import Advance

# From some bags' logits and their indices, to their weighted loss, and its first and second derivative in each logit.
Loss = Callable[[np.ndarray, np.ndarray], tuple[float, np.ndarray, np.ndarray]]

STRIDE = 10  # rounds from one look at the held-out loss to the next
LEAST_GAIN = 0.005  # of the first held-out loss, by which that must fall to count as lower
GUIDED_ROUNDS = 30  # over which a guide fades
MOST_STEP = 3.0  # of a leaf, before the learning rate
MOST_STRETCH = 30.0  # of a tree under the mean
BINNED_ROWS = 100_000  # from which the bins are found
SPARSE_BINS = 8
MOST_FEATURES = 1000  # of sparse rows, in one sequence. A split costs as much for a rare feature as for any.
THREADED_VALUES = 50_000  # in the features, from which threads gain more than they wait


def binned(x: np.ndarray | SparseMatrix, fewest_rows: int, threads: int) -> lightgbm.Dataset | SparseMatrix:
    """The rows in LightGBM's bins, less any feature that could not give a leaf of so many rows.

    Sparse rows of very many features stay as they are, since each sequence bins its own choice of them.
    """
    if isinstance(x, SparseMatrix) and x.shape[1] > MOST_FEATURES:
        return x
    settings = {"min_data_in_leaf": fewest_rows, "num_threads": threads, "verbose": -1}
    if isinstance(x, SparseMatrix):
        settings["max_bin"] = SPARSE_BINS
        return lightgbm.Dataset(scipy.sparse.csr_matrix(x.csr), params=settings).construct()
    # LightGBM never draws the threshold below a feature's last bin, so that bin goes to a value that no row has.
    sample = x[np.random.default_rng(0).permutation(len(x))[:BINNED_ROWS]]
    highest = np.nan_to_num(np.fmax.reduce(sample))
    bins = lightgbm.Dataset(np.vstack([sample, highest + np.abs(highest) + 1]), params=settings)
    return lightgbm.Dataset(x, reference=bins, params=settings).construct()


def telling_features(x: SparseMatrix, gradient: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """The indices of the `MOST_FEATURES` features whose presence in a row would gain most as the first split."""
    is_present = abs(x.csr.sign())
    gains = (gradient @ is_present) ** 2 / (curvature @ is_present + curvature.max())
    return np.sort(np.argsort(-gains, kind="stable")[:MOST_FEATURES])


@dataclass(frozen=True)
class Problem:
    """What the sequences of one model share.

    Attributes
    ----------
    data : lightgbm.Dataset or SparseMatrix
        From `binned`.
    sizes : ndarray of shape (bags,)
    loss : Loss
    bias : float
        Every instance's first score.
    sharpness : float
        r.
    settings : dict
        LightGBM's.
    guide : ndarray of shape (instances,) or None
        In the first rounds it is added to the scores when their shares are found.
    """

    data: lightgbm.Dataset | SparseMatrix
    sizes: np.ndarray
    loss: Loss
    bias: float
    sharpness: float
    settings: dict[str, Any]
    guide: np.ndarray | None = None


class TreeSequence:
    """Trees that are boosted on some of the bags.

    Parameters
    ----------
    problem : Problem
    train, held_out : ndarray
        Indices of bags.
    settings : dict
        LightGBM's, besides the problem's.

    Attributes
    ----------
    features : int ndarray
        Those that the booster has.
    booster : lightgbm.Booster or None
        None if there is no feature to split on.
    stretches : list of float
        What each tree's leaves are multiplied by.
    """

    def __init__(self, problem: Problem, train: np.ndarray, held_out: np.ndarray, settings: dict[str, Any]) -> None:
        self.problem = problem
        self.train = train
        self.held_out = held_out
        self.stretches: list[float] = []
        self._starts = np.cumsum(problem.sizes) - problem.sizes
        self._unstretched = np.zeros(len(problem.sizes))  # under the mean, the bags' means of LightGBM's own scores
        self._logits = np.full(len(problem.sizes), problem.bias)
        data: Any = problem.data
        if isinstance(data, SparseMatrix):
            self.features = telling_features(data, *self._shared_out(np.float32(1), problem.sizes))
            data = binned(SparseMatrix(data.csr[:, self.features]), problem.settings["min_data_in_leaf"], 1)
        else:
            self.features = np.arange(data.num_feature())
        fixed = {"objective": "none", "deterministic": True, "max_delta_step": MOST_STEP, "verbose": -1}
        can_split = any(map(data.feature_num_bin, range(len(self.features))))
        self.booster = lightgbm.Booster(problem.settings | settings | fixed, data) if can_split else None

    def grow(self, rounds: int) -> None:
        """Add up to so many trees. A round that finds no split adds none."""
        if self.booster is not None:
            for _ in range(rounds):
                self.booster.update(fobj=self._derivatives)

    def held_out_loss(self) -> float:
        """That of the trees before the latest, which are as many as `stretches`."""
        return self.problem.loss(self._logits[self.held_out], self.held_out)[0]

    def _derivatives(self, scores: np.ndarray, _: lightgbm.Dataset) -> tuple[np.ndarray, np.ndarray]:
        """Take in the latest tree, and give each instance's gradient and curvature for the next."""
        problem = self.problem
        assert self.booster is not None
        has_new_tree = self.booster.current_iteration() > len(self.stretches)
        if not problem.sharpness:
            if has_new_tree:
                self._add_stretched(np.add.reduceat(scores, self._starts) / problem.sizes)
            return self._shared_out(np.float32(1), problem.sizes)
        self.stretches += [1.0] * has_new_tree
        weights, totals, peaks = self._exponentials(scores)
        self._logits = problem.bias + (peaks + np.log(totals / problem.sizes)) / problem.sharpness
        if problem.guide is not None and len(self.stretches) < GUIDED_ROUNDS:
            fading = 1 - len(self.stretches) / GUIDED_ROUNDS
            weights, totals, _peaks = self._exponentials(scores + fading * problem.guide)
        return self._shared_out(weights, totals)

    def _shared_out(self, weights: Any, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bags' gradients and curvatures, among instances with these `weights`, which have a total in each bag."""
        problem = self.problem
        by_bag = np.zeros((2, len(totals)))
        by_bag[:, self.train] = problem.loss(self._logits[self.train], self.train)[1:]
        gradient, curvature = (by_bag / totals).astype(np.float32).repeat(problem.sizes, 1) * weights
        return gradient, curvature

    def _exponentials(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`exp(r s - peak)`, each bag's sum of those, and its peak."""
        single = np.multiply(scores, self.problem.sharpness, dtype=np.float32)
        peaks = np.maximum.reduceat(single, self._starts)
        single -= peaks.repeat(self.problem.sizes)
        np.exp(single.clip(min=-40, out=single), out=single)  # subnormal numbers are slow
        return single, np.add.reduceat(single, self._starts), peaks

    def _add_stretched(self, unstretched: np.ndarray) -> None:
        """A tree moves a bag's mean far less than it moves an instance, so Newton's step sets its length."""
        step = unstretched - self._unstretched
        self._unstretched = unstretched
        _, gradient, curvature = self.problem.loss(self._logits[self.train], self.train)
        own = step[self.train]
        best = -(gradient @ own) / max(curvature @ own**2, 1e-300)
        self.stretches.append(float(np.clip(best * self.problem.settings["learning_rate"], 0, MOST_STRETCH)))
        self._logits = self._logits + self.stretches[-1] * step


def boost(
    sequences: Sequence[TreeSequence], rounds: int, patience: int | None, threads: int, advance: Advance
) -> tuple[float, list[int]]:
    """Grow some sequences side by side, until the sum of their held-out losses has not fallen for `patience` rounds.

    Returns
    -------
    loss : float
        The least such sum; without a `patience`, the last.
    counts : list of int
        How many trees each sequence had then.
    """
    with ThreadPoolExecutor(threads, initializer=_silence_thread) as pool:

        def grown_by(count: int) -> float:
            each = pool.map if threads > 1 else map
            list(each(lambda sequence: sequence.grow(count), sequences))
            return sum(sequence.held_out_loss() for sequence in sequences)

        least_gain = LEAST_GAIN * abs(grown_by(1))  # a tree is taken in by the round after it
        best = (np.inf, 0, [0] * len(sequences))
        for done in range(0, rounds, STRIDE):
            count = min(STRIDE, rounds - done)
            loss = grown_by(count)
            advance(count)
            if patience is None or loss < best[0] - least_gain:
                best = (loss, done, [len(sequence.stretches) for sequence in sequences])
            elif done - best[1] >= patience:
                break
    return best[0], best[2]


def _silence_thread() -> None:
    """LightGBM's verbosity belongs to a thread, and is set by whatever that thread builds."""
    lightgbm.Dataset(np.zeros((1, 1)), params={"verbose": -1, "num_threads": 1}).construct()
