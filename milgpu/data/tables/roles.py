"""Which column is the bag, the label and the instance label, and which ones the options name."""

import re
from typing import Any

from milgpu.core.schema import plain
from milgpu.data.options import ROLES, Options
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import InputError, listed


def _named(*things: str) -> tuple[str, ...]:
    return tuple(thing + suffix for thing in things for suffix in ("", "id", "name"))


_GENERIC_LABELS = ("label", "class", "target")
# For each role, tiers of names without case or separators. The first tier that has a match decides.
USUAL = {
    "bag": (_named("bag"), _named("molecule", "mol", "compound", "slide", "image", "document"), ("id",)),
    "label": (("baglabel", "bagclass"), _GENERIC_LABELS, ("active", "activity", "outcome"), ("y",)),
    "instance_label": (("instancelabel", "instlabel", "instanceclass"),),
}
_ID_WORDS = r"id|uuid|index|idx|row|row number|name|instance|inst|conformer|conformation|unnamed: \d+"
_ID_NAME = re.compile(
    rf"{_ID_WORDS}|.+ (id|uuid)|(instance|inst|conformer|conf|row|patch)(id| no| number| index| name)"
)


def is_id_name(name: str) -> bool:
    """Whether a column's name, such as `conformer_id`, `MachineID` or `Unnamed: 0`, says that it holds ids."""
    words = re.split(r"[-_\s]+", re.sub(r"(?<=[a-z]{2})I[Dd]$", " id", name).casefold())
    return bool(_ID_NAME.fullmatch(" ".join(words)))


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
    found: dict[str, Any] = {}
    for role in roles:
        name = getattr(options, role)
        if name is not None:
            found[role] = source.require(name, role)
    own_columns = [index for role, index in found.items() if role != "group"]  # each bag may be its own group
    if len(set(own_columns)) < len(own_columns) or found.get("group", -1) == found.get("label"):
        raise InputError(f"one column cannot serve twice among {', '.join(found)}")

    for role in roles:
        name = options.remembered(role)
        index = source.find(name) if name and role != "weight" else None  # scoring needs no weights
        if role not in found and index not in (None, *found.values(), *source.find_all(options.ignore)):
            found[role] = index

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
    if has_label and source.stated_features is None:
        _check_no_second_label(source, free)
    return found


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


def _check_no_second_label(source: Source, free: dict[int, str]) -> None:
    """A column such as `class` beside the bag label would leak the answer if it became a feature."""
    for index, name in free.items():
        if name in _GENERIC_LABELS:
            raise InputError(
                f"column {source.columns[index]!r} looks like a second label; "
                "name it under instance_label=, ignore= or keep="
            )
