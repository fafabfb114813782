"""What a user's function or class does, as far as its code and the values that it refers to can tell."""

import argparse
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

# Their code is known by its name alone, so that stored work outlives an upgrade.
LIBRARIES = {"milgpu", "torch", "numpy", "scipy", "sklearn", "pandas", *sys.stdlib_module_names}
_MODULE_STATE = set(vars(torch.nn.Module())) - {"_parameters", "_buffers", "_modules"}  # hooks and flags


def is_users(value: Any) -> bool:
    """Whether a function, a class or a Python module is from none of the `LIBRARIES`."""
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return isinstance(module, str) and module.partition(".")[0] not in LIBRARIES


def description(value: Any) -> Any:
    """A value as nested lists of numbers, text and arrays, which are the same in every process.

    A function is described by its code, its defaults, and the values that it closes over or finds among its globals.
    A class is described by its methods and constants, and an object by its class and its attributes. Nothing is
    called, and no iterator is read.
    """
    return _Describer().describe(value)


class _Describer:
    def __init__(self) -> None:
        self.seen: dict[int, tuple[int, Any]] = {}  # by id: its number, and itself, so that the id stays its own

    def describe(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str | np.number | np.bool_ | torch.Tensor):
            return value
        if isinstance(value, np.ndarray):
            return value if value.dtype.kind in "biuf" else self.describe(value.tolist())
        if isinstance(value, bytes | complex | range | torch.dtype):
            return repr(value)
        if isinstance(value, tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe(item)) for item in value)
        if id(value) in self.seen:  # code may refer to itself
            return ["as before", self.seen[id(value)][0]]
        self.seen[id(value)] = len(self.seen), value
        return self.describe(tuple(self._parts(value)))

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, list):
            yield from value
        elif isinstance(value, Mapping):
            yield from value.items()
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, FunctionType) and is_users(value):
            yield from _function_parts(value)
        elif isinstance(value, type):
            yield value.__qualname__
            for ancestor in filter(is_users, value.__mro__):
                yield from sorted(item for item in vars(ancestor).items() if _is_declared(*item))
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif inspect.isroutine(value) and hasattr(value, "__wrapped__"):  # a static method, or one under a decorator
            yield value.__wrapped__
        elif inspect.isroutine(value):
            yield getattr(value, "__qualname__", None)
        else:
            yield type(value)
            yield from _attributes(value)


def _function_parts(function: FunctionType) -> Iterator[Any]:
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    names = sorted(set(_names_in(function.__code__)))
    referred = [function.__globals__[name] for name in names if name in function.__globals__]
    referred += [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    for value in referred:
        yield value
        if isinstance(value, ModuleType) and is_users(value):  # as in `settings.WIDTH`
            yield from (vars(value)[name] for name in names if name in vars(value))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_declared(name: str, value: Any) -> bool:
    """Whether an attribute of a class is its author's. Python adds some of its own, even at run time."""
    return isinstance(value, FunctionType) or not name.startswith("__")


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """None for most of the libraries' objects: a logger's or a file's change without changing any result."""
    if is_users(type(value)) or isinstance(value, torch.nn.Module | argparse.Namespace | SimpleNamespace):
        return sorted(item for item in getattr(value, "__dict__", {}).items() if item[0] not in _MODULE_STATE)
    return []
