"""What each column of a table is for, as far as the header and the options say."""

import logging
import re
import warnings
from dataclasses import replace
from typing import Any

from milgpu.core.schema import plain
from milgpu.data.cohorts.given_splits import is_split_name
from milgpu.data.cohorts.ids import is_id_name
from milgpu.data.cohorts.patients import group_columns, is_group_name
from milgpu.data.options import ROLES, Options
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import DataWarning, InputError, listed

log = logging.getLogger(__name__)
EXTRACTED_ROLES = {"bag": "molecule", "instance_id": "conformer", "group": "scaffold"}
KEY = "structure_key"  # the column that all the spellings and salts of one compound share
DESCRIPTOR = re.compile(r"shape_[A-Z]\w+|(usrcat|autocorr3d|rdf|morse|whim)_\d+")
FEWEST_DESCRIPTORS = 9  # that an extraction gives


def _named(*things: str) -> tuple[str, ...]:
    return tuple(thing + suffix for thing in things for suffix in ("", "id", "name"))


_GENERIC_LABELS = ("label", "class", "target")
# For each role, tiers of names without case or separators. The first tier that has a match decides.
USUAL = {
    "bag": (_named("bag"), _named("molecule", "mol", "compound", "slide", "image", "document"), ("id",)),
    "label": (("baglabel", "bagclass"), _GENERIC_LABELS, ("active", "activity", "outcome"), ("y",)),
    "instance_label": (("instancelabel", "instlabel", "instanceclass"),),
}


def find_roles(source: Source, options: Options, roles: tuple[str, ...] = ROLES) -> dict[str, int]:
    """Find each role's column: as the options name it, else as in training, else by the usual names.

    Parameters
    ----------
    source : Source
    options : Options
    roles : tuple of str
        The roles to look for. One that is not in `USUAL` is never guessed.

    Returns
    -------
    dict of str to int
        The column index of each role that has a column.
    """
    if options.outcome_columns():
        roles = tuple(role for role in roles if role != "label")
    found = {role: source.require(name, role) for role in roles if (name := getattr(options, role)) is not None}
    own_columns = [index for role, index in found.items() if role != "group"]  # each bag may be its own group
    if len(set(own_columns)) < len(own_columns) or found.get("group", -1) == found.get("label"):
        raise InputError(f"one column cannot serve twice among {', '.join(found)}")

    for role in roles:
        name = options.remembered(role)
        index = source.find(name) if name and role != "weight" else None  # scoring needs no weights
        if index is not None and index not in (*found.values(), *source.find_all(options.ignore)):
            found.setdefault(role, index)

    left_out = source.find_all(options.remembered("ignore", ()))  # in training
    free = {index: name for index, name in free_columns(source, options, found).items() if index not in left_out}
    for role in roles:
        matches = _usual_columns(source, role, free) if role not in found else []
        if len(matches) == 1:
            found[role] = matches[0]
            del free[matches[0]]
        elif matches:
            fault = f"each of {listed(source.columns[index] for index in matches)} could be the"
            if role != "label" or options.labels is None or "instance_label" not in roles:
                raise InputError(f"{fault} {role.replace('_', ' ')}; name one with {role}=")
            if source.stated_features is None:  # else they can do no harm
                raise InputError(f"{fault} label, which labels= gives already; name them under ignore= or keep=")
    has_label = "label" in found or (options.outcome_columns() and "instance_label" in roles)
    second = next((source.columns[index] for index, name in free.items() if name in _GENERIC_LABELS), None)
    if second and has_label and source.stated_features is None:  # as a feature it would leak the answer
        fault = f"column {second!r} looks like a second label"
        raise InputError(f"{fault}; name it under instance_label=, ignore= or keep=")
    return found


def find_subgroup(source: Source, options: Options) -> int | None:
    """The column of the subgroups, if this table has it. Another one may."""
    name = options.subgroup_column()
    return source.find(name) if name else None


def find_cells(source: Source, options: Options, is_needed: bool = True) -> dict[str, int]:
    """The indices of the outcomes and the covariates, by their names in the options."""
    option = "time, event or censored" if options.time else "label"
    outcomes = source.require_all(options.outcome_columns(), option, is_needed and options.needs_outcomes())
    return outcomes | source.require_all(options.covariates, "covariates", is_needed)


def free_columns(source: Source, options: Options, roles: dict[str, int]) -> dict[int, str]:
    """The columns that have no role and no other use, by index, each with its `plain` name."""
    trained_on = options.like.features() if options.like else ()
    named = (*options.ignore, *options.keep, *options.categorical, *options.split, *options.coords)
    named += (*options.outcome_columns(), *options.instance_label_columns, *options.covariates)
    taken = source.find_all([*named, *options.weight_columns(), *trained_on]) | set(roles.values())
    return {index: plain(name) for index, name in enumerate(source.columns) if index not in taken}


def _usual_columns(source: Source, role: str, free: dict[int, str]) -> list[int]:
    """The columns with the likeliest of a role's usual names, among `free`, which maps indices to plain names."""
    has_x = "x" in map(plain, source.columns)  # then y is a coordinate
    tiers = [tier for tier in USUAL.get(role, ()) if not (tier == ("y",) and has_x)]
    return next(filter(None, ([index for index, name in free.items() if name in tier] for tier in tiers)), [])


