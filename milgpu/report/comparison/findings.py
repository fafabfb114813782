"""Learners against data sets: the tables, and what can be said of them.

A measure is a metric's name without the level, such as "auc". A metric's name has both, such as "bag_auc".
"""

import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import compress
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from milgpu.core.targets import METRICS
from milgpu.evaluation.agreement import global_ranking
from milgpu.evaluation.out_of_fold import Luck, difference
from milgpu.evaluation.ranking import average_ranks, compare_ranks
from milgpu.report.comparison.names import release_of
from milgpu.report.comparison.runs import TABLES, FinishedRun
from milgpu.report.plots import literal
from milgpu.report.rank_plots import bag_against_instance, critical_difference_diagram
from milgpu.report.terminal import SKEWED_FOLDS, format_interval, format_metric

NOTE_WIDTH = 110  # letters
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
    order : sequence of str
        The learners and the data sets that come first.
    never_ran : sequence of (Path, str)
        The folder of a sweep, and the overrides of a job of it that has no run.
    repeated : dict from Path to Path
        For each run that only repeats one of the `runs`, and so is not among them, that one's folder.
    """

    runs: Sequence[FinishedRun]
    unfinished: dict[Path, str]
    measures: Sequence[str]
    alpha: float
    reference: str | None = None
    order: Sequence[str] = ()
    never_ran: Sequence[tuple[Path, str]] = ()
    repeated: dict[Path, Path] = field(default_factory=dict)

    @cached_property
    def learners(self) -> list[str]:
        """The learners' names: those in `order`, and then the others as they first appear."""
        return self._ordered([run.learner for run in self.runs])

    @cached_property
    def datasets(self) -> list[str]:
        """Likewise the data sets' names."""
        return self._ordered([run.dataset for run in self.runs])

    def _ordered(self, names: list[str]) -> list[str]:
        return list(dict.fromkeys([*(name for name in self.order if name in names), *names]))

    @cached_property
    def cells(self) -> dict[tuple[str, str], list[FinishedRun]]:
        """The runs of each (data set, learner) that has any."""
        cells: dict[tuple[str, str], list[FinishedRun]] = {}
        for run in sorted(
            self.runs, key=lambda run: (self.learners.index(run.learner), self.datasets.index(run.dataset))
        ):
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
            data set's best. If every learner has two or more data sets, their mean and the mean rank follow.
        """
        table = self.tables[metric]
        rows = self._as_text(metric, table, self._is_best(metric, table[0]))
        return self._with_summary(metric, rows, table[0])

    def spread_tables(self) -> Iterator[tuple[str, str, list[list[str]]]]:
        """The tables of means with deviations, over the folds and over the seeds: each one's metric, kind and rows."""
        for metric in self.tables:
            for kind, values_of in (("folds", _over_folds), ("seeds", _over_seeds)):
                table = self._tables_of([metric], partial(self._mean_and_deviation, values_of)).get(metric)
                if table is None or np.isnan(table[1]).all():
                    continue
                means, deviations, _ = table
                kept = np.flatnonzero(~np.isnan(means).all(1))
                rows = [[f"{metric} over {kind}", *(self.datasets[index] for index in kept)]]
                by_learner = zip(means[kept].T, deviations[kept].T, self._is_best(metric, means)[kept].T, strict=True)
                for learner, columns in zip(self.learners, by_learner, strict=True):
                    rows.append([learner, *(_spread_text(metric, *cell) for cell in zip(*columns, strict=True))])
                yield metric, kind, self._with_summary(metric, rows, means)

    def _mean_and_deviation(
        self, values_of: Callable[[FinishedRun, str], ArrayLike], metric: str, dataset: str, learner: str
    ) -> ArrayLike:
        values = np.concatenate([values_of(run, metric) for run in self.cells[dataset, learner]])
        if not len(values):
            return np.nan
        return values.mean(), values.std(ddof=1) if len(values) > 1 else np.nan, len(values)

    def _is_best(self, metric: str, values: np.ndarray) -> np.ndarray:
        return _is_highest(_oriented(metric, values)) & (len(self.learners) > 1)

    def _with_summary(self, metric: str, rows: list[list[str]], values: np.ndarray) -> list[list[str]]:
        """Some rows with columns for the mean and the mean rank, over the data sets that every learner has."""
        complete = values[~np.isnan(values).any(1)]
        if len(complete) < 2 or len(self.learners) < 2:
            return rows
        means, ranks = complete.mean(0), average_ranks(_oriented(metric, complete))
        of_some = "" if len(complete) == len(rows[0]) - 1 else f" of {len(complete)}"
        summaries = [[f"mean{of_some}", f"rank{of_some}"]]
        for mean, is_best, rank in zip(means, self._is_best(metric, means), ranks, strict=True):
            summaries.append(
                ["*" * int(is_best) + format_metric(mean, metric), "*" * int(rank == ranks.min()) + f"{rank:.2f}"]
            )
        return [row + summary for row, summary in zip(rows, summaries, strict=True)]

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
        for dataset in dict.fromkeys(run.dataset for run in self.runs if run.has_annotated_instances):
            yield f"On {dataset} some runs' instance figures leave out annotated instances; compare them on new bags."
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
        if lone := self._with_unknown_luck():
            yield (
                f"There is only one seed of {', '.join(lone)}, so a difference allows for as much variance between "
                "seeds as between test sets. Sweep seed=0,1,2,3,4 to measure it."
            )
        if len(releases := dict.fromkeys(map(release_of, self.runs))) > 1:
            yield f"The runs come from different versions of milgpu: {', '.join(releases)}."
        if any(" code=" in learner for learner in self.learners):
            yield "Runs whose code differs have rows of their own. Each run.json has the checksums under provenance."
        for folder, first in self.repeated.items():
            yield f"Counted once: {folder} repeats {first}"
        for folder, reason in self.unfinished.items():
            yield f"Unfinished: {folder}: {reason}"
        for sweep, job in self.never_ran:
            yield f"Never ran: {sweep}: {job}"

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
        estimates = ([run.estimates[metric] for run in runs] for runs in (ours, theirs))
        estimate = difference(next(estimates), next(estimates), self._luck(metric, ours, theirs))
        return estimate.value, *estimate.interval()

    def _luck(self, metric: str, ours: Sequence[FinishedRun], theirs: Sequence[FinishedRun]) -> list[Luck]:
        """What the seeds add to the variance of the difference between two cells.

        Where each run has a partner with its seed and its folds, what those do to both drops out of the difference.
        """
        partners = [
            {(run.facts.get("settings", {}).get("seed"), run.folds): run for run in runs} for runs in (ours, theirs)
        ]
        if 1 < len(ours) == len(theirs) == len(partners[0]) and partners[0].keys() == partners[1].keys():
            gaps = [run.metrics[metric] - partners[1][key].metrics[metric] for key, run in partners[0].items()]
            return [Luck.of_mean(gaps, len(gaps))]
        values = [
            [run.metrics[metric] for run in self._seeds_of(runs) if metric in run.metrics] for runs in (ours, theirs)
        ]
        luck = []
        for runs, own, others in zip((ours, theirs), values, reversed(values), strict=True):
            if len(own) > 1:
                luck.append(Luck.of_mean(own, len(runs)))
            elif runs[0].is_random:
                # Bouthillier et al. (MLSys 2021) found seeds to vary less than test sets. Or they vary as the rival's.
                guesses = [Luck(runs[0].estimates[metric].variance, math.inf)]
                guesses += [Luck.of_mean(others, 1)] if len(others) > 1 else []
                luck.append(max(guesses, key=Luck.margin))
        return luck

    def _seeds_of(self, cell: Sequence[FinishedRun]) -> list[FinishedRun]:
        """A cell's runs. Saved models have a row each, so one of them comes with the other seeds of its method."""
        first = cell[0]
        if not (first.provenance and first.is_random and first.facts.get("command") == "predict"):
            return list(cell)
        kin = {
            run.provenance["identity"]: run
            for run in self.runs
            if all(run.provenance.get(key) == first.provenance[key] for key in ("method", "data", "milgpu"))
        }
        own = {run.provenance.get("identity") for run in cell}
        return [*cell, *(run for identity, run in kin.items() if identity not in own)]

    def _with_unknown_luck(self) -> list[str]:
        """The random learners that have a single seed on some data set, if there are differences."""
        lone = (
            learner for (_, learner), runs in self.cells.items() if runs[0].is_random and len(self._seeds_of(runs)) == 1
        )
        return list(dict.fromkeys(lone)) if self.differences else []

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
            note = f"on {', '.join(datasets)}" + self._left_out(datasets, "for want of instance labels")
            yield f"Ranks by {measure}, {note}", _with_note(bag_against_instance(learners, ranks, means, measure), note)

    def _critical_difference_diagrams(self) -> Iterator[tuple[str, Figure]]:
        for metric, (values, _, _) in self.tables.items():
            is_complete = ~np.isnan(values).any(1)
            complete = values[is_complete]
            if len(complete) < FEWEST_FOR_RANKS or len(self.learners) < 2:
                continue
            ranks = compare_ranks(_oriented(metric, complete), self.alpha)
            left_out = self._left_out(
                list(compress(self.datasets, is_complete)), "since some learner lacks this figure"
            )
            note = f"a bar joins learners that cannot be told apart{left_out}"
            figure = _with_note(critical_difference_diagram(self.learners, ranks, metric), note)
            yield f"{metric} over {len(complete)} data sets; {note}", figure

    def _left_out(self, shown: Sequence[str], reason: str) -> str:
        """The end of a caption, which names the other data sets."""
        others = [dataset for dataset in self.datasets if dataset not in shown]
        return f"; left out, {reason}: {', '.join(others)}" if others else ""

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


def _with_note(figure: Figure, note: str) -> Figure:
    """A figure that says below what its caption does, since its file will be used without that."""
    lines = textwrap.wrap(literal(note), NOTE_WIDTH)
    figure.set_figheight(figure.get_figheight() + 0.2 * len(lines))
    figure.supxlabel("\n".join(lines), size="small", color="dimgrey")
    return figure


def _over_folds(run: FinishedRun, metric: str) -> ArrayLike:
    return run.by_fold.get(metric, [])


def _over_seeds(run: FinishedRun, metric: str) -> ArrayLike:
    return [run.metrics[metric]] if metric in run.intervals else []


def _spread_text(metric: str, mean: float, deviation: float, starred: bool) -> str:
    if np.isnan(mean):
        return "-"
    spread = "" if np.isnan(deviation) else f" ± {format_metric(deviation, metric)}"
    return f"{'*' if starred else ''}{format_metric(mean, metric)}{spread}"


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


def are_paired(ours: Sequence[FinishedRun], theirs: Sequence[FinishedRun]) -> bool:
    """Whether two learners' runs were scored on the same bags, with the same labels and groups."""
    return {run.units for run in ours} == {run.units for run in theirs}
