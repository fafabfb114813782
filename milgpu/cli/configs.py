"""`python -m milgpu.cli.configs [FILE ...]`: complete learners' YAML files from their classes' declarations.

Hydra must know a key before it can be set or listed, and `--help` or a mistyped key should not wait for torch. So the
defaults and the search space are written into the files, below a marker. What stands above the marker is kept, and
wins. Without arguments, this completes milgpu's own files; a test checks that they are up to date.
"""

import sys
from pathlib import Path
from typing import Any

import hydra
import yaml

from milgpu.cli.command import CONF
from milgpu.core.parameters import constructor_arguments, declared_space
from milgpu.learners import DeepLearner
from milgpu.learners.linear.logistic import LogisticLearner
from milgpu.learners.svm.kernel import KernelLearner

MARKER = "# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.\n"
# Files that hold what a family of learners shares. A learner's file includes one, and adds only what differs.
FAMILIES: dict[str, type] = {
    "kernel_learner": KernelLearner,
    "logistic_learner": LogisticLearner,
    "deep_learner": DeepLearner,
}


def declared_config(kind: type) -> dict[str, Any]:
    """A class's defaults and its `space`, as a config has them. The commands set the device themselves."""
    config: dict[str, Any] = {}
    for argument in constructor_arguments(kind):
        name = argument.name
        if name == "random_state":
            config[name] = "${seed}"
        elif name != "device":
            default = "???" if argument.default is argument.empty else argument.default
            config[name] = list(default) if isinstance(default, tuple) else default
    space = declared_space(kind)
    return config | {"space": space} if space else config


def completed(path: Path) -> str:
    """The text that a learner's or a family's file should have."""
    head = path.read_text(encoding="utf-8").partition(MARKER)[0]
    own = yaml.safe_load(head) or {}
    kind = hydra.utils.get_class(own["_target_"]) if "_target_" in own else FAMILIES[path.stem]
    config = {key: value for key, value in declared_config(kind).items() if key not in own}
    for included in own.get("defaults", []):
        if isinstance(included, dict):  # a config group, such as the aggregator
            config = {key: value for key, value in config.items() if key not in included}
        elif family := FAMILIES.get(included.strip("/").partition("@")[0]):
            shared = declared_config(family)
            config = {key: value for key, value in config.items() if key not in shared or shared[key] != value}
    if not config:
        return head
    separator = "\n" if head and not head.endswith("\n") else ""
    return head + separator + MARKER + _as_yaml(config)


def _as_yaml(config: dict[str, Any], indent: str = "") -> str:
    """One line to a parameter."""
    text = ""
    for key, value in config.items():
        if key == "space" and not indent:
            text += "space:\n" + _as_yaml(value, "  ")
        elif isinstance(value, list | dict):
            text += f"{indent}{key}: {yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=1000)}"
        else:
            text += indent + yaml.safe_dump({key: value})
    return text


def packaged_files() -> list[Path]:
    """milgpu's own files of learners and of their families."""
    return [*(CONF / f"{name}.yaml" for name in FAMILIES), *sorted(CONF.glob("learner/*.yaml"))]


def main() -> None:
    """Rewrite the files that the command line names."""
    for path in [Path(name) for name in sys.argv[1:]] or packaged_files():
        path.write_text(completed(path), encoding="utf-8")


if __name__ == "__main__":
    main()
