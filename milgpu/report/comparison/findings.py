"""Learners against data sets: the tables, and what can be said of them.

A measure is a metric's name without the level, such as "auc". A metric's name has both, such as "bag_auc".
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from milgpu.core.targets import METRICS
from milgpu.evaluation.agreement import global_ranking
from milgpu.evaluation.out_of_fold import difference
from milgpu.evaluation.ranking import compare_ranks
from milgpu.report.comparison.runs import TABLES, FinishedRun
from milgpu.report.rank_plots import bag_against_instance, critical_difference_diagram
from milgpu.report.terminal import SKEWED_FOLDS, format_interval, format_metric
from milgpu.runtime.errors import InputError, listed

FEWEST_FOR_RANKS = 3  # data sets that a critical-difference diagram needs


@dataclass
class Comparison:
    """Runs as tables of data sets by learners.

    The runs of one learner on one data set, such as a sweep's seeds, make one cell, which holds their mean.

    Attributes
    ----------
    runs : sequence of FinishedRun
        The finished runs, named by `name_runs`.
    unfinished : dict from Path to str
        For each other run folder, why it cannot be compared.
    measures : sequence of str
        The metrics to compare, without the level, such as "auc". Each says whether higher or lower is better.
    alpha : float
        The significance level of the Friedman and Nemenyi tests.
    reference : str or None
        The one of `learners` from which the others' `differences` are taken.
    """

    runs: Sequence[FinishedRun]
    unfinished: dict[Path, str]
    measures: Sequence[str]
    alpha: float
    reference: str | None = None

    @cached_property
    def learners(self) -> list[str]:
        """The learners' names, in order of first appearance."""
        return list(dict.fromkeys(run.learner for run in self.runs))

    @cached_property
    def datasets(self) -> list[str]:
        """The data sets' names, in order of first appearance."""
        return list(dict.fromkeys(run.dataset for run in self.runs))

    @cached_property
    def cells(self) -> dict[tuple[str, str], list[FinishedRun]]:
        """The runs of each (data set, learner) that has any."""
        cells: dict[tuple[str, str], list[FinishedRun]] = {}
        for run in self.runs:
            cells.setdefault((run.dataset, run.learner), []).append(run)
        return cells

    @cached_property
    def tables(self) -> dict[str, np.ndarray]:
        """For each metric that some run has, an array of shape (3, data sets, learners).

        It holds the values, and the low and the high ends of their intervals. A cell without the metric is NaN.
        """
        metrics = [f"{level}_{measure}" for measure in self.measures for level in TABLES]
        return self._tables_of(metrics, self._mean_of_runs)

    @cached_property
    def differences(self) -> dict[str, np.ndarray]:
        """Like `tables`, but each value less the `reference`'s. NaN unless both were scored on the same bags."""
        return self._tables_of(self.tables, self._difference_of_runs)

    def difference_rows(self, metric: str) -> list[list[str]]:
        """One of `differences` as text, like `rows`. A star marks an interval that excludes zero."""
        table = self.differences[metric]
        _, lows, highs = table
        header, *body = self._as_text(metric, table, (lows > 0) | (highs < 0), signed=True)
        header[0] += f", less that of {self.reference}"
        return [header, *(row for row in body if row[0] != self.reference)]

    def protocol_rows(self) -> list[list[str]]:
        """A header, and for each cell how it was measured and the mean time that this took."""
        rows = [["learner", "data set", "bags", "held out as", "runs", "device", "seconds"]]
        for (dataset, learner), runs in self.cells.items():
            sizes = (f"{run.n_bags:,}" + (f" in {run.n_groups:,} groups" if run.n_groups else "") for run in runs)
            protocols = (run.protocol for run in runs)
            devices = (str(run.facts.get("device", "-")) for run in runs)
            times = [run.facts["seconds"] for run in runs if "seconds" in run.facts]
            seconds = f"{np.mean(times):,.1f}" if times else "-"
            rows.append([learner, dataset, _each(sizes), _each(protocols), str(len(runs)), _each(devices), seconds])
        return rows

    def rows(self, metric: str) -> list[list[str]]:
        """One metric's table as text.

        Parameters
        ----------
        metric : str
            A key of `tables`.

        Returns
        -------
        list of list of str
            A header, then a row for each learner, with a column for each data set that has the metric. A star marks a
            data set's best.
        """
        table = self.tables[metric]
        return self._as_text(metric, table, _is_highest(_oriented(metric, table[0])) & (len(self.learners) > 1))

    def disagreements(self) -> Iterator[str]:
        """A sentence for each case in which no learner is the best on both bags and instances."""
        for measure, bag_values, instance_values, datasets in self._at_both_levels():
            bag_oriented = METRICS[measure].oriented(bag_values)
            instance_oriented = METRICS[measure].oriented(instance_values)
            cases = list(zip((f"On {dataset}" for dataset in datasets), bag_oriented, instance_oriented, strict=True))
            if len(datasets) > 1:
                on_bags = -global_ranking(bag_oriented)  # negated, since the best rank is the lowest
                on_instances = -global_ranking(instance_oriented)
                cases.append(("Over all data sets with instance labels", on_bags, on_instances))
            for where, on_bags, on_instances in cases:
                best_on_bags = list(compress(self.learners, _is_highest(on_bags)))
                best_on_instances = list(compress(self.learners, _is_highest(on_instances)))
                if set(best_on_bags).isdisjoint(best_on_instances):
                    yield (
                        f"{where}, by {measure}, the best bag classifier ({' and '.join(best_on_bags)}) "
                        f"is not the best instance classifier ({' and '.join(best_on_instances)})."
                    )

    def cautions(self) -> Iterator[str]:
        """A sentence for each thing that could mislead a reader of the tables, and for each unfinished run."""
        for dataset in self.datasets:
            groups = self._learners_by_folds(dataset)
            if len(groups) > 1:
                sides = " against ".join(", ".join(learners) for learners in groups)
                yield f"On {dataset} the runs used different folds ({sides}), so part of a difference is the folds'."
        for (dataset, learner), runs in self.cells.items():
            theirs = self.cells.get((dataset, str(self.reference)))
            if theirs and not are_paired(runs, theirs):
                yield f"On {dataset}, {learner} and {self.reference} are not paired: bags, labels or groups differ."
        for dataset in dict.fromkeys(run.dataset for run in self.runs if run.n_groups == 1):
            yield f"All the bags of {dataset} are of one group, so there is no interval."
        for dataset in dict.fromkeys(run.dataset for run in self.runs if run.has_skewed_folds):
            yield f"On {dataset} {SKEWED_FOLDS}"
        if any(METRICS[measure].of_probabilities for measure in self.measures):
            lacking = dict.fromkeys(run.learner for run in self.runs if "bag_log_loss" not in run.metrics)
            if lacking:
                yield f"There are no probabilities from {', '.join(lacking)}; train with calibration=sigmoid."
        most_runs = max(len(runs) for runs in self.cells.values())
        if most_runs > 1:
            yield (
                f"A cell and its interval's ends are the mean of up to {most_runs} runs "
                "of one learner on the same data."
            )
        if any((run.folder.parent / "optimization_results.yaml").exists() for run in self.runs):
            yield "A sweeper chose some of these settings by their figures, so the best are no longer held-out figures."
        for folder, reason in self.unfinished.items():
            yield f"Unfinished: {folder}: {reason}"

    def figures(self) -> Iterator[tuple[str, Figure]]:
        """Each plot's caption and figure: the ranks on bags against those on instances, then critical differences."""
        yield from self._bag_against_instance_plots()
        yield from self._critical_difference_diagrams()

    def _as_text(self, metric: str, table: np.ndarray, is_starred: np.ndarray, signed: bool = False) -> list[list[str]]:
        """The rows of a table, without the data sets that have no value. `is_starred` is (data sets, learners)."""
        kept = np.flatnonzero(~np.isnan(table[0]).all(1))
        rows = [[metric, *(self.datasets[index] for index in kept)]]
        for learner, cells, stars in zip(self.learners, table[:, kept].T, is_starred[kept].T, strict=True):
            texts = [_cell_text(metric, cell, starred, signed) for cell, starred in zip(cells, stars, strict=True)]
            rows.append([learner, *texts])
        return rows

    def _tables_of(self, metrics: Iterable[str], cell: Callable[[str, str, str], ArrayLike]) -> dict[str, np.ndarray]:
        """For each metric, the results of `cell(metric, dataset, learner)`, unless they are all NaN."""
        tables = {}
        for metric in metrics:
            table = np.full((3, len(self.datasets), len(self.learners)), np.nan)
            for dataset, learner in self.cells:
                table[:, self.datasets.index(dataset), self.learners.index(learner)] = cell(metric, dataset, learner)
            if not np.isnan(table).all():
                tables[metric] = table
        return tables

    def _mean_of_runs(self, metric: str, dataset: str, learner: str) -> ArrayLike:
        runs = self.cells[dataset, learner]
        measured = [(run.metrics[metric], *run.intervals[metric]) for run in runs if metric in run.intervals]
        return np.mean(measured, 0) if measured else np.nan

    def _difference_of_runs(self, metric: str, dataset: str, learner: str) -> ArrayLike:
        """The mean of a metric over a cell's runs, less that over the reference's, and its 95% interval."""
        ours = self.cells[dataset, learner]
        theirs = self.cells.get((dataset, str(self.reference)), [])
        is_compared = self.reference not in (None, learner) and are_paired(ours, theirs)
        if not is_compared or any(metric not in run.estimates for run in (*ours, *theirs)):
            return np.nan
        estimate = difference([run.estimates[metric] for run in ours], [run.estimates[metric] for run in theirs])
        return estimate.value, *estimate.interval()

    def _learners_by_folds(self, dataset: str) -> list[list[str]]:
        """The learners that ran on a data set, in groups that used the same folds."""
        groups: dict[frozenset[str], list[str]] = {}
        for (cell_dataset, learner), runs in self.cells.items():
            if cell_dataset == dataset:
                folds = frozenset(run.folds for run in runs)
                groups.setdefault(folds, []).append(learner)
        return list(groups.values())

    def _bag_against_instance_plots(self) -> Iterator[tuple[str, Figure]]:
        for measure, bag_values, instance_values, datasets in self._at_both_levels():
            kept = np.flatnonzero(~np.isnan(bag_values).all(0))
            if len(kept) < 2:
                continue
            learners = [self.learners[index] for index in kept]
            on_bags = bag_values[:, kept]
            on_instances = instance_values[:, kept]
            oriented = METRICS[measure].oriented
            ranks = (global_ranking(oriented(on_bags)), global_ranking(oriented(on_instances)))
            means = (np.nanmean(on_bags, 0), np.nanmean(on_instances, 0))
            caption = f"Ranks by {measure}, on {', '.join(datasets)}"
            yield caption, bag_against_instance(learners, ranks, means, measure)

    def _critical_difference_diagrams(self) -> Iterator[tuple[str, Figure]]:
        for metric, (values, _, _) in self.tables.items():
            complete = values[~np.isnan(values).any(1)]  # the data sets on which every learner ran
            if len(complete) < FEWEST_FOR_RANKS or len(self.learners) < 2:
                continue
            ranks = compare_ranks(_oriented(metric, complete), self.alpha)
            caption = f"{metric} over {len(complete)} data sets; a bar joins learners that cannot be told apart"
            yield caption, critical_difference_diagram(self.learners, ranks, metric)

    def _at_both_levels(self) -> Iterator[tuple[str, np.ndarray, np.ndarray, list[str]]]:
        """Each measure, its values on bags and on instances, and the names of the data sets that have both.

        The values have shape (those data sets, learners), and are NaN in a cell that lacks either level.
        """
        for measure in self.measures:
            if f"bag_{measure}" not in self.tables or f"instance_{measure}" not in self.tables:
                continue
            bag_values = self.tables[f"bag_{measure}"][0]
            instance_values = self.tables[f"instance_{measure}"][0]
            has_both = ~np.isnan(bag_values + instance_values)
            kept = np.flatnonzero(has_both.any(1))
            if len(kept):
                bag_values = np.where(has_both, bag_values, np.nan)[kept]
                instance_values = np.where(has_both, instance_values, np.nan)[kept]
                yield measure, bag_values, instance_values, [self.datasets[index] for index in kept]


