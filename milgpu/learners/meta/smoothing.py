"""Spreading a learner's instance scores over the instances' positions."""

from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils.metaestimators import available_if

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.cuts import cut_at_share
from milgpu.core.neighbours import Neighbours, check_coords
from milgpu.core.rules import SHARE, one_of
from milgpu.fitting.cuts import Scores
from milgpu.fitting.jobs import Plan
from milgpu.learners.base import BagClassifier, Fit, Job, parameter, with_parameters
from milgpu.learners.meta.wrapper import Wrapper, cv_results_of, scores_at

STEPS = 10
MOST_AMOUNT = 0.9
LEAST_LIKENESS = 0.1  # below which the positions say nothing, as far as a few bags can tell
JUDGED_INSTANCES = 2**18  # of the training bags, in whole bags
FEWEST_JUDGED = 20  # bags, however large they are


@with_parameters
class Smoothed(Wrapper):
    """Any learner, whose instance scores are drawn toward those of their neighbours by `coords`.

    From the learner's scores s, it takes ten steps of `g = (1 - a) s + a * mean(g of the neighbours)`. That helps where
    positive instances lie together, as the tiles of a tumour and the slices of a bleed do. It buries a positive
    instance that stands alone. The bags' scores, predictions and probabilities stay the learner's.

    Attributes
    ----------
    estimator_ : BagClassifier
        The fitted learner.
    likeness_ : float
        The correlation, within the training bags, of an instance's score with the mean of its neighbours'.
    amount_ : float
        a.
    shift_ : float, or ndarray with one for each class or label
        What is subtracted from g. Smoothing lowers the peaks, so this keeps as many training instances above zero as
        there were without it.

    References
    ----------
    Zhou, Bousquet, Lal, Weston and Schölkopf, "Learning with local and global consistency", NIPS 2003.

    Examples
    --------
    >>> import milgpu
    >>> data = milgpu.fetch("digits")  # whose instances lie in no order
    >>> Smoothed(milgpu.learners.MILR()).fit(data.bags.with_coords(np.arange(1780)), data.labels).amount_
    0.0
    """

    estimator: BagClassifier = parameter(kw_only=False, help="A learner, a search, or any other wrapper.")
    amount: float | str = parameter(
        default="auto",
        kw_only=False,
        allowed=SHARE | one_of("auto"),
        help=f'a. "auto" is `likeness_`, but at most {MOST_AMOUNT}, and 0 if that is below {LEAST_LIKENESS}. '
        "It needs no instance label.",
    )
    estimator_: BagClassifier = field(init=False)
    likeness_: float = field(init=False)
    amount_: float = field(init=False)
    shift_: Any = field(init=False)

    capabilities = Wrapper.capabilities.extended(coords=True)

    def _plan(self, bags: Bags, job: Job) -> Plan[Fit]:
        check_coords(bags, type(self).__name__)

        def finish(fits: Iterator[Fit]) -> Fit:
            fit = next(fits)
            return Fit(bags, lambda: self._around(fit.model, bags.take(_judged(bags, job))), fit.bag_scores)

        return Plan([replace(job, learner=self.estimator)], finish)

    def _around(self, model: Any, judged: Bags) -> "Smoothed":
        """Set the fitted attributes, given the fitted learner and some of its training bags."""
        self.estimator_ = getattr(model, "best_estimator_", model)
        if hasattr(model, "best_params_"):
            self.best_params_ = model.best_params_
            self._cv_results = cv_results_of(model)
        self._take_target(model.target_)
        scores = scores_at(self.estimator_, judged, ["instance"])["instance"]
        means = Neighbours().means(judged)
        self.likeness_ = likeness(scores, means, judged)
        if isinstance(self.amount, str):
            self.amount_ = min(self.likeness_, MOST_AMOUNT) if self.likeness_ >= LEAST_LIKENESS else 0.0
        else:
            self.amount_ = float(self.amount)
        self.shift_ = 0.0
        if self.amount_ and self.target_.predicts_by_sign:
            self.shift_ = _shift(scores, smoothed(scores, means, self.amount_))
        return self

    @property
    def _inner(self) -> Any:
        return self.estimator_

    def _uncut_scores(self, bags: Bags, levels: Sequence[str]) -> Scores:
        scores = super()._uncut_scores(bags, levels)
        if "instance" in levels and self.amount_:
            check_coords(bags, type(self).__name__)
            scores["instance"] = smoothed(scores["instance"], Neighbours().means(bags), self.amount_) - self.shift_
        return scores

    def _log_odds(self, bag_scores: np.ndarray) -> np.ndarray | None:
        return self.estimator_._log_odds(bag_scores)

    @available_if(lambda self: hasattr(getattr(self, "estimator_", self.estimator), "predict_proba"))
    def predict_proba(self, bags: BagsLike) -> np.ndarray:
        """The learner's probabilities of the bags, of shape (bags, classes)."""
        return self._fitted().predict_proba(bags)


def smoothed(scores: np.ndarray, means: scipy.sparse.csr_array, amount: float) -> np.ndarray:
    """g, from scores of shape (instances, ...) and the result of `Neighbours.means`."""
    spread = scores
    for _ in range(STEPS):
        spread = (1 - amount) * scores + amount * (means @ spread)
    return spread


def likeness(scores: np.ndarray, means: scipy.sparse.csr_array, bags: Bags) -> float:
    """The correlation of the scores with their neighbours' mean, within bags. An instance without any is left out."""
    columns = scores.reshape(len(scores), -1)
    centred = columns - (np.add.reduceat(columns, bags.starts) / bags.sizes[:, None]).repeat(bags.sizes, 0)
    has_neighbours = means.diagonal() == 0
    own, around = centred[has_neighbours], (means @ centred)[has_neighbours]
    norms = np.linalg.norm(own) * np.linalg.norm(around)
    return float((own * around).sum() / norms) if norms > 0 else 0.0


def _shift(scores: np.ndarray, spread: np.ndarray) -> Any:
    """For each column, the cut of the smoothed scores that has as many above it as the scores have above zero."""
    if scores.ndim > 1:
        return np.array([_shift(*columns) for columns in zip(scores.T, spread.T, strict=True)])
    share = float(np.mean(scores > 0))
    return cut_at_share(spread, np.ones(len(spread)), share) if 0 < share < 1 else 0.0


def _judged(bags: Bags, job: Job) -> np.ndarray:
    """A sample of a job's training bags, drawn the same way every time."""
    shuffled = np.random.default_rng(0).permutation(job.train[job.counts > 0])
    count = np.searchsorted(np.cumsum(bags.sizes[shuffled]), JUDGED_INSTANCES)
    return np.sort(shuffled[: max(count, FEWEST_JUDGED)])
