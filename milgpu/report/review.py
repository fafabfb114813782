"""The instances that a person should look at, with their main reasons, and `review.csv`, which lists them."""

import math
import warnings
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from milgpu.core.annotations import is_annotated, takes_annotations
from milgpu.core.dataset import Dataset
from milgpu.core.schema import REVIEW, simplified
from milgpu.core.targets import Target
from milgpu.evaluation.reasons import Explainer, matched
from milgpu.evaluation.results import Result, join_folds
from milgpu.learners.base import BagClassifier
from milgpu.report.cells import Cells
from milgpu.report.run_files import as_text, write_csv
from milgpu.runtime.errors import DataWarning

MAIN_REASONS = 3
TRIED_FEATURES = 32  # of an instance, one by one, where its reasons are estimated
LEAST_SHARE = 0.05  # of the main reason, that another must have to be named
MOST_OF_A_BAG = 5  # in the list, unless there are too few bags to fill it


class Reason(NamedTuple):
    """A column of the user's table, an instance's cell in it if that is known, and its share in the score."""

    column: str
    cell: str | None
    share: float

    def __str__(self) -> str:
        value = "" if self.cell is None else f" = {self.cell}" if self.cell else " is missing"
        return f"{self.column}{value} ({self.share:+.3g})"


class Scored(NamedTuple):
    """Some bags of a data set, in its order, and their instances, each with one score.

    Attributes
    ----------
    bags : ndarray of shape (bags,)
        Their indices.
    columns : ndarray of shape (bags,)
        Of several classes or labels, the one that a bag's instances are scored for. Usually it is the bag's highest.
    instances, scores : ndarray of shape (instances,)
        Their indices, and their scores.
    models : ndarray of shape (bags,)
        The model that scored each bag; None where that was not kept.
    """

    bags: np.ndarray
    columns: np.ndarray
    instances: np.ndarray
    scores: np.ndarray
    models: np.ndarray

    @classmethod
    def of(
        cls, data: Dataset, bags: np.ndarray, columns: np.ndarray, scores: np.ndarray, models: np.ndarray
    ) -> "Scored":
        """From all the scores of the instances of some bags, which are in the order of the data."""
        if scores.ndim > 1:
            scores = scores[np.arange(len(scores)), columns.repeat(data.bags.sizes[bags])]
        return cls(bags, columns, data.bags.rows_of(bags), scores, models)

    @classmethod
    def by_model(cls, model: BagClassifier, data: Dataset) -> "Scored":
        """All the bags, as a model scores them."""
        bag_scores, scores = model.bag_and_instance_scores(data.bags)
        return cls.of(data, np.arange(len(data)), highest_columns(bag_scores), scores, np.full(len(data), None))

    @classmethod
    def held_out(cls, result: Result, columns: np.ndarray | None = None) -> "Scored":
        """The bags of a result's first repeat."""
        bags, instances = (join_folds(result, level, 0).once_each() for level in ("bag", "instance"))
        columns = highest_columns(bags.scores["bag"]) if columns is None else columns
        models = np.fromiter((fold.model for fold in result.folds), object)[bags.folds]
        return cls.of(result.data, bags.indices, columns, instances.scores["instance"], models)

    def top(self, data: Dataset, n: int) -> np.ndarray:
        """The instances with the highest scores that have no annotation yet. No bag has more than a few of them."""
        most_of_one = max(MOST_OF_A_BAG, math.ceil(n / len(self.bags)))
        is_open = ~is_annotated(data.bags)[self.instances]
        ranked = self.instances[is_open][np.argsort(-self.scores[is_open], kind="stable")]
        owners = bags_of(data, ranked)
        by_bag = np.argsort(owners, kind="stable")
        rank_in_bag = np.empty(len(ranked), np.int64)
        rank_in_bag[by_bag] = np.arange(len(ranked)) - np.searchsorted(owners[by_bag], owners[by_bag])
        return ranked[np.argsort(rank_in_bag >= most_of_one, kind="stable")[:n]]

    def scores_of(self, instances: np.ndarray) -> np.ndarray:
        """The scores of some of the instances."""
        return self.scores[np.searchsorted(self.instances, instances)]

    def columns_of(self, bags: np.ndarray) -> np.ndarray:
        """The columns of some of the bags."""
        return self.columns[np.searchsorted(self.bags, bags)]

    def reasons(
        self, data: Dataset, instances: np.ndarray, final: BagClassifier | None
    ) -> tuple[list[list[Reason]], bool]:
        """Some instances' main reasons, and whether all are exact. `final` stands in for a model that was not kept."""
        places = np.searchsorted(self.bags, bags_of(data, instances))
        models: list[Any] = [final if model is None else model for model in self.models[places]]
        none: list[list[Reason]] = [[] for _ in instances]
        if data.bags.schema.patch_shape is not None or any(model is None for model in models):
            return none, False
        listed = list(none)
        are_exact = True
        for model in {id(model): model for model in models}.values():
            own = np.flatnonzero([other is model for other in models])
            try:
                reasons, is_exact = _main_reasons(model, Cells(data, instances[own]), self.columns[places[own]])
            except Exception as error:  # noqa: BLE001, since a user's learner may fail in any way on a bag of one
                cause = f"the model could not score them alone ({type(error).__name__}: {error})"
                warnings.warn(f"the top instances get no reasons, since {cause}", DataWarning, stacklevel=2)
                return none, False
            are_exact &= is_exact
            for row, of_row in zip(own.tolist(), reasons, strict=True):
                listed[row] = of_row
        return listed, are_exact


