"""The molecules of a table, a `.smi` file or an SDF: their names, their structures, and the user's other columns."""

import codecs
import logging
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import Any

import pandas as pd

from milgpu.core.schema import plain
from milgpu.data.cohorts.label_tables import open_table
from milgpu.data.numbers import one_line, parse_number, tidy
from milgpu.data.opening import content_suffix, errors_named, find_encoding, open_text, unpacker
from milgpu.data.options import Options
from milgpu.data.raw.conformers import MOST_ATOMS, Chem, is_smiles, is_too_long
from milgpu.data.tables.source import require_column
from milgpu.runtime.errors import DataWarning, InputError, listed
from milgpu.runtime.files import existing_file

log = logging.getLogger(__name__)
SMILES = re.compile(r"(canonical|isomeric|standard|std|rdkit|cx|pubchemextdatasource)?smiles?(string)?|smi|structure")
NAMES = re.compile(r"(molecule|mol|compound|cmpd|ligand)?(chembl)?(id|name)|molecule|compound|title|(pubchem)?cid")
LISTS = (".smi", ".smiles", ".ism", ".can", ".cxsmi", ".cxsmiles")
MOST_NAME_CHARACTERS = 1000
_EXTENSION = r" \|[^|\t]*\|"  # of CXSMILES, in which commas and spaces part nothing
_CODE = re.compile(r"[A-Z]{1,4} \d[\dA-Za-z-]+")  # a company's name for a compound, such as `BI 2536`
_WORD = re.compile(rf"\S+(?: *{_EXTENSION})?")


@dataclass(frozen=True)
class Molecules:
    """A file's molecules, in its order.

    Attributes
    ----------
    names : list of str
    columns : DataFrame
        The user's own, as text.
    structure : callable
        From a molecule's index to its SMILES, or to its records of an SDF.
    smiles : str or None
        The name of the column of SMILES, if there is one.
    """

    names: list[str]
    columns: pd.DataFrame
    structure: Callable[[int], str | list[str]]
    smiles: str | None = None


def read_molecules(path: Any, smiles: str | None, name: str | None, dialect: Options | None = None) -> Molecules:
    """From a file or a data frame. `smiles` and `name` are columns, if the usual names do not find them."""
    dialect = dialect or Options()
    table = None
    if isinstance(path, str | os.PathLike):
        path = existing_file(path)
        suffix = content_suffix(path)
        with errors_named(path.name):
            if suffix in (".sdf", ".sd", ".mol"):
                return _read_sdf(path, name, dialect.encoding)
            if suffix in LISTS or (suffix in (".csv", ".tsv", ".txt") and _is_list(path, smiles, dialect.encoding)):
                table = _read_smi(path, smiles, dialect)
    table = _read_table(path, dialect) if table is None else table
    table = table[(table != "").any(axis=1)].reset_index(drop=True)
    if table.empty:
        raise InputError("there is no molecule in the table")
    usual = [own for own in table if _is_smiles_name(own, None)]
    found = [require_column(smiles, list(table), "smiles")] if smiles else usual
    if len(found) != 1:
        raise InputError(f"name the column of SMILES with smiles=, among {listed(found or table.columns, 8)}")
    structures = table[found[0]]
    return Molecules(_names(table, name, structures == ""), table, structures.tolist().__getitem__, found[0])


def _is_smiles_name(column: str, smiles: str | None) -> bool:
    return bool(SMILES.fullmatch(plain(column))) or (smiles is not None and plain(column) == plain(str(smiles)))


def _read_table(table: Any, dialect: Options) -> pd.DataFrame:
    sheet = open_table(table, dialect)
    return pd.DataFrame({own: sheet.texts(index) for index, own in enumerate(sheet.source.columns) if own}, dtype=str)


def _lines(path: Path, encoding: str | None, most: int | None = None) -> list[str]:
    """A file's lines, without blank ones and comments."""
    with open_text(path, encoding) as file:
        return [line.strip(" \n") for line in islice(file, most) if tidy(line) and not line.startswith("#")]


def _is_list(path: Path, smiles: str | None, encoding: str | None) -> bool:
    """Whether a text file has a single column, or begins with a SMILES where a table has its header."""
    lines = _lines(path, encoding, 100)
    if not any(re.search(r"[\t,; ]", line.strip()) for line in lines) or _heads_one_column(lines, smiles):
        return True
    rows = [re.split(r"[\s,;]", line.replace('"', "")) for line in lines[:3]]
    return all(is_smiles(row[0]) for row in rows) and not any(_is_smiles_name(cell, smiles) for cell in rows[0])


def _heads_one_column(lines: list[str], smiles: str | None) -> bool:
    """Whether the first line is the header of a single column, and no title above a table."""
    is_title = any(_is_smiles_name(cell, smiles) for line in lines[1:2] for cell in re.split(r"[\t,;]", line))
    return "\t" not in lines[0] and _is_smiles_name(_cell(lines[0]), smiles) and not is_title


