"""One molecule's conformers and their descriptors, by RDKit. Importing this needs that extra."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from milgpu.data.raw.common import optional
from milgpu.runtime.errors import InputError

Chem = optional("rdkit.Chem", "molecules")
AllChem = optional("rdkit.Chem.AllChem", "molecules")
Descriptors = optional("rdkit.Chem.rdMolDescriptors", "molecules")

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


class Conformer(NamedTuple):
    """Its energy in kcal/mol above its molecule's lowest (NaN without a force field), descriptors, and mol block."""

    energy: float
    descriptors: np.ndarray
    block: str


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


def generated(
    mol: Any, kinds: Sequence[str], count: int, energy_window: float, rmsd: float, seed: int
) -> list[Conformer]:
    """A molecule's pruned conformers, the lowest in energy first."""
    mol, energies = embedded(mol, count, seed)
    kept = pruned(mol, energies, energy_window, rmsd)
    return [_described(mol, number, energies[number] - energies.min(), kinds) for number in kept]


def as_given(mols: Sequence[Any], kinds: Sequence[str]) -> list[Conformer]:
    """The conformers of an SDF's records, which have all their hydrogens, unmoved and unpruned."""
    energies = np.concatenate([energies_of(mol, 0) for mol in mols])
    return [_described(mol, -1, energy, kinds) for mol, energy in zip(mols, energies - energies.min(), strict=True)]


def _described(mol: Any, number: int, energy: float, kinds: Sequence[str]) -> Conformer:
    values = np.concatenate([DESCRIPTORS[kind](mol, number) for kind in kinds]).astype(np.float32)
    if not np.isfinite(values).all():
        raise InputError(f"its descriptor {descriptor_names(kinds)[np.isfinite(values).argmin()]} is not finite")
    return Conformer(float(energy), values, Chem.MolToMolBlock(mol, confId=number))
