"""A researcher's seeds, searches, sweeps and repeated runs, and what `compare` makes of them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import milgpu
from milgpu.learners import MILR, SIL
from milgpu.report import terminal
from milgpu.training.trainer import Trainer

ROOT = Path(__file__).parents[2]
FILE = ("dataset=file", "dataset.path=bags.csv", "cv.folds=2", "resamples=0")
OWN = ("--config-dir", "conf", *FILE)
POOLING = """
import milgpu
from milgpu.core.segments import bag_mean
from milgpu.learners.base import parameter, with_parameters

class Network(milgpu.nn.MILNetwork):
    def __init__(self, encoder, width, outputs):
        super().__init__()
        self.encoder, self.head = encoder, milgpu.nn.LinearScorer(width, outputs)
    def explain(self, bags):
        scores = self.head(self.encoder(bags.x))
        return milgpu.nn.Explanation(1 * bag_mean(scores, bags), scores)

@milgpu.register
@with_parameters
class Pooling(milgpu.learners.DeepLearner):
    epochs: int = parameter(default=2)
    def build_network(self, encoder, width, outputs):
        return Network(encoder, width, outputs)
"""


def facts(folder):
    return json.loads((folder / "run.json").read_text())


def stamps(folder):
    return {
        path: path.stat().st_mtime_ns
        for path in folder.glob("[0-9]*/**/*")
        if path.is_file() and "lock" not in path.name
    }


def compared(command, *words):
    return pd.read_csv(command("compare", "resamples=20", *words, folder="report") / "results.csv")


@pytest.fixture
def write_pooling(command, table, tmp_path, monkeypatch):
    """Writes a user's package, with a learner that a YAML file of one line names."""

    def write(source=POOLING):
        sys.modules.pop("researcher", None)
        (tmp_path / "researcher.py").write_text(source)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "conf/learner").mkdir(parents=True)
    (tmp_path / "conf/learner/mine.yaml").write_text("_target_: researcher.Pooling")
    write()
    yield write
    sys.modules.pop("researcher", None)


def test_the_seed_reaches_a_learner_however_it_is_configured(command, write_pooling, tmp_path):
    sweep = command("train", "-m", *OWN, "learner=mine", "seed=0,1")
    assert [milgpu.load(sweep / f"{seed}/model.safetensors").random_state for seed in (0, 1)] == [0, 1]
    from milgpu.cli.learners import make_learner

    inner = {"_target_": "milgpu.learners.Net"}
    nested = {"_target_": "milgpu.learners.Auto", "portfolio": {"a": inner, "b": inner | {"random_state": 0}}}
    auto = make_learner({"learner": nested, "seed": 7, "search": {}, "threshold": {"method": "auto"}}, "cpu")
    assert (auto.random_state, auto.portfolio["a"].random_state, auto.portfolio["b"].random_state) == (7, 7, 0)


def test_edited_code_is_another_method(command, write_pooling, capsys):
    sweep = command("train", "-m", *OWN, "learner=mine")
    first = stamps(sweep)
    write_pooling(POOLING.replace("def explain", "# A comment.\n    def explain"))
    command("train", "-m", *OWN, "learner=mine")
    assert stamps(sweep) == first
    write_pooling(POOLING.replace("1 * bag_mean", "3 * bag_mean"))
    for _ in range(2):
        command("train", "-m", *OWN, "learner=mine")
    assert stamps(sweep).items() > first.items()
    names = compared(command, "runs=run").learner
    assert len(set(names)) == len(names) == 2
    assert names.str.startswith("mine code=").all()
    capsys.readouterr()
    command("predict", *FILE[:2], "model=run/0/model.safetensors", "imports=[researcher]", folder="new")
    assert "warning: the code of 'Pooling' has changed" in capsys.readouterr().out


def test_a_sweep_keeps_its_jobs_in_any_order_and_with_more_or_fewer_choices(command, table, capsys):
    sweep = command("train", "-m", *FILE, "learner=sil,milr")
    first = stamps(sweep)
    command("train", "-m", "seed=1,0", "learner=simple_mi,milr,sil", *FILE)
    second = stamps(sweep)
    assert second.items() > first.items()
    command("train", "-m", *FILE, "learner=milr", "seed=0,1,1")
    assert stamps(sweep) == second
    assert sorted(path.name for path in sweep.glob("[0-9]*")) == list("012345")
    results = compared(command, "runs=run")
    assert set(results.status) == {"finished"}
    assert sorted(zip(results.learner, results.seed, strict=True)) == [
        (name, seed) for name in ("milr", "sil", "simple_mi") for seed in (0, 1)
    ]
    assert capsys.readouterr().out.count("this job was finished before") == 2 + 3


