"""Each target from a table through `train`, `predict` and `compare`, and through a kill and two processes."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score, roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import milgpu
from milgpu.runtime import processes
from milgpu.storage import checkpoints
from milgpu.training.trainer import Trainer
from tests.helpers import auc_within_folds, each, make, with_target

ROOT = Path(__file__).parents[2]
FILE = ("dataset=file", "dataset.path=bags.csv")
OPTIONS = {
    "classes": ["dataset.label=y"],
    "multilabel": ["dataset.label=[y0,y1,y2]"],
    "regression": ["dataset.label=y", "dataset.target=regression"],
    "survival": ["dataset.time=time", "dataset.event=event"],
}
EVERY = [(target, {}) for target in OPTIONS] + [("survival", {"survival_loss": "hazards"})]


def write(target, path):
    """Two bags, with one label, for each patient."""
    data = with_target(target, 30)[np.arange(60) // 2]
    owner = data.bags.index.numpy()
    labels = pd.DataFrame(data.labels[owner])
    labels = (
        labels
        if target == "survival"
        else labels.add_prefix("y").rename(columns={"y0": "y0" if data.labels.ndim > 1 else "y"})
    )
    noise = np.random.default_rng(0).normal(0, 1.0, data.bags.x.shape)
    table = pd.DataFrame(data.bags.x.numpy() + noise, columns=list("pqr"))
    table = table.assign(bag=[f"b{n}" for n in owner], patient=owner // 2, age=owner // 2 % 7, u=table.index, v=0)
    pd.concat([table, labels], axis=1).to_csv(path, index=False)
    return table


def by_hand(target, table):
    if target == "regression":
        return r2_score(table.label, table.score)
    if target == "survival":
        c_index = pytest.importorskip("sksurv.metrics").concordance_index_censored
        return np.mean([c_index(own.event == 1, own.time, own.score)[0] for _, own in table.groupby("fold")])
    if target == "classes":
        return np.mean([auc_within_folds(table.label == name, table[f"score_{name}"], table.fold) for name in "abc"])
    known = [table[[f"label_y{k}", f"score_y{k}", "fold"]].dropna() for k in range(3)]
    return np.mean([auc_within_folds(*(own[name] for name in own)) for own in known])


@pytest.mark.parametrize("target", each(OPTIONS, quick=["multilabel", "survival"]))
def test_train_predict_and_compare(command, tmp_path, target, capsys):
    table = write(target, tmp_path / "bags.csv")
    own = (*FILE, *OPTIONS[target], "dataset.covariates=age", "dataset.coords=[u,v]", "cv.folds=3", "learner=milr")
    own += ("heatmaps=2", "resamples=30")
    run = command("train", *own, "search=random", "search.candidates=2", "search.folds=2", folder="runs/0")
    metric = {"regression": "r2", "survival": "c_index"}.get(target, "auc")
    metrics = json.loads((run / "metrics.json").read_text())
    for level, name in {"bag": "bags.csv", "group": "by_group.csv"}.items():
        assert metrics[f"{level}_{metric}"] == pytest.approx(by_hand(target, pd.read_csv(run / name)))
    bags = pd.read_csv(run / "bags.csv")
    score = bags.filter(like="score").columns[-1]
    np.testing.assert_allclose(
        pd.read_csv(run / "by_group.csv").sort_values("group")[score], bags[score].groupby(bags.index // 2).mean()
    )
    events = EventAccumulator(str(run)).Reload().Tags()
    assert f"evaluation/bag_{metric}" in events["scalars"]
    plots = {"regression": ["true_and_predicted"], "survival": ["kaplan_meier"]}.get(target, ["reliability"])
    assert events["images"] == [path.stem for path in run.glob("*.png") if path.stem != "search"] == plots
    if target == "survival":
        assert "events among 60 bags" in capsys.readouterr().out
        assert json.loads((run / "run.json").read_text())["log_rank"]["p_value"] < 0.05

    command("train", *own, "dataset.merge_groups=true", folder="runs/1")
    results = pd.read_csv(command("compare", "runs=runs", "resamples=30", folder="report") / "results.csv")
    assert (results[f"bag_{metric}_low"] < results[f"bag_{metric}"])[results[f"bag_{metric}"] < 1].all()
    assert (results[f"bag_{metric}_high"] >= results[f"bag_{metric}"]).all()

    table[table.patient == 0].to_csv(tmp_path / "new.csv", index=False)
    new = command("predict", "dataset=file", "dataset.path=new.csv", "model=runs/1/model.safetensors", folder="new")
    model = milgpu.load(tmp_path / "runs/1/model.safetensors")
    expected = model.decision_function(milgpu.read(tmp_path / "bags.csv", like=model).bags)[0]
    assert pd.read_csv(new / "bags.csv")[score].tolist() == pytest.approx([np.ravel(expected)[-1]])
    assert sorted(os.listdir(new / "slides")) == ["b0.csv", "b0.png", "b1.csv", "b1.png"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["learner=dd"], "DD does not take target=regression; use auto, boosted_trees, summary_svm, sil"),
        (["metric=bag_f1"], "metric=bag_f1 does not suit target=regression; choose from bag_r2"),
        (["threshold=bags"], "a threshold separates two classes"),
        (["learner.landmarks=10"], "landmarks are for classes"),
    ],
)
def test_what_does_not_suit_the_target_is_one_line(command, tmp_path, words, message):
    write("regression", tmp_path / "bags.csv")
    with pytest.raises(SystemExit, match=message):
        command("train", *FILE, *OPTIONS["regression"], "cv.folds=2", *words)


@pytest.mark.parametrize("max_instances", [None, 10], ids=["stack", "loop"])
@pytest.mark.parametrize(("target", "settings"), each(EVERY, quick=["survival"]))
def test_a_stopped_run_ends_as_an_unbroken_one(target, settings, max_instances, tmp_path, monkeypatch):
    data = with_target(target)
    learner = make("ABMIL", epochs=3, dropout=0.2, max_instances=max_instances, device="cpu", **settings)
    unbroken = milgpu.cross_validate(learner, data, 2).pooled("instance")[1]
    epochs = []
    batches = Trainer.batches

    def counted(self):
        epochs.append(len(self.history))
        if len(epochs) == 5:
            raise KeyboardInterrupt
        return batches(self)

    monkeypatch.setattr(Trainer, "batches", counted)
    with pytest.raises(KeyboardInterrupt), checkpoints.keeping(tmp_path, every=0):
        milgpu.cross_validate(learner, data, 2)
    with checkpoints.keeping(tmp_path, every=0):
        np.testing.assert_allclose(milgpu.cross_validate(learner, data, 2).pooled("instance")[1], unbroken, atol=1e-9)
    assert len(epochs) < 5 + 6


TWO_RANKS = """
import numpy as np, torch
from milgpu.runtime import processes
from tests.commands.test_targets import scores_of_every_target
with processes.joined(torch.device("cpu")):
    np.save(f"{processes.rank()}.npy", scores_of_every_target())
