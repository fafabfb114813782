"""A common zero for the models of folds that are too small to be measured one by one, as in leave-one-out.

A fold with a single label holds no pair to compare, so its scores must be set against those of other folds. But its
model's offset runs against that very label, which the model has seen less of. A model's baseline is its mean score over
all the bags. Those are the same for every fold, so two baselines differ only as the two models do.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.targets import Target

if TYPE_CHECKING:
    from milgpu.learners.base import BagClassifier

KEYS = {"bag": "bag_baseline", "instance": "instance_baseline"}  # of a fold's scores, by level


def need_baselines(target: Target, codes: np.ndarray, tests: Sequence[np.ndarray]) -> bool:
    """Whether most test bags lie in folds whose labels are too alike to be ranked. `tests` has each fold's indices."""
    if len(tests) == 1:
        return False
    metric = target.metrics[target.default_metric.removeprefix("bag_")]
    shape = np.shape(target.signal(codes))[1:]
    unranked = [test for test in tests if np.isnan(metric(codes[test], np.zeros((len(test), *shape))))]
    return 2 * sum(map(len, unranked)) > sum(map(len, tests))


def baselines_of(model: "BagClassifier", bags: Bags) -> dict[str, np.ndarray]:
    """A model's mean scores of some bags and of their instances, each of shape (1, ...), under the `KEYS`."""
    scores = model.all_scores(bags)
    return {key: scores[level].mean(0, np.float64, keepdims=True) for level, key in KEYS.items()}
