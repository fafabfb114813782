"""One slide's file of features, which is read again and again, each time straight into the reader's buffer.

HDF5 spends more time on each of TRIDENT's one-row chunks than on copying it. But uncompressed chunks follow one another
in the file, with only an index node here and there, so a slide is a few long runs of bytes: its extents.

A slide may be read from a plain copy, in a folder that the user names. A copy is the rows' bytes, then their CRC-32.
"""

import hashlib
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BufferedReader
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.lazy import in_pieces
from milgpu.data.slides.arrays import find_features, naming_faults, opened
from milgpu.runtime.errors import DataWarning, InputError
from milgpu.runtime.files import replacing

LONGEST_GAP = 2**14  # bytes between two runs that cost less to read than a second call does
MOST_PARTS = 1024  # buffers in one call of `os.preadv`
CRC_BYTES = 4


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


@dataclass
class _FirstReading:
    """What the first reading finds out."""

    extents: Extents | None = None  # None where the file's own library has to read it
    is_located: bool = False  # set after those, so that another thread sees both or neither
    is_checked: bool = False


@dataclass(frozen=True)
class SlideFile:
    """One slide's file of features, which is read on demand. Its values are checked once, and its stamp each time.

    Attributes
    ----------
    path : Path
    shape : (patches, features)
    checksum : int
        Of the first and the last row.
    dtype : torch.dtype
        Of the tensor that `read` gives.
    array : str or None
        The name of the features in the file, if it is not a usual one.
    surveyed : (int, int)
        The file's `stamp_of` when it was found. A file that has another by now is not read.
    copy_to : Path or None
        The folder of a plain copy, which is then read in place of the file.
    """

    path: Path
    shape: tuple[int, int]
    checksum: int
    dtype: torch.dtype
    array: str | None
    surveyed: tuple[int, int] = field(compare=False)
    copy_to: Path | None = None
    _source: _FirstReading = field(default_factory=_FirstReading, init=False, repr=False, compare=False)

    def read(self) -> Tensor:
        """Read the features, as a float tensor of shape (patches, features)."""
        with self._features() as features:
            x = as_tensor(features, slice(None), self.dtype)
        self.check_values(x)
        return x

    def read_into(self, out: Tensor, rows: np.ndarray | None = None) -> None:
        """Fill a contiguous tensor of the slide's `dtype` with all its rows, or with those that `rows` names."""
        extents = self._located()
        if rows is not None and not self._source.is_checked:
            self.read_into(torch.empty(self.shape, dtype=self.dtype))
        self._read(extents, out, rows)
        self.check_once(out)

    def pieces(self, buffer: Tensor) -> Iterator[Tensor]:
        """Fill the first rows of a contiguous buffer with the slide's next rows and yield them. None is checked."""
        extents = self._located()
        n_patches = self.shape[0]
        if extents is None:  # the file's own library would decode all of it for each piece
            x = torch.empty(self.shape, dtype=self.dtype)
            self._decode_into(x, None)
            yield from in_pieces(x, buffer)
            return
        for first in range(0, n_patches, len(buffer)):
            piece = buffer[: n_patches - first]
            self._read(extents, piece, np.arange(first, first + len(piece)))
            yield piece

    def check_once(self, x: Tensor) -> None:
        """Raise `InputError` unless all the slide's rows, on any device, are finite and those that were surveyed."""
        if self._source.is_checked:
            return
        if checksum_of_ends(x[:1], x[-1:]) != self.checksum:
            raise self._changed()
        self.check_values(x)
        self._source.is_checked = True

    def check_unchanged(self) -> None:
        """Raise `InputError` if the file has changed since it was found."""
        if stamp_of(self.path) != self.surveyed:
            raise self._changed()

    def _located(self) -> Extents | None:
        """Where the rows lie, in a file that has not changed."""
        self.check_unchanged()
        if not self._source.is_located:
            self._source.extents = self.extents() if self.copy_to is None else _copied(self, self.copy_to)
            self._source.is_located = True
            self.check_unchanged()
        return self._source.extents

    def extents(self) -> Extents | None:
        """Where the rows lie in the file, if they can be read as they are."""
        with self._features() as features:
            return find_extents(self.path, features)

    def _read(self, extents: Extents | None, out: Tensor, rows: np.ndarray | None) -> None:
        if extents is None:
            self._decode_into(out, rows)
            return
        chosen = extents if rows is None else extents.of_rows(rows)
        with naming_faults(chosen.path):
            if not chosen.read_into(out):
                raise EOFError("it ends before its last row")

    def _decode_into(self, out: Tensor, rows: np.ndarray | None) -> None:
        """Fill `out` with all the rows, or with some, through the file's own library. No value is checked."""
        with self._features() as features:
            if isinstance(features, Tensor):  # it is mapped into memory, so only the rows that are copied are read
                x = features.detach().reshape(self.shape)
            else:
                x = as_tensor(features, slice(None), self.dtype)
            out.copy_(x if rows is None else x[rows])

    def warn_if_changed(self) -> None:
        """Warn of a changed file, for a reader that holds its old features."""
        if not self.path.exists() or stamp_of(self.path) != self.surveyed:
            message = f"{self.path.name} has changed since it was read; its earlier features are used"
            warnings.warn(message, DataWarning, stacklevel=2)

    def check_values(self, x: Tensor) -> None:
        """Raise `InputError` if one of the slide's features is not finite."""
        Bags(x, [len(x)], ids=[self.path.stem])

    def _changed(self) -> InputError:
        """The error for a file that is no longer the one that was surveyed."""
        return InputError(f"{self.path.name} has changed since the run began; start it again")

    @contextmanager
    def _features(self) -> Iterator[Any]:
        with opened(self.path) as content:
            features = find_features(self.path, content, self.array)
            if tuple(features.shape) not in (self.shape, (1, *self.shape)):
                raise self._changed()
            yield features
        self.check_unchanged()  # last, since it may change while it is read


