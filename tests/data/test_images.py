import json
import os
import struct
import sys
import zlib

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import milgpu
from benchmarks import tiled_tiff
from milgpu.data import extract_images, from_images
from milgpu.learners import MILR
from milgpu.runtime.errors import DataWarning, InputError


class Colour(torch.nn.Module):
    """A tile's mean colour, in bytes."""

    def __init__(self, factor=255.0):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.tensor(factor))

    def forward(self, x):
        return self.factor * x.mean((2, 3))


def noise(seed, height=40, width=60):
    return np.random.default_rng(seed).integers(30, 200, (height, width, 3), dtype=np.uint8)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(4):
        Image.fromarray(noise(number)).save(tmp_path / f"images/{number:03}.png")
    return tmp_path / "images"


def extracted(folder, out="out", **settings):
    return from_images(folder, folder.parent / out, **{"encoder": Colour(), "tile": 20} | settings)


def test_each_tile_is_its_pixels_and_blank_ones_are_left_out(tmp_path):
    pixels = noise(0, 45, 65)
    pixels[:20, 20:40] = 245
    pixels[20:40, :20] = 0
    Image.fromarray(pixels).save(tmp_path / "a.png")
    data = extracted(tmp_path / "a.png", batch_size=3)
    assert data.coords.tolist() == [[0, 0], [40, 0], [20, 20], [40, 20]]
    expected = [pixels[y : y + 20, x : x + 20].mean((0, 1)) for x, y in data.coords.astype(int)]
    np.testing.assert_allclose(data.bags[0], expected, atol=1e-3)
    assert extracted(tmp_path / "a.png", "all", min_tissue=0, overlap=0.5).bags.n_instances == 3 * 5
    with h5py.File(tmp_path / "out/a.h5") as file:
        assert (file["coords"].attrs["patch_size_level0"], file["features"].attrs["encoder"]) == (20, "Colour")


