"""`Bags`: many bags of instances as one flat tensor."""

import copy
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, TypeAlias, TypeVar, overload

import numpy as np
import scipy.sparse
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from milgpu.core.alignment import by_bag_id, by_source_row
from milgpu.core.arrays import (
    as_array,
    as_coords,
    as_matrix,
    as_tensor,
    from_dlpack,
    in_one_order,
    on_host,
    patches_as_rows,
    row_index,
    with_column_names,
)
from milgpu.core.coding import Coding
from milgpu.core.covariates import Covariates
from milgpu.core.labels import is_unknown
from milgpu.core.schema import Schema
from milgpu.core.sparse import SparseMatrix
from milgpu.runtime.device import staged
from milgpu.runtime.errors import InputError
from milgpu.runtime.limits import check_fits

BagsLike: TypeAlias = "Bags | Iterable[Any]"
CHUNK = 128  # rows
FEW_ROWS = 2**14  # up to which the host makes or sorts a number for each row sooner than it could ask a GPU to
MOST_DENSE = 2**22  # values of a sparse matrix that is simply made dense
FOR_PADDED = "give Bags.from_padded(x, mask), or list(x) if every row is an instance"
SomeBags = TypeVar("SomeBags", bound="Bags")


def row_ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`range(start, start + size)` for each start and size, end to end."""
    return np.arange(sizes.sum()) + np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)


class _InstanceAttrs:
    """Named tensors with a row for each instance of some bags. Indexing gives those of some of the bags.

    Indexing copies no rows. They are gathered when `values` is read, so a fit that does not use them pays nothing.
    """

    def __init__(self, source: Mapping[str, Tensor], sizes: np.ndarray, starts: np.ndarray | None = None) -> None:
        self.source = source
        self.sizes = sizes
        self.starts = starts  # each bag's first row in `source`; None if that has just these bags, in order

    def __getitem__(self, key: Any) -> "_InstanceAttrs":
        return _InstanceAttrs(self.source, self.sizes[key], self._first_rows[key])

    @cached_property
    def _first_rows(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes if self.starts is None else self.starts

    def __reduce__(self) -> tuple[Any, ...]:
        return _InstanceAttrs, (self.values, self.sizes)  # without the rows of other bags

    @cached_property
    def values(self) -> Mapping[str, Tensor]:
        if self.starts is None:
            return self.source
        rows = torch.from_numpy(row_ranges(self.starts, self.sizes))
        return {name: values.index_select(0, rows.to(values.device)) for name, values in self.source.items()}


class Bags:
    """Bags of instances as one flat tensor. Nothing is padded, and no bag is empty.

    `len(bags)` is the number of bags. An integer index gives one bag's `(size, features)` tensor; a slice, a list of
    indices or a mask gives `Bags`.

    Parameters
    ----------
    x : array or tensor of shape (instances, features)
        The rows of a bag are adjacent. Its memory is shared where it can be, so an array on a GPU, of any library that
        has DLPack, stays there. A data frame names the features. A SciPy sparse matrix of over four million
        values gives `SparseBags`.
    sizes : array of shape (bags,)
        The number of instances in each bag.
    ids : array of shape (bags,), optional
        A name for each bag. The default is its index.
    schema : Schema, optional
        What the source says about the features.

    Attributes
    ----------
    x : float tensor of shape (instances, features)
    sizes, ids : ndarray of shape (bags,)
        They stay on the host, so asking for them never waits for a GPU.
    schema : Schema
    source_rows : ndarray of shape (instances,) or None
        For bags made from the rows of a table, the row that each instance had there.
    source_index : pandas.Index or None
        The index of that table.
    has_own_ids : bool
        False if the ids are only the bags' positions. A pandas Series is then never matched to them.
    has_given_order : bool
        For bags with `source_rows`, whether the user put them in order. If not, they were gathered from a table.
    coding : Coding or None
        For the bags of a `Dataset` of classes, what tells its `y` from its `labels`.
    covariates : Covariates or None
        Values that belong to the bags themselves. See `with_covariates`.
    coords : tensor of shape (instances, 1 to 3), or None
        Where each instance lies, unscaled. See `with_coords`.
    instance_attrs : dict from str to tensor of shape (instances, ...)
        All that belongs to the instances beside their features, `coords` included. See `with_instance_attrs`.

    Examples
    --------
    >>> bags = Bags.from_rows([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]], ["a", "b", "a"])
    >>> bags.sizes
    array([2, 1])
    """

    source_rows: np.ndarray | None = None
    source_index: Any = None
    has_own_ids = True
    has_given_order = False
    coding: Coding | None = None
    covariates: Covariates | None = None
    _attrs: _InstanceAttrs | None = None

    def __init__(self, x: Any, sizes: ArrayLike, *, ids: ArrayLike | None = None, schema: Schema | None = None) -> None:
        if type(self) is Bags and _stays_sparse(x):
            self.__class__ = SparseBags
        self._take_features(x)
        self.sizes = as_array(sizes, np.int64)
        self.ids = np.arange(len(self.sizes)) if ids is None else as_array(ids)
        self.has_own_ids = ids is not None
        self.schema = with_column_names(schema, x)
        self.source_index = row_index([x])
        self.has_given_order = self.source_index is not None
        self.source_rows = None if self.source_index is None else np.arange(len(self.x))
        self._check_shapes()
        self._check_values()

    def _take_features(self, x: Any) -> None:
        self.x = as_matrix(x, "x")

    @classmethod
    def from_list(
        cls,
        arrays: Iterable[Any],
        *,
        ids: ArrayLike | None = None,
        schema: Schema | None = None,
        device: torch.device | None = None,
    ) -> "Bags":
        """Make bags from one matrix for each.

        Parameters
        ----------
        arrays : iterable of arrays, tensors, sparse matrices or data frames of shape (size, features)
            Data frames must have the same columns, in any order. Raw patches, of shape (size, height, width,
            channels), become rows, and the schema remembers their `patch_shape`.
        ids : array of shape (bags,), optional
        schema : Schema, optional
        device : torch.device, optional
            Where the features go, as in `staged`, before their values are checked.

        Returns
        -------
        Bags
        """
        arrays = [from_dlpack(array) for array in from_dlpack(arrays)]
        if not arrays:
            raise InputError("there are no bags")
        names = np.arange(len(arrays)) if ids is None else as_array(ids)
        if len(names) != len(arrays):
            raise InputError(f"got {len(names)} ids for {len(arrays)} bags")
        if any(getattr(array, "ndim", 0) == 4 for array in arrays):
            rows, schema = patches_as_rows(arrays, names, schema or Schema())
            bags = cls(staged(rows, device), list(map(len, arrays)), ids=ids, schema=schema)
            bags.has_given_order = True
            return bags
        arrays = in_one_order(arrays, names)
        are_sparse = any(map(scipy.sparse.issparse, arrays))
        convert = _as_compressed if are_sparse else as_matrix
        matrices: list[Any] = [convert(array, f"bag {name}") for name, array in zip(names, arrays, strict=True)]
        width = matrices[0].shape[1]
        for name, matrix in zip(names, matrices, strict=True):
            if matrix.shape[1] != width:
                raise InputError(f"bag {name} has {matrix.shape[1]} features, but bag {names[0]} has {width}")
        if are_sparse:
            x = scipy.sparse.vstack(matrices, "csr")
        else:
            x = staged(torch.cat([matrix.to(matrices[0].device) for matrix in matrices]), device)
        bags = cls(x, [matrix.shape[0] for matrix in matrices], ids=ids, schema=with_column_names(schema, arrays[0]))
        bags.has_given_order = True
        bags.source_index = row_index(arrays)
        bags.source_rows = None if bags.source_index is None else np.arange(bags.n_instances)
        return bags.staged(device) if are_sparse else bags

    @classmethod
    def from_rows(cls, x: Any, bag_ids: ArrayLike, *, schema: Schema | None = None) -> "Bags":
        """Make bags from a matrix of instances and the bag of each.

        Parameters
        ----------
        x : array, tensor or SciPy sparse matrix of shape (instances, features)
        bag_ids : array of shape (instances,)
            The rows of a bag need not be adjacent.
        schema : Schema, optional

        Returns
        -------
        Bags
            In order of first appearance, which is that of `ids`, and not the sorted order of `groupby`. Each keeps
            the order of its rows. Their labels may be a Series whose index has the ids, or one for each row.
        """
        schema = with_column_names(schema, x)
        source_index = row_index([x if hasattr(x, "iloc") else bag_ids])
        x = SparseMatrix(x) if _stays_sparse(x) else as_matrix(x, "x")
        ids = as_array(bag_ids)
        if ids.shape != (len(x),):
            raise InputError(f"x has {len(x)} rows, but bag_ids has shape {ids.shape}; give one id for each row")
        unknown = is_unknown(ids)
        if unknown.any():
            raise InputError(f"row {unknown.argmax()} has no bag id")
        sortable = ids.astype(str) if ids.dtype == object else ids
        run_starts = np.flatnonzero(np.append(True, sortable[1:] != sortable[:-1]))  # only one id of a run is sorted
        _, first_runs, bag_of_run = np.unique(sortable[run_starts], return_index=True, return_inverse=True)
        first_rows = run_starts[first_runs]
        bag_of_row = bag_of_run.repeat(np.diff(run_starts, append=len(ids)))
        order = np.argsort(first_rows[bag_of_row], kind="stable")
        if (np.diff(order) != 1).any():
            x = x[torch.from_numpy(order).to(x.device)]
        sizes = np.bincount(bag_of_row)[np.argsort(first_rows)]
        bags = cls(x, sizes, ids=ids[np.sort(first_rows)], schema=schema)
        bags.source_rows = order
        bags.source_index = source_index
        return bags

    @classmethod
    def from_padded(cls, x: Any, mask: Any) -> "Bags":
        """Make bags from a padded batch, without its padding. Gradients flow back to `x`.

        Parameters
        ----------
        x : array or tensor of shape (bags, longest size, features)
        mask : array or tensor of shape (bags, longest size)
            True or 1 for an instance, and False or 0 for padding. Torch's `key_padding_mask` is the opposite.

        Returns
        -------
        Bags

        Examples
        --------
        >>> Bags.from_padded(np.ones((2, 3, 4)), [[1, 1, 1], [1, 0, 0]]).sizes
        array([3, 1])
        """
        x = from_dlpack(x)
        x = x if isinstance(x, Tensor) else np.asarray(x)
        flags = as_array(mask)
        if x.ndim != 3 or flags.shape != tuple(x.shape[:2]):
            raise InputError(
                "x must have the shape (bags, longest size, features), and mask its first two; "
                f"got {tuple(x.shape)} and {flags.shape}"
            )
        if not np.isin(flags, (0, 1)).all():
            raise InputError("mask must be True or 1 for an instance, and False or 0 for padding")
        is_instance = flags.astype(bool)
        if not is_instance.any(1).all():
            raise InputError(f"bag {is_instance.any(1).argmin()} is empty; mask must be True for its instances")
        rows = x[torch.from_numpy(is_instance).to(x.device)] if isinstance(x, Tensor) else x[is_instance]
        return cls(rows, is_instance.sum(1))

    @classmethod
    def from_offsets(
        cls,
        x: Tensor,
        sizes: np.ndarray,
        offsets: Tensor,
        index: Tensor,
        *,
        ids: np.ndarray | None = None,
        schema: Schema | None = None,
        instance_attrs: Mapping[str, Tensor] | None = None,
    ) -> Self:
        """Make bags from parts that are on the device already. Nothing is checked, copied or sent, as a step needs.

        Parameters
        ----------
        x : tensor of shape (instances, features)
        sizes : ndarray of shape (bags,)
        offsets : int64 tensor of shape (bags + 1,)
        index : int64 tensor of shape (instances,)
            These two are on the device of `x`, and must agree with `sizes`.
        ids : ndarray of shape (bags,), optional
        schema : Schema, optional
        instance_attrs : dict from str to tensor of shape (instances, ...), optional
            On any device. They move to that of `x` if they are read.

        Returns
        -------
        Bags
        """
        bags = object.__new__(cls)
        bags.x = x
        bags.sizes = sizes
        bags.offsets = offsets
        bags.index = index
        bags.ids = np.arange(len(sizes)) if ids is None else ids
        bags.has_own_ids = ids is not None
        bags.schema = schema or Schema()
        bags._attrs = _InstanceAttrs(instance_attrs, sizes) if instance_attrs else None
        return bags

    def _rebuilt(self, kind: type[SomeBags], key: Any = None) -> SomeBags:
        """New bags with all that is known of these, or of those that `key` chooses. The caller adds the features.

        This is the one list of what bags carry, so whatever is added here passes through every operation.
        """
        other = object.__new__(kind)
        other.schema = self.schema
        other.source_index = self.source_index
        other.has_own_ids = self.has_own_ids
        other.has_given_order = self.has_given_order
        for name in ("sizes", "ids", "coding", "covariates", "_attrs"):
            of_bags = getattr(self, name)
            setattr(other, name, of_bags if key is None or of_bags is None else of_bags[key])
        is_whole = key is None or self.source_rows is None
        other.source_rows = self.source_rows if is_whole else np.asarray(self.source_rows)[self.rows_of(key)]
        return other

    def _check_shapes(self) -> None:
        if self.sizes.ndim != 1 or self.sizes.sum() != len(self.matrix) or self.ids.shape != self.sizes.shape:
            raise InputError(
                f"{self.sizes.size} sizes that sum to {self.sizes.sum()} do not fit {len(self.matrix)} rows "
                f"and {self.ids.size} ids"
            )
        if (self.sizes < 1).any():
            raise InputError(f"bag {self.ids[self.sizes.argmin()]} is empty; every bag needs an instance")
        names = self.schema.names
        if names is not None and len(names) != self.n_features:
            raise InputError(f"got {len(names)} feature names for {self.n_features} features")

    def _check_values(self) -> None:
        values = self.x.detach()
        if values.sum().isfinite():  # one pass and no copy, for data that are sound
            return
        bad = values.isinf() if self.schema.impute else ~values.isfinite()
        if not bad.any():
            return
        row = int(bad.any(1).int().argmax())
        column = int(bad[row].int().argmax())
        self._refuse_value(row, column, float(values[row, column]))

    def _refuse_value(self, row: int, column: int, value: float) -> None:
        bag = int(np.searchsorted(self.starts, row, "right")) - 1
        kind = "NaN" if math.isnan(value) else "an infinite value"
        feature = repr(self.schema.names[column]) if self.schema.names else column
        raise InputError(
            f"bag {self.ids[bag]} has {kind} in instance {row - self.starts[bag]}, "
            f"feature {feature}; remove or replace it"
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
        return self._select(on_host(key))

    def _select(self, key: Any) -> "Tensor | Bags":
        sizes = self.sizes[key]
        if sizes.ndim == 0:
            return self.x[self.starts[key] : self.starts[key] + sizes]
        part = self._rebuilt(Bags, key)
        part.x = self.x.index_select(0, self._rows_on_device(key))
        return part

    def take(self, indices: np.ndarray) -> "Bags":
        """`self[indices]`, without a copy if the indices are those of all the bags in order."""
        everything = len(indices) == len(self) and (indices == np.arange(len(self))).all()
        return self if everything else self[indices]

    @property
    def shape(self) -> tuple[int]:
        """`(bags,)`. With a shape, scikit-learn indexes `Bags` as a whole, so its folds keep their ids and schema."""
        return (len(self),)

    @property
    def matrix(self) -> Any:
        """`x` as it is held: a tensor, or a `SparseMatrix`. Either can be multiplied by a tensor, with `@`."""
        return self.x

    @property
    def n_features(self) -> int:
        """The number of columns of `x`."""
        return self.matrix.shape[1]

    @property
    def n_instances(self) -> int:
        """The number of instances in all the bags."""
        return int(self.sizes.sum())

    @property
    def device(self) -> torch.device:
        """The device of `x`."""
        return self.matrix.device

    @cached_property
    def starts(self) -> np.ndarray:
        """ndarray of shape (bags,): each bag's first row."""
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def offsets(self) -> Tensor:
        """Tensor of shape (bags + 1,): bag b is `x[offsets[b]:offsets[b + 1]]`."""
        return torch.from_numpy(np.append(self.starts, self.n_instances)).to(self.device)

    @cached_property
    def index(self) -> Tensor:
        """Tensor of shape (instances,): the bag of each row."""
        if self.device.type == "cpu":
            return torch.from_numpy(np.repeat(np.arange(len(self)), self.sizes))
        return torch.repeat_interleave(self.offsets.diff(), output_size=self.n_instances)

    @cached_property
    def chunks(self) -> tuple[Tensor, Tensor]:
        """The bags, cut at every `CHUNK`-th row of `x`: the chunks' offsets into `x`, and the bags' into the chunks.

        They are computed on the device. A chunk may be empty.
        """
        cuts = torch.arange(0, self.n_instances, CHUNK, device=self.device)
        cuts_before = (self.offsets + CHUNK - 1) // CHUNK
        bag_offsets = torch.arange(len(self) + 1, device=self.device) + cuts_before
        return torch.cat([self.offsets, cuts]).sort().values, bag_offsets

    @cached_property
    def instance_attrs(self) -> dict[str, Tensor]:
        """Tensors of shape (instances, ...) by name. They move to the device of `x` when they are first read."""
        return {name: values.to(self.device) for name, values in self.stored_instance_attrs.items()}

    @property
    def stored_instance_attrs(self) -> Mapping[str, Tensor]:
        """`instance_attrs` on the device where they were given, which is usually the host."""
        return {} if self._attrs is None else self._attrs.values

    def has_instance_attr(self, name: str) -> bool:
        """Whether `instance_attrs` has this name. No rows are gathered to find that out."""
        return self._attrs is not None and name in self._attrs.source

    @property
    def coords(self) -> Tensor | None:
        """Tensor of shape (instances, 1 to 3), on the device of `x`: where each instance lies, if that is known."""
        return self.instance_attrs.get("coords")

    def rows_of(self, key: Any) -> np.ndarray:
        """The indices of the rows of `x` that `self[key]` holds."""
        return row_ranges(self.starts[key], self.sizes[key])

    def _rows_on_device(self, key: Any) -> Tensor:
        """`rows_of`, on the device of `x`. For many rows, the host does no work for each."""
        sizes = self.sizes[key]
        n_rows = int(sizes.sum())
        if self.device.type == "cpu" or n_rows <= FEW_ROWS:
            return torch.from_numpy(self.rows_of(key)).to(self.device)
        new_starts = np.cumsum(sizes) - sizes
        shifts, counts = torch.from_numpy(np.stack([self.starts[key] - new_starts, sizes])).to(self.device)
        return torch.arange(n_rows, device=self.device) + shifts.repeat_interleave(counts, output_size=n_rows)

    def staged(self, device: torch.device | None) -> "Bags":
        """The same bags on a device, if they take at most an eighth of its memory budget, and else these bags.

        Bags that are read on demand stay where they are.
        """
        x = staged(self.x, device)
        return self if x is self.x else self.with_features(x, self.schema)

    def to(
        self, device: str | torch.device | None = None, dtype: torch.dtype | None = None, non_blocking: bool = False
    ) -> "Bags":
        """The same bags on another device or of another type, as `torch.Tensor.to` gives."""
        return self.with_features(self.x.to(device=device, dtype=dtype, non_blocking=non_blocking), self.schema)

    def pin_memory(self) -> "Bags":
        """The same bags with their features in pinned memory. A `DataLoader` with `pin_memory=True` calls this."""
        return self.with_features(self.x.pin_memory(), self.schema)

    def to_padded(self) -> tuple[Tensor, Tensor]:
        """The features as one padded batch, for code that needs that. `from_padded` undoes it.

        Returns
        -------
        x : tensor of shape (bags, longest size, features)
            Zeros follow each bag's instances.
        mask : bool tensor of shape (bags, longest size)
            True for an instance.
        """
        x = self.x
        shape = len(self), int(self.sizes.max()), self.n_features
        if x.device.type == "cpu":
            check_fits("the padded bags", shape, x.itemsize, "pad fewer bags at a time")
        mask = torch.arange(shape[1], device=x.device) < self.offsets.diff()[:, None]
        return x.new_zeros(shape).masked_scatter(mask[..., None], x), mask

    def with_features(self, x: "Tensor | SparseMatrix", schema: Schema | None = None) -> "Bags":
        """The same bags with other features, such as an encoder's output.

        Parameters
        ----------
        x : tensor of shape (instances, new features)
            Its values are not checked.
        schema : Schema, optional
            Of the new features. The old schema is dropped.

        Returns
        -------
        Bags
        """
        if len(x) != len(self.matrix):
            raise InputError(f"expected {len(self.matrix)} rows, one for each instance, got {len(x)}")
        other: Bags
        if isinstance(x, SparseMatrix):
            other = self._rebuilt(SparseBags)
            other._take_features(x)
        else:
            is_alike = x.device == self.device and not isinstance(self, SparseBags)
            other = copy.copy(self) if is_alike else self._rebuilt(Bags)  # a copy keeps the offsets
            other.x = x
        other.schema = schema or Schema()
        return other

    def with_coords(self, values: Any) -> "Bags":
        """The same bags, whose instances have positions, such as those of tiles in a slide or of windows in time.

        Parameters
        ----------
        values : array or data frame of shape (instances, 1 to 3) or (instances,), or a list of one matrix for each bag
            Numbers in any units, with NaN where a position is unknown. They are never scaled. An array follows the
            rows of `x`, and a data frame goes by its index if the bags came from one. None removes the positions.

        Returns
        -------
        Bags

        Examples
        --------
        >>> bags = Bags(np.zeros((3, 5)), [2, 1]).with_coords([[0, 0], [0, 256], [512, 0]])
        >>> bags[[1]].coords
        tensor([[512,   0]])
        """
        return self.with_instance_attrs(coords=values)

    def with_instance_attrs(self, **attrs: Any) -> "Bags":
        """The same bags with more `instance_attrs`, which stay with their instances through every operation.

        Parameters
        ----------
        **attrs : arrays of numbers of shape (instances, ...)
            Their rows are ordered as in `with_coords`. None removes an attribute.

        Returns
        -------
        Bags
        """
        kept = {name: values for name, values in self.stored_instance_attrs.items() if name not in attrs}
        for name, given in attrs.items():
            if given is None:
                continue
            given = by_source_row(given, self)
            kept[name] = as_coords(given, self.sizes) if name == "coords" else as_tensor(given, name)
            if len(kept[name]) != self.n_instances:
                raise InputError(f"{name} has {len(kept[name])} entries, but there are {self.n_instances} instances")
        other = copy.copy(self)
        other._attrs = _InstanceAttrs(kept, self.sizes) if kept else None
        with suppress(AttributeError):  # it is there only if it has been read
            del other.instance_attrs
        return other

    def with_covariates(self, covariates: Any) -> "Bags":
        """The same bags with values of their own, such as a patient's age, for the learners that take covariates.

        Parameters
        ----------
        covariates : array or data frame of shape (bags,) or (bags, covariates)
            Numbers, with NaN for a missing one. `milgpu.read` also takes text.

        Returns
        -------
        Bags
        """
        other = copy.copy(self)
        other.covariates = Covariates.of(by_bag_id(covariates, self, "covariates"), len(self))
        return other

    def loaded(self) -> "Bags":
        """These bags as a dense tensor in memory. Only sparse bags, and those read on demand, have anything to do."""
        return self

    def digest(self) -> int:
        """A checksum of the features."""
        return zlib.crc32(self.x.detach().cpu().contiguous().view(torch.uint8).numpy().data)

    def singletons(self) -> "Bags":
        """Each instance as a bag of one."""
        bag_of_row = np.repeat(np.arange(len(self)), self.sizes)
        singletons = self.regrouped(np.ones(len(bag_of_row), np.int64), self.ids[bag_of_row])
        singletons.covariates = self.covariates and self.covariates[bag_of_row]
        singletons.source_rows = singletons.source_index = None
        return singletons

    def parts(self, rows: np.ndarray, sizes: np.ndarray) -> "Bags":
        """New bags, each of which has some rows of one of these, and that bag's id and covariates.

        Parameters
        ----------
        rows : ndarray of shape (new instances,)
            Indices into the rows of `x`, which ascend within each new bag.
        sizes : ndarray of shape (new bags,)

        Returns
        -------
        Bags
            Those that are read on demand stay so.
        """
        owners = np.searchsorted(self.starts, rows[np.cumsum(sizes) - sizes], "right") - 1
        shell = Bags.__new__(Bags)
        shell.x = torch.empty((len(rows), 0))
        shell.sizes = sizes
        shell.ids = self.ids[owners]
        shell.schema = self.schema
        shell.covariates = self.covariates and self.covariates[owners]
        attrs = {name: own[torch.from_numpy(rows).to(own.device)] for name, own in self.stored_instance_attrs.items()}
        shell._attrs = _InstanceAttrs(attrs, sizes) if attrs else None
        return self._filled_parts(shell, rows, owners)

    def _filled_parts(self, shell: "Bags", rows: np.ndarray, owners: np.ndarray) -> "Bags":
        """The result of `parts`, from one that lacks only its features. `owners` has the bag that each is a part of."""
        return shell.with_features(self.matrix[torch.from_numpy(rows).to(self.device)], self.schema)

    def regrouped(self, sizes: np.ndarray, ids: np.ndarray) -> "Bags":
        """The same instances in the same order, as other bags. What belonged to the old bags as wholes is dropped."""
        other = self._rebuilt(SparseBags if isinstance(self, SparseBags) else Bags)
        other._take_features(self.matrix)
        other.sizes = sizes
        other.ids = ids
        other.has_own_ids = True
        other.has_given_order = False
        other.coding = other.covariates = None
        other._attrs = self._attrs and _InstanceAttrs(self._attrs.values, sizes)
        return other

    def renamed(self, ids: ArrayLike | None = None, feature_names: Sequence[str] | None = None) -> "Bags":
        """The same bags in memory, with other ids or other names for their features."""
        other = copy.copy(self if isinstance(self, SparseBags) else self.loaded())
        if ids is not None:
            other.ids = as_array(ids)
            other.has_own_ids = other.has_given_order = True
        if feature_names is not None:
            other.schema = replace(self.schema, names=tuple(feature_names))
        other._check_shapes()
        return other