def test_changed_data_make_another_job_and_another_column(command, table):
    sweep = command("train", "-m", *FILE)
    first = stamps(sweep)
    table.assign(q=table.q * 2 + table.r).to_csv("bags.csv", index=False)
    command("train", "-m", *FILE)
    assert stamps(sweep).items() > first.items()
    assert compared(command, "runs=run").dataset.nunique() == 2


def test_data_are_known_by_their_content_and_a_repetition_counts_once(command, table, tmp_path, monkeypatch):
    for name, own in {"a": table, "b": table.assign(p=-table.p), "c": table}.items():
        (tmp_path / name).mkdir()
        own.to_csv(tmp_path / name / "data.csv", index=False)
        monkeypatch.chdir(tmp_path / name)
        path = tmp_path / "c/data.csv" if name == "c" else "data.csv"
        command("train", *FILE, f"dataset.path={path}", f"heatmaps={name == 'c'}")
    monkeypatch.chdir(tmp_path)
    results = compared(command, "runs=[a,b,c]")
    assert results.status.tolist() == ["finished", "finished", "repeats a/run"]
    assert results.dataset[:2].str.startswith("data.csv ").all()
    assert results.dataset.nunique() == 2


def test_an_interrupted_job_resumes_where_it_is_and_the_rest_are_named(command, table, tmp_path, monkeypatch, capsys):
    words = ("-m", *FILE, "learner=net", "learner.epochs=3", "threshold=none", "checkpoint_seconds=0")
    begun = []

    def killed(trainer, batches=Trainer.batches):
        begun.append((trainer.recipe.seed, trainer.section, len(trainer.history)))
        if begun.count((1, "", 2)) == 1 and begun[-1] == (1, "", 2):  # in the final fit, after the held-out results
            raise KeyboardInterrupt
        return batches(trainer)

    monkeypatch.setattr(Trainer, "batches", killed)
    with pytest.raises(SystemExit):
        command("train", *words, "seed=0,1,2")
    statuses = compared(command, "runs=run").status
    assert statuses[:2].tolist() == ["finished"] * 2
    assert statuses[2].endswith("seed=2 never ran")
    assert "Never ran: run: " in capsys.readouterr().out
    command("train", *words, "seed=2,1,0")
    assert len(begun) == len(set(begun)) + 1 == 3 * 3 * 3 + 1
    assert compared(command, "runs=run").seed.tolist() == [0, 1, 2]
    assert (tmp_path / "run/1/model.safetensors").exists()
    assert len(list(tmp_path.glob("run/1/events.out.tfevents.*"))) == 2


def test_a_sweep_with_names_of_its_own_for_the_folders_goes_on_too(command, table):
    words = ("-m", *FILE, "hydra.sweep.subdir=seed_${seed}", "hydra.job.chdir=false")
    before = (command("train", *words, "seed=0") / "seed_0/metrics.json").stat().st_mtime_ns
    sweep = command("train", *words, "seed=1,0")
    assert (sweep / "seed_0/metrics.json").stat().st_mtime_ns == before
    assert (sweep / "seed_1/metrics.json").exists()


SEARCH = ("search=random", "search.candidates=3", "search.folds=2")


