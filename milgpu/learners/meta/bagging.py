"""Bagging, over bags."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.rules import SEED, at_least, one_of
from milgpu.fitting.cuts import Scores, plan_cuts
from milgpu.fitting.jobs import Plan, Plans
from milgpu.learners.base import BagClassifier, Fit, Job, fit_jobs, parameter, with_parameters
from milgpu.learners.base.classifier import Part, threshold_parameter
from milgpu.learners.meta.wrapper import Wrapper, scores_at

TIE_BREAK = 0.49  # of a vote, which the mean score adds at most


@with_parameters
class MIEnsemble(Wrapper):
    """Copies of any learner, each fitted to a bootstrap sample of the bags, which vote. All are one batch of jobs.

    Each class is drawn by itself, so that no sample lacks one. A bag that is drawn twice gets twice the weight, and no
    copy, which would be its own nearest neighbour and lie on both sides of an inner fold. A learner that takes no
    weights gets each drawn bag once. The copies fit no cuts; the ensemble does.

    Attributes
    ----------
    members_ : list of BagClassifier
    cuts_ : dict
        What is subtracted from the scores, under "bag" and "instance". Only with `threshold="auto"`.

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
    threshold: str | None = threshold_parameter()
    members_: list[BagClassifier] = field(init=False)

    @classmethod
    def _fit_jobs(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        cuts = Plans(plan_cuts(bags, job) for job in jobs)
        return cuts.results(super()._fit_jobs(bags, cuts.jobs()))

    def _embeds(self) -> bool:
        return False

    def _plan(self, bags: Bags, job: Job) -> Plan[Fit]:
        self._take_target(self.target_of(bags, job.labels))
        jobs = list(self._bootstrap_jobs(job))
        if self._is_inner_fold:  # it is fitted when it is asked for, so that its failure stops no other job
            return Plan([], lambda _: Fit(bags, lambda: self._with_members(fit_jobs(bags, jobs))))

        def finish(fits: Iterator[Fit]) -> Fit:
            own = list(fits)
            return Fit(bags, partial(self._with_members, own), partial(self._bag_scores, own))

        return Plan(jobs, finish)

    def _bootstrap_jobs(self, job: Job) -> Iterator[Job]:
        if job.weights is not None and job.weights.any():
            job = job.subset(np.flatnonzero(job.weights))
        learner = self.estimator.without_cuts()._with(_is_inner_fold=self._is_inner_fold)
        rng = np.random.default_rng(self.random_state)
        strata = self.target_.strata(job.labels)
        if self.target_.needs_every_stratum:
            strata = self.target_.encode(job.labels)  # so that the labels' names do not change the draws
        by_stratum = [np.flatnonzero(strata == value) for value in np.unique(strata)]
        whole = replace(job, learner=learner, validation=None, pool=job.train if job.pool is None else job.pool)
        for number in range(self.members):
            drawn = np.concatenate([rng.choice(own, len(own)) for own in by_stratum])
            chosen, times = np.unique(drawn, return_counts=True)
            weights = None if job.weights is None else job.weights[chosen]
            if _takes_weights(learner):
                weights = times * job.counts[chosen]
            seed = int(rng.integers(2**31)) if _is_seeded(learner) else None
            yield whole.subset(chosen, weights=weights, seed=seed, name=job.name_of(f"member_{number}"))

    def _with_members(self, fits: Iterable[Fit]) -> BagClassifier:
        self.members_ = [fit.model for fit in fits]
        return self

    def _bag_scores(self, fits: list[Fit], indices: np.ndarray) -> np.ndarray:
        return self._combined([fit.bag_scores(indices) for fit in fits])

    def _fitted(self) -> Any:
        self._check_fitted()
        return self.members_[0]

    @property
    def _inner(self) -> Any:
        return None  # no one learner answers for it

    def _uncut_scores(self, bags: Bags, levels: Sequence[str]) -> Scores:
        by_member = [scores_at(member, bags, levels) for member in self.members_]
        return {level: self._combined([scores[level] for scores in by_member]) for level in levels}

    def _parts(self, column: int) -> list[Part]:
        return [Part(1 / len(self.members_), member, column) for member in self.members_]

    def _combined(self, by_member: Sequence[np.ndarray]) -> np.ndarray:
        scores = np.stack(by_member)
        mean = scores.mean(0)
        if self.combine == "mean" or not self.target_.has_probabilities:
            return mean
        votes = self.target_.votes(scores)
        return (votes.sum(0) + TIE_BREAK * mean / (1 + np.abs(mean))) / len(scores) - 0.5


def _takes_weights(learner: Any) -> bool:
    while isinstance(learner, Wrapper):
        learner = learner.estimator
    return learner.capabilities.weights


def _is_seeded(learner: Any) -> bool:
    """Whether a seed changes the fit. Jobs that differ in theirs are not solved together."""
    return hasattr(learner, "random_state") and "random_state" not in learner._unused_parameters()
