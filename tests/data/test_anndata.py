"""One AnnData file of many patients, against the same cells as a data frame. The files follow AnnData's format."""

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import milgpu
from milgpu import InputError
from tests.helpers import make

pytestmark = pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning")
RNG = np.random.default_rng(0)
DONORS = RNG.permutation(np.arange(60) % 12)
GENES = ["SET", "CD4", "ID", "LABEL", "PID"]  # which are also the names of roles
X = (RNG.normal(size=(60, 5)) * (RNG.random((60, 5)) < 0.8)).astype(np.float32)
OBS = pd.DataFrame(
    {
        "donor": [f"Pé{number:02}" for number in DONORS],
        "disease": np.array(["healthy", "sick"])[DONORS % 2],
        "class": RNG.choice(["neuron", "glia"], 60),
        "n_counts": RNG.normal(size=60),
        "age": 40.0 + DONORS % 5,
    }
)
ROLES = {"bag": "donor", "label": "disease", "positive": "sick"}


def put(group, name, values, old=False):
    """A column as AnnData 0.8 and later encode it, or as 0.7 did."""
    values = pd.Series(values)
    if isinstance(values.dtype, pd.core.dtypes.dtypes.BaseMaskedDtype):
        group[f"{name}/values"] = values.fillna(0).to_numpy(values.dtype.numpy_dtype)
        group[f"{name}/mask"] = values.isna().to_numpy()
    elif values.dtype.kind in "biuf":
        group[name] = values.to_numpy()
    else:
        codes, categories = pd.factorize(values)
        stored = group.create_dataset(f"__categories/{name}" if old else f"{name}/categories", data=list(categories))
        group[name if old else f"{name}/codes"] = codes.astype(np.int8)
        if old:
            group[name].attrs["categories"] = stored.ref


def write(path, x=X, obs=OBS, genes=GENES, sparse=False, old=False, **others):
    with h5py.File(path, "w") as file:
        if sparse:
            matrix = scipy.sparse.csr_array(x)
            others |= {f"X/{name}": getattr(matrix, name) for name in ("data", "indices", "indptr")}
        for name, array in (others if sparse else others | {"X": x}).items():
            file[name] = array
        file["X"].attrs.update({"encoding-type": "csr_matrix" if sparse else "array", "shape": x.shape})
        file["var/_index"] = genes
        file["obs/_index"] = [f"cell{number}" for number in range(len(obs))]
        file["obs"].attrs.update({"_index": "_index", "column-order": list(obs)})
        for name in obs:
            put(file["obs"], name, obs[name], old)
    return path


def as_frame(x=X, obs=OBS, **options):
    table = pd.concat([obs[["donor", "disease"]], pd.DataFrame(x).add_prefix("f")], axis=1)
    return milgpu.read(table, **ROLES | options)


@pytest.mark.parametrize("layout", [{}, {"sparse": True}, {"old": True}], ids=str)
def test_each_patient_is_a_bag_of_its_cells(layout, tmp_path):
    spatial = np.arange(120).reshape(60, 2)
    data = milgpu.read(write(tmp_path / "cells.h5ad", **layout, **{"obsm/spatial": spatial}), **ROLES)
    expected = as_frame()
    np.testing.assert_array_equal(data.bag_ids, expected.bag_ids)
    np.testing.assert_array_equal(data.y, expected.y)
    np.testing.assert_array_equal(data.bags.x, expected.bags.x)
    rows = expected.bags.source_rows
    assert data.bags.x.dtype == expected.bags.x.dtype
    assert data.bags.schema.names == tuple(GENES)
    assert data.instance_ids.tolist() == [f"cell{row}" for row in rows]
    np.testing.assert_array_equal(data.coords, spatial[rows])


def test_nullable_columns_give_instance_labels_covariates_and_unlabelled_bags(tmp_path):
    marks = pd.array(np.where(DONORS % 2, np.arange(60) % 2, 0), "Int64")
    marks[:7] = pd.NA
    obs = OBS.assign(marked=marks, disease=OBS.disease.where(DONORS != 3), age=OBS.age.astype("Int64"))
    options = {"instance_label": "marked", "covariates": "age", "skip_unlabelled": True}
    with pytest.warns(milgpu.runtime.errors.DataWarning, match="Pé03"):
        data = milgpu.read(write(tmp_path / "cells.h5ad", obs=obs), **ROLES | options)
    rows = [int(name.removeprefix("cell")) for name in data.instance_ids]
    assert sorted(rows) == np.flatnonzero(DONORS != 3).tolist()
    np.testing.assert_array_equal(data.bags.x, X[rows])
    np.testing.assert_array_equal(data.instance_labels.astype(float), marks.to_numpy(float, na_value=np.nan)[rows])
    np.testing.assert_array_equal(data.bags.covariates.values[:, 0], OBS.age.to_numpy()[rows][data.bags.starts])


def test_so_they_do_in_a_folder_of_slides(tmp_path):
    marks = pd.array([1, 0, None], "Int64")
    write(tmp_path / "a.h5ad", X[:3], pd.DataFrame({"instance_label": marks}))
    np.testing.assert_array_equal(milgpu.read(tmp_path).instance_labels, [1, 0, np.nan])


