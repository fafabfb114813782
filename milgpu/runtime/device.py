"""The choice of device. Nothing else asks whether CUDA exists."""

import os

import torch

from milgpu.runtime.errors import InputError

HOST_MEMORY_BUDGET = 2 * 2**30


def resolve_device(device: str | torch.device = "auto") -> torch.device:
    """Turn `auto`, `cpu`, `cuda` or `cuda:N` into a device that exists. Other torch devices pass as objects."""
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
    if colon and int(index) >= (count := torch.cuda.device_count()):
        raise InputError(f"device={name} does not exist; the last CUDA device here is cuda:{count - 1}")
    return torch.device("cuda", int(index) if colon else torch.cuda.current_device())


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"{device} ({torch.get_num_threads()} threads)"


def has_fast_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def count_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def memory_budget(device: torch.device) -> int:
    """Bytes that a solver may spend on kernel matrices: `MILGPU_MEMORY_MB`, else 2 GiB or half of a free GPU."""
    if setting := os.environ.get("MILGPU_MEMORY_MB"):
        if not setting.isdecimal():
            raise InputError(f"MILGPU_MEMORY_MB must be a whole number of megabytes, got {setting!r}")
        return int(setting) * 2**20
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + reusable) // 2
    return HOST_MEMORY_BUDGET
