"""Which column is the bag, the label, the instance label and the group."""

import re

from milgpu.core.schema import simplified
from milgpu.data.options import ROLES, Options
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import InputError, listed


def _named(*things: str) -> tuple[str, ...]:
    return tuple(thing + suffix for thing in things for suffix in ("", "id", "name"))


# For each role, tiers of names without case or separators. The first tier that has a match decides.
USUAL = {
    "bag": (_named("bag"), _named("molecule", "mol", "compound", "slide", "image", "document"), ("id",)),
    "label": (("baglabel", "bagclass"), ("label", "class", "target"), ("active", "activity", "outcome"), ("y",)),
    "instance_label": (("instancelabel", "instlabel", "instanceclass"),),
    "group": (("group", "groupid"), ("patient", "patientid", "caseid", "subject", "subjectid")),
}
_ID_WORDS = r"id|uuid|index|idx|row|row number|name|instance|inst|conformer|conformation|unnamed: \d+"
_ID_NAME = re.compile(
    rf"{_ID_WORDS}|.+ (id|uuid)|(instance|inst|conformer|conf|row|patch)(id| no| number| index| name)"
)


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(" ".join(re.split(r"[-_\s]+", name.casefold()))))


def find_roles(source: Source, options: Options, roles: tuple[str, ...] = ROLES) -> dict[str, int]:
    """The column of each role that has one: as named, else as in training, else by the usual names."""
    found = {role: source.require(name, role) for role in roles if (name := getattr(options, role)) is not None}
    if len(set(found.values())) < len(found):
        raise InputError(f"one column cannot serve twice among {', '.join(found)}")
    roles = tuple(role for role in roles if role in USUAL)  # the weight is never guessed
    for role in roles:
        place = source.find(name) if (name := options.remembered(role)) else None
        if role not in found and place is not None and place not in found.values():
            found[role] = place
    trained_on = options.like.features() if options.like else ()
    claimed = {source.find(name) for name in (*options.ignore, *options.keep, *options.categorical, *trained_on)}
    claimed |= {source.find(name) for name in options.weight_columns()}
    plain = {place: simplified(name).replace("-", "") for place, name in enumerate(source.columns)}
    for role in roles:
        for tier in () if role in found else USUAL[role]:
            matches = [p for p, name in plain.items() if name in tier and p not in claimed and p not in found.values()]
            if len(matches) > 1:
                names = listed(source.columns[place] for place in matches)
                raise InputError(f"each of {names} could be the {role.replace('_', ' ')}; name one with {role}=")
            if matches and not (tier == ("y",) and "x" in plain.values()):
                found[role] = matches[0]
                break
    for place, name in plain.items() if "label" in found else ():
        if name in USUAL["label"][1] and place not in claimed and place not in found.values():
            raise InputError(
                f"column {source.columns[place]!r} looks like a second label; "
                "name it under instance_label=, ignore= or keep="
            )
    return found
