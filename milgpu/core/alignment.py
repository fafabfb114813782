"""Matching a user's labels, groups and other values to bags, or to their instances.

A Series or a data frame goes by its index. An array has no index to go by, and bags that were gathered from a table
have an order of their own. So some checks look at an array's values, to find one that follows another order. They
refuse or accept, and never reorder.
"""

from typing import Any, Protocol

import numpy as np
import torch

from milgpu.core.arrays import as_array, on_host
from milgpu.core.coding import Coding
from milgpu.core.labels import as_number, differs, is_unknown, typed
from milgpu.core.sparse import SparseMatrix
from milgpu.runtime.errors import InputError, listed

_IF_IN_ORDER = "or if they are in the order of bags.ids, pass .to_numpy()"
TELLING_Z = 5.0  # shuffled labels reach it in fewer than one in a million summaries
CONFIRMING_Z = 3.5  # with the lead, they reach it in about three in a thousand data sets at most
LEAD = 2.0  # in z, of one order over the other. Both are high where the two orders nearly agree.
MOST_BAGS = 1000  # that are summarised
MOST_FEATURES = 100
FEWEST_STRAYS = 5  # positive instances in negative bags; fewer may be slips of the annotator


class Indexed(Protocol):
    """What this module needs of `Bags`, which describes each of these."""

    sizes: np.ndarray
    ids: np.ndarray
    source_rows: np.ndarray | None
    source_index: Any
    has_own_ids: bool
    has_given_order: bool
    coding: Coding | None

    @property
    def matrix(self) -> Any:
        """The features."""

    @property
    def starts(self) -> np.ndarray:
        """Each bag's first row."""

    def __len__(self) -> int: ...


def by_bag_id(values: Any, bags: Indexed, what: str = "labels") -> Any:
    """One value for each bag, in the bags' order. Where the order of the values is in doubt, raise `InputError`.

    A pandas Series goes by its index, which counts as ids if it has a name or holds text, or if it is the bags' ids and
    cannot be positions. Values for each row must agree within a bag. Anything else goes by position.

    Parameters
    ----------
    values
    bags : Bags
    what : str
        Names the values in a message.

    Returns
    -------
    A Series or a frame if `values` is one, and else `values` or an array
    """
    values = on_host(values)
    shape = getattr(values, "shape", None)
    if not (shape or isinstance(values, list | tuple)):
        return values
    if len(values) != len(bags) and (found := _rows_of_bags(values, bags)):
        return _one_for_each_bag(values, *found, bags.ids, what)
    if not bags.has_own_ids:
        return values
    if hasattr(values, "iloc"):
        return _by_index(values, bags, what)
    if what == "labels" and len(values) == len(bags) and not _are_own_labels(as_array(values), bags):
        _refuse_sorted_order(as_array(values), bags)
    return values


def _by_index(values: Any, bags: Indexed, what: str) -> Any:
    """`by_bag_id` for a Series or a frame that has no value for each row."""
    ids = _as_keys(bags.ids)
    levels = [values.index.get_level_values(level) for level in range(values.index.nlevels)]
    index = max(levels, key=lambda level: (level.is_unique, len(set(ids).intersection(_as_keys(level)))))
    keys = _as_keys(index)
    if keys == ids and not (_may_be_positions(index) and bags.ids.dtype == object):  # "10" sorts before "2"
        return values
    if not index.is_unique and len(keys) != len(ids):  # it is refused for its length
        return values
    places = {key: place for place, key in enumerate(keys)}
    lacking = [bag for bag in ids if bag not in places]
    by_id = None if lacking else values.iloc[[places[bag] for bag in ids]]
    if _may_be_positions(index):
        if len(keys) != len(ids):
            return values
        if lacking or _are_all_positions(index):
            _check_positions(as_array(values), index, by_id, len(lacking), bags, what)
            return values
    if by_id is not None:
        return by_id
    if len(keys) == len(ids) and (len(lacking) == len(ids) or _are_shifted(keys, ids)):
        raise InputError(
            f"the index of the {what} lacks the bags' ids ({listed(lacking, 2)}); index them by those, {_IF_IN_ORDER}"
        )
    raise InputError(
        f"the index of the {what} lacks bag {listed(lacking)}. scikit-learn's tools cut a Series by position, "
        "so give them the array Dataset(bags, series).labels"
    )


