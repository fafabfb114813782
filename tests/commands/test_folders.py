"""Whatever happens in a run folder, its files belong to one run, and no finished model or input is lost."""

import errno
import json
import logging
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import milgpu
from milgpu.report import run_folder
from tests.helpers import each

FILE = ("dataset=file", "dataset.path=bags.csv")
TRAIN = (*FILE, "learner=sil_logistic", "cv.folds=2", "resamples=30")
PREDICT = (*FILE, "model=run/model.safetensors", "resamples=30")


def files(folder):
    """The content of each file of the run that is in a folder."""
    below = [path for path in folder.rglob("*") if path.is_file()]
    names = [path.relative_to(folder).as_posix() for path in below]
    own = [name for name in names if not name.startswith(("earlier_runs", ".lock"))]
    return {name.replace(".hidden.", ".tfevents."): (folder / name).read_bytes() for name in own}


def test_a_second_run_moves_the_first_aside_whole(command, table, capsys):
    first = files(command("train", *TRAIN, "learner.C=1"))
    assert {".hydra/config.yaml", ".hydra/hydra.yaml", ".hydra/overrides.yaml", "train.log"} <= set(first)
    run = command("train", *TRAIN, "learner.C=2")
    assert f"earlier results, which are now in {run / 'earlier_runs/1'}" in capsys.readouterr().out
    assert files(run / "earlier_runs/1") == first
    assert len(files(run)) == len(first)
    assert "learner.C=2" in (run / ".hydra/overrides.yaml").read_text()
    command("train", *TRAIN, "learner.C=3")
    for root, count in {"run": 1, ".": 1, "run/earlier_runs": 2}.items():
        report = command("compare", f"runs={root}", "resamples=2", folder="report")
        assert len(pd.read_csv(report / "results.csv")) == count


def test_predicting_into_a_training_folder_keeps_its_tables_and_works_twice(command, table):
    trained = files(command("train", *TRAIN))
    for _ in range(2):
        run = command("predict", *PREDICT)
        assert "fold" not in pd.read_csv(run / "bags.csv")
        assert files(run / "earlier_runs/1") == trained
        assert not (run / "folds.csv").exists()
    assert (run / "model.safetensors").read_bytes() == trained["model.safetensors"]


@pytest.mark.slow
def test_comparing_into_a_training_folder_leaves_it_as_it_is(command, table):
    trained = files(command("train", *TRAIN))
    trained["run_report.html"] = trained.pop("report.html")  # whose name the comparison needs
    for _ in range(2):
        assert files(command("compare", "runs=run", "resamples=2")).items() >= trained.items()


@pytest.mark.parametrize("path", each(["bags.csv", "./run/../bags.csv", "link.csv"], quick=["link.csv"]))
def test_an_input_is_never_written_over(command, table, tmp_path, path):
    command("train", *TRAIN)
    (tmp_path / "link.csv").symlink_to("bags.csv")
    before = files(tmp_path)
    for name, more in {"train": "cv.folds=2", "predict": PREDICT[-1]}.items():
        with pytest.raises(SystemExit, match=r"would write over its input .*bags.csv; choose another hydra.run.dir"):
            command(name, "dataset=file", f"dataset.path={path}", more, folder=".")
    assert files(tmp_path) == before


@pytest.mark.slow
def test_heat_maps_move_with_their_run_and_spare_the_users_files(command, table, tmp_path):
    table = table[table.bag.isin(table.bag.unique()[:8])]
    table.assign(u=np.arange(len(table)), v=0).to_csv(tmp_path / "bags.csv", index=False)
    command("train", *TRAIN, "dataset.coords=[u,v]", folder="trained")
    table[table.bag == table.bag.iloc[0]].assign(bag="A", u=1, v=0).to_csv(tmp_path / "one.csv", index=False)
    predict = ("predict", "dataset=file", "dataset.path=one.csv", "model=trained/model.safetensors")
    slides = command(*predict) / "slides"
    (slides / "B.csv").write_text("mine")
    command(*predict, "heatmaps=false")
    assert sorted(os.listdir(tmp_path / "run/earlier_runs/1/slides")) == ["A.csv", "A.png"]
    (slides / "A.png").write_text("mine")
    with pytest.raises(SystemExit, match=r"heat maps would replace 'A.png'"):
        command(*predict)
    assert files(slides) == {"A.png": b"mine", "B.csv": b"mine"}


