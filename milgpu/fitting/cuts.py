"""The cuts that `threshold="auto"` gives a model.

A model that ranks well can still put its zero in the wrong place: SIL calls nearly every bag positive, and noisy-OR
calls hardly any instance so. Nor does one cut serve both levels. So a job becomes several: the model itself, and the
models of a few inner folds, from whose held-out scores `core.cuts` finds a cut for each level.
"""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.cuts import find_cuts, with_background, witness_precision
from milgpu.core.labels import as_labels
from milgpu.core.parameters import default_values
from milgpu.core.splits import Split
from milgpu.fitting.held_out import LEVELS, ScoredBags, Scores, binary_labels, inner_splits
from milgpu.fitting.jobs import Fit, Job, Plan

log = logging.getLogger(__name__)

COMPARED_BAGS = 30  # of each class, on which a fold's model is brought to the scale of the model itself
ENOUGH_FOR_ONE_PART = 200  # bags of each class, from which one held-out part takes the place of folds


def plan_cuts(bags: Bags, job: Job) -> Plan[Fit]:
    """The jobs of a model and of its inner folds, on one pool and without cuts; or the job itself, if it wants none."""
    splits = _splits(bags, job)
    if splits is None:
        return Plan.of(job)
    uncut = copy.copy(job.learner)
    uncut.threshold = None
    inner = copy.copy(uncut)
    inner._is_inner_fold = True
    whole = replace(job, learner=uncut, pool=job.train[job.counts > 0] if job.pool is None else job.pool)
    jobs = [whole]
    for number, (train, _) in enumerate(splits):
        learner = inner._for_inner_fold(bags, whole)
        jobs.append(whole.subset(train, learner=learner, validation=None, name=job.name_of(f"cuts_{number}")))
    jobs[-1] = replace(jobs[-1], ends_pool=job.pool is None)
    return Plan(jobs, lambda fits: Fit(bags, partial(_model_with_cuts, bags, job, list(fits), splits)))


def _splits(bags: Bags, job: Job) -> list[Split] | None:
    """The inner folds, as indices into the job's training bags. None if the model is to have no cuts."""
    if not job.learner._wants_cuts():
        return None
    given = as_labels(job.labels, bags.ids[job.train])
    target = job.learner.target_of(bags, given)
    if not target.has_probabilities:
        return None
    labels = binary_labels(target, given)
    n_folds, n_fitted = job.learner._cut_folds(bags.sizes[job.train])
    rarest = min((labels == 0).sum(0).min(), (labels == 1).sum(0).min())
    return inner_splits(labels, job, n_folds)[: 1 if rarest >= ENOUGH_FOR_ONE_PART else n_fitted]


def _model_with_cuts(bags: Bags, job: Job, fits: list[Fit], splits: Sequence[Split]) -> Any:
    model = fits[0].model
    try:
        model.cuts_ = fit_cuts(bags, job, fits, splits)
    except ValueError as error:  # as from an estimator that needs more bags than a fold has
        model.cuts_ = fit_cuts(bags, job, fits[:1], [])
        log.warning("warning: the cuts come from the training bags, since a fit to fewer bags failed: %s", error)
    model.threshold = "auto"
    return model


def fit_cuts(bags: Bags, job: Job, fits: Sequence[Fit], splits: Sequence[Split]) -> dict[str, Any]:
    """Find a model's `cuts_`.

    Parameters
    ----------
    bags : Bags
    job : Job
        The one that gave the model.
    fits : sequence of Fit
        That of the model, and then one for each split. None of their models has cuts.
    splits : sequence of (train, test)
        Indices into `job.train`. Without any, as for a class of one bag, the training bags' scores must serve.

    Returns
    -------
    dict
        Under "bag" and "instance": a number, or an array with one for each class or label.
    """
    model = fits[0].model
    target = model.target_
    own_scorer, *scorers = (partial(_scores_of_fit, bags, fit) for fit in fits)
    training = ScoredBags.in_training(bags, job, target, own_scorer)
    class_weight = getattr(model, "class_weight", None)
    if class_weight and class_weight != default_values(type(model)).get("class_weight"):  # the user's wish
        training = training.with_class_weight(target, class_weight)
    held_out = training.held_out(job, scorers, splits, COMPARED_BAGS) if splits else training
    columns = range(training.labels.shape[1])
    cuts = np.transpose([find_cuts(held_out.column(column), training.column(column)) for column in columns])
    if target.outputs_compete:
        precisions = [witness_precision(held_out.column(column)) for column in columns]
        cuts[1] = with_background(cuts[1], precisions, training.scores["instance"])
    return {level: own if len(own) > 1 else own.item() for level, own in zip(LEVELS, cuts, strict=True)}


def _scores_of_fit(bags: Bags, fit: Fit, indices: np.ndarray) -> Scores:
    known = fit.known_scores(indices)
    if known is None:
        return fit.model._uncut_scores(bags.take(indices), LEVELS)
    return fit.model._uncut_scores(bags.take(indices), ["instance"]) | {"bag": known}
