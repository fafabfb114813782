"""Model files: safetensors arrays and a JSON header. `docs/model-files.md` gives the format.

A learner is stored as its parameters and its attributes that end in `_`. Those attributes' names, and the fields of
the records below, are therefore part of the format: changing one takes a new version and a migration.
"""

import dataclasses
import json
import math
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch

from milgpu import __version__
from milgpu.core.schema import Schema
from milgpu.evaluation.search import BagSearchCV
from milgpu.learners import C45, LEARNERS, BagClassifier, DeepLearner, Stump
from milgpu.learners.base import is_fitted_name
from milgpu.learners.scaling import Scaler
from milgpu.learners.wrapper import check_classifier
from milgpu.nn.aggregators import AGGREGATORS
from milgpu.runtime.errors import InputError
from milgpu.runtime.files import existing_file, replacing
from milgpu.solvers.kernels import Kernel, KernelExpansion

FORMAT_VERSION = 1
ESTIMATORS: dict[str, Any] = {**LEARNERS, "C45": C45, "Stump": Stump}
RECORDS = {record.__name__: record for record in (Kernel, KernelExpansion, Scaler, Schema)}


class NotStorableError(InputError):
    """A model holds an object that only a pickle could bring back."""


def save(model: BagClassifier, path: str | os.PathLike[str]) -> None:
    """Write a fitted learner, whole or not at all. Of a search, its best learner is written."""
    check_classifier(model)._check_fitted()
    arrays: dict[str, np.ndarray] = {}
    body = _encode(model, "model", arrays)
    header = {
        "format_version": FORMAT_VERSION,
        "milgpu_version": __version__,
        "classes": model.classes_.tolist(),
        "feature_names": model.schema_.names,
        **body,
    }
    header["checksum"] = _checksum(header, arrays)
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, metadata={"milgpu": json.dumps(header)}))


def load(path: str | os.PathLike[str], device: str | torch.device = "auto", **modules: Any) -> BagClassifier:
    """Read a learner back, to predict on `device`. Only milgpu's own classes are built.

    Of a user's own `encoder`, `scorer` or `aggregator` the file has the weights and not the code, so `modules` must
    give it again under that name.
    """
    path = existing_file(path)
    header, arrays = _read(path)
    try:
        return _decode(
            {key: header[key] for key in ("learner", "parameters", "state")}, arrays, {"device": device} | modules
        )
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from error
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path.name} does not describe a model ({error!r}); save the model again") from error


def _read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        with safetensors.safe_open(path, "np") as file:
            header = json.loads((file.metadata() or {}).get("milgpu", "null"))
            if not isinstance(header, dict) or not isinstance(version := header.get("format_version"), int):
                raise InputError(f"{path.name} is a safetensors file, but not a milgpu model")
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{path.name} has format version {version}, and milgpu {__version__} reads up to "
                    f"{FORMAT_VERSION}; upgrade milgpu"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (it is no dict)
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"{path.name} is cut short, or is not a model file ({error}); copy it again") from error
    if header.pop("checksum", None) != _checksum(header, arrays):
        raise InputError(f"{path.name} is damaged or was edited: it fails its checksum; copy it again")
    return header, arrays


def _checksum(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> int:
    checksum = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return checksum


def _encode(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """A JSON value. Every JSON object in it is tagged by its keys, so no user's dict can pass for anything else."""

    def each(items: dict[str, Any]) -> dict[str, Any]:
        return {key: _encode(item, f"{name}.{key}", arrays) for key, item in items.items()}

    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        return {"texts": value.tolist()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        arrays[name] = np.require(value, requirements="C")  # safetensors would misread any other layout
        return {"array": name}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{name}.{place}", arrays) for place, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, dict):
        return {"dict": _encode([list(pair) for pair in value.items()], name, arrays)}
    if isinstance(value, BagSearchCV):
        return _encode(getattr(value, "best_estimator_", value.estimator), name, arrays)
    kind = type(value).__name__
    if RECORDS.get(kind) is type(value):
        return {"record": kind, "fields": each({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})}
    if ESTIMATORS.get(kind) is type(value):
        state = {key: item for key, item in vars(value).items() if is_fitted_name(key)}
        parameters = value.get_params(deep=False)
        foreign = {
            key: {"foreign": getattr(item, "__name__", type(item).__name__), "parameter": key}
            for key, item in parameters.items()
            if isinstance(value, DeepLearner) and callable(item) and type(item) not in AGGREGATORS.values()
        }
        own = each({key: item for key, item in parameters.items() if key not in foreign})
        return {"learner": kind, "parameters": own | foreign, "state": each(state)}
    for short, aggregator in AGGREGATORS.items():
        if aggregator is type(value):
            fields = {key: item for key, item in vars(value).items() if not key.startswith("_") and key != "training"}
            return {"aggregator": short, "fields": each(fields)}
    raise NotStorableError(
        f"{name} is a {kind}, which is not milgpu's own, and a model file holds no pickle; "
        "use one of milgpu's learners, or store this model with skops or joblib"
    )


def _decode(value: Any, arrays: dict[str, np.ndarray], given: dict[str, Any]) -> Any:
    """`given` has the parameters that come from the caller, not from the file."""

    def each(items: dict[str, Any]) -> dict[str, Any]:
        return {key: _decode(item, arrays, given) for key, item in items.items()}

    match value:
        case list():
            return [_decode(item, arrays, given) for item in value]
        case {"float": text}:
            return float(text)
        case {"texts": texts}:
            return np.array(texts, dtype=str)
        case {"array": name}:
            return arrays[name]
        case {"tuple": items}:
            return tuple(_decode(items, arrays, given))
        case {"dict": pairs}:
            return dict(_decode(pairs, arrays, given))
        case {"record": kind, "fields": fields} if kind in RECORDS:
            return RECORDS[kind](**each(fields))
        case {"learner": kind, "parameters": parameters, "state": state} if kind in ESTIMATORS:
            own = {name: given[name] for name in parameters if name in given}
            learner = ESTIMATORS[kind](**each({k: v for k, v in parameters.items() if k not in own}), **own)
            if not all(map(is_fitted_name, state)):
                raise ValueError(f"the state of {kind} has a name that is not a fitted attribute")
            for name, item in each(state).items():
                setattr(learner, name, item)
            return learner
        case {"aggregator": kind, "fields": fields} if kind in AGGREGATORS:
            return AGGREGATORS[kind](**each(fields))
        case {"foreign": kind, "parameter": name}:
            raise InputError(
                f"its {name} is a {kind}, whose code no model file holds; give it again: load(path, {name}=...), "
                f"or +modules.{name}._target_=..."
            )
        case dict():
            kind = value.get("learner", value.get("record"))
            raise InputError(f"it holds a {kind!r}, which milgpu {__version__} does not have; upgrade milgpu")
    return value