def test_images_as_users_save_them_give_the_same_features(tmp_path):
    pytest.importorskip("openslide")  # which tells a plain TIFF from a slide
    grey = noise(0)[..., 0]
    upright = Image.fromarray(grey)
    exif = Image.Exif()
    exif[0x0112] = 6
    folder = tmp_path / "in"
    folder.mkdir()
    upright.convert("RGB").save(folder / "rgb.bmp")
    upright.save(folder / "grey.TIF")
    upright.convert("RGBA").save(folder / "alpha v1.2.png")
    upright.convert("P").save(folder / "palette ü.png")
    upright.rotate(90, expand=True).save(folder / "turned.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "deep.png")
    (folder / "._rgb.bmp").write_bytes(b"finder")
    data = extracted(folder)
    assert len(data) == 6
    for bag in data.bags:
        np.testing.assert_array_equal(bag, data.bags[0])


def test_points_give_centred_patches_and_labels(folder):
    points = pd.DataFrame({"Image": ["000.png", "001", "000.png", "002", "003"], "X": [30, 5, 10, 30, 30], "Y": 20.2})
    points["kind"] = ["tumour", "NA", "stroma", "stroma", "tumour"]
    points.to_csv(folder.parent / "points.csv", sep=";", decimal=",", index=False)
    data = extracted(folder, points=folder.parent / "points.csv", instance_label="kind", positive="tumour")
    np.testing.assert_array_equal(data.instance_labels, [1, 0, np.nan, 0, 1])
    np.testing.assert_allclose(data.bags[0][0], noise(0)[10:30, 20:40].mean((0, 1)), atol=1e-3)
    np.testing.assert_allclose(data.bags[1][0], 0.75 * noise(1)[10:30, :15].mean((0, 1)) + 0.25 * 255, atol=1e-3)


@pytest.mark.parametrize(("mpp", "side"), [(0.5, 256), (None, 128), (1.0, 512)])
def test_a_slide_is_tiled_at_the_chosen_resolution_without_its_glass(tmp_path, mpp, side):
    pytest.importorskip("openslide")
    tiled_tiff.write_slide(tmp_path / "slide.svs", 4096, 2560)
    data = extracted(tmp_path / "slide.svs", tile=128, mpp=mpp, pixels=8, min_tissue=0.9)
    tissue = tiled_tiff.has_tissue(4096, 2560).repeat(256, 0).repeat(256, 1)
    whole = tissue.reshape(2560 // side, side, -1, side).all((1, 3))
    np.testing.assert_array_equal(data.coords, np.argwhere(whole)[:, ::-1] * side)
    np.testing.assert_allclose(data.bags[0], np.broadcast_to(tiled_tiff.TISSUE, (whole.sum(), 3)), atol=1e-3)
    assert data.tilings["slide"].size == side


def test_no_read_of_a_slide_grows_with_it(tmp_path, monkeypatch):
    openslide = pytest.importorskip("openslide")
    read_region = openslide.OpenSlide.read_region
    sides = []
    monkeypatch.setattr(openslide.OpenSlide, "read_region", lambda *own: sides.extend(own[3]) or read_region(*own))
    tiled_tiff.write_slide(tmp_path / "slide.svs", 8192, 1024)
    extracted(tmp_path / "slide.svs", tile=128, pixels=8)
    assert max(sides) <= 1025


def test_a_bad_file_is_named_and_the_rest_go_on(folder, caplog):
    (folder / "cut.png").write_bytes((folder / "000.png").read_bytes()[:200])
    (folder / "text.svs").write_text("no slide")
    Image.new("RGB", (40, 40), "white").save(folder / "blank.png")
    Image.fromarray(noise(0, 5, 5)).save(folder / "small.png")
    Image.fromarray(noise(0)).save(folder / "003.bmp")
    with pytest.warns(DataWarning, match="5 of 8 images were left out"):
        report = extract_images(folder, folder.parent / "out", encoder=Colour(), tile=20)
    assert sorted(report.failed) == ["003", "blank", "cut", "small", "text"]
    assert all(f"left out {name}: " in caplog.text for name in report.failed)
    assert sorted(os.listdir(report.out)) == ["000.h5", "001.h5", "002.h5"]


def test_it_resumes_and_redoes_only_a_changed_image(folder):
    extracted(folder)
    (folder.parent / "out/003.h5").unlink()
    Image.fromarray(noise(9)).save(folder / "000.png")
    assert extract_images(folder, folder.parent / "out", encoder=Colour(), tile=20).reused == 2
    assert extracted(folder).bags.digest() == extracted(folder, "fresh").bags.digest()


def test_other_files_are_never_replaced(folder):
    extracted(folder)
    with pytest.raises(InputError, match=r"other settings \(tile 20 against 10\)"):
        extracted(folder, tile=10, pixels=20)
    with h5py.File(folder.parent / "out/000.h5", "w") as file:
        file["features"] = np.ones((1, 3))
    with pytest.raises(InputError, match=r"was not written by milgpu\.extract"):
        extracted(folder)


def test_a_model_warns_of_data_that_were_extracted_another_way(folder, tmp_path, recwarn):
    milgpu.save(MILR().fit(extracted(folder).bags, [0, 1, 0, 1]), tmp_path / "model")
    model = milgpu.load(tmp_path / "model")
    model.predict(extracted(folder, "same", batch_size=1).bags)
    assert not recwarn
    for out, settings in {"tile": {"tile": 10}, "weights": {"encoder": Colour(1.0)}}.items():
        with pytest.warns(DataWarning, match=f"extracted differently .*{out}"):
            model.predict(extracted(folder, out, **settings).bags)


def test_subfolders_stay_classes(folder):
    for number, name in enumerate(["normal", "tumor"] * 2):
        (folder / name).mkdir(exist_ok=True)
        (folder / f"{number:03}.png").rename(folder / name / f"{number:03}.png")
    assert extracted(folder).labels.tolist() == ["normal", "tumor"] * 2


@pytest.fixture(params=["resnet", "vit"])
def pretrained(request, tmp_path):
    """A tiny model of transformers in a folder, and its features of some normalised pixels."""
    transformers = pytest.importorskip("transformers")
    if request.param == "resnet":
        model = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]))
    else:
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        model = transformers.ViTModel(transformers.ViTConfig(image_size=64, **sizes), add_pooling_layer=False)
    model.eval().save_pretrained(tmp_path / "tiny")
    (tmp_path / "tiny/preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0.5] * 3, "image_std": [0.2] * 3})
    )
    if request.param == "resnet":
        return tmp_path / "tiny", model, lambda x: model(x).pooler_output.flatten(1)
    return tmp_path / "tiny", model, lambda x: model(x).last_hidden_state[:, 0]


@pytest.mark.cpu  # a card's convolutions round to TF32
def test_a_hugging_face_folder_gives_the_models_own_features_and_never_a_pickle(pretrained, tmp_path):
    path, model, features = pretrained
    Image.fromarray(noise(0, 64, 64)).save(tmp_path / "a.png")
    data = extracted(tmp_path / "a.png", encoder=path, tile=64)
    x = (torch.tensor(noise(0, 64, 64)).permute(2, 0, 1)[None] / 255 - 0.5) / 0.2
    np.testing.assert_allclose(data.bags[0], features(x).detach(), atol=1e-5)
    assert extract_images(tmp_path / "a.png", tmp_path / "out", encoder=path, tile=64).reused == 1

    (path / "model.safetensors").unlink()
    torch.save(model.state_dict(), path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"cannot load the encoder .* safetensors"):
        extracted(tmp_path / "a.png", "pickled", encoder=path, tile=64)


