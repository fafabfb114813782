"""Scaling on the CPU in one pass and on one thread, so that each of a feed's readers can do it. It loads numba."""

import numpy as np

from milgpu.runtime.compiling import compiled


@compiled(reorder=False, finite=False)
def scale_in_place(x: np.ndarray, shift: np.ndarray, scale: np.ndarray) -> None:
    """Overwrite x, of shape (rows, features), with `(x - shift) / scale`."""
    for index in range(len(x)):
        row = x[index]
        for k in range(len(shift)):
            row[k] = (row[k] - shift[k]) / scale[k]
