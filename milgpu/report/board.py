"""TensorBoard events: curves while a run goes, then its metrics, ROC and PR curves and hyperparameters."""

import logging
import math
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from milgpu.core.metrics import aligned_scores, counts_by_score
from milgpu.evaluation.results import LEVELS, Result
from milgpu.report.plots import plots_of
from milgpu.report.run_files import flattened

log = logging.getLogger(__name__)

PR_POINTS = 127  # the most that torch writes
NOT_SHOWN = re.compile(r"_target_$|(^|\.)space\.")  # among the hyperparameters: classes, and search spaces


class Board:
    """A writer of one run's TensorBoard events. Use it in a `with` block, which closes the file.

    If the writer fails, that is logged as a warning, and the run goes on without events.

    Parameters
    ----------
    folder : Path
        The run folder.
    """

    def __init__(self, folder: Path) -> None:
        self.failed = False
        with self._surviving():
            self.writer = SummaryWriter(str(folder), flush_secs=5)

    def __enter__(self) -> Self:
        self._outer_hook = threading.excepthook
        threading.excepthook = self._on_thread_error
        return self

    def __exit__(self, *_: object) -> None:
        if hasattr(self, "writer"):
            with self._surviving():
                self.writer.close()
        threading.excepthook = self._outer_hook

    @contextmanager
    def _surviving(self) -> Iterator[None]:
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

    def scalar(self, tag: str, value: float, step: int) -> None:
        """Add a point to the curve `tag`, unless the value is NaN."""
        if not self.failed and not math.isnan(value):
            with self._surviving():
                self.writer.add_scalar(tag, value, step)

    def summarise(self, result: Result, settings: Mapping[str, Any], choices: Mapping[str, str]) -> None:
        """Write a finished run's hyperparameters, its metrics, and its ROC and PR curves or its plot.

        Parameters
        ----------
        result : Result
        settings : dict
            The run's nested config.
        choices : dict from str to str
            The option chosen in each config group.
        """
        if not self.failed:
            with self._surviving():
                self._hyperparameters(settings, choices)
                self._metrics(result)

    def _metrics(self, result: Result) -> None:
        for name, value in result.metrics.items():
            if not name.endswith(("_mean", "_std")):
                self.scalar(f"evaluation/{name}", value, 0)  # the HParams table shows the tags that sort first
        for name, figure in plots_of(result).items():
            canvas = FigureCanvasAgg(figure)
            canvas.draw()
            self.writer.add_image(name, np.asarray(canvas.buffer_rgba())[..., :3], dataformats="HWC")
        for level in LEVELS:
            if f"{level}_auc" in result.metrics and result.target.is_categorical:
                positives, negatives = counts_by_score(*_on_one_scale(result, level))
                # True and false positives at each threshold, from above the highest score down.
                tp = np.cumsum([0, *positives])
                fp = np.cumsum([0, *negatives])
                self._roc_curve(level, tp, fp)
                self._pr_curve(level, tp, fp)

    def _hyperparameters(self, settings: Mapping[str, Any], choices: Mapping[str, str]) -> None:
        shown = {key: value for key, value in flattened(settings) if not NOT_SHOWN.search(key)}
        shown.update(choices)
        # `add_hparams` would put these in a run of their own, apart from the curves. It would also declare the
        # table's columns, and TensorBoard would take one run's for a whole sweep; without that, it takes every run's.
        _declared_columns, *summaries = hparams(shown, {})
        for summary in summaries:
            self.writer.file_writer.add_summary(summary)  # type: ignore[attr-defined]

    def _roc_curve(self, level: str, tp: np.ndarray, fp: np.ndarray) -> None:
        # A scalar's step is the only free axis, so a ROC curve is the TPR at each thousandth of FPR.
        fpr_steps = np.arange(1001) / 1000
        tpr_at_steps = np.interp(fpr_steps, fp / fp[-1], tp / tp[-1])
        for step, tpr in enumerate(tpr_at_steps):
            self.scalar(f"roc/{level}_tpr_by_fpr_per_mille", tpr, step)

    def _pr_curve(self, level: str, tp: np.ndarray, fp: np.ndarray) -> None:
        n_positives = tp[-1]
        n_negatives = fp[-1]
        # Scores are not probabilities, so the thresholds are spaced evenly in rank, from the lowest up.
        thresholds = np.linspace(len(tp) - 1, 1, PR_POINTS).round().astype(np.int64)
        tp = tp[thresholds]
        fp = fp[thresholds]
        self.writer.add_pr_curve_raw(
            f"pr/{level}",
            true_positive_counts=tp,
            false_positive_counts=fp,
            true_negative_counts=n_negatives - fp,
            false_negative_counts=n_positives - tp,
            precision=tp / (tp + fp),
            recall=tp / n_positives,
            global_step=0,
            num_thresholds=PR_POINTS,
        )


def _on_one_scale(result: Result, level: str) -> tuple[np.ndarray, np.ndarray]:
    """Flat labels of 0 and 1, and their aligned scores, for a curve of all the folds and all the classes or labels."""
    labels = []
    scores = []
    for repeat in result.held_out().repeats(level):
        for _, own_labels, own_scores, stratum in repeat.binary_problems():
            labels.append(own_labels)
            scores.append(aligned_scores(own_labels, own_scores, stratum))
    return np.concatenate(labels), np.concatenate(scores)
