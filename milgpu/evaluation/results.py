"""Held-out predictions, their metrics, and their tables."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.rules import at_least
from milgpu.core.targets import Target, target_of_classes, target_of_scores
from milgpu.evaluation.decisions import operating_point, subgroup_figures
from milgpu.evaluation.out_of_fold import HeldOut, LevelRows, defined_values, without_labels
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError, listed

if TYPE_CHECKING:
    import pandas as pd

    from milgpu.learners.base import BagClassifier

LEVELS = ("bag", "instance")
BASELINE_KEYS = {"bag": "bag_baseline", "instance": "instance_baseline"}  # of a fold's scores, by level


class GroupScores(NamedTuple):
    """Some groups' ids, the codes of their labels, and their scores. Each has a row for each group."""

    ids: np.ndarray
    truth: np.ndarray
    scores: np.ndarray


class Candidate(NamedTuple):
    """A row of a search's table: its settings, its metric on each inner fold, and how it fared."""

    params: dict[str, Any]
    scores: list[float]
    mean: float
    deviation: float
    rank: int
    is_chosen: bool


def candidates_of(cv_results: dict[str, Any] | None) -> list[Candidate]:
    """The rows of a search's `cv_results_`, in Python's own types."""
    if cv_results is None:
        return []
    splits = np.column_stack([column for name, column in cv_results.items() if name.startswith("split")]).tolist()
    means, deviations, ranks = (cv_results[f"{name}_test_score"].tolist() for name in ("mean", "std", "rank"))
    settings = [
        {name: own.item() if isinstance(own, np.generic) else own for name, own in params.items()}
        for params in cv_results["params"]
    ]
    is_chosen = [number == ranks.index(1) for number in range(len(ranks))]
    return list(map(Candidate, settings, splits, means, deviations, ranks, is_chosen))


@dataclass(frozen=True)
class Fold:
    """One model's scores of bags that it was not trained on.

    Attributes
    ----------
    test : ndarray of shape (test bags,)
        Their indices.
    scores : dict from str to ndarray
        Under "bag" of shape (test bags, ...), and under "instance" of shape (their instances, ...). Under "attention"
        too, if the model has that, and under "probability" the bags' probabilities, if it gives them. Folds
        that are too small to be ranked alone also have their model's "bag_baseline" and "instance_baseline".
    truth : dict from str to ndarray
        The labels' codes under "bag" and "instance": for classes, indices into them, and -1 where unknown.
    best_params : dict or None
        What a search chose.
    target : Target
    groups : GroupScores or None
        Where groups hold several bags with one label.
    model : BagClassifier or None
        From `evaluate`, or from `cross_validate` with `keep_models`.
    candidates : list of Candidate
        All that a search tried.
    """

    test: np.ndarray
    scores: dict[str, np.ndarray]
    truth: dict[str, np.ndarray]
    best_params: dict[str, Any] | None = None
    target: Target | None = field(default=None, repr=False)
    groups: GroupScores | None = field(default=None, repr=False)
    model: "BagClassifier | None" = field(default=None, repr=False)
    candidates: list[Candidate] = field(default_factory=list, repr=False)

    def at(self, level: str) -> tuple[np.ndarray, np.ndarray]:
        """The truth and the scores at the level "bag", "instance" or "group"."""
        if level == "group" and self.groups is not None:
            return self.groups.truth, self.groups.scores
        return self.truth[level], self.scores[level]

    @property
    def metrics(self) -> dict[str, float]:
        """`bag_auc` and the like, for each level that has labels; NaN where undefined."""
        return self._metrics(left_out=[])

    @property
    def _levels(self) -> tuple[str, ...]:
        return LEVELS if self.groups is None else (*LEVELS, "group")

    def _metrics(self, left_out: list[int]) -> dict[str, float]:
        target = self.target or target_of_scores(self.scores["bag"])
        metrics: dict[str, float] = {}
        for level in self._levels:
            truth, scores = self.at(level)
            measured = target.measure(without_labels(truth, left_out), scores)
            metrics |= {f"{level}_{name}": value for name, value in measured.items()}
        if self.target is not None and "probability" in self.scores:
            truth = without_labels(self.truth["bag"], left_out)
            measured = target.measure(truth, self.scores["probability"], of_probabilities=True)
            metrics |= {f"bag_{name}": value for name, value in measured.items()}
        return metrics


