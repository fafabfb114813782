"""TensorBoard events: curves while a run goes, then its metrics, ROC and PR curves and hyperparameters."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from milgpu.core.metrics import counts_by_score
from milgpu.evaluation.metrics import LEVELS
from milgpu.evaluation.results import Result
from milgpu.report.settings import flattened

PR_POINTS = 127  # the most that torch writes


class Board:
    def __init__(self, folder: Path) -> None:
        self.writer = SummaryWriter(str(folder), flush_secs=5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.writer.close()

    def scalar(self, tag: str, value: float, step: int) -> None:
        if not math.isnan(value):
            self.writer.add_scalar(tag, value, step)

    def summarise(self, result: Result, settings: Mapping[str, Any], choices: Mapping[str, str]) -> None:
        shown = {key: value for key, value in flattened(settings) if not key.endswith("_target_")} | dict(choices)
        # `add_hparams` would put these in a run of their own, apart from the curves. It would also declare the
        # table's columns, and TensorBoard would take one run's for a whole sweep; without that, it takes every run's.
        for summary in hparams(shown, {})[1:]:
            self.writer.file_writer.add_summary(summary)  # type: ignore[attr-defined]
        for name, value in result.metrics.items():
            if not name.endswith(("_mean", "_std")):
                self.scalar(f"evaluation/{name}", value, 0)  # the table shows the tags that sort first
        for level in LEVELS:
            if f"{level}_auc" in result.metrics:
                truth, scores = result.pooled(level)
                if scores.ndim == 2:  # every class against the rest, pooled
                    scores, truth = scores[truth >= 0], truth[truth >= 0, None] == np.arange(scores.shape[1])
                    scores, truth = scores.ravel(), truth.ravel().astype(np.int64)
                self._curves(level, *counts_by_score(truth[truth >= 0], scores[truth >= 0]))

    def _curves(self, level: str, positives: np.ndarray, negatives: np.ndarray) -> None:
        tp, fp = np.cumsum([0, *positives]), np.cumsum([0, *negatives])
        # A scalar's step is the only free axis, so a ROC curve is the TPR at each thousandth of FPR.
        for step, rate in enumerate(np.interp(np.arange(1001) / 1000, fp / fp[-1], tp / tp[-1])):
            self.scalar(f"roc/{level}_tpr_by_fpr_per_mille", rate, step)
        # Scores are not probabilities, so the thresholds are spaced evenly in rank, from the lowest up.
        cuts = np.linspace(len(tp) - 1, 1, PR_POINTS).round().astype(np.int64)
        hits, alarms = tp[cuts], fp[cuts]
        counts = (hits, alarms, fp[-1] - alarms, tp[-1] - hits)
        self.writer.add_pr_curve_raw(f"pr/{level}", *counts, hits / (hits + alarms), hits / tp[-1], 0, PR_POINTS)
