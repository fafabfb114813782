"""Bags in a training loop of one's own, under torch's `DataLoader`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import default_collate

from milgpu.core.bags import Bags
from milgpu.runtime.errors import InputError


def collate(items: Sequence[Any]) -> Any:
    """The `collate_fn` of a `DataLoader` whose items are bags. It joins them as `Bags`, and pads nothing.

    Parameters
    ----------
    items : sequence
        Each is a bag of shape (size, features), or a tuple that begins with one, or a dict that has one under "x".
        A dict may have the bag's positions under "coords".

    Returns
    -------
    Bags, or a tuple or a dict like the items
        The other values, such as the labels, are joined as torch joins them. The positions go into the bags.

    Examples
    --------
    >>> import torch
    >>> bags, y = collate([(torch.zeros(3, 2), 0), (torch.ones(1, 2), 1)])
    >>> bags.sizes, y
    (array([3, 1]), tensor([0, 1]))
    """
    first = items[0]
    if isinstance(first, tuple):
        features, *others = zip(*items, strict=True)
        return Bags.from_list(features), *map(default_collate, map(list, others))
    if not isinstance(first, Mapping):
        return Bags.from_list(items)
    if "x" not in first:
        raise InputError("an item that is a dict must have its bag's features under 'x'")
    bags = Bags.from_list(item["x"] for item in items)
    if "coords" in first:
        bags = bags.with_coords([item["coords"].reshape(len(item["coords"]), -1) for item in items])
    keys = [key for key in first if key not in ("x", "coords")]
    return {"x": bags} | {key: default_collate([item[key] for item in items]) for key in keys}
