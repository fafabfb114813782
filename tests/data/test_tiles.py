"""A tile shows the same piece of glass, whichever way its image was saved."""

import json
import logging
import os
import shutil
import struct
import zlib
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import milgpu
from milgpu.data import extract_images
from milgpu.learners import SILLogistic
from milgpu.runtime.errors import DataWarning, InputError
from milgpu.runtime.files import sharing
from tests.data.slide_files import GLASS, PINK, ome, tissue, write_dicom, write_tiff

pytest.importorskip("openslide")
pytestmark = pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning")
FINE = tissue(128, 128)  # at 0.25 micrometres it has four tiles of tissue, as `tissue()` has at 0.5
MIDDLE = [[1, 1], [2, 1], [1, 2], [2, 2]]


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("images")
    return Path("images")


def extract(path="images", out="out", **settings):
    return extract_images(path, out, **{"encoder": torch.nn.AdaptiveAvgPool2d(1), "tile": 16} | settings)


def assert_tiles(name, size, colour=PINK, out="out"):
    """The four in the middle, and only those."""
    with h5py.File(f"{out}/{name}.h5") as file:
        np.testing.assert_array_equal(file["coords"], np.multiply(MIDDLE, size))
        np.testing.assert_allclose(255 * file["features"][:], [colour] * 4, atol=1.01)


def exif(dots):
    tags = Image.Exif()
    tags.update({282: dots, 283: dots, 296: 2})
    return tags


QUARTER_MICROMETRE = {
    "tiles.tif": {"dots": 40_000},
    "strips.tif": {"dots": 40_000, "tiled": False},
    "inches.tiff": {"dots": 101_600, "unit": 2, "tiled": False},
    "big.btf": {"dots": 40_000, "big": True, "order": ">"},
    "akoya.qptiff": {"dots": 40_000},
    "unknown.ptif": {"dots": 40_000},
    "xml.ome.tif": {"description": ome('PhysicalSizeX="0.25" PhysicalSizeY="0.25"'), "dots": 72, "unit": 2},
    "nm.OME.TIFF": {"description": ome('PhysicalSizeX="250" PhysicalSizeXUnit="nm"'), "tiled": False},
    "mu.ome.tif": {"description": ome('PhysicalSizeXUnit="µm" PhysicalSizeX="2.5e-1"'), "tiled": False},
    "power.ome.tif": {"description": ome("", '<Objective NominalMagnification="40.0"/>')},
    "imagej.tif": {"description": "ImageJ=1.54f\nunit=\\u00B5m\n", "dots": 4, "unit": 1, "tiled": False},
    "fiji.tif": {"description": "ImageJ=1.54f\nimages=1\nunit=micron\n", "dots": 4, "unit": 1},
    "power.svs": {"description": "Aperio Image Library\n|AppMag = 40"},
    "region.tif": {"description": "Aperio Image Library\n|AppMag = 20|MPP = 0.25", "tiled": False},
}


@pytest.mark.parametrize("name", QUARTER_MICROMETRE)
def test_the_resolution_is_taken_from_wherever_it_is_stated(images, name):
    write_tiff(images / name, FINE, **QUARTER_MICROMETRE[name])
    extract()
    assert_tiles(name.partition(".")[0], 32)


def test_so_is_that_of_a_png_or_a_jpeg(images):
    Image.fromarray(FINE).save(images / "a.png", dpi=(101_600, 101_600))
    Image.fromarray(FINE).save(images / "b.jpg", exif=exif(101_600), quality=100, subsampling=0)
    extract()
    for name in "ab":
        assert_tiles(name, 32)


@pytest.mark.parametrize(
    ("dots", "unit"), [(72, 2), (300, 2), (1440, 2), (4800, 2), (10, 3), (1, 1), (2540, 2), (12_800, 2)]
)
def test_a_writers_default_is_no_resolution(images, dots, unit):
    write_tiff(images / "slide.tif", tissue(), dots=dots, unit=unit)
    with pytest.raises(InputError, match=r"does not say its resolution.* slide_mpp"):
        extract()
    for out, remedy in {"own": {"mpp": None}, "stated": {"slide_mpp": 0.5}}.items():
        extract(out=out, **remedy)
        assert_tiles("slide", 16, out=out)
    write_tiff(images / "slide.tif", tissue(), dots=dots, unit=unit, tiled=False)
    Image.fromarray(tissue()).save(images / "photo.png", dpi=(dots, dots))
    extract()
    for name in ("slide", "photo"):
        assert_tiles(name, 16)


