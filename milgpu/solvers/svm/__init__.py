"""The batched kernel-SVM solver. `batch.py` states the problem; `cpu.py` and `cuda.py` are the back ends."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning

from milgpu.runtime import monitor
from milgpu.runtime.device import memory_budget
from milgpu.runtime.errors import InputError
from milgpu.solvers.svm import cuda
from milgpu.solvers.svm.batch import AnyGram, Batch, SVMSolution, feasible

__all__ = ["SVMSolution", "matrices_that_fit", "solve_svm"]

LARGEST_KERNEL_VALUE = 1e18  # its square must be a float32


def solve_svm(
    grams: Sequence[AnyGram],
    y: ArrayLike,
    C: ArrayLike,
    *,
    start: ArrayLike | None = None,
    tol: float = 1e-3,
    memory: int | None = None,
    cache: dict[Any, Any] | None = None,
) -> SVMSolution:
    """Solve one soft-margin SVM for each entry of `grams`, on the device of their points.

    Parameters
    ----------
    grams : one for each problem, all of n rows. Problems whose entries are equal share their matrix.
    y : -1 or +1, broadcast to `(problems, n)`.
    C : the cost of each row's slack, broadcast likewise. Zero holds a row out.
    start : a guess at `beta`, such as the solution of a similar problem. It need not be feasible.
    tol : the optimality gap to stay below, as in libsvm.
    memory : bytes for kernel matrices. Beyond it, rows are computed as they are needed.
    cache : a dict, empty at first, in which the CPU keeps this call's matrices for the next, if they all fit.

    A problem that fails its float64 certificate on a GPU is finished on the CPU. If it fails there too, there is a
    `ConvergenceWarning`, and `converged` is false.
    """
    batch = _checked_batch(grams, y, C, tol)
    beta = np.zeros_like(batch.y)
    if start is not None:
        guesses = _broadcast(start, beta.shape, "start")
        beta = np.stack([feasible(*problem) for problem in zip(guesses, batch.lo, batch.hi, strict=True)])
    products, left = np.empty((len(beta), len(grams[0].base))), np.arange(len(beta))
    if (device := grams[0].base.x.device).type != "cpu":
        with monitor.progress("SVMs", len(beta)) as advance:
            beta, products = cuda.solve(batch, beta, tol, memory_budget(device) if memory is None else memory, advance)
        left = np.flatnonzero(~(batch.gap(beta, batch.residual(beta, products)) < tol))
    if len(left):
        from milgpu.solvers.svm import cpu  # loads numba

        budget = memory_budget(torch.device("cpu")) if memory is None else memory
        with monitor.progress("SVMs", len(left)) as advance:
            beta[left], products[left] = cpu.solve(batch[left], beta[left], tol, budget, advance, cache)
    solution = SVMSolution.certify(batch, beta, products, tol)
    if not solution.converged.all():
        warnings.warn(
            f"{(~solution.converged).sum()} of {len(beta)} SVMs stopped with an optimality gap of up to "
            f"{solution.gap.max():.2g}, above tol={tol:g}; scale the features, or lower C or gamma",
            ConvergenceWarning,
            stacklevel=2,
        )
    return solution


def matrices_that_fit(n: int) -> int:
    """How many Gram matrices of n points a `cache` will keep; at least one."""
    return max(1, memory_budget(torch.device("cpu")) * 3 // 4 // (4 * n * n))


def _broadcast(values: ArrayLike, shape: tuple[int, ...], name: str) -> np.ndarray:
    array = np.asarray(values, dtype=np.float64)
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite")
    if array.ndim > 2 or any(size not in (1, full) for size, full in zip(array.shape[::-1], shape[::-1], strict=False)):
        raise InputError(f"{name} has shape {array.shape}, which does not broadcast to (problems, rows) = {shape}")
    return np.broadcast_to(array, shape).copy()


def _checked_batch(grams: Sequence[AnyGram], y: ArrayLike, C: ArrayLike, tol: float) -> Batch:
    if len({(len(gram), len(gram.base), gram.base.x.device) for gram in grams}) != 1:
        raise InputError("a batch needs at least one Gram matrix, and all of one size on one device")
    signs, costs = (_broadcast(values, (len(grams), len(grams[0])), name) for values, name in ((y, "y"), (C, "C")))
    if (np.abs(signs) != 1).any() or (costs < 0).any() or not tol > 0:
        raise InputError("y must be -1 or +1, C must not be negative, and tol must be positive")
    batch = Batch(grams, signs, np.where(signs < 0, -costs, 0.0), np.where(signs > 0, costs, 0.0))
    if len(lacking := np.flatnonzero(~(batch.lo.any(1) & batch.hi.any(1)))):
        raise InputError(f"problem {lacking[0]} has rows of one class only; each class needs a row with C > 0")
    for gram in batch.by_base():
        if not gram.bound() < LARGEST_KERNEL_VALUE:
            raise InputError(f"the {gram.kernel.name} kernel overflows; scale the features, or lower gamma or degree")
    return batch
