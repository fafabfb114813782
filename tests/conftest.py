import gc
import logging
import os
import sys
from pathlib import Path

import pytest
import torch

os.environ["MILGPU_OFFLINE"] = os.environ["HF_HUB_OFFLINE"] = "1"
if not torch.cuda.is_available():
    from tests import pretend

    os.environ["TRITON_INTERPRET"] = "1"  # which Triton reads on import


def pytest_collection_finish():
    """Spare the garbage collector its walks through the imported modules, which take a twentieth of the time."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=pytest.mark.cuda)])
def accelerator(request, no_failed_launch):
    """A device other than the CPU: CUDA where there is one, else the pretend device."""
    if torch.cuda.is_available() != (request.param == "cuda"):
        pytest.skip("needs a CUDA device" if request.param == "cuda" else "a real device takes its place")
    return torch.device("cuda", 0) if request.param == "cuda" else request.getfixturevalue("pretend_device")


@pytest.fixture
def pretend_device(monkeypatch, no_failed_launch):
    """The pretend device, on which plain code stands in for Triton's kernels."""
    if torch.cuda.is_available():
        pytest.skip("a real device takes its place")
    from milgpu.solvers.logistic import fused
    from milgpu.solvers.svm.fused import rounds
    from tests.solvers import naive_kernels, naive_steps

    monkeypatch.setattr(fused, "load_kernels", lambda: naive_steps)
    monkeypatch.setattr(rounds, "load_kernels", lambda: naive_kernels)
    return pretend.DEVICE


@pytest.fixture
def no_failed_launch(monkeypatch):
    """Triton is tried whatever happened in earlier tests, and a failure here is forgotten."""
    monkeypatch.setattr("milgpu.solvers.launching._failed", set())


@pytest.fixture
def counting(pretend_device):
    """A context that tallies the pretend device's launches, uploads and waits."""
    return pretend.counting


@pytest.fixture
def one_thread():
    """With more, outer folds overlap, and products round by how they are shared."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def _folder(variable, sample):
    folder = Path(os.environ.get(variable, "unset"))
    if not (folder / sample).exists():
        pytest.skip(f"{variable} does not name a folder with {sample}")
    return folder


@pytest.fixture
def public():
    return _folder("MILGPU_DATA", "musk/musk1_prtools.mat")


@pytest.fixture
def reference():
    return _folder("MILGPU_REFERENCE", "weka/predictions.csv.gz") / "weka"


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder, and gives its run folder."""
    pytest.importorskip("hydra")
    from milgpu import compare, extract, predict, study, train
    from milgpu.cli import command

    def run(name, *arguments, folder="run"):
        place = [f"hydra.run.dir={folder}", f"hydra.sweep.dir={folder}"] if folder else []
        monkeypatch.setattr(sys, "argv", [name, *arguments, *place])
        command.run(
            {"train": train, "predict": predict, "compare": compare, "study": study, "extract": extract}[name].main
        )
        return tmp_path / (folder or "")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")  # so that it is put back
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    return run
