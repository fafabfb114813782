"""The checksum of a user's code changes with what a learner runs, and with nothing else."""

import importlib
import sys
import warnings

import pytest

import milgpu
from milgpu.learners import ABMIL
from milgpu.runtime.errors import CodeChangedWarning
from milgpu.storage.sources import users_code
from tests.helpers import planted

FILES = {
    "__init__.py": "",
    "main.py": '''
import torch
from . import sizes
from .parts import Base, unused

CALLS = []
OPTIONS = {"gain": 2}
OPTIONS["offset"] = 0

class Encoder(Base):
    """Words."""
    def forward(self, x):  # a comment
        from theirs.late import power
        CALLS.append(1)
        return OPTIONS["gain"] * super().forward(x) ** power() + sizes.SHIFT

def other():
    return "other"

if __name__ == "__main__":
    OPTIONS = "main"
''',
    "parts.py": "import torch\nclass Base(torch.nn.Linear):\n    slope = 1\ndef unused():\n    return 'unused'",
    "sizes.py": "SHIFT = 0.5",
    "late.py": "def power():\n    return 1",
}


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    """A function from an edit of the package to a module of its class."""

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "theirs"]:
            del sys.modules[name]

    def build(old="", new=""):
        forget()
        package = tmp_path / str(len(list(tmp_path.iterdir()))) / "theirs"
        package.mkdir(parents=True)
        assert not old or sum(text.count(old) for text in FILES.values()) == 1
        for name, text in FILES.items():
            (package / name).write_text(text.replace(old, new))
        monkeypatch.syspath_prepend(package.parent)
        return importlib.import_module("theirs.main").Encoder(3, 4)

    yield build
    forget()


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("** power()", "* power()", True),
        ('"gain": 2', '"gain": 3', True),
        ('["offset"] = 0', '["gain"] = 0', True),
        ("slope = 1", "slope = 2", True),
        ("SHIFT = 0.5", "SHIFT = 0.6", True),
        ("    return 1", "    return 2", True),
        ("Words.", "Other words.", False),
        ("  # a comment", "\n", False),
        ('"other"', '"another"', False),
        ("'unused'", "'idle'", False),
        ('"main"', '"program"', False),
    ],
)
def test_an_edit_counts_if_the_class_reaches_it(encoder, old, new, counts):
    before = users_code(ABMIL(encoder=encoder()))
    assert list(before) == ["Encoder"]
    assert (users_code(ABMIL(encoder=encoder(old, new))) != before) == counts


def test_neither_running_it_counts_nor_an_edit_that_has_not_been_loaded(encoder, tmp_path):
    learner = ABMIL(encoder=encoder(), epochs=1)
    before = users_code(learner)
    learner.fit(planted().bags, planted().labels)
    (tmp_path / "0/theirs/sizes.py").write_text("SHIFT = 9")
    assert users_code(learner) == before


def test_a_model_says_when_its_code_has_changed(encoder, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model"
    milgpu.save(ABMIL(encoder=encoder(), epochs=1).fit(planted().bags, planted().labels), path)
    with warnings.catch_warnings(action="error"):
        milgpu.load(path, encoder=encoder("Words.", "Other words."))
    with pytest.warns(CodeChangedWarning, match="the code of 'Encoder' has changed since model was saved"):
        milgpu.load(path, encoder=encoder("slope = 1", "slope = 2"))


COMPOSE = "class Compose:\n def __init__(s, parts): s.parts = parts\n def __call__(s, x): return s.parts[0](x)\n"
REGISTRY = "R = {}\ndef register(g):\n R[g.__name__] = g\n return g\n"


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("C = {}\nC.update(p=@@)\ndef f(): return C", True),
        (REGISTRY + "@register\ndef gem(): return @@\ndef f(): return R['gem']()", True),
        ("import functools\n@functools.cache\ndef f(): return @@", True),
        ("class A:\n def g(s): return @@\nf = A().g", True),
        (COMPOSE + "def g(x): return x * @@\nf = Compose([g])", True),
        ("import torch\ndef g(x): return x * @@\nf = torch.nn.Identity()\nf.g = g", True),
        ("a = lambda: @@\nb = lambda: 0\nf = [a, b]", True),
        ("def f():\n from bare.other import g\n return g()", True),
        ("x = @@\ndef f(x=x): return x", True),
        ("x = @@\ndef f():\n global x\n x += 1", True),
        ("x = @@\ndef f(x): return x", False),
        ("def f(x):\n model = x\n return model\nmodel = @@", False),
        ("import math\ndef f(): return math.pi\nmath.sqrt(@@)", False),
    ],
)
def test_code_counts_however_it_is_reached(text, counts, tmp_path, monkeypatch):
    checksums = []
    for number in "12":
        package = tmp_path / number / "bare"  # without an __init__.py
        package.mkdir(parents=True)
        (package / "main.py").write_text(text.replace("@@", number))
        (package / "other.py").write_text(f"def g(): return {number}")
        monkeypatch.syspath_prepend(package.parent)
        checksums.append(users_code(importlib.import_module("bare.main").f))
        del sys.modules["bare"], sys.modules["bare.main"]
    assert checksums[0]
    assert (checksums[0] != checksums[1]) == counts
