"""Bags from named arrays: the layouts that MATLAB and NumPy files share."""

import logging
from typing import Any

import numpy as np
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
    per_bag,
    whole_if_possible,
)
from milgpu.data.options import Options
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.limits import check_fits

log = logging.getLogger(__name__)
USUAL = {
    "features": ("features", "x", "instances", "data", "bags"),
    "bag": ("bag_ids", "bag_id", "bagids", "bag", "bag_index", "bag_names", "bags", "ids"),
    "label": ("bag_labels", "bag_label", "baglabels", "labels", "label", "y", "targets", "target"),
    "instance_label": ("instance_labels", "instance_label", "inst_labels"),
    "group": ("groups", "group"),
    "sizes": ("sizes", "bag_sizes", "lengths"),
    "offsets": ("offsets", "ptr"),
    "feature_names": ("feature_names",),
}


def from_variables(variables: dict[str, Any], options: Options, export: str) -> Dataset:
    """`export` tells the user how to write a layout that can be read."""
    taken = _find(variables, options)
    unknown = InputError(f"no bags were found in its variables ({listed(variables) or 'none'}); {export}")
    if "features" not in taken:
        raise unknown
    log.info("took %s", ", ".join(f"{name!r} as the {role.replace('_', ' ')}" for role, name in taken.items()))
    x = _dense(variables[taken.pop("features")], "the features")
    given = {role: _vector(variables[name], name) for role, name in taken.items()}
    names = given.pop("feature_names", None)
    schema = options.schema(None if names is None else names.astype(str).tolist())
    ids, sizes = (
        given.pop("bag", None),
        np.diff(given.pop("offsets")) if "offsets" in given else given.pop("sizes", None),
    )
    if x.dtype == object or x.ndim == 3:
        matrices = list(x) if x.ndim == 3 else _cells(x, given)
        whole = Bags.from_list(matrices, ids=_ids(ids, len(matrices)), schema=options.schema())
        x, sizes = whole.x.numpy(), whole.sizes
        if (
            x.shape[1] > 1
            and names is None
            and "instance_label" not in given
            and _ends_in_labels(whole, given, options)
        ):
            log.info("the last column of each bag holds labels, not a feature")
            x, given["row_label"] = x[:, :-1], x[:, -1]
            schema = options.schema(label_column=True)
    elif ids is None and sizes is None:
        if given or not _has_id_and_class_columns(x):
            raise unknown
        log.info("took the first column as the bag and the last as the label")
        ids, x, given["label"] = x[:, 0], x[:, 1:-1], x[:, -1]
    if x.dtype.kind not in "biuf":
        raise InputError(f"the features are not numbers; {export}")
    with np.errstate(over="ignore"):  # `Bags` reports what becomes infinite
        x = x.astype(options.dtype, copy=False)
    if sizes is not None:
        return _labelled(Bags(x, sizes, ids=_ids(ids, len(sizes)), schema=schema), given, None)
    assert ids is not None
    bags = group_rows(x.T if len(x) != len(ids) and x.shape[-1] == len(ids) else x, ids, schema)
    assert bags.source_rows is not None
    return _labelled(bags, given, ids[bags.source_rows[bags.starts]])


def _find(variables: dict[str, Any], options: Options) -> dict[str, str]:
    taken = {}
    for role in USUAL:
        if (name := getattr(options, role, None)) is not None and (role != "label" or options.labels is None):
            if name not in variables:
                raise InputError(f"{role}={name!r} is not a variable; it has {listed(variables)}")
            taken[role] = name
    simple = {simplified(name): name for name in variables}
    for role, names in USUAL.items():
        if found := [simple[n] for n in map(simplified, names) if n in simple and simple[n] not in taken.values()]:
            taken.setdefault(role, found[0])
    if "features" not in taken and len(rest := [name for name in variables if name not in taken.values()]) == 1:
        taken["features"] = rest[0]
    return taken


def _dense(value: Any, what: str) -> np.ndarray:
    if scipy.sparse.issparse(value):
        check_fits(what, value.shape, 8)
        return value.toarray()
    return np.asarray(value)


