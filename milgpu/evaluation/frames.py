"""A result's predictions as a table."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from milgpu.core.targets import Target
from milgpu.runtime.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from milgpu.evaluation.results import Result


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


def join_folds(result: "Result", level: str, repeat: int) -> Predictions:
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


def table_columns(result: "Result", level: str, predictions: Predictions, bag_ids: np.ndarray) -> dict[str, Any]:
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


def unlabelled_columns(result: "Result", level: str) -> list[str]:
    """The names of the columns of labels if none is known at this level, and else no name."""
    codes, _ = result.pooled(level)
    return [] if result.target.is_known(codes).any() else list(result.target.label_columns(codes[:1]))


def as_frame(result: "Result", level: str) -> "pd.DataFrame":
    """`Result.to_frame`."""
    import pandas as pd

    if level not in ("bag", "instance", "group"):
        raise InputError(f"level must be 'bag', 'instance' or 'group', got {level!r}")
    if level not in result.levels:
        raise InputError("level 'group' needs groups that hold several bags with one label")
    frames = [_one_repeat(result, level, repeat) for repeat in range(result.repeats)]
    frame = pd.concat(frames, ignore_index=level != "instance")
    if len(result.folds) == 1:
        del frame["fold"]
    return frame.drop(columns=unlabelled_columns(result, level))


def _one_repeat(result: "Result", level: str, repeat: int) -> "pd.DataFrame":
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
