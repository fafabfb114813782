"""What an image's file says of its pixels: their size in micrometres, their bits, and how many planes it has."""

import html
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from milgpu.core.labels import as_number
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


def _pages(path: Path) -> Iterator[Mapping[int, Any]]:
    """The tags of each page, even where Pillow could not read its pixels."""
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
            yield page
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