def test_a_parameter_that_is_set_is_left_out_of_the_search(command, table, tmp_path):
    sweep = command("train", "-m", *FILE, *SEARCH, "learner=sil,sil_logistic", "learner.C=0.01,1")
    models = [milgpu.load(sweep / f"{job}/model.safetensors") for job in range(4)]
    assert [model.C for model in models] == [0.01, 1, 0.01, 1]
    assert [facts(sweep / job)["searched"] for job in "02"] == [["gamma"], []]
    command("train", "-m", *FILE, *SEARCH, "learner=sil")
    names = compared(command, "runs=run").learner
    assert names[[0, 1, 4]].tolist() == [f"sil search=random C={value}" for value in (0.01, 1, "searched")]

    (tmp_path / "conf/learner").mkdir(parents=True)
    (tmp_path / "conf/learner/firm.yaml").write_text("defaults: [sil, _self_]\nC: 7")
    (tmp_path / "conf/learner/bare.yaml").write_text("_target_: milgpu.learners.SIL\nC: 1.0")
    for name in ("firm", "bare"):
        assert facts(command("train", *OWN, *SEARCH, f"learner={name}", folder=name))["searched"] == ["gamma"]
    with pytest.raises(SystemExit, match="leave out one of the two"):
        command("train", *FILE, *SEARCH, "learner.C=2", "learner.space.C.low=1", folder="both")


def test_so_it_is_in_python():
    assert {name for own in milgpu.BagSearchCV(SIL(C=5))._listed_candidates() for name in own} == {"gamma"}
    wrapped = milgpu.learners.Thresholded(SIL(gamma=2.0))
    assert {name for own in milgpu.BagSearchCV(wrapped)._listed_candidates() for name in own} == {"estimator__C"}
    assert len(milgpu.BagSearchCV(MILR())._listed_candidates()) == 20


@pytest.mark.parametrize("wrappers", [(), ("calibration=sigmoid",)])
def test_a_search_keeps_its_table_and_shows_its_choice(command, table, wrappers):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    run = command("train", *FILE, *SEARCH, *wrappers)
    rows = pd.read_csv(run / "search.csv", converters=dict.fromkeys(("C", "gamma"), float))
    data = milgpu.read("bags.csv")
    expected = milgpu.BagSearchCV(SIL(), 3, cv=2).fit(data.bags, data.labels)
    final = rows[rows.fold == "final"]
    assert final[["C", "gamma"]].to_dict("records") == expected.cv_results_["params"]
    for name in set(expected.cv_results_) - {"params"}:
        np.testing.assert_allclose(final[name], expected.cv_results_[name])
    chosen = rows[rows.chosen][["C", "gamma"]].to_dict("records")
    assert chosen == [*facts(run)["best_params"], facts(run)["final_params"]]
    assert chosen[-1] == expected.best_params_
    assert (run / "search.png").read_bytes().startswith(b"\x89PNG")

    events = EventAccumulator(str(run)).Reload()
    shown = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")["_hparams_/session_start_info"])
    assert shown.hparams["learner.C"].number_value == expected.best_params_["C"]
    assert [point.value for point in events.Scalars("search/C")] == pytest.approx([own["C"] for own in chosen[:2]])


def test_a_candidates_curves_have_its_settings(command, table):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    space = ("learner.space.lr=null", "learner.space.weight_decay=null", "learner.space.dropout=[0.0,0.25]")
    run = command("train", *FILE, "learner=net", "learner.epochs=1", "search=grid", "search.folds=2", *space)
    tags = EventAccumulator(str(run)).Reload().Tags()["scalars"]
    assert {f"loss/training/fold_1/dropout={rate}/inner_{fold}" for rate in (0, 0.25) for fold in (0, 1)} <= set(tags)