def _oriented(metric: str, values: np.ndarray) -> np.ndarray:
    """Values of a metric such as "bag_auc", negated if need be, so that the highest is the best."""
    _, _, measure = metric.partition("_")
    return METRICS[measure].oriented(values)


def _is_highest(values: np.ndarray) -> np.ndarray:
    """Which values are the highest along the last axis, or equal that but for rounding. NaN never is."""
    highest = np.nanmax(values, -1, keepdims=True, initial=-np.inf)
    return np.isclose(values, highest, rtol=1e-11, atol=0)


def _each(texts: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(texts))


def _cell_text(metric: str, cell: np.ndarray, starred: bool, signed: bool) -> str:
    value, low, high = cell
    if np.isnan(value):
        return "-"
    star = "*" if starred else ""
    interval = "" if np.isnan(low) else f" ({format_interval((low, high), metric, signed)})"
    return f"{star}{format_metric(value, metric, signed=signed)}{interval}"


def find_reference(given: Any, runs: Sequence[FinishedRun]) -> str | None:
    """The name of the learner that a user chose, by that name or by the folder of one of its runs."""
    if given is None:
        return None
    learners = list(dict.fromkeys(run.learner for run in runs))
    if str(given) in learners:
        return str(given)
    for run in runs:
        if run.folder.resolve() == Path(str(given)).expanduser().resolve():
            return run.learner
    raise InputError(
        f"reference must be the folder of one of the runs, or one of {listed(learners, 12)}; got {given!r}"
    )


def are_paired(ours: Sequence[FinishedRun], theirs: Sequence[FinishedRun]) -> bool:
    """Whether two learners' runs were scored on the same bags, with the same labels and groups."""
    return {run.units for run in ours} == {run.units for run in theirs}
