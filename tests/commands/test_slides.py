import json

import matplotlib.image
import pandas as pd
import pytest

from benchmarks.slides import write_slides

TRAIN = (
    "learner=abmil",
    "learner.hidden=[16]",
    "learner.lr=0.02",
    "learner.dropout=0",
    "learner.epochs=15",
    "dataset=slides",
)
SOURCE = ("dataset.path=slides", "dataset.labels=slides/labels.csv")


def predict(command, run, slides):
    for path in (run.parent / "slides").rglob("slide_*"):
        if path.stem not in slides:
            path.unlink()
    return command("predict", f"model={run}/model.safetensors", "dataset=slides", "dataset.path=slides", folder="new")


def test_a_heat_map_shows_the_planted_region(command, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    regions = write_slides(tmp_path / "slides", count=16, side=16, features=8)
    run = command("train", *TRAIN, *SOURCE, "dataset.positive=tumour", "learner.validation=0.2", "cv.folds=2")
    assert len(EventAccumulator(str(run)).Reload().Scalars("loss/validation/fold_1")) > 5
    assert not (run / "checkpoints").exists()
    out = predict(command, run, ["slide_000", "slide_001"])
    patches = pd.read_csv(out / "slides/slide_001.csv")
    assert list(patches) == ["x", "y", "score", "prediction", "attention"]
    assert patches.score[regions["slide_001"]].mean() > patches.score[~regions["slide_001"]].quantile(0.95)
    everything = pd.read_csv(out / "instances.csv").query("bag_id == 'slide_001'").reset_index()
    pd.testing.assert_frame_equal(everything[list(patches)], patches)
    assert matplotlib.image.imread(out / "slides/slide_001.png").std() > 0.1


def test_given_splits_and_three_classes(command, tmp_path):
    write_slides(tmp_path / "slides", count=12, side=4, features=8)
    table = pd.read_csv(tmp_path / "slides/labels.csv").drop(columns="case_id")
    table.assign(label=list("abc") * 4, split=["train"] * 6 + ["val"] * 3 + ["test"] * 3).to_csv("slides/labels.csv")
    run = command("train", *TRAIN, *SOURCE)
    bags = pd.read_csv(run / "bags.csv")
    assert bags.bag_id.tolist() == table.slide_id[9:].tolist()
    assert ("score_" + bags.prediction == bags[["score_a", "score_b", "score_c"]].idxmax(axis=1)).all()
    assert json.loads((run / "metrics.json").read_text())["bag_accuracy"] == (bags.label == bags.prediction).mean()
    out = predict(command, run, bags.bag_id.tolist())
    assert pd.read_csv(out / "bags.csv").score.tolist() == pytest.approx(bags.score.tolist(), abs=1e-4)