def test_a_models_own_code_is_not_run(folder, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "own").mkdir()
    (tmp_path / "own/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (tmp_path / "own/config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(InputError, match="needs remote code"):
        extracted(folder, encoder=tmp_path / "own")
    assert not (tmp_path / "ran").exists()


def test_a_device_gives_the_cpus_features(folder, accelerator):
    np.testing.assert_allclose(
        extracted(folder, "device", device=accelerator).bags[0], extracted(folder).bags[0], atol=1e-3
    )


def test_a_missing_extra_is_one_line(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"needs transformers .* scripts/setup images"):
        extracted(folder, encoder="any/model")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tile": 100}, "none of the images could be used; 000: it is 60 by 40 pixels"),
        ({"overlap": 1}, "overlap must be"),
        ({"encoder": torch.nn.Linear(7, 2)}, "the encoder does not take the shape"),
        ({"points": pd.DataFrame({"image": ["z"], "x": 1, "y": 1})}, "the points name the image 'z'"),
        ({"points": pd.DataFrame({"image": ["000"], "row": 1})}, "need the columns image, x and y"),
    ],
)
def test_mistakes_are_named(folder, settings, message):
    with pytest.raises(InputError, match=message):
        extracted(folder, **settings)


def test_no_stale_features_pass_for_an_images(folder, tmp_path):
    extracted(folder)
    (folder / "000.png").rename(folder / "moved.png")
    (folder / "001.png").write_bytes(b"broken")
    with pytest.warns(DataWarning) as caught:
        assert extracted(folder).bag_ids.tolist() == ["000", "002", "003", "moved"]
    assert any("still has the features of '000', whose" in str(warning.message) for warning in caught)
    Image.fromarray(noise(7)).save(tmp_path / "002.png")
    with pytest.raises(InputError, match="holds the features of"):
        extracted(tmp_path / "002.png")


def test_encoders_without_weights_are_told_apart(folder):
    extracted(folder, encoder=torch.nn.AdaptiveAvgPool2d(1))
    with pytest.raises(InputError, match="other settings"):
        extracted(folder, encoder=torch.nn.AdaptiveMaxPool2d(1))


def test_images_of_an_unclear_meaning_are_refused(tmp_path):
    pytest.importorskip("openslide")
    Image.fromarray(noise(0)[..., 0].astype(np.uint16) * 16).save(tmp_path / "camera.png")
    Image.fromarray(noise(0)).save(tmp_path / "stack.tif", save_all=True, append_images=[Image.fromarray(noise(1))])
    for name, message in [("camera.png", "at most 12 of its 16 bits"), ("stack.tif", "several pages")]:
        with pytest.raises(InputError, match=message):
            extracted(tmp_path / name)


class Scaled(torch.nn.Module):
    def __init__(self, factor, noise=0.0):
        super().__init__()
        self.factor = factor
        self.noise = noise

    def forward(self, x):
        return self.factor * x.mean((2, 3)) + self.noise * torch.randn(len(x), 1).to(x.device)


def test_an_encoders_plain_settings_count_and_a_random_one_is_refused(folder):
    extracted(folder, encoder=Scaled(1))
    with pytest.raises(InputError, match="other settings"):
        extracted(folder, encoder=Scaled(255))
    with pytest.raises(InputError, match="other features each time"):
        extracted(folder, "random", encoder=Scaled(1, noise=1.0))


