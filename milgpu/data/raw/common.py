"""What the extractors share: optional packages, work on all cores, and the report of what failed."""

import importlib
import logging
import os
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from milgpu.core.schema import differences
from milgpu.data.numbers import one_line
from milgpu.runtime.errors import DataWarning, InputError, WriteError, how_to_install, listed

log = logging.getLogger(__name__)
Item = TypeVar("Item")
Result = TypeVar("Result")


def optional(module: str, extra: str) -> ModuleType:
    """Import a module of one of milgpu's extras, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"this needs {module.partition('.')[0]} ({error}); {how_to_install(extra)}") from error


def prefetched(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Generator[Result, None, None]:
    """`map(work, items)` on some threads, which keep only a few results ahead of the reader."""
    pool = ThreadPoolExecutor(threads, "milgpu-extract")
    waiting: deque[Future[Result]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def relative_path(source: Path, output: Path) -> str:
    """The path of an input from its output's folder, which holds when both are moved together."""
    return os.path.relpath(source.resolve(), output.resolve().parent)


def check_same_settings(path: Path, stored: Mapping[str, Any] | None, settings: Mapping[str, Any]) -> None:
    """Refuse to replace an output, unless the same extraction wrote it."""
    if stored is None:
        raise InputError(f"{path} exists, and was not written by milgpu.extract; choose another out")
    changes = differences(stored, settings)
    if changes:
        raise InputError(f"{path} was extracted with other settings ({changes}); choose another out, or delete it")


@dataclass
class Extracted:
    """What an extraction did.

    Attributes
    ----------
    out : Path
    done, reused : int
        How many molecules or images are in the output, and how many of those an earlier run had finished.
    instances : int
    failed : dict from str to str
        Why each of the others was left out.
    """

    out: Path
    done: int = 0
    reused: int = 0
    instances: int = 0
    failed: dict[str, str] = field(default_factory=dict)

    def fail(self, name: str, reason: str) -> None:
        """Note and log that one is left out."""
        self.failed[name] = one_line(reason)
        log.warning("left out %s: %s", name, self.failed[name])

    @contextmanager
    def noting_failure(self, name: str) -> Iterator[None]:
        """Inside, an `InputError` leaves out the one of this name, and the work goes on."""
        try:
            yield
        except WriteError:  # no input's fault
            raise
        except InputError as error:
            self.fail(name, str(error))

    def check(self, things: str, is_part: bool = False) -> None:
        """Warn if some failed, and raise `InputError` if all did, unless they are only a part of a cohort."""
        if self.failed and not (self.done or is_part):
            name, reason = next(iter(self.failed.items()))
            raise InputError(f"none of the {things} could be used; {name}: {reason}")
        if self.failed:
            count = f"{len(self.failed):,} of {len(self.failed) + self.done:,}"
            warnings.warn(f"{count} {things} were left out: {listed(self.failed)}", DataWarning, stacklevel=3)
