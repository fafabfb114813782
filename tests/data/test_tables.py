import gzip
import io
import logging
import zipfile
from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest

import milgpu
from milgpu import InputError
from milgpu.core.schema import Schema
from milgpu.data.formats.delimited import Delimited
from milgpu.data.numbers import parse_number
from milgpu.learners import SILLogistic
from milgpu.runtime.errors import DataWarning

pytestmark = pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning")
CLEAN = """Molecule,active,mass,ring,charge
001,yes,1.5,six,-2
TCGA.1,no,0.25,five,0
001,yes,1234.5,five,1
NA,no,3,six,0
"""
SEMICOLONS = CLEAN.replace(",", ";").replace(".5", ",5").replace(".25", ",25")


@pytest.fixture(params=["arrow", "arrow_in_stretches", "pandas"])
def read(request, tmp_path, monkeypatch):
    """An irregular file takes another parser, which must give the same results and the same complaints."""
    if request.param == "arrow_in_stretches":
        monkeypatch.setattr("milgpu.data.formats.delimited.LEAST_STRETCH", 1)
        monkeypatch.setattr("pyarrow.cpu_count", lambda: 3)
    if request.param == "pandas":
        monkeypatch.setattr(Delimited, "_by_arrow", lambda *_: None)

    def read(content, name="bags.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return milgpu.read(tmp_path / name, **options)

    return read


def check_clean(data):
    assert data.bag_ids.tolist() == ["001", "TCGA.1", "NA"]
    assert [label.lower() for label in data.labels] == ["yes", "no", "no"]
    assert [name.lower() for name in data.feature_names] == ["mass", "ring=five", "ring=six", "charge"]
    assert data.bags.x.tolist() == [[1.5, 0, 1, -2], [1234.5, 1, 0, 1], [0.25, 1, 0, 0], [3, 0, 1, 0]]
    assert data.bags.source_rows.tolist() == [0, 2, 1, 3]


def zipped(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), CLEAN)
    return buffer.getvalue()


VARIANTS = {
    "zip": zipped("../bags.csv", "__MACOSX/._bags.csv"),
    "space_before_quotes": CLEAN.replace(",six", ', "six"'),
    "end_of_file_mark": CLEAN + "\x1a",
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "  "),
    "semicolons": SEMICOLONS,
    "grouped_thousands": SEMICOLONS.replace("1234,5", "1.234,5"),
    "quoted_thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "sep_line": "sep=;\n" + SEMICOLONS,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf_16": CLEAN.encode("utf-16"),
    "utf_16_unmarked": CLEAN.encode("utf-16-le"),
    "windows_title": ("Résumé, 2026\n\n" + CLEAN).encode("cp1252"),
    "padded_title": "Screen 4,,,,\n,,,,\n" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "empty_rows": CLEAN.replace("\n", "\n\n , ,,,\n"),
    "stray_spaces": CLEAN.replace(",", " , ").replace("six", "six\u00a0"),
    "case": CLEAN.replace("Molecule,active,mass", "MOLECULE,Active,Mass").replace("yes,1234.5,five", "YES,1234.5,Five"),
    "full_width": CLEAN.replace("1234.5", "\uff11234\uff0e5"),
    "minus_sign": CLEAN.replace("-2", "\u22122"),
    "trailing_delimiter": CLEAN.replace("\n", ",\n"),
    "label_given_once": CLEAN.replace("yes,1234", ",1234"),
    "index_column": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "r_row_names": "".join(f"{f'r{n},' if n else ''}{line}\n" for n, line in enumerate(CLEAN.splitlines())),
}


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_files_as_people_save_them(read, content):
    check_clean(read(content))


