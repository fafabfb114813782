"""SIVAL: photographs of 25 objects, cut into segments (Rahmani, Goldman, Zhang, Krettek and Fritts, MIR 2005)."""

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.schema import Schema
from milgpu.data.assembly import group_rows
from milgpu.data.formats.matlab import load
from milgpu.data.public.download import local_file
from milgpu.runtime.errors import InputError

CLASSES = (
    "ajaxorange", "apple", "banana", "bluescrunge", "candlewithholder", "cardboardbox", "checkeredscarf", "cokecan",
    "dataminingbook", "dirtyrunningshoe", "dirtyworkgloves", "fabricsoftenerbox", "feltflowerrug", "glazedwoodpot",
    "goldmedal", "greenteabox", "juliespot", "largespoon", "rapbook", "smileyfacedoll", "spritecan",
    "stripednotebook", "translucentbowl", "wd40can", "woodrollingpin",
)  # fmt: skip
_FILES = ((1, 5, 24), (2, 13, 25), (3, 14, 20), (4, 11, 21), (6, 17, 22), (7, 12, 18), (8, 9, 15, 23), (10, 16, 19))


def _pair(positive: int | str, negative: int | str) -> tuple[int, int]:
    """Class numbers from 1, given those or names."""
    numbers = {key: number for number, name in enumerate(CLASSES, 1) for key in (name, str(number))}
    for given in (positive, negative):
        if str(given).lower() not in numbers:
            raise InputError(f"SIVAL has no class {given!r}; give a number from 1 to 25 or one of {', '.join(CLASSES)}")
    first, second = numbers[str(positive).lower()], numbers[str(negative).lower()]
    if first == second:
        raise InputError(f"positive and negative are both {CLASSES[first - 1]}; name two classes")
    return first, second


def sival_bags(positive: int | str = "ajaxorange", negative: int | str = "candlewithholder") -> Dataset:
    """One class against another, with bag labels only."""
    pair, parts, ids = _pair(positive, negative), [], []
    for number in pair:
        file = next(place for place, classes in enumerate(_FILES, 1) if number in classes)
        table = load(local_file(f"sival-bags/SIVAL{file}.mat"))["data"]
        parts.append(table[table[:, -1] == number])
        ids += [f"{CLASSES[number - 1]}_{int(bag)}" for bag in parts[-1][:, 0]]
    rows = np.concatenate(parts)
    bags = group_rows(rows[:, 1:-1].astype(np.float32), np.array(ids), Schema())
    return Dataset(bags, (rows[bags.source_rows, -1][bags.starts] == pair[0]).astype(np.int64))


def sival(positive: int | str = "ajaxorange", negative: int | str = "candlewithholder") -> Dataset:
    """One class against another, with the segment labels of Settles, Craven and Ray (NIPS 2007)."""
    pair, variables = _pair(positive, negative), load(local_file("sival/sival.mat"))
    names = [str(np.ravel(name)[0]).strip() for name in variables["class_names"].ravel()]
    images = np.array([str(np.ravel(row[0])[0]).strip() for row in variables["instance_ids"]])
    shown = np.array([image.lower().split("_")[-2] for image in images])  # as in fluor1_AjaxOrange_078
    wanted = CLASSES[pair[0] - 1]
    rows = np.flatnonzero(np.isin(shown, [CLASSES[number - 1] for number in pair]))
    bags = group_rows(variables["X"][rows].astype(np.float32), images[rows], Schema())
    bags.source_rows = rows = rows[bags.source_rows]
    on_object = variables["y"].ravel()[rows] == names.index(wanted) + 1
    labels = shown[rows[bags.starts]] == wanted
    return Dataset(bags, labels.astype(np.int64), instance_labels=on_object.astype(np.int64))
