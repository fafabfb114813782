"""The parameter `threshold`, and the cuts that it gives a model.

A model that ranks well can still put its zero in the wrong place: SIL calls nearly every bag positive, and noisy-OR
calls hardly any instance so. Nor does one cut serve both levels. So a job becomes several: the model itself, and the
models of a few inner folds, from whose held-out scores `core.cuts` finds a cut for each level.
"""

import copy
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field, replace
from functools import partial
from itertools import chain, islice, tee
from typing import Any, Self

import numpy as np

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.cuts import find_cuts, with_background, witness_precision
from milgpu.core.labels import as_labels
from milgpu.core.parameters import default_values, parameter, with_parameters
from milgpu.core.rules import one_of
from milgpu.core.splits import Split
from milgpu.core.targets import MultiClass
from milgpu.data.matching import in_layout_of
from milgpu.fitting.held_out import LEVELS, ScoredBags, Scores, binary_labels, inner_splits
from milgpu.fitting.jobs import Fit, Job
from milgpu.learners.base.classifier import BagClassifier
from milgpu.runtime.caller import isolated
from milgpu.runtime.errors import InputError

log = logging.getLogger(__name__)

THRESHOLD_HELP = (
    '"auto" fits a cut for bags and one for instances, from held-out scores and bag labels, so that a score above zero '
    "means positive at both levels. None leaves the scores as the method's paper has them. Regression and survival "
    "have no cuts."
)
COMPARED_BAGS = 30  # of each class, on which a fold's model is brought to the scale of the model itself
ENOUGH_FOR_ONE_PART = 200  # bags of each class, from which one held-out part takes the place of folds


