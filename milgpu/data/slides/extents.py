"""Where a slide's rows lie in a file, so that they can be read straight into a buffer.

HDF5 spends more time on each of TRIDENT's one-row chunks than on copying it. But uncompressed chunks follow one another
in the file, with only an index node here and there, so a slide is a few long runs of bytes.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

LONGEST_GAP = 2**14  # bytes between two runs that cost less to read than a second call does
MOST_PARTS = 1024  # buffers in one call of `os.preadv`


@dataclass(frozen=True)
class Extents:
    """Runs of consecutive rows, each of which is consecutive bytes of a file.

    Attributes
    ----------
    path : Path
    first_rows, offsets : int ndarray of shape (runs,)
        Each run's first row, in ascending order from 0, and the byte at which it starts.
    row_bytes : int
    """

    path: Path
    first_rows: np.ndarray
    offsets: np.ndarray
    row_bytes: int

    @classmethod
    def single(cls, path: Path, offset: int, row_bytes: int) -> "Extents":
        """Rows that all follow one another, from the byte `offset`."""
        return cls(path, np.array([0]), np.array([offset]), row_bytes)

    @classmethod
    def merged(cls, path: Path, first_rows: np.ndarray, offsets: np.ndarray, row_bytes: int) -> "Extents":
        """The same as the constructor's, but runs that touch are one."""
        follows = np.diff(offsets) == np.diff(first_rows) * row_bytes
        is_first = np.append(True, ~follows)
        return cls(path, first_rows[is_first], offsets[is_first], row_bytes)

    def of_rows(self, rows: np.ndarray) -> "Extents":
        """The extents of a slide that has only these rows."""
        run = np.searchsorted(self.first_rows, rows, "right") - 1
        offsets = self.offsets[run] + (rows - self.first_rows[run]) * self.row_bytes
        return Extents.merged(self.path, np.arange(len(rows)), offsets, self.row_bytes)

    def read_into(self, out: Tensor) -> bool:
        """Fill a contiguous tensor of shape (rows, features), and say whether the file was long enough."""
        memory = out.view(torch.uint8).numpy().reshape(-1).data
        with self.path.open("rb") as file:
            return all(_fill(parts, file, offset) for offset, parts in self._spans(memory))

    def _spans(self, memory: memoryview) -> Iterator[tuple[int, list[memoryview]]]:
        """Stretches of the file: the byte at which each starts, and where its bytes go. Small gaps go to waste."""
        waste = memoryview(bytearray(LONGEST_GAP))
        edges = [*(self.first_rows * self.row_bytes).tolist(), len(memory)]
        parts: list[memoryview] = []
        first_byte = next_byte = int(self.offsets[0])
        for offset, (start, stop) in zip(self.offsets.tolist(), pairwise(edges), strict=True):
            if len(parts) >= MOST_PARTS or not 0 <= offset - next_byte <= LONGEST_GAP:
                yield first_byte, parts
                parts = []
                first_byte = next_byte = offset
            parts += [waste[: offset - next_byte], memory[start:stop]]
            next_byte = offset + stop - start
        yield first_byte, parts


def _fill(parts: list[memoryview], file: BufferedReader, offset: int) -> bool:
    """Read consecutive bytes into several buffers, and say whether there were enough."""
    n_bytes = sum(map(len, parts))
    if hasattr(os, "preadv") and n_bytes < 2**30:  # Windows lacks it, and one call has a limit
        return os.preadv(file.fileno(), parts, offset) == n_bytes
    file.seek(offset)
    return sum(map(file.readinto, parts)) == n_bytes


def find_extents(path: Path, features: Any) -> Extents | None:
    """The extents of a file's features, or None if its bytes are not those of a tensor, row by row.

    Parameters
    ----------
    path : Path
    features : array of shape (patches, features) or (1, patches, features)
        As the file's own library has opened it.

    Returns
    -------
    Extents or None
    """
    if isinstance(features, Tensor) or features.dtype.kind != "f" or not features.dtype.isnative:
        return None
    row_bytes = features.shape[-1] * features.dtype.itemsize
    if isinstance(features, np.memmap) and features.flags.c_contiguous:
        return Extents.single(path, features.offset, row_bytes)
    return _hdf5_extents(path, features, row_bytes) if isinstance(features, h5py.Dataset) else None


def _hdf5_extents(path: Path, features: h5py.Dataset, row_bytes: int) -> Extents | None:
    is_linked = Path(features.file.filename) != path
    if is_linked or features.file.userblock_size:  # versions of HDF5 disagree on the offsets after a user block
        return None
    if features.chunks is None:
        offset = features.id.get_offset()  # None for data that are virtual, external or compact
        return None if offset is None else Extents.single(path, offset, row_bytes)
    is_filtered = features.id.get_create_plist().get_nfilters() > 0
    if is_filtered or features.chunks[-1] != features.shape[-1]:
        return None
    chunks: list[tuple[int, int]] = []
    features.id.chunk_iter(lambda chunk: chunks.append((chunk.chunk_offset[-2], chunk.byte_offset)))
    first_rows, offsets = np.array(sorted(chunks), np.int64).reshape(-1, 2).T
    # A chunk that was never written is not in the file. And HDF5 misplaces the chunks of some arrays that can grow.
    if not np.array_equal(first_rows, np.arange(0, features.shape[-2], features.chunks[-2])):
        return None
    return Extents.merged(path, first_rows, offsets, row_bytes)
