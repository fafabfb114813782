"""Writing a file whole or not at all, and checking one before it is read."""

import glob
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from milgpu.runtime.errors import InputError, WriteError

Location = str | os.PathLike[str]
KEPT_OF_NAME = 60  # last characters, in a temporary file's name, which so stays within 255 bytes


def is_offline() -> bool:
    """Whether `MILGPU_OFFLINE` forbids downloads."""
    return os.environ.get("MILGPU_OFFLINE", "0") not in ("", "0")


@contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """Write a file atomically.

    Parameters
    ----------
    path : str or path
        The file to make or replace. Its folder is made if need be.

    Yields
    ------
    Path
        A temporary file to write. It is renamed to `path` if the block ends without an error, and else deleted.
    """
    path = Path(path).expanduser()
    temporary = path.with_name(f".{path.name[-KEPT_OF_NAME:]}.{uuid.uuid4().hex[:8]}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def sharing(folder: Path, *endings: str, nested: bool = False) -> Iterator[None]:
    """A context for writing to a folder that other processes may write to as well.

    If none of them does, what a killed one left half-written is deleted first.

    Parameters
    ----------
    folder : Path
        It is made if need be.
    *endings : str
        How the names of the finished files end.
    nested : bool
        Whether they may lie in subfolders.
    """
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            # Without a lock nothing is deleted, and a folder that cannot be written to is reported by `replacing`.
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                handle = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, handle)
                try:
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    for ending in endings:
                        pattern = f".*{glob.escape(ending[-KEPT_OF_NAME:])}.{'[0-9a-f]' * 8}.part"
                        for half_written in folder.rglob(pattern) if nested else folder.glob(pattern):
                            half_written.unlink()
                finally:
                    fcntl.flock(handle, fcntl.LOCK_SH)
        yield


def existing_file(path: Location) -> Path:
    """`path` with `~` expanded, if it is a readable file that is not empty. Otherwise raise `InputError`."""
    found = Path(path).expanduser()
    if found.is_dir():
        raise InputError(f"{found} is a folder; name a file")
    if not found.is_file():
        raise InputError(f"there is no file {found}")
    if not os.access(found, os.R_OK):
        raise InputError(f"{found} may not be read; check its permissions")
    if found.stat().st_size == 0:
        raise InputError(f"{found} is empty")
    return found
