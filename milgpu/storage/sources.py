"""Checksums of source code: of a user's classes and functions in a learner, and of milgpu itself.

A user's definition counts with all that it names in its own module, and in the user's modules that it imports.
Comments, docstrings, layout and the other definitions of a file do not count, nor does anything that changes as a
program runs. So a checksum is the same in every process, and under every version of milgpu.
"""

import ast
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import torch
from sklearn.base import BaseEstimator

from milgpu.storage.fingerprint import LIBRARIES, is_users

DIGITS = 12
INSTALLED = {"site-packages", "dist-packages"}
Definition: TypeAlias = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
WHOLE = "*"  # in place of a name, for all that a module has


class _Source(NamedTuple):
    """A module's syntax tree without docstrings, and for each of its names the statements that give or change it."""

    package: str
    tree: ast.Module
    statements: dict[str, list[ast.stmt]]


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:DIGITS]


@functools.cache
def milgpu_checksum() -> str:
    """That of milgpu's own Python files."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _checksum("".join(path.read_text("utf-8") for path in files))


def users_code(value: Any) -> dict[str, str]:
    """The checksum of each class or function in a learner that is no library's, by its name.

    One whose source is in no file, as in a notebook, is left out.
    """
    namesakes: dict[str, set[str]] = {}
    for code in filter(is_users, _code_in(value, {})):
        if checksum := _of_definition(code):
            namesakes.setdefault(code.__qualname__, set()).add(checksum)
    return {
        name: own.pop() if len(own) == 1 else _checksum("".join(sorted(own))) for name, own in sorted(namesakes.items())
    }


def _code_in(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """The classes and functions of a value, and of all that it holds. An object is kept in `seen` under its id."""
    if isinstance(value, int | float | str | ModuleType | None) or id(value) in seen:
        return
    seen[id(value)] = value
    is_code = isinstance(value, type) or inspect.isfunction(value)
    yield value if is_code else type(value)
    for part in () if is_code else _parts_of(value):
        yield from _code_in(part, seen)


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, BaseEstimator):
        return value.get_params(deep=False).values()
    if isinstance(value, Mapping | list | tuple):
        return value.values() if isinstance(value, Mapping) else value
    attributes = getattr(value, "__dict__", {})
    is_open = is_users(type(value)) or isinstance(value, torch.nn.Module) or "__wrapped__" in attributes
    return attributes.values() if is_open else ()


def _of_definition(code: Any) -> str | None:
    source = _source_of(code.__module__)
    if source is None:
        return None
    if code.__name__ == "<lambda>":
        line = code.__code__.co_firstlineno
        roots: list[Any] = [
            node for node in ast.walk(source.tree) if isinstance(node, ast.Lambda) and node.lineno == line
        ]
    else:
        roots = [source.tree]
        for name in code.__qualname__.replace(".<locals>", "").split("."):
            nodes = (node for root in roots for node in ast.walk(root) if node is not root)
            roots = [node for node in nodes if isinstance(node, Definition) and node.name == name]
    if not roots:
        return None
    own_package = code.__module__.partition(".")[0]
    reached = dict.fromkeys(roots, source)
    waiting = list(roots)
    for node in waiting:  # which grows
        for other_source, statement in _named_by(node, reached[node], own_package):
            if statement not in reached:
                reached[statement] = other_source
                waiting.append(statement)
    texts = {ast.unparse(node) for node in reached if not isinstance(node, ast.Import | ast.ImportFrom)}
    return _checksum("\n".join(sorted(texts)))


def _named_by(node: ast.AST, source: _Source, own_package: str) -> Iterator[tuple[_Source, ast.stmt]]:
    """The statements that some code depends on directly."""
    wanted: list[tuple[_Source | None, str]] = [(source, name) for name in _globals_in(node)]
    for part in ast.walk(node):
        if isinstance(part, ast.Import):
            wanted += [(_imported(alias.name, own_package), WHOLE) for alias in part.names]
        elif isinstance(part, ast.ImportFrom) and (source.package or not part.level):
            module = resolve_name("." * part.level + (part.module or ""), source.package)
            for alias in part.names:
                wanted.append((_imported(module, own_package), alias.name))
                wanted.append((_imported(f"{module}.{alias.name}", own_package), WHOLE))
    for owner, name in wanted:
        if owner is not None:
            yield from ((owner, statement) for statement in owner.statements.get(name, owner.statements.get("", ())))


def _globals_in(node: ast.AST) -> set[str]:
    """The names in some code, without the arguments and the local variables of its functions."""
    if isinstance(node, ast.Name):
        return {node.id}
    names = {name for child in ast.iter_child_nodes(node) for name in _globals_in(child)}
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        return names
    parts = list(ast.walk(node))
    local = {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
    local |= {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
    local -= {name for part in parts if isinstance(part, ast.Global) for name in part.names}
    return (names - local) | _globals_in(node.args)  # whose defaults are worked out outside the function


def _imported(module: str, own_package: str) -> _Source | None:
    """The source of a module in the user's package, or of any other that is not an installed one."""
    package = module.partition(".")[0]
    path = None if package in LIBRARIES else _file_of(module)
    is_own = path is not None and (package == own_package or INSTALLED.isdisjoint(path.parts))
    return _source_of(module) if is_own else None


