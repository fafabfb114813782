"""`Bags`, the one data structure, and `Dataset`, which adds what is known about them."""

import copy
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias, overload

import numpy as np
import scipy.sparse
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from milgpu.errors import InputError
from milgpu.labels import as_labels, is_unknown
from milgpu.schema import Schema

BagsLike: TypeAlias = "Bags | Iterable[Any]"


class Bags:
    """Bags of instances as one flat tensor. Nothing is padded, and no bag is empty.

    Attributes
    ----------
    x : `(instances, features)` float tensor; a bag's rows are adjacent.
    sizes : `(bags,)` NumPy array. It stays on the host, so asking for it never waits for a GPU.
    ids : `(bags,)` NumPy array that names the bags; their positions, unless given.
    schema : what the source says about the features.
    source_rows : for bags made by `from_rows`, the row that each instance had there.
    """

    def __init__(self, x: Any, sizes: ArrayLike, *, ids: ArrayLike | None = None, schema: Schema | None = None) -> None:
        self.x = _as_matrix(x, "x")
        self.sizes = np.asarray(sizes, dtype=np.int64)
        self.ids = np.arange(len(self.sizes)) if ids is None else np.asarray(ids)
        self.schema = schema or Schema()
        self.source_rows: np.ndarray | None = None
        self._check()

    @classmethod
    def from_list(cls, arrays: Iterable[Any], *, ids: ArrayLike | None = None, schema: Schema | None = None) -> "Bags":
        """From one `(instances, features)` array, tensor or data frame for each bag."""
        arrays = list(arrays)
        names = np.arange(len(arrays)) if ids is None else np.asarray(ids)
        if not arrays or len(names) != len(arrays):
            raise InputError(f"got {len(names)} ids for {len(arrays)} bags" if arrays else "there are no bags")
        matrices = [_as_matrix(array, f"bag {name}") for name, array in zip(names, arrays, strict=True)]
        for name, matrix in zip(names, matrices, strict=True):
            if matrix.shape[1] != (width := matrices[0].shape[1]):
                raise InputError(f"bag {name} has {matrix.shape[1]} features, but bag {names[0]} has {width}")
        x = torch.cat([matrix.to(matrices[0].device) for matrix in matrices])
        return cls(x, [len(matrix) for matrix in matrices], ids=names, schema=schema)

    @classmethod
    def from_rows(cls, x: Any, bag_ids: ArrayLike, *, schema: Schema | None = None) -> "Bags":
        """From one row to an instance. Bags come in order of first appearance, and keep their rows' order."""
        x, ids = _as_matrix(x, "x"), np.asarray(bag_ids)
        if ids.shape != (len(x),):
            raise InputError(f"x has {len(x)} rows, but bag_ids has shape {ids.shape}; give one id for each row")
        if (unknown := is_unknown(ids)).any():
            raise InputError(f"row {unknown.argmax()} has no bag id")
        _, first, inverse = np.unique(ids.astype(str) if ids.dtype == object else ids, True, True)
        order = np.argsort(first[inverse], kind="stable")
        if (np.diff(order) != 1).any():
            x = x[torch.from_numpy(order).to(x.device)]
        bags = cls(x, np.bincount(inverse)[np.argsort(first)], ids=ids[np.sort(first)], schema=schema)
        bags.source_rows = order
        return bags

    def _check(self) -> None:
        if self.sizes.ndim != 1 or self.sizes.sum() != len(self.x) or self.ids.shape != self.sizes.shape:
            raise InputError(
                f"{self.sizes.size} sizes that sum to {self.sizes.sum()} do not fit {len(self.x)} rows "
                f"and {self.ids.size} ids"
            )
        if (self.sizes < 1).any():
            raise InputError(f"bag {self.ids[self.sizes.argmin()]} is empty; every bag needs an instance")
        names = self.schema.names
        if names is not None and len(names) != self.n_features:
            raise InputError(f"got {len(names)} feature names for {self.n_features} features")
        values = self.x.detach()
        if values.sum().isfinite():  # one pass and no copy, for data that are sound
            return
        bad = values.isinf() if self.schema.impute else ~values.isfinite()
        if bad.any():
            row = int(bad.any(1).int().argmax())
            column, bag = int(bad[row].int().argmax()), int(np.searchsorted(self.starts, row, "right")) - 1
            kind = "NaN" if values[row, column].isnan() else "an infinite value"
            raise InputError(
                f"bag {self.ids[bag]} has {kind} in instance {row - self.starts[bag]}, "
                f"feature {repr(names[column]) if names else column}; remove or replace it"
            )

    def __len__(self) -> int:
        return len(self.sizes)

    def __repr__(self) -> str:
        return f"Bags({len(self)} bags, {self.n_instances} instances, {self.n_features} features, on {self.device})"

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.x.split(self.sizes.tolist()))

    @overload
    def __getitem__(self, key: int) -> Tensor: ...
    @overload
    def __getitem__(self, key: slice | Sequence[int] | np.ndarray | Tensor) -> "Bags": ...
    def __getitem__(self, key: Any) -> "Tensor | Bags":
        """A bag's instances for an integer; `Bags` for a slice, indices or a mask."""
        if isinstance(key, tuple) and key[1:] == (...,):  # as scikit-learn asks
            key = key[0]
        return self._select(key.cpu().numpy() if isinstance(key, Tensor) else key)

    def _select(self, key: Any) -> "Tensor | Bags":
        sizes = self.sizes[key]
        if sizes.ndim == 0:
            return self.x[self.starts[key] : self.starts[key] + sizes]
        rows = self.rows_of(key)
        part = self._like(self.x[torch.from_numpy(rows).to(self.device)], sizes, self.ids[key])
        part.source_rows = None if self.source_rows is None else self.source_rows[rows]
        return part

    @property
    def shape(self) -> tuple[int]:
        """With a shape, scikit-learn indexes `Bags` as a whole, so that its folds keep their ids and schema."""
        return (len(self),)

    @property
    def n_features(self) -> int:
        return self.x.shape[1]

    @property
    def n_instances(self) -> int:
        return int(self.sizes.sum())

    @property
    def device(self) -> torch.device:
        return self.x.device

    @cached_property
    def starts(self) -> np.ndarray:
        """`(bags,)`: each bag's first row, on the host."""
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def offsets(self) -> Tensor:
        """`(bags + 1,)`: bag b is `x[offsets[b]:offsets[b + 1]]`."""
        return torch.from_numpy(np.append(self.starts, self.n_instances)).to(self.device)

    @cached_property
    def index(self) -> Tensor:
        """`(instances,)`: the bag of each row."""
        return torch.from_numpy(np.repeat(np.arange(len(self)), self.sizes)).to(self.device)

    def rows_of(self, key: Any) -> np.ndarray:
        """The rows of `x` that `self[key]` holds."""
        sizes = self.sizes[key]
        return np.arange(sizes.sum()) + np.repeat(self.starts[key] - (np.cumsum(sizes) - sizes), sizes)

    def to(self, device: str | torch.device | None = None, dtype: torch.dtype | None = None) -> "Bags":
        return self.with_features(self.x.to(device=device, dtype=dtype), self.schema)

    def with_features(self, x: Tensor, schema: Schema | None = None) -> "Bags":
        """The same bags over other values for each row, such as an encoder's output. The values are not checked."""
        if len(x) != len(self.x):
            raise InputError(f"expected {len(self.x)} rows, one for each instance, got {len(x)}")
        other = copy.copy(self)
        other.x, other.schema = x, schema or Schema()
        if x.device != self.device:
            for name in ("offsets", "index"):
                vars(other).pop(name, None)
        return other

    def loaded(self) -> "Bags":
        """These bags in memory. Only bags that are read on demand have anything to do."""
        return self

    def digest(self) -> int:
        """A checksum of the features."""
        return zlib.crc32(self.x.detach().cpu().contiguous().view(torch.uint8).numpy().data)

    def singletons(self) -> "Bags":
        """Each instance as a bag of one."""
        return self._like(self.x, np.ones(len(self.x), np.int64), np.repeat(self.ids, self.sizes))

    def _like(self, x: Tensor, sizes: np.ndarray, ids: np.ndarray) -> "Bags":
        other = object.__new__(Bags)
        other.x, other.sizes, other.ids, other.schema, other.source_rows = x, sizes, ids, self.schema, None
        return other


