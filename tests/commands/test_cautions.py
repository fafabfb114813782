"""A run says when its predictions are of no use, and what to try."""

import numpy as np
import pytest

from milgpu.evaluation.cautions import cautions
from milgpu.evaluation.results import Fold, Result
from tests.helpers import planted


def test_the_readmes_command_explains_its_accuracy_and_the_remedy_works(command, capsys):
    command("train", "learner=sil", "cv.folds=3")
    assert "of the bags are predicted as 1, and 50% are so" in (printed := capsys.readouterr().out)
    assert "threshold=bags" in printed
    command("train", "learner=sil", "cv.folds=3", "threshold=bags")
    assert "warning" not in capsys.readouterr().out


def test_predict_says_when_a_model_ranks_worse_than_chance(command, table, tmp_path, capsys):
    command("train", "dataset=file", "dataset.path=bags.csv", "cv.folds=2", folder="trained")
    swapped = table.bag_label.map({"active": "inactive", "inactive": "active"})
    table.assign(bag_label=swapped).drop(columns="instance_label").to_csv(tmp_path / "new.csv", index=False)
    command("predict", "dataset=file", "dataset.path=new.csv", "model=trained/model.safetensors")
    assert "warning: the model ranks bags worse than chance (AUC 0.0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("positives", "predicted", "expected"),
    [(50, 50, 0), (50, 70, 0), (50, 95, 1), (50, 0, 1), (4, 3, 0), (4, 0, 1), (100, 100, 0)],
)
def test_one_class_is_no_fault_where_the_bags_are_so(positives, predicted, expected):
    truth = {"bag": 1 * (np.arange(100) < positives), "instance": np.array([-1])}
    scores = {"bag": predicted - np.arange(100.0), "instance": np.zeros(1)}
    result = Result(planted(), np.arange(2), [Fold(np.arange(100), scores, truth)])
    assert len(cautions(result)) == expected
    assert not any("threshold=bags" in caution for caution in cautions(result, is_thresholded=True))
