"""The choice of device. Nothing else asks whether CUDA exists."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

import torch

from milgpu.runtime.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

HOST_MEMORY_BUDGET = 2 * 2**30
MOST_HALVINGS = 6  # of a batch that runs out of GPU memory
# How the CUDA runtime, Triton, cuBLAS, cuSOLVER and cuDNN say that they found no memory.
OUT_OF_MEMORY = (
    "out of memory",
    "_STATUS_ALLOC_FAILED",
    "CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate",
)

log = logging.getLogger(__name__)

_sharers: ContextVar[int] = ContextVar("sharers", default=1)
_jobs_on_gpu: ContextVar[int] = ContextVar("jobs_on_gpu", default=1)


def resolve_device(device: str | torch.device = "auto") -> torch.device:
    """Turn the name of a device into a device that exists.

    Parameters
    ----------
    device : {"auto", "cpu", "cuda", "cuda:N"} or torch.device, default="auto"
        "auto" is CUDA if torch finds it, and else the CPU. A `torch.device` of any other type is returned as it is.

    Returns
    -------
    torch.device
        A CUDA device has its index.
    """
    if isinstance(device, torch.device) and device.type != "cuda":
        return device
    name = str(device)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, colon, index = name.partition(":")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if not torch.cuda.is_available():
        raise InputError(f"device={name}, but torch {torch.__version__} finds no CUDA device; use device=auto or cpu")
    if not colon:
        return torch.device("cuda", torch.cuda.current_device())
    last_index = torch.cuda.device_count() - 1
    if int(index) > last_index:
        raise InputError(f"device={name} does not exist; the last CUDA device here is cuda:{last_index}")
    return torch.device("cuda", int(index))


def describe_device(device: torch.device) -> str:
    """A device for a log line: with its model if it is a GPU, and else with the number of threads."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"{device} ({torch.get_num_threads()} threads)"


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device is a GPU with bfloat16 in hardware: compute capability 8 or higher."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that a GPU's memory has run out. Only torch's own allocator raises `OutOfMemoryError`."""
    has_sign = isinstance(error, RuntimeError) and any(sign in str(error) for sign in OUT_OF_MEMORY)
    return has_sign or isinstance(error, torch.OutOfMemoryError)


def count_gpus() -> int:
    """The number of CUDA devices that this process can use."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def on_this_stream(device: torch.device, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, for another thread, on a device and this thread's stream. A new thread is on the first GPU."""
    if device.type != "cuda":
        return function
    stream = torch.cuda.current_stream(device)

    def on_stream(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            return function(*arguments, **options)

    return on_stream


def memory_budget(device: torch.device) -> int:
    """The number of bytes that a solver may spend on kernel matrices.

    It is `MILGPU_MEMORY_MB` if that is set. Otherwise it is 2 GiB on the CPU, or half of a GPU's free memory, over
    the jobs that `share_gpu` names. Inside `sharing_memory`, it is a share of that.
    """
    return _whole_budget(device) // _sharers.get()


@contextmanager
def sharing_memory(count: int) -> Iterator[None]:
    """Inside, `count` solvers run at once, and each has an equal share of the `memory_budget`."""
    token = _sharers.set(_sharers.get() * count)
    try:
        yield
    finally:
        _sharers.reset(token)


def retry_with_less_memory(function: Callable[[], Result]) -> Result:
    """Call `function`. Each time that it runs out of GPU memory, call it again with half the `memory_budget`."""
    for halvings in range(MOST_HALVINGS):
        try:
            with sharing_memory(2**halvings):
                return function()
        except RuntimeError as error:  # its traceback holds the failed call's tensors until this block ends
            if not is_out_of_memory(error):
                raise
            log.warning("the GPU ran out of memory; trying again in batches of half the size")
    with sharing_memory(2**MOST_HALVINGS):
        return function()


def share_gpu(jobs: int) -> None:
    """Say that from now on this many jobs, this one included, may use its GPU at once."""
    _jobs_on_gpu.set(jobs)


def _whole_budget(device: torch.device) -> int:
    setting = os.environ.get("MILGPU_MEMORY_MB")
    if setting:
        if not setting.isdecimal():
            raise InputError(f"MILGPU_MEMORY_MB must be a whole number of megabytes, got {setting!r}")
        return int(setting) * 2**20
    if device.type == "cuda":
        cached_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free, _ = torch.cuda.mem_get_info(device)
        return (free + cached_by_torch) // (2 * _jobs_on_gpu.get())
    return HOST_MEMORY_BUDGET
