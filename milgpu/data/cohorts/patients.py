"""Finding the patients, so that folds do not leak them.

They may be in a column of a usual name, in the bags' barcodes, or in a column such as `machine_id` that ties bags
together although no option says so.
"""

import logging
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.labels import as_number
from milgpu.core.metrics import spearman
from milgpu.core.schema import plain
from milgpu.core.targets import target_kind
from milgpu.core.ties import FEWEST_GROUPS, connected, first_equal, same_groups, same_names
from milgpu.data.assembly import is_missing_label
from milgpu.data.cohorts.given_splits import holds_parts
from milgpu.data.cohorts.ids import is_id_name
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
_PERSON = re.compile("patient|subject|donor|participant|individual", re.IGNORECASE)
_PENDING = "bag_columns"  # the schema's option that holds the columns until the labels and the patients are known
SAME_RANKS = 0.99  # Spearman's correlation
FEWEST_REPEATS = 8  # fewer bags may agree with their namesakes on a label by chance


def group_columns(free: Mapping[int, str], of_bags: bool = False) -> list[int]:
    """The columns that could hold the groups, from their plain names. `of_bags` says that a row is a whole bag."""
    kinds = [_PATIENT, _PERHAPS_PATIENT, _PATIENT_IN_BAG_TABLE] if of_bags else [_PATIENT, _PERHAPS_PATIENT]
    by_kind = ([index for index, name in free.items() if kind.fullmatch(name)] for kind in kinds)
    patients = next(filter(None, by_kind), [])
    return [index for index, name in free.items() if _GROUP.fullmatch(name)] + patients


def is_group_name(name: str) -> bool:
    """Whether a column's name leaves no doubt that it groups the bags."""
    return bool(_GROUP.fullmatch(plain(name)) or _PATIENT.fullmatch(plain(name)))


def may_be_groups(name: str, cells: np.ndarray) -> bool:
    """A column of a less certain name must look the part: `case` may say who is ill, and `donor` whether alive."""
    values = set(cells.tolist())
    return not holds_parts(values) and (is_group_name(name) or len(values - {""}) > FEW)


def without_placeholders(cells: np.ndarray) -> np.ndarray:
    """A column of patients, with a blank for each text such as `NA` or `unknown`, which names nobody."""
    nobody = [text for text in set(cells.tolist()) if is_missing_label(text) or plain(text) in _NOBODY]
    return np.where(np.isin(cells, nobody), "", cells)


def fill_missing_groups(column: str, groups: np.ndarray, ids: np.ndarray, options: Options) -> np.ndarray:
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


def infer_patient_groups(data: Dataset, options: Options) -> None:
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


def with_bag_columns(data: Dataset, columns: Mapping[str, np.ndarray], ids: np.ndarray) -> None:
    """Keep for `join_related_groups` some columns that are no features. Each has a text for each of the bags `ids`."""
    if columns:
        by_id = {name: dict(zip(ids.tolist(), cells.tolist(), strict=True)) for name, cells in columns.items()}
        schema = data.bags.schema
        data.bags.schema = schema.with_options(**{_PENDING: schema.options.get(_PENDING, {}) | by_id})


def join_related_groups(data: Dataset, options: Options) -> None:
    """Join the groups that are one name spelt in two ways, and those that share a value in a column of ids.

    A column is passed over if it would leave too few groups for folds, as a site's or a sex's would.
    """
    remembered = dict(data.bags.schema.options)
    columns = remembered.pop(_PENDING, {})
    if data.groups is not None:
        data.groups = data.groups[same_groups(data.bags, data.groups)]
    if columns and options.group is None:
        _join_columns(data, columns, remembered)
    if not options.allow_overlap:
        _join_structures(data)
    data.bags.schema = replace(data.bags.schema, options=remembered)


def _join_structures(data: Dataset) -> None:
    """Join the groups that hold one compound. A few large ones stay apart, and a fold then trains without repeats."""
    if data.groups is None or data.structures is None:
        return
    joined = connected([data.groups, data.structures])
    n_joined, n_groups, n_structures = (len(np.unique(own)) for own in (joined, data.groups, data.structures))
    if min(FEWEST_GROUPS, n_groups, n_structures) <= n_joined < n_groups:
        data.groups = data.groups[joined]


