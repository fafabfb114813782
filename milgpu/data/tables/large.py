"""A table of numbers that is too large to hold. Its features go to a temporary file, and are read from it in blocks.

All else comes from its *digest*, a small table that the ordinary reader takes. The digest has a row for each run of
rows that agree in their bag, their labels and every other column with a role. So the options, the checks and the
messages are those of any table. Columns that may be ids or may give the label away are in it too. Then it has two rows
of each run, and the rows that are `_Evidence` against any suspicion which those alone would raise.
"""

import logging
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from milgpu.core.bags import Bags, row_ranges
from milgpu.core.dataset import Dataset
from milgpu.core.deferred import DeferredBags
from milgpu.core.labels import differs
from milgpu.data.assembly import FEWEST_TO_JUDGE
from milgpu.data.numbers import AUTO, dtype_for, sample_blocks
from milgpu.data.options import Options
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.roles import Layout
from milgpu.data.tables.source import frame_source, from_arrow
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError

log = logging.getLogger(__name__)
NEAR_BYTES = 2**13  # between two runs of rows, which take less time to read than to skip
SEGMENT = "segment"  # the attribute that tells an instance of the digest its row there


class Digest:
    """The way to read one large table: `expanded(read())`, with any work on the labels and the groups in between.

    Parameters
    ----------
    names : sequence of str
        The header, as in `Source`.
    n_rows : int
    batches : callable
        From the indices of some columns to an iterator over their rows, in batches.
    options : Options
    """

    def __init__(
        self,
        names: Sequence[str],
        n_rows: int,
        batches: Callable[[Sequence[int]], Iterator[pa.RecordBatch]],
        options: Options,
    ) -> None:
        self.n_rows = n_rows
        self.batches = batches
        self.options = options
        self.head = next(batches(range(len(names))))
        header = frame_source(from_arrow(pa.table(self.head.slice(0, 0))), names)
        self.names = header.columns
        self.layout = Layout(header, options)
        self.starts = np.zeros(0, np.int64)  # the index in the table of each of the digest's rows

    @cached_property
    def numbers(self) -> list[int]:
        """The columns that may be features, and hold numbers."""
        return [index for index in self.layout.features if _is_number(self.head.column(index).type)]

    @cached_property
    def plain(self) -> list[int]:
        """Those of them that need not be judged."""
        is_same_bag = ~_changes(self.head.column(self.layout.roles["bag"]))
        return [index for index in self.numbers if _is_plain(self.head.column(index), is_same_bag)]

    def read(self) -> Dataset | None:
        """The data of the digest, whose instances know their rows in it. None unless all the features are numbers."""
        layout = self.layout
        without_role = {*self.numbers, *layout.ids, *layout.ignored}
        of_roles = [index for index, name in enumerate(self.names) if name and index not in without_role]
        others = {*layout.features} - {*self.numbers, *layout.splits, *layout.groups} | layout.categorical
        if others:
            log.info(
                "the table is large, but is loaded, since column %r holds no plain numbers", self.names[min(others)]
            )
        is_nested = any(pa.types.is_nested(self.head.column(index).type) for index in of_roles)
        if others or is_nested or not self.numbers or "bag" not in layout.roles:
            return None
        columns = self._columns(of_roles, sorted({*self.numbers} - {*self.plain}))
        zeros = pa.array(np.zeros(len(self.starts), np.float32))
        frame = from_arrow(pa.table({str(index): columns.get(index, zeros) for index in range(len(self.names))}))
        source = frame_source(frame.set_axis(self.starts + 1), self.names)
        data = read_table(replace(source, absent=self.plain[1:]), self.options)
        if len(data.bags.source_index) < len(self.starts):
            raise InputError("some rows have no bag id; fill or delete them")
        if not {*(data.feature_names or ())} <= {self.names[index] for index in self.numbers}:
            return None  # what might have been the splits or the groups is a feature of text
        data.bags = data.bags.with_instance_attrs(**{SEGMENT: data.bags.source_rows})
        return data

    def _columns(self, of_roles: list[int], judged: list[int]) -> dict[int, Any]:
        """The digest's columns, by their indices. Each batch begins a new run."""
        indices = [*of_roles, *judged, *self.layout.ids, *self.plain[:1]]
        evidence = {index: _Evidence() for index in judged}
        parts = []
        starts = []
        n_read = 0
        for batch in self.batches(indices):
            column = dict(zip(indices, batch.columns, strict=True))
            changes = {index: _changes(column[index]) for index in of_roles}
            is_same_run = ~np.any(list(changes.values()), 0)
            is_kept = np.append(True, ~is_same_run)
            if judged or self.layout.ids:
                is_kept[1:] = is_kept[1:] | is_kept[:-1]
            for index, own in evidence.items():
                is_kept[own.rows_in(_as_floats(column[index]), is_same_run, ~changes[self.layout.roles["bag"]])] = True
            parts.append(batch.filter(is_kept))
            starts.append(n_read + np.flatnonzero(is_kept))
            n_read += len(batch)
        self.starts = np.concatenate(starts)
        counters = {index: np.arange(len(self.starts)) for index, own in evidence.items() if own.counts_rows(n_read)}
        return dict(zip(indices, pa.Table.from_batches(parts).columns, strict=True)) | counters

    def expanded(self, data: Dataset) -> Dataset:
        """From the data of the digest, those of the table."""
        pa.default_memory_pool().release_unused()
        kept = {*(data.feature_names or ()), *(self.names[index] for index in self.plain)}
        features = [index for index in self.numbers if self.names[index] in kept]
        names = tuple(self.names[index] for index in features)
        log.info("the table is large, so its %d features go to a file in %s", len(names), tempfile.gettempdir())
        rows = self._written(features, "float32" if self.options.dtype == AUTO else self.options.dtype)
        impute = self.options.impute or ("median" if rows.has_gaps else None)
        data.bags.schema = replace(data.bags.schema.with_options(dtype=rows.dtype.name), names=names, impute=impute)
        return _with_rows(data, rows, self.starts, np.diff(self.starts, append=self.n_rows))

    def _written(self, features: list[int], dtype: str) -> "_RowFile":
        """It starts again in float64 if any batch shows that float32 would lose digits."""
        rows = _RowFile([self.names[index] for index in features], np.dtype(dtype))
        may_widen = self.options.dtype == AUTO and dtype == "float32"
        with monitor.progress("rows", self.n_rows) as advance:
            for batch in self.batches(features):
                if may_widen and _needs_float64(batch):
                    break
                rows.append(_as_matrix(batch, dtype))
                advance(len(batch))
            else:
                return rows
        del rows
        return self._written(features, "float64")


