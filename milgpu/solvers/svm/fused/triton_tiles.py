"""Triton functions that give tiles of a Gram matrix in float32: read from a stored matrix, or computed from points."""

import triton
import triton.language as tl

FEATURES = tl.constexpr(16)  # in one product
FEATURES_IN_TF32 = tl.constexpr(32)
SERIES_BELOW = tl.constexpr(0.35)  # `exp(-t) - 1` loses digits below this t, and seven terms of its series lose none


@triton.jit
def stored_tile(matrix_ptr: tl.tensor, n: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """`K[rows][:, columns]` of an (n, n) matrix, with zeros where an index is outside it."""
    has_row = (rows >= 0) & (rows < n)
    has_column = (columns >= 0) & (columns < n)
    pointers = matrix_ptr + rows.to(tl.int64)[:, None] * n + columns[None, :]
    return tl.load(pointers, mask=has_row[:, None] & has_column[None, :], other=0.0)


@triton.jit
def _expm1_of_minus(t: tl.tensor) -> tl.tensor:
    """`exp(-t) - 1` for t >= 0. Triton's interpreter lacks libdevice's, and so does ROCm."""
    small = tl.minimum(t, SERIES_BELOW)
    series = 1 - small * (1 / 7)
    for k in tl.static_range(6, 1, -1):
        series = 1 - small * (1 / k) * series
    return tl.where(t < SERIES_BELOW, -small * series, tl.exp(-t) - 1)


@triton.jit
def computed_tile(
    x_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    parameters_ptr: tl.tensor,
    n_features: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    degree: tl.constexpr,
    tf32: tl.constexpr,
) -> tl.tensor:
    """`K[rows][:, columns]`, less a constant, for the tensors of `Features` and one problem's parameters.

    An index of -1 stands for the origin.
    """
    at_once: tl.constexpr = FEATURES_IN_TF32 if tf32 else FEATURES
    precision: tl.constexpr = "tf32x3" if tf32 else "ieee"  # one product in TF32 would keep only three digits
    products = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    left_ptr = x_ptr + rows.to(tl.int64)[:, None] * n_features
    right_ptr = x_ptr + columns.to(tl.int64)[None, :] * n_features
    start = 0
    while start < n_features:
        k = start + tl.arange(0, at_once)
        left = tl.load(left_ptr + k[None, :], mask=(rows >= 0)[:, None] & (k < n_features)[None, :], other=0.0)
        right = tl.load(right_ptr + k[:, None], mask=(k < n_features)[:, None] & (columns >= 0)[None, :], other=0.0)
        products = tl.dot(left, right, products, input_precision=precision)
        start += at_once

    gamma = tl.load(parameters_ptr)
    if degree == 0:
        row_norms = tl.load(norms_ptr + rows, mask=rows >= 0, other=0.0)
        column_norms = tl.load(norms_ptr + columns, mask=columns >= 0, other=0.0)
        distances = tl.maximum(row_norms[:, None] + column_norms[None, :] - 2 * products, 0.0)
        # A large gamma would magnify the rounding of a point's distance from itself.
        values = _expm1_of_minus(gamma * tl.where(rows[:, None] == columns[None, :], 0.0, distances))
    else:
        # `(t + coef0)^degree - coef0^degree`, by a recurrence that subtracts nothing.
        coef0 = tl.load(parameters_ptr + 1)
        t = gamma * products
        values = t
        power = coef0
        for _ in tl.static_range(degree - 1):
            values = values * (t + coef0) + power * t
            power *= coef0
    return values
