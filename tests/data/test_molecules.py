import bz2
import gzip
import os
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest

import milgpu
from milgpu.data import extract_molecules, from_molecules
from milgpu.data.raw import molecules
from milgpu.evaluation.validation import apart_from, cross_validate
from milgpu.learners import MILR, SummaryForest
from milgpu.runtime.errors import DataWarning, InputError

Chem = pytest.importorskip("rdkit.Chem")
AllChem = pytest.importorskip("rdkit.Chem.AllChem")
conformers = pytest.importorskip("milgpu.data.raw.conformers")
salts = pytest.importorskip("milgpu.data.raw.salts")
read_molecules = pytest.importorskip("milgpu.data.raw.molecule_files").read_molecules
TABLE = pd.DataFrame(
    {
        "ID": ["007", "=b", "c c", "d"],
        "SMILES": ["OCCCCc1ccccc1", "CCCCCCO", "c1ccccc1", "NCCC1CCCCC1"],
        "active": [1, 0, 1, 0],
        "IC50": [1.5, 900.0, 2.5, 800.0],
        "energy": ["a", "b", "a", "b"],
    }
)


def sdf_of(path):
    return list(Chem.SDMolSupplier(str(path), removeHs=False))


def test_the_table_is_read_unaided_and_the_users_columns_are_no_features(tmp_path):
    data = from_molecules(TABLE, tmp_path / "out.parquet")
    assert (data.bag_ids.tolist(), data.labels.tolist()) == (TABLE.ID.tolist(), [1, 0, 1, 0])
    assert data.groups.tolist() == ["c1ccccc1", "CCCCCCO", "c1ccccc1", "C1CCCCC1"]
    assert {name.partition("_")[0] for name in data.feature_names} == {"shape", "usrcat", "autocorr3d", "rdf"}
    frame = pd.read_parquet(tmp_path / "out.parquet").drop_duplicates("molecule")
    assert (frame.IC50.astype(float).tolist(), frame.input_energy.tolist()) == (TABLE.IC50.tolist(), list("abab"))
    asked = milgpu.read(tmp_path / "out.parquet", keep="energy", label="IC50", target="regression")
    assert set(asked.feature_names) - set(data.feature_names) == {"energy"}
    assert asked.labels.tolist() == TABLE.IC50.tolist()
    assert sorted(os.listdir(tmp_path)) == ["out.conformers.sdf", "out.parquet"]


def test_each_row_describes_its_record_and_the_pruning_holds(tmp_path):
    data = from_molecules(TABLE, tmp_path / "out.parquet", conformers=12, energy_window=2.0, rmsd=0.6)
    frame = pd.read_parquet(tmp_path / "out.parquet")
    records = sdf_of(data.conformers)
    assert [mol.GetProp("_Name") for mol in records] == data.instance_ids.tolist()
    radii = [Chem.rdMolDescriptors.CalcRadiusOfGyration(mol) for mol in records]
    np.testing.assert_allclose(frame.shape_RadiusOfGyration, radii, atol=1e-3)
    energies = pd.Series(
        [AllChem.MMFFGetMoleculeForceField(mol, AllChem.MMFFGetMoleculeProperties(mol)).CalcEnergy() for mol in records]
    )
    np.testing.assert_allclose(frame.energy, energies - energies.groupby(frame.molecule).transform("min"), atol=0.01)
    assert frame.energy.max() <= 2
    assert data.bags.sizes[2] == 1 < data.bags.sizes[0] < 12
    heavy = [Chem.RemoveHs(mol) for mol in records[: data.bags.sizes[0]]]
    assert min(AllChem.GetBestRMS(a, b) for n, a in enumerate(heavy) for b in heavy[:n]) > 0.599


def test_a_molecule_depends_on_the_seed_and_not_on_its_spelling_its_salt_or_the_others():
    first = from_molecules(TABLE).bags[3]
    again = pd.DataFrame({"smiles": ["Cl.C1CCCCC1CCN", "CCO"]})
    np.testing.assert_array_equal(from_molecules(again).bags[0], first)
    assert not np.array_equal(from_molecules(again, random_state=1).bags[0], first)


@pytest.mark.parametrize(
    ("text", "names", "values"),
    [
        ("CCO ethyl alcohol\nCCN ethylamine\n", ["ethyl alcohol", "ethylamine"], None),
        ("CCO ethyl alcohol 5.2\nCCN ethylamine 1\n", ["ethyl alcohol", "ethylamine"], ["5.2", "1"]),
        ("smiles name\nCCO ethanol 5.2\nCCN ethylamine 1\n", ["ethanol", "ethylamine"], ["5.2", "1"]),
        ("CCO a yes\nCCN b\nCCC c no\n", ["a", "b", "c"], ["yes", "", "no"]),
        ("CCO ethyl alcohol yes\nCCN ethylamine no\n", ["ethyl alcohol", "ethylamine"], ["yes", "no"]),
        (
            "smiles name column_3\nCCO ethyl alcohol 5.2\nCCN ethyl amine 1",
            ["ethyl alcohol", "ethyl amine"],
            ["5.2", "1"],
        ),
        ("CCO ethanol 5.2\nCCN ethylamine\n", ["ethanol", "ethylamine"], ["5.2", ""]),
        ("CCO\nCCN\n", ["1", "2"], None),
    ],
)
def test_a_name_in_a_smi_file_may_have_spaces(tmp_path, text, names, values, recwarn):
    (tmp_path / "in.smi").write_text(text)
    found = read_molecules(tmp_path / "in.smi", None, None)
    assert (found.names, found.structure(1)) == (names, "CCN")
    assert found.columns.iloc[:, 2:].to_numpy().T.tolist() == ([values] if values else [])
    assert any("part columns by tabs" in str(warning.message) for warning in recwarn) == ("ethyl" in text)


