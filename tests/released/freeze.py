"""Records what a release offers, for `test_promises.py`. Run it once, in a checkout of the release:

python path/to/freeze.py path/to/tests/released/VERSION
"""

import ast
import importlib
import inspect
import json
import re
import sys
from pathlib import Path

EXAMPLES = re.compile(r"```(python|bash quick|bash)\n(.*?)```", re.DOTALL)
GROUPS = {
    "train": ["learner", "dataset", "metric", "search", "threshold"],
    "predict": ["dataset"],
    "study": ["study"],
    "compare": [],
}
# What docs/development.md tells a subclass to define or to use.
HOOKS = {
    "Learner": ["_fit", "_score_instances", "_score_bags", "_score_tasks", "_batched", "_rules"],
    "AlternatingLearner": ["_runs", "_grams", "_costs", "_class_costs"],
    "DeepLearner": ["_build", "_encoder", "_start", "_examples"],
}
TAUGHT = {"Task", "Run", "Round", "Examples", "Rule", "one_of", "at_least"}


def defined_names(path):
    """The names without a leading underscore that a file defines itself."""
    names = []
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names += [part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)]
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def arguments(function):
    """Each argument as `name:kind`, followed by `=default` if it has one."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        described.append(f"{parameter.name}:{parameter.kind.name.lower()}{default}")
    return described


def describe(thing):
    """A function's arguments; of a class also its bases, and the arguments of its members."""
    if inspect.isfunction(thing):
        return {"arguments": arguments(thing)}
    if not inspect.isclass(thing):
        return {}
    own = [kind for kind in thing.__mro__ if kind.__module__.startswith("milgpu")]
    names = {name for kind in own for name in vars(kind) if not name.startswith(("_", "set_"))}
    members = {}
    for name in sorted(names | set(HOOKS.get(thing.__name__, []))):
        member = getattr(thing, name)
        members[name] = arguments(member) if inspect.isfunction(member) or inspect.ismethod(member) else None
    takes_arguments = any("__init__" in vars(kind) or "_fields" in vars(kind) for kind in own)
    return {
        "arguments": arguments(thing) if takes_arguments else [],
        "bases": [f"{kind.__module__}.{kind.__name__}" for kind in own[1:]],
        "members": members,
    }


def names_of(root, manual):
    """For each module its exports and helpers, and a description of all that is exported or in the manual."""
    mentioned = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL)))) | TAUGHT
    modules = {}
    for path in sorted((root / "milgpu").rglob("*.py")):
        name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        modules[name] = importlib.import_module(name), defined_names(path)
    exported = {name for module, _ in modules.values() for name in getattr(module, "__all__", [])}
    listing, offered = {}, {}
    for name, (module, defined) in modules.items():
        listing[name] = sorted({*defined, *getattr(module, "__all__", [])})
        for own in set(defined) & (exported | mentioned):
            offered[f"{name}.{own}"] = describe(getattr(module, own))
    return listing, dict(sorted(offered.items()))


def flat_config(command, overrides):
    """A command's keys and their unresolved values. Call it inside `initialize_config_dir`."""
    from hydra import compose
    from omegaconf import OmegaConf

    def flatten(value, key):
        if not isinstance(value, dict) or not value:
            return {key: value}
        return {k: v for name, item in value.items() for k, v in flatten(item, f"{key}.{name}".lstrip(".")).items()}

    return flatten(OmegaConf.to_container(compose(command, overrides)), "")


def configs_of(root):
    """For each command, and each choice of each of its groups, the keys under that group."""
    from hydra import initialize_config_dir

    def choices(group):
        return sorted(path.stem for path in (root / "conf" / group).glob("*.yaml"))

    lines = [(command, "", []) for command in GROUPS]
    for command, groups in GROUPS.items():
        lines += [(command, group, [f"{group}={name}"]) for group in groups for name in choices(group)]
    for group in ("learner/aggregator", "learner/scorer"):
        lines += [("train", "learner", ["learner=net", f"{group}={name}"]) for name in choices(group)]
    with initialize_config_dir(str(root / "conf"), version_base="1.3"):
        return {
            " ".join([command, *overrides]): {
                key: value for key, value in flat_config(command, overrides).items() if key.startswith(group)
            }
            for command, group, overrides in lines
        }


def write(path, entries):
    """JSON with one entry to a line."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text(f"{{\n{lines}\n}}\n")


def main(folder):
    root = Path.cwd()
    sys.path.insert(0, str(root))
    pages = {page.stem: page.read_text() for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]}
    modules, offered = names_of(root, "\n".join(pages.values()))
    folder.mkdir(exist_ok=True)
    write(folder / "modules.json", modules)
    write(folder / "offered.json", offered)
    write(folder / "configs.json", configs_of(root))
    write(folder / "examples.json", {name: EXAMPLES.findall(text) for name, text in pages.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
