"""Records what a release's manual shows, for `test_promises.py`. Run it once, in a checkout of the release:

python path/to/freeze.py path/to/tests/released/VERSION
"""

import ast
import inspect
import json
import re
import sys
from pathlib import Path
from pkgutil import resolve_name

EXAMPLES = re.compile(r"```(python|bash quick|bash)\n(.*?)```", re.DOTALL)
GROUPS = {
    "train": ["learner", "dataset", "metric", "search", "threshold"],
    "predict": ["dataset"],
    "study": ["study"],
    "compare": [],
}
PACKAGES = ["milgpu", "milgpu.data", "milgpu.learners", "milgpu.nn"]  # all their exports are public
# The names that the manual gives in its prose. Those that its examples import are found without a list.
IN_PROSE = {
    "core.segments": [
        "bag_argmax",
        "bag_logsumexp",
        "bag_max",
        "bag_mean",
        "bag_rank",
        "bag_softmax",
        "bag_sum",
        "per_instance",
    ],
    "core.targets": ["Regression", "Survival"],
    "evaluation.agreement": ["global_ranking", "higher_given", "spearman"],
    "evaluation.bounds": ["accuracy_sample_order", "auc_sample_order"],
    "evaluation.levels": [
        "bag_classifier",
        "expected_bag_accuracy",
        "expected_instance_accuracy",
        "improper_bags",
        "instance_classifier",
    ],
    "evaluation.ranking": ["average_ranks", "compare_ranks", "critical_difference", "friedman"],
    "learners.svm.alternation": ["AlternatingLearner", "Run"],
    "report.rank_plots": ["bag_against_instance", "critical_difference_diagram"],
    "runtime.processes": ["joined"],
    "solvers.svm.regression": ["solve_svr"],
    "storage.checkpoints": ["keeping"],
}


def arguments(function):
    """The arguments as a signature has them, without `self` and the annotations: `["x", "*", "ids=None"]`."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        is_first_keyword = parameter.kind is parameter.KEYWORD_ONLY and not any(one[0] == "*" for one in described)
        if is_first_keyword:
            described.append("*")
        if parameter.name != "self":
            text = str(parameter.replace(annotation=parameter.empty))
            described.append(re.sub(r" at 0x\w+", "", text))
    return described


def describe(thing, with_members):
    """The arguments of a function or class, and if asked those of the class's public members."""
    if inspect.isfunction(thing):
        return {"arguments": arguments(thing)}
    if not inspect.isclass(thing):
        return {}
    own = [kind for kind in thing.__mro__ if kind.__module__.startswith("milgpu")]
    names = {name for kind in own for name in vars(kind) if not name.startswith(("_", "set_"))}
    takes_arguments = any("__init__" in vars(kind) or "_fields" in vars(kind) for kind in own)
    members = {}
    for name in sorted(names) if with_members else []:
        member = inspect.getattr_static(thing, name)
        if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            members[name] = arguments(getattr(thing, name))
        elif hasattr(member, "__get__"):  # a property
            members[name] = None
    return {"arguments": arguments(thing) if takes_arguments else [], "members": members}


def imported_by(examples):
    """The paths of what the Python examples import from milgpu."""
    nodes = [node for kind, code in examples if kind == "python" for node in ast.walk(ast.parse(code))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("milgpu")]
    return [f"{node.module}.{alias.name}" for node in imports for alias in node.names]


def names_of(manual):
    """A description of each export with its members, and of each other name that the manual shows."""
    paths = imported_by(EXAMPLES.findall(manual))
    paths += [f"milgpu.{module}.{name}" for module, names in IN_PROSE.items() for name in names]
    names = {path: describe(resolve_name(path), with_members=False) for path in paths}
    for package in PACKAGES:
        for name in resolve_name(package).__all__:
            names[f"{package}.{name}"] = describe(resolve_name(f"{package}.{name}"), with_members=True)
    return dict(sorted(names.items()))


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
    del pages["development"]  # it is not for users
    folder.mkdir(exist_ok=True)
    write(folder / "names.json", names_of("\n".join(pages.values())))
    write(folder / "configs.json", configs_of(root))
    write(folder / "examples.json", {name: EXAMPLES.findall(text) for name, text in pages.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