def test_a_live_run_locks_its_folder_until_it_is_killed(command, table):
    run = command("train", *TRAIN)
    before = files(run)
    holder = "import sys, pathlib; from milgpu.report.run_folder import locked\n"
    holder += "with locked(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holder, run], cwd=Path(milgpu.__file__).parents[1], **pipes) as live:
        live.stdout.readline()
        with pytest.raises(SystemExit, match="another run is writing to"):
            command("train", *TRAIN, "learner.C=2")
        assert files(run) == before
        live.kill()
    (run / ".bags.csv.0123abcd.part").write_text("half")
    assert ".bags.csv.0123abcd.part" not in files(command("train", *TRAIN))


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_after_any_runs_failures_and_kills_the_files_belong_to_one_run(command, table, tmp_path, monkeypatch, seed):
    """A kill comes before a random one of the renames by which every file is written or moved."""
    rng = np.random.default_rng(seed)
    countdown = [0]

    def mortal(rename):
        def call(*arguments):
            countdown[0] -= 1
            if countdown[0] == 0:
                raise Killed
            return rename(*arguments)

        return call

    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, mortal(getattr(Path, name)))
    run = tmp_path / "run"
    finished = set()
    for C in range(1, 15):
        countdown[0] = rng.choice([0, *rng.integers(1, 24, 2)])
        choices = [("train", *TRAIN, f"learner.C={C}")] * 3 + [("train", *TRAIN, "learner.C=-1"), ("predict", *PREDICT)]
        try:
            command(*choices[rng.integers(len(choices))])
        except (Killed, SystemExit):
            logging.root.handlers.clear()
        models = {path.parent: milgpu.load(path) for path in run.rglob("model.safetensors")}
        assert {model.C for model in models.values()} >= finished
        finished |= {model.C for model in models.values()}
        for path in run.rglob("metrics.json"):
            if path.parent.name != run_folder.MOVING:
                check_one_run(path.parent, models.get(path.parent))
    assert len(finished) > 1


def check_one_run(folder, model):
    facts = json.loads((folder / "run.json").read_text())
    bags = pd.read_csv(folder / "bags.csv")
    data = milgpu.read("bags.csv")
    if facts["command"] == "predict":
        expected = milgpu.evaluate(model, data)
    else:
        C = facts["settings"]["learner"]["C"]
        assert model is None or model.C == C
        assert f"learner.C={C}\n" in (folder / ".hydra/overrides.yaml").read_text()
        expected = milgpu.cross_validate(milgpu.learners.SILLogistic(C), data, 2)
    np.testing.assert_allclose(bags.score, expected.to_frame("bag").score)
    assert json.loads((folder / "metrics.json").read_text()) == pytest.approx(expected.metrics)


@pytest.mark.parametrize("sweep", [(), ("-m",)])
@pytest.mark.parametrize("folder", ["bags.csv", "bags.csv/run"])
def test_a_file_in_place_of_the_folder_is_refused(command, table, folder, sweep):
    with pytest.raises(SystemExit, match=r"cannot write bags.csv\S*: a file is in its place; choose another"):
        command("train", *sweep, *TRAIN, folder=folder)


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES, errno.ENOSPC])
def test_a_folder_that_takes_no_file_is_refused(command, table, monkeypatch, code):
    def refuse(path, flags, *more, real=os.open, **options):
        if flags & os.O_CREAT:
            raise OSError(code, os.strerror(code), str(path))
        return real(path, flags, *more, **options)

    monkeypatch.setattr(os, "open", refuse)
    with pytest.raises(SystemExit, match=f"cannot write .*run.*: {os.strerror(code)}; choose another hydra.run.dir"):
        command("train", *TRAIN)


