"""A name for some work, made from all that decides its result, so that stored work is reused only if it fits."""

import functools
import hashlib
import inspect
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator

from milgpu.core.bags import Bags
from milgpu.core.dataset import Dataset
from milgpu.core.parameters import parameters_in_effect

NO_EFFECT = ("device", "compile", "n_jobs")  # parameters that change a result by rounding at most


def fingerprint(*parts: Any, weights: np.ndarray | None = None) -> str:
    """Twenty hexadecimal digits that stand for some learners, data and settings.

    Parameters at their defaults are left out, and so are `weights` of None. So what a later release adds leaves the
    fingerprints of stored work as they were.
    """
    if weights is not None:
        parts = (*parts, weights)
    return hashlib.sha256(json.dumps(_plain(parts), sort_keys=True).encode()).hexdigest()[:20]


def _plain(value: Any) -> Any:
    """A value as JSON."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return [value.shape, hashlib.sha256(np.ascontiguousarray(value, "<f8").data).hexdigest()]
    if isinstance(value, Bags):
        return _plain([value.sizes, value.digest(), value.schema.impute, value.schema.positive])
    if isinstance(value, Dataset):
        weights = [] if value.weights is None else [value.weights]
        return _plain([value.bags, value.labels, value.instance_labels, value.groups, *weights])
    if isinstance(value, BaseEstimator):
        return [type(value).__name__, _changed_parameters(value)]
    if isinstance(value, torch.nn.Module):
        return [repr(value), _settings(value), _plain(value.state_dict())]
    if isinstance(value, functools.partial):
        return _plain([value.func, value.args, value.keywords])
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, torch.device):
        return None
    if isinstance(value, type) or inspect.isroutine(value):
        return value.__qualname__
    return [_plain(item) for item in value] if isinstance(value, Iterable) else repr(value)


def _settings(module: torch.nn.Module) -> dict[str, Any]:
    """A module's attributes that are numbers or text."""
    scalars = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str | np.generic)}
    return {name: _plain(value) for name, value in scalars.items() if name != "training"}


def _changed_parameters(estimator: BaseEstimator) -> dict[str, Any]:
    signature = inspect.signature(type(estimator))
    defaults = {name: _plain(argument.default) for name, argument in signature.parameters.items()}
    own = {name: _plain(value) for name, value in parameters_in_effect(estimator).items() if name not in NO_EFFECT}
    return {name: value for name, value in own.items() if value != defaults.get(name)}