class SparseBags(Bags):
    """`Bags` whose rows are a sparse matrix on the host.

    The logistic learners and the trees on instances take them as they are. Any other learner makes them dense, and so
    do `x` and an integer index.
    """

    _matrix: SparseMatrix

    def _take_features(self, x: Any) -> None:
        self._matrix = x if isinstance(x, SparseMatrix) else SparseMatrix(x)

    def _check_values(self) -> None:
        csr = self.matrix.csr
        is_bad = ~np.isfinite(csr.data)
        if is_bad.any():
            place = is_bad.argmax()
            self._refuse_value(np.searchsorted(csr.indptr, place, "right") - 1, csr.indices[place], csr.data[place])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[bag] for bag in range(len(self)))

    def _select(self, key: Any) -> "Tensor | Bags":
        if self.sizes[key].ndim == 0:
            return self[[key]].x
        part = self._rebuilt(SparseBags, key)
        part._matrix = self.matrix[self.rows_of(key)]
        return part

    @property
    def matrix(self) -> SparseMatrix:
        return self._matrix

    @property
    def x(self) -> Tensor:  # type: ignore[override]
        """Tensor of shape (instances, features). Every access makes a dense copy."""
        check_fits("these sparse rows", self.matrix.shape, self.matrix.csr.dtype.itemsize)
        return self.matrix.dense()

    def staged(self, device: torch.device | None) -> Bags:
        return self

    def to(
        self, device: str | torch.device | None = None, dtype: torch.dtype | None = None, non_blocking: bool = False
    ) -> Bags:
        is_as_now = dtype is None and (device is None or torch.device(device) == self.device)
        return self if is_as_now else super().to(device, dtype, non_blocking)

    def loaded(self) -> Bags:
        return self.with_features(self.x, self.schema)

    def digest(self) -> int:
        return zlib.crc32(self.matrix.row_hashes().numpy().data)


