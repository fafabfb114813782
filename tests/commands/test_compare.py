import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest

from milgpu.core.metrics import Metric
from milgpu.core.targets import METRICS
from milgpu.report.comparison import outputs
from milgpu.report.comparison.findings import Comparison
from milgpu.report.comparison.names import name_runs
from milgpu.report.comparison.runs import FinishedRun

FILE = ("dataset=file", "cv.folds=2")
HOSTILE = "<img src=x onerror=alert(1)>$_$.csv"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.sources = []
        self.tags = set()
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_a_sweep_is_compared(command, table, tmp_path, capsys):
    table[10:].to_csv(HOSTILE, index=False)
    table[:-10].drop(columns="instance_label").to_csv("=bare.csv", index=False)
    paths = f"dataset.path=bags.csv,'{HOSTILE}','=bare.csv'"
    with pytest.raises(SystemExit):
        command("train", "-m", *FILE, "learner=milr,sil_logistic", paths, "learner.C=1,0", folder="sweep")
    command("train", *FILE, "learner=milr", "learner.C=0.01", "dataset.path=bags.csv", "seed=1", folder="other")
    for job, bag, instance in ((0, 0.9, 0.6), (6, 0.8, 0.7)):  # milr and sil_logistic on bags.csv
        path = tmp_path / f"sweep/{job}/metrics.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"bag_auc": bag, "instance_auc": instance}))
    capsys.readouterr()
    out = command("compare", "runs=sweep", "resamples=50")
    results = pd.read_csv(out / "results.csv")
    page = Page(out / "report.html")
    shown = capsys.readouterr().out
    done = results[results.status == "finished"]
    assert (len(results), done.dataset.tolist()) == (12, ["bags.csv", HOSTILE, "'=bare.csv"] * 2)
    assert (done.bag_accuracy_low <= done.bag_accuracy).all()
    assert (done.bag_accuracy <= done.bag_accuracy_high).all()
    for text in (page.text, shown):
        assert "On bags.csv, by auc, the best bag classifier (milr) is not the best instance classifier (sil_" in text
        assert text.count("learner.C=0 failed: C must be a positive number") == 6
        assert HOSTILE in text
        assert "different folds" not in text
    assert "script" not in page.tags
    assert [source[:22] for source in page.sources] == ["data:image/png;base64,"] * 4  # two rankings, two diagrams
    command("compare", "runs=[sweep,other]", "resamples=5", "measures=f1")
    assert "different folds (milr C=1, sil_logistic against milr C=0.01)" in capsys.readouterr().out


def test_a_version_2_run_is_still_compared(command, tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "fixtures/v2/run", tmp_path / "runs/a")
    results = pd.read_csv(command("compare", "runs=runs", "resamples=5") / "results.csv")
    metrics = json.loads((stored / "metrics.json").read_text())
    for name in ("bag_auc", "bag_auc_pooled", "bag_accuracy"):
        assert results[name][0] == pytest.approx(metrics[name])


def test_version_1_runs_and_damaged_ones(command, tmp_path, capsys):
    old = Path(__file__).parents[1] / "fixtures/v1/run"
    for name in ("a", "b", "c"):
        shutil.copytree(old, tmp_path / "runs" / name)
    (tmp_path / "runs/c/bags.csv").write_text("")
    results = pd.read_csv(command("compare", "runs=runs", "resamples=5") / "results.csv")
    stored = json.loads((old / "metrics.json").read_text())  # whose bag_auc was pooled over two equal folds
    assert (results.bag_auc_pooled[0], results.bag_auc[0]) == pytest.approx((stored["bag_auc"], stored["bag_auc_mean"]))
    assert results.bag_auc[0] != stored["bag_auc"]
    assert results.bag_accuracy[0] == stored["bag_accuracy"]
    assert results.learner[0] == "sil"
    assert "damaged" in results.status[2]
    assert results.status[1] == "repeats runs/a"
    assert "Counted once: runs/b repeats runs/a" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="holds no finished run"):
        command("compare", "runs=runs/c")


