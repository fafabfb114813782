"""One molecule, from a SMILES or a record to its conformers and their descriptors. Importing this needs RDKit."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from milgpu.data.raw.common import optional
from milgpu.data.raw.salts import Chem, Parent, neutral, parent_of, structure_key
from milgpu.runtime.errors import InputError

AllChem = optional("rdkit.Chem.AllChem", "molecules")
Descriptors = optional("rdkit.Chem.rdMolDescriptors", "molecules")
Transforms = optional("rdkit.Chem.rdMolTransforms", "molecules")
Murcko = optional("rdkit.Chem.Scaffolds.MurckoScaffold", "molecules")

MOST_ATOMS = 500  # heavy ones, in all the fragments of a SMILES or a record
MOST_CHARACTERS = 20 * MOST_ATOMS  # of a SMILES
MOST_LINES = 10 * MOST_ATOMS  # of a record's atoms and bonds
# In ångströms:
THINNEST = 0.02  # a record whose atoms all lie this near to one plane is flat
CLOSEST = 0.5  # no two atoms of a conformer are nearer to each other
MOST_ERROR = 0.17  # of any bond's length in a flat record that is no drawing
MOST_MEAN_ERROR = 0.07
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
# A bond's length, as a share of its atoms' covalent radii. A single bond that is conjugated has the last.
_SHARES = {"AROMATIC": 0.92, "DOUBLE": 0.86, "TRIPLE": 0.79, "CONJUGATED": 0.94}
# Atoms that bend a molecule out of the plane: branched tetrahedral ones, and those of saturated rings that pucker.
_PUCKERING = Chem.MolFromSmarts(
    "[$([C,N,P,S,Si;X4;D3,D4]),$(N([CX4])([CX4])[CX4]),$([CX4;!r3;!r4;!r5]@[CX4]),$([CX4;r5]@[CX4]@[CX4])]"
)
_IN_CHAIN = Chem.MolFromSmarts("*~[CX4D2]~*")

MOST_EMBEDDED = 200  # heavy atoms of a molecule whose conformers are made; the time grows with their cube
MOST_CONFORMERS = 10_000  # of one molecule, which is also how far apart the seeds' streams of conformers begin
SECONDS = 20  # that the search for one conformer may take, on average
STEPS = 500  # of a force field's minimiser
SHAPES = ("PMI1", "PMI2", "PMI3", "NPR1", "NPR2", "RadiusOfGyration", "Asphericity", "Eccentricity", "SpherocityIndex")
DESCRIPTORS = {
    "shape": lambda mol, number: [getattr(Descriptors, f"Calc{name}")(mol, confId=number) for name in SHAPES],
    "usrcat": lambda mol, number: Descriptors.GetUSRCAT(mol, confId=number),
    "autocorr3d": lambda mol, number: Descriptors.CalcAUTOCORR3D(mol, confId=number),
    "rdf": lambda mol, number: Descriptors.CalcRDF(mol, confId=number),
    "morse": lambda mol, number: Descriptors.CalcMORSE(mol, confId=number),
    "whim": lambda mol, number: Descriptors.CalcWHIM(mol, confId=number),
}
WIDTHS = {"shape": len(SHAPES), "usrcat": 60, "autocorr3d": 80, "rdf": 210, "morse": 224, "whim": 114}


def is_smiles(text: str) -> bool:
    """Whether a word has the syntax of a SMILES, whatever its chemistry."""
    is_plain = 0 < len(text) <= MOST_CHARACTERS and text.isascii()
    return is_plain and Chem.MolFromSmiles(text, sanitize=False) is not None


def from_smiles(text: str) -> Parent:
    """The parent of a SMILES, with its atoms in their canonical order. An extension or a name may follow the SMILES."""
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"its SMILES has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}")
    smiles = _without_stray_spaces(_INVISIBLE.sub("", text))
    mol = Chem.MolFromSmiles(smiles, sanitize=False)
    if mol is None:
        raise InputError(f"{text!r} is no SMILES, since what follows '|' is no extension of CXSMILES")
    _check_size(mol)
    problems = Chem.DetectChemistryProblems(mol)
    if problems:
        raise InputError(f"{text!r} is no valid molecule: {problems[0].Message()}")
    parent, doubts = parent_of(Chem.MolFromSmiles(smiles))
    return Parent(Chem.MolFromSmiles(Chem.MolToSmiles(parent)), doubts)


def _without_stray_spaces(text: str) -> str:
    """A SMILES and its extension. RDKit itself would take all that follows a space for a name."""
    before, bar, extension = text.partition("|")
    words = before.split()
    if not words:
        raise InputError("it has no SMILES")
    readings = [smiles for count in range(1, min(len(words), 20) + 1) if is_smiles(smiles := "".join(words[:count]))]
    if not readings:
        raise InputError(f"{text!r} is no SMILES")
    if len(readings) > 1:
        remedy = "remove the space, or put the name into a column of its own"
        raise InputError(f"its SMILES {text!r} has a space, and may mean {readings[0]!r} or {readings[-1]!r}; {remedy}")
    is_last = readings[0] == "".join(words)
    return f"{readings[0]} {bar}{extension}" if bar and is_last else readings[0]


def is_too_long(record: str) -> bool:
    """Whether a record has so many atoms that even reading it would take long."""
    return record.partition("\nM  END")[0].count("\n") > MOST_LINES


def from_record(record: str) -> Any:
    """The molecule of an SDF's record, with all its fragments and hydrogens."""
    if is_too_long(record):
        raise InputError(f"its record has over {MOST_LINES:,} lines, and the limit is {MOST_ATOMS:,} heavy atoms")
    mol = Chem.MolFromMolBlock(record, removeHs=False)
    if mol is None:
        raise InputError("RDKit cannot read its record")
    if not mol.GetNumAtoms():
        raise InputError("its record has no atom")
    _check_size(mol)
    return mol


