"""Which fragment of a salt or a solvate is the compound, by RDKit. Importing this needs that extra."""

from functools import cache
from typing import Any, NamedTuple

from milgpu.data.raw.common import optional
from milgpu.runtime.errors import InputError, listed

Chem = optional("rdkit.Chem", "molecules")
Standardize = optional("rdkit.Chem.MolStandardize.rdMolStandardize", "molecules")

# How likely a fragment is to be the compound, from the least to the most:
INORGANIC, SOLVENT, COUNTER_ION, EITHER, UNKNOWN = range(5)
SOLVENTS = {
    "methanol": "CO",
    "ethanol": "CCO",
    "propanol": "CCCO",
    "isopropanol": "CC(C)O",
    "butanol": "CCCCO",
    "tert-butanol": "CC(C)(C)O",
    "ethylene glycol": "OCCO",
    "propylene glycol": "CC(O)CO",
    "glycerol": "OCC(O)CO",
    "acetone": "CC(C)=O",
    "acetonitrile": "CC#N",
    "ethyl acetate": "CCOC(C)=O",
    "ether": "CCOCC",
    "tetrahydrofuran": "C1CCOC1",
    "dioxane": "C1COCCO1",
    "dimethyl sulfoxide": "CS(C)=O",
    "dimethylformamide": "CN(C)C=O",
    "dimethylacetamide": "CN(C)C(C)=O",
    "methylpyrrolidone": "CN1CCCC1=O",
    "methyl tert-butyl ether": "COC(C)(C)C",
    "dichloromethane": "ClCCl",
    "chloroform": "ClC(Cl)Cl",
    "methyl iodide": "CI",
    "methyl bromide": "CBr",
    "hexane": "CCCCCC",
    "benzene": "c1ccccc1",
    "toluene": "Cc1ccccc1",
}
# Each is written as its neutral acid or base, where it has one.
COUNTER_IONS = {
    "carbonate": "OC(=O)O",
    "cyanide": "C#N",
    "thiocyanate": "SC#N",
    "formate": "OC=O",
    "acetate": "CC(=O)O",
    "trifluoroacetate": "OC(=O)C(F)(F)F",
    "propionate": "CCC(=O)O",
    "glycolate": "OCC(=O)O",
    "lactate": "CC(O)C(=O)O",
    "oxalate": "OC(=O)C(=O)O",
    "malonate": "OC(=O)CC(=O)O",
    "succinate": "OC(=O)CCC(=O)O",
    "glutarate": "OC(=O)CCCC(=O)O",
    "adipate": "OC(=O)CCCCC(=O)O",
    "maleate or fumarate": "OC(=O)C=CC(=O)O",
    "malate": "OC(=O)CC(O)C(=O)O",
    "tartrate": "OC(=O)C(O)C(O)C(=O)O",
    "dibenzoyltartrate": "OC(=O)C(OC(=O)c1ccccc1)C(OC(=O)c1ccccc1)C(=O)O",
    "ditoluoyltartrate": "OC(=O)C(OC(=O)c1ccc(C)cc1)C(OC(=O)c1ccc(C)cc1)C(=O)O",
    "citrate": "OC(=O)CC(O)(CC(=O)O)C(=O)O",
    "mucate or saccharate": "OC(=O)C(O)C(O)C(O)C(O)C(=O)O",
    "gluconate": "OCC(O)C(O)C(O)C(O)C(=O)O",
    "gluceptate": "OCC(O)C(O)C(O)C(O)C(O)C(=O)O",
    "glucuronate": "OC(=O)C1OC(O)C(O)C(O)C1O",
    "lactobionate": "OCC(O)C(C(O)C(O)C(=O)O)OC1OC(CO)C(O)C(O)C1O",
    "glycerophosphate": "OCC(O)COP(=O)(O)O",
    "camphorate": "CC1(C)C(C(=O)O)CCC1(C)C(=O)O",
    "pamoate": "OC(=O)c1cc2ccccc2c(Cc2c(O)c(cc3ccccc23)C(=O)O)c1O",
    "xinafoate": "OC(=O)c1ccc2ccccc2c1O",
    "3-hydroxy-2-naphthoate": "OC(=O)c1cc2ccccc2cc1O",
    "hibenzate": "OC(=O)c1ccccc1C(=O)c1ccc(O)cc1",
    "trifenatate": "OC(=O)C(c1ccccc1)(c1ccccc1)c1ccccc1",
    "teoclate": "Cn1c(=O)c2[nH]c(Cl)nc2n(C)c1=O",
    "teoclate as an enol": "Cn1c2nc(Cl)nc-2c(O)n(C)c1=O",
    "picrate": "Oc1c([N+](=O)[O-])cc([N+](=O)[O-])cc1[N+](=O)[O-]",
    "styphnate": "Oc1c([N+](=O)[O-])cc([N+](=O)[O-])c(O)c1[N+](=O)[O-]",
    "mesylate": "CS(=O)(=O)O",
    "triflate": "OS(=O)(=O)C(F)(F)F",
    "bistriflimide": "FC(F)(F)S(=O)(=O)NS(=O)(=O)C(F)(F)F",
    "esylate": "CCS(=O)(=O)O",
    "edisylate": "OS(=O)(=O)CCS(=O)(=O)O",
    "isethionate": "OCCS(=O)(=O)O",
    "besylate": "OS(=O)(=O)c1ccccc1",
    "tosylate": "Cc1ccc(cc1)S(=O)(=O)O",
    "closylate": "Clc1ccc(cc1)S(=O)(=O)O",
    "mesitylenesulfonate": "Cc1cc(C)c(c(C)c1)S(=O)(=O)O",
    "sulfosalicylate": "OC(=O)c1cc(ccc1O)S(=O)(=O)O",
    "napsylate": "OS(=O)(=O)c1ccc2ccccc2c1",
    "naphthalene-1-sulfonate": "OS(=O)(=O)c1cccc2ccccc12",
    "napadisylate": "OS(=O)(=O)c1cccc2c1cccc2S(=O)(=O)O",
    "camsylate": "CC1(C)C2CCC1(CS(=O)(=O)O)C(=O)C2",
    "methyl sulfate": "COS(=O)(=O)O",
    "ethyl sulfate": "CCOS(=O)(=O)O",
    "lauryl sulfate": "CCCCCCCCCCCCOS(=O)(=O)O",
    "tetraphenylborate": "c1ccccc1[B-](c1ccccc1)(c1ccccc1)c1ccccc1",
    "tromethamine": "NC(CO)(CO)CO",
    "meglumine": "CNCC(O)C(O)C(O)C(O)CO",
    "olamine": "NCCO",
    "diolamine": "OCCNCCO",
    "trolamine": "OCCN(CCO)CCO",
    "deanol": "CN(C)CCO",
    "epolamine": "OCCN1CCCC1",
    "ethylenediamine": "NCCN",
    "dimethylamine": "CNC",
    "diethylamine": "CCNCC",
    "triethylamine": "CCN(CC)CC",
    "diisopropylethylamine": "CCN(C(C)C)C(C)C",
    "isopropylamine": "CC(C)N",
    "erbumine": "CC(C)(C)N",
    "cyclohexylamine": "NC1CCCCC1",
    "dicyclohexylamine": "C1CCCCC1NC1CCCCC1",
    "benzathine": "c1ccccc1CNCCNCc1ccccc1",
    "benethamine": "c1ccccc1CCNCc1ccccc1",
    "tetramethylammonium": "C[N+](C)(C)C",
    "tetrabutylammonium": "CCCC[N+](CCCC)(CCCC)CCCC",
}
# Counter-ions that are also tested for their own sake, as in choline bitartrate or sodium benzoate.
COMPOUNDS_TOO = {
    "benzoate": "OC(=O)c1ccccc1",
    "salicylate": "OC(=O)c1ccccc1O",
    "gentisate": "OC(=O)c1cc(O)ccc1O",
    "acetamidobenzoate": "CC(=O)Nc1ccc(cc1)C(=O)O",
    "phthalate": "OC(=O)c1ccccc1C(=O)O",
    "terephthalate": "OC(=O)c1ccc(cc1)C(=O)O",
    "mandelate": "OC(=O)C(O)c1ccccc1",
    "cinnamate": "OC(=O)C=Cc1ccccc1",
    "hippurate": "OC(=O)CNC(=O)c1ccccc1",
    "aceturate": "CC(=O)NCC(=O)O",
    "nicotinate": "OC(=O)c1cccnc1",
    "orotate": "OC(=O)c1cc(=O)[nH]c(=O)[nH]1",
    "pidolate": "OC(=O)C1CCC(=O)N1",
    "ascorbate": "OCC(O)C1OC(=O)C(O)=C1O",
    "oxoglutarate": "OC(=O)CCC(=O)C(=O)O",
    "dichloroacetate": "OC(=O)C(Cl)Cl",
    "butyrate": "CCCC(=O)O",
    "pivalate": "CC(C)(C)C(=O)O",
    "caprylate": "CCCCCCCC(=O)O",
    "caprate": "CCCCCCCCCC(=O)O",
    "laurate": "CCCCCCCCCCCC(=O)O",
    "palmitate": "CCCCCCCCCCCCCCCC(=O)O",
    "stearate": "CCCCCCCCCCCCCCCCCC(=O)O",
    "oleate": "CCCCCCCCC=CCCCCCCCC(=O)O",
    "edetate": "OC(=O)CN(CC(=O)O)CCN(CC(=O)O)CC(=O)O",
    "saccharinate": "O=C1NS(=O)(=O)c2ccccc12",
    "cyclamate": "OS(=O)(=O)NC1CCCCC1",
    "glycine": "NCC(=O)O",
    "aspartate": "OC(=O)CC(N)C(=O)O",
    "glutamate": "OC(=O)CCC(N)C(=O)O",
    "lysine": "NCCCCC(N)C(=O)O",
    "arginine": "NC(=N)NCCCC(N)C(=O)O",
    "choline": "C[N+](C)(C)CCO",
    "piperazine": "C1CNCCN1",
    "piperidine": "C1CCNCC1",
    "morpholine": "C1COCCN1",
    "pyridine": "c1ccncc1",
    "imidazole": "c1c[nH]cn1",
}
_DRAWN_AS_BOND = Chem.MolFromSmarts("[$([Li,Na,K]),$([Mg,Ca]-[O+0]);+0]-[#7,#8,#16;+0]")


