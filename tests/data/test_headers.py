"""Headers as other programs write them. Every table, whatever it is for, gets them from `open_table`'s sources."""

import csv
import io

import pytest

from milgpu.data.cohorts.label_tables import open_table
from milgpu.data.options import Options

NUMBERS = "s0,50,1.5\ns1,51,2.5\ns2,52,3.5\ns3,53,4.5\n"
WORDS = "s0,rare\ns1,tumor\ns2,normal\ns3,tumor\n"
COUNTED = "0,s0,rare\n1,s1,tumor\n2,s2,normal\n3,s3,tumor\n"
# What lies above the rows, the rows, and the names that the columns must get.
TABLES = {
    "pandas": (",slide,label\n", COUNTED, ",slide,label"),
    "series": (",label\n", WORDS, ",label"),
    "series without a name": (",0\n", WORDS, ",0"),
    "title in the second cell": (",My study\nslide,label\n", WORDS, "slide,label"),
    "title of two cells": ("Made by,Ann\nkey,age,size\n", NUMBERS, "key,age,size"),
    "cBioPortal": ("#Who,Age,Size\n#STRING,NUMBER,NUMBER\n#1,1,1\nKEY,AGE,SIZE\n", NUMBERS, "KEY,AGE,SIZE"),
    "cBioPortal, text": ("#Who,Kind\n#STRING,STRING\n#1,1\nSAMPLE_ID,KIND\n", WORDS, "SAMPLE_ID,KIND"),
    "comment with a comma": ("# made by Ann, 2 May\nslide,label\n", WORDS, "slide,label"),
    "many comments": ("# one, two and three\n" * 60 + "key,age,size\n", NUMBERS, "key,age,size"),
    "comment below": ("slide,label\n#q2:types,categorical\n", WORDS, "slide,label"),
    "PubChem": ("TAG,CID,IC50\nRESULT_TYPE,,FLOAT\nRESULT_UNIT,,MICROMOLAR\n", NUMBERS, "TAG,CID,IC50"),
    "Qualtrics": ('Q1,Q2\n"Which\nslide?",Kind\n"{""ImportId"":""1""}","{""ImportId"":""2""}"\n', WORDS, "Q1,Q2"),
    "TCGA": ("barcode,status\nbcr_barcode,vital\nCDE_ID:2003301,CDE_ID:5\n", WORDS, "barcode,status"),
    "REDCap": ("record_id,dx\nRecord ID,Diagnosis\n", WORDS, "record_id,dx"),
    "long names": ("key,age,size\nWhich slide,Age in years,Size (mm)\n", NUMBERS, "key,age,size"),
    "units": ("key,age,size\n,years,mm\n", NUMBERS, "key,age,size"),
    "units with a dash": ("key,age,size\n,-,mm\n", NUMBERS, "key,age,size"),
    "a first row with words": ("key,age,size\n", "s9,unknown,pending\n" + NUMBERS, "key,age,size"),
    "a first row of gaps": ("key,age,size\n", "control,[Not Available],--\n" + NUMBERS, "key,age,size"),
    "ids like PubChem's rows": ("key,kind\n", "RESULT_A,x\nRESULT_B,y\n", "key,kind"),
    "ids with a hash": ("key,kind\n", "#a,x\n#b,y\n#c,x\n", "key,kind"),
}
ONLY_AS_TEXT = {
    "R": ('"slide","label"\n', COUNTED, ",slide,label"),
    "NumPy": ("# made by Ann, 2 May, twice\n# key,age,size\n", NUMBERS, "key,age,size"),
    "NumPy, text": ("# key,kind\n", WORDS, "key,kind"),
}


def check(path, rows, names):
    sheet = open_table(path, Options())
    assert list(sheet.source.columns) == names.split(",")
    assert sheet.frame.to_numpy().tolist() == [row.split(",") for row in rows.splitlines()]


@pytest.mark.parametrize("kind", TABLES | ONLY_AS_TEXT)
def test_header_of_a_text_file(tmp_path, kind):
    above, rows, names = (TABLES | ONLY_AS_TEXT)[kind]
    (tmp_path / "table.csv").write_text(above + rows)
    check(tmp_path / "table.csv", rows, names)


@pytest.mark.parametrize("kind", TABLES)
def test_header_of_a_workbook(tmp_path, kind):
    above, rows, names = TABLES[kind]
    book = pytest.importorskip("openpyxl").Workbook()
    for cells in csv.reader(io.StringIO(above + rows)):
        book.active.append(cells)
    book.save(tmp_path / "table.xlsx")
    check(tmp_path / "table.xlsx", rows, names)
