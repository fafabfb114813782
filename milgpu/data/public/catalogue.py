"""Public data sets by name. `docs/datasets.md` credits their makers."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.schema import Schema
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
    return _file(f"mutagenesis/mutagenesis-{representation}.arff")


def _uci_mi(table: str = "diabetes", positives: int = 1, size: int = 2) -> Dataset:
    if table not in CONFIGURATIONS:
        raise InputError(f"table must be one of {', '.join(CONFIGURATIONS)}; got {table!r}")
    if (positives, size) not in CONFIGURATIONS[table]:
        known = ", ".join(f"{x}/{y}" for x, y in CONFIGURATIONS[table])
        raise InputError(f"{table} comes with positives/size of {known}; got {positives}/{size}")
    return _file(f"uci-mi/{table}_{positives}{size}.txt")


def _birds(species: int | str = "BRCR") -> Dataset:
    """One species against the rest. A segment that nobody annotated has an unknown label."""
    numbers = {key: number for number, code in enumerate(SPECIES, 1) for key in (code, str(number))}
    if (number := numbers.get(str(species).upper())) is None:
        raise InputError(f"species must be a number from 1 to 13 or one of {', '.join(SPECIES)}; got {species!r}")
    features, segments = (
        np.loadtxt(local_file(f"birds/hja_birdsong_{name}.txt"), delimiter=",", skiprows=1)
        for name in ("features", "instance_labels")
    )
    lines = local_file("birds/hja_birdsong_bag_labels.txt").read_text(encoding="utf-8").splitlines()[1:]
    heard = {bag: str(number) in rest for bag, *rest in (line.split(",") for line in lines)}
    bags = group_rows(features[:, 1:].astype(np.float32), features[:, 0], Schema())
    annotated = segments[bags.source_rows, 1]
    instance_labels = np.where(annotated < 0, np.nan, annotated == number)
    return Dataset(bags, [int(heard[str(bag)]) for bag in bags.ids], instance_labels=instance_labels)


CATALOGUE: dict[str, Callable[..., Dataset]] = {
    "digits": digits,
    "gaussian": gaussian,
    "musk1": _musk1,
    "musk2": partial(_file, "musk/musk2_cells.mat"),
    **{name: partial(_file, f"corel-animals/{name}_100x100_matlab.mat") for name in ("elephant", "fox", "tiger")},
    "mutagenesis": _mutagenesis,
    "birds": _birds,
    "hockey": partial(_file, "newsgroups/rec_sport_hockey.txt"),
    "sival_bags": sival_bags,
    "sival": sival,
    "uci_mi": _uci_mi,
    "uci": uci,
}


def fetch(name: str, **options: Any) -> Dataset:
    """A public data set, downloaded to `MILGPU_DATA` on first use. `docs/datasets.md` lists the names and options."""
    if name not in CATALOGUE:
        raise InputError(f"there is no data set {name!r}; the catalogue has {', '.join(CATALOGUE)}")
    known = inspect.signature(CATALOGUE[name]).parameters
    if unknown := [option for option in options if option not in known]:
        raise InputError(f"{name} has no option {unknown[0]!r}; it has {', '.join(known) or 'none'}")
    return CATALOGUE[name](**options)
