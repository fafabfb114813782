"""What a source says about its bags, and how they were extracted. A model keeps it, and matches new data against it."""

import hashlib
import unicodedata
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from milgpu.core.registry import storable
from milgpu.runtime.errors import DataWarning, InputError, listed

IMPUTATIONS = ("mean", "median")
OF_STAMPS = ("hour", "weekday", "age")  # the features of a column of time stamps
OF_HASHED = ("count", "effect")  # and of a text column of many levels
HASH_BITS = 24  # in each half of a level's hash, which a float32 holds exactly
ENCODER_DETAILS = ("encoder", "mean", "std", "pooling", "interpolation", "crop")
ONE_SCALE = 1.15  # the most by which two scales differ; scanners' pixels at 40 times are 0.225 to 0.255 micrometres
# Beside an extraction's settings: the micrometres to a pixel of an image's tiles, and whether the image's size or range
# had to be corrected for them. Features that state no scale were made without such corrections.
OF_ONE_IMAGE = ("scale", "corrected")


class ReviewColumns(NamedTuple):
    """The columns that `review.csv` has of its own, whatever the data have."""

    bag: str = "bag_id"
    instance: str = "instance"
    instance_id: str = "instance_id"
    row: str = "row"
    score: str = "score"
    answer: str = "annotation"


REVIEW = ReviewColumns()


