"""Reordering the rows of a large matrix without a second copy."""

import numpy as np

from milgpu.runtime.compiling import compiled


@compiled()
def permute_rows(bits: np.ndarray, order: np.ndarray) -> None:
    """Do `bits[:] = bits[order]` in place, one cycle of the permutation at a time.

    Parameters
    ----------
    bits : integer ndarray of shape (rows, words)
        A view of the matrix as integers, since compiled code may not meet NaN.
    order : ndarray of shape (rows,)
        A permutation.
    """
    done = np.zeros(len(order), np.bool_)
    first_row = np.empty_like(bits[0])  # of the cycle; it is overwritten first and needed last
    for start in range(len(order)):
        if done[start]:
            continue
        for k in range(len(first_row)):
            first_row[k] = bits[start, k]
        row = start
        while not done[row]:
            done[row] = True
            source = first_row if order[row] == start else bits[order[row]]
            target = bits[row]
            for k in range(len(first_row)):
                target[k] = source[k]
            row = order[row]
