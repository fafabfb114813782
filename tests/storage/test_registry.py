import json
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import milgpu
from milgpu import InputError, nn
from milgpu.core import registry
from milgpu.core.segments import bag_max, bag_mean
from milgpu.learners import SIL, Learner, Thresholded
from milgpu.learners.base import with_parameters
from milgpu.storage.fingerprint import fingerprint
from tests.helpers import make, planted

DATA = planted()
PACKAGE = """
import milgpu
from milgpu.learners import Learner

@milgpu.register
class Column(Learner):
    def _fit(self, bags, y):
        self.column_ = 0
    def _score_instances(self, bags):
        return bags.x[:, self.column_]
"""


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    for tag, classes in registry.BY_TAG.items():
        monkeypatch.setitem(registry.BY_TAG, tag, dict(classes))


@dataclass
class Line:
    direction: np.ndarray


@with_parameters
class Difference(Learner):
    factor: float = 1.0

    def _fit(self, bags, y):
        x = bags.x.cpu().numpy()
        positive = np.repeat(y, bags.sizes) == 1
        self.line_ = Line(x[positive].mean(0) - x[~positive].mean(0))

    def _score_instances(self, bags):
        return self.factor * bags.x @ torch.tensor(self.line_.direction).to(bags.device)


@with_parameters
class Renamed(Learner):
    percent: float = 100.0

    def _score_instances(self, bags):
        return self.percent / 100 * bags.x @ torch.tensor(self.coef_).to(bags.device)


def to_percent(parameters, state):
    parameters["percent"] = 100 * parameters.pop("factor")


def to_coef(parameters, state):
    state["coef_"] = state.pop("line_").direction


def scores(model):
    return np.concatenate(model.bag_and_instance_scores(DATA.bags))


def test_a_registered_learner_is_saved_alone_and_inside_wrappers(tmp_path):
    model = Thresholded(milgpu.BagSearchCV(Difference(), [{"factor": -1.0}, {"factor": 2.0}])).fit(
        DATA.bags, DATA.labels
    )
    with pytest.raises(InputError, match=r"is a Difference, .* milgpu\.register"):
        milgpu.save(model, tmp_path / "model")
    milgpu.register(Difference)
    milgpu.register(Line)
    milgpu.save(model, tmp_path / "model")
    loaded = milgpu.load(tmp_path / "model")
    assert loaded.estimator_.factor == 2.0
    np.testing.assert_array_equal(scores(loaded), scores(model))
    del registry.BY_TAG["learner"]["user.Difference"]
    with pytest.raises(InputError, match="'Difference', which is not registered here; first import"):
        milgpu.load(tmp_path / "model")


def test_a_file_gets_the_migrations_that_came_after_it(tmp_path):
    milgpu.register(Difference)
    milgpu.register(Line)
    old = Difference(factor=0.5).fit(DATA.bags, DATA.labels)
    milgpu.save(old, tmp_path / "first")
    del registry.BY_TAG["learner"]["user.Difference"]
    milgpu.register(Renamed, name="Difference", migrations=[to_percent, to_coef])
    migrated = milgpu.load(tmp_path / "first")
    assert (type(migrated), migrated.percent) == (Renamed, 50)
    milgpu.save(migrated, tmp_path / "third")
    for model in (migrated, milgpu.load(tmp_path / "third")):
        np.testing.assert_array_equal(scores(model), scores(old))
    milgpu.register(Renamed, name="Difference", migrations=[to_percent])
    with pytest.raises(InputError, match="has version 3, and the class here reads up to 2"):
        milgpu.load(tmp_path / "third")


def test_a_users_name_never_takes_the_place_of_another(tmp_path):
    milgpu.register(Difference, name="SIL")
    milgpu.save(SIL().fit(DATA.bags, DATA.labels), tmp_path / "model")
    assert type(milgpu.load(tmp_path / "model")) is SIL
    with pytest.raises(InputError, match=r"is registered as 'user\.SIL' already"):
        milgpu.register(Renamed, name="SIL")
    with pytest.raises(InputError, match="register takes the class"):
        milgpu.register(Difference())