def present(source: Source, options: Options, *names: str) -> dict[str, Any]:
    """Some options by name, less the columns that a table lacks, which may be another's."""
    found = {name: getattr(options, name) for name in names}
    for name, own in found.items():
        found[name] = source.if_present(own) if isinstance(own, str | None) else tuple(filter(source.if_present, own))
    return found


class Layout:
    """The columns of a table by their index. What it lacks may be in the tables of `labels`.

    Attributes
    ----------
    roles : dict of str to int
    subgroup : int or None
        It is no feature unless it is `trusted`, and may have a role besides.
    groups, splits : list of int
        The columns that could hold the groups, and given splits. Their values decide.
    coords, features : list of int
    categorical : set of int
        The features that are text whatever they hold.
    trusted : set of int
        The features that are kept whatever they look like.
    ignored : set of int
    ids : list of int
        Left out: by the options, and by their names.
    of_bags, of_instances : dict of str to int
        By their names in the options: the outcomes and the covariates, and several instance labels.
    """

    def __init__(self, source: Source, options: Options) -> None:
        names = source.columns
        if options.labels is not None:
            options = replace(options, label=None, **present(source, options, "group", "weight", "split", "ignore"))
        self.roles = find_roles(source, options, (*ROLES, "weight", "instance_id", "annotation"))
        free = free_columns(source, options, self.roles)
        self.groups = [self.roles.pop("group")] if "group" in self.roles else group_columns(free)
        self.splits = [source.require(name, "split") for name in options.split]
        wanted = options.coords or options.remembered("coords", ())
        self.coords = [source.require(name, "coords") for name in options.coords or filter(source.if_present, wanted)]
        self.has_all_coords = 0 < len(self.coords) == len(wanted)
        if len(options.coords) > 3:
            raise InputError(f"coords= takes up to three columns, such as x and y; got {listed(options.coords)}")

        trained_on = options.like.features() if options.like else {}
        categorical = [name for name in options.categorical if name not in options.covariates]
        self.categorical = {source.require(name, "categorical") for name in categorical}
        if options.like:
            self.categorical |= source.find_all([*options.like.levels, *options.like.hashed])
        self.trusted = {source.require(name, "keep") for name in options.keep if name not in options.covariates}
        self.trusted |= self.categorical | source.find_all(trained_on)
        sure_groups = [index for index in self.groups if index not in free or is_group_name(names[index])]
        if options.labels is None:
            self.of_bags = find_cells(source, options)
        else:
            self.of_bags = source.require_all(options.covariates, "covariates", is_needed=False)
        self.of_instances = source.require_all(options.instance_label_columns, "instance_label", options.like is None)
        has_role = {*self.roles.values(), *sure_groups, *self.splits, *self.coords}
        has_role |= source.find_all([*options.outcome_columns(), *options.instance_label_columns, *options.covariates])
        self.ignored = {source.require(name, "ignore") for name in options.ignore}
        # Scoring needs no weights, so new data's are skipped unless they are named again.
        self.ignored |= source.find_all(options.weight_columns()) - source.find_all(trained_on) - has_role
        self.ignored |= source.find_all(options.remembered("ignore", ())) - self.trusted - has_role
        no_features = has_role | self.ignored | (set(source.index_levels or ()) - self.trusted)

        others = [index for index in range(len(names)) if index not in no_features]
        self.ids = [index for index in others if index not in self.trusted and is_id_name(names[index])]
        unnamed = [str(index + 1) for index in others if not names[index]]
        if unnamed:
            log.info("left out, since it has no name: column %s", ", ".join(unnamed))
        left_out = {*self.ids, *source.absent}
        self.features = [index for index in others if index not in left_out and names[index]]
        self.subgroup = find_subgroup(source, options)
        if self.subgroup in self.features and self.subgroup not in self.trusted:
            self.features.remove(self.subgroup)
        if not self.splits and not options.splits:
            self.splits = [index for index in self.features if index in free and is_split_name(names[index])]
        if source.stated_features is not None:
            self.trusted |= source.find_all(source.stated_features)
            self.ignored |= {*self.ids, *self.features} - self.trusted - {*self.splits, *self.groups}
            self.features = [index for index in self.features if index in self.trusted]
            self.ids = []


def as_extracted(source: Source, options: Options) -> tuple[Source, Options]:
    """Know a table of conformers from `milgpu.extract` by its columns, where an edit has lost its metadata.

    Only its descriptors are then features, and its columns have their usual roles.
    """
    if source.stated_features is not None or not {*EXTRACTED_ROLES.values(), "energy"} <= set(source.columns):
        return source, options
    descriptors = list(filter(DESCRIPTOR.fullmatch, source.columns))
    if len(descriptors) < FEWEST_DESCRIPTORS:
        return source, options
    named = (*options.ignore, *options.keep, *options.categorical)
    free = {role: name for role, name in EXTRACTED_ROLES.items() if not getattr(options, role) and name not in named}
    source = replace(source, stated_features=descriptors)
    options = replace(options, **free)  # type: ignore[arg-type]
    left_out = Layout(source, options).ignored - source.find_all(["energy", "scaffold", KEY, *options.ignore])
    if left_out and options.like is None:
        names = listed(source.columns[index] for index in sorted(left_out))
        message = f"this looks like a table from milgpu.extract, so column {names} is no feature"
        warnings.warn(f"{message}; name it under keep= to use it, or under ignore=", DataWarning, stacklevel=2)
    return source, options
