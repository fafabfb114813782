"""Columns of ids, and matching a table's ids to bags, with or without folders, extensions and TCGA's UUID."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from milgpu.runtime.errors import InputError, listed

_EXTENSIONS = re.compile(
    r"(\.(h5|hdf5|h5ad|pt|np[yz]|csv|svs|svslide|ome|(qp)?tiff?|btf|tf[28]|ndpi|mrxs|scn|vm[su]|vsi|bif|czi|dcm|isyntax"
    r"|png|jpe?g|jfif|jp2|bmp|gif|webp|p[pg]m))+$",
    re.IGNORECASE,
)
_UUID = re.compile(r"(?<=.)\.[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", re.IGNORECASE)
_ID_WORDS = r"id|uuid|index|idx|row|row number|name|instance|inst|conformer|conformation|unnamed: \d+"
_ID_NAME = re.compile(
    rf"{_ID_WORDS}|.+ (id|uuid)|(instance|inst|conformer|conf|row|patch)(id| no| number| index| name)"
)


class _Name(NamedTuple):
    """An id, taken apart if it is a file's. In any other, as in SMILES, a slash or a capital may mean anything."""

    text: str
    is_file: bool
    folders: list[str]  # the innermost first
    core: str
    uuid: str

    @classmethod
    def of(cls, text: str, is_file: bool) -> "_Name":
        if not (is_file or _EXTENSIONS.search(text) or _UUID.search(text) or re.match(r"/|[A-Z]:\\", text)):
            return cls(text, False, [], text, "")
        stem = slide_id(text)
        core = _UUID.sub("", stem)
        return cls(text, True, re.split(r"[/\\]", text)[-2::-1], core, stem.removeprefix(core).casefold())

    def likeness(self, other: "_Name") -> tuple[bool, int]:
        """Whether the letter case agrees, and how many folders do."""
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(self.folders, other.folders, strict=False))
        return self.core == other.core, len(list(shared))

    def may_mean(self, name: "_Name", known_folders: set[str]) -> bool:
        """For a bag whose core is this one's but for letter case. `known_folders` are those that hold bags."""
        is_elsewhere = self.folders and name.folders and self.folders[0] in known_folders - {name.folders[0]}
        is_other_scan = self.uuid and name.uuid and self.uuid != name.uuid
        return not (is_elsewhere or is_other_scan) and (self.is_file or name.is_file or self.core == name.core)


def slide_id(text: str) -> str:
    """A slide's id, without the folder and the extension that some tables give."""
    return _EXTENSIONS.sub("", re.split(r"[/\\]", text)[-1])


def match_ids(
    entries: Iterable[str], names: Sequence[str], patients: Sequence[str] = (), are_files: bool = True
) -> dict[str, list[int]]:
    """Find the bags that a table's ids stand for. An id that fits two bags equally well is an error.

    Parameters
    ----------
    entries : iterable of str
        The table's ids.
    names : sequence of str
        The bags' ids, or the paths of their files.
    patients : sequence of str, optional
        Each bag's patient. An entry that is no bag but a patient stands for all of that patient's bags.
    are_files : bool, default=True
        Whether the bags are files. If not, only an id with an extension, a UUID or a root is taken apart.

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
    known_folders: set[str] = set()
    for name in (_Name.of(text, are_files) for text in names):
        by_core.setdefault(name.core.casefold(), []).append(name)
        known_folders.update(name.folders[:1])
    claims: dict[str, dict[str, tuple[bool, int]]] = {}  # for each bag, the likeness of each entry that means it
    for entry in (_Name.of(text, are_files) for text in distinct):
        alike = by_core.get(entry.core.casefold(), [])
        best = _best_fit(entry, [name for name in alike if entry.may_mean(name, known_folders)])
        if best:
            claims.setdefault(best.text, {})[entry.text] = entry.likeness(best)
    matches = {
        entry: [places[name]] for name, own in claims.items() for entry in own if own[entry] == max(own.values())
    }

    by_patient: dict[str, list[int]] = {}
    for index, patient in enumerate(patients):
        by_patient.setdefault(patient.casefold(), []).append(index)
    return {entry: by_patient[entry.casefold()] for entry in distinct if entry.casefold() in by_patient} | matches


def _best_fit(entry: _Name, possible: list[_Name]) -> _Name | None:
    def fit(name: _Name) -> tuple[object, ...]:
        return name.text == entry.text, entry.likeness(name), name.uuid == entry.uuid

    best = max(possible, key=fit, default=None)
    ties = [name.text for name in possible if best and fit(name) == fit(best)]
    if len(ties) > 1:
        raise InputError(f"its id {entry.text!r} fits each of {listed(ties)}; write it in full")
    return best


def is_id_name(name: str) -> bool:
    """Whether a column's name, such as `conformer_id`, `MachineID` or `Unnamed: 0`, says that it holds ids."""
    words = re.split(r"[-_\s]+", re.sub(r"(?<=[a-z]{2})I[Dd]$", " id", name).casefold())
    return bool(_ID_NAME.fullmatch(" ".join(words)))
