"""Labels as clinical and assay databases export them: beside slides, beside a table of instances, and within one."""

import numpy as np
import pandas as pd
import pytest

import milgpu
from milgpu import InputError
from milgpu.core.labels import binary_classes
from milgpu.runtime.errors import DataWarning

pytestmark = pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning")
PATIENTS = [f"TCGA-ZZ-{number:04}" for number in range(12)]
SLIDES = [f"{patient}-01Z-00-DX1" for patient in PATIENTS]
DIED = np.arange(12) % 3 == 0
DAYS = 100 + 10 * np.arange(12)
CLINICAL = {
    "status": np.where(DIED, "Dead", "Alive"),
    "death": np.where(DIED, DAYS.astype(str), "'--"),
    "seen": np.where(DIED, ["900"] + ["'--"] * 11, DAYS.astype(str)),  # a follow-up after death is a clerical error
}
SURVIVAL = {"event": "status", "positive": "Dead"}


def read_beside(kind, table, slides=SLIDES, above="", index=False, **options):
    with open("labels.tsv", "w") as file:
        file.write(above + table.to_csv(sep="\t", index=index))
    x = np.random.default_rng(0).normal(size=(12, 2, 1))
    if kind == "table":
        frame = pd.DataFrame({"slide": np.repeat(slides, 2), "a": x.ravel()})
        return milgpu.read(frame, labels="labels.tsv", **options)
    for name, rows in zip(slides, x, strict=True):
        np.save(f"f/{name}.npy", rows)
    return milgpu.read("f", labels="labels.tsv", **options)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "f").mkdir()
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["slides", "table", "rows"])
def read(request):
    """Reads twelve bags with some columns of their own."""

    def read(columns, **options):
        table = pd.DataFrame({"slide": SLIDES} | columns)
        if request.param != "rows":
            return read_beside(request.param, table, **options)
        table.loc[table.index.repeat(2)].assign(a=np.arange(24) / 7).to_csv("rows.csv")
        return milgpu.read("rows.csv", **options)

    return read


@pytest.mark.parametrize("time", [["death", "seen"], ["seen", "death"]])
def test_a_time_in_two_columns(read, time):
    data = read(CLINICAL, time=time, **SURVIVAL)
    assert data.labels.tolist() == list(zip(DIED, DAYS, strict=True))
    assert read(CLINICAL, like=data).labels.tolist() == data.labels.tolist()
    assert read(CLINICAL, time=time, censored="status", positive="Alive").labels.tolist() == data.labels.tolist()


@pytest.mark.parametrize("time", ["death", "seen"])
def test_blank_times_that_follow_the_status_stop_the_run(read, time):
    with pytest.raises(InputError, match=r"would bias the result; .* time=\["):
        read(CLINICAL, time=time, skip_unlabelled=True, **SURVIVAL)


def test_blank_times_of_either_status_are_only_left_out(read):
    days = ["", "", "", *DAYS[3:]]
    with pytest.warns(DataWarning, match="left out, since 3"):
        data = read({"status": CLINICAL["status"], "days": days}, time="days", skip_unlabelled=True, **SURVIVAL)
    assert data.labels["time"].tolist() == DAYS[3:].tolist()


def test_a_code_before_a_status_says_which_is_positive(read):
    status = np.where(DIED, "1:DECEASED", "0:LIVING")
    assert read({"os": status, "days": DAYS}, time="days", event="os").labels["event"].tolist() == DIED.tolist()
    assert binary_classes(read({"label": status}).labels).tolist() == ["0:LIVING", "1:DECEASED"]


@pytest.mark.parametrize("kind", ["slides", "table"])
def test_comments_above_a_table_of_patients(kind):
    table = pd.DataFrame({"PATIENT_ID": PATIENTS, "OS": np.where(DIED, "1:DECEASED", "0:LIVING"), "MONTHS": DAYS})
    above = "#Who\tStatus\tMonths\n#STRING\tSTRING\tNUMBER\n#1\t1\t1\n"
    data = read_beside(kind, table, above=above, time="MONTHS", event="OS")
    assert data.labels.tolist() == list(zip(DIED, DAYS, strict=True))


