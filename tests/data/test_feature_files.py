"""Slides' features as other tools write them."""

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import milgpu
from milgpu import InputError
from milgpu.runtime.errors import DataWarning
from tests.helpers import make

pytestmark = pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning")
X = np.random.default_rng(0).normal(size=(4, 5, 3)).astype(np.float32)
COORDS = np.arange(40).reshape(4, 5, 2)
TRUTH = np.arange(20).reshape(4, 5) % 7 == 0


def hdf5(path, attrs=(), **arrays):
    with h5py.File(path, "w") as file:
        file.attrs.update(attrs)
        for name, array in arrays.items():
            file[name] = array


def sparse_anndata(stem, x, coords):
    matrix = scipy.sparse.csr_array(x)
    parts = {f"X/{name}": getattr(matrix, name) for name in ("data", "indices", "indptr")}
    hdf5(f"{stem}.h5ad", **parts, **{"obsm/spatial": coords})
    with h5py.File(f"{stem}.h5ad", "a") as file:
        file["X"].attrs.update({"encoding-type": "csr_matrix", "shape": x.shape})


def slideflow(stem, x, coords):
    torch.save(torch.tensor(x), f"{stem}.pt")
    np.savez(f"{stem}.index.npz", coords)


def slideflow_npy(stem, x, coords):
    np.save(stem, x)
    np.save(f"{stem}.index.npy", coords)


def growable(stem, x, coords):
    """In this version of the format, HDF5 misreports the places of chunks when the last axis can grow."""
    with h5py.File(f"{stem}.h5", "w", libver="latest") as file:
        file.create_dataset("features", data=x, maxshape=(len(x), None), chunks=(1, x.shape[1]))
        file["coords"] = coords


def beside(stem, x, coords):
    np.save(stem, x)
    (stem.parent.parent / "coords").mkdir(exist_ok=True)
    np.save(stem.parent.parent / "coords" / stem.name, coords)


WRITERS = {
    "UNI2": lambda stem, x, c: hdf5(f"{stem}.h5", features=x[None], coords=c[None], annots=np.zeros((1, 5, 1))),
    "GigaPath": lambda stem, x, c: torch.save(
        {"tile_embeds": torch.tensor(x), "coords": torch.tensor(c)}, f"{stem}.pt"
    ),
    "Slideflow": slideflow,
    "Slideflow's npy": slideflow_npy,
    "a growable last axis": growable,
    "AnnData": lambda stem, x, c: hdf5(f"{stem}.h5ad", X=x, **{"obsm/spatial": c}),
    "sparse AnnData": sparse_anndata,
    "npz": lambda stem, x, c: np.savez(stem, features=x, coords=c),
    "a folder of coordinates": beside,
    "CSV": lambda stem, x, c: pd.DataFrame(x).assign(x=c[:, 0], y=c[:, 1]).to_csv(f"{stem}.csv"),
}


@pytest.mark.parametrize("tool", WRITERS)
def test_features_and_coordinates_come_back(tool, tmp_path):
    (tmp_path / "features").mkdir()
    for number in range(4):
        WRITERS[tool](tmp_path / "features" / f"s{number}", X[number], COORDS[number])
    data = milgpu.read(tmp_path, cache_mb=0)
    assert data.bag_ids.tolist() == ["s0", "s1", "s2", "s3"]
    np.testing.assert_array_equal(data.bags.x, X.reshape(-1, 3))
    np.testing.assert_array_equal(data.coords, COORDS.reshape(-1, 2))
    streamed, loaded = (make("ABMIL").fit(bags, [0, 1, 0, 1]) for bags in (data.bags, list(X)))
    np.testing.assert_allclose(streamed.decision_function(data.bags), loaded.decision_function(list(X)), atol=1e-5)


@pytest.mark.parametrize("tool", WRITERS)
def test_one_slides_file_is_read_without_its_neighbours(tool, tmp_path):
    (tmp_path / "features").mkdir()
    for number in range(2):
        WRITERS[tool](tmp_path / "features" / f"s{number}", X[number], COORDS[number])
    path = next(path for path in (tmp_path / "features").glob("s1.*") if path.stem == "s1")
    could_be_a_table = path.suffix in (".npy", ".npz", ".csv")
    data = milgpu.read(path, format="slides" if could_be_a_table else None)
    assert data.bag_ids.tolist() == ["s1"]
    np.testing.assert_array_equal(data.bags.x, X[1])
    np.testing.assert_array_equal(data.coords, COORDS[1])


@pytest.mark.parametrize("header", [True, False])
def test_dsmils_files_in_class_folders(tmp_path, header):
    paths = [f"{number % 2}-class/s{number}.csv" for number in range(4)]
    for path, x in zip(paths, X, strict=True):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        pd.DataFrame(x).to_csv(tmp_path / path, index=False, header=header)
    pd.DataFrame({"0": [f"datasets/{path}" for path in paths], "label": [0, 1, 0, 1]}).to_csv(
        tmp_path / "all.csv", index=False
    )
    data = milgpu.read(tmp_path, labels=tmp_path / "all.csv")
    assert data.labels.tolist() == [0, 1, 0, 1]
    np.testing.assert_array_equal(data.bags.x, X.reshape(-1, 3))


