"""The GPU back end: two-level SMO in a few Triton launches, checked in float64, and helped where it is slow.

`state.py` holds what is asked, and what the kernels read and write. `schedule.py` decides what runs where, given what
the card can do and what fits its memory. `rounds.py` has the two ways to run SMO: over stored float32 matrices, or from
the points. Their launches are in `triton_kernels.py`, built from `triton_sets.py`. The notation is that of `batch.py`.
"""

from milgpu.solvers.svm.gpu.schedule import solve_requests
from milgpu.solvers.svm.gpu.state import Request

__all__ = ["Request", "solve_requests"]
