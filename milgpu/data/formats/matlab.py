"""MATLAB files, of version 7.3 too: plain arrays, cell arrays of bags, and PRTools data sets."""

from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
import scipy.io
import scipy.sparse

from milgpu.core.dataset import Dataset
from milgpu.core.schema import simplified
from milgpu.data.formats.variables import USUAL, from_variables
from milgpu.data.opening import seekable
from milgpu.data.options import Options
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.limits import check_fits

EXPORT = (
    "export plain arrays from MATLAB, with a row for each instance: "
    "save('bags.mat', 'features', 'bag_ids', 'labels', '-v7')"
)


def read(path: Path, options: Options) -> Dataset:
    """Read bags from the variables of a MATLAB file, and the fields of its only struct or the one that is named."""
    variables = load(path)
    structs = {
        name: {field: value.flat[0][field] for field in value.dtype.names}
        for name, value in variables.items()
        if _is_struct(value) and value.size == 1
    }
    if options.features in structs:  # as where a file has one for training and one for testing
        fields = structs[options.features]
        variables = _prtools_variables(fields) if "nlab" in fields else fields
        options = replace(options, features=None)
    elif len(structs) == 1 and options.features not in variables:
        (fields,) = structs.values()
        variables = _prtools_variables(fields) if "nlab" in fields else variables | fields
    elif structs and options.features is None and not any(simplified(name) in USUAL["features"] for name in variables):
        raise InputError(f"it has the structs {listed(structs)}; name one with features=")
    return from_variables(variables, options, EXPORT)


def load(path: Path) -> dict[str, Any]:
    """Load the variables of a MATLAB file of any version.

    Parameters
    ----------
    path : Path

    Returns
    -------
    dict of str to ndarray or sparse matrix
        As from `scipy.io.loadmat`: a cell array has the dtype object, and a struct is a structured array.
    """
    file = seekable(path)
    try:
        major_version, _ = scipy.io.matlab.matfile_version(file)
        if major_version == 2:  # version 7.3
            return _load_hdf5(file)
        return _load_with_scipy(file)
    except InputError:
        raise
    except (scipy.io.matlab.MatReadError, ValueError, TypeError, IndexError, OSError) as error:
        raise InputError(f"it cannot be read as a MATLAB file ({error}); {EXPORT}") from error


def _is_struct(value: Any) -> bool:
    return hasattr(value, "dtype") and bool(value.dtype.names)


def _prtools_variables(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a PRTools data set, under the names that `from_variables` looks for."""
    identifiers = fields.get("ident", np.empty(0))
    class_names = fields["lablist"]
    if "milbag" not in (identifiers.dtype.names or ()):
        raise InputError(f"its PRTools data set has no `milbag` identifiers; {EXPORT}")
    if class_names.dtype == object:
        class_names = class_names.flat[0]
    variables = {"features": fields["data"], "bag_ids": identifiers.flat[0]["milbag"]}
    class_numbers = fields["nlab"][:, 0].astype(np.int64)
    if class_numbers.any():  # 0 is PRTools' "no label"
        no_label = "" if class_names.dtype.kind == "U" else np.nan
        variables["labels"] = np.append(no_label, class_names)[class_numbers]
    return variables


def _load_with_scipy(path: Path | IO[bytes]) -> dict[str, Any]:
    try:
        declared = scipy.io.whosmat(path)
    except TypeError as error:  # how SciPy fails to list an object of a classdef
        raise InputError(f"it holds an object of a MATLAB class, which only MATLAB can open; {EXPORT}") from error
    for name, shape, kind in declared:
        itemsize = 8 if kind in ("double", "sparse", "cell") else 1
        check_fits(repr(name), shape, itemsize)
    return {name: value for name, value in scipy.io.loadmat(path).items() if not name.startswith("__")}


def _load_hdf5(path: Path | IO[bytes]) -> dict[str, Any]:
    with h5py.File(path, "r") as file:
        return {name: _hdf5_value(file[name]) for name in file if not name.startswith("#")}


def _hdf5_value(node: Any) -> Any:
    """A variable or a cell of a version 7.3 file, as SciPy would give it from an older one."""
    kind = np.asarray(node.attrs.get("MATLAB_class", b"")).astype(str).item()
    if "MATLAB_sparse" in node.attrs:
        return _hdf5_sparse(node)
    if isinstance(node, h5py.Group) or "MATLAB_object_decode" in node.attrs:
        raise InputError(f"{node.name[1:]!r} is a MATLAB {kind or 'object'} in a version 7.3 file; {EXPORT}")
    if node.attrs.get("MATLAB_empty"):
        return np.empty((0, 0))
    check_fits(repr(node.name), node.shape, 8)
    array = node[()].T  # MATLAB stores columns first
    if kind == "char":
        return np.array(["".join(map(chr, row)) for row in array])
    if kind == "cell":
        for index in np.ndindex(array.shape):
            reference = array[index]
            array[index] = _hdf5_value(node.file[reference])
        return array.astype(object)
    return array


def _hdf5_sparse(node: Any) -> scipy.sparse.csc_array:
    n_rows = int(node.attrs["MATLAB_sparse"])
    n_columns = len(node["jc"]) - 1
    check_fits(repr(node.name), (n_rows, n_columns), 8)
    # The values, their row indices and the columns' offsets. A matrix of zeros stores only the last.
    parts = [node[part][()] if part in node else np.empty(0, np.int64) for part in ("data", "ir", "jc")]
    matrix = scipy.sparse.csc_array(tuple(parts), (n_rows, n_columns))
    matrix.check_format()
    return matrix
