"""Public data sets by name. `docs/datasets.md` credits their makers."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.rules import one_of
from milgpu.core.schema import Schema
from milgpu.core.targets import MultiLabel
from milgpu.data.assembly import group_rows
from milgpu.data.public.download import local_file
from milgpu.data.synthetic import digits, gaussian, make_bags
from milgpu.runtime.errors import InputError

# SIVAL has photographs of 25 objects, cut into segments (Rahmani, Goldman, Zhang, Krettek and Fritts, MIR 2005).
SIVAL_CLASSES = (
    "ajaxorange", "apple", "banana", "bluescrunge", "candlewithholder", "cardboardbox", "checkeredscarf", "cokecan",
    "dataminingbook", "dirtyrunningshoe", "dirtyworkgloves", "fabricsoftenerbox", "feltflowerrug", "glazedwoodpot",
    "goldmedal", "greenteabox", "juliespot", "largespoon", "rapbook", "smileyfacedoll", "spritecan",
    "stripednotebook", "translucentbowl", "wd40can", "woodrollingpin",
)  # fmt: skip
# The numbers of the classes in SIVAL1.mat to SIVAL8.mat.
_IN_FILES = ((1, 5, 24), (2, 13, 25), (3, 14, 20), (4, 11, 21), (6, 17, 22), (7, 12, 18), (8, 9, 15, 23), (10, 16, 19))
SPECIES = ("BRCR", "WIWR", "PSFL", "RBNU", "DEJU", "OSFL", "HETH", "CBCH", "VATH", "HEWA", "SWTH", "HAFL", "WETA")


@dataclass(frozen=True)
class UciTable:
    """Where one of the five UCI tables of Vanwinckelen et al. is stored, and how it is labelled and split.

    Attributes
    ----------
    files : dict of str to int
        Each file's name, and the number of lines above its rows.
    positive : str
        The label of the positive class, which is the rarer one.
    test_share : float or None
        The share of each class that is held out for testing. None if the last file is the published test set.
    """

    files: dict[str, int]
    positive: str
    test_share: float | None


TABLES = {
    "adult": UciTable({"adult.data": 0, "adult.test": 1}, ">50K", None),
    "diabetes": UciTable({"pima-indians-diabetes.csv": 0}, "1", 0.2),
    "spam": UciTable({"spambase.data": 0}, "1", 0.35),
    "tictactoe": UciTable({"tic-tac-toe.data": 0}, "negative", 0.2),
    "transfusion": UciTable({"transfusion.data": 1}, "1", 0.2),
}
# The paper's configurations of each table: (positive instances in a positive bag, bag size).
_SMALL_BAGS = [(1, 2), (1, 3), (2, 3)]
_LARGE_BAGS = [(1, 4), (2, 4), (1, 5), (2, 5), (1, 10), (2, 10)]
CONFIGURATIONS = {
    "adult": _SMALL_BAGS + _LARGE_BAGS,
    "diabetes": _SMALL_BAGS,
    "spam": _SMALL_BAGS + _LARGE_BAGS,
    "tictactoe": _SMALL_BAGS,
    "transfusion": _SMALL_BAGS,
}


def load_table(table: str) -> tuple[Any, np.ndarray, np.ndarray]:
    """Load the rows of a UCI table.

    Parameters
    ----------
    table : {"adult", "diabetes", "spam", "tictactoe", "transfusion"}

    Returns
    -------
    features : DataFrame of shape (rows, columns)
        The columns are named `f0`, `f1`, and so on. Categories are text.
    is_positive : bool ndarray of shape (rows,)
    file_index : ndarray of shape (rows,)
        The index, into `UciTable.files`, of the file that each row came from.
    """
    import pandas as pd

    one_of(*TABLES).check("table", table)
    parts = [
        pd.read_csv(local_file(f"uci/{name}"), header=None, skiprows=lines_above, skipinitialspace=True)
        for name, lines_above in TABLES[table].files.items()
    ]
    frame = pd.concat(parts, ignore_index=True)
    classes = frame.pop(frame.columns[-1]).astype(str).str.rstrip(".")  # Adult's test rows end in a full stop
    is_positive = classes.eq(TABLES[table].positive).to_numpy()
    file_index = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    return frame.add_prefix("f"), is_positive, file_index


def uci(
    table: str = "diabetes",
    positives: int = 1,
    size: int = 2,
    part: str = "all",
    n_bags: int | None = None,
    random_state: int | None = 0,
) -> Dataset:
    """Build bags from a UCI table with `make_bags`. Categories are one-hot coded.

    Parameters
    ----------
    table : {"adult", "diabetes", "spam", "tictactoe", "transfusion"}, default="diabetes"
    positives : int, default=1
        The number of positive instances in a positive bag.
    size : int, default=2
        The number of instances in every bag.
    part : {"all", "train", "test"}, default="all"
        The rows to use. For one `random_state`, "train" and "test" share no row, and have the same one-hot columns.
    n_bags : int, optional
        An even number. The default is as many as the rows allow.
    random_state : int or None, default=0
        Seeds the split and the bags.

    Returns
    -------
    Dataset
        With bag labels and instance labels. `bags.source_rows` are indices into the whole table.
    """
    import pandas as pd

    one_of("all", "train", "test").check("part", part)
    features, is_positive, file_index = load_table(table)
    test_share = TABLES[table].test_share
    is_test = file_index > 0 if test_share is None else _stratified_mask(is_positive, test_share, random_state)
    rows = np.arange(len(features)) if part == "all" else np.flatnonzero(is_test == (part == "test"))
    x = pd.get_dummies(features, prefix_sep="=").iloc[rows]
    data = make_bags(x, is_positive[rows], positives, size, n_bags=n_bags, random_state=random_state)
    data.bags.source_rows = rows[data.bags.source_rows]
    return data


def _stratified_mask(is_positive: np.ndarray, share: float, random_state: int | None) -> np.ndarray:
    """A mask of a random `share` of each class's rows."""
    rng = np.random.default_rng(random_state)
    mask = np.zeros(len(is_positive), dtype=bool)
    for class_rows in (np.flatnonzero(is_positive), np.flatnonzero(~is_positive)):
        chosen = rng.choice(class_rows, round(share * len(class_rows)), replace=False)
        mask[chosen] = True
    return mask