@with_parameters
class CutClassifier(BagClassifier):
    """A classifier that moves the zero of its scores to where the classes part, at each level. No ranking changes.

    A subclass defines `_uncut_scores`.

    Attributes
    ----------
    cuts_ : dict
        What is subtracted from the method's own scores, under "bag" and "instance": a number, or an array with one for
        each class or label. Only with `threshold="auto"`. Probabilities come from the scores before the cut.
    """

    threshold: str | None = parameter(default="auto", help=THRESHOLD_HELP)
    cuts_: dict[str, Any] = field(init=False)

    def _matched(self, bags: BagsLike) -> Bags:
        """New bags with the features of the training bags."""
        self._check_fitted()
        return in_layout_of(bags, self.schema_, self._staging_device())

    def _uncut_scores(self, bags: Bags, levels: Sequence[str] = LEVELS) -> Scores:
        """The method's own scores of matched bags, at least at the given levels."""
        raise NotImplementedError

    def decision_function(self, bags: BagsLike) -> np.ndarray:
        return self._scores(bags, ["bag"])["bag"]

    def instance_scores(self, bags: BagsLike) -> np.ndarray:
        return self._scores(bags, ["instance"])["instance"]

    def bag_and_instance_scores(self, bags: BagsLike) -> tuple[np.ndarray, np.ndarray]:
        scores = self._scores(bags, LEVELS)
        return scores["bag"], scores["instance"]

    @isolated()
    def _scores(self, bags: BagsLike, levels: Sequence[str]) -> Scores:
        bags = self._matched(bags)
        scores = self._uncut_scores(bags, levels)
        for level in levels:
            scores[level] = scores[level] - self._cut(level)
            _check_finite(scores[level], bags, level)
        return scores

    def _cut(self, level: str) -> Any:
        return self.cuts_[level] if "cuts_" in vars(self) else 0.0

    def _before_cut(self, bag_scores: np.ndarray) -> np.ndarray:
        return bag_scores + self._cut("bag")

    def _check_params(self) -> None:
        super()._check_params()
        if self._has_threshold():
            one_of("auto", None).check("threshold", self.threshold)

    def _has_threshold(self) -> bool:
        """Whether the constructor takes this parameter. A subclass may leave it out, or have its own of that name."""
        kind: Any = type(self)
        is_ours = kind._declarations["threshold"].help == THRESHOLD_HELP
        return is_ours and default_values(kind).get("threshold", "absent") in ("auto", None)

    def _has_auto_threshold(self) -> bool:
        return isinstance(self.threshold, str) and self.threshold == "auto" and self._has_threshold()

    @classmethod
    def _fit_and_cut(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        """Each job and its inner folds reach `_fit_jobs` together, on one pool."""
        to_start, to_finish = tee(_Cutting(bags, job) for job in jobs)
        fits = cls._fit_jobs(bags, chain.from_iterable(cutting.jobs for cutting in to_start))
        for cutting in to_finish:
            yield cutting.fit(list(islice(fits, len(cutting.jobs))))

    def _cut_folds(self, sizes: np.ndarray) -> tuple[int, int]:
        """For bags of these sizes, the number of inner folds, and how many of them are fitted.

        With their scoring, they should cost no more than twice as much as the model.
        """
        return 3, 1

    def _inner_fold(self, bags: Bags, job: Job, train: np.ndarray) -> Job:
        """The job that fits this learner to some of the training bags of `job`, which is the model's."""
        return job.subset(train, learner=self, validation=None)

    def _with(self, **state: Any) -> Self:
        """A copy of this model with some other fitted attributes."""
        model = copy.copy(self)
        for name, value in state.items():
            setattr(model, name, value)
        return model

    def _fit_cuts(self, bags: Bags, job: Job, fits: Sequence[Fit], splits: Sequence[Split]) -> None:
        """Set `cuts_`.

        Parameters
        ----------
        bags : Bags
        job : Job
            The one that gave this model.
        fits : sequence of Fit
            That of this model, and then one for each split. None of their models has cuts.
        splits : sequence of (train, test)
            Indices into `job.train`. Without any, as for a class of one bag, the training bags' scores must serve.
        """
        own_scorer, *scorers = (partial(_scores_of_fit, bags, fit) for fit in fits)
        training = ScoredBags.in_training(bags, job, self.target_, own_scorer)
        class_weight = getattr(self, "class_weight", None)
        if class_weight and class_weight != default_values(type(self)).get("class_weight"):  # the user's wish
            training = training.with_class_weight(self.target_, class_weight)
        held_out = training.held_out(job, scorers, splits, COMPARED_BAGS) if splits else training
        columns = range(training.labels.shape[1])
        cuts = np.transpose([find_cuts(held_out.column(column), training.column(column)) for column in columns])
        if isinstance(self.target_, MultiClass):
            precisions = [witness_precision(held_out.column(column)) for column in columns]
            cuts[1] = with_background(cuts[1], precisions, training.scores["instance"])
        self.cuts_ = {level: own if len(own) > 1 else own.item() for level, own in zip(LEVELS, cuts, strict=True)}


class _Cutting:
    """One job of a `CutClassifier`, as the jobs of its model and of its inner folds.

    Attributes
    ----------
    jobs : list of Job
        The model's is the first.
    splits : list of (train, test), or None
        For each of the others, indices into the job's training bags. None if the model is to have no cuts.
    """

    def __init__(self, bags: Bags, job: Job) -> None:
        self.bags = bags
        self.job = job
        self.jobs = [job]
        self.splits = self._splits()
        if self.splits is None:
            return
        uncut: Any = copy.copy(job.learner)
        uncut.threshold = None
        inner = copy.copy(uncut)
        inner._is_inner_fold = True
        pool = job.train[job.counts > 0] if job.pool is None else job.pool
        self.jobs = [replace(job, learner=uncut, pool=pool)]
        for number, (train, _) in enumerate(self.splits):
            name = "/".join(filter(None, [job.name, f"cuts_{number}"]))
            self.jobs.append(replace(inner._inner_fold(bags, self.jobs[0], train), name=name))
        self.jobs[-1] = replace(self.jobs[-1], ends_pool=job.pool is None)

    def _splits(self) -> list[Split] | None:
        learner: Any = self.job.learner
        if not learner._wants_cuts():
            return None
        given = as_labels(self.job.labels, self.bags.ids[self.job.train])
        target = learner.target_of(self.bags, given)
        if not target.has_probabilities:
            return None
        labels = binary_labels(target, given)
        n_folds, n_fitted = learner._cut_folds(self.bags.sizes[self.job.train])
        rarest = min((labels == 0).sum(0).min(), (labels == 1).sum(0).min())
        return inner_splits(labels, self.job, n_folds)[: 1 if rarest >= ENOUGH_FOR_ONE_PART else n_fitted]

    def fit(self, fits: list[Fit]) -> Fit:
        """The job's fit, from those of `jobs`."""
        return fits[0] if self.splits is None else Fit(self.bags, partial(self._model, fits))

    def _model(self, fits: list[Fit]) -> BagClassifier:
        model: Any = fits[0].model
        try:
            model._fit_cuts(self.bags, self.job, fits, self.splits)
        except ValueError as error:  # as from an estimator that needs more bags than a fold has
            model._fit_cuts(self.bags, self.job, fits[:1], [])
            log.warning("warning: the cuts come from the training bags, since a fit to fewer bags failed: %s", error)
        model.threshold = "auto"
        fits.clear()  # which may hold a solver's matrices
        return model


def _scores_of_fit(bags: Bags, fit: Fit, indices: np.ndarray) -> Scores:
    model: Any = fit.model
    known = fit.known_scores(indices)
    if known is None:
        return model._uncut_scores(bags.take(indices))
    return model._uncut_scores(bags.take(indices), ["instance"]) | {"bag": known}


def _check_finite(scores: np.ndarray, bags: Bags, level: str) -> None:
    finite = np.isfinite(scores).reshape(len(scores), -1).all(1)
    if not finite.all():
        bag_ids = bags.ids if level == "bag" else bags.ids.repeat(bags.sizes)
        raise InputError(f"bag {bag_ids[finite.argmin()]} has no finite score; look for extreme features")
