"""A `Dataset` from any tabular source, and bag labels from a second one."""

import logging
import warnings
from dataclasses import replace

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


def read_table(source: Source, options: Options, row_labels: bool = False) -> Dataset:
    """With `row_labels`, the format's label column may hold instance labels."""
    names, elsewhere = source.columns, options.labels is not None
    own = options
    if elsewhere:
        own = replace(
            options, label=None, group=options.group if source.find(options.group or "\0") is not None else None
        )
        if options.weight is not None and source.find(options.weight) is None:
            own = replace(own, weight=None)
    roles = find_roles(source, own, (*ROLES, "weight"))
    if "bag" not in roles:
        raise InputError(
            f"no column names the bags; name one of {listed(filter(None, names), 8)} with bag=, "
            "or group a table without bags by milgpu.data.make_bags"
        )
    trained_on = options.like.features() if options.like else {}
    categorical = {source.require(name, "categorical") for name in options.categorical}
    categorical |= {p for name in trained_on if None not in trained_on[name] and (p := source.find(name)) is not None}
    trusted = {source.require(name, "keep") for name in options.keep} | categorical | set(map(source.find, trained_on))
    ignored = {source.require(name, "ignore") for name in options.ignore}
    ignored |= {p for name in options.remembered("ignore", ()) if (p := source.find(name)) is not None} - trusted
    weight = source.find(name) if (name := options.remembered("weight")) else None
    if weight is not None and weight not in {*roles.values(), *map(source.find, trained_on)}:
        ignored.add(weight)
    others = [place for place in range(len(names)) if place not in roles.values() and place not in ignored]
    if ids := [place for place in others if place not in trusted and is_id_name(names[place])]:
        message = f"column {listed(names[place] for place in ids)} is named like an id and is left out; keep= keeps it"
        warnings.warn(message, DataWarning, stacklevel=2)
    features = [place for place in others if place not in ids and names[place]]
    if unnamed := [place + 1 for place in others if not names[place]]:
        log.info("left out, for want of a name: column %s", ", ".join(map(str, unnamed)))

    numeric = [*features, roles["weight"]] if "weight" in roles else features
    cells = scan(source, roles, features, categorical, options.decimal or source.find_decimal(numeric), options.dtype)
    order = np.argsort(cells.roles["bag"].codes, kind="stable")
    built = build_features(cells, order, {names[place] for place in trusted if place is not None}, options)
    taken = {role: names[place] for role, place in roles.items()}
    left_out = [*(names[place] for place in sorted({*ignored, *ids})), *built.left_out]
    bags = _bags(cells, built.x, options.schema(built.names, built.levels, **taken, ignore=left_out))
    bags.source_rows = order
    said = [f"{name!r} as the {role.replace('_', ' ')}" for role, name in taken.items()]
    log.info("took %s, and %d features (%s)", ", ".join(said), len(built.names), listed(built.names, 3))

    labels, instance_labels, groups = (
        None if values is None else values[order]
        for values in (cells.labels("label"), cells.labels("instance_label"), cells.texts("group"))
    )
    if groups is not None:
        groups = per_bag(groups, bags, "group", f"name another column with group=, or {taken['group']!r} under keep=")
    if elsewhere:  # `with_label_table` does the rest
        data = Dataset(bags, instance_labels=instance_labels, groups=groups)
    elif labels is not None and row_labels and instance_labels is None:
        data = from_row_labels(bags, labels, groups)
    else:
        if labels is not None:
            fix = f"if these are instance labels, say instance_label={taken['label']}"
            labels = per_bag(labels, bags, "label", fix)
        data = assemble(bags, labels, instance_labels, groups)
    if cells.weights is not None:
        data.weights = bag_weights(cells.weights.cells[order], bags)
    return data


def _bags(cells: Scan, x: np.ndarray, schema: Schema) -> Bags:
    column = cells.roles["bag"]
    folded: dict[str, str] = {}
    if twins := [(a, b) for b in column.places if (a := folded.setdefault(b.casefold(), b)) != b]:
        message = "the bag ids {!r} and {!r} differ only in letter case; they count as two bags".format(*twins[0])
        warnings.warn(message, DataWarning, stacklevel=2)
    return Bags(x, np.bincount(column.codes), ids=np.array(column.texts), schema=schema)


def with_label_table(data: Dataset, source: Source, options: Options) -> Dataset:
    """Give bags their labels, and perhaps their groups, from a table with a row for each."""
    name = data.bags.schema.options.get("bag", "bag")
    own = Options(
        bag=name if source.find(name) is not None else None,
        label=options.label,
        group=options.group if data.groups is None else None,
        weight=options.weight if data.weights is None else None,
        ignore=options.weight_columns(),
    )
    roles = find_roles(source, own, ("bag", "label", "group", "weight"))
    weight_columns = {source.find(column) for column in options.weight_columns()}
    named = [place for place, column in enumerate(source.columns) if column and place not in weight_columns]
    if len(named) == 2 and len(roles.keys() - {"weight"}) == 1:
        roles["bag" if "label" in roles else "label"] = next(place for place in named if place not in roles.values())
    if "bag" not in roles or "label" not in roles:
        raise InputError(f"it needs a column {name!r} and one that label= names; it has {listed(source.columns)}")
    log.info("took %s", ", ".join(f"{source.columns[place]!r} as the {role}" for role, place in roles.items()))
    decimal = (options.decimal or source.find_decimal([roles["weight"]])) if "weight" in roles else "."
    cells = scan(source, roles, [], set(), decimal, "float32")
    column = cells.roles["bag"]
    if missing := [bag for bag in data.bag_ids.tolist() if bag not in column.places]:
        raise InputError(f"it has no row for bag {listed(missing)}; its ids are {listed(column.places, 3)}")
    if extra := set(column.places) - set(data.bag_ids.tolist()):
        warnings.warn(f"bag {listed(sorted(extra))} has a label but no instances", DataWarning, stacklevel=2)
    # Each bag's rows of this table, as a bag, so that `per_bag` can check that they agree.
    order = np.argsort(column.codes, kind="stable")
    table = Bags(order[:, None], np.bincount(column.codes), ids=column.texts)[
        np.array([column.places[bag] for bag in data.bag_ids.tolist()])
    ]
    rows = table.x[:, 0].long().numpy()
    labels, groups = cells.labels("label"), cells.texts("group")
    if labels is None:
        raise InputError(f"its column {source.columns[roles['label']]!r} is empty")
    if data.groups is None and groups is not None:
        data.groups = per_bag(groups[rows], table, "group", "keep one")
    labelled = assemble(data.bags, per_bag(labels[rows], table, "label", "keep one"), data.instance_labels, data.groups)
    labelled.weights = data.weights if cells.weights is None else bag_weights(cells.weights.cells[rows], table)
    return labelled