@pytest.mark.filterwarnings("ignore:.*part columns by tabs")
@pytest.mark.parametrize("value", ["", " 5.2"])
@pytest.mark.parametrize("name", ["BI 2536", "SB 203580", "GW 501516X"])
def test_a_companys_code_is_a_name_though_its_letters_are_atoms(tmp_path, name, value):
    (tmp_path / "in.smi").write_text(f"CCO a{value}\nCCN {name}{value}\nCCF c{value}\n")
    found = read_molecules(tmp_path / "in.smi", None, None)
    assert (found.names, found.structure(1)) == (["a", name, "c"], "CCN")
    (tmp_path / "in.smi").write_text("CCO 11\nCCC O 12\nCCF 13\n")
    assert read_molecules(tmp_path / "in.smi", None, None).structure(1) == "CCC O"


def test_a_workbook_may_hold_smiles_alone(tmp_path):
    TABLE[["SMILES"]].to_excel(tmp_path / "in.xlsx", index=False)
    found = read_molecules(tmp_path / "in.xlsx", None, None)
    assert [found.structure(index) for index in range(len(found.names))] == TABLE.SMILES.tolist()
    with pytest.raises(InputError, match="single column"):
        milgpu.read(tmp_path / "in.xlsx")


@pytest.mark.parametrize(
    "text",
    [
        "CCCO one 1\nCCCN two 0\n",
        "\ufeffCCCO,one,1\r\nCCCN,two,0\r\n\r\n",
        "# made by hand\nSMILES\tName\tcolumn_3\nCCCO\tone\t1\nCCCN\ttwo\t0",
    ],
)
def test_smi_files_as_users_save_them(tmp_path, text):
    (tmp_path / "in.smi").write_text(text, encoding="utf-8", newline="")
    data = from_molecules(tmp_path / "in.smi", label="column_3")
    assert (data.bag_ids.tolist(), data.labels.tolist()) == (["one", "two"], [1, 0])
    assert data.bags.digest() == from_molecules(pd.DataFrame({"smiles": ["CCCO", "CCCN"]})).bags.digest()


@pytest.mark.parametrize("titles", ["shared", "numbered", "blank", "own"])
def test_an_sdfs_conformers_are_taken_as_they_are(tmp_path, titles):
    first = from_molecules(TABLE, tmp_path / "first.parquet", descriptors="usrcat")
    labels = first.labels.repeat(first.bags.sizes)
    with Chem.SDWriter(str(tmp_path / "in.sdf")) as writer:
        for mol, label in zip(sdf_of(first.conformers), labels, strict=True):
            mol.SetProp("active", str(label))
            if titles != "own":
                mol.SetProp(
                    "_Name", {"shared": mol.GetProp("molecule"), "numbered": mol.GetProp("_Name")}.get(titles, "")
                )
                mol.ClearProp("molecule")
            writer.write(mol)
    data = from_molecules(tmp_path / "in.sdf", descriptors="usrcat")
    assert (data.bags.sizes.tolist(), data.labels.tolist()) == (first.bags.sizes.tolist(), [1, 0, 1, 0])
    np.testing.assert_allclose(data.bags[0], first.bags[0], atol=0.02)


def test_a_drawing_in_an_sdf_gets_conformers_and_a_bad_record_is_named(tmp_path):
    blocks = [Chem.MolToMolBlock(Chem.MolFromSmiles(smiles)) for smiles in TABLE.SMILES[:2]]
    (tmp_path / "in.sdf").write_text(f"a{blocks[0]}$$$$\nbad\n\n\nrubbish\n$$$$\nb{blocks[1]}$$$$\n")
    with pytest.warns(DataWarning, match="1 of 3 molecules were left out: 'bad'"):
        data = from_molecules(tmp_path / "in.sdf")
    assert data.bags.digest() == from_molecules(TABLE[:2]).bags.digest()


def test_a_bad_molecule_is_named_and_the_rest_go_on(tmp_path, capfd):
    table = pd.DataFrame({"name": list("abcde"), "smiles": ["CCCO", "C(C", "CC(C)(C)(C)C", "", "[Na+]"]})
    with pytest.warns(DataWarning, match="4 of 5 molecules"):
        report = extract_molecules(table, tmp_path / "out.parquet")
    assert list(report.failed) == list("bcde")
    assert "valence" in report.failed["c"]
    assert "SMILES Parse Error" not in capfd.readouterr().err
    with pytest.raises(InputError, match="none of the molecules"):
        extract_molecules(table[1:], tmp_path / "none.parquet")
    assert len(os.listdir(tmp_path)) == 2


