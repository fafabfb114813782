"""A slide that is read again and again, each time straight into the reader's buffer."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from milgpu.core.lazy import in_pieces
from milgpu.data.slides.arrays import naming_faults
from milgpu.data.slides.copies import copied
from milgpu.data.slides.extents import Extents
from milgpu.data.slides.files import SlideFile, checksum_of_ends


@dataclass
class _Source:
    """What the first reading finds out."""

    extents: Extents | None = None  # None where the file's own library has to read it
    stamp: tuple[int, int] | None = None  # set after those, so that another thread sees both or neither
    is_checked: bool = False


@dataclass(frozen=True)
class StreamedSlide(SlideFile):
    """A `SlideFile` that `LazyBags` can read into a buffer. Its values are checked once, and its stamp each time.

    Attributes
    ----------
    copy_to : Path or None
        The folder of a plain copy, which is then read in place of the file.
    """

    copy_to: Path | None = None
    _source: _Source = field(default_factory=_Source, init=False, repr=False, compare=False)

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
            self.decode_into(x, None)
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
            raise self.changed()
        self.check_values(x)
        self._source.is_checked = True

    def check_unchanged(self) -> None:
        """Raise `InputError` if the file has changed since it was found."""
        self._located()

    def _located(self) -> Extents | None:
        """Where the rows lie, in a file that has not changed."""
        if self._source.stamp is None:
            if self.has_changed():
                raise self.changed()
            stamp = self.stamp()
            self._source.extents = self.extents() if self.copy_to is None else copied(self, self.copy_to)
            self._source.stamp = stamp
        if self.stamp() != self._source.stamp:
            raise self.changed()
        return self._source.extents

    def _read(self, extents: Extents | None, out: Tensor, rows: np.ndarray | None) -> None:
        if extents is None:
            self.decode_into(out, rows)
            return
        chosen = extents if rows is None else extents.of_rows(rows)
        with naming_faults(chosen.path):
            if not chosen.read_into(out):
                raise EOFError("it ends before its last row")
