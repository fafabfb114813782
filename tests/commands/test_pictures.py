"""From raw things to pictures of their instances, through the commands."""

import json
import os

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

import milgpu
from milgpu.core.origins import Tiling
from milgpu.learners import SILLogistic
from milgpu.report import best_instances
from milgpu.report.heatmaps import heat_map
from milgpu.report.scored_slides import grid_step, scored_slides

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
        assert (best["properties"]["objectType"], best["properties"]["classification"]) == ("tile", {"name": "1"})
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
