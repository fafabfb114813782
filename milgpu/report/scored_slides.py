"""A result's instance scores, slide by slide, with what is known of where they lie."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote

import numpy as np

from milgpu.core.schema import Tiling
from milgpu.core.targets import Target
from milgpu.core.targets.base import Evidence
from milgpu.evaluation.results import Result

MOST_CELLS = 1500  # along a side of a grid
ON_GRID = 0.1  # the least share of the instances that have a neighbour one step along, if they lie on a grid
FEWEST_STEPS = 12  # which do not share a divisor by chance
NEARLY_ALL = 0.9
LONGEST_STEM = 247  # bytes; with `.geojson` they are the 255 that a file's name may have


@dataclass(frozen=True)
class ScoredBag:
    """One held-out bag.

    Attributes
    ----------
    index : int
        Among the data's bags.
    rows : slice
        Among the data's instances.
    of_bag : dict from str to ndarray
        Its instances' scores under "instance", and any "attention".
    bag_scores : ndarray of shape (1, ...)
    """

    index: int
    rows: slice
    of_bag: dict[str, np.ndarray]
    bag_scores: np.ndarray


def scored_bags(result: Result) -> list[ScoredBag]:
    """Those of the first repeat, in the order of the data. A bag that several folds hold out has its first scores."""
    bags = result.data.bags
    found: dict[int, ScoredBag] = {}
    for fold in result.folds[: len(result.folds) // result.repeats]:
        kinds: list[str] = [kind for kind in ("instance", "attention") if kind in fold.scores]
        ends = pairwise([0, *np.cumsum(bags.sizes[fold.test]).tolist()])
        for place, (index, (start, stop)) in enumerate(zip(fold.test.tolist(), ends, strict=True)):
            rows = slice(int(bags.starts[index]), int(bags.starts[index] + bags.sizes[index]))
            scores = {kind: fold.scores[kind][start:stop] for kind in kinds}
            found.setdefault(index, ScoredBag(index, rows, scores, fold.scores["bag"][place : place + 1]))
    return [found[index] for index in sorted(found)]


def shown(values: np.ndarray, evidence: Evidence) -> np.ndarray:
    """Of scores or attention, the column that a picture shows."""
    return values if values.ndim == 1 else values[:, evidence.column or 0]


@dataclass(frozen=True)
class ScoredSlide:
    """One slide: a bag, or a part of a merged one.

    Attributes
    ----------
    name, title : str
    coords : ndarray of shape (instances, 2)
    of_bag : dict from str to ndarray
        As in `ScoredBag`.
    rows : slice
        The slide's, among those.
    evidence : Evidence
    target : Target
    tiling : Tiling or None
    """

    name: str
    title: str
    coords: np.ndarray
    of_bag: dict[str, np.ndarray]
    rows: slice
    evidence: Evidence
    target: Target
    tiling: Tiling | None

    @property
    def stem(self) -> str:
        """The name of its files, which no other slide's is.

        Slashes are percent-encoded, so that it cannot name another folder, and so is a percent sign that would look
        like such a code. Too long a name is cut, and ends in a hash of the whole.
        """
        stem = re.sub(r"[/\\\0]|%(?=2F|5C|00|25)", lambda sign: quote(sign[0], safe=""), self.name)
        encoded = stem.encode(errors="surrogatepass")
        if len(encoded) <= LONGEST_STEM:
            return stem
        return f"{encoded[:200].decode(errors='ignore')}~{hashlib.sha256(encoded).hexdigest()[:16]}"

    @property
    def image(self) -> Path | None:
        """The file that its tiles were cut from, if that is known."""
        return self.tiling.image if self.tiling else None

    @cached_property
    def size(self) -> float | None:
        """The side of a tile, as its file says or its grid shows; None if the instances are points."""
        return self.tiling.size if self.tiling and self.tiling.size else grid_step(self.coords)

    @property
    def sides(self) -> np.ndarray | None:
        """A tile's width and height, which differ if the pixels are not square."""
        height = self.tiling.height if self.tiling else None
        return None if self.size is None else np.array([self.size, height or self.size])

    def scores(self) -> dict[str, np.ndarray]:
        """The slide's own part of `of_bag`."""
        return {kind: values[self.rows] for kind, values in self.of_bag.items()}

    def shown(self, kind: str, of_bag: bool = False) -> np.ndarray:
        """The column of "instance" or "attention" that a picture shows, for the slide or for its whole bag."""
        values = shown(self.of_bag[kind], self.evidence)
        return values if of_bag else values[self.rows]


