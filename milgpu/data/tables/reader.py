"""A `Dataset` from any tabular source, and bag labels from a second one."""

import logging
import warnings
from dataclasses import dataclass, replace

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.dataset import Dataset
from milgpu.core.schema import Schema
from milgpu.data.assembly import assemble, from_row_labels, per_bag
from milgpu.data.options import ROLES, Options
from milgpu.data.tables.features import build_features
from milgpu.data.tables.roles import find_roles, is_id_name
from milgpu.data.tables.scan import Scan, scan
from milgpu.data.tables.source import Source
from milgpu.data.tables.weights import bag_weights
from milgpu.runtime.errors import DataWarning, InputError, listed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Columns:
    """What the columns without a role are for, by index."""

    features: list[int]
    categorical: set[int]  # text, whatever they hold
    trusted: set[int]  # kept, even if they look like ids
    left_out: set[int]


def read_table(source: Source, options: Options, row_labels: bool = False) -> Dataset:
    """Make bags from a table with one instance in each row.

    Parameters
    ----------
    source : Source
    options : Options
        If they name a table of `labels`, the result has no bag labels, and `with_label_table` adds them.
    row_labels : bool, default=False
        Whether the format's label column may hold instance labels.

    Returns
    -------
    Dataset
    """
    names = source.columns
    roles = _data_roles(source, options)
    columns = _choose_columns(source, roles, options)
    numeric = [*columns.features, roles["weight"]] if "weight" in roles else columns.features
    decimal = options.decimal or source.find_decimal(numeric)
    cells = scan(source, roles, columns.features, columns.categorical, decimal, options.dtype)

    order = np.argsort(cells.roles["bag"].codes, kind="stable")
    features = build_features(cells, order, {names[index] for index in columns.trusted}, options)
    role_names = {role: names[index] for role, index in roles.items()}
    left_out = [names[index] for index in sorted(columns.left_out)] + features.left_out
    schema = options.schema(features.names, features.levels, **role_names, ignore=left_out)
    bags = _bags(cells, features.x, schema)
    bags.source_rows = order
    taken = ", ".join(f"{name!r} as the {role.replace('_', ' ')}" for role, name in role_names.items())
    log.info("took %s, and %d features (%s)", taken, len(features.names), listed(features.names, 3))

    data = _with_labels(bags, cells, order, options, row_labels)
    if cells.weights is not None:
        data.weights = bag_weights(cells.weights.cells[order], bags)
    return data


def _data_roles(source: Source, options: Options) -> dict[str, int]:
    """The roles in the table of instances. What this table lacks may be in the table of labels."""
    if options.labels is not None:
        group = _if_present(source, options.group)
        weight = _if_present(source, options.weight)
        options = replace(options, label=None, group=group, weight=weight)
    roles = find_roles(source, options, (*ROLES, "weight"))
    if "bag" not in roles:
        raise InputError(
            f"no column names the bags; name one of {listed(filter(None, source.columns), 8)} with bag=, "
            "or group a table without bags by milgpu.data.make_bags"
        )
    return roles


def _if_present(source: Source, name: str | None) -> str | None:
    return name if name and source.find(name) is not None else None


def _choose_columns(source: Source, roles: dict[str, int], options: Options) -> _Columns:
    names = source.columns
    trained_on = options.like.features() if options.like else {}
    text_in_training = [name for name, levels in trained_on.items() if None not in levels]
    model_columns = source.find_all(trained_on)

    categorical = {source.require(name, "categorical") for name in options.categorical}
    categorical |= source.find_all(text_in_training)
    trusted = {source.require(name, "keep") for name in options.keep} | categorical | model_columns
    ignored = {source.require(name, "ignore") for name in options.ignore}
    ignored |= source.find_all(options.remembered("ignore", ())) - trusted
    # Scoring needs no weights, so new data's are skipped unless they are named again.
    ignored |= source.find_all(options.weight_columns()) - set(roles.values()) - model_columns

    others = [index for index in range(len(names)) if index not in roles.values() and index not in ignored]
    ids = [index for index in others if index not in trusted and is_id_name(names[index])]
    if ids:
        message = f"column {listed(names[index] for index in ids)} is named like an id and is left out; keep= keeps it"
        warnings.warn(message, DataWarning, stacklevel=2)
    unnamed = [str(index + 1) for index in others if not names[index]]
    if unnamed:
        log.info("left out, since it has no name: column %s", ", ".join(unnamed))
    features = [index for index in others if index not in ids and names[index]]
    return _Columns(features, categorical, trusted, left_out={*ignored, *ids})