def test_it_resumes(tmp_path, monkeypatch, one_thread):
    monkeypatch.setattr(molecules, "CHUNK", 1)
    result = molecules._Extraction._result

    def dying(self, smiles):
        if smiles == TABLE.SMILES[2]:
            raise KeyboardInterrupt
        return result(self, smiles)

    with monkeypatch.context() as patch:
        patch.setattr(molecules._Extraction, "_result", dying)
        with pytest.raises(KeyboardInterrupt):
            extract_molecules(TABLE, tmp_path / "out.parquet")
    assert not (tmp_path / "out.parquet").exists()
    assert extract_molecules(TABLE, tmp_path / "out.parquet").reused >= 2
    assert milgpu.read(tmp_path / "out.parquet").bags.digest() == from_molecules(TABLE).bags.digest()


def test_other_files_are_never_replaced(tmp_path):
    TABLE.to_parquet(tmp_path / "in.parquet")
    extract_molecules(TABLE, tmp_path / "out.parquet")
    for source, out, settings, message in [
        (tmp_path / "in.parquet", "in.parquet", {}, "write over its input"),
        (TABLE, "in.parquet", {}, "was not written by milgpu"),
        (TABLE, "out.parquet", {"rmsd": 1.0}, "rmsd 0.5 against 1.0"),
        (tmp_path / "out.conformers.sdf", "out.parquet", {}, "write over its input"),
    ]:
        with pytest.raises(InputError, match=message):
            extract_molecules(source, tmp_path / out, **settings)


def test_a_model_warns_of_molecules_that_were_extracted_another_way():
    data = from_molecules(TABLE)
    with pytest.warns(DataWarning, match="conformers 5 against 1"):
        MILR().fit(data.bags, data.labels).predict(from_molecules(TABLE, conformers=1).bags)


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (TABLE.drop(columns="SMILES"), {}, "name the column of SMILES with smiles="),
        (TABLE, {"name": "active"}, "must name each molecule once"),
        (TABLE, {"label": "potency"}, "label='potency' is not a column"),
        (TABLE, {"descriptors": ["morgan"]}, "each of descriptors must be"),
    ],
)
def test_mistakes_are_named(table, settings, message):
    with pytest.raises(InputError, match=message):
        from_molecules(table, **settings)


@pytest.mark.slow
def test_the_extras_are_not_loaded_until_needed_and_a_missing_one_is_one_line(tmp_path):
    code = (
        "import sys; sys.modules.update(rdkit=None, transformers=None, openslide=None)\n"
        "import milgpu.cli.reporting; from milgpu import extract; extract.command.run(extract.main)"
    )
    words = ["source=molecules", "path=in.smi", "out=out.parquet", f"hydra.run.dir={tmp_path}"]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=False)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert line.endswith("pip install '.[molecules]'")


def test_a_counter_ion_that_outweighs_its_drug_is_dropped():
    table = pd.DataFrame({"smiles": ["CN(C)C(=N)N", "Cc1ccc(cc1)S(=O)(=O)[O-].CN(C)C(=N)N"]})
    np.testing.assert_array_equal(*from_molecules(table).bags)


def test_records_of_one_title_stay_apart_and_a_disputed_property_is_blank(tmp_path):
    text = ""
    for title, smiles, y in [("x", "CCCO", 0), ("x", "Nc1ccccc1", 1), ("a", "CCCCl", 0), ("b", "CCCCl", 1)]:
        block = Chem.MolToMolBlock(Chem.MolFromSmiles(smiles))
        text += f"{title}{block}>  <y>\n{y}\n\n>  <unit>\nµM über Dosis\n\n$$$$\n"
    (tmp_path / "in.sdf").write_text(text, encoding="cp1252")
    extract_molecules(tmp_path / "in.sdf", tmp_path / "out.parquet")
    frame = pd.read_parquet(tmp_path / "out.parquet").drop_duplicates("molecule")
    assert frame[["scaffold", "y"]].to_numpy().tolist() == [["CCCO", "0"], ["c1ccccc1", "1"], ["CCCCl", ""]]
    assert frame.unit[0] == "µM über Dosis"


def test_an_edited_table_keeps_its_roles_and_never_gets_other_conformers(tmp_path):
    TABLE.to_csv(tmp_path / "in.csv", index=False)
    first = from_molecules(tmp_path / "in.csv", tmp_path / "out.parquet")
    pd.read_parquet(tmp_path / "out.parquet").query("molecule != 'd'").to_parquet(tmp_path / "some.parquet")
    some = milgpu.read(tmp_path / "some.parquet")
    assert (some.feature_names, some.conformers, len(some)) == (first.feature_names, first.conformers, 3)
    with pytest.raises(InputError, match="holds other molecules"):
        extract_molecules(TABLE[:2], tmp_path / "out.parquet")
    TABLE.assign(SMILES=TABLE.SMILES[::-1].tolist()).to_csv(tmp_path / "in.csv", index=False)
    extract_molecules(tmp_path / "in.csv", tmp_path / "out.parquet")
    with pytest.warns(DataWarning, match="another table's conformers"):
        assert milgpu.read(tmp_path / "some.parquet").conformers is None


def write_sdf(path, records):
    """From titles, SMILES, and whether each has a conformer. Each record's `ID` is its number."""
    with Chem.SDWriter(str(path)) as writer:
        for number, (title, smiles, is_solid) in enumerate(records):
            mol = Chem.AddHs(Chem.MolFromSmiles(smiles))
            if is_solid:
                AllChem.EmbedMolecule(mol, randomSeed=number + 1)
            mol.SetProp("_Name", title)
            mol.SetProp("ID", f"id{number}")
            writer.write(mol)
    return path