def _check_size(mol: Any) -> None:
    if mol.GetNumHeavyAtoms() > MOST_ATOMS:
        raise InputError(f"it has {mol.GetNumHeavyAtoms():,} heavy atoms, and the limit is {MOST_ATOMS:,}")


def with_true_geometry(mol: Any) -> Any | None:
    """A record's molecule with all its hydrogens, if its coordinates are a conformer's; None for a drawing.

    Programs tag drawings as 3D too, and write zeros for the coordinates that they lack, often the hydrogens' alone.
    """
    if not mol.GetConformer().Is3D():
        return None
    heavy = Chem.RemoveAllHs(mol)
    if _is_collapsed(heavy):
        return None
    if _is_collapsed(mol):
        mol = heavy
    if _is_flat(heavy) and (_is_drawn(heavy) or (_is_flat(mol) and _is_drawn(mol))):
        return None
    return Chem.AddHs(mol, addCoords=True)


def _is_collapsed(mol: Any) -> bool:
    distances = Chem.Get3DDistanceMatrix(mol, force=True)
    return bool(np.count_nonzero(distances < CLOSEST) > len(distances))


def _is_flat(mol: Any) -> bool:
    positions = mol.GetConformer().GetPositions()
    if len(positions) <= 3:
        return True
    centred = positions - positions.mean(0)
    normal = np.linalg.svd(centred, full_matrices=False)[2][-1]
    return bool(np.abs(centred @ normal).max() < THINNEST)


def _is_drawn(mol: Any) -> bool:
    """Whether atoms that lie in one plane could not do so in nature, as benzene's can, or the carbons of butane.

    A drawing flattens tetrahedral atoms and saturated rings, gives all bonds one length, and bends chains by 120°.
    """
    if mol.HasSubstructMatch(_PUCKERING):
        return True
    if not mol.GetNumBonds():
        return False
    conformer = mol.GetConformer()
    bonds = list(mol.GetBonds())
    lengths = np.array(
        [Transforms.GetBondLength(conformer, own.GetBeginAtomIdx(), own.GetEndAtomIdx()) for own in bonds]
    )
    usual = np.array(list(map(_usual_length, bonds)))
    errors = np.abs(lengths - usual)
    have_one_length = np.ptp(lengths) < 0.002 and np.ptp(usual) > 0.1
    if have_one_length or errors.max() > MOST_ERROR or errors.mean() > MOST_MEAN_ERROR:
        return True
    return any(Transforms.GetAngleDeg(conformer, *atoms) > 119 for atoms in mol.GetSubstructMatches(_IN_CHAIN))


def _usual_length(bond: Any) -> float:
    atoms = (bond.GetBeginAtom(), bond.GetEndAtom())
    radii = sum(Chem.GetPeriodicTable().GetRcovalent(atom.GetAtomicNum()) for atom in atoms)
    share = _SHARES.get(bond.GetBondType().name, _SHARES["CONJUGATED"] if bond.GetIsConjugated() else 1)
    has_large_atom = any(atom.GetAtomicNum() > 10 for atom in atoms)  # as sulfur is, whose bonds shorten half as much
    return radii * ((1 + share) / 2 if has_large_atom else share)


def descriptor_names(kinds: Sequence[str]) -> list[str]:
    """The names of the features of some keys of `DESCRIPTORS`."""
    return [f"{kind}_{name}" for kind in kinds for name in (SHAPES if kind == "shape" else range(WIDTHS[kind]))]


