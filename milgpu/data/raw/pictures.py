"""An image or a whole slide, from which tiles are read. Coordinates are pixels at the full resolution."""

import math
import struct
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from milgpu.data.raw.common import optional
from milgpu.data.raw.headers import Header, Tag, has_16_bits, image_header, only_plane, slide_header, stated_bits
from milgpu.runtime.errors import InputError

TIFFS = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff")  # slides if they are in tiles
IMAGES = (".png", ".jpg", ".jpeg", ".jfif", ".jp2", ".bmp", ".gif", ".webp", ".ppm", ".pgm", *TIFFS)
SLIDES = (".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide", ".czi", ".dcm")
BLOCK = 1024  # pixels along the side of the most that is read at once for an overview
LONGEST_SIDE = 2**14  # of the largest square that is held in memory, which takes 1 GB
DIM = 64  # the brightest byte of an image that uses 14 of its 16 bits
WHITE = (255, 255, 255)

Size = tuple[int, int]  # width and height


class Picture(ABC):
    """Pixels in RGB. What lies outside, or is transparent, is white.

    Attributes
    ----------
    width, height : int
    is_stretched : bool
        Whether it uses only some of its 16 bits, whose range has been stretched to that of a byte.
    bits_used : int or None
        For a picture of 16 bits: 16 if its file says so, and else the fewest of 12, 14 and 16 that hold its brightest
        pixel. None if it is stretched, or uses more bits than its file says.
    """

    width: int
    height: int
    is_stretched = False
    bits_used: int | None = None

    @abstractmethod
    def tile(self, x: int, y: int, size: Size, pixels: int) -> Image.Image:
        """The rectangle with this top left corner and size, resized to a square of `pixels`."""

    @abstractmethod
    def overview(self, most: int) -> Image.Image:
        """All of it, shrunk until neither side is longer than `most`."""

    def _shrunk(self, most: int) -> Size:
        factor = max(1.0, self.width / most, self.height / most)
        return max(1, round(self.width / factor)), max(1, round(self.height / factor))


class _Plain(Picture):
    """An image that Pillow holds whole, turned upright as its EXIF tag says."""

    def __init__(self, path: Path) -> None:
        with _image_file(path) as file:
            tags = only_plane(path) if file.format == "TIFF" else {}
            had_16_bits = ";16" in str([file.mode, file.tile])  # of which the upper 8 are kept
            ImageOps.exif_transpose(file, in_place=True)
            self.image = _in_bytes(file)
            bits = stated_bits(tags)
            if bits and bits < 16 and np.max(self.image.getextrema()) < 2 ** (bits - 8):  # else it says too few
                self._stretch(path, file, tags, bits)
        if had_16_bits and not self.is_stretched:
            self.bits_used = _bits_used(self.image, bits)
        self.width, self.height = self.image.size

    def _stretch(self, path: Path, file: Image.Image, tags: Mapping[int, Any], bits: int) -> None:
        if file.mode.startswith("I;16"):
            samples = np.asarray(file)
        elif file.mode == "RGB" and tags.get(Tag.PlanarConfiguration, 1) == 1:
            samples = np.asarray(file).astype(np.uint16) << 8 | _lower_bytes(path)
        else:
            return
        self.image = Image.fromarray((samples >> (bits - 8)).astype(np.uint8))
        self.is_stretched = True

    def tile(self, x: int, y: int, size: Size, pixels: int) -> Image.Image:
        _check_held(size)
        tile = Image.new(self.image.mode, size, "white")
        tile.paste(self.image, (-x, -y))
        return tile.resize((pixels, pixels), Image.Resampling.BICUBIC).convert("RGB")

    def overview(self, most: int) -> Image.Image:
        return self.image.resize(self._shrunk(most), Image.Resampling.BOX).convert("RGB")


class _Slide(Picture):
    """A slide that OpenSlide reads a part at a time."""

    def __init__(self, slide: Any) -> None:
        self.slide = slide
        self.width, self.height = slide.dimensions

    def tile(self, x: int, y: int, size: Size, pixels: int) -> Image.Image:
        level = self.slide.get_best_level_for_downsample(1.01 * min(size) / pixels)  # a level's factor is seldom whole
        width, height = (max(1, round(side / self.slide.level_downsamples[level])) for side in size)
        _check_held((width, height))
        tile = _in_bytes(self.slide.read_region((x, y), level, (width, height)))
        return tile.resize((pixels, pixels), Image.Resampling.BICUBIC)

    def overview(self, most: int) -> Image.Image:
        """It is put together from blocks, since a slide need not have a small level."""
        overview = Image.new("RGB", self._shrunk(most))
        factor = max(self.width / overview.width, self.height / overview.height)
        level = self.slide.get_best_level_for_downsample(factor)
        step = max(1, int(BLOCK * self.slide.level_downsamples[level] / factor))
        side = math.ceil(step * factor)
        for top in range(0, overview.height, step):
            for left in range(0, overview.width, step):
                block = self.tile(round(left * factor), round(top * factor), (side, side), step)
                overview.paste(block, (left, top))
        return overview


