"""Compiled loops over tiles and rows of a Gram matrix."""

import math

import numpy as np

from milgpu.runtime.compiling import compiled

_ROUNDER = 1.5 * 2.0**52  # adding it leaves a small number's nearest integer in the low bits
_TAYLOR = tuple(1 / math.factorial(k) for k in range(13, 1, -1))  # 1/13!, ..., 1/2!


@compiled(reorder=False)
def _expm1(x: float) -> float:
    """`exp(x) - 1` for x <= 0, to float64 accuracy. Unlike libm's, it vectorises.

    With `x = k log(2) + r` for an integer k, this is `2^k expm1(r) + 2^k - 1`, and `expm1(r)` is a Taylor series.
    """
    x = max(min(x, 0.0), -40.0)
    rounded = x * (1 / math.log(2)) + _ROUNDER
    r = x - (rounded - _ROUNDER) * math.log(2)
    c = _TAYLOR
    r2 = r * r
    even = ((((c[1] * r2 + c[3]) * r2 + c[5]) * r2 + c[7]) * r2 + c[9]) * r2 + c[11]
    odd = ((((c[0] * r2 + c[2]) * r2 + c[4]) * r2 + c[6]) * r2 + c[8]) * r2 + c[10]
    power = np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)  # 2^k, from its bits
    expm1_r = (odd * r + even) * r2 + r
    return power * expm1_r + (power - 1.0)


@compiled(reorder=False)
def rbf_tile(distances: np.ndarray, rows: np.ndarray, start: int, stop: int, gamma: float) -> np.ndarray:
    """`expm1(-gamma * distances[rows, start:stop])`, of shape `(len(rows), stop - start)`."""
    tile = np.empty((len(rows), stop - start))
    for a in range(len(rows)):
        source = distances[rows[a], start:stop]
        target = tile[a]
        for k in range(len(target)):
            target[k] = _expm1(-gamma * source[k])
    return tile


@compiled(reorder=False)
def store_centred(tile: np.ndarray, row_shift: np.ndarray, column_shift: np.ndarray, out: np.ndarray) -> None:
    """Write `tile - row_shift[:, None] - column_shift` into `out`, which has the shape of `tile` and may be float32."""
    for a in range(len(tile)):
        source = tile[a]
        target = out[a]
        shift = row_shift[a]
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
    """Sum weighted entries of the points' matrix into the matrix of the examples that they belong to.

    Parameters
    ----------
    out : ndarray of shape (row examples, column examples)
        Added to in place.
    matrix : ndarray of shape (points, points), or a tile of it
    rows, row_places, row_weights : ndarray of shape (row points,)
        For each point: its row of `matrix`, the row of `out` that it adds to, and its weight.
    columns, column_places, column_weights : ndarray of shape (column points,)
        The same for columns.
    """
    for a in range(len(rows)):
        source = matrix[rows[a]]
        target = out[row_places[a]]
        weight = row_weights[a]
        for b in range(len(columns)):  # indices are unsigned, to skip the test for a negative one
            target[np.uint64(column_places[b])] += weight * column_weights[b] * source[np.uint64(columns[b])]
