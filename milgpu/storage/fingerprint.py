"""A name for some work, made from all that decides its result, so that stored work is reused only if it fits.

A user's function or class counts for what it does, as far as its code and the values that it refers to can tell.
"""

import copyreg
import dis
import functools
import hashlib
import inspect
import json
import pickle
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import PathFinder
from operator import methodcaller
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch.utils.hooks import RemovableHandle

from milgpu.core.annotations import annotations_of
from milgpu.core.bags import Bags
from milgpu.core.dataset import Dataset
from milgpu.core.lazy import LazyBags
from milgpu.core.parameters import UNSTATED, unstated_values

NO_EFFECT = ("device", "compile", "n_jobs")  # parameters that change a result by rounding at most
# Their code is known by its name alone, so that stored work outlives an upgrade.
LIBRARIES = {"milgpu", "torch", "numpy", "scipy", "sklearn", "pandas", "tqdm", "omegaconf", *sys.stdlib_module_names}
_MODULE_STATE = set(vars(torch.nn.Module())) - {"_parameters", "_buffers", "_modules"}  # hooks and flags


def fingerprint(*parts: Any, weights: np.ndarray | None = None, coarse: bool = False) -> str:
    """Twenty hexadecimal digits that stand for some learners, data and settings.

    Parameters at their `unstated_values` are left out, and so are `weights` of None. So what a later release adds
    leaves the fingerprints of stored work as they were, and work under a changed default gets a fingerprint of its own.
    A class whose results change under the same parameters counts that in its `_revision`.

    Parameters
    ----------
    *parts : object
    weights : ndarray of shape (bags,), optional
    coarse : bool
        Give the fingerprint by which release 0.1.0 named its work. It knows a user's function or class by its name
        alone, and a slide by its first and last rows. Where there is neither, the two fingerprints are one.

    Returns
    -------
    str
    """
    if weights is not None:
        parts = (*parts, weights)
    if not coarse and any(map(_may_read_positions, parts)):
        unwrapped = [part.bags if isinstance(part, Dataset) else part for part in parts]
        parts = (*parts, *filter(None, (bags.stored_instance_attrs for bags in unwrapped if isinstance(bags, Bags))))
    return hashlib.sha256(json.dumps(_plain(parts, coarse), sort_keys=True).encode()).hexdigest()[:20]


def _may_read_positions(value: Any) -> bool:
    """Whether a value is a learner that needs `coords`, or hands its bags to a user's class, which may read them."""
    if not isinstance(value, BaseEstimator):
        return False
    settings = value.get_params(deep=False)
    portfolio = settings.get("portfolio") or ()
    inner = [settings.get("estimator"), *(portfolio.values() if isinstance(portfolio, Mapping) else portfolio)]
    needs_coords = hasattr(value, "capabilities") and value.capabilities.coords
    is_open = is_users(type(value)) or is_users(type(settings.get("aggregator")))
    return needs_coords or is_open or any(map(_may_read_positions, inner))


def _plain(value: Any, coarse: bool) -> Any:
    """A value as JSON."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return [value.shape, hashlib.sha256(np.ascontiguousarray(value, "<f8").data).hexdigest()]
    if isinstance(value, Bags):
        digest = value.coarse_digest() if coarse and isinstance(value, LazyBags) else value.digest()
        newer = [value.schema.target, value.covariates and value.covariates.values, annotations_of(value)]
        newer = [part for part in newer if part is not None]
        return _plain([value.sizes, digest, value.schema.impute, value.schema.positive, *newer], coarse)
    if isinstance(value, Dataset):
        weights = [] if value.weights is None else [value.weights]
        return _plain([value.bags, value.labels, value.instance_labels, value.groups, *weights], coarse)
    if isinstance(value, BaseEstimator):
        code = [_plain(description(type(value)), coarse)] if is_users(type(value)) and not coarse else []
        revision = [value._revision] if hasattr(value, "_revision") else []
        return [type(value).__name__, _changed_parameters(value, coarse), *revision, *code]
    if not coarse and _runs_users_code(value):
        return _plain(description(value), coarse)
    if isinstance(value, torch.nn.Module):
        return [repr(value), _plain(_settings(value), coarse), _plain(value.state_dict(), coarse)]
    if isinstance(value, functools.partial):
        return _plain([value.func, value.args, value.keywords], coarse)
    if isinstance(value, Mapping):
        return {str(key): _plain(item, coarse) for key, item in value.items()}
    if isinstance(value, torch.device):
        return None
    if isinstance(value, type) or inspect.isroutine(value):
        return value.__qualname__
    return [_plain(item, coarse) for item in value] if isinstance(value, Iterable) else repr(value)


def _runs_users_code(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):
        attributes = [attribute for part in value.modules() for attribute in vars(part).values()]
        has_hooks = any(part._forward_hooks or part._forward_pre_hooks for part in value.modules())
        has_own_class = any(is_users(type(part)) for part in value.modules())
        return has_own_class or has_hooks or any(map(inspect.isroutine, attributes))
    return (callable(value) or hasattr(value, "on_epoch_end")) and is_users(value)


def _settings(module: torch.nn.Module) -> dict[str, Any]:
    """A module's attributes that are numbers or text."""
    scalars = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str | np.generic)}
    return {name: value for name, value in scalars.items() if name != "training"}


