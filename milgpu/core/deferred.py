"""Bags whose rows are made only when they are asked for, so that a large table can be gone through in blocks."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags, micro_batches
from milgpu.core.schema import Schema
from milgpu.runtime.limits import check_fits

BLOCK_VALUES = 2**20
HELD_BYTES = 8  # for each value; a learner needs at least that


class DeferredBags(Bags):
    """`Bags` whose rows come from a function: from a file, or from other bags by scaling. Slicing copies none.

    Unlike `LazyBags`, they keep no object for each bag, so they suit millions of small ones.

    Attributes
    ----------
    numbers : ndarray of shape (bags,)
        Those by which the function knows the bags.
    """

    numbers: np.ndarray
    _rows: Callable[[np.ndarray], Tensor]
    _width: int
    _device: torch.device

    @classmethod
    def of(cls, bags: Bags, rows: Callable[[np.ndarray], Tensor], schema: Schema | None = None) -> "DeferredBags":
        """The same bags with other features. `rows` gives those of some of the bags, from their indices."""
        deferred = bags._rebuilt(cls)
        deferred.schema = schema or Schema()
        deferred.numbers = np.arange(len(bags))
        deferred._rows = rows
        first = rows(deferred.numbers[:1])
        deferred._width = first.shape[1]
        deferred._device = first.device
        return deferred

    @classmethod
    def mapped(cls, bags: Bags, function: Callable[[Bags], Bags]) -> "DeferredBags":
        """What a function that changes the features of each bag by itself would make of some bags."""
        return cls.of(bags, partial(_mapped_rows, bags, function))

    def __copy__(self) -> "DeferredBags":
        return self._of_numbers(None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has the rows themselves, since their source belongs to this process."""
        return Bags.loaded, (self.loaded(),)

    def __iter__(self) -> Iterator[Tensor]:
        return (x for _, block in blocks_of_bags(self) for x in block)

    def _select(self, key: Any) -> Tensor | Bags:
        numbers = self.numbers[key]
        return self._rows(numbers[None]) if numbers.ndim == 0 else self._of_numbers(key)

    def _of_numbers(self, key: Any) -> "DeferredBags":
        part = self._rebuilt(DeferredBags, key)
        part.numbers = self.numbers if key is None else self.numbers[key]
        part._rows, part._width, part._device = self._rows, self._width, self._device
        return part

    def _filled_parts(self, shell: Bags, rows: np.ndarray, owners: np.ndarray) -> Bags:
        def rows_of_parts(indices: np.ndarray) -> Tensor:
            wholes, places = np.unique(owners[indices], return_inverse=True)
            some = self[wholes]
            shifts = (some.starts - self.starts[wholes])[places].repeat(shell.sizes[indices])
            return some.x[torch.from_numpy(rows[shell.rows_of(indices)] + shifts).to(self.device)]

        return DeferredBags.of(shell, rows_of_parts, self.schema)

    @property
    def x(self) -> Tensor:  # type: ignore[override]
        """Tensor of shape (instances, features). Every access makes all the rows."""
        if len(self) == 1 or self.n_instances * self.n_features <= BLOCK_VALUES:
            return self._rows(self.numbers)
        fix = "use milr or sil_logistic, which go through them in blocks"
        check_fits("these bags", (self.n_instances, self.n_features), HELD_BYTES, fix)
        return by_blocks(self, lambda block: block.x)

    @property
    def n_features(self) -> int:
        return self._width

    @property
    def device(self) -> torch.device:
        return self._device

    def staged(self, device: torch.device | None) -> Bags:
        return self

    def loaded(self) -> Bags:
        return self.with_features(self.x, self.schema)

    def with_features(self, x: Any, schema: Schema | None = None) -> Bags:
        featureless = self._rebuilt(Bags)
        featureless.x = torch.empty((self.n_instances, 0))
        return featureless.with_features(x, schema)

    def digest(self) -> int:
        """The checksum that the same bags have in memory."""
        as_bytes = (block.x.cpu().contiguous().view(torch.uint8).numpy().data for _, block in blocks_of_bags(self))
        return reduce(lambda checksum, data: zlib.crc32(data, checksum), as_bytes, 0)


def _mapped_rows(bags: Bags, function: Callable[[Bags], Bags], indices: np.ndarray) -> Tensor:
    return function(bags[indices].loaded()).x


def blocks_of_bags(bags: Bags) -> Iterator[tuple[slice, Bags]]:
    """Consecutive bags, as many at a time as make a block, in memory; and where they stand among all."""
    for indices in micro_batches(np.arange(len(bags)), bags.sizes, max(1, BLOCK_VALUES // bags.n_features)):
        place = slice(int(indices[0]), int(indices[-1]) + 1)
        yield place, bags[place].loaded()


def by_blocks(bags: Bags, function: Callable[[Bags], Tensor]) -> Tensor:
    """`function(bags)`, for a function that gives a row for each instance. `DeferredBags` go to it in blocks."""
    if not isinstance(bags, DeferredBags):
        return function(bags)
    result = torch.empty(0)
    for place, block in blocks_of_bags(bags):
        rows = function(block)
        if not place.start:
            result = rows.new_empty((bags.n_instances, *rows.shape[1:]))
        start = bags.starts[place.start]
        result[start : start + len(rows)] = rows
    return result


def thinned(strata: np.ndarray, sizes: np.ndarray, most_rows: int, fewest: int) -> tuple[np.ndarray, np.ndarray]:
    """A sample of bags with about so many instances, drawn the same way every time. A rare stratum is kept whole.

    Parameters
    ----------
    strata, sizes : ndarray of shape (bags,)
    most_rows : int
    fewest : int
        The least number of bags of a stratum, however large they are.

    Returns
    -------
    chosen : ndarray
        The bags' indices, in ascending order.
    factors : ndarray
        For how many bags each of them stands.
    """
    stratum_of_bag = np.unique(strata, return_inverse=True)[1]
    counts = np.bincount(stratum_of_bag)
    affordable = most_rows / len(counts) / (np.bincount(stratum_of_bag, sizes) / counts)
    taken = np.minimum(counts, np.maximum(affordable.astype(np.int64), fewest))
    rng = np.random.default_rng(0)
    samples = [rng.choice(np.flatnonzero(stratum_of_bag == own), n, replace=False) for own, n in enumerate(taken)]
    chosen = np.sort(np.concatenate(samples))
    return chosen, (counts / taken)[stratum_of_bag[chosen]]
