"""What a result's cuts decide: how many are flagged and found, what other cuts would do, and how subgroups fare."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from milgpu.core.targets import Target
from milgpu.evaluation.out_of_fold import POOLED, HeldOut, Repeat
from milgpu.learners.base.classifier import BagClassifier, learners_in
from milgpu.learners.meta.threshold import OPERATING_POINTS, Thresholded

CURVE_POINTS = 400


class Counts(NamedTuple):
    """Of the bags or the instances that have a label. Of more classes or several labels, each counts as a question.

    After repeated cross-validation they are means over the repeats.
    """

    total: float
    positive: float
    flagged: float
    found: float

    @property
    def recall(self) -> float:
        """The share of the positive ones that are flagged; NaN if there is none."""
        return self.found / self.positive if self.positive else np.nan

    @property
    def precision(self) -> float:
        """The share of the flagged ones that are positive; NaN if there is none."""
        return self.found / self.flagged if self.flagged else np.nan

    @property
    def budget(self) -> float:
        """The share of all that are flagged."""
        return self.flagged / self.total


def margins(target: Target, scores: np.ndarray) -> np.ndarray:
    """Scores that predict by their sign. Where the highest of a row decides, they are the lead over the best other."""
    if not target.outputs_compete:
        return scores
    second, first = np.sort(scores, axis=1)[:, -2:].T[..., None]
    return scores - np.where(scores == first, second, first)


def _questions(target: Target, repeat: Repeat) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The label, the margin and the fold of each pair of a row and a column of scores."""
    labels, scores = target.against_the_rest(repeat.codes, margins(target, repeat.scores))
    _, folds = target.against_the_rest(repeat.codes, np.broadcast_to(repeat.stratum, repeat.scores.T.shape).T)
    return labels, scores, folds


def counts(held_out: HeldOut, level: str) -> Counts | None:
    """None unless the target is categorical, and the level has labels."""
    repeats = held_out.repeats(level) if level in held_out.rows and held_out.target.is_categorical else []
    by_repeat: list[Any] = []
    for repeat in repeats:
        labels, scores, _ = _questions(held_out.target, repeat)
        by_repeat.append([len(labels), labels.sum(), np.count_nonzero(scores > 0), labels[scores > 0].sum()])
    return Counts(*np.mean(by_repeat, 0).tolist()) if by_repeat else None


def precision_recall(held_out: HeldOut, level: str) -> tuple[np.ndarray, np.ndarray]:
    """The recall and the precision at some hundred cuts, of a level that has positives. The model's own cut is one.

    The scores of two folds are never compared. Each fold's cut moves by the same share of the way through its own
    flagged rows, or through the rest. The repeats are pooled.
    """
    all_labels = []
    all_places = []
    for repeat in held_out.repeats(level):
        labels, scores, folds = _questions(held_out.target, repeat)
        places = np.empty(len(scores))
        sides = 2 * folds + (scores <= 0)
        order = np.argsort(sides, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(sides[order])) + 1):
            places[rows] = sides[rows[0]] % 2 + rankdata(-scores[rows]) / (len(rows) + 1)
        all_labels.append(labels)
        all_places.append(places)
    places, cut_of_row = np.unique(np.concatenate(all_places), return_inverse=True)
    flagged = np.cumsum(np.bincount(cut_of_row))
    found = np.cumsum(np.bincount(cut_of_row, np.concatenate(all_labels)))
    recall = found / found[-1]
    reached = np.searchsorted(recall, np.linspace(0, 1, CURVE_POINTS // 2)[1:])
    own_cut = max(int(np.searchsorted(places, 1)) - 1, 0)
    shown = np.unique([*reached, *np.maximum(reached - 1, 0), own_cut, len(places) - 1])
    return recall[shown], (found / flagged)[shown]


def operating_point(learner: BagClassifier | None, predictions: Callable[[], HeldOut]) -> dict[str, Any] | None:
    """As `Result.operating_point` describes it."""
    wrappers = (own for own in learners_in(learner) if isinstance(own, Thresholded))
    wanted = next((own for own in wrappers if own.method in OPERATING_POINTS), None)
    if wanted is None:
        return None
    held_out = predictions()
    point = {"method": wanted.method, "level": wanted.level, "budget": float(np.mean(held_out.rows["bag"].scores > 0))}
    if (reached := counts(held_out, "bag")) is not None:
        point |= {name: value for name in OPERATING_POINTS if not np.isnan(value := getattr(reached, name))}
    return point


def subgroup_figures(
    held_out: HeldOut, subgroups: np.ndarray, tested: np.ndarray, sizes: np.ndarray, resamples: int, seed: int | None
) -> list[dict[str, Any]]:
    """A row for each subgroup, as `Result.by_subgroup` describes it.

    `subgroups` and `sizes` are those of all the bags, and `tested` has the index of each held-out one.
    """
    target = held_out.target
    names, subgroup = np.unique(subgroups[tested], return_inverse=True)
    of_rows = {"bag": subgroup, "instance": subgroup.repeat(sizes[tested])}
    units = {level: held_out.units(level) for level in of_rows if level in held_out.rows}
    main = target.default_metric

    table = []
    for number, name in enumerate(names.tolist()):
        is_own = {level: of_rows[level] == number for level in units}
        rows = {level: held_out.rows[level].take(is_own[level]) for level in units}
        own_units = {level: units[level][is_own[level]] for level in units}
        own = replace(held_out, rows=rows, units=own_units.__getitem__)
        row = {"subgroup": name, "bags": len(np.unique(tested[is_own["bag"]]))}
        if (decided := counts(own, "bag")) is not None and target.n_outputs == 1:
            row |= {"positive_bags": round(decided.positive), "flagged_bags": round(decided.flagged)}
            row["bag_precision"] = decided.precision
        row |= {metric: value for metric, value in own.metrics().items() if not metric.endswith(POOLED)}
        if main in row and resamples:
            estimate = own.estimate("bag", main.removeprefix("bag_"), resamples, seed)
            row[f"{main}_low"], row[f"{main}_high"] = replace(estimate, inflation=held_out.inflation).interval()
        table.append({key: value for key, value in row.items() if key == "subgroup" or not np.isnan(value)})
    return table
