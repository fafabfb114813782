"""The molecules of a table, a `.smi` file or an SDF: their names, their structures, and the user's other columns."""

import codecs
import logging
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import Any

import pandas as pd

from milgpu.core.schema import find_name, plain
from milgpu.data.cohorts.sheets import open_sheet
from milgpu.data.numbers import parse_number
from milgpu.data.options import Options
from milgpu.data.raw.conformers import Chem
from milgpu.data.text import find_encoding, open_text
from milgpu.runtime.errors import DataWarning, InputError, listed
from milgpu.runtime.files import existing_file

log = logging.getLogger(__name__)
SMILES = re.compile(r"(canonical|isomeric|standard|std|rdkit)?smiles?(string)?|smi|structure")
NAMES = re.compile(r"(molecule|mol|compound|cmpd|ligand)?(chembl)?(id|name)|molecule|compound|title|cid")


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


def read_molecules(path: Any, smiles: str | None, name: str | None) -> Molecules:
    """From a file or a data frame. `smiles` and `name` are columns, if the usual names do not find them."""
    suffix = Path(path).suffix.lower() if isinstance(path, str | Path) else ""
    if suffix in (".sdf", ".sd", ".mol"):
        return _read_sdf(existing_file(path), name)
    is_list = suffix in (".smi", ".smiles") or (
        suffix in (".csv", ".tsv", ".txt") and _is_one_column(existing_file(path))
    )
    table = _read_smi(existing_file(path)) if is_list else _read_table(path)
    table = table[(table != "").any(axis=1)].reset_index(drop=True)
    if table.empty:
        raise InputError("there is no molecule in the table")
    found = [_column(table, smiles, "smiles")] if smiles else [own for own in table if SMILES.fullmatch(plain(own))]
    if len(found) != 1:
        raise InputError(f"name the column of SMILES with smiles=, among {listed(found or table.columns, 8)}")
    names = _names(table, name)
    return Molecules(names, table, table[found[0]].str.strip().tolist().__getitem__, found[0])


def _is_one_column(path: Path) -> bool:
    with open_text(path, find_encoding(path, None)) as file:
        return not any(re.search(r"[\t,; ]", line.strip()) for line in islice(file, 100))


def _read_table(table: Any) -> pd.DataFrame:
    sheet = open_sheet(table, Options())
    return pd.DataFrame({own: sheet.texts(index) for index, own in enumerate(sheet.source.columns) if own}, dtype=str)


def _read_smi(path: Path) -> pd.DataFrame:
    """Without a header, the columns are `smiles`, `name`, `column_3` and so on."""
    with open_text(path, find_encoding(path, None)) as file:
        lines = [line.strip() for line in file if line.strip() and not line.startswith("#")]
    after_smiles = re.match(r"[^\s,;]*([\t,;])", lines[0]) if lines else None
    rows = [[cell.strip(' "') for cell in line.split(after_smiles[1] if after_smiles else None)] for line in lines]
    has_header = bool(rows) and any(SMILES.fullmatch(plain(cell)) for cell in rows[0])
    header = rows.pop(0) if has_header else ["smiles", "name"]
    if rows and not after_smiles:
        usual = min(multimode(max(2, len(row)) for row in rows))
        rows = _with_whole_names(rows, header, len(header) if has_header else usual)
    table = pd.DataFrame(rows, dtype=str).fillna("")
    return table.set_axis([header[n] if n < len(header) else f"column_{n + 1}" for n in range(table.shape[1])], axis=1)


def _with_whole_names(rows: list[list[str]], header: list[str], width: int) -> list[list[str]]:
    """Where spaces part the columns, a line's surplus words belong to its name, unless a number follows that.

    Either reading may be wrong, so such lines are warned of.
    """
    name = next((index for index, column in enumerate(header) if NAMES.fullmatch(plain(column))), None)
    whole = list(rows)
    too_long = [index for index, row in enumerate(rows) if len(row) > width]
    for index in too_long:
        row = rows[index]
        if name is not None and parse_number(row[name + 1]) is None:
            after = name + 1 + len(row) - width
            whole[index] = [*row[:name], " ".join(row[name:after]), *row[after:]]
    if too_long:
        count = f"{len(too_long):,} of the lines have more than {width} words"
        message = f"{count}; the first was read as {listed(whole[too_long[0]])}. If that is wrong, part columns by tabs"
        warnings.warn(message, DataWarning, stacklevel=2)
    return whole


