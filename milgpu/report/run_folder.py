"""Taking a folder for one run: locking it, and moving an earlier run's files out of the way. See `docs/runs.md`."""

import errno
import json
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from milgpu.runtime.errors import InputError
from milgpu.runtime.files import existing_file

EARLIER = "earlier_runs"  # the subfolder whose numbered subfolders hold earlier runs
MOVING = "incomplete"  # takes the place of the number until the last file has moved
MODEL = "model.safetensors"
FOLD_MODELS = "fold_models"
FIGURES = "report_figures"
PAGE = "report.html"  # of a run, and of `compare`
PAGE_BESIDE_COMPARISON = "run_report.html"  # where a run's page goes if `compare` writes into its folder
RUN_PAGE_HEADER = "<!doctype html><!-- the page of a milgpu run -->"
REVIEW_FILE = "review.csv"
EVENTS = "events.out.tfevents.*"
# TensorBoard reads every file below its folder that has the first word in its name, so earlier runs get the second.
SHOWN_AND_HIDDEN = (".tfevents.", ".hidden.")
SLIDE_HEADER = b"x,y,score"  # how the tables in `slides` begin, and a user's own files there do not


class FolderInUseError(InputError):
    """A live run has the folder."""


_OF_A_RUN = (
    "metrics.json",
    "run.json",
    "bags.csv",
    "instances.csv",
    "by_group.csv",
    "subgroups.csv",
    REVIEW_FILE,
    PAGE,
    PAGE_BESIDE_COMPARISON,
    "kaplan_meier.png",
    "true_and_predicted.png",
    "reliability.png",
    "importance.csv",
    "importance.png",
    "top_tiles.png",
    "best_conformers.sdf",
    "embeddings.npz",
)
_PLOTS = ("figure_1.png", "sample_complexity.png", "instance_accuracy.png", "instance_auc.png")
# The names of the files and folders that each command may write. The one that marks a finished run comes first.
RESULTS: dict[str, tuple[str, ...]] = {
    "train": (*_OF_A_RUN, "folds.csv", "search.csv", "search.png", "leaderboard.csv", "model.txt", FOLD_MODELS, MODEL),
    "predict": _OF_A_RUN,
    "compare": (PAGE, "results.csv", "differences.csv", "tables.tex", FIGURES),
    "study": ("report.md", "summary.json", "results.csv", "correlations.csv", *_PLOTS),
    "extract": (),
}


@contextmanager
def locked(folder: Path, name: str = ".lock", wait: str | None = None) -> Iterator[None]:
    """A context in which no other run can take the folder. The lock ends with the process, however that ends.

    Parameters
    ----------
    folder : Path
    name : str
        Of the lock's file.
    wait : str, optional
        With this, a folder that is taken is waited for, and not refused. It is printed then, unless it is empty.
    """
    lock = FileLock(folder / name, timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        if wait is None:
            raise FolderInUseError(
                f"another run is writing to {folder}; wait for it, or choose another hydra.run.dir"
            ) from error
        if wait:
            print(wait, file=sys.stderr)
        lock.acquire(timeout=-1)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):  # as on some network disks
            raise
        print(f"warning: {folder} cannot be locked ({error.strerror}); start no other run there", file=sys.stderr)
    try:
        yield
    finally:
        lock.release()


def finished_facts(folder: Path) -> dict[str, Any] | None:
    """The `run.json` of a run that has written all its files, with its `metrics`. None for any other folder."""
    try:
        facts, metrics = (json.loads((folder / name).read_text("utf-8")) for name in ("run.json", "metrics.json"))
    except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError):  # a job then writes them anew
        return None
    return facts | {"metrics": metrics} if facts.get("finished") else None


def as_list(setting: Any) -> list[Any]:
    """A setting that may be one value or a list of them, as a list."""
    return setting if isinstance(setting, list) else [setting]


def model_files(named: Any) -> list[Path]:
    """The files that `predict`'s `model` names: a file, a folder of such files, or a list of these."""
    files = []
    for name in as_list(named):
        folder = Path(str(name)).expanduser()
        inside = sorted(folder.glob("*.safetensors")) if folder.is_dir() else [existing_file(str(name))]
        if not inside:
            raise InputError(f"{folder} is a folder, and holds no model file")
        files += inside
    return files


