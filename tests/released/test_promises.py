"""What a release's manual showed keeps working. `freeze.py` recorded each release; never edit its folders."""

import json
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path
from pkgutil import resolve_name

import pytest

from milgpu.core.parameters import unstated_values
from milgpu.learners import BagClassifier
from tests.released.freeze import arguments, flat_config

ROOT = Path(__file__).parents[2]
RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/names.json"))
# The defaults that have changed. For a learner's parameter and its released default, today's.
CHANGED_PARAMETERS = {("scale", "standard"): "auto", ("scale", "minmax"): "auto_minmax"}
# The same for the keys of the commands, with the released value as text.
CHANGED_KEYS = {(f"learner.{name}", old): new for (name, old), new in CHANGED_PARAMETERS.items()}
CHANGED_KEYS["learner.space.scale", "['minmax', 'standard']"] = ["auto_minmax", "auto"]
REMOVED_MEMBERS = {"classes_of"}  # which no page of the manual showed

QUICK_LINES = (
    "train",
    "predict",
    "study",
    "compare",
    "train learner=abmil",
    "train dataset=file",
    "train search=random",
)


def recorded(kind, is_slow=lambda key: False):
    return [
        pytest.param(key, value, id=f"{release.name}-{key}", marks=[pytest.mark.slow] * is_slow(key))
        for release in RELEASES
        for key, value in json.loads((release / f"{kind}.json").read_text()).items()
    ]


def is_learner(thing):
    return isinstance(thing, type) and issubclass(thing, BagClassifier)


def positional(listed):
    return [one.partition("=")[0] for one in takewhile(lambda one: not one.startswith("*"), listed)]


def defaults(listed):
    """Each named argument's default as text, which is empty if it has none."""
    return dict(one.partition("=")[::2] for one in listed if not one.startswith("*"))


def assert_takes(function, released):
    """Every call that suited the `released` arguments suits `function`, and means the same, but for the changes."""
    changes = CHANGED_PARAMETERS if is_learner(function) else {}
    changed = {(name, repr(old)): repr(new) for (name, old), new in changes.items()}
    today = arguments(function)
    assert positional(today)[: len(positional(released))] == positional(released)
    old, new = defaults(released), defaults(today)
    for name, default in old.items():
        assert name in new
        assert changed.get((name, default), default) in ("", new[name]), name
    assert {name for name in new if not new[name]} <= {name for name in old if not old[name]}
    if any(one.startswith("**") for one in released):
        assert any(one.startswith("**") for one in today)


@pytest.mark.parametrize(("path", "released"), recorded("names"))
def test_every_name_has_its_path_and_takes_the_same_arguments(path, released):
    module, _, last = path.rpartition(".")
    thing = getattr(__import__(module, fromlist=[last]), last)  # as `from module import last`
    if released.get("arguments"):
        assert_takes(thing, released["arguments"])
    for name, member_arguments in released.get("members", {}).items():
        if name in REMOVED_MEMBERS:
            continue
        assert hasattr(thing, name), name
        if name == "fit" and member_arguments[:3] == ["bags", "y", "groups=None"]:  # the manual gave these by name
            member_arguments = ["bags", "y", "*", *member_arguments[2:]]
        if member_arguments is not None:
            assert_takes(getattr(thing, name), member_arguments)


def recorded_learners():
    return [one for one in recorded("names") if "held_out_scores" in one.values[1].get("members", {})]


@pytest.mark.parametrize(("path", "released"), recorded_learners())
def test_what_stored_work_leaves_out_means_what_it_did_in_the_release(path, released):
    unstated = unstated_values(resolve_name(path))
    old = {name: default for name, default in defaults(released["arguments"]).items() if default}
    if path == "milgpu.learners.Auto":  # its "auto" stood for "standard"
        old["scale"] = "'standard'"
    assert {name: repr(unstated[name]) for name in old} == old, "add the old default to UNSTATED"
    assert unstated.get("threshold") is None  # in the first release no learner had cuts


@pytest.mark.slow
def test_the_manuals_dotted_paths_need_only_the_import_of_milgpu():
    script = "import milgpu; milgpu.data.make_bags, milgpu.learners.SIL, milgpu.nn.MLPScorer"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.fixture(scope="module")
def hydra_configs():
    hydra = pytest.importorskip("hydra")
    return lambda: hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3")


@pytest.mark.parametrize(("line", "released"), recorded("configs", is_slow=lambda line: line not in QUICK_LINES))
def test_every_config_key_keeps_its_default(line, released, hydra_configs):
    command, *overrides = line.split()
    was_default = ["learner=sil"] if line == "train" else []  # the changelog's step
    with hydra_configs():
        found = flat_config(command, overrides + was_default)
    expected = {key: CHANGED_KEYS.get((key, str(value)), value) for key, value in released.items()}
    if expected.get("threshold") == {} and not overrides:  # the default choice was `none`, which is empty
        del expected["threshold"]
        expected["threshold.method"] = "auto"
    assert {key: found.get(key, "absent") for key in expected} == expected
    if space := [key for key in released if key.startswith("learner.space.")]:  # a random search draws in this order
        assert [key for key in found if key.startswith("learner.space.")] == space


@pytest.mark.slow
@pytest.mark.parametrize(("page", "examples"), [case for case in recorded("examples") if case.values[1]])
def test_the_released_manuals_examples_still_work(page, examples, command, capsys):
    """Python and the quick commands run. Commands that take long, or need a user's files, are composed.

    One that names no learner gets `learner=sil` from the fixture, which is the changelog's step.
    """
    names = {}
    for kind, example in examples:
        if kind == "python":
            exec(example, names)
            continue
        for line in example.replace("\\\n", "").splitlines():
            words = shlex.split(line, comments=True)
            if words[:2] != ["python", "-m"]:
                continue
            name, overrides = words[2].removeprefix("milgpu."), words[3:]
            if kind == "bash quick":
                command(name, *overrides, folder=None)
            elif "-m" not in overrides:
                command(name, *overrides, "--cfg", "job", folder=None)
                assert "seed: 0" in capsys.readouterr().out