def test_an_sdfs_molecules_are_not_joined_without_a_word(tmp_path):
    right, left = "C[C@H](N)CO", "C[C@@H](N)CO"
    generic = write_sdf(tmp_path / "a.sdf", [("mol", smiles, True) for smiles in (right, left, "CCCO")])
    assert read_molecules(generic, None, None).names == ["id0", "id1", "id2"]
    with pytest.warns(DataWarning, match="'mol' differ in stereochemistry"):
        read_molecules(write_sdf(tmp_path / "b.sdf", [("mol", right, True), ("mol", left, True)]), None, None)
    twins = write_sdf(tmp_path / "c.sdf", [("A", right, True), ("B", right, True)])
    with pytest.warns(DataWarning, match="'A', 'B' differ in title"):
        read_molecules(twins, None, None)
    assert read_molecules(twins, None, "title").names == ["A", "B"]


@pytest.mark.parametrize(
    ("titles", "are_conformers"),
    [("EN300-21234 EN300-31234", False), ("CP-12 CP-37", False), ("a_1 a_17", True), ("a_conf8 a_conf12", True)],
)
def test_a_catalogues_number_is_not_taken_for_a_conformers(tmp_path, titles, are_conformers, recwarn):
    read_molecules(write_sdf(tmp_path / "in.sdf", [(title, "CCCO", True) for title in titles.split()]), None, None)
    assert any("differ in title" in str(warning.message) for warning in recwarn) != are_conformers


def test_a_bad_record_costs_no_other_its_name(tmp_path):
    path = write_sdf(tmp_path / "in.sdf", [("A", "CCCO", True), ("B", "CCCS", True), ("C", "CCCN", True)])
    path.write_text(path.read_text().replace(" S   0", " Qq  0"))
    assert read_molecules(path, None, "ID").names == ["id0", "record 2", "id2"]


def test_a_drawing_costs_no_conformer_and_a_salt_has_its_bases_scaffold(tmp_path):
    base = "NCCc1ccsc1"
    records = [("A", base, False), ("A", base, True), ("B", f"{base}.Cc1ccc(cc1)S(=O)(=O)O", True)]
    data = from_molecules(write_sdf(tmp_path / "in.sdf", records))
    assert (data.bags.sizes.tolist(), data.groups.tolist()) == ([1, 1], ["c1ccsc1"] * 2)


@pytest.mark.parametrize("kind", ["frame", "parquet", "csv"])
def test_a_merged_table_still_has_only_its_descriptors_as_features(tmp_path, kind):
    first = from_molecules(
        TABLE.drop(columns="active"), tmp_path / "out.parquet", descriptors=list(conformers.DESCRIPTORS)
    )
    labels = pd.DataFrame({"molecule": TABLE.ID, "active": TABLE.active})
    merged = pd.read_parquet(tmp_path / "out.parquet").merge(labels)
    if kind != "frame":
        getattr(merged, f"to_{kind}")(tmp_path / f"merged.{kind}", index=False)
    with pytest.warns(DataWarning, match="'IC50'.* is no feature"):
        data = milgpu.read(merged if kind == "frame" else tmp_path / f"merged.{kind}", label="active")
    assert (data.feature_names, data.groups.tolist()) == (first.feature_names, first.groups.tolist())


def test_a_users_own_table_of_conformers_keeps_its_features():
    features = pd.DataFrame(np.random.default_rng(0).normal(size=(8, 3)), columns=["energy", "logp", "whim_1"])
    table = features.assign(molecule=list("aabbccdd"), conformer=range(8), scaffold="x", label=[0, 0, 1, 1] * 2)
    assert milgpu.read(table, ignore=["conformer", "scaffold"]).feature_names == list(features)


def test_an_input_of_the_same_name_in_another_folder_replaces_nothing(tmp_path):
    for folder, rows in (("train", TABLE[:2]), ("test", TABLE[2:])):
        (tmp_path / folder).mkdir()
        rows.to_csv(tmp_path / folder / "in.csv", index=False)
    extract_molecules(tmp_path / "train/in.csv", tmp_path / "out.parquet")
    with pytest.raises(InputError, match="holds other molecules"):
        extract_molecules(tmp_path / "test/in.csv", tmp_path / "out.parquet")


def test_any_seed_and_any_names_of_columns_are_taken(tmp_path):
    table = pd.DataFrame({"smiles": ["CCCO"], "energy": ["a"], "input_energy": ["b"]})
    extract_molecules(table, tmp_path / "out.parquet", random_state=2**31)
    row = pd.read_parquet(tmp_path / "out.parquet").iloc[0]
    assert (row.energy, row.input_input_energy, row.input_energy) == (0, "a", "b")


QUICK = {"conformers": 1, "descriptors": "shape"}
PICRIC = "Oc1c([N+](=O)[O-])cc([N+](=O)[O-])cc1[N+](=O)[O-]"


def parents_in(data):
    """The SMILES of the first conformer of each molecule, as it was written out."""
    records = sdf_of(data.conformers)
    return [Chem.MolToSmiles(Chem.RemoveHs(records[row]), isomericSmiles=False) for row in data.bags.starts]


