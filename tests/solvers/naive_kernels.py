"""The launches of `triton_kernels.py` in NumPy, with exact float64 kernel values and the CPU's SMO.

Triton's kernels are tested against these, and the pretend device runs them.
"""

import numpy as np
import torch

from milgpu.solvers.svm import smo
from milgpu.solvers.svm.batch import LEAST_RANGE


def host(tensor):
    """The tensor's own memory, also on the pretend device."""
    return getattr(tensor, "real_values", tensor).numpy()


def launched(name):
    if not torch.cuda.is_available():
        from tests import pretend

        pretend.count(name)


def kernel(features, problem, rows):
    x = host(features.x).astype(np.float64)
    gamma, coef0 = host(features.parameters)[problem].astype(np.float64)
    products = x[rows] @ x.T
    if features.degree:
        return (gamma * products + coef0) ** features.degree - coef0**features.degree
    norms = (x**2).sum(1)
    return np.expm1(-gamma * np.maximum(norms[rows, None] + norms - 2 * products, 0))


def _choose(state, problem, n):
    f, beta, lo, hi = host(state.vectors)[problem]
    chosen = host(state.chosen)[problem].reshape(4, -1)
    stripes = chosen.shape[1]
    layer = np.arange(-(-n // stripes))[:, None]
    rows = layer * stripes + (np.arange(stripes) + np.cumsum(layer, 0)) % stripes
    is_left = (rows < n) & (lo != hi)[rows % n]
    rows = rows % n
    scores = (np.sign(lo + hi) - f)[rows]
    host(state.ranges)[problem] = (
        scores.min(0, where=is_left, initial=np.inf),
        scores.max(0, where=is_left, initial=-np.inf),
    )
    last = chosen.copy()
    for pick, (sign, can_move) in enumerate([(1, beta < hi), (-1, beta > lo)] * 2):
        priority = np.where(is_left & can_move[rows], sign * f[rows], -np.inf)
        for age in range(4 if pick >= 2 else 0):
            priority[is_left & (rows == last[age]) & ((lo < beta) & (beta < hi))[rows]] = 1e200 / (1 + age)
        best = np.take_along_axis(rows, priority.argmax(0)[None], 0)[0]
        chosen[pick] = np.where(priority.max(0) > -np.inf, best, -1)
        is_left &= rows != chosen[pick]


def _solve(state, problem):
    f, beta, lo, hi = host(state.vectors)[problem]
    slots = np.flatnonzero(host(state.chosen)[problem] >= 0)
    rows = host(state.chosen)[problem, slots]
    lowest, highest = host(state.ranges)[problem]
    target = host(state.tol)[problem] * np.clip(highest.max() - lowest.min(), LEAST_RANGE, 1)
    new = beta[rows]
    top, bottom = smo.extremes(f[rows], new, lo[rows], hi[rows])
    block = smo.gather(host(state.block)[problem], slots, slots)
    block -= block.mean(0)  # the CPU's SMO needs a centred block
    block -= block.mean(1, keepdims=True)
    steps = 0 if top - bottom < target else smo.solve_working_set(block, f[rows], new, lo[rows], hi[rows], target / 2)
    moved = np.flatnonzero(new != beta[rows])
    host(state.moved)[problem, : len(moved)] = rows[moved]
    host(state.change)[problem, : len(moved)] = (new - beta[rows])[moved]
    beta[rows] = new
    counts = host(state.counts)[problem]
    counts[:] = counts[0] + steps, counts[1] + len(moved), len(moved)


def _update(state, problem, rows_of):
    count = host(state.counts)[problem, 2]
    change = host(state.change)[problem, :count] @ rows_of(host(state.moved)[problem, :count])
    host(state.vectors)[problem, 0, : len(change)] -= change


def _fill_block(state, problem, rows_of):
    chosen = host(state.chosen)[problem]
    slots = np.flatnonzero(chosen >= 0)
    block = host(state.block)[problem]
    block[:] = 0
    block[np.ix_(slots, slots)] = rows_of(chosen[slots])[:, chosen[slots]]


def run_stored(state, problems, matrices, most_steps):
    launched("run_stored")
    for problem, matrix, most in zip(problems, map(host, matrices), most_steps, strict=True):
        assert matrix.dtype == np.float32
        assert matrix.flags.c_contiguous
        counts = host(state.counts)[problem]
        limit = counts[0] + most
        counts[2] = 1
        while counts[2] and counts[0] < limit:
            _choose(state, problem, len(matrix))
            _fill_block(state, problem, matrix.__getitem__)
            _solve(state, problem)
            _update(state, problem, matrix.__getitem__)


def choose(state, problems, n):
    launched("choose")
    for problem in host(problems):
        _choose(state, problem, n)


def compute_blocks(state, problems, features):
    launched("compute_blocks")
    for problem in host(problems):
        _fill_block(state, problem, lambda rows, problem=problem: kernel(features, problem, rows))


def solve_sets(state, problems):
    launched("solve_sets")
    for problem in host(problems):
        _solve(state, problem)


def update(state, problems, features):
    launched("update")
    for problem in host(problems):
        _update(state, problem, lambda rows, problem=problem: kernel(features, problem, rows))