def _changed_parameters(estimator: BaseEstimator, coarse: bool) -> dict[str, Any]:
    unstated = {name: _plain(value, coarse) for name, value in unstated_values(type(estimator)).items()}
    # A subclass's own constructor may pass a changed default on without taking it.
    attributes = {name: str(value) for name, value in vars(estimator).items() if isinstance(value, str)}
    inherited = {name: value for name, value in UNSTATED if attributes.get(name) == value and name not in unstated}
    # A user's subclass may have its own use for a parameter that its parent leaves unused.
    is_ours = hasattr(estimator, "_unused_parameters") and not is_users(type(estimator))
    unused = (*NO_EFFECT, *(estimator._unused_parameters() if is_ours else ()))
    parameters = inherited | estimator.get_params(deep=False) | getattr(estimator, "_resolved_parameters", dict)()
    own = {name: _plain(value, coarse) for name, value in parameters.items() if name not in unused}
    return {name: value for name, value in own.items() if name not in unstated or value != unstated[name]}


def is_users(value: Any) -> bool:
    """Whether a function, a class or a Python module is from none of the `LIBRARIES`."""
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return isinstance(module, str) and module.partition(".")[0] not in LIBRARIES


def description(value: Any) -> Any:
    """A value as nested lists of numbers, text and arrays, which are the same in every process.

    A function is described by its code, its defaults, and the values that it closes over or finds among its globals.
    A class is described by its methods and constants, and an object by its class and its state. No iterator
    is read.
    """
    return _Describer({}).describe(value)


class _Describer:
    def __init__(self, seen: dict[int, tuple[int, Any]]) -> None:
        self.seen = dict(seen)  # by id: its number, and itself, so that the id stays its own

    def describe(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str | np.number | np.bool_):
            return value
        if isinstance(value, torch.Tensor):
            return _numbers(value)
        if isinstance(value, np.ndarray):
            return value if value.dtype.kind in "biuf" else self.describe(value.tolist())
        if isinstance(value, bytes | complex | range | np.dtype | torch.dtype):
            return repr(value)
        if isinstance(value, tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(_Describer(self.seen).describe(item)) for item in value)
        if id(value) in self.seen:  # code may refer to itself
            return ["as before", self.seen[id(value)][0]]
        self.seen[id(value)] = len(self.seen), value
        return self.describe(tuple(self._parts(value)))

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, list):
            yield from value
        elif isinstance(value, dict):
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
        elif isinstance(value, RemovableHandle):  # it only numbers a hook
            return
        elif isinstance(value, torch.nn.Module):
            yield from (type(value), *value._forward_pre_hooks.values(), *value._forward_hooks.values())
            yield from sorted(item for item in vars(value).items() if item[0] not in _MODULE_STATE)
        else:
            yield type(value)
            yield from _state(value)


def _function_parts(function: FunctionType) -> Iterator[Any]:
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    codes = list(_with_nested(function.__code__))
    names = sorted({name for code in codes for name in code.co_names})
    referred = [function.__globals__[name] for name in names if name in function.__globals__]
    referred += [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    referred += [module for code in codes for module in _imported(code, function.__globals__)]
    opened = set()
    for value in referred:  # which grows
        yield value
        if isinstance(value, ModuleType) and is_users(value) and value not in opened:  # as in `mine.settings.WIDTH`
            opened.add(value)
            referred += [vars(value)[name] for name in names if name in vars(value)]


def _imported(code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """The user's own modules that some code imports when it runs; of one that fails, the kind of its error."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (level.argval or _is_own(step.argval, namespace)):
            try:
                yield __import__(step.argval, namespace, None, names.argval or (), level.argval)
            except (Exception, SystemExit) as error:  # noqa: BLE001  (the code itself raises it, if it ever gets there)
                yield type(error).__name__


def _is_own(module: str, namespace: dict[str, Any]) -> bool:
    """Whether a module is in the package of the code with these globals, or else is not an installed one."""
    package = module.partition(".")[0]
    if package in LIBRARIES or package == "__main__":
        return False
    if package == namespace.get("__name__", "").partition(".")[0]:
        return True
    spec = PathFinder.find_spec(package)
    return spec is not None and not re.search("(site|dist)-packages", str(spec))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _is_declared(name: str, value: Any) -> bool:
    """Whether an attribute of a class is its author's. Python adds some of its own, even at run time."""
    return isinstance(value, FunctionType) or not name.startswith("__")


def _state(value: Any) -> list[Any]:
    """What a copy of an object would be made from. Of one that allows none, such as a lock, its attributes."""
    try:
        recipe: Any = copyreg.dispatch_table.get(type(value), methodcaller("__reduce_ex__", 4))(value)
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError):
        return sorted(getattr(value, "__dict__", {}).items()) if is_users(type(value)) else []
    if isinstance(recipe, str):
        return [recipe]
    return [*recipe[:3], *(list(items) for items in recipe[3:5] if items is not None)]


def _numbers(tensor: torch.Tensor) -> Any:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return repr(tensor)
    if tensor.layout != torch.strided:
        entries = tensor.detach().to_sparse_coo().coalesce()
        return [entries.indices(), _numbers(entries.values())]
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