def test_a_scanners_dots_may_be_rounded_to_the_centimetre_but_a_shrunk_slide_is_believed(images):
    Image.fromarray(tissue()).save(images / "a.tif", resolution=945, resolution_unit=3)
    extract()
    assert_tiles("a", 16)
    write_tiff(images / "a.tif", tissue(), dots=1_000)
    with pytest.raises(InputError, match=r"10 micrometres, too coarse.* mpp=null"):
        extract()


def test_one_cohort_has_one_scale_and_the_user_can_state_it(images):
    write_tiff(images / "stated.tif", tissue(), dots=20_000)
    Image.fromarray(FINE).save(images / "bare.png")
    with pytest.raises(InputError, match=r"'stated' has a known resolution, and 'bare' none.* slide_mpp"):
        extract()
    with pytest.raises(InputError, match=r"differ in scale: 'bare' has 0.25 .* set mpp=0.5"):
        extract(mpp=None, slide_mpp=0.25)
    assert not os.path.exists("out")
    extract(slide_mpp=0.25)
    assert_tiles("stated", 16)
    assert_tiles("bare", 32)
    with pytest.warns(DataWarning, match="slide_mpp is not used"):
        assert extract(images / "stated.tif", slide_mpp=0.25).reused == 1


def test_two_scanners_at_one_power_are_one_scale_and_a_second_folder_counts(images):
    write_tiff(images / "a.tif", FINE, dots=40_000)
    write_tiff(images / "b.tif", FINE, dots=44_000)
    extract(mpp=None)
    assert len(milgpu.read("out")) == 2
    write_tiff(Path("more/c.tif"), tissue(), dots=20_000)
    with pytest.raises(InputError, match="differ in scale"):
        extract("more", mpp=None)


@pytest.mark.parametrize(
    "table",
    [
        "image,mpp\na.ome.tif,0.25\nb,\n",
        "wsi;MPP\n/scans/a;0,25\n",
        "slide_id,site,mpp_x,mpp_y\na,x,0.25,0.25\nb,y,0.5,\nelsewhere,z,1,1\n",
        {"a": 0.25},
        pd.Series({"a.ome": 0.25}),
    ],
)
def test_a_table_overrules_the_files_and_only_what_it_changes_is_done_again(images, table):
    write_tiff(images / "a.ome.tif", FINE, dots=20_000)
    write_tiff(images / "b.tif", tissue(), dots=20_000)
    extract()
    if isinstance(table, str):
        Path("mpp.csv").write_text(table)
        table = "mpp.csv"
    assert extract(slide_mpp=table).reused == 1
    assert_tiles("a", 32)
    assert_tiles("b", 16)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"slide_mpp": 0}, "slide_mpp must be a number"),
        ({"slide_mpp": {"z": 0.5}}, "names the image 'z'"),
        ({"slide_mpp": {"a": "40x"}}, "bare number"),
        ({"slide_mpp": {"a": np.nan}}, "gives no image an mpp"),
        ({"slide_mpp": {"a": -1}}, "number of micrometres"),
        ({"slide_mpp": {"a": 40}}, "too coarse"),
        ({"slide_mpp": pd.DataFrame({"image": ["a", "a"], "mpp": [0.5, 0.25]})}, "two resolutions"),
        ({"slide_mpp": pd.DataFrame({"image": ["a"], "power": [40]})}, "needs the columns image and mpp"),
        ({"pixels": 100_000}, "the limit is 4,096"),
        ({"tile": 100_000, "pixels": 8}, "the limit is 16,384"),
        ({"mpp": 1e4, "points": pd.DataFrame({"image": ["a"], "x": 1, "y": 1})}, "the limit is 16,384"),
    ],
)
def test_mistakes_and_limits_are_named(images, settings, message):
    write_tiff(images / "a.tif", tissue(), dots=20_000)
    with pytest.raises(InputError, match=message):
        extract(**settings)