def test_xlsx_and_parquet(tmp_path):
    header, *rows = (line.split(",") for line in CLEAN.splitlines())
    frame = pd.DataFrame(rows, columns=header).astype({"mass": float, "charge": int})
    frame.set_axis([9, 7, 8, 1]).to_parquet(tmp_path / "a.parquet")
    check_clean(milgpu.read(tmp_path / "a.parquet"))
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["notes"])
    sheet = book.create_sheet("Data")
    for row in (["A title"], [], header, *frame.values.tolist()):
        sheet.append(row)
    sheet["A4"], sheet["A4"].number_format = 1, "000"
    book.save(tmp_path / "a.xlsx")
    check_clean(milgpu.read(tmp_path / "a.xlsx"))
    with pytest.raises(InputError, match="no sheet 'x'; it has 'Sheet', 'Data'"):
        milgpu.read(tmp_path / "a.xlsx", sheet="x")


def test_the_log_says_what_was_taken(read, caplog):
    with caplog.at_level(logging.INFO, "milgpu"):
        read(CLEAN)
    assert "took 'Molecule' as the bag, 'active' as the label, and 4 features" in caplog.text


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN.replace("0.25", "inf"), {}, "row 3, column 'mass': the value is infinite"),
        ("Title\n\n" + CLEAN.replace("0.25", "inf"), {}, "row 5, column 'mass': the value is infinite"),
        (CLEAN.replace("0.25", "inf"), {"impute": "mean"}, "row 3, column 'mass': the value is infinite"),
        (CLEAN.replace("0.25", "1e99"), {}, "too large for float32"),
        (CLEAN.replace("0.25", "O.25"), {}, "row 3, column 'mass': 'O.25' is not a number"),
        (CLEAN.replace("six", "6%").replace("five", "5%"), {}, "leave only the number"),
        (CLEAN.replace("0.25", "0,25"), {}, "row 3 has more than the 5 cells"),
        (CLEAN.replace("TCGA.1", ""), {}, "row 3 has no bag id"),
        (CLEAN.replace("TCGA.1,no", "TCGA.1,"), {}, "bag TCGA.1 has no label"),
        (CLEAN.replace("yes,1234", "no,1234"), {}, "rows of bag 001 disagree.*instance_label=active"),
        (CLEAN.replace("TCGA", '"TCGA'), {}, "unclosed quote"),
        (CLEAN.replace("charge", "mass"), {}, "two columns are named 'mass'"),
        (CLEAN.replace("Molecule", "thing"), {}, "no column names the bags"),
        (CLEAN.replace("ring", "slide"), {}, "each of 'Molecule', 'slide' could be the bag"),
        (CLEAN.replace("active", "bag_label").replace("charge", "label"), {}, "looks like a second label"),
        (CLEAN, {"label": "potent"}, "label='potent' is not a column"),
        (CLEAN, {"lable": "active"}, "no option 'lable'"),
        (CLEAN, {"sheet": "a"}, "sheet= does not apply"),
        ("bag;label;a\nx;1;1,234\ny;0;5\n", {}, "'1,234' may be decimal or may group thousands"),
        ("bag,label,a\n", {}, "a header but no rows"),
        ("1,0,2.5\n2,1,3.5\n", {}, "no header"),
        ("", {}, "is empty"),
        (zipped("a.csv", "b.csv"), {}, "an archive of 2 files"),
        ('bag,label,a,ring\nx,1,1,"six\ny,0,2,five\n', {}, "unclosed quote"),
        ("bag,label,split,a\nx,1,train,1\nx,1,test,2\n", {}, "rows of bag x disagree on its part"),
        (b"\x89PNG\r\n\x1a\n" + np.random.default_rng(0).bytes(999), {}, "not text"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-20], {}, "cut short"),
    ],
)
def test_a_mistake_names_its_cause(read, content, options, message):
    with pytest.raises(InputError, match=message) as caught:
        read(content, **options)
    assert "\n" not in str(caught.value)


def test_ids_that_look_the_same_are_the_same(read):
    assert read("bag,label,a\nmol\u00a0\u00e9,1,5\nmol e\u0301,1,6\n").bag_ids.tolist() == ["mol \u00e9"]


