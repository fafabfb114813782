"""Learners against data sets: the tables, and what can be said of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from milgpu.evaluation.agreement import global_ranking
from milgpu.evaluation.metrics import LEVELS
from milgpu.evaluation.ranking import compare_ranks
from milgpu.report.comparison.runs import Run
from milgpu.report.rank_plots import bag_against_instance, critical_difference_diagram

FEWEST_FOR_RANKS = 3  # data sets


@dataclass
class Comparison:
    """Runs of one learner on one data set, such as a sweep's seeds, make one cell: the mean of their figures."""

    runs: Sequence[Run]
    unfinished: dict[Path, str]
    measures: Sequence[str]
    alpha: float

    @cached_property
    def learners(self) -> list[str]:
        return list(dict.fromkeys(run.learner for run in self.runs))

    @cached_property
    def datasets(self) -> list[str]:
        return list(dict.fromkeys(run.dataset for run in self.runs))

    @cached_property
    def cells(self) -> dict[tuple[str, str], list[Run]]:
        cells: dict[tuple[str, str], list[Run]] = {}
        for run in self.runs:
            cells.setdefault((run.dataset, run.learner), []).append(run)
        return cells

    @cached_property
    def tables(self) -> dict[str, np.ndarray]:
        """For each metric that some run has, `(3, data sets, learners)`: the figure and its interval's ends."""
        tables = {}
        for metric in (f"{level}_{measure}" for measure in self.measures for level in LEVELS):
            table = np.full((3, len(self.datasets), len(self.learners)), np.nan)
            for (dataset, learner), runs in self.cells.items():
                if known := [(run.metrics[metric], *run.intervals[metric]) for run in runs if metric in run.metrics]:
                    table[:, self.datasets.index(dataset), self.learners.index(learner)] = np.mean(known, 0)
            if not np.isnan(table).all():
                tables[metric] = table
        return tables

    def rows(self, metric: str) -> list[list[str]]:
        """A header, and a row for each learner. A star marks a data set's best."""
        kept = np.flatnonzero(~np.isnan(self.tables[metric][0]).all(1))
        table = self.tables[metric][:, kept]
        best = [_best(values) for values in table[0]]

        def cell(dataset: int, learner: int) -> str:
            value, low, high = table[:, dataset, learner]
            star = "*" if learner in best[dataset] and len(self.learners) > 1 else ""
            return "-" if np.isnan(value) else f"{star}{value:.3f} ({low:.2f} to {high:.2f})"

        body = [[name, *(cell(d, k) for d in range(len(kept)))] for k, name in enumerate(self.learners)]
        return [[metric, *(self.datasets[place] for place in kept)], *body]

    def disagreements(self) -> Iterator[str]:
        for measure, bag, instance, names in self._both_levels():
            cases = [
                (f"On {name}", on_bags, on_instances)
                for name, on_bags, on_instances in zip(names, bag, instance, strict=True)
            ]
            if len(names) > 1:
                cases.append(
                    ("Over all data sets with instance labels", -global_ranking(bag), -global_ranking(instance))
                )
            for where, on_bags, on_instances in cases:
                if not set(_best(on_bags)) & set(_best(on_instances)):
                    first, second = (" and ".join(self.learners[k] for k in _best(v)) for v in (on_bags, on_instances))
                    yield (
                        f"{where}, by {measure}, the best bag classifier ({first}) is not the best instance classifier "
                        f"({second})."
                    )

    def cautions(self) -> Iterator[str]:
        for dataset in self.datasets:
            kinds: dict[frozenset[str], list[str]] = {}
            for (name, learner), runs in self.cells.items():
                if name == dataset:
                    kinds.setdefault(frozenset(run.folds for run in runs), []).append(learner)
            if len(kinds) > 1:
                sides = " against ".join(", ".join(learners) for learners in kinds.values())
                yield f"On {dataset} the runs used different folds ({sides}), so part of a difference is the folds'."
        if (most := max(map(len, self.cells.values()))) > 1:
            yield f"A cell and its interval's ends are the mean of up to {most} runs of one learner on the same data."
        if any((run.folder.parent / "optimization_results.yaml").exists() for run in self.runs):
            yield "A sweeper chose some of these settings by their figures, so the best are no longer held-out figures."
        for folder, reason in self.unfinished.items():
            yield f"Unfinished: {folder}: {reason}"

    def figures(self) -> Iterator[tuple[str, Figure]]:
        for measure, bag, instance, names in self._both_levels():
            kept = np.flatnonzero(~np.isnan(bag).all(0))
            if len(kept) > 1:
                places = global_ranking(bag[:, kept]), global_ranking(instance[:, kept])
                means = np.nanmean(bag[:, kept], 0), np.nanmean(instance[:, kept], 0)
                figure = bag_against_instance([self.learners[k] for k in kept], places, means, measure)
                yield f"Places by {measure}, on {', '.join(names)}", figure
        for metric, (values, _, _) in self.tables.items():
            whole = values[~np.isnan(values).any(1)]
            if len(whole) >= FEWEST_FOR_RANKS and len(self.learners) > 1:
                figure = critical_difference_diagram(self.learners, compare_ranks(whole, self.alpha), metric)
                yield f"{metric} over {len(whole)} data sets; a bar joins learners that cannot be told apart", figure

    def _both_levels(self) -> Iterator[tuple[str, np.ndarray, np.ndarray, list[str]]]:
        """For each measure, the figures of the cells that have it at both levels, and their data sets' names."""
        for measure in self.measures:
            if all(f"{level}_{measure}" in self.tables for level in LEVELS):
                bag, instance = (self.tables[f"{level}_{measure}"][0] for level in LEVELS)
                both = ~np.isnan(bag + instance)
                if len(kept := np.flatnonzero(both.any(1))):
                    bag, instance = (np.where(both, values, np.nan)[kept] for values in (bag, instance))
                    yield measure, bag, instance, [self.datasets[place] for place in kept]


def _best(values: np.ndarray) -> list[int]:
    return np.flatnonzero(values >= np.nanmax(values) - 1e-12).tolist()