def test_loading_knows_the_records_and_aggregators_by_the_names_that_files_hold():
    records = (
        "AutoScaler CovariateScaler Division Forest Hazards Kernel KernelExpansion Layer MultiLabel Neighbours "
        "Predictor Ranges Regression RobustScaler Scaler Schema SupportVectors Survival TrainingBags"
    )
    aggregators = "logsumexp max mean noisy_or softmax topk"
    script = f"""
from milgpu import load
from milgpu.core.registry import BY_TAG
assert set(BY_TAG["record"]) >= set({records.split()})
assert set(BY_TAG["aggregator"]) >= set({aggregators.split()})
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_neither_a_file_nor_a_fingerprint_says_where_a_class_lives(tmp_path, monkeypatch):
    models = [Thresholded(SIL()), make("Net", aggregator=nn.TopKAggregator(2))]
    models = [model.fit(DATA.bags, DATA.labels) for model in models]

    def stored():
        for index, model in enumerate(models):
            milgpu.save(model, tmp_path / str(index))
        return [path.read_bytes() for path in sorted(tmp_path.iterdir())], fingerprint(models, DATA)

    before = stored()
    for classes in registry.BY_TAG.values():
        for name, kind in classes.items():
            if not name.startswith(registry.USER_PREFIX):
                monkeypatch.setattr(kind, "__module__", "milgpu.elsewhere")
    assert stored() == before
    np.testing.assert_array_equal(scores(milgpu.load(tmp_path / "0")), scores(models[0]))


def test_a_class_is_a_users_because_of_how_it_is_registered(monkeypatch):
    monkeypatch.setattr(Line, "__module__", "milgpu.plugins")
    milgpu.register(Line)
    assert registry.stored_name(Line) == ("record", "user.Line")


def test_a_registered_aggregator_need_not_be_given_again(tmp_path):
    @milgpu.register
    class Mixture(nn.Aggregator):
        def __init__(self, share, scale=1.0):
            super().__init__()
            self.share = torch.nn.Parameter(torch.tensor(share))
            self.scale = scale
            self.derived = 2 * scale

        def aggregate(self, s, bags):
            return self.share * bag_max(s, bags) + (1 - self.share) * bag_mean(s, bags)

    model = make("Net", aggregator=Mixture(0.8), epochs=2).fit(DATA.bags, DATA.labels)
    milgpu.save(model, tmp_path / "model")
    np.testing.assert_array_equal(scores(milgpu.load(tmp_path / "model")), scores(model))
    del model.aggregator.scale
    with pytest.raises(InputError, match="does not keep its argument 'scale'"):
        milgpu.save(model, tmp_path / "model")


def test_predict_imports_the_modules_that_it_is_told_to(command, tmp_path, monkeypatch):
    (tmp_path / "my_learners.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "conf/learner").mkdir(parents=True)
    (tmp_path / "conf/learner/column.yaml").write_text("_target_: my_learners.Column\n")
    run = command("train", "--config-dir", "conf", "learner=column", "dataset=gaussian", "cv.folds=2")
    del sys.modules["my_learners"], registry.BY_TAG["learner"]["user.Column"]
    predict = ("predict", f"model={run / 'model.safetensors'}", "dataset=gaussian")
    for more, message in (((), r"'imports=\[MODULE\]'"), (("imports=[absent]",), "cannot import absent")):
        with pytest.raises(SystemExit, match=message):
            command(*predict, *more, folder="new")
    new = command(*predict, "imports=[my_learners]", folder="new")
    trained, predicted = (json.loads((folder / "metrics.json").read_text()) for folder in (run, new))
    assert predicted["bag_auc"] == pytest.approx(trained["bag_auc_mean"], abs=0.01)
    del sys.modules["my_learners"]