def _join_columns(data: Dataset, columns: dict[str, dict[Any, str]], remembered: dict[str, Any]) -> None:
    """Join the columns one by one: first those that the labels go by, then the finest. `remembered` notes them.

    A loose one, which the labels do not go by and which names no person, has no say against a given split.
    """
    ids = (data.bag_ids if data.source_bags is None else data.source_bags[data.bags.starts]).tolist()
    candidates = []
    for name, by_id in columns.items():
        cells = without_placeholders(np.array([by_id.get(bag, "") for bag in ids]))
        names = np.where(cells == "", np.char.add(f"{name} of ", data.bag_ids.astype(str)), cells)
        first = same_names(names)
        is_named_so = bool(_PERSON.search(name))
        is_like_patients = data.groups is None and behaves_like_patients(first, data, is_named_so)
        if is_id_name(name) or (is_like_patients and (is_named_so or not _are_amounts(cells, data))):
            candidates.append((not _labels_depend_on(first, data), -len(np.unique(first)), name, names[first]))
    given = np.char.add("patient of ", data.bag_ids.astype(str)) if data.groups is None else data.groups
    for is_apart_from_labels, _, name, names in sorted(candidates, key=lambda candidate: candidate[:3]):
        is_loose = is_apart_from_labels and not _PERSON.search(name)
        if is_loose and data.parts is not None:
            continue
        before = np.arange(len(data)) if data.groups is None else first_equal(data.groups)
        joined = connected([before, names])
        if len(np.unique(joined)) == len(np.unique(before)):
            continue
        if not _leaves_enough_groups(joined, before, data):
            log.info("column %r is no feature, and would leave too few groups for folds; group= takes it", name)
            continue
        log.info("bags with the same %r stay in one fold; group= names another column, and ignore= turns it down", name)
        if data.groups is None and is_id_name(name):
            remembered["group"] = name  # so that a test set's are read too
            remembered["ignore"] = [other for other in remembered.get("ignore", ()) if other != name]
        remembered["inferred_groups"] = True
        remembered["loose_groups"] = is_loose and remembered.get("loose_groups", True)
        data.groups = (names if data.groups is None else data.groups)[joined]
        data.given_groups = given


def _are_amounts(cells: np.ndarray, data: Dataset) -> bool:
    """Whether a column holds fractions, or restates labels that are amounts. Equal values then tie no bags."""
    numbers = np.array([as_number(text.replace(",", ".")) for text in cells.tolist()], np.float64)
    known = ~np.isnan(numbers)
    if not known[cells != ""].all():
        return False
    if (numbers[known] % 1).any():
        return True
    assert data.labels is not None
    return _has_amounts(data) and abs(spearman(data.labels[known], numbers[known])) > SAME_RANKS


def behaves_like_patients(values: np.ndarray, data: Dataset, is_named_so: bool = False) -> bool:
    """Whether a value for each bag takes many values, some on several bags, which then share their label."""
    counts = np.unique(values, return_counts=True)[1]
    n_values = len(counts)
    if data.labels is None or n_values == len(data) or 4 * counts.max() > len(data):
        return False
    first = first_equal(values)
    codes = _label_codes(data)
    # Fewer values may be the subtypes of the classes.
    fewest = max(min(len(data) / 20, 2 * FEWEST_GROUPS), 2 * codes.max() + 3 if data.has_classes else 0)
    if n_values < fewest or (codes[first] != codes).any():
        return False
    return is_named_so or (n_values >= FEWEST_GROUPS and _labels_depend_on(first, data))


def _labels_depend_on(first: np.ndarray, data: Dataset) -> bool:
    """Whether nearly every bag has the label of the first bag of its group, where chance would not give it that."""
    if data.labels is None:
        return False
    codes = (data.labels > np.median(data.labels)).astype(int) if _has_amounts(data) else _label_codes(data)
    repeats = first != np.arange(len(first))
    n_repeats = np.count_nonzero(repeats)
    chance = np.square(np.bincount(codes) / len(codes)).sum()  # that two bags agree
    n_differing = np.count_nonzero(codes[first] != codes)
    expected = n_repeats * (1 - chance)
    return bool(n_repeats >= FEWEST_REPEATS and expected >= FEWEST_REPEATS / 2 and n_differing <= expected / 4)


def _leaves_enough_groups(first: np.ndarray, before: np.ndarray, data: Dataset) -> bool:
    """Whether joined groups leave room for the usual ten folds, or are needed since the labels go by them."""
    counts = np.bincount(first)
    n_groups = np.count_nonzero(counts)
    classes = _label_codes(data) if data.has_classes else np.zeros(len(data), int)
    of_class, of_class_before = (
        np.bincount(np.unique(np.column_stack([classes, groups]), axis=0)[:, 0]) for groups in (first, before)
    )
    if 2 * counts.max() > len(data) or n_groups <= FEW or (of_class < np.minimum(of_class_before, 2)).any():
        return False
    leaves_room = (of_class >= np.minimum(of_class_before, FEWEST_GROUPS)).all()
    n_before = len(np.unique(before))
    if data.groups is not None and n_groups < n_before / 10:  # beside patients, a hospital asks another question
        return bool(leaves_room) and _labels_depend_on(first, data)
    return bool(leaves_room or n_groups >= min(2 * FEWEST_GROUPS, n_before / 3) or _labels_depend_on(first, data))


def _has_amounts(data: Dataset) -> bool:
    are_numbers = data.labels is not None and data.labels.dtype.kind in "iuf"
    return are_numbers and target_kind(data.bags.schema.target).has_amounts


def _label_codes(data: Dataset) -> np.ndarray:
    """A number from 0 for each distinct label, of whatever kind."""
    assert data.labels is not None
    return np.unique(list(map(repr, data.labels.tolist())), return_inverse=True)[1]
