"""The CUDA back end: rounds of two-level SMO in torch, over a whole batch at a time.

This is the scheme of ThunderSVM (Wen et al., JMLR 19, 2018) with a batch axis. The host looks at the device once in
a few rounds, to drop finished problems. A problem on which SMO crawls is given up, for the CPU's pivoting to finish.
"""

import importlib.util
import warnings
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from milgpu.solvers.svm.batch import Batch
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
    """Descend from a feasible `beta`. Returns where that ended and its exact residual."""
    beta, f = beta.copy(), np.empty_like(beta)
    solve_sets = solve_sets or _working_set_solver(batch.grams[0].x.device.type)
    n = beta.shape[1]
    most_grams = memory // 2 // (8 * n * n)
    most_problems = max(1, memory // 2 // (3 * 8 * WIDTH * n))
    groups = list(batch.by_gram().values())
    step = most_grams or len(groups)
    for first in range(0, len(groups), step):
        problems = np.concatenate(groups[first : first + step])
        for part in np.array_split(problems, -(-len(problems) // most_problems)):
            rounds = _Rounds(batch[part], beta[part], store=most_grams > 0)
            rounds.run(0.95 * tol, solve_sets, advance)
            beta[part], f[part] = rounds.beta.cpu().numpy(), rounds.exact_residual().cpu().numpy()
            del rounds  # its matrices go before the next part's come
    return beta, f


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
        self.grams, self.groups = batch.grams, batch.by_gram()
        self.device = device = self.grams[0].x.device
        self.y, self.lo, self.hi, self.beta = (torch.tensor(a).to(device) for a in (batch.y, batch.lo, batch.hi, beta))
        n = beta.shape[1]
        self.stored = self.y.new_empty((len(self.groups), n, n)) if store else None
        first_row = np.empty(len(beta), np.int64)
        for slot, (gram, problems) in enumerate(self.groups.items()):
            first_row[problems] = slot * n
            for start in range(0, n, 2048) if self.stored is not None else ():
                self.stored[slot, start : start + 2048] = gram.kernel(gram.x[start : start + 2048], gram.x)  # type: ignore[index]
        self.first_row = torch.from_numpy(first_row).to(device)
        self.f = self.exact_residual() if beta.any() else self.y.clone()

    def exact_residual(self) -> Tensor:
        f = self.y.clone()
        for slot, (gram, problems) in enumerate(self.groups.items()):
            index = torch.tensor(problems).to(self.device)
            beta = self.beta[index]
            f[index] -= gram.product(beta) if self.stored is None else beta @ self.stored[slot]
        return f

    def _rows(self, problems: list[int], first_row: Tensor, chosen: Tensor) -> Tensor:
        """The `(problems, width, n)` rows of each problem's matrix."""
        if self.stored is not None:
            return self.stored.flatten(0, 1)[first_row[:, None] + chosen]
        grams = [self.grams[problem] for problem in problems]
        return torch.stack([gram.kernel(gram.x[rows], gram.x) for gram, rows in zip(grams, chosen, strict=True)])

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
