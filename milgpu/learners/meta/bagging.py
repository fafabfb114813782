"""Bagging, over bags."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field, replace
from functools import partial
from itertools import chain, islice, tee
from typing import Any

import numpy as np
from sklearn.utils.validation import has_fit_parameter

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.parameters import parameter, with_parameters
from milgpu.core.rules import SEED, at_least, one_of
from milgpu.core.targets import MultiClass
from milgpu.fitting.held_out import LEVELS, Scores, scores_at
from milgpu.learners.base import BagClassifier, Fit, Job, fit_jobs
from milgpu.learners.base.cutting import CutClassifier
from milgpu.learners.base.learner import BaseLearner
from milgpu.learners.meta.wrapper import Wrapper

TIE_BREAK = 0.49  # of a vote, which the mean score adds at most


@with_parameters
class MIEnsemble(CutClassifier, Wrapper):
    """Copies of any learner, each fitted to a bootstrap sample of the bags, which vote. All are one batch of jobs.

    Each class is drawn by itself, so that no sample lacks one. A bag that is drawn twice gets twice the weight, and no
    copy, which would be its own nearest neighbour and lie on both sides of an inner fold. A learner that takes no
    weights gets each drawn bag once. The copies fit no cuts; the ensemble does.

    Attributes
    ----------
    members_ : list of BagClassifier

    References
    ----------
    Zhou and Zhang, "Ensembles of multi-instance learners", ECML 2003.

    Examples
    --------
    >>> import milgpu
    >>> data = milgpu.fetch("digits")
    >>> len(MIEnsemble(milgpu.learners.MITI(), members=3).fit(data.bags, data.labels).members_)
    3
    """

    estimator: BagClassifier = parameter(kw_only=False, help="The learner. Unstable ones, such as trees, gain most.")
    members: int = parameter(default=25, kw_only=False, allowed=at_least(1), help="The number of copies.")
    combine: str = parameter(
        default="vote",
        allowed=one_of("vote", "mean"),
        help='With "vote", a score is the share of the votes less one half, and the mean score breaks ties. "mean" '
        "takes that alone, as do regression and survival.",
    )
    random_state: int | None = parameter(default=0, allowed=SEED, help="Draws the samples, and seeds the copies.")
    members_: list[BagClassifier] = field(init=False)

    @classmethod
    def _fit_jobs(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        to_start, to_finish = tee(_Bagging(bags, job) for job in jobs)
        fits = fit_jobs(bags, chain.from_iterable(bagging.jobs() for bagging in to_start if not bagging.waits))
        for bagging in to_finish:
            if bagging.waits:
                yield Fit(bags, partial(bagging.fitted_model, fit_jobs(bags, bagging.jobs())))
                continue
            own = list(islice(fits, bagging.model.members))
            yield Fit(bags, partial(bagging.fitted_model, own), partial(bagging.bag_scores, own))

    def _fitted(self) -> Any:
        self._check_fitted()
        return self.members_[0]

    @property
    def _inner(self) -> Any:
        return None  # no one learner answers for it

    def _uncut_scores(self, bags: Bags, levels: Sequence[str] = LEVELS) -> Scores:
        by_member = [scores_at(member, bags, levels) for member in self.members_]
        return {level: self._combined([scores[level] for scores in by_member]) for level in levels}

    def all_scores(self, bags: BagsLike) -> dict[str, np.ndarray]:
        return BagClassifier.all_scores(self, bags)

    def _combined(self, by_member: Sequence[np.ndarray]) -> np.ndarray:
        scores = np.stack(by_member)
        mean = scores.mean(0)
        if self.combine == "mean" or not self.target_.has_probabilities:
            return mean
        votes = scores == scores.max(2, keepdims=True) if isinstance(self.target_, MultiClass) else scores > 0
        return (votes.sum(0) + TIE_BREAK * mean / (1 + np.abs(mean))) / len(scores) - 0.5


class _Bagging:
    """One job of an `MIEnsemble`. That of an inner fold `waits` until it is asked for, since it may fail."""

    def __init__(self, bags: Bags, job: Job) -> None:
        self.job = job if job.weights is None or not job.weights.any() else job.subset(np.flatnonzero(job.weights))
        self.model: Any = job.learner._copy_for(job)
        self.target = self.model.target_of(bags, job.labels)
        self.model._take_target(self.target)
        self.waits = self.model._is_inner_fold

    def jobs(self) -> Iterator[Job]:
        job = self.job
        learner = copy.copy(self.model.estimator.without_cuts())
        learner._is_inner_fold = self.model._is_inner_fold
        rng = np.random.default_rng(self.model.random_state)
        strata = self.target.strata(job.labels)
        if self.target.needs_every_stratum:
            strata = self.target.encode(job.labels)  # so that the labels' names do not change the draws
        by_stratum = [np.flatnonzero(strata == value) for value in np.unique(strata)]
        whole = replace(job, learner=learner, validation=None, pool=job.train if job.pool is None else job.pool)
        for number in range(self.model.members):
            drawn = np.concatenate([rng.choice(own, len(own)) for own in by_stratum])
            chosen, times = np.unique(drawn, return_counts=True)
            weights = None if job.weights is None else job.weights[chosen]
            if _takes_weights(learner):
                weights = times * (1.0 if weights is None else weights)
            name = "/".join(filter(None, [job.name, f"member_{number}"]))
            seed = int(rng.integers(2**31)) if _is_seeded(learner) else None
            yield whole.subset(chosen, weights=weights, seed=seed, name=name)

    def fitted_model(self, fits: Iterable[Fit]) -> BagClassifier:
        self.model.members_ = [fit.model for fit in fits]
        return self.model

    def bag_scores(self, fits: list[Fit], indices: np.ndarray) -> np.ndarray:
        return self.model._combined([fit.bag_scores(indices) for fit in fits])


def _takes_weights(learner: Any) -> bool:
    while isinstance(learner, Wrapper):
        learner = learner.estimator
    if isinstance(learner, BaseLearner):
        return learner._fit_takes("sample_weight")
    return has_fit_parameter(learner, "sample_weight")


def _is_seeded(learner: Any) -> bool:
    """Whether a seed changes the fit. Jobs that differ in theirs are not solved together."""
    return hasattr(learner, "random_state") and "random_state" not in learner._idle_parameters()
