"""What a run's predictions say against its model, and what to try."""

import numpy as np

from milgpu.evaluation.metrics import LEVELS
from milgpu.evaluation.results import Result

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
    found.append(_one_class(result, is_thresholded))
    return [caution for caution in found if caution]


def _worse_than_chance(result: Result, level: str) -> str | None:
    # Pooling the folds can lower the AUC of a sound model, whose scores differ in scale from fold to fold.
    auc = result.metrics.get(f"{level}_auc_mean", result.metrics.get(f"{level}_auc"))
    if auc is None or auc >= 0.5:
        return None
    return (
        f"the model ranks {level}s worse than chance (AUC {auc:.3f}); check the labels and any warning above, "
        "then train with search=random or another learner"
    )


def _one_class(result: Result, is_thresholded: bool) -> str | None:
    target = result.target
    codes, scores = result.pooled("bag")
    known = target.is_known(codes)
    if known.sum() < FEWEST_BAGS:
        return None
    n_classes = len(target.classes)
    predicted = np.bincount(target.predict_codes(scores[known]), minlength=n_classes) / known.sum()
    true = np.bincount(codes[known], minlength=n_classes) / known.sum()
    usual = int(predicted.argmax())
    if predicted[usual] < NEARLY_ALL or (predicted >= NEGLECTED * true).all():
        return None
    if n_classes > 2:
        remedy = "train with learner.class_weight=balanced, or search=random"
    elif is_thresholded:
        remedy = "judge the ranking by AUC, or train with search=random or another learner"
    else:
        remedy = "accuracy then says little of the ranking; train with threshold=bags to refit the threshold"
    label = target.classes.tolist()[usual]
    return f"{predicted[usual]:.0%} of the bags are predicted as {label!r}, and {true[usual]:.0%} are so; {remedy}"
