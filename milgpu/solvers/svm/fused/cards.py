"""What a card is good at, by its compute capability. A device that is no CUDA card stands in for one that has all."""

import torch

# P100, V100, A100 and A30, H100 and H200, B200. They take float64 at half the speed of float32, and others at a 32nd
# or less. That includes the data-centre cards for inference, such as the T4 (7.5), L40 (8.9) and B300 (10.3).
FAST_FLOAT64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}


def has_fast_float64(device: torch.device) -> bool:
    """Whether the device has the float64 units that the interior-point method needs."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) in FAST_FLOAT64


def has_tf32(device: torch.device) -> bool:
    """Whether the device has tensor cores that multiply in TF32."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
