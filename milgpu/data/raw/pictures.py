"""An image or a whole slide: what its file says of its pixels' size, bits and planes, and the tiles in it.

Coordinates are pixels at the full resolution.
"""

import html
import io
import math
import re
import struct
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from milgpu.core.labels import as_number
from milgpu.data.raw.common import optional, prefetched
from milgpu.runtime.errors import InputError

Tag = ExifTags.Base
Resolution = tuple[float, float]  # micrometres to a pixel, across and down

FINEST = 0.01
COARSEST = 20.0  # 72 dots to an inch are 353 micrometres, and 1,200 are 21
INCH = 25_400
SCANNER_DPI = (1270, 2540, 2720, 2820, 12_800, 14_400, 19_200)  # of film and paper, besides the round ones
USUAL_DPI = (*range(1600, 10_000, 400), 12_800)
AT_POWER_ONE = 10.0  # the nominal micrometres to a pixel of an objective that magnifies once; 20 times gives 0.5
TIFF_UNITS = {2: INCH, 3: 10_000, "inch": INCH, "centimeter": 10_000}
MICROMETRES = {"nm": 1e-3, "um": 1, "µm": 1, "μm": 1, "\\u00b5m": 1, "micron": 1, "microns": 1, "mm": 1e3, "cm": 1e4}
MICROMETRES |= {"m": 1e6, "micrometer": 1, "micrometre": 1}
TIFFS = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff")  # slides if they are in tiles
IMAGES = (".png", ".jpg", ".jpeg", ".jfif", ".jp2", ".bmp", ".gif", ".webp", ".ppm", ".pgm", *TIFFS)
SLIDES = (".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide", ".czi", ".dcm")
BLOCK = 1024  # pixels along the side of the most that is read at once for an overview
LONGEST_SIDE = 2**14  # of the largest square that is held in memory, which takes 1 GB
DIM = 64  # the brightest byte of an image that uses 14 of its 16 bits
WHITE = (255, 255, 255)
PAGE_TAGS = (
    *(Tag.ImageWidth, Tag.ImageLength, Tag.ImageDescription, Tag.PhotometricInterpretation, Tag.PlanarConfiguration),
    *(Tag.SamplesPerPixel, Tag.ExtraSamples, Tag.BitsPerSample, Tag.MaxSampleValue),
)
TILE_TAGS = (Tag.Compression, Tag.TileWidth, Tag.TileLength, Tag.TileOffsets, Tag.TileByteCounts, Tag.JPEGTables)
JPEG = 7  # as a TIFF's compression
RGB = 2  # as its photometric interpretation
DRAFT = 8  # the most by which a JPEG's decoder shrinks its sides
CHECKED_SIDE = 4  # the pixels to which a tile is shrunk, to compare its draft with it
DRAFT_ERROR = 6  # the most by which their bytes may then differ, in the mean
AS_RGB = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\0"  # the segment that says that a JPEG's colours are not transformed

Size = tuple[int, int]  # width and height


class Header(NamedTuple):
    """What is known of an image before its pixels are read.

    Attributes
    ----------
    is_slide : bool
        Whether it is in a format of whole slides.
    mpp : (float, float) or None
        Micrometres to a pixel, across and down.
    is_nominal : bool
        Whether those follow only from the power of the objective.
    origin : (int, int)
        Where the scanned area begins.
    """

    is_slide: bool
    mpp: Resolution | None
    is_nominal: bool = False
    origin: tuple[int, int] = (0, 0)


