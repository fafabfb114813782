"""Given splits in a table's columns: as words, as flags or as the numbers of folds."""

import logging
import re
from collections.abc import Collection, Iterable

import numpy as np

from milgpu.core.labels import as_number
from milgpu.core.schema import plain
from milgpu.data.assembly import Cells
from milgpu.data.numbers import MISSING
from milgpu.runtime.errors import InputError, listed

log = logging.getLogger(__name__)
PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "tune", "tuning"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
MOST_FOLDS = 50
_PART = re.compile(rf"(?:is|in)?({'|'.join(PARTS)})(?:set)?")
_SPLIT_NAME = re.compile(r"(data|cv|k|traintest)?(split|fold|partition|subset|set|part|phase)(s|id|name)?\d*|traintest")
_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "x", "wahr", "vrai", 1.0), True),
    **dict.fromkeys(("false", "f", "no", "n", "", "falsch", "faux", 0.0), False),
}


def part_named(text: str) -> str:
    """The part that a word such as `Training`, `is_test` or `dev` names, or ""."""
    match = _PART.fullmatch(plain(text))
    return PARTS[match[1]] if match else ""


def is_split_name(name: str) -> bool:
    """Whether a column of this name may hold a split, or flag one part."""
    return bool(_SPLIT_NAME.fullmatch(plain(name)) or part_named(name))


def holds_parts(texts: Iterable[str]) -> bool:
    """Whether a column's distinct texts are the training part and some other, whatever its name."""
    filled = [text for text in texts if text not in MISSING]
    parts = set(map(part_named, filled)) if all(map(part_named, filled)) else set()
    return "train" in parts and len(parts) > 1


def as_flags(cells: np.ndarray) -> np.ndarray | None:
    """Texts as a mask, however yes and no are written; None if they are not flags."""
    texts, codes = np.unique(cells, return_inverse=True)
    keys = ["" if text in MISSING else text.casefold() for text in texts.tolist()]
    flags = [_FLAGS.get(key, _FLAGS.get(as_number(key.replace(",", ".")))) for key in keys]
    return None if None in flags else np.array(flags, bool)[codes]


def read_splits(columns: Cells, is_named: bool, meant: Collection[str] = ()) -> tuple[list[np.ndarray], list[str]]:
    """Find the splits in some columns. A column that holds one, but cannot be read, is an error.

    Parameters
    ----------
    columns : dict of str to ndarray of shape (rows,)
        The texts of each column.
    is_named : bool
        Whether the user has said that they hold splits. Else only their names suggest it.
    meant : collection of str, optional
        The columns that can hardly be anything else, so that they are read or refused whatever they hold.

    Returns
    -------
    parts : list of ndarray of shape (rows,)
        For each split, each row's part: "train", "val", "test" or "".
    used : list of str
        The columns that told them.
    """
    in_order = sorted(columns, key=lambda name: (len(name), name))
    all_flags = {name: mask for name in in_order if (mask := as_flags(columns[name])) is not None}
    flags = {name: mask for name, mask in all_flags.items() if part_named(name)}
    numbered = {name: mask for name, mask in all_flags.items() if re.fullmatch(r".*(fold|split)\d+", plain(name))}
    flagged = set(map(part_named, flags))
    found = {}
    is_held_out = flagged == {"test"} and "test" not in map(plain, flags)  # `is_test`; a bare `test` may be a lab's
    if flags and (is_named or is_held_out or ("train" in flagged and len(flagged) > 1)):
        found[tuple(flags)] = [_from_flags(flags)]
    elif flags:
        log.info("column %s alone is not taken for a split; split= would take it", listed(flags))
    if numbered:
        found[tuple(numbered)] = _from_numbered_flags(numbered)
    for name in [name for name in in_order if name not in flags and name not in numbered]:
        parts = _from_column(name, columns[name], is_named or name in meant, is_named)
        if parts is not None:
            found[(name,)] = parts
    used = [name for names in found for name in names]
    # A column that says "train" throughout, as in a file of training data, splits nothing.
    found = {names: parts for names, parts in found.items() if is_named or len(set(parts[0].tolist())) > 1}
    if not is_named and len({re.sub(r"\d", "", names[0]) for names in found}) > 1:
        raise InputError(f"each of {listed(names[0] for names in found)} could be the split; name one with split=")
    if found:
        log.info("took %s as the split", listed(name for names in found for name in names))
    return [one for parts in found.values() for one in parts], used


def _from_numbered_flags(flags: dict[str, np.ndarray]) -> list[np.ndarray]:
    """A split for each of `fold_0`, `fold_1`, ... The value that a row has in only one of them marks the test."""
    masks = np.array(list(flags.values()))
    for tested in (masks, ~masks):
        times = tested.sum(0)
        if len(masks) > 1 and (times <= 1).all() and (len(masks) > 2 or times.all()):
            return list(np.where(tested, "test", "train"))
    raise InputError(
        f"the flags in {listed(flags)} may mark the training or the test bags; write train and test there, "
        "or name the columns under ignore="
    )


def _from_flags(flags: dict[str, np.ndarray]) -> np.ndarray:
    """With flags of one part only, the other rows are the test, or else the training."""
    counts = np.sum(list(flags.values()), 0)
    if (counts > 1).any():
        raise InputError(f"a row is flagged in two of {listed(flags)}; keep one, or name them under ignore=")
    named = set(map(part_named, flags))
    others = "train" if "train" not in named else "test" if named == {"train"} else ""
    return np.select(list(flags.values()), list(map(part_named, flags)), others)


def _from_column(name: str, cells: np.ndarray, is_meant: bool, is_named: bool) -> list[np.ndarray] | None:
    """The splits in one column; None if it has none and is not meant to."""
    texts, codes = np.unique(cells, return_inverse=True)
    filled = [text for text in texts.tolist() if text not in MISSING]
    unknown = [text for text in filled if not part_named(text)]
    are_measurements = any(as_number(text) is not None and "." in text.removesuffix(".0") for text in filled)
    if not filled or (len(unknown) == len(filled) and not is_meant) or (are_measurements and not is_named):
        return None
    if not unknown:
        return [np.array([part_named(text) for text in texts.tolist()])[codes]]
    # Two or three numbers could as well stand for the parts of one split.
    is_called_so = "fold" in plain(name) and not name[-1].isdigit()
    are_folds = len(unknown) == len(filled) and (is_called_so or len(filled) > 3)
    is_countable = 1 < len(filled) <= MOST_FOLDS and not any(text.startswith("-") for text in filled)
    if are_folds and is_countable and (is_named or all(re.fullmatch(r"\D*\d+(\.0)?", text) for text in filled)):
        in_split = np.isin(cells, filled)
        folds = sorted(filled, key=lambda text: (len(text), text))
        return [np.select([cells == fold, in_split], ["test", "train"], "") for fold in folds]
    raise InputError(
        f"column {name!r} looks like a split, but {listed(unknown)} is none of train, val and test; "
        "write one of those or a blank there, or name the column under ignore="
    )