def test_a_run_says_what_made_it_and_is_repeated_from_anywhere(
    command, write_pooling, table, tmp_path, monkeypatch, capsys
):
    first = command("train", *OWN, "learner=mine", "seed=3")
    origin = facts(first)["provenance"]
    head = subprocess.run(["git", "-C", ROOT, "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()
    assert origin["milgpu"]["commit"] == (head or None)
    assert (origin["libraries"]["numpy"], origin["threads"]) == (np.__version__, torch.get_num_threads())
    assert list(origin["code"]) == ["Pooling"]

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    capsys.readouterr()
    command("train", f"repeat={first}", folder=tmp_path / "again")
    said = capsys.readouterr().out
    assert "this repeats: nothing" in said
    assert "the metrics are the same" in said
    assert facts(tmp_path / "again")["provenance"]["identity"] == origin["identity"]

    write_pooling(POOLING.replace("1 * bag_mean", "3 * bag_mean"))
    table.assign(q=-table.q).to_csv(tmp_path / "bags.csv", index=False)
    command("train", f"repeat={first}", "seed=4", folder=first)
    said = capsys.readouterr().out
    assert "this repeats: seed from 3 to 4; the content of the data; the code of Pooling\n" in said
    assert "metrics differ" in said
    assert facts(first)["choices"]["learner"] == "mine"
    with pytest.raises(SystemExit, match=r"has no \.hydra/config\.yaml"):
        command("train", "repeat=nowhere")


def test_runs_from_a_saved_config_or_a_users_own_are_compared(command, table, tmp_path):
    first = command("train", *FILE, folder="runs/first")
    command("train", "--config-name", "config", "--config-path", str(first / ".hydra"), "seed=1", folder="runs/second")
    shutil.copy(first / ".hydra/config.yaml", tmp_path / "own.yaml")
    command(
        "train", "--config-name", "own", "--config-path", str(tmp_path), "dataset.path=bags.csv", folder="runs/users"
    )
    results = compared(command, "runs=runs").set_index("run")
    assert results.learner[["runs/first", "runs/second", "runs/users"]].tolist() == ["sil", "sil", "SIL"]


def test_the_tables_have_deviations_means_and_ranks_in_the_users_names_and_order(command, table, capsys):
    table.assign(q=table.q + table.p).drop(columns="instance_label").to_csv("bare.csv", index=False)
    command("train", "-m", *FILE, "learner=sil,milr", "dataset.path=bags.csv,bare.csv", "seed=0,1")
    capsys.readouterr()
    assert facts(Path("run/2"))["choices"]["learner"] == "milr"
    words = ("rename={sil:Ours,run/2:Theirs,bare.csv:B}", "order=[milr,B]", "reference=sil", "measures=accuracy")
    results = compared(command, "runs=run", *words)
    tables = [[line.split() for line in block.strip().splitlines()] for block in capsys.readouterr().out.split("\n\n")]
    by_title = {" ".join(rows[0][:3]): rows for rows in tables if rows}
    assert [row[0] for row in by_title["bag_accuracy B bags.csv"][1:]] == ["Theirs", "Ours"]

    ours = results.query("learner == 'Ours' and dataset == 'B'")
    folds = pd.concat(pd.read_csv(f"{run}/folds.csv").bag_accuracy for run in ours.run)
    for kind, values in (("folds", folds), ("seeds", ours.bag_accuracy)):
        _, mean, _, deviation, *_ = by_title[f"bag_accuracy over {kind}"][2]
        assert (mean.lstrip("*"), deviation) == (f"{values.mean():.3f}", f"{values.std():.3f}")
    means = results.pivot_table("bag_accuracy", "dataset", "learner")
    mean, rank = (cell.lstrip("*") for cell in by_title["bag_accuracy B bags.csv"][2][-2:])
    assert (mean, rank) == (
        f"{means.Ours.mean():.3f}",
        f"{means.round(9).rank(axis=1, ascending=False).Ours.mean():.2f}",
    )
    assert rf"\pm {folds.std():.3f}" in Path("report/tables.tex").read_text()
    assert "left out, for want of instance labels: B" in Path("report/report.html").read_text()
    with pytest.raises(SystemExit, match="gives two rows or columns the name 'milr'"):
        compared(command, "runs=run", "rename={sil:milr}")


def test_ties_are_drawn_at_one_height():
    from milgpu.report.rank_plots import bag_against_instance

    figure = bag_against_instance("abc", (np.array([1.5, 1.5, 3]), np.array([2.0, 1, 3])), (np.ones(3),) * 2, "auc")
    assert [line.get_ydata().tolist() for line in figure.axes[0].lines] == [[0.5, 1], [0.5, 0], [2, 2]]


def test_saved_models_of_one_method_do_not_differ(command, table):
    command(
        "train", "-m", *FILE, "learner=net", "learner.epochs=1", "learner.hidden=[2]", "seed=0,1,2,3", "threshold=none"
    )
    models = ",".join(f"run/{seed}/model.safetensors" for seed in range(4))
    command("predict", "-m", *FILE[:2], f"model={models}", folder="new")
    assert np.ptp(compared(command, "runs=new", "reference=new/0", "measures=auc").bag_auc) > 0.3
    differences = pd.read_csv("report/differences.csv")
    assert len(differences) == 6
    assert (differences.low * differences.high < 0).all()


def test_a_start_is_known_by_its_weights(command, table, capsys):
    tiny = (*FILE, "learner=net", "learner.epochs=1", "learner.hidden=[2]", "threshold=none")
    table.assign(q=table.q + 1).to_csv("earlier.csv", index=False)
    command("train", "-m", *tiny, "dataset.path=earlier.csv", "seed=0,1", folder="sources")
    for name, source, path in (("a", 0, "start"), ("b", 1, "start"), ("c", 0, "copy")):
        shutil.copy(f"sources/{source}/model.safetensors", path)
        command("train", *tiny, f"+learner.init_from={path}", "calibration=sigmoid", folder=f"runs/{name}")
    assert compared(command, "runs=runs").learner.nunique() == 2
    assert "runs/c repeats runs/a" in capsys.readouterr().out
    command("train", "repeat=runs/a", folder="again")
    assert "this repeats: the model of init_from\n" in capsys.readouterr().out
    Path("start").unlink()
    assert facts(command("predict", *FILE[:2], "model=runs/a", folder="new"))["provenance"]["init_from"] is None


def test_a_repetition_leaves_what_is_set_out_of_its_search(command, table):
    command("train", *FILE, *SEARCH, "learner=sil", folder="first")
    again = command("train", "repeat=first", "learner.C=3", folder="again")
    assert (facts(again)["searched"], milgpu.load(again / "model.safetensors").C) == (["gamma"], 3)


def test_a_sweep_goes_on_with_another_device_unless_it_sweeps_devices(command, table):
    before = stamps(command("train", "-m", *FILE, "learner=sil"))
    assert stamps(command("train", "-m", *FILE, "learner=sil", "device=cpu")) == before
    assert len(list(command("train", "-m", *FILE, "learner=sil", "device=auto,cpu", folder="two").glob("?"))) == 2


def test_other_methods_are_not_taken_for_seeds(command, table):
    words = (*FILE, "learner=sil_forest", "learner.trees=5")
    for name, columns in (("a", "[]"), ("b", "[p]")):
        command("train", *words, f"dataset.ignore={columns}", folder=f"runs/{name}")
    compared(command, "runs=runs", "reference=runs/a")
    assert "one seed" in Path("report/report.html").read_text()


def test_a_log_without_a_terminal_gets_lines_of_progress(caplog, monkeypatch):
    monkeypatch.setattr(terminal, "FIRST_WAITS", (0.01,) * 1000)
    progress = terminal.Progress()
    deadline = time.monotonic() + 30
    with caplog.at_level("INFO"), progress.progress("folds", 10) as folds, progress.progress("epochs", 1200) as epochs:
        folds(3)
        epochs(45)
        while "folds 3 of 10; epochs 45 of 1,200" not in caplog.text:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize(
    "launcher", [(), ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2")], ids=["serial", "joblib"]
)
def test_a_sweep_that_is_killed_three_times_ends_as_an_unbroken_one(command, table, tmp_path, launcher):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    words = ("-m", *FILE, "learner=sil,milr,net", "seed=range(8)", "checkpoint_seconds=0", "device=cpu")
    start = [sys.executable, "-m", "milgpu.train", *words, *launcher, "hydra.sweep.dir=broken"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    rng = np.random.default_rng(0)
    kept = {}
    for n_begun in sorted(rng.choice(np.arange(2, 21), 3, replace=False)):
        process = subprocess.Popen(start, env=environment, stdout=subprocess.DEVNULL, start_new_session=True)
        while len(list(tmp_path.glob("broken/*/train.log"))) < n_begun:
            assert process.poll() is None
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.2))
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        finished = [path for path in tmp_path.glob("broken/*/run.json") if facts(path.parent)["finished"]]
        kept = {path: path.stat().st_mtime_ns for path in finished} | kept
    subprocess.run(start, env=environment, stdout=subprocess.DEVNULL, check=True)
    assert 0 < len(kept) < 24
    assert {path: path.stat().st_mtime_ns for path in kept} == kept

    command("train", *words, folder="whole")
    broken, whole = (
        compared(command, f"runs={name}").drop(columns=["run", "seconds", "device"]) for name in ("broken", "whole")
    )
    assert len(whole) == 24
    pd.testing.assert_frame_equal(broken, whole, atol=1e-4)
