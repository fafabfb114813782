"""The classes that a model file may name. Loading builds no other class, and imports nothing that a file names.

A file knows a class by the name under which it is registered, so the class may move or be renamed.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import torch

from milgpu.runtime.errors import InputError

Migration: TypeAlias = Callable[[dict[str, Any], dict[str, Any]], None]
Kind = TypeVar("Kind", bound=type)
USER_PREFIX = "user."  # so that no class of a later release can take the name of a user's

BY_TAG: dict[str, dict[str, type]] = {
    "learner": {},  # estimators, stored as their parameters, and their attributes that end in `_`
    "record": {},  # dataclasses, stored as their fields
    "aggregator": {},  # torch modules, stored as their constructor's arguments
}
MIGRATIONS: dict[type, tuple[Migration, ...]] = {}


def register(kind: type | None = None, *, name: str | None = None, migrations: Sequence[Migration] = ()) -> Any:
    """Let model files hold a class of your own. Use it as a decorator, with or without arguments, or call it.

    The program that loads the file must have registered the class too.

    Parameters
    ----------
    kind : class
        A learner or another scikit-learn estimator, a dataclass that a learner keeps, or an aggregator that keeps its
        constructor's arguments as attributes of the same names.
    name : str, optional
        What files call it; by default the class's own name. Give the old name when you rename the class.
    migrations : sequence of callables
        One for each change to what the class stores, the oldest first. Each takes two dicts, the constructor's
        arguments and the fitted attributes, and edits them in place. A file gets those that were added after it was
        written.

    Returns
    -------
    class
        `kind`, unchanged.
    """
    if kind is None:
        return partial(register, name=name, migrations=migrations)
    _tag_for(kind)  # which refuses anything but a class
    return storable(USER_PREFIX + (name or kind.__name__), migrations)(kind)


def storable(name: str, migrations: Sequence[Migration] = ()) -> Callable[[Kind], Kind]:
    """Make a decorator that registers one of milgpu's own classes. Files hold `name`, so it must never change."""

    def decorate(kind: Kind) -> Kind:
        classes = BY_TAG[_tag_for(kind)]
        taken_by = classes.get(name, kind)
        # Running a notebook's cell again makes a new class of the same name, which takes the old one's place.
        if _full_name(taken_by) != _full_name(kind):
            raise InputError(f"{_full_name(taken_by)} is registered as {name!r} already; give another name=")
        classes[name] = kind
        MIGRATIONS[kind] = tuple(migrations)
        return kind

    return decorate


def stored_name(kind: type) -> tuple[str, str] | None:
    """The tag and the name under which a class is stored, or None. A subclass of a registered class is not one."""
    for tag, classes in BY_TAG.items():
        for name, registered in classes.items():
            if registered is kind:
                return tag, name
    return None


def _tag_for(kind: Any) -> str:
    if isinstance(kind, type) and hasattr(kind, "get_params"):
        return "learner"
    if isinstance(kind, type) and issubclass(kind, torch.nn.Module):
        return "aggregator"
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return "record"
    raise InputError(f"register takes the class of a learner, of an aggregator or of a dataclass; got {kind!r}")


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
