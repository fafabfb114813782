"""What a run's predictions say against its model, and what to try."""

import numpy as np

from milgpu.evaluation.results import LEVELS, Result
from milgpu.runtime.errors import listed

FEWEST_BAGS = 10  # that can be judged
NEARLY_ALL = 0.9  # of the bags
NEGLECTED = 0.25  # a class is neglected if it is predicted less than this share of the times that it occurs
TRY_OTHERS = "train with search=random or with another learner"


def cautions(result: Result, is_thresholded: bool = False) -> list[str]:
    """One line for each sign that a model is of no use as it is.

    Parameters
    ----------
    result : Result
    is_thresholded : bool
        Whether the model has fitted cuts, as it has by default, so that those are no remedy.

    Returns
    -------
    list of str
    """
    found = [_worse_than_chance(result, level) for level in LEVELS]
    found += [_one_class(result, is_thresholded), _labels_never_told_apart(result, is_thresholded), _no_fit(result)]
    return [caution for caution in found if caution]


def _worse_than_chance(result: Result, level: str) -> str | None:
    name, title = ("c_index", "c-index") if "c_index" in result.target.metrics else ("auc", "AUC")
    value = result.metrics.get(f"{level}_{name}")
    if value is None or value >= 0.5:
        return None
    return (
        f"the model ranks {level}s worse than chance ({title} {value:.3f}). Check the labels and any warning above, "
        f"and then {TRY_OTHERS}."
    )


def _no_fit(result: Result) -> str | None:
    r2 = result.metrics.get("bag_r2")
    if r2 is None or r2 >= 0:
        return None
    return f"the model predicts worse than the labels' mean (R2 {r2:.3f}). To do better, {TRY_OTHERS}."


def _labels_never_told_apart(result: Result, is_thresholded: bool) -> str | None:
    target = result.target
    codes, scores = result.pooled("bag")
    if not target.has_several_labels or target.is_known(codes).sum() < FEWEST_BAGS:
        return None
    predicted = target.predict(scores).mean(0)
    true = (codes == 1).sum(0) / np.maximum((~np.isnan(codes)).sum(0), 1)
    is_never = (1 - predicted >= NEARLY_ALL) & (predicted < NEGLECTED * true)
    is_always = (predicted >= NEARLY_ALL) & (1 - predicted < NEGLECTED * (1 - true))
    is_stuck = is_never | is_always
    is_stuck[list(set().union(*result.held_out().unlearnable_labels))] = False  # no cut could help those
    names = np.array(target.output_names)[is_stuck]
    if not len(names):
        return None
    return f"the label {listed(names)} is predicted nearly always or nearly never. {_remedy(is_thresholded)}"


def _one_class(result: Result, is_thresholded: bool) -> str | None:
    target = result.target
    codes, scores = result.pooled("bag")
    known = target.is_known(codes)
    if known.sum() < FEWEST_BAGS or not target.has_classes:
        return None
    n_classes = len(target.class_names)
    n_bags = int(known.sum())
    predicted = np.bincount(target.encode(target.predict(scores[known])), minlength=n_classes)
    true = np.bincount(codes[known], minlength=n_classes)
    usual = int(predicted.argmax())
    if predicted[usual] < NEARLY_ALL * n_bags or (predicted >= NEGLECTED * true).all():
        return None
    n_predicted, n_true, n_bags = (round(count / result.repeats) for count in (predicted[usual], true[usual], n_bags))
    label = target.class_names.tolist()[usual]
    finding = f"the model gives the label {label!r} to {n_predicted:,} of {n_bags:,} bags, but only {n_true:,} have it"
    return f"{finding}. {_remedy(is_thresholded)}"


def _remedy(is_thresholded: bool) -> str:
    if is_thresholded:
        return f"The AUC shows whether it ranks the bags well all the same. If it does not, {TRY_OTHERS}."
    return "It has no fitted cuts; to fit them, train with threshold=auto."