def test_subfolders_give_classes_and_parts_and_tell_equal_names_apart(tmp_path):
    folders = ["test/normal", "test/tumor", "train/normal", "train/tumor"]
    for folder, x in zip(folders, X, strict=True):
        (tmp_path / folder).mkdir(parents=True)
        np.save(tmp_path / folder / f"{len(folder) % 2}.npy", x)
    data = milgpu.read(tmp_path)
    assert data.bag_ids.tolist() == ["test/normal/1", "test/tumor/0", "train/normal/0", "train/tumor/1"]
    assert (data.labels.tolist(), data.parts[:, 0].tolist()) == (["normal", "tumor"] * 2, ["test"] * 2 + ["train"] * 2)


def test_named_arrays_and_instance_labels_are_remembered(tmp_path):
    for number in range(4):
        arrays = {
            "obsm/uni": X[number],
            "obs/tumour/codes": TRUTH[number] * 1,
            "obs/tumour/categories": [b"no", b"yes"],
        }
        hdf5(tmp_path / f"s{number}.h5ad", X=np.ones((5, 9)), where=COORDS[number], **arrays)
    data = milgpu.read(tmp_path, features="obsm/uni", instance_label="tumour", coords="where")
    for found in (data, milgpu.read(tmp_path, like=data.bags.schema)):
        np.testing.assert_array_equal(found.bags.x, X.reshape(-1, 3))
        np.testing.assert_array_equal(found.coords, COORDS.reshape(-1, 2))
        np.testing.assert_array_equal(found.instance_labels == "yes", TRUTH.ravel())
    for option in ("features", "coords", "instance_label"):
        with pytest.raises(InputError, match="'typo'"):
            milgpu.read(tmp_path, **{option: "typo"})


def test_slides_without_a_file_of_instance_labels_have_unknown_ones(tmp_path):
    for folder in ("features", "patch_labels"):
        (tmp_path / folder).mkdir()
    for number in range(2):
        np.save(tmp_path / "features" / f"s{number}", X[number])
    np.save(tmp_path / "patch_labels" / "s1", TRUTH[1])
    np.testing.assert_array_equal(milgpu.read(tmp_path).instance_labels, [*[np.nan] * 5, *TRUTH[1]])


def test_mixed_encoders_and_single_vectors_are_warned_of(tmp_path):
    for number, encoder in enumerate(["uni", "uni", "conch"]):
        hdf5(tmp_path / f"s{number}.h5", {"extractor": encoder}, feats=X[number])
    with pytest.raises(InputError, match=r"different encoders.*not from 'uni': slide 's2'"):
        milgpu.read(tmp_path)
    for number in range(3):
        hdf5(tmp_path / f"s{number}.h5", feats=X[number, :1])
    with pytest.warns(DataWarning, match="every file holds one vector"):
        milgpu.read(tmp_path)


def test_a_test_folder_beside_class_folders_is_held_out(tmp_path):
    for number, folder in enumerate(["normal", "tumor", "test", "test"]):
        (tmp_path / folder).mkdir(exist_ok=True)
        np.save(tmp_path / folder / f"s{number}", X[number])
    data = milgpu.read(tmp_path, labels=pd.Series([0, 1, 0, 1], ["s0", "s1", "s2", "s3"]))
    assert data.parts[:, 0].tolist() == ["train", "train", "test", "test"]


def test_a_csvs_header_and_label_are_no_features(tmp_path):
    pd.DataFrame(X[0], columns=[1, 2, 3]).to_csv(tmp_path / "s0.csv", index=False)
    pd.DataFrame(X[1]).assign(label=1, patch_id=range(5)).to_csv(tmp_path / "s1.csv", index=False)
    np.testing.assert_array_equal(milgpu.read(tmp_path).bags.x, X[:2].reshape(-1, 3))


def test_an_array_that_only_has_a_usual_name_does_not_stop_the_run(tmp_path):
    hdf5(tmp_path / "s0.h5", features=X[0], coordinates=np.ones((5, 4)))
    with pytest.warns(DataWarning, match="coordinates does not fit"):
        assert milgpu.read(tmp_path).coords is None


def test_a_filter_that_hdf5_lacks_is_named_unless_the_writer_skipped_it(tmp_path):
    for name, skipped in (("plain", 1), ("packed", 0)):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            options = {"chunks": X[0].shape, "compression": 65000, "allow_unknown_filter": True}
            file.create_dataset("features", X[0].shape, X.dtype, **options).id.write_direct_chunk(
                (0, 0), X[0].tobytes(), skipped
            )
    np.testing.assert_array_equal(milgpu.read(tmp_path / "plain.h5").bags.x, X[0])
    with pytest.raises(InputError, match=r"packed.h5 is compressed by a filter .*65000.*pip install hdf5plugin"):
        milgpu.read(tmp_path / "packed.h5")


def test_tridents_job_folder_gives_its_patches_features_and_never_two_encoders(tmp_path):
    level = tmp_path / "20x_256px_0px_overlap"
    for folder, x in (("features_uni_v1", X), ("slide_features_titan", X[:, 0])):
        (level / folder).mkdir(parents=True)
        for number in range(4):
            hdf5(level / folder / f"s{number}.h5", features=x[number])
    for place in (tmp_path, level):
        data = milgpu.read(place)
        assert (data.bag_ids.tolist(), data.labels) == (["s0", "s1", "s2", "s3"], None)
        np.testing.assert_array_equal(data.bags.x, X.reshape(-1, 3))
    (level / "features_conch").mkdir()
    with pytest.raises(
        InputError, match=r"has the features '20x_256px_0px_overlap/features_conch', .*name one's folder"
    ):
        milgpu.read(tmp_path)
