"""Probabilities, intervals, fold models, importance, and a comparison for a paper, through the commands."""

import json
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import log_loss

import milgpu
from milgpu.evaluation import validation
from milgpu.evaluation.out_of_fold import CROSS_VALIDATED
from tests.helpers import planted

FILE = ("dataset=file", "dataset.path=bags.csv")
TRAIN = ("train", *FILE, "cv.folds=3")


def read(folder, name):
    return json.loads((folder / name).read_text())


@pytest.mark.slow
def test_auto_reports_everything(command, table, capsys):
    run = command(*TRAIN, "learner=auto", "learner.effort=quick", "importance=true", "metric=bag_log_loss")
    bags = pd.read_csv(run / "bags.csv")
    expected = log_loss(bags.label == "active", bags.probability)
    assert read(run, "metrics.json")["bag_log_loss"] == pytest.approx(expected)
    low, high = read(run, "run.json")["intervals"]["bag_log_loss"]
    assert low < expected < high
    assert pd.read_csv(run / "importance.csv").feature.tolist()[2] == "r"
    leaderboard = pd.read_csv(run / "leaderboard.csv")
    assert leaderboard.weight.sum() == pytest.approx(1)
    shown = capsys.readouterr().out
    assert all(words in shown for words in (leaderboard.member[0], "95% interval", "worsens bag_log_loss by"))
    assert all((run / f"{name}.png").exists() for name in ("reliability", "importance"))
    assert not (run / "fold_models").exists()
    command(*TRAIN, "resamples=0")
    assert not any((run / name).exists() for name in ("leaderboard.csv", "importance.csv", "reliability.png"))


@pytest.mark.slow
def test_a_metric_of_probabilities_needs_them(command, table):
    with pytest.raises(SystemExit, match="no probabilities to measure; use calibration=sigmoid"):
        command(*TRAIN, "metric=bag_brier")
    search = ("search=random", "search.candidates=2", "search.folds=2", "calibration.cv=2")
    assert read(command(*TRAIN, "metric=bag_brier", "calibration=sigmoid", *search), "metrics.json")["bag_brier"] < 0.25


def test_fold_models_give_the_held_out_scores_and_predict_averages_them(command, table, tmp_path):
    run = command(*TRAIN, "learner=milr", "cv.keep_models=true")
    held_out = pd.read_csv(run / "bags.csv")
    paths = sorted((run / "fold_models").iterdir())
    data = milgpu.read("bags.csv")
    scores = np.array([milgpu.load(path).decision_function(data.bags) for path in paths])
    np.testing.assert_allclose(held_out.score, scores[held_out.fold, np.arange(24)], atol=1e-6)
    two = command("predict", *FILE, f"model=[{paths[0]},{paths[1]}]", folder="two")
    np.testing.assert_allclose(pd.read_csv(two / "bags.csv").score, scores[:2].mean(0), atol=1e-6)

    with pytest.raises(SystemExit, match="fold_modles"):
        command("predict", *FILE, "model=run/fold_modles")
    (run / "model.safetensors").unlink()  # as if the last fit had been killed
    command("predict", *FILE, "model=run/fold_models", "importance=true")  # into the training folder
    np.testing.assert_allclose(pd.read_csv(run / "bags.csv").score, scores.mean(0), atol=1e-6)
    assert len(list((run / "earlier_runs/1/fold_models").iterdir())) == len(list((run / "fold_models").iterdir())) == 3