@pytest.mark.parametrize("tiled", [True, False])
def test_a_tile_of_pixels_that_are_not_square_is_square_on_the_glass(images, tiled):
    write_tiff(images / "a.tif", tissue(128, 64), dots=(40_000, 20_000), tiled=tiled)
    extract()
    assert_tiles("a", (32, 16))
    tiling = milgpu.read("out").tilings["a"]
    assert (tiling.size, tiling.height) == (32, 16)


@pytest.mark.parametrize("tiled", [True, False])
@pytest.mark.parametrize("bits", [12, 14])
def test_a_part_of_16_bits_is_stretched_if_the_file_says_how_many_and_else_refused(images, bits, tiled):
    deep = tissue().astype(np.uint16) << (bits - 8)
    options = {"dots": 20_000, "tiled": tiled}
    write_tiff(images / "bare.tif", deep, **options)
    write_tiff(images / "xml.tif", deep, description=ome(f'SignificantBits="{bits}"'), order=">", **options)
    write_tiff(images / "tag.tif", deep, tags={281: [2**bits - 1] * 3}, **options)
    write_tiff(images / "grey.tif", deep[..., 1], tags={281: 2**bits - 1}, **options)
    write_tiff(images / "shifted.tif", deep << (16 - bits), description=ome(f'SignificantBits="{bits}"'), **options)
    with pytest.warns(DataWarning, match="1 of 5 images were left out"):
        assert f"at most {bits} of its 16 bits" in extract().failed["bare"]
    for name in ("xml", "tag", "shifted"):
        assert_tiles(name, 16)
    assert_tiles("grey", 16, [PINK[1]] * 3)


@pytest.mark.parametrize("tiled", [True, False])
def test_a_dim_image_of_16_bits_is_read_if_it_says_so_or_another_uses_them_all(images, tiled):
    options = {"dots": 20_000, "tiled": tiled}
    dim = np.full((32, 32), 12_000, np.uint16)
    write_tiff(Path("stated.tif"), dim, description=ome('SignificantBits="16"'), **options)
    extract("stated.tif", min_tissue=0)
    write_tiff(images / "a.tif", dim, **options)
    write_tiff(images / "b.tif", 5 * dim, **options)
    with pytest.warns(DataWarning, match="'a.tif' use at most 14 of their 16 bits, and count as dim"):
        extract(min_tissue=0)
    means = [float(bag.mean()) for bag in milgpu.read("out").bags]
    np.testing.assert_allclose(means, np.divide([12_000, 60_000, 12_000], 2**16), atol=0.005)


@pytest.mark.parametrize("stain", [(185, 195, 220), (200, 180, 160), (190, 185, 215)])
def test_evenly_stained_tissue_with_nuclei_is_no_tinted_glass(images, stain):
    pixels = np.full((512, 512, 3), stain, np.uint8)
    for x, y in np.random.default_rng(0).integers(0, 500, (20, 2)):
        pixels[y : y + 12, x : x + 12] = (80, 70, 140)
    write_tiff(images / "a.tif", pixels, dots=20_000, tiled=False)
    assert extract(tile=128).instances == 16


@pytest.mark.parametrize("tiled", [True, False])
def test_channels_are_not_taken_for_colours_nor_the_first_for_all(images, tiled):
    grey = tissue()[..., 1]
    write_tiff(images / "pages.ome.tif", grey, grey, grey, dots=20_000, tiled=tiled)
    write_tiff(images / "samples.tif", np.dstack([grey] * 5), dots=20_000, tiled=tiled, tags={338: [0] * 4})
    write_tiff(images / "pyramid.tif", tissue(), tissue(32, 32), dots=20_000, tiled=tiled)
    with pytest.warns(DataWarning, match="2 of 3"):
        failed = extract().failed
    assert "stack of several pages" in failed["pages"]
    assert "5 channels" in failed["samples"]
    assert_tiles("pyramid", 16)


