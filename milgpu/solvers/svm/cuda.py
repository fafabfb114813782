"""Rounds of two-level SMO in plain torch, over a whole batch at a time: the GPU's slow path.

It takes what `fused/` cannot: all problems where Triton cannot launch, and mixtures whose matrices do not fit. This is
the scheme of ThunderSVM (Wen et al., JMLR 19, 2018) with a batch axis. The notation is that of `batch.py`.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from milgpu.solvers.launching import LaunchError, can_launch, launching
from milgpu.solvers.svm.batch import AnyGram, Batch
from milgpu.solvers.svm.tuning import LEAST_RANGE, ROUNDS_PER_SYNC, WIDTH

MOST_STEPS_PER_ROW = 150  # SMO steps per row, after which a problem is left to the CPU
WorkingSetSolver = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def solve(
    batch: Batch,
    beta: np.ndarray,
    tol: float,
    memory: int,
    advance: Callable[[int], None],
    solve_sets: WorkingSetSolver | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Run SMO on the device of the batch's points, until each problem is solved or given up.

    Parameters
    ----------
    batch : Batch
    beta : ndarray of shape (problems, n)
        A feasible start. It is not changed.
    tol : float
        The KKT gap to get below.
    memory : int
        Bytes: half for kernel matrices, and half for the kernel rows of working sets.
    advance : callable
        Called with the number of problems that have just finished.
    solve_sets : callable, optional
        It has the signature of `triton_smo.solve_working_sets`, which is the default where it can run.

    Returns
    -------
    beta : ndarray of shape (problems, n)
    products : ndarray of shape (problems, points)
        The exact `K expand(beta)`.
    """
    beta = beta.copy()
    n = beta.shape[1]
    solve_sets = solve_sets or _solve_sets_by_default
    max_matrices = memory // 2 // (8 * n * n)
    max_problems = max(1, memory // 2 // (3 * 8 * WIDTH * n))
    distinct, gram_index = _distinct_grams(batch)
    matrices_at_once = max_matrices or len(distinct)  # if none fits, none is stored
    for first in range(0, len(distinct), matrices_at_once):
        problems = np.flatnonzero((first <= gram_index) & (gram_index < first + matrices_at_once))
        for chunk in np.array_split(problems, math.ceil(len(problems) / max_problems)):
            on_device = _DeviceBatch(batch[chunk], beta[chunk], store=max_matrices > 0)
            on_device.run(0.95 * tol, solve_sets, advance)
            beta[chunk] = on_device.beta.cpu().numpy()
            del on_device  # free its matrices before the next chunk's are made
    return beta, batch.products(beta)


def _distinct_grams(batch: Batch) -> tuple[list[AnyGram], np.ndarray]:
    """The distinct matrices, and the index of each problem's matrix among them."""
    distinct = list(dict.fromkeys(batch.grams))
    index_of = {gram: index for index, gram in enumerate(distinct)}
    return distinct, np.array([index_of[gram] for gram in batch.grams])


def _solve_sets_by_default(*tensors: Tensor) -> Tensor:
    """By Triton where it can launch, and else on the host."""
    device = tensors[0].device
    if device.type == "cuda" and can_launch(device):
        with suppress(LaunchError), launching(device):
            from milgpu.solvers.svm.triton_smo import solve_working_sets

            return solve_working_sets(*tensors)
    return _solve_sets_on_host(*tensors)


def _solve_sets_on_host(block: Tensor, f: Tensor, beta: Tensor, lo: Tensor, hi: Tensor, tol: Tensor) -> Tensor:
    """`triton_smo.solve_working_sets`, by the CPU's compiled SMO."""
    from milgpu.solvers.svm.smo import solve_working_set

    blocks, fs, betas, los, his, tols = (tensor.cpu().numpy() for tensor in (block.float(), f, beta, lo, hi, tol))
    steps = [solve_working_set(blocks[p], fs[p], betas[p], los[p], his[p], tols[p]) for p in range(len(betas))]
    beta.copy_(torch.from_numpy(betas))
    return torch.tensor(steps, dtype=torch.int32).to(beta.device)


def choose_working_sets(rising: Tensor, falling: Tensor, carried: Tensor) -> Tensor:
    """Choose each problem's working set: the worst violators on either side, `carried` rows, then the next worst.

    Parameters
    ----------
    rising, falling : tensor of shape (problems, n)
        Each row's KKT violation in that direction; very negative where it cannot move that way.
    carried : tensor of shape (problems, n)
        The priority of a row to carry over from the last working set, and zero for any other row.

    Returns
    -------
    int tensor of shape (problems, min(WIDTH, n))
        Distinct rows.
    """
    width = min(WIDTH, rising.shape[1])
    quota = max(1, width // 4)
    rest = torch.where(carried > 0, carried * 1e200, torch.maximum(rising, falling))

    def extended(chosen: Tensor, priority: Tensor, count: int) -> Tensor:
        unchosen = priority.scatter(1, chosen, -torch.inf)
        return torch.cat([chosen, unchosen.topk(count, sorted=False).indices], 1)

    chosen = rising.topk(quota, sorted=False).indices
    chosen = extended(chosen, falling, quota)
    return extended(chosen, rest, width - 2 * quota)


class _DeviceBatch:
    """A batch on the device. Everything is float64 until a working set goes to its solver."""

    def __init__(self, batch: Batch, beta: np.ndarray, store: bool) -> None:
        self.grams = batch.grams
        self.device = batch.grams[0].base.x.device
        n = beta.shape[1]
        f = batch.residual(beta, batch.products(beta))
        distinct, gram_index = _distinct_grams(batch)
        self.y = self._tensor(batch.y)
        self.lo = self._tensor(batch.lo)
        self.hi = self._tensor(batch.hi)
        self.beta = self._tensor(beta)
        self.f = self._tensor(f)
        self.first_row = self._tensor(gram_index * n)  # where each problem's matrix starts in `stored`
        self.stored = self._stacked_matrices(distinct, n) if store else None

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array).to(self.device)

    def _stacked_matrices(self, grams: list[AnyGram], n: int) -> Tensor:
        """The matrices one below the other, of shape `(len(grams) * n, n)`."""
        matrices = self.y.new_empty((len(grams), n, n))
        for index, gram in enumerate(grams):
            for start in range(0, n, 2048):
                stop = min(start + 2048, n)
                matrices[index, start:stop] = gram.rows(torch.arange(start, stop, device=self.device))
        return matrices.flatten(0, 1)

    def _kernel_rows(self, problems: list[int], first_row: Tensor, chosen: Tensor) -> Tensor:
        """The `chosen` rows of each problem's matrix, of shape `(problems, width, n)`."""
        if self.stored is not None:
            return self.stored[first_row[:, None] + chosen]
        return torch.stack([self.grams[problem].rows(rows) for problem, rows in zip(problems, chosen, strict=True)])

    def run(self, tol: float, solve_sets: WorkingSetSolver, advance: Callable[[int], None]) -> None:
        """Improve `beta` and `f` until each problem has converged, has stalled, or has used up its steps."""
        count, n = self.beta.shape
        unfinished = np.arange(count)
        total_steps = np.zeros(count, np.int64)
        # Which free rows are carried over is decided by random priorities, rotated in each round.
        generator = torch.Generator().manual_seed(0)
        priority = (1 + torch.rand(n, generator=generator, dtype=torch.float64)).to(self.device)
        last_sets = torch.zeros_like(self.beta, dtype=torch.bool)
        while len(unfinished):
            index = torch.from_numpy(unfinished).to(self.device)
            y = self.y[index]
            lo = self.lo[index]
            hi = self.hi[index]
            beta = self.beta[index]
            f = self.f[index]
            in_last_set = last_sets[index]
            first_row = self.first_row[index]
            steps = torch.zeros(len(unfinished), dtype=torch.int32, device=self.device)
            for _ in range(ROUNDS_PER_SYNC):
                rising, falling, gap, target = _violations(y, lo, hi, beta, f, tol)
                priority = priority.roll(97)
                chosen = choose_working_sets(rising, falling, priority * (in_last_set & (lo < beta) & (beta < hi)))
                rows = self._kernel_rows(unfinished.tolist(), first_row, chosen)
                set_tol = torch.where(gap < target, 1e30, target / 2)  # a finished problem takes no step
                steps += _smo_round(solve_sets, chosen, rows, f, beta, lo, hi, set_tol)
                in_last_set = torch.zeros_like(in_last_set).scatter_(1, chosen, True)
            self.beta[index] = beta
            self.f[index] = f
            last_sets[index] = in_last_set

            *_, gap, target = _violations(y, lo, hi, beta, f, tol)
            steps_if_unsolved = torch.where(gap < target, 0, steps).cpu().numpy()  # the one sync
            total_steps[unfinished] += steps_if_unsolved
            goes_on = (steps_if_unsolved > 0) & (total_steps[unfinished] < MOST_STEPS_PER_ROW * n)
            advance(int((~goes_on).sum()))
            unfinished = unfinished[goes_on]


def _smo_round(
    solve_sets: WorkingSetSolver,
    chosen: Tensor,
    rows: Tensor,
    f: Tensor,
    beta: Tensor,
    lo: Tensor,
    hi: Tensor,
    tol: Tensor,
) -> Tensor:
    """Solve the working sets `chosen`, given their kernel `rows`. Updates `f` and `beta`, and returns the steps."""
    block = rows.gather(2, chosen[:, None, :].expand(-1, chosen.shape[1], -1))
    # The block and the residual are centred, to keep their digits in float32.
    block -= block.mean(1, keepdim=True)
    block -= block.mean(2, keepdim=True)
    set_f = f.gather(1, chosen)
    set_f -= set_f[:, :1].clone()
    old_beta = beta.gather(1, chosen)
    new_beta = old_beta.clone()
    steps = solve_sets(block, set_f, new_beta, lo.gather(1, chosen), hi.gather(1, chosen), tol)
    f -= torch.bmm((new_beta - old_beta)[:, None, :], rows)[:, 0]
    beta.scatter_(1, chosen, new_beta)
    return steps


def _violations(
    y: Tensor, lo: Tensor, hi: Tensor, beta: Tensor, f: Tensor, tol: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's KKT violation upwards and downwards, then each problem's KKT gap and the gap to get below."""
    rising = f.masked_fill(beta >= hi, -1e100)
    falling = (-f).masked_fill(beta <= lo, -1e100)
    top = rising.amax(1)
    bottom = -falling.amax(1)
    bias = ((top + bottom) / 2)[:, None]

    scores = y - f
    held_out = lo == hi
    highest_score = scores.masked_fill(held_out, -torch.inf).amax(1)
    lowest_score = scores.masked_fill(held_out, torch.inf).amin(1)
    target = tol * (highest_score - lowest_score).clamp(LEAST_RANGE, 1.0)
    return rising - bias, falling + bias, top - bottom, target
