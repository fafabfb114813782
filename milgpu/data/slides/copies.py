"""Plain copies of slides, in a folder that the user names. A copy is the bytes of the rows, then their CRC-32."""

import hashlib
import warnings
import zlib
from pathlib import Path

import torch
from torch import Tensor

from milgpu.data.slides.extents import Extents
from milgpu.data.slides.files import SlideFile
from milgpu.runtime.errors import DataWarning
from milgpu.runtime.files import replacing

CRC_BYTES = 4


def copied(slide: SlideFile, folder: Path) -> Extents:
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
    facts = (str(slide.path.resolve()), slide.stamp(), slide.shape, str(slide.dtype), slide.checksum)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _write(path: Path, x: Tensor) -> None:
    rows = x.contiguous().view(torch.uint8).numpy().data
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(rows)
        file.write(zlib.crc32(rows).to_bytes(CRC_BYTES))


def _is_sound(path: Path, n_bytes: int) -> bool:
    content = memoryview(path.read_bytes())
    return content[n_bytes:] == zlib.crc32(content[:n_bytes]).to_bytes(CRC_BYTES)
