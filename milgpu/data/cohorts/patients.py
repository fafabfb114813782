"""Finding the patients, so that folds do not leak them."""

import logging
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.schema import find_name, plain
from milgpu.data.cohorts.splits import holds_parts
from milgpu.data.options import Options
from milgpu.runtime.errors import DataWarning, InputError, listed

log = logging.getLogger(__name__)
# Plain names of columns. A `group` may be the patient, but as well a study's arm.
_GROUP = re.compile(r"group(id)?")
_PATIENT = re.compile(r"(patient|subject)(id|name|number|no|nr|code|barcode)?|caseid|bcrpatientbarcode")
_PERHAPS_PATIENT = re.compile(r"(cases?0?)?submitterid|case(barcode|number|no)|(participant|donor|pat|pt|person)id|mrn")
_PATIENT_IN_BAG_TABLE = re.compile(r"case|participant|donor|pid")  # beside features, these may well be features
# The start of a slide's name that is its patient: in TCGA, CPTAC and CAMELYON17.
_BARCODE = re.compile(r"(TCGA-[A-Z0-9]{2}-[A-Z0-9]{4}|C3[LN]-\d{5}|patient_\d{3}(?=_node))(?![a-z0-9])", re.IGNORECASE)
_BARCODE_STARTS = ("TCGA-", "C3", "PATIENT_")


class Grouping(NamedTuple):
    """The name of the column of groups and its values; or "" and None."""

    column: str
    groups: np.ndarray | None


def group_columns(free: Mapping[int, str], of_bags: bool = False) -> list[int]:
    """The columns that could hold the groups, from their plain names. `of_bags` says that a row is a whole bag."""
    kinds = [_PATIENT, _PERHAPS_PATIENT, _PATIENT_IN_BAG_TABLE] if of_bags else [_PATIENT, _PERHAPS_PATIENT]
    by_kind = ([index for index, name in free.items() if kind.fullmatch(name)] for kind in kinds)
    patients = next(filter(None, by_kind), [])
    return [index for index, name in free.items() if _GROUP.fullmatch(name)] + patients


def one_grouping(columns: Mapping[str, np.ndarray], options: Options) -> Grouping:
    """The first of some columns, each of shape (bags,). All must group the bags alike, unless the bags are new data."""
    known = [find_name(name, columns) for name in (options.group, options.remembered("group")) if name]
    columns = {name: cells for name, cells in columns.items() if name in known or _may_be_groups(name, cells)}
    if not columns:
        return Grouping("", None)
    first, groups = next(iter(columns.items()))
    for others in columns.values():
        pairs = set(zip(groups.tolist(), others.tolist(), strict=True))
        if not len(pairs) == len(set(groups)) == len(set(others)) and options.like is None:
            raise InputError(
                f"each of {listed(columns)} could be the group that folds keep together; name one with group="
            )
    return Grouping(first, groups)


def is_group_name(name: str) -> bool:
    """Whether a column's name leaves no doubt that it groups the bags."""
    return bool(_GROUP.fullmatch(plain(name)) or _PATIENT.fullmatch(plain(name)))


def _may_be_groups(name: str, cells: np.ndarray) -> bool:
    """A column of a less certain name must look the part: `case` may say who is ill, and `donor` whether alive."""
    values = set(cells.tolist())
    if holds_parts(values):
        return False
    if is_group_name(name):
        return True
    if "" in values and len(values) > 3:
        message = f"column {name!r} may be the patient, but has blanks, so the folds ignore it"
        warnings.warn(f"{message}; fill it, or name it under ignore=", DataWarning, stacklevel=2)
    return "" not in values and len(values) > 3


def barcode_patient(name: str) -> str:
    """The patient at the start of a slide's name, as `TCGA-05-4250`, or "" if it shows none."""
    match = _BARCODE.match(re.split(r"[/\\]", name)[-1])
    return match[0].upper() if match else ""


def mind_barcodes(data: Dataset, options: Options) -> None:
    """Where the ids of several bags show one patient, make those the groups, or warn if other groups part them."""
    names = list(map(str, data.bag_ids.tolist()))
    all_names = " ".join(names).upper()  # one search, where most tables have no barcode
    if options.group is not None or not any(start in all_names for start in _BARCODE_STARTS):
        return
    patients = [barcode_patient(name) or name for name in names]
    if len(set(patients)) == len(patients):
        return
    if data.groups is None:
        log.info("took the patients from the barcodes in the ids; group= names a column instead")
        data.groups = np.array(patients)
        return
    first_group: dict[str, str] = {}
    pairs = zip(patients, data.groups.tolist(), strict=True)
    parted = sorted({patient for patient, group in pairs if first_group.setdefault(patient, group) != group})
    if parted:
        message = f"the barcodes put patient {listed(parted)} in several groups, so folds may part a patient's slides"
        warnings.warn(f"{message}; name the patients with group=", DataWarning, stacklevel=2)


def warn_of_missed_patients(columns: Mapping[str, Sequence[str]], labels: Sequence[str]) -> None:
    """Warn of unused columns that look like patients: many values, some on several bags, which then share a label."""
    suspects = []
    for name, cells in columns.items():
        n_values = len(set(cells))
        if "" in cells or not max(len(cells) / 20, 2 * len(set(labels)), 4) < n_values < len(cells):
            continue
        is_named_so = re.search("patient|subject|donor|participant|individual", plain(name))
        share_labels = len(set(zip(cells, labels, strict=True))) == n_values
        if share_labels and (is_named_so or len(cells) - n_values >= 8):  # fewer repeats may agree by chance
            suspects.append(name)
    if suspects:
        message = f"column {listed(suspects)} may be the patient, whom the folds ignore; if so, name it with group="
        warnings.warn(message, DataWarning, stacklevel=2)


def warn_of_shared_patients(data: Dataset) -> None:
    """Warn if a given split has a group both in its test bags and in those that a model learns from."""
    if data.parts is None or data.groups is None:
        return
    for number, parts in enumerate(data.parts.T):
        tested = parts == ("test" if "test" in parts else "val")
        shared = np.intersect1d(data.groups[(parts != "") & ~tested], data.groups[tested])
        if len(shared):
            message = f"split {number} has {_kind_of_group(data)} {listed(shared)} in training and in test"
            warnings.warn(f"{message}, which flatters a model", DataWarning, stacklevel=2)


def _kind_of_group(data: Dataset) -> str:
    return "scaffold" if data.bags.schema.options.get("group") == "scaffold" else "patient"


def warn_of_overlap(training: Dataset, test: Dataset) -> None:
    """Warn if a test set has patients of the training data: by their groups, or else by their barcodes."""
    if training.groups is not None and test.groups is not None:
        shared = set(map(str, training.groups)) & set(map(str, test.groups))
    else:
        ours, theirs = ({barcode_patient(str(name)) for name in data.bag_ids} for data in (training, test))
        shared = (ours & theirs) - {""}
    if shared:
        message = f"{_kind_of_group(test)} {listed(sorted(shared))} is in the training and in the test data"
        warnings.warn(f"{message}, which flatters a model", DataWarning, stacklevel=2)
