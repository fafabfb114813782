"""The GPU back end: two-level SMO in a few Triton launches, checked in float64, and helped where it is slow.

`requests.py` holds what is asked. `schedule.py` decides what runs where, given what the card can do (`cards.py`) and
what fits its memory (`plans.py`). `rounds.py` has the two ways to run SMO on a `state.py`: over the float32 matrices of
`matrices.py`, or from the points. Their launches are in `triton_kernels.py`, built from `triton_sets.py` and
`triton_tiles.py`. The notation is that of `batch.py`.
"""

from milgpu.solvers.svm.fused.requests import Request
from milgpu.solvers.svm.fused.schedule import solve_requests

__all__ = ["Request", "solve_requests"]
