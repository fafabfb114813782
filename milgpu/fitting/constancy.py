"""Noticing that a fitted model gives everything the same score."""

import warnings
from typing import Any

import numpy as np
import torch

from milgpu.core.bags import Bags
from milgpu.core.lazy import LazyBags
from milgpu.fitting.cuts import LEVELS
from milgpu.runtime.errors import ConstantScoresWarning

RESOLUTION = 1e-6  # of scores, relative to their size
FIRST_BAGS = 4


def check_scores(bags: Bags, train: np.ndarray, model: Any) -> None:
    """Have a model that a user will see, and that was fitted to `bags[train]`, check its scores.

    One with a `fit` of its own may not be ready to score until that returns.
    """
    if not (model._is_inner_fold or model.capabilities.through_fit):
        model._check_scores(bags, train)


def warn_if_constant(model: Any, bags: Bags, train: np.ndarray) -> None:
    """Warn if a model's bag scores, or its instance scores, are the same throughout `bags[train]`.

    A few bags are enough to clear a sound model, so more are scored only for as long as the scores stay the same.
    Bags on disk are read only if their means, which the fit has taken already, do not clear the model.
    """
    order = np.random.default_rng(0).permutation(train)
    first = order[:FIRST_BAGS]
    if isinstance(bags, LazyBags) and not _is_constant(model, model._uncut_scores(_means(bags, first), LEVELS)["bag"]):
        return
    count = FIRST_BAGS
    while True:
        scores = model._uncut_scores(bags.take(order[:count]), LEVELS)
        constant = [f"{level}s" for level in LEVELS if _is_constant(model, scores[level])]
        if not constant:
            return
        if count >= len(train):
            break
        count *= 8
    warnings.warn(
        f"{type(model).__name__} gives all its training {' and '.join(constant)} the same score, so it cannot rank "
        "them; check the features, or try other parameters (search=random) or another learner",
        ConstantScoresWarning,
        stacklevel=2,
    )


def warn_if_collapsed(model: Any, scores: np.ndarray, resolution: float) -> None:
    """Warn if the scores that a solver has for a model's training data differ by no more than it can resolve."""
    if np.ptp(scores) <= resolution and not model._is_inner_fold:
        warnings.warn(
            f"{type(model).__name__} gives all its training data the same score, so its ranking is noise; "
            "check the features, raise C, or try class_weight='balanced'",
            ConstantScoresWarning,
            stacklevel=2,
        )


def _means(bags: LazyBags, chosen: np.ndarray) -> Bags:
    """Each chosen bag's mean, as a bag of one that has the position and other attributes of its first instance."""
    x = torch.stack([bags.cache.moments(number).mean for number in bags.numbers[chosen].tolist()])
    means = Bags(x, np.ones(len(chosen), np.int64), schema=bags.schema)
    means.covariates = bags.covariates and bags.covariates[chosen]
    first_rows = bags.starts[chosen]
    return means.with_instance_attrs(**{name: own[first_rows] for name, own in bags.stored_instance_attrs.items()})


def _is_constant(model: Any, scores: np.ndarray) -> bool:
    scores = model.target_.standardised(scores)  # the labels' units may be tiny, or far from zero
    return bool(np.ptp(scores, axis=0).max() <= RESOLUTION * np.abs(scores).max() + 1e-12)
