"""A compiled parser for regular blocks: full rows, plain numbers, no escaped quotes. It gives up on anything else.

pandas is as fast only when it reads a whole file at once, in float64, which takes several times the memory.
"""

import numpy as np
import pandas as pd
import pyarrow as pa

from milgpu.runtime.compiling import compiled

_NEWLINE, _QUOTE, _SPACE, _PLUS, _MINUS, _ZERO, _LOWER_E, _UPPER_E = b'\n" +-0eE'
_POWERS = np.array([float(f"1e{exponent}") for exponent in range(309)])
_NAN_BITS = 0x7FF8 << 48


def parse(block: bytes, delimiter: str, numeric: np.ndarray, decimal: str) -> pd.DataFrame | None:
    """Parse whole lines of delimited text, if they are regular.

    Parameters
    ----------
    block : bytes
        UTF-8, with bare newlines.
    delimiter : str
        One ASCII character.
    numeric : bool ndarray of shape (columns,)
        Which columns hold numbers. The others are read as text.
    decimal : {".", ","}

    Returns
    -------
    DataFrame of shape (rows, columns), or None if the block is not regular
    """
    data = np.frombuffer(block if block.endswith(b"\n") else block + b"\n", np.uint8)
    regular, numbers, starts, stops = _parse(data, ord(delimiter), ord(decimal), numeric)
    if not regular:
        return None
    columns = {}
    for row, column in enumerate(np.flatnonzero(numeric).tolist()):
        columns[column] = numbers[row]
    for row, column in enumerate(np.flatnonzero(~numeric).tolist()):
        columns[column] = _text_column(data, starts[row], stops[row])
    return pd.DataFrame({column: columns[column] for column in range(len(numeric))}, copy=False)


def _text_column(data: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> pd.arrays.ArrowExtensionArray:
    """The texts `data[start:stop]`, without a Python string for each."""
    offsets, joined = _gather(data, starts, stops)
    texts = pa.LargeStringArray.from_buffers(len(starts), pa.py_buffer(offsets), pa.py_buffer(joined))
    return pd.arrays.ArrowExtensionArray(texts)


@compiled()
def _is_digit(byte: int) -> bool:
    return (byte >= _ZERO) & (byte <= _ZERO + 9)


@compiled(reorder=False, inline=True)
def _number(data: np.ndarray, at: int, decimal: int) -> tuple[float, int]:
    """The number that begins at `at`, and the index after it; that is -1 if there is none. It keeps 18 digits."""
    first = data[np.uint64(at)]  # unsigned, to skip the test for a negative index
    sign = 1.0 - 2.0 * (first == _MINUS)
    at += (first == _MINUS) | (first == _PLUS)

    # The whole part. The value will be sign * mantissa * 10 ** exponent.
    start = at
    mantissa = 0
    exponent = 0
    while _is_digit(data[np.uint64(at)]):
        mantissa = 10 * mantissa + data[np.uint64(at)] - _ZERO
        at += 1
    digits = at - start
    if digits > 18:
        return 0.0, -1

    if data[np.uint64(at)] == decimal:
        at += 1
        start = at
        while _is_digit(data[np.uint64(at)]):
            if mantissa < 10**17:
                mantissa = 10 * mantissa + data[np.uint64(at)] - _ZERO
                exponent -= 1
            at += 1
        digits += at - start

    if data[at] == _LOWER_E or data[at] == _UPPER_E:
        at += 1
        exponent_sign = -1 if data[at] == _MINUS else 1
        at += (data[at] == _MINUS) | (data[at] == _PLUS)
        start = at
        written = 0
        while _is_digit(data[at]) and written < 1000:
            written = 10 * written + data[at] - _ZERO
            at += 1
        if at == start:
            return 0.0, -1
        exponent += exponent_sign * written

    if digits == 0 or abs(exponent) > 280:
        return 0.0, -1
    magnitude = mantissa / _POWERS[-exponent] if exponent < 0 else mantissa * _POWERS[exponent]
    return sign * magnitude, at


@compiled(reorder=False)
def _parse(
    data: np.ndarray, delimiter: int, decimal: int, numeric: np.ndarray
) -> tuple[bool, np.ndarray, np.ndarray, np.ndarray]:
    """Whether `data` is regular; its numbers, (numeric columns, rows); its texts' starts and stops, (others, rows).

    `data` ends in a newline, at which every scan stops.
    """
    rows = 0
    for k in range(len(data)):
        rows += data[k] == _NEWLINE
    if rows * len(numeric) > len(data):  # too many short or empty lines
        rows = 0
    numbers = np.empty((numeric.sum(), rows))
    bits = numbers.view(np.int64)  # compiled arithmetic may not meet NaN, so it is written as an integer
    starts = np.empty((len(numeric) - len(numbers), rows), np.int64)
    stops = np.empty_like(starts)
    at = 0  # the index of the next byte, or -1 after a cell that is not regular
    for row in range(rows):
        number_column = 0
        text_column = 0
        for column in range(len(numeric)):
            end = _NEWLINE if column == len(numeric) - 1 else delimiter
            while data[at] == _SPACE:
                at += 1
            if numeric[column]:
                if data[at] == end:
                    bits[number_column, row] = _NAN_BITS
                else:
                    numbers[number_column, row], at = _number(data, at, decimal)
                number_column += 1
            else:
                quoted = data[at] == _QUOTE
                at += quoted
                starts[text_column, row] = at
                closing = _QUOTE if quoted else delimiter
                while data[at] != closing and data[at] != _NEWLINE:
                    at += 1
                stops[text_column, row] = at
                text_column += 1
                if quoted:
                    at = at + 1 if data[at] == _QUOTE else -1
            if at < 0 or data[at] != end:
                return False, numbers, starts, stops
            at += 1
    return at == len(data), numbers, starts, stops


@compiled()
def _gather(data: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Spans as Arrow lays out strings: offsets, and the bytes end to end."""
    offsets = np.zeros(len(starts) + 1, np.int64)
    joined = np.empty((stops - starts).sum(), np.uint8)
    for row in range(len(starts)):
        offsets[row + 1] = offsets[row] + stops[row] - starts[row]
        for k in range(stops[row] - starts[row]):
            joined[offsets[row] + k] = data[starts[row] + k]
    return offsets, joined
