"""A table of numbers that is too large to hold. Its features go to a temporary file, and are read from it in blocks.

All else comes from its *digest*, a small table that the ordinary reader takes. The digest has a row for each run of
rows that agree in their bag, their labels and every other column with a role. So the options, the checks and the
messages are those of any table. Columns that may be ids or may give the label away are in it too, and then each run
has two rows, from which the reader sees whether they vary within bags.
"""

import logging
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from milgpu.core.bags import Bags, row_ranges
from milgpu.core.dataset import Dataset
from milgpu.core.deferred import DeferredBags
from milgpu.data.numbers import dtype_for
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

    @property
    def is_possible(self) -> bool:
        """Whether a column names the bags, and all the features are numbers."""
        layout = self.layout
        are_numbers = [_is_number(self.head.column(index).type) for index in layout.features]
        return "bag" in layout.roles and bool(are_numbers) and all(are_numbers) and not layout.categorical

    @cached_property
    def plain(self) -> list[int]:
        """The features that need not be judged."""
        is_same_bag = ~_changes(self.head.column(self.layout.roles["bag"]))
        return [index for index in self.layout.features if _is_plain(self.head.column(index), is_same_bag)]

    def read(self) -> Dataset:
        """The data of the digest, whose instances know their rows in it."""
        layout = self.layout
        without_role = {*layout.features, *layout.ids, *layout.ignored}
        of_roles = [index for index, name in enumerate(self.names) if name and index not in without_role]
        judged = sorted({*layout.features, *layout.ids} - {*self.plain})
        columns = self._columns(of_roles, [*judged, *self.plain[:1]], takes_two=bool(judged))
        zeros = pa.array(np.zeros(len(self.starts), np.float32))
        frame = from_arrow(pa.table({str(index): columns.get(index, zeros) for index in range(len(self.names))}))
        source = frame_source(frame.set_axis(self.starts + 1), self.names)
        data = read_table(replace(source, absent=self.plain[1:]), self.options)
        if len(data.bags.source_index) < len(self.starts):
            raise InputError("some rows have no bag id; fill or delete them")
        data.bags = data.bags.with_instance_attrs(**{SEGMENT: data.bags.source_rows})
        return data

    def _columns(self, of_roles: list[int], others: list[int], takes_two: bool) -> dict[int, pa.ChunkedArray]:
        """Some columns in the first row of each run, or in the first two. Each batch begins a new run."""
        parts = []
        starts = []
        n_read = 0
        for batch in self.batches([*of_roles, *others]):
            is_kept = np.append(True, np.any([_changes(column) for column in batch.columns[: len(of_roles)]], 0))
            if takes_two:
                is_kept[1:] = is_kept[1:] | is_kept[:-1]
            parts.append(batch.filter(is_kept))
            starts.append(n_read + np.flatnonzero(is_kept))
            n_read += len(batch)
        self.starts = np.concatenate(starts)
        return dict(zip([*of_roles, *others], pa.Table.from_batches(parts).columns, strict=True))

    def expanded(self, data: Dataset) -> Dataset:
        """From the data of the digest, those of the table."""
        pa.default_memory_pool().release_unused()
        kept = {*(data.feature_names or ()), *(self.names[index] for index in self.plain)}
        features = [index for index in self.layout.features if self.names[index] in kept]
        names = tuple(self.names[index] for index in features)
        dtype = dtype_for(_as_matrix(self.head.select(features), "float64"), self.options.dtype)
        log.info("the table is large, so all its %d features go to a file in %s", len(names), tempfile.gettempdir())
        rows = _RowFile(self.batches(features), names, np.dtype(dtype), self.n_rows)
        impute = self.options.impute or ("median" if rows.has_gaps else None)
        data.bags.schema = replace(data.bags.schema.with_options(dtype=rows.dtype.name), names=names, impute=impute)
        return _with_rows(data, rows, self.starts, np.diff(self.starts, append=self.n_rows))


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def _changes(column: pa.Array) -> np.ndarray:
    """Whether each row but the first differs from the one above."""
    codes = pc.dictionary_encode(column).indices.fill_null(-1).to_numpy()
    return codes[1:] != codes[:-1]


def _is_plain(column: pa.Array, is_same_bag: np.ndarray) -> bool:
    """Whether some rows show that a column is neither an id nor a label: it has fractions, and varies in a bag."""
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    varies = (values[1:] > values[:-1]) | (values[1:] < values[:-1])
    return bool((values > np.floor(values)).any() and varies[is_same_bag].any())


def _as_matrix(batch: pa.RecordBatch, dtype: str | np.dtype) -> np.ndarray:
    kind = pa.from_numpy_dtype(np.dtype(dtype))
    numbers = pa.record_batch([column.cast(kind, safe=False) for column in batch.columns], batch.column_names)
    return np.asarray(numbers.to_tensor(null_to_nan=True))


class _RowFile:
    """Rows of features in a temporary file, which has no name and ends with this object."""

    def __init__(self, batches: Iterator[pa.RecordBatch], names: Sequence[str], dtype: np.dtype, n_rows: int) -> None:
        self.dtype = dtype
        self.has_gaps = False
        self._width = len(names)
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        n_written = 0
        with monitor.progress("rows", n_rows) as advance:
            for batch in batches:
                x = _as_matrix(batch, dtype)
                if not np.isfinite(x).all():
                    self.has_gaps = True
                    _refuse_infinite(x, n_written, names)
                try:
                    self._file.write(x.data)
                    self._file.flush()
                except OSError as error:
                    raise InputError(
                        f"its features need {n_rows * x[0].nbytes / 1e9:.1f} GB in {tempfile.gettempdir()}, and could "
                        f"not be written there ({error}); name another folder in the environment variable TMPDIR"
                    ) from error
                n_written += len(x)
                advance(len(x))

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


def _refuse_infinite(x: np.ndarray, n_above: int, names: Sequence[str]) -> None:
    for row, column in np.argwhere(np.isinf(x))[:1]:
        cell = f"row {n_above + row + 1}, column {names[column]!r}"
        raise InputError(f"{cell}: the value is infinite, or too large for {x.dtype}")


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
    return data._replaced(bags=bags, **repeated)
