"""The molecules of a table, a `.smi` file or an SDF: their names, their structures, and the user's other columns."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from milgpu.core.schema import find_name, plain
from milgpu.data.cohorts.sheets import open_sheet
from milgpu.data.options import Options
from milgpu.data.raw.conformers import Chem
from milgpu.data.text import find_encoding, open_text
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.files import existing_file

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
    separator = re.search(r"[\t,;]", lines[0]) if lines else None
    rows = [[cell.strip(' "') for cell in line.split(separator[0] if separator else None)] for line in lines]
    header = rows.pop(0) if rows and any(SMILES.fullmatch(plain(cell)) for cell in rows[0]) else ["smiles", "name"]
    table = pd.DataFrame(rows, dtype=object).fillna("").astype(str)
    return table.set_axis([header[n] if n < len(header) else f"column_{n + 1}" for n in range(table.shape[1])], axis=1)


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
    usual = (table[own] for own in table if NAMES.fullmatch(plain(own)) and _names_each_once(table[own]))
    return next(usual, pd.Series(range(1, len(table) + 1))).astype(str).tolist()


def _names_each_once(names: pd.Series) -> bool:
    return bool(names.is_unique and (names != "").all())


def _read_sdf(path: Path, name: str | None) -> Molecules:
    """The records of one molecule share the property `name`; by default their title, or else their structure."""
    records = Chem.SDMolSupplier(str(path))
    titles = []
    structures = []
    properties = []
    for number, mol in enumerate(records):
        titles.append(records.GetItemText(number).partition("\n")[0].strip() if mol is None else mol.GetProp("_Name"))
        structures.append(f"record {number + 1}" if mol is None else Chem.MolToSmiles(mol))
        properties.append({} if mol is None else {key: mol.GetProp(key) for key in mol.GetPropNames()})
    if not titles:
        raise InputError(f"{path.name} has no record")
    table = pd.DataFrame(properties, dtype=object).fillna("").astype(str)
    if name is None and "molecule" in table:
        name = "molecule"
    names = pd.Series(titles if name is None else table[_column(table, name, "name")])
    titles_group = not names.is_unique and names.nunique() > 1
    keys = names.where(names != "", pd.Series(structures)) if name or titles_group else pd.Series(structures)
    rows = list(keys.groupby(keys, sort=False).indices.values())
    rows.sort(key=lambda own: own[0])
    firsts = [own[0] for own in rows]
    first_names = names[firsts] if _names_each_once(names[firsts]) else pd.Series(firsts) + 1
    return Molecules(
        first_names.astype(str).tolist(),
        table.iloc[firsts].reset_index(drop=True),
        lambda index: [records.GetItemText(row) for row in rows[index].tolist()],
    )
