"""Which column is the bag, the label, the instance label, the group and the weight."""

import re

from milgpu.core.schema import simplified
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
    "group": (("group", "groupid"), ("patient", "patientid", "caseid", "subject", "subjectid")),
}
_ID_WORDS = r"id|uuid|index|idx|row|row number|name|instance|inst|conformer|conformation|unnamed: \d+"
_ID_NAME = re.compile(
    rf"{_ID_WORDS}|.+ (id|uuid)|(instance|inst|conformer|conf|row|patch)(id| no| number| index| name)"
)


def is_id_name(name: str) -> bool:
    """Whether a column's name, such as `conformer_id` or `Unnamed: 0`, says that it holds ids."""
    words = re.split(r"[-_\s]+", name.casefold())
    return bool(_ID_NAME.fullmatch(" ".join(words)))


def find_roles(source: Source, options: Options, roles: tuple[str, ...] = ROLES) -> dict[str, int]:
    """Find each role's column: as the options name it, else as in training, else by the usual names.

    Parameters
    ----------
    source : Source
    options : Options
    roles : tuple of str
        The roles to look for. "weight" is found only if the options name it.

    Returns
    -------
    dict of str to int
        The column index of each role that has a column.
    """
    found = {}
    for role in roles:
        name = getattr(options, role)
        if name is not None:
            found[role] = source.require(name, role)
    if len(set(found.values())) < len(found):
        raise InputError(f"one column cannot serve twice among {', '.join(found)}")

    guessable = [role for role in roles if role in USUAL]
    for role in guessable:
        name = options.remembered(role)
        index = source.find(name) if name else None
        if role not in found and index is not None and index not in found.values():
            found[role] = index

    trained_on = options.like.features() if options.like else ()
    other_uses = (*options.ignore, *options.keep, *options.categorical, *options.weight_columns(), *trained_on)
    taken = source.find_all(other_uses) | set(found.values())
    free = {index: _plain(name) for index, name in enumerate(source.columns) if index not in taken}
    for role in guessable:
        index = None if role in found else _guess(source, role, free)
        if index is not None:
            found[role] = index
            del free[index]

    if "label" in found:
        _check_no_second_label(source, free)
    return found


def _plain(name: str) -> str:
    return simplified(name).replace("-", "")


def _guess(source: Source, role: str, free: dict[int, str]) -> int | None:
    """The column with one of the role's usual names, among `free`, which maps indices to plain names."""
    for tier in USUAL[role]:
        matches = [index for index, name in free.items() if name in tier]
        if len(matches) > 1:
            names = listed(source.columns[index] for index in matches)
            raise InputError(f"each of {names} could be the {role.replace('_', ' ')}; name one with {role}=")
        if tier == ("y",) and "x" in map(_plain, source.columns):  # then y is a coordinate
            continue
        if matches:
            return matches[0]
    return None


def _check_no_second_label(source: Source, free: dict[int, str]) -> None:
    """A column such as `class` beside the bag label would leak the answer if it became a feature."""
    for index, name in free.items():
        if name in _GENERIC_LABELS:
            raise InputError(
                f"column {source.columns[index]!r} looks like a second label; "
                "name it under instance_label=, ignore= or keep="
            )
