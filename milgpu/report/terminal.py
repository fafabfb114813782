"""Progress bars, and the lines and the table that a run prints."""

import itertools
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from milgpu.core.annotations import is_annotated
from milgpu.core.dataset import Dataset
from milgpu.core.labels import is_unknown
from milgpu.core.metrics import auc_within_folds, defined_mean
from milgpu.core.targets import Target
from milgpu.evaluation.out_of_fold import HeldOut
from milgpu.evaluation.results import Result
from milgpu.evaluation.risk_groups import risk_groups
from milgpu.runtime.errors import listed
from milgpu.runtime.monitor import Advance, Monitor

log = logging.getLogger(__name__)

FIRST_WAITS = (5.0, 10.0, 15.0, 30.0)  # seconds between the lines of progress in a log
LATER_WAIT = 60.0
MOST_COUNTS = 3  # in such a line
SKEWED_FOLDS = (
    "the folds have very different shares of the classes, so accuracy, log loss and the like may be worse than on "
    "new bags from the same mix, and have no interval. AUC and average precision are not affected."
)
IN_USERS_UNITS = ("rmse", "mae")
SMALL = 0.1
MOST_DIGITS = 5


class Progress(Monitor):
    """A monitor that draws a bar on a terminal, for work that has taken a second.

    Without a terminal, as in a redirected log, it logs a line now and then.
    """

    def __init__(self) -> None:
        self._counts: list[_Count] = []  # of the work that is going on, from the outermost in

    @contextmanager
    def progress(self, name: str, total: int) -> Iterator[Advance]:
        lock = threading.Lock()
        count = _Count(name, total)
        with tqdm(desc=name, total=total, unit="", delay=1, leave=False, miniters=0, disable=None) as bar:

            def advance(done: int) -> None:
                with lock:
                    count.done += done
                    bar.update(done)

            ticking: AbstractContextManager[None]
            if not bar.disable:  # a bar is drawn only when it advances, which a long step would put off
                ticking = _ticking(lambda: advance(0), itertools.repeat(1))
            else:
                waits = itertools.chain(FIRST_WAITS, itertools.repeat(LATER_WAIT))
                ticking = nullcontext() if self._counts else _ticking(partial(self._log_line, time.monotonic()), waits)
            self._counts.append(count)
            try:
                with ticking:
                    yield advance
            finally:
                self._counts.remove(count)

    def _log_line(self, began: float) -> None:
        counts = "; ".join(f"{own.name} {own.done:,} of {own.total:,}" for own in self._counts[:MOST_COUNTS])
        log.info("after %s: %s", tqdm.format_interval(time.monotonic() - began), counts)


@dataclass(eq=False)
class _Count:
    name: str
    total: int
    done: int = 0


@contextmanager
def _ticking(action: Callable[[], None], waits: Iterator[float]) -> Iterator[None]:
    """Inside, a thread acts after each of some waits, which are in seconds."""
    ended = threading.Event()

    def tick() -> None:
        while not ended.wait(next(waits)):
            action()

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        ended.set()
        ticker.join()


def describe(data: Dataset, target: Target) -> str:
    """One line for the log, which counts the bags, instances, features, labels and groups."""
    bags = f"{len(data):,} bags"
    about_labels = target.describe(data.in_terms_of(target).labels)
    if about_labels:
        bags += f" ({about_labels})"
    instances = f"{data.bags.n_instances:,} instances"
    if data.instance_labels is not None:
        n_labelled = (~is_unknown(data.instance_labels)).sum()
        instances += f" ({n_labelled:,} labelled)"
    if n_annotated := is_annotated(data.bags).sum():
        instances += f" ({n_annotated:,} annotated)"
    counts = [bags, instances, f"{data.bags.n_features:,} features"]
    if data.bags.covariates is not None:
        gaps = np.isnan(data.bags.covariates.values).any(1).sum()
        counts.append(
            f"{data.bags.covariates.values.shape[1]:,} covariates" + (f" ({gaps:,} bags lack some)" if gaps else "")
        )
    if data.groups is not None:
        n_groups = len(set(data.groups.tolist()))
        counts.append(f"{n_groups:,} groups")
    return "data: " + ", ".join(counts)


def smoothing(model: Any) -> str:
    """One line for the log on what a fitted `Smoothed` has found and done."""
    done = f"are smoothed by {model.amount_:.2f}" if model.amount_ else "are not smoothed"
    return f"positions: the scores of neighbours have a correlation of {model.likeness_:.2f}, and {done}"


def parameters(values: Mapping[str, Any]) -> str:
    """Parameters as "C=0.316, kernel=rbf", with floats to three significant digits."""
    shown = {name: f"{value:.3g}" if isinstance(value, float) else value for name, value in values.items()}
    return ", ".join(f"{name}={value}" for name, value in shown.items())


