"""Small images in the formats of scanners and microscopes, written byte by byte."""

import struct
import zlib
from fractions import Fraction

import numpy as np

GLASS = (242, 242, 242)
PINK = (215, 130, 190)
BLOCK = 32  # the side of a TIFF's tiles


def tissue(width=64, height=64, glass=GLASS):
    """Pink in the middle half of each side."""
    pixels = np.full((height, width, 3), glass, np.uint8)
    pixels[height // 4 : -height // 4, width // 4 : -width // 4] = PINK
    return pixels


def deflate(pixels):
    return zlib.compress(pixels.tobytes())


def write_tiff(
    path, *pages, tiled=True, dots=None, unit=3, description=None, tags=None, order="<", big=False, encode=deflate
):
    """`dots` are the pixels to a unit, across and down; the unit 2 is an inch, 3 a centimetre, and 1 none.

    `encode` gives a tile's bytes, and `tags` must then name that compression.
    """
    pointer = "Q" if big else "I"
    room = struct.calcsize(pointer)
    content = bytearray(b"II" if order == "<" else b"MM")
    content += struct.pack(f"{order}HHH", 43, 8, 0) if big else struct.pack(f"{order}H", 42)

    def store(data):
        content.extend(bytes(len(content) % 2) + data)
        return len(content) - len(data)

    def entry(tag, value):
        if isinstance(value, str):
            kind, data = 2, value.encode() + b"\0"
            count = len(data)
        elif isinstance(value, bytes):
            kind, count, data = 7, len(value), value
        elif isinstance(value, Fraction):
            kind, count, data = 5, 1, struct.pack(f"{order}II", value.numerator, value.denominator)
        else:
            values = np.atleast_1d(value)
            kind, code = (4, "I") if tag in (256, 257, 273, 279, 324, 325) else (3, "H")
            count, data = len(values), struct.pack(f"{order}{len(values)}{code}", *values)
        place = data.ljust(room, b"\0") if len(data) <= room else struct.pack(order + pointer, store(data))
        return struct.pack(f"{order}HH{pointer}", tag, kind, count) + place

    link = store(bytes(room))
    for page in map(np.atleast_3d, pages):
        height, width, channels = page.shape
        page = page.astype(page.dtype.newbyteorder(order))
        parts = [page[y : y + BLOCK, x : x + BLOCK] for y in range(0, height, BLOCK) for x in range(0, width, BLOCK)]
        parts = [encode(part) for part in (parts if tiled else [page])]
        offsets, sizes = [store(part) for part in parts], [len(part) for part in parts]
        own = {256: width, 257: height, 258: [8 * page.itemsize] * channels, 259: 8, 262: 2 if channels == 3 else 1}
        own |= {277: channels, 284: 1}
        own |= {322: BLOCK, 323: BLOCK, 324: offsets, 325: sizes} if tiled else {273: offsets, 279: sizes}
        if dots:
            across, down = np.broadcast_to(dots, 2).tolist()
            own |= {282: Fraction(across), 283: Fraction(down), 296: unit}
        own |= ({270: description} if description else {}) | (tags or {})
        entries = b"".join(entry(*item) for item in sorted(own.items()))
        start = store(struct.pack(order + ("Q" if big else "H"), len(own)) + entries + bytes(room))
        struct.pack_into(order + pointer, content, link, start)
        link = len(content) - room
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def ome(attributes, before=""):
    """OME-XML whose `Pixels` have these attributes."""
    return f'<?xml version="1.0"?><OME>{before}<Image ID="0"><Pixels ID="0" {attributes}/></Image></OME>'


def write_leica(path, pixels, origin):
    """A slide at 0.5 micrometres, whose scanned area begins at `origin`."""
    size = f'sizeX="{pixels.shape[1]}" sizeY="{pixels.shape[0]}"'
    view = f'sizeX="{500 * pixels.shape[1]}" sizeY="{500 * pixels.shape[0]}"'
    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        '<collection name="all" sizeX="128000" sizeY="128000"><barcode>AA==</barcode><image name="one">'
        '<creationDate>2020-01-01T00:00:00Z</creationDate><device model="any" version="1"/>'
        f'<pixels {size}><dimension {size} r="0" ifd="0"/></pixels>'
        f'<view {view} offsetX="{500 * origin[0]}" offsetY="{500 * origin[1]}" spacingZ="0"/>'
        "<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>"
        "<illuminationSettings><numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource>"
        "</illuminationSettings></scanSettings></image></collection></scn>"
    )
    write_tiff(path, pixels, dots=20_000, description=xml)


def write_dicom(path, pixels, series, number, mpp):
    """One level of a DICOM slide, as a single frame."""

    def element(tag, kind, value):
        if kind in ("US", "UL"):
            value = struct.pack("<H" if kind == "US" else "<I", value)
        elif kind == "SQ":
            value = struct.pack("<HHI", 0xFFFE, 0xE000, len(value)) + value
        elif kind != "OB":
            value = value.encode() + (b"\0" if kind == "UI" else b" ") * (len(value) % 2)
        length = struct.pack("<HI", 0, len(value)) if kind in ("SQ", "OB") else struct.pack("<H", len(value))
        return struct.pack("<HH", *divmod(tag, 0x10000)) + kind.encode() + length + value

    whole_slide = "1.2.840.10008.5.1.4.1.1.77.1.6"
    meta = element(0x00020002, "UI", whole_slide) + element(0x00020010, "UI", "1.2.840.10008.1.2.1")
    spacing = element(0x00289110, "SQ", element(0x00280030, "DS", f"{mpp / 1000}\\{mpp / 1000}"))
    height, width, _ = pixels.shape
    elements = [
        (0x00080008, "CS", "DERIVED\\PRIMARY\\VOLUME\\RESAMPLED" if number else "ORIGINAL\\PRIMARY\\VOLUME\\NONE"),
        (0x00080016, "UI", whole_slide),
        (0x00080018, "UI", f"1.2.{series}.{number}"),
        (0x0020000E, "UI", f"1.2.{series}"),
        (0x00209311, "CS", "TILED_FULL"),
        (0x00280002, "US", 3),
        (0x00280004, "CS", "RGB"),
        (0x00280006, "US", 0),
        (0x00280008, "IS", "1"),
        (0x00280010, "US", height),
        (0x00280011, "US", width),
        *((0x00280100 + place, "US", value) for place, value in enumerate([8, 8, 7, 0])),
        (0x00480006, "UL", width),
        (0x00480007, "UL", height),
        (0x52009229, "SQ", spacing),
        (0x7FE00010, "OB", pixels.tobytes()),
    ]
    body = b"".join(element(*own) for own in elements)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(128) + b"DICM" + element(0x00020000, "UL", len(meta)) + meta + body)
