import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import milgpu
from milgpu import InputError
from milgpu.nn import MLPEncoder
from milgpu.storage import checkpoints
from milgpu.studies import cells
from milgpu.training.trainer import Trainer
from tests.helpers import make, planted
from tests.training import coarse

ROOT = Path(__file__).parents[2]
DATA = planted()
SETTINGS = {"dropout": 0.3, "epochs": 4, "batch_size": 8, "precision": "float32", "device": "cpu", "threshold": None}
SETTINGS |= {"max_instances": 20}  # batches that are cut take the loop; test_stacks.py kills stacks
KILLED = f"""
import os, signal, sys, torch, milgpu
from milgpu.storage import checkpoints
from torch.optim.optimizer import register_optimizer_step_post_hook
from tests.helpers import make, planted
steps = iter(range(1, 1000))
# Two steps to an epoch: the first step of the second fold's third epoch.
register_optimizer_step_post_hook(lambda *_: next(steps) == 13 and os.kill(os.getpid(), signal.SIGKILL) or None)
with checkpoints.keeping(sys.argv[1], every=0):
    milgpu.cross_validate(make("ABMIL", **{SETTINGS}), planted(), 3)
"""


@pytest.fixture
def epochs(monkeypatch):
    seen, batches = [], Trainer.batches
    monkeypatch.setattr(Trainer, "batches", lambda self: seen.append(len(self.history)) or batches(self))
    return seen


def scores(folder, data=DATA, **changes):
    with checkpoints.keeping(folder, every=0):
        return milgpu.cross_validate(make("ABMIL", **SETTINGS | changes), data, 3).pooled("instance")[1]


@pytest.mark.slow
def test_a_run_killed_mid_epoch_ends_as_an_unbroken_one(tmp_path, epochs):
    folder = tmp_path / "checkpoints"
    assert subprocess.run([sys.executable, "-c", KILLED, folder], cwd=ROOT).returncode == -signal.SIGKILL
    left = sorted(folder.iterdir())
    assert [path.name[:4] for path in left] == ["fit-", "fold"]
    for other in ({"lr": 0.01}, {"data": planted(shift=3.5)}):  # neither uses nor deletes them
        scores(folder, **other)
        assert (len(epochs), sorted(folder.iterdir())) == (12, left)
        epochs.clear()
    resumed = scores(folder)
    assert epochs == [2, 3, 0, 1, 2, 3]
    np.testing.assert_array_equal(resumed, scores(tmp_path / "unbroken"))
    assert not folder.exists()


@pytest.fixture
def as_release_1_resumed(monkeypatch):
    """The bags' scores that commit c4dbe8b gave from its checkpoints, without dropout in the epochs that it ran."""
    monkeypatch.setattr("milgpu.learners.deep.learner.MLPEncoder", lambda width, hidden, _: MLPEncoder(width, hidden))
    return np.array([0.514003, 0.513124, 0.521831, 0.501325, 0.525959, 0.525555, 0.525931, 0.516856])


def test_version_1_checkpoints_still_resume(as_release_1_resumed, tmp_path, epochs):
    fixtures = ROOT / "tests/fixtures/v1"
    data = milgpu.read(fixtures / "bags.csv", label="effect", positive="binds", impute="median")
    learner = milgpu.learners.ABMIL(hidden=(2,), attention_width=2, epochs=3, validation=0.0, **coarse.AS_THEN)
    folder = shutil.copytree(fixtures / "checkpoints", tmp_path / "old")
    with checkpoints.keeping(folder):
        resumed = milgpu.cross_validate(learner, data, 2).pooled("bag")[1]
    assert epochs == [2]
    np.testing.assert_allclose(resumed, as_release_1_resumed, atol=1e-6)
    for path in shutil.copytree(fixtures / "checkpoints", folder).iterdir():
        path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(InputError, match=r"is damaged .* delete it"), checkpoints.keeping(folder):
        milgpu.cross_validate(learner, data, 2)


