"""What a run's predictions say against its model, and what to try."""

import numpy as np

from milgpu.core.targets import Classes, MultiLabel
from milgpu.evaluation.metrics import LEVELS
from milgpu.evaluation.results import Result
from milgpu.runtime.errors import listed

FEWEST_BAGS = 10  # that can be judged
NEARLY_ALL = 0.9  # of the bags
NEGLECTED = 0.25  # a class is neglected if it is predicted less than this share of the times that it occurs


def cautions(result: Result, is_thresholded: bool = False) -> list[str]:
    """One line for each sign that a model is of no use as it is.

    Parameters
    ----------
    result : Result
    is_thresholded : bool
        Whether the model's threshold was refitted already, so that this is no remedy.

    Returns
    -------
    list of str
    """
    found = [_worse_than_chance(result, level) for level in LEVELS]
    found += [_one_class(result, is_thresholded), _labels_never_told_apart(result, is_thresholded), _no_fit(result)]
    return [caution for caution in found if caution]


def _worse_than_chance(result: Result, level: str) -> str | None:
    # Pooling the folds can lower the AUC of a sound model, whose scores differ in scale from fold to fold.
    name, title = ("c_index", "c-index") if "c_index" in result.target.metrics else ("auc", "AUC")
    value = result.metrics.get(f"{level}_{name}_mean", result.metrics.get(f"{level}_{name}"))
    if value is None or value >= 0.5:
        return None
    return (
        f"the model ranks {level}s worse than chance ({title} {value:.3f}); check the labels and any warning above, "
        "then train with search=random or another learner"
    )


def _no_fit(result: Result) -> str | None:
    r2 = result.metrics.get("bag_r2")
    if r2 is None or r2 >= 0:
        return None
    return f"the model predicts worse than the labels' mean (R2 {r2:.3f}); train with search=random or another learner"


def _labels_never_told_apart(result: Result, is_thresholded: bool) -> str | None:
    target = result.target
    codes, scores = result.pooled("bag")
    if not isinstance(target, MultiLabel) or target.is_known(codes).sum() < FEWEST_BAGS:
        return None
    predicted = target.predict(scores).mean(0)
    true = (codes == 1).sum(0) / np.maximum((~np.isnan(codes)).sum(0), 1)
    is_never = (1 - predicted >= NEARLY_ALL) & (predicted < NEGLECTED * true)
    is_always = (predicted >= NEARLY_ALL) & (1 - predicted < NEGLECTED * (1 - true))
    names = target.names[is_never | is_always]
    remedy = "judge their ranking by AUC" if is_thresholded else "train with threshold=bags to refit their thresholds"
    return f"the label {listed(names)} is predicted nearly always or nearly never; {remedy}" if len(names) else None


def _one_class(result: Result, is_thresholded: bool) -> str | None:
    target = result.target
    codes, scores = result.pooled("bag")
    known = target.is_known(codes)
    if known.sum() < FEWEST_BAGS or not isinstance(target, Classes):
        return None
    n_classes = len(target.classes)
    predicted = np.bincount(target.predict_codes(scores[known]), minlength=n_classes) / known.sum()
    true = np.bincount(codes[known], minlength=n_classes) / known.sum()
    usual = int(predicted.argmax())
    if predicted[usual] < NEARLY_ALL or (predicted >= NEGLECTED * true).all():
        return None
    if n_classes > 2:
        remedy = "train with search=random, with learner=auto, or with learner.class_weight=balanced if it has that"
    elif is_thresholded:
        remedy = "judge the ranking by AUC, or train with search=random or another learner"
    else:
        remedy = "accuracy then says little of the ranking; train with threshold=bags to refit the threshold"
    label = target.classes.tolist()[usual]
    return f"{predicted[usual]:.0%} of the bags are predicted as {label!r}, and {true[usual]:.0%} are so; {remedy}"
