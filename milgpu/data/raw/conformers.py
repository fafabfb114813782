"""One molecule's conformers and their descriptors, by RDKit. Importing this needs that extra."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from milgpu.data.raw.common import optional
from milgpu.runtime.errors import InputError

# Those that can outweigh a small drug: tosylate, besylate, mesylate, citrate, tartrate, maleate or fumarate, succinate,
# pamoate, trifluoroacetate and oxalate.
COUNTER_IONS = (
    "Cc1ccc(cc1)S(=O)(=O)O",
    "c1ccccc1S(=O)(=O)O",
    "CS(=O)(=O)O",
    "OC(=O)CC(O)(CC(=O)O)C(=O)O",
    "OC(=O)C(O)C(O)C(=O)O",
    "OC(=O)C=CC(=O)O",
    "OC(=O)CCC(=O)O",
    "OC(=O)c1cc2ccccc2c(Cc2c(O)c(cc3ccccc23)C(=O)O)c1O",
    "OC(=O)C(F)(F)F",
    "OC(=O)C(=O)O",
)
Chem = optional("rdkit.Chem", "molecules")
AllChem = optional("rdkit.Chem.AllChem", "molecules")
Descriptors = optional("rdkit.Chem.rdMolDescriptors", "molecules")
Murcko = optional("rdkit.Chem.Scaffolds.MurckoScaffold", "molecules")

_IONS = [Chem.MolFromSmiles(smiles) for smiles in COUNTER_IONS]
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


def from_smiles(smiles: str) -> Any:
    """The largest fragment that is no usual counter-ion, with its atoms in their canonical order."""
    mol = Chem.MolFromSmiles(smiles, sanitize=False) if smiles else None
    if mol is None or not mol.GetNumAtoms():
        raise InputError(f"{smiles!r} is no SMILES" if smiles else "it has no SMILES")
    problems = Chem.DetectChemistryProblems(mol)
    if problems:
        raise InputError(f"{smiles!r} is no valid molecule: {problems[0].Message()}")
    return Chem.MolFromSmiles(Chem.MolToSmiles(_largest_fragment(Chem.MolFromSmiles(smiles))))


def _largest_fragment(mol: Any) -> Any:
    fragments = Chem.GetMolFrags(mol, asMols=True)
    return max(fragments, key=lambda fragment: (not _is_counter_ion(fragment), fragment.GetNumHeavyAtoms()))


def _is_counter_ion(fragment: Any) -> bool:
    size = fragment.GetNumHeavyAtoms()
    has_carbon = any(atom.GetAtomicNum() == 6 for atom in fragment.GetAtoms())
    of_its_size = (ion for ion in _IONS if ion.GetNumHeavyAtoms() == size)
    return not has_carbon or any(fragment.HasSubstructMatch(ion) for ion in of_its_size)


def scaffold_of(mol: Any) -> str:
    """The SMILES of its Murcko scaffold; of the molecule itself if it has no ring. Stereoisomers share one."""
    mol = Chem.RemoveHs(_largest_fragment(mol))
    return Murcko.MurckoScaffoldSmiles(mol=mol) or Chem.MolToSmiles(mol, isomericSmiles=False)


def embedded(mol: Any, count: int, seed: int) -> tuple[Any, np.ndarray]:
    """A copy with hydrogens and up to `count` conformers from ETKDG, each minimised; and their energies."""
    mol = Chem.AddHs(mol)
    parameters = AllChem.ETKDGv3()
    parameters.randomSeed = seed % (2**31 - 1) + 1  # from 0, all conformers would be the same
    if not AllChem.EmbedMultipleConfs(mol, count, parameters):
        parameters.useRandomCoords = True  # which large and flexible molecules need
        if not AllChem.EmbedMultipleConfs(mol, count, parameters):
            raise InputError("RDKit finds no conformer for it")
    return mol, energies_of(mol, STEPS)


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
    """The conformers of an SDF's records, unmoved and unpruned, with any missing hydrogens added."""
    mols = [Chem.AddHs(_largest_fragment(mol), addCoords=True) for mol in mols]
    energies = np.concatenate([energies_of(mol, 0) for mol in mols])
    return [_described(mol, -1, energy, kinds) for mol, energy in zip(mols, energies - energies.min(), strict=True)]


def _described(mol: Any, number: int, energy: float, kinds: Sequence[str]) -> Conformer:
    values = np.concatenate([DESCRIPTORS[kind](mol, number) for kind in kinds]).astype(np.float32)
    if not np.isfinite(values).all():
        raise InputError(f"its descriptor {descriptor_names(kinds)[np.isfinite(values).argmin()]} is not finite")
    return Conformer(float(energy), values, Chem.MolToMolBlock(mol, confId=number))