@storable("Schema")
@dataclass(frozen=True)
class Schema:
    """The names and the coding of a data set's features, and how its source was read.

    A column of the source gives one feature if it is numeric, and a one-hot feature for each level if it is text.
    Time stamps give `column.hour`, `column.weekday` and `column.age`, and text of many levels gives `column.count` and
    `column.effect`. The last three are learned, so they are raw until a fit has given the bags an `encoder`.

    Attributes
    ----------
    names : tuple of str, optional
        A name for each feature, if known. The one-hot features of a text column are named `column=level`.
    levels : dict of str to tuple of str
        The levels of each text column.
    impute : {"mean", "median"}, optional
        If set, features may be NaN, and a learner fills them in from its training bags.
    positive : label, optional
        The label of the positive class, if the reader was told.
    options : dict
        The reader's options that would read a similar file in the same way. Model files store them. Those that matter
        beyond reading, such as `target` and `patch_shape`, are also typed properties.
    stamps, hashed : tuple of str
        The columns of time stamps, and the text columns of many levels.
    encoder : ColumnEncoder, optional
        What a fit has learned from those columns. Only the bags inside a fit, and so its model, have one.
    """

    names: tuple[str, ...] | None = None
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    impute: str | None = None
    positive: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    stamps: tuple[str, ...] = ()
    hashed: tuple[str, ...] = ()
    encoder: Any = None

    def __post_init__(self) -> None:
        if self.impute is not None and self.impute not in IMPUTATIONS:
            raise InputError(f"impute must be {' or '.join(IMPUTATIONS)}, got {self.impute!r}")

    @property
    def is_raw(self) -> bool:
        """Whether some features have yet to be learned from the training bags."""
        return bool(self.stamps or self.hashed) and self.encoder is None

    @property
    def learned(self) -> list[int]:
        """The indices of those features."""
        features = self.features() if self.stamps or self.hashed else {}
        ages = [features[column]["age"] for column in self.stamps]
        return ages + [index for column in self.hashed for index in features[column].values()]

    @property
    def target(self) -> str | None:
        """The kind of target, if the reader was told."""
        return self.options.get("target")

    @property
    def label_columns(self) -> list[str] | None:
        """The names of several labels, if they are known."""
        return self.options.get("label_columns")

    @property
    def outcome_columns(self) -> list[str]:
        """The names of all the columns that the bags' labels were read from, as far as they are known."""
        given = [self.options.get(role) or [] for role in ("label", "label_columns", "time", "event", "censored")]
        return [name for names in given for name in ([names] if isinstance(names, str) else names)]

    @property
    def classes(self) -> list[Any]:
        """The classes of the whole data set, or of the model whose data these are read like; empty if unknown."""
        return self.options.get("classes", [])

    @property
    def allow_overlap(self) -> bool:
        """Whether the user allows copies of a bag, or the bags of one group, on both sides of a split."""
        return bool(self.options.get("allow_overlap"))

    @property
    def coded_classes(self) -> list[Any] | None:
        """If the labels that came with the bags are `Dataset.y`, the classes that its 0, 1, ... stand for."""
        return self.classes if self.options.get("labels_are_codes") else None

    @property
    def patch_shape(self) -> tuple[int, ...] | None:
        """The height, the width and the channels of an instance, if the features are those of raw patches."""
        shape = self.options.get("patch_shape")
        return None if shape is None else tuple(shape)

    def with_options(self, **options: Any) -> "Schema":
        """This schema with more `options`. Those that are None are left out."""
        return replace(
            self, options=self.options | {name: value for name, value in options.items() if value is not None}
        )

    def of_labels(self) -> "Schema":
        """What stays true of bags that get other features: all that concerns their labels, and `impute`."""
        kept = {name: self.options.get(name) for name in ("target", "label_columns", "classes", "labels_are_codes")}
        return Schema(impute=self.impute, positive=self.positive).with_options(**kept)

    def without_options(self, *names: str) -> "Schema":
        """This schema without some of its `options`."""
        return replace(self, options={name: value for name, value in self.options.items() if name not in names})

    def features(self) -> dict[str, dict[str | None, int]]:
        """Group the features by the column that they came from.

        Returns
        -------
        dict of str to dict
            For a text column, the index of each level's feature. For a numeric column, `{None: index}`. For one of
            `stamps` or `hashed`, the index of "hour" and so on. It is empty if the features have no names.

        Examples
        --------
        >>> Schema(("age", "sex=f", "sex=m"), {"sex": ("f", "m")}).features()
        {'age': {None: 0}, 'sex': {'f': 1, 'm': 2}}
        """
        sources = {f"{column}={level}": (column, level) for column, own in self.levels.items() for level in own}
        for columns, parts in ((self.stamps, OF_STAMPS), (self.hashed, OF_HASHED)):
            sources |= {f"{column}.{part}": (column, part) for column in columns for part in parts}
        indices: dict[str, dict[str | None, int]] = {}
        for index, name in enumerate(self.names or ()):
            source_column, source_level = sources.get(name, (name, None))
            indices.setdefault(source_column, {})[source_level] = index
        return indices

    def holds(self, column: str) -> str:
        """What a column holds: "numbers", "dates" or "text"."""
        if column in self.stamps:
            return "dates"
        return "text" if column in self.levels or column in self.hashed else "numbers"

    def in_layout_of(self, other: "Schema") -> "Schema":
        """This schema with the features of another, whose learned ones are raw."""
        return replace(self, names=other.names, levels=other.levels, stamps=other.stamps, hashed=other.hashed)

    def places_in(self, new: "Schema") -> tuple[list[int], list[float]]:
        """Find these features in new data, so that `x_new[:, indices] * factors` has the training data's layout.

        Columns and levels are matched by `find_name`. A missing or extra column raises `InputError`, and a level that
        training did not see gives a `DataWarning`.

        Parameters
        ----------
        new : Schema
            That of the new data.

        Returns
        -------
        indices : list of int of length features
            For each of these features, its index among those of `new`.
        factors : list of float of length features
            1, or 0 for a level that `new` lacks. The index is then that of another level of the same column, so the
            product is zero, or NaN where the cell is missing.
        """
        ours = self.features()
        theirs = new.features()
        n_features = len(self.names or ())
        indices = [0] * n_features
        factors = [1.0] * n_features
        for column, new_column in _match_columns(ours, theirs).items():
            our_levels = ours[column]
            their_levels = theirs[new_column]
            held, holds = self.holds(column), new.holds(new_column)
            if held != holds:
                fix = "; read the data with like=model" if "dates" in (held, holds) else ""
                raise InputError(f"column {column!r} held {held} in training and holds {holds} here{fix}")
            if column not in self.levels:
                for part, index in our_levels.items():
                    indices[index] = their_levels[part]
                continue
            matched = []
            for level, index in our_levels.items():
                new_level = level and find_name(level, new.levels[new_column], taken=self.levels[column])
                matched.append(new_level)
                if new_level in their_levels:
                    indices[index] = their_levels[new_level]
                else:
                    indices[index] = min(their_levels.values())
                    factors[index] = 0.0
            unseen = [level for level in their_levels if level not in matched and level != ""]  # "" is a blank column
            if unseen:
                warnings.warn(
                    f"column {column!r} has the level {listed(unseen)}, unseen in training; it counts as none of them",
                    DataWarning,
                    stacklevel=2,
                )
        return indices, factors


