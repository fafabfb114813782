import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "milgpu"
COMMANDS = {"train", "predict", "compare", "study", "command", "mistakes"}
LAYERS = [{"nn", "solvers", "data"}, {"training"}, {"learners"}, {"evaluation"}, {"report", "modelfile"}, {"studies"}]


def height(name):
    return next((place for place, layer in enumerate([*LAYERS, COMMANDS], 1) if name in layer), 0)


def test_imports_run_one_way_and_only_the_commands_know_hydra():
    wrong = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for top, other, *_ in (f"{prefix}{alias.name}.".split(".") for alias in node.names):
                    sideways = other != own and height(other) == height(own) == 1
                    upward = top == "milgpu" and (height(other) > height(own) or sideways)
                    if upward or (top in ("hydra", "omegaconf") and own not in COMMANDS):
                        wrong.append(f"{path.name} imports {top}.{other}")
    assert wrong == []
