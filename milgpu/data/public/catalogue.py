"""Public data sets by name. `docs/datasets.md` credits their makers."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.schema import Schema
from milgpu.core.targets import MultiLabel
from milgpu.data.assembly import group_rows
from milgpu.data.public.download import local_file
from milgpu.data.public.sival import sival, sival_bags
from milgpu.data.public.uci import CONFIGURATIONS, uci
from milgpu.data.reading import read
from milgpu.data.synthetic.gaussian import gaussian
from milgpu.data.synthetic.generators import digits
from milgpu.runtime.errors import InputError

SPECIES = ("BRCR", "WIWR", "PSFL", "RBNU", "DEJU", "OSFL", "HETH", "CBCH", "VATH", "HEWA", "SWTH", "HAFL", "WETA")


def _file(name: str) -> Dataset:
    return read(local_file(name))


def _musk1() -> Dataset:
    return read(local_file("musk/clean1.data"), names=local_file("musk/clean1.names"))


def _mutagenesis(representation: str = "atoms") -> Dataset:
    if representation not in ("atoms", "bonds", "chains"):
        raise InputError(f"representation must be atoms, bonds or chains; got {representation!r}")
    data = _file(f"mutagenesis/mutagenesis-{representation}.arff")
    # Isomers have equal bags, but are different molecules, which the published folds part.
    data.bags.schema = data.bags.schema.with_options(without_copies=True)
    return data


def _uci_mi(table: str = "diabetes", positives: int = 1, size: int = 2) -> Dataset:
    if table not in CONFIGURATIONS:
        raise InputError(f"table must be one of {', '.join(CONFIGURATIONS)}; got {table!r}")
    if (positives, size) not in CONFIGURATIONS[table]:
        known = ", ".join(f"{count}/{bag_size}" for count, bag_size in CONFIGURATIONS[table])
        raise InputError(f"{table} comes with positives/size of {known}; got {positives}/{size}")
    return _file(f"uci-mi/{table}_{positives}{size}.txt")


def _birds(species: int | str = "BRCR") -> Dataset:
    """One species against the rest, or "all" as several labels. An unannotated segment has an unknown label."""
    numbers = np.arange(1, len(SPECIES) + 1) if species == "all" else np.array([_species_number(species)])
    # In all three files, a row begins with the id of a recording, which is a bag.
    features = np.loadtxt(local_file("birds/hja_birdsong_features.txt"), delimiter=",", skiprows=1)
    annotations = np.loadtxt(local_file("birds/hja_birdsong_instance_labels.txt"), delimiter=",", skiprows=1)
    label_lines = local_file("birds/hja_birdsong_bag_labels.txt").read_text(encoding="utf-8").splitlines()
    is_heard = {}
    for line in label_lines[1:]:
        recording, *species_heard = line.split(",")
        is_heard[recording] = np.isin(numbers, list(map(int, species_heard)))

    bags = group_rows(features[:, 1:].astype(np.float32), features[:, 0], Schema())
    labels = np.array([is_heard[str(recording)] for recording in bags.ids], np.int64)
    segment_species = annotations[bags.source_rows, 1:]
    instance_labels = np.where(segment_species < 0, np.nan, segment_species == numbers)
    if species != "all":
        return Dataset(bags, labels, instance_labels=instance_labels[:, 0])
    bags.schema = Schema().with_options(label_columns=list(SPECIES))
    return Dataset(bags, labels, instance_labels=instance_labels, target=MultiLabel.name)


def _species_number(species: int | str) -> int:
    """A species' number from 1, given that or its code."""
    for number, code in enumerate(SPECIES, 1):
        if str(species).upper() in (code, str(number)):
            return number
    raise InputError(f"species must be a number from 1 to 13, all, or one of {', '.join(SPECIES)}; got {species!r}")


CATALOGUE: dict[str, Callable[..., Dataset]] = {
    "digits": digits,
    "gaussian": gaussian,
    "musk1": _musk1,
    "musk2": partial(_file, "musk/musk2_cells.mat"),
    "elephant": partial(_file, "corel-animals/elephant_100x100_matlab.mat"),
    "fox": partial(_file, "corel-animals/fox_100x100_matlab.mat"),
    "tiger": partial(_file, "corel-animals/tiger_100x100_matlab.mat"),
    "mutagenesis": _mutagenesis,
    "birds": _birds,
    "hockey": partial(_file, "newsgroups/rec_sport_hockey.txt"),
    "sival_bags": sival_bags,
    "sival": sival,
    "uci_mi": _uci_mi,
    "uci": uci,
}


def fetch(name: str, **options: Any) -> Dataset:
    """Load a public data set by name.

    Its files are downloaded on first use into the folder `MILGPU_DATA`, or else the user's cache folder.
    `docs/datasets.md` describes each data set and credits its makers.

    Parameters
    ----------
    name : str
        One of "musk1", "musk2", "elephant", "fox", "tiger", "mutagenesis", "birds", "hockey", "sival_bags", "sival",
        "uci_mi" and "uci"; or "digits" or "gaussian", which need no download.
    **options
        The data set's own options:

        - "mutagenesis": `representation`
        - "birds": `species`
        - "sival_bags" and "sival": `positive`, `negative`
        - "uci_mi": `table`, `positives`, `size`
        - "uci": `table`, `positives`, `size`, `part`, `n_bags`, `random_state`
        - "digits": `digit`, `positives`, `size`, `random_state`
        - "gaussian": `gamma`, `noise`, `n_bags`, `size`, `random_state`

    Returns
    -------
    Dataset

    Examples
    --------
    >>> len(fetch("digits"))
    178
    """
    if name not in CATALOGUE:
        raise InputError(f"there is no data set {name!r}; the catalogue has {', '.join(CATALOGUE)}")
    loader = CATALOGUE[name]
    known = inspect.signature(loader).parameters
    for option in options:
        if option not in known:
            raise InputError(f"{name} has no option {option!r}; it has {', '.join(known) or 'none'}")
    return loader(**options)
