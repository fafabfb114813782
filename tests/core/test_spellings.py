"""Classes that differ are never merged, and where they may be one, the reader asks."""

import numpy as np
import pandas as pd
import pytest

import milgpu
from milgpu import Dataset, InputError
from milgpu.core.labels import as_flags, encode
from milgpu.core.targets import MultiLabel, target_entries, target_of_entries
from milgpu.learners import MILR

pytestmark = pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning")


@pytest.fixture(params=["column", "table of labels"])
def read(request, tmp_path):
    """Read a bag for each label, from a file that has the labels or from two files."""

    def read(labels, **options):
        frame = pd.DataFrame({"bag": range(len(labels)), "label": labels, "a": np.sin(range(len(labels)))})
        if request.param != "column":
            frame[["bag", "label"]].to_csv(tmp_path / "labels.csv", index=False)
            frame = frame.drop(columns="label")
            options["labels"] = tmp_path / "labels.csv"
        frame.to_csv(tmp_path / "rows.csv", index=False)
        return milgpu.read(tmp_path / "rows.csv", **options)

    return read


@pytest.mark.parametrize(
    "labels", [["AA", "Aa", "aa"], ["Co", "CO"], ["1.1", "1.10"], ["T", "t"], ["1.1", "1.10", "other"], ["01", "001"]]
)
def test_labels_that_cannot_be_one_class_stay_apart(read, labels):
    assert read(labels).labels.tolist() == labels


@pytest.mark.parametrize(
    "labels",
    [
        ["Co", "CO", "Ni"],
        ["1.1", "1.10", "1.2"],
        ["Tumor", "tumor", "normal"],
        ["250", "250.0", "250.1"],
        ["7", "007", "8", "9"],
        ["9007199254740992", "9007199254740993", "1"],
        ["No", "NO", "Ar"],
    ],
)
def test_labels_that_may_be_one_class_are_asked_about(read, labels):
    with pytest.raises(InputError, match=r"may be one class.*say target=classes"):
        read(labels)
    assert read(labels, target="classes").labels.tolist() == labels


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["Yes", "yes", "no", "NO"], ["Yes", "Yes", "no", "no"]),
        (["Y", "y", "N"], ["Y", "Y", "N"]),
        (["musk", "Musk", "non-musk"], ["musk", "musk", "non-musk"]),
        (["TRUE", "True", "false"], [True, True, False]),
        (["1", "1.0", "0", "2.00"], [1, 1, 0, 2]),
        (["no", "No"], ["no", "no"]),
    ],
)
def test_labels_that_are_beyond_doubt_one_class_are_joined(read, labels, expected):
    assert read(labels).labels.tolist() == expected


def test_an_array_of_labels_follows_the_same_rule():
    bags = [np.ones((1, 1))] * 3
    assert Dataset(bags, ["Yes", "yes", "no"]).y.tolist() == [1, 1, 0]
    assert Dataset(bags, ["Co", "CO", "Ni"]).y.tolist() == [1, 0, 2]


def test_amounts_are_numbers_however_they_are_typed(read):
    data = read(["1.1", "1.10", "2", "-9.90"], target="regression", missing=-9.8)
    assert data.labels.tolist() == [1.1, 1.1, 2, -9.9]
    with pytest.raises(InputError, match="has no label"):
        read(["1.1", "1.10", "2", "-9.90"], target="regression", missing=-9.9)


def test_positive_names_the_class_that_is_spelt_so(read):
    assert read(["Co", "CO"], positive="CO").y.tolist() == [0, 1]
    assert read(["Co", "CO"], positive="Co").y.tolist() == [1, 0]
    assert read(["Co", "Ni"], positive="co").y.tolist() == [1, 0]
    assert read(["1.1", "1.10"], positive="1.10").y.tolist() == [0, 1]
    for labels, positive in ((["Co", "CO"], "co"), (["1.1", "1.10"], 1.1)):  # a command line makes 1.1 of 1.10
        data = read(labels, positive=positive)
        with pytest.raises(InputError, match="could be any of the labels"):
            MILR().fit(data.bags, data.labels)
    assert as_flags(np.array(["Co", "CO", "Co"]), "column", "CO").tolist() == [0, 1, 0]
    rows = milgpu.data.make_bags(np.arange(30.0)[:, None], ["Co", "CO", "Ni"] * 10, 1, 2, positive="CO")
    assert (rows.instance_labels == (rows.bags.source_rows % 3 == 1)).all()


