"""The choice of device, and its memory budget, on imitated cards."""

import contextlib
import re
import warnings
from types import SimpleNamespace

import pytest
import torch

from milgpu import InputError
from milgpu.runtime import device as devices
from milgpu.runtime.device import is_out_of_memory, memory_budget
from tests.devices import CARD, auto_means

BUILD = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
V100 = (7, 0)
H100 = (9, 0)


@pytest.fixture
def cards(monkeypatch):
    """Imitates a machine with cards of some capabilities. It gives the list of those that a kernel was run on."""

    def imitate(*capabilities, build=BUILD, failing=(), free=3000, fraction=1.0, allocated=0):
        tried = []

        def ones(size, device):
            tried.append(device.index)
            if device.index in failing:
                raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable\nAnd much advice")
            return torch.zeros(size)

        answers = {
            "is_available": lambda: bool(capabilities),
            "current_device": lambda: 0,
            "device_count": lambda: len(capabilities),
            "get_arch_list": lambda: build,
            "get_device_capability": lambda index: capabilities[index],
            "get_device_name": lambda index: "card",
            "device": lambda device: contextlib.nullcontext(),
            "mem_get_info": lambda device: (free, 8000),
            "memory_allocated": lambda device: allocated,
            "memory_reserved": lambda device: 2 * allocated,
            "get_per_process_memory_fraction": lambda device: fraction,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(torch, "ones", ones)
        for name in ("_working", "_passed_over", "_reported"):
            monkeypatch.setattr(devices, name, set())
        return tried

    monkeypatch.delenv("MILGPU_MEMORY_MB", raising=False)
    with auto_means(CARD), warnings.catch_warnings():
        warnings.simplefilter("error")
        yield imitate


@pytest.fixture
def announce(monkeypatch):
    """Gives the device of a sweep's job, and its memory budget there."""
    from hydra.types import RunMode

    from milgpu.cli.command import announce_device

    monkeypatch.setattr(devices, "_jobs_on_gpu", 1)

    def of_job(name, number=0):
        config = SimpleNamespace(mode=RunMode.MULTIRUN, job=SimpleNamespace(num=number), launcher={"n_jobs": 5})
        monkeypatch.setattr("milgpu.cli.command.HydraConfig.get", lambda: config)
        device = announce_device(name)
        return str(device), memory_budget(device)

    return of_job


def test_names(cards):
    cards()
    assert devices.resolve_device("auto") == torch.device("cpu")
    with pytest.raises(InputError, match="no CUDA device"):
        devices.resolve_device("cuda")
    with pytest.raises(InputError, match="auto, cpu, cuda or cuda:N"):
        devices.resolve_device("gpu")
    cards(H100, H100)
    assert [str(devices.resolve_device(name)) for name in ("auto", "cuda:1", "cpu")] == ["cuda:0", "cuda:1", "cpu"]
    with pytest.raises(InputError, match="last CUDA device here is cuda:1"):
        devices.resolve_device("cuda:2")


@pytest.mark.parametrize(
    ("build", "capability", "runs"),
    [
        (BUILD, V100, False),
        (BUILD, (8, 9), True),  # by the code for 8.6
        (BUILD, (13, 0), True),  # by PTX
        (BUILD, (11, 0), False),
        (["sm_86", "sm_90"], (8, 0), False),
        (["sm_80", "sm_90"], (10, 0), False),
        (["sm_90a"], H100, True),
        (["sm_100a", "compute_100a"], (10, 3), False),
        (["sm_100f"], (10, 3), True),
        (["compute_100f"], (12, 0), False),
        (["gfx90a"], (9, 4), True),
        ([], V100, True),
    ],
)
def test_auto_takes_a_card_that_the_build_has_code_for(cards, build, capability, runs):
    tried = cards(capability, build=build)
    with contextlib.nullcontext() if runs else pytest.warns(UserWarning, match="passes over cuda:0.*needs a build"):
        assert devices.resolve_device().type == ("cuda" if runs else "cpu")
    assert devices.resolve_device().type == ("cuda" if runs else "cpu")
    assert devices.count_gpus() == runs
    assert tried == ([0] if runs else [])


def test_auto_goes_on_to_a_card_that_works_and_touches_no_other(cards):
    tried = cards(V100, H100, H100, H100, failing=[1])
    with pytest.warns(UserWarning, match="passes over") as caught:
        assert {str(devices.resolve_device()) for _ in range(5)} == {"cuda:2"}
    old, busy = (str(warning.message) for warning in caught)
    assert re.search(r"cuda:0.*sm_70$", old)
    assert re.search(r"cuda:1.*busy or unavailable\)$", busy)
    assert devices.count_gpus() == 2
    assert tried == [1, 2]


def test_a_named_card_that_cannot_run_is_refused_in_one_line_and_tried_again(cards):
    failing = [1]
    cards(V100, H100, failing=failing)
    with pytest.raises(InputError, match=r"^device=cuda cannot be used, .*sm_70; use device=auto or cpu$"):
        devices.resolve_device("cuda")
    with pytest.raises(InputError, match=r"^device=cuda:1 cannot be used, .*busy or unavailable\); use"):
        devices.resolve_device("cuda:1")
    failing.clear()
    assert devices.resolve_device("cuda:1").index == 1


def test_a_driver_that_does_not_start(cards, monkeypatch):
    def fail():
        raise RuntimeError("Error 803: system has unsupported display driver / cuda driver combination")

    cards(H100)
    monkeypatch.setattr(torch.cuda, "current_device", fail)
    with pytest.warns(UserWarning, match="takes the CPU.*Error 803"):
        assert devices.resolve_device().type == "cpu"
    assert (devices.resolve_device().type, devices.count_gpus()) == ("cpu", 0)
    with pytest.raises(InputError, match=r"CUDA does not start.*Error 803"):
        devices.resolve_device("cuda")


def test_jobs_and_ranks_are_dealt_over_the_usable_cards(cards, announce, monkeypatch):
    warnings.filterwarnings("ignore", "milgpu passes over")
    cards(H100, V100, H100)
    assert [announce("auto", number)[0] for number in range(3)] == ["cuda:0", "cuda:2", "cuda:0"]
    cards(H100, H100, failing=[1])
    assert announce("auto", 1)[0] == "cuda:0"
    cards(H100, failing=[0])
    assert announce("auto")[0] == "cpu"
    with pytest.raises(InputError, match="cannot be used"):
        announce("cuda")
    tried = cards(V100, H100, H100)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert announce("auto")[0] == "cuda:2"
    assert tried == [2]


@pytest.mark.parametrize(("name", "jobs_on_gpu"), [("auto", 3), ("cuda:1", 5)])
def test_parallel_jobs_share_a_gpus_memory(cards, announce, name, jobs_on_gpu):
    cards(H100, H100)
    assert announce(name)[1] == 1500 // jobs_on_gpu


@pytest.mark.parametrize(("fraction", "budget"), [(1.0, (3000 + 200) // 2), (0.125, (1000 - 200) // 2), (0.01, 0)])
def test_the_budget_keeps_within_the_cap_on_the_process(cards, fraction, budget):
    cards(H100, fraction=fraction, allocated=200)
    assert memory_budget(CARD) == budget


@pytest.mark.parametrize(
    ("message", "is_memory"),
    [
        ("CUDA error: out of memory", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", True),
        ("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling `cublasSgemm(handle, opa)`", False),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_the_libraries_reports_of_no_memory(message, is_memory):
    assert is_out_of_memory(RuntimeError(message)) == is_memory
