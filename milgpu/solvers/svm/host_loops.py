"""Compiled loops over tiles and rows of a Gram matrix."""

import math

import numpy as np

from milgpu.runtime.compiling import compiled

_ROUNDER = 1.5 * 2.0**52  # adding it leaves a small number's nearest integer in the low bits
_TAYLOR = tuple(1 / math.factorial(k) for k in range(13, 1, -1))


@compiled(reorder=False)
def _expm1(x: float) -> float:
    """`exp(x) - 1` for x <= 0, to float64 accuracy. Unlike libm's, it vectorises."""
    x = max(min(x, 0.0), -40.0)
    rounded = x * (1 / math.log(2)) + _ROUNDER
    r = x - (rounded - _ROUNDER) * math.log(2)
    c = _TAYLOR
    r2 = r * r
    even = ((((c[1] * r2 + c[3]) * r2 + c[5]) * r2 + c[7]) * r2 + c[9]) * r2 + c[11]
    odd = ((((c[0] * r2 + c[2]) * r2 + c[4]) * r2 + c[6]) * r2 + c[8]) * r2 + c[10]
    power = np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)
    return power * ((odd * r + even) * r2 + r) + (power - 1.0)


@compiled(reorder=False)
def rbf_tile(distances: np.ndarray, rows: np.ndarray, start: int, stop: int, gamma: float) -> np.ndarray:
    """`expm1(-gamma * distances[rows, start:stop])`."""
    tile = np.empty((len(rows), stop - start))
    for a in range(len(rows)):
        source, target = distances[rows[a], start:stop], tile[a]
        for k in range(len(target)):
            target[k] = _expm1(-gamma * source[k])
    return tile


@compiled(reorder=False)
def store_centred(tile: np.ndarray, row_shift: np.ndarray, column_shift: np.ndarray, out: np.ndarray) -> None:
    for a in range(len(tile)):
        source, target, shift = tile[a], out[a], row_shift[a]
        for k in range(len(source)):
            target[k] = source[k] - shift - column_shift[k]


@compiled()
def add_mixed(
    out: np.ndarray,
    matrix: np.ndarray,
    rows: np.ndarray,
    row_places: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_places: np.ndarray,
    column_weights: np.ndarray,
) -> None:
    """Add each entry of `matrix[rows][:, columns]`, times its two weights, at its place in `out`."""
    for a in range(len(rows)):
        source, target, weight = matrix[rows[a]], out[row_places[a]], row_weights[a]
        for b in range(len(columns)):
            target[np.uint64(column_places[b])] += weight * column_weights[b] * source[np.uint64(columns[b])]
