"""The cuts of a run: by default, left out, or from a wrapper, and again in `predict`."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import milgpu
from milgpu.learners import SIL, Calibrated, Thresholded

FILE = ("dataset=file", "dataset.path=bags.csv", "dataset.dtype=float64", "resamples=0")


@pytest.fixture
def data(table, tmp_path):
    return milgpu.read(tmp_path / "bags.csv", dtype="float64")


def test_the_default_run_labels_digits_well_without_a_warning(command, capsys, recwarn):
    metrics = json.loads((command("train", "resamples=0") / "metrics.json").read_text())
    assert metrics["bag_accuracy"] > 0.82
    assert metrics["instance_accuracy"] > 0.93
    assert "warning" not in "".join(capsys.readouterr()).lower()
    assert [str(warning.message) for warning in recwarn if issubclass(warning.category, UserWarning)] == []


@pytest.mark.parametrize(
    "words",
    [["threshold=none"], ["learner.threshold=null"], ["threshold=none", "search=random", "search.candidates=1"]],
)
def test_without_cuts_sil_is_an_svm_on_inherited_labels(command, data, words):
    run = command("train", *FILE, "cv.folds=2", "learner.scale=standard", "learner.tol=1e-6", *words)
    model = milgpu.load(run / "model.safetensors")
    peer = make_pipeline(StandardScaler(), SVC(C=model.C, gamma=model.gamma, tol=1e-6))
    inherited = (data.labels == "active").repeat(data.bags.sizes)
    expected = peer.fit(data.bags.x, inherited).decision_function(data.bags.x)
    np.testing.assert_allclose(model.instance_scores(data.bags), expected, atol=1e-3)
    best = pd.read_csv(run / "instances.csv").groupby("bag_id").score.max()
    np.testing.assert_allclose(pd.read_csv(run / "bags.csv").set_index("bag_id").score[best.index], best)


@pytest.mark.parametrize(
    ("words", "learner"),
    [
        ([], SIL()),
        (["threshold=bags"], Thresholded(SIL())),
        (["threshold=one_sided"], Thresholded(SIL(), "one_sided")),
        (["calibration=sigmoid"], Calibrated(SIL())),
    ],
    ids=["auto", "bags", "one_sided", "sigmoid"],
)
def test_a_run_and_its_saved_model_have_the_cuts_of_the_library(command, data, words, learner):
    def assert_reports(folder, result):
        for level in ("bag", "instance"):
            found = pd.read_csv(folder / f"{level}s.csv")
            found = found.assign(bag_id=found.bag_id.str.removeprefix("'"))
            both = found.merge(result.to_frame(level), on=["bag_id", "instance"] if level == "instance" else "bag_id")
            assert len(both) == len(found)
            np.testing.assert_allclose(both.score_x, both.score_y, atol=1e-6)
            np.testing.assert_array_equal(found.prediction == "active", found.score > 0)

    assert_reports(command("train", *FILE, "cv.folds=2", *words), milgpu.cross_validate(learner, data, 2))
    new = command("predict", "dataset.path=bags.csv", "model=run/model.safetensors", "resamples=0", folder="new")
    assert_reports(new, milgpu.evaluate(learner.fit(data.bags, data.labels), data))
    uncut = SIL(threshold=None).fit(data.bags, data.labels).decision_function(data.bags)
    assert np.abs(pd.read_csv(new / "bags.csv").score - uncut).max() > 0.1