def _check_positions(values: np.ndarray, index: Any, by_id: Any, n_lacking: int, bags: Indexed, what: str) -> None:
    """Raise `InputError` if values whose index is numbers without a name may not be in the bags' order.

    `by_id` has them as they would go if the index were ids, unless that lacks `n_lacking` of the bags.
    """
    if _are_own_labels(values, bags) or _has_a_row_of_each_bag(index, bags):
        return
    ranks = _ranks_of_ids(bags.ids)
    is_whole = _are_all_positions(index)  # and not a part that scikit-learn has cut
    may_be_sorted = _are_gathered_unsorted(bags) and (not is_whole or differs(values, values[ranks]).any())
    if by_id is not None:
        is_doubtful = bool(differs(values, as_array(by_id)).any())
    else:
        is_nearly_ids = n_lacking <= min(2, len(bags) / 10) and not is_whole
        is_doubtful = is_nearly_ids and not np.array_equal(ranks, _ranks_of_ids(index.to_numpy()))
    is_in_memory = bags.source_rows is not None or bags.has_given_order
    if what == "labels" and is_in_memory and (may_be_sorted or is_doubtful):
        reordered = values[ranks] if by_id is None else as_array(by_id)
        as_given, as_reordered = _fits(values, reordered, bags)
        if as_given > max(CONFIRMING_Z, as_reordered + LEAD):  # they clearly fit the features only as they stand
            return
    if may_be_sorted:
        raise InputError(
            f"the {what} would go by position, but the bags are in the order of their first rows "
            f"({listed(bags.ids, 3)}), not sorted as by groupby; give the {what} a named index of ids, by set_index "
            f"or by groupby without as_index=False, or give one for each row of the table, {_IF_IN_ORDER}"
        )
    if is_doubtful:
        raise InputError(
            f"the index of the {what} could be positions or the bags' ids; to match by id name the index, as "
            f".rename_axis('id') does, {_IF_IN_ORDER}"
        )


def _may_be_positions(index: Any) -> bool:
    return index.dtype.kind in "iu" and index.name is None


def _are_all_positions(index: Any) -> bool:
    return set(index) == set(range(len(index)))


def _are_own_labels(values: np.ndarray, bags: Indexed) -> bool:
    """Whether some values are the `labels` or the `y` of the data set that the bags belong to."""
    if bags.coding is None or values.ndim != 1 or is_unknown(values).any():
        return False
    values = typed(values)
    return bags.coding.are_labels(values) or bags.coding.are_codes(values)


def _has_a_row_of_each_bag(index: Any, bags: Indexed) -> bool:
    """Whether an index has one of the table's rows for each bag in turn, as `drop_duplicates` leaves it."""
    if bags.source_index is None or not bags.source_index.is_unique or _are_all_positions(index):
        return False
    instances = bags.source_index[bags.source_rows].get_indexer(index)
    return bool(((instances >= bags.starts) & (instances < bags.starts + bags.sizes)).all())


def _rows_of_bags(values: Any, bags: Indexed) -> tuple[np.ndarray, np.ndarray] | None:
    """If there is a value for each row: the indices of the values, bag by bag, and how many each bag has."""
    if hasattr(values, "iloc"):
        index = values.index
        if bags.source_rows is not None and bags.source_index is not None and index.equals(bags.source_index):
            return bags.source_rows, bags.sizes
        for level in map(index.get_level_values, range(index.nlevels) if bags.has_own_ids else ()):
            if found := _rows_by_id(level, bags):
                return None if level.is_unique else found  # a unique one has a value for each of more bags
        if (places := _places_of_rows(index, bags)) is not None and len(values) >= len(bags.source_index):
            return places, bags.sizes
    return (_places_in_table(bags), bags.sizes) if len(values) == bags.sizes.sum() else None


