"""One slide's file of features."""

import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.origins import Tiling
from milgpu.data.digits import EXACT
from milgpu.data.slides.arrays import find_features, naming_faults, opened
from milgpu.data.slides.extents import Extents, find_extents
from milgpu.data.slides.sidecars import encoder_of, extraction_of, per_patch, tiling_of
from milgpu.runtime.errors import DataWarning, InputError
from milgpu.runtime.limits import check_fits


@dataclass(frozen=True)
class SlideFile:
    """One slide's file of features, which is read on demand.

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
    surveyed : (int, int) or None
        The file's `stamp` when it was found. A file that has another by now is not read.
    """

    path: Path
    shape: tuple[int, int]
    checksum: int
    dtype: torch.dtype = torch.float32
    array: str | None = field(default=None, kw_only=True)
    surveyed: tuple[int, int] | None = field(default=None, kw_only=True, compare=False)

    def read(self) -> Tensor:
        """Read the features, as a float tensor of shape (patches, features)."""
        with self._features() as features:
            x = _rows(features, slice(None), self.dtype)
        self.check_values(x)
        return x

    def decode_into(self, out: Tensor, rows: np.ndarray | None) -> None:
        """Fill `out` with all the rows, or with some, through the file's own library. No value is checked."""
        with self._features() as features:
            if isinstance(features, Tensor):  # it is mapped into memory, so only the rows that are copied are read
                x = features.detach().reshape(self.shape)
            else:
                x = _rows(features, slice(None), self.dtype)
            out.copy_(x if rows is None else x[rows])

    def extents(self) -> Extents | None:
        """Where the rows lie in the file, if they can be read as they are."""
        with self._features() as features:
            return find_extents(self.path, features)

    def stamp(self) -> tuple[int, int]:
        """The file's size, and the time of its last change."""
        return _stamp(self.path)

    def has_changed(self) -> bool:
        """Whether the file's stamp is no longer the one that was surveyed."""
        return self.surveyed is not None and self.stamp() != self.surveyed

    def warn_if_changed(self) -> None:
        """Warn of a changed file, for a reader that holds its old features."""
        if not self.path.exists() or self.has_changed():
            message = f"{self.path.name} has changed since it was read; its earlier features are used"
            warnings.warn(message, DataWarning, stacklevel=2)

    def check_values(self, x: Tensor) -> None:
        """Raise `InputError` if one of the slide's features is not finite."""
        Bags(x, [len(x)], ids=[self.path.stem])

    def changed(self) -> InputError:
        """The error for a file that is no longer the one that was surveyed."""
        return InputError(f"{self.path.name} has changed since the run began; start it again")

    @contextmanager
    def _features(self) -> Iterator[Any]:
        with opened(self.path) as content:
            features = find_features(self.path, content, self.array)
            if tuple(features.shape) not in (self.shape, (1, *self.shape)):
                raise self.changed()
            yield features
        if self.has_changed():  # checked last, since it may change while it is read
            raise self.changed()


class Survey(NamedTuple):
    """What a slide's file and its sidecars hold, but for the features themselves."""

    slide: SlideFile | None  # None for a slide without patches
    coords: np.ndarray | None = None
    instance_labels: np.ndarray | None = None
    encoder: str = ""
    tiling: Tiling | None = None
    extraction: dict[str, Any] | None = None


def survey(
    path: Path, features: str | None = None, coords: str | None = None, instance_label: str | None = None
) -> Survey:
    """Check a slide's file and find its shape, from two rows of its features. The other arguments name arrays."""
    stamp = _stamp(path)
    with opened(path) as content:
        x = find_features(path, content, features)
        shape = tuple(x.shape)
        if len(shape) == 3 and shape[0] == 1:  # a batch of one slide
            shape = shape[1:]
        if shape and shape[0] == 0:
            return Survey(None)
        if len(shape) == 1:
            raise InputError(f"{path.name} holds one vector for the whole slide, not one for each patch")
        if len(shape) != 2 or 0 in shape:
            raise InputError(f"{path.name} holds an array of shape {shape}; expected (patches, features)")
        check_fits(path.name, shape, 4)
        n_patches, n_features = shape
        ends = [slice(0, 1), slice(n_patches - 1, None)]
        first, last = (_rows(x, rows) for rows in ends)
        if torch.cat([first, last]).double().abs().max() >= EXACT:
            first, last = (_rows(x, rows, torch.float64) for rows in ends)
        checksum = checksum_of_ends(first, last)
        return Survey(
            SlideFile(path, (n_patches, n_features), checksum, first.dtype, array=features, surveyed=stamp),
            per_patch(path, content, "coords", coords, n_patches),
            per_patch(path, content, "instance_label", instance_label, n_patches),
            encoder_of(content, x),
            tiling_of(path, content),
            extraction_of(content),
        )


def _stamp(path: Path) -> tuple[int, int]:
    with naming_faults(path):
        status = path.stat()
    return status.st_size, status.st_mtime_ns


def checksum_of_ends(first: Tensor, last: Tensor) -> int:
    """A slide's checksum, from its first and its last row, each of shape (1, features)."""
    return zlib.crc32(torch.cat([first, last]).double().cpu().numpy().tobytes())


def _rows(features: Any, rows: slice, of_integers: torch.dtype = torch.float32) -> Tensor:
    """Some rows as a float tensor that owns its memory, and so outlives the file's memory map.

    Floats keep their type, and integers take the type `of_integers`.
    """
    part = features[0, rows] if len(features.shape) == 3 else features[rows]
    if isinstance(part, Tensor):
        dtype = part.dtype if part.is_floating_point() else of_integers
        return part.detach().to(dtype, copy=True)
    native = part.dtype.newbyteorder("=") if part.dtype.kind == "f" else f"f{of_integers.itemsize}"
    return torch.from_numpy(np.require(part, native, ["C_CONTIGUOUS", "WRITEABLE", "OWNDATA", "ENSUREARRAY"]))
