import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

import milgpu
from milgpu import InputError
from milgpu.learners import LEARNERS, SIL, Thresholded
from milgpu.preprocessing.drift import warn_if_seen
from milgpu.runtime.errors import DataWarning
from milgpu.storage import modelfile
from tests.fixtures import add_v2
from tests.fixtures.add import with_positions
from tests.fixtures.add_targets import bags_of
from tests.helpers import NAMES, make, planted

DATA = planted()
FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = {
    FIXTURES / f"v1/{name}.safetensors": scores
    for name, scores in json.loads((FIXTURES / "v1/scores.json").read_text()).items()
}
STORED |= {path.with_suffix(".safetensors"): json.loads(path.read_text()) for path in FIXTURES.glob("learners/*.json")}
SCORE_ALL = """
import pathlib, sys, numpy, milgpu
from tests.helpers import planted
for path in pathlib.Path(sys.argv[1]).glob("*.safetensors"):
    numpy.save(path, numpy.concatenate(milgpu.load(path, "cpu").bag_and_instance_scores(planted(seed=1).bags)))
"""


@pytest.fixture
def saved(tmp_path):
    milgpu.save(SIL().fit(DATA.bags, DATA.labels), path := tmp_path / "model.safetensors")
    return path


@pytest.mark.slow
def test_every_learner_gives_identical_scores_in_a_new_process(tmp_path):
    models = {name: make(name, device="cpu").fit(DATA.bags, DATA.labels) for name in NAMES}
    models["both"] = Thresholded(make("BagSearchCV", device="cpu")).fit(DATA.bags, DATA.labels)
    for name, model in models.items():
        milgpu.save(model, tmp_path / f"{name}.safetensors")
    subprocess.run([sys.executable, "-c", SCORE_ALL, tmp_path], cwd=Path(__file__).parents[2], check=True)
    for name, model in models.items():
        expected = np.concatenate(model.bag_and_instance_scores(planted(seed=1).bags))
        rounding = 1e-12 if name == "SILWrapper" else 0  # it is scikit-learn's code before, and ours after
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.safetensors.npy"), expected, rtol=0, atol=rounding)


@pytest.mark.parametrize("coding", [(False, True), (-1, 1), (0.0, 1.0), ("z", "a")])
def test_labels_and_parameters_come_back_as_they_were(tmp_path, coding):
    labels = np.array(coding)
    model = SIL(np.float64(2), kernel="poly", class_weight={coding[0]: 2.0}, positive=coding[1])
    milgpu.save(model.fit(DATA.bags, labels[DATA.labels]), tmp_path / "new" / "m")
    loaded = milgpu.load(tmp_path / "new" / "m")
    assert loaded.get_params() == model.get_params()
    np.testing.assert_array_equal(loaded.predict(DATA.bags), model.predict(DATA.bags), strict=True)


def test_every_learner_has_a_stored_model():
    assert set(LEARNERS) <= {path.stem for path in STORED}, "run python -m tests.fixtures.add CLASS"


@pytest.mark.parametrize("path", sorted(STORED), ids=lambda path: path.stem)
def test_stored_models_still_open(path):
    model = milgpu.load(path)
    assert type(model).__name__ == path.stem.partition("-")[0]  # a variant follows the dash
    bags = with_positions(milgpu.read(FIXTURES / "v1/bags.csv", like=model).bags, model)
    np.testing.assert_allclose(np.concatenate(model.bag_and_instance_scores(bags)), STORED[path], atol=1e-9)
    assert model.classes_.tolist() == ["inert", "binds"]


@pytest.mark.parametrize("name", ["raw", "sparse"])
def test_stored_models_of_raw_tables_and_sparse_rows_still_open(name):
    path = FIXTURES / f"v2/rows/{name}.safetensors"
    model = milgpu.load(path)
    data = milgpu.read(add_v2.raw_table()[:20], like=model) if name == "raw" else add_v2.sparse_rows()[:4]
    np.testing.assert_allclose(model.instance_scores(data.bags), json.loads(path.with_suffix(".json").read_text()))


def test_a_version_1_model_loads_without_cuts():
    paths = [path for path in FIXTURES.glob("*/*.safetensors") if modelfile._read(path)[0]["format_version"] == 1]
    assert set(FIXTURES.glob("v1/*.safetensors")) < set(paths)
    for path in paths:
        model = milgpu.load(path)
        thresholds = {value for name, value in model.get_params().items() if name.split("__")[-1] == "threshold"}
        assert thresholds == {None}, path.name
        assert hasattr(model, "cuts_") == (path.stem == "Auto"), path.name  # which had a threshold of its own


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("targets/*.json")), ids=lambda path: path.stem)
def test_stored_models_of_other_targets_still_open(path):
    stored = json.loads(path.read_text())
    model = milgpu.load(path.with_suffix(".safetensors"))
    assert f"{type(model).__name__}-{model.target_.name}" == path.stem
    np.testing.assert_allclose(
        np.concatenate(model.bag_and_instance_scores(bags_of(stored))), stored["scores"], atol=1e-9
    )


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("v2/*.json")), ids=lambda path: path.stem)
def test_version_2_models_still_open_with_their_cuts_and_scalers(path):
    stored = json.loads(path.read_text())
    model = milgpu.load(path.with_suffix(".safetensors"))
    bags = milgpu.Bags(np.array(stored["x"]), stored["sizes"])
    np.testing.assert_allclose(np.concatenate(model.bag_and_instance_scores(bags)), stored["scores"], atol=1e-9)
    assert (model.threshold, set(model.cuts_)) == ("auto", {"bag", "instance"})
    with pytest.warns(DataWarning, match="has seen 4 of these 4 bags"):
        warn_if_seen(model, bags)


def test_a_foreign_estimator_is_refused_and_the_old_file_stays(saved):
    before = saved.read_bytes()
    with pytest.raises(InputError, match="QuadraticDiscriminantAnalysis cannot be stored"):
        milgpu.save(make("SILWrapper", estimator=QuadraticDiscriminantAnalysis()).fit(DATA.bags, DATA.labels), saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_a_failed_write_leaves_the_old_file(saved, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(InputError, match=r"cannot write .* No space left"):
        milgpu.save(SIL(C=9.0).fit(DATA.bags, DATA.labels), saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-9], "cut short"),
        (lambda content: content[:40], "cut short"),
        (lambda content: b"\x80\x04cos\nsystem\n.", "not a model file"),
        (lambda content: content[:-9] + b"123456789", "fails its checksum"),
        (
            lambda content: content.replace(b'format_version\\": 2', b'format_version\\": 3'),
            "version 3.*upgrade milgpu",
        ),
        (lambda content: safetensors.numpy.save({"w": np.ones(2)}), "not a milgpu model"),
    ],
)
def test_a_bad_file_gets_one_line(saved, spoil, message):
    saved.write_bytes(spoil(saved.read_bytes()))
    with pytest.raises(InputError, match=message) as caught:
        milgpu.load(saved)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"learner": "subprocess.Popen"}, "does not have"), ({"state": {"__class__": 1}}, "not a fitted attribute")],
)
def test_a_header_can_name_nothing_but_milgpus_classes(saved, change, message):
    header, arrays = modelfile._read(saved)
    header |= change
    header["checksum"] = modelfile._checksum(header, arrays)
    safetensors.numpy.save_file(arrays, saved, {"milgpu": json.dumps(header)})
    with pytest.raises(InputError, match=message):
        milgpu.load(saved)
