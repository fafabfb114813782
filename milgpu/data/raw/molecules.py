"""From molecules to one Parquet table of their conformers' descriptors, and an SDF of those conformers."""

import hashlib
import inspect
import json
import logging
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from milgpu.core.dataset import Dataset
from milgpu.core.rules import NOT_NEGATIVE, at_least, one_of
from milgpu.core.schema import find_name
from milgpu.core.targets import NAMES
from milgpu.data.formats.parquet import STATED, stated_in
from milgpu.data.numbers import one_line
from milgpu.data.options import Options
from milgpu.data.raw.common import Extracted, check_same_settings, optional, prefetched, relative_path
from milgpu.data.reading import read
from milgpu.data.tables.roles import EXTRACTED_ROLES, KEY
from milgpu.data.tables.source import require_column
from milgpu.runtime import monitor
from milgpu.runtime.errors import DataWarning, InputError, listed
from milgpu.runtime.files import Location, replacing, sharing

log = logging.getLogger(__name__)
if TYPE_CHECKING:
    from milgpu.data.raw.molecule_files import Molecules

CHUNK = 8  # molecules that one thread takes at a time, and that are kept together for resuming
GROUP_ROWS = 4096  # of the table that are written at a time
OWN = ("molecule", "conformer", "scaffold", KEY)  # the columns of text that the table begins with
REVISION = 2  # of the rules that lead from a structure and a seed to conformers; work under others is not resumed
MOST_NAME_BYTES = 200  # of the table's file, since the names of its SDF and of temporary files are longer
Structure = str | list[str]  # a SMILES, or a molecule's records of an SDF
END = "$$$$\n"


def from_molecules(path: Any, out: Location | None = None, **settings: Any) -> Dataset:
    """Make bags of conformers from molecules: `extract_molecules`, and then `milgpu.read`.

    Parameters
    ----------
    path : str, path or data frame
        A table with SMILES, a `.smi` file, or an SDF.
    out : str or path, optional
        The Parquet file to write. Without it, neither the table nor the conformers are kept.
    **settings
        Those of `milgpu.data.extract_molecules`, such as `label`, `target` and `conformers`. Any others, such as
        `group` and `skip_unlabelled`, go to `milgpu.read`.

    Returns
    -------
    Dataset
        Its groups are the scaffolds.
    """
    if out is not None:
        own = inspect.signature(extract_molecules).parameters
        options = {name: settings.pop(name) for name in list(settings) if name not in own}
        Options.of(options)  # so that a mistake is named before the work
        return read(extract_molecules(path, out, **settings).out, **options)
    with TemporaryDirectory() as folder:
        data = from_molecules(path, Path(folder, "molecules.parquet"), **settings)
    data.conformers = None
    return data


