import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from milgpu.core.targets import METRICS
from milgpu.evaluation.bootstrap import bootstrap_interval

FILE = ("dataset=file", "cv.folds=2")
HOSTILE = "<img src=x onerror=alert(1)>$_$.csv"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.sources, self.tags, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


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
    results, page, shown = pd.read_csv(out / "results.csv"), Page(out / "report.html"), capsys.readouterr().out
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


def test_version_1_runs_and_damaged_ones(command, tmp_path, capsys):
    old = Path(__file__).parents[1] / "fixtures/v1/run"
    for name in ("a", "b", "c"):
        shutil.copytree(old, tmp_path / "runs" / name)
    (tmp_path / "runs/c/bags.csv").write_text("")
    results = pd.read_csv(command("compare", "runs=runs", "resamples=5") / "results.csv")
    assert results.bag_auc[0] == pytest.approx(json.loads((old / "metrics.json").read_text())["bag_auc"])
    assert "damaged" in results.status[2]
    assert "mean of up to 2 runs" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="holds no finished run"):
        command("compare", "runs=runs/c")


def test_the_bootstrap_draws_whole_bags():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=80)
    scores, accuracy = y - 0.5 + rng.normal(size=80), METRICS["accuracy"]
    theirs = stats.bootstrap((y, scores), accuracy, paired=True, method="percentile", rng=rng).confidence_interval
    assert bootstrap_interval(accuracy, y, scores, np.arange(80), np.zeros(80)) == pytest.approx(theirs, abs=0.02)
    copies = [np.repeat(values, 10) for values in (y, scores, np.arange(80))]  # they add nothing
    assert bootstrap_interval(accuracy, *copies, np.arange(800) % 2) == pytest.approx(theirs, abs=0.02)
