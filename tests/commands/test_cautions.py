"""A run says when its predictions are of no use, and what to try."""

import numpy as np
import pytest

from milgpu import BagSearchCV
from milgpu.evaluation.cautions import cautions
from milgpu.evaluation.results import Fold, Result
from milgpu.learners import SIL, Thresholded
from tests.helpers import planted


def test_a_run_without_cuts_explains_its_accuracy_and_the_remedy_works(command, capsys):
    command("train", "learner=sil", "cv.folds=3", "threshold=none", "resamples=0")
    assert "of 178 bags, but only 89 have it" in (printed := capsys.readouterr().out)
    assert "threshold=auto" in printed
    command("train", "learner=sil", "cv.folds=3", "threshold=auto", "resamples=0")
    assert "warning" not in capsys.readouterr().out


def test_a_learner_has_cuts_unless_it_is_told_not_to():
    sets_threshold = pytest.importorskip("milgpu.cli.reporting").sets_threshold
    assert all(map(sets_threshold, (SIL(), BagSearchCV(SIL(), 2), Thresholded(SIL(threshold=None)))))
    assert not any(map(sets_threshold, (SIL(threshold=None), BagSearchCV(SIL(threshold=None), 2))))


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
    assert not any("threshold=" in caution for caution in cautions(result, is_thresholded=True))
