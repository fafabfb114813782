"""Model files: safetensors arrays under a JSON header with a checksum. `docs/model-files.md` gives the format.

Every JSON object is tagged by its keys, so no user's dict can pass for anything else. The names of a learner's fitted
attributes and of a record's fields are part of the format: changing one takes a migration.
"""

import dataclasses
import json
import math
import os
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch

from milgpu.core.parameters import UNSTATED, module_arguments, unstated_values
from milgpu.core.registry import BY_TAG, MIGRATIONS, USER_PREFIX, stored_name
from milgpu.runtime import VERSION
from milgpu.runtime.errors import CodeChangedWarning, InputError, listed
from milgpu.runtime.files import existing_file, replacing
from milgpu.storage import sklearn_settings
from milgpu.storage.sources import users_code

FORMAT_VERSION = 2


def write_model(path: str | os.PathLike[str], model: Any, about: Mapping[str, Any]) -> None:
    """Write a model file, whole or not at all.

    Parameters
    ----------
    path : path
    model : estimator
        Of a registered class.
    about : dict
        JSON values for the header, for people and other tools. Reading does not use them.
    """
    arrays: dict[str, np.ndarray] = {}
    body = encode(model, "model", arrays)
    header = {"format_version": FORMAT_VERSION, "milgpu_version": VERSION, **about, **body}
    if code := users_code(model):
        header["code"] = code
    header["checksum"] = _checksum(header, arrays)
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, metadata={"milgpu": json.dumps(header)}))


def read_model(path: str | os.PathLike[str], given: Mapping[str, Any]) -> Any:
    """Read a model file.

    Parameters
    ----------
    path : path
    given : dict
        Learners' parameters that come from the caller, in place of the file's.

    Returns
    -------
    estimator
    """
    path = existing_file(path)
    header, arrays = _read(path)
    try:
        body = {key: header[key] for key in ("learner", "parameters", "state")}
        model = decode(body | {"version": header.get("version", 1)}, arrays, given)
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from error
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path.name} does not describe a model ({error!r}); save the model again") from error
    if saved := header.get("code"):
        _warn_of_changes(path, saved, users_code(model))
    return model


def _warn_of_changes(path: Path, saved: Mapping[str, str], present: Mapping[str, str]) -> None:
    if changed := [name for name in saved if present.get(name, saved[name]) != saved[name]]:
        warnings.warn(
            f"the code of {listed(changed)} has changed since {path.name} was saved, so its scores may not be those of "
            "the model that was trained; train it again, or go back to that code",
            CodeChangedWarning,
            stacklevel=4,
        )


def _read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        with safetensors.safe_open(path, "np") as file:
            header = json.loads((file.metadata() or {}).get("milgpu", "null"))
            _check_version(header, path)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (it is no dict)
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"{path.name} is cut short, or is not a model file ({error}); copy it again") from error
    if header.pop("checksum", None) != _checksum(header, arrays):
        raise InputError(f"{path.name} is damaged or was edited: it fails its checksum; copy it again")
    return header, arrays


def _check_version(header: Any, path: Path) -> None:
    version = header.get("format_version") if isinstance(header, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path.name} is a safetensors file, but not a milgpu model")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path.name} has format version {version}, and milgpu {VERSION} reads up to "
            f"{FORMAT_VERSION}; upgrade milgpu"
        )