def as_bags(bags: BagsLike) -> Bags:
    """`Bags` as they are, or a list of arrays as `Bags`."""
    if isinstance(bags, Bags):
        if len(bags) == 0:
            raise InputError("there are no bags")
        return bags
    if isinstance(bags, Dataset):
        raise InputError("expected bags, got a Dataset; pass its .bags")
    if getattr(bags, "ndim", None) == 2:
        raise InputError("expected a list of bags, got one matrix; group its rows with Bags.from_rows(x, bag_ids)")
    if not isinstance(bags, Iterable) or isinstance(bags, str):
        raise InputError(f"expected Bags or a list of arrays, got {type(bags).__name__}")
    return Bags.from_list(bags)


def pieces(chosen: np.ndarray, sizes: np.ndarray, budget: int) -> list[np.ndarray]:
    """Runs of the chosen bags with at most `budget` instances each. A larger bag is a piece by itself."""
    ends, runs, start = np.cumsum(sizes[chosen]), [], 0
    while start < len(chosen):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] - sizes[chosen[start]] + budget, "right")))
        runs.append(chosen[start:stop])
        start = stop
    return runs


def _as_matrix(values: Any, name: str) -> Tensor:
    """A float tensor that shares the memory of `values` where it can."""
    if not isinstance(values, Tensor):
        try:
            array = values.toarray() if scipy.sparse.issparse(values) else np.asarray(values)
            if array.dtype.kind == "c":
                raise TypeError("it is complex")
            dtype = np.float32 if array.dtype.kind == "f" and array.itemsize <= 4 else np.float64
            values = torch.from_numpy(np.require(array, dtype, ["C", "W"]))
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} is not a matrix of numbers: {error}") from error
    if values.ndim > 0 and len(values) == 0:
        raise InputError(f"{name} is empty; every bag needs an instance")
    if values.ndim != 2 or values.shape[1] == 0:
        raise InputError(f"{name} has shape {tuple(values.shape)}; expected (instances, features)")
    return values if values.is_floating_point() else values.double()