def level_hashes(levels: Sequence[str]) -> np.ndarray:
    """The two halves of each level's hash, of shape (levels, 2). Model files hold them, so they must never change.

    Letter case counts only in a code such as `aXb7`, which is one word with capitals inside it.
    """
    are_words = [" " in level or level in (level.upper(), level.title(), level.capitalize()) for level in levels]
    keys = (level.casefold() if is_word else level for level, is_word in zip(levels, are_words, strict=True))
    digests = b"".join(hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest() for key in keys)
    return (np.frombuffer(digests, "<u4").reshape(-1, 2) % 2**HASH_BITS).astype(np.float64)


def _match_columns(trained_on: Collection[str], given: Collection[str]) -> dict[str, str]:
    """For each column that a model was trained on, its name in the new data."""
    matches = {}
    for column in trained_on:
        match = find_name(column, given, taken=trained_on)
        if match is not None:
            matches[column] = match
    missing = [column for column in trained_on if column not in matches]
    if missing:
        raise InputError(f"the data lack the column {listed(missing)}, which the model was trained on")
    matched = set(matches.values())
    extra = [column for column in given if column not in matched]
    if extra:
        raise InputError(f"the model was not trained on the column {listed(extra)}; name it under ignore=")
    return matches


def simplified(name: str) -> str:
    """A name without letter case, spaces, underscores or full-width forms."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(folded.replace("_", " ").split())


def plain(name: str) -> str:
    """A `simplified` name without hyphens and full stops either, as lists of usual names have it."""
    return simplified(name).replace("-", "").replace(".", "")


def find_name(name: str, among: Collection[str], taken: Collection[str] = ()) -> str | None:
    """Look up a name, allowing for differences in letter case, spaces and underscores.

    Parameters
    ----------
    name : str
    among : collection of str
        The names to search.
    taken : collection of str, optional
        Names that may match only exactly.

    Returns
    -------
    str or None
        `name` itself if it is there, or else the one name that is the same once `simplified`. None if there is no
        such name, or more than one.
    """
    if name in among:
        return name
    alike = [other for other in among if simplified(other) == simplified(name) and other not in taken]
    return alike[0] if len(alike) == 1 else None


@dataclass(frozen=True)
class Tiling:
    """Where a slide's instances lie. Their `coords` are their top left corners, in pixels of the full image.

    Attributes
    ----------
    size : float
        The side of a tile, in those pixels; 0 if it is not known.
    image : Path or None
        If it is known. It may have moved since.
    height : float or None
        That of a tile, if it is not `size`, because the pixels are not square.
    origin : (int, int) or None
        Where the scanned area begins, if that is known.
    in_micrometres : bool
        Whether `coords` and `size` are micrometres, and not pixels.
    """

    size: float
    image: Path | None = None
    height: float | None = None
    origin: tuple[int, int] | None = None
    in_micrometres: bool = False


def are_one_scale(scales: Sequence[float]) -> bool:
    """Whether some numbers of micrometres to a pixel differ no more than those of two scanners at one power."""
    return max(scales) <= ONE_SCALE * min(scales)


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """The settings in which two extractions differ, in words; "" if there is none.

    An encoder is known by `weights`, the checksum of its weights and its recipe. Its name and the parts of its recipe
    only explain a difference in that.
    """
    keys = [key for key in dict(before) | dict(now) if before.get(key) != now.get(key) and key != "corrected"]
    if "scale" in keys and ("mpp" in keys or _have_one_scale(before, now)):
        keys.remove("scale")
    explained = before.keys() & now.keys() if "weights" in keys else set()
    keys = [key for key in keys if key not in ENCODER_DETAILS or key in explained]
    changes = [f"{key} {before.get(key)} against {now.get(key)}" for key in keys]
    if "weights" in keys and ("pooling" in before) != ("pooling" in now):
        changes.append("and one of them has no record of the encoder's recipe, which it may not have followed")
    return ", ".join(changes)


def changes_since_training(trained_on: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """`differences`, in which training data of no stated scale differ in it only from images that were corrected."""
    if "scale" not in trained_on and not now.get("corrected"):
        now = {key: value for key, value in now.items() if key != "scale"}
    return differences(trained_on, now)


def _have_one_scale(*settings: Mapping[str, Any]) -> bool:
    return all("scale" in own for own in settings) and are_one_scale([own["scale"] for own in settings])