@dataclass
class Result:
    """What `cross_validate` and `evaluate` give.

    Attributes
    ----------
    metrics : dict from str to float
        `bag_auc` and the like, over all the held-out bags, and averaged over the repeats. Each fold has a model of its
        own, so AUC, average precision, Spearman's rho and the c-index never compare the raw scores of two folds.
        `bag_auc_pooled` and the like do, as some papers have it. With several folds, `bag_auc_mean` and `bag_auc_std`
        give the mean and the standard deviation of the `fold_metrics`. A metric that is undefined throughout is left
        out, and so is one of several labels that only one fold has. Where groups hold several bags with one label,
        `group_auc` and the like measure each group by the mean of its bags' scores. Where the models give
        probabilities, there are `bag_log_loss` and `bag_brier`.
    fold_metrics : list of dict
        The same names for each fold; NaN where undefined.
    folds : list of Fold
        The predictions, one repeat after another.
    data : Dataset
    classes : ndarray of shape (classes,)
        Empty for a target other than classes.
    repeats : int
    learner : BagClassifier or None
        The one that was cross-validated, or the model that was evaluated.
    """

    data: Dataset = field(repr=False)
    classes: np.ndarray
    folds: list[Fold] = field(repr=False)
    repeats: int = 1
    learner: "BagClassifier | None" = field(default=None, repr=False)
    metrics: dict[str, float] = field(init=False)
    fold_metrics: list[dict[str, float]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        held_out = self.held_out()
        self.metrics = held_out.metrics()
        unlearnable_labels = held_out.unlearnable_labels
        self.fold_metrics = [
            fold._metrics(unlearnable_labels[number // held_out.n_folds]) for number, fold in enumerate(self.folds)
        ]
        if len(self.folds) > 1:
            for name, values in defined_values(self.fold_metrics).items():
                self.metrics[f"{name}_mean"] = float(np.mean(values))
                self.metrics[f"{name}_std"] = float(np.std(values))

    @property
    def target(self) -> Target:
        """The `Target`, which reads the scores and the truth."""
        return target_of_classes(self.classes) if len(self.classes) else cast(Target, self.folds[0].target)

    @property
    def levels(self) -> tuple[str, ...]:
        """The levels "bag" and "instance", and "group" where groups are measured."""
        return self.folds[0]._levels

    def pooled(self, level: str) -> tuple[np.ndarray, np.ndarray]:
        """The truth and the scores of all folds at the level "bag" or "instance", one fold after another."""
        truth, scores = zip(*(fold.at(level) for fold in self.folds), strict=True)
        return np.concatenate(truth), np.concatenate(scores)

    def held_out(self) -> HeldOut:
        """The predictions in the form in which they are measured; those of instances only if some have labels."""
        rows = {}
        for level in self.levels:
            truths = [fold.at(level)[0] for fold in self.folds]
            if level != "instance" or any(self.target.is_known(truth).any() for truth in truths):
                rows[level] = LevelRows(*self.pooled(level), np.repeat(np.arange(len(truths)), list(map(len, truths))))
        if self.has_probabilities:
            rows["bag"] = rows["bag"]._replace(probabilities=self._joined("probability"))
        return HeldOut(self.target, rows, len(self.folds) // self.repeats, self.repeats, self._units, self.baselines)

    @property
    def baselines(self) -> dict[str, np.ndarray]:
        """By level, the mean score of each fold's model over all the bags; empty unless the folds need that."""
        if not all(BASELINE_KEYS["bag"] in fold.scores for fold in self.folds):
            return {}
        return {level: self._joined(key) for level, key in BASELINE_KEYS.items()}

    def _joined(self, key: str) -> np.ndarray:
        return np.concatenate([fold.scores[key] for fold in self.folds])

    def _units(self, level: str) -> np.ndarray:
        if level == "group":
            ids = np.concatenate([fold.groups.ids for fold in self.folds if fold.groups is not None])
            return np.unique(ids.astype(str), return_inverse=True)[1]
        data = self.data
        tested = np.concatenate([fold.test for fold in self.folds])
        ids = data.bag_ids if data.groups is None else data.groups
        units = np.unique(ids[tested].astype(str), return_inverse=True)[1]
        return units if level == "bag" else units.repeat(data.bags.sizes[tested])

    @property
    def has_probabilities(self) -> bool:
        """Whether every fold has its bags' probabilities."""
        return all("probability" in fold.scores for fold in self.folds)

    def intervals(
        self, metrics: Sequence[str] | None = None, resamples: int = 1000, seed: int | None = 0
    ) -> dict[str, tuple[float, float]]:
        """95% intervals of the metrics, from a bootstrap of whole groups, or of bags where there are none.

        After cross-validation they are wider than that bootstrap, since the folds share their training bags.

        Parameters
        ----------
        metrics : sequence of str, optional
            Such as "bag_auc". By default, all those of bags and of groups, and the instances' AUC or its like.
        resamples : int
            Fewer are drawn from a very large test set.
        seed : int or None

        Returns
        -------
        dict from str to (float, float)
            Without those that are undefined. Where the folds have very different shares of the classes, as a few
            hospitals may, only the metrics of ranking have an interval, since the others are then pessimistic.
        """
        at_least(1).check("resamples", resamples)
        available = [name for name in self.metrics if name.partition("_")[2] in self.target.all_metrics]
        if metrics is None:
            of_instances = self.target.default_metric.replace("bag_", "instance_")  # the rest would take too long
            metrics = [name for name in available if not name.startswith("instance_") or name == of_instances]
        names = [metrics] if isinstance(metrics, str) else metrics
        unknown = [name for name in names if name not in available]
        if unknown:
            raise InputError(f"there is no interval of {listed(unknown)}; choose from {listed(available, most=20)}")
        held_out = self.held_out()
        intervals = {}
        for name in monitor.counted("intervals", names):
            level, _, measure = name.partition("_")
            intervals[name] = held_out.estimate(level, measure, resamples, seed).interval()
        return {name: ends for name, ends in intervals.items() if not np.isnan(ends[0])}

    def to_frame(self, level: str = "bag") -> "pd.DataFrame":
        """The predictions as a pandas data frame, with the columns of a run's `bags.csv` or `instances.csv`.

        Parameters
        ----------
        level : {"bag", "instance", "group"}, default="bag"
            Instances come in the order of the table that they were read from, and with its index. So
            `table["score"] = result.to_frame("instance")["score"]` puts each score on its row.

        Returns
        -------
        DataFrame
            One repeat after another. It has no `fold` if there is only one, and no `label` if none is known.
        """
        import pandas as pd

        if level not in (*LEVELS, "group"):
            raise InputError(f"level must be 'bag', 'instance' or 'group', got {level!r}")
        if level not in self.levels:
            raise InputError("level 'group' needs groups that hold several bags with one label")
        frames = [_frame_of_repeat(self, level, repeat) for repeat in range(self.repeats)]
        frame = pd.concat(frames, ignore_index=level != "instance")
        if len(self.folds) == 1:
            del frame["fold"]
        return frame.drop(columns=unlabelled_columns(self, level))

    def to_html(self, path: str | os.PathLike[str], model: "BagClassifier | None" = None) -> None:
        """Write the page that a run has as `report.html`: one file, for someone who did not train the model.

        It shows the top instances as they are in your data, so hand it only to those who may see the data.

        Parameters
        ----------
        path : str or path
        model : BagClassifier, optional
            Gives the top instances' reasons. By default the folds' models do, if they were kept.
        """
        # The page is built on this module, so it is found by its name, and not imported.
        resolve_name("milgpu.report.page:write_page")(Path(path).expanduser(), self, model)

    def operating_point(self) -> dict[str, Any] | None:
        """What a `Thresholded` learner was asked for, and what it reached on the held-out bags.

        Returns
        -------
        dict or None
            Its "method" and "level"; and the bags' "recall", "precision" and share flagged, which is "budget", as far
            as their labels tell. None if the learner has no operating point.
        """
        return operating_point(self.learner, self.held_out)

    def by_subgroup(self, resamples: int = 200, seed: int | None = 0) -> "pd.DataFrame":
        """The figures of each of the data's `subgroups`, as in a run's `subgroups.csv`.

        Parameters
        ----------
        resamples : int
        seed : int or None
            For the interval of the main metric. With 0 resamples there is none.

        Returns
        -------
        DataFrame
            Indexed by subgroup: the number of its `bags`, each metric, and the main metric's 95% interval, as in
            `bag_auc_low` and `bag_auc_high`. Two classes also have `positive_bags`, `flagged_bags` and `bag_precision`.
        """
        import pandas as pd

        if self.data.subgroups is None:
            raise InputError("the data have no subgroups; name their column with subgroup=, or give Dataset subgroups=")
        return pd.DataFrame(self.subgroup_rows(resamples, seed)).set_index("subgroup")

    def subgroup_rows(self, resamples: int, seed: int | None) -> list[dict[str, Any]]:
        """The rows of `by_subgroup`; none if the data have no subgroups."""
        if self.data.subgroups is None:
            return []
        tested = np.concatenate([fold.test for fold in self.folds])
        return subgroup_figures(self.held_out(), self.data.subgroups, tested, self.data.bags.sizes, resamples, seed)


class Predictions(NamedTuple):
    """Those of one level and one repeat. Each array has a row for each held-out bag, instance or group.

    Attributes
    ----------
    indices : ndarray
        Into the data's bags or instances; of groups, their ids.
    folds, codes : ndarray
    scores : dict from str to ndarray
        Under the level's name, for instances perhaps under "attention", and for bags under "probability".
    """

    indices: np.ndarray
    folds: np.ndarray
    codes: np.ndarray
    scores: dict[str, np.ndarray]

    def take(self, rows: np.ndarray) -> "Predictions":
        """Some of the rows."""
        scores = {kind: values[rows] for kind, values in self.scores.items()}
        return Predictions(self.indices[rows], self.folds[rows], self.codes[rows], scores)

    def once_each(self) -> "Predictions":
        """In the order of the data. What several folds hold out has its first scores."""
        return self.take(np.unique(self.indices, return_index=True)[1])


def join_folds(result: Result, level: str, repeat: int) -> Predictions:
    """The predictions of one repeat's folds, one fold after another."""
    n_folds = len(result.folds) // result.repeats
    numbers = range(repeat * n_folds, (repeat + 1) * n_folds)
    folds = [result.folds[number] for number in numbers]
    if level == "group":
        indices = [fold.groups.ids for fold in folds if fold.groups is not None]
    else:
        indices = [fold.test if level == "bag" else result.data.bags.rows_of(fold.test) for fold in folds]
    codes, own_scores = (np.concatenate(parts) for parts in zip(*(fold.at(level) for fold in folds), strict=True))
    scores = {level: own_scores}
    if level == "instance" and "attention" in folds[0].scores:
        scores["attention"] = np.concatenate([fold.scores["attention"] for fold in folds])
    if level == "bag" and result.has_probabilities:
        scores["probability"] = np.concatenate([fold.scores["probability"] for fold in folds])
    return Predictions(np.concatenate(indices), np.repeat(numbers, list(map(len, indices))), codes, scores)


def table_columns(result: Result, level: str, predictions: Predictions, bag_ids: np.ndarray) -> dict[str, Any]:
    """The columns of a table of predictions, by name. `bag_ids`, of shape (bags,), names the bags."""
    data = result.data
    indices = predictions.indices
    if level == "instance":
        bag_of_row = np.searchsorted(data.bags.starts, indices, "right") - 1
        columns = {"bag_id": bag_ids[bag_of_row], "instance": indices - data.bags.starts[bag_of_row]}
        known = {"source_bag": data.source_bags, "source_instance": data.source_instances}
        known["instance_id"] = data.instance_ids
        columns |= {name: values[indices] for name, values in known.items() if values is not None}
    else:
        columns = {"bag_id": bag_ids[indices]} if level == "bag" else {"group": indices}
    columns["fold"] = predictions.folds
    columns |= result.target.label_columns(predictions.codes)
    columns |= score_columns(predictions.scores, level, result.target)
    if "probability" in predictions.scores:
        columns |= result.target.output_columns("probability", predictions.scores["probability"])
    if level == "bag" and data.groups is not None:
        columns["group"] = data.groups[indices]
    if level == "instance" and data.coords is not None:
        columns |= dict(zip("xyz", data.coords[indices].T, strict=False))
    return columns


def score_columns(scores: dict[str, np.ndarray], level: str, target: Target) -> dict[str, np.ndarray]:
    """The columns that hold a model's output, given its target: `columns`, and then any attention."""
    columns = target.columns(scores[level])
    if "attention" in scores:
        columns |= target.output_columns("attention", scores["attention"])
    return columns


def unlabelled_columns(result: Result, level: str) -> list[str]:
    """The names of the columns of labels if none is known at this level, and else no name."""
    codes, _ = result.pooled(level)
    return [] if result.target.is_known(codes).any() else list(result.target.label_columns(codes[:1]))


def _frame_of_repeat(result: Result, level: str, repeat: int) -> "pd.DataFrame":
    import pandas as pd

    data = result.data
    bags = data.bags
    predictions = join_folds(result, level, repeat)
    columns = table_columns(result, level, predictions, bags.ids if data.given_ids is None else data.given_ids)
    rows = index = predictions.indices
    if level == "instance" and bags.source_rows is not None:
        rows = bags.source_rows[rows]
        index = rows if bags.source_index is None else bags.source_index[rows]
    return pd.DataFrame(columns, index).iloc[np.argsort(rows, kind="stable")].infer_objects()
