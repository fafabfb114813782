"""MATLAB files, of version 7.3 too: plain arrays, cell arrays of bags, and PRTools data sets."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

from milgpu.core.dataset import Dataset
from milgpu.data.formats.variables import from_variables
from milgpu.data.options import Options
from milgpu.runtime.errors import InputError
from milgpu.runtime.limits import check_fits

OPTIONS = ("features",)
EXPORT = (
    "export plain arrays from MATLAB, with a row for each instance: "
    "save('bags.mat', 'features', 'bag_ids', 'labels', '-v7')"
)


def read(path: Path, options: Options) -> Dataset:
    variables = load(path)
    records = [value for value in variables.values() if getattr(getattr(value, "dtype", None), "names", None)]
    if len(records) == 1 and records[0].size == 1 and options.features is None:
        fields = {name: records[0].flat[0][name] for name in records[0].dtype.names}
        variables = _prtools(fields) if "nlab" in fields else variables | fields
    return from_variables(variables, options, EXPORT)


def load(path: Path) -> dict[str, Any]:
    """A file's variables."""
    try:
        if scipy.io.matlab.matfile_version(path)[0] == 2:
            return _load_hdf5(path)
        try:
            declared = scipy.io.whosmat(path)
        except TypeError as error:  # how SciPy fails to list an object of a classdef
            raise InputError(f"it holds an object of a MATLAB class, which only MATLAB can open; {EXPORT}") from error
        for name, shape, kind in declared:
            check_fits(repr(name), shape, 8 if kind in ("double", "sparse", "cell") else 1)
        return {name: value for name, value in scipy.io.loadmat(path).items() if not name.startswith("__")}
    except InputError:
        raise
    except (scipy.io.matlab.MatReadError, ValueError, TypeError, IndexError, OSError) as error:
        raise InputError(f"it cannot be read as a MATLAB file ({error}); {EXPORT}") from error


def _prtools(fields: dict[str, Any]) -> dict[str, Any]:
    ident, names = fields.get("ident", np.empty(0)), fields["lablist"]
    if "milbag" not in (ident.dtype.names or ()):
        raise InputError(f"its PRTools data set has no `milbag` identifiers; {EXPORT}")
    names = (names.flat[0] if names.dtype == object else names).ravel()
    numbers = fields["nlab"][:, 0].astype(np.int64)
    variables = {"features": fields["data"], "bag_ids": ident.flat[0]["milbag"]}
    if numbers.any():  # 0 is PRTools' "no label"
        variables["labels"] = np.append("" if names.dtype.kind == "U" else np.nan, names)[numbers]
    return variables


def _load_hdf5(path: Path) -> dict[str, Any]:
    import h5py

    def value(node: Any) -> Any:
        kind = np.asarray(node.attrs.get("MATLAB_class", b"")).astype(str).item()
        if "MATLAB_sparse" in node.attrs:
            shape = (int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1)
            check_fits(repr(node.name), shape, 8)
            parts = [node[part][()] if part in node else np.empty(0, np.int64) for part in ("data", "ir", "jc")]
            matrix = scipy.sparse.csc_array(tuple(parts), shape)
            matrix.check_format()
            return matrix
        if isinstance(node, h5py.Group) or "MATLAB_object_decode" in node.attrs:
            raise InputError(f"{node.name[1:]!r} is a MATLAB {kind or 'object'} in a version 7.3 file; {EXPORT}")
        if node.attrs.get("MATLAB_empty"):
            return np.empty((0, 0))
        check_fits(repr(node.name), node.shape, 8)
        array = node[()].T  # MATLAB stores columns first
        if kind == "char":
            return np.array(["".join(map(chr, row)) for row in array])
        if kind == "cell":
            for place in np.ndindex(array.shape):
                array[place] = value(node.file[array[place]])
            return array.astype(object)
        return array

    with h5py.File(path, "r") as file:
        return {name: value(file[name]) for name in file if not name.startswith("#")}
