"""Model files: safetensors arrays under a JSON header with a checksum. `docs/model-files.md` gives the format."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from milgpu.runtime import VERSION
from milgpu.runtime.errors import InputError
from milgpu.runtime.files import existing_file, replacing
from milgpu.storage.encoding import decode, encode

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
        return decode(body | {"version": header.get("version", 1)}, arrays, given)
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from error
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path.name} does not describe a model ({error!r}); save the model again") from error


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
