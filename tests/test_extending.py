"""The batched learner and the pooling of the manual's page on extending, in a package outside the checkout."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import milgpu
from tests.helpers import SMALL, planted, with_target

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/extending.md").read_text()
DATA = planted(40)


def example(language, containing):
    (block,) = [own for own in re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL) if containing in own]
    return block


RIDGE = example("python", "class RidgeSIL")
POOLING = example("python", "class SoftmaxPooling")


def defined(source, name):
    names = {}
    exec(source, names)
    return names[name]


@pytest.mark.parametrize(("source", "most_lines"), [(RIDGE, 40), (POOLING, 25)], ids=["ridge", "pooling"])
def test_an_example_is_short_and_uses_no_private_name(source, most_lines):
    assert len(source.splitlines()) <= most_lines
    assert set(re.findall(r"\b_\w+", source)) <= {"__init__"}


@pytest.mark.usefixtures("each_device")
def test_the_batched_learner_is_ridge_regression_and_a_search_is_one_batch(monkeypatch):
    kind = defined(RIDGE, "RidgeSIL")
    fit_batch, sizes = kind.fit_batch, []
    monkeypatch.setattr(kind, "fit_batch", lambda *given: sizes.append(len(given[2])) or fit_batch(*given))
    weights = 1.0 + np.arange(40) % 3
    search = milgpu.BagSearchCV(kind(scale=None, threshold=None), cv=3).fit(DATA.bags, DATA.labels, weights)
    assert sizes == [4 * 3, 1]

    x = np.column_stack([DATA.bags.x.double().numpy(), np.ones(DATA.bags.n_instances)])
    peer = Ridge(search.best_params_["alpha"], fit_intercept=False)
    peer.fit(x, (2 * DATA.labels - 1).repeat(DATA.bags.sizes), weights.repeat(DATA.bags.sizes))
    np.testing.assert_allclose(search.instance_scores(DATA.bags), peer.predict(x), atol=1e-9)


@pytest.mark.parametrize("target", ["classes", "multilabel"])
def test_the_batched_learner_takes_more_classes_and_several_labels(target):
    result = milgpu.cross_validate(defined(RIDGE, "RidgeSIL")(), with_target(target), 2)
    assert result.metrics["bag_auc"] > 0.95


@pytest.mark.parametrize(
    ("target", "metric"),
    [("classes", "bag_auc"), ("multilabel", "bag_auc"), ("regression", "bag_r2"), ("survival", "bag_c_index")],
)
def test_the_pooling_learns_every_target(target, metric):
    learner = defined(POOLING, "SoftmaxPooling")(**SMALL | {"epochs": 40, "validation": 0})
    assert milgpu.cross_validate(learner, with_target(target), 2).metrics[metric] > 0.8


@pytest.mark.slow
def test_both_are_searched_swept_saved_and_loaded_from_a_package(tmp_path):
    pytest.importorskip("hydra")
    (tmp_path / "my_mil").mkdir()
    (tmp_path / "my_mil/ridge.py").write_text(RIDGE)
    (tmp_path / "my_mil/pooling.py").write_text(POOLING)
    commands = example("bash", "my_conf")
    commands += """
python -m milgpu.train --config-dir my_conf -m learner=ridge_sil learner.alpha=1,100 hydra.sweep.dir=ridges
python -m milgpu.train --config-dir my_conf learner=softmax_pooling learner.epochs=2 search=random \
    search.candidates=2 search.folds=2 cv.folds=2 hydra.run.dir=pooling
python -m milgpu.predict model=ridge/model.safetensors dataset=digits 'imports=[my_mil.ridge]' hydra.run.dir=new
"""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PATH": path}
    done = subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    for run in ("ridge", "ridges/0", "ridges/1", "sweep/0", "sweep/1", "new"):
        assert json.loads((tmp_path / run / "metrics.json").read_text())["bag_auc"] > 0.7, run
    defined(POOLING, "SoftmaxPooling")
    assert [milgpu.load(tmp_path / f"sweep/{job}/model.safetensors").r for job in (0, 1)] == [1, 10]
    assert milgpu.load(tmp_path / "pooling/model.safetensors").lr != 5e-4
    assert len(pd.read_csv(tmp_path / "new/bags.csv")) == 178
