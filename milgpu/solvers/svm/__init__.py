"""The batched kernel-SVM solver.

`batch.py` states the problem and the notation, and `duplicates.py` merges equal rows. `cpu.py` and `gpu/` are the
back ends. The CPU solves a problem by SMO (`smo.py`) or by an active-set method (`active_set.py`), and reads the kernel
matrix through `host_gram.py`. On a GPU, `interior_point.py` finishes what SMO is slow at. `regression.py` solves
epsilon-SVRs as sequences of such problems.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from milgpu.runtime import monitor
from milgpu.runtime.device import memory_budget
from milgpu.runtime.errors import InputError
from milgpu.runtime.threads import solve_with_others
from milgpu.solvers.svm.batch import AnyGram, Batch, SVMSolution, feasible
from milgpu.solvers.svm.duplicates import find_merging
from milgpu.solvers.svm.gpu import Request, solve_requests

__all__ = ["SVMSolution", "matrices_that_fit", "solve_svm"]

LARGEST_KERNEL_VALUE = 1e18  # its square must fit a float32


def solve_svm(
    grams: Sequence[AnyGram],
    y: ArrayLike,
    C: ArrayLike,
    *,
    margins: ArrayLike | None = None,
    start: ArrayLike | None = None,
    tol: float = 1e-3,
    memory: int | None = None,
    cache: dict[Any, Any] | None = None,
) -> SVMSolution:
    """Solve one soft-margin SVM for each entry of `grams`, on the device of their points.

    Each solution is checked against its constraints, and its KKT gap with the exact float64 kernel. A problem that
    fails this check on a GPU is finished on the CPU.

    Parameters
    ----------
    grams : sequence of Gram or MixedGram
        One for each problem, all of n rows. Problems whose entries are equal share their matrix.
    y : array that broadcasts to shape (problems, n)
        -1 or +1.
    C : array that broadcasts to shape (problems, n)
        The cost of each row's slack. Zero holds a row out.
    margins : array that broadcasts to shape (problems, n), optional
        What `y * score` must reach for a row to have no slack; by default 1.
    start : array that broadcasts to shape (problems, n), optional
        A warm start for `beta`, such as the solution of a similar problem. It need not be feasible.
    tol : float, default 1e-3
        The KKT gap to get below, as in libsvm.
    memory : int, optional
        Bytes for kernel matrices. Beyond it, rows are computed as they are needed. The default is the device's budget.
    cache : dict, optional
        Empty at first. This call's matrices are kept in it for the next call, if they all fit.

    Returns
    -------
    SVMSolution

    Warns
    -----
    ConvergenceWarning
        If a problem fails the check on the CPU. Its entry of `converged` is then false.
    """
    batch = _checked_batch(grams, y, C, tol)
    beta = np.zeros_like(batch.y)
    if start is not None:
        for problem, guess in enumerate(_broadcast(start, beta.shape, "start")):
            beta[problem] = feasible(guess, batch.lo[problem], batch.hi[problem])
    if margins is not None:
        batch = replace(batch, y=batch.y * _broadcast(margins, beta.shape, "margins"))
    merging = find_merging(batch, cache) if margins is None else None
    matrices = None if cache is None else cache.setdefault("matrices", {})
    if merging is None:
        beta, products = solve_batch(batch, beta, tol, memory, matrices)
    else:
        merged, beta = merging.merge(batch, beta)
        beta, products = solve_batch(merged, beta, tol, memory, matrices)
        beta, products = merging.unmerge(batch, merged, beta, products)

    solution = SVMSolution.certify(batch, beta, products, tol)
    solution.warn_unless_converged("SVMs", tol)
    return solution


def solve_batch(
    batch: Batch, beta: np.ndarray, tol: float, memory: int | None, cache: dict[Any, Any] | None
) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients and their exact products with the kernel, from the back end of the points' device."""
    device = batch.grams[0].base.x.device
    with monitor.progress("SVMs", len(beta)) as advance:
        if device.type == "cpu":
            from milgpu.solvers.svm import cpu  # loads numba

            return cpu.solve(batch, beta, tol, memory_budget(device) if memory is None else memory, advance, cache)
        request = Request(batch, beta, tol, memory, advance, cache)
        solve_with_others(solve_requests, request)
        return request.beta, request.products


def matrices_that_fit(n: int, device: torch.device | None = None) -> int:
    """How many Gram matrices of n points the `cache` of `solve_svm` will keep on a device, or the CPU; at least one."""
    budget = memory_budget(device or torch.device("cpu"))
    for_matrices = budget * 3 // 4  # a quarter may go to their pairwise distances, or to the problems' state
    float32_matrix_bytes = 4 * n * n
    return max(1, for_matrices // float32_matrix_bytes)


def _broadcast(values: ArrayLike, shape: tuple[int, ...], name: str) -> np.ndarray:
    array = np.asarray(values, dtype=np.float64)
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite")
    trailing_axes = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > 2 or any(size not in (1, full) for size, full in trailing_axes):
        raise InputError(f"{name} has shape {array.shape}, which does not broadcast to (problems, rows) = {shape}")
    return np.broadcast_to(array, shape).copy()


def _checked_batch(grams: Sequence[AnyGram], y: ArrayLike, C: ArrayLike, tol: float) -> Batch:
    layouts = {(len(gram), len(gram.base), gram.base.x.device) for gram in grams}
    if len(layouts) != 1:
        raise InputError("a batch needs at least one Gram matrix, and all of one size on one device")
    shape = (len(grams), len(grams[0]))
    signs = _broadcast(y, shape, "y")
    costs = _broadcast(C, shape, "C")
    if (np.abs(signs) != 1).any() or (costs < 0).any() or not tol > 0:
        raise InputError("y must be -1 or +1, C must not be negative, and tol must be positive")
    batch = Batch(grams, signs, lo=np.where(signs < 0, -costs, 0.0), hi=np.where(signs > 0, costs, 0.0))
    has_both_classes = batch.lo.any(1) & batch.hi.any(1)
    if not has_both_classes.all():
        problem = has_both_classes.argmin()
        raise InputError(f"problem {problem} has rows of one class only; each class needs a row with C > 0")
    check_kernels(grams)
    return batch


def check_kernels(grams: Sequence[AnyGram]) -> None:
    """Raise `InputError` if a kernel's values would overflow."""
    for gram in dict.fromkeys(gram.base for gram in grams):
        if not gram.bound() < LARGEST_KERNEL_VALUE:
            raise InputError(f"the {gram.kernel.name} kernel overflows; scale the features, or lower gamma or degree")