@pytest.mark.parametrize(
    ("parent", "others"),
    [
        ("NCCc1ccccc1", PICRIC),
        ("[NH3+]CCc1ccccc1", "[O-]c1c(N(=O)=O)cc(N(=O)=O)cc1N(=O)=O"),
        ("CNCCc1ccccc1", "OC(=O)[C@H](O)[C@@H](O)[C@@H](O)[C@H](O)C(=O)O"),
        ("CC1OC1P(=O)(O)O", "NC(CO)(CO)CO"),
        ("NCCS", "[O-]S(=O)(=O)c1cccc2c1cccc2S([O-])(=O)=O.O.O.CCOC(C)=O"),
        ("C[N+](C)(C)CCO", "[O-]C(=O)C(O)C(O)C(=O)O"),
        ("O=C([O-])c1ccccc1", "[Na+]"),
        ("CC(=O)O", "OP(=O)(O)OP(=O)(O)O.Cc1ccccc1"),
        ("CN(C)CCOC(c1ccccc1)c1ccccc1", "CN1C2=C(C(=O)N(C1=O)C)N=C(N2)Cl"),
        ("C[NH+](C)CCOC(c1ccccc1)c1ccccc1", "CN1C2=NC(=NC2=C(N(C1=O)C)[O-])Cl"),
        ("Nc1ccncc1", "C[S+](C)[O-].COC(C)(C)C.CN1CCCC1=O"),
        ("O=C(O)c1ccc(Cl)cc1", "CCN(C(C)C)C(C)C.OS(=O)(=O)c1cccc2ccccc12"),
        ("NCCCF", "NCCCF.OC(=O)/C=C/C(=O)O"),
    ],
)
def test_the_parent_of_a_salt_is_kept_in_either_order(parent, others):
    for smiles in (f"{parent}.{others}", f"{others}.{parent}"):
        found = conformers.from_smiles(smiles)
        assert (Chem.MolToSmiles(found.mol), found.doubts) == (Chem.CanonSmiles(parent), [])


def test_each_listed_counter_ion_is_a_molecule_of_its_own():
    listed = [*salts.SOLVENTS.values(), *salts.COUNTER_IONS.values(), *salts.COMPOUNDS_TOO.values()]
    assert len({Chem.MolToInchi(Chem.MolFromSmiles(smiles)) for smiles in listed}) == len(listed)


def test_a_salt_in_an_sdf_or_drawn_with_a_bond_to_its_metal_loses_its_counter_ion(tmp_path):
    records = [("a", f"{PICRIC}.NCCS", True), ("b", f"{PICRIC}.NCCF", False), ("c", "FCC(=O)O[Na]", False)]
    data = from_molecules(write_sdf(tmp_path / "in.sdf", records), tmp_path / "out.parquet", **QUICK)
    assert parents_in(data) == ["NCCS", "NCCF", "O=C([O-])CF"]


def test_a_parent_in_doubt_is_named_and_a_mixture_is_left_out(tmp_path):
    smiles = ["NCCc1ccsc1.OC(=O)c1ccsc1", "FCCN.Oc1ccccc1C(=O)O", "FCC(=O)O.NCCCCc1ccccc1"]
    table = pd.DataFrame({"name": list("abc"), "smiles": smiles})
    with pytest.warns(DataWarning) as caught:
        report = extract_molecules(table, tmp_path / "out.parquet", **QUICK)
    assert "'O=C(O)c1ccccc1O of b', 'O=C(O)CF of c'" in str(caught[0].message)
    assert "'NCCc1ccsc1', 'O=C(O)c1ccsc1' could be the compound" in report.failed["a"]
    assert parents_in(milgpu.read(report.out)) == ["NCCF", "NCCCCc1ccccc1"]


@pytest.fixture(scope="module")
def repeats(tmp_path_factory):
    """Six compounds, each as a base, as a protonated salt and as another salt of one enantiomer, from three labs."""
    spellings = ("NC(C){}", "[Cl-].[NH3+]C(C){}", "OC(=O)C(=O)O.N[C@@H](C){}")
    smiles = [spelling.format(rest) for spelling in spellings for rest in ("CF", "CCl", "CBr", "CS", "CCO", "CCF")]
    table = pd.DataFrame({"smiles": smiles, "y": np.tile(np.arange(6.0), 3), "lab": list("aabbccaabbccbacbcc")})
    table["part"] = ["train"] * 16 + ["test"] * 2
    out = tmp_path_factory.mktemp("repeats") / "out.parquet"
    return extract_molecules(table, out, label="y", target="regression", **QUICK).out


@pytest.mark.parametrize("group", [None, "molecule", "smiles"])
def test_the_repeats_of_a_compound_are_one_group(repeats, group):
    groups = milgpu.read(repeats, group=group).groups.reshape(3, 6)
    assert (groups == groups[0]).all()
    assert len(set(groups[0])) == 6


def test_repeats_are_known_in_an_edited_table_and_may_be_let_apart(repeats):
    frame = pd.read_parquet(repeats).drop(columns=["smiles", "lab", "part"])
    assert len(set(milgpu.read(frame, group="molecule", label="y", target="regression").groups)) == 6
    assert len(set(milgpu.read(repeats, group="molecule", allow_overlap=True).groups)) == 18


