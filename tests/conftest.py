import gc
import importlib.util
import logging
import os
import socket
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch

from tests.devices import CARD, CPU, HAS_CARD, auto_means

# A machine with a card often has a ready-made environment that lacks these. A test that imports one is then skipped.
MAY_BE_ABSENT = ("chardet", "hydra", "omegaconf", "openpyxl", "polars", "pooch")
LOOPBACK = (None, "localhost", "127.0.0.1", "::1")
ACCELERATORS = ["pretend", pytest.param("cuda", marks=pytest.mark.cuda)]

os.environ["MILGPU_OFFLINE"] = os.environ["HF_HUB_OFFLINE"] = "1"
if HAS_CARD:
    torch.cuda.init()  # CUDA has then read CUDA_VISIBLE_DEVICES, so a change of it reaches only new processes
    torch.cuda.device_count()  # which torch remembers
else:
    from tests import pretend

    os.environ["TRITON_INTERPRET"] = "1"  # which Triton reads on import


@pytest.fixture(autouse=True, scope="session")
def only_loopback():
    """Fail a test before it looks up another host, as it would if a library passed its mock by."""
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host not in LOOPBACK:
            pytest.fail(f"a test may not use the network, and this one asked for {host}")
        return look_up(host, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", guarded)
        yield


def pytest_addoption(parser):
    parser.addoption(
        "--on-device",
        action="store_true",
        help='make device="auto" the card, or without one the pretend device, in every test that is not marked cpu',
    )


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not HAS_CARD:
            item.add_marker(pytest.mark.skip("needs a CUDA device"))


def pytest_collection_finish():
    """Spare the garbage collector its walks through the imported modules, which take a twentieth of the time."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Give "auto" its meaning for a test, for all its fixtures, and for the processes that it starts."""
    on_device = item.config.getoption("on_device") and not item.get_closest_marker("cpu")
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        if HAS_CARD and not on_device:
            stack.enter_context(auto_means(CPU))
            if not item.get_closest_marker("cuda"):
                patch.setenv("CUDA_VISIBLE_DEVICES", "")
        elif on_device and not HAS_CARD:
            stack.enter_context(auto_means(_with_plain_kernels(patch)))
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with _skipping_absent_packages():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with _skipping_absent_packages():
        return (yield)


@contextmanager
def _skipping_absent_packages():
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package in MAY_BE_ABSENT and importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")
        raise


@pytest.fixture(params=ACCELERATORS)
def accelerator(request, no_failed_launch):
    """A device other than the CPU: CUDA where there is one, else the pretend device."""
    return _device(request)


@pytest.fixture(params=["cpu", *ACCELERATORS])
def each_device(request, no_failed_launch):
    """Runs a test twice: with "auto" as the CPU, and as the `accelerator`."""
    device = _device(request)
    with auto_means(device):
        yield device


def _device(request):
    if request.param == "pretend":
        return request.getfixturevalue("pretend_device")
    return CARD if request.param == "cuda" else CPU


@pytest.fixture
def pretend_device(monkeypatch, no_failed_launch):
    """The pretend device, on which plain code stands in for Triton's kernels, and a tape for a CUDA graph."""
    if HAS_CARD:
        pytest.skip("a real device takes its place")
    return _with_plain_kernels(monkeypatch)


def _with_plain_kernels(monkeypatch):
    from milgpu.solvers.logistic import gpu
    from milgpu.solvers.svm.gpu import rounds
    from milgpu.training import graphs
    from tests.solvers import naive_kernels, naive_steps
    from tests.training import tape

    monkeypatch.setattr(gpu, "load_kernels", lambda: naive_steps)
    monkeypatch.setattr(rounds, "load_kernels", lambda: naive_kernels)
    monkeypatch.setattr(graphs, "recorder_for", lambda device: tape.record if device == pretend.DEVICE else None)
    return pretend.DEVICE


@pytest.fixture
def no_failed_launch(monkeypatch):
    """Triton and graphs are tried whatever happened in earlier tests, and a failure here is forgotten."""
    monkeypatch.setattr("milgpu.training.graphs._failed", set())
    monkeypatch.setattr("milgpu.runtime.compiling._failed", set())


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
    """Runs a command in this process, in an empty folder, and gives its run folder.

    Unless `default_learner` is set, `train` gets a quick learner where the arguments name none.
    """
    pytest.importorskip("hydra")
    from milgpu import compare, extract, predict, study, train
    from milgpu.cli import command

    def run(name, *arguments, folder="run", default_learner=False):
        names_one = any(own.startswith(("learner=", "repeat=", "--config-name", "-cn")) for own in arguments)
        if name == "train" and not (names_one or default_learner):
            arguments = ("learner=sil", *arguments) if "-m" not in arguments else (*arguments, "learner=sil")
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
