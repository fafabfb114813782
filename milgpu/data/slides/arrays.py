"""The named arrays in a slide's file, whatever its format. Nothing is unpickled but by torch's weights-only loader."""

import importlib
import importlib.util
import pickle
import re
import threading
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from milgpu.core.labels import as_number
from milgpu.data.numbers import dtype_for
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.limits import check_fits

FEATURES = ("features", "feats", "tile_embeds", "embeddings", "embeds", "X", "x", "arr_0")
_NO_FEATURE = re.compile(r"(.+[ _])?(labels?|class|target|id)", re.IGNORECASE)  # a column of a slide's CSV
# All that torch's weights-only loader needs for TRIDENT's `.pt`, which holds an array of floats.
_ARRAY_PARTS = [
    np.ndarray,
    np.dtype,
    *(type(np.dtype(kind)) for kind in "efd"),
    *((np.empty(0).__reduce__()[0], f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
]
_safe_globals_lock = threading.Lock()  # torch keeps one list of allowed types for all threads


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """A file's content: a bare array, or a mapping of arrays. Where the format allows, they are read when sliced."""
    suffix = path.suffix.lower()
    with naming_faults(path):
        if suffix == ".npy":
            yield np.load(path, mmap_mode="r", allow_pickle=False)
        elif suffix == ".pt":
            yield _load_weights(path)
        elif suffix == ".csv":
            yield _load_table(path)
        else:
            with np.load(path, allow_pickle=False) if suffix == ".npz" else h5py.File(path, "r") as file:
                yield file


@contextmanager
def naming_faults(path: Path) -> Iterator[None]:
    """Inside, a failure to read the file is an `InputError` that names it."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path} is gone; start the run again") from error
    except pickle.UnpicklingError as error:
        raise InputError(f"{path.name} holds more than arrays, and could run code; save a bare tensor") from error
    except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile) as error:
        cause = str(error).partition("\n")[0] or "it ends too soon"
        raise InputError(f"{path.name} is cut short or damaged ({cause}); copy it again") from error


def _load_weights(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"
    with _safe_globals_lock, torch.serialization.safe_globals(_ARRAY_PARTS):  # type: ignore[arg-type]
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)


def _load_table(path: Path) -> dict[str, np.ndarray]:
    """A row for each patch. DSMIL's header counts the columns; other files have names there, or no header."""
    table = pd.read_csv(path)
    numbers = [as_number(name) for name in table if name != "Unnamed: 0"]
    if None not in numbers and numbers not in ([*range(len(numbers))], [*range(1, len(numbers) + 1)]):
        table = pd.read_csv(path, header=None)
    table = table.drop(columns="Unnamed: 0", errors="ignore")
    arrays = {"coords": np.stack([table.pop("x"), table.pop("y")], 1)} if {"x", "y"} <= set(table) else {}
    for name in [name for name in table if _NO_FEATURE.fullmatch(str(name))]:
        arrays[name] = table.pop(name).to_numpy()
    text = list(table.select_dtypes(exclude=["number", "bool"])) if len(table) else []
    if text:
        raise InputError(f"{path.name} is taken for a slide, but its column {listed(text)} is not numbers")
    features = table.to_numpy(np.float64)
    return arrays | {"features": features.astype(dtype_for(features), copy=False)}


def find_array(content: Any, names: Sequence[str]) -> Any:
    """The first array that a file's content has under one of some names, or None."""
    name = next((name for name in names if hasattr(content, "keys") and name in content), None)
    if name is None:
        return None
    array = content[name]
    if isinstance(array, h5py.Group) and "column-order" in array.attrs:  # AnnData's data frame, less its text
        columns = [as_array(find_array(array, [own])) for own in as_array(array.attrs["column-order"]).tolist()]
        numbers = [column for column in columns if column.dtype.kind in "biuf"]
        return np.column_stack(numbers) if numbers else None
    if isinstance(array, h5py.Group) and "categories" in array:  # AnnData's categorical column
        return _decoded(array["codes"], as_array(find_array(array, ["categories"])))
    if isinstance(array, h5py.Dataset) and isinstance(array.attrs.get("categories"), h5py.Reference):  # before 0.8
        return _decoded(array, as_array(array.file[array.attrs["categories"]]))
    if isinstance(array, h5py.Group) and "mask" in array and "values" in array:  # its nullable column
        values = as_array(array["values"])
        blank: Any = None if values.dtype.kind in "UO" else np.nan
        return np.where(array["mask"][()], blank, values)
    if isinstance(array, h5py.Group) and "indptr" in array:  # and its sparse matrix
        kind = scipy.sparse.csc_array if array.attrs.get("encoding-type") == "csc_matrix" else scipy.sparse.csr_array
        shape = tuple(array.attrs["shape"])
        check_fits(name, shape, array["data"].dtype.itemsize)
        return kind((array["data"][()], array["indices"][()], array["indptr"][()]), shape).toarray()
    if isinstance(array, h5py.Dataset):
        _check_filters(array)
    return array


def _decoded(codes: h5py.Dataset, categories: np.ndarray) -> np.ndarray:
    """A categorical column's values. The code -1 is a missing one."""
    return np.array([*categories.tolist(), None], object)[codes[()]]


def _check_filters(array: h5py.Dataset) -> None:
    """Refuse an array whose compression HDF5 cannot undo here, unless `hdf5plugin` is there to teach it."""
    pipeline = array.id.get_create_plist()
    filters = map(pipeline.get_filter, range(pipeline.get_nfilters()))
    unknown = [(number, name) for number, _, _, name in filters if not h5py.h5z.filter_avail(number)]
    if not unknown or not array.size:
        return
    if importlib.util.find_spec("hdf5plugin"):
        importlib.import_module("hdf5plugin")  # which registers its filters
    try:
        array[(0,) * array.ndim]  # a writer may have skipped the filter
    except OSError as error:
        number, name = unknown[0]
        described = re.split(r"[;:]", name.decode(errors="replace"))[0] or f"number {number}"
        raise InputError(
            f"{Path(array.file.filename).name} is compressed by a filter that HDF5 lacks here ({described}); "
            "pip install hdf5plugin, or write the file with gzip or without compression"
        ) from error


def as_array(array: Any) -> np.ndarray:
    """An array of any library, read whole. Bytes become text."""
    values = array.detach().numpy() if isinstance(array, Tensor) else np.array(array)
    return (
        np.char.decode(values.astype(bytes), "utf-8") if values.size and isinstance(values.flat[0], bytes) else values
    )


def find_features(path: Path, content: Any, name: str | None) -> Any:
    """The array of a slide's features: the one of that `name`, or else of a usual one."""
    features = find_array(content, [name] if name else FEATURES) if hasattr(content, "keys") else content
    if features is None and set(content.keys()) == {"coords"}:
        raise InputError(
            f"{path.name} holds only patch coordinates, as the patching step writes them; "
            "extract the features, and name their folder"
        )
    if features is None:
        raise InputError(
            f"{path.name} has no {name or 'features'!r}; name one of {listed(content.keys(), 8)} with features="
        )
    if isinstance(features, Tensor) or getattr(getattr(features, "dtype", None), "kind", "O") in "biuf":
        return features
    raise InputError(f"{path.name} does not hold an array of numbers")
