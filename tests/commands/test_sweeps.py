"""Hydra's launchers and its Optuna sweeper, and a user's own package. Each runs as the user would start it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[2]
FILE = ("dataset=file", "dataset.path=bags.csv", "cv.folds=2")
OWN = {
    "mine/__init__.py": """
import numpy as np, torch, milgpu
from milgpu.core.segments import bag_max, bag_mean

class Blend(milgpu.nn.Aggregator):
    def __init__(self, share=0.5):
        super().__init__()
        self.share = torch.nn.Parameter(torch.tensor(share))
    def aggregate(self, s, bags):
        return self.share * bag_max(s, bags) + (1 - self.share) * bag_mean(s, bags)

class First(milgpu.learners.Learner):
    def __init__(self, scale="standard", positive=None, device="auto"):
        self.scale, self.positive, self.device = scale, positive, device
    def _fit(self, bags, y):
        self.column_ = 0
    def _score_instances(self, bags):
        return bags.x[:, self.column_]

def bags(count):
    y = np.arange(count) % 2
    return milgpu.Dataset(list(np.random.default_rng(0).normal(size=(count, 3, 2)) + 3 * y[:, None, None]), y)
""",
    "conf/learner/aggregator/blend.yaml": "_target_: mine.Blend",
    "conf/learner/first.yaml": "_target_: mine.First",
    "conf/learner/blended.yaml": "defaults: [net, {override aggregator: blend}, _self_]\nepochs: 20",
    "conf/dataset/own.yaml": "_target_: mine.bags\ncount: 20",
}


@pytest.fixture
def sweep(tmp_path, table):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")

    def run(*arguments):
        words = [sys.executable, "-m", "milgpu.train", "-m", *arguments, "hydra.sweep.dir=sweep"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, tmp_path)))}
        return subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=250)

    return run


def metrics(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*/metrics.json"))]


@pytest.mark.slow
@pytest.mark.cpu
def test_joblib_gives_the_serial_figures_and_survives_a_failed_job(sweep, command, tmp_path):
    jobs = (*FILE, "learner=milr,abmil", "learner.scale=wrong,standard")
    done = sweep(*jobs, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "scale must be" in (tmp_path / "sweep/0/error.txt").read_text()
    serial = metrics(command("train", "-m", *FILE, "learner=milr,abmil"))
    assert metrics(tmp_path / "sweep") == serial != []


@pytest.mark.slow
@pytest.mark.cpu
def test_the_slurm_preset_on_submitits_local_executor(sweep, command, tmp_path, capsys):
    from hydra import compose, initialize_config_dir

    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        preset = compose("train", ["hydra/launcher=slurm"], return_hydra_config=True).hydra.launcher
    assert preset._target_.endswith("SlurmLauncher")
    shared = [f"hydra.launcher.{key}={preset[key]}" for key in ("cpus_per_task", "mem_gb", "timeout_min")]
    done = sweep(*FILE, "learner=milr", "learner.C=0,1", "hydra/launcher=submitit_local", *shared)
    assert "error: C must be" in done.stderr
    assert metrics(tmp_path / "sweep") == metrics(command("train", "-m", *FILE, "learner=milr")) != []


def test_slurm_without_a_sweep_trains_nothing_here(command, table, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    with pytest.raises(SystemExit, match="would run this job here and not on Slurm; add -m"):
        command("train", *FILE, "learner=milr", "hydra/launcher=slurm")
    assert not list(tmp_path.rglob("metrics.json"))


@pytest.mark.parametrize(
    ("sbatch", "message"),
    [
        (None, "there is no Slurm on this machine"),
        (
            "echo 'sbatch: error: invalid partition' >&2; exit 1",
            r"Slurm refused the jobs \(sbatch: error: invalid part",
        ),
    ],
)
def test_a_submission_that_fails_ends_in_one_line(sbatch, message, command, table, tmp_path, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("sbatch", "srun") if sbatch else ():
        (programs / name).write_text(f"#!/bin/sh\n{sbatch}\n")
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(programs))  # so that no real Slurm is reached
    with pytest.raises(SystemExit, match=f"^error: {message}"):
        command("train", "-m", *FILE, "learner=milr", "hydra/launcher=slurm")


@pytest.mark.slow
def test_optuna_maximises(command, table, tmp_path, capsys):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    from omegaconf import OmegaConf

    trials = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=5", "hydra.sweeper.sampler.seed=0")
    run = command("train", "-m", *FILE, *trials, "learner=sil", "learner.gamma=tag(log,interval(0.01,1000))")
    figures = [found["bag_auc"] for found in metrics(run)]
    assert OmegaConf.load(run / "optimization_results.yaml").best_value == max(figures) > min(figures)
    command("compare", "runs=run", "resamples=5", folder="report")
    assert "no longer held-out" in capsys.readouterr().out


@pytest.mark.slow
def test_a_users_package_goes_through_sweep_compare_and_predict(sweep, command, tmp_path, monkeypatch):
    for name, text in OWN.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    done = sweep("--config-dir", "conf", "learner=first,blended", "dataset=own", "cv.folds=2")
    assert done.returncode == 0, done.stderr
    assert "the model was not saved" in done.stdout
    results = pd.read_csv(command("compare", "runs=sweep", "resamples=5") / "results.csv")
    assert (results.learner.tolist(), set(results.dataset)) == (["first", "blended blend"], {"own"})
    assert results.bag_auc.min() > 0.9
    monkeypatch.syspath_prepend(tmp_path)
    given = ("model=sweep/1/model.safetensors", "dataset=own", "+modules.aggregator._target_=mine.Blend")
    new = command("predict", "--config-dir", "conf", *given, folder="new")
    del sys.modules["mine"]
    assert json.loads((new / "metrics.json").read_text())["bag_auc"] > 0.9


def test_jobs_are_dealt_over_the_gpus(command, table, monkeypatch):
    import torch

    asked = []
    monkeypatch.setattr("milgpu.runtime.device.count_gpus", lambda: 2)
    monkeypatch.setattr("milgpu.runtime.device.device_of_job", lambda number: torch.device("cuda", number % 2))
    monkeypatch.setattr("milgpu.runtime.device.resolve_device", lambda name: asked.append(name) or torch.device("cpu"))
    command("train", "-m", *FILE, "learner=sil_logistic", "learner.C=1,2,3", "resamples=0")
    assert [name for name in asked if isinstance(name, str)] == ["cuda:0", "cuda:1", "cuda:0"]


def test_more_processes_than_gpus_are_refused(command, table, monkeypatch):
    monkeypatch.setattr("milgpu.runtime.device.count_gpus", lambda: 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(SystemExit, match="4 processes need a GPU each, but there are 2"):
        command("train", *FILE, "learner=abmil")
