"""TensorBoard events: a run's hyperparameters, curves while it goes, and then its metrics and its ROC and PR curves."""

import logging
import math
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from milgpu.core.metrics import aligned_scores, counts_by_score
from milgpu.evaluation.results import LEVELS, Result
from milgpu.report.plots import plots_of
from milgpu.report.run_files import flattened
from milgpu.report.run_folder import EVENTS
from milgpu.runtime.files import replacing

log = logging.getLogger(__name__)

PR_POINTS = 127  # the most that torch writes
HISTOGRAM_BINS = 30
IDENTITY = re.compile(r"\.[0-9a-f]{20}")  # of the run, at the end of an event file's name
SETTINGS_FILE = "events.out.tfevents.0.settings{}"  # which sorts first
NOT_SHOWN = re.compile(r"_target_$|(^|\.)space\.")  # among the hyperparameters: classes, and search spaces


class Board:
    """A writer of one run's TensorBoard events. Use it in a `with` block, which closes the file.

    If the writer fails, that is logged as a warning, and the run goes on without events.

    The steps of a curve only rise. So a run that resumes passes over those that the folder has already.

    Parameters
    ----------
    folder : Path
        The run folder.
    about : dict
        The entries of its `run.json`, so far: "settings", "choices", "searched" and "provenance".
    """

    def __init__(self, folder: Path, about: Mapping[str, Any]) -> None:
        self.folder = folder
        self.about = about
        self.failed = False
        self._last_steps: dict[str, int] = {}
        self._suffix = f".{about['provenance']['identity']}"
        with self.surviving():
            for path in sorted(folder.glob(EVENTS)):
                if IDENTITY.fullmatch(path.suffix) and path.suffix != self._suffix:  # the data or the code have changed
                    path.unlink()
                    continue
                for event in LegacyEventFileLoader(str(path)).Load():
                    self._last_steps.update({value.tag: event.step for value in event.summary.value})
            self.writer: Any = SummaryWriter(str(folder), max_queue=10_000, flush_secs=5, filename_suffix=self._suffix)
            self._show_settings({})

    def __enter__(self) -> Self:
        self._outer_hook = threading.excepthook
        threading.excepthook = self._on_thread_error
        return self

    def __exit__(self, *_: object) -> None:
        if hasattr(self, "writer"):
            with self.surviving():
                self.writer.close()
        threading.excepthook = self._outer_hook

    @contextmanager
    def surviving(self) -> Iterator[None]:
        """A context in which an error is logged, and ends the events but not the run."""
        try:
            yield
        except Exception as error:  # noqa: BLE001  (curves are not worth a model)
            self._fail(error)

    def _on_thread_error(self, event: threading.ExceptHookArgs) -> None:
        """The writer has a thread of its own, which would print a traceback."""
        if type(event.thread).__module__.startswith("tensorboard."):
            self._fail(event.exc_value)
        else:
            self._outer_hook(event)

    def _fail(self, error: BaseException | None) -> None:
        if not self.failed:
            self.failed = True
            log.warning("warning: TensorBoard's events cannot be written (%s); the run goes on without them", error)

    def _is_new(self, tag: str, step: int) -> bool:
        """Whether a step is to be written. It then counts as written."""
        if self.failed or step <= self._last_steps.get(tag, -1):
            return False
        self._last_steps[tag] = step
        return True

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        """Add a point to each of some curves, by their tags, unless its value is NaN."""
        new = {tag: value for tag, value in values.items() if not math.isnan(value) and self._is_new(tag, step)}
        if new:
            with self.surviving():
                points = [Summary.Value(tag=tag, simple_value=value) for tag, value in new.items()]
                self.writer.file_writer.add_summary(Summary(value=points), step)

    def histogram(self, tag: str, values: np.ndarray, step: int) -> None:
        """Add the distribution of some finite numbers."""
        if np.isfinite(values).all() and self._is_new(tag, step):
            self.writer.add_histogram(tag, values, step, bins=HISTOGRAM_BINS)

    def summarise(self, result: Result) -> None:
        """Write a finished run's metrics, and its ROC and PR curves or its plot."""
        if not self.failed:
            with self.surviving():
                self._metrics(result)
                self.writer.file_writer.add_summary(self._success)

    def _metrics(self, result: Result) -> None:
        for name, value in result.metrics.items():
            if not name.endswith(("_mean", "_std")):
                self.scalars({f"evaluation/{name}": value}, 0)  # the HParams table shows the tags that sort first
        for name, figure in plots_of(result).items():
            if self._is_new(name, 0):
                from matplotlib.backends.backend_agg import FigureCanvasAgg

                canvas = FigureCanvasAgg(figure)
                canvas.draw()
                self.writer.add_image(name, np.asarray(canvas.buffer_rgba())[..., :3], dataformats="HWC")
        for level in LEVELS:
            if f"{level}_auc" in result.metrics and result.target.is_categorical:
                labels, scores = _on_one_scale(result, level)
                self._roc_curve(level, *_cumulative_counts(labels, scores))
                self.pr_curve(f"pr/{level}", labels, scores, 0)

    def show_choices(self, by_fold: Sequence[Mapping[str, Any]], final: Mapping[str, Any]) -> None:
        """Write the parameters that a search chose: each fold's as curves, and the final model's into HParams."""
        for fold, chosen in enumerate(by_fold):
            self.scalars({f"search/{name}": own for name, own in chosen.items() if isinstance(own, int | float)}, fold)
        if final and not self.failed:
            with self.surviving():
                self._show_settings(final)

    def _show_settings(self, chosen: Mapping[str, Any]) -> None:
        """A parameter that is searched is shown only once it has been chosen."""
        searched = self.about["searched"]
        keys = {name: f"learner.{name.replace('__', '.')}" for name in searched}
        shown = {key: value for key, value in flattened(self.about["settings"]) if not NOT_SHOWN.search(key)}
        shown = {key: value for key, value in shown.items() if key not in keys.values()} | self.about["choices"]
        seed = shown.get("seed")  # which would otherwise fill the table's first columns under three names
        shown = {key: value for key, value in shown.items() if not (key.endswith(".random_state") and value == seed)}
        shown |= dict(flattened({keys.get(name, name): value for name, value in chosen.items()}))
        shown |= {"searched": ", ".join(searched)} if searched else {}
        # `add_hparams` would put these in a run of their own, apart from the curves. It would also declare the
        # table's columns, and TensorBoard would take one run's for a whole sweep; without that, it takes every run's.
        _declared_columns, start, self._success = hparams(shown, {})
        if searched:  # TensorBoard takes a run's first settings, so those that will change need a file of their own
            with replacing(self.folder / SETTINGS_FILE.format(self._suffix)) as temporary, temporary.open("wb") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), summary=start).SerializeToString())
        elif self._is_new(start.value[0].tag, 0):
            self.writer.file_writer.add_summary(start)
            self.writer.flush()

    def _roc_curve(self, level: str, tp: np.ndarray, fp: np.ndarray) -> None:
        # A scalar's step is the only free axis, so a ROC curve is the TPR at each thousandth of FPR.
        fpr_steps = np.arange(1001) / 1000
        tpr_at_steps = np.interp(fpr_steps, fp / fp[-1], tp / tp[-1])
        for step, tpr in enumerate(tpr_at_steps):
            self.scalars({f"roc/{level}_tpr_by_fpr_per_mille": tpr}, step)

    def pr_curve(self, tag: str, labels: np.ndarray, scores: np.ndarray, step: int) -> None:
        """Add precision against recall, for flat labels of 0 and 1, unless none is 1."""
        if not (labels.any() and self._is_new(tag, step)):
            return
        tp, fp = _cumulative_counts(labels, scores)
        n_positives = tp[-1]
        n_negatives = fp[-1]
        # Scores are not probabilities, so the thresholds are spaced evenly in rank, from the lowest up.
        thresholds = np.linspace(len(tp) - 1, 1, PR_POINTS).round().astype(np.int64)
        tp = tp[thresholds]
        fp = fp[thresholds]
        self.writer.add_pr_curve_raw(
            tag,
            true_positive_counts=tp,
            false_positive_counts=fp,
            true_negative_counts=n_negatives - fp,
            false_negative_counts=n_positives - tp,
            precision=tp / (tp + fp),
            recall=tp / n_positives,
            global_step=step,
            num_thresholds=PR_POINTS,
        )


def _cumulative_counts(labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """True and false positives at each threshold, from above the highest score down."""
    positives, negatives = counts_by_score(labels, scores)
    return np.append(0, positives.cumsum()), np.append(0, negatives.cumsum())


def _on_one_scale(result: Result, level: str) -> tuple[np.ndarray, np.ndarray]:
    """Flat labels of 0 and 1, and their aligned scores, for a curve of all the folds and all the classes or labels."""
    labels = []
    scores = []
    for repeat in result.held_out().repeats(level):
        for _, own_labels, own_scores, stratum in repeat.binary_problems():
            labels.append(own_labels)
            scores.append(aligned_scores(own_labels, own_scores, stratum))
    return np.concatenate(labels), np.concatenate(scores)
