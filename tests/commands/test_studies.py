import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import milgpu
from milgpu.data import GaussianMixture
from milgpu.learners import SIL, CitationKNN, MIEnsemble
from milgpu.studies import cells, sample_complexity
from milgpu.studies.cells import paper_form
from tests.fixtures import add_v2
from tests.helpers import planted

OWN = "+study.datasets.mine={_target_:milgpu.read,path:bags.csv}"


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_the_first_study_keeps_its_cells_and_records_a_failure(command, table, tmp_path, monkeypatch):
    broken = "+study.learners.broken={_target_:milgpu.learners.SIL,C:0}"
    arguments = ("study.tables=[]", OWN, "n_jobs=1")
    with pytest.raises(SystemExit, match="1 of 19 cells failed"):
        command("study", *arguments, broken)
    assert "C must be a positive number" in (tmp_path / "run/report.md").read_text()
    monkeypatch.setattr(cells, "_run", None)  # nothing is left to run
    run = command("study", *arguments)
    results = pd.read_csv(run / "results.csv")
    assert (len(results), summary(run)["failed"], (run / "figure_1.png").exists()) == (18, 0, True)
    rho = stats.spearmanr(results.bag_accuracy, results.instance_accuracy).statistic
    assert summary(run)["mean_rho"] == summary(run)["global_rho"] == pytest.approx(rho)


@pytest.mark.slow
def test_the_cited_learners_join_the_first_study(command, table):
    run = command("study", "study=bag_vs_instance_cited", "study.tables=[]", OWN, "n_jobs=1")
    assert (len(pd.read_csv(run / "results.csv")), summary(run)["failed"]) == (30, 0)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["uci", "uci_mi"])
def test_the_27_configurations(public, tmp_path, source):
    from milgpu.studies.bag_vs_instance import run

    learners = {"ball": milgpu.learners.OptimalBall(), "tld": milgpu.learners.TLDSimple()}
    run(tmp_path, learners, {}, ["adult", "spam", "diabetes", "tictactoe", "transfusion"], source, 200, 100, 0.3, 0, 1)
    sets = pd.read_csv(tmp_path / "correlations.csv").set_index("set")
    assert (len(sets), sets.train_bags["adult 1/10"], sets.test_bags["spam 1/2"]) == (27, 20, 50)


def test_version_1_cells_are_still_taken(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/cells", tmp_path / "cells")
    data = milgpu.Dataset([[[0.0]], [[1.0], [2.0]]], [0, 1])
    (outcome,) = cells.run_cells(tmp_path, [cells.Cell("set", "learner", None, (paper_form(SIL(2.0)), data))], 1)
    assert outcome.figures == {"bags": 2}


def test_version_2_cells_are_still_taken(tmp_path):
    shutil.copytree(add_v2.FOLDER / "cells", tmp_path / "cells")
    (outcome,) = cells.run_cells(tmp_path, [replace(add_v2.cell(), work=None)], 1)
    assert outcome.figures == {"bag_auc": 0.75, "bag_auc_pooled": 0.5}


def test_a_version_1_cells_auc_keeps_apart_from_the_one_within_folds(tmp_path):
    figures = {"bag_auc": 0.6, "bag_auc_mean": 0.7, "bag_accuracy": 0.5, "bag_accuracy_mean": 0.5, "instance_auc": 0.8}
    cell = cells.Cell("set", "learner", dict, (figures,))
    for _ in range(2):  # run, and then read
        assert cells.run_cells(tmp_path, [cell], 1)[0].figures == figures
    path = tmp_path / "cells" / cell.file_name()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 1}))
    expected = {name: value for name, value in figures.items() if name != "bag_auc"} | {"bag_auc_pooled": 0.6}
    assert cells.run_cells(tmp_path, [cell], 1)[0].figures == expected


def test_a_study_runs_the_papers_forms():
    ensemble = paper_form(MIEnsemble(SIL())).estimator
    assert (ensemble.threshold, ensemble.scale) == (None, "standard")
    assert [paper_form(learner).scale for learner in (CitationKNN(), SIL(scale=None))] == ["minmax", None]


@pytest.mark.slow
def test_sample_complexity(command):
    run = command("study", "study=sample_complexity_quick", "study.gammas=[0.1,0.003]", "n_jobs=1")
    assert pd.read_csv(run / "results.csv").blum_kalai_accuracy.between(0.4, 1).all()
    sizes = pd.read_csv(run / "results.csv").pivot(index="gamma", columns="noise", values="examples")
    assert (sizes.loc[0.003] > sizes.loc[0.1]).all()
    assert summary(run)["constant"]["slope"] > summary(run)["varying"]["slope"] > 0
    assert summary(run)["constant"]["slope"] == pytest.approx(np.diff(np.log(sizes.constant))[0] / np.log(0.03))
    assert [sample_complexity.least_sufficient(lambda n, k=k: n >= k, 1000) for k in (2, 37, 1000)] == [2, 37, 1000]
    small, large = (sample_complexity.training_sets(GaussianMixture(), 3, size, 0) for size in (10, 600))
    for part, whole in zip(small, large, strict=True):
        np.testing.assert_array_equal(part, whole[:, :10])


@pytest.mark.slow
def test_the_sival_preset_on_a_small_file_in_its_layout(command, tmp_path, monkeypatch):
    import scipy.io

    from milgpu.data.public.catalogue import SIVAL_CLASSES

    data = planted(2 * 8 * 25, shift=0.0)
    shown = data.bags.index.numpy() // 16
    on_object = np.arange(len(shown)) == np.repeat(data.bags.starts, data.bags.sizes)
    x = np.hstack([data.bags.x.numpy() / 4, 3 * np.eye(25)[shown] * on_object[:, None]])
    ids = [
        [f"room_{SIVAL_CLASSES[c]}_{bag:03}", str(row)]
        for row, (c, bag) in enumerate(zip(shown, data.bags.index.tolist(), strict=True))
    ]
    variables = {"X": x, "y": (shown + 1) * on_object, "instance_ids": np.array(ids, object)}
    scipy.io.savemat(tmp_path / "sival.mat", variables | {"class_names": np.array(SIVAL_CLASSES, object)})
    monkeypatch.setattr("milgpu.data.public.catalogue.local_file", lambda name: tmp_path / "sival.mat")
    small = ("study.candidates=1", "study.folds=2", "study.inner_folds=2", "study.space.gamma.low=0.01")
    run = command("study", "study=sil_vs_mi", *small, "n_jobs=1")
    results = pd.read_csv(run / "results.csv").pivot(index="task", columns="learner", values="instance_auc_pooled")
    assert results.shape == (12, 6)
    assert len({name for task in results.index for name in task.split("/")}) == 24
    assert summary(run)["instance_auc"]["rank"] == pytest.approx(results.rank(axis=1, ascending=False).mean().to_dict())
    assert (run / "instance_accuracy.png").exists()
