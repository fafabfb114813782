import importlib
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from sklearn.decomposition import PCA

import milgpu
from milgpu.learners import ABMIL
from milgpu.nn import TopKAggregator
from milgpu.runtime.errors import DataWarning
from milgpu.storage.fingerprint import fingerprint
from tests.helpers import make

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("number", [np.int64, np.int32])
def test_a_numpy_number_in_a_module_counts_as_pythons_would(number):
    assert fingerprint(TopKAggregator(number(1))) != fingerprint(TopKAggregator(number(3)))
    assert fingerprint(TopKAggregator(number(3))) == fingerprint(TopKAggregator(3))


ENCODER = """
import enum, functools, logging, types, torch
from tqdm import tqdm
KINDS = set(enum.Enum('Kind', 'a b c', module='mine'))
from torch import nn
settings = types.SimpleNamespace(depth=1)
WIDTH = 4
log = logging.getLogger(__name__)
stream = iter([1, 2])

@functools.cache
def activation():
    return nn.ReLU()

def closing(slope):
    return lambda n: nn.Sequential(nn.Linear(n, WIDTH), nn.LeakyReLU(slope))

def function(n, bias=True):
    log.debug("%s %s", (stream, tqdm, KINDS), n in {"a", "b", "c"})
    return function(n) if n < 0 else nn.Sequential(*[nn.Linear(n, WIDTH, bias)] * settings.depth, activation())

class Base(nn.Module):
    def forward(self, x):
        return self.act(x) * 2

class Block(Base):
    def __init__(self, n=3):
        super().__init__()
        self.act = torch.tanh
        self.taken = [0, 1]

class Maker:
    def __init__(self, width):
        self.width = width
    def __call__(self, n):
        return nn.Linear(n, self.width)

parts = {
    "lambda": lambda n: nn.Linear(n, 7),
    "closure": closing(0.1),
    "function": function,
    "partial": functools.partial(function),
    "class": Block,
    "module": nn.Sequential(Block()),
    "object": Maker(5),
    "method": Maker(6).__call__,
}
"""


def named(part, source=ENCODER, **options):
    scope = {"__name__": "mine"}
    exec(source, scope)
    found = fingerprint(ABMIL(encoder=scope["parts"][part]), **options)
    assert next(scope["stream"]) == 1
    return found


@pytest.mark.parametrize(
    ("part", "old", "new"),
    [
        ("lambda", "n, 7", "n, 8"),
        ("lambda", "nn.Linear(n, 7)", "nn.Embedding(n, 7)"),
        ("closure", "closing(0.1)", "closing(0.2)"),
        ("closure", "WIDTH = 4", "WIDTH = 5"),
        ("function", "bias=True", "bias=False"),
        ("function", "depth=1", "depth=2"),
        ("function", "nn.ReLU()", "nn.GELU()"),
        ("partial", "WIDTH = 4", "WIDTH = 5"),
        ("class", "* 2", "* 3"),
        ("module", "* 2", "+ 2"),
        ("module", "torch.tanh", "torch.sigmoid"),
        ("module", "[0, 1]", "[0, 2]"),
        ("object", "Maker(5)", "Maker(4)"),
        ("method", "Maker(6)", "Maker(4)"),
    ],
)
def test_a_users_code_counts_by_what_it_does_and_not_by_where_it_stands(part, old, new):
    assert named(part) == named(part, "# a comment\n\n" + ENCODER)
    assert named(part) != named(part, ENCODER.replace(old, new))


def closing_over(value):
    return fingerprint(lambda x: (x, value))


@dataclass(slots=True)
class Slotted:
    width: int


def hooked(factor):
    module = torch.nn.Tanh()
    module.register_forward_hook(lambda _module, _x, y: y * factor)
    return module


