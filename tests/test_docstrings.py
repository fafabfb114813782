import ast
import doctest
import importlib
import re
from pathlib import Path

import pytest

import milgpu
from milgpu.learners import LEARNERS

PACKAGE = Path(milgpu.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))


def test_every_public_module_class_and_function_has_a_docstring():
    bare = []
    for path in SOURCES:
        module = ast.parse(path.read_text())
        public = [n for n in module.body if isinstance(n, ast.FunctionDef | ast.ClassDef) and n.name[0] != "_"]
        bare += [f"{path.name} {getattr(n, 'name', '')}" for n in [module, *public] if not ast.get_docstring(n)]
    assert bare == []


@pytest.mark.parametrize("kind", [*LEARNERS.values(), milgpu.BagSearchCV], ids=lambda kind: kind.__name__)
def test_help_explains_every_parameter_and_names_the_paper(kind):
    explained = re.findall(
        r"^(\w+) : .*\n    (?!Must be|Searched)\S", kind.__doc__.split("Attributes\n")[0], re.MULTILINE
    )
    assert sorted(explained) == kind._get_param_names()
    assert kind is milgpu.BagSearchCV or re.search(r"References\n-+\n(.|\n)*\b(19|20)\d\d\.", kind.__doc__)


@pytest.mark.parametrize("path", [path for path in SOURCES if ">>>" in path.read_text()], ids=lambda path: path.stem)
def test_the_examples_in_docstrings_are_right(path):
    name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    failed, tried = doctest.testmod(importlib.import_module(name))
    assert tried > failed == 0
