"""An image or a whole slide, from which squares are read. Coordinates are pixels at the full resolution."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from milgpu.data.raw.common import optional
from milgpu.runtime.errors import InputError

IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")
SLIDES = (".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide", ".czi")
BLOCK = 1024  # pixels along the side of the most that is read at once for an overview
WHITE = (255, 255, 255)


class Picture(ABC):
    """Pixels in RGB. What lies outside, or is transparent, is white.

    Attributes
    ----------
    width, height : int
    is_slide : bool
    mpp : float or None
        Micrometres to a pixel, if a slide says.
    """

    width: int
    height: int
    is_slide = False
    mpp: float | None = None

    @abstractmethod
    def square(self, x: int, y: int, side: int, pixels: int) -> Image.Image:
        """The square with this top left corner and side, resized to `pixels`."""

    @abstractmethod
    def overview(self, most: int) -> Image.Image:
        """All of it, shrunk until neither side is longer than `most`."""

    def _shrunk(self, most: int) -> tuple[int, int]:
        factor = max(1.0, self.width / most, self.height / most)
        return max(1, round(self.width / factor)), max(1, round(self.height / factor))


class _Plain(Picture):
    """An image that Pillow holds whole, turned upright as its EXIF tag says."""

    def __init__(self, path: Path) -> None:
        with Image.open(path) as file:
            if file.format == "TIFF" and sum(page.size == file.size for page in _pages(path)) > 1:
                raise InputError("it is a stack of several pages; save one page, in RGB or in grey")
            had_16_bits = ";16" in str([file.mode, file.tile])  # of which the upper 8 are kept
            self.image = _as_rgb(ImageOps.exif_transpose(file))
        if had_16_bits and np.asarray(self.image).max() < 2**4:
            raise InputError("it uses at most 12 of its 16 bits, so its range is unknown; scale it to 8 or 16")
        self.width, self.height = self.image.size

    def square(self, x: int, y: int, side: int, pixels: int) -> Image.Image:
        square = Image.new("RGB", (side, side), WHITE)
        square.paste(self.image, (-x, -y))
        return square.resize((pixels, pixels), Image.Resampling.BICUBIC)

    def overview(self, most: int) -> Image.Image:
        return self.image.resize(self._shrunk(most), Image.Resampling.BOX)


class _Slide(Picture):
    """A slide that OpenSlide reads a part at a time."""

    is_slide = True

    def __init__(self, slide: Any) -> None:
        self.slide = slide
        self.width, self.height = slide.dimensions
        self.mpp = float(slide.properties.get("openslide.mpp-x", 0)) or None

    def square(self, x: int, y: int, side: int, pixels: int) -> Image.Image:
        level = self.slide.get_best_level_for_downsample(1.01 * side / pixels)  # a level's factor is seldom whole
        read = max(1, round(side / self.slide.level_downsamples[level]))
        square = _as_rgb(self.slide.read_region((x, y), level, (read, read)))
        return square.resize((pixels, pixels), Image.Resampling.BICUBIC)

    def overview(self, most: int) -> Image.Image:
        """It is put together from blocks, since a slide need not have a small level."""
        overview = Image.new("RGB", self._shrunk(most))
        factor = max(self.width / overview.width, self.height / overview.height)
        level = self.slide.get_best_level_for_downsample(factor)
        step = max(1, int(BLOCK * self.slide.level_downsamples[level] / factor))
        for top in range(0, overview.height, step):
            for left in range(0, overview.width, step):
                block = self.square(round(left * factor), round(top * factor), math.ceil(step * factor), step)
                overview.paste(block, (left, top))
        return overview


def _pages(path: Path) -> Iterator[Image.Image]:
    with Image.open(path) as file:
        yield from ImageSequence.Iterator(file)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip it at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InputError("its pixels have 32 bits, and so no known range; save it with 8 or 16")
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, WHITE), image.convert("RGBA")).convert("RGB")


@contextmanager
def open_picture(path: Path) -> Iterator[Picture]:
    """A context with the picture in a file, in which a failure to read it is an `InputError`."""
    if not _is_slide(path):
        try:
            plain = _Plain(path)
        except InputError:
            raise
        except (OSError, SyntaxError, TypeError, ValueError, EOFError, Image.DecompressionBombError) as error:
            raise InputError(f"it cannot be read as an image ({error})") from error
        yield plain
        return
    openslide = optional("openslide", "images")
    try:
        with openslide.OpenSlide(path) as slide:
            yield _Slide(slide)
    except openslide.OpenSlideError as error:
        raise InputError(f"it cannot be read as a slide ({error})") from error


def _is_slide(path: Path) -> bool:
    if path.suffix.lower() in (".tif", ".tiff"):
        return optional("openslide", "images").OpenSlide.detect_format(path) is not None
    return path.suffix.lower() in SLIDES