@pytest.mark.parametrize(("new_default", "n_saved"), [({"threshold": "auto"}, 2), ({"scale": "auto"}, 0)], ids=str)
def test_a_version_1_fold_is_neither_used_nor_lost_under_a_new_default(
    new_default, n_saved, as_release_1_resumed, tmp_path, epochs
):
    """Cuts do not change a network, so the two epochs of the one that was stopped still count."""
    fixtures = ROOT / "tests/fixtures/v1"
    data = milgpu.read(fixtures / "bags.csv", label="effect", positive="binds", impute="median")
    settings = coarse.AS_THEN | new_default
    learner = milgpu.learners.ABMIL(hidden=(2,), attention_width=2, epochs=3, validation=0.0, **settings)
    folder = shutil.copytree(fixtures / "checkpoints", tmp_path / "old")
    (fold,) = folder.glob("fold-*")
    stored = fold.read_bytes()
    fresh = milgpu.cross_validate(learner, data, 2).pooled("bag")[1]
    n_epochs = len(epochs)
    with checkpoints.keeping(folder):
        found = milgpu.cross_validate(learner, data, 2).pooled("bag")[1]
    np.testing.assert_allclose(found[:4], fresh[:4], atol=1e-6)
    if n_saved:
        assert np.ptp(found[4:] - as_release_1_resumed[4:]) < 2e-6  # they differ by the cut
    else:
        np.testing.assert_allclose(found, fresh, atol=1e-6)
    assert len(epochs) == 2 * n_epochs - n_saved
    assert fold.read_bytes() == stored


@pytest.mark.parametrize("new_default", [{}, {"threshold": "auto"}, {"scale": "auto"}], ids=str)
def test_a_version_1_cell_is_taken_only_under_the_settings_of_its_time(new_default, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/v1/cells", tmp_path / "cells")
    (stored,) = (tmp_path / "cells").iterdir()
    data = milgpu.Dataset([[[0.0]], [[1.0], [2.0]]], [0, 1])
    learner = milgpu.learners.SIL(2.0, **coarse.AS_THEN | new_default)
    (outcome,) = cells.run_cells(tmp_path, [cells.Cell("set", "learner", lambda *_: {"new": 1}, (learner, data))], 1)
    assert outcome.figures == ({"new": 1} if new_default else {"bags": 2})
    assert stored.exists()


def test_version_1_work_on_slides_with_a_users_function_still_resumes(tmp_path, epochs, caplog):
    learner, data = coarse.work(tmp_path / "slides")
    old = shutil.copytree(ROOT / "tests/fixtures/v1/coarse", tmp_path / "old")
    with checkpoints.keeping(old / "checkpoints"):
        resumed = milgpu.cross_validate(learner, data, 2, allow_overlap=True).pooled("bag")[1]  # it has copies
    assert epochs == [2]
    np.testing.assert_allclose(resumed[::30], json.loads((old / "scores.json").read_text()), atol=1e-4)
    for _ in range(2):
        (outcome,) = cells.run_cells(old, [cells.Cell("set", "learner", None, (learner, data))], 1)
        assert outcome.figures == {"auc": 0.75}
    assert caplog.text.count("which an earlier release wrote") == 3


@pytest.mark.slow
def test_two_ranks_match_one_process(tmp_path):
    """13 training bags in batches of 3: the ranks' shares differ, and in the last batch one rank has no bag."""
    pytest.importorskip("hydra")
    np.savez(tmp_path / "bags.npz", x=DATA.bags.x, bag_ids=DATA.bags.index, labels=DATA.labels[DATA.bags.index])
    settings = {"hidden": [8], "dropout": 0.3, "epochs": 3, "batch_size": 3, "max_instances": 6, "precision": "float64"}
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {port} -m milgpu.train"
    job = "learner=clam learner.validation=0.1 dataset=file dataset.path=bags.npz cv.folds=2 checkpoint_seconds=0"
    arguments = [*launch.split(), *job.split(), *(f"learner.{key}={value}" for key, value in settings.items())]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *arguments, "device=cpu", "hydra.run.dir=run"],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("results:") == 1
    alone, data = milgpu.learners.CLAM(validation=0.1, device="cpu", **settings), milgpu.read(tmp_path / "bags.npz")
    shared = milgpu.load(tmp_path / "run/model.safetensors", "cpu")
    expected = alone.fit(data.bags, data.labels).instance_scores(data.bags)
    np.testing.assert_allclose(shared.instance_scores(data.bags), expected, atol=1e-7)
    np.testing.assert_allclose(shared.history_, alone.history_, atol=1e-7)
    found = json.loads((tmp_path / "run/metrics.json").read_text())
    assert found == pytest.approx(milgpu.cross_validate(alone, data, 2).metrics)


def test_a_folder_under_the_home_is_read_where_it_was_written(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with checkpoints.keeping("~/work"):
        store = checkpoints.current()
        store.save("fold", {"epoch": 3}, {})
        assert (tmp_path / "work/fold.safetensors").exists()
        facts, _ = store.load("fold")
    assert facts["epoch"] == 3
    assert not (tmp_path / "work").exists()