def highest_columns(bag_scores: np.ndarray) -> np.ndarray:
    """The class or label in which each bag scores highest. It is 0 where there is one score."""
    return bag_scores.reshape(len(bag_scores), -1).argmax(1)


def bags_of(data: Dataset, instances: np.ndarray) -> np.ndarray:
    """The index of each instance's bag."""
    return np.searchsorted(data.bags.starts, instances, "right") - 1


def _main_reasons(model: BagClassifier, cells: Cells, columns: np.ndarray) -> tuple[list[list[Reason]], bool]:
    """For each of some instances, what did most to move its score from the typical one; and whether that is exact.

    `columns` has the column of the scores that is explained for each.
    """
    explainer = Explainer(model, matched(model, cells.data.bags), TRIED_FEATURES)
    shares = explainer.shares(matched(model, cells.singles), columns)
    cells_of = cache(cells.column)
    listed = []
    for row, (start, stop) in enumerate(pairwise(shares.indptr)):
        own, features = shares.data[start:stop], shares.indices[start:stop]
        pulls = own if own.sum() >= 0 else -own
        reasons = []
        for place in np.argsort(-pulls, kind="stable")[:MAIN_REASONS]:
            if pulls[place] > LEAST_SHARE * pulls.max():
                name = explainer.names[features[place]]
                column = cells_of(name)
                reasons.append(Reason(name, None if column is None else column[row], float(own[place])))
        listed.append(reasons)
    return listed, explainer.is_exact


def write_review(path: Path, model: BagClassifier, data: Dataset, scored: Scored, instances: np.ndarray) -> None:
    """Write `review.csv`: for each of some instances, where it is, its score, its main reasons and its cells."""
    target = model.target_
    bags = bags_of(data, instances)
    columns = scored.columns_of(bags)
    own: dict[str, Sequence[object] | np.ndarray | None] = {
        REVIEW.bag: data.bag_ids[bags],
        REVIEW.instance: instances - data.bags.starts[bags],
        REVIEW.instance_id: None if data.instance_ids is None else data.instance_ids[instances],
        "source_bag": None if data.source_bags is None else data.source_bags[instances],
        "source_instance": None if data.source_instances is None else data.source_instances[instances],
        REVIEW.row: data.rows_in_source(instances),
        REVIEW.answer: [""] * len(instances) if takes_annotations(target) else None,
        REVIEW.score: [f"{score:.4g}" for score in scored.scores_of(instances)],
        "score_for": [target.output_names[column] for column in columns] if target.needs_one_vs_rest else None,
        "bag_label": _bag_labels(data, target, bags),
    }
    reasons, _ = scored.reasons(data, instances, model)
    for number in range(max(map(len, reasons))):
        own[f"reason_{number + 1}"] = [row[number] if number < len(row) else "" for row in reasons]

    table = {name: values for name, values in own.items() if values is not None}
    taken = set(map(simplified, own))
    for name, values in Cells(data, instances, rounds=False).table().items():
        table[f"{name} (of the data)" if simplified(name) in taken else name] = values
    header = list(map(as_text, table))
    rows = [list(map(as_text, row)) for row in zip(*table.values(), strict=True)]
    is_ascii = all(cell.isascii() for row in (header, *rows) for cell in row)
    write_csv(path, header, rows, "utf-8" if is_ascii else "utf-8-sig")  # by which Excel knows the encoding


def _bag_labels(data: Dataset, target: Target, bags: np.ndarray) -> np.ndarray | None:
    return data.labels[bags] if data.labels is not None and (target.has_classes or target.has_amounts) else None
