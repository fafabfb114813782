"""The overview of a slide without a pyramid, against the pixels from which the slide was written."""

import io

import numpy as np
import pytest
from PIL import Image

from milgpu.data.raw import pictures
from milgpu.data.raw.pictures import open_picture
from milgpu.runtime.errors import InputError
from tests.data.slide_files import BLOCK, GLASS, PINK, tissue, write_tiff

openslide = pytest.importorskip("openslide")

YCBCR = {259: 7, 262: 6, 530: [2, 2]}
RGB = {259: 7, 262: 2}
PIXELS = tissue(1024, 512)


def jpeg(pixels, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=90, **options)
    return file.getvalue()


def as_aperio(pixels):
    """In RGB, with no tables, and with nothing that names its colours."""
    content = jpeg(pixels, keep_rgb=True, streamtype=2)
    frame = content[content.index(b"\xff\xc0") :]
    numbered = frame.replace(b"R\x11\0G\x11\0B\x11\0", b"\0\x11\0\1\x11\0\2\x11\0", 1)
    return content[:2] + numbered.replace(b"R\0G\0B\0", b"\0\0\1\0\2\0", 1)


APERIO = {"encode": as_aperio, "tags": RGB | {347: jpeg(PIXELS, keep_rgb=True, streamtype=1)}, "description": "Aperio"}
KINDS = {
    "YCbCr": {"encode": jpeg, "tags": YCBCR},
    "BigTIFF": {"encode": jpeg, "tags": YCBCR, "big": True, "order": ">"},
    "Aperio": APERIO,
}


@pytest.fixture
def read_pixels(monkeypatch):
    """The area of each read at full size."""
    read_region = openslide.OpenSlide.read_region
    areas = []

    def counted(slide, corner, level, size):
        areas.append(size[0] * size[1])
        return read_region(slide, corner, level, size)

    monkeypatch.setattr(openslide.OpenSlide, "read_region", counted)
    return areas


def overview(path, most=64):
    with open_picture(path) as picture:
        return np.asarray(picture.overview(most), float)


def error(shown, pixels):
    return np.abs(shown - Image.fromarray(pixels).resize(shown.shape[1::-1], Image.Resampling.BOX)).mean()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("most", [128, 45])
def test_only_one_jpeg_tile_is_read_at_full_size(tmp_path, read_pixels, monkeypatch, kind, most):
    monkeypatch.setattr(pictures, "BLOCK", 25)
    write_tiff(tmp_path / "slide.tif", PIXELS, **KINDS[kind])
    assert error(overview(tmp_path / "slide.tif", most), PIXELS) < 2.5
    assert read_pixels == [BLOCK**2]


def test_other_compressions_are_read_whole(tmp_path, read_pixels):
    write_tiff(tmp_path / "slide.tif", PIXELS)
    assert error(overview(tmp_path / "slide.tif"), PIXELS) < 2.5
    assert sum(read_pixels) >= 1024 * 512


@pytest.mark.parametrize("wrong", [b"", b"\xff\xc0\0\2"], ids=["other colours", "no picture"])
def test_a_draft_that_differs_from_the_slide_is_not_used(tmp_path, monkeypatch, wrong):
    monkeypatch.setattr(pictures, "AS_RGB", wrong)
    write_tiff(tmp_path / "slide.tif", PIXELS, **APERIO)
    assert error(overview(tmp_path / "slide.tif"), PIXELS) < 2.5


def test_the_padding_of_the_last_tiles_is_not_shown(tmp_path):
    padded = np.zeros_like(PIXELS)
    padded[:496, :1008] = GLASS
    write_tiff(tmp_path / "slide.tif", padded, encode=jpeg, tags=YCBCR | {256: 1008, 257: 496})
    assert overview(tmp_path / "slide.tif", 50).min() > 235


@pytest.mark.parametrize("options", [KINDS["YCbCr"], {}], ids=["JPEG", "deflate"])
@pytest.mark.parametrize("axis", [0, 1])
def test_tissue_keeps_its_place_along_a_narrow_slide(tmp_path, options, axis):
    pixels = np.full((96, 2048, 3), GLASS, np.uint8)
    pixels[:, 1792:1920] = PINK
    write_tiff(tmp_path / "slide.tif", pixels.swapaxes(0, axis).copy(), **options)
    green = overview(tmp_path / "slide.tif", 48).swapaxes(0, axis)[0, :, 1]  # its short side is rounded from 2.25 to 2
    np.testing.assert_array_equal(np.flatnonzero(green < 190), [42, 43, 44])


def test_tiles_that_were_not_scanned_are_white(tmp_path):
    write_tiff(tmp_path / "slide.tif", PIXELS, encode=lambda own: b"" if own.min() > 200 else jpeg(own), tags=YCBCR)
    assert error(overview(tmp_path / "slide.tif"), tissue(1024, 512, glass=255)) < 2.5


@pytest.mark.parametrize("damaged", [b"no picture", jpeg(PIXELS[:8, :64])], ids=["garbage", "another size"])
def test_a_damaged_tile_is_an_error(tmp_path, damaged):
    pixels = PIXELS.copy()
    pixels[:BLOCK, :BLOCK] = np.random.default_rng(0).integers(1, 256, (BLOCK, BLOCK, 3))
    pixels[-1, -1] = 0
    write_tiff(tmp_path / "slide.tif", pixels, encode=lambda own: jpeg(own) if own.min() else damaged, tags=YCBCR)
    with pytest.raises(InputError, match="cannot be read as a slide"):
        overview(tmp_path / "slide.tif")


def test_a_scanners_slide_looks_as_openslide_shows_it(public, read_pixels):
    path = public / "wsi/cmu_small_region.svs"
    shown = overview(path, 128)
    assert read_pixels == [240**2]
    with openslide.OpenSlide(path) as slide:
        assert error(shown, np.asarray(slide.read_region((0, 0), 0, slide.dimensions).convert("RGB"))) < 3
