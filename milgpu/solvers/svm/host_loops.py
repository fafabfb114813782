"""Compiled loops over tiles and rows of a Gram matrix."""

import math

import numpy as np

from milgpu.runtime.compiling import compiled

_ROUNDER = 1.5 * 2.0**52  # adding it leaves a small number's nearest integer in the low bits
_TAYLOR = tuple(1 / math.factorial(k) for k in range(13, 1, -1))  # 1/13!, ..., 1/2!
_STRIP = 32  # rows that are mirrored together, so that whole cache lines are written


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


@compiled(reorder=False)
def centred_rbf(
    distances: np.ndarray, gamma: float, shift: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """A submatrix of the RBF matrix, less the `(n,)` centring term `shift` of each row and column."""
    block = np.empty((len(rows), len(columns)))
    column_shift = shift[columns]
    for a in range(len(rows)):
        source = distances[rows[a]]
        target = block[a]
        row_shift = shift[rows[a]]
        for k in range(len(columns)):
            target[k] = source[np.uint64(columns[k])]  # unsigned, to skip the test for a negative index
        for k in range(len(columns)):
            target[k] = _expm1(-gamma * target[k]) - row_shift - column_shift[k]
    return block


@compiled(reorder=False)
def store_rbf(distances: np.ndarray, gamma: float, shift: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
    """Write the rows `start:stop` of the centred RBF matrix's lower triangle into `out`, and their mirror image.

    `distances` and `out` have shape `(n, n)`, and `shift` is the `(n,)` centring term of each point.
    """
    for first in range(start, stop, _STRIP):
        last = min(first + _STRIP, stop)
        for a in range(first, last):
            source = distances[a, :last]
            target = out[a]
            row_shift = shift[a]
            for k in range(last):
                target[k] = _expm1(-gamma * source[k]) - row_shift - shift[k]
        strip = out[first:last]
        for b in range(first):
            target = out[b, first:last]
            for k in range(len(target)):
                target[k] = strip[k, b]


@compiled()
def _add_strip(strip: np.ndarray, first: int, coef: np.ndarray, result: np.ndarray) -> None:
    """Add to `result` what four rows of a symmetric matrix, left of column `first`, and their mirror image give."""
    r0 = strip[0]
    r1 = strip[1]
    r2 = strip[2]
    r3 = strip[3]
    c0 = coef[first]
    c1 = coef[first + 1]
    c2 = coef[first + 2]
    c3 = coef[first + 3]
    s0 = s1 = s2 = s3 = 0.0
    for k in range(first):
        result[k] += c0 * r0[k] + c1 * r1[k] + c2 * r2[k] + c3 * r3[k]
        s0 += coef[k] * r0[k]
        s1 += coef[k] * r1[k]
        s2 += coef[k] * r2[k]
        s3 += coef[k] * r3[k]
    result[first] += s0
    result[first + 1] += s1
    result[first + 2] += s2
    result[first + 3] += s3


@compiled(reorder=False)
def rbf_product(
    distances: np.ndarray, gamma: float, offset: float, coef: np.ndarray, start: int, stop: int
) -> np.ndarray:
    """The part of `coef @ K` that is due to the rows `start:stop` of K's lower triangle and to their mirror image.

    K is `expm1(-gamma * distances) + offset`, of shape `(n, n)`. `coef` and the result have shape `(problems, n)`.
    """
    result = np.zeros_like(coef)
    strip = np.zeros((4, stop))
    for first in range(start, stop, 4):
        last = min(first + 4, stop)
        for a in range(first, last):
            source = distances[a, :last]
            target = strip[a - first]
            for k in range(last):
                target[k] = _expm1(-gamma * source[k]) + offset
        is_whole = last - first == 4
        for p in range(len(coef)):
            if is_whole:
                _add_strip(strip, first, coef[p], result[p])
            for a in range(first, last):  # the block on the diagonal, and all of a last strip that is not whole
                for k in range(first if is_whole else 0, last):
                    result[p, k] += coef[p, a] * strip[a - first, k]
                    if k < first:
                        result[p, a] += coef[p, k] * strip[a - first, k]
    return result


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


@compiled()
def mix_whole(out: np.ndarray, matrix: np.ndarray, points: np.ndarray, places: np.ndarray, weights: np.ndarray) -> None:
    """`add_mixed` for all the examples. Whole rows are mixed first, which reads the points' matrix in order."""
    order = np.argsort(places, kind="mergesort")
    # The members of one example after another. Unsigned indices spare the check for negative ones.
    members = points[order].astype(np.uint32)
    shares = weights[order].astype(np.float32)
    starts = np.searchsorted(places[order], np.arange(len(out) + 1)).astype(np.uint32)
    mixed = np.empty(matrix.shape[1], np.float32)
    for example in range(len(out)):
        mixed[:] = 0
        for member in range(starts[example], starts[example + 1]):
            row = matrix[members[member]]
            for column in range(len(mixed)):
                mixed[column] += shares[member] * row[column]
        for other in range(len(out)):
            first = starts[other]
            end = starts[other + 1]
            if end - first == 1:  # as most are
                out[example, other] = shares[first] * mixed[members[first]]
            else:
                for member in range(first, end):
                    out[example, other] += shares[member] * mixed[members[member]]
