"""From a deep learner's parameters `augment`, `monitor` and `callbacks` to what its trainers take."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from milgpu.core.metrics import Metric
from milgpu.core.rules import NOT_NEGATIVE, SHARE, Rule, one_of
from milgpu.core.targets import Target, bag_metric, metric_for
from milgpu.fitting.protocol import Task
from milgpu.runtime.errors import InputError, listed
from milgpu.training.augmentation import CHANGES, USUAL_STRENGTH
from milgpu.training.trainer import Callback, StepCallback, ValidationMetrics

FUNCTION = Rule("a function", callable)
STRENGTHS = {"noise": NOT_NEGATIVE, "mask": SHARE}
AUGMENTATION = one_of(None, *CHANGES) | Rule(
    'a dict of the deviation of "noise" and the share to "mask"',
    lambda value: (
        isinstance(value, Mapping) and all(key in STRENGTHS and STRENGTHS[key].holds(value[key]) for key in value)
    ),
)
METRIC_NAME = Rule("the name of a metric of bags", lambda value: isinstance(value, str))
CALLBACKS = Rule(
    "a list of instances of milgpu.training.Callback",
    lambda value: isinstance(value, list | tuple) and all(isinstance(callback, Callback) for callback in value),
)
OWN_METRIC = "validation/monitor"  # the name in the history of a user's function


def as_augmentation(augment: Any) -> Mapping[str, float] | Callable[[Tensor], Tensor] | None:
    """The parameter `augment`, with a name spelt out as a dict."""
    return {augment: USUAL_STRENGTH} if isinstance(augment, str) else augment


def check_callbacks(callbacks: Any) -> None:
    """Refuse a callback that has a hook which would never be called, or that cannot be copied for each network."""
    for callback in callbacks:
        kind = type(callback).__name__
        hooks = [
            name for name in dir(StepCallback if isinstance(callback, StepCallback) else Callback) if name[:3] == "on_"
        ]
        if idle := [name for name in dir(type(callback)) if name.startswith("on_") and name not in hooks]:
            raise InputError(
                f"{kind}.{idle[0]} would never be called; the hooks are {listed(hooks)}, and in a subclass of "
                "StepCallback 'on_step_end'"
            )
        try:
            copy.deepcopy(callback)
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"each network gets a copy of the callback {kind}, but it cannot be copied ({error}); open files and "
                "writers in its on_train_begin"
            ) from error


def validation_metrics(learner: Any, task: Task, aside: np.ndarray) -> ValidationMetrics | None:
    """What is measured on the bags that are set `aside`: the monitored metric, and for callbacks all the others."""
    target = learner.target_
    metrics = {f"validation/bag_{name}": metric for name, metric in target.metrics.items() if learner.callbacks}
    monitored = None
    if learner.monitor != "loss":
        monitored, metric = _monitored(learner.monitor, target)
        metrics[monitored] = metric
        if not learner.validation:
            raise InputError("monitor is measured on validation bags, and validation is 0; leave out one of the two")
    if not (metrics and aside.any()):
        return None
    weights = None if task.weights is None else task.weights[aside]
    return ValidationMetrics(metrics, monitored, target, task.y[aside], weights)


def _monitored(monitor: Any, target: Target) -> tuple[str, Metric]:
    """A metric's name in the history, and the metric."""
    if callable(monitor):
        return OWN_METRIC, Metric(lambda y, scores, _: monitor(y, scores))
    if "instance" in monitor:
        raise InputError(f"monitor cannot be {monitor}, since instance labels serve for scoring alone")
    name = metric_for(target, f"bag_{monitor.removeprefix('bag_')}")
    choices = [f"bag_{own}" for own in target.all_metrics]
    if name not in choices:
        raise InputError(f"monitor must be 'loss', a function, or one of {', '.join(choices)}; got {monitor!r}")
    return f"validation/{name}", bag_metric(name, target.all_metrics)
