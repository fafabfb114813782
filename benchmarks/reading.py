"""`milgpu.read` on a CSV of 50 features, beside `pandas.read_csv`."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.tools import Row, Settings, in_new_process, peak_bytes, timed
from milgpu.data import read

FEATURES = 50
BLOCK = 10_007  # distinct rows of features; a prime, so that the rows of a bag differ


def _write(path: Path, rows: int) -> None:
    """Bags of 10 rows that are not adjacent, which is the reader's slower case."""
    values = np.random.default_rng(0).standard_normal((BLOCK, FEATURES))
    tails = [",".join(f"{value:.6f}" for value in row) for row in values]
    with path.open("w") as file:
        file.write(",".join(["bag", "bag_label", *(f"f{column}" for column in range(FEATURES))]) + "\n")
        for row in range(rows):
            bag = row % (rows // 10)
            file.write(f"b{bag},{bag % 2},{tails[row % BLOCK]}\n")


def _measure(reader: str, path: Path, small: Path) -> tuple[float, int]:
    function = read if reader == "milgpu" else pd.read_csv
    function(small)  # loads pandas and Arrow
    before = peak_bytes()
    function(path)
    growth = peak_bytes() - before
    return timed(lambda: function(path) is None, 3)[0], growth


def run(settings: Settings) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        path, small = Path(folder, "bags.csv"), Path(folder, "small.csv")
        _write(small, 100)
        for rows in (100_000, 1_000_000):
            _write(path, rows)
            results = {reader: in_new_process(_measure, reader, path, small)[0] for reader in ("milgpu", "pandas")}
            for reader, (seconds, growth) in results.items():
                note = f"memory grew by {growth / (4 * rows * FEATURES):.1f} times the float32 array"
                yield Row(f"read {rows:,} rows", reader, seconds, results["milgpu"][0], note)
