"""Reordering the rows of a large matrix without a second copy."""

import numpy as np

from milgpu.runtime.compiling import compiled


@compiled()
def permute_rows(bits: np.ndarray, order: np.ndarray) -> None:
    """`bits[:] = bits[order]`, one cycle of the permutation at a time."""
    done, held = np.zeros(len(order), np.bool_), np.empty_like(bits[0])
    for start in range(len(order)):
        if done[start]:
            continue
        for k in range(len(held)):
            held[k] = bits[start, k]
        row = start
        while not done[row]:
            done[row] = True
            source, target = held if order[row] == start else bits[order[row]], bits[row]
            for k in range(len(held)):
                target[k] = source[k]
            row = order[row]