@pytest.mark.parametrize(
    "place",
    [
        "milgpu.report.board.SummaryWriter.__init__",
        "torch.utils.tensorboard.FileWriter.add_summary",
        "milgpu.report.board.SummaryWriter.add_pr_curve_raw",
        "tensorboard.summary.writer.record_writer.RecordWriter.flush",
    ],
)
def test_a_failing_tensorboard_writer_does_not_cost_the_model(command, table, monkeypatch, capsys, place):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(place, full)
    run = command("train", *TRAIN)
    assert milgpu.load(run / "model.safetensors").C == 1
    printed = capsys.readouterr()
    assert printed.out.count("TensorBoard's events cannot be written") == 1
    assert "Traceback" not in printed.err


def test_hydras_own_choice_of_a_config_folder_holds(command, table):
    assert not (command("train", *TRAIN, "hydra.output_subdir=null", folder="none") / ".hydra").exists()
    run = command("train", *TRAIN, "hydra.output_subdir=mine")
    assert (run / "mine/config.yaml").exists()
    assert not (run / ".hydra").exists()


def test_a_mistyped_model_leaves_the_training_folder_as_it_is(command, table):
    trained = files(run := command("train", *TRAIN))
    with pytest.raises(SystemExit, match=r"there is no file run/model.safetensor$"):
        command("predict", *FILE, "model=run/model.safetensor")
    assert files(run) == trained


def test_a_users_file_in_the_way_is_neither_moved_nor_replaced(command, table, tmp_path):
    table.to_csv(tmp_path / "other.csv", index=False)
    before = files(tmp_path)
    with pytest.raises(SystemExit, match=r"bags.csv, which no run of it wrote"):
        command("train", "dataset=file", "dataset.path=other.csv", folder=".")
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    "choice",
    each(["hydra/job_logging=stdout", "hydra/job_logging=default", "hydra.job.name=mine"], ["hydra.job.name=mine"]),
)
def test_hydras_own_choices_of_a_log_hold(command, table, choice):
    for _ in range(2):
        run = command("train", *TRAIN, choice)
    for log in run.rglob("*.log"):
        assert log.read_text().count("results: ") == (choice != "hydra/job_logging=stdout")


@pytest.mark.slow
def test_a_saved_config_runs_again_in_its_folder(command, table, tmp_path):
    run = command("train", *TRAIN)
    shutil.copytree(run / ".hydra", tmp_path / "saved")
    command("train", "--config-path", str(tmp_path / "saved"), "--config-name", "config", "learner.C=7")
    assert "learner.C=7" in (run / ".hydra/overrides.yaml").read_text()
    assert not any("learner.C=7" in path.read_text() for path in run.glob("earlier_runs/1/.hydra/*"))
    assert [log.read_text().count("results: ") for log in run.rglob("*.log")] == [1, 1]


def test_a_disk_without_locks_is_warned_of(command, table, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(run_folder.FileLock, "acquire", refuse)
    assert (command("train", *TRAIN) / "model.safetensors").exists()
    assert "cannot be locked" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["train", "extract"])
def test_a_run_that_starts_in_the_same_second_as_another_gets_its_own_folder(
    command, table, tmp_path, monkeypatch, name
):
    taken = []
    locked = run_folder.locked

    @contextmanager
    def with_a_rival(folder):
        taken.append(folder)
        with locked(taken[0]), locked(folder):
            yield

    monkeypatch.setattr(run_folder, "locked", with_a_rival)
    Image.new("RGB", (224, 224), "purple").save("a.png")
    encoder = "source.encoder={_target_:torch.nn.AdaptiveAvgPool2d,output_size:1}"
    words, result = {
        "train": (("dataset=file", "dataset.path=bags.csv", "cv.folds=2", "resamples=0"), "metrics.json"),
        "extract": (("source=images", "path=a.png", "out=features", encoder), "extract.log"),
    }[name]
    command(name, *words, folder=None)
    assert [path.parent for path in tmp_path.glob(f"outputs/*/*/{result}")] == taken[1:]
    assert os.listdir(taken[0]) in ([], [".lock"])


def test_a_users_own_error_file_is_not_deleted(command, table, tmp_path):
    (tmp_path / "error.txt").write_text("mine")
    with pytest.raises(SystemExit, match=r"would delete .*error\.txt"):
        command("train", "cv.folds=2", folder=".")
    assert (tmp_path / "error.txt").read_text() == "mine"