def _checksum(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> int:
    checksum = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return checksum


class NotStorableError(InputError):
    """A model holds an object that only a pickle could bring back."""


def is_fitted_name(name: str) -> bool:
    """Whether an attribute is part of a fit, by scikit-learn's convention. A model file holds these."""
    return name.endswith("_") and not name.startswith("_")


def encode(value: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    """Turn a model, or a part of one, into a JSON value.

    Parameters
    ----------
    value : object
        If it has a method `_stored_as`, what that returns is stored in its place.
    path : str
        Where the value lies in the model, such as "model.coef_". It names arrays, and the value in a message.
    arrays : dict from str to ndarray
        Receives the arrays of numbers, which the JSON value refers to by name.

    Returns
    -------
    JSON value
    """
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        return {"texts": value.tolist()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        arrays[path] = np.require(value, requirements="C")  # safetensors would misread any other layout
        return {"array": path}
    if isinstance(value, list | tuple):
        items = [encode(item, f"{path}.{index}", arrays) for index, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, dict):
        return {"dict": encode([list(pair) for pair in value.items()], path, arrays)}
    stand_in = value._stored_as() if hasattr(value, "_stored_as") else value
    return _encode_object(value, path, arrays) if stand_in is value else encode(stand_in, path, arrays)


def _encode_object(value: Any, path: str, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    def each(items: Mapping[str, Any]) -> dict[str, Any]:
        return {key: encode(item, f"{path}.{key}", arrays) for key, item in items.items()}

    stored = stored_name(type(value))
    if stored is None and sklearn_settings.is_listed(value) and not sklearn_settings.is_fitted_sklearn(value):
        return {"sklearn": type(value).__name__, "parameters": each(sklearn_settings.changed_parameters(value))}
    if stored is None:
        raise NotStorableError(
            f"{path} is a {type(value).__name__}, which milgpu cannot store, and a model file holds no pickle; "
            "register a class of yours with milgpu.register, or store this model with skops or joblib"
        )
    tag, name = stored
    encoded: dict[str, Any] = {tag: name}
    if MIGRATIONS.get(type(value)):
        encoded["version"] = len(MIGRATIONS[type(value)]) + 1
    if tag == "record":
        encoded["fields"] = each({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    elif tag == "aggregator":
        try:
            encoded["fields"] = each(module_arguments(value))
        except InputError as error:
            raise NotStorableError(f"{path}: {error}") from error
    else:
        parameters = value.get_params(deep=False)
        code = {key: item for key, item in parameters.items() if callable(item) and not stored_name(type(item))}
        encoded["parameters"] = each({key: item for key, item in parameters.items() if key not in code})
        for key, item in code.items():
            encoded["parameters"][key] = {"foreign": getattr(item, "__name__", type(item).__name__), "parameter": key}
            if hasattr(item, "_changed_arguments"):
                encoded["parameters"][key]["arguments"] = encode(item._changed_arguments, f"{path}.{key}", arrays)
        encoded["state"] = each({key: item for key, item in vars(value).items() if is_fitted_name(key)})
    return encoded


def decode(value: Any, arrays: Mapping[str, np.ndarray], given: Mapping[str, Any]) -> Any:
    """Undo `encode`.

    Parameters
    ----------
    value : JSON value
    arrays : dict from str to ndarray
    given : dict
        Learners' parameters that come from the caller, in place of the file's.

    Returns
    -------
    object
    """
    match value:
        case list():
            return [decode(item, arrays, given) for item in value]
        case {"float": text}:
            return float(text)
        case {"texts": texts}:
            return np.array(texts, dtype=str)
        case {"array": name}:
            return arrays[name]
        case {"tuple": items}:
            return tuple(decode(items, arrays, given))
        case {"dict": pairs}:
            return dict(decode(pairs, arrays, given))
        case {"foreign": kind, "parameter": name}:
            raise InputError(
                f"its {name} is a {kind}, whose code no model file holds; give it again: load(path, {name}=...), "
                f"or +modules.{name}._target_=..."
            )
        case {"sklearn": name, "parameters": parameters}:
            return sklearn_settings.built(name, {key: decode(item, arrays, given) for key, item in parameters.items()})
        case dict():
            return _decode_object(value, arrays, given)
    return value


def _decode_object(value: dict[str, Any], arrays: Mapping[str, np.ndarray], given: Mapping[str, Any]) -> Any:
    kind = _registered_class(value)
    arguments = {key: decode(item, arrays, given) for key, item in value.get("fields", {}).items()}
    changes: dict[str, Any] = {}  # what a search or `set_params` changed in a part that the caller gives
    for key, item in value.get("parameters", {}).items():
        arguments[key] = given[key] if key in given else decode(item, arrays, given)
        if isinstance(item, dict) and "arguments" in item:
            changes |= {f"{key}__{name}": own for name, own in decode(item["arguments"], arrays, given).items()}
    state = {key: decode(item, arrays, given) for key, item in value.get("state", {}).items()}

    migrations = MIGRATIONS.get(kind, ())
    version = value.get("version", 1)
    if version > len(migrations) + 1:
        raise InputError(
            f"its {kind.__name__} has version {version}, and the class here reads up to {len(migrations) + 1}; "
            "upgrade the package that defines it"
        )
    for migrate in migrations[version - 1 :]:
        migrate(arguments, state)

    if not all(map(is_fitted_name, state)):
        raise ValueError(f"the state of {kind.__name__} has a name that is not a fitted attribute")
    if "parameters" in value:
        changed = {name for name, _ in UNSTATED}
        arguments = {name: own for name, own in unstated_values(kind).items() if name in changed} | arguments
    built = kind(**arguments)
    if changes:
        built.set_params(**changes)
    for key, item in state.items():
        setattr(built, key, item)
    return built


def _registered_class(value: dict[str, Any]) -> type:
    tag = next((tag for tag in BY_TAG if tag in value), "learner")
    name = str(value.get(tag))
    if name in BY_TAG[tag]:
        return BY_TAG[tag][name]
    if name.startswith(USER_PREFIX):
        raise InputError(
            f"it holds a {name.removeprefix(USER_PREFIX)!r}, which is not registered here; first import the module "
            "that registers it, or for predict add 'imports=[MODULE]'"
        )
    raise InputError(f"it holds a {name!r}, which milgpu {VERSION} does not have; upgrade milgpu")
