"""What a source says about its bags. It travels with them into a model, which matches new data against it."""

import unicodedata
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from milgpu.runtime.errors import DataWarning, InputError, listed

IMPUTATIONS = ("mean", "median")


@dataclass(frozen=True)
class Schema:
    """
    Attributes
    ----------
    names : one for each feature, if known. The one-hot features of a text column are named `column=level`.
    levels : the levels of each text column.
    impute : "mean" or "median". Features may then be NaN, and a learner fills them from its training bags.
    positive : the label of the positive class, if the source was told.
    options : the reader's options that would read a like file in the same way.
    """

    names: tuple[str, ...] | None = None
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    impute: str | None = None
    positive: Any = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.impute is not None and self.impute not in IMPUTATIONS:
            raise InputError(f"impute must be {' or '.join(IMPUTATIONS)}, got {self.impute!r}")

    def features(self) -> dict[str, dict[str | None, int]]:
        """Where each column's features lie: by level for a text column, under None for a numeric one."""
        one_hot = {f"{column}={level}": (column, level) for column in self.levels for level in self.levels[column]}
        places: dict[str, dict[str | None, int]] = {}
        for place, name in enumerate(self.names or ()):
            column, level = one_hot.get(name, (name, None))
            places.setdefault(column, {})[level] = place
        return places

    def places_in(self, new: "Schema") -> tuple[list[int], list[float]]:
        """For each of our features, a place among those of `new`, and a factor for the values there.

        A level that `new` lacks is another level of its column times 0: zero, or NaN where the cell is missing.
        """
        ours, theirs = self.features(), new.features()
        columns = {name: find_name(name, theirs, taken=ours) for name in ours}
        if missing := [name for name, found in columns.items() if found is None]:
            raise InputError(f"the data lack the column {listed(missing)}, which the model was trained on")
        if extra := [name for name in theirs if name not in columns.values()]:
            raise InputError(f"the model was not trained on the column {listed(extra)}; name it under ignore=")
        places, factors = [0] * len(self.names or ()), [1.0] * len(self.names or ())
        for name, wanted in ours.items():
            given = theirs[column := str(columns[name])]
            if (None in wanted) != (None in given):
                kinds = ("numbers", "text") if None in wanted else ("text", "numbers")
                raise InputError(f"column {name!r} held {kinds[0]} in training and holds {kinds[1]} here")
            found = {level: level and find_name(level, new.levels[column], self.levels[name]) for level in wanted}
            for level, place in wanted.items():
                places[place], factors[place] = (
                    given.get(found[level], min(given.values())),
                    float(found[level] in given),
                )
            if unseen := [level for level in given if level not in found.values()]:
                message = (
                    f"column {name!r} has the level {listed(unseen)}, unseen in training; it counts as none of them"
                )
                warnings.warn(message, DataWarning, stacklevel=2)
        return places, factors


def simplified(name: str) -> str:
    """A name without letter case, spaces, underscores or full-width forms."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def find_name(name: str, among: Collection[str], taken: Collection[str] = ()) -> str | None:
    """`name` itself, or else the one name that is the same once `simplified` and is not `taken`."""
    if name in among:
        return name
    alike = [other for other in among if simplified(other) == simplified(name) and other not in taken]
    return alike[0] if len(alike) == 1 else None
