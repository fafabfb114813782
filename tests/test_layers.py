import ast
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
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}
SOURCES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"})


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way_and_only_the_commands_know_hydra():
    wrong = []
    for path in SOURCES:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports(path):
            top, other, *_ = f"{name}.".split(".")
            upward = top == "milgpu" and other != own and HEIGHT[other] >= HEIGHT[own]
            if upward or (top in ("hydra", "omegaconf") and own not in {"cli", *COMMANDS}):
                wrong.append(f"{path.name} imports {name}")
    assert wrong == []


def test_the_top_holds_only_the_entry_points():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", *COMMANDS}