def _read_smi(path: Path, smiles: str | None, dialect: Options) -> pd.DataFrame:
    """Without a header, the columns are `smiles`, `name`, `column_3` and so on."""
    lines = _lines(path, dialect.encoding)
    if not lines:
        return pd.DataFrame()
    if _heads_one_column(lines, smiles):
        return pd.DataFrame({_cell(lines[0]): list(map(_cell, lines[1:]))}, dtype=str)
    delimiter = dialect.delimiter or _delimiter(lines[:100], smiles)
    if delimiter == " ":
        rows = [list(map(_cell, _WORD.findall(line))) for line in lines]
    else:
        mark = re.escape(delimiter)
        cells = re.compile(rf'((?:"[^"]*"|{_EXTENSION}|[^{mark}" ]+|[" ])*){mark}')
        rows = [list(map(_cell, cells.findall(line.rstrip("\t") + delimiter))) for line in lines]
    has_header = any(_is_smiles_name(cell, smiles) for cell in rows[0])
    header = rows.pop(0) if has_header else ["smiles", "name"]
    if rows and delimiter == " ":
        width = len(header) if has_header else min(multimode(map(len, rows)))
        rows = _without_surplus_words(rows, header, width, _is_smiles_name(header[0], smiles))
    table = pd.DataFrame(rows, dtype=str).fillna("")
    names = [header[n] if n < len(header) else f"column_{n + 1}" for n in range(table.shape[1])]
    return table.set_axis(names, axis=1).drop(columns="", errors="ignore")


def _cell(text: str) -> str:
    return tidy(text).strip(' "')


def _delimiter(lines: list[str], smiles: str | None) -> str:
    """What parts the header, or else follows the SMILES on most lines. A stray space is outvoted, and loses a tie."""
    for mark in "\t;,":
        if any(_is_smiles_name(_cell(cell), smiles) for cell in lines[0].split(mark)):
            return mark
    marks = [match[1] for line in lines if (match := re.match(rf"[^\s,;]*(?: *{_EXTENSION})?\"?([\t,; ])", line))]
    return min(multimode(marks), key="\t;, ".index, default=" ")


def _without_surplus_words(rows: list[list[str]], header: list[str], width: int, smiles_first: bool) -> list[list[str]]:
    """Where spaces part the columns, give a line's surplus words to its SMILES or to its name.

    The first two are one if they may be a SMILES with a stray space. The others belong to the name, unless a number
    follows that. Either reading of a name may be wrong, so such lines are warned of.
    """
    name = next((index for index, column in enumerate(header) if NAMES.fullmatch(plain(column))), None)
    usual_names = [row[name] for row in rows if name is not None and name < len(row) <= width]
    are_numbered = 2 * sum(own[:1].isdigit() for own in usual_names) > len(usual_names)
    whole = []
    too_long = []
    for row in rows:
        may_be_code = name is not None and not are_numbered and len(row) == max(2, width) + 1
        is_code = may_be_code and _CODE.fullmatch(" ".join(row[name:][:2]))
        if smiles_first and len(row) > width and not is_code and is_smiles("".join(row[:2]).partition(" |")[0]):
            row = [" ".join(row[:2]), *row[2:]]
        surplus = len(row) - max(2, width)
        if surplus > 0 and name is not None and (is_code or parse_number(row[name + 1]) is None):
            row = [*row[:name], " ".join(row[name : name + surplus + 1]), *row[name + surplus + 1 :]]
        whole.append(row)
        too_long += [row] if surplus > 0 else []
    if too_long:
        count = f"{len(too_long):,} of the lines have more than {max(2, width)} words"
        message = f"{count}; the first was read as {listed(too_long[0])}. If that is wrong, part columns by tabs"
        warnings.warn(message, DataWarning, stacklevel=2)
    return whole


def _names(table: pd.DataFrame, name: str | None, is_void: pd.Series) -> list[str]:
    """A column that names each molecule once, or else their numbers from 1.

    A row that `is_void` has no structure and will be left out, so it needs no name of its own.
    """
    numbers = pd.Series(range(1, len(table) + 1)).astype(str)
    usual = [column for column in table if NAMES.fullmatch(plain(column))]
    for column in usual if name is None else [require_column(name, list(table), "name")]:
        names = table[column]
        names = names.mask(is_void & ((names == "") | names.duplicated(keep=False)), "entry " + numbers)
        fault = _fault_of(names)
        if not fault:
            return names.tolist()
        if name is not None:
            raise InputError(f"name={name!r} {fault}; correct that, or leave out name= to number the molecules")
        log.warning("warning: %r %s, so it is only carried along", column, fault)
    return numbers.tolist()