def stamp_of(path: Path) -> tuple[int, int]:
    """A file's size, and the time of its last change."""
    with naming_faults(path):
        status = path.stat()
    return status.st_size, status.st_mtime_ns


def checksum_of_ends(first: Tensor, last: Tensor) -> int:
    """A slide's checksum, from its first and its last row, each of shape (1, features)."""
    return zlib.crc32(torch.cat([first, last]).double().cpu().numpy().tobytes())


def as_tensor(features: Any, rows: slice, of_integers: torch.dtype = torch.float32) -> Tensor:
    """Some rows as a float tensor that owns its memory, and so outlives the file's memory map.

    Floats keep their type, and integers take the type `of_integers`.
    """
    part = features[0, rows] if len(features.shape) == 3 else features[rows]
    if isinstance(part, Tensor):
        dtype = part.dtype if part.is_floating_point() else of_integers
        return part.detach().to(dtype, copy=True)
    native = part.dtype.newbyteorder("=") if part.dtype.kind == "f" else f"f{of_integers.itemsize}"
    return torch.from_numpy(np.require(part, native, ["C_CONTIGUOUS", "WRITEABLE", "OWNDATA", "ENSUREARRAY"]))


def _copied(slide: SlideFile, folder: Path) -> Extents:
    """The extents of a slide's copy, which is made unless the folder has a sound one of the source as it is now."""
    path = folder / f"{slide.path.stem}.{_version(slide)}.rows"
    n_patches, n_features = slide.shape
    row_bytes = n_features * slide.dtype.itemsize
    if not path.exists():
        _write(path, slide.read())
    elif not _is_sound(path, n_patches * row_bytes):
        warnings.warn(f"the copy {path} is damaged, and is made again", DataWarning, stacklevel=2)
        _write(path, slide.read())
    return Extents.single(path, 0, row_bytes)


def _version(slide: SlideFile) -> str:
    """Sixteen hexadecimal digits, which change if the source does."""
    facts = (str(slide.path.resolve()), slide.surveyed, slide.shape, str(slide.dtype), slide.checksum)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _write(path: Path, x: Tensor) -> None:
    rows = x.contiguous().view(torch.uint8).numpy().data
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(rows)
        file.write(zlib.crc32(rows).to_bytes(CRC_BYTES))


def _is_sound(path: Path, n_bytes: int) -> bool:
    content = memoryview(path.read_bytes())
    return content[n_bytes:] == zlib.crc32(content[:n_bytes]).to_bytes(CRC_BYTES)