class Parent(NamedTuple):
    """The compound as an RDKit molecule, and the SMILES of the dropped fragments that might have been it."""

    mol: Any
    doubts: list[str]


def parent_of(mol: Any) -> Parent:
    """The fragment that is the compound, whatever the order of the fragments. It keeps its charges and coordinates.

    Of several that are equally likely, the largest is taken if it has twice the heavy atoms of each other one, with
    those as its doubts. Otherwise this raises `InputError`.
    """
    mol = _ionised(mol)
    if len(Chem.GetMolFrags(mol)) == 1:
        return Parent(mol, [])
    in_order = sorted(Chem.GetMolFrags(mol, asMols=True), key=Chem.MolToSmiles)
    fragments = {flat_smiles(fragment): fragment for fragment in in_order}  # each once, however often it is there
    ranks = {smiles: _rank(fragment) for smiles, fragment in fragments.items()}
    sizes = {smiles: fragment.GetNumHeavyAtoms() for smiles, fragment in fragments.items()}
    best, *others = sorted(fragments, key=lambda smiles: (ranks[smiles], sizes[smiles]), reverse=True)
    rivals = [smiles for smiles in others if ranks[smiles] == ranks[best]]
    if rivals and sizes[best] < 2 * sizes[rivals[0]]:
        raise InputError(f"any of its fragments {listed([best, *rivals])} could be the compound; give only that one")
    larger = [smiles for smiles in others if EITHER == ranks[smiles] < ranks[best] and sizes[smiles] > sizes[best]]
    return Parent(fragments[best], rivals + larger)