def _column(table: pd.DataFrame, wanted: str, option: str) -> str:
    found = find_name(str(wanted), list(table))
    if found is None:
        raise InputError(f"{option}={wanted!r} is not a column; the columns are {listed(table.columns, 12)}")
    return found


def _names(table: pd.DataFrame, name: str | None) -> list[str]:
    """A column that names each molecule once, or else their numbers from 1."""
    if name is not None:
        names = table[_column(table, name, "name")]
        if not _names_each_once(names):
            faulty = names[names.duplicated() | (names == "")]
            raise InputError(f"name={name!r} must name each molecule once, but has {listed(faulty)} again or blank")
        return names.tolist()
    for column in table:
        if NAMES.fullmatch(plain(column)):
            if _names_each_once(table[column]):
                return table[column].tolist()
            log.warning("warning: %r does not name each molecule once, so it is only carried along", column)
    return [str(number + 1) for number in range(len(table))]


def _names_each_once(names: pd.Series) -> bool:
    return bool(names.is_unique and (names != "").all())


def _read_sdf(path: Path, name: str | None) -> Molecules:
    """One molecule's records share the property `name`, or else the key that `_by_structure` gives."""
    records = _records(path)
    titles = []
    structures = []
    properties = []
    for number, mol in enumerate(records):
        titles.append(records.GetItemText(number).partition("\n")[0].strip() if mol is None else mol.GetProp("_Name"))
        structures.append(f"record {number + 1}" if mol is None else Chem.MolToSmiles(mol))
        properties.append({} if mol is None else {key: mol.GetProp(key) for key in mol.GetPropNames()})
    if not titles:
        raise InputError(f"{path.name} has no record")
    table = pd.DataFrame(properties, dtype=str).fillna("")
    name = name or ("molecule" if "molecule" in table else None)
    by_title = name is None or (name == "title" and name not in table)
    names = pd.Series(titles if by_title else table[_column(table, str(name), "name")])
    structure = pd.Series(structures)
    is_unreadable = structure.str.startswith("record ")
    names = names.mask((names == "") & is_unreadable, structure)
    keys = _by_structure(names, structure) if name is None else names.where(names != "", structure)
    rows = sorted(keys.groupby(keys).indices.values(), key=lambda own: own[0])
    firsts = [own[0] for own in rows]
    columns = _agreed(table, keys).iloc[firsts].reset_index(drop=True)
    first_names = names[firsts].tolist() if _names_each_once(names[firsts]) else _names(columns, None)
    return Molecules(first_names, columns, lambda index: [records.GetItemText(row) for row in rows[index].tolist()])


def _by_structure(titles: pd.Series, structures: pd.Series) -> pd.Series:
    """A key for each record of an SDF. Those of one key are one molecule, which is warned of where it is doubtful."""
    flat = structures.str.replace(r"[@/\\]", "", regex=True)
    # A stereocentre that was left open may differ from one conformer to the next. But a title that several
    # structures share, such as a program's name, says nothing.
    names_one = titles.duplicated(keep=False) & (titles != "") & (flat.groupby(titles).transform("nunique") == 1)
    keys = (titles + " " + flat).where(names_one, structures)
    stems = titles.str.replace(r"(?i)[\W_]+(conf(ormer)?|pose)?[\W_]*\d+$", "", regex=True)  # less a conformer's number
    for values, what in ((structures, "stereochemistry"), (stems, "title")):
        doubtful = titles[values.groupby(keys).transform("nunique") > 1].unique()
        if len(doubtful):
            message = f"the records {listed(doubtful)} differ in {what}, yet count as one molecule's conformers"
            remedy = "name= gives a property, or title, that tells molecules apart"
            warnings.warn(f"{message}; {remedy}", DataWarning, stacklevel=2)
    return keys


def _records(path: Path) -> Any:
    """RDKit reads a file one record at a time, but only as UTF-8."""
    encoding = find_encoding(path, None)
    if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig", "ascii"):
        return Chem.SDMolSupplier(str(path))
    records = Chem.SDMolSupplier()
    records.SetData(path.read_text(encoding))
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
