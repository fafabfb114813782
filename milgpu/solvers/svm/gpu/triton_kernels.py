"""The launches of the GPU back end. Each plain function here is one launch, of the kernel above it.

Loops are `while`, since the interpreter of Triton 3.6 cannot take a `range` over a value known only at run time. The
threads of a program pass values through global memory, so a barrier follows each stage.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from milgpu.solvers.svm.gpu.state import Features, State
from milgpu.solvers.svm.gpu.triton_sets import PICKS, choose_set, solve_set

FEATURES = tl.constexpr(16)  # in one product
FEATURES_IN_TF32 = tl.constexpr(32)
SERIES_BELOW = tl.constexpr(0.35)  # `exp(-t) - 1` loses digits below this t, and seven terms of its series lose none

OPTIONS = {"num_warps": 4, "maxnreg": 255}  # left to itself, ptxas takes fewer registers and spills
ROWS_IN_FLIGHT = tl.constexpr(16)  # of a stored matrix, which a program reads at a time
STRIPES_PER_PROGRAM = 16
TILE = 64  # the side of a computed tile


@triton.jit
def stored_tile(matrix_ptr: tl.tensor, n: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """`K[rows][:, columns]` of an (n, n) matrix, with zeros where an index is outside it."""
    has_row = (rows >= 0) & (rows < n)
    has_column = (columns >= 0) & (columns < n)
    pointers = matrix_ptr + rows.to(tl.int64)[:, None] * n + columns[None, :]
    return tl.load(pointers, mask=has_row[:, None] & has_column[None, :], other=0.0)


@triton.jit
def _expm1_of_minus(t: tl.tensor) -> tl.tensor:
    """`exp(-t) - 1` for t >= 0. Triton's interpreter lacks libdevice's, and so does ROCm."""
    small = tl.minimum(t, SERIES_BELOW)
    series = 1 - small * (1 / 7)
    for k in tl.static_range(6, 1, -1):
        series = 1 - small * (1 / k) * series
    return tl.where(t < SERIES_BELOW, -small * series, tl.exp(-t) - 1)


@triton.jit
def computed_tile(
    x_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    parameters_ptr: tl.tensor,
    n_features: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    degree: tl.constexpr,
    tf32: tl.constexpr,
) -> tl.tensor:
    """`K[rows][:, columns]`, less a constant, for the tensors of `Features` and one problem's parameters.

    An index of -1 stands for the origin.
    """
    at_once: tl.constexpr = FEATURES_IN_TF32 if tf32 else FEATURES
    precision: tl.constexpr = "tf32x3" if tf32 else "ieee"  # one product in TF32 would keep only three digits
    products = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    left_ptr = x_ptr + rows.to(tl.int64)[:, None] * n_features
    right_ptr = x_ptr + columns.to(tl.int64)[None, :] * n_features
    start = 0
    while start < n_features:
        k = start + tl.arange(0, at_once)
        left = tl.load(left_ptr + k[None, :], mask=(rows >= 0)[:, None] & (k < n_features)[None, :], other=0.0)
        right = tl.load(right_ptr + k[:, None], mask=(k < n_features)[:, None] & (columns >= 0)[None, :], other=0.0)
        products = tl.dot(left, right, products, input_precision=precision)
        start += at_once

    gamma = tl.load(parameters_ptr)
    if degree == 0:
        row_norms = tl.load(norms_ptr + rows, mask=rows >= 0, other=0.0)
        column_norms = tl.load(norms_ptr + columns, mask=columns >= 0, other=0.0)
        distances = tl.maximum(row_norms[:, None] + column_norms[None, :] - 2 * products, 0.0)
        # A large gamma would magnify the rounding of a point's distance from itself.
        values = _expm1_of_minus(gamma * tl.where(rows[:, None] == columns[None, :], 0.0, distances))
    else:
        # `(t + coef0)^degree - coef0^degree`, by a recurrence that subtracts nothing.
        coef0 = tl.load(parameters_ptr + 1)
        t = gamma * products
        values = t
        power = coef0
        for _ in tl.static_range(degree - 1):
            values = values * (t + coef0) + power * t
            power *= coef0
    return values


@triton.jit
def _count(counts_ptr: tl.tensor, steps: tl.tensor, moved: tl.tensor, last_moved: tl.tensor) -> None:
    tl.atomic_add(counts_ptr, steps.to(tl.int64))
    tl.atomic_add(counts_ptr + 1, moved.to(tl.int64))
    tl.store(counts_ptr + 2, last_moved.to(tl.int64))


@triton.jit
def _gather_block(
    matrix_ptr: tl.tensor, n: tl.tensor, chosen_ptr: tl.tensor, block_ptr: tl.tensor, width: tl.constexpr
) -> None:
    slots = tl.arange(0, width)
    columns = tl.load(chosen_ptr + slots)
    start = 0
    while start < width:
        some = start + tl.arange(0, ROWS_IN_FLIGHT)
        tile = stored_tile(matrix_ptr, n, tl.load(chosen_ptr + some), columns)
        tl.store(block_ptr + some[:, None] * width + slots[None, :], tile)
        start += ROWS_IN_FLIGHT


@triton.jit
def _subtract_stored_rows(
    matrix_ptr: tl.tensor,
    n: tl.tensor,
    f_ptr: tl.tensor,
    moved_ptr: tl.tensor,
    change_ptr: tl.tensor,
    n_moved: tl.tensor,
    width: tl.constexpr,
) -> None:
    """`f -= change @ K[moved]`, summed in float64."""
    first_column = 0
    while first_column < n:
        columns = first_column + tl.arange(0, width)
        total = tl.zeros([width], tl.float64)
        start = 0
        while start < n_moved:
            some = start + tl.arange(0, ROWS_IN_FLIGHT)
            rows = tl.load(moved_ptr + some, mask=some < n_moved, other=-1)
            change = tl.load(change_ptr + some, mask=some < n_moved, other=0.0)
            total += tl.sum(change[:, None] * stored_tile(matrix_ptr, n, rows, columns).to(tl.float64), 0)
            start += ROWS_IN_FLIGHT
        tl.store(f_ptr + columns, tl.load(f_ptr + columns, mask=columns < n) - total, mask=columns < n)
        first_column += width


@triton.jit
def stored_kernel(
    jobs_ptr: tl.tensor,  # (programs, 4) int64: the problem, its matrix's address, its n, and its most steps
    vectors_ptr: tl.tensor,
    tol_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    block_ptr: tl.tensor,
    moved_ptr: tl.tensor,
    change_ptr: tl.tensor,
    stride: tl.int32,
    width: tl.constexpr,
) -> None:
    """A program runs whole rounds of one problem, until that has ended or has taken its steps."""
    job_ptr = jobs_ptr + 4 * tl.program_id(0)
    problem = tl.load(job_ptr)
    matrix_ptr = tl.load(job_ptr + 1).to(tl.pointer_type(tl.float32))
    n = tl.load(job_ptr + 2).to(tl.int32)
    most_steps = tl.load(job_ptr + 3).to(tl.int32)
    stripes: tl.constexpr = width // PICKS
    vectors_ptr += problem * 4 * stride
    chosen_ptr += problem * width
    ranges_ptr += problem * 2 * stripes
    block_ptr += problem * width * width
    moved_ptr += problem * width
    change_ptr += problem * width
    tol = tl.load(tol_ptr + problem)

    all_steps = tl.zeros([], tl.int32)
    all_moved = tl.zeros([], tl.int32)
    n_moved = tl.full([], 1, tl.int32)
    while (n_moved > 0) & (all_steps < most_steps):
        choose_set(vectors_ptr, chosen_ptr, ranges_ptr, stride, n, tl.arange(0, stripes), stripes, 4)
        tl.debug_barrier()
        _gather_block(matrix_ptr, n, chosen_ptr, block_ptr, width)
        tl.debug_barrier()
        steps, n_moved = solve_set(
            vectors_ptr, chosen_ptr, ranges_ptr, block_ptr, moved_ptr, change_ptr, stride, tol, width
        )
        tl.debug_barrier()
        _subtract_stored_rows(matrix_ptr, n, vectors_ptr, moved_ptr, change_ptr, n_moved, width)
        tl.debug_barrier()
        all_steps += steps
        all_moved += n_moved
    _count(counts_ptr + 3 * problem, all_steps, all_moved, n_moved)


def run_stored(state: State, problems: list[int], matrices: list[Tensor], most_steps: list[int]) -> None:
    """Run rounds of some problems, each on its contiguous float32 matrix, until it has taken its most steps."""
    addresses = [matrix.data_ptr() for matrix in matrices]
    jobs = torch.tensor(list(zip(problems, addresses, map(len, matrices), most_steps, strict=True)))
    stored_kernel[(len(problems),)](
        jobs.to(state.vectors.device),
        state.vectors,
        state.tol,
        state.counts,
        state.chosen,
        state.ranges,
        state.block,
        state.moved,
        state.change,
        state.vectors.shape[2],
        state.width,
        **OPTIONS,
    )


@triton.jit(do_not_specialize=["n"])
def choose_kernel(
    problems_ptr: tl.tensor,
    vectors_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    stride: tl.int32,
    n: tl.int32,
    width: tl.constexpr,
    own_stripes: tl.constexpr,
) -> None:
    """A program chooses the rows of a few stripes."""
    problem = tl.load(problems_ptr + tl.program_id(1))
    stripe = tl.program_id(0) * own_stripes + tl.arange(0, own_stripes)
    stripes: tl.constexpr = width // PICKS
    vectors_ptr += problem * 4 * stride
    choose_set(
        vectors_ptr, chosen_ptr + problem * width, ranges_ptr + problem * 2 * stripes, stride, n, stripe, stripes, 64
    )


def choose(state: State, problems: Tensor, n: int) -> None:
    """Fill `chosen` and `ranges` for some problems of n rows."""
    grid = (state.ranges.shape[2] // STRIPES_PER_PROGRAM, len(problems))
    stride = state.vectors.shape[2]
    choose_kernel[grid](
        problems, state.vectors, state.chosen, state.ranges, stride, n, state.width, STRIPES_PER_PROGRAM, num_warps=8
    )


@triton.jit(do_not_specialize=["n_features"])
def block_kernel(
    problems_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    block_ptr: tl.tensor,
    x_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    parameters_ptr: tl.tensor,
    n_features: tl.int32,
    degree: tl.constexpr,
    width: tl.constexpr,
    side: tl.constexpr,
) -> None:
    """A program computes one tile of a working set's Gram matrix. That is little work, and in TF32 it would spill."""
    problem = tl.load(problems_ptr + tl.program_id(2))
    row_slots = problem * width + tl.program_id(0) * side + tl.arange(0, side)
    column_slots = tl.program_id(1) * side + tl.arange(0, side)
    rows = tl.load(chosen_ptr + row_slots)
    columns = tl.load(chosen_ptr + problem * width + column_slots)
    tile = computed_tile(x_ptr, norms_ptr, parameters_ptr + 2 * problem, n_features, rows, columns, degree, False)
    tl.store(block_ptr + row_slots[:, None] * width + column_slots[None, :], tile)


