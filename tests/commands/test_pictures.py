"""From raw things to pictures of their instances, through the commands."""

import json
import os

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

import milgpu
from milgpu.core.schema import Tiling
from milgpu.learners import SILLogistic
from milgpu.report import best_instances
from milgpu.report.heatmaps import heat_map, write_geojson, write_maps
from milgpu.report.scored_slides import grid_step, scored_slides
from tests.data.slide_files import tissue, write_leica, write_tiff

RNG = np.random.default_rng(0)
GRID = np.argwhere(np.ones((40, 30))) * 256.0 + [1000, 77]
LAYOUTS = {
    "a grid": (GRID, 256),
    "a sample of a grid": (GRID[RNG.permutation(1200)[:40]], 256),
    "two grids": (np.concatenate([GRID[:300], GRID[600:] + 13]), 256),
    "two grids that start at multiples of 32": (np.concatenate([GRID[:300], GRID[600:] + 32]), 256),
    "two grids in the same rows": (np.concatenate([GRID[:600], GRID[630:] + np.array([32, 0])]), 256),
    "a sample of two grids": (np.concatenate([GRID[:600:17], GRID[600::19] + 13]), 256),
    "tiles by their numbers": ((GRID - GRID[0]) / 256, 1),
    "points": (RNG.uniform(0, 500, (200, 2)).round(1), None),
    "points at whole pixels": (RNG.uniform(0, 500, (200, 2)).round(), None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.filterwarnings("ignore:these bags are unlike")
def test_each_instance_is_drawn_where_it_lies_and_at_its_size(layout):
    coords, step = LAYOUTS[layout]
    assert grid_step(coords) == step
    is_high = np.arange(len(coords)) % 9 == 0
    model = SILLogistic().fit([[[1.0]], [[-1.0]]], [1, 0])
    (slide,) = scored_slides(
        milgpu.evaluate(model, milgpu.Dataset([np.where(is_high, 1.0, -1.0)[:, None]], coords=coords))
    )
    canvas = FigureCanvasAgg(heat_map(slide))
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba()).astype(int)[::-1]

    def redness(places):
        columns, rows = canvas.figure.axes[0].transData.transform(places).astype(int).T
        return pixels[rows, columns, 0] - pixels[rows, columns, 2]

    for share in (0.25, 0.75):
        shown = redness(coords + share * (step or 0))
        assert (shown[is_high] > 50).all()
        assert (shown[~is_high] < -50).mean() > 0.9
    if layout == "a sample of a grid":
        empty = GRID[~(GRID[:, None] == coords).all(2).any(1)]
        assert not redness(empty[((empty > coords.min(0)) & (empty < coords.max(0))).all(1)] + 128).any()


def write_images():
    """Every second image has a dark blue square, at a place of its own."""
    os.mkdir("images")
    rng = np.random.default_rng(0)
    places = {}
    for number in range(12):
        pixels = rng.integers(150, 200, (48, 64, 3), dtype=np.uint8)
        if number % 2:
            x, y = places[f"im{number}"] = (16 * rng.integers(4), 16 * rng.integers(3))
            pixels[y : y + 16, x : x + 16] = (20, 20, 120)
        Image.fromarray(pixels).save(f"images/im{number}.png")
    pd.DataFrame({"image": [f"im{n}.png" for n in range(12)], "label": np.arange(12) % 2}).to_csv(
        "labels.csv", index=False
    )
    return places


def test_two_commands_lead_from_images_to_maps_tiles_and_geojson(command, tmp_path, monkeypatch, capsys):
    places = write_images()
    encoder = "source.encoder={_target_:torch.nn.AdaptiveAvgPool2d,output_size:1}"
    command("extract", "source=images", "path=images", "out=features", "source.tile=16", encoder, folder="log")
    sheets = []
    monkeypatch.setattr(best_instances, "save_figure", lambda figure, path: sheets.append(figure))
    train = (
        "train",
        "learner=milr",
        "dataset=slides",
        "dataset.path=features",
        "dataset.labels=labels.csv",
        "cv.folds=3",
    )
    run = command(*train, "heatmaps=2", "geojson=true", "top_tiles=true", "resamples=0")
    assert len(list(run.glob("slides/*.png"))) == 2
    held_out = pd.read_csv(run / "instances.csv")
    for name, (x, y) in places.items():
        features = json.loads((run / f"slides/{name}.geojson").read_text())["features"]
        scores = [feature["properties"]["measurements"]["score"] for feature in features]
        assert scores == pytest.approx(held_out.score[held_out.bag_id == name].tolist())
        best = features[np.argmax(scores)]
        assert best["geometry"]["coordinates"] == [[[x, y], [x + 16, y], [x + 16, y + 16], [x, y + 16], [x, y]]]
        assert best["properties"]["objectType"] == "tile"
        assert best["properties"]["classification"] == {"name": "1", "color": [200, 30, 40]}  # QuPath needs both
    colours = [axes.images[0].get_array().mean((0, 1)) for axes in sheets[0].axes]
    np.testing.assert_allclose(colours[:6], [(20, 20, 120)] * 6)

    (tmp_path / "images/im0.png").unlink()
    command(*train, "heatmaps=1", "resamples=0")
    assert sorted(os.listdir(run / "slides")) == ["im0.csv", "im0.png"]
    assert "the map of im0 has no image" in capsys.readouterr().out

    (tmp_path / "images/im1.png").write_bytes(b"broken")
    command(*train, "heatmaps=false", "top_tiles=true", "resamples=0")
    assert "top_tiles leaves out im1" in capsys.readouterr().out
    assert len(sheets) == 2


def test_a_map_lies_over_its_image(tmp_path):
    Image.new("RGB", (300, 200), "purple").save(tmp_path / "a.png")
    data = milgpu.Dataset([[[1.0], [-1.0]]], coords=[[10, 20], [100, 50]])
    data.tilings = {"0": Tiling(30, tmp_path / "a.png")}
    (slide,) = scored_slides(milgpu.evaluate(SILLogistic().fit([[[1.0]], [[-1.0]]], [1, 0]), data))
    _, axes, _ = heat_map(slide).axes
    assert tuple(axes.images[0].get_extent()) == (*axes.get_xlim(), *axes.get_ylim()) == (0, 300, 200, 0)
    assert axes.collections[0].get_paths()[1].get_extents().bounds == (10, 20, 30, 30)


def scored(data):
    rows = np.outer([1.0, -1.0], np.ones(data.bags.n_features))
    return milgpu.evaluate(SILLogistic(threshold=None).fit(list(rows[:, None]), [1, 0]), data)


def first_ring(path):
    return json.loads(path.read_text())["features"][0]["geometry"]["coordinates"][0]


@pytest.mark.filterwarnings("ignore:these bags are unlike")
@pytest.mark.parametrize("is_stated", [True, False])
def test_geojson_is_in_the_pixels_of_the_scanned_area(tmp_path, is_stated):
    pytest.importorskip("openslide")
    write_leica(tmp_path / "in/a.scn", tissue(), (96, 64))
    write_tiff(tmp_path / "in/b.tif", tissue(128, 64), dots=(40_000, 20_000))
    milgpu.data.extract_images(tmp_path / "in", tmp_path / "out", encoder=torch.nn.AdaptiveAvgPool2d(1), tile=16)
    if is_stated:
        (tmp_path / "in/a.scn").unlink()
    else:
        with h5py.File(tmp_path / "out/a.h5", "r+") as file:
            del file["coords"].attrs["level0_origin"]
    slides = scored_slides(scored(milgpu.read(tmp_path / "out")))
    assert slides[0].coords[0].tolist() == [96 + 16, 64 + 16]
    for slide, corners in zip(slides, [[[16, 16], [32, 32]], [[32, 16], [64, 32]]], strict=True):
        write_geojson(tmp_path / "a.geojson", slide)
        assert first_ring(tmp_path / "a.geojson")[:3:2] == corners


def test_stamps_micrometres_become_pixels_or_are_not_written(command, capsys):
    os.mkdir("stamp")
    for number in range(4):
        with h5py.File(f"stamp/s{number}.h5", "w") as file:
            file["feats"] = RNG.normal(number % 2, 1, (3, 2))
            file["coords"] = [[256.0, 512.0], [768.0, 512.0], [768.0, 1024.0]]
            file.attrs.update(unit="um", tile_size_um=256.0, tile_size_px=224)
    pd.DataFrame({"slide": ["s0", "s1", "s2", "s3"], "label": [0, 1, 0, 1]}).to_csv("labels.csv", index=False)
    pd.DataFrame({"slide": ["s0", "s1", "s2"], "mpp": [0.25, 0.5, 0.5]}).to_csv("mpp.csv", index=False)
    data = ("dataset=slides", "dataset.path=stamp", "dataset.labels=labels.csv", "cv.folds=2", "threshold=none")
    run = command(
        "train", "learner=sil_logistic", *data, "heatmaps=false", "resamples=0", "geojson=true", "slide_mpp=mpp.csv"
    )
    assert first_ring(run / "slides/s0.geojson")[:3:2] == [[1024, 2048], [2048, 3072]]
    assert first_ring(run / "slides/s1.geojson")[:3:2] == [[512, 1024], [1024, 1536]]
    assert not (run / "slides/s3.geojson").exists()
    assert "'s3' get no GeoJSON" in capsys.readouterr().out


def test_every_id_gets_files_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr("milgpu.report.heatmaps.heat_map", lambda slide: Figure((1, 1)))
    ids = ["x" * 300, "x" * 301, "é" * 200, "a/b", "a%2Fb", "a%252Fb", "a\\b", "50%"]
    bags = milgpu.Bags.from_rows(np.ones((len(ids), 1)), ids)
    write_maps(tmp_path, scored_slides(scored(milgpu.Dataset(bags, coords=np.zeros((len(ids), 2))))))
    assert len(os.listdir(tmp_path)) == 2 * len(ids)
    assert {"a%2Fb.png", "50%.png"} <= set(os.listdir(tmp_path))


def test_a_users_slides_folder_costs_train_only_its_maps(command, tmp_path, capsys):
    write_images()
    milgpu.data.extract_images("images", "features", encoder=torch.nn.AdaptiveAvgPool2d(1), tile=16)
    os.renames("images", "run/slides")
    run = command("train", "dataset=slides", "dataset.path=features", "dataset.labels=labels.csv", "cv.folds=2")
    assert "warning: heat maps would replace" in capsys.readouterr().out
    assert len(os.listdir(run / "slides")) == 12
    assert (run / "model.safetensors").exists()


def test_two_commands_lead_from_smiles_to_a_model_and_predict_gives_the_best_conformers(command):
    Chem = pytest.importorskip("rdkit.Chem")
    smiles = [f"{'C' * length}{ring}" for ring in ("O", "c1ccccc1") for length in range(3, 7)]
    table = pd.DataFrame(
        {"smiles": smiles, "y": 0, "size [A]": list(map(len, smiles)), "split": ["train", "train", "test", "train"] * 2}
    )
    table.to_csv("in.csv", index=False)
    table[["smiles"]][::-1].to_csv("new.csv", index=False)
    extract = ("extract", "source=molecules", "source.descriptors=shape")
    command(*extract, "path=in.csv", "out=in.parquet", "source.label='size [A]'", "source.target=regression")
    run = command("train", "learner=milr", "dataset=file", "dataset.path=in.parquet", folder="model")
    assert pd.read_csv(run / "bags.csv").bag_id.tolist() == [3, 7]
    command(*extract, "path=new.csv", "out=new.parquet")
    out = command("predict", "model=model/model.safetensors", "dataset.path=new.parquet", folder="new")
    scores = pd.read_csv(out / "instances.csv")
    best = scores.loc[scores.groupby("bag_id").score.idxmax()]
    records = list(Chem.SDMolSupplier(str(out / "best_conformers.sdf")))
    assert [mol.GetProp("_Name") for mol in records] == best.instance_id.tolist()
    assert [float(mol.GetProp("score")) for mol in records] == pytest.approx(best.score.tolist())
    assert [Chem.MolToSmiles(mol) for mol in records] == smiles[::-1]