@pytest.mark.slow
def test_a_resumed_run_keeps_the_models_of_its_finished_folds(command, table, monkeypatch, capsys):
    answers = validation._scores_of_fold
    calls = []

    def dying(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise milgpu.InputError("killed")
        return answers(*arguments)

    monkeypatch.setattr(validation, "_scores_of_fold", dying)
    with pytest.raises(SystemExit, match="killed"):
        command(*TRAIN, "cv.keep_models=true")
    resumed = command(*TRAIN, "cv.keep_models=true")
    assert len(calls) == 4
    whole = command(*TRAIN, "cv.keep_models=true", folder="whole")
    bags = milgpu.read("bags.csv").bags
    for fold in range(3):
        scores = (
            milgpu.load(run / f"fold_models/fold_{fold}.safetensors").decision_function(bags)
            for run in (resumed, whole)
        )
        np.testing.assert_allclose(*scores, atol=1e-2)


def write_patients(name):
    data = planted(90, shift=1.2)
    owner = data.bags.index.numpy()
    frame = pd.DataFrame(data.bags.x.numpy(), columns=list("pqr"))
    frame = frame.assign(bag=owner, bag_label=data.labels[owner], patient=owner // 6 * 2 + owner % 2, age=owner % 7)
    frame.to_csv(name, index=False)


def test_differences_are_a_paired_bootstrap_of_whole_groups(command, tmp_path, capsys):
    write_patients("R&D_5%.csv")
    train = ("train", "dataset=file", "dataset.path='R&D_5%.csv'", "dataset.group=patient", "cv.folds=3")
    ours = command(*train, "learner=milr", "dataset.covariates=[age]", folder="runs/a")
    theirs = command(*train, "learner=milr", "dataset.ignore=[age,p]", "calibration=sigmoid", folder="runs/b")
    out = command("compare", "runs=runs", "reference=runs/b", "measures=[accuracy,log_loss]")

    a, b = (pd.read_csv(run / "bags.csv") for run in (ours, theirs))
    gain = ((a.prediction == a.label) * 1.0 - (b.prediction == b.label)).groupby(a.group).mean()
    expected = stats.t.interval(0.95, len(gain) - 1, gain.mean(), np.sqrt(CROSS_VALIDATED) * stats.sem(gain))
    row = pd.read_csv(out / "differences.csv").set_index("metric").loc["bag_accuracy"]
    assert (row.learner, row.reference) == ("milr", "milr calibration=sigmoid")
    assert row.difference == pytest.approx(gain.mean())
    assert (row.low, row.high) == pytest.approx(expected, abs=0.01)

    results = pd.read_csv(out / "results.csv")
    for metric in ("bag_log_loss", "group_accuracy"):
        ends = results[[f"{metric}_low", f"{metric}_high"]].to_numpy()[0]
        assert ends == pytest.approx(read(ours, "run.json")["intervals"][metric])
    assert results.seconds.tolist() == [read(run, "run.json")["seconds"] for run in (ours, theirs)]
    assert "90 in 30 groups" in capsys.readouterr().out

    latex = (out / "tables.tex").read_text()
    assert r"R\&D\_5\%.csv" in latex
    assert f"{row.difference:+.3f}" in latex
    assert "A ranking needs" not in (out / "report.html").read_text()
    assert (out / "report_figures/bag_accuracy_difference.pdf").read_bytes().startswith(b"%PDF")
    drawn = ElementTree.parse(out / "report_figures/bag_accuracy.svg")
    assert not drawn.findall(".//{*}image")
    with pytest.raises(SystemExit, match=r"reference must be .* 'milr', 'milr calibration=sigmoid'"):
        command("compare", "runs=runs", "reference=sil")


@pytest.mark.slow
def test_runs_without_probabilities_are_named_and_equal_runs_do_not_differ(command, table, capsys):
    for folder, *settings in [("a", "learner=milr"), ("b", "learner=milr", "learner.max_iter=999"), ("c",)]:
        command(*TRAIN, *settings, "resamples=0", folder=f"runs/{folder}")
    out = command("compare", "runs=runs", "measures=brier", "reference=runs/a", "seed=null", "resamples=20")
    assert "no probabilities from sil;" in capsys.readouterr().out
    assert pd.read_csv(out / "differences.csv")[["low", "high"]].to_numpy().tolist() == [[0, 0]]


@pytest.mark.slow
def test_runs_of_predict_are_compared_and_other_bags_are_not_paired(command, table):
    for learner in ("sil", "milr"):
        command(*TRAIN, f"learner={learner}", "resamples=0", folder=learner)
        command("predict", *FILE, f"model={learner}/model.safetensors", folder=f"new/{learner}")
    table.drop(columns=["bag_label", "instance_label"]).to_csv("bare.csv", index=False)
    command("predict", "dataset.path=bare.csv", "model=sil/model.safetensors", folder="new/bare")
    out = command("compare", "runs=new", "reference='model=sil'", "resamples=20", "measures=auc")
    results = pd.read_csv(out / "results.csv")
    assert results[["learner", "dataset", "protocol"]].to_numpy().tolist() == [
        ["model=sil", "bags.csv", "given to predict"],
        ["model=milr", "bags.csv", "given to predict"],
    ]
    assert pd.read_csv(out / "differences.csv").difference[0] == pytest.approx(np.diff(results.bag_auc)[0])

    table[table.bag != "m3"].to_csv("bags.csv", index=False)
    command("predict", *FILE, "model=milr/model.safetensors", folder="new/milr")
    out = command("compare", "runs=new", "reference=new/sil", "resamples=20", "measures=auc")
    assert pd.read_csv(out / "results.csv").dataset.str.fullmatch(r"bags.csv content=\w+").all()
    assert not (out / "differences.csv").exists()


@pytest.mark.slow
def test_one_group_gives_no_interval_and_no_significant_difference(command, table, capsys):
    table.assign(site="elsewhere").to_csv("site.csv", index=False)
    for learner in ("sil", "mi_smo"):
        command(*TRAIN, f"learner={learner}", "resamples=0", folder=learner)
        words = ("dataset.path=site.csv", "dataset.group=site", f"model={learner}/model.safetensors")
        command("predict", *words, folder=f"new/{learner}")
    capsys.readouterr()
    out = command("compare", "runs=new", "reference=new/sil", "resamples=20", "measures=auc")
    said = capsys.readouterr().out
    assert "of one group, so there is no interval" in said
    assert not re.search(r"\d to [-+\d]|\*[-+]", said)
    assert pd.read_csv(out / "differences.csv").difference.notna().all()


def test_errors_in_small_units_keep_their_digits(command, table, capsys):
    table.assign(bag_label=1e-9 * table.groupby("bag").p.transform("max")).to_csv("bags.csv", index=False)
    run = command(*TRAIN, "learner=milr", "dataset.target=regression", "resamples=20", folder="molar")
    rmse = json.loads((run / "metrics.json").read_text())["bag_rmse"]
    assert f" {rmse:.3g} " in capsys.readouterr().out
    command("compare", "runs=molar", "resamples=20", "measures=rmse")
    assert f" {rmse:.3g} (" in capsys.readouterr().out