def _check_held(size: Size) -> None:
    if max(size) > LONGEST_SIDE:
        raise InputError(f"a tile would be {max(size):,} pixels long, and the limit is {LONGEST_SIDE:,}; lower tile")


def _bits_used(upper_bytes: Image.Image, stated: int | None) -> int | None:
    brightest = np.max(upper_bytes.getextrema())
    if stated != 16 and brightest <= DIM:
        return 12 if brightest <= DIM // 4 else 14
    return 16 if stated in (None, 16) else None


class BitDepth:
    """Whether the dark images of a cohort have 16 bits and are dim, or have fewer and so no known range.

    Attributes
    ----------
    dim : list of str
        The names of those that were taken to be dim.
    """

    def __init__(self, cohort: Sequence[Path]) -> None:
        self._cohort = cohort
        self.dim: list[str] = []

    def check(self, picture: Picture, name: str) -> None:
        """Refuse a picture that uses only some of its 16 bits, unless another of the cohort uses all."""
        if picture.bits_used in (None, 16):
            return
        if not self._is_16:
            fault = f"it uses at most {picture.bits_used} of its 16 bits, so its range is unknown"
            raise InputError(f"{fault}; scale it to 8 bits or to all 16")
        self.dim.append(name)

    @cached_property
    def _is_16(self) -> bool:
        for path in self._cohort:
            with suppress(InputError), open_picture(path) as picture:  # a fault is reported when its turn comes
                if picture.bits_used == 16:
                    return True
        return False


def _in_bytes(image: Image.Image) -> Image.Image:
    """In RGB or in grey, over white. An image that is so already is not copied."""
    if image.mode.startswith("I;16"):  # Pillow would clip it at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InputError("its pixels have 32 bits, and so no known range; save it with 8 or 16")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, WHITE), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def _lower_bytes(path: Path) -> np.ndarray:
    """Pillow keeps the upper bytes of an RGB TIFF of 16 bits. Told the other byte order, it keeps the lower ones."""
    other = {"RGB;16L": "RGB;16B", "RGB;16B": "RGB;16L"}
    other["RGB;16N"] = other["RGB;16L" if sys.byteorder == "little" else "RGB;16B"]
    with _image_file(path) as file:
        for number, part in enumerate(file.tile):
            order, *rest = part[3]
            swapped = (*part[:3], (other[order], *rest))
            file.tile[number] = getattr(part, "_make", tuple)(swapped)  # a named tuple from Pillow 11 on
        return np.asarray(ImageOps.exif_transpose(file))


@contextmanager
def open_picture(path: Path) -> Iterator[Picture]:
    """A context with the picture in a file, in which a failure to read it is an `InputError`."""
    if not _is_slide(path):
        yield _Plain(path)
        return
    with slide_file(path) as slide:
        # A scanner's own format shows one plane. Of any other TIFF, OpenSlide would show the first page's upper bytes.
        tags = only_plane(path) if slide.properties["openslide.vendor"] == "generic-tiff" else {}
        picture: Picture = _Slide(slide)
        bits = stated_bits(tags)
        if bits and bits < 16 and picture.width * picture.height <= LONGEST_SIDE**2:
            picture = _Plain(path)
        elif has_16_bits(tags):
            picture.bits_used = _bits_used(picture.overview(BLOCK), bits)
        yield picture


def read_header(path: Path) -> Header:
    """What a file says of its image, whose pixels are not read."""
    if _is_slide(path):
        with slide_file(path) as slide:
            return slide_header(slide.properties)
    with _image_file(path) as file:
        has_tags = file.format == "TIFF" or "exif" in file.info  # to look for any later ones, Pillow would read it all
        return image_header(file.getexif() if has_tags else {}, file.info.get("dpi"))


@contextmanager
def slide_file(path: Path) -> Iterator[Any]:
    """A context with an `OpenSlide`, in which a failure to read it is an `InputError`."""
    openslide = optional("openslide", "images")
    try:
        with openslide.OpenSlide(path) as slide:
            yield slide
    except openslide.OpenSlideError as error:
        raise InputError(f"it cannot be read as a slide ({error})") from error


@contextmanager
def _image_file(path: Path) -> Iterator[Any]:
    """The same for Pillow, whose limit on pixels is milgpu's meanwhile."""
    own_limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = LONGEST_SIDE**2 // 2  # it warns from there, and refuses from twice as many
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path) as file:
                yield file
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            f"it has more than {LONGEST_SIDE**2:,} pixels, the limit for an image that must be held in memory whole; "
            "save it as a tiled TIFF, as `vips tiffsave IN OUT.tif --tile --pyramid` does"
        ) from error
    except (OSError, SyntaxError, TypeError, ValueError, EOFError, struct.error) as error:
        if isinstance(error, Image.UnidentifiedImageError) and _begins_as_tiff(path):
            only_plane(path)  # which may know the cause
        raise InputError(f"it cannot be read as an image ({error})") from error
    finally:
        Image.MAX_IMAGE_PIXELS = own_limit


def _begins_as_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(16)
    return len(start) == 16 and start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))


def _is_slide(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in TIFFS:
        return optional("openslide", "images").OpenSlide.detect_format(path) is not None
    return suffix not in IMAGES