@pytest.mark.parametrize(
    "kind",
    [
        slice,
        Slotted,
        hooked,
        np.random.default_rng,
        lambda n: [np.tanh, np.exp][n - 1],
        lambda n: Path(str(n)),
        lambda n: pd.DataFrame({"a": [n], "b": ["text"]}),
        lambda n: scipy.sparse.csr_matrix(n * np.eye(2)),
        lambda n: (n * torch.eye(2)).to_sparse(),
        lambda n: torch.empty(n, device="meta"),
        lambda n: torch.nn.LazyLinear(n),
        lambda n: PCA(1).fit(n * np.eye(2)),
        lambda n: pytest.importorskip("omegaconf").OmegaConf.create({"a": n, "b": "???", "c": "${absent}"}),
        lambda n: [n, threading.Lock(), sys.stdout, (k for k in "ab")],
    ],
)
def test_whatever_a_users_function_refers_to_counts(kind):
    assert closing_over(kind(1)) == closing_over(kind(1)) != closing_over(kind(2))


@pytest.mark.slow
def test_a_users_code_has_one_fingerprint_in_every_process():
    program = "from tests.storage.test_fingerprint import *; print(named('function'), named('module'))"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment, text=True)
    assert printed.split() == [named("function"), named("module")]


@pytest.mark.parametrize("cache_mb", [0, 10])
def test_every_row_of_a_slide_counts_and_its_time_of_change_does_not(tmp_path, cache_mb):
    x = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    np.save(tmp_path / "b.npy", x)
    found = []
    for row in (None, None, *range(5)):
        np.save(tmp_path / "a.npy", x + (np.arange(5) == row)[:, None])
        found.append(fingerprint(milgpu.read(tmp_path, cache_mb=cache_mb).bags))
    assert found[0] == found[1]
    assert len(set(found)) == 6


@pytest.mark.parametrize("cache_mb", [0, 10])
@pytest.mark.parametrize("name", ["ABMIL", "MILR"])
def test_a_slide_that_changes_during_a_run_is_noticed(tmp_path, name, cache_mb, each_device):
    x = np.random.default_rng(0).normal(size=(4, 5, 3)).astype(np.float32)
    for index, slide in enumerate(x):
        np.save(tmp_path / f"{index}.npy", slide)
    used, unused = (milgpu.read(tmp_path, cache_mb=cache_mb).bags for _ in range(2))
    model = make(name).fit(used, [0, 1, 0, 1])
    x[2, 2] += 1
    np.save(tmp_path / "2.npy", x[2])
    os.utime(tmp_path / "2.npy", (0, 0))  # the clock may not have moved yet
    with pytest.raises(milgpu.InputError, match=r"2.npy has changed"):
        model.predict(unused)
    noticed = pytest.warns if cache_mb else pytest.raises
    with noticed(DataWarning if cache_mb else milgpu.InputError, match=r"2.npy has changed"):
        model.predict(used)


@pytest.mark.parametrize(
    "source",
    [
        "import mine.parts\ndef build(n): return mine.parts.layer(n)",
        "def build(n):\n    from mine.parts import layer\n    return layer(n)",
        "def build(n):\n    from . import parts\n    return parts.layer(n)",
        "def build(n):\n    import mine.parts\n    if not n: import absent, mine.failing\n"
        "    return mine.parts.layer(n)",
    ],
)
def test_code_in_a_submodule_counts_wherever_it_is_imported(source, tmp_path, monkeypatch):
    def with_width(width, folder):
        package = tmp_path / folder / "mine"
        package.mkdir(parents=True)
        (package / "failing.py").write_text("raise RuntimeError('no toolkit')")
        (package / "main.py").write_text(source)
        (package / "parts.py").write_text(f"import torch\ndef layer(n): return torch.nn.Linear(n, {width})")
        monkeypatch.syspath_prepend(package.parent)
        (package / "__init__.py").touch()
        try:
            return fingerprint(ABMIL(encoder=importlib.import_module("mine.main").build))
        finally:
            for name in ("mine", "mine.main", "mine.parts"):
                sys.modules.pop(name, None)

    assert with_width(4, "first") == with_width(4, "same") != with_width(5, "other")