"""


def scores_of_every_target():
    scores = []
    for target, settings in EVERY:
        data = with_target(target, 25)
        bags = data.bags.with_covariates(np.arange(25.0) % 3)
        model = make("CLAM", epochs=2, batch_size=5, device="cpu", **settings).fit(bags, data.labels)
        scores += [model.instance_scores(bags).ravel(), model.history_.ravel()]
    torch.manual_seed(processes.rank())  # each process builds another encoder, and the first one's must count
    data = with_target("survival", 25)
    model = make("ABMIL", encoder=torch.nn.Linear(3, 4), epochs=2, device="cpu").fit(data.bags, data.labels)
    return np.concatenate([*scores, model.instance_scores(data.bags)])


@pytest.mark.slow
def test_two_ranks_match_one_process(tmp_path):
    (tmp_path / "job.py").write_text(TWO_RANKS)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {port} job.py"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    words = [sys.executable, "-m", "torch.distributed.run", *launch.split()]
    done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        np.testing.assert_allclose(np.load(tmp_path / f"{rank}.npy"), scores_of_every_target(), atol=1e-6)


def test_each_label_has_its_own_auc_printed(command, tmp_path, capsys):
    write("multilabel", tmp_path / "bags.csv")
    run = command("train", *FILE, *OPTIONS["multilabel"], "learner=milr", "cv.folds=3", "resamples=0")
    own = pd.read_csv(run / "bags.csv")[["label_y1", "score_y1"]].dropna()
    expected = ["y1", f"{own.label_y1.sum():g}", f"{roc_auc_score(own.label_y1, own.score_y1):.3f}"]
    assert expected in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_a_test_file_with_a_new_class_is_refused_before_the_fit(command, tmp_path, monkeypatch):
    write("classes", tmp_path / "bags.csv")
    pd.read_csv("bags.csv").replace({"y": {"c": "d"}}).to_csv("test.csv", index=False)
    monkeypatch.setattr("milgpu.evaluation.validation.fit_on", lambda *_: pytest.fail("it was fitted"))
    with pytest.raises(SystemExit, match="the bag label 'd' is not one of the classes"):
        command("train", *FILE, *OPTIONS["classes"], "dataset.test_path=test.csv")