def _file_of(module: str) -> Path | None:
    """A module's file, found without running any."""
    origin, _ = _locate(module)
    return Path(origin) if origin and origin.endswith(".py") and Path(origin).is_file() else None


def _locate(module: str) -> tuple[str | None, list[str]]:
    """Where a module comes from, and the folders of its submodules."""
    if loaded := sys.modules.get(module):
        return getattr(loaded, "__file__", None), list(getattr(loaded, "__path__", ()))
    parent, _, name = module.rpartition(".")
    spec = PathFinder.find_spec(name, _locate(parent)[1] if parent else None)
    return (spec.origin, list(spec.submodule_search_locations or ())) if spec else (None, [])


def _source_of(module: str) -> _Source | None:
    path = _file_of(module)
    if path is None:
        return None
    loaded = sys.modules.get(module)
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    return _parsed(path, package, loaded, id(getattr(loaded, "__spec__", None)) if loaded else path.stat().st_mtime_ns)


@functools.lru_cache(256)
def _parsed(path: Path, package: str, loaded: ModuleType | None, version: int) -> _Source:
    """A loaded module's file is read once, since a later edit does not change the code that runs."""
    tree = ast.parse(path.read_bytes(), path)
    for node in ast.walk(tree):
        if isinstance(node, Definition | ast.Module) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    statements: dict[str, list[ast.stmt]] = {WHOLE: tree.body}
    for statement in _one_name_each(tree.body):
        for name in _given_by(statement):
            statements.setdefault(name, []).append(statement)
    variables = {name for own in tree.body if isinstance(own, ast.Assign | ast.AnnAssign) for name in _given_by(own)}
    for statement in tree.body:
        for name in variables.intersection(_filled_by(statement, statements)):
            statements[name].append(statement)
    return _Source(package, tree, statements)


def _filled_by(statement: ast.stmt, statements: Mapping[str, list[ast.stmt]]) -> Iterator[str]:
    """The names whose objects a statement may add to: by a call, as in `a.update(b)`, or as a registry's decorator."""
    calls = [statement.value] if isinstance(statement, ast.Expr) else getattr(statement, "decorator_list", ())
    for call in calls:
        while isinstance(call, ast.Call | ast.Attribute | ast.Subscript):
            call = call.func if isinstance(call, ast.Call) else call.value
        if isinstance(call, ast.Name):
            yield call.id
            functions = [own for own in statements.get(call.id, ()) if isinstance(own, ast.FunctionDef)]
            for part in (part for function in functions for part in ast.walk(function)):
                if isinstance(part, ast.Subscript) and isinstance(part.ctx, ast.Store):
                    yield from _globals_in(part.value)


def _one_name_each(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """A module's statements, with an import of several names as several imports, and without its main program."""
    for statement in body:
        if isinstance(statement, ast.Import):
            yield from (ast.Import([alias]) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield from (ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names)
        elif not (isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)):
            yield statement


def _given_by(node: ast.AST) -> Iterator[str]:
    """The names that a statement gives or changes. An import with a star may give any, and counts under ""."""
    if isinstance(node, Definition):
        yield node.name
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0].strip(WHOLE)
    elif isinstance(getattr(node, "ctx", None), ast.Store):  # as in `a = 1`, `a.b = 1` and `a["b"] = 1`
        yield from (part.id for part in ast.walk(node) if isinstance(part, ast.Name))
    else:
        for child in ast.iter_child_nodes(node):
            yield from _given_by(child)
