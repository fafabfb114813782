"""How long work reports its progress. The library is silent until a `Monitor` is switched on with `watch`."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

Advance = Callable[[int], None]
Step = TypeVar("Step")


class Monitor:
    """Ignores everything. A subclass draws bars or writes curves."""

    def progress(self, name: str, total: int) -> AbstractContextManager[Advance]:
        """A context for work of `total` units. It gives a function, safe in any thread, to call with units done."""
        return nullcontext(lambda done: None)

    def scalar(self, tag: str, value: float, step: int) -> None:
        """A point of a curve."""


_current: ContextVar[Monitor] = ContextVar("monitor", default=Monitor())  # noqa: B039  (it has no state)
_section: ContextVar[str] = ContextVar("section", default="")


@contextmanager
def watch(monitor: Monitor) -> Iterator[None]:
    """Work inside reports to `monitor`."""
    token = _current.set(monitor)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def section(name: str) -> Iterator[None]:
    """Curves made inside get `/name` after their tags, so that those of one fold do not run into another's."""
    token = _section.set(f"{_section.get()}/{name}" if name else _section.get())
    try:
        yield
    finally:
        _section.reset(token)


def progress(name: str, total: int) -> AbstractContextManager[Advance]:
    """`Monitor.progress` of the monitor that is watching."""
    return _current.get().progress(name, total)


def counted(name: str, steps: Collection[Step]) -> Iterator[Step]:
    """The steps of a loop, which counts them as its `progress`."""
    with progress(name, len(steps)) as advance:
        for step in steps:
            yield step
            advance(1)


def scalar(tag: str, value: float, step: int) -> None:
    """`Monitor.scalar` of the monitor that is watching, with the current section after the tag."""
    _current.get().scalar(tag + _section.get(), value, step)