@pytest.mark.parametrize("tiled", [True, False])
@pytest.mark.parametrize("glass", [(200, 200, 200), (236, 230, 208), (205, 215, 230), (255, 255, 255)])
def test_tinted_glass_is_glass(images, glass, tiled):
    pixels = tissue(256, 256, glass)
    is_glass = (pixels == glass).all(2)
    pixels[is_glass] -= np.random.default_rng(0).integers(0, 5, (is_glass.sum(), 3), np.uint8)
    write_tiff(images / "a.tif", pixels, dots=20_000, tiled=tiled)
    extract(tile=64)
    assert_tiles("a", 64)


def test_it_is_so_beside_a_scanners_white_but_a_photographs_backdrop_stays(images):
    pixels = tissue(256, 256, (200, 200, 200))
    Image.fromarray(pixels).save("photo.png")
    pixels[:, :32] = 255
    write_tiff(images / "a.tif", pixels, dots=20_000)
    extract(tile=64)
    assert_tiles("a", 64)
    with pytest.warns(DataWarning, match="background of 'photo.png' counts as tissue"):
        assert extract("photo.png", "photos", tile=64).instances == 16
    extract("photo.png", "photos", tile=64, slide_mpp=0.5)
    assert_tiles("photo", 64, out="photos")


def test_grey_tissue_is_not_taken_for_glass(images):
    pixels = tissue(256, 256, (255, 255, 255))[..., 1].copy()
    pixels[64:192, 64:192] = 165
    pixels[64:192:16, 64:192] = 60
    write_tiff(images / "on_white.tif", pixels, dots=20_000)
    textured = np.random.default_rng(0).integers(60, 180, (256, 256), np.uint8)
    textured[:56, :56] = 170
    write_tiff(images / "without_glass.tif", textured, dots=20_000)
    extract(tile=64)
    assert milgpu.read("out").bags.sizes.tolist() == [4, 16]


@pytest.mark.parametrize("tiled", [True, False])
def test_pale_tissue_and_fat_are_tissue_but_a_shadow_and_a_hole_are_not(images, tiled):
    pixels = np.full((5 * 64, 10 * 64, 3), GLASS, np.uint8)  # a tile of 64 pixels is 128 micrometres
    pixels[64:256, :192] = PINK
    pixels[128:192, 64:128] = GLASS
    pixels[64:256, 256:320] = (222, 220, 232)
    pixels[64:257:32, 384:449] = pixels[64:257, 384:449:32] = PINK
    pixels[64:256, 512:576] = (222, 222, 222)
    write_tiff(images / "a.tif", pixels, dots=5_000, tiled=tiled)
    extract(tile=64, mpp=2)
    expected = [[x, y] for y in (1, 2, 3) for x in (0, 1, 2, 4, 6) if (x, y) != (1, 2)]
    assert (milgpu.read("out").coords / 64).tolist() == expected


