"""Bags that are gathered from a table have an order of their own. These checks find arrays that follow another.

An array has no index to go by, so they look at its values. They refuse or accept, and never reorder.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch

from milgpu.core.labels import as_number, is_unknown
from milgpu.runtime.errors import InputError, listed

if TYPE_CHECKING:
    from milgpu.core.bags import Bags

TELLING_Z = 5.0  # shuffled labels reach it in fewer than one in a million summaries
CONFIRMING_Z = 3.5  # with the lead, they reach it in about three in a thousand data sets at most
LEAD = 2.0  # in z, of one order over the other. Both are high where the two orders nearly agree.
MOST_BAGS = 1000  # that are summarised
MOST_FEATURES = 100
FEWEST_STRAYS = 5  # positive instances in negative bags; fewer may be slips of the annotator


def are_gathered_unsorted(bags: "Bags") -> bool:
    """Whether the bags were gathered from a table in which they do not first appear in the order of their ids."""
    if bags.source_rows is None or bags.has_given_order:
        return False
    as_they_appear = np.argsort(bags.source_rows[bags.starts], kind="stable")
    return bool((np.diff(ranks_of_ids(bags.ids[as_they_appear])) < 0).any())


def ranks_of_ids(ids: np.ndarray) -> np.ndarray:
    """Each id's place among the distinct ones, as `groupby` sorts them. `read` makes text of ids that were numbers."""
    if ids.dtype == object:
        ids = np.array(ids.tolist()) if isinstance(ids[0], int | float) else ids.astype(str)
    elif ids.dtype.kind == "U":
        numbers = [as_number(one) for one in ids.tolist()]
        ids = ids if None in numbers else np.array(numbers)
    return np.unique(ids, return_inverse=True)[1]


def places_in_table(bags: "Bags") -> np.ndarray:
    """Each instance's place among these bags' rows, in the order that their table had."""
    return np.arange(bags.n_instances) if bags.source_rows is None else np.argsort(np.argsort(bags.source_rows))


def refuse_sorted_order(labels: np.ndarray, bags: "Bags") -> None:
    """Refuse bag labels that fit the features in the order of the sorted ids, and not as they stand."""
    if not are_gathered_unsorted(bags):
        return
    as_given, as_sorted = _fits(labels, labels[ranks_of_ids(bags.ids)], bags)
    if as_sorted > max(TELLING_Z, as_given + LEAD):
        raise InputError(
            "the labels seem to follow the sorted ids, as groupby gives them, but the bags are in the order of their "
            f"first rows ({listed(bags.ids, 3)}); pass a Series whose index has the ids, or one label for each row"
        )


def fit_only_as_given(labels: np.ndarray, reordered: np.ndarray, bags: "Bags") -> bool:
    """Whether bag labels clearly fit the features as they stand, and not in the other order that they may have."""
    as_given, as_reordered = _fits(labels, reordered, bags)
    return as_given > max(CONFIRMING_Z, as_reordered + LEAD)


def _fits(labels: np.ndarray, reordered: np.ndarray, bags: "Bags") -> list[float]:
    """How well the bags' least and greatest values fit some labels in each of two orders, as a z."""
    if labels.ndim != 1 or labels.dtype.names or is_unknown(labels).any():
        return [0, 0]
    sizes = bags.sizes[:MOST_BAGS]
    step = -(-bags.n_features // MOST_FEATURES)
    x = bags.x.detach()[: sizes.sum(), ::step].float().nan_to_num()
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


def refuse_table_order(instance_labels: np.ndarray, bags: "Bags", is_negative: np.ndarray) -> None:
    """Refuse instance labels that are all one in the negative bags only if they follow the rows of the table."""
    rows = bags.source_rows
    if rows is None or bags.has_given_order or (np.diff(rows) > 0).all() or not is_negative.any():
        return
    in_negative_bag = np.repeat(is_negative, bags.sizes)
    as_in_table, as_given = (
        labels[in_negative_bag & ~is_unknown(labels)]
        for labels in (instance_labels[places_in_table(bags)], instance_labels)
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