class _Evidence:
    """What all the rows of a column of numbers say of it, where the first rows of each run could mislead."""

    def __init__(self) -> None:
        self.varies = False  # within a run
        self.skips = False  # whether it ever steps by anything but 1 within a bag
        self.n_steps = 0
        self.low, self.high, self.total = np.inf, -np.inf, 0.0

    def rows_in(self, values: np.ndarray, is_same_run: np.ndarray, is_same_bag: np.ndarray) -> list[int]:
        """Take in a batch, and give the pairs of its rows that are the first to show either."""
        with np.errstate(invalid="ignore", over="ignore"):
            varies = is_same_run & differs(values[1:], values[:-1])
            skips = is_same_bag & (np.diff(values) != 1)
            self.total += values.sum()
        firsts = [
            int(own.argmax())
            for own, is_known in ((varies, self.varies), (skips, self.skips))
            if own.any() and not is_known
        ]
        self.varies |= bool(varies.any())
        self.skips |= bool(skips.any())
        self.n_steps += int(is_same_bag.sum())
        self.low, self.high = min(self.low, values.min()), max(self.high, values.max())
        return [row for first in firsts for row in (first, first + 1)]

    def counts_rows(self, n_rows: int) -> bool:
        """Whether it numbers the rows of each bag, or all the rows in any order, as a digest could not show."""
        is_permutation = self.high - self.low == n_rows - 1 and self.total == n_rows * (self.low + self.high) / 2
        return bool(self.low % 1 == 0 and (is_permutation or (self.n_steps >= FEWEST_TO_JUDGE and not self.skips)))


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def _changes(column: pa.Array) -> np.ndarray:
    """Whether each row but the first differs from the one above."""
    codes = pc.dictionary_encode(column).indices.fill_null(-1).to_numpy()
    return codes[1:] != codes[:-1]


def _is_plain(column: pa.Array, is_same_bag: np.ndarray) -> bool:
    """Whether some rows show that a column is neither an id nor a label: it has fractions, and varies in a bag."""
    values = _as_floats(column)
    varies = (values[1:] > values[:-1]) | (values[1:] < values[:-1])
    return bool((values > np.floor(values)).any() and varies[is_same_bag].any())


