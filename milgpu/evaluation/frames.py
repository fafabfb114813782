"""A result's predictions as a table."""

from typing import TYPE_CHECKING

import numpy as np

from milgpu.runtime.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from milgpu.evaluation.results import Result


def join_folds(
    result: "Result", level: str, repeat: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """For each held-out bag or instance of one repeat: its index in the data, its fold, its label's code and scores."""
    n_folds = len(result.folds) // result.repeats
    numbers = range(repeat * n_folds, (repeat + 1) * n_folds)
    folds = [result.folds[number] for number in numbers]
    if level == "bag":
        indices = [fold.test for fold in folds]
        kinds = ["bag"]
    else:
        indices = [result.data.bags.rows_of(fold.test) for fold in folds]
        kinds = [kind for kind in folds[0].scores if kind != "bag"]
    fold_numbers = np.repeat(numbers, [len(held_out) for held_out in indices])
    codes = np.concatenate([fold.truth[level] for fold in folds])
    scores = {kind: np.concatenate([fold.scores[kind] for fold in folds]) for kind in kinds}
    return np.concatenate(indices), fold_numbers, codes, scores


def as_frame(result: "Result", level: str) -> "pd.DataFrame":
    """`Result.to_frame`."""
    import pandas as pd

    if level not in ("bag", "instance"):
        raise InputError(f"level must be 'bag' or 'instance', got {level!r}")
    frames = [_one_repeat(result, level, repeat) for repeat in range(result.repeats)]
    frame = pd.concat(frames, ignore_index=level == "bag")
    if len(result.folds) == 1:
        del frame["fold"]
    if frame["label"].isna().all():
        del frame["label"]
    return frame


def _one_repeat(result: "Result", level: str, repeat: int) -> "pd.DataFrame":
    import pandas as pd

    data = result.data
    bags = data.bags
    indices, fold_numbers, codes, scores = join_folds(result, level, repeat)
    bag_ids = bags.ids if data.given_ids is None else data.given_ids
    if level == "bag":
        columns = {"bag_id": bag_ids[indices]}
    else:
        bag_of_row = np.searchsorted(bags.starts, indices, "right") - 1
        columns = {"bag_id": bag_ids[bag_of_row], "instance": indices - bags.starts[bag_of_row]}
        if data.instance_ids is not None:
            columns["instance_id"] = data.instance_ids[indices]
    columns["fold"] = fold_numbers
    is_known = result.target.is_known(codes)
    columns["label"] = result.classes[codes] if is_known.all() else np.where(is_known, result.classes[codes], None)
    columns |= result.target.columns(scores[level])
    if "attention" in scores:
        columns |= result.target.output_columns("attention", scores["attention"])
    if level == "instance" and data.coords is not None:
        columns |= dict(zip("xy", data.coords[indices].T, strict=False))

    rows = index = indices
    if level == "instance" and bags.source_rows is not None:
        rows = bags.source_rows[indices]
        index = rows if bags.source_index is None else bags.source_index[rows]
    return pd.DataFrame(columns, index).iloc[np.argsort(rows, kind="stable")].infer_objects()