@pytest.mark.parametrize("kind", ["slides", "table"])
@pytest.mark.parametrize(
    ("columns", "index"),
    [
        ({"case_id": [f"uuid-{number}" for number in range(12)], "case_submitter_id": PATIENTS, "label": DIED}, False),
        ({"id": range(12), "scan": SLIDES, "again": SLIDES, "label": DIED}, False),
        ({"scan": SLIDES, "died": DIED}, False),
        ({"scan": SLIDES, "died": DIED}, True),
        ({"slide_id": SLIDES, "label": DIED}, True),
    ],
)
def test_the_one_column_that_has_the_bags_is_taken(kind, columns, index):
    assert read_beside(kind, pd.DataFrame(columns)[::-1], index=index).labels.tolist() == DIED.tolist()


@pytest.mark.parametrize(("kind", "fix"), [("slides", {"bag": "scan"}), ("table", {"label_options": {"bag": "scan"}})])
@pytest.mark.parametrize(
    ("slides", "columns", "index"),
    [
        (SLIDES, {"scan": SLIDES, "control": SLIDES[::-1]}, False),
        (SLIDES, {"slide_id": [f"other{number}" for number in range(12)], "scan": SLIDES, "case_id": PATIENTS}, False),
        ([f"{number}" for number in range(11, -1, -1)], {"scan": range(11, -1, -1), "age": DAYS}, True),
    ],
)
def test_a_doubt_about_the_bags_names_a_fix_that_works(kind, fix, slides, columns, index):
    columns = {name: own[::-1] if name == "case_id" else own for name, own in columns.items()}
    table = pd.DataFrame(columns | {"label": DIED})
    with pytest.raises(InputError, match=r"may hold the bags' ids; name one with \S*bag.scan"):
        read_beside(kind, table, slides, index=index)
    data = read_beside(kind, table, slides, index=index, **fix)
    assert dict(zip(data.bag_ids, data.labels, strict=True)) == dict(zip(slides, DIED, strict=True))


def test_a_split_table_s_bags_under_another_name():
    parts = ["train"] * 8 + ["test"] * 4
    pd.DataFrame({"scan": SLIDES, "site": "A", "split": parts}).to_csv("split.csv")
    data = read_beside("slides", pd.DataFrame({"slide": SLIDES, "label": DIED}), splits="split.csv")
    assert data.parts[:, 0].tolist() == parts


@pytest.mark.parametrize(
    "columns",
    [
        {"Standard Value": DAYS, "Standard Relation": np.where(DIED, "'>'", "'='")},
        {"pIC50": DAYS, "relation": np.where(DIED, "<=", "")},
        {"Ki": DAYS, "Ki qualifier": np.where(DIED, ">", "="), "Kd qualifier": ">"},
        {"IC50": np.char.add(np.where(DIED, "> ", ""), DAYS.astype(str))},
    ],
)
def test_bounds_are_never_taken_as_exact_unasked(read, columns):
    label, *others = columns
    options = {"label": label, "target": "regression", "ignore": others}
    with pytest.raises(InputError, match=r"only a bound in 4 of its (bags|rows) .* bounds=drop"):
        read(columns, **options)
    with pytest.warns(DataWarning, match="left out, since 4"):
        assert read(columns, bounds="drop", **options).labels.tolist() == DAYS[~DIED].tolist()
    assert read(columns, bounds="exact", **options).labels.tolist() == DAYS.tolist()


def test_another_value_s_relation_says_nothing_of_the_label(read):
    columns = {"Ki": DAYS, "Kd relation": ">", "operator": ["<", "+"] * 6}
    assert read(columns, label="Ki", target="regression").labels.tolist() == DAYS.tolist()


def test_without_a_target_a_relation_speaks_of_amounts_and_not_of_classes(read):
    columns = {"Standard Value": DAYS, "Standard Relation": np.where(DAYS > 190, ">", "="), "active": DIED}
    with pytest.raises(InputError, match="only a bound"):
        read(columns, label="Standard Value")
    assert read(columns, label="active", ignore="Standard Value").labels.tolist() == DIED.tolist()