def _stays_sparse(x: Any) -> bool:
    return isinstance(x, SparseMatrix) or (scipy.sparse.issparse(x) and x.ndim == 2 and math.prod(x.shape) > MOST_DENSE)


def _as_compressed(values: Any, name: str) -> scipy.sparse.csr_array:
    """One of a list of bags, of which some are sparse."""
    is_matrix = scipy.sparse.issparse(values) and values.ndim == 2
    return SparseMatrix(values if is_matrix else as_array(as_matrix(values, name))).csr


def as_bags(bags: BagsLike, device: torch.device | None = None) -> Bags:
    """Take what a user may pass for bags.

    Parameters
    ----------
    bags : Bags, or an iterable of arrays of shape (size, features)
    device : torch.device, optional
        Where the features go, as in `Bags.staged`.

    Returns
    -------
    Bags
    """
    if isinstance(bags, Bags):
        if len(bags) == 0:
            raise InputError("there are no bags")
        return bags.staged(device)
    bags = from_dlpack(bags)
    if isinstance(getattr(bags, "bags", None), Bags):
        raise InputError("expected bags, got a Dataset; pass its .bags")
    if getattr(bags, "ndim", None) == 2:
        raise InputError(
            "expected a list of bags, got one matrix; group its rows with Bags.from_rows(x, bag_ids), "
            "or a data frame's with milgpu.read(frame)"
        )
    if not isinstance(bags, Iterable) or isinstance(bags, str):
        raise InputError(f"expected Bags or a list of arrays, got {type(bags).__name__}")
    if getattr(bags, "ndim", None) == 3 and _looks_padded(bags):
        raise InputError(f"some of these bags end in rows that look like padding; {FOR_PADDED}")
    return Bags.from_list(bags, device=device)


