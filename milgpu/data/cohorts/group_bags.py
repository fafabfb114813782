"""One bag for each group, such as all of a patient's slides."""

import copy
import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.dataset import Dataset
from milgpu.core.lazy import LazyBags
from milgpu.core.neighbours import SOURCE
from milgpu.core.splits import as_groups
from milgpu.data.assembly import first_known
from milgpu.data.cohorts.patients import fill_missing_groups, without_placeholders
from milgpu.data.options import Options
from milgpu.runtime.errors import InputError, listed

log = logging.getLogger(__name__)


def merge_groups(data: Dataset) -> Dataset:
    """Make one bag of each group's bags, which must agree on their label, covariates, weight and part in a split.

    Parameters
    ----------
    data : Dataset
        With `groups`. Bags that are read on demand stay so.

    Returns
    -------
    Dataset
        Its bags are named by their groups. `source_bags` and `source_instances` say where each instance came from.
    """
    if data.groups is None:
        raise InputError("merge_groups needs the patients; name their column with group=, or say merge_groups=false")
    groups = as_groups(data.groups, len(data)).astype(str)
    if not np.array_equal(groups, data.bag_ids):
        groups = fill_missing_groups("groups", without_placeholders(groups), data.bag_ids, Options(merge_groups=True))
    _, first_bags, group_of_bag = np.unique(groups, return_index=True, return_inverse=True)
    order = np.argsort(first_bags[group_of_bag], kind="stable")
    ordered = data[order]
    starts = np.flatnonzero(np.diff(group_of_bag[order], prepend=-1))
    ids = groups[order][starts]

    merged = copy.copy(ordered)
    merged.bags = _joined(ordered.bags, starts, ids)
    merged.groups = ids
    merged.given_ids = None
    merged.structures = None
    for name in ("labels", "weights", "parts", "subgroups"):
        values = getattr(ordered, name)
        if values is not None:
            setattr(merged, name, _agreed(values, starts, ids, f"a {name.removesuffix('s')}"))
    covariates = ordered.bags.covariates
    if covariates is not None:
        names = covariates.schema.names or range(covariates.values.shape[1])
        columns = zip(names, covariates.values.T, strict=True)
        agreed = [_agreed(column, starts, ids, f"the covariate {name!r}") for name, column in columns]
        merged.bags.covariates = replace(covariates, values=np.column_stack(agreed))
    if ordered.source_bags is None:
        sizes = ordered.bags.sizes
        merged.source_bags = np.repeat(ordered.bag_ids.astype(object), sizes)
        merged.source_instances = np.arange(sizes.sum()) - np.repeat(ordered.bags.starts, sizes)
    if merged.coords is not None and merged.source_instances is not None:
        merged.bags = merged.bags.with_instance_attrs(
            **{SOURCE: np.cumsum(merged.source_instances == 0, dtype=np.int32)}
        )
    log.info("merged %s bags into %s, one for each group", f"{len(data):,}", f"{len(merged):,}")
    return merged


def _agreed(values: np.ndarray, starts: np.ndarray, ids: np.ndarray, what: str) -> np.ndarray:
    """The one value of each run of rows that begins at one of `starts`. An unknown one gives way to a known one."""
    if values.ndim == 2:
        return np.column_stack([_agreed(column, starts, ids, what) for column in values.T])
    group_of_row = np.searchsorted(starts, np.arange(len(values)), "right") - 1
    first, odd = first_known(values, group_of_row, len(ids))
    agreed = values[np.maximum(first, starts)]
    if len(odd):
        both = listed(map(_in_words, [agreed[group_of_row[odd[0]]], values[odd[0]]]))
        raise InputError(
            f"the bags of group {listed(dict.fromkeys(ids[group_of_row[odd]]))} disagree on {what} ({both}), "
            "so they cannot be merged; correct that, or leave out merge_groups"
        )
    return agreed


def _in_words(value: Any) -> Any:
    if not isinstance(value, np.void):
        return value
    event, time = value.tolist()
    return f"{'event' if event else 'censored'} at {time:g}"


def _joined(bags: Bags, starts: np.ndarray, ids: np.ndarray) -> Bags:
    if isinstance(bags, LazyBags):
        runs = np.split(bags.numbers, starts[1:])
        joined = [_JoinedBag([bags.cache.bags[number] for number in run]) for run in runs]
        return LazyBags(joined, ids, bags.cache.capacity, bags.schema).with_instance_attrs(**bags.instance_attrs)
    return bags.regrouped(np.add.reduceat(bags.sizes, starts), ids)


@dataclass(frozen=True)
class _JoinedBag:
    """Several `Streamed` bags on disk, one after another, as one."""

    parts: Sequence[Any]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    @property
    def checksum(self) -> int:
        return zlib.crc32(np.array([part.checksum for part in self.parts], np.int64).tobytes())

    @property
    def dtype(self) -> torch.dtype:
        dtypes = {part.dtype for part in self.parts}
        return dtypes.pop() if len(dtypes) == 1 else torch.float64

    def read(self) -> Tensor:
        return torch.cat([part.read().to(self.dtype) for part in self.parts])

    def read_into(self, out: Tensor, rows: np.ndarray | None = None) -> None:
        """`rows` are in order, as a sample's are."""
        first_row = 0
        filled = 0
        for part in self.parts:
            size = part.shape[0]
            own = None if rows is None else rows[(rows >= first_row) & (rows < first_row + size)] - first_row
            destination = out[filled : filled + (size if own is None else len(own))]
            if part.dtype != out.dtype:
                destination.copy_(part.read() if own is None else part.read()[own])
            elif len(destination):
                part.read_into(destination, own)
            first_row += size
            filled += len(destination)

    def warn_if_changed(self) -> None:
        for part in self.parts:
            part.warn_if_changed()
