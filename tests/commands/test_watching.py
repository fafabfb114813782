"""What TensorBoard shows while networks train."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from milgpu.training.trainer import Trainer
from tests.helpers import planted

accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
TRAIN = ("learner=clam", "learner.hidden=[8]", "learner.epochs=4", "learner.lr=0.02", "cv.folds=2", "resamples=0")
TRAIN += ("dataset=file", "dataset.path=bags.csv", "device=cpu")


@pytest.fixture(autouse=True)
def table(command, tmp_path, monkeypatch):
    monkeypatch.setattr("milgpu.report.watching.GRACE", 1e9)
    data = planted(40, shift=1.0)
    table = pd.DataFrame(data.bags.x.numpy(), columns=list("pqr"))
    table = table.assign(bag=data.bags.index, label=data.labels[data.bags.index], instance_label=data.instance_labels)
    table.to_csv(tmp_path / "bags.csv", index=False)
    return table


def events_of(run):
    return accumulator.EventAccumulator(str(run), {"scalars": 0, "tensors": 0, "histograms": 0}).Reload()


def curves(run):
    events = events_of(run)
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_each_fold_is_measured_at_both_levels_in_every_epoch(command):
    run = command("train", *TRAIN)
    found = curves(run)
    for name in ("learning_rate", "gradient_norm", "loss/bag", "loss/clustering", "held_out/instance_auc"):
        assert [step for step, _ in found[f"{name}/fold_1"]] == [0, 1, 2, 3]
    for level in ("bag", "instance"):
        rows = pd.read_csv(run / f"{level}s.csv").query("fold == 1")
        for name, metric in (("auc", roc_auc_score), ("average_precision", average_precision_score)):
            assert found[f"held_out/{level}_{name}/fold_1"][-1][1] == pytest.approx(metric(rows.label, rows.score))
    by_bag = rows.groupby("bag_id").attention
    spread = by_bag.apply(lambda a: np.exp(-a @ np.log(a)) / len(a)).mean()
    assert found["held_out/attention_spread/fold_1"][-1][1] == pytest.approx(spread, rel=1e-4)
    assert len(found["training/bag_auc/final"]) == 4
    assert [tag for tag in found if "cuts" in tag and not tag.startswith("loss/training")] == []
    events = events_of(run)
    assert [point.step for point in events.Tensors("pr/held_out/instance/fold_0")] == [0, 1, 2, 3]
    assert events.Histograms("log2_attention_over_even/fold_1")[-1].histogram_value.num == len(rows)


def test_validation_bags_come_first_and_a_test_set_is_never_looked_at(command, table, tmp_path):
    found = curves(command("train", *TRAIN, "learner.validation=0.3"))
    assert {"validation/bag_auc/fold_0", "validation/instance_auc/final"} <= found.keys()
    table.assign(split=np.where(table.bag < 28, "train", "test")).to_csv(tmp_path / "bags.csv", index=False)
    with_test = curves(command("train", *TRAIN, "dataset.split=split", folder="split"))
    assert "training/bag_auc" in with_test
    assert [tag for tag in (*found, *with_test) if tag.startswith("held_out")] == []


def test_neither_instance_labels_nor_the_time_for_watching_reach_the_model(command, table, tmp_path, monkeypatch):
    options = (*TRAIN, "learner.validation=0.3", "learner.monitor=bag_auc")
    first = command("train", *options)
    table.assign(instance_label=table.label - table.instance_label).to_csv(tmp_path / "bags.csv", index=False)
    monkeypatch.setattr("milgpu.report.watching.GRACE", -1e9)
    second = command("train", *options, folder="second")
    assert [step for step, _ in curves(second)["validation/instance_auc/fold_0"]] == [0, 3]
    assert len(curves(second)["validation/bag_auc/fold_0"]) == 4
    for name in ("bags.csv", "instances.csv"):
        np.testing.assert_array_equal(*(pd.read_csv(run / name).score for run in (first, second)))


@pytest.mark.parametrize("seconds", [0, 1000], ids=["resumed", "begun again"])
def test_a_killed_run_has_its_settings_and_repeats_no_step(command, tmp_path, monkeypatch, seconds):
    options = (*TRAIN, f"checkpoint_seconds={seconds}")
    expected = curves(command("train", *options, folder="unbroken"))
    batches = Trainer.batches

    def killed(trainer):
        if len(trainer.history) == 3:
            raise KeyboardInterrupt
        return batches(trainer)

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)):  # noqa: PT012
        patch.setattr(Trainer, "batches", killed)
        command("train", *options)
    assert b"clam" in events_of(tmp_path / "run").PluginTagToContent("hparams")["_hparams_/session_start_info"]
    found = curves(command("train", *options))
    assert found.keys() == expected.keys()
    for tag, points in expected.items():
        np.testing.assert_allclose(found[tag], points, atol=1e-5, err_msg=tag)


def test_a_run_that_was_moved_aside_does_not_show(command):
    from tensorboard.backend.event_processing.io_wrapper import GetLogdirSubdirectories

    command("train", *TRAIN)
    run = command("train", *TRAIN)
    assert list(GetLogdirSubdirectories(str(run))) == [str(run)]
    assert len(list(run.glob("earlier_runs/1/events.out.*"))) == 1
