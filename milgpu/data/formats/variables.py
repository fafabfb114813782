"""Bags from named arrays: those of NumPy's `.npz`, without pickles, and the variables of MATLAB files.

A MATLAB file, of version 7.3 too, may hold plain arrays, cell arrays of bags, or a PRTools data set.
"""

import logging
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
import scipy.io
import scipy.sparse

from milgpu.core.bags import Bags
from milgpu.core.dataset import Dataset
from milgpu.core.schema import simplified
from milgpu.data.assembly import (
    FEWEST_TO_JUDGE,
    assemble,
    from_row_labels,
    group_rows,
    is_copy,
    label_codes,
    per_bag,
    whole_if_possible,
)
from milgpu.data.cohorts.patients import fill_missing_groups, without_placeholders
from milgpu.data.numbers import dtype_for
from milgpu.data.opening import seekable
from milgpu.data.options import Options
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.limits import check_fits, check_unpacked

log = logging.getLogger(__name__)
EXPORT_MAT = (
    "export plain arrays from MATLAB, with a row for each instance: "
    "save('bags.mat', 'features', 'bag_ids', 'labels', '-v7')"
)
EXPORT_NPZ = "save it as np.savez(path, x=rows, bag_ids=id_of_each_row, labels=label_of_each_row)"
# For each role, the names that its variable usually has, the likeliest first.
USUAL = {
    "features": ("features", "x", "instances", "data", "bags"),
    "bag": ("bag_ids", "bag_id", "bagids", "bag", "bag_index", "bag_names", "bags", "ids"),
    "label": ("bag_labels", "bag_label", "baglabels", "labels", "label", "y", "targets", "target"),
    "instance_label": ("instance_labels", "instance_label", "inst_labels"),
    "group": ("groups", "group"),
    "instance_id": ("instance_ids", "instance_id"),
    "coords": ("coords", "coordinates"),
    "sizes": ("sizes", "bag_sizes", "lengths"),
    "offsets": ("offsets", "ptr"),
    "feature_names": ("feature_names",),
}