def _as_floats(column: pa.Array) -> np.ndarray:
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _needs_float64(batch: pa.RecordBatch) -> bool:
    sample = pa.Table.from_batches([batch[rows] for rows in sample_blocks(len(batch))]).combine_chunks()
    return dtype_for(_as_matrix(sample.to_batches()[0], "float64")) == "float64"


def _as_matrix(batch: pa.RecordBatch, dtype: str | np.dtype) -> np.ndarray:
    kind = pa.from_numpy_dtype(np.dtype(dtype))
    numbers = pa.record_batch([column.cast(kind, safe=False) for column in batch.columns], batch.column_names)
    return np.asarray(numbers.to_tensor(null_to_nan=True))


class _RowFile:
    """Rows of features in a temporary file, which has no name and ends with this object."""

    def __init__(self, names: Sequence[str], dtype: np.dtype) -> None:
        self.names = names
        self.dtype = dtype
        self.has_gaps = False
        self._width = len(names)
        self._n_rows = 0
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, x: np.ndarray) -> None:
        """Add some rows. An infinite value is refused."""
        if not np.isfinite(x).all():
            self.has_gaps = True
            for row, column in np.argwhere(np.isinf(x))[:1]:
                cell = f"row {self._n_rows + row + 1}, column {self.names[column]!r}"
                raise InputError(f"{cell}: the value is infinite, or too large for {x.dtype}")
        try:
            self._file.write(x.data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"its features could not be written to {tempfile.gettempdir()} ({error}); name a folder with more "
                "room in the environment variable TMPDIR"
            ) from error
        self._n_rows += len(x)

    def read(self, starts: np.ndarray, lengths: np.ndarray) -> Tensor:
        """Some runs of rows, end to end. Those that lie near one another are read at once, with what is between."""
        row_bytes = self._width * self.dtype.itemsize
        x = np.empty((lengths.sum(), self._width), self.dtype)
        gaps = starts[1:] - (starts + lengths)[:-1]
        firsts = np.flatnonzero(np.append(True, (gaps < 0) | (gaps * row_bytes > NEAR_BYTES)))
        filled = 0
        for first, stop in pairwise([*firsts.tolist(), len(starts)]):
            own = slice(first, stop)
            out = x[filled : filled + lengths[own].sum()]
            span = starts[stop - 1] + lengths[stop - 1] - starts[first]
            buffer = out if span == len(out) else np.empty((span, self._width), self.dtype)
            with self._lock:
                self._file.seek(starts[first] * row_bytes)
                self._file.readinto(buffer.data)
            if buffer is not out:
                buffer.take(row_ranges(starts[own] - starts[first], lengths[own]), 0, out)
            filled += len(out)
        return torch.from_numpy(x)


def _with_rows(data: Dataset, rows: _RowFile, starts: np.ndarray, lengths: np.ndarray) -> Dataset:
    """The data in which each row of a digest has become `lengths` rows of the file, from `starts`."""
    small = data.bags
    attrs = dict(small.stored_instance_attrs)
    segments = attrs.pop(SEGMENT).numpy()
    starts, lengths = starts[segments], lengths[segments]
    first_segments, n_segments = small.starts, small.sizes

    def rows_of_bags(indices: np.ndarray) -> Tensor:
        own = row_ranges(first_segments[indices], n_segments[indices])
        return rows.read(starts[own], lengths[own])

    resized = small.with_instance_attrs(**dict.fromkeys(small.stored_instance_attrs))
    resized.sizes = np.add.reduceat(lengths, first_segments)
    is_in_order = np.array_equal(starts, np.cumsum(lengths) - lengths)
    resized.source_rows = resized.source_index = None
    bags: Bags = DeferredBags.of(resized, rows_of_bags, small.schema)
    bags = bags.with_instance_attrs(**{name: own.numpy().repeat(lengths, 0) for name, own in attrs.items()})
    bags.source_rows = None if is_in_order else row_ranges(starts, lengths)
    of_instances = {name: getattr(data, name) for name in ("instance_labels", "instance_ids", "source_bags")}
    repeated = {name: None if own is None else own.repeat(lengths, 0) for name, own in of_instances.items()}
    if data.source_instances is not None:  # of bags that were merged
        sizes = np.add.reduceat(lengths, np.flatnonzero(data.source_instances == 0))
        repeated["source_instances"] = row_ranges(np.zeros_like(sizes), sizes)
    return data._replaced(bags=bags, source_table=None, **repeated)
