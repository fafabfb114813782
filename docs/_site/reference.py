"""A Sphinx extension that writes the reference into `docs/generated/`, from the package and from `conf/`."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from milgpu.core.rules import Rule
from milgpu.learners import BagClassifier, DeepLearner, Learner
from milgpu.learners.svm.alternation import AlternatingLearner

if TYPE_CHECKING:
    from sphinx.application import Sphinx

ROOT = Path(__file__).parents[2]
GENERATED = ROOT / "docs/generated"
COMMANDS = ("train", "predict", "extract", "compare", "study")

# The public modules, each with its public names. None stands for the module's `__all__`.
PUBLIC: dict[str, str | None] = {
    "milgpu": None,
    "milgpu.learners": None,
    "milgpu.learners.base": None,
    "milgpu.learners.svm.alternation": "AlternatingLearner Run",
    "milgpu.nn": None,
    "milgpu.training": "Callback StepCallback Trainer",
    "milgpu.data": None,
    "milgpu.core.segments": "bag_sum bag_mean bag_max bag_argmax bag_logsumexp bag_softmax bag_rank per_instance",
    "milgpu.core.rules": "Rule one_of at_least NUMBER POSITIVE NOT_NEGATIVE SHARE FRACTION BOOLEAN SEED CLASS_WEIGHT",
    "milgpu.core.spaces": "Range random_candidates grid_candidates",
    "milgpu.core.targets": "Target Binary MultiClass MultiLabel Regression Survival Hazards",
    "milgpu.evaluation.results": "Result Fold",
    "milgpu.evaluation.levels": (
        "bag_classifier instance_classifier improper_bags expected_instance_accuracy expected_bag_accuracy"
    ),
    "milgpu.evaluation.agreement": "spearman global_ranking higher_given",
    "milgpu.evaluation.ranking": "compare_ranks Ranks average_ranks friedman critical_difference",
    "milgpu.evaluation.bounds": "accuracy_sample_order auc_sample_order",
    "milgpu.report.rank_plots": "critical_difference_diagram bag_against_instance",
    "milgpu.solvers.kernels": "Kernel Points Gram KernelExpansion",
    "milgpu.solvers.svm": "solve_svm SVMSolution",
    "milgpu.solvers.svm.regression": "solve_svr",
    "milgpu.storage.checkpoints": "keeping",
    "milgpu.runtime.processes": "joined",
    "milgpu.runtime.errors": "DataWarning CodeChangedWarning ConstantScoresWarning",
}
# The methods that begin with an underscore and are public all the same, since a subclass defines them.
HOOKS = {
    BagClassifier: ["_fit_jobs"],
    Learner: ["_fit", "_score_instances", "_score_bags"],
    DeepLearner: ["_build"],
    AlternatingLearner: ["_runs"],
}
LEARNERS = "milgpu.learners"  # each has a page of its own; its base classes are described under `base`


def public_names(module: str) -> dict[str, Any]:
    """The public names of a module, with their objects."""
    imported = importlib.import_module(module)
    listed = PUBLIC[module]
    return {name: getattr(imported, name) for name in (listed.split() if listed else imported.__all__)}


def homes() -> dict[int, str]:
    """For the id of each public object, the one module on whose page it is described."""
    found: dict[int, str] = {}
    for module in sorted(PUBLIC, key=lambda module: module == LEARNERS):
        for thing in public_names(module).values():
            found.setdefault(id(thing), module)
    return found


def public_bases(kind: type, home: dict[int, str]) -> list[type]:
    """The public classes from which a class inherits, the nearest first."""
    return [base for base in kind.__mro__[1:] if id(base) in home]


def members(kind: type, home: dict[int, str]) -> list[str]:
    """A class's documented methods and properties, without those of other libraries and of its public bases."""
    shared = {name for base in public_bases(kind, home) for name in dir(base)}
    ours = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == "milgpu"]
    names = dict.fromkeys(name for base in ours for name in vars(base) if not name.startswith("_"))
    # scikit-learn adds `set_fit_request` and the like to each class.
    own = [name for name in names if name not in shared and not name.endswith("_request")]
    descriptors = [name for name in own if hasattr(inspect.getattr_static(kind, name), "__get__")]
    return [name for name in descriptors if inspect.getdoc(getattr(kind, name, None))] + HOOKS.get(kind, [])


def entry(name: str, thing: Any, home: dict[int, str]) -> str:
    """The directive that describes one public object."""
    if isinstance(thing, Rule):
        return f".. py:data:: {name}\n\n   Allows {thing.wanted}.\n"
    if not inspect.isclass(thing):
        return f".. autofunction:: {name}\n"
    lines = [f".. autoclass:: {name}\n"]
    if bases := [f":class:`~{home[id(base)]}.{base.__name__}`" for base in public_bases(thing, home)]:
        lines.append(f"   It inherits methods from: {', '.join(bases)}.\n")
    for member in members(thing, home):
        directive = "automethod" if callable(getattr(thing, member)) else "autoproperty"
        lines.append(f"   .. {directive}:: {member}")
    return "\n".join(lines) + "\n"


def heading(text: str) -> str:
    """A page's heading in reStructuredText."""
    return f"{text}\n{'=' * len(text)}\n"


def summary(thing: Any) -> str:
    """The first paragraph of a docstring, on one line."""
    return " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split())


