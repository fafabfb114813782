"""The CUDA back end: rounds of two-level SMO in torch, over a whole batch at a time.

This is the scheme of ThunderSVM (Wen et al., JMLR 19, 2018) with a batch axis. The host looks at the device once in
a few rounds, to drop finished problems. A problem on which SMO crawls is given up, for the CPU's pivoting to finish.
"""

import importlib.util
import itertools
import warnings
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from milgpu.solvers.svm.batch import AnyGram, Batch
from milgpu.solvers.svm.tuning import LEAST_RANGE, WIDTH

ROUNDS_PER_SYNC = 4
MOST_STEPS_PER_ROW = 150
WorkingSetSolver = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def solve(
    batch: Batch,
    beta: np.ndarray,
    tol: float,
    memory: int,
    advance: Callable[[int], None],
    solve_sets: WorkingSetSolver | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Descend from a feasible `beta`. Returns where that ended, and the exact product of the kernel with it."""
    beta, n, device = beta.copy(), beta.shape[1], batch.grams[0].base.x.device
    solve_sets = solve_sets or _working_set_solver(device.type)
    most_grams = memory // 2 // (8 * n * n)
    most_problems = max(1, memory // 2 // (3 * 8 * WIDTH * n))
    slots = _slots(batch)[1]
    step = most_grams or len(beta)
    for first in range(0, slots.max() + 1, step):
        problems = np.flatnonzero((first <= slots) & (slots < first + step))
        for part in np.array_split(problems, -(-len(problems) // most_problems)):
            rounds = _Rounds(batch[part], beta[part], store=most_grams > 0)
            rounds.run(0.95 * tol, solve_sets, advance)
            beta[part] = rounds.beta.cpu().numpy()
            del rounds  # its matrices go before the next part's come
    return beta, _products(batch, beta)


def _slots(batch: Batch) -> tuple[list[AnyGram], np.ndarray]:
    """The distinct matrices, and each problem's place among them."""
    places = {gram: place for place, gram in enumerate(dict.fromkeys(batch.grams))}
    return list(places), np.array([places[gram] for gram in batch.grams])


def _products(batch: Batch, beta: np.ndarray) -> np.ndarray:
    coef = batch.expand(beta)
    for gram, problems in batch.by_base().items():
        coef[problems] = gram.product(torch.from_numpy(coef[problems]).to(gram.x.device)).cpu().numpy()
    return coef


@cache
def _working_set_solver(device_type: str) -> WorkingSetSolver:
    if device_type == "cuda":
        if importlib.util.find_spec("triton"):
            from milgpu.solvers.svm.triton_smo import solve_working_sets

            return solve_working_sets
        warnings.warn(
            "Triton is not installed: the GPU does the kernel algebra and the CPU the SMO steps", stacklevel=1
        )
    return _solve_sets_on_host


def _solve_sets_on_host(block: Tensor, f: Tensor, beta: Tensor, lo: Tensor, hi: Tensor, tol: Tensor) -> Tensor:
    from milgpu.solvers.svm.smo import solve_working_set

    arrays = [array.cpu().numpy() for array in (block.float(), f, beta, lo, hi, tol)]
    steps = [solve_working_set(*problem) for problem in zip(*arrays, strict=True)]
    beta.copy_(torch.from_numpy(arrays[2]))
    return torch.tensor(steps, dtype=torch.int32).to(beta.device)


def choose_working_sets(rising: Tensor, falling: Tensor, carried: Tensor) -> Tensor:
    """Distinct rows for each problem: the worst violators on either side, `carried` rows, then the next worst.

    `rising` and `falling` are each row's violation, and very negative where it cannot move that way. `carried`
    is a priority, zero for a row that is not carried.
    """
    width = min(WIDTH, rising.shape[1])
    quota = max(1, width // 4)
    rest = torch.where(carried > 0, carried * 1e200, torch.maximum(rising, falling))
    chosen = rising.topk(quota, sorted=False).indices
    for priority, count in ((falling, quota), (rest, width - 2 * quota)):
        chosen = torch.cat([chosen, priority.scatter(1, chosen, -torch.inf).topk(count, sorted=False).indices], 1)
    return chosen


class _Rounds:
    """A batch on the device. Everything but a working set's block is float64."""

    def __init__(self, batch: Batch, beta: np.ndarray, store: bool) -> None:
        self.grams, self.device, n = batch.grams, batch.grams[0].base.x.device, beta.shape[1]
        f = batch.residual(beta, _products(batch, beta)) if beta.any() else batch.y
        distinct, slots = _slots(batch)
        self.y, self.lo, self.hi, self.beta, self.f, self.first_row = (
            torch.tensor(array).to(self.device) for array in (batch.y, batch.lo, batch.hi, beta, f, slots * n)
        )
        self.stored = self.y.new_empty((len(distinct), n, n)) if store else None
        if self.stored is not None:
            for (slot, gram), start in itertools.product(enumerate(distinct), range(0, n, 2048)):
                rows = torch.arange(start, min(start + 2048, n), device=self.device)
                self.stored[slot, start : start + 2048] = gram.rows(rows)

    def _rows(self, problems: list[int], first_row: Tensor, chosen: Tensor) -> Tensor:
        """The `(problems, width, n)` rows of each problem's matrix."""
        if self.stored is not None:
            return self.stored.flatten(0, 1)[first_row[:, None] + chosen]
        return torch.stack([self.grams[problem].rows(rows) for problem, rows in zip(problems, chosen, strict=True)])

    def run(self, tol: float, solve_sets: WorkingSetSolver, advance: Callable[[int], None]) -> None:
        count, n = self.beta.shape
        live, steps = np.arange(count), np.zeros(count, np.int64)
        generator = torch.Generator().manual_seed(0)
        lots = (1 + torch.rand(n, generator=generator, dtype=torch.float64)).to(self.device)
        last = torch.zeros_like(self.beta, dtype=torch.bool)
        while len(live):
            index = torch.from_numpy(live).to(self.device)
            y, lo, hi, beta, f, recent, first_row = (
                array[index] for array in (self.y, self.lo, self.hi, self.beta, self.f, last, self.first_row)
            )
            taken = torch.zeros(len(live), dtype=torch.int32, device=self.device)
            for _ in range(ROUNDS_PER_SYNC):
                rising, falling, gap, aim = _violations(y, lo, hi, beta, f, tol)
                lots = lots.roll(97)
                chosen = choose_working_sets(rising, falling, lots * (recent & (lo < beta) & (beta < hi)))
                rows = self._rows(live.tolist(), first_row, chosen)
                block = rows.gather(2, chosen[:, None, :].expand(-1, chosen.shape[1], -1))
                block -= block.mean(1, keepdim=True)  # centred, to keep its digits in float32
                block -= block.mean(2, keepdim=True)
                before, local_f = beta.gather(1, chosen), f.gather(1, chosen)
                local = before.clone()
                local_f -= local_f[:, :1].clone()
                enough = torch.where(gap < aim, 1e30, aim / 2)  # a finished problem stands still
                taken += solve_sets(block, local_f, local, lo.gather(1, chosen), hi.gather(1, chosen), enough)
                f -= torch.bmm((local - before)[:, None, :], rows)[:, 0]
                beta.scatter_(1, chosen, local)
                recent = torch.zeros_like(recent).scatter_(1, chosen, True)
            self.beta[index], self.f[index], last[index] = beta, f, recent
            *_, gap, aim = _violations(y, lo, hi, beta, f, tol)
            progress = torch.where(gap < aim, 0, taken).cpu().numpy()  # the one sync
            steps[live] += progress
            going = (progress > 0) & (steps[live] < MOST_STEPS_PER_ROW * n)
            advance(int((~going).sum()))
            live = live[going]


def _violations(
    y: Tensor, lo: Tensor, hi: Tensor, beta: Tensor, f: Tensor, tol: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's violation upwards and downwards, then each problem's gap and the gap that it aims for."""
    rising, falling = f.masked_fill(beta >= hi, -1e100), (-f).masked_fill(beta <= lo, -1e100)
    top, bottom = rising.amax(1), -falling.amax(1)
    scores, held_out = y - f, lo == hi
    spread = scores.masked_fill(held_out, -torch.inf).amax(1) - scores.masked_fill(held_out, torch.inf).amin(1)
    middle = ((top + bottom) / 2)[:, None]
    return rising - middle, falling + middle, top - bottom, tol * spread.clamp(LEAST_RANGE, 1.0)
