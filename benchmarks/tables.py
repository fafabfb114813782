"""The time and the peak memory of default fits on large tables of 30 features in bags of 10, each in a new process.

The last reads 50 million instances from a Parquet file. That takes 12 GB of disk, and `--quick` leaves it out.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import milgpu
from benchmarks.tools import Row, Settings, in_new_process, planted, timed

SIZE = 10
IN_MEMORY = {"MILR": 10**7, "SILLogistic": 10**7, "BoostedTrees": 2 * 10**6}
FILE_PARTS = 50  # of a million instances


def _fit(name: str, data: milgpu.Dataset, device: str) -> str:
    model = getattr(milgpu.learners, name)(device=device).fit(data.bags, data.labels)
    metrics = milgpu.evaluate(model, planted(100_000, size=SIZE, seed=1000)).metrics
    return f"instance AUC {metrics['instance_auc']:.3f}"


def _in_memory(name: str, device: str) -> tuple[float, str]:
    return timed(partial(_fit, name, planted(IN_MEMORY[name], size=SIZE), device))


def _from_file(path: Path, device: str) -> tuple[float, str]:
    return timed(lambda: _fit("MILR", milgpu.read(path), device))


def _part(number: int) -> pa.Table:
    data = planted(10**6, size=SIZE, seed=number)
    bags = np.arange(len(data)) + number * len(data)
    features = {f"x{index}": column for index, column in enumerate(data.bags.x.numpy().T)}
    return pa.table({"bag": bags.repeat(SIZE), "label": data.y.repeat(SIZE), **features})


def run(settings: Settings) -> Iterator[Row]:
    for name in [name for name in IN_MEMORY if settings.task in name]:
        (seconds, quality), peak = in_new_process(_in_memory, name, settings.device)
        yield Row(f"{name}, {IN_MEMORY[name]:,} instances", "milgpu", seconds, None, f"{peak}, {quality}")
    if settings.quick or settings.task not in "Parquet":
        return
    with TemporaryDirectory() as folder:
        path = Path(folder, "bags.parquet")
        with pq.ParquetWriter(path, _part(0).schema, use_dictionary=False) as writer:
            for number in range(FILE_PARTS):
                writer.write_table(_part(number))
        (seconds, quality), peak = in_new_process(_from_file, path, settings.device)
    yield Row(f"MILR, {FILE_PARTS} million instances from Parquet", "milgpu", seconds, None, f"{peak}, {quality}")