def slide_header(properties: Mapping[str, str]) -> Header:
    """From the properties that OpenSlide gives."""
    own = _pair(properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y"))
    dots = _pair(properties.get("tiff.XResolution"), properties.get("tiff.YResolution"))
    description = properties.get("tiff.ImageDescription", "")
    of_tags = _of_tags(dots, TIFF_UNITS.get(properties.get("tiff.ResolutionUnit")))
    stated = [of_tags] if properties.get("openslide.vendor") == "generic-tiff" else [own, of_tags]
    origin = (int(properties.get("openslide.bounds-x", 0)), int(properties.get("openslide.bounds-y", 0)))
    header = _header(description, dots, stated, properties.get("openslide.objective-power"))
    return header._replace(is_slide=True, origin=origin)


def image_header(tags: Mapping[int, Any], dpi: tuple[float, float] | None) -> Header:
    """From an image's TIFF or EXIF tags, and the dots to an inch that its format states in a way of its own."""
    dots = _pair(tags.get(Tag.XResolution), tags.get(Tag.YResolution))
    stated = [_of_tags(dots, TIFF_UNITS.get(tags.get(Tag.ResolutionUnit, 2)))]
    if dpi and 2**16 - 1 not in dpi:  # the most that a JPEG's field holds
        stated.append(_of_tags(_pair(*dpi), INCH))
    header = _header(_description(tags), dots, stated)
    is_turned = tags.get(Tag.Orientation) in (5, 6, 7, 8)
    return header._replace(mpp=header.mpp[::-1]) if header.mpp and is_turned else header


def _header(description: str, dots: Resolution | None, stated: list[Resolution | None], power: Any = None) -> Header:
    """The first resolution that can be believed. OME-XML and ImageJ's description outrank the tags beside them."""
    of_imagej = _from_dots(dots, MICROMETRES.get(_found(r"(?s)\AImageJ=.*?\nunit=(\S+)", description).lower()))
    of_aperio = _pair(_found(r"\|\s*MPP = ([\d.,]+)", description).replace(",", "."), None)
    for mpp in (_of_ome(description), of_imagej, *stated, of_aperio):
        if mpp and all(map(_is_believable, mpp)):
            return Header(False, mpp)
    power = power or _found(r"\|\s*AppMag = ([\d.]+)", description) or _attribute("NominalMagnification", description)
    nominal = _from_dots(_pair(power, None), AT_POWER_ONE)
    return Header(False, nominal, nominal is not None)


def _is_believable(mpp: float) -> bool:
    """Whether a microscope could have given it. A writer's default, or a scanner of paper or film, has round dots."""
    dpi = round(INCH / mpp, 1)
    is_round = dpi < 10_000 and (dpi % 100 == 0 or dpi % 72 == 0)
    return FINEST <= mpp <= COARSEST and not is_round


def _of_ome(description: str) -> Resolution | None:
    pixels = _found(r"(<(?:\w+:)?Pixels\s[^>]*>)", description)  # those of the first image; the others are labels
    sizes = _pair(_attribute("PhysicalSizeX", pixels), _attribute("PhysicalSizeY", pixels))
    across = _attribute("PhysicalSizeXUnit", pixels) or "um"
    down = _attribute("PhysicalSizeYUnit", pixels) or across
    if sizes is None or across not in MICROMETRES or down not in MICROMETRES:
        return None
    return sizes[0] * MICROMETRES[across], sizes[1] * MICROMETRES[down]


def _of_tags(dots: Resolution | None, micrometres: float | None) -> Resolution | None:
    """From the dots to an inch or to a centimetre, unless they are a setting of a scanner of paper or film."""
    mpp = _from_dots(dots, micrometres)
    if mpp is None:
        return None
    is_setting = micrometres == INCH and round(INCH / mpp[0], 1) in SCANNER_DPI
    is_rounded = any(round(10_000 / mpp[0], 2) == round(dpi / 2.54) for dpi in USUAL_DPI)  # to whole dots in a cm
    return None if is_setting or is_rounded else mpp


def _from_dots(dots: Resolution | None, micrometres: float | None) -> Resolution | None:
    """From the number of pixels in a unit of so many micrometres."""
    return (micrometres / dots[0], micrometres / dots[1]) if dots and micrometres else None


def _pair(across: Any, down: Any) -> Resolution | None:
    """Two positive numbers, of which the second is the first if it is missing."""
    first, second = (as_number(str(value)) or math.nan for value in (across, down))
    if not 0 < first < math.inf:
        return None
    return first, second if 0 < second < math.inf else first


def _found(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""


def _attribute(name: str, xml: str) -> str:
    return html.unescape(_found(rf"""\s{name}\s*=\s*["']([^"']*)""", xml))


def _description(tags: Mapping[int, Any]) -> str:
    """Pillow takes it for Latin-1, but OME-XML is UTF-8."""
    return str(tags.get(Tag.ImageDescription, "")).replace("Âµ", "µ").replace("Î¼", "µ")


def only_plane(path: Path) -> Mapping[int, Any]:
    """The tags of a TIFF's first page. It is an `InputError` if the file has more to show than that, in RGB or grey."""
    pages = _pages(path)
    first = next(pages)
    size = (first[Tag.ImageWidth], first[Tag.ImageLength])
    remedy = "save the plane that you want, or a composite, in RGB or in grey"
    has_more_images = int(_found(r"(?s)\AImageJ=.*?\nimages=(\d+)", _description(first)) or 1) > 1
    if has_more_images or any((page[Tag.ImageWidth], page[Tag.ImageLength]) == size for page in pages):
        raise InputError(f"it is a stack of several pages, such as channels or depths; {remedy}")
    channels = first.get(Tag.SamplesPerPixel, 1)
    is_grey = first.get(Tag.PhotometricInterpretation) in (0, 1)
    has_alpha = first.get(Tag.ExtraSamples) in ((1,), (2,))
    if channels > (1 + has_alpha if is_grey else 4 + has_alpha):
        raise InputError(f"it has {channels} channels that are not red, green and blue; {remedy}")
    return first


def _pages(path: Path, tags: Sequence[int] = PAGE_TAGS) -> Iterator[Mapping[int, Any]]:
    """Some tags of each page, even where Pillow could not read its pixels."""
    with path.open("rb") as file:
        start = file.read(16)
        is_big = b"+" in start[2:4]
        # Pillow knows a BigTIFF only by its little-endian mark, so the byte order is given apart.
        mark = b"II+\0" + start[4:] if is_big else start[:8]
        place = ImageFileDirectory_v2(mark, start[:2]).next
        seen = set()
        while place not in seen:
            seen.add(place)
            page = ImageFileDirectory_v2(mark, start[:2])
            file.seek(place)
            page.load(file)
            if Tag.ImageWidth not in page or Tag.ImageLength not in page:
                raise InputError("it cannot be read as an image (a page is cut short)")
            yield {tag: page[tag] for tag in tags if tag in page}  # Pillow reads them only on demand
            place = page.next or place


def stated_bits(tags: Mapping[int, Any]) -> int | None:
    """How many of a TIFF's 16 bits are in use, if it says so."""
    most = tags.get(Tag.MaxSampleValue, (0,))[0]
    of_range = most.bit_length() if most & (most + 1) == 0 else 0  # else it is only this image's brightest value
    bits = int(as_number(_attribute("SignificantBits", _description(tags))) or of_range)
    return bits if has_16_bits(tags) and 8 <= bits <= 16 else None


def has_16_bits(tags: Mapping[int, Any]) -> bool:
    """Whether a TIFF's samples take two bytes each."""
    return 16 in tags.get(Tag.BitsPerSample, ())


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

    def __init__(self, slide: Any, path: Path) -> None:
        self.slide = slide
        self.path = path
        self.width, self.height = slide.dimensions

    def tile(self, x: int, y: int, size: Size, pixels: int) -> Image.Image:
        level = self.slide.get_best_level_for_downsample(1.01 * min(size) / pixels)  # a level's factor is seldom whole
        width, height = (max(1, round(side / self.slide.level_downsamples[level])) for side in size)
        _check_held((width, height))
        region = self.slide.read_region((x, y), level, (width, height))
        # Few tiles have any part that was not scanned, and laying one over white would hold up the other threads.
        is_opaque = np.asarray(region.getchannel("A")).min() == 255
        tile = region.convert("RGB") if is_opaque else _in_bytes(region)
        return tile if tile.size == (pixels, pixels) else tile.resize((pixels, pixels), Image.Resampling.BICUBIC)

    def overview(self, most: int) -> Image.Image:
        """It is put together from blocks, since a slide need not have a small level."""
        overview = Image.new("RGB", self._shrunk(most))
        across = self.width / overview.width
        down = self.height / overview.height  # not quite the same, since the overview's sides are rounded
        factor = min(across, down)
        level = self.slide.get_best_level_for_downsample(factor)
        draft = _Draft.of(self) if level == 0 and factor >= DRAFT else None
        downsample = DRAFT if draft else self.slide.level_downsamples[level]
        step = max(1, int(BLOCK * downsample / max(across, down)))
        size = (math.ceil(step * across), math.ceil(step * down))
        places = [(left, top) for top in range(0, overview.height, step) for left in range(0, overview.width, step)]

        def block_at(place: tuple[int, int]) -> Image.Image:
            return (draft or self).tile(round(place[0] * across), round(place[1] * down), size, step)

        for place, block in zip(places, prefetched(block_at, places, torch.get_num_threads()), strict=True):
            overview.paste(block, place)
        return overview


class _Draft:
    """The level that a slide without a pyramid lacks: its JPEG tiles, decoded at an eighth of their sides."""

    def __init__(self, path: Path, tags: Mapping[int, Any]) -> None:
        self.path = path
        self.size = (tags[Tag.ImageWidth], tags[Tag.ImageLength])
        self.tile_size = (tags[Tag.TileWidth], tags[Tag.TileLength])
        self.columns = math.ceil(self.size[0] / self.tile_size[0])
        self.rows = math.ceil(self.size[1] / self.tile_size[1])
        self.offsets = tags[Tag.TileOffsets]  # in the file, row by row
        self.lengths = tags[Tag.TileByteCounts]
        # A TIFF keeps its tiles' tables and colour space apart. Each JPEG's first and last two bytes only mark it.
        colours = AS_RGB if tags.get(Tag.PhotometricInterpretation) == RGB else b""
        self.header = colours + tags.get(Tag.JPEGTables, b"")[2:-2]

    @classmethod
    def of(cls, slide: _Slide) -> "_Draft | None":
        """The slide's draft, if it has such tiles, and the most detailed of them looks as OpenSlide shows it."""
        if slide.slide.properties["openslide.vendor"] not in ("aperio", "generic-tiff"):
            return None
        tags = next(_pages(slide.path, PAGE_TAGS + TILE_TAGS))
        if tags.get(Tag.Compression) != JPEG:
            return None
        draft = cls(slide.path, tags)
        is_full_size = draft.size == (slide.width, slide.height)
        has_all_tiles = len(draft.offsets) == len(draft.lengths) == draft.rows * draft.columns
        return draft if is_full_size and has_all_tiles and draft._looks_like(slide) else None

    def _looks_like(self, slide: _Slide) -> bool:
        most_detailed = int(np.argmax(self.lengths))
        row, column = divmod(most_detailed, self.columns)
        corner = (column * self.tile_size[0], row * self.tile_size[1])
        shown = np.asarray(slide.tile(*corner, self.tile_size, CHECKED_SIDE), float)
        try:
            own = np.asarray(self.tile(*corner, self.tile_size, CHECKED_SIDE))
        except InputError:  # it is a kind of JPEG that only OpenSlide reads
            return False
        return bool(np.abs(own - shown).mean() <= DRAFT_ERROR)

    def tile(self, x: int, y: int, size: Size, pixels: int) -> Image.Image:
        """As `Picture.tile`, for a rectangle that begins inside the slide, and shrinks eight times or more."""
        width, height = self.tile_size
        right = min(x + size[0], self.size[0])
        bottom = min(y + size[1], self.size[1])
        inside = Image.new("RGB", _in_draft(right - x, bottom - y), WHITE)
        with self.path.open("rb") as file:
            for row in range(y // height, math.ceil(bottom / height)):
                for column in range(x // width, math.ceil(right / width)):
                    number = row * self.columns + column
                    if self.lengths[number]:  # else it was not scanned
                        file.seek(self.offsets[number])
                        part = self._decoded(file.read(self.lengths[number]))
                        inside.paste(part, _in_draft(column * width - x, row * height - y))
        tile = Image.new("RGB", _in_draft(*size), WHITE)
        tile.paste(inside)
        return tile.resize((pixels, pixels), Image.Resampling.BICUBIC)

    def _decoded(self, content: bytes) -> Image.Image:
        try:
            tile = JpegImageFile(io.BytesIO(content[:2] + self.header + content[2:]))
            if tile.size != self.tile_size:
                raise ValueError("a tile has another size than the file states")
            tile.draft(None, (1, 1))  # as small as the decoder can make it
            tile.load()
        except (OSError, SyntaxError, ValueError) as error:
            raise InputError(f"it cannot be read as a slide ({error})") from error
        return tile


def _in_draft(across: int, down: int) -> Size:
    """From pixels at the full resolution to those of a draft."""
    return math.ceil(across / DRAFT), math.ceil(down / DRAFT)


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
        picture: Picture = _Slide(slide, path)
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
