"""Cross-validating the members of `Auto`, and fitting them, so that one which fails costs no other."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.splits import Split
from milgpu.learners.base import BagClassifier, Fit, Job, fit_jobs
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError


@dataclass
class Member:
    """What one learner gave.

    Attributes
    ----------
    name : str
    bag_scores, instance_scores : list of ndarray
        Held out, for each fold. The latter only where they were asked for.
    folds : list of Fit
    final : Fit or None
        To all the bags.
    error : Exception or None
        Why it has none of these.
    """

    name: str
    bag_scores: list[np.ndarray] = field(default_factory=list)
    instance_scores: list[np.ndarray] = field(default_factory=list)
    folds: list[Fit] = field(default_factory=list)
    final: Fit | None = None
    error: Exception | None = None

    def model(self) -> BagClassifier:
        """The learner, fitted to all the bags."""
        assert self.final is not None
        return self.final.model

    def reason(self) -> str:
        """Its error in one line, or ""."""
        return "" if self.error is None else " ".join(f"{type(self.error).__name__}: {self.error}".split())


def fit_members(
    bags: Bags, job: Job, portfolio: Mapping[str, BagClassifier], splits: Sequence[Split], with_instances: bool
) -> list[Member]:
    """Fit each learner to each fold of a job's bags, and to all of them. Neighbours of one class are one batch.

    A learner that fails is warned of. If all fail, the first one's error is raised.
    """

    def tried(learners: dict[str, BagClassifier]) -> list[Member]:
        try:
            return list(_fit_batch(bags, job, learners, splits, with_instances))
        except Warning:  # the caller has asked for it as an error
            raise
        except Exception as error:  # noqa: BLE001  (it is reported below)
            if len(learners) == 1:
                return [Member(next(iter(learners)), error=error)]
        return [member for name, learner in learners.items() for member in tried({name: learner})]

    members: list[Member] = []
    with monitor.progress("members", len(portfolio)) as advance:
        for _, alike in groupby(portfolio.items(), lambda item: type(item[1])):
            batch = dict(alike)
            members += tried(batch)
            advance(len(batch))
    errors = [member.error for member in members if member.error is not None]
    if len(errors) == len(members):
        raise errors[0]
    for member in members:
        if member.error is not None:
            warnings.warn(f"Auto leaves out {member.name}, which failed with {member.reason()}", stacklevel=2)
    return members


def _fit_batch(
    bags: Bags, job: Job, learners: Mapping[str, BagClassifier], splits: Sequence[Split], with_instances: bool
) -> Iterator[Member]:
    """The fit to all the bags has the pool of the folds, and so shares their work."""
    jobs = []
    for name, learner in learners.items():
        section = "/".join(filter(None, [job.name, name.replace(" ", "_")]))
        own = replace(job, learner=learner, name=section, validation=None, pool=job.train)
        jobs += [*own.inner_jobs([learner], splits), own]
    fits = fit_jobs(bags, jobs)
    for name in learners:
        member = Member(name)
        for _, test in splits:
            fit = next(fits)
            member.folds.append(fit)
            member.bag_scores.append(fit.bag_scores(job.train[test]))
            if with_instances:
                member.instance_scores.append(fit.model.instance_scores(bags.take(job.train[test])))
        member.final = next(fits)
        if not all(np.isfinite(scores).all() for scores in (*member.bag_scores, *member.instance_scores)):
            raise InputError("some held-out scores are not finite; look for extreme features")
        yield member