def neutral(mol: Any) -> Any:
    """A copy without hydrogen atoms, stereochemistry and isotopes, and without the charges that protons make."""
    mol = Chem.RemoveAllHs(mol)
    Chem.RemoveStereochemistry(mol)
    for atom in mol.GetAtoms():
        atom.SetIsotope(0)
        atom.SetAtomMapNum(0)
    return Standardize.Uncharger().uncharge(mol)


def flat_smiles(mol: Any) -> str:
    """The canonical SMILES of a molecule's `neutral` form."""
    return Chem.MolToSmiles(neutral(mol))


def structure_key(mol: Any) -> str:
    """The first block of the InChIKey, which a compound's stereoisomers, tautomers and charged forms share."""
    return Chem.MolToInchiKey(neutral(mol))[:14] or flat_smiles(mol)


def _rank(fragment: Any) -> int:
    has_carbon = any(atom.GetAtomicNum() == 6 for atom in fragment.GetAtoms())
    return _known_ranks().get(structure_key(fragment), UNKNOWN) if has_carbon else INORGANIC


@cache
def _known_ranks() -> dict[str, int]:
    lists = {SOLVENT: SOLVENTS, COUNTER_ION: COUNTER_IONS, EITHER: COMPOUNDS_TOO}
    return {structure_key(Chem.MolFromSmiles(smiles)): rank for rank, own in lists.items() for smiles in own.values()}


def _ionised(mol: Any) -> Any:
    """A salt that is drawn with a bond to its metal, such as `CC(=O)O[Na]`, as its ions."""
    bonds = mol.GetSubstructMatches(_DRAWN_AS_BOND)
    if not bonds:
        return mol
    ions = Chem.RWMol(mol)
    for metal, other in bonds:
        ions.RemoveBond(metal, other)
        for atom, change in ((ions.GetAtomWithIdx(metal), 1), (ions.GetAtomWithIdx(other), -1)):
            atom.SetFormalCharge(atom.GetFormalCharge() + change)
    Chem.SanitizeMol(ions)
    return ions.GetMol()
