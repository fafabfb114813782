"""How long work reports its progress. The library is silent until a `Monitor` is switched on with `watch`."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

Advance = Callable[[int], None]
Step = TypeVar("Step")


class Monitor:
    """Ignores everything. A subclass draws bars or writes curves."""

    def progress(self, name: str, total: int) -> AbstractContextManager[Advance]:
        """A context for work of `total` units. It gives a function, safe in any thread, to call with units done."""
        return nullcontext(lambda done: None)

    def scalar(self, tag: str, value: float, step: int) -> None:
        """A point of a curve."""

    def scalars(self, values: Mapping[str, float], step: int, section: str) -> None:
        """A point of each of several curves. The `section` is empty or begins with a slash, and follows their tags."""
        for name, value in values.items():
            self.scalar(name + section, value, step)

    def network(self, trainer: Any, section: str) -> None:
        """An epoch of a network has ended. The monitor may score bags with it, but must change nothing."""


# The monitor that is watching, and the end of the tags of its curves.
_watching: ContextVar[tuple[Monitor, str]] = ContextVar("watching", default=(Monitor(), ""))


@contextmanager
def watch(monitor: Monitor, suffix: str = "") -> Iterator[None]:
    """Work inside reports to `monitor`. The tags of its curves end in `suffix`."""
    token = _watching.set((monitor, suffix))
    try:
        yield
    finally:
        _watching.reset(token)


def section(name: str) -> AbstractContextManager[None]:
    """Curves made inside get `/name` after their tags, so that those of one fold do not run into another's."""
    monitor, suffix = _watching.get()
    return watch(monitor, f"{suffix}/{name}" if name else suffix)


def progress(name: str, total: int) -> AbstractContextManager[Advance]:
    """`Monitor.progress` of the monitor that is watching."""
    monitor, _ = _watching.get()
    return monitor.progress(name, total)


def counted(name: str, steps: Collection[Step]) -> Iterator[Step]:
    """The steps of a loop, which counts them as its `progress`."""
    with progress(name, len(steps)) as advance:
        for step in steps:
            yield step
            advance(1)


def scalar(tag: str, value: float, step: int) -> None:
    """`Monitor.scalar` of the monitor that is watching, with the current section after the tag."""
    monitor, suffix = _watching.get()
    monitor.scalar(tag + suffix, value, step)


def scalars(values: Mapping[str, float], step: int) -> None:
    """`Monitor.scalars` of the monitor that is watching, in the current section."""
    monitor, suffix = _watching.get()
    monitor.scalars(values, step, suffix)


def network(trainer: Any) -> None:
    """`Monitor.network` of the monitor that is watching, in the current section."""
    monitor, suffix = _watching.get()
    monitor.network(trainer, suffix)