def _rows_by_id(level: Any, bags: Indexed) -> tuple[np.ndarray, np.ndarray] | None:
    """`_rows_of_bags` by a level of an index; None unless that has every bag's id."""
    if _may_be_positions(level):
        return None
    places = {key: place for place, key in enumerate(_as_keys(bags.ids))}
    codes, distinct = level.factorize(use_na_sentinel=False)
    bag_of_row = np.array([places.get(key, -1) for key in _as_keys(distinct)], np.int64)[codes]
    rows = np.flatnonzero(bag_of_row >= 0)
    counts = np.bincount(bag_of_row[rows], minlength=len(bags))
    return (rows[np.argsort(bag_of_row[rows], kind="stable")], counts) if counts.all() else None


def _one_for_each_bag(values: Any, rows: np.ndarray, counts: np.ndarray, bag_ids: np.ndarray, what: str) -> Any:
    """The value that each bag's rows share, given the result of `_rows_of_bags`. A row may leave it blank."""
    array = as_array(values)
    in_order = array[rows]
    starts = np.cumsum(counts) - counts
    is_known = ~is_unknown(in_order)
    chosen = np.maximum(np.maximum.reduceat(np.where(is_known, np.arange(len(rows)), -1), starts), starts)
    bag_of_known = np.repeat(np.arange(len(counts)), counts)[is_known]
    disagrees = differs(in_order[is_known], in_order[chosen[bag_of_known]])
    if disagrees.any():
        raise InputError(
            f"the {what} have a value for each row, but the rows of bag {bag_ids[bag_of_known[disagrees][0]]} "
            "disagree; give one for each bag, as table.groupby(ids)[column].max() does"
        )
    return values.iloc[rows[chosen]] if hasattr(values, "iloc") else array[rows[chosen]]


def by_source_row(values: Any, bags: Indexed) -> Any:
    """A Series or frame with the index of the table that the bags came from, in the order of their instances."""
    if not hasattr(values, "iloc") or bags.source_index is None or bags.source_rows is None:
        return values
    if values.index.equals(bags.source_index):
        return values.iloc[bags.source_rows]
    places = _places_of_rows(values.index, bags)
    if places is None:
        return values
    may_be_positions = len(places) == len(values) and values.index.equals(values.reset_index(drop=True).index)
    if may_be_positions and differs(as_array(values), as_array(values.iloc[places])).any():
        raise InputError(
            "an index of 0, 1, 2, ... could be positions or the table's rows; pass the table's own column, or if the "
            "values are in the order of bags.x, pass .to_numpy()"
        )
    return values.iloc[places]


def _places_of_rows(index: Any, bags: Indexed) -> np.ndarray | None:
    """Where an index has each instance's row of the table; None unless it has them all, once."""
    if bags.source_index is None or not (index.is_unique and bags.source_index.is_unique):
        return None
    places = index.get_indexer(bags.source_index[bags.source_rows])
    return None if (places < 0).any() else places


def _as_keys(ids: Any) -> list[str]:
    """The ids of an array or an index as `milgpu.read` would spell them, so that 7, 7.0 and "7" are one."""
    keys = [str(int(one)) if isinstance(one, float) and one.is_integer() else str(one) for one in ids.tolist()]
    return [key.strip().removesuffix(" 00:00:00") for key in keys]


def _are_shifted(keys: list[str], ids: list[str]) -> bool:
    """Whether two lists of one length count alike from different starts, as rows from 0 and bags from 1 do."""
    are_numbers = all(text.isdecimal() for text in (*keys, *ids))
    return are_numbers and len({int(key) - int(bag) for key, bag in zip(keys, ids, strict=True)}) == 1


def _are_gathered_unsorted(bags: Indexed) -> bool:
    """Whether the bags were gathered from a table in which they do not first appear in the order of their ids."""
    if bags.source_rows is None or bags.has_given_order:
        return False
    as_they_appear = np.argsort(bags.source_rows[bags.starts], kind="stable")
    return bool((np.diff(_ranks_of_ids(bags.ids[as_they_appear])) < 0).any())


