import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

import milgpu
from milgpu import InputError
from milgpu.data.slides.streaming import SlideFile
from milgpu.evaluation.validation import given_splits
from milgpu.learners import SILLogistic
from milgpu.runtime.errors import DataWarning
from tests.helpers import make, planted

DATA = planted(12)
IDS = ["001", "TCGA-AB.01-DX1.F0", *(f"s{number:02}" for number in range(10))]


def write(folder, name, x, kind="h5"):
    folder.mkdir(parents=True, exist_ok=True)
    x = np.asarray(x, np.float32)
    if kind == "h5":
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["features"], file["coords"] = x, 256 * np.arange(2 * len(x)).reshape(-1, 2)
    elif kind == "npy":
        np.save(folder / f"{name}.npy", x)
    else:
        torch.save(torch.tensor(x) if kind == "pt" else x, folder / f"{name}.pt")


@pytest.fixture
def slides(tmp_path):
    for name, x in zip(IDS, DATA.bags, strict=True):
        write(tmp_path / "h5_files", name, x)
    labels = np.array(["normal", "tumour"])[DATA.labels]
    patients = [f"p{number % 6}" for number in range(12)]
    pd.DataFrame({"case_id": patients, "slide_id": IDS, "label": labels})[::-1].to_csv(
        tmp_path / "labels.csv", index=False
    )
    return lambda **options: milgpu.read(
        tmp_path, **{"labels": tmp_path / "labels.csv", "positive": "tumour"} | options
    )


@pytest.mark.parametrize(
    ("folder", "kind"), [("", "h5"), ("", "npy"), ("pt_files", "pt"), ("features_uni", "h5"), ("features_uni", "array")]
)
def test_every_layout(tmp_path, folder, kind):
    for name, x in zip(IDS, DATA.bags, strict=True):
        write(tmp_path / folder, name, x, kind)
    data = milgpu.read(tmp_path)
    assert (data.bag_ids.tolist(), data.labels, data.coords is None) == (IDS, None, kind != "h5")
    np.testing.assert_array_equal(data.bags.x, DATA.bags.x.float())
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(data.bags[[3, 1]]))[1], DATA.bags[1].float())


def test_files_are_read_on_demand_through_a_bounded_cache(slides, monkeypatch):
    reads = []
    read = SlideFile.read
    monkeypatch.setattr(SlideFile, "read", lambda self: reads.append(self.path.stem) or read(self))
    data = slides(cache_mb=150 / 2**20)
    assert (reads, data[2:5].bags.n_instances) == ([], DATA.bags.sizes[2:5].sum())
    assert data.bags[0] is data.bags[0]
    assert reads == ["001"]
    lazy = make("ABMIL", max_instances=8).fit(data.bags, data.labels).decision_function(data.bags)
    assert 0 < data.bags.cache.held <= 150
    loaded = make("ABMIL").fit(DATA.bags.to(dtype=torch.float32), DATA.labels).decision_function(data.bags.loaded())
    np.testing.assert_allclose(lazy, loaded, atol=1e-6)


def test_folds_keep_patients_together_for_any_learner(slides):
    data = slides()
    folds = milgpu.cross_validate(SILLogistic(), data, 3).folds
    assert sum(len(set(data.groups[fold.test])) for fold in folds) == 6
    assert data.labels.tolist() == ["normal", "tumour"] * 6


def test_split_tables(slides, tmp_path):
    parts = np.array(["train"] * 6 + ["val"] * 2 + ["test"] * 3 + [""])
    ragged = pd.DataFrame({part: pd.Series(np.array(IDS)[parts == part]) for part in ("train", "val", "test")})
    paired = {}
    for part in ragged:
        paired[f"{part}_slide_path"] = "/data/pt_files/" + ragged[part] + ".pt"
        paired[f"{part}_label"] = pd.Series(DATA.labels[parts == part])
    (tmp_path / "splits").mkdir()
    ragged.to_csv(tmp_path / "splits/splits_10.csv")
    ragged.rename(columns={"val": "test", "test": "val"}).to_csv(tmp_path / "splits/splits_2.csv")
    pd.DataFrame({part: parts == part for part in ragged}, IDS).to_csv(tmp_path / "splits/splits_10_bool.csv")
    pd.DataFrame({"slide_id": IDS, "Split": parts}).to_csv(tmp_path / "long.csv", index=False)
    pd.DataFrame(paired).to_csv(tmp_path / "paired.csv", index=False)
    for name in ("splits/splits_10.csv", "splits/splits_10_bool.csv", "long.csv", "paired.csv", "splits"):
        data = slides(splits=tmp_path / name, allow_overlap=True)
        assert data.parts[:, -1].tolist() == parts.tolist()
    (_, first, _), (train, test, validation) = given_splits(data)
    assert (first.tolist(), test.tolist(), train[validation].tolist()) == ([6, 7], [8, 9, 10], [6, 7])
    with pytest.warns(DataWarning, match="1 slide has a file but no label: s09"):
        assert milgpu.read(tmp_path, splits=tmp_path / "paired.csv").labels.tolist() == DATA.labels[:11].tolist()