def _vector(value: Any, name: str) -> np.ndarray:
    array = _dense(value, repr(name))
    if array.dtype == object and all(np.size(cell) for cell in array.flat):  # MATLAB's cells
        array = np.concatenate([_dense(cell, repr(name)).ravel() for cell in array.flat])
    if array.dtype.kind not in "biufUS" or array.size != max(array.shape, default=1):
        raise InputError(f"{name!r} must be a vector of numbers or text; it has shape {array.shape}")
    return np.char.strip(array.ravel().astype(str)) if array.dtype.kind in "US" else whole_if_possible(array.ravel())


def _ids(ids: np.ndarray | None, count: int) -> np.ndarray:
    return (np.arange(count) if ids is None else ids).astype(str)


def _cells(cells: np.ndarray, given: dict[str, np.ndarray]) -> list[np.ndarray]:
    """A cell array's bags. If it has a second column, of labels, that goes into `given`."""
    if cells.ndim == 2 and min(cells.shape) > 1:
        if not all(np.size(cell) == 1 for cell in cells[:, 1]):
            cells = cells.T
        if not all(np.size(cell) == 1 for cell in cells[:, 1]):
            raise InputError("its cell array needs a bag in the first column and one label in the second")
        given.setdefault("label", _vector(cells[:, 1], "the second column"))
        cells = cells[:, 0]
    return [_dense(cell, "a bag") for cell in cells.flat]


def _ends_in_labels(bags: Bags, given: dict[str, np.ndarray], options: Options) -> bool:
    """Whether the last column takes two values, and its maximum in each bag gives the bag's label."""
    last = bags.x[:, -1].numpy()
    if options.like is not None:
        return bool(options.remembered("label_column"))
    if len(given.get("label", ())) != len(bags) or len(np.unique(last)) != 2 or len(bags.x) < FEWEST_TO_JUDGE:
        return False
    return is_copy(np.maximum.reduceat(last, bags.starts), np.unique(given["label"], return_inverse=True)[1])


def _has_id_and_class_columns(x: np.ndarray) -> bool:
    if x.ndim != 2 or x.shape[1] < 3 or x.dtype.kind not in "iuf" or (x[:, [0, -1]] != x[:, [0, -1]].round()).any():
        return False
    return len(np.unique(x[:, -1])) < len(np.unique(x[:, 0])) == len(np.unique(x[:, [0, -1]], axis=0)) < len(x)


def _labelled(bags: Bags, given: dict[str, np.ndarray], ids: np.ndarray | None) -> Dataset:
    """Each vector may have an entry for each row or for each bag. `ids` are the bags' ids, where rows carry them."""
    rows = slice(None) if bags.source_rows is None else bags.source_rows

    def by_row(role: str) -> np.ndarray | None:
        if (values := given.get(role)) is None or len(values) == len(bags.x):
            return None if values is None else values[rows]
        if len(values) != len(bags) or role == "instance_label":
            raise InputError(f"it has {len(values)} {role}s for {len(bags)} bags of {len(bags.x)} instances")
        return np.repeat(values if ids is None else values[_bag_order(ids, role)], bags.sizes)

    labels, instance_labels, groups = map(by_row, ("label", "instance_label", "group"))
    groups = None if groups is None else per_bag(groups, bags, "group", "keep one")
    if labels is not None and "row_label" in given:
        row_labels = given["row_label"] == given["row_label"].max()
        if (row_labels != np.repeat(row_labels[bags.starts], bags.sizes)).any():
            classes = np.unique(labels)
            instance_labels = np.where(row_labels, labels[row_labels][0], classes[classes != labels[row_labels][0]][0])
    if labels is not None and instance_labels is None:
        return from_row_labels(bags, labels, groups)
    return assemble(
        bags, None if labels is None else per_bag(labels, bags, "label", "keep one"), instance_labels, groups
    )


def _bag_order(ids: np.ndarray, role: str) -> np.ndarray:
    """Each bag's place in a per-bag vector: its id, if those count from 0 or 1; else the ids must be in order."""
    rank = np.argsort(np.argsort(ids))
    counted = ids.dtype.kind in "iu" and ids.min() in (0, 1) and int(ids.max()) - int(ids.min()) == len(ids) - 1
    if not counted and (np.diff(rank) != 1).any():
        raise InputError(
            f"its {role}s may follow the bags' first appearance or their sorted ids; give one for each row"
        )
    return rank