def test_a_masked_autoencoder_sees_the_whole_tile_and_damaged_weights_are_named(folder, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTMAEConfig(image_size=64, initializer_range=1.0, **sizes)
    transformers.ViTMAEModel(config).save_pretrained(tmp_path / "mae")
    first, second = (extracted(folder, out, encoder=tmp_path / "mae", mean=0.5, std=0.5).bags[0] for out in "ab")
    np.testing.assert_allclose(first, second, atol=1e-3)
    weights = tmp_path / "mae/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InputError, match="cannot load the encoder"):
        extracted(folder, "c", encoder=tmp_path / "mae")


def test_a_linked_folder_counts_and_a_loop_ends(folder, tmp_path):
    (tmp_path / "all/normal").mkdir(parents=True)
    Image.fromarray(noise(9)).save(tmp_path / "all/normal/a.png")
    (tmp_path / "all/tumor").symlink_to(folder)
    (tmp_path / "all/normal/up").symlink_to(tmp_path / "all")
    assert extracted(tmp_path / "all").labels.tolist().count("tumor") == 4


def test_features_of_an_image_that_is_now_left_out_are_warned_of(folder):
    points = pd.DataFrame({"image": ["000", "001", "002", "003"], "x": 20, "y": 20})
    extracted(folder, points=points)
    with pytest.warns(DataWarning) as caught:
        extracted(folder, points=points[1:])
    assert any("still has the features of '000'" in str(warning.message) for warning in caught)


def test_extracting_again_finds_images_that_have_moved(folder, tmp_path):
    before = extracted(folder).bags.x
    moved = folder.rename(tmp_path / "moved")
    assert extract_images(moved, tmp_path / "out", encoder=Colour(), tile=20).reused == 4
    data = milgpu.read(tmp_path / "out")
    assert data.tilings["000"].image.samefile(moved / "000.png")
    assert torch.equal(data.bags.x, before)


def test_twelve_bits_of_colour_and_a_stack_that_is_cut_short_are_left_out(folder):
    pytest.importorskip("openslide")

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = b"".join(b"\0" + row.tobytes() for row in (16 * noise(0).astype(int)).astype(">u2"))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 60, 40, 16, 2, 0, 0, 0))
    content = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    (folder / "camera.png").write_bytes(content)
    Image.fromarray(noise(0)).save(folder / "cut.tif", save_all=True, append_images=[Image.fromarray(noise(1))])
    (folder / "cut.tif").write_bytes((folder / "cut.tif").read_bytes()[:5000])
    with pytest.warns(UserWarning, match="were left out|EXIF"):
        report = extract_images(folder, folder.parent / "out", encoder=Colour(), tile=20, min_tissue=0)
    assert "at most 12 of its 16 bits" in report.failed["camera"]
    assert "cannot be read as an image" in report.failed["cut"]
    assert report.done == 4


class Layered(torch.nn.Module):
    """A convolution and a linear layer, whose output is taken less an offset that bfloat16 cannot carry."""

    def __init__(self, offset):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.offset = torch.nn.Conv2d(3, 8, 4, 4), torch.nn.Linear(8, 16), offset

    def forward(self, x):
        x = self.first(x)
        assert x.dtype == torch.float32
        return self.last(x.mean((2, 3))) + self.offset - self.offset


@pytest.mark.parametrize(
    ("offset", "precision", "is_mixed"), [(0, "auto", True), (50, "auto", False), (0, "float32", False)]
)
def test_bfloat16_is_used_only_if_it_agrees(offset, precision, is_mixed, folder, monkeypatch):
    exact = extracted(folder, "exact", encoder=Layered(offset), device="cpu").bags.x
    monkeypatch.setattr("milgpu.data.raw.encoders.multiplies_bfloat16", lambda device: True)
    monkeypatch.setattr("milgpu.data.raw.encoders.FEWEST_WEIGHTS", 0)
    x = extracted(folder, encoder=Layered(offset), precision=precision, device="cpu").bags.x
    assert torch.equal(x, exact) != is_mixed
    assert torch.cosine_similarity(x, exact).min() > 0.999


def test_the_jobs_of_a_sweep_share_a_cohort(folder):
    options = {"encoder": Colour(), "tile": 20}
    done = [extract_images(folder, folder.parent / "parts", part=part, parts=5, **options).done for part in (3, 0, 4)]
    assert done == [1, 1, 0]
    assert extract_images(folder, folder.parent / "parts", **options).reused == 2
    assert torch.equal(extracted(folder, "parts").bags.x, extracted(folder).bags.x)
    (folder / "003.png").write_bytes(b"")
    with pytest.warns(DataWarning, match="1 of 1 images were left out"):
        extract_images(folder, folder.parent / "other", part=3, parts=4, **options)
    with pytest.raises(InputError, match="part must be from 0 to 1"):
        extracted(folder, part=2, parts=2)


def test_a_slide_has_the_same_tiles_when_they_are_found_ahead(tmp_path):
    pytest.importorskip("openslide")
    (tmp_path / "in").mkdir()
    for name, width in (("a", 4096), ("b", 8192)):
        tiled_tiff.write_slide(tmp_path / f"in/{name}.tiff", width, 4096, jpeg_levels=2)
    both = extracted(tmp_path / "in", tile=128)
    alone = from_images(tmp_path / "in/b.tiff", tmp_path / "alone", encoder=Colour(), tile=128)
    np.testing.assert_array_equal(both[[1]].coords, alone.coords)
    assert both.bags.sizes[1] > 1.5 * both.bags.sizes[0]