def _bags(cells: Scan, x: np.ndarray, schema: Schema) -> Bags:
    column = cells.roles["bag"]
    first_spelling: dict[str, str] = {}
    for bag in column.places:
        first = first_spelling.setdefault(bag.casefold(), bag)
        if first != bag:
            message = f"the bag ids {first!r} and {bag!r} differ only in letter case; they count as two bags"
            warnings.warn(message, DataWarning, stacklevel=2)
            break
    return Bags(x, np.bincount(column.codes), ids=np.array(column.texts), schema=schema)


def _with_labels(bags: Bags, cells: Scan, order: np.ndarray, options: Options, row_labels: bool) -> Dataset:
    """Join bags with the labels and groups in their own table."""

    def ordered(values: np.ndarray | None) -> np.ndarray | None:
        return None if values is None else values[order]

    labels = ordered(cells.labels("label"))
    instance_labels = ordered(cells.labels("instance_label"))
    groups = ordered(cells.texts("group"))
    if groups is not None:
        fix = f"name another column with group=, or {cells.roles['group'].name!r} under keep="
        groups = per_bag(groups, bags, "group", fix)
    if options.labels is not None:  # `with_label_table` does the rest
        return Dataset(bags, instance_labels=instance_labels, groups=groups)
    if labels is not None and row_labels and instance_labels is None:
        return from_row_labels(bags, labels, groups)
    if labels is not None:
        fix = f"if these are instance labels, say instance_label={cells.roles['label'].name}"
        labels = per_bag(labels, bags, "label", fix)
    return assemble(bags, labels, instance_labels, groups)


def with_label_table(data: Dataset, source: Source, options: Options) -> Dataset:
    """Give bags their labels from a table with a row for each.

    Parameters
    ----------
    data : Dataset
        Bags without labels. Groups and weights that they lack are also taken from the table.
    source : Source
        The table of labels.
    options : Options

    Returns
    -------
    Dataset
    """
    roles = _label_table_roles(data, source, options)
    log.info("took %s", ", ".join(f"{source.columns[index]!r} as the {role}" for role, index in roles.items()))
    decimal = "."
    if "weight" in roles:
        decimal = options.decimal or source.find_decimal([roles["weight"]])
    cells = scan(source, roles, [], set(), decimal, "float32")
    table = _rows_as_bags(cells, data.bag_ids.tolist())
    rows = table.x[:, 0].long().numpy()

    labels = cells.labels("label")
    if labels is None:
        raise InputError(f"its column {source.columns[roles['label']]!r} is empty")
    groups = data.groups
    row_groups = cells.texts("group")
    if groups is None and row_groups is not None:
        groups = per_bag(row_groups[rows], table, "group", "keep one")
    labels = per_bag(labels[rows], table, "label", "keep one")
    labelled = assemble(data.bags, labels, data.instance_labels, groups)
    labelled.weights = data.weights if cells.weights is None else bag_weights(cells.weights.cells[rows], table)
    return labelled


def _label_table_roles(data: Dataset, source: Source, options: Options) -> dict[str, int]:
    bag = data.bags.schema.options.get("bag", "bag")
    wanted = Options(
        bag=_if_present(source, bag),
        label=options.label,
        group=options.group if data.groups is None else None,
        weight=options.weight if data.weights is None else None,
        ignore=options.weight_columns(),
    )
    roles = find_roles(source, wanted, ("bag", "label", "group", "weight"))
    # Of two columns besides the weights, one tells what the other is.
    weight_columns = source.find_all(options.weight_columns())
    named = [index for index, name in enumerate(source.columns) if name and index not in weight_columns]
    if len(named) == 2 and len(roles.keys() - {"weight"}) == 1:
        other = next(index for index in named if index not in roles.values())
        roles["bag" if "label" in roles else "label"] = other
    if "bag" not in roles or "label" not in roles:
        raise InputError(f"it needs a column {bag!r} and one that label= names; it has {listed(source.columns)}")
    return roles


def _rows_as_bags(cells: Scan, bag_ids: list[str]) -> Bags:
    """For each of `bag_ids`, the indices of its rows in the table, as a bag, so that `per_bag` can compare them."""
    column = cells.roles["bag"]
    missing = [bag for bag in bag_ids if bag not in column.places]
    if missing:
        raise InputError(f"it has no row for bag {listed(missing)}; its ids are {listed(column.places, 3)}")
    extra = set(column.places) - set(bag_ids)
    if extra:
        warnings.warn(f"bag {listed(sorted(extra))} has a label but no instances", DataWarning, stacklevel=2)
    order = np.argsort(column.codes, kind="stable")
    table = Bags(order[:, None], np.bincount(column.codes), ids=column.texts)
    return table[np.array([column.places[bag] for bag in bag_ids])]
