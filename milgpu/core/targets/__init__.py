"""What a learner predicts. A `Target` owns all that depends on the kind of label, so no other code asks for the kind.

Three words are used throughout:

    labels   what the user gave, such as "active" and "inactive"
    codes    the same as numbers, for learners and metrics
    scores   what a model gives for each bag or instance
"""

import warnings
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from milgpu.core.metrics import Metric, Weights
from milgpu.core.rules import one_of
from milgpu.core.schema import Schema
from milgpu.core.targets.base import Target
from milgpu.core.targets.classes import Binary, Classes, MultiClass
from milgpu.core.targets.multilabel import MultiLabel
from milgpu.core.targets.regression import Regression
from milgpu.core.targets.survival import Hazards, Survival
from milgpu.runtime.errors import DataWarning, InputError

__all__ = [
    "KINDS",
    "METRICS",
    "NAMES",
    "Binary",
    "Classes",
    "Hazards",
    "MultiClass",
    "MultiLabel",
    "Regression",
    "Survival",
    "Target",
    "bag_metric",
    "metric_for",
    "target_entries",
    "target_kind",
    "target_of_classes",
    "target_of_entries",
    "target_of_labels",
    "target_of_scores",
]

KINDS: tuple[type[Target], ...] = (Binary, MultiClass, MultiLabel, Regression, Survival, Hazards)
NAMES = tuple(dict.fromkeys(kind.name for kind in KINDS))  # what `target=` takes
MANY_CLASSES = 20


def target_kind(name: str | None) -> type[Target]:
    """The class of the targets of one of `NAMES`, or of classes for None. It answers before any label is read."""
    one_of(None, *NAMES).check("target", name)
    return {kind.name: kind for kind in (MultiLabel, Regression, Survival)}.get(name or "", Classes)


def target_of_labels(labels: np.ndarray, positive: Any = None, name: str | None = None, columns: Any = None) -> Target:
    """The target of some training labels.

    Parameters
    ----------
    labels : ndarray of shape (bags, ...)
    positive : optional
        The label of the positive class, where the labels do not say.
    name : str, optional
        One of `NAMES`. Without it, a structured array is survival, and other labels are classes.
    columns : list of str, optional
        The names of several labels.

    Returns
    -------
    Target
    """
    if name == MultiLabel.name:
        return MultiLabel.from_labels(labels, positive, columns)
    if name == Regression.name:
        return Regression.from_labels(labels)
    if name == Survival.name or (name is None and labels.dtype.names):
        return Survival.from_labels(labels)
    if labels.ndim != 1 or labels.dtype.names:
        raise InputError(
            f"{len(labels)} bags need one label each, got labels of shape {labels.shape}; "
            "for several labels say target=multilabel"
        )
    n_classes = len(np.unique(labels))
    target = (Binary if n_classes <= 2 else MultiClass).from_labels(labels, positive)
    are_many = n_classes > MANY_CLASSES or n_classes > max(5, len(labels) / 2)
    if name is None and are_many and labels.dtype.kind in "iuf":
        message = "the labels are whole numbers with many distinct values, and each counts as a class"
        message += "; if they are amounts say target=regression, else target=classes"
        if n_classes > max(MANY_CLASSES, len(labels) / 2):  # so some have one bag, and cannot be learnt
            raise InputError(message)
        warnings.warn(message, DataWarning, 2)
    return target


def target_entries(target: Target) -> dict[str, Any]:
    """What a run folder or a model file says of a target, as JSON values: its "classes", or else the "target"."""
    if isinstance(target, Classes):
        return {"classes": target.classes.tolist()}
    own: Any = target
    values = {field.name: np.asarray(getattr(target, field.name)).tolist() for field in fields(own)}
    return {"target": {"kind": type(target).__name__, **values}}


def target_of_entries(entries: Mapping[str, Any]) -> Target:
    """Undo `target_entries`."""
    if "classes" in entries:
        return target_of_classes(np.array(entries["classes"], dtype=object))
    facts = entries["target"]
    kind: Any = {kind.__name__: kind for kind in KINDS}[facts["kind"]]
    values = {name: value for name, value in facts.items() if name != "kind"}
    return kind(**{name: np.array(value) if isinstance(value, list) else value for name, value in values.items()})


def target_of_classes(classes: np.ndarray, schema: Schema | None = None) -> Classes:
    """The target of a fitted model or of a run folder, from the classes that it has stored, and its bags' schema."""
    target = (Binary if len(classes) == 2 else MultiClass)(classes)
    return target if schema is None else target.for_schema(schema)


def target_of_scores(scores: np.ndarray | Tensor) -> Classes:
    """For scores or logits that come without a learner, as in a user's own training loop. Classes count from 0."""
    return Binary(np.arange(2)) if scores.ndim == 1 else MultiClass(np.arange(scores.shape[1]))


def _by_shape(name: str, codes: np.ndarray, scores: np.ndarray, weights: Weights) -> float:
    return target_of_scores(scores).metrics[name](codes, scores, weights)


# The metrics of every kind of target, for code that has only a name.
METRICS = {
    **{name: Metric(partial(_by_shape, name)) for name in Binary.metrics},
    **Binary.probability_metrics,
    **Regression.metrics,
    **Survival.metrics,
}


def metric_for(target: Target, name: str) -> str:
    """The name of a metric as it is, unless it is "bag_auc", the usual default, which stands for the target's own."""
    return target.default_metric if name == Classes.default_metric else name


def bag_metric(name: str, among: Mapping[str, Metric] = METRICS) -> Metric:
    """A metric by which models may be chosen.

    Parameters
    ----------
    name : str
        Such as "bag_auc". An instance metric is refused.
    among : dict from str to Metric
        A target's `all_metrics`; by default those of every target.

    Returns
    -------
    Metric
    """
    level, _, measure = str(name).partition("_")
    if level == "instance" and measure in among:
        raise InputError(f"a search cannot select by {name}, since instance labels serve for scoring alone")
    if level != "bag" or measure not in among:
        raise InputError(f"metric must be one of {', '.join(f'bag_{known}' for known in among)}; got {name!r}")
    return among[measure]
