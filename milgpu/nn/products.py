"""The matrix products of a linear layer on the CPU, for any number of rows, in the type that the caller chooses.

Torch gives products in bfloat16 to oneDNN, and those in float32 to MKL, which runs at half the speed on AMD's cores
with AVX-512. It gives convolutions to oneDNN, so there a float32 product is written as one. oneDNN compiles and keeps
code for each shape, which would cost gigabytes over bags of all sizes. So rows come in `blocks` of a few lengths.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

BLOCK = 4096  # rows
STEP = 128  # of the lengths of shorter blocks
FEWEST_CONVOLVED = 2**23  # multiplications; a convolution takes longer to start


def blocks(n_rows: int) -> Iterator[slice]:
    """Slices that cover some rows: whole blocks, then one of whole steps, and then the rest."""
    start = 0
    while left := n_rows - start:
        stop = start + min(BLOCK, left - left % STEP or left)
        yield slice(start, stop)
        start = stop


def times_transposed(x: Tensor, weight: Tensor) -> Tensor:
    """`x weight'`, in the type of `weight`, for a block `x` of shape (rows, features)."""
    x = x.to(weight.dtype)
    if _is_convolved(x, len(weight)):
        return nn.functional.conv2d(_as_image(x), weight[:, :, None, None])[0, :, 0].T
    return (_in_whole_steps(x) @ weight.T)[: len(x)]


def transposed_times(gradient: Tensor, x: Tensor) -> Tensor:
    """`gradient' x`, in the type of `gradient`, for two blocks of the same rows."""
    x = x.to(gradient.dtype)
    if _is_convolved(x, gradient.shape[1]):
        shape = (gradient.shape[1], x.shape[1], 1, 1)
        return conv2d_weight(_as_image(x), shape, _as_image(gradient)).flatten(1)
    return _in_whole_steps(gradient).T @ _in_whole_steps(x)


def _in_whole_steps(x: Tensor) -> Tensor:
    """A block with rows of zeros after it, if it would otherwise be a new shape to oneDNN."""
    missing = -len(x) % STEP
    return nn.functional.pad(x, (0, 0, 0, missing)) if missing and x.dtype == torch.bfloat16 else x


def _is_convolved(x: Tensor, width: int) -> bool:
    """On a single thread, torch would keep such a convolution from oneDNN."""
    is_large = len(x) % STEP == 0 and x.numel() * width >= FEWEST_CONVOLVED
    gains = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.get_num_threads() > 1
    return is_large and gains and x.dtype == torch.float32


def _as_image(x: Tensor) -> Tensor:
    """A view of shape (1, features, 1, rows), with the channels last in memory."""
    return x[None, None].permute(0, 3, 1, 2)