def scored_slides(result: Result) -> list[ScoredSlide]:
    """The held-out slides whose instances all have coordinates. Those are at least two, and a third is not shown."""
    slides = (slide for bag in scored_bags(result) for slide in _slides_of(bag, result))
    return [slide for slide in slides if np.isfinite(slide.coords).all()]


def _slides_of(bag: ScoredBag, result: Result) -> Iterator[ScoredSlide]:
    data = result.data
    assert data.coords is not None
    bag_id = str(data.bag_ids[bag.index])
    evidence = result.target.evidence(bag.bag_scores)
    starts = [0] if data.source_instances is None else np.flatnonzero(data.source_instances[bag.rows] == 0).tolist()
    for start, stop in pairwise([*starts, bag.rows.stop - bag.rows.start]):
        name = bag_id if data.source_bags is None else str(data.source_bags[bag.rows.start + start])
        title = f"{name if name == bag_id else f'{name}, of {bag_id}'}: predicted {evidence.prediction}"
        coords = data.coords[bag.rows, :2][start:stop]
        tiling = (data.tilings or {}).get(name)
        yield ScoredSlide(name, title, coords, bag.of_bag, slice(start, stop), evidence, result.target, tiling)


def evenly(slides: Sequence[ScoredSlide], most: int) -> list[ScoredSlide]:
    """At most so many of some slides, at even steps."""
    return [slides[index] for index in np.linspace(0, len(slides) - 1, min(most, len(slides))).round().astype(int)]


def grid_step(coords: np.ndarray) -> float | None:
    """The step of the grid that some coordinates lie on, however few of its places they take; None if there is none."""
    offsets = coords.astype(np.float64) - coords.min(0)
    steps = _steps_in_lines(offsets)
    if (offsets == offsets.round()).all():
        # Each piece of tissue may have a grid of its own, so steps within a line say more than the positions do.
        divisor = _common_divisor(steps.astype(np.int64)) or np.gcd.reduce(offsets.astype(np.int64), axis=None)
        if divisor > max(1, offsets.max() / MOST_CELLS) and len(coords) > 2:
            return float(divisor)
    # Coordinates may count tiles, or be rounded.
    values, counts = np.unique(steps.round(3), return_counts=True)
    is_grid = len(counts) and counts.max() >= ON_GRID * len(coords) and values[counts.argmax()] > 0
    return float(values[counts.argmax()]) if is_grid else None


def _steps_in_lines(coords: np.ndarray) -> np.ndarray:
    """The distance from each instance to the next one in its row, and in its column."""
    steps = []
    for along, across in ((0, 1), (1, 0)):
        moves = np.diff(coords[np.lexsort((coords[:, along], coords[:, across]))], axis=0)
        steps.append(moves[(moves[:, across] == 0) & (moves[:, along] > 0), along])
    return np.concatenate(steps)


def _common_divisor(steps: np.ndarray) -> int:
    """The largest number that divides nearly all the steps, as far as a few can be tried; 0 if they are too few."""
    if len(steps) < FEWEST_STEPS:
        return 0
    candidates = [np.gcd.reduce(steps), *np.unique(steps)[:FEWEST_STEPS]]
    return max(int(number) for number in candidates if np.mean(steps % number == 0) >= NEARLY_ALL)
