"""What data frames and series know beyond their values: the names of columns, and an index. None is imported."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from milgpu.runtime.errors import DataWarning, InputError, listed

if TYPE_CHECKING:
    from milgpu.core.bags import Bags


def column_names(table: Any) -> tuple[str, ...] | None:
    """The columns of a pandas, Polars or Arrow table. As in scikit-learn, only distinct texts count as names."""
    names = tuple(table.column_names if hasattr(table, "to_batches") else getattr(table, "columns", ()))
    are_names = names and all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return names if are_names else None


def in_one_order(tables: list[Any], bag_ids: np.ndarray) -> list[Any]:
    """Bags with their columns in the order of the first, if that names them."""
    names = column_names(tables[0])
    if names is None:
        return tables
    ordered = list(tables)
    for index, table in enumerate(tables):
        own = column_names(table)
        if own is None or own == names:
            continue
        if set(own) != set(names):
            odd = listed(sorted(set(own) ^ set(names)))
            raise InputError(f"bags {bag_ids[0]} and {bag_ids[index]} must have the same columns, but one has {odd}")
        ordered[index] = table[list(names)] if hasattr(table, "iloc") else table.select(list(names))
    return ordered


def row_index(tables: Sequence[Any]) -> Any:
    """The indices of some of pandas' frames or series, end to end; None if one is something else."""
    if not all(hasattr(table, "iloc") for table in tables):
        return None
    return tables[0].index.append([table.index for table in tables[1:]])


def by_bag_id(values: Any, bags: "Bags", what: str = "labels") -> Any:
    """A pandas Series in the order of the bags, if its index has their ids. Anything else is left as it is.

    An index counts as ids if it has a name or holds text, or if it is the bags' ids and cannot be positions.

    Parameters
    ----------
    values
    bags : Bags
    what : str
        Names the values in a message.

    Returns
    -------
    The same type as `values`
    """
    if not hasattr(values, "iloc") or not bags.has_own_ids:
        return values
    ids = _as_keys(bags.ids.tolist())
    levels = [values.index.get_level_values(level) for level in range(values.index.nlevels)]
    index = max(levels, key=lambda level: (level.is_unique, len(set(ids).intersection(_as_keys(level.tolist())))))
    keys = _as_keys(index.tolist())
    if keys == ids or (not index.is_unique and len(keys) != len(ids)):  # the latter is refused for its length
        return values
    places = {key: place for place, key in enumerate(keys)}
    lacking = [bag for bag in ids if bag not in places]
    if index.dtype.kind in "iu" and index.name is None:
        is_all_positions = set(index) == set(range(len(ids)))
        is_nearly_ids = len(lacking) <= min(2, len(ids) / 10) and not is_all_positions and not _are_shifted(keys, ids)
        if len(keys) != len(ids) or (lacking and not is_nearly_ids):
            return values
        if lacking or is_all_positions:
            _warn_of_positions(f"the index of the {what} could be positions or the bags' ids", "name the index")
            return values
    if not lacking:
        return values.iloc[[places[bag] for bag in ids]]
    if len(keys) == len(ids) and (len(lacking) == len(ids) or _are_shifted(keys, ids)):
        _warn_of_positions(f"the index of the {what} lacks the bags' ids ({listed(lacking, 2)})", "index them by those")
        return values
    raise InputError(
        f"the index of the {what} lacks bag {listed(lacking)}. scikit-learn's tools cut a Series by position, "
        "so give them the array Dataset(bags, series).labels"
    )


def by_source_row(values: Any, bags: "Bags") -> Any:
    """A Series or frame with the index of the table that the bags came from, in the order of their instances."""
    if not hasattr(values, "iloc") or bags.source_index is None or bags.source_rows is None:
        return values
    if values.index.equals(bags.source_index):
        return values.iloc[bags.source_rows]
    if not (values.index.is_unique and bags.source_index.is_unique):
        return values
    places = values.index.get_indexer(bags.source_index[bags.source_rows])
    if (places < 0).any() or np.array_equal(places, range(len(values))):
        return values
    if values.index.equals(values.reset_index(drop=True).index):
        message = "an index of 0, 1, 2, ... could be positions or the table's rows, so its values go by position"
        warnings.warn(f"{message}; pass the table's own column, or .to_numpy()", DataWarning, stacklevel=4)
        return values
    return values.iloc[places]


def _as_keys(ids: list[Any]) -> list[str]:
    """Ids as `milgpu.read` would spell them, so that 7, 7.0 and "7" are one."""
    keys = [str(int(one)) if isinstance(one, float) and one.is_integer() else str(one) for one in ids]
    return [key.strip().removesuffix(" 00:00:00") for key in keys]


def _are_shifted(keys: list[str], ids: list[str]) -> bool:
    """Whether both count alike from different starts, as rows from 0 and bags from 1 do."""
    are_numbers = all(text.isdecimal() for text in (*keys, *ids))
    return (
        are_numbers
        and len(keys) == len(ids)
        and len({int(key) - int(bag) for key, bag in zip(keys, ids, strict=True)}) == 1
    )


def _warn_of_positions(doubt: str, fix: str) -> None:
    message = f"{doubt}, so they go to the bags by position; to match by id {fix}, and else pass .to_numpy()"
    warnings.warn(message, DataWarning, stacklevel=4)