def test_missing_takes_only_the_class_that_it_names(read):
    labels = ["AA", "Aa", "aa"]
    with pytest.warns(milgpu.runtime.errors.DataWarning, match="1 bag has no label"):
        assert read(labels, missing="aa", skip_unlabelled=True, target="classes").labels.tolist() == labels[:2]
    with pytest.raises(InputError, match="'ND' is like missing='nd'"):
        read(["a", "b", "ND"], missing="nd")


@pytest.mark.parametrize("both", [("Co", "CO"), ("1.1", "1.10"), ("AABB", "aabb")])
def test_a_bag_that_a_table_repeats_cannot_have_both(both):
    labels = pd.DataFrame({"bag": ["x", "x", "y"], "label": [*both, "other"]})
    with pytest.raises(InputError, match="bag x disagree on its label"):
        milgpu.read(pd.DataFrame({"bag": ["x", "y"], "a": [1.0, 2.0]}), labels=labels)


def test_new_labels_are_matched_to_a_models_classes():
    assert encode(np.array(["aa", "AA", "Aa"]), np.array(["AA", "Aa", "aa"])).tolist() == [2, 0, 1]
    assert encode(np.array(["TUMOR", "Normal"]), np.array(["normal", "tumor"])).tolist() == [1, 0]
    for labels, classes in ((["CO"], ["Co", "Ni"]), (["1.10"], ["1.1", "x"]), ([1.1], ["1.1", "1.10"])):
        with pytest.raises(InputError, match="is not one of the classes, though it is like"):
            encode(np.array(labels), np.array(classes))
    several = MultiLabel(np.array(["Co", "CO"]))
    assert several.encode_instances(np.array(["CO", "none", "Co"])).tolist() == [[0, 1], [0, 0], [1, 0]]


@pytest.mark.parametrize("classes", [["AA", "Aa", "aa"], ["1.1", "1.10", "1.100"]])
def test_such_classes_are_learnt_at_both_levels_and_read_back(classes):
    codes = np.arange(48) // 2 % 3
    x = 5 * np.eye(3)[codes] + np.random.default_rng(0).normal(size=(48, 3))
    frame = pd.DataFrame(x).assign(bag=np.arange(48) // 2, label=np.array(classes)[codes])
    data = milgpu.read(frame.assign(instance_label=frame.label.mask(frame.index == 0)))
    result = milgpu.cross_validate(MILR(threshold=None), data, 2)
    assert min(result.metrics["bag_auc"], result.metrics["instance_auc"]) > 0.95
    table = result.to_frame("bag")
    assert table.label.tolist() == frame.label[::2].tolist()
    assert target_of_entries(target_entries(result.target)).codes_from_columns(table).tolist() == codes[::2].tolist()


def test_a_covariates_symbols_stay_apart_and_its_words_do_not():
    frame = pd.DataFrame({"bag": range(3), "a": 1.0, "gene": ["AA", "Aa", "aa"], "sex": ["Male", "male", "female"]})
    covariates = milgpu.read(frame, covariates=["gene", "sex"]).bags.covariates
    assert covariates.schema.names == ("gene=AA", "gene=Aa", "gene=aa", "sex=Male", "sex=female")
    assert covariates.values.tolist() == [[1, 0, 0, 1, 0], [0, 1, 0, 1, 0], [0, 0, 1, 0, 1]]


def test_the_labels_of_slides_are_asked_about_too(tmp_path):
    for name in "abc":
        np.save(tmp_path / f"{name}.npy", np.full((2, 3), float(ord(name))))
    labels = pd.DataFrame({"slide": list("abc"), "label": ["Co", "CO", "Ni"]})
    with pytest.raises(InputError, match="may be one class"):
        milgpu.read(tmp_path, labels=labels)
    assert milgpu.read(tmp_path, labels=labels, target="classes").labels.tolist() == ["Co", "CO", "Ni"]