def test_an_image_past_pillows_limit_is_read_and_one_past_ours_is_refused_unread(images, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    write_tiff(images / "large.tif", tissue(), tiled=False)
    write_tiff(images / "huge.tif", tissue(), tiled=False, tags={256: 16_385, 257: 16_384})
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 2, 0, 0, 0)
    chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    (images / "vast.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunk + bytes(4) + b"IDAT")
    with pytest.warns(DataWarning, match="2 of 3"):
        failed = extract().failed
    assert all("268,435,456 pixels" in failed[name] and "tiled TIFF" in failed[name] for name in ("huge", "vast"))
    assert_tiles("large", 16)
    assert Image.MAX_IMAGE_PIXELS == 100


def test_every_file_is_a_bag_a_part_of_one_or_named(images, caplog):
    caplog.set_level(logging.INFO)
    write_tiff(images / "a.qptiff", tissue(), dots=20_000)
    for folder, series, stem in [("b", 1, "level"), ("two", 2, "c"), ("two", 3, "d")]:
        write_dicom(images / folder / f"{stem}0.dcm", FINE, series, 0, 0.25)
        write_dicom(images / folder / f"{stem}1.dcm", tissue(), series, 1, 0.5)
    (images / "e").mkdir()
    for name in ("labels.csv", "olympus.vsi", "e.mrxs", "e/Data0000.dat", ".hidden.png"):
        (images / name).write_text("text")
    (images / "gone.svs").symlink_to("nowhere")
    with pytest.warns(DataWarning) as caught:
        report = extract()
    assert "files such as 'olympus.vsi', which" in str(caught[0].message)
    assert "'.hidden.png', 'labels.csv'" in caplog.text
    assert (report.done, sorted(report.failed)) == (4, ["e", "gone"])
    for name in ("b", "two/c0", "two/d0"):
        assert_tiles(name, 32)


@pytest.mark.parametrize("ending", ["", ".ome", ".ome.tif"])
def test_a_compound_extension_is_no_part_of_an_id(images, ending):
    for name in ("a.1", "b"):
        write_tiff(images / f"{name}.ome.tif", tissue(), dots=20_000)
    extract(points=pd.DataFrame({"image": ["a.1.ome.tif", "b", "b"], "x": 32, "y": 32}))
    data = milgpu.read("out", labels=pd.DataFrame({"slide": [f"b{ending}", f"a.1{ending}"], "label": [1, 0]}))
    assert (data.bag_ids.tolist(), data.labels.tolist()) == (["a.1", "b"], [0, 1])


def test_tridents_tools_get_the_tiles_side_from_the_attributes(images):
    write_tiff(images / "a.tif", FINE, dots=40_000)
    write_tiff(images / "b.tif", FINE, dots=37_000)
    extract(overlap=0.25)
    for name, side in [("a", 32), ("b", 30)]:
        with h5py.File(f"out/{name}.h5") as file:
            own = dict(file["coords"].attrs)
        assert round(own["patch_size"] * own["level0_magnification"] / own["target_magnification"]) == side
        assert [own[key] for key in ("patch_size_level0", "target_magnification", "overlap")] == [side, 20, 4]


def without_scale(path):
    """Make a file of features as they were before they stated their scale."""
    with h5py.File(path, "r+") as file:
        settings = json.loads(file.attrs["milgpu_extraction"]) | {"mpp": 0.5}
        file.attrs["milgpu_extraction"] = json.dumps({k: settings[k] for k in settings.keys() - {"scale", "corrected"}})
        del file.attrs["cut"], file["coords"].attrs["level0_origin"], file["coords"].attrs["patch_height_level0"]


@pytest.mark.filterwarnings("ignore:.*the same score")
def test_stored_features_are_kept_where_their_tiles_are_right_and_never_mixed_in_silence(images):
    write_tiff(images / "right.ome.tif", FINE, dots=40_000)
    write_tiff(images / "strips.tif", FINE, dots=40_000, tiled=False)
    extract(slide_mpp={"strips": 0.5})
    os.rename("out/right.h5", "out/right.ome.h5")
    for path in Path("out").iterdir():
        without_scale(path)
    model = SILLogistic(threshold=None).fit(milgpu.read("out").bags, [0, 1])
    shutil.copytree("out", "stored")

    assert extract().reused == 1
    assert sorted(os.listdir("out")) == ["right.ome.h5", "strips.h5"]
    assert_tiles("strips", 32)
    assert len(milgpu.read("out")) == 2
    model.predict(milgpu.read("out/right.ome.h5").bags)
    with pytest.warns(DataWarning, match="extracted differently .scale"):
        model.predict(milgpu.read("out/strips.h5").bags)
    with pytest.warns(DataWarning, match="'strips.h5' state no scale"):
        extract(images / "right.ome.tif", "stored")
    with pytest.warns(DataWarning, match="extracted otherwise"):
        milgpu.read("stored")


@pytest.mark.parametrize("name", ["x" * 251, "é" * 125])
def test_the_longest_name_of_an_image_is_that_of_its_features(images, name):
    Image.fromarray(tissue()).save(images / f"{name}.png")
    extract()
    assert milgpu.read("out").bag_ids.tolist() == [name]


def test_what_a_killed_run_left_is_deleted_but_not_what_a_live_one_writes(images):
    pytest.importorskip("fcntl")
    Image.fromarray(tissue()).save(images / "a.png")
    part = Path("out/tumor/.b.h5.0123abcd.part")
    with sharing(Path("out"), ".h5"):
        part.parent.mkdir()
        part.write_text("half")
        extract()
        assert part.exists()
    Path("out/.mine.download.part").write_text("a user's")
    extract()
    assert not part.exists()
    assert Path("out/.mine.download.part").exists()