@pytest.mark.filterwarnings("ignore::milgpu.runtime.errors.DataWarning")
@pytest.mark.parametrize(
    ("options", "cv"),
    [({"group": "lab"}, 3), ({"ignore": "scaffold"}, 3), ({"group": "molecule", "split": "part"}, "given")],
)
def test_no_fold_trains_on_a_compound_that_it_tests(repeats, monkeypatch, options, cv):
    data = milgpu.read(repeats, **options)
    seen = []

    def spy(learner, data, bags, splits, *rest):
        seen.extend(splits)
        raise InterruptedError

    monkeypatch.setattr("milgpu.evaluation.validation._out_of_fold_scores", spy)
    with pytest.raises(InterruptedError):
        cross_validate(SummaryForest(), data, cv=cv)
    assert seen
    for split in seen:
        assert not set(split.train % 6) & set(split.test % 6)


def test_a_separate_test_set_takes_its_compounds_out_of_training(repeats):
    data = milgpu.read(repeats, group="molecule")
    train, test = data[:6], data[[6, 7]]
    train.groups = test.groups = None
    with pytest.warns(DataWarning):
        assert apart_from(train, test).bag_ids.tolist() == ["3", "4", "5", "6"]


# RDKit's force fields lack its selenium. Its bonds are 1.86, 1.37 and 1.43 ångströms long.
SELENOPHENE = "c1cc[se]c1 |(-0.717,2.582,;0.717,2.582,;1.286,1.337,;0,0,;-1.286,1.337,)|"


def record_of(smiles, kind):
    """A record that says 3D, whose coordinates are of some kind."""
    if smiles == SELENOPHENE.split()[0]:
        mol = Chem.AddHs(Chem.MolFromSmiles(SELENOPHENE), addCoords=True)
    else:
        mol = Chem.AddHs(Chem.MolFromSmiles(smiles))
        AllChem.EmbedMolecule(mol, randomSeed=1)
        AllChem.MMFFOptimizeMolecule(mol, maxIters=2000)
    if "hydrogens" not in kind:
        mol = Chem.RemoveHs(mol)
    if "drawn" in kind:
        AllChem.Compute2DCoords(mol)
    conformer = mol.GetConformer()
    positions = conformer.GetPositions()
    if "turned" in kind:
        positions = positions @ np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    if "collapsed" in kind:
        positions[mol.GetNumHeavyAtoms() if "hydrogens" in kind else 0 :] = 0
    for index, position in enumerate(positions):
        conformer.SetAtomPosition(index, position.tolist())
    conformer.Set3D(True)
    return f"{Chem.MolToMolBlock(mol)}$$$$\n"


@pytest.mark.parametrize("kind", ["drawn", "drawn with hydrogens", "drawn and turned", "collapsed"])
def test_a_flat_or_collapsed_record_that_says_3d_gets_conformers(tmp_path, kind):
    smiles = ["OC1CCCCC1", "CC(C)(C)CCO", "CCCCO", "c1ccccc1", "NC(=O)c1ccsc1", "c1cc[se]c1", "S=c1ccss1"]
    (tmp_path / "in.sdf").write_text("".join(record_of(own, kind) for own in smiles))
    with pytest.warns(DataWarning, match="say 3D but are flat or collapsed"):
        data = from_molecules(tmp_path / "in.sdf", **QUICK)
    assert data.bags.digest() == from_molecules(pd.DataFrame({"smiles": smiles}), **QUICK).bags.digest()


@pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning")
@pytest.mark.parametrize("kind", ["true", "true with hydrogens", "collapsed hydrogens"])
def test_a_truly_planar_molecule_keeps_its_geometry(tmp_path, kind):
    smiles = ["c1ccccc1", "Cc1ccsc1", "CCO", "O=c1cc[nH]c(=O)[nH]1", "OC1CCCCC1", "c1cc[se]c1", "S=c1ccss1"]
    (tmp_path / "in.sdf").write_text("".join(record_of(own, kind) for own in smiles))
    data = from_molecules(tmp_path / "in.sdf", tmp_path / "out.parquet", **QUICK)
    for given, kept in zip(sdf_of(tmp_path / "in.sdf"), sdf_of(data.conformers), strict=True):
        heavy = slice(given.GetNumHeavyAtoms())
        np.testing.assert_array_equal(*(mol.GetConformer().GetPositions()[heavy] for mol in (given, kept)))
        assert np.sort(Chem.Get3DDistanceMatrix(kept))[:, 1].min() > 0.9


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("c1cc ccc1O", "Oc1ccccc1"),
        ("NCCS. Cl", "NCCS"),
        ("CCC\u00a0O", None),
        ("CC\u200bO", "CCO"),
        ("CCO ethanol", "CCO"),
        ("CCO 12", "CCO"),
        ("C[C@H](O)CF |&1:1,r|", "CC(O)CF"),
        ("C[C@H](O)CF |&1:1| a name", "CC(O)CF"),
        ("CCC O", None),
        ("CC\nCO", None),
        ("OCC c1ccccc1 name", None),
        ("CC\N{CYRILLIC CAPITAL LETTER O}", None),
    ],
)
def test_a_smiles_is_never_cut_at_a_stray_space(text, meant):
    if meant is None:
        with pytest.raises(InputError, match=r"has a space|is no SMILES"):
            conformers.from_smiles(text)
    else:
        assert Chem.MolToSmiles(conformers.from_smiles(text).mol, isomericSmiles=False) == meant


@pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning")
@pytest.mark.parametrize("delimiter", ["\t", " ", ",", ";"])
@pytest.mark.parametrize("first", ["C[C@H](O)c1ccccc1 |&1:1|", "C[C@H](O)[C@H](C)F |&1:1,3,$;;;a b;;$|", "CCC O"])
def test_the_first_smiles_of_a_list_may_have_a_space(tmp_path, first, delimiter):
    rows = [(first, "Z1", "5.1"), ("CCO", "Z2", "7.3"), ("CCN", "Z3", "4.4")]
    (tmp_path / "in.smi").write_text("\n".join(map(delimiter.join, rows)))
    assert read_molecules(tmp_path / "in.smi", None, None).columns.to_numpy().tolist() == list(map(list, rows))


@pytest.mark.parametrize(("name", "header"), [("in.smi", ""), ("in.txt", ""), ("in.csv", "SMILES\n")])
def test_a_stray_space_in_a_single_column_is_named(tmp_path, name, header):
    (tmp_path / name).write_text(f"{header}CCO\nCCC N\nCCF\n")
    with pytest.warns(DataWarning, match="1 of 3 molecules"):
        report = extract_molecules(tmp_path / name, tmp_path / "out.parquet", **QUICK)
    assert "may mean 'CCC' or 'CCCN'" in report.failed["2"]


def test_seeds_share_no_conformer_and_the_first_gives_those_of_rdkits_seed_1():
    mol = Chem.MolFromSmiles("OCCCCN")
    drawn = [conformers.embedded(mol, 4, seed)[0] for seed in (0, 1, 2, 2**31 - 2)]
    assert len({own.GetPositions().tobytes() for mol in drawn for own in mol.GetConformers()}) == 16
    plain = Chem.AddHs(mol)
    parameters = AllChem.ETKDGv3()
    parameters.randomSeed = 1
    AllChem.EmbedMultipleConfs(plain, 4, parameters)
    AllChem.MMFFOptimizeMoleculeConfs(plain, maxIters=500)
    np.testing.assert_array_equal(drawn[0].GetConformer(3).GetPositions(), plain.GetConformer(3).GetPositions())


def test_a_molecule_that_would_stall_the_run_is_left_out(tmp_path):
    smiles = ["C" * 201, "C" * 501, "C" * 10_001, "CCO"]
    blocks = [Chem.MolToMolBlock(Chem.MolFromSmiles(own)) for own in ("C" * 201, "C." * 500 + "C", "CCO")]
    blocks.insert(2, blocks[2].replace("M  END", "M  STY  0\n" * 5000 + "M  END"))
    (tmp_path / "in.sdf").write_text("".join(f"{number}{block}$$$$\n" for number, block in enumerate(blocks, 1)))
    for number, source in enumerate([pd.DataFrame({"smiles": smiles}), tmp_path / "in.sdf"]):
        with pytest.warns(DataWarning, match="3 of 4 molecules"):
            failed = extract_molecules(source, tmp_path / f"{number}.parquet", **QUICK).failed
        assert "201 heavy atoms, and conformers are made for at most 200" in failed["1"]
        assert "501 heavy atoms, and the limit is 500" in failed["2"]
        assert "the limit is" in failed["3"]


def test_names_past_their_limit_are_refused(tmp_path):
    table = pd.DataFrame({"name": ["a" * 1001, "b"], "smiles": ["CCO", "CCN"]})
    with pytest.raises(InputError, match="over the limit of 1,000 characters") as caught:
        from_molecules(table, name="name")
    assert len(str(caught.value)) < 200
    assert from_molecules(table, **QUICK).bag_ids.tolist() == ["1", "2"]
    with pytest.raises(InputError, match="the limit is 200 bytes"):
        extract_molecules(table, tmp_path / f"{'é' * 100}.parquet")
    assert extract_molecules(table[1:], tmp_path / f"{'a' * 192}.parquet", **QUICK).done == 1