def read_mat(path: Path, options: Options) -> Dataset:
    """Read bags from the variables of a MATLAB file, and the fields of its only struct or the one that is named."""
    variables = load_mat(path)
    structs = {
        name: {field: value.flat[0][field] for field in value.dtype.names}
        for name, value in variables.items()
        if isinstance(value, np.ndarray) and value.dtype.names and value.size == 1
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
    return from_variables(variables, options, EXPORT_MAT)


def load_mat(path: Path) -> dict[str, Any]:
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
        return _load_hdf5(file) if major_version == 2 else _load_with_scipy(file)  # 2 stands for version 7.3
    except InputError:
        raise
    except (scipy.io.matlab.MatReadError, ValueError, TypeError, IndexError, OSError) as error:
        raise InputError(f"it cannot be read as a MATLAB file ({error}); {EXPORT_MAT}") from error


def _prtools_variables(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a PRTools data set, under the names that `from_variables` looks for."""
    identifiers = fields.get("ident", np.empty(0))
    class_names = fields["lablist"]
    if "milbag" not in (identifiers.dtype.names or ()):
        raise InputError(f"its PRTools data set has no `milbag` identifiers; {EXPORT_MAT}")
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
        raise InputError(f"it holds an object of a MATLAB class, which only MATLAB can open; {EXPORT_MAT}") from error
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
        raise InputError(f"{node.name[1:]!r} is a MATLAB {kind or 'object'} in a version 7.3 file; {EXPORT_MAT}")
    if node.attrs.get("MATLAB_empty"):
        return np.empty((0, 0))
    check_fits(repr(node.name), node.shape, 8)
    array = node[()].T  # MATLAB stores columns first
    if kind == "char":
        return np.array(["".join(map(chr, row)) for row in array])
    if kind == "cell":
        for index in np.ndindex(array.shape):
            array[index] = _hdf5_value(node.file[array[index]])  # which is a reference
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


def read_npz(path: Path, options: Options) -> Dataset:
    """Read bags from the arrays of an `.npz` file."""
    with zipfile.ZipFile(seekable(path)) as archive:
        size = sum(member.file_size for member in archive.infolist())
        check_unpacked(path.stat().st_size, size, "save it again by np.savez, which does not compress")
        names = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
        variables = {name: _read_array(archive, name) for name in names}
    _gather_numbered_bags(variables)
    return from_variables(variables, options, EXPORT_NPZ)


def _gather_numbered_bags(variables: dict[str, np.ndarray]) -> None:
    """Replace `arr_0`, `arr_1`, ..., which `np.savez(path, *bags)` writes, with one object array of the bags."""
    names = {int(match[1]): name for name in variables if (match := re.fullmatch(r"(?:arr|bag)_?(\d+)", name))}
    if len(names) < 2 or any(variables[name].ndim != 2 for name in names.values()):
        return
    bags = np.empty(len(names), dtype=object)
    for index, number in enumerate(sorted(names)):
        bags[index] = variables.pop(names[number])
    variables["features"] = bags


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """One array. Its header is checked first, so that nothing is allocated for an array that is refused."""
    npy = np.lib.format
    member = f"{name}.npy"
    try:
        with archive.open(member) as file:
            version = npy.read_magic(file)
            read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise InputError(f"{name!r} is a pickled object array, which could run code; {EXPORT_NPZ}")
        check_fits(repr(name), shape, dtype.itemsize)
        with archive.open(member) as file:
            return npy.read_array(file, allow_pickle=False)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"its array {name!r} is damaged: {error}") from error


def from_variables(variables: dict[str, Any], options: Options, export: str) -> Dataset:
    """Make a data set from the named arrays of a file.

    The features may be laid out in three ways:

    - a matrix for each bag, in a cell array or along the first of three axes;
    - one matrix of all the instances, beside a vector of bag ids, of bag sizes or of offsets;
    - one matrix alone, whose first column is the bag id and whose last is the label.

    Parameters
    ----------
    variables : dict of str to ndarray or sparse matrix
        A variable has a role if `options` names it, or if it has one of the `USUAL` names.
    options : Options
    export : str
        Advice on how to write a file that can be read. It ends the message of an error.

    Returns
    -------
    Dataset
    """
    roles = _find_roles(variables, options)
    no_bags = InputError(f"no bags were found in its variables ({listed(variables) or 'none'}); {export}")
    if "features" not in roles:
        raise no_bags
    log.info("took %s", ", ".join(f"{name!r} as the {role.replace('_', ' ')}" for role, name in roles.items()))
    x = _dense(variables[roles.pop("features")], "the features")
    coords = _dense(variables[roles.pop("coords")], "the coordinates") if "coords" in roles else None
    vectors = {role: _vector(variables[name], name) for role, name in roles.items()}
    names = vectors.pop("feature_names", None)
    schema = options.schema(None if names is None else names.astype(str).tolist())
    ids = vectors.pop("bag", None)
    sizes = vectors.pop("sizes", None)
    if "offsets" in vectors:
        sizes = np.diff(vectors.pop("offsets"))

    if x.dtype == object or x.ndim == 3:
        matrices = list(x) if x.ndim == 3 else _cell_array_bags(x, vectors)
        text_ids = (np.arange(len(matrices)) if ids is None else ids).astype(str)
        bags = Bags.from_list(matrices, ids=text_ids, schema=options.schema())
        x = bags.x.numpy()
        sizes = bags.sizes
        if names is None and _ends_in_labels(bags, vectors, options):
            log.info("the last column of each bag holds labels, not a feature")
            vectors["row_label"] = x[:, -1]
            x = x[:, :-1]
            schema = options.schema(label_column=True)
    elif ids is None and sizes is None:
        if vectors or not _has_id_and_class_columns(x):
            raise no_bags
        log.info("took the first column as the bag and the last as the label")
        ids = x[:, 0]
        vectors["label"] = x[:, -1]
        x = x[:, 1:-1]

    if x.dtype.kind not in "biuf":
        raise InputError(f"the features are not numbers; {export}")
    # A file may have a column for each instance.
    is_transposed = sizes is None and ids is not None and len(x) != len(ids) and x.shape[-1] == len(ids)
    x = x.T if is_transposed else x
    with np.errstate(over="ignore"):  # `Bags` reports what becomes infinite
        x = x.astype(dtype_for(x, options.dtype), copy=False)
    schema = schema.with_options(dtype=x.dtype.name)
    if sizes is not None:
        bags = Bags(x, sizes, ids=(np.arange(len(sizes)) if ids is None else ids).astype(str), schema=schema)
        return _with_rest(_with_labels(bags, vectors, None), vectors, coords, options)
    assert ids is not None
    bags = group_rows(x, ids, schema)
    return _with_rest(_with_labels(bags, vectors, ids[bags.source_rows][bags.starts]), vectors, coords, options)


def _with_rest(data: Dataset, vectors: dict[str, np.ndarray], coords: np.ndarray | None, options: Options) -> Dataset:
    """Check the groups, and add the instances' ids and coordinates. Guessed ones that do not fit are left out."""
    if data.groups is not None and data.groups.dtype.kind == "U" and not np.array_equal(data.groups, data.bag_ids):
        data.groups = fill_missing_groups("group", without_placeholders(data.groups), data.bag_ids, options)
    n_instances = data.bags.n_instances
    order = np.arange(n_instances) if data.bags.source_rows is None else data.bags.source_rows
    if coords is not None and coords.dtype == object:  # a cell for each bag
        coords = np.concatenate([np.atleast_2d(cell) for cell in coords.flat])
    if coords is not None and coords.ndim == 3:
        coords = coords.reshape(-1, coords.shape[-1])
    n_axes = coords.shape[-1] if coords is not None and coords.shape[1:] in ((1,), (3,)) else 2
    for role, attribute, values, shape in (
        ("coords", "coords", coords, (n_instances, n_axes)),
        ("instance_id", "instance_ids", vectors.get("instance_id"), (n_instances,)),
    ):
        if values is None:
            continue
        if values.shape == shape:
            setattr(data, attribute, values[order])
        elif getattr(options, role):
            raise InputError(f"{role}= needs a variable of shape {shape}, and this has {values.shape}")
        else:
            log.info("its %s have the shape %s and not %s, so they are left out", attribute, values.shape, shape)
    return data


def _find_roles(variables: dict[str, Any], options: Options) -> dict[str, str]:
    """The name of the variable for each role that has one."""
    roles = {}
    for role in USUAL:
        name = " ".join(options.coords) or None if role == "coords" else getattr(options, role, None)
        if name is None or (options.labels and (role == "label" or (role == "group" and name not in variables))):
            continue
        if name not in variables:
            raise InputError(f"{role}={name!r} is not a variable; it has {listed(variables)}")
        roles[role] = name

    # Beside `X_train` stand `y_train` and so on, which come before names that belong to no set.
    before, after = _affixes(roles.get("features", ""))
    named = {role: variables[name] for role, name in roles.items()}
    by_simplified = {simplified(name): name for name in variables}
    for pattern in dict.fromkeys([before + "{}" + after, "{}"]):
        for role, usual_names in USUAL.items():
            for usual in usual_names:
                name = by_simplified.get(pattern.replace("{}", simplified(usual)))
                if name is not None and name not in roles.values() and _may_be(role, variables[name], named):
                    roles.setdefault(role, name)

    unused = [name for name in variables if name not in roles.values()]
    if len(unused) == 1:
        roles.setdefault("features", unused[0])
    return roles


def _may_be(role: str, value: Any, named: dict[str, Any]) -> bool:
    """Whether a guess agrees with the variables that the user has `named`, by role. It may belong to another set."""
    if role in ("sizes", "offsets") and "bag" in named and "features" in named:
        return np.size(named["bag"]) not in named["features"].shape  # else there is an id for each row
    if role == "bag" and "features" in named:
        is_matrices = value.dtype == object and any(np.size(cell) > 1 for cell in value.flat)
        return value.ndim <= 2 and not is_matrices
    return True


def _affixes(name: str) -> tuple[str, str]:
    """What stands before and after a usual name of the features: `("", "train")` for `X_train`."""
    words = re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]", name)
    for usual in USUAL["features"]:
        for index, word in enumerate(words):
            if word.lower() == usual:
                return simplified("".join(words[:index])), simplified("".join(words[index + 1 :]))
    return "", ""


def _dense(value: Any, what: str) -> np.ndarray:
    if scipy.sparse.issparse(value):
        check_fits(what, value.shape, 8)
        return value.toarray()
    return np.asarray(value)


def _vector(value: Any, name: str) -> np.ndarray:
    """A row, a column or a cell array, as a flat array of numbers or of text."""
    array = _dense(value, repr(name))
    if array.dtype == object and all(np.size(cell) for cell in array.flat):  # MATLAB's cells
        array = np.concatenate([_dense(cell, repr(name)).ravel() for cell in array.flat])
    is_vector = array.size == max(array.shape, default=1)
    if array.dtype.kind not in "biufUS" or not is_vector:
        raise InputError(f"{name!r} must be a vector of numbers or text; it has shape {array.shape}")
    if array.dtype.kind in "US":
        return np.char.strip(array.ravel().astype(str))
    return whole_if_possible(array.ravel())


def _cell_array_bags(cells: np.ndarray, vectors: dict[str, np.ndarray]) -> list[np.ndarray]:
    """The bags of a cell array. If it has a second column, of labels, that goes into `vectors`."""
    if cells.ndim == 2 and min(cells.shape) > 1:
        if not _are_scalars(cells[:, 1]):
            cells = cells.T
        if not _are_scalars(cells[:, 1]):
            raise InputError("its cell array needs a bag in the first column and one label in the second")
        vectors.setdefault("label", _vector(cells[:, 1], "the second column"))
        cells = cells[:, 0]
    return [_dense(cell, "a bag") for cell in cells.flat]


def _are_scalars(cells: np.ndarray) -> bool:
    return all(np.size(cell) == 1 for cell in cells)


def _ends_in_labels(bags: Bags, vectors: dict[str, np.ndarray], options: Options) -> bool:
    """Whether the last column takes two values, and its maximum in each bag gives the bag's label."""
    if bags.n_features < 2 or "instance_label" in vectors:
        return False
    if options.like is not None:
        return bool(options.remembered("label_column"))
    labels = vectors.get("label")
    if labels is None or len(labels) != len(bags):
        return False
    last_column = bags.x[:, -1].numpy()
    if len(np.unique(last_column)) != 2 or bags.n_instances < FEWEST_TO_JUDGE:
        return False
    return is_copy(np.maximum.reduceat(last_column, bags.starts), label_codes(labels))


def _has_id_and_class_columns(x: np.ndarray) -> bool:
    """Whether the first column could be bag ids, and the last the class of each bag."""
    if x.ndim != 2 or x.shape[1] < 3 or x.dtype.kind not in "iuf":
        return False
    id_and_class = x[:, [0, -1]]
    if (id_and_class != id_and_class.round()).any():
        return False
    n_bags = len(np.unique(x[:, 0]))
    n_classes = len(np.unique(x[:, -1]))
    one_class_per_bag = len(np.unique(id_and_class, axis=0)) == n_bags
    return one_class_per_bag and n_classes < n_bags < len(x)


def _with_labels(bags: Bags, vectors: dict[str, np.ndarray], ids: np.ndarray | None) -> Dataset:
    """Join the bags with their labels and groups. `ids` are the bags' ids as in the file, if its rows carry them."""
    labels = _per_row(vectors, "label", bags, ids)
    instance_labels = _per_row(vectors, "instance_label", bags, ids)
    groups = _per_row(vectors, "group", bags, ids)
    if groups is not None:
        groups = per_bag(groups, bags, "group", "keep one")
    if labels is None:
        return assemble(bags, None, instance_labels, groups)
    if "row_label" in vectors:  # the file then has no other instance labels
        instance_labels = _recoded_label_column(vectors["row_label"], labels, bags)
    if instance_labels is None:
        return from_row_labels(bags, labels, groups)
    return assemble(bags, per_bag(labels, bags, "label", "keep one"), instance_labels, groups)


def _per_row(vectors: dict[str, np.ndarray], role: str, bags: Bags, ids: np.ndarray | None) -> np.ndarray | None:
    """A role's value for each row of `bags.x`. The file may give one for each row, or one for each bag."""
    values = vectors.get(role)
    if values is None:
        return None
    if len(values) == bags.n_instances:
        return values if bags.source_rows is None else values[bags.source_rows]
    if len(values) != len(bags) or role == "instance_label":
        raise InputError(f"it has {len(values)} {role}s for {len(bags)} bags of {bags.n_instances} instances")
    if ids is not None:
        values = values[_bag_indices(ids, role)]
    return np.repeat(values, bags.sizes)


def _recoded_label_column(column: np.ndarray, labels: np.ndarray, bags: Bags) -> np.ndarray | None:
    """A label column as instance labels, coded like the rows' bag `labels`. None if it is constant in every bag."""
    is_positive = column == column.max()
    first_is_positive = np.repeat(is_positive[bags.starts], bags.sizes)
    classes = np.unique(labels)
    if (is_positive == first_is_positive).all() or len(classes) == 1:  # as in new data, where the other has no name
        return None
    positive = labels[is_positive][0]
    negative = classes[classes != positive][0]
    return np.where(is_positive, positive, negative)


def _bag_indices(ids: np.ndarray, role: str) -> np.ndarray:
    """Each bag's index into a per-bag vector. The ids must count from 0 or 1, or else appear in sorted order."""
    rank = np.argsort(np.argsort(ids))
    in_order = (np.diff(rank) == 1).all()
    are_counters = ids.dtype.kind in "iu" and any(np.array_equal(ids, rank + lowest) for lowest in (0, 1))
    if not in_order and not are_counters:
        raise InputError(
            f"its {role}s may follow the bags' first appearance or their sorted ids; give one for each row"
        )
    return rank
