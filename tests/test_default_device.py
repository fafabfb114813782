"""What a user with a card gets by setting nothing: `device="auto"` with the default cuts, scaling and precision."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score

import milgpu
from milgpu.learners import LEARNERS, SIL
from milgpu.runtime import device as devices
from tests.devices import CPU, auto_means
from tests.helpers import each, planted

DATA = planted(60, shift=5.0)
NEW = planted(100, seed=1, shift=5.0)
NAMES = ["SIL", "MISVMBag", "MISVMInstance", "MISMO", "SILLogistic", "MILR", "ABMIL", "CLAM", "Net", "Auto"]


@pytest.fixture
def auto(accelerator):
    with auto_means(accelerator):
        yield accelerator


@pytest.mark.parametrize("name", each(NAMES, quick=("SIL", "MILR")))
def test_a_default_fit_labels_both_levels_and_its_file_does_so_on_the_cpu(name, auto, tmp_path):
    model = LEARNERS[name]().fit(DATA.bags, DATA.labels)
    assert balanced_accuracy_score(NEW.labels, model.predict(NEW.bags)) > 0.85
    assert balanced_accuracy_score(NEW.instance_labels, model.predict_instances(NEW.bags)) > 0.85
    scores = model.decision_function(NEW.bags)
    milgpu.save(model, tmp_path / "model")
    with auto_means(CPU):
        on_cpu = milgpu.load(tmp_path / "model").decision_function(NEW.bags)
    np.testing.assert_allclose(on_cpu, scores, atol=0.05 * scores.std())  # a card may score in bfloat16


@pytest.mark.parametrize("choice", each(["learner=sil", "learner=milr", "learner=abmil"], quick=["learner=sil"]))
def test_the_commands_train_there_and_predict(choice, auto, command):
    frame = pd.DataFrame(DATA.bags.x.numpy(), columns=list("pqr")).assign(bag=DATA.bags.index.numpy())
    frame.assign(bag_label=DATA.labels[frame.bag]).to_csv("bags.csv", index=False)
    run = command("train", "dataset=file", "dataset.path=bags.csv", "cv.folds=3", "resamples=0", choice)
    assert json.loads((run / "run.json").read_text())["device"] == str(auto)
    new = command("predict", "dataset.path=bags.csv", "model=run/model.safetensors", "resamples=0", folder="new")
    for folder in (run, new):
        assert json.loads((folder / "metrics.json").read_text())["bag_auc"] > 0.95


def test_auto_reaches_the_solver_and_is_put_back(pretend_device, counting):
    before = devices.resolve_device()
    with auto_means(pretend_device), counting() as tally:
        SIL(threshold=None).fit(DATA.bags, DATA.labels)
    assert tally.launches
    assert devices.resolve_device() == before


@pytest.mark.cpu
@pytest.mark.slow
def test_a_test_that_needs_the_cpu_has_it_in_its_processes_too():
    script = "from milgpu.runtime.device import resolve_device; print(resolve_device())"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1], text=True)
    assert printed.strip() == "cpu"
    assert devices.resolve_device() == CPU
