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
from milgpu.core.lazy import LazyBags
from milgpu.core.parameters import UNSTATED, unstated_values
from milgpu.storage.user_code import description, is_users

NO_EFFECT = ("device", "compile", "n_jobs")  # parameters that change a result by rounding at most


def fingerprint(*parts: Any, weights: np.ndarray | None = None, coarse: bool = False) -> str:
    """Twenty hexadecimal digits that stand for some learners, data and settings.

    Parameters at their `unstated_values` are left out, and so are `weights` of None. So what a later release adds
    leaves the fingerprints of stored work as they were, and work under a changed default gets a fingerprint of its own.
    A class whose results change under the same parameters counts that in its `_revision`.

    Parameters
    ----------
    *parts : object
    weights : ndarray of shape (bags,), optional
    coarse : bool
        Give the fingerprint by which release 0.1.0 named its work. It knows a user's function or class by its name
        alone, and a slide by its first and last rows. Where there is neither, the two fingerprints are one.

    Returns
    -------
    str
    """
    if weights is not None:
        parts = (*parts, weights)
    return hashlib.sha256(json.dumps(_plain(parts, coarse), sort_keys=True).encode()).hexdigest()[:20]


def _plain(value: Any, coarse: bool) -> Any:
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
        digest = value.coarse_digest() if coarse and isinstance(value, LazyBags) else value.digest()
        newer = [value.schema.target, value.covariates and value.covariates.values]
        newer = [part for part in newer if part is not None]
        return _plain([value.sizes, digest, value.schema.impute, value.schema.positive, *newer], coarse)
    if isinstance(value, Dataset):
        weights = [] if value.weights is None else [value.weights]
        return _plain([value.bags, value.labels, value.instance_labels, value.groups, *weights], coarse)
    if isinstance(value, BaseEstimator):
        code = [_plain(description(type(value)), coarse)] if is_users(type(value)) and not coarse else []
        revision = [value._revision] if hasattr(value, "_revision") else []
        return [type(value).__name__, _changed_parameters(value, coarse), *revision, *code]
    if not coarse and _runs_users_code(value):
        return _plain(description(value), coarse)
    if isinstance(value, torch.nn.Module):
        return [repr(value), _plain(_settings(value), coarse), _plain(value.state_dict(), coarse)]
    if isinstance(value, functools.partial):
        return _plain([value.func, value.args, value.keywords], coarse)
    if isinstance(value, Mapping):
        return {str(key): _plain(item, coarse) for key, item in value.items()}
    if isinstance(value, torch.device):
        return None
    if isinstance(value, type) or inspect.isroutine(value):
        return value.__qualname__
    return [_plain(item, coarse) for item in value] if isinstance(value, Iterable) else repr(value)


def _runs_users_code(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):
        attributes = [attribute for part in value.modules() for attribute in vars(part).values()]
        has_hooks = any(part._forward_hooks or part._forward_pre_hooks for part in value.modules())
        has_own_class = any(is_users(type(part)) for part in value.modules())
        return has_own_class or has_hooks or any(map(inspect.isroutine, attributes))
    return callable(value) and is_users(value)


def _settings(module: torch.nn.Module) -> dict[str, Any]:
    """A module's attributes that are numbers or text."""
    scalars = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str | np.generic)}
    return {name: value for name, value in scalars.items() if name != "training"}


def _changed_parameters(estimator: BaseEstimator, coarse: bool) -> dict[str, Any]:
    unstated = {name: _plain(value, coarse) for name, value in unstated_values(type(estimator)).items()}
    # A subclass's own constructor may pass a changed default on without taking it.
    attributes = {name: str(value) for name, value in vars(estimator).items() if isinstance(value, str)}
    inherited = {name: value for name, value in UNSTATED if attributes.get(name) == value and name not in unstated}
    # A user's subclass may have its own use for a parameter that its parent leaves unused.
    is_ours = hasattr(estimator, "_unused_parameters") and not is_users(type(estimator))
    unused = (*NO_EFFECT, *(estimator._unused_parameters() if is_ours else ()))
    parameters = inherited | estimator.get_params(deep=False)
    own = {name: _plain(value, coarse) for name, value in parameters.items() if name not in unused}
    return {name: value for name, value in own.items() if name not in unstated or value != unstated[name]}
