"""What extracted bags were made from, and how."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ENCODER_DETAILS = ("encoder", "mean", "std", "pooling", "interpolation", "crop")
ONE_SCALE = 1.15  # the most by which two scales differ; scanners' pixels at 40 times are 0.225 to 0.255 micrometres
# Beside an extraction's settings: the micrometres to a pixel of an image's tiles, and whether the image's size or range
# had to be corrected for them. Features that state no scale were made without such corrections.
OF_ONE_IMAGE = ("scale", "corrected")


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