def test_faulty_slides_are_named(slides, tmp_path):
    folder = tmp_path / "h5_files"
    (folder / "s00.h5").rename(folder / "stray.h5")
    with pytest.warns(DataWarning) as caught:
        assert len(slides()) == 11
    assert [str(warning.message).split(" has ")[1] for warning in caught] == [
        "a file but no label: stray",
        "no file: s00",
    ]
    (folder / "stray.h5").unlink()
    for x, message in [
        (np.ones((0, 3)), "'s00' has no patches"),
        (np.ones(3), "one vector"),
        (np.ones((2, 4)), "has 4"),
    ]:
        write(folder, "s00", x)
        with pytest.raises(InputError, match=message):
            slides()
    write(folder, "s00", np.ones(0))
    with pytest.warns(DataWarning, match="no patches: s00"):
        assert len(slides(skip_empty=True)) == 11
    write(folder, "s00", [[1, 1, 1], [1, np.nan, 1]])
    with pytest.raises(InputError, match="bag s00 has NaN in instance 1"):
        milgpu.cross_validate(make("ABMIL"), slides(), 2)
    (folder / "s00.h5").write_bytes((folder / "s00.h5").read_bytes()[:900])
    with pytest.raises(InputError, match=r"s00\.h5 is cut short"):
        slides()


def write_weights(folder, weights):
    table = pd.DataFrame({"slide_id": IDS, "label": DATA.labels, "weight": weights})
    table[::-1].to_csv(folder / "weighted.csv", sep=";", index=False)
    return {"labels": folder / "weighted.csv", "positive": None}


def test_weights_come_from_the_table_of_labels(slides, tmp_path):
    options = write_weights(tmp_path, ["0", *(f"{number},5" for number in range(11))])
    data = slides(weight="weight", **options)
    assert data.weights.tolist() == [0, *(number + 0.5 for number in range(11))]
    assert slides(**options).weights is None
    assert slides(**options).bags.schema.options == {"dtype": "float32"}
    assert len(slides(like=data.bags.schema, **options)) == len(slides(like=data.bags.schema)) == 12
    options = write_weights(tmp_path, "1,125")
    with pytest.raises(InputError, match="decimal=comma"):
        slides(weight="weight", **options)
    assert slides(weight="weight", decimal="comma", **options).weights.tolist() == [1.125] * 12


@pytest.mark.parametrize(
    ("cell", "message"),
    [("", "has no weight"), ("NA", "has no weight"), ("-1", "has the weight -1"), ("high", "has the weight 'high'")],
)
def test_a_bad_weight_names_its_slide(slides, tmp_path, cell, message):
    with pytest.raises(InputError, match=f"s09 {message}"):
        slides(weight="weight", **write_weights(tmp_path, ["1"] * 11 + [cell]))


def test_weights_need_a_row_for_each_slide(slides, tmp_path):
    with pytest.raises(InputError, match="name that table with labels="):
        slides(labels=None, weight="weight")
    pd.DataFrame({"train": IDS, "train_label": DATA.labels, "weight": 1}).to_csv(tmp_path / "paired.csv")
    with pytest.raises(InputError, match="a row for each slide"):
        slides(labels=tmp_path / "paired.csv", weight="weight")


def test_a_pt_file_cannot_run_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save(Touch(), tmp_path / "a.pt")
    with pytest.raises(InputError, match="could run code"):
        milgpu.read(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_real_tables_and_a_real_coordinates_file(public, tmp_path):
    with pytest.raises(InputError, match="holds only patch coordinates"):
        milgpu.read(public / "slides")
    split = public / "slides" / "camelyon16_fold0.csv"
    table = public / "slides" / "tcga-ot_test.csv"
    for name in pd.read_csv(split)[["train", "val", "test"]].stack().dropna():
        write(tmp_path / "camelyon", name, [[0]], "npy")
    data = milgpu.read(tmp_path / "camelyon", splits=split)
    masks = [data.parts[:, 0] == part for part in ("train", "val", "test")]
    counts = [(mask.sum(), data.labels[mask].sum()) for mask in masks]
    assert counts == [(216, 89), (54, 22), (129, 49)]
    for name in pd.read_csv(table).slide_id:
        write(tmp_path / "tcga", name, [[0]], "npy")
    data = milgpu.read(tmp_path / "tcga", labels=table, label="OncoTreeCode")
    assert (len(data), len(set(data.groups)), len(set(data.labels))) == (1348, 1147, 46)
