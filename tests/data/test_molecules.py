import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import milgpu
from milgpu.data import extract_molecules, from_molecules
from milgpu.data.raw import molecules
from milgpu.learners import MILR
from milgpu.runtime.errors import DataWarning, InputError

Chem = pytest.importorskip("rdkit.Chem")
AllChem = pytest.importorskip("rdkit.Chem.AllChem")
conformers = pytest.importorskip("milgpu.data.raw.conformers")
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