def sival_bags(positive: int | str = "ajaxorange", negative: int | str = "candlewithholder") -> Dataset:
    """Load one class of SIVAL against another, with bag labels only.

    Parameters
    ----------
    positive, negative : int or str
        Two of the `SIVAL_CLASSES`, by name or by number from 1.

    Returns
    -------
    Dataset
        A bag for each photograph, with the label 1 or 0, and an instance for each segment.
    """
    positive_number, negative_number = _class_numbers(positive, negative)
    rows = np.concatenate([_class_table(positive_number), _class_table(negative_number)])
    bag_ids = [f"{SIVAL_CLASSES[int(number) - 1]}_{int(bag)}" for bag, number in rows[:, [0, -1]]]
    bags = group_rows(rows[:, 1:-1].astype(np.float32), np.array(bag_ids), Schema())
    row_classes = rows[bags.source_rows, -1]
    labels = row_classes[bags.starts] == positive_number
    return Dataset(bags, labels.astype(np.int64))


def sival(positive: int | str = "ajaxorange", negative: int | str = "candlewithholder") -> Dataset:
    """Load one class of SIVAL against another, with the segment labels of Settles, Craven and Ray (NIPS 2007).

    Parameters
    ----------
    positive, negative : int or str
        Two of the `SIVAL_CLASSES`, by name or by number from 1.

    Returns
    -------
    Dataset
        A bag for each photograph, with the label 1 or 0. A segment's label is 1 if it lies on the positive object.
    """
    positive_number, negative_number = _class_numbers(positive, negative)
    positive_name = SIVAL_CLASSES[positive_number - 1]
    negative_name = SIVAL_CLASSES[negative_number - 1]
    variables = _variables("sival/sival.mat")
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


def _number_of(given: int | str, names: Sequence[str], option: str) -> int:
    """The number from 1 of one of some `names`, given that or the name."""
    for number, name in enumerate(names, 1):
        if str(given).lower() in (name.lower(), str(number)):
            return number
    raise InputError(f"{option} must be a number from 1 to {len(names)}, or one of {', '.join(names)}; got {given!r}")


def _class_numbers(positive: int | str, negative: int | str) -> tuple[int, int]:
    first, second = (_number_of(given, SIVAL_CLASSES, "a class of SIVAL") for given in (positive, negative))
    if first == second:
        raise InputError(f"positive and negative are both {SIVAL_CLASSES[first - 1]}; name two classes")
    return first, second


def _class_table(number: int) -> np.ndarray:
    """The segments of one class. A row is the bag's number, the features, and the class's number."""
    file_number = next(file_number for file_number, classes in enumerate(_IN_FILES, 1) if number in classes)
    table = _variables(f"sival-bags/SIVAL{file_number}.mat")["data"]
    return table[table[:, -1] == number]


def _cell_text(cell: np.ndarray) -> str:
    return str(np.ravel(cell)[0]).strip()


def _read(name: str, **options: Any) -> Dataset:
    from milgpu.data.reading import read

    return read(local_file(name), **options)


def _file(name: str) -> Dataset:
    """A file that has no options."""
    return _read(name)


def _variables(name: str) -> dict[str, Any]:
    from milgpu.data.formats.variables import load_mat

    return load_mat(local_file(name))


def _musk1() -> Dataset:
    return _read("musk/clean1.data", names=local_file("musk/clean1.names"))


def _mutagenesis(representation: str = "atoms") -> Dataset:
    one_of("atoms", "bonds", "chains").check("representation", representation)
    data = _file(f"mutagenesis/mutagenesis-{representation}.arff")
    # Isomers have equal bags, but are different molecules, which the published folds part.
    data.bags.schema = data.bags.schema.with_options(without_copies=True)
    return data


def _uci_mi(table: str = "diabetes", positives: int = 1, size: int = 2) -> Dataset:
    one_of(*TABLES).check("table", table)
    if (positives, size) not in CONFIGURATIONS[table]:
        known = ", ".join(f"{count}/{bag_size}" for count, bag_size in CONFIGURATIONS[table])
        raise InputError(f"{table} comes with positives/size of {known}; got {positives}/{size}")
    return _file(f"uci-mi/{table}_{positives}{size}.txt")


def _birds(species: int | str = "BRCR") -> Dataset:
    """One species against the rest, or "all" as several labels. An unannotated segment has an unknown label."""
    chosen = SPECIES if species == "all" else [species]
    numbers = np.array([_number_of(own, SPECIES, "species, unless it is all,") for own in chosen])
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
