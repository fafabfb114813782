"""The five UCI tables of Vanwinckelen et al., and bags built from them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.data.public.download import local_file
from milgpu.data.synthetic.generators import make_bags
from milgpu.runtime.errors import InputError


@dataclass(frozen=True)
class Table:
    """Where a UCI table is stored, and how it is labelled and split.

    Attributes
    ----------
    files : dict of str to int
        Each file's name, and the number of lines above its rows.
    positive : str
        The label of the positive class, which is the rarer one.
    test_share : float or None
        The share of each class that is held out for testing. None if the last file is the published test set.
    """

    files: dict[str, int]
    positive: str
    test_share: float | None


TABLES = {
    "adult": Table({"adult.data": 0, "adult.test": 1}, ">50K", None),
    "diabetes": Table({"pima-indians-diabetes.csv": 0}, "1", 0.2),
    "spam": Table({"spambase.data": 0}, "1", 0.35),
    "tictactoe": Table({"tic-tac-toe.data": 0}, "negative", 0.2),
    "transfusion": Table({"transfusion.data": 1}, "1", 0.2),
}
# The paper's configurations of each table: (positive instances in a positive bag, bag size).
_SMALL_BAGS = [(1, 2), (1, 3), (2, 3)]
_LARGE_BAGS = [(1, 4), (2, 4), (1, 5), (2, 5), (1, 10), (2, 10)]
CONFIGURATIONS = {
    "adult": _SMALL_BAGS + _LARGE_BAGS,
    "diabetes": _SMALL_BAGS,
    "spam": _SMALL_BAGS + _LARGE_BAGS,
    "tictactoe": _SMALL_BAGS,
    "transfusion": _SMALL_BAGS,
}


def load_table(table: str) -> tuple[Any, np.ndarray, np.ndarray]:
    """Load the rows of a UCI table.

    Parameters
    ----------
    table : {"adult", "diabetes", "spam", "tictactoe", "transfusion"}

    Returns
    -------
    features : DataFrame of shape (rows, columns)
        The columns are named `f0`, `f1`, and so on. Categories are text.
    is_positive : bool ndarray of shape (rows,)
    file_index : ndarray of shape (rows,)
        The index, into `Table.files`, of the file that each row came from.
    """
    import pandas as pd

    if table not in TABLES:
        raise InputError(f"table must be one of {', '.join(TABLES)}; got {table!r}")
    parts = [
        pd.read_csv(local_file(f"uci/{name}"), header=None, skiprows=lines_above, skipinitialspace=True)
        for name, lines_above in TABLES[table].files.items()
    ]
    frame = pd.concat(parts, ignore_index=True)
    classes = frame.pop(frame.columns[-1]).astype(str).str.rstrip(".")  # Adult's test rows end in a full stop
    is_positive = classes.eq(TABLES[table].positive).to_numpy()
    file_index = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    return frame.add_prefix("f"), is_positive, file_index


def uci(
    table: str = "diabetes",
    positives: int = 1,
    size: int = 2,
    part: str = "all",
    n_bags: int | None = None,
    random_state: int | None = 0,
) -> Dataset:
    """Build bags from a UCI table with `make_bags`. Categories are one-hot coded.

    Parameters
    ----------
    table : {"adult", "diabetes", "spam", "tictactoe", "transfusion"}, default="diabetes"
    positives : int, default=1
        The number of positive instances in a positive bag.
    size : int, default=2
        The number of instances in every bag.
    part : {"all", "train", "test"}, default="all"
        The rows to use. For one `random_state`, "train" and "test" share no row, and have the same one-hot columns.
    n_bags : int, optional
        An even number. The default is as many as the rows allow.
    random_state : int or None, default=0
        Seeds the split and the bags.

    Returns
    -------
    Dataset
        With bag labels and instance labels. `bags.source_rows` are indices into the whole table.
    """
    import pandas as pd

    if part not in ("all", "train", "test"):
        raise InputError(f"part must be all, train or test; got {part!r}")
    features, is_positive, file_index = load_table(table)
    test_share = TABLES[table].test_share
    is_test = file_index > 0 if test_share is None else _stratified_mask(is_positive, test_share, random_state)
    rows = np.arange(len(features))
    if part == "train":
        rows = rows[~is_test]
    elif part == "test":
        rows = rows[is_test]
    x = pd.get_dummies(features, prefix_sep="=").iloc[rows]
    data = make_bags(x, is_positive[rows], positives, size, n_bags=n_bags, random_state=random_state)
    data.bags.source_rows = rows[data.bags.source_rows]
    return data


def _stratified_mask(is_positive: np.ndarray, share: float, random_state: int | None) -> np.ndarray:
    """A mask of a random `share` of each class's rows."""
    rng = np.random.default_rng(random_state)
    mask = np.zeros(len(is_positive), dtype=bool)
    for class_rows in (np.flatnonzero(is_positive), np.flatnonzero(~is_positive)):
        chosen = rng.choice(class_rows, round(share * len(class_rows)), replace=False)
        mask[chosen] = True
    return mask