def table(result: Result, intervals: Mapping[str, tuple[float, float]]) -> str:
    """A text table of each metric at each level with labels, with any interval, and the folds' mean and spread."""
    return aligned(table_rows(result, intervals))


def table_rows(result: Result, intervals: Mapping[str, tuple[float, float]]) -> list[list[str]]:
    """The cells of `table`, with its header first."""
    metrics = result.metrics
    measures = list(result.target.all_metrics if result.has_probabilities else result.target.metrics)
    columns = [["", *measures]]
    for level in result.levels:
        names = [f"{level}_{measure}" for measure in measures]
        if not any(name in metrics for name in names):
            continue
        values = [format_metric(metrics[name], name) if name in metrics else "-" for name in names]
        columns.append([f"{level}s", *values])
        ranges = [format_interval(intervals[name], name) if name in intervals else "" for name in names]
        if any(ranges):
            columns.append(["95% interval", *ranges])
        if len(result.folds) > 1:
            columns.append(["fold mean (sd)", *(_spread_cell(metrics, name) for name in names)])
    return [list(row) for row in zip(*columns, strict=True)]


def notes(result: Result) -> list[str]:
    """The lines that follow the `table`."""
    lines = []
    if "group" in result.levels:
        n_groups = len(result.pooled("group")[0]) // result.repeats
        lines.append(f"groups: {n_groups:,} with one label each, scored by the mean of their bags")
    held_out = result.held_out()
    if "bag_auc" in result.metrics and result.target.n_outputs > 1:
        lines.append(_by_label(held_out))
    lone_columns = sorted(set().union(*held_out.unlearnable_labels))
    if lone_columns:
        names = list(result.target.binary_problems(held_out.rows["bag"].codes))
        lines.append(
            f"left out of the means: {listed([names[column] for column in lone_columns])}. Only one fold has such a "
            "label, or lacks it, so the model that is tested on it could not learn it."
        )
    if held_out.has_skewed_folds:
        lines.append(SKEWED_FOLDS)
    if "bag_c_index" in result.metrics:
        lines.append(f"high against low risk: {risk_groups(result).summary()}")
    if point := result.operating_point():
        reached = ", ".join(f"{name} {point[name]:.3f}" for name in ("recall", "precision") if name in point)
        flagged = f"{point['budget']:.1%} of the bags are flagged"
        lines.append(f"wanted a {point['method']} of {point['level']:g}: {flagged}{reached and ', with '}{reached}")
    return lines


def _by_label(held_out: HeldOut) -> str:
    """The AUC of each class or label, of which `bag_auc` is the mean."""
    aucs = defaultdict(list)
    for repeat in held_out.repeats("bag"):
        for column, labels, scores, stratum in repeat.binary_problems():
            aucs[column].append(auc_within_folds(labels, scores, stratum)(None))
    rows = [["", "positive bags", "auc"]]
    for column, (name, labels) in enumerate(held_out.target.binary_problems(held_out.rows["bag"].codes).items()):
        value = defined_mean(aucs[column])
        n_positive = np.count_nonzero(labels == 1) // held_out.n_repeats
        rows.append([str(name), f"{n_positive:,}", "-" if np.isnan(value) else format_metric(value, "bag_auc")])
    return aligned(rows)


def _spread_cell(metrics: Mapping[str, float], name: str) -> str:
    if f"{name}_mean" not in metrics:
        return "-"
    mean = metrics[f"{name}_mean"]
    deviation = metrics[f"{name}_std"]
    return f"{format_metric(mean, name)} ({format_metric(deviation, name)})"


def aligned(rows: list[list[str]]) -> str:
    """Rows of cells as a text table between two newlines. The first column is aligned left, and the rest right."""
    name_width, *widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *cells in rows:
        padded = [cell.rjust(width + 3) for cell, width in zip(cells, widths, strict=True)]
        lines.append(name.ljust(name_width) + "".join(padded))
    return "\n" + "\n".join(lines) + "\n"


def format_metric(value: float, metric: str, digits: int = 3, signed: bool = False) -> str:
    """With so many decimals; or significant digits, for a small error in the labels' own units, such as mol/l."""
    is_small = metric.partition("_")[2] in IN_USERS_UNITS and 0 < abs(value) < SMALL
    return f"{value:{'+' if signed else ''}.{digits}{'g' if is_small else 'f'}}"


def format_interval(ends: Iterable[float], metric: str, signed: bool = False) -> str:
    """Such as "0.86 to 0.95". The `signed` ends of a difference get one more digit, and so do ends that lie close."""
    low, high = ends
    digits = 3 if signed else 2
    while digits < MOST_DIGITS and 0 < high - low < 10**-digits and metric.partition("_")[2] not in IN_USERS_UNITS:
        digits += 1
    return " to ".join(format_metric(end, metric, digits, signed) for end in (low, high))
