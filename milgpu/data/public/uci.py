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
    files: dict[str, int]  # each with the number of lines above its rows
    positive: str  # the rarer class
    test_share: float | None  # None where the last file is the published test set


TABLES = {
    "adult": Table({"adult.data": 0, "adult.test": 1}, ">50K", None),
    "diabetes": Table({"pima-indians-diabetes.csv": 0}, "1", 0.2),
    "spam": Table({"spambase.data": 0}, "1", 0.35),
    "tictactoe": Table({"tic-tac-toe.data": 0}, "negative", 0.2),
    "transfusion": Table({"transfusion.data": 1}, "1", 0.2),
}
CONFIGURATIONS = {
    name: [(1, 2), (1, 3), (2, 3), *[(x, y) for y in (4, 5, 10) for x in (1, 2) if name in ("adult", "spam")]]
    for name in TABLES
}


def load_table(table: str) -> tuple[Any, np.ndarray, np.ndarray]:
    """The features as a data frame, whether each row is positive, and the file that each came from."""
    import pandas as pd

    if table not in TABLES:
        raise InputError(f"table must be one of {', '.join(TABLES)}; got {table!r}")
    parts = [
        pd.read_csv(local_file(f"uci/{name}"), header=None, skiprows=skip, skipinitialspace=True)
        for name, skip in TABLES[table].files.items()
    ]
    frame = pd.concat(parts, ignore_index=True)
    y = frame.pop(frame.columns[-1]).astype(str).str.rstrip(".").eq(TABLES[table].positive).to_numpy()
    return frame.add_prefix("f"), y, np.repeat(np.arange(len(parts)), [len(part) for part in parts])


def uci(
    table: str = "diabetes",
    positives: int = 1,
    size: int = 2,
    part: str = "all",
    n_bags: int | None = None,
    random_state: int | None = 0,
) -> Dataset:
    """`part` is "all", or "train" or "test": disjoint rows for one seed, with the same one-hot columns."""
    import pandas as pd

    if part not in ("all", "train", "test"):
        raise InputError(f"part must be all, train or test; got {part!r}")
    frame, y, origin = load_table(table)
    test, rng = origin > 0, np.random.default_rng(random_state)
    if (share := TABLES[table].test_share) is not None:
        for rows in (np.flatnonzero(y), np.flatnonzero(~y)):
            test[rng.choice(rows, round(share * len(rows)), replace=False)] = True
    rows = np.flatnonzero({"all": test | ~test, "train": ~test, "test": test}[part])
    x = pd.get_dummies(frame, prefix_sep="=").iloc[rows]
    data = make_bags(x, y[rows], positives, size, n_bags=n_bags, random_state=random_state)
    data.bags.source_rows = rows[data.bags.source_rows]
    return data
