"""Choosing the type of the features: float32, unless it would make different values of a feature equal."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa

AUTO = "auto"
EXACT = 2**24  # float32 holds every whole number up to this one
MOST_LOST = 0.05  # of the differences between a feature's neighbouring values
NOISE = 1e-14  # a smaller relative difference comes from rounding in float64
BLOCKS = 8
BLOCK_ROWS = 32


def sample_blocks(n_rows: int) -> list[slice]:
    """The rows by which features are judged. They lie in blocks, since the rows of one bag differ least."""
    step = max(BLOCK_ROWS, -(-n_rows // BLOCKS))
    return [slice(start, start + BLOCK_ROWS) for start in range(0, n_rows, step)]


def sample_of_table(numbers: "pa.Table") -> np.ndarray:
    """The `sample_blocks` of a table of floats, as a matrix."""
    blocks = [numbers[rows].to_batches() for rows in sample_blocks(numbers.num_rows if numbers.num_columns else 0)]
    matrices = [np.asarray(batch.to_tensor(null_to_nan=True)) for block in blocks for batch in block if len(batch)]
    return np.concatenate(matrices) if matrices else np.empty((0, 0))


def dtype_for(x: np.ndarray, asked: str = AUTO) -> str:
    """The type for features of shape (rows, features): the one that is asked for, or else the narrowest that serves."""
    if asked != AUTO:
        return asked
    if x.ndim != 2 or not x.size or np.can_cast(x.dtype, np.float32):
        return "float32"
    values = np.sort(np.concatenate([x[rows] for rows in sample_blocks(len(x))], dtype=np.float64), axis=0)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = values.astype(np.float32)
        differ = np.diff(values, axis=0) > NOISE * np.abs(values[1:])
    are_lost = differ & (rounded[1:] == rounded[:-1])
    # A large value that is the same throughout the sample may vary elsewhere.
    is_large_constant = ~differ.any(0) & (np.abs(values[0]) >= EXACT)
    return "float64" if (is_large_constant | (are_lost.sum(0) > MOST_LOST * differ.sum(0))).any() else "float32"


def may_have_lost_digits(sample: np.ndarray) -> bool:
    """Whether a sample that was parsed as float32 has values so close, or so large and equal, that it may have."""
    values = np.sort(sample, axis=0)
    with np.errstate(over="ignore", invalid="ignore"):
        gaps = np.diff(values, axis=0)
        are_close = (gaps > 0) & (gaps <= 2 * np.spacing(np.abs(values[1:])))
    are_merged = (gaps == 0) & (np.abs(values[1:]) >= EXACT / 256)
    is_suspect = (are_close.sum(0) > MOST_LOST * (gaps > 0).sum(0)) | (are_merged.sum(0) > len(gaps) / 4)
    return bool(is_suspect.any() or (np.abs(values) >= EXACT).any())
