"""Labels, patients and splits, in tables as other tools write them: for slides, and for a table of instances."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest

import milgpu
from milgpu import InputError
from milgpu.data.cohorts.ids import match_ids
from milgpu.runtime.errors import DataWarning

pytestmark = pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning")
IDS = [f"s{number:02}" for number in range(12)]
LABELS = [0, 0, 1, 1] * 3
PATIENTS = [f"p{number // 2}" for number in range(12)]
PARTS = ["train"] * 6 + ["val"] * 2 + ["test"] * 4
UUID = "0500A2E1-CD12-6942-7D19-7B1C44DFD1D9"
BARCODES = [f"TCGA-ZZ-000{number // 2}-01Z-00-DX{number % 2 + 1}" for number in range(12)]


@pytest.fixture(params=["slides", "table"])
def read(request, tmp_path, monkeypatch):
    """Reads twelve bags, as a folder of slides or as a table, with the options and columns of a table of labels."""
    monkeypatch.chdir(tmp_path)

    def read(columns=None, ids=IDS, **options):
        if columns is not None:
            pd.DataFrame({"slide_id": ids, "label": LABELS} | columns)[::-1].to_csv("labels.csv", index=False)
            options["labels"] = "labels.csv"
        x = np.random.default_rng(0).normal(size=(len(ids), 2, 1))
        if request.param == "table":
            frame = pd.DataFrame({"slide_id": np.repeat(ids, 2), "a": x.ravel()})
            return milgpu.read(frame, skip_unlabelled=True, **options)
        (tmp_path / "f").mkdir(exist_ok=True)
        for name, rows in zip(ids, x, strict=True):
            np.save(f"f/{name}.npy", rows)
        return milgpu.read("f", **options)

    return read


@pytest.mark.parametrize("mark", ["NA", "n/a", "[Not Available]", "[Discrepancy]", "'--", "Not Reported", "#N/A", ""])
@pytest.mark.parametrize("classes", [("MSS", "MSIH"), (0, 1)])
def test_a_missing_label_is_no_class(read, mark, classes):
    labels = [classes[label] for label in LABELS]
    with pytest.warns(DataWarning, match="7 (slides|bags) have .*no label: s05, s06, s07, s08, s09, ...$"):
        data = read({"label": labels[:5] + [mark] * 7})
    assert (data.bag_ids.tolist(), data.labels.tolist()) == (IDS[:5], labels[:5])


def test_a_doubtful_class_is_warned_of_until_it_is_named_missing(read):
    columns = {"label": ["a", "b", "Unknown"] * 4}
    with pytest.warns(DataWarning, match="'Unknown' counts as a class.*missing="):
        assert len(read(columns)) == 12
    with pytest.warns(DataWarning, match="no label"):
        assert read(columns, missing="unknown").labels.tolist() == ["a", "b"] * 4


def flags(yes, no):
    return {part: [yes if own == part else no for own in PARTS] for part in ("train", "val", "test")}


@pytest.mark.parametrize(
    "columns",
    [
        {"split": PARTS},
        {"Partition": ["Training"] * 6 + ["dev"] * 2 + ["Hold-out"] * 4},
        *(
            flags(yes, no)
            for yes, no in [(True, False), (1, 0), (1.0, 0.0), ("Yes", "No"), ("x", ""), ("TRUE", "FALSE")]
        ),
        {f"is_{part}": cells for part, cells in flags(1, 0).items()},
    ],
)
def test_a_split_is_used_however_it_is_coded(read, columns):
    assert read(columns).parts.T.tolist() == [PARTS]
    pd.DataFrame({"slide_id": IDS} | columns).to_csv("split.csv", index=False)
    assert read({}, splits="split.csv").parts.T.tolist() == [PARTS]
    rows = pd.DataFrame({"bag": IDS, "label": LABELS, "a": np.arange(12) / 7} | columns)
    data = milgpu.read(pd.concat([rows, rows]).assign(a=np.arange(24) / 7))
    assert (data.parts.T.tolist(), data.feature_names) == ([PARTS], ["a"])
    assert milgpu.read(rows, like=data.bags.schema).feature_names == ["a"]


def test_several_splits(read):
    columns = {"fold_10": PARTS[::-1], "fold_2": PARTS}
    assert read(columns).parts.T.tolist() == [PARTS, PARTS[::-1]]
    assert read(columns, split="fold_10").parts.T.tolist() == [PARTS[::-1]]
    tested = read({"fold": np.arange(12) % 3}).parts.T == "test"
    assert [np.flatnonzero(row).tolist() for row in tested] == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


def test_a_lone_flag_is_a_split_only_if_it_is_named(read):
    columns = {"train": [1.0] * 8 + [0.0] * 4}
    assert read(columns).parts is None
    assert read(columns, split="train").parts.T.tolist() == [["train"] * 8 + ["test"] * 4]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"split": [*PARTS[:-1], "external"]}, "'external' is none of train, val and test"),
        ({"split": [0] * 8 + [1] * 4}, "column 'split' looks like a split"),
        ({"split": PARTS, "fold": np.arange(12) % 3}, "each of 'fold', 'split' could be the split"),
        (flags(1, 0) | {"test": 1}, "flagged in two"),
    ],
)
def test_a_split_that_cannot_be_read_stops_the_run(read, columns, message):
    with pytest.raises(InputError, match=message):
        read(columns)
    data = read(columns, ignore=list(columns))
    assert data.parts is read(columns, like=data.bags.schema).parts is None


@pytest.mark.parametrize("pattern", ["{part}_{k}.csv", "k={k}/{part}.csv", "fold{k}-{part}.txt"])
def test_a_file_for_each_part(read, pattern, tmp_path):
    for k, parts in ((2, PARTS), (10, PARTS[::-1])):
        for part in set(parts):
            path = tmp_path / "splits" / pattern.format(part=part, k=k)
            path.parent.mkdir(parents=True, exist_ok=True)
            rows = pd.DataFrame({"slide_id": IDS, "label": LABELS})[np.array(parts) == part]
            rows.to_csv(path, index=False) if path.suffix == ".csv" else path.write_text("\n".join(rows.slide_id))
    assert read({}, splits="splits").parts.T.tolist() == [PARTS, PARTS[::-1]]


def test_a_split_may_list_patients(read):
    pd.DataFrame({"train": ["p0", "p1", "p2"], "val": ["p3", "", ""], "test": ["p4", "p5", ""]}).to_csv("split.csv")
    assert read({"case_id": PATIENTS}, splits="split.csv").parts.T.tolist() == [PARTS]
    with pytest.raises(InputError, match=r"split\.csv: none of its ids"):
        read({}, splits="split.csv")


@pytest.mark.parametrize(
    "name", ["PATIENT", "Patient ID", "case_id", "bcr_patient_barcode", "cases.submitter_id", "subject", "donor"]
)
def test_the_usual_columns_of_patients(read, name):
    assert read({name: PATIENTS}).groups.tolist() == PATIENTS


def test_columns_of_groups_compete_unless_they_agree(read):
    with pytest.raises(InputError, match="each of 'group', 'case_id' could be the group"):
        read({"case_id": PATIENTS, "group": list("ABCD") * 3})
    assert read({"case_id": PATIENTS, "group": list("ABCD") * 3}, group="case_id").groups.tolist() == PATIENTS
    assert len(set(read({"case_id": PATIENTS, "patient": np.arange(12) // 2}).groups)) == 6


def test_a_column_that_behaves_like_patients_groups_the_bags(read):
    ids = [f"s{number:02}" for number in range(40)]
    columns = {"label": np.arange(40) // 2 % 2, "age": np.arange(40) % 13}
    assert read(columns, ids).groups is None
    assert read(columns | {"subtype": np.arange(40) // 2 % 6}, ids).groups is None
    assert read(columns | {"Pat-Nr": np.arange(40) // 2}, ids).groups.tolist() == [str(n // 2) for n in range(40)]


def test_a_barcode_gives_the_patient_and_may_lack_its_uuid(read):
    files = [f"{barcode}.{UUID}" for barcode in BARCODES]
    patients = [barcode[:12] for barcode in BARCODES]
    for ids, written in ((files, BARCODES), (files, [f"/data/{name.lower()}.svs" for name in files])):
        data = read({"slide_id": written}, ids)
        assert (data.labels.tolist(), data.groups.tolist()) == (LABELS, patients)
    by_patient = pd.DataFrame({"case_id": patients, "label": LABELS}).drop_duplicates()
    assert read(None, files, labels=by_patient).labels.tolist() == LABELS
    for unrelated in (list("AB") * 6, list("AABB") * 3, list("ABCD") * 3):
        assert read({"group": unrelated}, files).groups.tolist() == patients
    assert read({"group": list("AABBCCDDEFFF")}, files).groups.tolist() == list("AABBCCDDEEEE")


def test_ids_match_where_the_match_is_unique():
    names = ["normal/1", "tumor/1", "a.svs", f"B.{UUID}", "c", "C"]
    entries = ["x\\tumor\\1.h5", "a", "b.ndpi", "C.tif", f"B.{UUID[:-1]}0", "d"]
    assert match_ids(entries, names) == {entries[0]: [1], "a": [2], "b.ndpi": [3], "C.tif": [5]}
    with pytest.raises(InputError, match="'1' fits each of 'normal/1', 'tumor/1'"):
        match_ids(["1"], names)


def test_ids_that_are_no_files_are_never_taken_apart_nor_folders_confused():
    names = ["C/C=C/C", "c1ccccc1", "S12/2019", "scan"]
    entries = ["F/C=C/C", "C", "C1CCCCC1", "S99/2019", "S12/2019", "images/SCAN.png"]
    assert match_ids(entries, names, are_files=False) == {"S12/2019": [2], "images/SCAN.png": [3]}
    assert match_ids(["normal/003", "/wsi/004.svs"], ["tumor/003", "normal/004"]) == {"/wsi/004.svs": [1]}


def test_a_table_of_numbered_patients_is_not_matched_to_numbered_bags(read):
    ids = list(map(str, range(12)))
    splits = pd.DataFrame({"patient_id": range(6), "split": PARTS[::2]})
    data = read({"patient_id": np.arange(12) // 2}, ids, splits=splits)
    assert data.parts[np.argsort(data.bag_ids.astype(int)), 0].tolist() == PARTS


def test_numbered_flags_mark_the_test_by_their_rarer_value(read):
    tested = np.arange(12) % 3 == np.arange(3)[:, None]
    for coded in (tested, tested * 1, ~tested * 1.0):
        assert ((read({f"fold_{k}": coded[k] for k in range(3)}).parts.T == "test") == tested).all()
    for columns in ({"fold_0": tested[0], "fold_1": tested[0]}, {"fold_0": np.arange(12) % 3}):
        with pytest.raises(InputError, match="'fold_0'"):
            read(columns)


@pytest.mark.parametrize("name", ["cohort", "Train/Test", "group"])
def test_a_split_under_any_name_is_used_or_stops_the_run(read, name):
    data = read({name: PARTS})
    assert (data.parts[:, 0].tolist(), data.groups) == (PARTS, None)
    with pytest.raises(InputError, match="holds a split; name it with split="):
        milgpu.read(pd.DataFrame({"bag": IDS, "a": 0.5, name: PARTS}))


def test_in_a_table_of_instances_only_what_belongs_to_whole_bags_is_a_split():
    rows = pd.DataFrame({"bag": ["x", "x", "y", "y"], "phase": ["tuning", "idle"] * 2, "valid": 1, "test": 0})
    assert milgpu.read(rows).feature_names == ["phase=idle", "phase=tuning", "valid", "test"]
    with pytest.raises(InputError, match="column 'split' looks like a split"):
        milgpu.read(rows.assign(split=["internal"] * 2 + ["external"] * 2))


def test_one_test_file_serves_every_split(read, tmp_path):
    (tmp_path / "splits").mkdir()
    for k in (0, 1):
        for part, chosen in (("train", IDS[k:8:2]), ("val", IDS[1 - k : 8 : 2])):
            pd.DataFrame({"slide_id": chosen, "fold": [0, 1] * 2}).to_csv(f"splits/{part}_{k}.csv", index=False)
    (tmp_path / "splits" / "test.txt").write_text("\n".join(IDS[8:]))
    expected = [["train", "val"] * 4 + ["test"] * 4, ["val", "train"] * 4 + ["test"] * 4]
    assert read({}, splits="splits").parts.T.tolist() == expected


def test_what_only_sounds_like_a_patient_or_a_missing_label_is_neither(read):
    data = read({"donor": ["living", "deceased"] * 6, "label": ["Na", "Null", "K"] * 4})
    assert (data.groups, data.labels.tolist()) == (None, ["Na", "Null", "K"] * 4)


@pytest.mark.parametrize("mark", ["", "NA", "unknown", "Unknown", "[Not Available]"])
def test_a_placeholder_is_no_patient(read, mark):
    patients = [mark, *PATIENTS[1:-1], mark]
    with pytest.warns(DataWarning, match="bag 's00', 's11' has no patient or group in 'donor_id'"):
        groups = read({"donor_id": patients}).groups
    assert (groups[1:-1].tolist(), len(set(groups))) == (PATIENTS[1:-1], 8)
    with pytest.raises(InputError, match=r"bag 's00', 's11' has no patient.*could leak"):
        read({"patient": patients})
    for name in ("patient", "donor_id"):
        with pytest.raises(InputError, match=r"bag 's00', 's11' has no patient.*cannot be merged"):
            read({name: patients}, merge_groups=True)
    rows = pd.DataFrame({"bag": IDS, "label": LABELS, "a": 0.5, "patient": patients})
    with pytest.raises(InputError, match="cannot be merged"):
        milgpu.read(rows, merge_groups=True)
    trained_on = milgpu.read(rows.assign(patient=PATIENTS))
    assert len(set(milgpu.read(rows, like=trained_on).groups)) == 8


def test_one_patient_in_two_spellings_is_one_group(read):
    patients = ["D7", "d7", "7", "7.0", "008", "8", "P-01", "p1", "1-11", "11-1", "70", "D70"]
    assert read({"patient": patients}).groups.tolist() == [*np.repeat(patients[:8:2], 2), *patients[8:]]


def test_a_split_tables_patients_count_and_labels_may_be_a_series(read):
    splits = pd.DataFrame({"slide_id": IDS, "case_id": PATIENTS, "split": ["train", "test"] * 6})
    data = read(labels=pd.Series(LABELS, IDS)[::-1], splits=splits)
    assert (data.labels.tolist(), data.groups.tolist()) == (LABELS, PATIENTS)
    with pytest.warns(DataWarning, match="bag 's00' has no patient"):
        data = read({}, splits=splits.assign(case_id=["", *PATIENTS[1:]]))
    assert data.groups[1:].tolist() == PATIENTS[1:]


def test_tables_are_joined_whatever_their_keys_case_and_extension(read):
    labels = pd.DataFrame({"id": range(12), "slide_id": IDS, "label": LABELS})
    patients = pd.DataFrame({"FILENAME": [f"{name.upper()}.svs" for name in IDS], "patient": PATIENTS})[::-1]
    data = read(labels=[labels, patients])
    assert (data.labels.tolist(), data.groups.tolist()) == (LABELS, PATIENTS)


def test_a_table_of_patients_is_joined_with_one_of_slides(read):
    clinical = pd.DataFrame({"PATIENT": PATIENTS, "isMSIH": LABELS}).drop_duplicates()
    with pd.ExcelWriter("clini.xlsx") as book:
        clinical.assign(isMSIH=1, note="old").to_excel(book, sheet_name="old", index=False)
        clinical.to_excel(book, sheet_name="final", index=False)
    slides = pd.DataFrame({"case_id": PATIENTS, "FILENAME": [f"{name}.h5" for name in IDS]})
    slides.to_csv("slides.csv", sep=";", index=False, encoding="cp1251")
    options = {"labels": ["clini.xlsx", "slides.csv"], "label": "isMSIH"}
    data = read(sheet="final", delimiter="semicolon", encoding="cp1251", **options)
    assert (data.labels.tolist(), data.groups.tolist()) == (LABELS, PATIENTS)
    assert read(labels=[slides, clinical], like=data.bags.schema).labels.tolist() == LABELS
    with pytest.raises(InputError, match="the sheets 'old', 'final' have the same columns; name one with sheet="):
        read(**options)
    with pytest.raises(InputError, match="disagree on the 'isMSIH'"):
        read(labels=[slides.assign(isMSIH=0), clinical], label="isMSIH")
    with pytest.raises(InputError, match="sheet= does not apply"):
        read({}, sheet="final")


def test_data_and_labels_may_be_two_sheets_of_one_workbook(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        pd.DataFrame({"bag": ["x", "y"], "a": [1.5, 2]}).to_excel(book, sheet_name="rows", index=False)
        pd.DataFrame({"bag": ["y", "x"], "ill": [0, 1]}).to_excel(book, sheet_name="bags", index=False)
    assert milgpu.read(path, sheet="rows", labels=path, label_options={"sheet": "bags"}).labels.tolist() == [1, 0]


def test_arrays_take_their_groups_from_the_table_of_labels(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(3), bag_ids=["x", "y", "x"])
    labels = pd.DataFrame({"bag": ["y", "x"], "label": [0, 1], "site": ["u", "v"]})
    assert milgpu.read(tmp_path / "a.npz", labels=labels, group="site").groups.tolist() == ["v", "u"]


def test_slides_take_a_test_folder_and_a_shared_patient_is_left_out(command, tmp_path):
    for folder, chosen in (("f", slice(0, 9)), ("g", slice(9, 12))):
        (tmp_path / folder).mkdir()
        for name in IDS[chosen]:
            np.save(f"{folder}/{name}.npy", np.random.default_rng(int(name[1:])).normal(size=(3, 2)))
        pd.DataFrame({"slide": IDS, "y": LABELS, "patient": PATIENTS})[chosen].to_csv(f"{folder}.csv", index=False)
    tables = ["dataset.path=f", "dataset.labels=f.csv", "dataset.test_path=g", "dataset.test_labels=g.csv"]
    warnings.simplefilter("always", DataWarning)
    run = command("train", "learner=sil_logistic", "dataset=slides", *tables)
    assert "'p4' is in training and in test" in (run / "train.log").read_text()
    assert "data: 8 bags" in (run / "train.log").read_text()
    assert pd.read_csv(run / "bags.csv").bag_id.tolist() == IDS[9:]


@pytest.mark.slow
def test_the_lung_cohort_trains_from_its_table_as_it_is(command, public):
    table = public / "tcga" / "tcga_lung_subset.csv.zip"
    options = {"path": public / "tcga" / "features", "labels": table, "label": "oncotree_code", "positive": "LUSC"}
    with pytest.warns(DataWarning, match="left out, since"):
        data = milgpu.read(**options)
    assert (len(data), len(set(data.groups)), data.parts) == (958, 862, None)
    settings = [f"dataset.{name}={value}" for name, value in options.items()]
    warnings.simplefilter("always", DataWarning)
    settings += ["+learner.estimator._target_=sklearn.linear_model.LogisticRegression", "+learner.estimator.C=0.1"]
    settings += ["+learner.estimator.max_iter=1000"]  # the features are not scaled
    run = command("train", "learner=simple_mi", "cv.folds=5", "dataset=slides", *settings)
    assert json.loads((run / "metrics.json").read_text())["bag_auc"] > 0.9  # published with the data: 0.93


def test_a_count_of_the_rows_is_not_taken_for_numbered_bags(read):
    ids = list(map(str, range(1, 13)))
    labels = pd.DataFrame({"id": range(12), "filename": [f"{name}.svs" for name in ids], "label": LABELS, "fold": 0.25})
    data = read(None, ids, labels=labels.assign(is_test=[0] * 8 + [1] * 4))
    order = np.argsort(data.bag_ids.astype(int))
    assert (data.labels[order].tolist(), data.parts[order, 0].tolist()) == (LABELS, ["train"] * 8 + ["test"] * 4)


def test_a_column_that_may_be_the_patient_is_a_feature_if_it_varies_within_bags(tmp_path):
    rows = pd.DataFrame({"bag": np.repeat(IDS, 2), "a": 0.5, "mrn": np.repeat(np.arange(12) // 2, 2)})
    assert (len(set(milgpu.read(rows).groups)), milgpu.read(rows).feature_names) == (6, ["a"])
    rows.assign(mrn=rows.mrn + 10**9).to_csv(tmp_path / "a.csv", index=False)
    assert milgpu.read(tmp_path / "a.csv").groups[-1] == "1000000005"
    assert milgpu.read(rows.assign(mrn=np.arange(24) / 7)).feature_names == ["a", "mrn"]