@pytest.mark.parametrize("compression", ["gz", "bz2", "zip"])
@pytest.mark.parametrize("suffix", ["sdf", "smi", "csv"])
def test_a_compressed_file_gives_what_the_plain_one_does(tmp_path, suffix, compression):
    plain = tmp_path / f"in.{suffix}"
    if suffix == "sdf":
        write_sdf(plain, [("a", "CCO", True), ("b", "CCN", False)])
    else:
        plain.write_text("CCO a\nCCN b\n" if suffix == "smi" else "name,smiles\na,CCO\nb,CCN\n")
    packed = tmp_path / f"in.{suffix}.{compression}"
    if compression == "zip":
        with zipfile.ZipFile(packed, "w") as archive:
            archive.write(plain, plain.name)
    else:
        packed.write_bytes({"gz": gzip, "bz2": bz2}[compression].compress(plain.read_bytes()))
    data = from_molecules(packed, **QUICK)
    assert (data.bag_ids.tolist(), data.bags.digest()) == (["a", "b"], from_molecules(plain, **QUICK).bags.digest())
    packed.write_bytes(packed.read_bytes()[:-12])
    with pytest.raises(InputError, match="cut short or damaged"):
        from_molecules(packed)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (",smiles,y\n0,CCO,1.5\n1,CCN,2.5\n2,CCCO,3.1\n", ["1", "2", "3"]),
        ('"","smiles","y"\n"1","CCO",1.5\n"2","CCN",2.5\n"3","CCCO",3.1\n', ["1", "2", "3"]),
        ("\tsmiles\n0\tCCO\n1\tCCN\n2\tCCCO\n", ["1", "2", "3"]),
        ("SMILES\nname,smiles\na,CCO\nb,CCN\nc,CCCO\n", ["a", "b", "c"]),
        (",smiles\n0,CCO\n1,CCN\n2,CCCO\n", ["1", "2", "3"]),
        (
            "PUBCHEM_RESULT_TAG,PUBCHEM_CID,PUBCHEM_EXT_DATASOURCE_SMILES,Potency\nRESULT_TYPE,,,FLOAT\n"
            "RESULT_DESCR,,,Half-maximal concentration\nRESULT_UNIT,,,MICROMOLAR\n"
            "1,700,CCO,1\n2,701,CCN,2\n3,702,CCCO,3",
            ["700", "701", "702"],
        ),
    ],
)
def test_tables_as_pandas_r_and_pubchem_save_them(tmp_path, text, names):
    (tmp_path / "in.csv").write_text(text)
    found = read_molecules(tmp_path / "in.csv", None, None)
    assert (found.names, list(map(found.structure, range(3)))) == (names, ["CCO", "CCN", "CCCO"])


def test_the_sheet_and_the_encoding_can_be_named(tmp_path):
    with pd.ExcelWriter(tmp_path / "in.xlsx") as book:
        TABLE.to_excel(book, sheet_name="all", index=False)
        TABLE[2:].to_excel(book, sheet_name="some", index=False)
    assert from_molecules(tmp_path / "in.xlsx", sheet="some", **QUICK).bag_ids.tolist() == ["c c", "d"]
    (tmp_path / "in.smi").write_text("CCO спирт\n", encoding="cp1251")
    assert from_molecules(tmp_path / "in.smi", encoding="cp1251", **QUICK).bag_ids.tolist() == ["спирт"]


def test_an_output_under_other_rules_is_made_anew_and_its_copies_lose_their_sdf(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(molecules, "REVISION", 1)
        patch.setattr(molecules.shutil, "rmtree", lambda folder: None)  # as if it had been stopped
        extract_molecules(TABLE, tmp_path / "out.parquet", **QUICK)
    pd.read_parquet(tmp_path / "out.parquet").to_parquet(tmp_path / "copy.parquet")
    assert extract_molecules(TABLE, tmp_path / "out.parquet", **QUICK).reused == 0
    with pytest.warns(DataWarning, match="another table's conformers"):
        milgpu.read(tmp_path / "copy.parquet")


@pytest.mark.parametrize("name", [None, "ID"])
def test_a_row_without_a_structure_costs_no_other_its_name(name):
    table = pd.DataFrame({"ID": ["", "a", "b", "b"], "smiles": ["", "CCO", "", "CCN"], "y": ["nM", "1", "2", "3"]})
    with pytest.warns(DataWarning, match="left out: 'entry 1', 'entry 3'"):
        assert from_molecules(table, name=name, **QUICK).bag_ids.tolist() == ["a", "b"]


def test_the_fix_that_reading_names_works_in_one_call():
    table = TABLE.assign(active=["1", "0", "", "0"])
    with pytest.raises(InputError, match="skip_unlabelled"):
        from_molecules(table, label="active", **QUICK)
    with pytest.warns(DataWarning, match="no label"):
        assert from_molecules(table, label="active", skip_unlabelled=True, **QUICK).labels.tolist() == [1, 0, 0]
    with pytest.raises(InputError, match="conformer_count"):
        from_molecules(table, conformer_count=1)


def test_a_list_may_begin_with_names_that_have_spaces(tmp_path):
    (tmp_path / "in.smi").write_text("Compound Name\tSMILES\nethyl alcohol\tCCO\nethyl amine\tCCN\n")
    found = read_molecules(tmp_path / "in.smi", None, None)
    assert (found.names, found.structure(1)) == (["ethyl alcohol", "ethyl amine"], "CCN")


def test_values_of_chembl_that_are_only_bounds_are_not_taken_as_exact(tmp_path):
    rows = [("Molecule ChEMBL ID", "Smiles", "Standard Relation", "Standard Value")]
    rows += [
        ("CHEMBL1", "NCCCCO", "'>'", "10000.0"),
        ("CHEMBL2", "CCN", "'='", "20.0"),
        ("CHEMBL3", "CCF", "'='", "30.0"),
    ]
    (tmp_path / "in.csv").write_text("\n".join(";".join(f'"{cell}"' for cell in row) for row in rows))
    settings = {"label": "Standard Value", "target": "regression", "descriptors": "shape"}
    out = extract_molecules(tmp_path / "in.csv", tmp_path / "out.parquet", **settings).out
    with pytest.raises(InputError, match="'Standard Value' is only a bound in 1 of its bags"):
        milgpu.read(out)
    assert milgpu.read(out, bounds="exact").labels.tolist() == [10000, 20, 30]
    with pytest.warns(DataWarning, match="CHEMBL1"):
        assert from_molecules(tmp_path / "in.csv", bounds="drop", **settings).labels.tolist() == [20, 30]