def compute_blocks(state: State, problems: Tensor, features: Features) -> None:
    """Fill `block` for some problems."""
    tiles = state.width // TILE
    block_kernel[(tiles, tiles, len(problems))](
        problems,
        state.chosen,
        state.block,
        features.x,
        features.norms,
        features.parameters,
        features.x.shape[1],
        features.degree,
        state.width,
        TILE,
        num_warps=8,
    )


@triton.jit
def solve_kernel(
    problems_ptr: tl.tensor,
    vectors_ptr: tl.tensor,
    tol_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    block_ptr: tl.tensor,
    moved_ptr: tl.tensor,
    change_ptr: tl.tensor,
    stride: tl.int32,
    width: tl.constexpr,
) -> None:
    """A program solves one problem's working set."""
    problem = tl.load(problems_ptr + tl.program_id(0))
    steps, n_moved = solve_set(
        vectors_ptr + problem * 4 * stride,
        chosen_ptr + problem * width,
        ranges_ptr + problem * 2 * (width // PICKS),
        block_ptr + problem * width * width,
        moved_ptr + problem * width,
        change_ptr + problem * width,
        stride,
        tl.load(tol_ptr + problem),
        width,
    )
    _count(counts_ptr + 3 * problem, steps, n_moved, n_moved)


def solve_sets(state: State, problems: Tensor) -> None:
    """Improve some problems' `beta` on their working sets, and fill `moved`, `change` and `counts`."""
    solve_kernel[(len(problems),)](
        problems,
        state.vectors,
        state.tol,
        state.counts,
        state.chosen,
        state.ranges,
        state.block,
        state.moved,
        state.change,
        state.vectors.shape[2],
        state.width,
        **OPTIONS,
    )


@triton.jit(do_not_specialize=["n", "n_features"])
def update_kernel(
    problems_ptr: tl.tensor,
    vectors_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    moved_ptr: tl.tensor,
    change_ptr: tl.tensor,
    x_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    parameters_ptr: tl.tensor,
    stride: tl.int32,
    n: tl.int32,
    n_features: tl.int32,
    degree: tl.constexpr,
    tf32: tl.constexpr,
    width: tl.constexpr,
    side: tl.constexpr,
) -> None:
    """A program updates a few rows of the residual. A tile is summed in float32, and the tiles in float64."""
    problem = tl.load(problems_ptr + tl.program_id(1))
    n_moved = tl.load(counts_ptr + 3 * problem + 2).to(tl.int32)
    rows = tl.program_id(0) * side + tl.arange(0, side)
    rows = tl.where(rows < n, rows, -1)
    total = tl.zeros([side], tl.float64)
    start = 0
    while start < n_moved:
        some = start + tl.arange(0, side // 2)
        columns = tl.load(moved_ptr + problem * width + some, mask=some < n_moved, other=-1)
        change = tl.load(change_ptr + problem * width + some, mask=some < n_moved, other=0.0)
        tile = computed_tile(x_ptr, norms_ptr, parameters_ptr + 2 * problem, n_features, rows, columns, degree, tf32)
        total += tl.sum(tile * change.to(tl.float32)[None, :], 1).to(tl.float64)
        start += side // 2
    f_ptr = vectors_ptr + problem * 4 * stride + rows
    tl.store(f_ptr, tl.load(f_ptr, mask=rows >= 0) - total, mask=rows >= 0)


def update(state: State, problems: Tensor, features: Features) -> None:
    """`f -= change @ K[moved]` for some problems."""
    n, n_features = features.x.shape
    update_kernel[(triton.cdiv(n, TILE), len(problems))](
        problems,
        state.vectors,
        state.counts,
        state.moved,
        state.change,
        features.x,
        features.norms,
        features.parameters,
        state.vectors.shape[2],
        n,
        n_features,
        features.degree,
        features.tf32,
        state.width,
        TILE,
        **OPTIONS,
    )
