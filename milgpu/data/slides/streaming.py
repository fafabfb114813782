"""A slide that is read again and again, each time straight into the reader's buffer."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from milgpu.data.slides.arrays import naming_faults
from milgpu.data.slides.copies import copied
from milgpu.data.slides.extents import Extents
from milgpu.data.slides.files import SlideFile, checksum_of_ends


@dataclass
class _Source:
    """What the first `read_into` finds out."""

    extents: Extents | None = None  # None where the file's own library has to read it
    stamp: tuple[int, int] | None = None  # set last, so that another thread sees all or nothing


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
        if self._source.stamp is None:
            self._read_first(out if rows is None else torch.empty(self.shape, dtype=self.dtype))
            if rows is None:
                return
        if self.stamp() != self._source.stamp:
            raise self.changed()
        self._read(self._source.extents, out, rows)

    def _read_first(self, out: Tensor) -> None:
        if self.has_changed():
            raise self.changed()
        stamp = self.stamp()
        extents = self.extents() if self.copy_to is None else copied(self, self.copy_to)
        self._read(extents, out, None)
        if checksum_of_ends(out[:1], out[-1:]) != self.checksum:
            raise self.changed()
        self.check_values(out)
        self._source.extents = extents
        self._source.stamp = stamp

    def _read(self, extents: Extents | None, out: Tensor, rows: np.ndarray | None) -> None:
        if extents is None:
            self.decode_into(out, rows)
            return
        chosen = extents if rows is None else extents.of_rows(rows)
        with naming_faults(chosen.path):
            if not chosen.read_into(out):
                raise EOFError("it ends before its last row")
