"""Matching a table's ids to bags, with or without folders, extensions and TCGA's UUID."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from milgpu.runtime.errors import InputError, listed

_EXTENSIONS = re.compile(
    r"(\.(h5|hdf5|h5ad|pt|np[yz]|csv|svs|(ome\.|qp)?tiff?|ndpi|mrxs|scn|vms|vsi|bif|czi|dcm|isyntax|png|jpe?g))+$",
    re.IGNORECASE,
)
_UUID = re.compile(r"(?<=.)\.[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", re.IGNORECASE)


class _Name(NamedTuple):
    """An id, taken apart."""

    text: str
    folders: list[str]  # the innermost first
    core: str
    uuid: str

    @classmethod
    def of(cls, text: str) -> "_Name":
        stem = slide_id(text)
        core = _UUID.sub("", stem)
        return cls(text, re.split(r"[/\\]", text)[-2::-1], core, stem.removeprefix(core).casefold())

    def likeness(self, other: "_Name") -> tuple[bool, int]:
        """Whether the letter case agrees, and how many folders do."""
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(self.folders, other.folders, strict=False))
        return self.core == other.core, len(list(shared))


def slide_id(text: str) -> str:
    """A slide's id, without the folder and the extension that some tables give."""
    return _EXTENSIONS.sub("", re.split(r"[/\\]", text)[-1])


def match_ids(entries: Iterable[str], names: Sequence[str], patients: Sequence[str] = ()) -> dict[str, list[int]]:
    """Find the bags that a table's ids stand for. An id that fits two bags equally well is an error.

    Parameters
    ----------
    entries : iterable of str
        The table's ids.
    names : sequence of str
        The bags' ids, or the paths of their files.
    patients : sequence of str, optional
        Each bag's patient. An entry that is no bag but a patient stands for all of that patient's bags.

    Returns
    -------
    dict of str to list of int
        For each entry that has any, the indices of its bags.
    """
    distinct = [entry for entry in dict.fromkeys(entries) if entry]
    places = {name: index for index, name in enumerate(names)}
    if all(entry in places for entry in distinct):
        return {entry: [places[entry]] for entry in distinct}

    by_core: dict[str, list[_Name]] = {}
    for name in map(_Name.of, names):
        by_core.setdefault(name.core.casefold(), []).append(name)
    claims: dict[str, dict[str, tuple[bool, int]]] = {}  # for each bag, the likeness of each entry that means it
    for entry in map(_Name.of, distinct):
        best = _best_fit(entry, by_core.get(entry.core.casefold(), []))
        if best:
            claims.setdefault(best.text, {})[entry.text] = entry.likeness(best)
    matches = {
        entry: [places[name]] for name, own in claims.items() for entry in own if own[entry] == max(own.values())
    }

    by_patient: dict[str, list[int]] = {}
    for index, patient in enumerate(patients):
        by_patient.setdefault(patient.casefold(), []).append(index)
    return {entry: by_patient[entry.casefold()] for entry in distinct if entry.casefold() in by_patient} | matches


def _best_fit(entry: _Name, names: list[_Name]) -> _Name | None:
    def fit(name: _Name) -> tuple[object, ...]:
        return name.text == entry.text, entry.likeness(name), name.uuid == entry.uuid

    possible = [name for name in names if name.uuid == entry.uuid or not (name.uuid and entry.uuid)]
    best = max(possible, key=fit, default=None)
    ties = [name.text for name in possible if best and fit(name) == fit(best)]
    if len(ties) > 1:
        raise InputError(f"its id {entry.text!r} fits each of {listed(ties)}; write it in full")
    return best