def module_pages(module: str, home: dict[int, str]) -> Iterator[tuple[str, list[str]]]:
    """The file names and the paragraphs of a module's page, and of any pages below it."""
    things = public_names(module)
    own = {name: things[name] for name in sorted(things, key=str.lower) if home[id(things[name])] == module}
    parts = [heading(module), f".. py:module:: {module}\n", f"{summary(importlib.import_module(module))}\n"]
    rows = [f"   * - :py:obj:`{name}`\n     - {summary(own[name])}" for name in own if not isinstance(own[name], Rule)]
    if len(rows) > 2:
        parts.append("\n".join([".. list-table::", "", *rows, ""]))
    if others := [f":py:obj:`~{home[id(thing)]}.{name}`" for name, thing in things.items() if name not in own]:
        parts.append(f"It also exports {', '.join(others)}.\n")
    if module == LEARNERS:
        parts.append("\n".join([".. toctree::", "   :hidden:", "", *[f"   learners/{name}" for name in own], ""]))
        for name, kind in own.items():
            yield f"learners/{name}.rst", [heading(name), f".. py:currentmodule:: {module}\n", entry(name, kind, home)]
    else:
        parts += [entry(name, thing, home) for name, thing in own.items()]
    yield f"{module}.rst", parts


def config_block(path: Path) -> str:
    """The keys of a config file with their comments, without Hydra's own settings."""
    keys = re.split(r"^hydra:", path.read_text(), flags=re.MULTILINE)[0]
    keys = re.sub(r"^defaults:\n(  .*\n)+", "", keys, flags=re.MULTILINE)
    return f"```yaml\n{keys.strip()}\n```\n"


def options_page() -> list[str]:
    """For each command its help, its keys with their defaults, and the choices of its groups."""
    parts = ["# Options of the commands\n", "[Commands and configuration](../commands.md) explains how to set them.\n"]
    for command in COMMANDS:
        path = ROOT / f"conf/{command}.yaml"
        config = yaml.safe_load(path.read_text())
        parts += [f"## {command}\n", f"```text\n{config['hydra']['help']['template']}```\n"]
        parts += ["Its keys and their defaults:\n", config_block(path)]
        for choice in [choice for choice in config["defaults"] if isinstance(choice, dict)]:
            ((group, default),) = choice.items()
            names = ", ".join(f"`{file.stem}`" for file in sorted(ROOT.glob(f"conf/{group}/*.yaml")))
            said = "It has no default." if default == "???" else f"The default is `{default}`."
            parts.append(f"- **{group}** is one of {names}. {said}\n")
    parts += ["## Keys of the choices\n", "A learner's keys are [its parameters](milgpu.learners.rst).\n"]
    for group in ("dataset", "search", "calibration", "threshold", "source"):
        for path in sorted(ROOT.glob(f"conf/{group}/*.yaml")):
            if yaml.safe_load(path.read_text()):
                parts += [f"### {group}={path.stem}\n", config_block(path)]
    return parts


def write_pages(app: "Sphinx") -> None:
    """Write the generated pages, and delete those of an earlier build that are no longer wanted."""
    home = homes()
    pages = dict(page for module in PUBLIC for page in module_pages(module, home))
    pages["api.rst"] = [
        heading("Python API"),
        ".. toctree::\n   :maxdepth: 1\n",
        *[f"   {module}" for module in PUBLIC],
    ]
    pages["options.md"] = options_page()
    pages["changelog.md"] = [(ROOT / "CHANGELOG.md").read_text().replace("](docs/", "](../")]
    for stale in [path for path in GENERATED.rglob("*.*") if path.relative_to(GENERATED).as_posix() not in pages]:
        stale.unlink()
    for name, parts in pages.items():
        (GENERATED / name).parent.mkdir(parents=True, exist_ok=True)
        (GENERATED / name).write_text("\n".join(parts) + "\n")


def mark_formulas(app: "Sphinx", what: str, name: str, thing: Any, options: Any, lines: list[str]) -> None:
    """A docstring sets a formula or a table apart by indenting it. Have Sphinx print such a block as it stands."""
    for number in reversed(range(2, len(lines))):
        before, blank, line = lines[number - 2 : number + 1]
        follows_prose = before and not before.startswith(" ") and not before.endswith("::")
        if follows_prose and not blank and line.startswith("    "):
            lines[number:number] = ["::", ""]


def escape_shapes(app: "Sphinx", what: str, name: str, thing: Any, options: Any, lines: list[str]) -> None:
    """A shape may name a fitted attribute, as in `(n_iter_,)`, which reStructuredText would take for a link."""
    for number, line in enumerate(lines):
        if declared := re.fullmatch(r"([\w, ]+ : )(.*)", line):
            lines[number] = declared[1] + re.sub(r"_\b", r"\\_", declared[2])


def escape_plurals(app: "Sphinx", what: str, name: str, thing: Any, options: Any, lines: list[str]) -> None:
    """reStructuredText needs an escaped space between a name in backticks and the s of its plural."""
    lines[:] = [re.sub(r"(?<!\S)(`\w+`)s\b", r"\1\\ s", line) for line in lines]


def link_pages(app: "Sphinx", what: str, name: str, thing: Any, options: Any, lines: list[str]) -> None:
    """Where a docstring names a page of the manual by its file, link to that page."""
    lines[:] = [re.sub(r"`docs/([\w-]+)\.md`", r":doc:`/\1`", line) for line in lines]


def link_modules(app: "Sphinx", page: str, source: list[str]) -> None:
    """Link each module in `reference.md` to its page. The file has no such links, since a git host lacks the pages."""
    if page == "reference":
        source[0] = re.sub(r"`(milgpu[\w.]*)`", r"[`\1`](generated/\1.rst)", source[0])


def setup(app: "Sphinx") -> dict[str, Any]:
    """Sphinx calls this."""
    app.connect("builder-inited", write_pages)
    app.connect("source-read", link_modules)
    for step in (mark_formulas, escape_shapes, escape_plurals, link_pages):
        app.connect("autodoc-process-docstring", step, priority=100)  # before napoleon rewrites the sections
    return {"parallel_read_safe": True}
