"""A generated whole slide of any size, as a small file: a tiled TIFF whose tiles are all one of two."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np

TILE = 256
GLASS = (243, 243, 243)
TISSUE = (190, 110, 170)


def has_tissue(width: int, height: int) -> np.ndarray:
    """A mask of the tiles, of shape (rows, columns): an ellipse, up and to the left of the middle."""
    rows, columns = np.mgrid[: height // TILE, : width // TILE] + 0.5
    return (rows * TILE / height - 0.4) ** 2 + (columns * TILE / width - 0.35) ** 2 < 0.3**2


def write_slide(path: Path, width: int, height: int, mpp: float = 0.25, jpeg_levels: int = 0) -> None:
    """Write a file that OpenSlide takes for an Aperio slide. The sides are multiples of `TILE`.

    It has one level of plain colours; or so many `jpeg_levels`, each a quarter as wide as the last, of grainy tissue.
    """
    if jpeg_levels:
        grain = np.random.default_rng(0).normal(0, 25, (TILE // 2, TILE // 2, 3)).repeat(2, 0).repeat(2, 1)
        glass, tissue = _jpeg(GLASS + 0 * grain), _jpeg(TISSUE + grain)
    else:
        glass, tissue = (zlib.compress(bytes(colour) * TILE**2) for colour in (GLASS, TISSUE))
    description = f"Aperio Image Library\n|MPP = {mpp}\0".encode()
    content = bytearray(b"II*\0" + bytes(4))
    link = 4  # where the place of the next directory goes

    def added(part: bytes) -> int:
        content.extend(part)
        return len(content) - len(part)

    of_glass, of_tissue, of_description, of_bits = map(added, [glass, tissue, description, struct.pack("<3H", 8, 8, 8)])
    short, long, text = 3, 4, 2
    for level in range(jpeg_levels or 1):
        mask = has_tissue(width >> 2 * level, height >> 2 * level).ravel()
        tags = [  # each has its number, its type, its count, and its value or where that lies
            (256, long, 1, width >> 2 * level),
            (257, long, 1, height >> 2 * level),
            (258, short, 3, of_bits),
            (259, short, 1, 7 if jpeg_levels else 8),  # JPEG or deflate
            (262, short, 1, 6 if jpeg_levels else 2),  # YCbCr or RGB
            (270, text, len(description), of_description),
            (277, short, 1, 3),
            (284, short, 1, 1),
            (322, long, 1, TILE),
            (323, long, 1, TILE),
            (324, long, len(mask), added(np.where(mask, of_tissue, of_glass).astype("<u4").tobytes())),
            (325, long, len(mask), added(np.where(mask, len(tissue), len(glass)).astype("<u4").tobytes())),
        ]
        directory = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *tag) for tag in tags) + bytes(4)
        struct.pack_into("<I", content, link, added(directory))
        link = len(content) - 4
    path.write_bytes(content)


def _jpeg(pixels: np.ndarray) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=80)
    return file.getvalue()
