"""A generated whole slide of any size, as a small file: a tiled TIFF whose tiles are all one of two."""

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


def write_slide(path: Path, width: int, height: int, mpp: float = 0.25) -> None:
    """Write it with one level, which OpenSlide takes for an Aperio slide. The sides are multiples of `TILE`."""
    glass, tissue = (zlib.compress(bytes(colour) * TILE**2) for colour in (GLASS, TISSUE))
    description = f"Aperio Image Library\n|MPP = {mpp}\0".encode()
    mask = has_tissue(width, height).ravel()
    offsets = np.where(mask, 8 + len(glass), 8).astype("<u4").tobytes()
    sizes = np.where(mask, len(tissue), len(glass)).astype("<u4").tobytes()
    parts = [glass, tissue, description, struct.pack("<3H", 8, 8, 8), offsets, sizes]
    starts = (8 + np.cumsum([0, *map(len, parts)])).tolist()
    short, long, text = 3, 4, 2
    tags = [  # each has its number, its type, its count, and its value or where that lies
        (256, long, 1, width),
        (257, long, 1, height),
        (258, short, 3, starts[3]),
        (259, short, 1, 8),  # deflate
        (262, short, 1, 2),  # RGB
        (270, text, len(description), starts[2]),
        (277, short, 1, 3),
        (284, short, 1, 1),
        (322, long, 1, TILE),
        (323, long, 1, TILE),
        (324, long, len(mask), starts[4]),
        (325, long, len(mask), starts[5]),
    ]
    directory = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *tag) for tag in tags) + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", starts[-1]) + b"".join(parts) + directory)