def _ranks_of_ids(ids: np.ndarray) -> np.ndarray:
    """Each id's place among the distinct ones, as `groupby` sorts them. `read` makes text of ids that were numbers."""
    if ids.dtype == object:
        ids = np.array(ids.tolist()) if isinstance(ids[0], int | float) else ids.astype(str)
    elif ids.dtype.kind == "U":
        numbers = [as_number(one) for one in ids.tolist()]
        ids = ids if None in numbers else np.array(numbers)
    return np.unique(ids, return_inverse=True)[1]


def _places_in_table(bags: Indexed) -> np.ndarray:
    """Each instance's place among these bags' rows, in the order that their table had."""
    return np.arange(bags.sizes.sum()) if bags.source_rows is None else np.argsort(np.argsort(bags.source_rows))


def _refuse_sorted_order(labels: np.ndarray, bags: Indexed) -> None:
    """Refuse bag labels that fit the features in the order of the sorted ids, and not as they stand."""
    if not _are_gathered_unsorted(bags):
        return
    as_given, as_sorted = _fits(labels, labels[_ranks_of_ids(bags.ids)], bags)
    if as_sorted > max(TELLING_Z, as_given + LEAD):
        raise InputError(
            "the labels seem to follow the sorted ids, as groupby gives them, but the bags are in the order of their "
            f"first rows ({listed(bags.ids, 3)}); pass a Series whose index has the ids, or one label for each row"
        )


def _fits(labels: np.ndarray, reordered: np.ndarray, bags: Indexed) -> list[float]:
    """How well the bags' least and greatest values fit some labels in each of two orders, as a z."""
    if labels.ndim != 1 or labels.dtype.names or is_unknown(labels).any():
        return [0, 0]
    sizes = bags.sizes[:MOST_BAGS]
    x = bags.matrix
    if isinstance(x, SparseMatrix):  # its commonest features
        x = SparseMatrix(x.csr[: sizes.sum(), np.argsort(-x.counts())[:MOST_FEATURES]]).dense()
    x = x.detach()
    step = -(-x.shape[1] // MOST_FEATURES)
    x = x[: sizes.sum(), ::step].float().nan_to_num()
    lengths = torch.tensor(sizes).to(x.device)
    summaries = torch.cat([torch.segment_reduce(x, how, lengths=lengths) for how in ("min", "max")], 1).cpu()
    codes = np.unique(np.array([*labels.tolist(), *reordered.tolist()]), return_inverse=True)[1]
    return _highest_z(summaries.numpy(), codes.reshape(2, -1)[:, :MOST_BAGS]).tolist()


def _highest_z(summaries: np.ndarray, labellings: np.ndarray) -> np.ndarray:
    """The strongest rank correlation, as a z, of each row of `labellings` with a column of `summaries`."""
    from scipy.stats import rankdata

    n = len(summaries)
    # The deviation is that of ranks without ties, so that a feature which is nearly always zero cannot reach far.
    ranks = (rankdata(summaries, axis=0) - (n + 1) / 2) / np.sqrt(n * (n + 1) / 12)
    centred = rankdata(labellings, axis=1) - (n + 1) / 2
    return np.abs(centred @ ranks).max(1) / np.linalg.norm(centred, axis=1).clip(min=1)


def refuse_table_order(instance_labels: np.ndarray, bags: Indexed, is_negative: np.ndarray) -> None:
    """Refuse instance labels that are all one in the negative bags only if they follow the rows of the table."""
    rows = bags.source_rows
    if rows is None or bags.has_given_order or (np.diff(rows) > 0).all() or not is_negative.any():
        return
    in_negative_bag = np.repeat(is_negative, bags.sizes)
    as_in_table, as_given = (
        labels[in_negative_bag & ~is_unknown(labels)]
        for labels in (instance_labels[_places_in_table(bags)], instance_labels)
    )
    if _strays(as_given) >= FEWEST_STRAYS and not _strays(as_in_table):
        raise InputError(
            "the instance labels follow the rows of the table, and not those of bags.x; "
            "pass instance_labels[bags.source_rows]"
        )


def _strays(labels: np.ndarray) -> int:
    """How many of some labels are not the commonest."""
    _, counts = np.unique(labels.astype(str) if labels.dtype == object else labels, return_counts=True)
    return len(labels) - counts.max(initial=0)
