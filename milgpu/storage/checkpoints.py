"""Work in progress on disk, so that a killed run can go on. `docs/runs.md` gives the format.

Nothing is stored until `keeping` names a folder. Under `torchrun` only the first process touches it.
"""

import json
import os
import time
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

FORMAT_VERSION = 1
Checkpoint = tuple[dict[str, Any], dict[str, np.ndarray]]  # facts, and arrays


@dataclass
class Store:
    folder: Path
    every: float
    used: set[str] = field(default_factory=set)
    last: float = field(default_factory=time.monotonic)

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def load(self, name: str) -> Checkpoint | None:
        path = self.path(name)
        if not (content := processes.from_first(path.read_bytes() if processes.rank() == 0 and path.exists() else b"")):
            return None
        try:
            arrays = safetensors.numpy.load(content)
            facts = json.loads(arrays.pop("facts").tobytes())
            version = facts["format_version"]
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"the checkpoint {path} is damaged ({error}); delete it to redo its work") from error
        if version > FORMAT_VERSION:
            raise InputError(f"the checkpoint {path} has format version {version}; upgrade milgpu")
        self.used.add(name)
        return facts, arrays

    def due(self) -> bool:
        return processes.rank() == 0 and time.monotonic() - self.last >= self.every

    def save(self, name: str, facts: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        if processes.rank() == 0:
            header = json.dumps({"format_version": FORMAT_VERSION, **facts}, default=str).encode()
            content = {key: np.require(value, requirements="C") for key, value in arrays.items()}
            with replacing(self.path(name)) as temporary:
                temporary.write_bytes(safetensors.numpy.save(content | {"facts": np.frombuffer(header, np.uint8)}))
            self.used.add(name)
            self.last = time.monotonic()

    def discard(self, prefix: str = "") -> None:
        """Delete checkpoints that this run wrote or read. Those of other settings stay."""
        for name in [name for name in self.used if name.startswith(prefix)]:
            self.used.remove(name)
            if processes.rank() == 0:
                self.path(name).unlink(missing_ok=True)


_store: ContextVar[Store | None] = ContextVar("store", default=None)
current = _store.get


@contextmanager
def keeping(folder: str | os.PathLike[str], every: float = 30.0) -> Iterator[None]:
    """Inside, each finished fold is kept in `folder`, and a network after an epoch, at most once in `every` seconds.

    The same work, begun again, goes on from there. When the block ends without an error they are deleted.
    """
    token = _store.set(store := Store(Path(folder), every))
    try:
        yield
    finally:
        _store.reset(token)
    store.discard()
    if processes.rank() == 0 and store.folder.is_dir():
        for torn in store.folder.glob(".*.part"):
            torn.unlink()
        if not any(store.folder.iterdir()):
            store.folder.rmdir()
