"""Second-order SMO on working sets in Triton: one program, of one warp, for each problem.

A single warp reduces by shuffles, with no barrier, and a step is little more than five reductions. The notation is
that of `batch.py`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from milgpu.solvers.svm.tuning import REDUCTION, STEPS_PER_ROW, WIDTH

OPTIONS = {"num_warps": 1, "maxnreg": 255}  # left to itself, ptxas takes fewer registers and spills


@triton.jit
def take_steps(
    block_ptr: tl.tensor,  # (size, size) float32
    size: tl.tensor,
    f: tl.tensor,  # (width,) float32
    beta: tl.tensor,  # (width,) float64, as are lo and hi
    lo: tl.tensor,
    hi: tl.tensor,
    tol: tl.tensor,
    most_steps: tl.tensor,
    reduction: tl.constexpr,
    width: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Run SMO until the KKT gap is below `tol`, or is `reduction` times what it was. Returns beta and the steps."""
    k = tl.arange(0, width)
    in_set = k < size
    diagonal = tl.load(block_ptr + k * size + k, mask=in_set, other=0.0)

    # Row i, the worst violator that can rise, will be paired with the row j that gains most by falling.
    top, i = tl.max(tl.where(beta < hi, f, -1e30), 0, return_indices=True)
    slope = tl.where(beta > lo, top - f, 0.0)
    gap = tl.max(slope, 0)
    target = tl.maximum(tol, gap * reduction)
    step = tl.zeros([], tl.int32)
    while (gap >= target) & (step < most_steps):
        row_i = tl.load(block_ptr + i * size + k, mask=in_set, other=0.0)
        curvature = tl.maximum(tl.load(block_ptr + i * size + i) + diagonal - 2.0 * row_i, 1e-12)
        j = tl.argmax(tl.where(slope > 0, slope * slope / curvature, -1.0), 0)
        row_j = tl.load(block_ptr + j * size + k, mask=in_set, other=0.0)

        # The Newton step, clipped to both boxes. A masked sum reads the value of one lane.
        room_i = tl.sum(tl.where(k == i, hi - beta, 0.0), 0)
        wanted = tl.minimum((slope / curvature).to(tl.float64), beta - lo)
        move = tl.minimum(tl.sum(tl.where(k == j, wanted, 0.0), 0), room_i)
        risen = tl.where(move >= hi - beta, hi, beta + move)
        fallen = tl.where(move >= beta - lo, lo, beta - move)
        beta = tl.where(k == i, risen, tl.where(k == j, fallen, beta))
        f -= move.to(tl.float32) * (row_i - row_j)

        top, i = tl.max(tl.where(beta < hi, f, -1e30), 0, return_indices=True)
        slope = tl.where(beta > lo, top - f, 0.0)
        gap = tl.max(slope, 0)
        step += 1
    return beta, step


@triton.jit(do_not_specialize=["size", "most_steps"])
def smo_kernel(
    block_ptr: tl.tensor,  # (problems, size, size) float32
    f_ptr: tl.tensor,  # (problems, size) float32
    beta_ptr: tl.tensor,  # (problems, size) float64, updated in place
    lo_ptr: tl.tensor,
    hi_ptr: tl.tensor,
    tol_ptr: tl.tensor,  # (problems,) float32
    steps_ptr: tl.tensor,  # (problems,) int32, written
    size: tl.int32,
    most_steps: tl.int32,
    reduction: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """A program runs `take_steps` on one working set."""
    problem = tl.program_id(0).to(tl.int64)
    k = tl.arange(0, width)
    in_set = k < size  # a padding lane has lo = hi = 0, so it never moves
    offsets = problem * size + k
    block = block_ptr + problem * size * size
    f = tl.load(f_ptr + offsets, mask=in_set, other=0.0)
    beta = tl.load(beta_ptr + offsets, mask=in_set, other=0.0)
    lo = tl.load(lo_ptr + offsets, mask=in_set, other=0.0)
    hi = tl.load(hi_ptr + offsets, mask=in_set, other=0.0)
    beta, step = take_steps(block, size, f, beta, lo, hi, tl.load(tol_ptr + problem), most_steps, reduction, width)
    tl.store(beta_ptr + offsets, beta, mask=in_set)
    tl.store(steps_ptr + problem, step)


def solve_working_sets(block: Tensor, f: Tensor, beta: Tensor, lo: Tensor, hi: Tensor, tol: Tensor) -> Tensor:
    """Run SMO on one working set of each problem.

    Parameters
    ----------
    block : tensor of shape (problems, size, size)
        The Gram matrix of each working set. `size` is at most `WIDTH`.
    f : tensor of shape (problems, size)
        The residuals.
    beta : contiguous float64 tensor of shape (problems, size)
        Improved in place.
    lo, hi : float64 tensor of shape (problems, size)
    tol : tensor of shape (problems,)
        A working set is solved once its KKT gap is below this, or has fallen tenfold.

    Returns
    -------
    int32 tensor of shape (problems,)
        The number of steps taken.
    """
    problems, size = beta.shape
    steps = torch.empty(problems, dtype=torch.int32, device=beta.device)
    arrays = (array.contiguous() for array in (block.float(), f.float(), beta, lo, hi, tol.float()))
    with torch.cuda.device_of(beta):
        smo_kernel[(problems,)](*arrays, steps, size, STEPS_PER_ROW * size, REDUCTION, WIDTH, **OPTIONS)
    return steps