def _fault_of(names: pd.Series) -> str:
    """Why a column cannot name the molecules; "" if it can."""
    too_long = names[names.str.len() > MOST_NAME_CHARACTERS]
    if len(too_long):
        return (
            f"has names over the limit of {MOST_NAME_CHARACTERS:,} characters, which begin {listed(too_long.str[:20])}"
        )
    faulty = names[names.map(one_line).duplicated() | (names == "")].unique()  # as the titles of records have them
    return f"must name each molecule once, but has {listed(faulty)} again or blank" if len(faulty) else ""


def _read_sdf(path: Path, name: str | None, encoding: str | None) -> Molecules:
    """One molecule's records share the property `name`, or else the key that `_by_structure` gives."""
    records = _records(path, encoding)
    titles = []
    structures = []
    properties = []
    for index in range(len(records)):
        text = records.GetItemText(index)
        mol = None if is_too_long(text) else records[index]
        is_usable = mol is not None and 0 < mol.GetNumHeavyAtoms() <= MOST_ATOMS
        titles.append(tidy(text.partition("\n")[0]))
        structures.append(Chem.MolToSmiles(mol) if is_usable else f"record {index + 1}")
        properties.append({} if mol is None else {key: mol.GetProp(key) for key in mol.GetPropNames()})
    if not titles:
        raise InputError("it has no record")
    table = pd.DataFrame(properties, dtype=str).fillna("")
    name = name or ("molecule" if "molecule" in table else None)
    by_title = name is None or (name == "title" and name not in table)
    names = pd.Series(titles if by_title else table[require_column(name, list(table), "name")])
    structure = pd.Series(structures)
    is_unreadable = structure.str.startswith("record ")
    names = names.mask((names == "") & is_unreadable, structure)
    keys = _by_structure(names, structure) if name is None else names.where(names != "", structure)
    rows = sorted(keys.groupby(keys).indices.values(), key=lambda own: own[0])
    firsts = [own[0] for own in rows]
    columns = _agreed(table, keys).iloc[firsts].reset_index(drop=True)
    first_names = names[firsts].tolist()
    if _fault_of(names[firsts]):
        first_names = _names(columns, None, is_unreadable[firsts].reset_index(drop=True))
    return Molecules(first_names, columns, lambda index: [records.GetItemText(row) for row in rows[index].tolist()])


def _by_structure(titles: pd.Series, structures: pd.Series) -> pd.Series:
    """A key for each record of an SDF. Those of one key are one molecule, which is warned of where it is doubtful."""
    flat = structures.str.replace(r"[@/\\]", "", regex=True)
    # A stereocentre that was left open may differ from one conformer to the next. But a title that several
    # structures share, such as a program's name, says nothing.
    names_one = titles.duplicated(keep=False) & (titles != "") & (flat.groupby(titles).transform("nunique") == 1)
    keys = (titles + " " + flat).where(names_one, structures)
    # A bare number at a title's end counts conformers only if it begins at 0 or 1. Else it is a catalogue's.
    stems = titles.str.replace(r"(?i)[\W_]+(conf(ormer)?|pose)[\W_]*\d+$", "", regex=True)
    parts = stems.str.extract(r"(?P<stem>.*?)[\W_]+(?P<number>[0-9]{1,4})$")
    numbers = parts["number"].astype(float).fillna(0)
    stems = stems.mask(parts["stem"].notna() & (numbers.groupby(keys).transform("min") <= 1), parts["stem"])
    for values, what in ((structures, "stereochemistry"), (stems, "title")):
        doubtful = titles[values.groupby(keys).transform("nunique") > 1].unique()
        if len(doubtful):
            message = f"the records {listed(doubtful)} differ in {what}, yet count as one molecule's conformers"
            remedy = "name= gives a property, or title, that tells molecules apart"
            warnings.warn(f"{message}; {remedy}", DataWarning, stacklevel=2)
    return keys


def _records(path: Path, encoding: str | None) -> Any:
    """RDKit reads a file one record at a time, but only one that is plain UTF-8."""
    encoding = find_encoding(path, encoding)
    if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig", "ascii") and not unpacker(path):
        return Chem.SDMolSupplier(str(path))
    records = Chem.SDMolSupplier()
    with open_text(path, encoding) as file:
        records.SetData(file.read())
    return records


def _agreed(table: pd.DataFrame, keys: pd.Series) -> pd.DataFrame:
    """The properties, with a blank wherever one molecule's records differ."""
    differs = {name: table[name].groupby(keys).transform("nunique") > 1 for name in table}
    disputed = [name for name, rows in differs.items() if rows.any()]
    if disputed:
        log.info(
            "left blank where one molecule's records differ: %s; name= says which belong together", listed(disputed)
        )
    return table.assign(**{name: table[name].mask(differs[name], "") for name in disputed})