def test_an_option_settles_a_doubtful_mark(read):
    content = "bag;label;a\nx;1;1,234\ny;0;5\n"
    assert [read(content, decimal=mark, dtype="float64").bags.x[0, 0] for mark in ("comma", "dot")] == [1.234, 1234]


def test_one_and_one_point_zero_are_one_label(read):
    data = read("bag,label,instance_label,patient,a\n1,1,1,p,5\n1,1.0,,p,6\n1.0,0.0,0,q,7\n")
    assert (data.bag_ids.tolist(), data.labels.tolist(), data.groups.tolist()) == (["1", "1.0"], [1, 0], ["p", "q"])
    np.testing.assert_array_equal(data.instance_labels, [1, np.nan, 0])


def test_instance_labels_give_bag_labels_but_a_repeat_is_dropped(read):
    assert read("bag,instance_label,a\nx,0,1\nx,1,2\ny,0,3\n").labels.tolist() == [1, 0]
    with pytest.warns(DataWarning, match="only repeat"):
        assert read("bag,label,instance_label,a\nx,yes,1,1\nx,yes,1,2\ny,no,0,3\n").instance_labels is None


def table(**columns):
    rng = np.random.default_rng(0)
    plain = {"bag": [f"b{n // 3}" for n in range(60)], "label": np.arange(60) // 3 % 2, "a": rng.normal(size=60)}
    return pd.DataFrame(plain | columns).to_csv(index=False)


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("conformer_id", np.arange(60) ** 2, "named like an id"),
        ("n", np.arange(60), "counts the rows"),
        ("n", np.arange(60) % 3, "counts the rows"),
        ("n", np.arange(60) // 3, "names the bags"),
        ("smiles", [f"C{n // 3}" for n in range(60)], "names the bags"),
        ("file", [f"{n}.png" for n in range(60)], "different text in most rows"),
        ("potent", 5 - 7 * (np.arange(60) // 3 % 2), "repeats the label"),
        ("verdict", np.array(["bad", "good"])[np.arange(60) // 3 % 2], "repeats the label"),
    ],
)
def test_ids_and_label_copies_are_left_out_unless_kept(read, name, values, reason):
    content = table(**{name: values})
    with pytest.warns(DataWarning, match=f"'{name}' .*{reason}"):
        data = read(content)
    assert data.feature_names == read(content, like=data.bags.schema).feature_names == ["a"]
    assert read(content, keep=name).feature_names[1].startswith(name)


def test_a_feature_that_nearly_gives_the_label_away_is_left_out(read):
    rng = np.random.default_rng(0)
    bag = np.arange(240) // 3
    potency = rng.normal(size=80)
    labels = (potency > 0) ^ (np.arange(80) < 3)
    honest = {f"h{n}": rng.normal(size=80)[bag] for n in range(30)} | {"coin": rng.integers(0, 2, 80)[bag]}
    honest["varies"] = potency[bag] + rng.normal(0, 0.01, 240)
    leaks = {"pKi": potency[bag], "verdict": np.where(potency > 0, "hit", "miss")[bag]}
    frame = pd.DataFrame({"bag": bag, "label": labels[bag] * 1} | honest | leaks).sort_values("label")
    with pytest.warns(DataWarning, match="column 'pKi', 'verdict' is constant in every bag and nearly gives"):
        data = read(frame.to_csv(index=False))
    assert data.feature_names == read(frame.to_csv(index=False), like=data).feature_names == list(honest)
    assert "pKi" in read(frame.to_csv(index=False), keep=list(leaks)).feature_names


def test_where_labels_are_all_distinct_only_a_true_copy_is_left_out(read):
    labels = np.arange(60) // 3 * 1.5
    with pytest.warns(DataWarning, match="column 'again' repeats the label"):
        assert read(table(label=labels, mass=np.sin(labels), again=labels)).feature_names == ["a", "mass"]


def test_labels_with_leading_zeros_stay_as_typed(read):
    data = read("bag,label,a\nx,01,5\nx,1,6\ny,00,-7\n")
    assert (data.labels.tolist(), data.y.tolist()) == (["01", "00"], [1, 0])
    assert SILLogistic().fit(data.bags, data.labels).predict(data.bags).tolist() == ["01", "00"]


def test_unlabelled_bags_may_be_skipped_with_all_their_faults(read):
    content = "bag,label,a\nx,1,1\ny,[Not Available],\nz,0,3\nx,,4\n"
    with pytest.raises(InputError, match="bag y has no label; skip_unlabelled"):
        read(content)
    with pytest.warns(DataWarning, match="1 bag has no label: y"):
        data = read(content, skip_unlabelled=True)
    assert (data.bag_ids.tolist(), data.bags.source_rows.tolist()) == (["x", "z"], [0, 3, 2])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_far_down_a_file_is_decoded(read, encoding):
    content = "bag,a\n" + "plain,1.5\n" * 60_000 + "café,2\n"
    assert read(content.encode(encoding)).bag_ids.tolist() == ["plain", "café"]


def workbook(path, *rows):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


def test_a_workbooks_number_is_a_number_whatever_text_stands_beside_it(tmp_path):
    path = workbook(tmp_path / "a.xlsx", ["bag", "a", "w"], [1, 312.456, 1.125], [2, "0,5", "2,5"], [3, "1.234,5", 1])
    data = milgpu.read(path, dtype="float64", weight="w")
    assert (data.bags.x[:, 0].tolist(), data.weights.tolist()) == ([312.456, 0.5, 1234.5], [1.125, 2.5, 1])


@pytest.mark.parametrize(
    "days",
    [
        (datetime(2024, 2, 3), date(2024, 11, 28)),
        ("2024-02-03", "2024/11/28 00:00"),
        ("3.2.2024", "28.11.2024"),
        ("03/02/2024", "28/11/2024"),
        ("2/3/24", "11/28/24"),
        ("3 Feb 2024", "November 28, 2024"),
    ],
)
def test_a_date_is_one_value_however_it_is_spelled_or_stored(tmp_path, days):
    rows = [["x", days[0]], ["y", days[1]], ["z", "2024-02-03"]]
    path = workbook(tmp_path / "a.xlsx", ["bag", "day"], *rows)
    stamps = milgpu.read(path)
    assert stamps.bags.x.tolist() == [[0, 5, 19756], [0, 3, 20055], [0, 5, 19756]]  # a Saturday, and a Thursday
    data = milgpu.read(path, categorical="day")
    assert data.feature_names == ["day=2024-02-03", "day=2024-11-28"]
    assert data.bags.x.tolist() == [[1, 0], [0, 1], [1, 0]]
    for day in (days[0], 45325):  # alone, its order is the training data's; and as a spreadsheet counts it
        new = milgpu.read(pd.DataFrame({"day": [day]}), like=data.bags.schema)
        assert new.feature_names == ["day=2024-02-03"]
        assert milgpu.read(pd.DataFrame({"day": [day]}), like=stamps).bags.x.tolist() == [[0, 5, 19756]]


def test_dates_in_doubt_and_dates_of_an_older_model(read):
    content = "bag,day\nx,01/02/2024\n"
    with pytest.warns(DataWarning, match="day and month are in doubt.*dates=day_first"):
        assert read(content).feature_names == ["day=01/02/2024"]
    assert read(content, dates="month_first", categorical="day").feature_names == ["day=2024-01-02"]
    older = Schema(("day=2024-02-01 00:00:00",), {"day": ("2024-02-01 00:00:00",)})
    assert read(content, dates="day_first", like=older).feature_names == list(older.names)
    older = Schema(("day=2024-02-03 00:00", "day=3 Feb 2024"), {"day": ("2024-02-03 00:00", "3 Feb 2024")})
    assert read("bag,day\nx,2024-02-03 00:00\ny,3 Feb 2024\n", like=older).feature_names == list(older.names)
    with pytest.warns(DataWarning, match="dates as counts of days"):
        assert read("bag,date\nx,45325\n").feature_names == ["date"]
    assert read("bag,date\nx,45325\n", categorical="date").feature_names == ["date=2024-02-03"]


def test_many_levels_are_not_one_hot_even_if_declared(read):
    content = "bag,label,word\n" + "".join(f"{n // 2},{n // 2 % 2},w{n % 1001}\n" for n in range(4004))
    assert read(content, categorical="word").feature_names == ["word.count", "word.effect"]


def test_labels_from_a_second_table(read, tmp_path):
    rows = "slide_id,a\n002,1\n001,2\n002,3\n"
    labels = tmp_path / "labels.csv"
    labels.write_text("case_id;slide_id;diagnosis\nc1;001;normal\nc2;002;tumour\nc3;003;normal\n")
    with pytest.warns(DataWarning, match="'003' has a label but no instances"):
        data = read(rows, labels=labels, label="diagnosis", positive="tumour")
    assert (data.labels.tolist(), data.groups.tolist()) == (["tumour", "normal"], ["c2", "c1"])
    assert SILLogistic().fit(data.bags, data.labels).classes_.tolist() == ["normal", "tumour"]
    labels.write_text("slide_id,y\n1,0\n2,1\n")
    with pytest.raises(
        InputError, match=r"labels\.csv: it has no row for bag '001', '002'; its other ids are '1', '2'"
    ):
        read(rows, labels=labels)


def test_new_data_are_matched_to_the_model(read):
    data = read(CLEAN.replace("six", "6"), categorical="ring", impute="mean")
    model = SILLogistic().fit(data.bags, data.labels)
    expected = model.instance_scores([[[3, 1, 0, 0], [3, 0.5, 0.5, -0.25]]])
    new = read("CHARGE,ring,mass,Molecule\n0,6,3,x\n,,3,x\n", like=model)
    assert new.labels is None
    np.testing.assert_allclose(model.instance_scores(new.bags)[0], expected[0])
    np.testing.assert_allclose(model.instance_scores(new.bags)[1], expected[1])
    with pytest.warns(DataWarning, match="'seven', unseen in training"):
        scores = model.instance_scores(read("charge,ring,mass,Molecule\n0,seven,3,x\n", like=model).bags)
    np.testing.assert_allclose(scores, model.instance_scores([[[3, 0, 0, 0]]]))
    with pytest.raises(InputError, match="lack the column 'mass'"):
        model.predict(read("charge,ring,Molecule\n0,6,x\n", like=model).bags)
    with pytest.raises(InputError, match="not trained on the column 'b'"):
        model.predict(read("charge,ring,mass,b,Molecule\n0,6,3,1,x\n", like=model).bags)


WEIGHTED = """bag;label;a;weight
x;1;5;0,5
y;0;6;1.200,25
x;1;7;0,50
z;0;8;0
y;0;9;
"""


def test_a_named_column_gives_the_bags_weights(read):
    data = read(WEIGHTED, weight="Weight")
    assert data.weights.tolist() == [0.5, 1200.25, 0]
    assert data.feature_names == ["a"]


def test_weights_are_never_guessed(read):
    data = read(WEIGHTED, impute="mean")
    assert data.weights is None
    assert data.feature_names == ["a", "weight"]
    assert data.bags.schema.options == {"dtype": "float32", "bag": "bag", "label": "label"}


def test_weights_keep_their_digits(read):
    weights = np.random.default_rng(0).random(200)
    rows = [f"b{n},{n % 2},{a},{weight:.17f}\n" for a in (0.5, 2.5) for n, weight in enumerate(weights)]
    for first in range(0, 200, 20):
        content = "bag,label,a,w\n" + rows[first] + "".join(rows)
        data = read(content, weight="w")
        np.testing.assert_allclose(np.sort(data.weights), np.sort(weights), rtol=1e-12)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (WEIGHTED.replace("8;0", "8;"), {}, "bag z has no weight"),
        (WEIGHTED.replace("8;0", "8;NA"), {"impute": "mean"}, "bag z has no weight"),
        (WEIGHTED.replace("8;0", "8;-2"), {}, "bag z has the weight -2"),
        (WEIGHTED.replace("8;0", "8;inf"), {}, "bag z has the weight inf"),
        (WEIGHTED.replace("9;", "9;high"), {}, "bag y disagree on its weight .*'high'"),
        (WEIGHTED.replace("0,50", "0,51"), {}, "rows of bag x disagree on its weight"),
        (WEIGHTED, {"weight": "w"}, "weight='w' is not a column"),
        (WEIGHTED, {"label": "weight"}, "cannot serve twice"),
    ],
)
def test_a_bad_weight_names_its_bag(read, content, options, message):
    with pytest.raises(InputError, match=message) as caught:
        read(content, **{"weight": "weight"} | options)
    assert "\n" not in str(caught.value)


def test_weights_in_parquet_and_arff(read, tmp_path):
    frame = pd.DataFrame({"bag": ["x", "y"], "label": [1, 0], "a": ["1,5", "2,5"], "w": [1.125, 2]})
    frame.to_parquet(tmp_path / "a.parquet")
    assert milgpu.read(tmp_path / "a.parquet", weight="w", decimal="comma").weights.tolist() == [1.125, 2]
    arff = """@relation r
        @attribute id {x,y}
        @attribute w {1,3}
        @attribute instances relational
        @attribute a numeric
        @end instances
        @attribute class {0,1}
        @data
        x,3,"5\\n6",1
        y,1,"7",0
    """
    data = read(arff, "a.arff", weight="w")
    assert data.weights.tolist() == [3, 1]
    assert data.feature_names == read(arff, "a.arff", like=data.bags.schema).feature_names == ["a"]


def test_weights_with_a_table_of_labels(read, tmp_path):
    labels = tmp_path / "labels.csv"
    labels.write_text("bag;diagnosis;w\ny;0;2\nx;1;0,5\n")
    rows = "bag,a\nx,1.5\ny,2\nx,3\n"
    data = read(rows, labels=labels, weight="w")
    assert data.weights.tolist() == [0.5, 2]
    assert read(rows, labels=labels, like=data.bags.schema).labels.tolist() == [1, 0]
    assert read("bag,a,w\nx,1,7\ny,2,8\n", labels=labels, weight="w").weights.tolist() == [7, 8]
    with pytest.raises(InputError, match=r"labels\.csv: weight='v' is not a column"):
        read(rows, labels=labels, weight="v")
    labels.write_text("bag,label,w\ny,0,-1\nx,1,1\n")
    with pytest.raises(InputError, match=r"labels\.csv: bag y has the weight -1"):
        read(rows, labels=labels, weight="w")


def test_formats_without_columns_take_weights_only_from_the_labels(read, tmp_path):
    arrays = tmp_path / "a.npz"
    np.savez(arrays, x=np.eye(3), bag_ids=["x", "y", "x"])
    with pytest.raises(InputError, match=r"weight= does not apply to the format npz.*labels="):
        milgpu.read(arrays, weight="w")
    with pytest.raises(InputError, match="weight= does not apply to the format mill"):
        read("i,x,1,1:5\nj,y,0,2:5\n", "a.txt", weight="w")
    labels = tmp_path / "labels.csv"
    labels.write_text("bag;label;w\ny;0;1,125\nx;1;3\n")
    assert milgpu.read(arrays, labels=labels, weight="w", decimal="comma").weights.tolist() == [3, 1.125]


@pytest.mark.parametrize("name", ["weight", "target"])
def test_new_data_may_have_the_weights_or_lack_them(read, name):
    data = read(WEIGHTED.replace("weight", name), weight=name)
    model = SILLogistic().fit(data.bags, data.labels)
    expected = model.decision_function([[[4.0]]])
    for content in ("bag,a\nn,4\n", f"bag,a,{name}\nn,4,2\n", f"bag,a,{name}\nn,4,unknown\n"):
        new = read(content, like=model)
        assert new.labels is None
        assert new.weights is None
        np.testing.assert_allclose(model.decision_function(new.bags), expected, rtol=1e-6)
    assert read(f"bag,a,{name}\nn,4,2\n", like=model, weight=name).weights.tolist() == [2]


@pytest.mark.parametrize("seed", range(30))
def test_random_tables_come_back_whatever_the_dialect(read, seed):
    rng = np.random.default_rng(seed)
    names = rng.choice(["007", "a,b", 'say "x"', "é;ü", "1e5", "x|y", "NaN", "=A1", "1.50"], 5, replace=False)
    owner = rng.integers(0, 5, 200)
    x = rng.normal(size=(200, 3)) * 10.0 ** rng.integers(-8, 8, 3)
    colour = rng.choice(["red", "dark, green"], 200)
    frame = pd.DataFrame({"bag": names[owner], "label": owner % 2, "c": colour} | dict(zip("pqr", x.T, strict=True)))
    text = frame[rng.permutation(frame.columns)].to_csv(
        index=False,
        sep=rng.choice([",", ";", "\t", "|"]),
        decimal=rng.choice([".", ","]),
        lineterminator=rng.choice(["\n", "\r\n"]),
        quoting=int(rng.integers(0, 2)),
    )
    data = read(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])), dtype="float64")
    rows = data.bags.source_rows
    found = pd.DataFrame(data.bags.x.numpy(), columns=data.feature_names)
    np.testing.assert_array_equal(np.repeat(data.bag_ids, data.bags.sizes), names[owner][rows])
    np.testing.assert_array_equal(np.repeat(data.labels, data.bags.sizes), owner[rows] % 2)
    np.testing.assert_allclose(found[list("pqr")], x[rows], rtol=1e-11)
    np.testing.assert_array_equal(found["c=red"], colour[rows] == "red")


