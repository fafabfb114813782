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
from collections.abc import Iterator, Mapping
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
    checksums = {code.__qualname__: _of_definition(code) for code in _code_in(value) if is_users(code)}
    return {name: checksum for name, checksum in sorted(checksums.items()) if checksum}


def _code_in(value: Any) -> Iterator[Any]:
    """The classes and functions of a value, and of its parameters."""
    if isinstance(value, type) or inspect.isfunction(value):
        yield value
        return
    parts: Any = ()
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, BaseEstimator):
        parts = value.get_params(deep=False).values()
    elif isinstance(value, torch.nn.Module):
        parts = value.children()
    elif isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
    yield type(value)
    for part in parts:
        yield from _code_in(part)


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
    wanted: list[tuple[_Source | None, str]] = []
    for part in ast.walk(node):
        if isinstance(part, ast.Name):
            wanted.append((source, part.id))
        elif isinstance(part, ast.Import):
            wanted += [(_imported(alias.name, own_package), WHOLE) for alias in part.names]
        elif isinstance(part, ast.ImportFrom) and (source.package or not part.level):
            module = resolve_name("." * part.level + (part.module or ""), source.package)
            for alias in part.names:
                wanted.append((_imported(module, own_package), alias.name))
                wanted.append((_imported(f"{module}.{alias.name}", own_package), WHOLE))
    for owner, name in wanted:
        if owner is not None:
            yield from ((owner, statement) for statement in owner.statements.get(name, owner.statements.get("", ())))


def _imported(module: str, own_package: str) -> _Source | None:
    """The source of a module in the user's package, or of any other that is not an installed one."""
    package = module.partition(".")[0]
    path = None if package in LIBRARIES else _file_of(module)
    is_own = path is not None and (package == own_package or INSTALLED.isdisjoint(path.parts))
    return _source_of(module) if is_own else None


def _file_of(module: str) -> Path | None:
    """A module's file, found without running any."""
    origin = getattr(sys.modules.get(module), "__file__", None)
    if origin is None and module not in sys.modules:
        parent = module.rpartition(".")[0]
        beside = _file_of(parent) if parent else None
        is_in_package = beside is not None and beside.name == "__init__.py"
        spec = (
            PathFinder.find_spec(module, [str(beside.parent)] if beside else None)
            if is_in_package or not parent
            else None
        )
        origin = spec.origin if spec else None
    return Path(origin) if origin and origin.endswith(".py") and Path(origin).is_file() else None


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
    return _Source(package, tree, statements)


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