def _looks_padded(x: Any) -> bool:
    """Whether, in an array of shape (bags, size, features), rows of zeros occur only at the ends of bags."""
    if 0 in x.shape or as_array((x[:, -1] != 0).any(1)).all():
        return False
    is_filled = as_array((x != 0).any(2))
    return bool(is_filled[:, 0].all() and (is_filled[:, :-1] >= is_filled[:, 1:]).all())


def as_batch(bags: BagsLike) -> Bags:
    """`as_bags` for a torch module, which refuses what it would silently get wrong."""
    if torch.jit.is_tracing():
        raise InputError(
            "a trace would fix the bags' sizes; trace only the encoder or the scorer, or use torch.compile"
        )
    if getattr(bags, "ndim", None) == 3:
        raise InputError(f"a tensor of shape (bags, size, features) may be padded; {FOR_PADDED}")
    return as_bags(bags)


def micro_batches(chosen: np.ndarray, sizes: np.ndarray, budget: int) -> list[np.ndarray]:
    """Cut a list of bags into consecutive runs of at most `budget` instances. A larger bag is a run by itself.

    Parameters
    ----------
    chosen : ndarray of shape (chosen bags,)
        Indices into `sizes`.
    sizes : ndarray of shape (bags,)
    budget : int

    Returns
    -------
    list of ndarray
        The parts of `chosen`, in order.
    """
    ends = np.cumsum(sizes[chosen])
    runs = []
    start = 0
    while start < len(chosen):
        instances_before = ends[start] - sizes[chosen[start]]
        stop = max(start + 1, int(np.searchsorted(ends, instances_before + budget, "right")))
        runs.append(chosen[start:stop])
        start = stop
    return runs