class Dataset:
    """Bags with their labels, and whatever else is known.

    Attributes
    ----------
    bags : `Bags`.
    labels : `(bags,)`, as they were given; None for unlabelled bags.
    instance_labels : `(instances,)`, coded like `labels` or as 0/1, with NaN or None for an unknown one; or None.
        They may be given as one array for each bag, and serve for scoring alone.
    groups : `(bags,)` or None. Bags of one group, such as a patient's slides, stay in one fold.
    coords : `(instances, 2)` or None; NaN where unknown.
    parts : `(bags, splits)` or None: for splits that came with the data, "train", "val", "test" or "" for each bag.
    """

    def __init__(
        self,
        bags: BagsLike,
        labels: ArrayLike | None = None,
        bag_ids: ArrayLike | None = None,
        instance_labels: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        feature_names: Sequence[str] | None = None,
        coords: ArrayLike | None = None,
        parts: ArrayLike | None = None,
    ) -> None:
        if bag_ids is not None and isinstance(bags, list | tuple):
            bags = Bags.from_list(bags, ids=bag_ids)
        self.bags = given = as_bags(bags)
        if bag_ids is not None or feature_names is not None:
            schema = given.schema if feature_names is None else replace(given.schema, names=tuple(feature_names))
            self.bags = Bags(given.x, given.sizes, ids=given.ids if bag_ids is None else bag_ids, schema=schema)
            self.bags.source_rows = given.source_rows
        self.labels = None if labels is None else as_labels(labels, self.bags.ids)
        self.instance_labels = _one_for_each(instance_labels, given.n_instances, "instance_labels", "instances")
        self.groups = _one_for_each(groups, len(given), "groups", "bags")
        self.coords = _one_for_each(coords, given.n_instances, "coords", "instances")
        self.parts = _one_for_each(parts, len(given), "parts", "bags")

    @property
    def bag_ids(self) -> np.ndarray:
        return self.bags.ids

    @property
    def feature_names(self) -> list[str] | None:
        return None if self.bags.schema.names is None else list(self.bags.schema.names)

    def __len__(self) -> int:
        return len(self.bags)

    def __repr__(self) -> str:
        known = [name for name in ("labels", "instance_labels", "groups", "coords") if getattr(self, name) is not None]
        return f"Dataset({', '.join([repr(self.bags), *known])})"

    def __getitem__(self, key: slice | Sequence[int] | np.ndarray) -> "Dataset":
        """Some of the bags, with all that is known about them."""
        chosen = np.atleast_1d(np.arange(len(self))[key])
        part, rows = copy.copy(self), self.bags.rows_of(chosen)
        part.bags = self.bags[chosen]
        for name in ("labels", "groups", "parts", "instance_labels", "coords"):
            if (values := getattr(self, name)) is not None:
                setattr(part, name, values[rows if name in ("instance_labels", "coords") else chosen])
        return part


def _one_for_each(values: ArrayLike | None, count: int, name: str, unit: str) -> np.ndarray | None:
    if values is None:
        return None
    if name == "instance_labels" and isinstance(values, list | tuple) and values and np.ndim(values[0]) == 1:
        values = np.concatenate(values)  # one array for each bag
    array = np.atleast_1d(values.cpu().numpy() if isinstance(values, Tensor) else np.asarray(values))
    if len(array) != count:
        raise InputError(f"{name} has {len(array)} entries, but there are {count} {unit}")
    return array
