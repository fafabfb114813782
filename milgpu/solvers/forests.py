"""Walking rows down decision trees, on the CPU."""

import numpy as np

from milgpu.runtime.compiling import compiled

BLOCK_ROWS = 256  # that go down one tree while it is in the cache


@compiled(reorder=False, finite=False)
def sum_leaves(
    x: np.ndarray, roots: np.ndarray, left: np.ndarray, right: np.ndarray, feature: np.ndarray, value: np.ndarray
) -> np.ndarray:
    """For each row of `x`, the sum of its leaves' values. The other arguments are the fields of a `Forest`."""
    sums = np.zeros(len(x))
    for first in range(0, len(x), BLOCK_ROWS):
        for root in roots:
            for row in range(first, min(first + BLOCK_ROWS, len(x))):
                node = root
                while feature[node] >= 0:
                    node = left[node] if x[row, feature[node]] <= value[node] else right[node]
                sums[row] += value[node]
    return sums
