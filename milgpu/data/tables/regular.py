"""A compiled parser for regular blocks: full rows, plain numbers, no escaped quotes. It gives up on anything else.

pandas is as fast only when it reads a whole file at once, in float64, which takes several times the memory.
"""

import numpy as np
import pandas as pd
import pyarrow as pa

from milgpu.runtime.compiling import compiled

_NEWLINE, _QUOTE, _SPACE, _PLUS, _MINUS, _ZERO, _LOWER_E, _UPPER_E = b'\n" +-0eE'
_POWERS = np.array([float(f"1e{exponent}") for exponent in range(309)])


def parse(block: bytes, delimiter: str, numeric: np.ndarray, decimal: str) -> pd.DataFrame | None:
    """`numeric` says for each column whether it holds numbers. None if the block is not regular."""
    data = np.frombuffer(block if block.endswith(b"\n") else block + b"\n", np.uint8)
    regular, numbers, starts, stops = _parse(data, ord(delimiter), ord(decimal), numeric)
    if not regular:
        return None
    spans = (_gather(data, first, last) for first, last in zip(starts, stops, strict=True))
    texts = (pa.LargeStringArray.from_buffers(numbers.shape[1], *map(pa.py_buffer, buffers)) for buffers in spans)
    values = iter(numbers)
    columns = [next(values) if kind else pd.arrays.ArrowExtensionArray(next(texts)) for kind in numeric]
    return pd.DataFrame(dict(enumerate(columns)), copy=False)


@compiled()
def _is_digit(byte: int) -> bool:
    return (byte >= _ZERO) & (byte <= _ZERO + 9)


@compiled(reorder=False, inline=True)
def _number(data: np.ndarray, at: int, decimal: int) -> tuple[float, int]:
    """The number that begins at `at`, and where it ends; -1 if there is none. It keeps 18 digits."""
    first = data[np.uint64(at)]  # unsigned, to skip the test for a negative index
    sign, at = 1.0 - 2.0 * (first == _MINUS), at + ((first == _MINUS) | (first == _PLUS))
    start, mantissa, exponent = at, 0, 0
    while _is_digit(data[np.uint64(at)]):
        mantissa, at = 10 * mantissa + data[np.uint64(at)] - _ZERO, at + 1
    digits = at - start
    if digits > 18:
        return 0.0, -1
    if data[np.uint64(at)] == decimal:
        start = at = at + 1
        while _is_digit(data[np.uint64(at)]):
            if mantissa < 10**17:
                mantissa, exponent = 10 * mantissa + data[np.uint64(at)] - _ZERO, exponent - 1
            at += 1
        digits += at - start
    if data[at] == _LOWER_E or data[at] == _UPPER_E:
        direction = -1 if data[at + 1] == _MINUS else 1
        at = start = at + 1 + ((data[at + 1] == _MINUS) | (data[at + 1] == _PLUS))
        written = 0
        while _is_digit(data[at]) and written < 1000:
            written, at = 10 * written + data[at] - _ZERO, at + 1
        exponent, digits = exponent + direction * written, digits * (at > start)
    if digits == 0 or abs(exponent) > 280:
        return 0.0, -1
    return sign * (mantissa / _POWERS[-exponent] if exponent < 0 else mantissa * _POWERS[exponent]), at


@compiled(reorder=False)
def _parse(
    data: np.ndarray, delimiter: int, decimal: int, numeric: np.ndarray
) -> tuple[bool, np.ndarray, np.ndarray, np.ndarray]:
    """Numbers and the spans of texts, a row for each column. `data` ends in a newline, at which every scan stops."""
    rows = at = 0
    for k in range(len(data)):
        rows += data[k] == _NEWLINE
    if rows * len(numeric) > len(data):  # too many short or empty lines
        rows = 0
    numbers = np.empty((numeric.sum(), rows))
    bits = numbers.view(np.int64)  # compiled arithmetic may not meet NaN, so it is written as an integer
    starts = np.empty((len(numeric) - len(numbers), rows), np.int64)
    stops = np.empty_like(starts)
    for row in range(rows):
        number = text = 0
        for column in range(len(numeric)):
            end = _NEWLINE if column == len(numeric) - 1 else delimiter
            while data[at] == _SPACE:
                at += 1
            if numeric[column]:
                if data[at] == end:
                    bits[number, row] = 0x7FF8 << 48
                else:
                    numbers[number, row], at = _number(data, at, decimal)
                number += 1
            else:
                quoted = data[at] == _QUOTE
                starts[text, row] = at = at + quoted
                while data[at] != (_QUOTE if quoted else delimiter) and data[at] != _NEWLINE:
                    at += 1
                stops[text, row], text = at, text + 1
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
