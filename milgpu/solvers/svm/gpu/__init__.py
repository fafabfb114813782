"""The GPU back end: two-level SMO in a few Triton launches, checked in float64, and helped where it is slow.

`requests.py` holds what is asked. `schedule.py` decides what runs where, given what the card can do and what fits its
memory. `rounds.py` has the two ways to run SMO on a `state.py`: over stored float32 matrices, or from the points. Their
launches are in `triton_kernels.py`, built from `triton_sets.py`. The notation is that of `batch.py`.
"""

from milgpu.solvers.svm.gpu.requests import Request
from milgpu.solvers.svm.gpu.schedule import solve_requests

__all__ = ["Request", "solve_requests"]