def owned_by_other_command(folder: Path, command: str) -> bool:
    """Whether `.hydra` and `error.txt` are another command's, as when `compare` writes into a folder of `train`."""
    of_runs = ("run.json", "train.log", "predict.log")
    of_hosts = {"compare": (*of_runs, "study.log"), "study": of_runs, "extract": (*of_runs, "study.log")}
    return any((folder / name).exists() for name in of_hosts.get(command, ()))


def make_room(
    folder: Path, command: str, inputs: Collection[Path], records: Collection[str], resumes: bool = False
) -> Path | None:
    """Move an earlier run's results into a numbered subfolder, and delete half-written files. Checkpoints stay.

    Parameters
    ----------
    folder : Path
        It must be `locked`.
    command : str
        The one that is about to run: a key of `RESULTS`.
    inputs : collection of Path
        The files that it will read. They stay where they are.
    records : collection of str
        The names of more files and folders that move with the results, such as the log and the config.
    resumes : bool
        Whether the new run goes on from the earlier one's checkpoints, and so from its curves.

    Returns
    -------
    Path or None
        The subfolder, if anything was moved.
    """
    for name in RESULTS[command]:
        if _is_among(folder / name, inputs):
            raise InputError(f"this run would write over its input {folder / name}; choose another hydra.run.dir")
    for place in (folder, folder / "slides", folder / FOLD_MODELS, folder / FIGURES):
        for half_written in place.glob(".*.????????.part"):
            half_written.unlink()
    if command == "compare" and _is_a_runs_page(folder / PAGE):
        (folder / PAGE).rename(folder / PAGE_BESIDE_COMPARISON)

    moving = folder / EARLIER / MOVING
    results = _earlier_results(folder, command)
    staying = [path for path in results if _is_among(path, inputs)]
    was_trained_in = (folder / "train.log").exists()
    ends_training = was_trained_in and command == "predict"
    if results == staying and not ends_training and not moving.exists():
        return None
    # The logs tell how the results came about, and move with them.
    patterns = ("train.log", "predict.log", EVENTS) if command in ("train", "predict") else (f"{command}.log",)
    found = {path for pattern in patterns if not (resumes and pattern == EVENTS) for path in folder.glob(pattern)}
    logs = sorted(found | {folder / name for name in records if (folder / name).exists()})
    is_a_runs = any(path.suffix == ".log" for path in logs) or folder / "run.json" in results or moving.exists()
    is_a_comparisons = results == [folder / PAGE] and (folder / "compare.log").exists()
    if not (is_a_runs or is_a_comparisons):
        raise InputError(
            f"this run would write over {results[0]}, which no run of it wrote; choose another hydra.run.dir"
        )
    moving.mkdir(parents=True, exist_ok=True)
    if was_trained_in:  # the model that is about to predict belongs with its held-out results too
        for path in staying:
            if path.is_dir():
                shutil.copytree(path, moving / path.name, dirs_exist_ok=True)
            else:
                shutil.copy2(path, moving)
    for path in results + logs:
        if path not in staying:
            destination = moving / path.relative_to(folder)
            if path.match(EVENTS):
                destination = destination.with_name(path.name.replace(*SHOWN_AND_HIDDEN))
            destination.parent.mkdir(exist_ok=True)
            path.rename(destination)
    if (moving / "slides").exists() and (folder / "slides").is_dir() and not any((folder / "slides").iterdir()):
        (folder / "slides").rmdir()
    numbers = [int(path.name) for path in moving.parent.iterdir() if path.name.isdecimal()]
    return moving.rename(moving.with_name(str(max(numbers, default=0) + 1)))


def _earlier_results(folder: Path, command: str) -> list[Path]:
    """The files that the command would replace, and any others of the run that they belong to."""
    is_run = command in ("train", "predict")
    was_run = any((folder / name).exists() for name in ("run.json", "train.log", f"{EARLIER}/{MOVING}"))
    paths = [folder / name for name in RESULTS["train" if is_run and was_run else command]]
    if is_run:
        for table in _slide_tables(folder):
            paths += [table.with_suffix(".png"), table.with_suffix(".geojson"), table]
    return list(filter(os.path.lexists, paths))


def _is_a_runs_page(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(RUN_PAGE_HEADER.encode())


def _slide_tables(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.glob("slides/*.csv")):
        with path.open("rb") as file:
            if file.read(len(SLIDE_HEADER)) == SLIDE_HEADER:
                yield path


def _is_among(path: Path, files: Collection[Path]) -> bool:
    """Whether a path is one of the files, or their folder."""
    return path.exists() and any(path.samefile(file) or path.samefile(file.parent) for file in files)
