"""The choice of device. Nothing else asks whether CUDA exists."""

import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

import torch

from milgpu.runtime.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

HOST_MEMORY_BUDGET = 2 * 2**30
STAGED_SHARE = 0.125  # of the memory budget, that unscaled features may take; a fit makes float64 copies besides
BYTES_PER_ROW = 16  # for its hash and its index
MOST_HALVINGS = 6  # of a batch that runs out of GPU memory
# How the CUDA runtime, Triton, cuBLAS, cuSOLVER and cuDNN say that they found no memory. A library that cannot even
# make its handle reports some other status.
OUT_OF_MEMORY = (
    "out of memory",
    "_STATUS_ALLOC_FAILED",
    "_DEVICE_ALLOCATION_FAILED",
    "CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate",
    "CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate",
)
CUDA_ERRORS = (RuntimeError, torch.cuda.DeferredCudaCallError)
# P100, V100, A100 and A30, H100 and H200, B200. They take float64 at half the speed of float32, and others at a 32nd
# or less. That includes the data-centre cards for inference, such as the T4 (7.5), L40 (8.9) and B300 (10.3).
FAST_FLOAT64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}

log = logging.getLogger(__name__)

# Into how many shares the memory budget is divided. It has to reach the solvers through a learner, even a user's.
_sharers: ContextVar[int] = ContextVar("sharers", default=1)
_jobs_on_gpu = 1  # the processes of a sweep that may use this one's GPU at once
_working: set[int] = set()  # the GPUs that have run a kernel
_passed_over: set[int] = set()  # those that "auto" has warned of
_reported: set[str] = set()


def resolve_device(device: str | torch.device = "auto") -> torch.device:
    """Turn the name of a device into a device that exists.

    Parameters
    ----------
    device : {"auto", "cpu", "cuda", "cuda:N"} or torch.device, default="auto"
        "auto" is torch's current GPU, or another if torch cannot run on that one, or else the CPU. It warns once of
        each GPU that it passes over. A `torch.device` of any other type is returned as it is.

    Returns
    -------
    torch.device
        A CUDA device has its index.
    """
    if isinstance(device, torch.device) and device.type != "cuda":
        return device
    name = str(device)
    if name == "auto":
        return _auto_device()
    if name == "cpu":
        return torch.device("cpu")
    kind, colon, index = name.partition(":")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if not torch.cuda.is_available():
        raise InputError(f"device={name}, but torch {torch.__version__} finds no CUDA device; use device=auto or cpu")
    try:
        current = torch.cuda.current_device()
    except CUDA_ERRORS as error:
        raise InputError(f"device={name}, but CUDA does not start ({_first_line(error)}); use device=cpu") from error
    number = int(index) if colon else current
    last_index = torch.cuda.device_count() - 1
    if number > last_index:
        raise InputError(f"device={name} does not exist; the last CUDA device here is cuda:{last_index}")
    if fault := _fault_of(number):
        raise InputError(f"device={name} cannot be used, since {fault}; use device=auto or cpu")
    return torch.device("cuda", number)


def usable_gpus() -> list[int]:
    """The indices of the GPUs that this torch has code for, less any that has failed. It opens no context on any."""
    if _current_gpu() is None:
        return []
    return [index for index in range(torch.cuda.device_count()) if _is_usable(index, _missing_code)]


def count_gpus() -> int:
    """The number of `usable_gpus`."""
    return len(usable_gpus())


def has_taken_a_gpu() -> bool:
    """Whether `resolve_device` has given a GPU so far. Asking does not start CUDA."""
    return bool(_working)


def device_of_job(number: int) -> torch.device:
    """The device of one of many jobs, which take the `usable_gpus` in turn. It is the CPU if none of those works."""
    while gpus := usable_gpus():
        index = gpus[number % len(gpus)]
        if _is_usable(index, _fault_of):
            return torch.device("cuda", index)
    return torch.device("cpu")


def _auto_device() -> torch.device:
    current = _current_gpu()
    if current is None:
        return torch.device("cpu")
    return torch.device("cuda", current) if _is_usable(current, _fault_of) else device_of_job(0)


def _current_gpu() -> int | None:
    """The index of torch's current GPU; None if there is none, or if CUDA does not start."""
    if not torch.cuda.is_available():  # of a driver that is too old, torch itself has warned
        return None
    try:
        return torch.cuda.current_device()
    except CUDA_ERRORS as error:
        _report(f"milgpu takes the CPU, since CUDA does not start ({_first_line(error)})")
        return None


