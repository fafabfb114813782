"""Compressed files wherever plain ones are read, and the limits on what a small file may unpack to."""

import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pandas as pd
import pytest
import scipy.io

import milgpu
from milgpu import InputError
from milgpu.data import opening
from milgpu.data.formats import xlsx
from milgpu.data.options import Options
from milgpu.runtime import limits

TABLE = pd.DataFrame({"bag": list("aabbccdd"), "label": [0, 0, 1, 1] * 2, "x": np.arange(8) / 4})
ARRAYS = {"features": TABLE[["x"]].to_numpy(), "bag_ids": np.arange(8) // 2, "labels": TABLE.label.to_numpy()}
WRITERS = {
    "csv": lambda path: TABLE.to_csv(path, index=False),
    "xlsx": lambda path: TABLE.to_excel(path, index=False),
    "parquet": TABLE.to_parquet,
    "npz": lambda path: np.savez(path, **ARRAYS),
    "mat": lambda path: scipy.io.savemat(path, ARRAYS),
}
ENDINGS = ("gz", "zip", "bz2", "xz")


def packed(path, ending):
    """Replace a file with a compressed one."""
    target = path.with_name(f"{path.name}.{ending}")
    if ending == "zip":
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(path, path.name)
    else:
        target.write_bytes({"gz": gzip, "bz2": bz2, "xz": lzma}[ending].compress(path.read_bytes()))
    path.unlink()
    return target


def written(path, content):
    path.write_text(content)
    return path


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("kind", WRITERS)
def test_a_compressed_file_gives_the_plain_one_s_bags(tmp_path, kind, ending):
    pytest.importorskip("openpyxl")
    WRITERS[kind](tmp_path / f"bags.{kind}")
    data = milgpu.read(packed(tmp_path / f"bags.{kind}", ending))
    assert data.labels.tolist() == [0, 1, 0, 1]
    assert data.bags.x.flatten().tolist() == TABLE.x.tolist()


@pytest.mark.parametrize("ending", ENDINGS)
def test_labels_splits_and_names_may_be_compressed(tmp_path, ending):
    labels = packed(written(tmp_path / "labels.csv", "bag,label\na,1\nb,0\nc,0\nd,1\n"), ending)
    for folder in ("parts", "clam"):
        (tmp_path / folder).mkdir()
    packed(written(tmp_path / "parts/train.txt", "a\nb\n"), ending)
    written(tmp_path / "parts/test.txt", "c\nd\n")
    packed(written(tmp_path / "clam/splits_0.csv", ",train,test\n0,a,c\n1,b,d\n"), ending)
    for folder in ("parts", "clam"):
        data = milgpu.read(TABLE[["bag", "x"]], labels=labels, splits=tmp_path / folder)
        assert data.labels.tolist() == [1, 0, 0, 1]
        assert data.parts.T.tolist() == [["train", "train", "test", "test"]]
    names = packed(written(tmp_path / "m.names", "0,1.\nbag: a,b.\nname: i,j.\nx: continuous.\n"), ending)
    rows = packed(written(tmp_path / "m.data", "a,i,0.5,1.\nb,j,1.5,0.\n"), ending)
    assert milgpu.read(names).labels.tolist() == milgpu.read(rows).labels.tolist() == [1, 0]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_file_that_is_cut_short_says_so(tmp_path, ending):
    path = packed(written(tmp_path / "bags.csv", TABLE.to_csv()), ending)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="cut short or damaged"):
        milgpu.read(path)


@pytest.mark.parametrize("kind", [*ENDINGS, "npz", "xlsx"])
def test_a_file_that_unpacks_too_far_is_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(limits, "ANY_RATIO_BYTES", 2**16)
    path = tmp_path / f"bags.{kind}"
    if kind == "npz":
        np.savez_compressed(path, features=np.zeros((2**15, 4)))
    elif kind == "xlsx":
        pytest.importorskip("openpyxl")
        WRITERS[kind](path)
        with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("xl/worksheets/sheet2.xml", " " * 2**21)
    else:
        path = packed(written(tmp_path / "bags.csv", "bag,label,x\n" + "a,1,0.5\n" * 2**14), kind)
    with pytest.raises(InputError, match="over 100 times its size"):
        milgpu.read(path)


def test_stray_cells_far_out_in_a_sheet_cost_nothing_and_its_area_is_limited(tmp_path, monkeypatch):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [list(TABLE), *TABLE.to_numpy().tolist()]:
        book.active.append(row)
    book.active["XFD2"] = " "
    book.active["XFC3"] = "a note"
    book.save(tmp_path / "bags.xlsx")
    assert xlsx.source(tmp_path / "bags.xlsx", Options()).columns == [*TABLE, ""]
    assert milgpu.read(tmp_path / "bags.xlsx").bags.x.flatten().tolist() == TABLE.x.tolist()
    monkeypatch.setattr(xlsx, "MOST_CELLS", 20_000)
    with pytest.raises(InputError, match="spans over 20,000 cells"):
        milgpu.read(tmp_path / "bags.xlsx")


def test_text_beyond_the_sample_is_utf_8_unless_its_encoding_is_named(tmp_path, monkeypatch):
    content = "bag,label,x\n" + "plain,0,0.5\n" * 9 + "café,1,1.5\n"
    path = tmp_path / "bags.csv"
    for size in (content.index("é"), content.index("é") + 1):  # the second ends within the letter
        monkeypatch.setattr(opening, "SAMPLE_BYTES", size)
        path.write_text(content, encoding="utf-8")
        assert milgpu.read(path).bag_ids.tolist() == ["plain", "café"]
    monkeypatch.setattr(opening, "SAMPLE_BYTES", 50)
    path.write_text(content, encoding="cp1252")
    with pytest.raises(InputError, match="encoding=cp1252"):
        milgpu.read(path)
    assert milgpu.read(path, encoding="cp1252").bag_ids.tolist() == ["plain", "café"]