def extract_molecules(
    path: Any,
    out: Location,
    *,
    smiles: str | None = None,
    name: str | None = None,
    label: str | Sequence[str] | None = None,
    target: str | None = None,
    conformers: int = 5,
    energy_window: float = 10.0,
    rmsd: float = 0.5,
    descriptors: str | Sequence[str] = ("shape", "usrcat", "autocorr3d", "rdf"),
    random_state: int = 0,
    delimiter: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Extracted:
    """Write a table with a row for each conformer, which `milgpu.read` takes unaided. It goes on where it was stopped.

    A molecule that cannot be used is reported by name, and left out.

    Parameters
    ----------
    path : str, path or data frame
        A table with SMILES, a `.smi` file, or an SDF, which may be compressed. An SDF's 3D records are taken as they
        are, unless they are flat drawings or collapsed.
    out : str or path
        The Parquet file. The conformers go beside it, into a file that ends in `.conformers.sdf`.
    smiles, name : str, optional
        The columns of the SMILES and of the molecules' names, if they have no usual name. In an SDF, `name` is the
        property that one molecule's records share.
    label, target : optional
        As in `milgpu.read`, which the table then tells.
    conformers : int
        How many are made for each molecule, before they are pruned.
    energy_window : float
        A conformer is dropped if it lies more kcal/mol than this above the lowest.
    rmsd : float
        Or if its heavy atoms lie within this many ångströms of a lower one's.
    descriptors : str or list of str
        Any of "shape", "usrcat", "autocorr3d", "rdf", "morse" and "whim".
    random_state : int
        A molecule's conformers depend on this, and not on the other molecules.
    delimiter, encoding, sheet : str, optional
        How the input is written, as in `milgpu.read`. By default they are found from its content.

    Returns
    -------
    Extracted
    """
    from milgpu.data.raw.conformers import DESCRIPTORS, MOST_CONFORMERS
    from milgpu.data.raw.molecule_files import read_molecules

    kinds = [descriptors] if isinstance(descriptors, str) else list(dict.fromkeys(descriptors))
    for kind in kinds or [""]:
        one_of(*DESCRIPTORS).check("each of descriptors", kind)
    at_least(1).check("conformers", conformers)
    if conformers > MOST_CONFORMERS:
        raise InputError(f"conformers must be at most {MOST_CONFORMERS:,}, got {conformers:,}")
    at_least(0).check("the seed", random_state)
    NOT_NEGATIVE.check("energy_window", energy_window)
    NOT_NEGATIVE.check("rmsd", rmsd)
    one_of(None, *NAMES).check("target", target)
    settings = {"source": "molecules", "descriptors": kinds, "conformers": conformers}
    settings |= {"energy_window": energy_window, "rmsd": rmsd}
    table = Path(out).expanduser()
    if table.suffix.lower() != ".parquet":
        raise InputError(f"out must be a file that ends in .parquet, got {out}")
    if len(os.fsencode(table.name)) > MOST_NAME_BYTES:
        raise InputError(f"the name of out is too long; the limit is {MOST_NAME_BYTES} bytes")
    source = relative_path(Path(path).expanduser(), table) if isinstance(path, str | os.PathLike) else ""
    with optional("rdkit.rdBase", "molecules").BlockLogs():  # what RDKit would print is in the reasons for failing
        dialect = Options.of({"delimiter": delimiter, "encoding": encoding, "sheet": sheet})
        extraction = _Extraction(read_molecules(path, smiles, name, dialect), table, settings, random_state, source)
        extraction.check_free(path)
        return extraction.run({"label": extraction.columns_of(label), "target": target})


@dataclass
class _Extraction:
    molecules: "Molecules"
    out: Path
    settings: dict[str, Any]
    seed: int
    source: str  # the relative path of the input. A table is made again when that file has changed.

    def __post_init__(self) -> None:
        from milgpu.data.raw.conformers import descriptor_names

        self.features = descriptor_names(self.settings["descriptors"])
        self.sdf = self.out.with_suffix(".conformers.sdf")
        self.parts = self.out.with_name(f".{self.out.name}.parts")
        taken = [*OWN, "energy", *self.features]
        self.digest = self._digest()
        self.mark = f"{self.digest}-{REVISION}"  # which ties the table to its SDF
        self.doubtful: list[str] = []  # each a molecule's name, and the fragments that it has lost
        self.with_false_3d: list[str] = []
        self.renamed = {own: self._free_name(own) if find_name(own, taken) else own for own in self.molecules.columns}
        texts = [(name, pa.string()) for name in (*OWN, *self.renamed.values())]
        self.schema = pa.schema([*texts, *((name, pa.float32()) for name in ("energy", *self.features))])
        for old, new in self.renamed.items():
            if old != new and self.molecules.columns[old].tolist() != self.molecules.names:
                log.warning("warning: your column %r is named %r in the table", old, new)

    def _digest(self) -> str:
        """Of the molecules, the settings and the seed."""
        digest = hashlib.sha256(json.dumps([self.settings, self.seed, self.molecules.names]).encode())
        for index in range(len(self.molecules.names)):
            digest.update(json.dumps(self.molecules.structure(index)).encode())
        return digest.hexdigest()[:16]

    def columns_of(self, label: str | Sequence[str] | None) -> str | list[str] | None:
        """The names that the user's columns of labels have in the output."""
        if isinstance(label, list | tuple):
            return [str(self.columns_of(own)) for own in label]
        return None if label is None else self.renamed[require_column(label, self.renamed, "label")]

    def check_free(self, source: Any) -> None:
        """Refuse to write over the input, or over a file that is not this extraction's."""
        for path in (self.out, self.sdf):
            if isinstance(source, str | os.PathLike) and path.exists() and path.samefile(Path(source).expanduser()):
                raise InputError(f"this would write over its input {path}; choose another out")
        if self.out.exists():
            stated = stated_in(self.out)
            check_same_settings(self.out, stated.get("extraction"), self.settings)
            if not stated["mark"].startswith(self.digest) and (not self.source or stated["source"] != self.source):
                raise InputError(f"{self.out} holds other molecules or conformers; choose another out, or delete it")
        elif self.sdf.exists() and not self.parts.exists():
            raise InputError(f"{self.sdf} exists, and its table does not; choose another out, or delete it")

    def _free_name(self, column: str) -> str:
        """A column's name with `input_` in front, as often as it takes to differ from the user's other columns."""
        while column in self.molecules.columns:
            column = f"input_{column}"
        return column

    def run(self, options: dict[str, Any]) -> Extracted:
        """Compute what is not yet kept, write both files, and delete what was kept."""
        report = Extracted(self.out)
        stated = {"options": EXTRACTED_ROLES | options, "features": self.features, "extraction": self.settings}
        stated |= {"source": self.source, "mark": self.mark}
        with (
            sharing(self.out.parent, self.out.name, self.sdf.name),
            replacing(self.out) as table_file,
            replacing(self.sdf) as sdf_file,
        ):
            with sdf_file.open("w", encoding="utf-8") as sdf:
                self._write(self._tables(report, sdf), table_file, stated | {"conformers": self.sdf.name})
            if not report.done:
                shutil.rmtree(self.parts)
                report.check("molecules")
        shutil.rmtree(self.parts)
        self._warn()
        report.check("molecules")
        return report

    def _warn(self) -> None:
        if self.doubtful:
            message = f"a fragment that may be the compound was dropped as a counter-ion: {listed(self.doubtful)}"
            warnings.warn(f"{message}; where that is wrong, give only the compound", DataWarning, stacklevel=4)
        if self.with_false_3d:
            message = f"the molecules {listed(self.with_false_3d)} have records that say 3D but are flat or collapsed"
            outcome = "those count as drawings, and a molecule with no other record gets new conformers"
            warnings.warn(f"{message}; {outcome}", DataWarning, stacklevel=4)

    def _write(self, tables: Iterator[pa.Table], path: Path, stated: dict[str, Any]) -> None:
        schema = self.schema.with_metadata({STATED: json.dumps({"milgpu": stated})})
        waiting: list[pa.Table] = []
        with pq.ParquetWriter(path, schema) as writer:
            for table in tables:
                waiting.append(table)
                if sum(map(len, waiting)) >= GROUP_ROWS:
                    writer.write_table(pa.concat_tables(waiting))
                    waiting = []
            writer.write_table(pa.concat_tables([schema.empty_table(), *waiting]))

    def _tables(self, report: Extracted, sdf: Any) -> Iterator[pa.Table]:
        """The rows of one chunk after another. Their conformers go to `sdf`."""
        names = self.molecules.names
        with monitor.progress("molecules", len(names)) as advance:
            by_chunk = prefetched(self._results, self._chunks(), torch.get_num_threads())
            for number_of_chunk, (was_kept, results) in enumerate(by_chunk):
                rows = []
                for index, result in enumerate(results, number_of_chunk * CHUNK):
                    if "error" in result:
                        report.fail(names[index], result["error"])
                        continue
                    report.done += 1
                    report.reused += was_kept
                    if result["doubts"]:
                        self.doubtful.append(f"{'.'.join(result['doubts'])} of {names[index]}")
                    if result["has_false_3d"]:
                        self.with_false_3d.append(names[index])
                    for number, (energy, values, block) in enumerate(result["conformers"], 1):
                        conformer = f"{names[index]}_{number}"
                        properties = {"molecule": names[index], "energy": f"{energy:.4f}", "extraction": self.mark}
                        sdf.write(as_record(conformer, block, properties))
                        texts = (names[index], conformer, result["scaffold"], result["key"])
                        rows.append((index, texts, [energy, *values]))
                report.instances += len(rows)
                advance(len(results))
                if rows:
                    yield self._table(*zip(*rows, strict=True))

    def _table(self, molecules: Sequence[int], texts: Sequence[Any], numbers: Sequence[Any]) -> pa.Table:
        """From each conformer's molecule, its cells of `OWN`, and its energy and descriptors."""
        users = self.molecules.columns.iloc[list(molecules)]
        columns = [*zip(*texts, strict=True), *(users[name].tolist() for name in self.renamed)]
        return pa.table([*columns, *np.array(numbers, np.float32).T], schema=self.schema)

    def _chunks(self) -> Iterator[list[Structure]]:
        """The structures, `CHUNK` at a time."""
        indices = range(len(self.molecules.names))
        for start in indices[::CHUNK]:
            yield list(map(self.molecules.structure, indices[start : start + CHUNK]))

    def _results(self, structures: list[Structure]) -> tuple[bool, list[dict[str, Any]]]:
        """Whether a chunk's results were kept from before, in a file of their own; and those."""
        digest = hashlib.sha256(json.dumps([REVISION, self.settings, self.seed, structures]).encode()).hexdigest()
        path = self.parts / f"{digest[:32]}.json"
        if path.exists():
            return True, json.loads(path.read_text("utf-8"))
        results = list(map(self._result, structures))
        with replacing(path) as temporary:
            temporary.write_text(json.dumps(results), encoding="utf-8")
        return False, results

    def _result(self, structure: Structure) -> dict[str, Any]:
        from milgpu.data.raw.conformers import describe_molecule

        try:
            return describe_molecule(structure, self.settings, self.seed)
        except (ValueError, RuntimeError) as error:  # RDKit's own are of these kinds
            return {"error": str(error)}


def as_record(title: str, block: str, properties: Mapping[str, Any]) -> str:
    """A record from a mol block, which may have properties already, under a new title and with more properties."""
    _, _, body = block.partition("\n")
    fields = "".join(f">  <{one_line(key)}>\n{one_line(value)}\n\n" for key, value in properties.items())
    return f"{one_line(title)}\n{body}{fields}{END}"


def records(path: Path) -> Iterator[tuple[str, str]]:
    """Each record's title, and its text without the line that ends it."""
    lines: list[str] = []
    with path.open(encoding="utf-8") as file:
        for line in file:
            if line != END:
                lines.append(line)
            elif lines:
                yield lines[0].strip(), "".join(lines)
                lines = []
