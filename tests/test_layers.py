"""Imports run one way. Those inside functions and under `TYPE_CHECKING` count too."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "milgpu"
COMMANDS = {"train", "predict", "compare", "study", "extract"}
LAYERS = [
    {"runtime"},
    {"core"},
    {"data"},
    {"nn", "solvers", "storage"},
    {"preprocessing"},
    {"training"},
    {"fitting"},
    {"learners"},
    {"evaluation"},
    {"report"},
    {"studies"},
    {"cli"},
    COMMANDS,
    {"milgpu"},  # the exports at the top
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}


def import_graph(package):
    """From each module of a package to the modules that it imports."""
    dotted = {path: ".".join(path.relative_to(package.parent).with_suffix("").parts) for path in package.rglob("*.py")}
    graph = {name.removesuffix(".__init__"): set() for name in dotted.values()}
    for path, name in dotted.items():
        imported = graph[name.removesuffix(".__init__")]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                names = [f"{source}.{alias.name}" for alias in node.names]
                imported.update(name if name in graph else source for name in names)
    return graph


def a_circle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def layer_of(module):
    return module.split(".")[:2][-1]


GRAPH = import_graph(PACKAGE)
IMPORTS = sorted((module, other) for module, others in GRAPH.items() for other in others)


def test_no_package_imports_one_beside_or_above_it():
    crossing = [(module, other) for module, other in IMPORTS if other in GRAPH and layer_of(module) != layer_of(other)]
    assert [(module, other) for module, other in crossing if HEIGHT[layer_of(other)] >= HEIGHT[layer_of(module)]] == []


def test_no_modules_import_each_other_in_a_circle():
    assert a_circle(GRAPH) == []


def test_a_circle_is_found_through_a_function_a_type_check_and_a_package(tmp_path):
    package = tmp_path / "mine"
    package.mkdir()
    (package / "__init__.py").write_text("from mine.first import run")
    (package / "first.py").write_text("def run():\n    from . import second")
    (package / "second.py").write_text("if TYPE_CHECKING:\n    from mine import run")
    assert set(a_circle(import_graph(package))) == {"mine", "mine.first", "mine.second"}


def test_only_the_commands_know_hydra():
    knowing = {layer_of(module) for module, other in IMPORTS if other.partition(".")[0] in ("hydra", "omegaconf")}
    assert knowing <= {"cli", *COMMANDS}


def test_the_top_holds_only_the_entry_points():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", *COMMANDS}