def _is_usable(index: int, find_fault: Callable[[int], str | None]) -> bool:
    """Whether a GPU passes a test. One that fails is reported, and is passed over from then on."""
    if index in _working:
        return True
    if index not in _passed_over and (fault := find_fault(index)):
        _passed_over.add(index)
        _report(f"milgpu passes over cuda:{index}, since {fault}")
    return index not in _passed_over


def _report(message: str) -> None:
    if message not in _reported:
        _reported.add(message)
        warnings.warn(message, stacklevel=1)


def _fault_of(index: int) -> str | None:
    """Why torch cannot run on a GPU, or None if it can. The first call runs a kernel there, and so opens a context."""
    if index in _working:
        return None
    if fault := _missing_code(index):
        return fault
    try:
        torch.ones(1, device=torch.device("cuda", index)).item()
    except CUDA_ERRORS as error:
        return f"torch {torch.__version__} fails on the {torch.cuda.get_device_name(index)} ({_first_line(error)})"
    _working.add(index)
    return None


def _missing_code(index: int) -> str | None:
    """A phrase, if this build of torch has no code that a GPU can run."""
    targets = torch.cuda.get_arch_list()
    major, minor = torch.cuda.get_device_capability(index)
    if not targets or any(_runs_on(target, major, minor) for target in targets):
        return None
    return (
        f"torch {torch.__version__} was built for {' '.join(targets)}, and the {torch.cuda.get_device_name(index)} "
        f"needs a build with sm_{major}{minor}"
    )


def _runs_on(target: str, major: int, minor: int) -> bool:
    """Whether code for a target such as "sm_86" runs on a GPU of some compute capability.

    Machine code ("sm") runs on later minor versions too, and PTX ("compute") on any later GPU. The suffix "a" ties
    either to one version, and "f" to one major version. Of a target that is not NVIDIA's, only a trial can tell.
    """
    parts = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", target)
    if parts is None:
        return True
    kind, suffix = parts[1], parts[4]
    built_for = int(parts[2]), int(parts[3])
    if suffix == "a":
        return built_for == (major, minor)
    crosses_majors = kind == "compute" and not suffix
    return built_for <= (major, minor) and (crosses_majors or built_for[0] == major)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def describe_device(device: torch.device) -> str:
    """A device for a log line: with its model if it is a GPU, and else with the number of threads."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"{device} ({torch.get_num_threads()} threads)"


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device is a GPU with bfloat16 in hardware: compute capability 8 or higher."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def multiplies_bfloat16(device: torch.device) -> bool:
    """Whether a GPU or the CPU has instructions for products in bfloat16: AVX-512 BF16 or AMX, in a CPU."""
    if device.type != "cpu":
        return has_fast_bfloat16(device)
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def has_fast_float64(device: torch.device) -> bool:
    """Whether a GPU has the float64 units that dense factorisations need. Any other device counts as having them."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) in FAST_FLOAT64


def has_tf32(device: torch.device) -> bool:
    """Whether a GPU has tensor cores that multiply in TF32. Any other device counts as having them."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that a GPU's memory has run out. Only torch's own allocator raises `OutOfMemoryError`."""
    has_sign = isinstance(error, RuntimeError) and any(sign in str(error) for sign in OUT_OF_MEMORY)
    return has_sign or isinstance(error, torch.OutOfMemoryError)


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
    the jobs that `share_gpu` names. Memory beyond the cap of `torch.cuda.set_per_process_memory_fraction` is not free.
    Inside `sharing_memory`, it is a share of that.
    """
    return _whole_budget(device) // _sharers.get()


def staged(x: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    """Features on a device, where they can stay for many fits or passes; or as they are, if they would crowd it."""
    if device is None or x.device == device:
        return x
    if device.type != "cpu" and x.nbytes + BYTES_PER_ROW * len(x) > STAGED_SHARE * memory_budget(device):
        return x
    try:
        with torch.inference_mode(False):  # a fit may need gradients, whatever the caller has turned off
            return x.detach().to(device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return x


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
    global _jobs_on_gpu
    _jobs_on_gpu = jobs


def _whole_budget(device: torch.device) -> int:
    setting = os.environ.get("MILGPU_MEMORY_MB")
    if setting:
        if not setting.isdecimal():
            raise InputError(f"MILGPU_MEMORY_MB must be a whole number of megabytes, got {setting!r}")
        return int(setting) * 2**20
    if device.type != "cuda":
        return HOST_MEMORY_BUDGET
    allocated = torch.cuda.memory_allocated(device)
    cached_by_torch = torch.cuda.memory_reserved(device) - allocated
    free, total = torch.cuda.mem_get_info(device)
    with torch.cuda.device(device):  # which the call would otherwise leave as the current one
        cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return max(0, min((free + cached_by_torch) // _jobs_on_gpu, cap - allocated)) // 2