@pytest.mark.parametrize("options", [{}, {"features": "X_pca"}, {"features": "counts", "keep": "n_counts"}], ids=str)
def test_a_model_scores_a_new_file_as_it_was_trained(options, tmp_path):
    def others(x):
        return {"obsm/X_pca": X[:, :2] + 1, "layers/counts": 2 * x}

    data = milgpu.read(write(tmp_path / "cells.h5ad", **others(X)), **ROLES | options)
    expected = {None: X, "X_pca": X[:, :2] + 1, "counts": np.column_stack([2 * X, OBS.n_counts])}
    np.testing.assert_allclose(data.bags.x, as_frame(expected[options.get("features")]).bags.x)
    model = make("MILR").fit(data.bags, data.labels)
    turned = write(tmp_path / "new.h5ad", X[:, ::-1], OBS.drop(columns="disease"), GENES[::-1], **others(X[:, ::-1]))
    np.testing.assert_allclose(
        model.decision_function(milgpu.read(turned, like=model).bags), model.decision_function(data.bags)
    )


def test_labels_from_a_second_table_and_repeated_genes(tmp_path):
    path = write(tmp_path / "cells.h5ad", obs=OBS[["donor"]], genes=["A", "B", "A", "C", "A"])
    data = milgpu.read(path, labels=OBS[["donor", "disease"]].drop_duplicates(), **ROLES)
    np.testing.assert_array_equal(data.y, as_frame().y)
    assert data.bags.schema.names == ("A", "B", "A-1", "C", "A-2")


def test_a_file_of_one_patient_is_one_slide(tmp_path):
    data = milgpu.read(write(tmp_path / "a.h5ad", obs=OBS.assign(donor="P1", group=OBS["class"])))
    assert (data.bag_ids.tolist(), data.bags.sizes.tolist()) == (["a"], [60])
    with pytest.raises(InputError, match="label= names a column of a table"):
        milgpu.read(tmp_path, label="disease")


def test_the_samples_are_the_bags_and_the_cells_own_labels_do_no_harm(tmp_path):
    obs = OBS.rename(columns={"donor": "sample"}).assign(label=OBS["class"])
    labels = obs[["sample", "disease"]].drop_duplicates()
    data = milgpu.read(write(tmp_path / "cells.h5ad", obs=obs), labels=labels, label="disease", positive="sick")
    np.testing.assert_array_equal(data.y, as_frame().y)
    with pytest.raises(InputError, match="labels= gives already; name them under ignore="):
        milgpu.read(obs, bag="sample", labels=labels, label="disease")


def test_an_entry_of_obsm_may_be_a_data_frame(tmp_path):
    path = write(tmp_path / "cells.h5ad", **{"obsm/spatial/x": X[:, 0], "obsm/spatial/y": X[:, 1]})
    with h5py.File(path, "r+") as file:
        file["obsm/spatial"].attrs["column-order"] = ["x", "y"]
    data = milgpu.read(path, features="spatial", **ROLES)
    for found in (data.coords, data.bags.x):
        np.testing.assert_array_equal(found, as_frame(X[:, :2]).bags.x)
    np.testing.assert_array_equal(milgpu.read(tmp_path).coords, X[:, :2])


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {}, "no column names the bags; name one of .*'donor'"),
        ({"obs": OBS.rename(columns={"donor": "who"})}, {"bag": "whom"}, "bag='whom' is not a column"),
        ({"obs": OBS.rename(columns={"donor": "batch"})}, {"label": "disease"}, "no column names the bags"),
        ({}, ROLES | {"features": "pca"}, "no matrix 'pca'; name one of 'X' with features="),
        ({"x": X[:50]}, ROLES, "a row for each of the matrix's 50 cells"),
        ({"x": np.where(X > 2, np.nan, X)}, ROLES, "bag Pé.. has NaN in instance ., feature"),
    ],
)
def test_mistakes_are_named(changes, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        milgpu.read(write(tmp_path / "cells.h5ad", **changes), **options)


def test_annotations_and_subgroups_come_from_obs_or_from_a_review(tmp_path):
    checked = np.where(np.arange(60) < 9, DONORS % 2, np.nan)
    path = tmp_path / "cells.h5ad"
    write(path, obs=OBS.assign(checked=checked, site=np.where(DONORS < 6, "north", "south")))
    data = milgpu.read(path, annotation="checked", subgroup="site", **ROLES)
    in_bags = np.concatenate([np.flatnonzero(OBS.donor == donor) for donor in data.bag_ids])
    np.testing.assert_array_equal(data.annotations, checked[in_bags])
    assert data.subgroups.tolist() == ["north" if donor < "Pé06" else "south" for donor in data.bag_ids]
    review = pd.DataFrame({"bag_id": OBS.donor, "instance": OBS.groupby("donor").cumcount(), "annotation": checked})
    np.testing.assert_array_equal(milgpu.read(path, annotation=review, **ROLES).annotations, checked[in_bags])
