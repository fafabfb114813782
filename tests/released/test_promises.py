"""A program written against a release keeps working. `freeze.py` recorded each release; never edit its folders."""

import importlib
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from milgpu.core.parameters import unstated_values
from milgpu.learners import BagClassifier
from tests.released.freeze import arguments, flat_config

ROOT = Path(__file__).parents[2]
RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/modules.json"))
# Helpers that were never exported or documented, and whose code is gone.
DELETED = {
    "milgpu.learners.wrapper.fit_copy",
    # The insides of the table reader, from before Arrow and pandas parsed for it.
    "milgpu.data.formats.delimited.sniffed_source",
    "milgpu.data.formats.parquet.CELLS_PER_CHUNK",
    *(f"milgpu.data.slides.tables.{name}" for name in ("Cells", "SlideTable", "read_table")),
    *(f"milgpu.data.tables.columns.{name}" for name in ("FeatureColumn", "TextColumn")),
    *(f"milgpu.data.tables.features.{name}" for name in ("Features", "LARGEST_COPY")),
    "milgpu.data.tables.reader.with_label_table",
    "milgpu.data.slides.reader.read_slides",  # `milgpu.read` takes its options
    # Constants of the training code.
    "milgpu.nn.fused.layer.LEVELS",
    *(f"milgpu.training.feed.{name}" for name in ("READERS", "READ_AHEAD")),
}
DELETED_MODULES = {f"milgpu.data.tables.{name}" for name in ("blocks", "permute", "regular", "scan")}
DELETED_MODULES |= {"milgpu.evaluation.bootstrap", "milgpu.solvers.svm.cuda", "milgpu.solvers.svm.triton_smo"}
# The defaults that have changed. For a learner's parameter and its released default, today's.
CHANGED_PARAMETERS = {("scale", "standard"): "auto", ("scale", "minmax"): "auto_minmax"}
# The same for the keys of the commands, with the released value as text.
CHANGED_KEYS = {(f"learner.{name}", old): new for (name, old), new in CHANGED_PARAMETERS.items()}
CHANGED_KEYS["learner.space.scale", "['minmax', 'standard']"] = ["auto_minmax", "auto"]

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


def find(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def is_learner(thing):
    return isinstance(thing, type) and issubclass(thing, BagClassifier)


def parsed(described):
    name, _, rest = described.partition(":")
    kind, _, default = rest.partition("=")
    return name, kind, default


def assert_takes(function, released):
    """Every call that suited the `released` arguments suits `function`, and means the same, but for the changes."""
    changes = CHANGED_PARAMETERS if is_learner(function) else {}
    changed = {(name, repr(old)): repr(new) for (name, old), new in changes.items()}
    old, new = ([parsed(argument) for argument in listed] for listed in (released, arguments(function)))
    positional = [name for name, kind, _ in old if kind == "positional_or_keyword"]
    assert [name for name, kind, _ in new if kind == "positional_or_keyword"][: len(positional)] == positional
    defaults = {name: default for name, _, default in new}
    for name, _, default in old:
        assert name in defaults
        assert changed.get((name, default), default) in ("", defaults[name]), name
    required = {name for name, kind, default in new if not default and not kind.startswith("var")}
    assert required <= {name for name, _, default in old if not default}


@pytest.mark.parametrize(
    ("module", "names"), [one for one in recorded("modules") if one.values[0] not in DELETED_MODULES]
)
def test_every_name_is_importable_from_its_old_path(module, names):
    if "triton" in module:
        pytest.importorskip("triton")
    found = importlib.import_module(module)
    missing = {f"{module}.{name}" for name in names if not hasattr(found, name)}
    assert missing == {name for name in DELETED if name.rpartition(".")[0] == module}


@pytest.mark.parametrize(("path", "released"), recorded("offered"))
def test_what_was_offered_takes_the_same_arguments(path, released):
    thing = find(path)
    if released.get("arguments"):
        assert_takes(thing, released["arguments"])
    for base in released.get("bases", []):
        assert issubclass(thing, find(base)), base
    for name, member_arguments in released.get("members", {}).items():
        assert hasattr(thing, name), name
        if member_arguments:
            assert_takes(getattr(thing, name), member_arguments)


def recorded_learners():
    """Only the classes are looked up, since a command's module needs Hydra."""
    return [one for one in recorded("offered") if one.values[1].get("members") and is_learner(find(one.values[0]))]


@pytest.mark.parametrize(("path", "released"), recorded_learners())
def test_what_stored_work_leaves_out_means_what_it_did_in_the_release(path, released):
    unstated = unstated_values(find(path))
    defaults = {name: default for name, _, default in map(parsed, released["arguments"]) if default}
    assert {name: repr(unstated[name]) for name in defaults} == defaults, "add the old default to UNSTATED"
    assert unstated.get("threshold") is None  # in the first release no learner had cuts


@pytest.mark.slow
def test_old_modules_are_attributes_of_their_packages_and_name_the_same_objects():
    script = """
import pickle, milgpu
assert milgpu.cross_validate and milgpu.checkpoints.keeping and milgpu.ranks.joined
assert milgpu.data.gaussian.GaussianMixture
assert milgpu.learners.sil.SIL is milgpu.learners.SIL is pickle.loads(b"cmilgpu.learners.sil\\nSIL\\n.")
from milgpu.errors import *
assert InputError is milgpu.InputError
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.fixture(scope="module")
def hydra_configs():
    hydra = pytest.importorskip("hydra")
    return lambda: hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3")


@pytest.mark.parametrize(("line", "released"), recorded("configs", is_slow=lambda line: line not in QUICK_LINES))
def test_every_config_key_keeps_its_default(line, released, hydra_configs):
    command, *overrides = line.split()
    with hydra_configs():
        found = flat_config(command, overrides)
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
    """Python and the quick commands run. Commands that take long, or need a user's files, are composed."""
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
