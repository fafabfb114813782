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
# The numbers of the classes in SIVAL1.mat to SIVAL8.mat.
_FILES = ((1, 5, 24), (2, 13, 25), (3, 14, 20), (4, 11, 21), (6, 17, 22), (7, 12, 18), (8, 9, 15, 23), (10, 16, 19))


def sival_bags(positive: int | str = "ajaxorange", negative: int | str = "candlewithholder") -> Dataset:
    """Load one class of SIVAL against another, with bag labels only.

    Parameters
    ----------
    positive, negative : int or str
        Two of the `CLASSES`, by name or by number from 1.

    Returns
    -------
    Dataset
        A bag for each photograph, with the label 1 or 0, and an instance for each segment.
    """
    positive_number, negative_number = _class_numbers(positive, negative)
    tables = []
    bag_ids = []
    for number in (positive_number, negative_number):
        table = _class_table(number)
        tables.append(table)
        bag_ids += [f"{CLASSES[number - 1]}_{int(bag)}" for bag in table[:, 0]]
    rows = np.concatenate(tables)
    bags = group_rows(rows[:, 1:-1].astype(np.float32), np.array(bag_ids), Schema())
    row_classes = rows[bags.source_rows, -1]
    labels = row_classes[bags.starts] == positive_number
    return Dataset(bags, labels.astype(np.int64))


def sival(positive: int | str = "ajaxorange", negative: int | str = "candlewithholder") -> Dataset:
    """Load one class of SIVAL against another, with the segment labels of Settles, Craven and Ray (NIPS 2007).

    Parameters
    ----------
    positive, negative : int or str
        Two of the `CLASSES`, by name or by number from 1.

    Returns
    -------
    Dataset
        A bag for each photograph, with the label 1 or 0. A segment's label is 1 if it lies on the positive object.
    """
    positive_number, negative_number = _class_numbers(positive, negative)
    positive_name = CLASSES[positive_number - 1]
    negative_name = CLASSES[negative_number - 1]
    variables = load(local_file("sival/sival.mat"))
    class_names = [_cell_text(cell) for cell in variables["class_names"].ravel()]
    row_images = np.array([_cell_text(row[0]) for row in variables["instance_ids"]])
    row_classes = np.array([image.lower().split("_")[-2] for image in row_images])  # as in fluor1_AjaxOrange_078

    rows = np.flatnonzero(np.isin(row_classes, [positive_name, negative_name]))
    bags = group_rows(variables["X"][rows].astype(np.float32), row_images[rows], Schema())
    rows = rows[bags.source_rows]  # in the order of the bags
    bags.source_rows = rows
    labels = row_classes[rows[bags.starts]] == positive_name
    on_object = variables["y"].ravel()[rows] == class_names.index(positive_name) + 1
    return Dataset(bags, labels.astype(np.int64), instance_labels=on_object.astype(np.int64))


def _class_numbers(positive: int | str, negative: int | str) -> tuple[int, int]:
    positive_number = _class_number(positive)
    negative_number = _class_number(negative)
    if positive_number == negative_number:
        raise InputError(f"positive and negative are both {CLASSES[positive_number - 1]}; name two classes")
    return positive_number, negative_number


def _class_number(given: int | str) -> int:
    """A class's number from 1, given that or its name."""
    for number, name in enumerate(CLASSES, 1):
        if str(given).lower() in (name, str(number)):
            return number
    raise InputError(f"SIVAL has no class {given!r}; give a number from 1 to 25 or one of {', '.join(CLASSES)}")


def _class_table(number: int) -> np.ndarray:
    """The segments of one class. A row is the bag's number, the features, and the class's number."""
    file_number = next(file_number for file_number, classes in enumerate(_FILES, 1) if number in classes)
    table = load(local_file(f"sival-bags/SIVAL{file_number}.mat"))["data"]
    return table[table[:, -1] == number]


def _cell_text(cell: np.ndarray) -> str:
    return str(np.ravel(cell)[0]).strip()
