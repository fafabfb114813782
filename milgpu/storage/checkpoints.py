"""Work in progress on disk, so that a killed run can resume. `docs/runs.md` gives the format.

Nothing is stored until `keeping` names a folder. Under `torchrun` only the first process touches it.
"""

import json
import logging
import os
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from milgpu.runtime import processes
from milgpu.runtime.errors import InputError
from milgpu.runtime.files import replacing

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
Checkpoint = tuple[dict[str, Any], dict[str, np.ndarray]]  # facts (metadata that JSON can hold), and arrays


@dataclass
class Store:
    """A folder of named checkpoints. `keeping` makes one, and `current` finds it.

    Attributes
    ----------
    folder : Path
    every : float
        The seconds after a save until the next is `due`.
    used : set of str
        The names of the checkpoints that this run wrote or read.
    held : set of str
        The names that `discard` leaves alone: those of fits that have ended, but whose results are not yet stored.
    n_trained : int
        How many networks have been trained under it.
    last : float
        The `time.monotonic()` of the last save.
    """

    folder: Path
    every: float
    used: set[str] = field(default_factory=set)
    held: set[str] = field(default_factory=set)
    n_trained: int = 0
    last: float = field(default_factory=time.monotonic)

    def path(self, name: str) -> Path:
        """The file of the checkpoint `name`."""
        return self.folder / f"{name}.safetensors"

    def holds(self, name: str) -> bool:
        """Whether there is a checkpoint of this name. Under `torchrun` every process must call this."""
        return bool(processes.from_first(b"yes" if self.path(name).exists() else b""))

    def adopt(self, coarse_name: str, name: str) -> None:
        """Give a checkpoint that release 0.1.0 wrote the name that its work has now."""
        if processes.rank() == 0:
            adopt(self.path(coarse_name), self.path(name))

    def load(self, name: str) -> Checkpoint | None:
        """Read a checkpoint. Under `torchrun` every process must call this, and gets what the first one read.

        Parameters
        ----------
        name : str

        Returns
        -------
        (dict, dict from str to ndarray), or None
            The facts and the arrays that were saved; None if there is no such checkpoint.
        """
        path = self.path(name)
        content = processes.from_first(path.read_bytes() if processes.rank() == 0 and path.exists() else b"")
        if not content:
            return None
        try:
            arrays = safetensors.numpy.load(content)
            facts = json.loads(arrays.pop("facts").tobytes())
            version = facts["format_version"]
            checksum = facts.pop("checksum", None)  # release 0.1.0 wrote none
            if version <= FORMAT_VERSION and checksum not in (None, _checksum(facts, arrays)):
                raise ValueError("it fails its checksum")
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"the checkpoint {path} is damaged ({error}); delete it to redo its work") from error
        if version > FORMAT_VERSION:
            raise InputError(f"the checkpoint {path} has format version {version}; upgrade milgpu")
        self.used.add(name)
        return facts, arrays

    def due(self) -> bool:
        """Whether this is the process that saves, and `every` seconds have passed since it last did."""
        return processes.rank() == 0 and time.monotonic() - self.last >= self.every

    def save(self, name: str, facts: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        """Write a checkpoint, whole or not at all.

        Parameters
        ----------
        name : str
        facts : dict
            Stored as JSON. A value that JSON cannot hold becomes text.
        arrays : dict from str to ndarray
            The key "facts" is taken.
        """
        if processes.rank() != 0:
            return
        stored = json.loads(json.dumps({"format_version": FORMAT_VERSION, **facts}, default=str))
        content = {key: np.require(values, requirements="C") for key, values in arrays.items()}
        header = json.dumps(stored | {"checksum": _checksum(stored, content)}).encode()
        content["facts"] = np.frombuffer(header, np.uint8)
        with replacing(self.path(name)) as temporary:
            temporary.write_bytes(safetensors.numpy.save(content))
        self.used.add(name)
        self.last = time.monotonic()

    def discard(self, prefix: str = "") -> None:
        """Delete the checkpoints that this run used and whose names begin with `prefix`. Other runs' stay."""
        names = [name for name in self.used - self.held if name.startswith(prefix)]
        for name in names:
            self.used.remove(name)
            if processes.rank() == 0:
                self.path(name).unlink(missing_ok=True)


def adopt(coarse_path: Path, path: Path) -> None:
    """Rename stored work from its coarse `fingerprint` to its full one, unless that name is taken."""
    if coarse_path.exists() and not path.exists():
        coarse_path.rename(path)
        log.warning(
            "warning: resuming from %s, which an earlier release wrote; delete it if a slide or your own code has "
            "changed since",
            path,
        )


def _checksum(facts: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> int:
    """The CRC-32 of the facts, and of each array's name, type, shape and bytes."""
    checksum = zlib.crc32(json.dumps(facts).encode())
    for name in sorted(arrays):
        values = arrays[name]
        checksum = zlib.crc32(f"{name} {values.dtype.name} {values.shape}".encode(), checksum)
        checksum = zlib.crc32(values.tobytes(), checksum)
    return checksum


_store: ContextVar[Store | None] = ContextVar("store", default=None)


def current() -> Store | None:
    """The store of the enclosing `keeping` block; None outside one."""
    return _store.get()


@contextmanager
def keeping(folder: str | os.PathLike[str], every: float = 30.0) -> Iterator[None]:
    """A context in which each finished fold is checkpointed, and so is a network between epochs.

    The same work, begun again, resumes from there. When the block ends without an error, its checkpoints are deleted.

    Parameters
    ----------
    folder : path
    every : float
        A network is saved at most once in this many seconds.
    """
    store = Store(Path(folder).expanduser(), every)
    token = _store.set(store)
    try:
        yield
    finally:
        _store.reset(token)
    store.held.clear()
    store.discard()
    if processes.rank() == 0 and store.folder.is_dir():
        for half_written in store.folder.glob(".*.part"):
            half_written.unlink()
        if not any(store.folder.iterdir()):
            store.folder.rmdir()