def runs_with_error_rates():
    """On each of three data sets, `a` makes the fewest errors on bags, and `b` on instances."""
    error_rates = {"a": (0.1, 0.3), "b": (0.2, 0.1), "c": (0.4, 0.5)}
    runs = []
    for dataset in ("x", "y", "z"):
        for learner, (on_bags, on_instances) in error_rates.items():
            metrics = {"bag_error_rate": on_bags, "instance_error_rate": on_instances}
            intervals = dict.fromkeys(metrics, (0.0, 1.0))
            runs.append(FinishedRun(Path(dataset, learner), {}, metrics, "folds", intervals, learner, dataset))
    return runs


def test_the_lowest_is_best_where_the_metric_says_so(monkeypatch, tmp_path):
    error_rate = Metric(lambda *arguments: 1 - METRICS["accuracy"](*arguments), higher_is_better=False)
    monkeypatch.setitem(METRICS, "error_rate", error_rate)
    comparison = Comparison(runs_with_error_rates(), {}, ["error_rate"], 0.1)

    assert [row[1].split()[0] for row in comparison.rows("bag_error_rate")[1:]] == ["*0.100", "0.200", "0.400"]
    assert [row[1].split()[0] for row in comparison.rows("instance_error_rate")[1:]] == ["0.300", "*0.100", "0.500"]

    disagreements = list(comparison.disagreements())
    assert len(disagreements) == 4  # on each data set, and over all of them
    for sentence in disagreements:
        assert "best bag classifier (a) is not the best instance classifier (b)" in sentence

    both_levels, bag_ranks, instance_ranks = (
        [text.get_text().strip() for text in figure.axes[0].texts] for _, figure in comparison.figures()
    )
    assert both_levels[::2] == ["1. a (0.100)", "2. b (0.200)", "3. c (0.400)"]
    assert both_levels[1::2] == ["2. a (0.300)", "1. b (0.100)", "3. c (0.500)"]
    assert bag_ranks == ["a (1.00)", "b (2.00)", "c (3.00)"]
    assert instance_ranks == ["b (1.00)", "a (2.00)", "c (3.00)"]

    outputs.write_page(tmp_path / "report.html", comparison)
    for text in (Page(tmp_path / "report.html").text, outputs.as_terminal_text(comparison)):
        assert "For error_rate, lower is better" in text


def test_the_lack_of_cuts_is_named_beside_runs_that_have_them():
    def names(*chosen):
        runs = []
        for threshold, own in chosen:
            choices = {"learner": "sil", "dataset": "musk1", "threshold": threshold}
            settings = {"learner": own, "threshold": {} if threshold == "none" else {"method": threshold}}
            runs.append(FinishedRun(Path(), {"choices": choices, "settings": settings}, {}, ""))
        name_runs(runs)
        return [run.learner for run in runs]

    default = {"threshold": "auto"}
    assert names(("auto", default), ("bags", default)) == ["sil", "sil threshold=bags"]
    assert names(("none", {}), ("bags", {})) == ["sil", "sil threshold=bags"]
    without = [("none", default), ("none", {}), ("auto", {"threshold": None})]
    assert names(("auto", default), *without) == ["sil", *["sil threshold=none"] * 3]


def test_columns_name_a_learner_only_where_they_vary_on_one_data_set():
    chosen = [("a", {"ignore": ["id"]}), ("b", {"ignore": ["name"]}), ("b", {"ignore": ["name"], "covariates": "age"})]
    choices = {"learner": "milr", "dataset": "file"}
    runs = [
        FinishedRun(Path(), {"choices": choices, "settings": {"dataset": {"path": path} | own}}, {}, "")
        for path, own in chosen
    ]
    name_runs(runs)
    assert [(run.dataset, run.learner) for run in runs] == [("a", "milr"), ("b", "milr"), ("b", "milr covariates=age")]


def test_a_run_from_before_members_is_a_replicate_of_one_with_a_single_member():
    runs = [
        FinishedRun(Path(), {"choices": {"learner": "abmil", "dataset": "musk1"}, "settings": {"learner": own}}, {}, "")
        for own in ({}, {"members": 1}, {"members": 5})
    ]
    name_runs(runs)
    assert [run.learner for run in runs] == ["abmil", "abmil", "abmil members=5"]
