"""A name for a piece of work, made from all that decides its result, so that stored work is reused only if it fits."""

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

NO_EFFECT = ("device", "compile", "n_jobs")  # parameters that change a result by rounding at most


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(_plain(parts), sort_keys=True).encode()).hexdigest()[:20]


def _plain(value: Any) -> Any:
    """Defaults are left out, so that a parameter added in a later release leaves fingerprints as they were."""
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
        return _plain([value.bags, value.labels, value.instance_labels, value.groups])
    if isinstance(value, BaseEstimator):
        defaults = {name: _plain(known.default) for name, known in inspect.signature(type(value)).parameters.items()}
        own = {name: _plain(item) for name, item in value.get_params(deep=False).items() if name not in NO_EFFECT}
        return [type(value).__name__, {k: item for k, item in own.items() if item != defaults.get(k)}]
    if isinstance(value, torch.nn.Module):
        settings = {k: v for k, v in vars(value).items() if isinstance(v, int | float | str) and k != "training"}
        return [repr(value), settings, _plain(value.state_dict())]
    if isinstance(value, functools.partial):
        return _plain([value.func, value.args, value.keywords])
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, torch.device):
        return None
    if isinstance(value, type) or inspect.isroutine(value):
        return value.__qualname__
    return [_plain(item) for item in value] if isinstance(value, Iterable) else repr(value)
