"""Finding the patients, so that folds do not leak them."""

import logging
import re
import warnings
from collections.abc import Mapping

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.schema import find_name, plain
from milgpu.core.ties import connected
from milgpu.data.assembly import is_missing_label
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
_NOBODY = {"", "na", "n/a", "nan", "null", "none", "unknown", "unk", "missing", "notknown", "unspecified"}
FEW = 3  # a column with no more values than this holds a study's arms, or a sex, and no patients


def group_columns(free: Mapping[int, str], of_bags: bool = False) -> list[int]:
    """The columns that could hold the groups, from their plain names. `of_bags` says that a row is a whole bag."""
    kinds = [_PATIENT, _PERHAPS_PATIENT, _PATIENT_IN_BAG_TABLE] if of_bags else [_PATIENT, _PERHAPS_PATIENT]
    by_kind = ([index for index, name in free.items() if kind.fullmatch(name)] for kind in kinds)
    patients = next(filter(None, by_kind), [])
    return [index for index, name in free.items() if _GROUP.fullmatch(name)] + patients


def one_grouping(columns: Mapping[str, np.ndarray], options: Options) -> tuple[str, np.ndarray | None]:
    """The name and the cells of the first column of groups. All must group the bags alike, but in new data."""
    known = [find_name(name, columns) for name in (options.group, options.remembered("group")) if name]
    columns = {name: cells for name, cells in columns.items() if name in known or _may_be_groups(name, cells)}
    if not columns:
        return "", None
    first, groups = next(iter(columns.items()))
    for others in columns.values():
        pairs = set(zip(groups.tolist(), others.tolist(), strict=True))
        if not len(pairs) == len(set(groups)) == len(set(others)) and options.like is None:
            raise InputError(
                f"each of {listed(columns)} could be the group that folds keep together; name one with group="
            )
    return first, groups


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
    return len(values - {""}) > FEW


def without_placeholders(cells: np.ndarray) -> np.ndarray:
    """A column of patients, with a blank for each text such as `NA` or `unknown`, which names nobody."""
    nobody = [text for text in set(cells.tolist()) if is_missing_label(text) or plain(text) in _NOBODY]
    return np.where(np.isin(cells, nobody), "", cells)


def completed(column: str, groups: np.ndarray, ids: np.ndarray, options: Options) -> np.ndarray:
    """The groups, in which a bag without one stands alone. That is an error if the column is surely the patient's."""
    is_blank = groups == ""
    if not is_blank.any():
        return groups
    fault = f"bag {listed(ids[is_blank])} has no patient or group in {column or 'its split table'!r}"
    fix = "fill that column, in which NA, none, unknown and the like count as blank"
    if options.merge_groups:
        raise InputError(f"{fault}, so it cannot be merged; {fix}")
    if options.like is None and (options.group or is_group_name(column)):
        raise InputError(f"{fault}, so its folds could leak; {fix}")
    if options.like is None:
        warnings.warn(f"{fault}, and counts as a patient of its own", DataWarning, stacklevel=2)
    return np.where(is_blank, np.char.add("patient of ", ids.astype(str)), groups)


def barcode_patient(name: str) -> str:
    """The patient at the start of a slide's name, as `TCGA-05-4250`, or "" if it shows none."""
    match = _BARCODE.match(re.split(r"[/\\]", name)[-1])
    return match[0].upper() if match else ""


def with_barcode_patients(data: Dataset, options: Options) -> None:
    """Make the patients that the bags' ids show the groups, or join them with the groups that a column gave."""
    names = list(map(str, data.bag_ids.tolist()))
    all_names = " ".join(names).upper()  # one search, where most tables have no barcode
    if options.group is not None or not any(start in all_names for start in _BARCODE_STARTS):
        return
    patients = np.array([barcode_patient(name) or name for name in names])
    n_patients = len(set(patients.tolist()))
    if data.groups is None:
        if n_patients < len(names):
            log.info("took the patients from the barcodes in the ids; group= names a column instead")
            data.groups = patients
        return
    first = connected([data.groups, patients])
    n_joined = len(set(first.tolist()))
    are_parted = n_joined < len(set(data.groups.tolist()))
    is_an_arm = n_joined <= FEW < n_patients and all(map(barcode_patient, names))
    if is_an_arm or (
        are_parted and (options.merge_groups or n_joined <= FEW or 2 * np.bincount(first).max() > len(names))
    ):
        log.info("took the patients from the barcodes in the ids, and not from a column; group= names the column")
        data.groups = patients
    elif are_parted:
        log.info("joined the groups that share a patient, as the barcodes in the ids show")
        data.groups = data.groups[first]