def embedded(mol: Any, count: int, seed: int) -> tuple[Any, np.ndarray]:
    """A copy with hydrogens and up to `count` conformers from ETKDG, each minimised; and their energies."""
    if mol.GetNumHeavyAtoms() > MOST_EMBEDDED:
        limit = f"conformers are made for at most {MOST_EMBEDDED}"
        raise InputError(f"it has {mol.GetNumHeavyAtoms()} heavy atoms, and {limit}; give its own in an SDF")
    mol = Chem.AddHs(mol)
    parameters = AllChem.ETKDGv3()
    # RDKit would give conformer n the seed's nth multiple, so that small seeds share conformers.
    parameters.enableSequentialRandomSeeds = True
    parameters.randomSeed = int(seed) * MOST_CONFORMERS % (2**31 - 1 - 2 * MOST_CONFORMERS)
    parameters.timeout = SECONDS * count
    for starts_at_random in (False, True):  # which large and flexible molecules need
        parameters.useRandomCoords = starts_at_random
        numbers = list(AllChem.EmbedMultipleConfs(mol, count, parameters))
        if -1 in numbers:
            raise InputError(f"RDKit does not find its conformers in {SECONDS * count} s; check its stereochemistry")
        if numbers:
            return mol, energies_of(mol, STEPS)
    raise InputError("RDKit finds no conformer for it; check its stereochemistry")


def energies_of(mol: Any, steps: int) -> np.ndarray:
    """Those of its conformers after some steps of minimising, by MMFF94, or else UFF; NaN if neither has its atoms."""
    if AllChem.MMFFHasAllMoleculeParams(mol):
        return np.array(AllChem.MMFFOptimizeMoleculeConfs(mol, maxIters=steps))[:, 1]
    if AllChem.UFFHasAllMoleculeParams(mol):
        return np.array(AllChem.UFFOptimizeMoleculeConfs(mol, maxIters=steps))[:, 1]
    return np.full(mol.GetNumConformers(), np.nan)


def pruned(mol: Any, energies: np.ndarray, energy_window: float, rmsd: float) -> list[int]:
    """The conformers within the window, from the lowest up, less those within `rmsd` of a lower one."""
    heavy = Chem.RemoveHs(mol)
    kept: list[int] = []
    for number in np.argsort(energies, kind="stable").tolist():
        if energies[number] - energies.min() > energy_window:
            break
        if all(AllChem.GetBestRMS(heavy, heavy, number, other, maxMatches=1000) >= rmsd for other in kept):
            kept.append(number)
    return kept


def describe_molecule(structure: str | list[str], settings: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """The conformers of a SMILES or of an SDF's records, their scaffold and key, and what their owner should be told.

    Records in true 3D stay unmoved and unpruned. Conformers that are made come with the lowest in energy first.
    The scaffold is the SMILES of Murcko's, or the molecule's own if it has no ring. Neither it nor the key depends on
    protonation, isotopes or stereochemistry.
    """
    given = []
    n_false = 0  # records that only claim to be 3D
    if isinstance(structure, str):
        parent = from_smiles(structure)
    else:
        parents = [parent_of(from_record(record)) for record in structure]
        parent = parents[0]
        given = [mol for own in parents if (mol := with_true_geometry(own.mol)) is not None]
        n_false = sum(own.mol.GetConformer().Is3D() for own in parents) - len(given)
    if given:
        energies = np.concatenate([energies_of(mol, 0) for mol in given])
        found = [(mol, -1, energy) for mol, energy in zip(given, energies - energies.min(), strict=True)]
    else:
        mol = parent.mol if isinstance(structure, str) else from_smiles(Chem.MolToSmiles(parent.mol)).mol
        mol, energies = embedded(mol, settings["conformers"], seed)
        kept = pruned(mol, energies, settings["energy_window"], settings["rmsd"])
        found = [(mol, number, energies[number] - energies.min()) for number in kept]
    plain = neutral(parent.mol)
    return {
        "scaffold": Murcko.MurckoScaffoldSmiles(mol=plain) or Chem.MolToSmiles(plain),
        "key": structure_key(parent.mol),
        "doubts": parent.doubts,
        "has_false_3d": n_false > 0,
        "conformers": [_described(*conformer, settings["descriptors"]) for conformer in found],
    }


def _described(mol: Any, number: int, energy: float, kinds: Sequence[str]) -> tuple[float, list[float], str]:
    """Its energy in kcal/mol above its molecule's lowest (NaN without a force field), descriptors, and mol block."""
    values = np.concatenate([DESCRIPTORS[kind](mol, number) for kind in kinds]).astype(np.float32)
    if not np.isfinite(values).all():
        raise InputError(f"its descriptor {descriptor_names(kinds)[np.isfinite(values).argmin()]} is not finite")
    return float(energy), values.tolist(), Chem.MolToMolBlock(mol, confId=number)