def test_typed_numbers_round_trip():
    for value in np.random.default_rng(0).normal(size=200) * np.logspace(-2, 9, 200):
        grouped = f"{value:,.4f}"
        expected = float(f"{value:.4f}")
        assert parse_number(grouped) == parse_number(grouped.replace(",", "'")) == expected
        assert parse_number(grouped.translate(str.maketrans(",.", ".,")), ",") == expected
    assert [parse_number(text) for text in ("1,5", "1_000", "1.2.3", "e5", "12,34.5")] == [None] * 5


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_number_is_the_nearest_to_its_text(read, dtype):
    values = np.random.default_rng(0).normal(size=3000) * np.logspace(-20, 20, 3000)
    cells = [f"{value:{form}}" for value in values for form in ("", ".25f", ".9E")]
    data = read("bag,a\n" + "".join(f"b,{cell}\n" for cell in cells), dtype=dtype)
    np.testing.assert_array_equal(data.bags.x[:, 0], np.array(list(map(float, cells))).astype(dtype))


def test_a_column_that_training_ignored_takes_no_role_in_new_data():
    table = pd.DataFrame({"bag": [1, 1, 2, 2], "sick": [0, 0, 1, 1], "class": list("abab"), "f": [0.1, 0.2, 0.4, 0.7]})
    trained = milgpu.read(table, label="sick", ignore="class")
    assert milgpu.read(table, like=trained).labels.tolist() == [0, 1]
    assert milgpu.read(table.drop(columns="sick"), like=trained).labels is None
